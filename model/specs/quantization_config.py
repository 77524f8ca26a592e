"""What a config says of how its checkpoint is quantized, and the refusal of what we don't read.

A tensor's own name, type and shape say most of how to read it, and are checked apart. The config is
asked only for what they can't tell. Its scheme for activations and KV is ignored, because we never
round those to the checkpoint's formats.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from tercet.model.errors import StartupError

Method = Literal["fp8", "mxfp4", "awq", "gptq", "gptq_v2", "compressed-tensors", "modelopt"]

SMALLEST_GROUP = 32  # Integer codes share a scale among a multiple of this many inputs.
FP8_GROUP = 64  # the same for FP8, if the kernels are to keep its codes
_COMPRESSED_FORMATS = (
    "dense",
    "naive-quantized",
    "int-quantized",
    "float-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)
# These transforms are multiplied into the weights. The others would have to run on activations.
_FUSED_TRANSFORMS = ("weight_input", "weight_output")
_MODELOPT_ALGORITHMS = (
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "NVFP4",
    "W4A16_NVFP4",
    "MXFP4",
    "W4A16_MXFP4",
    "W4A8_MXFP4_FP8",
    "MIXED_PRECISION",
)


@dataclass(frozen=True, slots=True)
class Quantization:
    method: Method | None = None
    # A row's last group may be short, so the number of scales alone doesn't tell a group's size.
    group_size: int | None = None
    fp8_blocks: tuple[tuple[int, int], ...] = ()  # the same, for FP8's rows and columns
    has_act_order: bool = False  # GPTQ's groups are not of consecutive inputs.
    # "int4", "int8", "fp8", "fp4" or "NVFP4". It serves only to estimate a size without headers.
    usual_codes: str | None = None


class _Unsupported(Exception):
    """Its message names what is not supported."""


class _Stated(msgspec.Struct, frozen=True):
    quant_method: str | None = None
    quant_algo: str | None = None


class _Fp8(msgspec.Struct, frozen=True):
    weight_block_size: tuple[int, int] | None = None


class _Awq(msgspec.Struct, frozen=True):
    bits: int = 4
    group_size: int = 128
    version: str | None = None
    format: str | None = None  # transformers' newer name for `version`
    backend: str | None = None


class _Gptq(msgspec.Struct, frozen=True):
    bits: int = 4
    group_size: int = 128
    desc_act: bool | None = False
    checkpoint_format: str | None = None
    format: str | None = None  # transformers' newer name for `checkpoint_format`
    is_marlin_format: bool = False


class _Weights(msgspec.Struct, frozen=True):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None


class _Scheme(msgspec.Struct, frozen=True):
    weights: _Weights | None = None
    format: str | None = None


class _Sparsity(msgspec.Struct, frozen=True):
    format: str = "dense"


class _TransformTarget(msgspec.Struct, frozen=True):
    location: str


class _Transform(msgspec.Struct, frozen=True):
    apply: list[_TransformTarget] = []


class _Transforms(msgspec.Struct, frozen=True):
    config_groups: dict[str, _Transform] = {}


class _CompressedTensors(msgspec.Struct, frozen=True):
    format: str = "dense"
    config_groups: dict[str, _Scheme] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: _Transforms | None = None


class _ModelOpt(msgspec.Struct, frozen=True):
    quant_algo: str | None = None
    moe_quant_algo: str | None = None
    quantized_layers: dict[str, _Stated] = {}


def stated_quantization(config: Mapping[str, Any]) -> object:
    """A multimodal model's config may have it within the text model's."""
    text = config.get("text_config")
    nested = text.get("quantization_config") if isinstance(text, dict) else None
    return config.get("quantization_config") or nested or config.get("compression_config")


def read_quantization(config: Mapping[str, Any]) -> Quantization:
    """Raises `StartupError` if the config names a quantization that we don't read."""
    stated = stated_quantization(config)
    if not stated:
        return Quantization()
    try:
        return _read(stated if isinstance(stated, dict) else {})
    except _Unsupported as unsupported:
        raise StartupError(
            f"This checkpoint's quantization, {unsupported}, is not supported: choose one in FP8, "
            "NVFP4, MXFP4, AWQ, GPTQ or compressed-tensors' int4 or int8, a GGUF file, or the "
            "original model."
        ) from None
    except msgspec.ValidationError as error:
        raise StartupError(
            f"This checkpoint's quantization_config can't be read ({error}): repair it."
        ) from None


def _read(stated: dict[str, Any]) -> Quantization:
    named = msgspec.convert(stated, _Stated)
    method = (named.quant_method or "").lower()
    # NVIDIA's NVFP4 builds of FP8 models still have a quant_method of "fp8".
    if named.quant_algo or "moe_quant_algo" in stated or method.startswith("modelopt"):
        codes = _read_modelopt(msgspec.convert(stated, _ModelOpt))
        return Quantization("modelopt", fp8_blocks=_fp8_blocks(stated), usual_codes=codes)
    match method:
        case "fp8":
            return Quantization("fp8", fp8_blocks=_fp8_blocks(stated), usual_codes="fp8")
        case "mxfp4":
            return Quantization("mxfp4")
        case "awq":
            return _read_awq(msgspec.convert(stated, _Awq))
        case "gptq":
            return _read_gptq(msgspec.convert(stated, _Gptq))
        case "compressed-tensors":
            return _read_compressed_tensors(msgspec.convert(stated, _CompressedTensors))
    raise _Unsupported(f"by {named.quant_method!r}" if method else "by an unknown method")


def _fp8_blocks(stated: dict[str, Any]) -> tuple[tuple[int, int], ...]:
    block = msgspec.convert(stated, _Fp8).weight_block_size
    return (block,) if block and min(block) > 0 else ()


def _read_modelopt(config: _ModelOpt) -> str:
    """Return the usual codes. Where formats are mixed, the smallest is that of most weights."""
    of_layers = [layer.quant_algo for layer in config.quantized_layers.values()]
    algorithms = list(filter(None, (config.quant_algo, config.moe_quant_algo, *of_layers)))
    for algorithm in algorithms:
        if algorithm.upper() not in _MODELOPT_ALGORITHMS:
            raise _Unsupported(f"modelopt's {algorithm!r}")
    named = " ".join(algorithms).upper()
    return "NVFP4" if "NVFP4" in named else "fp4" if "MXFP4" in named else "fp8"


def _read_awq(config: _Awq) -> Quantization:
    layout = (config.format or config.version or "gemm").lower()
    if layout != "gemm" or config.backend == "llm-awq":
        raise _Unsupported(f"AWQ in the layout {'llm-awq' if layout == 'gemm' else layout!r}")
    if config.bits != 4:
        raise _Unsupported(f"AWQ in {config.bits} bits")
    return Quantization("awq", _group_size("AWQ", config.group_size), usual_codes="int4")


def _read_gptq(config: _Gptq) -> Quantization:
    layout = (config.checkpoint_format or config.format or "gptq").lower()
    if config.is_marlin_format or layout not in ("gptq", "gptq_v2"):
        raise _Unsupported(f"GPTQ in the layout {'marlin' if layout == 'gptq' else layout!r}")
    if config.bits not in (4, 8):
        raise _Unsupported(f"GPTQ in {config.bits} bits")
    return Quantization(
        "gptq" if layout == "gptq" else "gptq_v2",
        _group_size("GPTQ", config.group_size),
        has_act_order=bool(config.desc_act),
        usual_codes=f"int{config.bits}",
    )


def _group_size(method: str, size: int) -> int | None:
    """A size of -1 stands for one group in each row."""
    if size != -1 and (size <= 0 or size % SMALLEST_GROUP):
        raise _Unsupported(f"{method} in groups of {size}")
    return None if size == -1 else size


def _read_compressed_tensors(config: _CompressedTensors) -> Quantization:
    schemes = list((config.config_groups or {}).values())
    for layout in (config.format, *(scheme.format for scheme in schemes if scheme.format)):
        if layout not in _COMPRESSED_FORMATS:
            raise _Unsupported(f"compressed-tensors in the format {layout!r}")
    if config.sparsity_config and config.sparsity_config.format != "dense":
        raise _Unsupported(f"compressed-tensors in the format {config.sparsity_config.format!r}")
    for transform in (config.transform_config or _Transforms()).config_groups.values():
        for target in transform.apply:
            if target.location not in _FUSED_TRANSFORMS:
                raise _Unsupported(f"compressed-tensors with a transform of {target.location!r}")
    weights = [scheme.weights for scheme in schemes if scheme.weights]
    for each in weights:
        _check_compressed_weights(each)
    blocks = tuple(each.block_structure for each in weights if each.block_structure)
    smallest = min(weights, key=lambda each: each.num_bits, default=None)
    codes = _compressed_codes(smallest) if smallest else None
    return Quantization("compressed-tensors", fp8_blocks=blocks, usual_codes=codes)


def _compressed_codes(weights: _Weights) -> str:
    if weights.type == "int":
        return f"int{weights.num_bits}"
    return "fp8" if weights.num_bits == 8 else "NVFP4" if weights.group_size == 16 else "fp4"


def _check_compressed_weights(weights: _Weights) -> None:
    height, width = weights.block_structure or (1, weights.group_size or -1)
    is_by_row = width == -1  # or by tensor
    match weights.type, weights.num_bits:
        case "int", 4 | 8:
            is_read = height == 1 and (is_by_row or width % SMALLEST_GROUP == 0)
        case "float", 8:
            is_read = weights.symmetric and (is_by_row or width % FP8_GROUP == 0)
        case "float", 4:
            is_read = weights.symmetric and (height, width) in ((1, 16), (1, 32))
        case _:
            is_read = False
    if not is_read or height < 1 or width < -1 or width == 0:
        kind = f"{'' if weights.symmetric else 'asymmetric '}{weights.type}{weights.num_bits}"
        shared = f"a {weights.strategy or 'tensor'}" if is_by_row else f"{height} x {width} weights"
        raise _Unsupported(f"compressed-tensors in {kind} with one scale for {shared}")
