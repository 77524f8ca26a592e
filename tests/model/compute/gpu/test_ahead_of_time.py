"""Every kernel compiles for NVIDIA's and AMD's GPUs at real models' shapes, with no GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tercet.model.compute.backends.cuda import kernels
from tests.support.gpus import REAL

pytestmark = [pytest.mark.e2e, pytest.mark.skipif(REAL, reason="the GPU compiles its own")]
TARGETS = ("sm_90", "gfx942")
CASES = ("hybrid", "v4", "everything")  # The command has more.


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("triton"))
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.ahead_of_time", *TARGETS, "--cases", *CASES],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": cache},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_that_is_launched_compiles(variants, target):
    launched = {
        f"{file.stem}.{name}"
        for file in Path(kernels.__file__).parent.glob("*.py")
        for name in re.findall(r"^ +(_\w+)\[\(", file.read_text(), re.MULTILINE)
    }
    assert {each["kernel"] for each in variants if each["target"] == target} == launched


def test_every_variant_fits_shared_memory(variants):
    assert [each for each in variants if not each["fits"]] == []


def test_steps_of_other_sizes_compile_nothing_more(variants):
    assert [each for each in variants if each["late"]] == []
