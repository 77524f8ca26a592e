"""Embeddings that enter the network after its first layer: those of n-grams, and Gemma's.

Their tables are large, and stay on disk.
"""

from functools import reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tercet.model.compute.backends.interface import Norm
from tercet.model.compute.backends.reference.backend import activate, sigmoid
from tercet.model.compute.backends.reference.rowwise import RmsNorm
from tercet.model.compute.kv_cache.allocator import Table
from tercet.model.compute.layers.context import BuildContext, ForwardContext
from tercet.model.compute.layers.sparse_attention.packed import packed_metadata
from tercet.model.compute.weights.loader import WeightLoader
from tercet.model.errors import StartupError
from tercet.model.specs.spec import (
    GEGLU,
    EngramSpec,
    NgramEmbeddingSpec,
    NgramTableSpec,
    PerLayerEmbeddingSpec,
    PerLayerInputSpec,
)

# Ids are hashed in numpy, whose operators cost far less than torch's on so few values.
Ids = NDArray[np.int64]


class _NgramTable:
    def __init__(self, spec: NgramTableSpec, load: WeightLoader) -> None:
        self._table = load.disk_table(spec.table)
        self._multipliers = load.integers(spec.multipliers).numpy()[:, None]
        self._head_rows, self._head_offsets = (
            load.integers(each).view(-1, spec.heads).numpy()
            for each in (spec.head_rows, spec.head_offsets)
        )
        rows, offsets = self._head_rows, self._head_offsets
        if ((rows < 1) | (offsets < 0) | (offsets > self._table.rows - rows)).any():
            raise StartupError(
                f"The n-gram heads don't lie within the {self._table.rows} rows of "
                f"{spec.table[0].name}. Download the model again."
            )
        self._key_and_value = load.linear(spec.key_and_value)

    def __call__(self, recent: Ids, hidden: int) -> list[Tensor]:
        """`recent` is [the longest n-gram, tokens], with each token's own id first.

        Returns the keys, [tokens, streams, hidden], and the value, [tokens, 1, hidden].
        """
        hashes = np.bitwise_xor.accumulate(recent * self._multipliers)
        rows = hashes[1:].T[:, :, None] % self._head_rows + self._head_offsets
        projected = self._key_and_value(self._table(torch.from_numpy(rows)).flatten(1))
        return list(projected.view(len(rows), -1, hidden).tensor_split([-1], dim=1))


def _gated(value: Tensor, keys: Tensor, queries: Tensor) -> Tensor:
    """A stream takes as much of the value as its query agrees with its key. Overwrites `keys`."""
    scores = keys.mul_(queries).sum(2, keepdim=True).mul_(keys.shape[2] ** -0.5)
    return sigmoid(scores.abs().clamp_(min=1e-6).sqrt_().mul_(scores.sign())) * value


class Engram:
    """DeepSeek-V4.1's `ResidualBlock` of n-grams."""

    def __init__(self, spec: EngramSpec, layer: int, build: BuildContext) -> None:
        load, self._padding = build.load, spec.padding
        self._table, self._token_map = _NgramTable(spec, load), np.array(spec.token_map)
        weights = reduce(torch.mul, map(load.parameter, spec.gate_factors))
        self._key_norm = RmsNorm(Norm(weights.flatten(), spec.epsilon), len(weights))
        self._query_norm = RmsNorm(Norm(torch.ones(weights.shape[1]), spec.epsilon))
        self._tokens = build.caches.tables(layer)[-1]

    def __call__(self, streams: Tensor, context: ForwardContext) -> Tensor:
        recent = _recent_tokens(self._tokens, context, self._padding)
        keys, value = self._table(self._token_map[recent], streams.shape[2])
        return streams.add_(_gated(value, self._key_norm(keys), self._query_norm(streams)))


class NgramEmbedding:
    """Qwen4's `ResidualBlock` of n-grams."""

    def __init__(self, spec: NgramEmbeddingSpec, layer: int, build: BuildContext) -> None:
        load, self._spec = build.load, spec
        self._table = _NgramTable(spec, load)
        streams = spec.key_norm.size // spec.key_and_value.matrices[1].shape[0]
        self._key_norm, self._query_norm, self._convolution_norm = (
            load.rms_norm(norm, streams)
            for norm in (spec.key_norm, spec.query_norm, spec.convolution_norm)
        )
        taps = load.parameter(spec.convolution)[:, 0].T.flip(0).contiguous()
        self._convolve, self._gate = load.rowwise.convolution(taps, 1, 1.0), load.rowwise.gate
        self._tokens, self._inputs = build.caches.tables(layer)[-2:]

    def __call__(self, streams: Tensor, context: ForwardContext) -> Tensor:
        separator = self._spec.separator
        recent = _recent_tokens(self._tokens, context, separator)
        recent[1:][np.logical_or.accumulate(recent[1:] == separator)] = separator
        keys, value = self._table(recent, streams.shape[2])
        gated = _gated(value, self._key_norm(keys), self._query_norm(streams))
        inputs = self._convolution_norm(gated).flatten(1)
        access = packed_metadata(context).ring_access(self._inputs)
        rows = access.rows[:, :: self._spec.size].contiguous()
        convolved = self._convolve(access.advance(self._inputs, inputs), rows, None)
        return streams.add_(gated).add_(self._gate(convolved, convolved).view_as(streams))


def _recent_tokens(ring: Table, context: ForwardContext, before_start: int) -> Ids:
    """[the ring's size, tokens]. A slot holds tokens as floats, which is exact."""
    access = packed_metadata(context).ring_access(ring)
    stored, rows = access.advance(ring, context.tokens[:, None]).numpy(), access.rows.numpy().T
    return np.where(rows < 0, before_start, stored[rows, 0]).astype(np.int64)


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
