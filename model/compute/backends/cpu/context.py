"""The state behind every call to the C++ kernels, and the checks on their arguments.

The kernels trust their arguments, so every shape and index is checked in Python. They are given
bare addresses, so whoever holds a C struct must also hold the tensors that it points into.
"""

import weakref
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from tercet.model.compute.backends.cpu import library
from tercet.model.compute.backends.pages import Arena, reserve

_FEW_INDICES = 128


class WeightStore(Protocol):
    """Holds packed weights, which are weights in the layout that the kernels read."""

    def packed(self, name: str, size: int, pack: Callable[[Tensor], None]) -> Tensor:
        """The packed weights of this name, as `size` bytes.

        Unless the store has them from an earlier run, it calls `pack` to fill a buffer of zeros.
        """


class KernelContext:
    """A loaded library with its thread pool and scratch memory. It serves one caller at a time."""

    def __init__(
        self,
        instruction_set: str,
        precision: torch.dtype,
        threads: int,
        store: WeightStore,
        has_int8_kv: bool,
    ) -> None:
        self.kernels = library.load(instruction_set)
        self.store = store
        self.unnamed = Arena()  # for weights with no name, which a later run couldn't look up
        self._staging = torch.empty(0, dtype=torch.uint8)
        self.handle = self.kernels.engine_open(
            library.PRECISIONS.index(precision), max(1, threads), has_int8_kv
        )
        weakref.finalize(self, self.kernels.engine_close, self.handle).atexit = False

    def staged(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """`rows` converted to `dtype`, in a buffer that the next call overwrites.

        Allocating a buffer for each slice of each matrix would fragment the heap.
        """
        size = rows.numel() * dtype.itemsize
        if size > len(self._staging):
            self._staging = reserve(size)
        return self._staging[:size].view(dtype).view(rows.shape).copy_(rows)

    def run(self, kernel: str, *arguments: object) -> None:
        """Call an exported kernel, which returns false if it ran out of memory."""
        if not getattr(self.kernels, kernel)(self.handle, *arguments):
            raise MemoryError(f"no working memory for the {kernel} kernel")


def address_of(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    """The tensor's address, once it is checked to be contiguous and of this shape and type."""
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_contiguous():
        raise ValueError(
            f"expected contiguous {dtype} {list(shape)}, got {tensor.dtype} {list(tensor.shape)}"
        )
    return tensor.data_ptr()


def check_range(noun: str, indices: Tensor, end: int, start: int = 0) -> None:
    # In decode there are few, which Python checks in a fraction of numpy's time.
    if 0 < indices.numel() <= _FEW_INDICES and 0 < indices.dim() <= 2:
        rows = indices.tolist() if indices.dim() == 2 else [indices.tolist()]
        if start <= min(map(min, rows)) and max(map(max, rows)) < end:
            return
    values = indices.numpy()
    if len(outside := values[(values < start) | (values >= end)]):
        raise IndexError(f"{noun} {outside[0]} is not among the {end} that there are")
