"""The cache of models with per-sequence state. The scripted worker checks each state it gets."""

import random
from dataclasses import replace

import pytest
import trio

from tercet.actors.engine.kv_cache.block_hashes import common_length
from tercet.actors.engine.kv_cache.snapshots import SNAPSHOT_INTERVAL
from tercet.actors.job import Caller
from tercet.wire.events import Completed
from tercet.wire.request import Conversation, Message, RawText, Request
from tests.support.harness import completion, run, scripted_pipeline, text_of
from tests.support.scripted import Endless, ScriptedWorker

PROSE = "Pack my box with five dozen liquor jugs. " * 10


def chat(question, **fields):
    turns = (Message("system", (PROSE,)), Message("user", (question,)))
    return Request((Conversation(turns),), **fields)


async def cached(pipeline, request, **caller):
    return (await run(pipeline, request, **caller))[-1].usage.cached_tokens


@pytest.mark.parametrize("plans_in_flight", [1, 2])
async def test_the_next_turn_resumes_at_the_end_of_the_reply(text, clock, plans_in_flight):
    worker = ScriptedWorker(text, "Sure thing.", num_states=8, plans_in_flight=plans_in_flight)
    async with scripted_pipeline(worker) as pipeline:
        assert await cached(pipeline, completion(PROSE, max_tokens=11)) == 0
        again = await cached(pipeline, completion(PROSE + "Sure thing. And then?"))
    assert again == len(PROSE + "Sure thing")


async def test_accepted_drafts_leave_the_snapshots_of_a_long_reply_and_of_its_end(text, clock):
    worker = ScriptedWorker(text, Endless("x"), num_states=8, lookahead=6)
    prompt = "y" * (SNAPSHOT_INTERVAL - 10)
    async with scripted_pipeline(worker) as pipeline:
        events = await run(pipeline, completion(prompt, max_tokens=50))
        assert events[-1].speculation.accepted > 40
        assert (
            await cached(pipeline, completion(prompt + "x" * 50, max_tokens=1)) == len(prompt) + 49
        )
        branch = completion(prompt + "x" * 30 + "z", max_tokens=1)
        assert SNAPSHOT_INTERVAL < await cached(pipeline, branch) < SNAPSHOT_INTERVAL + 7


async def test_a_prompt_resumes_at_the_end_of_the_system_text_or_of_the_last_prompt(text, clock):
    async with scripted_pipeline(ScriptedWorker(text, num_states=8)) as pipeline:
        prompt = await pipeline.engine.render(chat("Why?"), Caller("req_test"))
        await run(pipeline, chat("Why?"))
        assert await cached(pipeline, chat("How?")) == prompt.system_end > len(PROSE)
        assert await cached(pipeline, chat("Why?")) == prompt.suffix_start > prompt.system_end
        assert await cached(pipeline, chat("Why?"), owner="another") == 0


async def test_a_long_prompt_leaves_snapshots_at_intervals_that_push_out_no_others(text, clock):
    long = "x" * (5 * SNAPSHOT_INTERVAL + 100)
    async with scripted_pipeline(ScriptedWorker(text, num_states=6)) as pipeline:
        await run(pipeline, completion(PROSE))
        await run(pipeline, completion(long))
        assert await cached(pipeline, completion(PROSE)) == len(PROSE) - 1
    async with scripted_pipeline(ScriptedWorker(text, num_states=6)) as pipeline:
        await run(pipeline, completion(long))
        assert await cached(pipeline, completion(long[:-50] + "y")) == 5 * SNAPSHOT_INTERVAL


async def test_requests_that_arrive_together_compute_their_system_text_once(text, clock):
    worker = ScriptedWorker(text, "", num_states=16, max_step_tokens=64, step_seconds=0.01)
    async with scripted_pipeline(worker) as pipeline:
        prompt = await pipeline.engine.render(chat("a"), Caller("req_test"))
        async with trio.open_nursery() as nursery:
            for question in "abcde":
                nursery.start_soon(run, pipeline, chat(question))
    own = len(prompt.tokens) - prompt.system_end
    assert worker.computed_tokens == prompt.system_end + 5 * own


@pytest.mark.parametrize(("num_states", "in_flight"), [(0, 1), (16, 1), (16, 2), (3, 3)])
async def test_nobody_waits_for_a_prompt_whose_reader_has_stopped(
    text, clock, monkeypatch, num_states, in_flight
):
    monkeypatch.setattr("tercet.actors.job.CREDIT", 2)
    worker = ScriptedWorker(
        text, "Fine.", num_states=num_states, plans_in_flight=in_flight, step_seconds=0.01
    )
    # The short prompt's reply uses up the credit before the long one is computed.
    two_prompts = Request((RawText("Hi"), RawText(PROSE)))
    async with (
        scripted_pipeline(worker) as pipeline,
        pipeline.generate(two_prompts, Caller("req_slow")) as slow,
    ):
        await trio.sleep(5)
        with trio.fail_after(1):
            assert await cached(pipeline, completion(PROSE)) >= len(PROSE) - 8
        events = [event async for gathered in slow for event in gathered]
    assert (text_of(events, 0), text_of(events, 1)) == ("Fine.", "Fine.")
    assert worker.computed_tokens < len(PROSE) + 40


@pytest.mark.parametrize("seed", range(10))
async def test_a_trace_tells_where_the_prompt_left_the_closest_snapshot(text, clock, seed):
    rng, traces, known = random.Random(seed), [], {"A": [], "B": []}
    async with scripted_pipeline(ScriptedWorker(text, "", num_states=64, block_size=4)) as pipeline:
        pipeline.observers.append(lambda job: traces.append(job.trace))
        for _ in range(12):
            owner = rng.choice("AAB")
            start = rng.choice(["", *known[owner]])
            prompt = start[: rng.choice([99, rng.randrange(30)])]
            prompt += "".join(rng.choices("ab", k=rng.randrange(2, 12)))
            resumed = await cached(pipeline, completion(prompt), owner=owner)
            divergence = traces[-1].divergence
            shared = max((common_length(prompt[:-1], old) for old in known[owner]), default=0)
            assert (divergence.position, divergence.shared) == (resumed, shared)
            going_on = {old[shared:] for old in known[owner] if old.startswith(prompt[:shared])}
            quoted = text.vocabulary.decode(divergence.cached)
            assert any(rest.startswith(quoted) for rest in going_on or {""})
            assert bool(quoted) == any(going_on)
            known[owner].append(prompt)


async def test_a_snapshot_in_the_last_slot_is_taken_over(text, clock):
    async with scripted_pipeline(ScriptedWorker(text, "Yes.", num_states=1)) as pipeline:
        await run(pipeline, completion(PROSE))
        assert await cached(pipeline, completion(PROSE + "Yes. And?")) == len(PROSE + "Yes.")


async def test_a_hang_up_frees_the_state(text, clock):
    worker = ScriptedWorker(text, Endless("x"), num_states=4, step_seconds=0.01)
    async with scripted_pipeline(worker) as pipeline:
        async with pipeline.generate(completion(PROSE), Caller("req_test")):
            await trio.sleep(0.2)
            assert pipeline.engine.statistics().scheduler.cache.held_states == 1
        await trio.sleep(0.02)
        cache = pipeline.engine.statistics().scheduler.cache
        assert (cache.held_states, cache.held_blocks, cache.snapshots) == (0, 0, 2)


@pytest.mark.parametrize("seed", range(25))
async def test_every_state_is_right_under_pressure_hang_ups_and_flushes(text, clock, seed):
    rng = random.Random(seed)
    worker = ScriptedWorker(
        text,
        "abab",
        num_blocks=rng.choice([14, 24, 400]),
        num_states=rng.choice([1, 2, 3, 20]),
        max_step_tokens=rng.choice([5, 100]),
        plans_in_flight=rng.choice([1, 2, 3]),
        lookahead=2,
        step_seconds=0.01,
    )
    worker.stops_early = rng.random() < 0.5
    worker.withholds = lambda new: rng.random() < 0.2
    worker.before_step = lambda step: rng.random() < 0.01 and pipeline.engine.flush_cache()

    async def client():
        prompt = PROSE[: rng.choice([7, 8, 40])]
        for _ in range(4):
            await trio.sleep(rng.random() / 5)
            request = replace(completion(prompt), n=rng.choice([1, 1, 3]))
            with trio.move_on_after(rng.choice([rng.random() / 5, 1000])):
                events = await run(pipeline, request)
                assert isinstance(events[-1], Completed)
                assert text_of(events, request.n - 1) == "abab"
                prompt += "abab" + "".join(rng.choices("ab", k=rng.randrange(1, 6)))

    with trio.fail_after(500):
        async with scripted_pipeline(worker) as pipeline, trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(client)
