"""How long `tercet serve MODEL` takes to be ready, and the memory that its processes take.

    python -m benchmarks.startup MODEL

The first start has an empty cache folder and quantizes the weights; the second maps them.
"""

import sys
import tempfile

from benchmarks.server import Running, running

PROMPT_TOKENS = 2000


def start(model: str, cache: str, label: str) -> None:
    with running(model, "--cache-dir", cache) as server, server.client() as client:
        print(f"{label}: ready in {server.seconds_to_start:.1f} s")
        report(server, "idle")
        body = {"model": "any", "prompt": list(range(100, 100 + PROMPT_TOKENS))}
        client.post("/v1/completions", json=body).raise_for_status()
        report(server, f"after a prompt of {PROMPT_TOKENS:,} tokens")


def report(server: Running, when: str) -> None:
    worker = sum(child.memory_info().rss for child in server.process.children(recursive=True))
    print(f"  {when}: server {server.megabytes():,.0f} MB, worker {worker / 1e6:,.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for label in ("first start", "second start"):
            start(sys.argv[1], folder, label)
