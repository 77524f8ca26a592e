"""The `tercet bench` command. Results go to stdout, and progress to stderr."""

import sys
from pathlib import Path
from typing import Annotated

import httpx
import msgspec
import trio
from cyclopts import Parameter, validators
from rich.console import Console

from model.errors import first_cause
from ops.bench.chart import chart as draw_chart
from ops.bench.client import BenchError, Server
from ops.bench.report import Comparison, Run, Subject, compare, table
from ops.bench.rounds import Session
from ops.bench.workloads import WORKLOADS, WorkloadName

Positive = Annotated[int, Parameter(validator=validators.Number(gt=0))]
Workloads = Annotated[list[WorkloadName] | None, Parameter(consume_multiple=True, negative=())]


def bench(
    url: str = "http://127.0.0.1:8000",
    peer: str | None = None,
    *,
    workload: Workloads = None,
    rounds: Positive = 3,
    long_prompt: Positive = 4000,
    model: str | None = None,
    peer_model: str | None = None,
    api_key: Annotated[str | None, Parameter(env_var="TERCET_API_KEY")] = None,
    peer_api_key: str | None = None,
    json: Annotated[bool, Parameter(negative=())] = False,
    record: Path | None = None,
    chart: Path | None = None,
) -> None:
    """Time an OpenAI-compatible server on agents' workloads, alone or in turn with a peer.

    Args:
        url: The server to time.
        peer: A second server, to compare it with.
        workload: The workloads to run. All of them, if none is named.
        rounds: How often each workload runs on each server.
        long_prompt: Tokens in the long prompts of deep, prefill, barge and hangup.
        model: The model to ask the server for. By default, the first that it lists.
        peer_model: The same for the peer.
        api_key: The server's key.
        peer_api_key: The peer's key.
        json: Print every round's figures as JSON, instead of a table.
        record: A JSON file that gathers runs, so that each workload can have its own peer settings.
        chart: An SVG file in which to draw the ratios.
    """
    if chart and peer is None:
        raise SystemExit("tercet bench: --chart draws ratios, so it needs a peer.")
    earlier = _read_record(record, servers=1 if peer is None else 2)
    # A connection for each request, and no proxy: neither server gets a different path.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    http = httpx.AsyncClient(limits=limits, timeout=httpx.Timeout(900, connect=10), trust_env=False)
    servers = [Server(http, url, model, api_key)]
    if peer is not None:
        servers.append(Server(http, peer, peer_model, peer_api_key))
    comparisons: list[Comparison] = []

    async def run() -> None:
        async with http:
            session = await Session.open(servers, long_prompt)
            for name in dict.fromkeys(workload or WORKLOADS):
                comparisons.append(await _measure(session, name, rounds))

    try:
        trio.run(run)
    except* BenchError as errors:
        raise SystemExit(f"tercet bench: {first_cause(errors)}") from None
    except* KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        if comparisons:  # a run takes many minutes, so whatever did finish is shown
            whole = Run([Subject(s.url, s.model) for s in servers], comparisons).after(earlier)
            if json:
                print(_as_json(whole))
            else:
                _print_table(whole)
            if record:
                _write(record, _as_json(whole))
            if chart:
                title = f"{servers[0].model}: how many times ahead of the peer"
                _write(chart, draw_chart(title, whole.workloads))


async def _measure(session: Session, name: WorkloadName, count: int) -> Comparison:
    rounds = []
    for number in range(count):
        rounds.append(await session.round(name, number))
        latest = compare(name, rounds[-1:])
        figures = " against ".join(map(str, latest.figures))
        print(f"{name}, round {number + 1} of {count}: {figures} {latest.unit}", file=sys.stderr)
    return compare(name, rounds)


def _read_record(path: Path | None, servers: int) -> Run:
    if path is None or not path.exists():
        return Run([], [])
    try:
        earlier = msgspec.json.decode(path.read_bytes(), type=Run)
    except (OSError, msgspec.DecodeError) as error:
        raise SystemExit(f"tercet bench: {path} is not a record of ours ({error}).") from None
    if len(earlier.servers) != servers:
        raise SystemExit(f"tercet bench: {path} is of another number of servers.")
    return earlier


def _as_json(run: Run) -> str:
    return msgspec.json.format(msgspec.json.encode(run)).decode()


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise SystemExit(f"tercet bench: can't write {path}: {error.strerror}.") from None


def _print_table(run: Run) -> None:
    servers, comparisons = run.servers, run.workloads
    for role, server in zip(("Server", "Peer"), servers, strict=False):
        print(f"{role}: {server.url}, {server.model!r}")
    Console(width=200).print(table(comparisons))
    if len(servers) == 2:
        print("Medians, with the range over rounds. A ratio above 1 puts the server ahead.")
    for comparison in comparisons:
        for caveat in comparison.caveats:
            print(f"Caveat for {comparison.workload}, {caveat}.")
