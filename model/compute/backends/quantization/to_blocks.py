"""`--quantize int8` and `int4` on a GPU, which round weights to GGUF's Q8_0 and IQ4_NL.

The Triton kernels read those types anyway. They multiply in floats, so activations are not rounded
and need no Hadamard transform, as they do on a CPU. Both types have a float16 scale for 32 weights.
"""

import gguf
import torch
from torch import Tensor
from torch.nn import functional

from tercet.model.compute.backends.quantization.blocks import BlockRows
from tercet.model.compute.backends.quantization.integer_blocks import pack_nibbles

_BLOCK = 32
IQ4_LEVELS: tuple[int, ...] = gguf.quants.IQ4_NL.kvalues
# The values to which the candidate scales map a block's largest weight.
_STRETCHES = (*range(-148, -105, 6), *range(101, 132, 6))


def quantize_rows(type: str, rows: Tensor) -> BlockRows:
    """On the device of `rows`, whose last block is padded with zeros."""
    weights = functional.pad(rows.float(), (0, -rows.shape[1] % _BLOCK)).reshape(-1, _BLOCK)
    scales, codes = {"Q8_0": _round_to_int8, "IQ4_NL": _round_to_levels}[type](weights)
    return BlockRows(type, torch.cat([scales.view(torch.uint8), codes], dim=1).view(len(rows), -1))


def _round_to_int8(weights: Tensor) -> tuple[Tensor, Tensor]:
    scales = (weights.abs().amax(1, keepdim=True) / 127).half()
    codes = (weights / scales).nan_to_num_(0).round_().clamp_(-127, 127)
    return scales, codes.to(torch.int8).view(torch.uint8)


def _round_to_levels(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Of the candidate scales, keep the one that leaves the least squared error."""
    levels = torch.tensor(IQ4_LEVELS, dtype=torch.float32, device=weights.device)
    edges = (levels[:-1] + levels[1:]) / 2
    peaks = weights.gather(1, weights.abs().argmax(1, keepdim=True))
    normalized = (weights / peaks).nan_to_num_(0)
    best_scales, best_gains = torch.zeros_like(peaks), torch.zeros_like(peaks)
    for stretch in _STRETCHES:
        nearest = levels[torch.bucketize(normalized * stretch, edges)]
        dots = (nearest * normalized).sum(1, keepdim=True)
        scales = dots / nearest.square().sum(1, keepdim=True)
        gains = scales * dots  # With the least-squares scale, the squared error falls by this.
        best_scales = scales.where(gains > best_gains, best_scales)
        best_gains = gains.maximum(best_gains)
    scales = (best_scales * peaks).half()
    codes = torch.bucketize((weights / scales).nan_to_num_(0), edges)
    return scales, pack_nibbles(codes.to(torch.uint8), _BLOCK)
