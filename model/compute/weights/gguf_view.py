"""A GGUF model's tensors as torch reads them, with the converter's changes undone.

Quantized matrices are offered as blocks that stay in the mapped file, so they are never copied.
Anything that is wanted as floats is read into memory of its own, and not through the map, whose
pages would then count a second time in the process's memory.
"""

import mmap
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from tercet.model.checkpoint.entries import TensorEntry
from tercet.model.checkpoint.gguf.tensors import GgufLocation, GgufTensors
from tercet.model.compute.backends.pages import prefer_huge_pages
from tercet.model.compute.backends.quantization.blocks import BlockRows
from tercet.model.compute.weights.disk_table import TablePart
from tercet.model.compute.weights.mapping import DTYPES, as_index
from tercet.model.errors import StartupError
from tercet.model.specs.blocks import BLOCK_TYPES
from tercet.model.specs.families.gguf_layout import Swap
from tercet.model.specs.tensors import TensorSpec


class GgufWeights:
    """`Weights`. Each file is mapped once, and stays so while any of its blocks is in use."""

    def __init__(self, tensors: GgufTensors) -> None:
        self._tensors = tensors
        self._maps: dict[Path, Tensor] = {}

    def __call__(self, tensor: TensorSpec) -> "GgufView":
        return GgufView(self, tensor, self._tensors.locate(tensor))

    def mapped(self, entry: TensorEntry) -> Tensor:
        """The bytes of the tensor's whole file, which must not be written to."""
        if entry.file not in self._maps:
            self._maps[entry.file] = _map(entry.file)
        if (whole := self._maps[entry.file]).numel() < entry.end:
            raise _changed(entry.file, "it has become shorter")
        return whole


@dataclass(frozen=True)
class GgufView:
    """A `Matrix`. Slicing it reads those rows, dequantized if they are stored so."""

    weights: GgufWeights
    spec: TensorSpec
    location: GgufLocation

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def name(self) -> str:
        """Differs between any two views that hold different weights."""
        return f"{self.spec.name}{self.spec.picks}{'.T' * self.spec.is_transposed}"

    @property
    def dtype(self) -> torch.dtype:
        """The type of the rows that slicing gives."""
        if self.location.scale or self.location.converted.values:
            return torch.float32
        return DTYPES.get(self.location.entry.stored_as, torch.float32)

    @cached_property
    def blocks(self) -> BlockRows | None:
        """Where the view cuts through blocks, their other columns are padding."""
        location = self.location
        if (encoding := location.encoding_of(self.spec)) is None:
            return None
        block, (rows, columns) = BLOCK_TYPES[encoding], self.spec.picks
        assert isinstance(rows, range) and isinstance(columns, range)
        stride, entry, order = block.row_bytes(location.width), location.entry, self._column_order
        before, after = columns.start % block.inputs, -columns.stop % block.inputs
        if before or after:
            order = torch.arange(before, before + len(columns))
        start = entry.start + location.rows.start * stride + block.row_bytes(columns.start - before)
        size = len(location.rows), block.row_bytes(before + len(columns) + after)
        data = self.weights.mapped(entry).as_strided(size, (stride, 1), start)
        blocks = BlockRows(encoding, data, self._row_order, order, self._scale)
        return blocks if len(rows) == size[0] else blocks[rows.start : rows.stop : rows.step]

    def __getitem__(self, rows: slice) -> Tensor:
        view, location = self.spec.select(0, rows), self.location
        shape, index = view.stored_shape, as_index(view.picks)
        if len(shape) == 2:  # A matrix may be large, so only the rows that are wanted are read.
            order = self._row_order
            stored = (torch.arange(shape[0]) if order is None else order)[index[0]]
            values = self._read(stored.view(-1)).view(*stored.shape, shape[1])[..., index[1]]
        else:
            order = self._row_order
            stored = torch.arange(len(location.rows)) if order is None else order
            values = self._read(stored).view(shape)[index]
        return values.mT if view.is_transposed else values

    def table_part(self) -> TablePart:
        return TablePart(self.location.entry, self._scale)

    def _read(self, rows: Tensor) -> Tensor:
        """These of the location's rows, as transformers would have them."""
        location, entry = self.location, self.location.entry
        if not len(rows):
            return torch.empty(0, location.width, dtype=self.dtype)
        block, first, last = BLOCK_TYPES.get(entry.stored_as), int(rows.min()), int(rows.max())
        dtype = DTYPES.get(entry.stored_as, torch.uint8)
        row_bytes = block.row_bytes(location.width) if block else location.width * dtype.itemsize
        start = (location.rows.start + first) * row_bytes
        data = _read_bytes(entry, start, (last + 1 - first) * row_bytes).view(-1, row_bytes)
        data = data.index_select(0, rows - first)
        values = BlockRows(entry.stored_as, data).dequantize() if block else data.view(dtype)
        if self._column_order is not None:
            values = values.index_select(1, self._column_order)
        if location.scale:
            values = values.float() * self._scale
        match location.converted.values:
            case "plus_one":
                return values.float() - 1
            case "negated_exp":
                return values.float().neg().log()
        return values

    @cached_property
    def _row_order(self) -> Tensor | None:
        return stored_order(self.location.converted.rows)

    @cached_property
    def _column_order(self) -> Tensor | None:
        return stored_order(self.location.converted.columns)

    @cached_property
    def _scale(self) -> float:
        if self.location.scale is None:
            return 1.0
        scales, index = self.location.scale
        return float(_read_bytes(scales, 4 * index, 4).view(torch.float32))


def stored_order(swap: Swap | None) -> Tensor | None:
    """The stored place of each of transformers' rows or columns."""
    if swap is None:
        return None
    before, swapped = torch.arange(swap.stop, dtype=torch.int32).tensor_split([swap.start])
    as_stored = swapped.view(swap.groups, swap.inner, swap.outer, swap.size)
    return torch.cat([before, as_stored.transpose(1, 2).flatten()])


def _read_bytes(entry: TensorEntry, start: int, count: int) -> Tensor:
    """`start` counts from the tensor's first byte."""
    assert entry.start + start + count <= entry.end
    data = torch.empty(count, dtype=torch.uint8)
    try:
        with entry.file.open("rb") as file:
            file.seek(entry.start + start)
            if file.readinto(data.numpy().data) < count:
                raise _changed(entry.file, "it has become shorter")
    except OSError as error:
        raise _changed(entry.file, error) from None
    return data


def _map(path: Path) -> Tensor:
    # Linux refuses a private writable map that is larger than memory, so this one is read-only.
    try:
        with path.open("rb") as file:
            region = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise _changed(path, error) from None
    prefer_huge_pages(region)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.frombuffer(region, dtype=torch.uint8)


def _changed(path: Path, cause: object) -> StartupError:
    return StartupError(f"{path} can no longer be read ({cause}). Download the model again.")
