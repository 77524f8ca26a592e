"""Gathers the wheels with which `make gpu-check` runs on a machine that has no network.

    python -m benchmarks.gpu_wheels [--python-version 3.12] [--machine x86_64]

That machine must have torch, Triton and transformers, with the packages that transformers requires.
"""

import argparse
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
WHEELS = ROOT / "gpu-wheels"
# A wheel of one of these would take the place of the version that the machine's transformers needs.
_ALREADY_THERE = ("torch", "huggingface_hub", "tokenizers", "safetensors", "numpy")
_TOOLS = ("hypothesis", "pytest", "pytest-timeout", "pytest-trio", "pytest-xdist")
_GLIBC_MINORS = range(17, 35)  # pip takes only the platform tags that it is given.


def gather(python_version: str, machine: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = [*project["project"]["dependencies"], *project["build-system"]["requires"], *_TOOLS]
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    shutil.rmtree(WHEELS, ignore_errors=True)
    subprocess.run(
        [
            *(sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"),
            *(f"--dest={WHEELS}", f"--constraint={ROOT / 'constraints.txt'}"),
            f"--python-version={python_version}",
            *(f"--platform={tag}_{machine}" for tag in tags),
            *(each for each in wanted if not each.startswith(_ALREADY_THERE)),
        ],
        check=True,
    )
    for wheel in WHEELS.iterdir():
        if wheel.name.partition("-")[0] in _ALREADY_THERE:  # Another wheel requires it.
            wheel.unlink()
    sizes = [wheel.stat().st_size for wheel in WHEELS.iterdir()]
    print(f"{len(sizes)} wheels, {sum(sizes) / 1e6:.1f} MB, are in {WHEELS}.")


def unpack(folder: Path) -> None:
    """The folder can then go on `PYTHONPATH`, so the machine needs no pip and is left unchanged."""
    for wheel in WHEELS.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="of the machine with the GPU")
    parser.add_argument("--machine", default="x86_64", help="what `uname -m` prints there")
    asked = parser.parse_args()
    gather(asked.python_version, asked.machine)
