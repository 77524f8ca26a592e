"""The manual's links lead somewhere, and its examples work."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tercet.ops import cli
from tercet.ops.foreign_flags import explain_foreign_flags
from tercet.ops.model_settings import check_engine_settings, model_settings
from tercet.ops.settings import load_settings
from tests.support.harness import scripted_server_thread, tiny_text_model
from tests.support.programs import require
from tests.support.scripted import ScriptedWorker

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
ADDRESS = "127.0.0.1:8000"


def prose(page):
    return CODE.sub("", page.read_text("utf-8"))


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    for path, _, anchor in (each.partition("#") for each in targets if "://" not in each):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def examples(language, containing=""):
    return [
        pytest.param(code, id=page.stem)
        for page in PAGES
        for kind, code in CODE.findall(page.read_text("utf-8"))
        if kind == language and containing in code
    ]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    worker = ScriptedWorker(tiny_text_model(tmp_path_factory.mktemp("text")), "Scripted.")
    with scripted_server_thread(worker) as server:
        yield f"127.0.0.1:{server.port}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no #{anchor}"


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) - {target for target, _ in links(PAGES[0])} == set()


def test_the_files_that_the_manual_and_the_code_name_exist():
    packages = ("actors", "benchmarks", "model", "ops", "wire")
    sources = [path for name in packages for path in (ROOT / name).rglob("*.py")]
    named = {
        m for path in sources for m in re.findall(r"docs/[\w/-]+\.md", path.read_text("utf-8"))
    }
    pattern = rf"`((?:{'|'.join(packages)}|tests)/[\w/.]+\.py)`"
    named |= {name for page in PAGES for name in re.findall(pattern, prose(page))}
    assert [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("script", examples("sh", "tercet "))
def test_every_command_line_can_be_read(script):
    for line in re.findall(r"(?:^|\| |=\S+ )tercet ([^#&>\n]+)", script.replace("\\\n", ""), re.M):
        words = shlex.split(line)
        cli.create_cli().parse_args(words, exit_on_error=False)
        assert words[0] != "serve" or explain_foreign_flags(words) == []


@pytest.mark.parametrize("text", examples("toml"))
def test_every_settings_file_can_be_read(tmp_path, text):
    (file := tmp_path / "tercet.toml").write_text(text)
    settings = load_settings(config=file)
    check_engine_settings(settings)
    if settings.models:
        assert len(model_settings(settings)) == text.count("[models.")
    assert settings.model_fields_set > {"config"}


@pytest.mark.parametrize("program", examples("python", ADDRESS))
def test_every_python_example_gets_its_reply(address, tmp_path, monkeypatch, capsys, program):
    (batch,) = (each.values[0] for each in examples("sh", "questions.jsonl"))
    (tmp_path / "chats.jsonl").write_text(batch.splitlines()[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exec(program.replace(ADDRESS, address), {})
    assert re.search("Scripted|succeeded", capsys.readouterr().out)


@pytest.mark.parametrize(
    "script",
    examples("sh", f"{ADDRESS}/v1/chat") + examples("sh", f"{ADDRESS}/v1/models"),
)
def test_the_curl_examples_get_their_replies(address, script):
    require("curl")
    assert '"object":' in run(script.replace(ADDRESS, address), address, ROOT)


def test_the_example_of_a_batch_runs(address, tmp_path):
    (batch,) = (each.values[0] for each in examples("sh", "questions.jsonl"))
    run(batch, address, tmp_path)
    assert (tmp_path / "questions.results.jsonl").read_text().count("Scripted.") == 2


def run(script, address, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "TERCET_URL": f"http://{address}", "no_proxy": "127.0.0.1"}
    return subprocess.check_output(["bash", "-ec", script], cwd=folder, env=env, text=True)
