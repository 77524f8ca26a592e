"""How much memory a matrix takes once it is loaded on a CPU.

These are the record sizes of the kernels' formats, which a test holds them to.
"""

from typing import Literal

Stored = Literal["float", "fp8", "fp4"]  # in the checkpoint
Precision = Literal["int4", "int8", "float32", "bfloat16", "float16"]  # asked of the backend

_GROUP = 64  # Both dimensions are padded to a multiple of this.
_GROUP_BYTES = {
    "fp4": 32 + 2,
    "int4": 32 + 4,
    "int8": 64 + 2,
    "fp8": 64 + 4,
    "bfloat16": 128,
    "float16": 128,
    "float32": 256,
}


def _held_as(stored: Stored, precision: Precision) -> Precision | Literal["fp8", "fp4"]:
    """FP4 is never rounded again. FP8 is kept too, unless quantization is asked for."""
    if stored == "fp4" or (stored == "fp8" and precision not in ("int4", "int8")):
        return stored
    return precision


def matrix_bytes(
    outputs: int, inputs: int, stored: Stored, precision: Precision, *, native: bool = True
) -> int:
    """For an embedding or an output head, ask for int8 where the rest is int4."""
    held = _held_as(stored, precision)
    unpacked = _GROUP // 2 if held == "int4" and not native else 0  # a byte for each weight there
    return -(-outputs // _GROUP) * _GROUP * -(-inputs // _GROUP) * (_GROUP_BYTES[held] + unpacked)
