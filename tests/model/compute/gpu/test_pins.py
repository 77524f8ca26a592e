"""PyPI's torch requires one Triton. Its CPU build names none, so installing that shows no clash."""

from pathlib import Path

TRITON_OF_TORCH = {"2.11.0": "3.6.0", "2.13.0": "3.7.1"}  # as PyPI's wheels for Linux require


def test_the_pinned_triton_is_the_one_that_the_pinned_torch_requires():
    lines = (Path(__file__).parents[4] / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if "==" in line)
    assert pins["triton"] == TRITON_OF_TORCH[pins["torch"]]
