"""The matmul kernel for float and quantized weights, which it dequantizes a tile at a time.

The same kernel is the grouped matmul of fused MoE. There, each output row belongs to a pair of a
token and one of its top-k experts. The pairs are sorted by expert on the device, and the grid is
large enough for any routing, so the host never needs to read the routing.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.model.compute.backends.cuda.kernels.dequantize import (
    dequantize_blocks,
    dequantize_scaled,
)
from tercet.model.compute.backends.cuda.kernels.properties import (
    DeviceProperties,
    cdiv,
    next_power_of_2,
)
from tercet.model.compute.backends.cuda.kernels.weights import CODE_BYTES, StackedWeights
from tercet.model.specs.blocks import BLOCK_TYPES

# BLOCK_M (rows), BLOCK_N (outputs), BLOCK_K (inputs) and warps. With few rows a matmul is bound by
# reading the weights, so the small tile spreads the outputs over many programs.
_SMALL_TILE, _MEDIUM_TILE, _LARGE_TILE = (16, 32, 256, 4), (64, 64, 128, 4), (128, 128, 64, 8)
ROW_COUNTS = (1, 17, 129)  # rows for each matrix that select each of the three tiles
_READ_TILE = (8, 256)  # rows and inputs


@dataclass(frozen=True, slots=True)
class ExpertAssignment:
    """The pairs sorted by expert. Pair number p is choice p % top_k of token p // top_k."""

    order: Tensor  # int32 [pairs]: the first expert's pairs, then the second's, and so on
    counts: Tensor  # int32 [experts]


def matmul(
    x: Tensor,
    stacked: StackedWeights,
    dtype: torch.dtype,
    properties: DeviceProperties,
    assignment: ExpertAssignment | None = None,
) -> Tensor:
    """Contiguous [rows, inputs] to [rows, outputs] in `dtype`.

    With an `assignment`, the result has a row for each pair, and `x` has a row for each token or
    for each pair. The row of a pair that has no expert is left unwritten.
    """
    (matrices, outputs, _), inputs = stacked.codes.shape, stacked.storage.inputs
    if x.dim() != 2 or x.shape[1] != inputs or not x.is_contiguous():
        raise ValueError(f"expected contiguous rows of {inputs}, got {list(x.shape)}")
    count = len(assignment.order) if assignment else len(x)
    out = torch.empty(count, outputs, dtype=dtype, device=x.device)
    if not count:
        return out
    rows_per_matrix = count / matrices
    if rows_per_matrix <= 16:
        block_m, block_n, block_k, warps = _SMALL_TILE
    elif rows_per_matrix <= 128:
        block_m, block_n, block_k, warps = _MEDIUM_TILE
    else:
        block_m, block_n, block_k, warps = _LARGE_TILE
    if x.element_size() > 2 or (stacked.scales is None and block_k > 64):
        block_k //= 2  # to fit shared memory
    # With an assignment, each expert may end in a partial tile, and every tile has a row.
    tiles = min(count, count // block_m + matrices) if assignment else cdiv(count, block_m)
    _matmul[(cdiv(outputs, block_n), tiles)](
        *(x, stacked.bias, out),
        *((assignment.order, assignment.counts) if assignment else (None, None)),
        *(count, count // len(x), matrices, outputs),
        **_weight_arguments(stacked, block_k),
        MATRICES=next_power_of_2(matrices),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=warps,
        num_stages=properties.num_stages,
    )
    return out


def read_rows(stacked: StackedWeights, indices: Tensor) -> Tensor:
    """These rows of the first matrix, as float32."""
    if stacked.scales is None:
        return stacked.codes[0].index_select(0, indices).float()
    count, inputs, (rows, block_k) = len(indices), stacked.storage.inputs, _READ_TILE
    out = torch.empty(count, inputs, dtype=torch.float32, device=indices.device)
    _read_rows[(cdiv(count, rows), cdiv(inputs, block_k))](
        indices.contiguous(), out, count, ROWS=rows, **_weight_arguments(stacked, block_k)
    )
    return out


def _weight_arguments(stacked: StackedWeights, block_k: int) -> dict[str, Any]:
    """`RUN` is the inputs in a block, or otherwise those of a tile that share a scale."""
    format, inputs, group = stacked.storage.format, stacked.storage.inputs, stacked.storage.group
    run, code_bytes, scale_bytes = block_k if group >= inputs else math.gcd(group, block_k), 0, 0
    if format and format in BLOCK_TYPES:
        run, code_bytes = BLOCK_TYPES[format].inputs, len(CODE_BYTES[format])
        scale_bytes = BLOCK_TYPES[format].bytes - code_bytes
    return {
        "codes": stacked.codes,
        "scales": stacked.scales,
        "row_scales": stacked.row_scales,
        "codebook": stacked.codebook,
        "inputs": inputs,
        "group": group,
        "FORMAT": format,
        "RUN": run,
        "CODE_BYTES": code_bytes,
        "SCALE_BYTES": scale_bytes,
        "BLOCK_K": block_k,
    }


@triton.jit(do_not_specialize=["count", "fan_out", "matrices"])
def _matmul(
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    count: tl.tensor,
    fan_out: tl.tensor,
    matrices: tl.tensor,
    outputs: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    codebook: tl.tensor,
    inputs: tl.tensor,
    group: tl.tensor,
    FORMAT: tl.constexpr,
    RUN: tl.constexpr,
    CODE_BYTES: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
    MATRICES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    # Columns past the end repeat the last row of weights, so that loading needs no mask for them.
    weight_rows = tl.minimum(columns, outputs - 1).to(tl.int64)
    if order is None:
        rows = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
        row_mask = rows < count
    else:
        matrix, first, end = _find_expert(counts, matrices, MATRICES, BLOCK_M)
        if matrix >= matrices:
            return
        row_mask = first + tl.arange(0, BLOCK_M) < end
        rows = tl.load(order + first + tl.arange(0, BLOCK_M), row_mask, 0)
        weight_rows += matrix.to(tl.int64) * outputs
    sources = x + (rows // fan_out).to(tl.int64)[None, :] * inputs

    # The weights are the left operand, which the tensor cores take from registers.
    acc = tl.full((BLOCK_N, BLOCK_M), 0.0, tl.float32)
    for base in range(0, inputs, BLOCK_K):
        offsets = base + tl.arange(0, BLOCK_K)
        values = tl.load(
            sources + offsets[:, None], row_mask[None, :] & (offsets < inputs)[:, None], 0.0
        )
        weights = _load_tile(
            codes, scales, codebook, weight_rows, base, inputs, group,
            FORMAT, RUN, CODE_BYTES, SCALE_BYTES, BLOCK_K,
        )  # fmt: skip
        acc = tl.dot(weights.to(values.dtype), values, acc, input_precision="ieee")
    if row_scales is not None:
        acc *= tl.load(row_scales + weight_rows)[:, None]
    if bias is not None:
        acc += tl.load(bias + weight_rows)[:, None]
    targets = out + rows.to(tl.int64)[None, :] * outputs + columns[:, None]
    tl.store(targets, acc, (columns < outputs)[:, None] & row_mask[None, :])


@triton.jit
def _find_expert(
    counts: tl.tensor, matrices: tl.tensor, MATRICES: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, its first index into `order`, and the end of that expert's pairs.

    A program that the routing leaves without work gets an expert of `matrices` or more.
    """
    index = tl.arange(0, MATRICES)
    sizes = tl.load(counts + index, index < matrices, 0)
    tiles = (sizes + BLOCK_M - 1) // BLOCK_M
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(1)
    matrix = tl.sum(earlier.to(tl.int32))
    start = tl.sum(tl.where(earlier, sizes, 0))
    tile = tl.program_id(1) - tl.sum(tl.where(earlier, tiles, 0))
    return matrix, start + tile * BLOCK_M, start + tl.load(counts + matrix, matrix < matrices, 0)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["indices"])
def _read_rows(
    indices: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    codebook: tl.tensor,
    inputs: tl.tensor,
    group: tl.tensor,
    FORMAT: tl.constexpr,
    RUN: tl.constexpr,
    CODE_BYTES: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    places, base = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * BLOCK_K
    rows = tl.load(indices + places, places < count, 0).to(tl.int64)
    values = _load_tile(
        codes, scales, codebook, rows, base, inputs, group,
        FORMAT, RUN, CODE_BYTES, SCALE_BYTES, BLOCK_K,
    )  # fmt: skip
    if row_scales is not None:
        values *= tl.load(row_scales + rows)[:, None]
    columns = (base + tl.arange(0, BLOCK_K))[None, :]
    targets = out + places.to(tl.int64)[:, None] * inputs + columns
    tl.store(targets, values, (places < count)[:, None] & (columns < inputs))


@triton.jit
def _load_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    codebook: tl.tensor,
    rows: tl.tensor,
    base: tl.tensor,
    inputs: tl.tensor,
    group: tl.tensor,
    FORMAT: tl.constexpr,
    RUN: tl.constexpr,
    CODE_BYTES: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The weights of `rows` for `BLOCK_K` inputs from `base` on. Any past the end are finite."""
    if scales is None:
        offsets = (base + tl.arange(0, BLOCK_K))[None, :]
        weights = tl.load(codes + rows[:, None] * inputs + offsets, offsets < inputs, 0.0)
    elif CODE_BYTES == 0:
        weights = dequantize_scaled(codes, scales, rows, base, inputs, group, FORMAT, RUN, BLOCK_K)
    else:
        weights = dequantize_blocks(
            codes, scales, codebook, rows, base, inputs,
            FORMAT, RUN, CODE_BYTES, SCALE_BYTES, BLOCK_K,
        )  # fmt: skip
    return weights
