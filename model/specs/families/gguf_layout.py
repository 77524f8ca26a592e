"""How llama.cpp's converter writes a family to GGUF, stated so that it can be undone.

A family's `gguf_layout` turns the file's metadata into the config that transformers would have, and
says where each of transformers' tensors lies in the file. The family's usual code then reads that
config, so there is still one description of each network. The tables here hold what the converter
does for nearly every family, and a family adds only its differences.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import msgspec

from tercet.model.specs.config_fields import Count, Positive, unusable, without_nulls
from tercet.model.specs.families.moe import NonNegative

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Swap:
    """Two axes that the converter exchanged within the rows, or the columns, of a tensor.

    From `start` on, what transformers orders as [groups, outer, inner, size] is stored as
    [groups, inner, outer, size].
    """

    outer: int
    inner: int
    size: int = 1
    groups: int = 1
    start: int = 0

    @property
    def stop(self) -> int:
        return self.start + self.groups * self.outer * self.inner * self.size


@dataclass(frozen=True, slots=True)
class Converted:
    """A tensor's name in GGUF, and what the converter did to it."""

    name: str
    rows: Swap | None = None
    columns: Swap | None = None
    values: Literal["plus_one", "negated_exp"] | None = None


Names = Mapping[str, str | Converted]


@dataclass(frozen=True, slots=True)
class GgufLayout:
    """A name in these tables stands for a whole tensor's name, or for a module's weight and bias.

    `layer` has the names within a layer. GGUF stacks a layer's experts, so theirs have no number.
    """

    config: dict[str, Any]
    layer: Names
    root: Names
    # Tensors that a file may hold in place of several, with the rows that each of those takes.
    fused: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    # Prefixes of the tensors that a file may hold, though the network has no use for them.
    unused: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class GgufMetadata:
    """One architecture's keys, without its prefix. The methods raise `StartupError`."""

    values: Mapping[str, Any]
    shapes: Mapping[str, tuple[int, ...]]  # of the file's tensors

    def get(self, key: str, kind: type[T] | Any, default: T) -> T:
        try:
            value: T = msgspec.convert(self.values[key], kind) if key in self.values else default
        except msgspec.ValidationError as error:
            raise unusable(f"{key} is wrong ({error})") from None
        return value

    def count(self, key: str, default: int | None = None) -> int:
        if (value := self.get(key, Count, default)) is None:
            raise unusable(f"{key} is missing")
        return value

    def renamed(self, keys: Mapping[str, str]) -> dict[str, Any]:
        return {ours: self.values[key] for key, ours in keys.items() if key in self.values}

    def pooling(self) -> dict[str, Any]:
        """The part of a config that says how to pool. llama-server normalizes every embedding."""
        mode = _POOLING_MODES.get(self.get("pooling_type", int, 0))
        stated = {"modules": ["Pooling", "Normalize"], "pooling_mode": mode}
        return {"pooling_config": stated} if mode else {}

    def without(self, *keys: str) -> "GgufMetadata":
        """For keys that a family reads for itself, and that `decoder_layout` would refuse."""
        return replace(self, values={k: v for k, v in self.values.items() if k not in keys})

    def of_layers(self, key: str, kind: Any = Count) -> list[int]:
        """A number for each layer, from a list or from one number that they all share."""
        layers = self._layers
        if (value := self.get(key, kind | list[kind], None)) is None:
            raise unusable(f"{key} is missing")
        values = value if isinstance(value, list) else [value] * layers
        if len(values) < layers:
            raise unusable(f"{key} names {len(values)} layers of {layers}")
        return values

    def layer_types(self, period: int) -> list[str]:
        """Unless the file says otherwise, all layers but every `period`th have the window."""
        pattern: int | list[bool] = 1
        if self.get("attention.sliding_window", int, 0):
            pattern = self.get("attention.sliding_window_pattern", Count | list[bool], period)
        if isinstance(pattern, int):
            pattern = [(layer + 1) % pattern != 0 for layer in range(self._layers)]
        if len(pattern) < self._layers:
            raise unusable(f"the pattern of windows names {len(pattern)} layers of {self._layers}")
        return ["sliding_attention" if slides else "full_attention" for slides in pattern]

    @property
    def _layers(self) -> int:
        _check_counts(self)
        return self.count("block_count")

    def with_values(self, values: Mapping[str, Any]) -> "GgufMetadata":
        return replace(self, values={**self.values, **values})

    def has_tensor(self, *names: str) -> bool:
        """Whether any layer has a tensor with one of these names."""
        endings = tuple(f".{name}" for name in names)
        return any(name.endswith(endings) for name in self.shapes)


_KEYS = {
    "feed_forward_length": "intermediate_size",
    "attention.sliding_window": "sliding_window",
    "attention.q_lora_rank": "q_lora_rank",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace",
}
# A key that is left out, or zero, has the default that llama.cpp gives it, not transformers'.
_DEFAULTS = {
    "rope_theta": 10000.0,
    "q_lora_rank": None,
    "num_experts": 0,
    "n_shared_experts": 0,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": False,
    "first_k_dense_replace": 0,
}
_YARN_KEYS = {
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
_POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}
_SCORING = {1: "softmax", 2: "sigmoid", 4: "sqrtsoftplus"}
# Time or memory grows with these before a tensor's shape, if any, can contradict them.
_MOST = {
    "block_count": 512,
    "expert_count": 2048,
    "attention.head_count": 1024,
    "attention.indexer.top_k": 2**16,
    "hyper_connection.sinkhorn_iterations": 1024,
}
# A file may give each of these as a list, with a value for each layer.
_PER_LAYER = (
    "attention.head_count",
    "attention.head_count_kv",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_used_count",
)
# Each of these changes the network without adding a tensor.
_UNSUPPORTED = ("attention.temperature_scale", "attn_logit_softcapping", "final_logit_softcapping")

_NOTHING: Mapping[str, Any] = {}
_ROOT = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}


def plus_one(names: Mapping[str, str]) -> dict[str, Converted]:
    """For norms whose weights transformers stores less one, and GGUF as they are applied."""
    return {ours: Converted(name, values="plus_one") for ours, name in names.items()}


def mlp_names(module: str, suffix: str = "") -> dict[str, str]:
    return {f"{module}.{part}_proj": f"ffn_{part}{suffix}" for part in ("gate", "up", "down")}


# A multi-token prediction head is one more layer, with these norms and `eh_proj` beside its own.
MTP_NORMS = {
    "enorm": "nextn.enorm",
    "hnorm": "nextn.hnorm",
    "shared_head.norm": "nextn.shared_head_norm",
}
_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "eh_proj": "nextn.eh_proj",
    **MTP_NORMS,
    **mlp_names("mlp"),
    **mlp_names("mlp.experts", "_exps"),
    **mlp_names("mlp.shared_experts", "_shexp"),
}


def decoder_layout(
    file: GgufMetadata,
    model_type: str,
    config: Mapping[str, Any] = _NOTHING,
    layer: Names = _NOTHING,
    *,
    permutes_rope: bool = False,
) -> GgufLayout:
    """The usual layout, with a family's own `config` and `layer` laid over it.

    llama.cpp's RoPE pairs neighbouring values in some families, and transformers' pairs the two
    halves of a head. For those the converter `permutes_rope`: it reorders query and key rows.
    """
    file = file.with_values(_common_to_layers(file))
    usual = _usual_config(file)
    heads, kv_heads = usual["num_attention_heads"], usual["num_key_value_heads"]
    dim, names = usual["head_dim"], dict[str, str | Converted](_LAYER)
    if permutes_rope:
        names["self_attn.q_proj"] = Converted("attn_q", Swap(2, dim // 2, groups=heads))
        names["self_attn.k_proj"] = Converted("attn_k", Swap(2, dim // 2, groups=kv_heads))
    kv = kv_heads * dim
    fused = {"attn_qkv": {"attn_q": heads * dim, "attn_k": kv, "attn_v": kv}}
    if file.has_tensor("ffn_gate_up_exps.weight"):
        width = file.count("expert_feed_forward_length")
        fused["ffn_gate_up_exps"] = {"ffn_gate_exps": width, "ffn_up_exps": width}
    return GgufLayout(
        {**usual, "model_type": model_type, **config}, {**names, **layer}, _ROOT, fused
    )


def _common_to_layers(file: GgufMetadata) -> dict[str, Any]:
    """One value in place of each list. A layer that lacks the part has a zero in the list."""
    common = {}
    for key in _PER_LAYER:
        if isinstance(listed := file.values.get(key), list):
            if len(values := set(listed) - {0}) > 1:
                raise unusable(f"{key} differs between layers, which is not supported")
            common[key] = next(iter(values), 0)
    return common


def _check_counts(file: GgufMetadata) -> None:
    for key, most in _MOST.items():
        stated = file.get(key, int | list[int], 0)
        if (count := max(stated, default=0) if isinstance(stated, list) else stated) > most:
            raise unusable(f"{key} is {count}, and the most that is read is {most}")


def _usual_config(file: GgufMetadata) -> dict[str, Any]:
    _check_counts(file)
    for key in _UNSUPPORTED:
        if file.values.get(key):
            raise unusable(f"{key} is not supported")
    if not file.get("attention.causal", bool, True):
        raise unusable("its attention is not causal, so it doesn't generate text")
    hidden, heads = file.count("embedding_length"), file.count("attention.head_count")
    dim = file.count("attention.key_length", max(1, hidden // heads))
    rotated = file.count("rope.dimension_count", dim)
    scoring = file.get("expert_gating_func", int, 0)
    stated = {
        # The last blocks may be for multi-token prediction (see `mtp_heads`).
        "num_hidden_layers": file.count("block_count")
        - file.get("nextn_predict_layers", NonNegative, 0),
        "vocab_size": next(iter(file.shapes.get("token_embd.weight", ())), 1),
        "tie_word_embeddings": "output.weight" not in file.shapes,
        "max_position_embeddings": file.count("context_length"),
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": file.count("attention.head_count_kv", heads),
        "head_dim": dim,
        "rms_norm_eps": file.get("attention.layer_norm_rms_epsilon", Positive, None),
        "attention_bias": file.has_tensor("attn_q.bias", "attn_qkv.bias", "attn_kv_a_mqa.bias"),
        "mlp_bias": file.has_tensor("ffn_up.bias"),
        # The share is multiplied by `dim` and rounded down, so it must not fall just short.
        "partial_rotary_factor": 1 if rotated == dim else math.nextafter(rotated / dim, math.inf),
        "rope_scaling": _rope_scaling(file),
        "scoring_func": _SCORING.get(scoring, f"number {scoring}") if scoring else None,
    }
    renamed = {key: value for key, value in file.renamed(_KEYS).items() if value != 0}
    return _DEFAULTS | renamed | without_nulls(stated) | file.pooling()


def _rope_scaling(file: GgufMetadata) -> dict[str, Any]:
    kind = file.get("rope.scaling.type", str, "linear")
    factor = file.get("rope.scaling.factor", float, file.get("rope.scale_linear", float, 0.0))
    if kind == "none" or (kind in ("linear", "yarn") and not factor):
        return {"rope_type": "default"}
    return {"rope_type": kind, "factor": factor, **file.renamed(_YARN_KEYS)}
