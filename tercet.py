"""Tercet's one public module: `tercet:app` for hypercorn, and `python -m tercet`."""

import sys
from pathlib import Path
from typing import Any

# hypercorn and `python -m` search the working directory first, and it may have its own `model`.
if Path.cwd() != Path(__file__).resolve().parent:
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path.cwd()]


async def app(scope: Any, receive: Any, send: Any) -> None:
    """The ASGI application. It takes its settings from TERCET_* variables."""
    from ops.under_hypercorn import the_app

    await the_app()(scope, receive, send)


def main() -> None:
    from ops.cli import cli

    cli()


if __name__ == "__main__":
    main()
