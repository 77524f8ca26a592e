"""The scheduler's side of the prefix cache on disk. The scripted worker checks each loaded slot."""

import pytest
import trio

from tercet.actors.engine.kv_cache.snapshots import SNAPSHOT_INTERVAL
from tercet.actors.job import Caller
from tercet.model.protocol import LoadBlock
from tercet.wire.request import Conversation, Message, Request
from tests.support.harness import completion, run, scripted_pipeline, text_of
from tests.support.prompts import assistant, call, conversation, result, system, user
from tests.support.scripted import TORN, ScriptedWorker

PREAMBLE = "Pack my box with five dozen liquor jugs. " * 4  # 20 blocks and 4 tokens


@pytest.fixture
async def disk(text, clock):
    saved = {}
    async with scripted_pipeline(ScriptedWorker(text, "", disk=saved)) as pipeline:
        await run(pipeline, completion(PREAMBLE))
    assert len(saved) == 20
    return saved


async def test_a_new_server_loads_the_preamble(text, clock, disk):
    worker = ScriptedWorker(text, "Done.", disk=disk)
    async with scripted_pipeline(worker) as pipeline:
        events = await run(pipeline, completion(PREAMBLE + "Go on."))
    assert events[0].warm_tokens == events[-1].usage.cached_tokens == 160
    loads = [sum(isinstance(op, LoadBlock) for op in step.operations) for step in worker.steps]
    assert sum(loads) == 20


@pytest.mark.parametrize("plans_in_flight", [1, 2])
async def test_a_damaged_block_is_computed_and_saved_again(text, clock, disk, plans_in_flight):
    worker = ScriptedWorker(text, "Done.", disk=disk, plans_in_flight=plans_in_flight)
    async with scripted_pipeline(worker) as pipeline:
        damaged = list(disk)[9]
        del disk[damaged]
        events = await run(pipeline, completion(PREAMBLE))
    assert text_of(events) == "Done." and events[-1].usage.cached_tokens == 9 * 8
    assert damaged in disk


async def test_a_hang_up_in_mid_load_leaves_nothing_half_known(text, clock, disk):
    async with scripted_pipeline(ScriptedWorker(text, "Done.", disk=disk)) as pipeline:
        for steps in range(7):
            pipeline.engine.allow_steps(steps)
            with trio.move_on_after(0.5):
                await run(pipeline, completion(PREAMBLE))
        pipeline.engine.allow_steps(None)
        assert text_of(await run(pipeline, completion(PREAMBLE))) == "Done."


async def test_a_flush_empties_the_disk_too(text, clock, disk):
    async with scripted_pipeline(ScriptedWorker(text, disk=disk)) as pipeline:
        await trio.sleep(1)
        pipeline.engine.flush_cache()
        await trio.sleep(1)
    assert not disk


def with_state(text, disk, **shape):
    return ScriptedWorker(text, "Done.", disk=disk, disk_capacity=10**4, num_states=8, **shape)


def chat(*turns):
    roles = ["system", *["user", "assistant"] * len(turns)]
    return Request((Conversation(tuple(map(Message, roles, zip(turns, strict=True)))),))


def states_on(disk):
    return [key for key, contents in disk.items() if isinstance(contents, int)]


@pytest.mark.parametrize("plans_in_flight", [1, 3])
async def test_a_new_conversation_starts_from_the_stored_state_of_its_preamble(
    text, clock, plans_in_flight
):
    disk, rules = {}, PREAMBLE * 3
    async with scripted_pipeline(with_state(text, disk)) as pipeline:
        system_end = (await pipeline.engine.render(chat(rules, "?"), Caller(""))).system_end
        await run(pipeline, chat(rules, "Why? " * 100))
    worker = with_state(text, disk, plans_in_flight=plans_in_flight, max_step_tokens=16)
    async with scripted_pipeline(worker) as pipeline:
        first, again = [await run(pipeline, chat(rules, "How?")) for _ in range(2)]
        stranger = await run(pipeline, chat(rules, "How?"), owner="another")
    assert first[0].warm_tokens == first[-1].usage.cached_tokens == system_end > len(rules)
    assert again[-1].usage.cached_tokens > system_end
    assert stranger[-1].usage.cached_tokens == 0


@pytest.mark.parametrize("part", ["state", "last block", "full block"])
async def test_a_torn_snapshot_gives_way_to_the_one_before_it(text, clock, part):
    disk, turns = {}, [PREAMBLE * 3, "Why? " * 100]
    async with scripted_pipeline(with_state(text, disk)) as pipeline:
        prompt = await pipeline.engine.render(chat(*turns), Caller(""))
        await run(pipeline, chat(*turns))
    last = list(disk).index(states_on(disk)[-1])
    torn = list(disk)[last - {"state": 0, "last block": 1, "full block": 9}[part]]
    disk[torn] = TORN
    async with scripted_pipeline(with_state(text, disk)) as pipeline:
        events = await run(pipeline, chat(*turns))
    assert events[0].warm_tokens == prompt.suffix_start
    assert text_of(events) == "Done." and events[-1].usage.cached_tokens == prompt.system_end
    assert disk[torn] != TORN


async def test_a_long_conversation_keeps_few_states_on_disk(text, clock):
    disk, turns = {}, [PREAMBLE * 2]
    async with scripted_pipeline(with_state(text, disk)) as pipeline:
        for number in range(40):
            turns.append(f"{number:03}" * 100)
            await run(pipeline, chat(*turns))
            turns.append("Done.")
    assert len(states_on(disk)) <= 14
    async with scripted_pipeline(with_state(text, disk)) as pipeline:
        edited = (await run(pipeline, chat(*turns[:-8], "Edited.")))[-1].usage
        fresh = (await run(pipeline, chat(turns[0], "Hello.")))[-1].usage
    assert edited.cached_tokens > 0.95 * edited.prompt_tokens
    assert fresh.cached_tokens > len(turns[0])


@pytest.mark.parametrize("num_states", [0, 8])
async def test_a_disk_that_is_slower_than_computing_is_only_tried_now_and_then(
    text, clock, num_states
):
    disk, prompts, traces = {}, [f"{number:02}" * 200 for number in range(12)], []
    shape = {"disk": disk, "num_states": num_states, "token_seconds": 0.001}
    async with scripted_pipeline(ScriptedWorker(text, "", **shape)) as pipeline:
        for prompt in prompts:
            await run(pipeline, completion(prompt))
    worker = ScriptedWorker(text, "", **shape)
    worker.disk_seconds_per_byte = 3 * 0.001 / 8  # A token takes 8 bytes.
    async with scripted_pipeline(worker) as pipeline:
        pipeline.observers.append(lambda job: traces.append(job.trace))
        await run(pipeline, completion("So that computing has been measured. " * 30))
        hits = [(await run(pipeline, completion(p)))[-1].usage.cached_tokens > 9 for p in prompts]
    assert hits[:4] == [True, False, False, False] and 2 <= sum(hits) <= 3
    assert traces[2].divergence.loss.cause == "slow_disk"


@pytest.mark.parametrize("num_states", [0, 8])
async def test_blocks_that_the_disk_was_too_busy_for_are_saved_with_the_next_turn(
    text, clock, num_states
):
    worker = ScriptedWorker(text, "", disk=(disk := {}), num_states=num_states)
    async with scripted_pipeline(worker) as pipeline:
        await run(pipeline, completion(PREAMBLE * 2))
        await trio.sleep(1)
        dropped = list(disk)[3]
        del disk[dropped]
        worker.forgotten.append(dropped)
        await run(pipeline, completion(PREAMBLE * 2 + "Go on."))
    assert dropped in disk


async def test_other_projects_of_an_agent_start_from_what_their_system_texts_share(text, clock):
    """Each system text ends with its project's path, and each project gets a new server."""
    disk, preamble, hits = {}, PREAMBLE * 20, []
    for project in "abc":
        turns = [f"{preamble}Work in /{project * 300}."]
        async with scripted_pipeline(with_state(text, disk, max_step_tokens=2048)) as pipeline:
            for number in range(4):  # The conversation grows until its first states are thinned.
                turns.append(str(number) * 2500)
                hits.append((await run(pipeline, chat(*turns)))[-1].usage.cached_tokens)
                turns.append("Done.")
    assert hits[4] == SNAPSHOT_INTERVAL
    assert hits[8] > len(preamble)


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_rewind_resumes_at_the_users_latest_message(text, clock, restarts):
    """That message came with much else, and a long tool loop has followed it."""
    history = [system("Rules."), user("a" * 2700), assistant("Done."), user("Go on.")]
    rewound = Request((conversation(*history[:-1], user("No, stop.")),))
    disk = {} if restarts else None
    async with scripted_pipeline(with_state(text, disk)) as pipeline:
        for number in range(12):
            await run(pipeline, Request((conversation(*history),)))
            history += [
                assistant("", call(f"call{number:05}")),
                result("b" * 700, f"call{number:05}"),
            ]
        if not restarts:
            usage = (await run(pipeline, rewound))[-1].usage
    if restarts:
        async with scripted_pipeline(with_state(text, disk)) as pipeline:
            usage = (await run(pipeline, rewound))[-1].usage
    assert usage.prompt_tokens - usage.cached_tokens < 30
