"""How much sooner a conversation's first token comes from the disk tier than from a cold cache.

    python -m benchmarks.conversations.restore [MODEL] [--tokens 30000] [--rounds 3]

A server with --kv-disk computes a conversation. In each round a new server is started, the files
are dropped from the system's page cache, and the conversation is sent with one more turn. With no
MODEL, a hybrid with random weights is written. It runs on Linux only.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import httpx
import trio

from benchmarks.conversations.hybrid import write_hybrid
from benchmarks.server import Running, running
from tercet.ops.bench.client import BenchServer, Message, TimedReply
from tercet.ops.bench.prompts import Calibration, Corpus, Prompts

_MESSAGE_TOKENS = 500
_NEW_TURN_TOKENS = 20
_REPLY = {"role": "assistant", "content": "Noted."}
_WIDTHS = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}


def conversation(server: Running, prompts: Prompts, tokens: int) -> list[Message]:
    """One of at least this many tokens, which ends with a user's message."""
    messages = [prompts.system(tokens // 10), prompts.turn(_MESSAGE_TOKENS)]
    with server.client() as client:
        while (
            missing := tokens
            - client.post("/tokenize", json={"messages": messages}).json()["count"]
        ) > 0:
            messages += [_REPLY, prompts.turn(min(missing, _MESSAGE_TOKENS))]
    return messages


async def first_token(server: Running, messages: Sequence[Message]) -> TimedReply:
    async with httpx.AsyncClient(timeout=None, trust_env=False) as http:
        client = BenchServer(http, server.url, "any", None)
        await client.chat([{"role": "user", "content": "Hello."}], 1)  # This pages the weights in.
        return await client.chat(messages, 1)


def wait_until_written(folder: Path) -> int:
    """Return the bytes in the disk tier, once they have stopped changing."""
    before, size = -1, 0
    while size != before:
        time.sleep(1)
        before, size = size, sum(path.stat().st_size for path in folder.iterdir())
    return size


def drop_from_page_cache(folder: Path) -> None:
    os.sync()  # Only clean pages can be dropped.
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def report(name: str, reply: TimedReply) -> None:
    counts = f"{reply.cached_tokens:,} of {reply.prompt_tokens:,} prompt tokens cached"
    print(f"{name}: the first token in {reply.to_first_token:.2f} s, with {counts}", flush=True)


def measure(model: str, cache: Path, tokens: int, rounds: int) -> None:
    arguments = (model, "--kv-disk=20GiB", f"--cache-dir={cache}", "--no-idle-prefill")
    prompts = Prompts(Corpus.load(), Calibration(), "restore")
    with running(*arguments) as server:
        messages = conversation(server, prompts, tokens)
        cold = trio.run(first_token, server, messages)
        report("Cold", cold)
        print(f"The disk tier holds {wait_until_written(cache / 'kv') / 1e6:,.0f} MB.")
    ratios = []
    for _ in range(rounds):
        next_turn = [*messages, _REPLY, prompts.turn(_NEW_TURN_TOKENS)]
        with running(*arguments) as server:
            drop_from_page_cache(cache / "kv")
            restored = trio.run(first_token, server, next_turn)
        report("Restored", restored)
        ratios.append(cold.to_first_token / restored.to_first_token)
    print(f"{statistics.median(ratios):.0f} times sooner ({min(ratios):.0f} to {max(ratios):.0f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--tokens", type=int, default=30_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.model is None:
            write_hybrid(Path(folder, "hybrid"), periods=1, template=None, **_WIDTHS)
        model = options.model or str(Path(folder, "hybrid"))
        measure(model, Path(folder, "cache"), options.tokens, options.rounds)


if __name__ == "__main__":
    main()
