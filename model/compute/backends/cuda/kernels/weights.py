"""The layout in which the matmul kernel reads weights, and their upload to the device.

Quantized weights keep their codes and their size. A block's codes are parted from the rest of its
bytes, which are called its scales. Most blocks have an odd size, but their codes are a multiple of
16 bytes, so on their own they can be read with aligned vector loads.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from tercet.model.compute.backends.interface import BlockScaledMatrix, Matrix, blocks_of, row_slices
from tercet.model.compute.backends.quantization.blocks import BlockRows, codebook
from tercet.model.compute.backends.quantization.to_blocks import quantize_rows
from tercet.model.specs.blocks import BLOCK_TYPES, INTEGER_BLOCKS

_SLICE_ELEMENTS = 1 << 23  # Quantizing a slice takes about ten float32 copies of it.
CODE_BYTES = {  # of a block
    **dict.fromkeys(("Q4_0", "IQ4_NL"), range(2, 18)),
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_S"), range(2, 66)),
    "Q4_1": range(4, 20),
    "Q5_0": range(6, 22),
    "Q5_1": range(8, 24),
    "Q8_0": range(2, 34),
    "Q2_K": range(16, 80),
    "Q3_K": range(96),
    "Q4_K": range(16, 144),
    "Q5_K": range(16, 176),
    "Q6_K": range(192),
    "IQ4_XS": range(8, 136),
    "MXFP4": range(1, 17),
    "NVFP4": range(4, 36),
    "IQ3_XXS": range(2, 98),
    "IQ1_S": range(2, 50),
    "IQ1_M": range(48),
    **{name: range(block.code_bytes) for name, block in INTEGER_BLOCKS.items()},
}


@dataclass(frozen=True, slots=True)
class QuantizedMatrix:
    """A `Matrix` that is rounded to blocks on the device as it is read."""

    source: Matrix
    type: str
    device: torch.device

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def block_rows(self, rows: slice) -> BlockRows:
        return quantize_rows(self.type, self.source[rows].to(self.device))

    def __getitem__(self, rows: slice) -> Tensor:
        blocks = self.block_rows(rows)
        return replace(blocks, data=blocks.data.cpu()).dequantize()[:, : self.shape[1]]


@dataclass(frozen=True, slots=True)
class Storage:
    """How a matrix is held. Only matrices that agree in this can share a kernel launch."""

    format: str | None  # an `Encoding`, one of `BLOCK_TYPES`, or None for floats
    inputs: int  # Where blocks have a column order, this counts the stored columns.
    group: int = 1  # how many inputs share a scale in an `Encoding`
    column_order: tuple[int, ...] | None = None  # as in `BlockRows`

    @classmethod
    def of(cls, matrix: Matrix) -> "Storage":
        if isinstance(matrix, QuantizedMatrix):
            return cls(matrix.type, matrix.shape[1])
        if (blocks := blocks_of(matrix)) is not None:
            order = None if blocks.column_order is None else tuple(blocks.column_order.tolist())
            return cls(blocks.type, blocks.shape[1], column_order=order)
        if encoding := getattr(matrix, "encoding", None):
            return cls(encoding, matrix.shape[1], cast(BlockScaledMatrix, matrix).group)
        return cls(None, matrix.shape[1])


@dataclass(frozen=True, slots=True)
class StackedWeights:
    """Matrices of one shape: those of a layer's experts, or the one of a linear layer."""

    storage: Storage
    codes: Tensor  # [matrices, outputs, values or bytes]
    scales: Tensor | None = None  # [matrices, outputs, groups or bytes]
    bias: Tensor | None = None  # float32 [matrices, outputs]
    row_scales: Tensor | None = None  # float32 [matrices, outputs]: NVFP4's global scales
    codebook: Tensor | None = None


def load_stacked(
    members: Sequence[Sequence[Matrix]],
    bias: Tensor | None,
    dtype: torch.dtype,
    device: torch.device,
) -> StackedWeights:
    """Stack one matrix for each member, made by concatenating that member's matrices.

    They must all have one `Storage`. Floats are converted to `dtype`.
    """
    matrices = [matrix for member in members for matrix in member]
    shape = (len(members), sum(matrix.shape[0] for matrix in members[0]))
    storage = Storage.of(matrices[0])
    bias = None if bias is None else bias.to(device, torch.float32).reshape(shape).contiguous()
    if storage.format is None:
        floats = load_floats(matrices, dtype, device).view(*shape, storage.inputs)
        return StackedWeights(storage, floats, bias=bias)
    wholes: list[Tensor] = []
    start = 0
    for parts in (parts for matrix in matrices for parts in _quantized_slices(matrix, device)):
        wholes = wholes or [part.new_empty(shape[0] * shape[1], *part.shape[1:]) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[start : start + len(part)].copy_(part)
        start += len(parts[0])
    codes, scales, *row_scales = (whole.view(*shape, -1) for whole in wholes)
    table = codebook(storage.format)
    return StackedWeights(
        storage,
        *(codes, scales, bias),
        row_scales[0] if row_scales else None,
        None if table is None else table.to(device),
    )


def _quantized_slices(matrix: Matrix, device: torch.device) -> Iterator[list[Tensor]]:
    """Some rows' codes and scales at a time, and in NVFP4 their global scales, on the device."""
    outputs, inputs = matrix.shape
    step = max(1, _SLICE_ELEMENTS // inputs)
    for rows in (slice(first, min(first + step, outputs)) for first in range(0, outputs, step)):
        if isinstance(matrix, QuantizedMatrix):
            yield _parted(matrix.block_rows(rows), device)
        elif (blocks := blocks_of(matrix)) is not None:
            yield _parted(blocks[rows], device)
        else:
            part = cast(BlockScaledMatrix, matrix).block_scaled_rows(rows)
            yield [part.codes.to(device), part.scales.to(device)]


def _parted(rows: BlockRows, device: torch.device) -> list[Tensor]:
    data = rows.data if rows.row_order is None else rows.data[rows.row_order]
    blocks = torch.unflatten(data.to(device), 1, (-1, BLOCK_TYPES[rows.type].bytes))
    span = CODE_BYTES[rows.type]
    before, codes, after = blocks.tensor_split([span.start, span.stop], dim=2)
    parts = [codes, torch.cat([before, after], dim=2)]
    if rows.type == "NVFP4":
        parts.append(torch.full((len(rows),), float(rows.global_scale), device=device))
    return parts


def load_floats(matrices: Sequence[Matrix], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The concatenated matrices on the device, dequantized to `dtype` a slice at a time."""
    outputs = sum(matrix.shape[0] for matrix in matrices)
    weight = torch.empty(outputs, matrices[0].shape[1], dtype=dtype, device=device)
    for start, rows in row_slices(matrices):
        weight[start : start + len(rows)].copy_(rows)
    return weight
