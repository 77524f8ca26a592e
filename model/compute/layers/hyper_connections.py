"""Hyper-connections: the residual is several streams, [tokens, streams, hidden].

Each token works out from its streams how a sublayer reads them, how the sublayer's result is added
to them, and how they mix meanwhile. Nothing passes between tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tercet.model.compute.backends.reference.backend import sigmoid
from tercet.model.compute.backends.reference.sinkhorn import Sinkhorn
from tercet.model.compute.layers.context import BuildContext
from tercet.model.compute.weights.loader import WeightLoader
from tercet.model.specs.spec import HyperConnectionSpec


class _Gates:
    """A projection of the normalized streams. Its outputs come in `parts`, each with a scale."""

    def __init__(self, spec: HyperConnectionSpec, load: WeightLoader, parts: list[int]) -> None:
        scales = load.parameter(spec.scales)
        scales = torch.cat([scale.expand(part) for scale, part in zip(scales, parts, strict=True)])
        self._project = load.exact_linear(load.parameter(spec.weight) * scales[:, None])
        self._bias = load.parameter(spec.bias)
        self._epsilon = spec.norm_epsilon

    def __call__(self, streams: Tensor) -> Tensor:
        flat = streams.flatten(1)
        length = torch.linalg.vector_norm(flat, dim=1, keepdim=True)
        mean_square = length.square_().div_(flat.shape[1]).add_(self._epsilon)
        return self._project(flat).div_(mean_square.sqrt_()).add_(self._bias)


@dataclass(frozen=True, slots=True)
class StreamGates:
    read: Tensor  # [tokens, streams]
    write: Tensor  # likewise, and half of what is applied
    mix: Tensor  # [tokens, streams, streams]

    def written(self, streams: Tensor, result: Tensor) -> Tensor:
        mixed = _combine(streams, self.mix)
        return mixed.addcmul_(self.write[:, :, None], result[:, None], value=2)


class HyperConnection:
    def __init__(self, spec: HyperConnectionSpec, build: BuildContext) -> None:
        count = self._count = spec.streams
        self._gates = _Gates(spec, build.load, [count, count, count * count])
        self._epsilon = spec.epsilon
        sinkhorn = Sinkhorn(count, spec.sinkhorn_rounds, spec.epsilon)
        self._balance = build.once(sinkhorn, lambda: build.backend.balance(sinkhorn))

    def __call__(self, streams: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        gates = self.gates(streams)
        return gates.written(streams, sublayer(read_streams(streams, gates.read)))

    def gates(self, streams: Tensor) -> StreamGates:
        count, gates = self._count, self._gates(streams)
        read, write = sigmoid(gates[:, : 2 * count]).chunk(2, dim=1)
        mix = self._balance(gates[:, 2 * count :].view(-1, count, count))
        return StreamGates(read + self._epsilon, write, mix)


class HyperHead:
    """Joins the streams after the last layer."""

    def __init__(self, spec: HyperConnectionSpec, load: WeightLoader) -> None:
        self._gates = _Gates(spec, load, [spec.streams])
        self._epsilon = spec.epsilon

    def __call__(self, streams: Tensor) -> Tensor:
        return read_streams(streams, sigmoid(self._gates(streams)).add_(self._epsilon))


def read_streams(streams: Tensor, shares: Tensor) -> Tensor:
    return _combine(streams, shares[:, :, None])[:, 0]


def _combine(streams: Tensor, shares: Tensor) -> Tensor:
    """`shares` is [tokens, streams, results], and the result is [tokens, results, hidden]."""
    if not streams.is_cpu:
        return torch.bmm(shares.mT, streams)
    # On a CPU, the bits of torch's matmul vary by batch.
    out = shares[:, 0, :, None] * streams[:, :1]
    for n in range(1, streams.shape[1]):
        out.addcmul_(shares[:, n, :, None], streams[:, n, None])
    return out
