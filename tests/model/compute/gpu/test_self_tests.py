"""A kernel that is wrong on this GPU, or doesn't compile, is reported and replaced."""

from importlib import import_module

import pytest
import torch

from tercet.model.compute.backends.interface import AttentionMetadata, AttentionParams, Expert, Norm
from tercet.model.compute.backends.reference import sparse
from tercet.model.compute.backends.reference.backend import ReferenceBackend
from tercet.model.compute.backends.reference.sinkhorn import Sinkhorn
from tercet.model.compute.worker.gpu.transfer import upload_batch
from tercet.model.specs.spec import Activation, Heads
from tests.support.batches import make_batch
from tests.support.deepseek_v4 import TINY
from tests.support.gpus import assert_rows_close, triton_backend
from tests.support.random_weights import random_matrix
from tests.support.real_shapes import TOY, batch_of, random_network

pytestmark = pytest.mark.e2e  # for the interpreter's time
ATTENTION = AttentionParams(
    0, Heads(1, 1, 16), 5, key_norm=Norm(torch.ones(16), 1e-6), sinks=torch.ones(1)
)
NORM = Norm(torch.full((32,), 1.5), 1e-6)


def blocks(backend, to_device):
    qkv, output = (backend.linear([random_matrix(*shape)]) for shape in ((48, 32), (32, 16)))
    mlp = [backend.linear([random_matrix(32, 32)]) for _ in range(3)]
    pool = backend.reserve(backend.kv_bytes(ATTENTION.heads)).view(1, 1, -1)
    batch = upload_batch(make_batch([([0] * 3, 0, [0])]), backend.device)
    step, hidden = (
        backend.prepare(AttentionMetadata(batch, None, pool)),
        to_device(torch.randn(3, 32)),
    )
    backend.attention_block(NORM, qkv, ATTENTION, output)(hidden, step)
    backend.mlp_block(NORM, *mlp)(hidden)
    return torch.cat([hidden, backend.attention(ATTENTION)(to_device(torch.randn(3, 48)), step)], 1)


def matmul(backend, to_device):
    layer = backend.linear([random_matrix(20, 32, "fp8")], torch.randn(20))
    return layer(to_device(torch.randn(2, 32)))


def head(backend, to_device):
    return backend.embedding(random_matrix(20, 32))(to_device(torch.randn(2, 32)))


def experts(backend, to_device):
    two = [Expert(*(random_matrix(32, 32, "fp4") for _ in range(3))) for _ in range(2)]
    given = (torch.randn(2, 32), torch.tensor([[1, 0], [-1, 1]]).int(), torch.ones(2, 2))
    return backend.experts(two, Activation())(*map(to_device, given))


def sparse_attention(backend, to_device):
    entries, indices = (
        to_device(torch.randn(4, 16).bfloat16()),
        to_device(torch.tensor([[3, -1, 0]])),
    )
    queries, sinks = to_device(torch.randn(1, 2, 16)), to_device(torch.ones(2))
    attend = backend.sparse().attention
    return attend(queries, [sparse.Selection(entries, indices)], sinks, 0.25)


def indexer(backend, to_device):
    given = (torch.randn(1, 4, 16), torch.rand(1, 4), torch.randn(2, 4, 16).bfloat16())
    places = (torch.tensor([[1, 0]]), torch.tensor([8]))
    return backend.sparse().index_scores(*map(to_device, given + places))


def balance(backend, to_device):
    return backend.balance(Sinkhorn(4, 20, 1e-6))(to_device(torch.randn(2, 4, 4)))


def hybrid(backend, to_device):
    layers = {"num_hidden_layers": 2, "full_attention_interval": 2}
    layers |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16}
    network = random_network(
        TOY | {"model_type": "qwen3_5_text", "linear_value_head_dim": 16} | layers,
        backend,
        torch.device("cpu"),
    )
    network.allocate_kv(1, 1)
    return network.forward(upload_batch(batch_of([(0, 3)]), backend.device))


def warnings_of(use):
    """The result must be right, whatever computed it."""
    from tercet.model.compute.backends.cuda.checked import CheckedBackend

    warnings, results = [], []
    checked = CheckedBackend(triton_backend(torch.bfloat16), warnings.append)
    for backend in (checked, ReferenceBackend(torch.float32)):
        torch.manual_seed(0)
        results.append(use(backend, lambda tensor, backend=backend: tensor.to(backend.device)))
    assert_rows_close(*results, torch.bfloat16)
    return warnings


@pytest.mark.parametrize("use", [blocks, matmul, head, experts, sparse_attention, indexer, balance])
def test_sound_kernels_pass(use):
    assert warnings_of(use) == []


def a_tenth_too_large(launch):
    return lambda *arguments: launch(*arguments) * 1.1


def not_a_number(launch):
    return lambda *arguments: launch(*arguments) * torch.nan


def refused(launch):
    def fail(*arguments):
        raise RuntimeError("out of resource: shared memory\nReduce the block sizes.")

    return fail


def spoil_launchers(monkeypatch, launchers, spoil):
    for launcher in launchers:
        module, name = launcher.split(".")
        package = "cuda" if module == "backend" else "cuda.kernels"
        module = import_module(f"tercet.model.compute.backends.{package}.{module}")
        monkeypatch.setattr(module, name, spoil(getattr(module, name)))


@pytest.mark.parametrize(
    ("use", "launchers", "spoil", "kernel", "cause"),
    [
        (blocks, ["backend.attend"], a_tenth_too_large, "attention", "Mismatch: is off by 0.1"),
        (blocks, ["backend.rope_and_store_kv"], refused, "attention", "shared memory)"),
        (matmul, ["linear.matmul"], not_a_number, "FP8 matmul", "off by nan"),
        (head, ["linear.matmul"], refused, "output head", "shared memory)"),
        (experts, ["experts.activate"], a_tenth_too_large, "experts", "off by 0.1"),
        (sparse_attention, ["sparse.sparse_attention"], not_a_number, "sparse attention", "nan"),
        (indexer, ["sparse.index_scores"], a_tenth_too_large, "indexer", "off by 0.1"),
        (hybrid, ["delta_net.gated_norm"], a_tenth_too_large, "delta net", "off by 0.1"),
        (balance, ["sinkhorn.balance"], not_a_number, "Sinkhorn", "nan"),
        (
            blocks,
            ["rowwise.rms_norm", "backend.rms_norm"],
            refused,
            "norm and activation",
            "shared",
        ),
    ],
)
def test_a_faulty_kernel_is_named_once_and_replaced(
    monkeypatch, use, launchers, spoil, kernel, cause
):
    spoil_launchers(monkeypatch, launchers, spoil)
    (warning,) = warnings_of(use)
    assert warning.startswith(f"The {kernel} kernel failed its self-test")
    assert cause in warning


def test_deepseek_v4s_faulty_kernels_are_all_reported_by_the_time_it_has_loaded(monkeypatch):
    """Warnings are shown only at start-up, and a self-test would stall a request."""
    from tercet.model.compute.backends.cuda.checked import CheckedBackend

    launchers = ["sparse.sparse_attention", "sparse.index_scores", "sinkhorn.balance"]
    spoil_launchers(monkeypatch, launchers, refused)
    backend = CheckedBackend(triton_backend(torch.bfloat16), (warnings := []).append)
    network = random_network(TINY | {"num_hidden_layers": 1, "compress_ratios": [4, 0]}, backend)
    kernels = {warning.partition(" kernel failed")[0] for warning in warnings}
    assert kernels == {"The sparse attention", "The indexer", "The Sinkhorn"}
    warnings.clear()
    network.allocate_kv(2, 1)
    with torch.inference_mode():
        for position in (0, 40):  # with no entries, and with more than the indexer keeps
            network.forward(batch_of([(position, 1)]))
    assert warnings == []
