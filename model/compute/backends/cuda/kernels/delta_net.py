"""The gated delta net in four kernel launches, whatever the number of sequences and of tokens.

The launches convolve, store the convolution's state, apply the delta rule, and normalize. The rule
runs token by token, with a program for each sequence, head and tile of value dimensions, which
keeps its part of the state in registers. States are laid out as in `layers/delta_net.py`.

A batch defers the state of all its sequences or of none, and a deferred state is only read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.model.compute.backends.cuda.kernels.properties import cdiv, next_power_of_2, row_tile
from tercet.model.compute.backends.interface import DeltaNetParams, StateMetadata

_CHANNELS = 512  # in a tile
_VALUES = 16  # dimensions in a tile. With keys of 128, one warp then holds the tile's state.


def convolve(params: DeltaNetParams, qkv: Tensor, metadata: StateMetadata) -> Tensor:
    """`qkv` is [tokens, channels], and may be a view of wider rows. Moves the states on."""
    batch, states, (taps, channels) = metadata.batch, metadata.conv_states, params.taps.shape
    tokens, sequences = len(qkv), len(batch.query_starts) - 1
    if 0 < len(batch.deferred) < sequences:
        raise ValueError("expected all sequences to be deferred, or none")
    out = torch.empty(tokens, channels, dtype=qkv.dtype, device=qkv.device)
    rows, columns = row_tile(channels, 2 * _CHANNELS)
    common = (qkv, states, batch.query_starts, batch.positions, batch.states)
    sizes = (qkv.stride(0), states.stride(0), channels)
    _convolve[(cdiv(tokens, rows), cdiv(channels, columns))](
        *(*common, *sizes, params.taps, out, tokens, sequences),
        TAPS=taps,
        ROWS=rows,
        COLUMNS=columns,
    )
    if not batch.deferred:
        _store_conv_state[(sequences, cdiv(channels, _CHANNELS))](
            *common, *sizes, KEPT=taps - 1, ROWS=next_power_of_2(taps - 1), COLUMNS=_CHANNELS
        )
    return out


def delta_rule(
    params: DeltaNetParams, qkv: Tensor, beta_and_dt: Tensor, metadata: StateMetadata
) -> Tensor:
    """From the convolution's result to [tokens, value heads * value_dim]. Moves the states on."""
    spec, batch, states = params.spec, metadata.batch, metadata.recurrent_states
    out = qkv.new_empty(len(qkv), spec.value_heads * spec.value_dim)
    _delta_rule[(len(batch.query_starts) - 1, spec.value_heads, cdiv(spec.value_dim, _VALUES))](
        *(qkv, beta_and_dt, params.decay_rates, params.dt_bias, out),
        *(states, batch.query_starts, batch.positions, batch.states, states.stride(0)),
        int(not batch.deferred),
        KEY_HEADS=spec.key_heads,
        KEY_DIM=spec.key_dim,
        VALUE_HEADS=spec.value_heads,
        VALUE_DIM=spec.value_dim,
        KEYS=next_power_of_2(spec.key_dim),
        VALUES=_VALUES,
        num_warps=1,
    )
    return out


def gated_norm(params: DeltaNetParams, x: Tensor, gates: Tensor) -> Tensor:
    """RMSNorm on each head, times its activated gate. `gates` may be a view of wider rows."""
    spec, out = params.spec, torch.empty_like(x)
    rows, columns = row_tile(spec.value_dim, max(next_power_of_2(spec.value_dim), 1024))
    _gated_norm[(cdiv(len(x) * spec.value_heads, rows),)](
        *(x, gates, params.norm.weight, out, gates.stride(0), len(x), float(params.norm.epsilon)),
        HEADS=spec.value_heads,
        DIM=spec.value_dim,
        IS_SIGMOID=spec.gate_is_sigmoid,
        ROWS=rows,
        COLUMNS=columns,
    )
    return out


@triton.jit(do_not_specialize=["tokens", "sequences"])
def _convolve(
    qkv: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    row_stride: tl.tensor,
    slot_stride: tl.tensor,
    channels: tl.tensor,
    taps: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (rows < tokens) & (columns < channels)
    sequence, span = rows * 0, sequences  # A binary search finds each token's sequence.
    while span > 1:
        middle = sequence + span // 2
        sequence = tl.where(tl.load(query_starts + middle) <= rows, middle, sequence)
        span -= span // 2
    start = tl.load(query_starts + sequence)
    state = states + tl.load(slots + sequence).to(tl.int64) * slot_stride
    has_state = tl.load(positions + start) > 0
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for tap in tl.static_range(TAPS):
        inputs = _load_inputs(
            qkv, state, has_state, start, rows - start + tap, columns, mask,
            row_stride, channels, TAPS - 1,
        )  # fmt: skip
        total += inputs * tl.load(taps + tap * channels + columns, columns < channels, 0.0)
    tl.store(out + rows.to(tl.int64) * channels + columns, total * tl.sigmoid(total), mask)


@triton.jit
def _store_conv_state(
    qkv: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    row_stride: tl.tensor,
    slot_stride: tl.tensor,
    channels: tl.tensor,
    KEPT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    state = states + tl.load(slots + sequence).to(tl.int64) * slot_stride
    rows = tl.arange(0, ROWS)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (rows < KEPT) & (columns < channels)
    inputs = _load_inputs(
        qkv, state, tl.load(positions + start) > 0, start, end - start + rows, columns, mask,
        row_stride, channels, KEPT,
    )  # fmt: skip
    tl.debug_barrier()  # A thread may overwrite a row of the state that another has to read.
    tl.store(state + rows * channels + columns, inputs, mask)


@triton.jit
def _load_inputs(
    qkv: tl.tensor,
    state: tl.tensor,
    has_state: tl.tensor,
    start: tl.tensor,
    places: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    row_stride: tl.tensor,
    channels: tl.tensor,
    KEPT: tl.constexpr,
) -> tl.tensor:
    """`places` count through a sequence's `KEPT` stored inputs, and on through its new ones."""
    old = tl.load(state + places * channels + columns, mask & (places < KEPT) & has_state, 0.0)
    rows = (start + places - KEPT).to(tl.int64)
    return old + tl.load(qkv + rows * row_stride + columns, mask & (places >= KEPT), 0.0).to(
        tl.float32
    )


@triton.jit(do_not_specialize=["stores"])
def _delta_rule(
    qkv: tl.tensor,
    beta_and_dt: tl.tensor,
    decay_rates: tl.tensor,
    dt_bias: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    stores: tl.tensor,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """The grid is (sequences, value heads, tiles of value dimensions)."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    keys, values = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    key_mask, value_mask = keys < KEY_DIM, values < VALUE_DIM
    stored = states + tl.load(slots + sequence).to(tl.int64) * slot_stride
    stored += (head * KEY_DIM + keys[:, None]) * VALUE_DIM + values[None, :]
    mask = key_mask[:, None] & value_mask[None, :]
    state = tl.load(stored, mask & (tl.load(positions + start) > 0), 0.0)

    KEYS_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    keys += head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM
    values += head * VALUE_DIM
    rate, bias = tl.load(decay_rates + head), tl.load(dt_bias + head)
    for offset in range(end - start):
        token = start.to(tl.int64) + offset
        row = qkv + token * (2 * KEYS_WIDTH + VALUE_HEADS * VALUE_DIM)
        query = _unit_length(tl.load(row + keys, key_mask, 0.0))
        key = _unit_length(tl.load(row + KEYS_WIDTH + keys, key_mask, 0.0))
        value = tl.load(row + 2 * KEYS_WIDTH + values, value_mask, 0.0).to(tl.float32)
        gates = beta_and_dt + token * (2 * VALUE_HEADS) + head
        beta, dt = tl.sigmoid(tl.load(gates)), tl.load(gates + VALUE_HEADS) + bias
        # This is softplus, by its series where 1 + exp(dt) would lose most of its digits.
        small = tl.exp(-tl.abs(dt))
        log1p = tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        state *= tl.exp(rate * (tl.maximum(dt, 0.0) + log1p))
        state += key * ((value - tl.sum(state * key, 0)) * beta)[None, :]
        result = tl.sum(state * query, 0) * KEY_DIM**-0.5
        tl.store(out + token * (VALUE_HEADS * VALUE_DIM) + values, result, value_mask)
    tl.store(stored, state, mask & (stores != 0))


@triton.jit
def _unit_length(x: tl.tensor) -> tl.tensor:
    """As a float32 column."""
    x = x.to(tl.float32)
    return (x * tl.rsqrt(tl.sum(x * x) + 1e-6))[:, None]


@triton.jit(do_not_specialize=["tokens"])
def _gated_norm(
    x: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    tokens: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    IS_SIGMOID: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A tile's rows are heads."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    mask = (rows // HEADS < tokens) & (columns < DIM)
    values = tl.load(x + rows * DIM + columns, mask, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / DIM + epsilon)[:, None]
    gate_offsets = rows // HEADS * gate_stride + rows % HEADS * DIM + columns
    gate = tl.load(gates + gate_offsets, mask, 0.0).to(tl.float32)
    gate = tl.sigmoid(gate) if IS_SIGMOID else gate * tl.sigmoid(gate)
    values *= tl.load(weight + columns, columns < DIM, 0.0) * gate
    tl.store(out + rows * DIM + columns, values, mask)
