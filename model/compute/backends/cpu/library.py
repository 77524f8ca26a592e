"""Finds and loads the compiled C++ kernels, and declares their C interface.

There is one shared library for each instruction set, and a probe that says which of them this CPU
can run. The structs here mirror csrc/abi.h field for field, and `_declare` mirrors the exports of
csrc/kernels.cpp.
"""

import ctypes
import hashlib
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_float,
    c_int32,
    c_int64,
    c_uint64,
    c_void_p,
)
from pathlib import Path

import torch

from tercet.model.compute.backends.quantization import int4

INSTRUCTION_SETS = {
    "avx2": "AVX2",
    "avxvnni": "AVX-VNNI",
    "avx512": "AVX-512",
    "vnni": "AVX-512 VNNI",
    "neon": "NEON",
}
# A model's precisions, and the formats of its layers, in the order of abi.h's `Precision`.
PRECISIONS = (int4.DTYPE, torch.int8, torch.float32, torch.bfloat16, torch.float16)
FORMATS = (*PRECISIONS, "fp8", "fp4", "fp4 by int8", "blocks", "blocks by int8")

_X86, _ARM = ("avx2", "avxvnni", "avx512", "vnni"), ("neon",)  # slowest first
_FAMILIES = {"x86_64": _X86, "amd64": _X86, "aarch64": _ARM, "arm64": _ARM}


class KernelsUnavailable(Exception):
    """There are no native kernels to run here. The message says why."""


class BlockMatrix(Structure):
    _fields_ = (
        ("codec", c_void_p),
        ("data", c_void_p),
        ("stride", c_int64),
        ("row_order", c_void_p),
        ("codebook", c_void_p),
        ("rows", c_int32),
        ("global_scale", c_float),
    )


class Linear(Structure):
    _fields_ = (
        ("weights", c_void_p),
        ("bias", c_void_p),
        ("outputs", c_int32),
        ("inputs", c_int32),
        ("precision", c_int32),
        ("input_order", c_void_p),
    )


class Activation(Structure):
    _fields_ = (
        ("limit", c_float),
        ("alpha", c_float),
        ("offset", c_float),
        ("cubic", c_float),
        ("gate_softcap", c_float),
        ("up_softcap", c_float),
    )


class Expert(Structure):
    _fields_ = (("gate", Linear), ("up", Linear), ("down", Linear))


class FusedMoe(Structure):
    _fields_ = (("experts", POINTER(Expert)), ("count", c_int32), ("activation", Activation))


class Norm(Structure):
    _fields_ = (("weight", c_void_p), ("epsilon", c_float))


class Router(Structure):
    _fields_ = (
        ("logits", Linear),
        ("selection_bias", c_void_p),
        ("experts", c_int32),
        ("top_k", c_int32),
        ("groups", c_int32),
        ("top_groups", c_int32),
        ("scoring", c_int32),
        ("renormalize", c_int32),
        ("scale", c_float),
        ("norm", Norm),
        ("expert_scales", c_void_p),
    )


class AttentionParams(Structure):
    _fields_ = (
        ("layer", c_int32),
        ("query_heads", c_int32),
        ("kv_heads", c_int32),
        ("head_dim", c_int32),
        ("window", c_int32),
        ("latent", c_int32),
        ("scale", c_float),
        ("query_norm", Norm),
        ("key_norm", Norm),
        ("sinks", c_void_p),
        ("is_gated", c_int32),
        ("value_norm", Norm),
        ("reads_only", c_int32),
        ("has_token_sinks", c_int32),
        ("bias_table", c_void_p),
        ("bias_dim", c_int32),
        ("bias_extent", c_int32),
    )


class AttentionMetadata(Structure):
    _fields_ = (
        ("positions", c_void_p),
        ("query_starts", c_void_p),
        ("block_tables", c_void_p),
        ("rotation", c_void_p),
        ("pool", c_void_p),
        ("block_stride", c_int64),
        ("layer_stride", c_int64),
        ("tokens", c_int32),
        ("sequences", c_int32),
        ("table_width", c_int32),
        ("rotated", c_int32),
        ("visible", c_void_p),
    )


class DeltaNet(Structure):
    _fields_ = (
        ("key_heads", c_int32),
        ("key_dim", c_int32),
        ("value_heads", c_int32),
        ("value_dim", c_int32),
        ("taps", c_int32),
        ("is_interleaved", c_int32),
        ("convolution", c_void_p),
        ("decay_rates", c_void_p),
        ("dt_bias", c_void_p),
        ("norm", Norm),
        ("gate_is_sigmoid", c_int32),
    )


class StateStep(Structure):
    _fields_ = (
        ("positions", c_void_p),
        ("query_starts", c_void_p),
        ("slots", c_void_p),
        ("is_deferred", ctypes.c_char_p),
        ("conv_states", c_void_p),
        ("recurrent_states", c_void_p),
        ("conv_stride", c_int64),
        ("recurrent_stride", c_int64),
        ("tokens", c_int32),
        ("sequences", c_int32),
    )


class Queries(Structure):
    _fields_ = (("values", c_void_p), ("tokens", c_int32), ("heads", c_int32), ("dim", c_int32))


class StoredRows(Structure):
    _fields_ = (("data", c_void_p), ("precision", c_int32))


class Selection(Structure):
    _fields_ = (("entries", StoredRows), ("indices", c_void_p), ("width", c_int32))


class Convolution(Structure):
    _fields_ = (
        ("weights", c_void_p),
        ("taps", c_int32),
        ("channels", c_int32),
        ("heads", c_int32),
        ("scale", c_float),
    )


class RelativeHeads(Structure):
    _fields_ = (
        ("query_scale", c_void_p),
        ("bias_scale", c_void_p),
        ("query_heads", c_int32),
        ("kv_heads", c_int32),
        ("dim", c_int32),
        ("bias_dim", c_int32),
        ("clip", c_float),
        ("bias_clip", c_float),
    )


def path_of(name: str) -> Path:
    return Path(__file__).with_name(f"_{name}.so")


def source_digest(name: str) -> str:
    """A hash of the library's source, which determines its KV layout on any machine."""
    return f"{load(name).source_digest():016x}"


def binary_digest(name: str) -> str:
    """A hash of the library itself. It changes with the compiler, as rounding might."""
    return hashlib.sha256(path_of(name).read_bytes()).hexdigest()[:16]


def buildable() -> tuple[str, ...]:
    """The instruction sets of this CPU's family, slowest first."""
    return _FAMILIES.get(platform.machine().lower(), ())


def runnable() -> list[str]:
    """The instruction sets that are built and that this CPU has, slowest first.

    Raises `KernelsUnavailable` if there are none.
    """
    if not (family := buildable()):
        raise KernelsUnavailable(f"there are no native kernels for {platform.machine()} CPUs")
    if path_of("probe").exists():
        with _of_this_version():
            mask = _open("probe").instruction_set_mask()
        supported = [name for bit, name in enumerate(family) if mask >> bit & 1]
        if not supported:
            raise KernelsUnavailable(
                f"this CPU has no {'AVX2' if family is _X86 else 'dot products'}"
            )
        if built := [name for name in supported if path_of(name).exists()]:
            return built
    raise KernelsUnavailable(
        "the native kernels were not built (install a C++ compiler, then reinstall)"
    )


def load(name: str) -> ctypes.CDLL:
    with _of_this_version():
        return _declare(_open(name))


@contextmanager
def _of_this_version() -> Iterator[None]:
    """A library that was built from older sources lacks some function."""
    try:
        yield
    except AttributeError:
        raise KernelsUnavailable("the native kernels are of another version (reinstall)") from None


def _declare(library: ctypes.CDLL) -> ctypes.CDLL:
    context = data = c_void_p
    linear, moe, norm, attention, metadata = map(
        POINTER, (Linear, FusedMoe, Norm, AttentionParams, AttentionMetadata)
    )
    router, delta_net, state_step = map(POINTER, (Router, DeltaNet, StateStep))
    queries, selection = POINTER(Queries), POINTER(Selection)
    activation, convolution, relative = map(POINTER, (Activation, Convolution, RelativeHeads))
    three_buffers, four_buffers = (data,) * 3, (data,) * 4
    two_sizes, three_sizes = (c_int32,) * 2, (c_int32,) * 3
    for function, result, arguments in (
        (library.source_digest, c_uint64, ()),
        (library.engine_open, context, (c_int32, c_int32, c_bool)),
        (library.engine_close, None, (context,)),
        (library.find_block_codec, c_void_p, (c_char_p, c_int32, c_int32)),
        (library.packed_bytes, c_int64, (linear,)),
        (library.kv_head_bytes, c_int64, (context, c_int32, c_bool)),
        (library.write_rows, c_bool, (context, linear, data, c_int64, c_int32, c_int32)),
        (library.read_rows, c_bool, (context, linear, data, c_int32, data)),
        (library.linear, c_bool, (context, linear, data, c_int32, data)),
        (library.linear_by_head, c_bool, (context, linear, c_int32, data, c_int32, data)),
        (library.experts, c_bool, (context, moe, data, data, data, c_int32, c_int32, data)),
        (library.attention, c_bool, (context, attention, metadata, data, data)),
        (
            library.attention_block,
            c_bool,
            (context, norm, linear, attention, linear, metadata, data),
        ),
        (library.mlp_block, c_bool, (context, norm, linear, linear, linear, c_int32, data)),
        (
            library.delta_net_block,
            c_bool,
            (context, norm, linear, linear, delta_net, linear, state_step, *four_buffers),
        ),
        (library.delta_net_update, c_bool, (context, delta_net, state_step, data, data)),
        (library.moe_block, c_bool, (context, norm, router, moe, moe, c_int32, data, data)),
        (
            library.sparse_attention,
            c_bool,
            (context, queries, selection, c_int32, data, c_float, data),
        ),
        (library.index_scores, c_bool, (context, queries, data, selection, c_int32, data, data)),
        (library.balance, c_bool, (context, data, c_int32, c_int32, c_int32, c_float)),
        (library.rms_norm, c_bool, (context, norm, *three_sizes, data, data)),
        (library.activate_rows, c_bool, (context, activation, *two_sizes, data, data)),
        (library.gate_rows, c_bool, (context, *three_sizes, data, data)),
        (library.gated_read, c_bool, (context, norm, linear, linear, *two_sizes, *three_buffers)),
        (library.gated_write, c_bool, (context, *three_sizes, *three_buffers)),
        (library.attend_over_depth, c_bool, (context, data, c_int32, *three_sizes, data, data)),
        (library.message_gate, c_bool, (context, linear, linear, c_float, c_int32, *three_buffers)),
        (library.convolve, c_bool, (context, convolution, c_int32, *four_buffers)),
        (library.relative_rows, c_bool, (context, relative, c_int32, *four_buffers, data)),
    ):
        function.restype, function.argtypes = result, arguments
    return library


def _open(name: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path_of(name)), mode=ctypes.RTLD_LOCAL)
    except OSError as error:
        raise KernelsUnavailable(f"the native kernels can't be loaded ({error})") from None
