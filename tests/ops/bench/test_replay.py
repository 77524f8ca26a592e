"""`tercet bench --replay`, from a real server's capture to real servers on loopback."""

import json
from types import SimpleNamespace

import pytest
import trio

from tercet.model.errors import StartupError
from tercet.ops.bench.command import bench
from tercet.ops.bench.replay import RecordedRequest, least_possible, replay
from tests.support.harness import scripted_server, scripted_server_thread, tiny_text_model
from tests.support.scripted import ScriptedWorker

ROUTES = {"chat/completions": "messages", "responses": "input", "messages": "messages"}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return tiny_text_model(tmp_path_factory.mktemp("text"))


async def record(worker, folder):
    """A conversation in each dialect, taking turns, and two requests that can't be replayed."""
    async with (
        scripted_server(worker, console=False, console_capture=folder) as server,
        server.service.console.opened(),
    ):
        for turns in (1, 3, 5):
            for route, field in ROUTES.items():
                roles = ("user", "assistant", "user", "assistant", "user")[:turns]
                messages = [{"role": role, "content": route[0] * 100} for role in roles]
                body = {"model": "any", field: messages, "max_tokens": 2000, "stream": True}
                if route == "messages" and turns > 1:  # as Claude Code sends it
                    body["thinking"] = {"type": "enabled", "budget_tokens": 1999}
                (await server.client.post(f"/v1/{route}", json=body)).raise_for_status()
        await server.client.post("/v1/completions", json={"prompt": "Hi"})
        await server.client.post("/v1/messages", content="not JSON")


def test_a_roomy_cache_computes_the_least_possible_and_a_small_one_more(text, tmp_path, capsys):
    trio.run(record, ScriptedWorker(text), tmp_path)
    roomy, small = ScriptedWorker(text), ScriptedWorker(text, num_blocks=75)
    with scripted_server_thread(roomy) as first, scripted_server_thread(small) as second:
        bench(first.url, second.url, replay=tmp_path, json=True)
    shown = capsys.readouterr()
    ours, peers = json.loads(shown.out)
    assert (ours["requests"], ours["computed_tokens"]) == (9, roomy.computed_tokens)
    assert ours["least_tokens"] == pytest.approx(ours["computed_tokens"], rel=0.03)
    assert peers["least_tokens"] == ours["least_tokens"]
    assert peers["computed_tokens"] == small.computed_tokens > 1.4 * ours["computed_tokens"]
    assert "2 recorded requests" in shown.err


async def test_reasoning_that_has_only_a_summary_is_sent_with_content_too():
    sent = []

    async def prompt_usage(route, body):
        sent.extend(body["input"])
        return 10, 0

    summary = [{"type": "summary_text", "text": text} for text in ("First.", "Second.")]
    thought, question = {"type": "reasoning", "summary": summary}, {"role": "user", "content": "?"}
    server = SimpleNamespace(url="url", model="any", prompt_usage=prompt_usage)
    await replay(server, [RecordedRequest("responses", {"input": [thought, question]}, "prompt")])
    content = [{"type": "reasoning_text", "text": "First.\n\nSecond."}]
    assert sent == [{**thought, "content": content}, question]


def test_the_least_possible_counts_each_prefix_once():
    prompts = ["aaaa", "bbbb", "aaaacccc", "aadd", "aaaacccc"]
    assert least_possible(prompts, [2 * len(each) for each in prompts]) == 8 + 8 + 8 + 4 + 1


@pytest.mark.parametrize(
    ("file", "options", "cause"),
    [
        (None, {}, "Can't read the capture"),
        ("notes.txt", {}, "no conversation to replay"),
        (f"tercet-{1:019}-req_1.json", {}, r"Can't read .*req_1\.json"),
        ("notes.txt", {"workload": ["decode"]}, "--replay can't be combined"),
    ],
)
def test_a_bad_recording_is_named_before_any_request(tmp_path, file, options, cause):
    if file:
        (tmp_path / "capture").mkdir()
        (tmp_path / "capture" / file).write_text('{"request": {"id')
    with pytest.raises(StartupError, match=cause):
        bench("http://127.0.0.1:19599", replay=tmp_path / "capture", **options)
