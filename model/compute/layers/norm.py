"""RMS normalization, for the layers that no backend fuses."""

import torch
from torch import Tensor

from tercet.model.compute.backends.interface import Norm


class RmsNorm:
    """Equals the reference's `rms_norm`, in two passes over the input and with one temporary.

    With several `streams`, it takes [tokens, streams, size], and each stream has its own weights.
    """

    def __init__(self, norm: Norm, streams: int = 1) -> None:
        self.size = len(norm.weight) // streams
        self._weight = norm.weight.view(streams, -1).squeeze(0) * self.size**0.5
        self._epsilon = norm.weight.new_tensor(self.size * norm.epsilon)

    def __call__(self, x: Tensor) -> Tensor:
        lengths: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        return x.mul(self._weight).div_(lengths.mul_(lengths).add_(self._epsilon).sqrt_())
