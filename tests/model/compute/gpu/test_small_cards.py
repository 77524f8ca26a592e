"""What fits on a small card: by the memory plan, and by a worker that starts on a metered one."""

import pytest
import torch

from tercet.model.checkpoint.outline import Outline
from tercet.model.compute.backends.cpu.backend import NativeBackend
from tercet.model.compute.backends.cuda.checked import CheckedBackend
from tercet.model.compute.backends.cuda.host_experts import HostExperts
from tercet.model.compute.backends.reference.backend import ReferenceBackend
from tercet.model.compute.worker.gpu.executor import GpuExecutor
from tercet.model.fit import judge_fit
from tercet.model.protocol import WorkerConfig
from tercet.model.specs.memory import Hardware
from tercet.model.specs.stated_storage import StatedStorage
from tests.support import real_shapes
from tests.support.backends import NATIVE
from tests.support.conversation import assert_same_conversation, converse, driver_for
from tests.support.gpus import REAL, open_gpu, triton_backend
from tests.support.metered_card import (
    CASES,
    GIB,
    MeteredCard,
    start_worker,
    whole_spec,
    write_sparse_checkpoint,
)
from tests.support.networks import network_of
from tests.support.tiny_models import write_tiny_model


def fit(config, gpu_memory, ram=30 * GIB, is_unified=False, **settings):
    outline = Outline("it", whole_spec(config), StatedStorage(config))
    hardware = Hardware(ram, True, 1, gpu_memory, is_unified)
    return judge_fit(outline, WorkerConfig("", (), **{"quantize": "int4"} | settings), hardware)


@pytest.mark.parametrize(
    ("case", "context", "uses_ram"),
    [("27b", 65_536, False), ("35b", 131_072, True), ("gpt-oss", 65_536, False)],
)
def test_popular_models_get_an_agents_context_on_consumer_cards(case, context, uses_ram):
    verdict = fit(*CASES[case])
    assert verdict.context >= context
    assert bool(verdict.expert_layers_in_ram) == uses_ram


def test_no_more_experts_go_to_ram_than_the_context_needs():
    config = real_shapes.QWEN3_5_35B
    usual, short = fit(config, 11 * GIB), fit(config, 11 * GIB, context_length=8192)
    assert 0 < short.expert_layers_in_ram < usual.expert_layers_in_ram < 40
    # One layer's experts are 432 MiB, and a token's KV with its share of the slots is 27 KiB.
    assert 131_072 <= usual.context < 131_072 + 17_000
    assert "--context-length 262144, for 262,144 tokens" in usual.would_help
    assert fit(config, 24 * GIB).expert_layers_in_ram == 0


def test_experts_go_only_to_ram_that_is_free_and_is_not_the_gpus_own():
    config = real_shapes.QWEN3_5_35B
    scarce = fit(config, 11 * GIB, ram=12 * GIB)
    assert scarce.experts_in_ram_bytes <= 11 * GIB and 0 < scarce.context < 131_072
    assert not fit(config, 11 * GIB, ram=4 * GIB).fits
    assert not fit(config, 11 * GIB, is_unified=True).fits


def test_a_model_that_does_not_fit_is_told_of_quantizing_on_the_gpu():
    verdict = fit(real_shapes.QWEN3_5_27B, 23 * GIB, quantize="auto")
    assert not verdict.fits and verdict.would_help[0].startswith("--quantize int4, in 16.")


@pytest.mark.e2e
@pytest.mark.skipif(REAL, reason="takes the place of the GPU")
@pytest.mark.parametrize("kernels", NATIVE[-1:])
def test_a_worker_gets_the_placement_and_the_context_that_the_plan_promised(
    tmp_path, monkeypatch, kernels
):
    layers = {"num_hidden_layers": 2, "full_attention_interval": 2}
    config = real_shapes.QWEN3_5_35B | layers | {"num_experts": 8, "moe_intermediate_size": 8192}
    write_sparse_checkpoint(tmp_path, config)
    promised, card = fit(config, size := 2360 << 20), MeteredCard(size)
    _, info = start_worker(tmp_path, card, 30 * GIB, monkeypatch, quantize="int4")
    assert info.context_length >= promised.context >= 131_072
    assert card.ram == promised.experts_in_ram_bytes
    kv = (info.num_blocks + 1) * info.block_bytes + (info.num_states + 1) * info.state_bytes
    assert card.used - kv == pytest.approx(promised.weights_bytes, rel=0.02)
    assert info.notes[0].text.startswith("The experts of 1 of 2 layers are in RAM (216")
    assert info.max_step_tokens == 512


@pytest.mark.parametrize("kernels", NATIVE[-1:])
def test_experts_in_ram_change_no_reply_and_cost_no_graph(tmp_path, kernels, monkeypatch):
    monkeypatch.setattr("tercet.model.compute.backends.cuda.host_experts._ROWS", 16)
    shape = {"num_attention_heads": 1, "num_key_value_heads": 1, "hidden_size": 32}
    write_tiny_model(tmp_path, "gpt_oss", **shape, intermediate_size=32, num_local_experts=2)
    backend = CheckedBackend(triton_backend(torch.float32, 0), pytest.fail)
    monkeypatch.setattr(backend, "_passes", lambda *_: True)  # The self-tests are slow here.
    backend.keep_in_ram(host := HostExperts(NativeBackend(kernels, torch.float32, 1), layers=1))
    ours, reference = (network_of(tmp_path, b) for b in (backend, ReferenceBackend(torch.float32)))
    executor = GpuExecutor(ours, open_gpu(), graph_sizes=(4,))
    assert_same_conversation(converse(driver_for(ours, executor)), converse(driver_for(reference)))
    assert host.layers_left == 0
    assert [note.is_warning for note in executor.notes] == [False]
