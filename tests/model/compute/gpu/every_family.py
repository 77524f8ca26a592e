"""Every family on the GPU backend and split over ranks, and the networks that draft tokens.

These are too slow for `make test`, so only `make gpu-check` names this file.
"""

import pytest
import torch
from msgspec.structs import replace

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.compute.backends.cuda.checked import CheckedBackend
from tercet.model.compute.backends.reference.backend import ReferenceBackend
from tercet.model.compute.worker import serve
from tercet.model.compute.worker.gpu.executor import GpuExecutor
from tercet.model.compute.worker.gpu.static_batch import Shape
from tercet.model.errors import StartupError
from tercet.model.protocol import WorkerConfig
from tercet.model.specs.gpu_support import require_gpu_kernels
from tercet.model.specs.sharding import possible_ranks
from tests.support.conversation import (
    PROMPT,
    assert_drafts_change_no_reply,
    assert_same_conversation,
    converse,
    driver_for,
)
from tests.support.deepseek_v41 import write_deepseek_v41
from tests.support.gpus import REAL, open_gpu, triton_backend
from tests.support.mtp_heads import write_with_head
from tests.support.networks import network_of
from tests.support.simulated_device import install
from tests.support.steps import Driver, admission
from tests.support.thread_ranks import logits_on
from tests.support.tiny_models import FAMILIES, write_tiny_model
from tests.support.tiny_text import write_text_side

CPU_ONLY = {
    **dict.fromkeys(("qwen4", "qwen4_moe", "qwen4_exp"), "indexed attention"),
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), "indexed attention"),
    **dict.fromkeys(("inkling2", "inkling2_loop"), "relative position bias"),
    "gemma4_text": "per-layer embeddings",
    "deepseek_v41": "entries that layers share",
}


@pytest.fixture(scope="module", params=[*FAMILIES, "deepseek_v41"])
def family(request, tmp_path_factory):
    from transformers import CONFIG_MAPPING

    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "deepseek_v41":
        return request.param, write_deepseek_v41(folder)
    # A machine with no network may have transformers 5.17, whose `qwen4_exp` has other layer types.
    is_outdated = request.param == "qwen4_exp" and "qwen4" not in CONFIG_MAPPING
    if request.param not in CONFIG_MAPPING or is_outdated:
        pytest.skip("this version of transformers can't write the family's checkpoint")
    write_tiny_model(folder, request.param)
    return request.param, folder


def test_a_family_says_what_it_says_on_the_cpu_or_is_refused_by_name(family):
    name, folder = family
    spec = Checkpoint(folder).spec
    if name in CPU_ONLY:
        with pytest.raises(StartupError, match=f"^{spec.model_type} can't .* {CPU_ONLY[name]}"):
            require_gpu_kernels(spec)
        return
    require_gpu_kernels(spec)
    ours = network_of(folder, CheckedBackend(triton_backend(torch.float32, 1), pytest.fail))
    reference = network_of(folder, ReferenceBackend(torch.float32))
    executor = GpuExecutor(ours, open_gpu(), graph_sizes=(4,))
    assert_same_conversation(converse(driver_for(ours, executor)), converse(driver_for(reference)))
    drafting = GpuExecutor(ours, open_gpu(), graph_sizes=(), draft_shapes=(Shape(10, 5),))
    assert_drafts_change_no_reply(ours, drafting, reference)
    assert [note.text for note in (*executor.notes, *drafting.notes) if note.is_warning] == []


def test_a_split_model_gives_a_whole_ones_logits(family):
    name, folder = family
    splits = 2 in possible_ranks(Checkpoint(folder).spec)
    assert splits == (name != "qwen4")  # It is dense, and its attention has an indexer.
    if splits:
        halves, whole = (logits_on(folder, size, device="cpu") for size in (2, 1))
        torch.testing.assert_close(halves, whole, rtol=0, atol=2e-4)


@pytest.mark.parametrize("drafter", ["MTP head", "draft model"])
def test_a_worker_on_a_gpu_has_the_drafts_that_it_has_on_a_cpu(tmp_path, monkeypatch, drafter):
    write_text_side(tmp_path)
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
    write = write_with_head if drafter == "MTP head" else write_tiny_model
    write(tmp_path, "qwen3_5_text", **shape)
    if not REAL:
        install(open_gpu(), monkeypatch.setattr)

    def drafts_on(device):
        config = WorkerConfig(str(tmp_path), (), "none", "float32", device, kv_memory=2**22)
        if drafter == "draft model":
            config = replace(config, draft_model=str(tmp_path))
        runner, info = serve.start(config)
        assert not [note for note in info.notes if note.is_warning]
        driver = Driver(runner.run, info.block_size, info.num_blocks)
        driver.admit(admission(0, PROMPT[:5]))
        driver.generate(0, 3)
        network, sequence = runner._speculator._proposers[-1]._runner, runner._sequences[0].drafting
        with torch.inference_mode():
            assert network.admit(sequence)
            return [advance([sequence])[sequence] for advance in (network.begin, network.extend)]

    for ours, expected in zip(drafts_on("cuda"), drafts_on("cpu"), strict=True):
        assert ours == pytest.approx(expected, abs=1e-3)
