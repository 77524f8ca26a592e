"""A checkpoint's tensor as torch reads it. Nothing is read until the tensor is sliced."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tercet.model.checkpoint.entries import TensorEntry
from tercet.model.checkpoint.packed import Packing
from tercet.model.checkpoint.tensors import Scaling, TensorIndex
from tercet.model.compute.backends.quantization.blocks import BlockRows
from tercet.model.compute.backends.quantization.fp8_fp4 import (
    BlockScaledRows,
    scale_values,
)
from tercet.model.compute.weights.disk_table import TablePart
from tercet.model.compute.weights.mapping import DTYPES, as_index, mapped
from tercet.model.compute.weights.repack import PackedReader
from tercet.model.specs.precision import Encoding
from tercet.model.specs.tensors import TensorSpec, TensorView


@dataclass(frozen=True)
class StoredTensor(TensorView):
    """Slicing it reads those rows, dequantized if they are stored so. It is a `Matrix`."""

    entry: TensorEntry
    scaling: Scaling | None = None
    packing: Packing | None = None

    @classmethod
    def find(cls, tensors: TensorIndex, spec: TensorSpec) -> "StoredTensor":
        stored = tensors.locate(spec)
        view = stored.view_of(spec)
        return cls(
            stored.entry,
            stored.scaling,
            stored.packing,
            picks=view.picks,
            is_transposed=view.is_transposed,
        )

    @property
    def name(self) -> str:
        """Differs between any two views that hold different weights."""
        if not self._is_quantized and self.shape == self.entry.shape and not self.is_transposed:
            return self.entry.name
        picks = [p if isinstance(p, int) else f"{p.start}:{p.stop}:{p.step}" for p in self.picks]
        return f"{self.entry.name}[{','.join(map(str, picks))}]{'.T' * self.is_transposed}"

    @property
    def dtype(self) -> torch.dtype:
        """The type of the rows that slicing gives."""
        if self.scaling:
            return torch.bfloat16 if self.scaling.float_type == "bfloat16" else torch.float32
        return torch.float32 if self.packing else DTYPES[self.entry.stored_as]

    @property
    def encoding(self) -> Encoding | None:
        """The format of `block_scaled_rows`, or None if the view can be read only as floats."""
        return self.scaling.encoding_of(self) if self.scaling else None

    @property
    def group(self) -> int:
        """How many of a row's inputs share a scale, where there is an `encoding`."""
        assert self.scaling is not None
        return self.scaling.block[1]

    @cached_property
    def blocks(self) -> BlockRows | None:
        """A packed matrix's codes and scales in memory of their own, for the CPU's kernels."""
        if self.packing is None or (type := self.packing.encoding_of(self)) is None:
            return None
        rows = self.picks[-2]
        assert isinstance(rows, range)
        return self._packed_reader().repack(rows, self._columns(), type)

    def __getitem__(self, rows: slice) -> Tensor:
        view = self.select(0, rows) if self.picks else self
        if self.packing:
            values = view._unpacked()
        elif self.scaling:
            values = view._dequantized().to(self.dtype)
        else:
            values = mapped(self.entry)[as_index(view.picks)]
        return values.mT if self.is_transposed else values

    def table_part(self) -> TablePart:
        if self.scaling is None:
            return TablePart(self.entry)
        if math.prod(self.scaling.grid) > 1:
            return TablePart(self.entry, row_scales=self.scaling.scales, group=self.group)
        return TablePart(self.entry, float(scale_values(mapped(self.scaling.scales).view(1))))

    def block_scaled_rows(self, rows: slice = slice(None)) -> BlockScaledRows:
        """Those rows' codes and scales, in memory of their own."""
        if self.encoding is None:
            raise ValueError(f"{self.name} is not block-scaled")
        part = self.select(0, rows)._covering()
        return replace(part, codes=part.codes.clone(memory_format=torch.contiguous_format))

    @property
    def _is_quantized(self) -> bool:
        return self.scaling is not None or self.packing is not None

    def _columns(self) -> range:
        columns = self.picks[-1]
        assert isinstance(columns, range)
        return columns

    def _covering(self) -> BlockScaledRows:
        """The stored rows of the view, from the start of its first group of columns."""
        *stack, rows, _ = self.picks
        assert self.scaling is not None and isinstance(rows, range)
        encoding, (height, width) = self.scaling.encoding, self.scaling.block
        columns = self._columns()
        groups = slice(columns.start // width, -(-columns.stop // width))
        codes = mapped(self.entry).view(torch.uint8).flatten(len(self.picks) - 1)
        scales = mapped(self.scaling.scales).view(self.scaling.grid)[as_index(stack)]
        scales = scales[..., (torch.arange(len(rows)) * rows.step + rows.start) // height, groups]
        if encoding == "fp4":
            span = slice(groups.start * width // 2, groups.stop * width // 2)
        else:
            span, scales = slice(groups.start * width, columns.stop), scale_values(scales)
        return BlockScaledRows(
            encoding, codes[*as_index([*stack, rows]), span], scales.contiguous(), width
        )

    def _dequantized(self) -> Tensor:
        columns = self._columns()
        values = self._covering().dequantize()[..., columns.start % self.group :: columns.step]
        return values[..., : len(columns)]

    def _unpacked(self) -> Tensor:
        assert self.packing is not None
        *stack, rows, _ = self.picks
        assert isinstance(rows, range)
        if stack and isinstance(stack[0], range):
            return torch.stack([self.expert(n)._unpacked() for n in range(len(stack[0]))])
        return self._packed_reader().dequantize(rows, self._columns())

    def _packed_reader(self) -> PackedReader:
        assert self.packing is not None
        stack = tuple(pick for pick in self.picks[:-2] if isinstance(pick, int))
        return PackedReader(self.entry, self.packing, stack)
