"""An embedding table that stays in its files, whose rows are read as tokens need them.

Rows are read with `pread`, and not through a map. So they are only ever in the system's page cache,
which it can reclaim, and a row doesn't bring the pages around it into memory.
"""

import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tercet.model.checkpoint.entries import FP8, TensorEntry
from tercet.model.compute.backends.quantization.blocks import BlockRows
from tercet.model.compute.weights.mapping import DTYPES
from tercet.model.errors import StartupError
from tercet.model.specs.blocks import BLOCK_TYPES

_CAN_ADVISE = hasattr(os, "posix_fadvise")  # macOS can't.
_BYTE_FLOATS = {FP8: torch.float8_e4m3fn} | dict.fromkeys(("F8_E8M0", "U8"), torch.float8_e8m0fnu)


@dataclass(frozen=True, slots=True)
class TablePart:
    entry: TensorEntry  # [rows, width]
    scale: float = 1.0
    row_scales: TensorEntry | None = None  # [rows, groups], each for `group` of a row's values
    group: int = 0


class DiskTable:
    """All of `parts` but the last have the same number of rows."""

    def __init__(self, parts: Sequence[TablePart]) -> None:
        first = parts[0].entry
        self.rows, self._part_rows = sum(part.entry.shape[0] for part in parts), first.shape[0]
        self._stored_as, self._row_bytes = (
            first.stored_as,
            (first.end - first.start) // first.shape[0],
        )
        for part in parts:
            part.entry.check_type(first.stored_as)
        descriptors = {file: self._open(file) for file in {part.entry.file for part in parts}}
        self._places = [(descriptors[part.entry.file], part.entry.start) for part in parts]
        is_scaled = any(part.scale != 1 for part in parts)
        self._scales = torch.tensor([part.scale for part in parts]) if is_scaled else None
        self._name, self._group = first.name, parts[0].group
        scales = [TablePart(part.row_scales) for part in parts if part.row_scales]
        if len(scales) not in (0, len(parts)):
            raise StartupError(f"The parts of {first.name} are not quantized alike.")
        self._row_scales = DiskTable(scales) if scales else None

    def __call__(self, indices: Tensor) -> Tensor:
        """From int64 of any shape to float32 [*that shape, width]."""
        numbers = indices.flatten().tolist()
        if not 0 <= min(numbers) <= max(numbers) < self.rows:
            raise IndexError(f"{self._name} has only {self.rows} rows")
        size, reads = self._row_bytes, []
        for index in numbers:
            descriptor, start = self._places[index // self._part_rows]
            reads.append((descriptor, start + index % self._part_rows * size))
        for descriptor, offset in reads if _CAN_ADVISE else ():  # The disk then seeks all at once.
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
        data = bytearray().join(os.pread(descriptor, size, offset) for descriptor, offset in reads)
        if len(data) < len(reads) * size:
            raise OSError(f"the file that holds {self._name} has become shorter")
        values = self._decode(torch.frombuffer(data, dtype=torch.uint8).view(-1, size))
        values = values.view(*indices.shape, -1)
        if self._row_scales:
            scales = self._row_scales(indices).repeat_interleave(self._group, dim=-1)
            values *= scales[..., : values.shape[-1]]
        if self._scales is not None:
            values *= self._scales[indices // self._part_rows, None]
        return values

    def _decode(self, data: Tensor) -> Tensor:
        if self._stored_as in BLOCK_TYPES:
            return BlockRows(self._stored_as, data).dequantize()
        return data.view(_BYTE_FLOATS.get(self._stored_as) or DTYPES[self._stored_as]).float()

    def _open(self, file: Path) -> int:
        try:
            descriptor = os.open(file, os.O_RDONLY)
        except OSError as error:
            raise StartupError(
                f"{file} can't be read ({error}). Download the model again."
            ) from None
        weakref.finalize(self, os.close, descriptor)
        if _CAN_ADVISE:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return descriptor
