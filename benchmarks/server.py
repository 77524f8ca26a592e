"""The one way in which a benchmark starts a server: as a child, with none of the user's data."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

SMOLLM2 = "HuggingFaceTB/SmolLM2-{}-Instruct"
TERCET_SERVE = (sys.executable, "-m", "tercet", "serve")

_READY = re.compile(r" Serving .* at (http://\S+)\n")
_POLL_SECONDS = 0.01


@dataclass(frozen=True, slots=True)
class Running:
    url: str
    process: psutil.Process  # the one with the event loop, and not the worker
    folder: Path  # of its data and its console's socket
    seconds_to_start: float

    @property
    def port(self) -> int:
        return int(self.url.rpartition(":")[2])

    def client(self) -> httpx.Client:
        return httpx.Client(base_url=self.url, timeout=300, trust_env=False)

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def megabytes(self) -> float:
        return self.process.memory_info().rss / 1e6


@contextmanager
def running(
    *arguments: str, command: Sequence[str] = TERCET_SERVE, on_one_core: bool = False
) -> Iterator[Running]:
    """`arguments` are those of `tercet serve`. The block begins when it is ready."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
        variables = {k: v for k, v in os.environ.items() if not k.startswith("TERCET_")}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed server has its bytecode
        variables |= {"TERCET_PORT": "0", "TERCET_DATA_DIR": folder, "TERCET_CONSOLE_DIR": folder}
        began = time.perf_counter()
        child = psutil.Popen(
            [*command, *arguments], env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            if on_one_core and hasattr(child, "cpu_affinity"):
                child.cpu_affinity(child.cpu_affinity()[-1:])
            while not (ready := _READY.search(said := Path(log.name).read_text(errors="replace"))):
                if child.poll() is not None:
                    sys.exit(f"The server did not start:\n{said}")
                time.sleep(_POLL_SECONDS)
            yield Running(ready[1], child, Path(folder), time.perf_counter() - began)
        finally:
            if child.poll() is None:
                child.kill()  # a worker sees its pipe close
            child.wait()
