"""The GPU's two kinds of linear layer.

Calling a layer takes and gives float32, as the `Linear` interface says. The fused blocks call
`apply` instead, which takes and gives the working precision.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tercet.model.compute.backends.cuda.kernels.matmul import matmul, read_rows
from tercet.model.compute.backends.cuda.kernels.properties import DeviceProperties
from tercet.model.compute.backends.cuda.kernels.weights import StackedWeights


class BlasLinear:
    """Unquantized weights, which go to cuBLAS or hipBLAS because those are hard to beat."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = weight
        self.bias = None if bias is None else bias.to(weight)

    def __call__(self, x: Tensor) -> Tensor:
        return self.apply(x.to(self.weight.dtype)).float()

    def apply(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def rows(self, indices: Tensor) -> Tensor:
        return self.weight.index_select(0, indices).float()


class TritonLinear:
    """Quantized weights, or an output head, whose logits BLAS would round to bfloat16."""

    def __init__(
        self, stacked: StackedWeights, dtype: torch.dtype, properties: DeviceProperties
    ) -> None:
        self._stacked = stacked
        self._dtype = dtype
        self._properties = properties

    def __call__(self, x: Tensor) -> Tensor:
        return matmul(
            x.to(self._dtype).contiguous(), self._stacked, torch.float32, self._properties
        )

    def apply(self, x: Tensor) -> Tensor:
        return matmul(x, self._stacked, self._dtype, self._properties)

    def rows(self, indices: Tensor) -> Tensor:
        return read_rows(self._stacked, indices)


def merge_linears(layers: Sequence[BlasLinear]) -> BlasLinear:
    """One layer that computes all the layers' outputs, concatenated.

    Their weights become views of the merged weight, so that none is held twice.
    """
    biases = [layer.bias for layer in layers if layer.bias is not None]
    weight = torch.cat([layer.weight for layer in layers])
    merged = BlasLinear(weight, torch.cat(biases) if biases else None)
    views = torch.split(weight, [len(layer.weight) for layer in layers])
    for layer, view in zip(layers, views, strict=True):
        layer.weight = view
    return merged
