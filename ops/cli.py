"""The `tercet` command."""

import inspect
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any, Literal, get_origin

from cyclopts import App, Parameter

from model.errors import StartupError
from ops.settings import Settings, load_settings


def serve(model: str | None = None, /, **flags: Any) -> None:
    """Serve a model. Each option is also a TERCET_* variable, and a key of the --config file."""
    from ops.startup import run_server

    run_server(load_settings(**flags, **({} if model is None else {"model": model})))


def _with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command one flag for each setting. Values stay text: `Settings` checks them."""
    parameters = []
    for name, field in Settings.model_fields.items():
        is_plain = field.annotation is bool or get_origin(field.annotation) is Literal
        shown = isinstance(field.default, str | int | float)
        details = Parameter(help=field.description, show_default=shown)
        kind = (
            inspect.Parameter.POSITIONAL_ONLY if name == "model" else inspect.Parameter.KEYWORD_ONLY
        )
        annotation = Annotated[field.annotation if is_plain else str | None, details]  # type: ignore[valid-type]
        default = field.default if is_plain else str(field.default) if shown else None
        parameters.append(inspect.Parameter(name, kind, default=default, annotation=annotation))
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def create_cli() -> App:
    app = App(
        name="tercet",
        help="An LLM inference server for coding agents and the OpenAI and Anthropic SDKs.",
        version=version("tercet"),
        help_format="plaintext",
    )
    app.command(_with_settings(serve))
    app.command("ops.launch.command:launch", name="launch", help="Start Claude Code or Codex.")
    app.command("ops.console.command:app", name="console", help="Watch and steer a running server.")
    app.command("ops.batch.command:batch", name="batch", help="Run a JSONL file of requests.")
    app.command("ops.bench.command:bench", name="bench", help="Measure one server, or compare two.")
    app.command("ops.chat.command:chat", name="chat", help="Chat with the served model.")
    return app


def cli() -> None:
    try:
        create_cli()()
    except StartupError as error:
        sys.exit(f"tercet: {error}")
