"""Qwen4's gated residual: the residual is several streams, [tokens, streams, hidden].

A sublayer reads the mean of the normalized streams, under a gate for each of their values. Its
result is added to every stream, under a gate for each stream. The streams never mix.
"""

from functools import reduce

import torch
from torch import Tensor

from tercet.model.compute.backends.reference.backend import sigmoid
from tercet.model.compute.layers.context import BuildContext
from tercet.model.compute.layers.norm import RmsNorm
from tercet.model.specs.spec import GatedResidualSpec
from tercet.model.specs.tensors import NormSpec


class GatedResidual:
    def __init__(self, norm: NormSpec, spec: GatedResidualSpec, build: BuildContext) -> None:
        load, self._spec = build.load, spec
        self._norm = RmsNorm(load.norm(norm), spec.streams)
        self._down, self._up = load.linear(spec.down), load.linear(spec.up)

    def read(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """The sublayer's input, and the gates by which it writes: [tokens, streams], if any."""
        count, rank, normalized = self._spec.streams, self._spec.rank, self._norm(streams)
        logits = self._down(normalized.flatten(1)).div_(count)
        gates = sigmoid(logits)
        read = sigmoid(self._up(logits[:, :rank] * gates[:, :rank])).view_as(streams)
        return reduce(torch.add, read.mul_(normalized).unbind(1)) / count, gates[:, rank:] * 2

    def write(self, streams: Tensor, result: Tensor, gates: Tensor) -> Tensor:
        return streams.add_(gates[:, :, None] * result[:, None])
