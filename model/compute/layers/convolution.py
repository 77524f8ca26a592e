"""Inkling's causal convolution over time, whose last inputs lie in a sequence's slot."""

from torch import Tensor

from tercet.model.compute.kv_cache.allocator import Table
from tercet.model.compute.layers.context import ForwardContext
from tercet.model.compute.layers.sparse_attention.packed import packed_metadata
from tercet.model.compute.weights.loader import WeightLoader
from tercet.model.specs.spec import ConvolutionSpec


class ShortConvolution:
    """The layer may run several times in a step, so each call names its ring buffer."""

    def __init__(self, spec: ConvolutionSpec, load: WeightLoader) -> None:
        weight = load.parameter(spec.weight)
        taps = weight if spec.is_newest_first else weight[:, 0].T.flip(0).contiguous()
        taps[0] += 1  # The input is added to the output.
        self._channels = taps.shape[1]
        scale = (spec.taps * (2 if spec.heads else 1) + 1) ** -0.5
        self._convolve = load.rowwise.convolution(taps, spec.heads or 1, scale)

    def __call__(self, x: Tensor, ring: Table, context: ForwardContext) -> Tensor:
        """`x` has the channels, and then what each token adds to each head's taps, if it does."""
        added = None
        if x.shape[1] > self._channels:
            x, added = x.tensor_split([self._channels], dim=1)
        access = packed_metadata(context).ring_access(ring)
        return self._convolve(access.advance(ring, x), access.rows, added)
