"""Routed experts that stay in RAM and run on the CPU's kernels, inside a network on a GPU.

The router runs on the device. Its choices and the layer's input are copied to pinned memory, and
the result comes back the same way. A CUDA graph holds those copies, and is cut in two around the
CPU's part.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tercet.model.compute.backends.cuda.device import run_on_host
from tercet.model.compute.backends.interface import Backend, Expert, FusedMoe
from tercet.model.specs.spec import Activation

_ROWS = 4096  # of the pinned buffers


class HostExperts:
    """Builds the experts of a network's first `layers` MoE layers, on a backend for the CPU."""

    def __init__(self, backend: Backend[Any, Any], layers: int) -> None:
        self.layers_left = layers
        self._backend = backend
        # Layers run one at a time, so they all share these. Graphs rely on their addresses.
        self._buffers: dict[tuple[int, int], Tensor] = {}

    def build(self, experts: Sequence[Expert], activation: Activation) -> FusedMoe:
        self.layers_left -= 1
        moe = self._backend.experts(list(map(_with_host_biases, experts)), activation)
        return partial(self._forward, moe)

    def _forward(self, moe: FusedMoe, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        out = torch.empty_like(x)
        for first in range(0, len(x), _ROWS):
            rows = slice(first, first + _ROWS)
            staged = [self._stage(n, t[rows]) for n, t in enumerate((x, topk_ids, topk_weights))]
            run_on_host(partial(_compute, moe, staged, x.device))
            out[rows].copy_(staged[0], non_blocking=True)
        return out

    def _stage(self, argument: int, values: Tensor) -> Tensor:
        key = (argument, width := values.shape[1])
        if key not in self._buffers:
            self._buffers[key] = torch.zeros(
                _ROWS, width, dtype=values.dtype, pin_memory=values.is_cuda
            )
        return self._buffers[key][: len(values)].copy_(values, non_blocking=True)


def _compute(moe: FusedMoe, staged: Sequence[Tensor], device: torch.device) -> None:
    """Replaces the staged input with the result."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    x, topk_ids, topk_weights = staged
    x.copy_(moe(x, topk_ids, topk_weights))


def _with_host_biases(expert: Expert) -> Expert:
    if expert.biases is None:
        return expert
    gate, up, down = (bias.cpu() for bias in expert.biases)
    return replace(expert, biases=(gate, up, down))
