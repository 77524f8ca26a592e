"""Where each layer's caches lie in the two pools of memory: blocks, and slots of state.

A block holds what a run of `block_size` tokens leaves behind, and a slot holds what one sequence
needs whatever its length. All blocks have one size, as do all slots, so the scheduler deals only in
their ids.

Layers with paged KV are put in KV cache groups, as in vLLM. A block holds the KV of one group's
layers, and a sequence has a block table for each group. So a group of windowed layers can give up
its old blocks while the other groups keep theirs.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tercet.model.specs.spec import Heads, ModelSpec, PagedKvSpec, TableSpec

_ALIGNMENT = 64  # bytes
_MOST_PADDING = 1 / 16  # of the layers, to fill up the last group of each window

CacheId = tuple[int, int]  # a layer, and a position in its `caches`


@dataclass(frozen=True, slots=True)
class KvGroupLayout:
    """Layers that share a block table. Their KV fills the start of a block, layer after layer."""

    window: int | None
    caches: tuple[CacheId, ...]
    layer_bytes: int


@dataclass(frozen=True, slots=True)
class PoolLayout:
    """Where each cache lies within one KV block, or within one slot of state.

    `size` is a multiple of each table's page, so that a table's rows in the whole pool can be
    read through one flat tensor.
    """

    size: int
    offsets: Mapping[CacheId, int]  # of the tables


@dataclass(frozen=True, slots=True)
class CacheLayout:
    groups: tuple[KvGroupLayout, ...]  # at least one, which may have no paged KV in it
    block: PoolLayout
    slot: PoolLayout  # Its size is 0 for a model with no state.


def lay_out_caches(
    spec: ModelSpec, kv_bytes: Callable[[Heads, bool], int], element_bytes: int
) -> CacheLayout:
    """`kv_bytes` sizes one layer's paged KV in a block, and `element_bytes` a table's values."""
    caches = {
        (index, position): cache
        for index, layer in enumerate(spec.layers)
        for position, cache in enumerate(layer.caches)
    }
    paged = {id: cache for id, cache in caches.items() if isinstance(cache, PagedKvSpec)}
    tables = {id: cache for id, cache in caches.items() if isinstance(cache, TableSpec)}

    by_window: dict[int | None, list[CacheId]] = defaultdict(list)
    for id, cache in paged.items():
        # Tables, and the snapshots of a slot, go with one block table that reaches the start.
        slides = not tables and cache.window is not None and cache.window < spec.context_length
        by_window[cache.window if slides else None].append(id)
    group_size = _group_size([len(ids) for ids in by_window.values()])
    groups: list[KvGroupLayout] = []
    for window in sorted(by_window, key=lambda window: window or 0):
        ids, size = by_window[window], group_size
        layer_bytes = max(kv_bytes(paged[id].heads, paged[id].is_latent) for id in ids)
        # A long context is nearly all blocks of the first group, so those must be full. Layers with
        # other heads, as Gemma 4's windowed ones have, take as much of that room as they can.
        if groups:
            size = max(1, group_size * groups[0].layer_bytes // layer_bytes)
        for first in range(0, len(ids), size):
            groups.append(KvGroupLayout(window, tuple(ids[first : first + size]), layer_bytes))

    paged_bytes = max((len(group.caches) * group.layer_bytes for group in groups), default=0)
    in_block = {id: table for id, table in tables.items() if table.per == "block"}
    in_slot = {id: table for id, table in tables.items() if table.per == "slot"}
    return CacheLayout(
        tuple(groups) or (KvGroupLayout(None, (), 0),),
        # A model whose layers have only their windows still counts its tokens in blocks.
        block=_lay_out_tables(in_block, element_bytes, start=paged_bytes, least=1),
        slot=_lay_out_tables(in_slot, element_bytes, start=0, least=0),
    )


def _group_size(layer_counts: Sequence[int]) -> int:
    """The most layers to a group that wastes little, given how many layers have each window."""
    for size in range(min(layer_counts, default=1), 1, -1):
        if sum(-count % size for count in layer_counts) <= _MOST_PADDING * sum(layer_counts):
            return size
    return 1


def _lay_out_tables(
    tables: Mapping[CacheId, TableSpec], element_bytes: int, *, start: int, least: int
) -> PoolLayout:
    offsets, end, multiple = {}, start, _ALIGNMENT
    for id, table in tables.items():
        row_bytes = table.width * (4 if table.is_float32 else element_bytes)
        offsets[id] = _round_up(end, _ALIGNMENT)
        end = offsets[id] + table.rows * row_bytes
        multiple = math.lcm(multiple, table.page_rows * row_bytes)
    return PoolLayout(_round_up(max(end, least), multiple), offsets)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
