"""Choosing a device, and the real scheduler planning ahead of a worker with a GPU's executor."""

import math
from contextlib import asynccontextmanager
from functools import partial

import pytest
import torch
import trio
from msgspec.structs import replace

from tercet.actors.engine.local import EngineConfig, open_engine
from tercet.actors.pipeline import Pipeline
from tercet.model.compute.backends import platforms
from tercet.model.compute.backends.cuda import device as cuda_device
from tercet.model.compute.spec_decode.speculator import Speculator
from tercet.model.compute.worker import serve as worker
from tercet.model.compute.worker import shard
from tercet.model.compute.worker.gpu.executor import GpuExecutor
from tercet.model.compute.worker.overlap import OverlappedSteps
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
        self.info, self._outputs = None, []
        self.overlapped = self.accepted = 0

    @asynccontextmanager
    async def open(self):
        yield self

    async def send(self, message):
        if isinstance(message, WorkerConfig | SchedulerOutput):
            self._send.send_nowait(message)

    async def receive(self):
        if not self.info:
            self.runner, self.info = worker.start(await self._receive.receive())
            self._steps = OverlappedSteps(self.runner, self._outputs.append, lambda: True)
            return self.info
        while not self._outputs:
            await trio.testing.wait_all_tasks_blocked()
            if self._steps._unfinished and not self._receive.statistics().current_buffer_used:
                self._steps._finish()  # The device has finished, and no other step has come.
            else:
                step = await self._receive.receive()
                self.overlapped += bool(self._steps._unfinished and step.chunks)
                self._steps.run(step)
        self.accepted += sum(len(each.tokens[1:]) for each in self._outputs[0].outputs)
        return self._outputs.pop(0)


async def replies(link, text, folder, device):
    """Four requests for a pool that holds about two, so some are preempted. Then one repeats."""
    config = WorkerConfig(
        str(folder), tuple(text.stop_tokens), "none", "float32", device, 1, 128, 2**20
    )
    config, found = replace(config, kv_memory=5 * worker.start(config)[1].block_bytes), {}

    async def ask(seed):
        sampling = Sampling(seed=seed, temperature=seed / 2, repetition_penalty=1 + seed / 10)
        request = completion(f"Prompt {seed}. " * 3, max_tokens=40, sampling=sampling)
        found[seed] = text_of(await run(pipeline, request))

    async with open_engine(EngineConfig("tiny", text, config, link.open)) as engine:
        pipeline = Pipeline(engine)
        async with trio.open_nursery() as nursery:
            for seed in range(4):
                nursery.start_soon(ask, seed)
        assert engine.statistics().scheduler.preemptions
        repeating = completion("aaaa", max_tokens=20, sampling=Sampling(logit_bias={64: 100}))
        found[4] = text_of(await run(pipeline, repeating))
    return found


async def test_overlapping_steps_and_drafts_change_no_reply(tmp_path, monkeypatch):
    text = tiny_text_model(tmp_path)
    write_tiny_model(tmp_path, vocab_size=258, head_dim=8, max_position_embeddings=128)
    expected = await replies(Inline(), text, tmp_path, "cpu")
    monkeypatch.setattr(worker, "Speculator", partial(Speculator, clock=lambda: 0))
    if not REAL:  # No graph can hold the CPU's kernels, so drafts are verified without.
        monkeypatch.setattr(GpuExecutor, "most_draft_tokens", lambda *size: 15)
        monkeypatch.setattr(
            shard, "open_executor", lambda network, *_: GpuExecutor(network, open_gpu(), 128, ())
        )
    link = Inline()
    assert await replies(link, text, tmp_path, "cuda" if REAL else "cpu") == expected
    assert len(set(expected.values())) == 5
    assert link.info.max_steps_in_flight == 2 and link.overlapped > 20 and link.accepted
    if REAL:  # each kernel and graph passed its check
        assert not [note for note in link.info.notes if note.is_warning]
