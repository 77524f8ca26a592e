"""What the console costs a real model's throughput. `python -m benchmarks.console`

Two servers take turns at the same burst of requests. One has `--no-console`. Then the other is
timed in turn with the real interface drawing in a pseudo-terminal, and with that stopped.
Speeds are noisy beside so small a cost, so the CPU time that could cause it is given too.
"""

import argparse
import fcntl
import math
import os
import signal
import struct
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, median, stdev

import psutil

from benchmarks.server import SMOLLM2, Running, running

STREAMS, REQUESTS, TOKENS = 4, 4, 48
SYSTEM = "You are a careful coding agent. Read a file before you edit it, and run the tests. " * 25


@dataclass(frozen=True)
class Burst:
    speed: float  # tokens a second
    cpu: float  # the server process's, in percent of one core


Timed = Callable[[], Burst]


def burst(server: Running) -> Burst:
    """Both servers generate the very same tokens."""

    def ask(number: int) -> None:
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": str(number)}]
        body = {"model": "any", "messages": messages, "max_tokens": TOKENS, "ignore_eos": True}
        http.post(
            "/v1/chat/completions", json=body | {"stream": True, "seed": 1}
        ).raise_for_status()

    with server.client() as http, ThreadPoolExecutor(STREAMS) as pool:
        server.process.cpu_percent()
        began = time.perf_counter()
        list(pool.map(ask, range(REQUESTS)))
        speed = REQUESTS * TOKENS / (time.perf_counter() - began)
        return Burst(speed, server.process.cpu_percent())


@contextmanager
def interface(folder: Path, columns: int, rows: int) -> Iterator[psutil.Process]:
    master, slave = os.openpty()
    fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    env = os.environ | {"TERM": "xterm-256color", "COLORTERM": "truecolor"}
    env["TERCET_CONSOLE_DIR"] = str(folder)
    command = [sys.executable, "-m", "tercet", "console"]
    process = subprocess.Popen(command, env=env, stdin=slave, stdout=slave, stderr=slave)
    os.close(slave)
    drawn = threading.Event()

    def be_the_terminal() -> None:
        with suppress(OSError):
            while data := os.read(master, 2**16):
                if b"req_" in data:
                    drawn.set()

    reader = threading.Thread(target=be_the_terminal)
    reader.start()
    try:
        if not drawn.wait(30):
            sys.exit("The console drew no request.")
        time.sleep(0.5)  # for the rest of its first frame
        yield psutil.Process(process.pid)
    finally:
        process.kill()
        process.wait()
        reader.join()
        os.close(master)


def alternate(first: Timed, second: Timed, seconds: float) -> list[tuple[Burst, Burst]]:
    """Pairs of neighbouring bursts, which take turns to go first."""
    deadline, pairs = time.monotonic() + seconds, []
    while time.monotonic() < deadline:
        pairs.append((first(), second()))
        later = second()
        pairs.append((first(), later))
    return pairs


def report(name: str, peer: str, pairs: list[tuple[Burst, Burst]]) -> None:
    logs = [math.log(ours.speed / theirs.speed) for ours, theirs in pairs]
    ratio, error = math.exp(fmean(logs)), stdev(logs) / math.sqrt(len(logs))
    ours, theirs = (median(each.cpu for each in side) for side in zip(*pairs, strict=True))
    print(f"{name}: {ratio:.3f} ± {error:.3f} of the speed of {peer}, over {len(pairs)} pairs")
    print(f"  the server process took {ours:.1f}% of a core, against {theirs:.1f}%", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure what the console costs a server.")
    parser.add_argument("model", nargs="?", default=SMOLLM2.format("135M"))
    parser.add_argument("--seconds", type=float, default=210)
    arguments = parser.parse_args()
    with running(arguments.model, "--no-console") as off, running(arguments.model) as on:
        for server in (off, on):
            burst(server)  # so that the prompts are cached
        seconds = arguments.seconds
        report(
            "None attached",
            "--no-console",
            alternate(partial(burst, on), partial(burst, off), seconds / 3),
        )
        with interface(on.folder, 150, 42) as console:

            def after(sent: signal.Signals) -> Burst:
                console.send_signal(sent)
                return burst(on)

            drawing, stopped = partial(after, signal.SIGCONT), partial(after, signal.SIGSTOP)
            report("Attached", "a stopped console", alternate(drawing, stopped, 2 * seconds / 3))


if __name__ == "__main__":
    main()
