"""FlashAttention over the paged KV cache, with sliding windows, sinks and MLA.

Prefill and decode use one kernel, with tiles of different shapes. A tile's rows are some tokens of
one sequence, times some of the query heads that share a KV head, so each key is read once for all
of them. Slots that have not been written may hold NaN, so the kernel loads a slot only if one of
the tile's tokens attends to it.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.model.compute.backends.cuda.kernels.paged import BLOCK, TritonMetadata, num_stored_heads
from tercet.model.compute.backends.cuda.kernels.properties import (
    DeviceProperties,
    cdiv,
    dot_tile_size,
    next_power_of_2,
)
from tercet.model.compute.backends.cuda.kernels.softmax import (
    LOG2_E,
    SplitKv,
    init_softmax,
    store_output,
    update_softmax,
)
from tercet.model.compute.backends.interface import AttentionParams

_NO_WINDOW = 2**30
_ACCUMULATORS = 128 * 128  # the most that eight warps can keep in registers


@dataclass(frozen=True, slots=True)
class _Tile:
    tokens: int
    heads: int
    keys: int
    width: int  # a value's padded width, which is also a key's width without `rest`
    rest: int  # for MLA, the padded width of a key's RoPE part, which follows its latent
    warps: int


def _tile(
    attention: AttentionParams, decoding: bool, itemsize: int, properties: DeviceProperties
) -> _Tile:
    """The largest tile whose accumulator fits in registers and whose keys fit in shared memory."""
    heads, latent = attention.heads, attention.latent
    width = dot_tile_size(latent or heads.dim)
    rest = dot_tile_size(heads.dim - latent) if latent and latent < heads.dim else 0
    rows = min(max(_ACCUMULATORS * 2 // (width * itemsize), 16), 128)
    group = min(next_power_of_2(heads.queries // heads.kv), rows)
    if decoding:
        tokens, group = 1, max(group, 16)  # `tl.dot` needs 16 rows.
    else:
        tokens = rows // group
    query_bytes = tokens * group * (width + rest) * itemsize
    key_bytes = (width + rest if latent else 2 * width) * itemsize
    keys = 64
    while (
        keys > 16
        and query_bytes + properties.num_stages * keys * key_bytes > properties.shared_bytes
    ):
        keys //= 2
    warps = 8 if tokens * group * width >= _ACCUMULATORS else 4
    return _Tile(tokens, group, keys, width, rest, warps)


def attend(
    attention: AttentionParams,
    queries: Tensor,
    metadata: TritonMetadata,
    kv_dtype: torch.dtype,
    properties: DeviceProperties,
) -> Tensor:
    """[tokens, heads, dim] to [tokens, heads * width], once the step's KV is in the pool."""
    heads, batch = attention.heads, metadata.source.batch
    tokens, sequences = len(queries), len(batch.block_tables)
    width, group = attention.latent or heads.dim, heads.queries // heads.kv
    tile = _tile(attention, tokens <= sequences, queries.element_size(), properties)
    tiles = tokens if tile.tokens == 1 else tokens // tile.tokens + sequences
    head_tiles = heads.kv * cdiv(group, tile.heads)
    out = torch.empty(tokens, heads.queries, width, dtype=queries.dtype, device=queries.device)
    split_kv = SplitKv(out, tiles * head_tiles, properties)
    pool, pool_scales = metadata.layer(attention, kv_dtype)
    _attend[(tiles, head_tiles, split_kv.splits)](
        *(queries, pool, pool_scales, attention.sinks, out, split_kv.partial_out, split_kv.lse),
        *(batch.positions, metadata.sequence_ids, batch.query_starts, batch.block_tables),
        *(pool.stride(0), batch.block_tables.stride(0), sequences),
        min(attention.window or _NO_WINDOW, _NO_WINDOW),
        float(heads.dim**-0.5 if attention.scale is None else attention.scale),
        GROUP=group,
        KV_HEADS=heads.kv,
        STORED_HEADS=num_stored_heads(attention),
        DIM=heads.dim,
        WIDTH=width,
        TOKENS=tile.tokens,
        HEADS=tile.heads,
        KEYS=tile.keys,
        COLUMNS=tile.width,
        REST=tile.rest,
        num_warps=tile.warps,
        num_stages=properties.num_stages,
    )
    return split_kv.merge().flatten(1)


@triton.jit(
    do_not_specialize=["table_stride", "sequences", "window"],
    do_not_specialize_on_alignment=["block_tables"],
)
def _attend(
    queries: tl.tensor,
    pool: tl.tensor,
    pool_scales: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    partial_out: tl.tensor,
    lse: tl.tensor,
    positions: tl.tensor,
    sequence_ids: tl.tensor,
    query_starts: tl.tensor,
    block_tables: tl.tensor,
    block_stride: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    STORED_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    REST: tl.constexpr,
) -> None:
    """The grid is (tiles of tokens, tiles of query heads, KV splits)."""
    if TOKENS == 1:
        first = tl.program_id(0)
        sequence = tl.load(sequence_ids + first)
        count = 1
    else:
        sequence, first = _find_tile(query_starts, sequences, TOKENS)
        count = tl.minimum(tl.load(query_starts + sequence + 1) - first, TOKENS)
        if count <= 0:
            return

    HEAD_TILES: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    kv_head = tl.program_id(1) // HEAD_TILES
    token_offsets = tl.arange(0, TOKENS * HEADS) // HEADS
    in_group = tl.program_id(1) % HEAD_TILES * HEADS + tl.arange(0, TOKENS * HEADS) % HEADS
    heads = kv_head * GROUP + in_group
    row_mask = (token_offsets < count) & (in_group < GROUP)
    rows = (first + token_offsets).to(tl.int64) * (KV_HEADS * GROUP) + heads
    columns = tl.arange(0, COLUMNS)[None, :]
    query = tl.load(
        queries + rows[:, None] * DIM + columns, row_mask[:, None] & (columns < WIDTH), 0.0
    )
    if REST > 0:
        rest = WIDTH + tl.arange(0, REST)[None, :]
        query_rest = tl.load(
            queries + rows[:, None] * DIM + rest, row_mask[:, None] & (rest < DIM), 0.0
        )

    # The keys that the tile attends to are divided evenly among the splits, in whole tiles of keys.
    position = tl.load(positions + first)
    first_key, end = tl.maximum(position - window + 1, 0), position + count
    keys_per_round = tl.num_programs(2) * KEYS
    span = (end - first_key + keys_per_round - 1) // keys_per_round * KEYS
    start = first_key + tl.program_id(2) * span
    stop = tl.minimum(start + span, end)

    block_table = block_tables + sequence * table_stride
    row_max, row_sum = init_softmax(sinks, heads, row_mask)
    acc = tl.full((TOKENS * HEADS, COLUMNS), 0.0, tl.float32)
    for base in range(start, stop, KEYS):
        key_positions = base + tl.arange(0, KEYS)
        blocks = tl.load(block_table + key_positions // BLOCK, key_positions < stop, 0).to(tl.int64)
        in_block = key_positions % BLOCK * STORED_HEADS + kv_head
        slots = (pool + blocks * block_stride + in_block * DIM)[:, None]
        key_mask = (key_positions < stop)[:, None]
        keys = tl.load(slots + columns, key_mask & (columns < WIDTH), 0).to(query.dtype)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if REST > 0:
            key_rest = tl.load(slots + rest, key_mask & (rest < DIM), 0.0)
            scores = tl.dot(query_rest, tl.trans(key_rest), scores, input_precision="ieee")
        if STORED_HEADS == KV_HEADS:  # MLA stores no values.
            values = keys
        else:
            values = tl.load(slots + KV_HEADS * DIM + columns, key_mask & (columns < WIDTH), 0)
        if pool_scales is not None:
            scales = pool_scales + blocks * (block_stride // 4) + in_block
            scores *= tl.load(scales, key_positions < stop, 0.0)[None, :]
            value_scales = tl.load(scales + KV_HEADS, key_positions < stop, 0.0)
            values = (values.to(tl.float32) * value_scales[:, None]).to(query.dtype)
        distance = (position + token_offsets)[:, None] - key_positions[None, :]
        visible = (distance >= 0) & (distance < window) & (key_positions < stop)[None, :]
        scores = tl.where(visible, scores * (scale * LOG2_E), float("-inf"))
        row_max, row_sum, acc = update_softmax(row_max, row_sum, acc, scores, values)
    store_output(row_max, row_sum, acc, rows, row_mask, out, partial_out, lse, WIDTH)


@triton.jit
def _find_tile(
    query_starts: tl.tensor, sequences: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's sequence and first token, by binary search. The token may be past the end.

    Sequence s gets the programs from query_starts[s] // TOKENS + s on. That is enough however the
    tokens are divided among sequences, so the grid depends only on the batch's shape.
    """
    low, high = sequences * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(query_starts + middle) // TOKENS + middle <= tl.program_id(0)
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    start = tl.load(query_starts + low)
    return low, start + (tl.program_id(0) - start // TOKENS - low) * TOKENS
