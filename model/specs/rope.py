"""Rotary position embedding (RoPE), as configs state it under its older and newer names."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from tercet.model.specs.config_fields import Count, Positive, read_fields, unusable, without_nulls

_REQUIRED_KEYS: Mapping[str, tuple[str, ...]] = {
    "default": (),
    "linear": ("factor",),
    "dynamic": (),  # It equals the default up to max_position_embeddings, where the context ends.
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "proportional": (),
}


class RopeSpec(msgspec.Struct, frozen=True):
    """All fields but `dim` and `frequency_divisors` have the names that config.json gives them."""

    dim: int  # how many of a head's values are rotated
    rope_type: str
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]  # YaRN takes logarithms to this base.
    original_max_position_embeddings: Count
    factor: Positive
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    # "proportional" RoPE has the frequencies of the whole head, and turns only the first of them.
    partial_rotary_factor: Positive = 1.0
    # M-RoPE: how many frequencies go by time, by rows and by columns. The default is Qwen3.5's.
    mrope_section: tuple[int, ...] = (11, 11, 10)
    # GGUF has Llama 3's scaling worked out, as what each frequency is divided by.
    frequency_divisors: tuple[Positive, ...] = ()


class RopeConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The keys of config.json that decide positions."""

    max_position_embeddings: Count
    original_max_position_embeddings: Count | None = None
    rope_theta: Positive | None = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: Positive | None = None


class _Share(msgspec.Struct, frozen=True):
    partial_rotary_factor: Positive


def read_rope(config: RopeConfig, head_dim: int, *, allow_partial: bool = False) -> RopeSpec:
    """Raises `StartupError`. Only some families' own code rotates part of a head when asked to."""
    given = without_nulls(config.rope_scaling or config.rope_parameters or {})
    if any(isinstance(value, dict) for value in given.values()):
        raise unusable("RoPE parameters that differ by layer are not supported")
    rope_type = str(given.get("rope_type", given.get("type", "default")))
    if rope_type not in _REQUIRED_KEYS:
        raise unusable(f"the RoPE type {rope_type!r} is not one of {', '.join(_REQUIRED_KEYS)}")
    if missing := [key for key in _REQUIRED_KEYS[rope_type] if key not in given]:
        raise unusable(f"{rope_type} RoPE scaling needs {', '.join(missing)}")
    if config.original_max_position_embeddings:
        given["original_max_position_embeddings"] = config.original_max_position_embeddings
    defaults = {
        "rope_theta": config.rope_theta or 10000.0,
        "original_max_position_embeddings": config.max_position_embeddings,
        "partial_rotary_factor": config.partial_rotary_factor or 1.0,
        "factor": 1.0,
    }
    share = read_fields(defaults | given, _Share).partial_rotary_factor
    if rope_type == "proportional":
        share = 1
    else:
        given["partial_rotary_factor"] = 1.0
    if share != 1 and not allow_partial:
        raise unusable("a partial_rotary_factor is not supported")
    dim = int(head_dim * share)
    if not 0 < dim + dim % 2 <= head_dim:  # Values are rotated in pairs.
        raise unusable(f"rotary embedding can't turn {dim} values of a head_dim of {head_dim}")
    rope = read_fields(defaults | given | {"rope_type": rope_type, "dim": dim}, RopeSpec)
    if len(rope.frequency_divisors) not in (0, dim // 2):
        raise unusable(
            f"RoPE has {dim // 2} frequencies, and {len(rope.frequency_divisors)} divisors"
        )
    if rope_type == "yarn" and "factor" not in given:
        implied = config.max_position_embeddings / rope.original_max_position_embeddings
        return msgspec.structs.replace(rope, factor=implied)
    return rope


def context_length(config: RopeConfig, rope: RopeSpec) -> int:
    # Qwen's way to a longer context is to add YaRN and leave max_position_embeddings alone.
    stretched = rope.original_max_position_embeddings * rope.factor
    return max(config.max_position_embeddings, int(stretched) if rope.rope_type == "yarn" else 0)
