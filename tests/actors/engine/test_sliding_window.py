"""KV cache groups with a sliding window. The scripted worker checks each slot that a chunk sees."""

import pytest
import trio

from tercet.actors.job import Caller
from tercet.model.protocol import LoadBlock
from tercet.wire.request import Conversation, Message, Request
from tests.support.harness import completion, run, scripted_pipeline, text_of
from tests.support.kv_transfer import open_pair
from tests.support.scripted import Endless, ScriptedWorker

BLOCK, WINDOW, STEP = 8, 16, 32  # tokens
PROSE = "".join(f"{number:03d} bottles. " for number in range(100))[:800]  # 100 blocks
LAYOUTS = pytest.mark.parametrize(
    "kv_groups", [(None, WINDOW), (WINDOW,), (None, WINDOW, WINDOW, 3 * WINDOW)], ids=str
)


def windowed(text, script="Done.", kv_groups=(None, WINDOW), **shape):
    return ScriptedWorker(
        text, script, kv_groups=kv_groups, max_step_tokens=STEP, step_seconds=0.01, **shape
    )


def record_held_blocks(worker, pipeline):
    """Return a list that gets the number of blocks held at each step."""
    held = []
    worker.before_step = lambda _: held.append(
        pipeline.engine.statistics().scheduler.cache.held_blocks
    )
    return held


async def fill_the_pool(pipeline, worker):
    """As on a server that has run for a while, every allocation must then evict a block."""
    for number in range(worker.info.num_blocks // len(worker.info.kv_groups)):
        await run(pipeline, completion(f"#{number:03d}", max_tokens=1))
    cache = pipeline.engine.statistics().scheduler.cache
    assert cache.blocks - cache.idle_blocks < len(worker.info.kv_groups)


async def cached_tokens(pipeline, request):
    return (await run(pipeline, request))[-1].usage.cached_tokens


@pytest.mark.parametrize("plans_in_flight", [1, 2])
@pytest.mark.parametrize(("kv_groups", "full_blocks"), [((None, WINDOW), 100), ((WINDOW,), 0)])
async def test_a_windowed_group_holds_its_window_and_the_chunks_in_flight(
    text, clock, kv_groups, full_blocks, plans_in_flight
):
    worker = windowed(text, Endless("x"), kv_groups, plans_in_flight=plans_in_flight)
    async with scripted_pipeline(worker) as pipeline:
        held = record_held_blocks(worker, pipeline)
        await run(pipeline, completion(PROSE[:-6], max_tokens=6))
    assert max(held) == full_blocks + (WINDOW + plans_in_flight * STEP) // BLOCK + 1
    last_decode = max(i for i, step in enumerate(worker.steps) if step.chunks)
    assert held[last_decode] == full_blocks + WINDOW // BLOCK + 1


@LAYOUTS
@pytest.mark.parametrize(("plans_in_flight", "lookahead"), [(1, 0), (1, 5), (2, 5), (3, 0)])
async def test_a_lone_sequence_can_fill_a_context_that_only_fits_by_its_windows(
    text, clock, kv_groups, plans_in_flight, lookahead
):
    shape = {"num_blocks": 120, "plans_in_flight": plans_in_flight, "lookahead": lookahead}
    if None not in kv_groups:
        shape |= {"num_blocks": (WINDOW + plans_in_flight * STEP) // BLOCK + 1}
        shape |= {"context_length": 700}
    worker = windowed(text, Endless("x"), kv_groups, **shape)
    context = worker.info.context_length
    assert context > 1.7 * BLOCK * worker.info.num_blocks / len(kv_groups)
    async with scripted_pipeline(worker) as pipeline:
        for length in (5, context - 40, context - 1):
            events = await run(pipeline, completion((PROSE * 2)[:length]))
            assert text_of(events) == "x" * (context - length)
        assert pipeline.engine.statistics().scheduler.preemptions == 0


@LAYOUTS
async def test_with_room_to_spare_a_hit_is_exact_at_any_token(text, clock, kv_groups):
    async with scripted_pipeline(windowed(text, kv_groups=kv_groups)) as pipeline:
        await run(pipeline, completion(PROSE))
        for length in (1, 8, 15, 16, 17, 333, 799):
            assert await cached_tokens(pipeline, completion(PROSE[:length] + "#")) == length


@LAYOUTS
@pytest.mark.parametrize("kept", [0, 300], ids=["reply dropped", "reply kept"])
async def test_under_pressure_the_next_turn_still_hits(text, clock, kv_groups, kept):
    worker = windowed(text, Endless("x"), kv_groups, num_blocks=300)
    async with scripted_pipeline(worker) as pipeline:
        await fill_the_pool(pipeline, worker)
        await run(pipeline, completion(PROSE[:501], max_tokens=301))
        await run(pipeline, completion("Another conversation.", max_tokens=30))
        next_turn = completion(PROSE[:501] + "x" * kept + "Go on.", max_tokens=1)
        assert await cached_tokens(pipeline, next_turn) == 501 + kept


async def test_the_prompts_last_window_outlasts_other_traffic_during_a_long_reply(text, clock):
    worker = windowed(text, Endless("x"), num_blocks=200)
    async with scripted_pipeline(worker) as pipeline:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run, pipeline, completion(PROSE[:400], max_tokens=400))
            await trio.sleep(1)
            for number in range(100):
                await run(pipeline, completion(f"#{number:02d}" * 8, max_tokens=1))
            assert pipeline.engine.statistics().scheduler.running == 1
        assert await cached_tokens(pipeline, completion(PROSE[:400] + "#", max_tokens=1)) == 400


async def test_under_pressure_a_new_conversation_hits_the_system_text(text, clock):
    def chat(question):
        turns = (Message("system", (PROSE[:150],)), Message("user", (question,)))
        return Request((Conversation(turns),))

    worker = windowed(text, num_blocks=200)
    async with scripted_pipeline(worker) as pipeline:
        await fill_the_pool(pipeline, worker)
        await run(pipeline, chat("a" * 300))
        system_end = (await pipeline.engine.render(chat("b"), Caller("req_test"))).system_end
        assert await cached_tokens(pipeline, chat("b" * 300)) >= system_end > 150


async def test_blocks_that_left_the_window_are_evicted_before_another_prefix(text, clock):
    worker = windowed(text, num_blocks=150)
    async with scripted_pipeline(worker) as pipeline:
        await run(pipeline, completion("o" * 40))
        await run(pipeline, completion(PROSE))  # This writes 200 blocks.
        assert await cached_tokens(pipeline, completion("o" * 40)) == 39


async def test_a_branch_far_from_a_resume_point_resumes_earlier_once_and_then_exactly(text, clock):
    worker = windowed(text, num_blocks=300)
    async with scripted_pipeline(worker) as pipeline:
        await fill_the_pool(pipeline, worker)
        await run(pipeline, completion(PROSE))
        hits = [await cached_tokens(pipeline, completion(PROSE[:400] + c * 200)) for c in "ab"]
    assert hits == [16 * WINDOW, 400]


async def test_under_pressure_requests_that_arrive_together_compute_their_prefix_once(text, clock):
    worker = windowed(text, "", num_blocks=200)
    async with scripted_pipeline(worker) as pipeline:
        await fill_the_pool(pipeline, worker)
        before = worker.computed_tokens
        async with trio.open_nursery() as nursery:
            for letter in "abc":
                nursery.start_soon(run, pipeline, completion(PROSE[:392] + letter * 200))
    assert worker.computed_tokens - before == 392 + 3 * 200


@LAYOUTS
async def test_preemption_changes_no_reply(text, clock, kv_groups):
    num_blocks = 45 if None in kv_groups else 9
    worker = windowed(
        text, lambda prompt: prompt[0] * 90, kv_groups, num_blocks=num_blocks, context_length=130
    )
    replies = {}

    async def ask(letter):
        replies[letter] = text_of(await run(pipeline, completion(letter * 4)))

    async with scripted_pipeline(worker) as pipeline:
        async with trio.open_nursery() as nursery:
            for letter in "abcd":
                nursery.start_soon(ask, letter)
        assert pipeline.engine.statistics().scheduler.preemptions > 0
    assert replies == {letter: letter * 90 for letter in "abcd"}


async def test_only_the_last_window_is_loaded_from_disk(text, clock):
    disk = {}
    async with scripted_pipeline(windowed(text, disk=disk)) as pipeline:
        await run(pipeline, completion(PROSE))
    worker = windowed(text, disk=disk)
    async with scripted_pipeline(worker) as pipeline:
        assert await cached_tokens(pipeline, completion(PROSE[:403])) == 400
    loads = [op for step in worker.steps for op in step.operations if isinstance(op, LoadBlock)]
    assert len(loads) == (400 + WINDOW) // BLOCK


@pytest.mark.parametrize(("kv_groups", "blocks"), [((None, WINDOW), 99 + 2), ((WINDOW,), 2)])
async def test_only_the_last_window_is_transferred(text, clock, tmp_path, kv_groups, blocks):
    prefill, decode = (windowed(text, kv_groups=kv_groups) for _ in range(2))
    async with open_pair(prefill, decode, tmp_path) as pair:
        reply = await pair.send_to_both("/v1/completions", {"prompt": PROSE})
        assert reply.json()["choices"][0]["text"] == "Done."
        assert pair.decode.now.imports.bytes_written == blocks * decode.info.block_bytes
    assert decode.computed_tokens == BLOCK + len("Done.")
