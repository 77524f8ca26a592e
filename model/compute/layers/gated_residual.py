"""Qwen4's gated residual: the residual is several streams, [tokens, streams, hidden].

A sublayer reads the mean of the normalized streams, under a gate for each of their values. Its
result is added to every stream, under a gate for each stream. The streams never mix.
"""

from tercet.model.compute.layers.context import BuildContext
from tercet.model.specs.spec import GatedResidualSpec
from tercet.model.specs.tensors import NormSpec


class GatedResidual:
    def __init__(self, norm: NormSpec, spec: GatedResidualSpec, build: BuildContext) -> None:
        load, kernels = build.load, build.load.rowwise
        down, up = load.linear(spec.down), load.linear(spec.up)
        self.read = kernels.gated_read(load.norm(norm), spec.streams, spec.rank, down, up)
        self.write = kernels.gated_write
