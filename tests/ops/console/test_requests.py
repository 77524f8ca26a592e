import gc
import json
import tracemalloc
import weakref
from types import SimpleNamespace

import msgspec
import pytest
import trio
from rich.console import Console

from tercet.actors.job import Caller
from tercet.ops.console import protocol as ask
from tercet.ops.console.protocol import ConsoleError
from tercet.ops.console.render.request import cache
from tercet.ops.console.server import history
from tercet.ops.console.server.actor import ConsoleActor
from tercet.ops.console.server.history import HistoryEntry
from tercet.ops.console.server.session import ConsoleSession
from tercet.ops.console.views import Record
from tercet.ops.settings import Settings
from tests.support.consoles import CALL, CHAT_TOOLS, SCHEMA, chat, watched
from tests.support.harness import completion, run, socketless_client
from tests.support.scripted import Endless, ScriptedWorker
from tests.support.sockets import RESPONSES, create, socket_host

CHAT = "/v1/chat/completions"


async def generate(server, id, request):
    async with server.pipeline.generate(request, Caller(id)) as events:
        async for _ in events:
            pass


async def test_a_request_goes_through_its_stages(text, clock):
    worker = ScriptedWorker(text, "four", step_seconds=1.0, max_step_tokens=16)
    async with watched(worker) as server, trio.open_nursery() as nursery:
        nursery.start_soon(run, server.pipeline, completion("x" * 40))
        await trio.sleep(0.5)
        seen = []
        while (row := (await server.ask(ask.ListRequests()))[0])["live"]:
            seen.append((row["stage"], row["computed_tokens"], row["output_tokens"]))
            await trio.sleep(1)
    assert seen[0] == ("prefill", 0, 0)
    assert any(stage == "prefill" and 0 < computed < 40 for stage, computed, _ in seen)
    assert seen[-4:] == [("decode", 40, count) for count in (1, 2, 3, 4)]
    assert (row["stage"], row["prompt_tokens"], row["output_tokens"]) == ("done", 40, 5)
    assert list(row["timeline"]) == [
        *("arrived", "tokenized", "queued", "started", "first token"),
        *("released", "retired", "closed"),
    ]
    assert row["timeline"]["closed"] - row["timeline"]["first token"] == pytest.approx(4)


async def test_a_release_after_the_reader_left_still_joins_the_timeline(text, clock):
    async with watched(ScriptedWorker(text, Endless("a"), step_seconds=2.0)) as server:
        with trio.move_on_after(5):
            await run(server.pipeline, completion("hi"))
        await trio.sleep(10)
        (row,) = await server.ask(ask.ListRequests())
    assert row["stage"] == "hung up"
    assert (row["timeline"]["aborted"], row["timeline"]["released"]) == (5, 6)


async def test_a_refusal_is_remembered_with_its_cause(text, clock):
    async with watched(ScriptedWorker(text, context_length=64)) as server:
        await server.http.post(CHAT, json=chat("x" * 100))
        record = await server.ask(ask.Inspect("last"))
    assert record["request"]["stage"] == "error 400"
    assert "prompt is too long" in record["detail"]["error"]


def chat_turns(reply, result):
    if reply is None:
        return chat("Go", tools=CHAT_TOOLS), None
    said = reply["choices"][0]["message"]
    id = said["tool_calls"][0]["id"]
    return chat("Go", said, {"role": "tool", "tool_call_id": id, "content": result}), id


def messages_turns(reply, result):
    fields = {"max_tokens": 500, "tools": [{"name": "read", "input_schema": SCHEMA}]}
    if reply is None:
        return chat("Go", **fields), None
    id = reply["content"][-1]["id"]
    block = {"type": "tool_result", "tool_use_id": id, "content": "no file", "is_error": True}
    turns = {"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [block]}
    return chat("Go", *turns, **fields), id


def responses_turns(reply, result):
    body = {"model": "any", "store": False, "input": [{"role": "user", "content": "Go"}]}
    if reply is None:
        return body | {"tools": [{"type": "function", "name": "read", "parameters": SCHEMA}]}, None
    id = reply["output"][-1]["call_id"]
    output = {"type": "function_call_output", "call_id": id, "output": result}
    return body | {"input": [*body["input"], *reply["output"], output]}, id


@pytest.mark.parametrize(
    ("path", "turns", "result", "is_error"),
    [
        (CHAT, chat_turns, "42 lines", False),
        ("/v1/messages", messages_turns, "Error: no file", True),
        ("/v1/responses", responses_turns, "42 lines", False),
    ],
)
async def test_a_call_is_found_by_the_id_that_its_client_saw_and_gains_its_result(
    coder, clock, path, turns, result, is_error
):
    worker = ScriptedWorker(coder, CALL.format("a.py"))
    async with watched(worker) as server:
        first = await server.post(path, turns(None, result)[0])
        follow_up, call_id = turns(first.json(), result)
        before = await server.ask(ask.Inspect(call_id))
        worker.script = "ok\n</think>\n\nDone."
        second = await server.post(path, follow_up)
        after = await server.ask(ask.Inspect(call_id))
        found = await server.ask(ask.ListRequests(call_id))
    ids = [response.headers["x-request-id"] for response in (second, first)]
    assert [row["id"] for row in found] == ids
    (output,) = before["detail"]["outputs"]
    assert output["raw"] == CALL.format("a.py")
    assert [(part["kind"], part["name"], part["text"].strip()) for part in output["parts"]] == [
        ("reasoning", "", "hm"),
        ("call", "read", '{"path": "a.py"}'),
    ]
    assert output["parts"][1]["result"] is None
    assert after["detail"]["outputs"][0]["parts"][1]["result"] == {
        "call_id": call_id,
        "request_id": ids[0],
        "text": result,
        "is_error": is_error,
    }
    assert after["detail"]["prompts"] == worker.prompts[:1]


async def test_a_turn_on_a_websocket_can_be_replayed_without_its_socket(text, tmp_path):
    worker, actor = ScriptedWorker(text), ConsoleActor(Settings())
    async with socket_host(worker, tmp_path) as host, host.connect(RESPONSES) as client:
        actor.watch(host.pipeline)
        first = await client.ask(create("One"))
        await client.ask(create("Two", previous_response_id=first["response"]["id"]))
        record = await ConsoleSession(actor.state).answer(ask.Inspect("last"))
        async with socketless_client(host.pipeline) as http:
            await http.post(record.request.path, json=json.loads(record.detail.body))
    assert "One" in worker.prompts[1]
    assert worker.prompts[2:] == worker.prompts[1:2]


async def test_each_choice_has_its_own_output_and_call_id(coder, clock):
    async with watched(ScriptedWorker(coder, CALL.format("a"))) as server:
        reply = (await server.post(CHAT, chat("Go", tools=CHAT_TOOLS, n=3))).json()
        outputs = (await server.ask(ask.Inspect("last")))["detail"]["outputs"]
    assert [output["parts"][-1]["call_id"] for output in outputs] == [
        choice["message"]["tool_calls"][0]["id"] for choice in reply["choices"]
    ]


@pytest.mark.parametrize(
    ("earlier", "prompt", "verdict", "position", "sides"),
    [
        (None, "It is 09:14. Go on.", "cold", 0, None),
        ("It is 09:14. Go on.", "It is 09:14. Go on.", "hit", 18, None),
        ("It is 09:14. Go on.", "It is 09:27. Go on.", "diverged", 9, ("It is 09:", "27", "14")),
        ("It is A", "It is B", "diverged", 6, ("It is ", "B", "A")),
        ("Apples are red.", "Pears are not.", "diverged", 0, ("", "Pears", "Apples")),
        ("The first turn.", "The first turn.!?And more", "extended", 16, (".!", "?And more", "")),
        # These two share their first bytes, and a byte is a token here.
        ("Price: € 5 each", "Price: ₿ 5 each", "diverged", 9, ("Price: ", "₿ 5", "€ 5")),
    ],
)
async def test_why_the_cache_missed(text, clock, earlier, prompt, verdict, position, sides):
    async with watched(ScriptedWorker(text, "!")) as server:
        if earlier:
            await generate(server, "first", completion(earlier))
        await generate(server, "second", completion(prompt))
        miss = (await server.ask(ask.Inspect("second")))["detail"]["cache"]
    assert (miss["verdict"], miss["position"]) == (verdict, position)
    if sides:
        common, this, cached = sides
        assert miss["common"].endswith(common)
        assert miss["this"].startswith(this)
        assert miss["cached"].startswith(cached)
        assert bool(miss["cached"]) == bool(cached)


@pytest.mark.parametrize(
    ("second", "verdict", "position", "shared", "said"),
    [
        (completion("It is 09:14. Go on."), "hit", 18, 18, "in the cache."),
        (completion("It is 09:14. Go on.!?And"), "extended", 20, 20, "(it ends here)"),
        (completion("It is 09:27. Go on."), "diverged", 0, 9, "▲ token 9"),
        (completion("It is 09:14. Go on.?!"), "diverged", 18, 19, "so 1 of the tokens"),
        (completion("It is 09:14."), "between_snapshots", 0, 11, "so 11 of the tokens"),
        (completion("It is 09:14. Go on.", echo=True, logprobs=0), "unusable", 0, 0, "scored"),
    ],
)
async def test_why_a_model_with_state_missed(text, clock, second, verdict, position, shared, said):
    async with watched(ScriptedWorker(text, "!", num_states=8)) as server:
        await generate(server, "first", completion("It is 09:14. Go on."))
        await generate(server, "second", second)
        record = msgspec.convert(await server.ask(ask.Inspect("second")), Record)
    miss, screen = record.detail.cache, Console(width=200)
    assert (miss.verdict, miss.position, miss.shared) == (verdict, position, shared)
    with screen.capture() as shown:
        screen.print(cache(record, 200, gateway=False))
    assert said in shown.get()


@pytest.mark.parametrize("num_states", [0, 8])
async def test_why_says_for_whom_a_prefix_was_evicted(text, clock, num_states):
    async with watched(ScriptedWorker(text, "", num_blocks=6, num_states=num_states)) as server:
        for id, prompt in {"first": "a" * 32, "large": "b" * 47, "back": "a" * 32 + "c"}.items():
            await generate(server, id, completion(prompt))
        record = msgspec.convert(await server.ask(ask.Inspect("back")), Record)
    miss, screen = record.detail.cache, Console(width=200)
    assert (miss.verdict, miss.lost, miss.lost_because) == ("lost", 32, "evicted")
    with screen.capture() as shown:
        screen.print(cache(record, 200, gateway=False))
    assert "resumed at token 32, but that was evicted for large." in shown.get()


@pytest.mark.parametrize(("num_states", "position"), [(0, 320), (8, 0)])
async def test_why_says_where_a_prompt_left_one_on_disk(text, clock, num_states, position):
    disk = {}
    for ending in "bc":
        async with watched(ScriptedWorker(text, "", disk=disk, num_states=num_states)) as server:
            await generate(server, ending, completion("a" * 323 + ending * 99))
            record = msgspec.convert(await server.ask(ask.Inspect(ending)), Record)
            recomputed = server.pipeline.engine.statistics().scheduler.recomputed_tokens
    miss, screen = record.detail.cache, Console(width=200)
    assert (miss.on_disk, miss.position, recomputed) == (True, position, 320 - position)
    with screen.capture() as shown:
        screen.print(cache(record, 200, gateway=False))
    assert "only on disk, which keeps no text. It ends or differs near token 320." in shown.get()


@pytest.mark.parametrize("num_states", [0, 16])
async def test_a_miss_says_whether_it_is_in_the_system_text(text, clock, num_states):
    async with watched(ScriptedWorker(text, num_states=num_states)) as server:
        places = []
        for system, user in [("At 1.", "Hi"), ("At 2.", "Hi"), ("At 2.", "Ho")]:
            await server.post(CHAT, chat({"role": "system", "content": system}, user))
            places.append((await server.ask(ask.Inspect("last")))["detail"]["cache"]["in_system"])
            await trio.sleep(1)
    assert places[1:] == [True, False]


async def test_an_id_may_be_shortened_while_it_is_unique(text, clock):
    async with watched(ScriptedWorker(text)) as server:
        for id in ("req_ab", "req_abc", "req_abd"):
            await generate(server, id, completion("hi"))
        assert (await server.ask(ask.Inspect("req_ab")))["request"]["id"] == "req_ab"
        assert (await server.ask(ask.Inspect("bd")))["request"]["id"] == "req_abd"
        with pytest.raises(ConsoleError, match="3 requests match 'req_a'"):
            await server.ask(ask.Inspect("req_a"))
        for unknown in ("zz", ""):
            with pytest.raises(ConsoleError, match="No request or call"):
                await server.ask(ask.Inspect(unknown))


async def test_the_history_is_bounded_in_count(text, clock, monkeypatch):
    monkeypatch.setattr(history, "MAX_REQUESTS", 3)
    async with watched(ScriptedWorker(text)) as server:
        for id in "abcde":
            await generate(server, id, completion("hi"))
        assert [row["id"] for row in await server.ask(ask.ListRequests())] == ["e", "d", "c"]


async def test_the_history_is_bounded_in_bytes_and_holds_no_job(text, clock):
    jobs = weakref.WeakSet()
    async with watched(ScriptedWorker(text), console_history=40_000) as server:
        server.pipeline.observers.append(jobs.add)
        for _ in range(12):
            await server.post(CHAT, chat("Hi", padding="x" * 8000))
        rows = await server.ask(ask.ListRequests())
        assert 2 <= len(rows) <= 40_000 // 8000
        gc.collect()
        assert len(jobs) <= 4  # each of the tokenizer's lanes still names its last one


async def test_one_huge_request_is_clipped_and_pushes_no_other_out(text, clock):
    async with watched(ScriptedWorker(text), console_history=40_000) as server:
        await server.post(CHAT, chat("small"))
        await trio.sleep(1)
        await server.post(CHAT, chat("head" + "x" * 5000 + "tail", padding="x" * 100_000))
        assert len(await server.ask(ask.ListRequests())) == 2
        detail = (await server.ask(ask.Inspect("last")))["detail"]
    assert detail["clipped"]
    assert detail["body"] is None
    assert "head" in detail["prompts"][0]
    assert "tail" in detail["prompts"][0]


async def test_a_history_of_no_bytes_keeps_nothing(text, clock):
    async with watched(ScriptedWorker(text), console_history=0) as server:
        await server.post(CHAT, chat("secret"))
        assert await server.ask(ask.ListRequests()) == []


async def test_a_fault_in_keeping_a_request_does_not_fail_it(text, clock, monkeypatch, caplog):
    monkeypatch.setattr(history.History, "add", lambda *_: 1 / 0)
    async with watched(ScriptedWorker(text)) as server:
        assert (await server.post(CHAT, chat("Hi"))).json()["choices"]
    assert "could not be kept" in caplog.text


def test_an_entry_takes_no_more_memory_than_it_is_counted_for():
    row, detail = SimpleNamespace(call_ids=(), result_ids=()), ["x" * 1000] * 100 + ["a\n" * 3000]
    tracemalloc.start()
    try:
        entry = HistoryEntry.of(row, detail, {}, most=2**20)
        assert tracemalloc.get_traced_memory()[0] <= entry.size
    finally:
        tracemalloc.stop()
