"""Qwen3-Next and Qwen3.5: three gated delta nets for each layer of gated attention.

Qwen3.5 is published with a vision encoder, which `qwen_vision.py` reads. For text, its multi-axis
RoPE equals the plain one.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from tercet.model.specs.config_fields import Count, Positive, read_fields, unusable
from tercet.model.specs.families.decoder import text_model
from tercet.model.specs.families.gguf_layout import (
    MTP_NORMS,
    Converted,
    GgufLayout,
    GgufMetadata,
    Names,
    Swap,
    decoder_layout,
    mlp_names,
    plus_one,
)
from tercet.model.specs.families.moe import NonNegative
from tercet.model.specs.families.qwen3 import Qwen3MoeConfig
from tercet.model.specs.spec import (
    DeltaNetSpec,
    FeedForwardSpec,
    MixerSpec,
    ModelSpec,
    MoeSpec,
)
from tercet.model.specs.tensors import Scope


class Qwen3NextConfig(Qwen3MoeConfig, frozen=True, kw_only=True):
    norm_offset: ClassVar[float] = 1.0
    allows_partial_rope: ClassVar[bool] = True
    known_layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "linear_attention")

    intermediate_size: Count = 5632
    num_hidden_layers: Count = 48
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 2
    head_dim: Count | None = 256
    partial_rotary_factor: Positive | None = 0.25
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Count = 4
    linear_num_key_heads: Count = 16
    linear_key_head_dim: Count = 128
    linear_num_value_heads: Count = 32
    linear_value_head_dim: Count = 128
    num_experts: NonNegative = 512
    num_experts_per_tok: Count = 10
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    norm_topk_prob: bool = True

    def has_attention(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.full_attention_interval == 0
        return self.of_layer(layer, "layer_types", self.layer_types) != "linear_attention"

    def require_attention(self) -> None:
        if not any(map(self.has_attention, range(self.num_hidden_layers))):
            raise unusable("the model has no attention layer")

    def feed_forward(self, index: int, layer: Scope) -> FeedForwardSpec:
        routed, scope = super().feed_forward(index, layer), layer / "mlp"
        if not isinstance(routed, MoeSpec):
            return routed
        return replace(
            routed,
            shared_expert=self.mlp(scope / "shared_expert", self.shared_expert_intermediate_size),
            shared_expert_gate=scope.parameter("shared_expert_gate.weight", 1, self.hidden_size),
        )


class Qwen35MoeConfig(Qwen3NextConfig, frozen=True, kw_only=True):
    vocab_size: Count = 248320
    num_hidden_layers: Count = 40
    num_experts: NonNegative = 256
    num_experts_per_tok: Count = 8


class Qwen35Config(Qwen35MoeConfig, frozen=True, kw_only=True):
    hidden_size: Count = 4096
    intermediate_size: Count = 12288
    num_hidden_layers: Count = 32
    num_key_value_heads: Count | None = 4
    num_experts: NonNegative = 0


def read_qwen3_next(stated: Mapping[str, Any], root: Scope) -> ModelSpec:
    return _model(read_config(stated), root)


def read_qwen3_5(stated: Mapping[str, Any], root: Scope) -> ModelSpec:
    text, scope = text_model(stated, root)
    return _model(read_config(text), scope)


def read_config(text: Mapping[str, Any]) -> Qwen3NextConfig:
    if text["model_type"] == "qwen3_next":
        return read_fields(text, Qwen3NextConfig)
    return read_fields(text, Qwen35MoeConfig if "moe" in text["model_type"] else Qwen35Config)


def _model(config: Qwen3NextConfig, root: Scope) -> ModelSpec:
    def layer(index: int, scope: Scope) -> tuple[MixerSpec, FeedForwardSpec]:
        feed_forward = config.feed_forward(index, scope)
        if config.has_attention(index):
            return config.attention(scope, qk_norm=True, is_gated=True), feed_forward
        return delta_net(config, scope / "linear_attn"), feed_forward

    config.require_attention()
    return config.model(root, layer)


def delta_net(config: Qwen3NextConfig, scope: Scope) -> DeltaNetSpec:
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    if heads % key_heads:
        raise unusable(f"{heads} linear value heads can't share {key_heads} key heads evenly")
    hidden, values = config.hidden_size, heads * config.linear_value_head_dim
    qkv = 2 * key_heads * config.linear_key_head_dim + values
    large, small = (
        {"in_proj_qkv": qkv, "in_proj_z": values},
        {"in_proj_b": heads, "in_proj_a": heads},
    )
    is_interleaved = False
    if config.model_type == "qwen3_next":
        small = {"in_proj_ba": 2 * heads}
        if "in_proj_qkv.weight" not in scope:  # Only GGUF has Qwen3-Next's in Qwen3.5's order.
            large, is_interleaved = {"in_proj_qkvz": qkv + values}, True
    return DeltaNetSpec(
        key_heads=key_heads,
        key_dim=config.linear_key_head_dim,
        value_heads=heads,
        value_dim=config.linear_value_head_dim,
        qkvz=scope.linear(large, hidden),
        beta_and_dt=tuple(
            scope.parameter(f"{name}.weight", rows, hidden) for name, rows in small.items()
        ),
        is_interleaved=is_interleaved,
        convolution=(scope.parameter("conv1d.weight", qkv, 1, config.linear_conv_kernel_dim),),
        a_log=scope.parameter("A_log", heads),
        dt_bias=scope.parameter("dt_bias", heads),
        # Unlike the family's other norms, this one is stored with no offset.
        norm=scope.norm("norm", config.linear_value_head_dim, config.rms_norm_eps),
        output=scope.linear({"out_proj": hidden}, values),
    )


def qwen3_next_gguf_layout(file: GgufMetadata) -> GgufLayout:
    key_heads, heads = file.count("ssm.group_count"), file.count("ssm.time_step_rank")
    # Older files keep the large projection interleaved. Where it isn't, the small one must match.
    is_interleaved = file.has_tensor("ssm_in.weight")
    by_part = None if is_interleaved else Swap(2, key_heads, heads // key_heads)
    names: dict[str, str | Converted] = {
        "linear_attn.in_proj_qkvz": "ssm_in",
        "linear_attn.in_proj_ba": Converted("ssm_ba", by_part),
    }
    return _gguf_layout(file, "qwen3_next", names, reorders_heads=False)


def qwen3_5_gguf_layout(file: GgufMetadata) -> GgufLayout:
    model_type = "qwen3_5_moe" if file.has_tensor("ffn_gate_inp.weight") else "qwen3_5"
    return _gguf_layout(file, model_type, {}, reorders_heads=True)


def _gguf_layout(
    file: GgufMetadata, model_type: str, names: Names, *, reorders_heads: bool
) -> GgufLayout:
    """transformers has the value heads of one key head together. Reordered, they take turns."""
    key_heads, heads = file.count("ssm.group_count"), file.count("ssm.time_step_rank")
    key_dim, values = file.count("ssm.state_size"), file.count("ssm.inner_size")
    value_dim, queries_and_keys = values // heads, 2 * key_heads * key_dim
    config: dict[str, Any] = {
        "linear_conv_kernel_dim": file.count("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": key_dim,
        "linear_num_value_heads": heads,
        "linear_value_head_dim": value_dim,
        "full_attention_interval": file.count("full_attention_interval", 4),
        "norm_topk_prob": True,
    }
    if recurrent := file.get("attention.recurrent_layers", list[bool], None):
        config["layer_types"] = ["linear_attention" if r else "full_attention" for r in recurrent]

    def by_head(size: int = 1, start: int = 0) -> Swap | None:
        is_reordered = reorders_heads and heads > key_heads
        return Swap(key_heads, heads // key_heads, size, start=start) if is_reordered else None

    dt_bias = "ssm_dt" if file.has_tensor("ssm_dt") else "ssm_dt.bias"  # Ollama's has no suffix.
    shared = {
        "input_layernorm": Converted("attn_norm", values="plus_one"),
        "self_attn.q_norm": Converted("attn_q_norm", values="plus_one"),
        "self_attn.k_norm": Converted("attn_k_norm", values="plus_one"),
        "post_attention_layernorm": Converted("post_attention_norm", values="plus_one"),
        "linear_attn.in_proj_qkv": Converted("attn_qkv", by_head(value_dim, queries_and_keys)),
        "linear_attn.in_proj_z": Converted("attn_gate", by_head(value_dim)),
        "linear_attn.in_proj_b": Converted("ssm_beta", by_head()),
        "linear_attn.in_proj_a": Converted("ssm_alpha", by_head()),
        "linear_attn.conv1d": Converted("ssm_conv1d", by_head(value_dim, queries_and_keys)),
        "linear_attn.A_log": Converted("ssm_a", by_head(), values="negated_exp"),
        "linear_attn.dt_bias": Converted(dt_bias, by_head()),
        "linear_attn.norm": Converted("ssm_norm"),
        "linear_attn.out_proj": Converted("ssm_out", columns=by_head(value_dim)),
        "mlp.shared_expert_gate": Converted("ffn_gate_inp_shexp"),
    }
    names = {**shared, **mlp_names("mlp.shared_expert", "_shexp"), **plus_one(MTP_NORMS), **names}
    layout = decoder_layout(file, model_type, config, names)
    qkv = layout.fused["attn_qkv"]
    fused = {
        "attn_qkv": {**qkv, "attn_q": 2 * qkv["attn_q"]},  # Each query head has its gate.
        "attn_qkv_gate": {"attn_qkv": queries_and_keys + values, "attn_gate": values},
        "ssm_beta_alpha": {"ssm_beta": heads, "ssm_alpha": heads},
    }
    root = {**layout.root, "model.norm": Converted("output_norm", values="plus_one")}
    return replace(layout, root=root, fused={**layout.fused, **fused})
