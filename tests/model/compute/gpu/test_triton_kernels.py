"""Every Triton kernel against its reference kernel."""

from dataclasses import replace

import pytest
import torch

from tercet.model.compute.backends import pages
from tercet.model.compute.backends.interface import AttentionMetadata, AttentionParams, Expert, Norm
from tercet.model.compute.backends.quantization.blocks import BlockRows
from tercet.model.compute.backends.quantization.fp8_fp4 import BlockScaledRows
from tercet.model.compute.backends.quantization.to_blocks import quantize_rows
from tercet.model.compute.backends.reference import sparse
from tercet.model.compute.backends.reference.backend import ReferenceBackend
from tercet.model.compute.backends.reference.sinkhorn import Sinkhorn, plain_balance
from tercet.model.compute.worker.gpu.transfer import upload_batch
from tercet.model.specs.blocks import BLOCK_TYPES
from tercet.model.specs.precision import Precision
from tercet.model.specs.spec import BLOCK_SIZE, GEGLU, Activation, Heads
from tests.support.batches import make_batch
from tests.support.blocks import InBlocks, random_blocks
from tests.support.gpus import REAL, assert_rows_close, triton_backend
from tests.support.random_weights import Encoded, random_matrix

REFERENCE = ReferenceBackend(torch.float32)
BF16, FP32 = torch.bfloat16, torch.float32
TABLES = ([7, 2, 9, 4, 1], [3, 8], [5])
# Prefills that start and end inside tiles and blocks, a step that mixes kinds, and a decode step.
SCHEDULE = [(97, 3, 0), (37, 30, 1), (1, 1, 1)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def norm(size):
    return Norm(1 + torch.randn(size) / 4, 1e-2)


GATED = AttentionParams(
    0, Heads(2, 1, 12), None, norm(12), norm(12), is_gated=True, value_norm=norm(12)
)


def steps(backend, attention, rotates=True, pool=None, tables=TABLES, schedule=SCHEDULE):
    """Each step's rows, and its `AttentionMetadata`. Every slot of the pool starts as NaN."""
    heads, done = attention.heads, [0] * len(tables)
    if pool is None:
        shape = (10, 2, backend.kv_bytes(heads, bool(attention.latent)))
        pool = torch.full(shape, 0xFF, dtype=torch.uint8, device=backend.device)
    random = torch.Generator().manual_seed(1)
    width, rotated = attention.inputs, heads.dim if rotates is True else rotates
    for counts in schedule:
        chunks = zip(counts, done, tables, strict=True)
        batch = make_batch([([0] * count, start, table) for count, start, table in chunks])
        done = [start + count for start, count in zip(done, counts, strict=True)]
        angles = batch.positions[:, None] / torch.arange(1, rotated // 2 + 1)
        rotation = (
            torch.cat([angles.cos(), angles.sin()], 1).to(backend.device) if rotates else None
        )
        rows = torch.randn(sum(counts), width, generator=random).to(backend.device)
        yield (
            rows,
            backend.prepare(AttentionMetadata(upload_batch(batch, backend.device), rotation, pool)),
        )


def attend(backend, attention, **options):
    kernel = backend.attention(attention)
    return torch.cat([kernel(*step) for step in steps(backend, attention, **options)])


@pytest.mark.parametrize("num_sms", [0, 7], ids=["whole", "split"])
@pytest.mark.parametrize(
    ("precision", "attention", "rotates"),
    [
        (BF16, AttentionParams(1, Heads(4, 2, 64), None, norm(64), norm(64)), True),
        (FP32, AttentionParams(1, Heads(3, 1, 20), None, norm(20), norm(20), scale=0.4), True),
        (FP32, AttentionParams(0, Heads(2, 2, 6), window=1), True),
        (FP32, AttentionParams(1, Heads(2, 1, 7), window=70, sinks=torch.tensor([3.0, -1])), False),
        (FP32, AttentionParams(1, Heads(2, 1, 44), latent=24, scale=0.2), False),
        (FP32, GATED, 4),
    ],
    ids=["grouped", "scaled", "window of one", "window and sinks", "latent", "gated"],
)
def test_attention_matches_the_reference(precision, attention, rotates, num_sms):
    actual = attend(triton_backend(precision, num_sms), attention, rotates=rotates)
    assert_rows_close(actual, attend(REFERENCE, attention, rotates=rotates), precision)


@pytest.mark.parametrize("dim", [7, 24, 128])
def test_int8_kv_matches_its_reference_and_is_close_to_floats(dim):
    """One dimension of every key is far larger than the rest, as in real models."""
    outlier = Norm(torch.ones(dim).index_fill(0, torch.tensor(1), 1 if dim % 2 else 10), 1e-6)
    attention = AttentionParams(1, Heads(2, 1, dim), key_norm=outlier, scale=1 / dim)
    options = {"rotates": dim % 2 == 0, "schedule": [(33, 3, 0), (1, 1, 1)]}
    backend = triton_backend(FP32, has_int8_kv=True)
    actual, expected, exact = (
        attend(b, attention, **options)
        for b in (backend, replace(REFERENCE, has_int8_kv=True), REFERENCE)
    )
    assert (actual.cpu() - expected).norm() < 1e-3 * expected.norm()  # A tie may round otherwise.
    assert 1e-3 * exact.norm() < (expected - exact).norm() < 1e-2 * exact.norm()
    precision = Precision("bfloat16", "cuda", has_int8_kv=True)
    for latent in (False, True):
        held = triton_backend(BF16, has_int8_kv=True).kv_bytes(attention.heads, latent)
        assert held == precision.kv_bytes(attention.heads, latent)


def test_a_group_of_heads_may_be_wider_than_a_tile():
    attention = AttentionParams(0, Heads(20, 1, 528), latent=512)
    actual, expected = (
        attend(backend, attention, rotates=False, schedule=[(3, 1, 0), (1, 1, 1)])
        for backend in (triton_backend(FP32), REFERENCE)
    )
    assert_rows_close(actual, expected, FP32)


def test_blocks_may_lie_past_two_to_the_31_values():
    backend, attention = triton_backend(BF16), AttentionParams(1, Heads(1, 1, 16))
    size = backend.kv_bytes(attention.heads)
    far = 2**31 * BF16.itemsize // (2 * size)
    reserve = pages.reserve if backend.device.type == "cpu" else backend.reserve  # untouched
    pool = reserve((far + 10) * 2 * size).view(-1, 2, size)
    tables = [[far + block for block in table] for table in TABLES]
    actual = attend(backend, attention, pool=pool, tables=tables)
    assert_rows_close(actual, attend(REFERENCE, attention), BF16)
    assert pool[tables[2][0], 1, : size // BLOCK_SIZE].any()


def test_the_reference_can_go_on_from_the_kernels_kv():
    attention = AttentionParams(1, Heads(2, 2, 8))
    pools = []
    for backend in (triton_backend(FP32), REFERENCE):
        rows, step = next(steps(backend, attention))
        backend.attention(attention)(rows, step)
        pools.append(getattr(step, "source", step).pool.view(FP32).cpu())
    torch.testing.assert_close(*pools, equal_nan=True)


@pytest.mark.parametrize(("precision", "encoding"), [(FP32, None), (BF16, None), (BF16, "fp8")])
def test_the_fused_blocks_match_the_reference(precision, encoding):
    attention, norms = AttentionParams(0, Heads(2, 1, 16)), [norm(40), norm(40)]
    shapes = [(64, 40), (40, 32), (24, 40), (24, 40), (40, 24)]
    layers = [([random_matrix(*shape, encoding)], torch.randn(shape[0]) / 4) for shape in shapes]
    start, results = torch.randn(100, 40), []
    for backend in (triton_backend(precision), REFERENCE):
        qkv, output, *mlp = (backend.linear(*layer) for layer in layers)
        hidden = start.to(backend.device, copy=True)
        _, step = next(steps(backend, attention))
        backend.attention_block(norms[0], qkv, attention, output)(hidden, step)
        backend.mlp_block(norms[1], *mlp)(hidden)
        results.append(hidden.cpu() - start)
    assert_rows_close(*results, precision)


def test_a_block_takes_any_linear_layer():
    """Tensor parallelism wraps them."""
    backend, normalize, x = triton_backend(FP32), norm(8), torch.randn(2, 8)
    matrices = [[torch.randn(8, 8)] for _ in range(3)]
    wrapped = [backend.linear(each).__call__ for each in matrices]
    backend.mlp_block(normalize, *wrapped)(hidden := x.to(backend.device, copy=True))
    REFERENCE.mlp_block(normalize, *map(REFERENCE.linear, matrices))(x)
    assert_rows_close(hidden, x, FP32)


@pytest.mark.parametrize("rows", [0, 3, 17, 130])
@pytest.mark.parametrize(
    ("precision", "encoding", "inputs", "group"),
    [
        (BF16, "fp8", 300, 128),
        (FP32, "fp8", 100, 24),
        (FP32, "fp8", 100, 100),
        (BF16, "fp4", 288, 32),
        (FP32, "fp4", 160, 32),
    ],
)
def test_fp8_and_fp4_matmuls_match_dequantized_ones(precision, encoding, inputs, group, rows):
    backend, x, bias = triton_backend(precision), torch.randn(rows, inputs), torch.randn(70)
    matrices = [random_matrix(outputs, inputs, encoding, group=group) for outputs in (50, 20)]
    weights = torch.cat([matrix[:] for matrix in matrices])
    layer = backend.linear(matrices, bias)
    actual = layer(x.to(backend.device))
    assert actual.shape == (rows, 70)
    if rows:
        assert_rows_close(actual, x @ weights.T + bias, precision)
    picked = torch.tensor([69, 0], dtype=torch.int32)
    assert torch.equal(layer.rows(picked.to(backend.device)).cpu(), weights[picked])


@pytest.mark.parametrize("encoding", ["fp8", "fp4"])
def test_every_code_is_dequantized_exactly(encoding):
    codes = torch.arange(256, dtype=torch.uint8).view(16, 16)
    if encoding == "fp8":
        finite = codes.masked_fill(codes & 0x7F == 0x7F, 0)
        matrix = Encoded(BlockScaledRows("fp8", finite, torch.full((16, 1), 0.25), 16))
    else:
        matrix = Encoded(BlockScaledRows("fp4", codes, codes[:, :1] // 16 + 120, 32))
    backend = triton_backend(BF16)
    identity = torch.eye(matrix.shape[1], device=backend.device)
    assert torch.equal(backend.linear([matrix])(identity).cpu().T, matrix[:])


@pytest.mark.parametrize("type", BLOCK_TYPES)
def test_every_type_of_block_is_dequantized_exactly_and_multiplied(type):
    blocks = random_blocks(type, 7, 3 * BLOCK_TYPES[type].inputs, largest=1)
    backend, weights = triton_backend(FP32), blocks.dequantize()
    layer, x = backend.linear([InBlocks(blocks)]), torch.randn(2, weights.shape[1])
    rows = layer.rows(torch.arange(7, dtype=torch.int32).to(backend.device))
    # A GPU may fuse a scale's product with the minimum's subtraction, which saves a rounding.
    torch.testing.assert_close(rows.cpu(), weights, rtol=0, atol=1e-7 if REAL else 0)
    assert_rows_close(layer(x.to(backend.device)), x @ weights.T, FP32)


@pytest.mark.parametrize("rows", [1, 17, 130])
def test_a_layer_may_mix_formats_and_reorder_rows_and_columns(rows):
    q6, nvfp4 = (random_blocks(type, 9, 256, largest=1) for type in ("Q6_K", "NVFP4"))
    matrices = [
        InBlocks(replace(q6, row_order=torch.randperm(9).int())),
        InBlocks(nvfp4),
        InBlocks(replace(nvfp4, global_scale=3 * nvfp4.global_scale)),
        torch.randn(5, 256),
        InBlocks(replace(q6, column_order=torch.randperm(256).int())),
    ]
    backend, x, bias = triton_backend(FP32), torch.randn(rows, 256), torch.randn(41)
    expected = x @ torch.cat([matrix[:] for matrix in matrices]).T + bias
    assert_rows_close(backend.linear(matrices, bias)(x.to(backend.device)), expected, FP32)


def test_a_ranks_columns_may_cut_through_blocks():
    blocks = replace(random_blocks("Q4_K", 5, 256, largest=1), column_order=torch.arange(64, 192))
    backend, x = triton_backend(FP32), torch.randn(2, 128)
    actual = backend.linear([InBlocks(blocks)])(x.to(backend.device))
    assert_rows_close(actual, x @ blocks.dequantize().T, FP32)


@pytest.mark.parametrize(("type", "error"), [("Q8_0", 0.006), ("IQ4_NL", 0.076)])
def test_rounding_to_blocks_loses_little(type, error):
    weights = torch.randn(200, 72) / 50
    weights[0] = 0
    rounded = quantize_rows(type, weights).dequantize()
    assert not rounded[0].any()
    assert (rounded[:, :72] - weights).norm() < error * weights.norm()


@pytest.mark.parametrize(("weights", "type"), [("int8", "Q8_0"), ("int4", "IQ4_NL")])
def test_floats_and_fp8_are_quantized_on_request_and_the_head_to_8_bits(weights, type, monkeypatch):
    monkeypatch.setattr("tercet.model.compute.backends.cuda.kernels.weights._SLICE_ELEMENTS", 400)
    backend, x = triton_backend(FP32, weights=weights), torch.randn(3, 96)
    floats, fp8, fp4 = (random_matrix(10, 96, encoding) for encoding in (None, "fp8", "fp4"))

    def rounded(type, matrix):
        data = quantize_rows(type, matrix[:].to(backend.device)).data.cpu()
        return BlockRows(type, data).dequantize()[:, : matrix.shape[1]]

    held = torch.cat([rounded(type, floats), rounded(type, fp8), fp4[:]])
    assert_rows_close(backend.linear([floats, fp8, fp4])(x.to(backend.device)), x @ held.T, FP32)
    head = backend.embedding(narrow := floats[:, :40])
    assert_rows_close(
        head(x[:, :40].to(backend.device)), x[:, :40] @ rounded("Q8_0", narrow).T, FP32
    )


@pytest.mark.parametrize("kind", ["one type", "a type for each part", "an order for each expert"])
def test_experts_in_blocks_match_the_reference(kind):
    def matrix(type):
        order = torch.randperm(64) if "order" in kind else None
        return InBlocks(replace(random_blocks(type, 64, 64, largest=0.3), column_order=order))

    types = ["Q5_0", "Q8_0", "NVFP4"] if "part" in kind else ["INT4_64"] * 3
    experts = [Expert(*map(matrix, types)) for _ in range(3)]
    floats = [Expert(e.gate[:], e.up[:], e.down[:]) for e in experts]
    given = (torch.randn(2, 64), torch.tensor([[2, 0], [-1, 2]]).int(), torch.rand(2, 2) + 0.5)
    backend = triton_backend(FP32)
    actual = backend.experts(experts, Activation())(*(each.to(backend.device) for each in given))
    assert_rows_close(actual, REFERENCE.experts(floats, Activation())(*given), FP32)


def test_logits_are_not_rounded_to_the_working_precision():
    backend, matrix, x = triton_backend(BF16), torch.randn(45, 72), torch.randn(2, 72)
    logits = backend.embedding(matrix)(x.to(backend.device))
    assert_rows_close(logits, x.bfloat16().float() @ matrix.bfloat16().float().T, FP32)


@pytest.mark.parametrize(
    ("precision", "encoding", "tokens", "activation"),
    [
        (FP32, None, 1, Activation()),
        (FP32, None, 25, Activation(limit=0.7, alpha=1.702, offset=1.0)),
        (FP32, None, 2, replace(GEGLU, gate_softcap=0.8, up_softcap=1.5)),
        (BF16, "fp8", 3, Activation()),
        (BF16, "fp4", 45, Activation(limit=1.0)),
    ],
)
def test_experts_match_the_reference(precision, encoding, tokens, activation):
    shapes = [(32, 64), (32, 64), (64, 32)]
    experts = [Expert(*(random_matrix(*shape, encoding) for shape in shapes)) for _ in range(5)]
    if activation.offset:
        experts = [replace(e, biases=tuple(torch.randn(n) for n, _ in shapes)) for e in experts]
    # Expert 3 has every token, expert 1 none, and a choice may be none.
    others = torch.tensor([-1, 0, 2, 4])[torch.randint(4, (tokens, 2))]
    chosen = torch.cat([others, torch.full((tokens, 1), 3)], dim=1).int()
    given = (torch.randn(tokens, 64), chosen, torch.rand(tokens, 3) + 0.5)
    backend = triton_backend(precision)
    actual = backend.experts(experts, activation)(*(each.to(backend.device) for each in given))
    assert_rows_close(actual, REFERENCE.experts(experts, activation)(*given), precision)


def test_pairs_are_grouped_across_tiles(monkeypatch):
    monkeypatch.setattr("tercet.model.compute.backends.cuda.kernels.experts._TILE", 16)
    test_experts_match_the_reference(FP32, None, 12, Activation())


@pytest.mark.parametrize("num_sms", [0, 7], ids=["whole", "split"])
@pytest.mark.parametrize(("precision", "heads", "dim"), [(FP32, 3, 24), (BF16, 40, 64)])
def test_sparse_attention_matches_the_reference(precision, heads, dim, num_sms):
    queries, sinks = torch.randn(3, heads, dim), torch.randn(heads)
    selections = []
    for width in (70, 0, 8, 1100):
        entries = torch.randn(30, dim).to(precision)
        entries[0] = torch.nan  # no index names it
        indices = torch.randint(1, 30, (3, width)).masked_fill(torch.rand(3, width) < 0.3, -1)
        indices[1] = indices[:, 70:1030] = indices[2, 40:] = -1
        selections.append(sparse.Selection(entries, indices))
    backend = triton_backend(precision, num_sms)
    to_device = backend.device
    moved = [sparse.Selection(s.entries.to(to_device), s.indices.to(to_device)) for s in selections]
    actual = backend.sparse().attention(queries.to(to_device), moved, sinks.to(to_device), 0.3)
    assert_rows_close(actual, sparse.sparse_attention(queries, selections, sinks, 0.3), precision)


@pytest.mark.parametrize(("precision", "page_size"), [(FP32, 5), (BF16, 64)])
def test_the_indexer_matches_the_reference(precision, page_size):
    keys = torch.randn(12, page_size, 20).to(precision)
    pages = torch.stack([torch.randperm(11)[:10] for _ in range(3)])
    pages[1, 2:], keys[11] = 11, torch.nan
    counts = torch.tensor([10 * page_size - 1, 2 * page_size, 0])
    given = (torch.randn(3, 6, 20), torch.randn(3, 6), keys, pages, counts)
    backend, expected = triton_backend(precision), sparse.index_scores(*given)
    actual = backend.sparse().index_scores(*(each.to(backend.device) for each in given)).cpu()
    assert torch.equal(actual.isneginf(), expected.isneginf())
    assert_rows_close(*(x.nan_to_num(torch.nan, neginf=0) for x in (actual, expected)), precision)


@pytest.mark.parametrize(("size", "rounds"), [(4, 20), (3, 2), (1, 1)])
def test_balancing_matches_the_reference(size, rounds):
    sinkhorn, backend = Sinkhorn(size, rounds, 1e-2), triton_backend(BF16)
    scores = (100 + 3 * torch.randn(19, 5 + size * size))[:, 5:].view(-1, size, size)
    actual = backend.balance(sinkhorn)(scores.to(backend.device))
    assert_rows_close(actual, plain_balance(sinkhorn, scores.device)(scores), FP32)
