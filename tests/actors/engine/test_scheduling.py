"""Batching, the prefix cache, preemption and back-pressure, through the whole pipeline."""

import pytest
import trio

from tercet.actors.engine.scheduler.budget import LONG_STEP_SECONDS, STEP_SECONDS
from tercet.actors.job import CREDIT, Caller, Priority
from tercet.wire.errors import ContextOverflow, Overloaded
from tercet.wire.events import Echo, Failed, Finished, FinishReason
from tercet.wire.request import RawText, Request
from tests.support.harness import completion, eventually, run, scripted_pipeline, text_of
from tests.support.scripted import Endless, ScriptedWorker

PROSE = "Pack my box with five dozen liquor jugs. " * 10


async def run_together(pipeline, requests):
    replies = [None] * len(requests)

    async def one(index):
        replies[index] = await run(pipeline, requests[index])

    async with trio.open_nursery() as nursery:
        for index in range(len(requests)):
            nursery.start_soon(one, index)
    return replies


def reasons(events):
    return [event.reason for event in events if isinstance(event, Finished)]


async def test_the_next_turn_reuses_the_prompt_and_the_reply_to_the_token(text, clock):
    worker = ScriptedWorker(text, "Sure thing.")
    async with scripted_pipeline(worker) as pipeline:
        first = await run(pipeline, completion(PROSE))
        second = await run(pipeline, completion(PROSE + "Sure thing. And then?"))
    assert first[-1].usage.cached_tokens == 0
    assert second[0].warm_tokens == second[-1].usage.cached_tokens == len(PROSE + "Sure thing.")


async def test_a_repeated_prompt_computes_only_its_last_token(text, clock):
    async with scripted_pipeline(ScriptedWorker(text)) as pipeline:
        for length in (1, 7, 8, 9, 64):
            await run(pipeline, completion(str(length)[0] * length))
            again = await run(pipeline, completion(str(length)[0] * length))
            assert again[-1].usage.cached_tokens == length - 1


async def test_requests_that_arrive_together_compute_their_prefix_once(text, clock):
    worker = ScriptedWorker(text, "", max_step_tokens=64, step_seconds=0.01)
    async with scripted_pipeline(worker) as pipeline:
        await run_together(pipeline, [completion(PROSE[:400] + c * 20) for c in "abcde"])
    assert worker.computed_tokens == 400 + 5 * 20


async def test_siblings_share_the_prompts_blocks(text, clock):
    worker = ScriptedWorker(text, Endless("x"), step_seconds=0.01)
    async with scripted_pipeline(worker) as pipeline:
        async with pipeline.generate(completion(PROSE[:401], n=8), Caller("req_1")):
            await eventually(lambda: pipeline.engine.statistics().scheduler.running == 8)
            assert pipeline.engine.statistics().scheduler.cache.held_blocks == 400 // 8 + 8
        events = await run(pipeline, completion("other", n=3, max_tokens=2))
    assert (events[-1].usage.prompt_tokens, events[-1].usage.completion_tokens) == (5, 6)


async def test_streams_share_steps(text, clock):
    worker = ScriptedWorker(text, Endless("x"), step_seconds=0.01)
    async with scripted_pipeline(worker) as pipeline:
        await run_together(pipeline, [completion(c, max_tokens=50) for c in "abcdefgh"])
    assert sum(bool(step.chunks) for step in worker.steps) <= 51


async def test_steps_are_sized_in_time(text, clock):
    worker = ScriptedWorker(text, token_seconds=0.002, max_step_tokens=4096)
    async with scripted_pipeline(worker) as pipeline:
        await run(pipeline, completion(PROSE * 10))
    assert 0.9 * STEP_SECONDS < longest_step(worker) * 0.002 <= STEP_SECONDS


def longest_step(worker):
    return max(sum(chunk.count for chunk in step.chunks) for step in worker.steps)


@pytest.mark.parametrize(
    ("token_seconds", "expected"), [(0.005, 256), (LONG_STEP_SECONDS / 100.5, 100)]
)
async def test_a_mixtures_lone_prefill_takes_long_steps(text, clock, token_seconds, expected):
    worker = ScriptedWorker(
        text, token_seconds=token_seconds, max_step_tokens=4096, efficient_step_tokens=256
    )
    async with scripted_pipeline(worker) as pipeline:
        await run(pipeline, completion(PROSE * 10))
    assert [step.chunks[0].count for step in worker.steps if step.chunks].count(expected) > 1
    assert longest_step(worker) <= 256


async def test_a_mixtures_steps_stay_short_beside_a_stream_and_in_the_background(text, clock):
    worker = ScriptedWorker(text, Endless("x"), token_seconds=0.005, efficient_step_tokens=256)
    async with scripted_pipeline(worker) as pipeline:
        background = Caller("req_batch", priority=Priority.BACKGROUND)
        async with pipeline.generate(completion(PROSE * 5, max_tokens=1), background) as events:
            async for _ in events:
                pass
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run, pipeline, completion("a", max_tokens=200))
            await trio.sleep(0.1)
            await run(pipeline, completion("b" + PROSE * 5, max_tokens=1))
    assert 64 < longest_step(worker) <= STEP_SECONDS / 0.005


async def test_a_short_request_passes_a_long_one_which_still_advances(text, clock):
    worker = ScriptedWorker(text, "ok", max_step_tokens=32, step_seconds=1)
    done = trio.Event()

    async def flood(letter):
        for number in range(1000):
            if not done.is_set():
                await run(pipeline, completion(f"{number}{letter * 25}", max_tokens=1))

    async with scripted_pipeline(worker) as pipeline, trio.open_nursery() as nursery:
        async with pipeline.generate(completion(PROSE * 2), Caller("req_long")) as events:
            await trio.sleep(2.5)
            asked = trio.current_time()
            await run(pipeline, completion("Say ok.", max_tokens=1))
            assert trio.current_time() - asked <= 2
            for letter in "abcdef":
                nursery.start_soon(flood, letter)
            with trio.fail_after(4 * len(PROSE * 2) / 32 + 10):
                async for _ in events:
                    pass
        done.set()


async def test_when_kv_runs_out_the_newest_is_preempted_and_no_reply_changes(text, clock):
    worker = ScriptedWorker(text, lambda prompt: prompt[0] * 90, num_blocks=16, step_seconds=0.01)
    async with scripted_pipeline(worker) as pipeline:
        replies = await run_together(pipeline, [completion(c * 20) for c in "abcd"])
        assert pipeline.engine.statistics().scheduler.preemptions > 0
    assert [text_of(reply) for reply in replies] == [c * 90 for c in "abcd"]


async def test_a_higher_priority_takes_the_room_and_the_lower_still_gets_its_turn(text, clock):
    worker = ScriptedWorker(text, Endless("x"), step_seconds=1)

    async def keep_busy():
        while True:
            await run(pipeline, completion("live", max_tokens=5))

    background = Caller("req_batch", priority=Priority.BACKGROUND)
    async with scripted_pipeline(worker, max_running=1) as pipeline, trio.open_nursery() as nursery:
        async with pipeline.generate(completion("batch", max_tokens=20), background) as events:
            await trio.sleep(2.5)
            with trio.fail_after(1.6):
                await run(pipeline, completion("live", max_tokens=1))
            nursery.start_soon(keep_busy)
            nursery.start_soon(keep_busy)
            with trio.fail_after(1000):
                assert text_of([e async for gathered in events for e in gathered]) == "x" * 20
        nursery.cancel_scope.cancel()


async def test_keys_take_turns_in_the_queue(text, clock):
    worker = ScriptedWorker(text, Endless("x"), step_seconds=1)
    async with scripted_pipeline(worker, max_running=2) as pipeline, trio.open_nursery() as nursery:
        for number in range(10):
            nursery.start_soon(run, pipeline, completion(f"greedy {number}", max_tokens=3))
        await trio.sleep(0.5)
        await run(pipeline, completion("modest", max_tokens=3), owner="other")
    assert worker.prompts.index("modest") <= 3


async def test_max_tokens_is_clamped_to_the_context_and_a_longer_prompt_is_refused(text, clock):
    async with scripted_pipeline(ScriptedWorker(text, Endless("x"), num_blocks=4)) as pipeline:
        for length in (20, 31, 32):
            events = await run(pipeline, completion("p" * length, max_tokens=1000))
            assert text_of(events) == "x" * (32 - length)
            assert reasons(events) == [FinishReason.CONTEXT_FULL]
        with pytest.raises(ContextOverflow, match="33 tokens > 32 maximum"):
            await run(pipeline, completion("p" * 33))


async def test_zero_tokens_only_warms_the_cache(text, clock):
    async with scripted_pipeline(ScriptedWorker(text)) as pipeline:
        warm_up = await run(pipeline, completion(PROSE, max_tokens=0))
        real = await run(pipeline, completion(PROSE + "?"))
    assert (text_of(warm_up), reasons(warm_up)) == ("", [FinishReason.MAX_TOKENS])
    assert real[-1].usage.cached_tokens == len(PROSE) - 1


async def test_ignore_eos_runs_on_to_the_limit(text, clock):
    async with scripted_pipeline(ScriptedWorker(text, "ab")) as pipeline:
        events = await run(pipeline, completion("go", max_tokens=8, ignore_eos=True))
    assert (text_of(events), events[-1].usage.completion_tokens) == ("ababab", 8)


async def test_a_stop_string_ends_one_choice_and_usage_counts_up_to_it(text, clock):
    worker = ScriptedWorker(text, lambda p: "one STOP two" if p == "a" else "one two three")
    async with scripted_pipeline(worker) as pipeline:
        events = await run(pipeline, Request((RawText("a"), RawText("b")), stop=("STOP",)))
    assert (text_of(events, 0), text_of(events, 1)) == ("one ", "one two three")
    assert events[-1].usage.completion_tokens == len("one STOP") + len("one two three") + 1


async def test_a_scored_prompt_is_computed_whole_even_when_it_is_cached(text, clock):
    async with scripted_pipeline(ScriptedWorker(text, max_step_tokens=32)) as pipeline:
        await run(pipeline, completion(PROSE))
        events = await run(pipeline, completion(PROSE, echo=True, logprobs=1, max_tokens=0))
    (echo,) = (event for event in events if isinstance(event, Echo))
    assert b"".join(token.raw for token in echo.tokens).decode() == echo.text == PROSE
    assert [token.logprob is None for token in echo.tokens[:2]] == [True, False]


async def test_a_slow_reader_pauses_only_itself_and_loses_nothing(text, clock):
    worker = ScriptedWorker(text, Endless("x"), step_seconds=0.01)
    async with (
        scripted_pipeline(worker) as pipeline,
        pipeline.generate(completion("slow", max_tokens=500), Caller("req_slow")) as slow,
    ):
        assert text_of(await run(pipeline, completion("fast", max_tokens=500))) == "x" * 500
        assert worker.computed_tokens <= 504 + len("slow") + CREDIT
        assert text_of([event async for gathered in slow for event in gathered]) == "x" * 500


async def test_a_reader_that_has_stopped_gives_up_its_kv_and_is_then_dropped(text, clock):
    worker = ScriptedWorker(text, Endless("x"), num_blocks=20, step_seconds=0.01)
    async with (
        scripted_pipeline(worker, stall_timeout=30) as pipeline,
        pipeline.generate(completion("stalled"), Caller("req_stalled")) as stalled,
    ):
        await trio.sleep(5)
        with trio.fail_after(5):
            await run(pipeline, completion("y" * 150, max_tokens=5))
        await trio.sleep(30)
        assert pipeline.engine.statistics().scheduler.requests == 0
        events = [event async for gathered in stalled for event in gathered]
    assert isinstance(events[-1], Failed)
    assert "stopped reading" in events[-1].error.message


async def test_a_full_queue_refuses_and_a_missed_deadline_expires(text, clock):
    worker = ScriptedWorker(text, Endless("x"), step_seconds=1)
    async with (
        scripted_pipeline(worker, max_running=1, max_waiting=1) as pipeline,
        pipeline.generate(completion("running"), Caller("req_1")),
        pipeline.generate(completion("waiting", start_deadline=3), Caller("req_2")) as waiting,
    ):
        with pytest.raises(Overloaded):
            await run(pipeline, completion("one too many"))
        events = [event async for gathered in waiting for event in gathered]
    assert reasons(events) == [FinishReason.EXPIRED]
    assert worker.prompts == ["running"]


async def test_a_failure_in_the_worker_fails_that_request_alone(text, clock, caplog):
    worker = ScriptedWorker(text, step_seconds=0.01)
    worker.fails = lambda new: new.prompt_length == 3
    async with scripted_pipeline(worker) as pipeline:
        bad, good = await run_together(pipeline, [completion("bad", n=2), completion("good")])
    assert bad[-1].error.status == 500
    assert "scripted" not in bad[-1].error.message
    assert caplog.text.count("scripted failure") == 1
    assert text_of(good) == "Hello."


async def test_a_request_that_keeps_killing_the_worker_is_failed(text, clock):
    worker = ScriptedWorker(text)
    worker.before_step = lambda step: (
        step.new_sequences and step.new_sequences[0].prompt_length == 6 and worker.kill()
    )
    async with scripted_pipeline(worker) as pipeline:
        assert isinstance((await run(pipeline, completion("poison")))[-1], Failed)
        assert text_of(await run(pipeline, completion("fine"))) == "Hello."
    assert worker.starts == 4
