"""What the first release captured and printed. Its files in tests/data must never change."""

import json
import re
import shutil
from pathlib import Path

import msgspec
import pytest

from tercet.actors.trace import Mark
from tercet.ops.console import protocol as ask
from tercet.ops.console import views
from tests.support.consoles import CALL, CHAT_TOOLS, chat, watched
from tests.support.scripted import ScriptedWorker

ROOT = Path(__file__).parents[3]
CAPTURE = ROOT / "tests/data/capture-v1"
FILES = sorted(CAPTURE.iterdir())
PRINTED = json.loads((ROOT / "tests/data/console-v1.json").read_text())
SHAPES = {
    "servers": list[views.ServerInfo],
    "pipeline": views.Overview,
    "requests": list[views.Row],
    "show": views.Record,
    "why": views.CacheMiss,
    "tasks": views.Task,
    "tap": views.TapResult,
    "flush": views.TextResult,
}
MARKS = {"arrived", "tokenized", "queued", "started", "first token"}
MARKS |= {"aborted", "retired", "released", "closed"}


def leaves(value, path=()):
    """Each value that is not `null`, with the way to it."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {leaf for key, item in items for leaf in leaves(item, (*path, key))}
    return set() if value is None else {(path, value)}


async def test_a_capture_of_the_first_release_opens(text, clock, tmp_path):
    shutil.copytree(CAPTURE, tmp_path / "capture")
    async with watched(ScriptedWorker(text), console_capture=tmp_path / "capture") as server:
        assert len(await server.ask(ask.ListRequests())) == len(FILES) > 0
        for path in FILES:
            stored = json.loads(path.read_bytes())
            assert stored.pop("version") == 1
            assert leaves(stored) <= leaves(await server.ask(ask.Inspect(stored["request"]["id"])))


async def test_what_is_captured_today_has_the_same_fields(coder, clock, tmp_path):
    async with watched(ScriptedWorker(coder, CALL.format("a")), console_capture=tmp_path) as server:
        await server.post("/v1/chat/completions", chat("Go", tools=CHAT_TOOLS))
    (today,) = (json.loads(path.read_bytes()) for path in tmp_path.iterdir())
    first = json.loads(FILES[0].read_bytes())
    assert today["version"] == 1
    assert {path for path, _ in leaves(first)} <= {path for path, _ in leaves(today)}


@pytest.mark.parametrize(
    ("old", "new"), [(b'"version":1', b'"version":2'), (b'"preview":"', b'"preview":"\xff')]
)
async def test_a_later_or_damaged_file_is_passed_over(text, clock, tmp_path, caplog, old, new):
    (tmp_path / FILES[0].name).write_bytes(FILES[0].read_bytes().replace(old, new))
    async with watched(ScriptedWorker(text), console_capture=tmp_path) as server:
        assert await server.ask(ask.ListRequests()) == []
    assert "damaged, or of a later release" in caplog.text
    assert (tmp_path / FILES[0].name).exists()


@pytest.mark.parametrize("command", SHAPES)
def test_json_keeps_its_fields(command):
    today = msgspec.json.encode(msgspec.convert(PRINTED[command], SHAPES[command]))
    assert leaves(PRINTED[command]) <= leaves(json.loads(today))


def test_a_timeline_keeps_its_marks():
    assert {mark.value for mark in Mark} >= MARKS


def test_the_manual_names_every_field_and_mark():
    section = (
        (ROOT / "docs/reference/console.md")
        .read_text()
        .partition("\n## JSON")[2]
        .partition("\n## ")[0]
    )
    fields = {f for kind in vars(views).values() for f in getattr(kind, "__struct_fields__", ())}
    assert (fields | {mark.value for mark in Mark}) - set(re.findall("`(.*?)`", section)) == set()
