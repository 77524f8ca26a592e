"""The fused steps between a layer's products: normalization, and the gated activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model.compute.kernels.backend import Activation, Norm
from model.compute.kernels.triton.chip import ceiling, power_of_two

_COLUMNS = 1024


def rms_norm(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    """Contiguous [tokens, width], normalized in float32 and rounded to `dtype`."""
    tokens, width = x.shape
    out = torch.empty(tokens, width, dtype=dtype, device=x.device)
    tile = power_of_two(width)
    warps = min(max(tile // 512, 1), 8)
    _rms_norm[(tokens,)](x, norm.weight, out, width, norm.epsilon, TILE=tile, num_warps=warps)
    return out


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """Both are [tokens, width], and may be the two halves of one product."""
    tokens, width = gate.shape
    out = torch.empty(tokens, width, dtype=gate.dtype, device=gate.device)
    _activate[(tokens, ceiling(width, _COLUMNS))](
        *(gate, up, out, gate.stride(0), up.stride(0), width),
        *(float(activation.limit), float(activation.alpha), float(activation.offset)),
        TILE=_COLUMNS,
    )
    return out


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * width
    columns = tl.arange(0, TILE)
    inside = columns < width
    row = tl.load(x + start + columns, inside, 0.0).to(tl.float32)
    scaled = row * tl.rsqrt(tl.sum(row * row) / width + epsilon)
    tl.store(out + start + columns, scaled * tl.load(weight + columns, inside, 0.0), inside)


@triton.jit
def _activate(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    width: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    offset: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < width
    gate = tl.load(gates + token * gate_stride + columns, inside, 0.0).to(tl.float32)
    up = tl.load(ups + token * up_stride + columns, inside, 0.0).to(tl.float32)
    # Not tl.minimum, which would turn a NaN into the limit.
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    tl.store(out + token * width + columns, (up + offset) * gate * tl.sigmoid(alpha * gate), inside)
