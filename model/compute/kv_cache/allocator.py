"""The memory of every kind of cache: paged KV, windows, latents, index keys and recurrent state.

There are two pools, of blocks and of slots, divided as `specs.cache_layout` says. A layer is given
a handle for each cache that its spec asks for. The handles are made before the pools are sized, and
point into whichever pools were allocated last.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tercet.model.compute.backends.interface import Backend, kv_precision
from tercet.model.specs.cache_layout import lay_out_caches
from tercet.model.specs.spec import ModelSpec, TableSpec


@dataclass(frozen=True, slots=True)
class PagedKv:
    """Where a layer's keys and values lie."""

    group: int
    layer: int  # among those of its group


class Table:
    """One layer's rows in every record of a pool, where a record is a block or a slot.

    A record's first row is its index times `pitch`. Tables with equal specs have the same pitch,
    so row numbers that are worked out once in a step serve every layer.
    """

    def __init__(self, spec: TableSpec, dtype: torch.dtype, offset: int, record_bytes: int) -> None:
        self.spec = spec
        self.dtype = dtype
        self.pitch = record_bytes // (spec.width * dtype.itemsize)
        self.rows = torch.empty(0, spec.width, dtype=dtype)  # of the whole pool, with gaps
        self.by_record = self.rows.view(0, spec.rows, spec.width)  # the same rows, without gaps
        self._offset = offset

    def bind(self, pool: Tensor) -> None:
        """`pool` is uint8 [records, bytes]."""
        records, rows, width = len(pool), self.spec.rows, self.spec.width
        values = pool.view(-1)[self._offset :].view(self.dtype)
        self.rows = values[: ((records - 1) * self.pitch + rows) * width].view(-1, width)
        self.by_record = values.as_strided((records, rows, width), (self.pitch * width, width, 1))

    def locate(self, records: Tensor, numbers: Tensor) -> Tensor:
        """Where in `rows` each of `numbers` is, counting through its own row of `records`."""
        size = self.spec.rows
        return records.gather(1, numbers // size) * self.pitch + numbers % size


class CacheAllocator:
    def __init__(self, spec: ModelSpec, backend: Backend[Any, Any]) -> None:
        self.dtype = kv_precision(backend.precision)
        self.layout = lay_out_caches(spec, backend.kv_bytes, self.dtype.itemsize)
        self.blocks = self.slots = torch.empty(0, 0, dtype=torch.uint8)  # [records, bytes]
        self.group_kv: list[Tensor] = []  # for each group, uint8 [blocks, its layers, bytes]
        self._reserve: Callable[[int], Tensor] = backend.reserve
        self._paged_kv: list[list[PagedKv]] = [[] for _ in spec.layers]
        for number, group in enumerate(self.layout.groups):
            for place, (index, _) in enumerate(group.caches):
                self._paged_kv[index].append(PagedKv(number, place))
        self._tables: list[list[Table]] = [[] for _ in spec.layers]
        for index, layer in enumerate(spec.layers):
            for position, cache in enumerate(layer.caches):
                if isinstance(cache, TableSpec):
                    pool = self.layout.block if cache.per == "block" else self.layout.slot
                    dtype = torch.float32 if cache.is_float32 else self.dtype
                    offset = pool.offsets[index, position]
                    self._tables[index].append(Table(cache, dtype, offset, pool.size))

    def paged_kv(self, layer: int, loop_pass: int = 0) -> PagedKv:
        return self._paged_kv[layer][loop_pass]

    def tables(self, layer: int) -> list[Table]:
        """In the order of the layer's `caches`."""
        return self._tables[layer]

    def allocate(self, num_blocks: int, num_slots: int) -> None:
        """Replace both pools. On a CPU, a page costs nothing until it is first written."""
        self.blocks = self._pool(num_blocks, self.layout.block.size)
        self.slots = self._pool(num_slots, self.layout.slot.size)
        # A block's layers lie together, so that using a block touches the fewest pages.
        shapes = [(len(group.caches), group.layer_bytes) for group in self.layout.groups]
        self.group_kv = [
            torch.unflatten(self.blocks[:, : layers * size], 1, (layers, size))
            for layers, size in shapes
        ]
        for tables in self._tables:
            for table in tables:
                if len(pool := self.blocks if table.spec.per == "block" else self.slots):
                    table.bind(pool)

    def _pool(self, records: int, size: int) -> Tensor:
        if not records * size:
            return torch.empty(0, size, dtype=torch.uint8)
        return self._reserve(records * size).view(records, size)
