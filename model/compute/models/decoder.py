"""The decoder-only transformer that nearly every family is, built from its `ModelSpec`."""

from collections.abc import Callable, Sequence

from torch import Tensor

from tercet.model.compute.backends.interface import Linear
from tercet.model.compute.backends.reference.backend import softcap
from tercet.model.compute.backends.reference.rowwise import RmsNorm
from tercet.model.compute.distributed import Rank
from tercet.model.compute.kv_cache.allocator import CacheAllocator
from tercet.model.compute.layers.blocks import residual_block
from tercet.model.compute.layers.context import BuildContext, ForwardContext, ResidualBlock
from tercet.model.compute.layers.deferred import DeferredUpdates
from tercet.model.compute.layers.gated_residual import GatedResidual
from tercet.model.compute.layers.hyper_connections import HyperHead
from tercet.model.compute.layers.token_embeddings import (
    NgramEmbedding,
    PerLayerEmbedding,
    PerLayerInput,
)
from tercet.model.compute.layers.vision_encoder import SiglipEncoder, VariableResolutionEncoder
from tercet.model.compute.network import EncoderRun, ForwardBatch, never
from tercet.model.compute.weights.loader import WeightLoader
from tercet.model.protocol import Tile
from tercet.model.specs.spec import (
    GatedResidualSpec,
    LayerSpec,
    ModelSpec,
    NgramEmbeddingSpec,
    SiglipEncoderSpec,
)


class Decoder:
    """A `Network`. With several ranks, `spec` is this rank's shard."""

    def __init__(self, spec: ModelSpec, load: WeightLoader, rank: Rank) -> None:
        backend, caches = load.backend, CacheAllocator(spec, load.backend)
        self.vocab_size = spec.vocab_size
        self.context_length = spec.context_length
        self.block_size = spec.block_size
        self.block_bytes = caches.layout.block.size
        self.state_bytes = caches.layout.slot.size
        self.kv_groups = tuple(group.window for group in caches.layout.groups)
        self.numerics = f"{backend.name} {backend.precision}"

        self._spec, self._backend, self._caches = spec, backend, caches
        self._deferred: DeferredUpdates | None = None  # of the last pass
        self._embedding, self._head = self._load_embedding(load)
        norm, per_layer = spec.embedding_norm, spec.per_layer_embedding
        self._embedding_norm = RmsNorm(load.norm(norm)) if norm else None
        self._per_layer_embedding = PerLayerEmbedding(per_layer, load) if per_layer else None
        self._build_layers(BuildContext(backend, load, caches, rank, spec.block_size))

    def allocate_kv(self, num_blocks: int, num_states: int = 0) -> None:
        self._caches.allocate(num_blocks, num_states)

    def block(self, index: int) -> Tensor:
        return self._caches.blocks[index]

    def state(self, index: int) -> Tensor:
        return self._caches.slots[index]

    def forward(self, batch: ForwardBatch, abandoned: Callable[[], bool] = never) -> Tensor | None:
        context = ForwardContext(batch, self._backend, self._caches)
        self._deferred = context.deferred if batch.deferred else None
        return self._run_layers(self._embed(context), context, abandoned)

    def commit(self, counts: Sequence[int]) -> None:
        assert self._deferred is not None
        self.commit_rows(*self._deferred.accepted(counts))

    def commit_rows(self, accepted: ForwardBatch, places: Tensor) -> None:
        deferred, self._deferred = self._deferred, None
        assert deferred is not None
        context = ForwardContext(accepted, self._backend, self._caches)
        for update in deferred.updates(places.to(context.device)):
            update(context)

    def logits(self, hidden: Tensor) -> Tensor:
        scale = self._spec.logit_scale  # It is applied to the input, which is far narrower.
        return softcap(
            self._head(hidden if scale == 1 else hidden * scale), self._spec.logit_softcap
        )

    def _load_embedding(self, load: WeightLoader) -> tuple[Linear, Linear]:
        return load.embedding(self._spec)

    def _embed(self, context: ForwardContext) -> Tensor:
        hidden: Tensor = self._embedding.rows(context.tokens)
        if self._embedding_norm:
            hidden = self._embedding_norm(hidden)
        for first, rows in context.batch.embedded:
            hidden[first : first + len(rows)] = rows
        if self._spec.embedding_scale != 1:
            hidden *= self._spec.embedding_scale
        if self._per_layer_embedding:
            context.per_layer_embeddings = self._per_layer_embedding(hidden, context.tokens)
        connection = self._spec.head_connection
        return hidden[:, None].repeat(1, connection.streams, 1) if connection else hidden

    def _build_layers(self, build: BuildContext) -> None:
        self._layers = [
            _blocks(layer, index, build) for index, layer in enumerate(self._spec.layers)
        ]
        self._finish = _final_norm(self._spec, build)

    def _run_layers(
        self, hidden: Tensor, context: ForwardContext, abandoned: Callable[[], bool]
    ) -> Tensor | None:
        for number, (mixing, tokenwise) in enumerate(self._layers, start=1):
            if abandoned():
                return None
            for block in mixing:
                hidden = block(hidden, context)
            if number == len(self._layers):
                # Every token's cache is in place by now, so only the wanted rows need go on.
                if not len(wanted := context.batch.wanted.to(context.device)):
                    return hidden.new_empty(0, self._spec.hidden_size)
                hidden = hidden.index_select(0, wanted)
                context.keep_rows(wanted)
            for block in tokenwise:
                hidden = block(hidden, context)
        return self._finish(hidden)


class MultimodalDecoder(Decoder):
    """A `Network` that `SupportsMultimodal`."""

    def __init__(self, spec: ModelSpec, load: WeightLoader, rank: Rank) -> None:
        assert spec.vision_encoder is not None
        super().__init__(spec, load, rank)
        self._vision_encoder = (
            SiglipEncoder(spec.vision_encoder, load)
            if isinstance(spec.vision_encoder, SiglipEncoderSpec)
            else VariableResolutionEncoder(spec.vision_encoder, load)
        )
        self.max_tile_tokens = self._vision_encoder.max_tokens

    def takes(self, tile: Tile) -> bool:
        return self._vision_encoder.takes(tile)

    def largest_tile(self) -> Tile:
        return self._vision_encoder.largest_tile()

    def encode(self, tile: Tile) -> EncoderRun:
        return self._vision_encoder(tile)


def _blocks(
    spec: LayerSpec, index: int, build: BuildContext
) -> tuple[list[ResidualBlock], list[ResidualBlock]]:
    """A layer's blocks in order: those that look at other tokens, and those that don't."""
    mixer = spec.mixer_norm, spec.mixer, spec.mixer_output_norm, spec.mixer_connection
    mixing = [residual_block(*mixer, index, build)]
    if isinstance(spec.ngram_embedding, NgramEmbeddingSpec):
        mixing.insert(0, NgramEmbedding(spec.ngram_embedding, index, build))
    around = spec.feed_forward_output_norm, spec.feed_forward_connection
    tokenwise = [residual_block(spec.feed_forward_norm, spec.feed_forward, *around, index, build)]
    if spec.per_layer_input:
        tokenwise.append(PerLayerInput(spec.per_layer_input, index, build))
    if spec.output_scale:
        scale = build.load.parameter(spec.output_scale)
        tokenwise.append(lambda hidden, context: hidden.mul_(scale))
    return mixing, tokenwise


def _final_norm(spec: ModelSpec, build: BuildContext) -> Callable[[Tensor], Tensor]:
    """It also joins the residual streams, if there are several."""
    assert spec.norm is not None
    if isinstance(spec.head_connection, GatedResidualSpec):
        residual = GatedResidual(spec.norm, spec.head_connection, build)
        return lambda streams: residual.read(streams)[0]
    norm = RmsNorm(build.load.norm(spec.norm))
    if spec.head_connection is None:
        return norm
    join = HyperHead(spec.head_connection, build.load)
    return lambda streams: norm(join(streams))
