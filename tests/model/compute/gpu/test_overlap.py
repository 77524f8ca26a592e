"""Launching a step before the last one's results are read."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tercet.model.compute.backends.reference.backend import ReferenceBackend
from tercet.model.compute.distributed import Rank
from tercet.model.compute.models.loading import build_network
from tercet.model.compute.worker.executor import placeholder
from tercet.model.compute.worker.gpu.executor import GpuExecutor
from tercet.model.compute.worker.overlap import OverlappedSteps
from tercet.model.compute.worker.pipes import PipeWriter, has_message, receive
from tercet.model.compute.worker.runner import ModelRunner
from tercet.model.protocol import Constraint, Note, ScheduledChunk, SchedulerOutput
from tercet.model.specs.families import read_spec
from tests.support.conversation import BLOCKS, PROMPT, SAMPLED, Odd
from tests.support.gpus import REAL, open_gpu, triton_backend
from tests.support.random_weights import RandomWeights
from tests.support.real_shapes import TOY, batch_of, random_network
from tests.support.steps import admission

ADMITTED = [
    admission(0, PROMPT[:3], constraint=Constraint("odd"), **SAMPLED),
    admission(1, PROMPT[3:6], score_prompt=True, logprobs=1),
    admission(2, PROMPT[6:9], constraint=Constraint("broken")),
]
# The sequences change places from step to step.
STEPS = [
    SchedulerOutput(0, 0, [], ADMITTED, [], [ScheduledChunk(n, 0, 3, [n], True) for n in range(3)]),
    SchedulerOutput(0, 1, [], [], [], [ScheduledChunk(n, 3, 1, [], True) for n in (2, 1, 0)]),
    SchedulerOutput(0, 2, [], [], [], [ScheduledChunk(n, 4, 1, [], True) for n in (0, 1)]),
    SchedulerOutput(0, 3, [], [], [], [ScheduledChunk(n, 5, 1, [], True, 2) for n in (1, 0)]),
]


def gpu_runner(has_graphs, events):
    is_triton = has_graphs or REAL
    backend = triton_backend(torch.float32, 0) if is_triton else ReferenceBackend(torch.float32)
    network = random_network(TOY, backend)
    executor = GpuExecutor(network, open_gpu(), graph_sizes=(2,) if has_graphs else ())
    runner, forward = ModelRunner(network, BLOCKS, Odd, executor=executor), executor.forward
    executor.forward = lambda *arguments: events.append("forward") or forward(*arguments)
    return runner


@pytest.mark.parametrize("has_graphs", [False, True])
def test_a_decode_is_launched_before_the_last_step_is_answered(has_graphs, monkeypatch):
    events = []
    one_at_a_time, runner = gpu_runner(has_graphs, []), gpu_runner(has_graphs, events)
    expected = [one_at_a_time.run(step).outputs for step in STEPS]
    monkeypatch.setattr(torch.cuda.Event, "query", lambda event: False)
    steps = OverlappedSteps(runner, lambda output: events.append(output.outputs), lambda: True)
    for step in STEPS:
        steps.run(step)
    # The last step may have drafts, so it neither runs early nor waits for another.
    first, second, third, last = expected
    assert events == ["forward", "forward", first, "forward", second, third, "forward", last]
    assert [len(output.tokens) for output in second] == [0, 1, 1] and second[0].error


def test_a_step_is_answered_though_no_other_comes():
    outputs = []
    OverlappedSteps(gpu_runner(False, []), outputs.append, lambda: False).run(STEPS[0])
    assert [output.step for output in outputs] == [0]


def test_a_message_is_seen_behind_one_that_was_read():
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb", buffering=0) as inbox, os.fdopen(writing, "wb") as outbox:
        for text in "ab":
            PipeWriter(outbox).send(Note(text))
        assert [bool(receive(inbox)) and has_message(inbox) for _ in "ab"] == [True, False]


@pytest.mark.skipif(REAL, reason="its ranks are threads on the host")
def test_every_rank_gets_the_tokens_that_the_first_sampled():
    parts, barrier = [None, None], threading.Barrier(2, timeout=60)

    class ThreadRank(Rank):
        def sum(self, part):
            parts[self.index] = part.clone()
            barrier.wait()
            part.copy_(sum(parts))
            barrier.wait()
            return part

    def tokens_seen(executor):
        batch = batch_of([(0, 1)] * 3)
        batch.tokens[:] = torch.tensor([placeholder(1), 9, placeholder(0)])
        return executor.forward(batch, bool).tolist()

    executors = []
    for rank in (ThreadRank(0, 2), ThreadRank(1, 2)):
        backend, gpu = ReferenceBackend(torch.float32), open_gpu()
        network = build_network(read_spec(TOY), RandomWeights(gpu.device), backend, rank=rank)
        network.forward = lambda batch: batch.tokens
        executors.append(GpuExecutor(network, gpu, graph_sizes=(), rank=rank))
        executors[-1].allocate(BLOCKS, 0)
    executors[0]._sampled = torch.tensor([40, 41], dtype=torch.int32)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(tokens_seen, executors)) == [[41, 9, 40]] * 2
