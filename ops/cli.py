"""The `tercet` command, and the ways in which any of its commands ends.

Whatever is slow to import is imported inside `cli`, where Ctrl-C is taken quietly.
"""

import errno
import io
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from tercet.model.errors import StartupError, first_cause
from tercet.ops.foreign_flags import explain_foreign_flags
from tercet.ops.visible import visible

if TYPE_CHECKING:
    from cyclopts import App

# A command is imported only once it is chosen, so its summary and description are here.
_COMMANDS = {
    "serve": (
        "tercet.ops.serve:serve",
        "Serve a model, or stand in front of another engine.",
        "For example,\n"
        "  tercet serve                               the default model\n"
        "  tercet serve model.gguf --kv-disk 10GiB    a file, with its cache on disk\n"
        "  tercet serve OWNER/NAME:Q4_K_M             a GGUF file on Hugging Face\n"
        "  tercet serve --host 0.0.0.0 --api-key KEY  for other machines too\n"
        "  tercet serve --upstream http://HOST/v1     in front of another engine\n"
        "  tercet serve --config tercet.toml          several models\n\n"
        "Each option is also a TERCET_* variable, and a key of the --config file.",
    ),
    "launch": (
        "tercet.ops.launch.command:launch",
        "Start Claude Code, Codex, OpenCode or aider.",
        "It uses the running server, or one that is started for it.",
    ),
    "models": (
        "tercet.ops.models.command:app",
        "List, download or delete models, or ask whether one fits.",
        "Downloads go to the cache that all Hugging Face tools share.",
    ),
    "console": (
        "tercet.ops.console.command:app",
        "Watch and steer a running server.",
        "With no command, on the full screen.",
    ),
    "batch": (
        "tercet.ops.batch.command:batch",
        "Run a JSONL file of requests.",
        "Run it again to do only what is missing, failed or edited.",
    ),
    "bench": (
        "tercet.ops.bench.command:bench",
        "Measure one server, or compare two.",
        "It times any OpenAI-compatible server on agents' workloads.",
    ),
    "chat": (
        "tercet.ops.chat.command:chat",
        "Chat with the served model.",
        "Input from a pipe or a file is one message, and ends the chat.",
    ),
}


def create_cli() -> "App":
    from importlib.metadata import version

    from cyclopts import App

    app = App(
        name="tercet",
        help="An LLM inference server for coding agents and the OpenAI and Anthropic SDKs.",
        version=version("tercet"),
        help_format="plaintext",
    )
    for name, (target, summary, more) in _COMMANDS.items():
        app.command(target, name=name, help=f"{summary}\n\n{more}")
    return app


def cli() -> None:
    _prepare_streams()
    try:
        try:
            _refuse_foreign_flags(sys.argv[1:])
            create_cli()(_commands_first(sys.argv[1:]))
        finally:
            sys.stdout.flush()  # at exit, Python itself would report a failure
    except BaseException as failure:
        match first_cause(failure):
            case StartupError() as error:
                sys.exit(f"tercet: {visible(str(error))}")
            case KeyboardInterrupt():
                sys.exit(128 + signal.SIGINT)
            # As under `| head`. Rich turns the error into an exit of its own.
            case BrokenPipeError() | SystemExit(__context__=BrokenPipeError()):
                _discard(sys.stdout.fileno(), sys.stderr.fileno())
                sys.exit(128 + signal.SIGPIPE)
            case OSError(errno=errno.ENOSPC | errno.EDQUOT, filename=None) as error:
                _discard(sys.stdout.fileno())
                sys.exit(f"tercet: Can't write the output: {error.strerror}.")
        raise


def _refuse_foreign_flags(words: list[str]) -> None:
    """This comes before parsing, which would take `-hf` for `-h` and stop at the first flag."""
    if words[:1] == ["serve"] and (explanations := explain_foreign_flags(words)):
        print(*(f"tercet: {each}" for each in explanations), sep="\n", file=sys.stderr)
        sys.exit(2)


def _commands_first(words: list[str]) -> list[str]:
    """Move the subcommand ahead of the options: cyclopts misses it in `console --server 80 why`."""
    if words[:1] != ["console"]:
        return words
    at = 1
    while at < len(words) and words[at].startswith("--"):
        at += 2 if words[at] in ("--server", "--console-dir") else 1
    return ["console", *words[at : at + 1], *words[1:at], *words[at + 1 :]]


def _prepare_streams() -> None:
    """A stream that was closed is empty, and a character that its encoding lacks is escaped."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode, encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")


def _discard(*descriptors: int) -> None:
    """Point descriptors at the null device, or their buffered output would fail again at exit."""
    for descriptor in descriptors:
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
