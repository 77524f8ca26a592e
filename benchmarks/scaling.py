"""Where a step's time goes, and what that predicts for more cores.

    python -m benchmarks.scaling MODEL [--cores 16]

The network runs on one thread, with no server around it. The kernels record each parallel loop's
time and number of tasks, and the rest of a step is serial. A loop of n tasks is taken to need
ceil(n / cores) / n of its time on more cores, plus a barrier. The prediction leaves out memory
bandwidth, which bounds decode on any number of cores; `bandwidth.cpp` measures that.
"""

import argparse
import ctypes
import sys
import time
from collections.abc import Callable
from unittest.mock import patch

import numpy as np

from benchmarks.kernels import PROMPT, REPLY, Steps
from tercet.model.checkpoint.fetch import fetch_checkpoint
from tercet.model.compute.backends.cpu.context import KernelContext
from tercet.model.compute.models.loading import load_network
from tercet.model.errors import StartupError

BARRIER_SECONDS = 3e-6  # assumed: a few cache-line transfers between distant cores
_MOST_TASKS = 1024  # as in csrc/threads.h


def profile(name: str, work: Callable[[], object], steps: int, cores: int) -> None:
    native_seconds, before = 0.0, {}
    run = KernelContext.run

    def timed_run(context: KernelContext, kernel: str, *arguments: object) -> None:
        nonlocal native_seconds
        if context not in before:
            before[context] = parallel_loops(context)
        began = time.perf_counter()
        run(context, kernel, *arguments)
        native_seconds += time.perf_counter() - began

    work()  # The weights are read from the disk at their first use.
    with patch.object(KernelContext, "run", timed_run):
        began = time.perf_counter()
        work()
        total = time.perf_counter() - began
    if not before:
        sys.exit("The native kernels are not in use.")
    counts, seconds = np.sum([parallel_loops(c) - start for c, start in before.items()], axis=0).T
    tasks = np.maximum(np.arange(len(counts)), 1)
    serial = total - seconds.sum()
    predicted = serial + seconds @ (np.ceil(tasks / cores) / tasks) + counts.sum() * BARRIER_SECONDS
    print(
        f"{name}: {total / steps * 1e3:.1f} ms a step on one thread, with "
        f"{counts.sum() / steps:.0f} barriers; {serial / total:.1%} is serial, and "
        f"{1 - native_seconds / total:.1%} is Python; predicted for {cores} cores: "
        f"{total / predicted:.1f} times as fast"
    )


def parallel_loops(context: KernelContext) -> np.ndarray:
    """[tasks, 2]: how many loops have had that many tasks, and their seconds."""
    statistics = context.kernels.pool_statistics
    statistics.argtypes, statistics.restype = [ctypes.c_void_p], ctypes.POINTER(ctypes.c_double)
    return np.ctypeslib.as_array(statistics(context.handle), (_MOST_TASKS + 1, 2)).copy()


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the serial share of a step.")
    parser.add_argument("model")
    parser.add_argument("--cores", type=int, default=16)
    arguments = parser.parse_args()
    if arguments.cores < 1:
        parser.error("--cores must be at least 1")
    try:
        checkpoint = fetch_checkpoint(arguments.model)
        steps = Steps(load_network(checkpoint, quantize="auto", dtype="auto", threads=1), depth=0)
    except StartupError as error:
        sys.exit(str(error))
    profile("decode", steps.decode, REPLY, arguments.cores)
    profile(f"prefill of {PROMPT}", steps.prefill, 1, arguments.cores)


if __name__ == "__main__":
    main()
