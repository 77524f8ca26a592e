"""What all commands share: their flags are documented, and none ends in a traceback."""

import errno
import io
import os
import re
import sys
from pathlib import Path

import pytest
from cyclopts import App
from rich.console import Console

from tercet.model.errors import StartupError
from tercet.ops import cli
from tercet.ops.console.command import app as console
from tercet.ops.console.oneshot import Options
from tercet.ops.foreign_flags import POINTERS, explain_foreign_flags
from tercet.ops.settings import Settings
from tests.support import generated_docs

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {"launch": "launch", "batch": "batches", "bench": "bench", "chat": "websocket"}


def help_of(*command):
    screen = Console(file=io.StringIO(), width=300)
    cli.create_cli()([*command, "--help"], console=screen, result_action="return_value")
    return screen.file.getvalue()


@pytest.mark.parametrize("name", PAGES)
def test_each_flag_is_in_its_page(name):
    flags = set(re.findall(r"--[a-z][\w-]*", help_of(name)))
    assert "--url" in flags
    assert (
        flags - set(re.findall(r"--[\w-]+", (DOCS / f"reference/{PAGES[name]}.md").read_text()))
        == set()
    )


def test_each_command_and_flag_of_the_console_is_in_its_page():
    page = (DOCS / "reference/console.md").read_text()
    for name in (name for name in console if not name.startswith("-")):
        assert re.search(f"`{name}[ `]", page), name
        flags = set(re.findall(r"--[a-z][\w-]*", help_of("console", name)))
        assert {"--json"} <= flags <= set(re.findall(r"--[\w-]+", page))


def test_serves_help_begins_with_examples_and_the_common_options():
    text = help_of("serve")
    order = ["\n  tercet serve model.gguf", "Common", "--context-length", "Access", "--api-keys"]
    places = [text.index(each) for each in order]
    assert places == sorted(places)
    assert all(name.replace("_", "-") in text.lower() for name in Settings.model_fields)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("-hf a/b -c 4096 -ngl 99", ["OWNER/NAME:Q4_K_M", "--context-length", "--device"]),
        ("a/b --max-model-len=4096 --port 1", ["vLLM's flag. Use `--context-length`"]),
    ],
)
def test_other_servers_flags_get_pointers_to_ours(monkeypatch, capsys, line, advice):
    monkeypatch.setattr(sys, "argv", ["tercet", "serve", *line.split()])
    with pytest.raises(SystemExit, match="2"):
        cli.cli()
    lines = capsys.readouterr().err.splitlines()
    assert all(wanted in line for wanted, line in zip(advice, lines, strict=True))


def test_pointers_hide_no_flag_of_ours_and_name_only_ours():
    ours = {f"--{name.replace('_', '-')}" for name in Settings.model_fields} - {"--model"}
    assert explain_foreign_flags([*ours, "-h", "--command", "llama-server -m a", "--", "-c"]) == []
    assert {flag for each in POINTERS for flag in re.findall(r"--[\w-]+", each.advice)} <= ours


@pytest.mark.parametrize("name", generated_docs.PARTS)
def test_the_generated_tables_are_current(name):
    is_current = (DOCS / name).read_text() == generated_docs.regenerated(name)
    assert is_current, "run `python -m tests.support.generated_docs`"


@pytest.fixture
def ending(monkeypatch):
    """How the process would end, if a command did this with `stdout`."""

    def end(command, stdout):
        app = App(default_command=command)
        with stdout, Path(os.devnull).open("w") as stderr, monkeypatch.context() as patch:
            patch.setattr(cli, "create_cli", lambda: lambda _: app([]))
            patch.setattr(sys, "stdout", stdout)
            patch.setattr(sys, "stderr", stderr)
            with pytest.raises(SystemExit) as raised:
                cli.cli()
            stdout.flush()  # as Python does at exit
        return raised.value.code

    return end


@pytest.mark.parametrize(
    ("failure", "code"),
    [
        (StartupError("No \x1b[2Jluck."), r"tercet: No \x1b[2Jluck."),
        (ExceptionGroup("", [StartupError("No luck.")]), "tercet: No luck."),
        (BaseExceptionGroup("", [KeyboardInterrupt()]), 130),
        (ExceptionGroup("", [BrokenPipeError()]), 141),
        (SystemExit(3), 3),
    ],
)
def test_a_failure_has_its_status(ending, tmp_path, failure, code):
    def fail():
        raise failure

    assert ending(fail, (tmp_path / "out").open("w")) == code


def test_a_fault_of_ours_keeps_its_traceback(ending, tmp_path):
    def fail():
        raise OSError(errno.EIO, "broken")

    with pytest.raises(OSError, match="broken"):
        ending(fail, (tmp_path / "out").open("w"))


@pytest.mark.parametrize("say", [lambda: print("x"), lambda: Console().print("x")])
def test_output_that_has_nowhere_to_go(ending, say):
    reader, writer = os.pipe()
    os.close(reader)
    assert ending(say, os.fdopen(writer, "w")) == 141
    assert "No space left" in ending(say, Path("/dev/full").open("w"))  # noqa: SIM115


def test_a_character_that_the_terminal_lacks_is_spelt_out(ending, tmp_path):
    assert ending(lambda: print("é漢"), (tmp_path / "out").open("w", encoding="latin-1")) == 0
    assert (tmp_path / "out").read_bytes() == b"\xe9\\u6f22\n"


@pytest.mark.parametrize(
    "line",
    [
        "why abc --server 80 --json --console-dir why",
        "--server 80 --json --console-dir why why abc",
        "--json --server=80 why --console-dir why -- abc",
    ],
)
def test_the_consoles_options_may_come_before_its_command(monkeypatch, line):
    seen = []
    monkeypatch.setattr(Options, "attach", lambda options, _: sys.exit(seen.append(options)))
    monkeypatch.setattr(sys, "argv", ["tercet", "console", *line.split()])
    with pytest.raises(SystemExit):
        cli.cli()
    assert seen == [Options(server="80", console_dir=Path("why"), json=True)]
