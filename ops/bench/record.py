"""A run as `--json` prints it and `--record` stores it, as docs/reference/bench.md states.

Every later release must read these files. So a field may be added, with a default, and none may be
renamed, removed or given another meaning without a new `VERSION` and a reader for the old one.
"""

import json
import os
import tempfile
from pathlib import Path
from typing import Annotated, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from tercet.ops.bench.client import BenchError
from tercet.ops.bench.workloads import WORKLOADS, WorkloadName

VERSION = 1

Value = Annotated[float, Meta(gt=0)]


class Figure(Struct, frozen=True):
    median: Value
    rounds: Annotated[list[Value], Meta(min_length=1)]


class Comparison(Struct, frozen=True):
    workload: WorkloadName
    unit: str
    figures: list[Figure]  # the server's, then the peer's
    prompt_tokens: list[int]  # likewise
    ratio: Figure | None  # of each round's pair; above 1, the server is ahead of the peer
    caveats: list[str]


class ServerRecord(Struct, frozen=True):
    url: str
    model: str | None


class Run(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    servers: list[ServerRecord]
    workloads: list[Comparison]

    @property
    def models(self) -> list[str | None]:
        return [server.model for server in self.servers]

    def with_row(self, new: Comparison) -> Self:
        """It replaces any earlier row of the same workload."""
        rows = {row.workload: row for row in (*self.workloads, new)}
        return replace(self, workloads=[rows[name] for name in WORKLOADS if name in rows])

    def as_json(self) -> str:
        return json.dumps(msgspec.to_builtins(self), indent=2) + "\n"


class _Head(Struct):
    version: int


def read_record(path: Path) -> Run | None:
    """`None` if nothing has been recorded there."""
    try:
        if not path.exists() or not (data := path.read_bytes()).strip():
            return None
        document = json.loads(data)  # in any encoding that a shell's `>` writes
        if msgspec.convert(document, _Head).version > VERSION:
            raise BenchError(f"{path} was written by a later release of Tercet; name another file.")
        return msgspec.convert(document, Run)
    except OSError as error:
        raise BenchError(f"Can't read {path}: {error.strerror}.") from None
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise BenchError(f"{path} is not a record of `tercet bench` ({error}).") from None


def check_writable(path: Path) -> None:
    """To be found out before the minutes that a run takes, and not after them."""
    try:
        if path.exists() and not path.is_file():
            raise BenchError(f"Can't write {path}: it is not a regular file.")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise BenchError(f"Can't write {path}: {error.strerror}.") from None


def replace_file(path: Path, text: str) -> None:
    """Whole or not at all, since it may hold earlier runs."""
    target = path.resolve()
    temporary = target.with_name(f".tercet-{os.getpid()}.tmp")
    try:
        temporary.write_text(text, encoding="utf-8")
        temporary.replace(target)
    except OSError as error:
        raise BenchError(f"Can't write {path}: {error.strerror}.") from None
    finally:
        temporary.unlink(missing_ok=True)
