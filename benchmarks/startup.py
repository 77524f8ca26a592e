"""How long `tercet serve MODEL` takes to be ready, and the memory that its processes take.

    python -m benchmarks.startup MODEL [llama-server -m q8_0.gguf ...]

The first start has an empty cache folder and quantizes the weights; the second maps them. A peer's
command is given `--port`, and is ready when its /health is. Memory is the resident set.
"""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from benchmarks.server import Running, running

PROMPT_TOKENS = 2000
_POLL_SECONDS = 0.05


def measure(label: str, start: AbstractContextManager[Running]) -> None:
    with start as server, server.client() as client:
        print(f"{label}: ready in {server.seconds_to_start:.1f} s")
        report(server, "idle")
        body = {"model": "any", "prompt": list(range(100, 100 + PROMPT_TOKENS)), "max_tokens": 16}
        client.post("/v1/completions", json=body).raise_for_status()
        report(server, f"after a prompt of {PROMPT_TOKENS:,} tokens")


def report(server: Running, when: str) -> None:
    worker = sum(child.memory_info().rss for child in server.process.children(recursive=True))
    print(f"  {when}: server {server.megabytes():,.0f} MB, worker {worker / 1e6:,.0f} MB")


@contextmanager
def running_peer(command: list[str]) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, began = f"http://127.0.0.1:{port}", time.perf_counter()
    quiet = subprocess.DEVNULL
    with psutil.Popen([*command, "--port", str(port)], stdout=quiet, stderr=quiet) as child:
        try:
            with httpx.Client(base_url=url, trust_env=False) as client:
                while not _is_healthy(client):
                    if child.poll() is not None:
                        sys.exit(f"The peer exited with status {child.returncode}.")
                    time.sleep(_POLL_SECONDS)
            yield Running(url, child, Path(), time.perf_counter() - began)
        finally:
            with suppress(psutil.NoSuchProcess):
                child.kill()


def _is_healthy(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def main(model: str, peer: list[str]) -> None:
    with tempfile.TemporaryDirectory() as cache:
        for label in ("first start", "second start"):
            measure(label, running(model, "--cache-dir", cache))
    if peer:
        measure("the peer", running_peer(peer))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
