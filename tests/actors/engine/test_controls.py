"""What an operator can see of the engine, and do to it."""

import pytest
import trio

from tercet.actors.job import Caller
from tercet.actors.trace import Mark
from tercet.model.protocol import Profile
from tercet.wire.errors import ClientGone, Unavailable
from tests.support.harness import completion, run, scripted_pipeline, text_of
from tests.support.scripted import Endless, ScriptedWorker


def ended_jobs(pipeline):
    jobs = []
    pipeline.observers.append(jobs.append)
    return jobs


async def test_a_trace_runs_from_arrival_to_release(text, clock):
    async with scripted_pipeline(ScriptedWorker(text, "Hi.", step_seconds=1)) as pipeline:
        jobs = ended_jobs(pipeline)
        events = await run(pipeline, completion("Hello"))
    trace = jobs[0].trace
    times = {mark: time - jobs[0].arrived for mark, time in trace.marks.items()}
    assert set(times) == set(Mark) - {Mark.ABORTED}
    assert (times[Mark.STARTED], times[Mark.FIRST_TOKEN], times[Mark.RELEASED]) == (0, 1, 4)
    assert (trace.prompts[0].text, "".join(trace.raw[0])) == ("Hello", "Hi.")
    assert trace.events == events and trace.outcome == events[-1]


@pytest.mark.parametrize("shared", [3, 8, 19])
async def test_a_trace_tells_where_the_prompt_left_the_closest_cached_one(text, clock, shared):
    first = "The time is 09:41 and all is well in the house."
    async with scripted_pipeline(ScriptedWorker(text, "")) as pipeline:
        jobs = ended_jobs(pipeline)
        await run(pipeline, completion(first))
        await run(pipeline, completion(first[:shared] + "# something else"))
    divergence = jobs[1].trace.divergence
    assert divergence.position == divergence.shared == shared
    assert text.vocabulary.decode(divergence.cached) == first[shared:]


@pytest.mark.parametrize(("companions", "released"), [(0, 1.0), (1, 5.0)])
async def test_a_step_stops_early_only_if_all_in_it_have_gone(text, clock, companions, released):
    worker = ScriptedWorker(text, "", step_seconds=5)
    worker.stops_early = True
    async with scripted_pipeline(worker) as pipeline, trio.open_nursery() as nursery:
        jobs = ended_jobs(pipeline)
        pipeline.engine.allow_steps(0)
        for _ in range(companions):
            nursery.start_soon(run, pipeline, completion("Staying"))
        async with pipeline.generate(completion("Leaving"), Caller("req_test")):
            await trio.sleep(0.5)
            pipeline.engine.allow_steps(None)
            began = trio.current_time()
            await trio.sleep(1)
    assert isinstance(jobs[0].trace.outcome.error, ClientGone)
    assert jobs[0].trace.marks[Mark.RELEASED] - began == pytest.approx(released)


async def test_a_paused_scheduler_moves_only_by_the_steps_allowed(text, clock):
    async with scripted_pipeline(ScriptedWorker(text, Endless("x"), step_seconds=0.1)) as pipeline:
        engine = pipeline.engine
        engine.allow_steps(0)
        async with pipeline.generate(completion("Hello"), Caller("req_test")):
            (job,) = pipeline.jobs
            for steps, generated in [(0, 0), (1, 1), (3, 4)]:
                engine.allow_steps(steps)
                await trio.sleep(10)
                assert engine.progress(job)[0].generated_tokens == generated
        await trio.sleep(1)
        assert engine.statistics().scheduler.cache.held_blocks == 0
        engine.allow_steps(None)


async def test_a_flush_or_a_restart_empties_the_cache_and_spares_the_stream(text, clock):
    worker = ScriptedWorker(text, "A reply of some length.", step_seconds=1)
    async with scripted_pipeline(worker) as pipeline:
        await run(pipeline, completion("A prompt of some length."))
        pipeline.engine.flush_cache()
        actions = {5: pipeline.engine.flush_cache, 10: pipeline.engine.worker.restart}
        first = len(worker.steps)
        worker.before_step = lambda step: actions.get(len(worker.steps) - first, lambda: None)()
        events = await run(pipeline, completion("A prompt of some length."))
    assert text_of(events) == "A reply of some length."
    assert events[-1].usage.cached_tokens == 0 and worker.starts == 2


async def test_a_query_to_a_worker_that_dies_fails_and_does_not_hang(text, clock):
    worker = ScriptedWorker(text, "", step_seconds=5)
    async with scripted_pipeline(worker) as pipeline, trio.open_nursery() as nursery:
        assert "ShowStack" in await pipeline.engine.worker.stack()
        nursery.start_soon(run, pipeline, completion("Hello"))
        await trio.sleep(1)
        worker.kill()
        with pytest.raises(Unavailable, match="ended before"):
            await pipeline.engine.worker.profile(steps=3)


async def test_draft_tokens_are_counted_and_stop_at_the_limit_or_a_stop_string(text, clock):
    worker = ScriptedWorker(text, Endless("abcdefghij"), lookahead=6)
    async with scripted_pipeline(worker) as pipeline:
        limited = await run(pipeline, completion("Hello", max_tokens=20))
        stopped = await run(pipeline, completion("Hello", stop=("e",)))
        again = await run(pipeline, completion("Hello" + "abcdefghij" * 3, max_tokens=1))
    assert text_of(limited) == "abcdefghij" * 2 and text_of(stopped) == "abcd"
    assert limited[-1].speculation.accepted == limited[-1].speculation.proposed == 6 + 6 + 4
    assert stopped[-1].usage.completion_tokens == 5
    assert again[-1].usage.cached_tokens >= 5 + 19


async def test_a_reader_that_has_stopped_costs_others_no_draft_tokens(text, clock):
    worker = ScriptedWorker(text, Endless("abcdefghij"), lookahead=6, step_seconds=0.01)
    async with (
        scripted_pipeline(worker, max_running=1) as pipeline,
        pipeline.generate(completion("Stalled"), Caller("req_stalled")),
    ):
        await trio.sleep(5)
        events = await run(pipeline, completion("Hello", max_tokens=20))
    assert events[-1].speculation.accepted == 6 + 6 + 4


async def test_a_queue_behind_max_running_costs_no_draft_tokens(text, clock):
    worker = ScriptedWorker(text, Endless("abcdefghij"), lookahead=6, step_seconds=0.01)

    async def has_drafts(prompt):
        events = await run(pipeline, completion(prompt, max_tokens=20))
        assert events[-1].speculation.accepted == 6 + 6 + 4

    async with scripted_pipeline(worker, max_running=1) as pipeline, trio.open_nursery() as nursery:
        for prompt in ("One", "Two", "Three"):
            nursery.start_soon(has_drafts, prompt)


async def test_restarts_that_were_asked_for_are_nobodys_fault(text, clock):
    worker = ScriptedWorker(text, "Fine.", step_seconds=1)
    async with scripted_pipeline(worker) as pipeline:
        worker.before_step = lambda step: worker.starts < 6 and pipeline.engine.worker.restart()
        assert text_of(await run(pipeline, completion("Hello"))) == "Fine."


async def test_steps_that_are_allowed_in_quick_succession_add_up(text, clock):
    async with scripted_pipeline(ScriptedWorker(text, Endless("x"), step_seconds=1)) as pipeline:
        pipeline.engine.allow_steps(0)
        async with pipeline.generate(completion("Hello"), Caller("req_test")):
            for _ in range(6):
                pipeline.engine.allow_steps(1)
            await trio.sleep(30)
            assert pipeline.engine.statistics().detokenizer.tokens == 6
        pipeline.engine.allow_steps(None)


async def test_a_profile_that_nobody_waits_for_is_withdrawn(text, clock):
    worker, sent = ScriptedWorker(text, "", step_seconds=5), []
    async with scripted_pipeline(worker) as pipeline, trio.open_nursery() as nursery:
        nursery.start_soon(run, pipeline, completion("Hello"))
        await trio.sleep(1)
        pipeline.engine.channels["worker"].taps.append(sent.append)
        with trio.move_on_after(1):
            await pipeline.engine.worker.profile(steps=1000)
    assert sent[:2] == [Profile(0, 1000), Profile(0, 0)]
