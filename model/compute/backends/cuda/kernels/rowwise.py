"""The row-wise kernels between a layer's matmuls: RMSNorm and the gated activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.model.compute.backends.cuda.kernels.properties import cdiv, next_power_of_2, row_tile
from tercet.model.compute.backends.interface import Norm
from tercet.model.specs.spec import Activation


def rms_norm(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    """[tokens, width], normalized in float32 and rounded to `dtype`."""
    tokens, width = x.shape
    out = torch.empty(tokens, width, dtype=dtype, device=x.device)
    rows, columns = row_tile(width, max(next_power_of_2(width), 1024))
    _rms_norm[(cdiv(tokens, rows),)](
        *(x.contiguous(), norm.weight, out, tokens, width, float(norm.epsilon)),
        ROWS=rows,
        COLUMNS=columns,
        num_warps=8 if columns > 2048 else 4,
    )
    return out


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """`gate` and `up` are [tokens, width], and may be views of one merged matmul's result."""
    tokens, width = gate.shape
    out = torch.empty(tokens, width, dtype=gate.dtype, device=gate.device)
    rows, columns = row_tile(width)
    _activate[(cdiv(tokens, rows), cdiv(width, columns))](
        *(gate, up, out, gate.stride(0), up.stride(0), tokens, width),
        *(float(activation.limit), float(activation.alpha), float(activation.offset)),
        CUBIC=activation.cubic,
        GATE_SOFTCAP=activation.gate_softcap,
        UP_SOFTCAP=activation.up_softcap,
        ROWS=rows,
        COLUMNS=columns,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    offsets, mask = rows * width + columns, (rows < tokens) & (columns < width)
    values = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    scaled = values * tl.rsqrt(tl.sum(values * values, 1) / width + epsilon)[:, None]
    tl.store(out + offsets, scaled * tl.load(weight + columns, columns < width, 0.0), mask)


@triton.jit(do_not_specialize=["tokens"])
def _activate(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    offset: tl.tensor,
    CUBIC: tl.constexpr,
    GATE_SOFTCAP: tl.constexpr,
    UP_SOFTCAP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (rows < tokens) & (columns < width)
    gate = tl.load(gates + rows * gate_stride + columns, mask, 0.0).to(tl.float32)
    up = tl.load(ups + rows * up_stride + columns, mask, 0.0).to(tl.float32)
    # Not tl.minimum, which would turn a NaN into the limit.
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    argument = gate + CUBIC * gate * gate * gate if CUBIC != 0 else gate
    product = _softcap(up + offset, UP_SOFTCAP) * _softcap(gate, GATE_SOFTCAP)
    tl.store(out + rows * width + columns, product * tl.sigmoid(alpha * argument), mask)


@triton.jit
def _softcap(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """CAP * tanh(x / CAP), unless CAP is 0."""
    if CAP != 0:
        x = CAP * (2 * tl.sigmoid(2 * x / CAP) - 1)
    return x
