"""`make gpu-check` itself."""

import psutil
import pytest

from benchmarks.gpu import run_stages
from tests.support.processes import has_ended, until

_HANG = """
import subprocess, sys
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
print("child", child.pid, flush=True)
child.wait()
"""


def test_each_stage_is_reported_and_none_stops_the_rest(capfd):
    stages = {"crash": ["-c", "import os; os._exit(3)"], "fine": ["-c", "print('a figure')"]}
    assert run_stages(stages, 60) == ["crash"]
    lines = [line.partition(" in ")[0] for line in capfd.readouterr().out.splitlines()[:-1]]
    assert lines == [
        "== crash",
        "== crash FAILED (status 3)",
        "== fine",
        "a figure",
        "== fine passed",
    ]


@pytest.mark.e2e
def test_a_stage_that_hangs_is_ended_with_its_children(capfd):
    assert run_stages({"hang": ["-c", _HANG]}, 2) == ["hang"]
    printed = capfd.readouterr().out
    assert "FAILED (out of time)" in printed
    pid = int(printed.split("child ")[1].split()[0])
    until(lambda: not psutil.pid_exists(pid) or has_ended(psutil.Process(pid)))
