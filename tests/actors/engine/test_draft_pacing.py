"""Draft tokens on a worker that takes two steps at once."""

from tercet.actors.engine.scheduler.draft_pacing import DraftPacing
from tercet.model.protocol import ChunkOutput
from tests.support.harness import completion, run, scripted_pipeline, text_of
from tests.support.scripted import Endless, ScriptedWorker


def steps_with_drafts(pacing, count):
    return [step for step in range(count) if pacing.allows_drafts([1])]


def outputs(sequences, accepted):
    return [ChunkOutput(n, 0, [7] * (1 + (n < accepted))) for n in range(sequences)]


def test_drafts_are_tried_seldom_until_enough_are_accepted():
    pacing = DraftPacing()
    assert steps_with_drafts(pacing, 24) == [0, 1, 2, 3, 7, 15, 23]
    pacing.observe(outputs(16, accepted=1))
    assert steps_with_drafts(pacing, 8) == [7]
    pacing.observe(outputs(16, accepted=2))
    assert steps_with_drafts(pacing, 8) == [0, 1, 2, 3, 7]


def test_a_prefill_or_a_large_batch_has_no_drafts():
    steps = ([1, 40], [1] * 17, [], [1] * 16)
    assert list(map(DraftPacing().allows_drafts, steps)) == [False, False, False, True]


async def test_every_step_has_drafts_while_they_are_accepted(text, clock):
    worker = ScriptedWorker(text, Endless("abcdefghij"), lookahead=6, plans_in_flight=2)
    async with scripted_pipeline(worker) as pipeline:
        events = await run(pipeline, completion("Hello", max_tokens=50))
    assert text_of(events) == "abcdefghij" * 5
    assert events[-1].speculation.accepted == 7 * 6
