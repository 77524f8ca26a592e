"""The matmul of quantized blocks, against the gguf package's values and the reference."""

import ctypes
import mmap
from dataclasses import replace

import gguf
import pytest
import torch

from tercet.model.compute.backends.cpu.backend import NativeBackend
from tercet.model.compute.backends.cpu.layers import NativeLinear, NativeMoe
from tercet.model.compute.backends.interface import Expert, Norm
from tercet.model.compute.backends.quantization.blocks import BlockRows
from tercet.model.compute.backends.reference.backend import ReferenceBackend
from tercet.model.specs.blocks import BLOCK_TYPES
from tercet.model.specs.precision import Precision
from tercet.model.specs.spec import SWIGLU
from tests.support.backends import NATIVE
from tests.support.blocks import InBlocks, random_blocks

each_build = pytest.mark.parametrize("build", NATIVE)
each_type = pytest.mark.parametrize("type", BLOCK_TYPES)
each_activation = pytest.mark.parametrize("precision", [torch.int8, torch.float32], ids=str)
GGUF_TYPES = [name for name in BLOCK_TYPES if name in gguf.GGMLQuantizationType.__members__]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def matrix(type, outputs, inputs):
    return InBlocks(random_blocks(type, outputs, inputs, largest=0.2))


def ragged_width(type):
    """More than one chunk of 256 inputs, and as little of the next as the type allows."""
    return 256 + BLOCK_TYPES[type].inputs


def relative_errors(actual, expected):
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("type", GGUF_TYPES)
def test_a_block_has_the_size_that_gguf_gives_it(type):
    block = BLOCK_TYPES[type]
    assert (block.inputs, block.bytes) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]


@each_build
@each_type
def test_every_weight_has_exactly_the_value_that_its_library_gives_it(build, type):
    blocks = random_blocks(type, 40, ragged_width(type))
    table = NativeBackend(build, torch.int8, 2).embedding(InBlocks(blocks))
    assert torch.equal(table.rows(torch.arange(40).int()), blocks.dequantize())


@each_build
@each_type
@each_activation
def test_the_matmul_matches_the_reference_and_no_batch_changes_its_bits(build, type, precision):
    weights, bias = matrix(type, 70, ragged_width(type)), torch.randn(70) / 8
    x = torch.randn(53, weights.shape[1])
    linear = NativeBackend(build, precision, 3).linear([weights], bias)

    actual = linear(x)

    expected = ReferenceBackend(precision).linear([weights], bias)(x)
    assert relative_errors(actual, expected).median() < 1e-5
    assert relative_errors(actual, expected).max() < 2e-3  # An activation may round the other way.
    assert torch.equal(torch.cat([linear(part) for part in x.split([1, 2, 7, 43])]), actual)


@each_build
@each_type
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0xFF, None])
def test_the_largest_products_overflow_no_sum(build, type, fill):
    """With every activation at 127, a 16-bit sum is as full as these codes can make it."""
    blocks = random_blocks(type, 64, 256, largest=1)
    if fill is not None:  # Every type keeps its floats within these ends of a block.
        blocks.data.view(-1, BLOCK_TYPES[type].bytes)[:, 6:-8] = fill
    x = torch.stack([torch.ones(256), -torch.ones(256)])
    actual = NativeBackend(build, torch.int8, 1).linear([InBlocks(blocks)])(x)
    weights = blocks.dequantize()
    assert ((actual - x @ weights.T).abs() <= 1e-4 * weights.abs().sum(1)).all()


@each_build
@each_activation
def test_one_layer_mixes_types_whatever_their_heights(build, precision):
    matrices = [
        matrix(*each, 512) for each in [("Q4_K", 37), ("Q6_K", 3), ("IQ2_S", 64), ("Q8_0", 9)]
    ]
    backend, x = NativeBackend(build, precision, 2), torch.randn(7, 512)
    fused = backend.linear(matrices)
    assert isinstance(fused, NativeLinear)
    assert torch.equal(fused(x), torch.cat([backend.linear([m])(x) for m in matrices], dim=1))
    assert torch.equal(fused.rows(torch.arange(113).int()), torch.cat([m[:] for m in matrices]))


def backend_of(build, precision):
    if build == "torch":
        return ReferenceBackend(precision, keeps_stored=True)
    return NativeBackend(build, precision, 2, keeps_stored=True)


@pytest.mark.parametrize("build", [*NATIVE, "torch"])
def test_floats_beside_blocks_keep_their_own_values(build):
    floats = [torch.randn(5, 256).half(), torch.randn(6, 256).bfloat16()]
    matrices, bias = [floats[0], matrix("Q4_K", 8, 256), floats[1]], torch.randn(19)
    actual = backend_of(build, torch.int8).linear(matrices, bias)(torch.eye(256))
    expected = torch.cat([each[:].float() for each in matrices]).T + bias
    assert torch.equal(actual[:, :5], expected[:, :5])
    assert torch.equal(actual[:, 13:], expected[:, 13:])
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("build", [*NATIVE, "torch"])
def test_rows_and_columns_may_be_stored_in_another_order_and_apart(build):
    wide = random_blocks("Q5_K", 90, 768, largest=0.2)
    rows, columns = torch.randperm(90)[:75].int(), torch.randperm(512)
    blocks = BlockRows("Q5_K", wide.data[:, BLOCK_TYPES["Q5_K"].bytes :], rows, columns)
    expected, x = wide.dequantize()[:, 256:][rows][:, columns], torch.randn(3, 512)
    linear = backend_of(build, torch.float32).linear([InBlocks(blocks)])
    assert torch.equal(linear.rows(torch.arange(75).int()), expected)
    assert relative_errors(linear(x), x @ expected.T).max() < 1e-5


@each_build
@pytest.mark.parametrize("up", ["Q5_0", None], ids=["fused", "with floats"])
def test_an_mlp_and_experts_match_the_reference(build, up):
    def expert():
        own_up = matrix(up, 96, 256) if up else torch.randn(96, 256) / 16
        return Expert(matrix("Q4_K", 96, 256), own_up, matrix("Q8_0", 256, 96))

    experts, x = [expert() for _ in range(3)], torch.randn(20, 256)
    ids, weights = torch.rand(20, 3).topk(2).indices.int(), torch.rand(20, 2)
    results = []
    for backend in (backend_of(build, torch.int8), backend_of("torch", torch.int8)):
        layers = (backend.linear([m]) for m in (experts[0].gate, experts[0].up, experts[0].down))
        backend.mlp_block(Norm(torch.ones(256), 1e-5), *layers)(hidden := x.clone())
        moe = backend.experts(experts, SWIGLU)
        assert isinstance(moe, NativeMoe) == (isinstance(backend, NativeBackend) and bool(up))
        results.append(torch.cat([hidden - x, moe(x, ids, weights)]))
    assert relative_errors(*results).max() < 0.01


@each_build
@each_type
def test_no_kernel_reads_outside_its_matrix_whatever_the_bytes(build, type):
    """The matrix touches an unreadable page at one end, and then at the other."""
    page, size = mmap.PAGESIZE, 3 * BLOCK_TYPES[type].row_bytes(ragged_width(type))
    pages = torch.frombuffer(mmap.mmap(-1, 3 * page), dtype=torch.uint8)
    readable = pages[page : 2 * page].random_(256)
    for guard in (0, 2 * page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.data_ptr() + guard), page, 0) == 0
    for data in (readable[:size], readable[-size:]):
        blocks = BlockRows(type, data.view(3, -1))
        linear = NativeBackend(build, torch.int8, 1).linear([InBlocks(blocks)])
        assert linear(torch.ones(2, blocks.shape[1])).shape == (2, 3)
        assert linear.rows(torch.tensor([0, 2]).int()).shape == (2, blocks.shape[1])


@each_build
def test_blocks_that_would_reach_outside_their_matrix_are_refused(build):
    backend, blocks = NativeBackend(build, torch.int8, 1), random_blocks("Q4_0", 4, 64)
    with pytest.raises(IndexError, match="row 4"):
        backend.linear([InBlocks(replace(blocks, row_order=torch.tensor([0, 4]).int()))])
    with pytest.raises(ValueError, match="not rows of Q4_0"):
        backend.linear([InBlocks(replace(blocks, data=blocks.data[:, :20]))])
    with pytest.raises(ValueError, match="can't stack"):
        backend.linear([InBlocks(blocks), InBlocks(random_blocks("Q4_0", 4, 32))])


@each_build
@each_type
def test_blocks_are_not_copied_and_the_plan_counts_their_own_bytes(build, type):
    blocks = random_blocks(type, 4, 256)
    table = NativeBackend(build, torch.int8, 1).embedding(InBlocks(blocks))
    blocks.data[0] = blocks.data[1]
    assert torch.equal(*table.rows(torch.tensor([0, 1]).int()))
    assert Precision("int4", "cpu").matrix_bytes(4, 256, type) == blocks.data.numel()


@each_build
def test_kv_from_stored_weights_is_told_apart_from_kv_from_rounded_ones(build):
    assert backend_of(build, torch.int8).name != NativeBackend(build, torch.int8, 1).name
