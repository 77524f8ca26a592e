"""The kernel that fills the paged KV cache, fused with the query and key norms and with RoPE.

A block of one layer is [tokens, keys or values, heads, dim], exactly as in the reference backend,
so either can read the KV that the other wrote. `int8_kv` gives the layout in 8 bits.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.model.compute.backends.cuda.kernels.properties import cdiv, next_power_of_2
from tercet.model.compute.backends.interface import AttentionMetadata, AttentionParams
from tercet.model.compute.backends.quantization import int8_kv
from tercet.model.specs.spec import BLOCK_SIZE

BLOCK = tl.constexpr(BLOCK_SIZE)
_MIN_SCALE = tl.constexpr(int8_kv.MIN_SCALE)
_TILE_ELEMENTS = 2048


@dataclass(frozen=True, slots=True)
class TritonMetadata:
    """`AttentionMetadata` with what the kernels derive from it, once for all layers."""

    source: AttentionMetadata
    sequence_ids: Tensor  # int32 [tokens]: each token's row in the block tables

    @classmethod
    def of(cls, metadata: AttentionMetadata) -> "TritonMetadata":
        positions = metadata.batch.positions
        tokens = torch.arange(len(positions), dtype=torch.int32, device=positions.device)
        after = torch.searchsorted(metadata.batch.query_starts, tokens, right=True, out_int32=True)
        return cls(metadata, after - 1)

    def layer(self, attention: AttentionParams, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """One layer's part of the pool, a row for each block, and its scales if it is int8."""
        layer = self.source.pool[:, attention.layer]
        if dtype == torch.int8:
            return int8_kv.codes_and_scales(layer, attention.heads)
        return layer.view(dtype), None


def num_stored_heads(attention: AttentionParams) -> int:
    """The key heads plus the value heads that a token stores. MLA stores only keys."""
    return attention.heads.kv * (1 if attention.latent else 2)


def rope_and_store_kv(
    attention: AttentionParams,
    qkv: Tensor,
    metadata: TritonMetadata,
    dtype: torch.dtype,
    kv_dtype: torch.dtype,
) -> Tensor:
    """Puts the keys and values into the pool, and returns the queries: [tokens, heads, dim]."""
    heads, batch, rotation = attention.heads, metadata.source.batch, metadata.source.rotation
    if qkv.shape != (len(batch.positions), attention.inputs) or not qkv.is_contiguous():
        raise ValueError(f"expected a contiguous row of {attention.inputs} for each token")
    queries = torch.empty(len(qkv), heads.queries, heads.dim, dtype=dtype, device=qkv.device)
    pool, pool_scales = metadata.layer(attention, kv_dtype)
    norms = (attention.query_norm, attention.key_norm, attention.value_norm)
    stored = 0 if attention.reads_only else num_stored_heads(attention)
    columns = next_power_of_2(heads.dim)
    rows = max(_TILE_ELEMENTS // columns, 1)
    _rope_and_store_kv[(cdiv(len(qkv) * (heads.queries + stored), rows),)](
        *(qkv, queries, pool, pool_scales, rotation),
        *(batch.positions, metadata.sequence_ids, batch.block_tables),
        *(norm.weight if norm else None for norm in norms),
        *(float(norm.epsilon) if norm else 0.0 for norm in norms),
        *(pool.stride(0), batch.block_tables.stride(0), len(qkv)),
        QUERY_HEADS=heads.queries,
        KV_HEADS=heads.kv,
        STORED_HEADS=stored,
        GATES=int(attention.is_gated),
        DIM=heads.dim,
        ROTATED=0 if rotation is None else rotation.shape[1],
        HADAMARD_ROUNDS=int8_kv.hadamard_size(heads.dim).bit_length() - 1,
        ROWS=rows,
        COLUMNS=columns,
    )
    return queries


@triton.jit(
    do_not_specialize=["table_stride", "tokens"], do_not_specialize_on_alignment=["block_tables"]
)
def _rope_and_store_kv(
    qkv: tl.tensor,
    queries: tl.tensor,
    pool: tl.tensor,
    pool_scales: tl.tensor,
    rotation: tl.tensor,
    positions: tl.tensor,
    sequence_ids: tl.tensor,
    block_tables: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    query_epsilon: tl.tensor,
    key_epsilon: tl.tensor,
    value_epsilon: tl.tensor,
    block_stride: tl.tensor,
    table_stride: tl.tensor,
    tokens: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    STORED_HEADS: tl.constexpr,
    GATES: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    HADAMARD_ROUNDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A tile's rows are heads. Beside each value it loads the partner that RoPE mixes it with."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    token = (rows // (QUERY_HEADS + STORED_HEADS)).to(tl.int64)
    heads = rows % (QUERY_HEADS + STORED_HEADS)
    columns = tl.arange(0, COLUMNS)[None, :]
    row_mask, in_head = token < tokens, columns < DIM
    is_query, is_value = heads < QUERY_HEADS, heads >= QUERY_HEADS + KV_HEADS
    is_stored = row_mask & ~is_query
    is_low, is_rotated = columns < ROTATED // 2, columns < ROTATED
    partners = tl.where(is_low, columns + ROTATED // 2, columns - ROTATED // 2)

    gates_before = GATES * (token * QUERY_HEADS + tl.minimum(heads, QUERY_HEADS))
    source = qkv + (rows + gates_before) * DIM
    x = tl.load(source + columns, row_mask & in_head, 0.0).to(tl.float32)
    other = tl.load(source + partners, row_mask & is_rotated, 0.0).to(tl.float32)
    if query_norm is not None:
        x, other = _normalized(x, other, partners, is_query, query_norm, query_epsilon, DIM)
    if key_norm is not None:
        is_key = ~is_query & ~is_value
        x, other = _normalized(x, other, partners, is_key, key_norm, key_epsilon, DIM)
    if value_norm is not None:
        x, other = _normalized(x, other, partners, is_value, value_norm, value_epsilon, DIM)
    if rotation is not None:
        cosines = rotation + token * ROTATED + tl.minimum(columns, partners)
        cos = tl.load(cosines, row_mask & is_rotated, 1.0)
        sin = tl.load(cosines + ROTATED // 2, row_mask & is_rotated, 0.0)
        x = tl.where(is_value, x, x * cos + other * tl.where(is_low, -sin, sin))
    if pool_scales is not None:
        x = tl.where(is_value, x, _hadamard_transform(x, HADAMARD_ROUNDS))
    targets = queries + (token * QUERY_HEADS + heads) * DIM + columns
    tl.store(targets, x, row_mask & is_query & in_head)

    position = tl.load(positions + token, row_mask, 0)
    sequence = tl.load(sequence_ids + token, row_mask, 0)
    block = tl.load(block_tables + sequence * table_stride + position // BLOCK, row_mask, 0)
    block, slot = block.to(tl.int64), position % BLOCK * STORED_HEADS + heads - QUERY_HEADS
    if pool_scales is not None:
        # The sum is there to carry a NaN into the scale, which the maximum and int8 would drop.
        peak = tl.max(tl.abs(x), 1)[:, None]
        scale = tl.maximum(peak / 127, _MIN_SCALE) + tl.sum(x, 1)[:, None] * 0
        tl.store(pool_scales + block * (block_stride // 4) + slot, scale, is_stored)
        x = tl.floor(x / scale + 0.5).to(tl.int8)
    tl.store(pool + block * block_stride + slot * DIM + columns, x, is_stored & in_head)


@triton.jit
def _normalized(
    x: tl.tensor,
    other: tl.tensor,
    partners: tl.tensor,
    selected: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """RMSNorm on the `selected` rows. The others are returned unchanged."""
    columns = tl.arange(0, x.shape[1])[None, :]
    factor = tl.rsqrt(tl.sum(x * x, 1) / DIM + epsilon)[:, None]
    new_x = x * factor * tl.load(weight + columns, columns < DIM, 0.0)
    new_other = other * factor * tl.load(weight + partners, columns < DIM, 0.0)
    return tl.where(selected, new_x, x), tl.where(selected, new_other, other)


@triton.jit
def _hadamard_transform(x: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    """Each round puts neighbours' sums in the first half of a group, and differences after."""
    if ROUNDS > 0:
        SIZE: tl.constexpr = 1 << ROUNDS
        groups = tl.reshape(x, (x.numel // SIZE, SIZE))
        for _ in tl.static_range(ROUNDS):
            even, odd = tl.split(tl.reshape(groups, (x.numel // SIZE, SIZE // 2, 2)))
            halves = tl.permute(tl.join(even + odd, even - odd), (0, 2, 1))
            groups = tl.reshape(halves, (x.numel // SIZE, SIZE))
        x = tl.reshape(groups, x.shape) * SIZE**-0.5
    return x
