"""Self-tests, which compare a Triton kernel with its reference kernel at a model's own shapes.

Each raises `Mismatch` if the two differ. The reference runs on the CPU, so that a fault of the GPU
can't affect both. Together the tests use every tile size, so they also compile the kernels that
serving will need.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from tercet.model.compute.backends.cuda.backend import TritonBackend
from tercet.model.compute.backends.cuda.kernels import delta_net, rowwise
from tercet.model.compute.backends.cuda.kernels.matmul import ROW_COUNTS
from tercet.model.compute.backends.cuda.tolerance import require_close
from tercet.model.compute.backends.interface import (
    AttentionMetadata,
    AttentionParams,
    DeltaNetParams,
    Expert,
    FusedMoe,
    Linear,
    Matrix,
    Norm,
    StateMetadata,
)
from tercet.model.compute.backends.reference import backend as reference
from tercet.model.compute.backends.reference import sparse
from tercet.model.compute.backends.reference.sinkhorn import Sinkhorn, plain_balance
from tercet.model.compute.network import ForwardBatch
from tercet.model.specs.spec import Activation

_SAMPLE = 32  # how many outputs are compared at each end of a layer, and how many MoE tokens
_TOP_K = 8
_BLOCK_TABLES = ((3, 1, 4), (2, 5, 0))
_STEPS = (((0, 70), (0, 33)), ((70, 1), (33, 1)))  # each sequence's first position and length


def check_rowwise(kernels: TritonBackend, norm: Norm) -> None:
    x, gate, up = _randn(3, 2, len(norm.weight))
    norm = replace(norm, weight=1 + _randn(len(norm.weight)) / 4)
    device = kernels.device
    normalized = rowwise.rms_norm(x.to(device), kernels.norm_on_device(norm), kernels.precision)
    require_close(normalized, reference.rms_norm(x, norm), kernels.precision)
    rounded = [each.to(device, kernels.precision) for each in (gate, up)]
    activated = rowwise.activate(rounded[0], rounded[1], Activation())
    require_close(activated, reference.activate(gate, up, Activation()), kernels.precision)


def check_linear(
    kernels: TritonBackend, layer: Linear, matrices: Sequence[Matrix], bias: Tensor | None
) -> None:
    columns, weights = _sample_rows(matrices)
    for rows in ROW_COUNTS:
        # The input is rounded beforehand. An output head's rows for unused tokens are nearly equal,
        # so all their outputs can be near zero, where the input's rounding would dominate.
        x = _randn(rows, weights.shape[1]).to(kernels.precision).float()
        expected = x @ weights.T + (0 if bias is None else bias.cpu()[columns])
        require_close(layer(x.to(kernels.device))[:, columns], expected, kernels.precision)


def check_embedding(kernels: TritonBackend, layer: Linear, matrix: Matrix) -> None:
    check_linear(kernels, layer, [matrix], None)
    indices, weights = _sample_rows([matrix])
    rows = layer.rows(torch.tensor(indices, dtype=torch.int32).to(kernels.device))
    require_close(rows, weights, kernels.precision)


def _sample_rows(matrices: Sequence[Matrix]) -> tuple[list[int], Tensor]:
    """Each matrix's first rows, and its last ones, where a 32-bit offset would overflow."""
    indices: list[int] = []
    weights, first = [], 0
    for matrix in matrices:
        rows = range(matrix.shape[0])
        for end in (rows[:_SAMPLE], rows[-_SAMPLE:]):
            indices += range(first + end.start, first + end.stop)
            weights.append(matrix[end.start : end.stop].cpu().float())
        first += len(rows)
    return indices, torch.cat(weights)


def check_experts(
    kernels: TritonBackend, moe: FusedMoe, experts: Sequence[Expert], activation: Activation
) -> None:
    """A few tokens are routed to the first and the last expert, and are compared.

    The other tokens have no expert, and only make the batch large enough for each tile size.
    """
    ends = [_on_host(expert) for expert in (experts[0], experts[-1])]
    oracle = reference.ReferenceBackend(torch.float32).experts(ends, activation)
    x, weights = _randn(_SAMPLE, experts[0].gate.shape[1]), 1 + _randn(_SAMPLE, _TOP_K) / 8
    topk_ids = torch.full((_SAMPLE, _TOP_K), -1, dtype=torch.int32)
    topk_ids[:, 1], topk_ids[::2, -1] = 1, 0
    expected = oracle(x, topk_ids, weights)
    topk_ids[:, 1] = len(experts) - 1
    for rows in ROW_COUNTS:
        tokens = -(-rows * len(experts) // _TOP_K)
        inputs = [
            _resized(given, tokens, filler, kernels.device)
            for given, filler in ((x, 0), (topk_ids, -1), (weights, 0))
        ]
        require_close(moe(*inputs)[:_SAMPLE], expected[:tokens], kernels.precision)


def _with_test_values(attention: AttentionParams) -> AttentionParams:
    """Parameters that select the same kernels, but have moderate values.

    A model's own norm weights can magnify the rounding of random inputs past the tolerance.
    """
    norm = Norm(1 + _randn(attention.heads.dim) / 4, 1e-6)
    return AttentionParams(
        layer=0,
        heads=attention.heads,
        window=attention.window and 40,
        query_norm=attention.query_norm and norm,
        key_norm=attention.key_norm and replace(norm, weight=norm.weight.flip(0)),
        sinks=None if attention.sinks is None else 2 + _randn(attention.heads.queries),
        latent=attention.latent,
        is_gated=attention.is_gated,
        value_norm=attention.value_norm and replace(norm, weight=norm.weight.roll(1)),
        reads_only=attention.reads_only,
    )


def check_attention(kernels: TritonBackend, attention: AttentionParams) -> None:
    """A prefill step and then a decode step: with split KV and RoPE, and with neither.

    The kernels' parameters don't say how much of a head is rotated, so a gated head gets a quarter,
    as in the published models.
    """
    attention, heads = _with_test_values(attention), attention.heads
    oracle = kernels.reference
    precision = torch.bfloat16 if oracle.has_int8_kv else kernels.precision  # for the tolerance
    writer = replace(attention, reads_only=False)
    for backend, rotates in ((kernels, heads.dim % 2 == 0), (kernels.without_split_kv(), False)):
        shape = (6, 1, kernels.kv_bytes(heads, bool(attention.latent)))
        pool = torch.full(shape, 0xFF, dtype=torch.uint8, device=kernels.device)  # all NaN
        reference_pool = torch.zeros(shape, dtype=torch.uint8)
        for chunks in _STEPS:
            batch = _batch(chunks, torch.device("cpu"))
            angles = (
                _randn(len(batch.tokens), max(1, heads.dim // (8 if attention.is_gated else 2))) * 3
            )
            rotation = torch.cat([angles.cos(), angles.sin()], dim=1) if rotates else None
            on_host = AttentionMetadata(batch, rotation, reference_pool)
            rotation = None if rotation is None else rotation.to(kernels.device)
            metadata = backend.prepare(
                AttentionMetadata(_batch(chunks, kernels.device), rotation, pool)
            )
            for layer in (writer, attention) if attention.reads_only else (attention,):
                qkv = _randn(len(batch.tokens), layer.inputs).to(kernels.precision)
                actual = backend.attention(layer)(qkv.to(kernels.device), metadata)
                require_close(actual, oracle.attention(layer)(qkv.float(), on_host), precision)


def check_delta_net(kernels: TritonBackend, params: DeltaNetParams) -> None:
    """Two sequences' prompts from slots that hold NaN, a deferred step, and that step again."""
    spec, (taps, channels), device = params.spec, params.taps.shape, kernels.device
    heads, norm = spec.value_heads, Norm(1 + _randn(spec.value_dim) / 4, 1e-6)
    params = DeltaNetParams(
        spec, _randn(1, 1), _randn(taps, channels), -_randn(heads).exp() / 8, _randn(heads), norm
    )
    qkvz = _randn(2, 3, channels + heads * spec.value_dim).to(kernels.precision)
    beta_and_dt, on_device = _randn(2, 3, 2 * heads), kernels.delta_net_on_device(params)
    expected = _recurrent_delta_net(params, qkvz.float(), beta_and_dt)
    shapes = (2, taps - 1, channels), (2, heads * spec.key_dim, spec.value_dim)
    conv_states, states = (torch.full(shape, torch.nan, device=device) for shape in shapes)
    slots = torch.tensor([1, 0], dtype=torch.int32).to(device)
    for step, deferred in ((slice(0, 2), ()), (slice(2, 3), (0, 1)), (slice(2, 3), ())):
        batch = _batch([(step.start, step.stop - step.start)] * 2, device)
        metadata = StateMetadata(
            replace(batch, states=slots, deferred=deferred), conv_states, states
        )
        x, gates = (
            each[:, step].flatten(0, 1).contiguous().to(device) for each in (qkvz, beta_and_dt)
        )
        qkv = delta_net.convolve(on_device, x[:, :channels], metadata)
        out = delta_net.delta_rule(on_device, qkv, gates, metadata)
        actual = delta_net.gated_norm(on_device, out, x[:, channels:])
        require_close(actual, expected[:, step].flatten(0, 1), kernels.precision)


def _recurrent_delta_net(params: DeltaNetParams, qkvz: Tensor, beta_and_dt: Tensor) -> Tensor:
    """The definition in `layers/delta_net.py`, for [sequences, tokens, width] from position 0."""
    spec, (taps, channels), (sequences, tokens, _) = params.spec, params.taps.shape, qkvz.shape
    padded = functional.pad(qkvz[..., :channels], (0, 0, taps - 1, 0))
    qkv = functional.silu((padded.unfold(1, taps, 1) * params.taps.T).sum(3))
    keys, values = qkv.tensor_split([2 * spec.key_heads * spec.key_dim], dim=2)
    keys = functional.normalize(keys.view(sequences, tokens, -1, 1, spec.key_dim), dim=4)
    queries, keys = keys.repeat_interleave(spec.value_heads // spec.key_heads, 2).chunk(2, dim=2)
    values = values.view(sequences, tokens, -1, 1, spec.value_dim)
    beta, dt = beta_and_dt.chunk(2, dim=2)
    decay = (params.decay_rates * functional.softplus(dt + params.dt_bias)).exp()[..., None, None]
    state, outputs = torch.zeros(sequences, spec.value_heads, spec.key_dim, spec.value_dim), []
    for t in range(tokens):
        state *= decay[:, t]
        state += (
            keys[:, t].mT
            * (values[:, t] - keys[:, t] @ state)
            * beta[:, t, :, None, None].sigmoid()
        )
        outputs.append(queries[:, t] @ state * spec.key_dim**-0.5)
    gate = torch.sigmoid if spec.gate_is_sigmoid else functional.silu
    heads = reference.rms_norm(torch.stack(outputs, dim=1), params.norm)
    return heads.flatten(2) * gate(qkvz[..., channels:])


def check_sparse_attention(
    kernels: TritonBackend, heads: int, dim: int, dtypes: Sequence[torch.dtype]
) -> None:
    queries, sinks = _randn(2, heads, dim), 2 + _randn(heads)
    indices = (torch.arange(2 * 45).view(2, 45) * 7 % 53 - 3).clamp(min=-1)
    tables = [_randn(50 + number, dim).to(dtype) for number, dtype in enumerate(dtypes)]
    selections = [sparse.Selection(table, indices) for table in tables]
    expected = sparse.sparse_attention(queries, selections, sinks, dim**-0.5)
    device = kernels.device
    selections = [sparse.Selection(table.to(device), indices.to(device)) for table in tables]
    for backend in (kernels, kernels.without_split_kv()):
        attend = backend.sparse().attention
        actual = attend(queries.to(device), selections, sinks.to(device), dim**-0.5)
        require_close(actual, expected, kernels.precision)


def check_index_scores(
    kernels: TritonBackend, heads: int, page_size: int, dim: int, dtype: torch.dtype
) -> None:
    pages = torch.tensor([[2, 0, 3], [1, 3, 0]])
    counts = torch.tensor([3 * page_size, page_size + 1])
    given = (_randn(2, heads, dim), _randn(2, heads), _randn(4, page_size, dim).to(dtype))
    expected = sparse.index_scores(*given, pages, counts)
    actual = kernels.sparse().index_scores(*(x.to(kernels.device) for x in (*given, pages, counts)))
    require_close(actual.isneginf(), expected.isneginf(), kernels.precision)
    masked = expected.isneginf()
    require_close(actual.cpu().masked_fill(masked, 0), expected.masked_fill(masked, 0), dtype)


def check_balance(kernels: TritonBackend, sinkhorn: Sinkhorn) -> None:
    scores = 2 * _randn(_SAMPLE + 1, sinkhorn.size, sinkhorn.size)
    expected = plain_balance(sinkhorn, scores.device)(scores)
    require_close(kernels.balance(sinkhorn)(scores.to(kernels.device)), expected, torch.float32)


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _on_host(expert: Expert) -> Expert:
    gate, up, down = (matrix[:].cpu() for matrix in (expert.gate, expert.up, expert.down))
    if expert.biases is None:
        return Expert(gate, up, down)
    first, second, third = (bias.cpu() for bias in expert.biases)
    return Expert(gate, up, down, (first, second, third))


def _resized(rows: Tensor, count: int, filler: int, device: torch.device) -> Tensor:
    """`rows` on the device, cut or padded with `filler` to `count` rows."""
    resized = torch.full((count, rows.shape[1]), filler, dtype=rows.dtype, device=device)
    resized[: len(rows)].copy_(rows[:count])
    return resized


def _batch(chunks: Sequence[tuple[int, int]], device: torch.device) -> ForwardBatch:
    positions = [start + offset for start, length in chunks for offset in range(length)]
    starts = [0, *accumulate(length for _, length in chunks)]
    columns = (positions, positions, starts, _BLOCK_TABLES, [0])
    tokens, position_ids, query_starts, tables, wanted = (
        torch.tensor(column, dtype=torch.int32).to(device) for column in columns
    )
    return ForwardBatch(tokens, position_ids, query_starts, tables, wanted)
