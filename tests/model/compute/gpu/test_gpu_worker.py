"""Choosing a device, and the real scheduler planning ahead of a worker with a GPU's executor."""

import math
from contextlib import asynccontextmanager

import pytest
import torch
import trio

from tercet.actors.engine.local import EngineConfig, open_engine
from tercet.actors.pipeline import Pipeline
from tercet.model.compute.backends import platforms
from tercet.model.compute.backends.cuda import device as cuda_device
from tercet.model.compute.worker import serve as worker
from tercet.model.compute.worker import shard
from tercet.model.compute.worker.gpu.executor import GpuExecutor
from tercet.model.errors import StartupError
from tercet.model.protocol import Note, SchedulerOutput, WorkerConfig
from tercet.wire.request import Sampling
from tests.support.gpus import REAL, open_gpu
from tests.support.harness import completion, run, text_of, tiny_text_model
from tests.support.tiny_models import write_tiny_model


@pytest.fixture
def machine(monkeypatch):
    def make(*, build="13.0", gpu=True, triton=True, bfloat16=True):
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **options: bfloat16)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
        monkeypatch.setattr(cuda_device, "find_spec", lambda name: triton or None)

    return make


@pytest.mark.parametrize(
    ("lacking", "quantize", "cause", "warns"),
    [
        ({"build": None}, "auto", "built for CPUs", False),
        ({"gpu": False}, "int8", "that the driver runs CUDA 13.0", False),
        ({"triton": False}, "auto", "Triton is not installed", True),
        ({"bfloat16": False}, "none", "Tesla T4 has no bfloat16", True),
    ],
)
def test_cuda_is_refused_by_cause_and_auto_does_without(machine, lacking, quantize, cause, warns):
    machine(**lacking)
    with pytest.raises(StartupError, match=f"^--device cuda can't be used, because .*{cause}"):
        worker.start(WorkerConfig("nowhere", (), quantize, device="cuda"))
    platform = platforms.choose_platform("float32", quantize, "auto", "auto")
    assert isinstance(platform, platforms.Cpu)
    assert any(note.is_warning and cause in note.text for note in platform.notes) == warns


def test_auto_takes_a_gpu_in_bfloat16_and_cpu_leaves_it(machine):
    machine()
    platform = platforms.choose_platform("float16", "auto", "auto", "auto")
    assert platform.precision == torch.bfloat16
    assert "int4 (IQ4_NL)" in platforms.choose_platform("float16", "int4", "auto").notes[0].text
    assert Note("Triton kernels are in use on the Tesla T4.") in platform.notes
    assert isinstance(platforms.choose_platform("float16", "auto", "auto", "cpu"), platforms.Cpu)


class Inline:
    """A link to a worker in this process, which answers once the scheduler has had its say."""

    def __init__(self):
        self._send, self._receive = trio.open_memory_channel(math.inf)
        self.most_waiting = 0

    @asynccontextmanager
    async def open(self):
        yield self

    async def send(self, message):
        if isinstance(message, WorkerConfig | SchedulerOutput):
            self._send.send_nowait(message)

    async def receive(self):
        message = await self._receive.receive()
        if isinstance(message, WorkerConfig):
            self.runner, self.info = worker.start(message)
            return self.info
        await trio.testing.wait_all_tasks_blocked()
        self.most_waiting = max(self.most_waiting, self._send.statistics().current_buffer_used)
        return self.runner.run(message)


async def replies(link, text, folder, device):
    """Four requests for a pool that holds about two, so some are preempted."""
    config = WorkerConfig(
        str(folder), tuple(text.stop_tokens), "none", "float32", device, 1, 128, 2**16
    )
    found = {}

    async def ask(seed):
        sampling = Sampling(seed=seed, temperature=seed / 2, repetition_penalty=1.2)
        request = completion(f"Prompt {seed}. " * 3, max_tokens=24, sampling=sampling)
        found[seed] = text_of(await run(pipeline, request))

    async with open_engine(EngineConfig("tiny", text, config, link.open)) as engine:
        pipeline = Pipeline(engine)
        async with trio.open_nursery() as nursery:
            for seed in range(4):
                nursery.start_soon(ask, seed)
    return found


async def test_planning_ahead_changes_no_reply(tmp_path, monkeypatch):
    text = tiny_text_model(tmp_path)
    write_tiny_model(tmp_path, vocab_size=258, head_dim=8, max_position_embeddings=128)
    expected = await replies(Inline(), text, tmp_path, "cpu")
    if not REAL:
        monkeypatch.setattr(
            shard, "open_executor", lambda network, *_: GpuExecutor(network, open_gpu(), 128, ())
        )
    link = Inline()
    assert await replies(link, text, tmp_path, "cuda" if REAL else "cpu") == expected
    assert len(set(expected.values())) == 4
    assert (link.info.max_steps_in_flight, link.info.lookahead, link.most_waiting) == (2, 0, 1)
    if REAL:  # each kernel and graph passed its check
        assert not [note for note in link.info.notes if note.is_warning]
