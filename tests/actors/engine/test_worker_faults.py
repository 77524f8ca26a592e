"""A worker that hangs, is killed by one request, or can't start."""

import math
from contextlib import asynccontextmanager
from itertools import pairwise

import msgspec
import pytest
import trio

from tercet.actors.engine.scheduler.scheduler import Scheduler
from tercet.model.errors import StartupError
from tercet.model.protocol import Refused, RunnerOutput, SchedulerOutput
from tercet.wire.errors import ContextOverflow, InternalError
from tercet.wire.events import Finished, FinishReason
from tests.support.harness import (
    completion,
    eventually,
    run,
    scripted_pipeline,
    socketless_client,
    text_of,
)
from tests.support.http import frames
from tests.support.scripted import Endless, ScriptedWorker

REPLY = "A reply that takes a few dozen steps."


async def test_a_hung_worker_is_replaced_and_an_idle_one_is_not(text, clock, caplog):
    worker = ScriptedWorker(text, REPLY)

    def hang_once(step):
        worker.step_seconds = 10**6 if step.step == 10 else 1

    worker.before_step = hang_once
    async with scripted_pipeline(worker, step_timeout=5) as pipeline:
        assert text_of(await run(pipeline, completion("Hello"))) == REPLY
        assert trio.current_time() < 60
        await trio.sleep(1000)
    assert worker.starts == 2 and "A step took over 5 s" in caplog.text


@pytest.mark.parametrize("fatal_position", [0, 70, 110])
async def test_a_request_that_kills_the_worker_fails_alone(text, clock, fatal_position):
    worker = ScriptedWorker(text, REPLY, max_step_tokens=40, step_seconds=0.1)
    killers = set()

    def die_of_it(step):
        killers.update(a.sequence for a in step.new_sequences if a.prompt_length == 100)
        if any(a.sequence in killers and a.start + a.count > fatal_position for a in step.chunks):
            worker.kill()

    async def innocent(name):
        assert text_of(await run(pipeline, completion(name))) == REPLY

    worker.before_step = die_of_it
    async with scripted_pipeline(worker) as pipeline, trio.open_nursery() as nursery:
        for name in "abc":
            nursery.start_soon(innocent, name)
        assert isinstance((await run(pipeline, completion("!" * 100)))[-1].error, InternalError)
    assert worker.starts == 4


async def test_a_crash_as_a_step_overlaps_the_last_is_blamed_on_its_request(
    text, clock, monkeypatch
):
    worker = ScriptedWorker(text, REPLY, plans_in_flight=2, step_seconds=0.1)
    schedule, killers = Scheduler.schedule, set()

    def die_at_launch(*arguments):
        if step := schedule(*arguments):
            killers.update(a.sequence for a in step.new_sequences if a.prompt_length == 100)
            if any(a.sequence in killers and a.count == 1 for a in step.chunks):
                worker.kill()
        return step

    async def innocent(name):
        assert text_of(await run(pipeline, completion(name))) == REPLY

    monkeypatch.setattr(Scheduler, "schedule", die_at_launch)
    async with scripted_pipeline(worker) as pipeline, trio.open_nursery() as nursery:
        for name in "abc":
            nursery.start_soon(innocent, name)
        assert isinstance((await run(pipeline, completion("!" * 100)))[-1].error, InternalError)
    assert worker.starts == 4


async def test_a_worker_that_cannot_start_is_retried_ever_more_slowly(text, clock):
    worker, attempts = ScriptedWorker(text, REPLY), []
    open_worker = worker.open_worker

    @asynccontextmanager
    async def failing_for_a_while():
        attempts.append(trio.current_time())
        if 1 < len(attempts) < 6:
            raise OSError("no more processes")
        async with open_worker() as link:
            yield link

    worker.open_worker = failing_for_a_while
    async with scripted_pipeline(worker) as pipeline:
        worker.kill()
        await trio.sleep(2)
        assert not pipeline.healthy
        assert text_of(await run(pipeline, completion("Hello"))) == REPLY
        assert pipeline.healthy
    assert attempts[1:] == [0, 1, 3, 7, 15]


async def test_the_server_gives_up_with_the_reason_if_no_worker_ever_starts(text, clock):
    worker = ScriptedWorker(text)
    with pytest.RaisesGroup(pytest.RaisesExc(StartupError, match="10 tries. It won't fit")):
        async with scripted_pipeline(worker):
            worker.load_model = lambda: Refused("It won't fit.")
            worker.kill()
            await trio.sleep(1000)
    assert (worker.starts, trio.current_time()) == (11, 151)


@pytest.mark.parametrize("change", [{"kv_format": "new"}, {"weights_hash": "new"}])
async def test_the_server_gives_up_at_once_if_the_weights_have_changed(text, clock, change):
    worker = ScriptedWorker(text)
    worker.info = msgspec.structs.replace(worker.info, weights_hash="old")
    with pytest.RaisesGroup(pytest.RaisesExc(StartupError, match="files have changed")):
        async with scripted_pipeline(worker):
            worker.info = msgspec.structs.replace(worker.info, **change)
            worker.kill()
            await trio.sleep(1)


async def test_weights_whose_files_have_only_new_times_go_on_being_served(text, clock):
    worker = ScriptedWorker(text, REPLY)
    async with scripted_pipeline(worker) as pipeline:
        worker.info = msgspec.structs.replace(worker.info, fingerprint="after a chmod")
        worker.kill()
        assert text_of(await run(pipeline, completion("Hello"))) == REPLY


async def test_a_worker_with_less_memory_ends_only_the_requests_that_do_not_fit(text, clock):
    worker = ScriptedWorker(text, Endless("x"), num_blocks=100, step_seconds=1)
    replies = {}

    async def ask(length):
        replies[length] = await run(pipeline, completion("p" * length, max_tokens=30))

    def ending(length):
        (finished,) = (event for event in replies[length] if isinstance(event, Finished))
        return len(text_of(replies[length])), finished.reason

    async def restart_with(num_blocks):
        worker.kill()
        worker.resize(num_blocks)
        await trio.sleep(2)

    async with scripted_pipeline(worker) as pipeline:
        async with trio.open_nursery() as nursery:
            for length in (10, 60, 79, 81):
                nursery.start_soon(ask, length)
            await trio.sleep(10.5)
            await restart_with(10)
        assert ending(10) == (30, FinishReason.MAX_TOKENS)
        assert ending(60) == (20, FinishReason.CONTEXT_FULL)
        assert ending(79)[0] > 1 and ending(79)[1] == FinishReason.CONTEXT_FULL
        assert str(replies[81][-1].error) == "prompt is too long: 81 tokens > 80 maximum"
        assert pipeline.engine.served.context_length == 80
        with pytest.raises(ContextOverflow):
            await ask(81)

        await restart_with(100)
        await ask(81)
        assert ending(81) == (30, FinishReason.MAX_TOKENS)


async def test_a_pause_of_the_whole_machine_is_not_a_hang(text, clock):
    worker = ScriptedWorker(text, REPLY)

    async def pause_in_mid_step():
        await trio.sleep(0.5)
        clock.jump(3600)

    def slow_once(step):
        worker.step_seconds = 3601 if step.step == 0 else 0

    worker.before_step = slow_once
    async with scripted_pipeline(worker, step_timeout=5) as pipeline, trio.open_nursery() as tasks:
        tasks.start_soon(pause_in_mid_step)
        assert text_of(await run(pipeline, completion("Hello"))) == REPLY
    assert worker.starts == 1


async def test_a_pause_of_the_whole_machine_is_not_a_stalled_load(text, clock):
    worker = ScriptedWorker(text)
    worker.load_seconds, worker.load_stalls_after = 3605, 0

    async with trio.open_nursery() as nursery:

        @nursery.start_soon
        async def pause_in_mid_load():
            await trio.sleep(0.5)
            clock.jump(3600)

        async with scripted_pipeline(worker, step_timeout=5) as pipeline:
            assert pipeline.healthy


async def test_a_load_may_take_hours_while_it_makes_progress(text, clock):
    worker = ScriptedWorker(text, REPLY)
    worker.load_seconds = 10_000
    async with scripted_pipeline(worker, step_timeout=5) as pipeline:
        assert text_of(await run(pipeline, completion("Hello"))) == REPLY
    assert worker.starts == 1


@pytest.mark.parametrize(("step_timeout", "noticed"), [(5, 1200), (700, 2100)])
async def test_a_first_load_that_stalls_fails_the_start(text, clock, step_timeout, noticed):
    worker = ScriptedWorker(text)
    worker.load_seconds, worker.load_stalls_after = math.inf, 1000
    with pytest.RaisesGroup(pytest.RaisesExc(StartupError, match="hung while loading")):
        async with scripted_pipeline(worker, step_timeout=step_timeout):
            pass
    assert trio.current_time() == pytest.approx(noticed, abs=1)


async def test_a_later_load_that_stalls_is_tried_again_and_no_reply_is_lost(text, clock, caplog):
    worker = ScriptedWorker(text, REPLY, step_seconds=0.1)
    worker.load_stalls_after = 10

    async def stall_once():
        await trio.sleep(1)
        worker.load_seconds = math.inf
        worker.kill()
        await eventually(lambda: worker.starts == 2)
        worker.load_seconds = 0

    async with (
        scripted_pipeline(worker, step_timeout=5) as pipeline,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(stall_once)
        assert text_of(await run(pipeline, completion("Hello"))) == REPLY
    assert worker.starts == 3 and "hung while loading" in caplog.text


async def test_a_restart_is_heard_from_the_first_instant_of_a_workers_life(text, clock):
    worker = ScriptedWorker(text)

    class RestartAtOnce(trio.abc.Instrument):
        def after_task_step(self, task):
            if worker.starts == 2 and pipeline.healthy:
                trio.lowlevel.remove_instrument(self)
                pipeline.engine.worker.restart()

    async with scripted_pipeline(worker) as pipeline:
        trio.lowlevel.add_instrument(RestartAtOnce())
        worker.kill()
        await trio.sleep(1)
        assert worker.starts == 3 and pipeline.healthy


async def test_a_stream_sees_only_keep_alives_while_the_worker_is_replaced(text, clock):
    worker, health = ScriptedWorker(text, REPLY, step_seconds=0.1), []
    open_worker = worker.open_worker

    @asynccontextmanager
    async def slow_to_restart():
        if worker.starts:
            await trio.sleep(35)
            health.append((await client.get("/health")).status_code)
        async with open_worker() as link:
            yield link

    worker.open_worker = slow_to_restart
    worker.before_step = lambda step: step.step == 10 and worker.kill()
    async with scripted_pipeline(worker) as pipeline:
        client = socketless_client(pipeline)
        body = {"prompt": "Hello", "max_tokens": 100, "stream": True}
        reply = await client.post("/v1/completions", json=body)
    parts = reply.text.split(": keep-alive\n\n")
    said = ["".join(chunk["choices"][0]["text"] for chunk in frames(part)) for part in parts]
    assert (said, health) == ([REPLY[:10], "", "", REPLY[10:]], [503])


async def test_steps_keep_to_what_the_new_worker_can_take(text, clock):
    worker = ScriptedWorker(text, max_step_tokens=256, plans_in_flight=2, step_seconds=0.01)
    traffic = []
    async with scripted_pipeline(worker) as pipeline:
        await run(pipeline, completion("Hi"))
        worker.info = msgspec.structs.replace(
            worker.info, max_step_tokens=40, max_steps_in_flight=1
        )
        pipeline.engine.worker.restart()
        await eventually(lambda: worker.starts == 2)
        inbox, scheduler_inbox = (
            pipeline.engine.channels["worker"],
            pipeline.engine.channels["scheduler"],
        )
        inbox.taps.append(traffic.append)
        scheduler_inbox.taps.append(traffic.append)
        await run(pipeline, completion("x" * 300))
    kinds = [
        type(message) for message in traffic if isinstance(message, SchedulerOutput | RunnerOutput)
    ]
    assert (SchedulerOutput, SchedulerOutput) not in pairwise(kinds)
    assert max(chunk.count for step in worker.steps for chunk in step.chunks) == 40
