"""BERT's network. Every token sees its whole prompt, so a prompt is never chunked and has no KV."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tercet.model.compute.kv_cache.allocator import CacheAllocator
from tercet.model.compute.layers.encoder import EncoderLayer, EncoderOperators, LayerNorm
from tercet.model.compute.network import ForwardBatch, never
from tercet.model.compute.weights.loader import WeightLoader
from tercet.model.specs.spec import ModelSpec
from tercet.model.specs.tensors import ParameterSpec

_FARTHEST_BUCKET = 128  # MPNet gives all distances from this one on the same bias.


class TextEncoder:
    """A `Network`. Its blocks hold nothing, and only let the scheduler count its tokens."""

    def __init__(self, spec: ModelSpec, load: WeightLoader) -> None:
        encoder, backend = spec.text_encoder, load.backend
        assert encoder is not None
        self._caches = CacheAllocator(spec, backend)
        self.vocab_size = spec.vocab_size
        self.context_length = spec.context_length
        self.block_size = spec.block_size
        self.block_bytes = self._caches.layout.block.size
        self.state_bytes = 0
        self.kv_groups: tuple[int | None, ...] = (None,)
        self.numerics = f"{backend.name} {backend.precision}"

        def optional(table: ParameterSpec | None) -> Tensor | None:
            return load.parameter(table) if table else None

        self._device = backend.device
        self._embedding, _ = load.embedding(spec)
        self._positions = load.parameter(encoder.position_embedding)
        self._token_types = optional(encoder.token_type_embedding)
        self._relative_bias = optional(encoder.relative_bias)
        self._embedding_norm = LayerNorm(encoder.embedding_norm, load)
        self._layers = [EncoderLayer(layer, load) for layer in encoder.layers]
        self._classifier = [load.linear(linear) for linear in encoder.classifier or ()]
        self._operators = EncoderOperators(encoder.num_heads, encoder.gelu_is_exact, load)

    def allocate_kv(self, num_blocks: int, num_states: int = 0) -> None:
        self._caches.allocate(num_blocks, num_states)

    def block(self, index: int) -> Tensor:
        return self._caches.blocks[index]

    def state(self, index: int) -> Tensor:
        return self._caches.slots[index]

    def forward(self, batch: ForwardBatch, abandoned: Callable[[], bool] = never) -> Tensor | None:
        lengths = batch.query_starts.diff().tolist()
        table = self._relative_bias
        bias = None if table is None else _bias_by_distance(table, max(lengths))
        hidden = self._embed(batch)
        for layer in self._layers:
            if abandoned():
                return None
            attended = self._operators.attend(layer.qkv(hidden), lengths, bias)
            hidden = layer.attention_norm(hidden.add_(layer.output(attended)))
            hidden = layer.mlp_norm(hidden.add_(layer.down(self._operators.gelu(layer.up(hidden)))))
        return hidden.index_select(0, batch.wanted.to(self._device))

    def commit(self, counts: Sequence[int]) -> None:
        raise TypeError("an encoder has no state")

    def logits(self, hidden: Tensor) -> Tensor:
        """A cross-encoder's one label: [rows, 1]."""
        dense, score = self._classifier
        return score(dense(hidden).tanh_())

    def _embed(self, batch: ForwardBatch) -> Tensor:
        hidden = self._embedding.rows(batch.tokens.to(self._device))
        hidden += self._positions[batch.positions.to(self._device)]
        if (types := self._token_types) is not None:
            # RoBERTa has one type, which both texts of a pair get.
            ids = batch.token_types if len(types) > 1 else None
            hidden += types[0] if ids is None else types[ids.to(self._device)]
        return self._embedding_norm(hidden)


def _bias_by_distance(table: Tensor, length: int) -> Tensor:
    """From [buckets, heads] to [heads, query, key].

    Each direction has half of the buckets. Half of those hold one distance each, and the others
    hold ranges that grow geometrically.
    """
    side = len(table) // 2
    exact, positions = side // 2, torch.arange(length, device=table.device)
    offsets = torch.arange(1 - length, length, device=table.device)  # a key's, from its query
    distances = offsets.abs()
    growth = (distances.clamp(min=exact) / exact).log() / math.log(_FARTHEST_BUCKET / exact)
    ranged = (exact + (growth * (side - exact)).long()).clamp(max=side - 1)
    buckets = torch.where(distances < exact, distances, ranged) + side * (offsets > 0)
    return table[buckets].T[:, positions - positions[:, None] + length - 1]
