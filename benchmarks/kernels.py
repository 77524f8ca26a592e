"""The time of a network's steps, with no server around it, alone or in turn with llama-bench.

    python -m benchmarks.kernels [MODEL] [--quantize int4] [--depth N] [--peer LLAMA_BENCH GGUF]

Each figure is the median of the rounds. The peer gets the better of `-fa on` and `-fa off`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import get_args

import torch

from tercet.model.checkpoint.fetch import fetch_checkpoint
from tercet.model.compute.models.loading import load_network
from tercet.model.compute.network import ForwardBatch, Network
from tercet.model.errors import StartupError
from tercet.model.machine import usable_cores
from tercet.model.protocol import Quantize

PROMPT, REPLY = 256, 32  # tokens
ROWS = (2, 4, 8, 16)  # of a step that verifies draft tokens
ROUNDS = 3


class Steps:
    """One sequence of random tokens, with `depth` of them in place."""

    def __init__(self, network: Network, depth: int) -> None:
        blocks = (depth + PROMPT) // network.block_size + 1
        network.allocate_kv(blocks, num_states=1 if network.state_bytes else 0)
        self._states = torch.zeros(1, dtype=torch.int32) if network.state_bytes else None
        self._network, self._depth = network, depth
        self._table = torch.arange(blocks, dtype=torch.int32)[None]
        for start in range(0, depth + PROMPT, PROMPT):
            self._run(start, min(PROMPT, depth + PROMPT - start), wanted=1)

    def prefill(self) -> float:
        """Tokens a second, as is `decode`."""
        return PROMPT / self._run(self._depth, PROMPT, wanted=1)

    def decode(self) -> float:
        return REPLY / sum(self._run(self._depth + i, 1, wanted=1) for i in range(REPLY))

    def seconds(self, rows: int) -> float:
        return statistics.median(self._run(self._depth, rows, wanted=rows) for _ in range(9))

    @torch.inference_mode()
    def _run(self, start: int, count: int, wanted: int) -> float:
        tokens = torch.randint(self._network.vocab_size, (count,), dtype=torch.int32)
        rows, ends = torch.arange(count).int(), torch.tensor([0, count]).int()
        began = time.perf_counter()
        hidden = self._network.forward(
            ForwardBatch(tokens, rows + start, ends, self._table, rows[-wanted:], self._states)
        )
        assert hidden is not None
        self._network.logits(hidden)
        return time.perf_counter() - began


def peer_rate(program: Path, gguf: Path, depth: int, name: str) -> float:
    prompt, reply = (PROMPT, 0) if name == "prefill" else (0, REPLY)
    options = {"-m": gguf, "-t": usable_cores(), "-p": prompt, "-n": reply, "-d": depth}
    options |= {"-fa": "on,off", "-r": 1, "-o": "json"}
    command = [str(program), *(str(word) for option in options.items() for word in option)]
    results = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    return max(float(result["avg_ts"]) for result in results)


def measure(steps: Steps, peer: Callable[[str], float] | None) -> None:
    for name, rate in (("decode", steps.decode), ("prefill", steps.prefill)):
        rounds = [(rate(), peer(name) if peer else 0.0) for _ in range(ROUNDS)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        line = f"{name:8} {ours:7.1f} tokens/s"
        if peer:
            low, *_, high = ratios = sorted(a / b for a, b in rounds)
            line += f"   peer {theirs:7.1f}   {statistics.median(ratios):.2f}x"
            line += f" ({low:.2f} to {high:.2f})"
        print(line, flush=True)
    one = steps.seconds(1)
    for rows in ROWS:
        print(f"{rows:2} rows and their logits: {steps.seconds(rows) / one:.2f} of one row's time")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a network's steps.")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize", choices=get_args(Quantize), default="int8")
    parser.add_argument("--depth", type=int, default=0, help="tokens already in the context")
    parser.add_argument("--peer", type=Path, nargs=2, metavar=("LLAMA_BENCH", "GGUF"))
    arguments = parser.parse_args()
    if arguments.depth < 0:
        parser.error("--depth can't be negative")

    def peer(name: str) -> float:
        return peer_rate(arguments.peer[0], arguments.peer[1], arguments.depth, name)

    try:
        checkpoint = fetch_checkpoint(arguments.model)
        network = load_network(
            checkpoint, quantize=arguments.quantize, dtype="auto", threads=usable_cores()
        )
        measure(Steps(network, arguments.depth), peer if arguments.peer else None)
    except (StartupError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
