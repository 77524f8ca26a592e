"""Embeddings that enter the network after its first layer: Qwen4's n-grams, and Gemma's per layer.

Both tables are large, and stay on disk.
"""

from torch import Tensor

from tercet.model.compute.backends.reference.backend import activate, sigmoid
from tercet.model.compute.layers.context import BuildContext, ForwardContext
from tercet.model.compute.layers.convolution import convolve, recent_inputs
from tercet.model.compute.layers.norm import RmsNorm
from tercet.model.compute.weights.loader import WeightLoader
from tercet.model.errors import StartupError
from tercet.model.specs.spec import (
    GEGLU,
    NgramEmbeddingSpec,
    PerLayerEmbeddingSpec,
    PerLayerInputSpec,
)


class NgramEmbedding:
    """A `ResidualBlock`. Each stream takes as much of the embedding as it agrees with a key."""

    def __init__(self, spec: NgramEmbeddingSpec, layer: int, build: BuildContext) -> None:
        load, self._spec = build.load, spec
        self._table = load.disk_table(spec.table)
        self._multipliers = load.integers(spec.multipliers)[:, None]
        self._head_rows, self._head_offsets = (
            load.integers(each).view(-1, spec.heads) for each in (spec.head_rows, spec.head_offsets)
        )
        rows, offsets = self._head_rows, self._head_offsets
        if ((rows < 1) | (offsets < 0) | (offsets > self._table.rows - rows)).any():
            raise StartupError(
                f"The n-gram heads don't lie within the {self._table.rows} rows of "
                f"{spec.table[0].name}. Download the model again."
            )
        self._key_and_value = load.linear(spec.key_and_value)
        streams = spec.key_norm.size // spec.key_and_value.matrices[1].shape[0]
        self._key_norm, self._query_norm, self._convolution_norm = (
            RmsNorm(load.norm(norm), streams)
            for norm in (spec.key_norm, spec.query_norm, spec.convolution_norm)
        )
        self._taps = load.parameter(spec.convolution).permute(2, 1, 0).flip(0).contiguous()
        self._tokens, self._inputs = build.caches.tables(layer)[-2:]

    def __call__(self, streams: Tensor, context: ForwardContext) -> Tensor:
        tokens, count, hidden = streams.shape
        embeddings = self._table(self._rows(context)).flatten(1)
        projected = self._key_and_value(embeddings).view(tokens, count + 1, hidden)
        keys, value = projected.tensor_split([count], dim=1)
        scores = self._key_norm(keys).mul_(self._query_norm(streams)).sum(2, keepdim=True)
        scores *= hidden**-0.5
        gated = sigmoid(scores.abs().clamp_(min=1e-6).sqrt_().mul_(scores.sign())) * value
        inputs = self._convolution_norm(gated).flatten(1)
        convolved = convolve(
            recent_inputs(inputs, self._inputs, context, self._spec.size), self._taps
        )
        return streams.add_(gated).add_(convolved.mul_(sigmoid(convolved)).view_as(streams))

    def _rows(self, context: ForwardContext) -> Tensor:
        """[tokens, the sizes of n-gram, heads]. A slot holds tokens as floats, which is exact."""
        separator, own = self._spec.separator, context.tokens[:, None].float()
        recent = recent_inputs(own, self._tokens, context, before_start=separator)[..., 0].long()
        recent[1:].masked_fill_((recent[1:] == separator).cumsum(0) > 0, separator)
        hashes = recent * self._multipliers
        for size in range(1, len(hashes)):
            hashes[size] ^= hashes[size - 1]
        return hashes[1:].T[:, :, None] % self._head_rows + self._head_offsets


class PerLayerEmbedding:
    def __init__(self, spec: PerLayerEmbeddingSpec, load: WeightLoader) -> None:
        self._table, self._projection = load.disk_table([spec.table]), load.linear(spec.projection)
        self._norm = RmsNorm(load.norm(spec.norm))

    def __call__(self, embeddings: Tensor, tokens: Tensor) -> Tensor:
        """[tokens, layers, width]"""
        shape = len(tokens), -1, self._norm.size
        rows = self._table(tokens.long()).view(shape).mul_(self._norm.size**0.5)
        return self._norm(self._projection(embeddings).view(shape)).add_(rows).mul_(0.5**0.5)


class PerLayerInput:
    """A `ResidualBlock`."""

    def __init__(self, spec: PerLayerInputSpec, layer: int, build: BuildContext) -> None:
        load, self._layer = build.load, layer
        self._gate, self._down = load.linear(spec.gate), load.linear(spec.down)
        self._norm = RmsNorm(load.norm(spec.output_norm))

    def __call__(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        assert context.per_layer_embeddings is not None
        inner = activate(self._gate(hidden), context.per_layer_embeddings[:, self._layer], GEGLU)
        return hidden.add_(self._norm(self._down(inner)))
