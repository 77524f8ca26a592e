"""`make gpu-check`: a real server, the GPU path's tests, and its speed at real models' shapes.

    python -m benchmarks.gpu [--tiny] [STAGE...]

It needs no network and no checkpoint. If `benchmarks.gpu_wheels` has gathered wheels, those supply
what this Python lacks. `--tiny` runs the same stages on toy shapes in Triton's interpreter, so its
figures mean nothing. Exits with 1 if any stage fails.

Each stage is a process of its own, because a fault of the device ruins the process that caused it.
This module imports only the standard library, since it runs before the wheels are unpacked.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks import gpu_wheels

CASES = ("dense", "int4", "hybrid", "mixture", "offload", "v4")  # of `benchmarks.gpu_cases`
_PYTEST = ["-m", "pytest", "-q", "--tb=short"]
STAGES = {
    "server": ["-m", "benchmarks.gpu_server"],
    "tests": [*_PYTEST, "tests/model/compute/gpu"],
    "families": [*_PYTEST, "tests/model/compute/gpu/every_family.py"],
    **{case: ["-m", "benchmarks.gpu_cases", case] for case in CASES},
}
# A checkout that was never installed lacks its version, which the server reports, and CPU kernels.
_BUILD = ["setup.py", "--quiet", "egg_info", "build_ext", "--inplace"]
_FIND_GPU = """
from tercet.model.compute.backends.platforms import uses_gpu
uses_gpu("cuda")
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(STAGES)}; all by default")
    parser.add_argument("--tiny", action="store_true", help="no GPU: only show that this runs")
    parser.add_argument("--seconds", type=float, help="for each stage: 300, or 1200 if tiny")
    asked = parser.parse_args()
    if unknown := set(asked.stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()!r}")
    stages = {name: STAGES[name] for name in asked.stages or STAGES}
    if not asked.tiny:
        for name in {"tests", "families"} & set(stages):  # Most of their time goes to compiling.
            stages[name] = [*stages[name], "--numprocesses", "auto", "--maxprocesses", "8"]
        stages = {"device": ["-c", _FIND_GPU]} | stages
    os.environ |= {
        "PYTHONUNBUFFERED": "1",
        "TRITON_INTERPRET": "1" if asked.tiny else "0",
        "TERCET_TEST_GPU": "" if asked.tiny else "1",
    }
    with tempfile.TemporaryDirectory() as packages:
        if gpu_wheels.WHEELS.is_dir():
            gpu_wheels.unpack(Path(packages))
            path = [packages, str(gpu_wheels.ROOT), os.environ.get("PYTHONPATH")]
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
            stages = {"build": _BUILD} | stages
        failed = run_stages(stages, asked.seconds or (1200 if asked.tiny else 300))
    return int(bool(failed))


def run_stages(stages: dict[str, list[str]], seconds: float) -> list[str]:
    """Run Python with each stage's arguments, and report it. Returns the stages that failed."""
    failed, began = [], time.monotonic()
    for name, arguments in stages.items():
        print(f"== {name}", flush=True)
        start, fault = time.monotonic(), _run(arguments, seconds)
        outcome = f"FAILED ({fault})" if fault else "passed"
        print(f"== {name} {outcome} in {time.monotonic() - start:.0f} s", flush=True)
        if fault:
            failed.append(name)
    print(f"{time.monotonic() - began:.0f} s in all. Failed: {', '.join(failed) or 'nothing'}.")
    return failed


def _run(arguments: Sequence[str], seconds: float) -> str | None:
    """What went wrong, if anything. No process of the stage is left to hold the GPU's memory."""
    child = subprocess.Popen([sys.executable, *arguments], cwd=gpu_wheels.ROOT, process_group=0)
    try:
        return f"status {status}" if (status := child.wait(seconds)) else None
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


if __name__ == "__main__":
    sys.exit(main())
