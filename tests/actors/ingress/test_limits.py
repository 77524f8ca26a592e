"""Each stated limit is met by a refusal that names it, by every way in."""

import json
import re
import socket
from pathlib import Path

import msgspec
import pytest
import trio
import trio.testing

from tercet.actors.engine import image_downloads as downloads
from tercet.actors.engine.scheduler.requests import SchedulerLimits
from tercet.actors.ingress import capacity, http_request
from tercet.actors.ingress.http_request import current_request
from tercet.actors.ingress.sockets import limits as socket_limits
from tercet.actors.store import response_queue, responses
from tercet.model.text import picture
from tercet.model.text.images import decoding
from tercet.model.text.tokenizer.escaping import SpecialTokenEscaper
from tercet.model.text.tokenizer.oversize import counting_limit
from tercet.model.text.tokenizer.vocabulary import Vocabulary
from tercet.ops.settings import Settings
from tercet.ops.standalone import hypercorn_config
from tercet.wire import limits
from tercet.wire.limits import mebibytes
from tests.support.harness import eventually, scripted_server, tiny_text_model
from tests.support.http import BODIES, HELLO, post_and_hold
from tests.support.scripted import Endless, ScriptedWorker
from tests.support.sockets import MULTIPLEX, create, request, socket_host
from tests.support.stored import storing

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES
SCHEMA_BYTES = 2**18


def tools(path, count, size=0):
    schema = {"type": "object", "description": "x" * size}
    spell = {
        CHAT: lambda name: {"type": "function", "function": {"name": name, "parameters": schema}},
        RESPONSES: lambda name: {"type": "function", "name": name, "parameters": schema},
        MESSAGES: lambda name: {"name": name, "input_schema": schema},
    }[path]
    return {"tools": [spell(f"t{number}") for number in range(count)]}


def excesses(path):
    """Fields that go just past a limit, each with what the refusal must say."""
    shape = {"type": "json_schema", "schema": {"description": "x" * SCHEMA_BYTES}}
    formats = {
        RESPONSES: {"text": {"format": shape}},
        MESSAGES: {"output_config": {"format": shape}},
    }
    yield formats.get(path, {"response_format": shape | {"json_schema": shape}}), "over 256 KiB"
    if path != COMPLETIONS:
        field = "input" if path == RESPONSES else "messages"
        yield {field: [0] * 100_001}, f"{field}: there are 100,001, and the most is 100,000"
        yield {"tools": [0] * 4097}, "tools: there are 4,097, and the most is 4,096"
        yield tools(path, 1, SCHEMA_BYTES), "'t0' is over 256 KiB"
    if path != RESPONSES:
        field = "stop_sequences" if path == MESSAGES else "stop"
        yield {field: ["a"] * 65}, "at most 64"
        yield {field: ["a" * 1025]}, "at most 1024"
    if path in (CHAT, COMPLETIONS):
        yield {"n": 129}, "n: Input should be less than or equal to 128"
    if path != MESSAGES:
        yield {"logprobs" if path == COMPLETIONS else "top_logprobs": 21}, "equal to 20"
    if path == COMPLETIONS:
        yield {"prompt": ["a"] * 9, "n": 128}, "exceed 1024 choices"


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def refusal(reply, path, status=400):
    assert reply.status_code == status, reply.text[:300]
    assert (reply.json().get("type") == "error") == path.startswith(MESSAGES), "the wrong envelope"
    return reply.json()["error"]["message"]


@pytest.mark.parametrize("path", BODIES)
async def test_over_http(text, clock, tmp_path, path):
    worker = ScriptedWorker(text)
    async with storing(worker, tmp_path / "store") as client:
        for fields, cause in [*excesses(path), ({"x": nested(128)}, "128 levels")]:
            assert cause in refusal(await client.post(path, json=BODIES[path] | fields), path)
        assert worker.steps == []
        await client.json("POST", path, BODIES[path] | {"x": nested(127)})


@pytest.mark.parametrize("path", BODIES)
async def test_on_a_socket(text, clock, tmp_path, path):
    async with socket_host(ScriptedWorker(text), tmp_path) as host:
        async with host.connect(MULTIPLEX) as client:
            for fields, cause in [*excesses(path), ({"x": nested(128)}, "128 levels")]:
                answer = await client.ask(request(1, path, BODIES[path] | fields))
                assert answer["status"] == 400 and cause in answer["error"]["message"]
        if path == RESPONSES:
            async with host.connect(RESPONSES) as client:
                for fields, cause in excesses(path):
                    assert cause in (await client.ask(create() | fields))["error"]["message"]


@pytest.mark.parametrize("path", BODIES)
async def test_in_a_batch(text, clock, tmp_path, path):
    bodies = {cause: BODIES[path] | fields for fields, cause in excesses(path)}
    async with storing(ScriptedWorker(text), tmp_path / "store") as client:
        if path == MESSAGES:
            entries = [{"custom_id": f"{i}", "params": b} for i, b in enumerate(bodies.values())]
            results = (await client.results(await client.submit(entries))).values()
        else:
            entries = [
                {"custom_id": f"{i}", "url": path, "body": b} for i, b in enumerate(bodies.values())
            ]
            batch = await client.submit_file("\n".join(map(json.dumps, entries)).encode(), path)
            batch = await client.wait(f"/v1/batches/{batch['id']}", lambda b: b["error_file_id"])
            results = await client.lines(batch["error_file_id"])
    by_id = {int(line["custom_id"]): json.dumps(line) for line in results}
    assert [cause in by_id[number] for number, cause in enumerate(bodies)] == [True] * len(bodies)


async def test_tools_count_together_and_so_does_what_references_stand_for(
    text, clock, tmp_path, monkeypatch
):
    namespace = {"type": "namespace", "name": "n", "description": "", **tools(RESPONSES, 4097)}
    found = [{"type": "tool_reference", "tool_name": "t0"}] * 11
    history = [
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": found}]}
    ]
    async with storing(ScriptedWorker(text, "x" * 1000), tmp_path / "store") as client:
        (item,) = (await client.respond("Hi"))["output"]
        monkeypatch.setattr(limits, "MAX_BODY_BYTES", 10_000)
        for path, fields, cause in [
            (CHAT, tools(CHAT, 17, SCHEMA_BYTES - 100), "over 4 MiB together"),
            (RESPONSES, {"tools": [namespace]}, "the most is 4,096"),
            (
                RESPONSES,
                {"input": [{"type": "item_reference", "id": item["id"]}] * 11},
                "references",
            ),
            (MESSAGES, tools(MESSAGES, 1, 1000) | {"messages": history}, "references"),
        ]:
            assert cause in refusal(await client.post(path, json=BODIES[path] | fields), path)


async def test_a_flood_of_values_is_refused_unparsed(text, clock, tmp_path, monkeypatch):
    body = {"x": [0] * limits.MAX_VALUES}
    encoded = {"json": msgspec.json.encode(body), "msgpack": msgspec.msgpack.encode(body)}
    async with storing(ScriptedWorker(text), tmp_path / "store") as client:
        for kind, data in encoded.items():
            with monkeypatch.context() as patch:
                patch.delattr(getattr(msgspec, kind), "decode")
                headers = {"content-type": f"application/{kind}"}
                reply = await client.post(CHAT, content=data, headers=headers)
            assert "the most is 4,194,304" in refusal(reply, CHAT)


async def test_no_huge_text_is_tokenized_whole(clock, tmp_path, monkeypatch):
    text = tiny_text_model(tmp_path, template="{{ extra }}{{ messages[-1].content }}")
    huge, lengths, encode = "word " * 10**6, [], Vocabulary.encode

    def spy(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(Vocabulary, "encode", spy)
    monkeypatch.delattr(SpecialTokenEscaper, "encode")  # which takes a conversation whole
    async with storing(ScriptedWorker(text), tmp_path / "store") as client:
        for path, body, limit in [
            ("/tokenize", {"prompt": huge}, 131072),
            (CHAT, {"messages": HELLO, "chat_template_kwargs": {"extra": huge}}, 32768),
        ]:
            said = refusal(await client.post(path, json=body), path)
            assert re.fullmatch(rf"prompt is too long: 500000\d tokens > {limit} maximum", said)
    assert max(lengths) < 10**5


@pytest.mark.parametrize(
    ("piece", "pause", "status", "seconds"),
    [(0, 1000, 408, 60), (1, 7, 408, 60), (8192, 2, 408, 120), (8192, 0.9, 200, 90)],
    ids=["silent", "a trickle", "half the rate", "slow but steady"],
)
async def test_the_time_to_send_a_body(text, clock, tmp_path, piece, pause, status, seconds):
    body = json.dumps(BODIES[MESSAGES]).encode().rjust(100 * 8192)

    async def send():
        head = b"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"
        await stream.send_all(head % len(body))
        for start in range(0, len(body), piece or len(body)):
            await trio.sleep(pause)
            await stream.send_all(body[start : start + piece])

    async with socket_host(ScriptedWorker(text), tmp_path) as host, trio.open_nursery() as nursery:
        stream = host.dial()
        nursery.start_soon(send)
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 %d" % status)
        assert seconds - 3 <= trio.current_time() <= seconds + 6  # a refusal waits 5 s for the rest
        nursery.cancel_scope.cancel()


async def test_a_head_that_trickles_in_is_cut_off(text, clock, tmp_path):
    async with socket_host(ScriptedWorker(text), tmp_path) as host:
        stream = host.dial()
        await stream.send_all(b"GET /health HTTP/1.1\r\nx: ")
        with pytest.raises(trio.BrokenResourceError):
            for _ in range(100):
                await trio.sleep(1)
                await stream.send_all(b"x")


async def test_one_keys_open_bodies_are_limited_and_anothers_are_not(text, monkeypatch):
    monkeypatch.setattr(capacity, "MAX_HELD_BYTES", 1500)
    body = BODIES[COMPLETIONS] | {"padding": "x" * 1000}
    worker = ScriptedWorker(text, Endless("x"), step_seconds=0.01)
    async with scripted_server(worker, api_keys={"a": "1", "b": "2"}) as server:

        async def ask(key):
            brief = body | {"max_tokens": 1}
            return await server.client.post(COMPLETIONS, json=brief, headers={"x-api-key": key})

        held = await post_and_hold(server.port, COMPLETIONS, body, "x-api-key: 1\r\n")
        await eventually(lambda: server.pipeline.jobs)
        refused = await ask("1")
        assert "open requests" in refusal(refused, COMPLETIONS, 429)
        assert refused.headers["retry-after"] and (await ask("2")).status_code == 200
        await held.aclose()
        await eventually(lambda: not server.pipeline.jobs)
        assert [(await ask("1")).status_code for _ in range(2)] == [200, 200]


async def test_a_keys_sockets_share_that_limit(text, clock, tmp_path, monkeypatch):
    monkeypatch.setattr(capacity, "MAX_HELD_BYTES", 1500)
    endless = request(1, COMPLETIONS, BODIES[COMPLETIONS], padding="x" * 1000)
    brief = request(1, COMPLETIONS, endless["body"], max_tokens=1)
    worker = ScriptedWorker(text, Endless("x"), step_seconds=1)
    async with socket_host(worker, tmp_path) as host, host.connect(MULTIPLEX) as client:
        async with host.connect(MULTIPLEX) as other:
            await other.send(endless)
            await eventually(lambda: host.pipeline.jobs)
            refused = await client.ask(brief)
            assert refused["status"] == 429 and "this key's" in refused["error"]["message"]
            assert refused["headers"] == {"retry-after": "2"}
        await eventually(lambda: host.serving == 1)
        assert [(await client.ask(brief))["type"] for _ in range(2)] == ["done", "done"]


@pytest.mark.parametrize("method", ["POST", "PUT", "GET"])
async def test_a_body_that_nobody_reads_is_not_held(text, clock, tmp_path, method):
    head = f"{method} /health HTTP/1.1\r\nhost: localhost\r\ncontent-length: {2**25}\r\n\r\n"
    async with socket_host(ScriptedWorker(text), tmp_path) as host:
        bodies = []
        host.app.before_request(lambda: bodies.append(current_request().body))
        stream = host.dial(trio.testing.lockstep_stream_pair)
        with trio.fail_after(1):
            await stream.send_all(head.encode() + bytes(2**22))
        await trio.sleep(1)
        assert [len(body._data) for body in bodies] == [0]
        await stream.aclose()


def test_the_manual_states_the_limits_as_they_are():
    settings, config = Settings(), hypercorn_config(socket.socket())
    socket.socket(fileno=int(config.bind[0].removeprefix("fd://"))).close()
    (image_bytes,) = {downloads.MAX_HELD_BYTES, SchedulerLimits().max_image_bytes}
    actual = {
        "A body, a socket's message or a batch's line": mebibytes(limits.MAX_BODY_BYTES),
        "An upload or a message batch": mebibytes(http_request.MAX_UPLOAD_BYTES),
        "JSON depth": f"{limits.MAX_DEPTH} levels",
        "Values in a body": f"{limits.MAX_VALUES:,}",
        "Messages or input items": f"{limits.MAX_MESSAGES:,}",
        "Tools": f"{limits.MAX_TOOLS:,}",
        "One schema or grammar": f"{limits.MAX_SCHEMA_BYTES // 1024} KiB",
        "All of a request's schemas": mebibytes(limits.MAX_ALL_SCHEMAS_BYTES),
        "What tool and item references stand for": mebibytes(limits.MAX_BODY_BYTES),
        "The stored items that `previous_response_id` brings": mebibytes(responses.MAX_CHAIN_BYTES),
        "A key's unfinished background responses": f"{response_queue.MAX_LIVE:,}",
        "Messages that a key's sockets are still sending": mebibytes(capacity.MAX_HELD_BYTES),
        "Responses that a key's sockets remember": mebibytes(
            socket_limits.MAX_CACHED_BYTES_PER_KEY
        ),
        "`n`": f"{limits.MAX_N}",
        "Prompts times `n`": f"{limits.MAX_CHOICES:,}",
        "Texts to embed, or documents to rerank": f"{limits.MAX_POOLING_INPUTS:,}",
        "Stop strings": f"{limits.MAX_STOPS}, of {limits.MAX_STOP_LENGTH:,} characters",
        "Logprobs for a token": f"{limits.MAX_LOGPROBS}",
        "Images": f"{picture.MAX_IMAGES}, of {mebibytes(picture.MAX_BYTES)}",
        "All requests' downloaded images, and likewise their tiles": f"{image_bytes // 2**30} GiB",
        "An image's pixels": f"{decoding.MAX_PIXELS:,}",
        "Compiling a request's schemas and grammars": f"{limits.MAX_GRAMMAR_SECONDS} CPU-seconds "
        f"and {mebibytes(limits.MAX_GRAMMAR_MEMORY)}",
        "One run of a chat template": f"{limits.MAX_TEMPLATE_SECONDS} CPU-seconds",
        "Reading one PDF": f"{limits.MAX_PDF_SECONDS} CPU-seconds and "
        f"{mebibytes(limits.MAX_PDF_MEMORY)}",
        "A request's PDFs": f"{limits.MAX_PDF_CHARACTERS:,} characters; none is begun after "
        f"{limits.MAX_PDF_SECONDS} CPU-seconds",
        "PDFs being read": f"{limits.MAX_PDFS_RUNNING} at once, and "
        f"{limits.MAX_PDFS_WAITING} waiting",
        "Text for `/tokenize`": f"{counting_limit(1):,} tokens, or the context if longer",
        "Time to send the headers": f"{config.keep_alive_timeout} s",
        "Time to send a body": f"{http_request.BODY_TIMEOUT_SECONDS:g} s of silence, "
        f"or as far behind {http_request.MIN_BODY_RATE // 1024} KiB a second",
        "Replies in the queue": f"{settings.max_waiting:,} (`--max-waiting`)",
        "Bodies of a key's open requests, sockets' included": mebibytes(capacity.MAX_HELD_BYTES),
        "Idle connections": f"{capacity.MAX_IDLE:,}, for {config.keep_alive_timeout} s each",
        "Busy connections": f"{capacity.max_busy_connections(2**16):,}, given 65,536 "
        "[open files](#connections)",
        "A key's sockets": f"{settings.max_sockets:,} (`--max-sockets`)",
        "Open requests on a socket": f"{socket_limits.MAX_REQUESTS}, of "
        f"{mebibytes(socket_limits.MAX_REQUEST_BYTES)} together",
    }
    manual = (Path(__file__).parents[3] / "docs/reference/limits.md").read_text("utf-8")
    tables = manual.split("| Limit | Value | Past it |\n|---|---|---|\n")[1:]
    rows = [row for table in tables for row in table.partition("\n\n")[0].splitlines()]
    assert dict(row[2:].split(" | ")[:2] for row in rows) == actual
