"""Each rank's shard, and their sums. Here ranks are threads; tests/e2e has them as processes."""

import os
import random
import threading
from contextlib import suppress

import pytest
import torch

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.compute.distributed import Rank
from tercet.model.compute.models.loading import load_network
from tercet.model.compute.weights import view as stored
from tercet.model.compute.worker.executor import HostExecutor
from tercet.model.compute.worker.parallel import driver, rank_loop
from tercet.model.errors import StartupError
from tercet.model.protocol import CacheLocation, WorkerConfig
from tercet.model.specs.cache_layout import lay_out_caches
from tercet.model.specs.families import read_spec
from tercet.model.specs.precision import Precision
from tercet.model.specs.sharding import shard
from tests.support.deepseek_v4 import write_deepseek_v4
from tests.support.planning import plan_here
from tests.support.real_shapes import GPT_OSS_20B, QWEN3_5_27B, QWEN3_5_35B
from tests.support.thread_ranks import logits_on
from tests.support.tiny_models import SHAPE, write_tiny_model

DENSE = {"hidden_size": 64, "num_attention_heads": 8, "intermediate_size": 96}
MODELS = {
    "llama": DENSE | {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True},
    "qwen3": DENSE | {"num_key_value_heads": 2},  # fewer than four ranks, who then share them
    "granite": DENSE | {"num_key_value_heads": 4},
    "qwen3_5": DENSE | {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
    # Two ranks split these mixtures' mixers too. Four can't, and so split only their experts.
    "gpt_oss": {"num_local_experts": 8},
    "deepseek_v3": {},
    "qwen3_next": {"num_experts": 4},
    "deepseek_v4": {},
}
HYBRID = {"model_type": "qwen3_5", "num_hidden_layers": 4}
FLOAT32 = {"quantize": "none", "dtype": "float32"}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "deepseek_v4":
        return write_deepseek_v4(folder)
    write_tiny_model(folder, request.param, **MODELS[request.param])
    return folder


@pytest.mark.parametrize("size", [2, 4])
def test_several_ranks_give_one_ranks_logits(folder, size):
    torch.testing.assert_close(logits_on(folder, size), logits_on(folder, 1), rtol=0, atol=2e-4)


def test_each_rank_reads_only_its_shard(folder, monkeypatch):
    split = ".experts." if "experts" in (folder / "config.json").read_text() else "_proj.weight"

    def weights_read(rank):
        read = []

        def counting(method):
            def count(self, rows=slice(None)):
                if split in self.name:
                    read.append(len(range(self.shape[0])[rows]) * self.shape[-1])
                return method(self, rows)

            return count

        with monkeypatch.context() as patch:
            for name in ("__getitem__", "block_scaled_rows"):
                patch.setattr(
                    stored.StoredTensor, name, counting(getattr(stored.StoredTensor, name))
                )
            load_network(Checkpoint(folder), threads=1, rank=rank, **FLOAT32)
        return sum(read)

    assert weights_read(Rank(3, 4)) < weights_read(Rank()) * 0.4
    # AVX-512's padding would hide the difference between matrices as small as these.
    monkeypatch.setattr("tercet.model.specs.precision.GROUPS_PADDING", 64)
    configs = (WorkerConfig(str(folder), (), device="cpu", tensor_parallel=n) for n in (4, 1))
    quarter, whole = (plan_here(folder, config) for config in configs)
    assert quarter.weights < whole.weights


class ThreadProcess:
    """A second rank on its real pipes, in this process."""

    def __init__(self, command, pass_fds):
        orders, answers = (os.dup(int(descriptor)) for descriptor in command[-2:])
        threading.Thread(target=self._follow, args=(orders, answers), daemon=True).start()

    def _follow(self, orders, answers):
        with os.fdopen(orders, "rb") as inbox, os.fdopen(answers, "wb") as pipe, suppress(EOFError):
            rank_loop.run_rank(inbox, pipe)


@pytest.fixture
def four_ranks(tmp_path, monkeypatch):
    write_tiny_model(tmp_path, "llama", **MODELS["llama"])
    monkeypatch.setattr(driver.subprocess, "Popen", ThreadProcess)
    monkeypatch.setattr(driver._RankProcess, "_end_with_it", lambda self: None)
    monkeypatch.setattr(Rank, "join", lambda *arguments: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    return WorkerConfig(str(tmp_path), (), device="cpu", tensor_parallel=4, **FLOAT32)


def test_every_rank_allocates_for_the_smallest_step_of_any(four_ranks, monkeypatch):
    """A GPU's graph sizes follow from its step size, and a graph holds all-reduces."""
    sizes, seen = [1024, 512, 4096, 2048], []

    def shrink(executor, asked):
        executor.max_step_tokens = sizes.pop()

    def allocate(executor, *counts):
        seen.append(executor.max_step_tokens)

    monkeypatch.setattr(HostExecutor, "kv_memory", shrink)
    monkeypatch.setattr(HostExecutor, "allocate", allocate)
    ranks = driver.ParallelExecutor(four_ranks)
    ranks.kv_memory(None)
    ranks.allocate(4, 0)
    ranks.read([])  # which waits for every rank
    assert seen == [512] * 4


def test_kv_is_written_and_read_on_every_rank(four_ranks):
    ranks = driver.ParallelExecutor(four_ranks)
    ranks.kv_memory(None)
    ranks.allocate(4, 0)
    data = random.Random(0).randbytes(2 * ranks.block_bytes)
    ranks.write([CacheLocation(3), CacheLocation(1)], data)
    ranks.copy(CacheLocation(3), CacheLocation(0))
    assert ranks.read([CacheLocation(0), CacheLocation(1)]) == data


@pytest.mark.parametrize(
    ("config", "ranks", "message"),
    [
        ({}, 4, "can't split the model's 6 attention heads: choose 2."),
        ({}, 3, "can't split the model's 2 key-value heads: choose 2."),
        ({"intermediate_size": 99}, 2, "MLPs, which are 99 wide: leave the setting out."),
        (
            {"model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2},
            4,
            "6 experts: choose 2 or 3 or 6.",
        ),
        (HYBRID | {"linear_num_key_heads": 1}, 2, "the 1 key heads of the model's delta nets"),
    ],
)
def test_a_number_that_does_not_divide_the_model_is_refused_by_name(config, ranks, message):
    with pytest.raises(StartupError) as refusal:
        shard(read_spec({"model_type": "llama"} | SHAPE | config), 0, ranks)
    assert str(refusal.value).startswith(f"--tensor-parallel {ranks} ")
    assert message in str(refusal.value)


@pytest.mark.parametrize("config", [QWEN3_5_27B, QWEN3_5_35B, GPT_OSS_20B])
def test_two_ranks_each_have_half_of_the_kv_and_state(config):
    precision, spec = Precision("bfloat16", "cuda"), read_spec(config)
    half, whole = (
        lay_out_caches(each, precision.kv_bytes, 2) for each in (shard(spec, 1, 2), spec)
    )
    assert (2 * half.block.size, 2 * half.slot.size) == (whole.block.size, whole.slot.size)
