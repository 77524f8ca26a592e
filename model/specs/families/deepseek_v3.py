"""DeepSeek-V3 and R1: multi-head latent attention, and experts routed by groups.

Kimi-K2, the text model of Kimi-K2.5 and GLM-4.7-Flash are the same network in other sizes.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from tercet.model.specs.config_fields import Count, Positive, read_fields
from tercet.model.specs.families.decoder import text_model
from tercet.model.specs.families.gguf_layout import GgufLayout, GgufMetadata, decoder_layout
from tercet.model.specs.families.moe import GroupedMoeConfig, NonNegative
from tercet.model.specs.rope import RopeSpec, read_rope
from tercet.model.specs.spec import FeedForwardSpec, LatentAttentionSpec, MixerSpec, ModelSpec
from tercet.model.specs.tensors import ParameterSpec, Scope

_LATENT_NORM_EPSILON = 1e-6  # The model's own code doesn't give these norms `rms_norm_eps`.
_GGUF_NAMES = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",  # Newer files have the next two instead.
    "self_attn.k_b_proj": "attn_k_b",
    "self_attn.v_b_proj": "attn_v_b",
}


class DeepseekV3Config(GroupedMoeConfig, frozen=True, kw_only=True):
    known_layer_types: ClassVar[tuple[str, ...]] = ("full_attention",)
    vocab_size: Count = 129280
    max_position_embeddings: Count = 4096
    hidden_size: Count = 7168
    intermediate_size: Count = 18432
    num_hidden_layers: Count = 61
    num_attention_heads: Count = 128
    q_lora_rank: Count | None = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool = True
    num_experts: NonNegative = 256
    moe_intermediate_size: Count = 2048
    first_k_dense_replace: NonNegative = 3
    n_group: Count = 8
    topk_group: Count = 4
    routed_scaling_factor: Positive = 2.5

    def rope(self) -> RopeSpec:
        return read_rope(self, self.qk_rope_head_dim)


class Glm4MoeLiteConfig(DeepseekV3Config, frozen=True, kw_only=True):
    vocab_size: Count = 154880
    max_position_embeddings: Count = 202752
    hidden_size: Count = 2048
    intermediate_size: Count = 10240
    num_hidden_layers: Count = 47
    num_attention_heads: Count = 20
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Count | None = 768
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    num_experts: NonNegative = 64
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1536
    first_k_dense_replace: NonNegative = 1
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Positive = 1.8


def read_deepseek_v3(stated: Mapping[str, Any], root: Scope) -> ModelSpec:
    return _model(read_fields(stated, DeepseekV3Config), root)


def read_kimi_k25(stated: Mapping[str, Any], root: Scope) -> ModelSpec:
    text, scope = text_model(stated, root, ties_by_default=True)
    # transformers saves the layers under the name that the image encoder's are published with.
    saved = scope.with_aliases(lambda name: [name.replace(".layers.", ".blocks.", 1)])
    return read_deepseek_v3(text, saved)


def read_glm4_moe_lite(stated: Mapping[str, Any], root: Scope) -> ModelSpec:
    return _model(read_fields(stated, Glm4MoeLiteConfig), root)


def _model(config: DeepseekV3Config, root: Scope) -> ModelSpec:
    def layer(index: int, scope: Scope) -> tuple[MixerSpec, FeedForwardSpec]:
        return latent_attention(config, scope / "self_attn"), config.feed_forward(index, scope)

    return config.model(root, layer)


def latent_attention(config: DeepseekV3Config, scope: Scope) -> LatentAttentionSpec:
    hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
    latent, unrotated, rope = config.kv_lora_rank, config.qk_nope_head_dim, config.rope()
    query_dim, value_dim = unrotated + rope.dim, config.v_head_dim
    query_down, query = None, scope.linear({"q_proj": heads * query_dim}, hidden)
    if rank := config.q_lora_rank:
        norm = scope.norm("q_a_layernorm", rank, _LATENT_NORM_EPSILON)
        query_down = scope.linear({"q_a_proj": rank}, hidden, bias=bias), norm
        query = scope.linear({"q_b_proj": heads * query_dim}, rank)
    kv_up: tuple[ParameterSpec, ...]
    if "k_b_proj.weight" in scope:
        key_up = scope.parameter("k_b_proj.weight", heads, latent, unrotated).transposed()
        kv_up = key_up, scope.parameter("v_b_proj.weight", heads, value_dim, latent)
    else:
        kv_up = (scope.parameter("kv_b_proj.weight", heads * (unrotated + value_dim), latent),)
    scale = query_dim**-0.5
    if rope.rope_type != "default" and rope.mscale_all_dim:
        scale *= (1 + 0.1 * rope.mscale_all_dim * math.log(max(rope.factor, 1))) ** 2
    return LatentAttentionSpec(
        num_heads=heads,
        latent_dim=latent,
        unrotated_dim=unrotated,
        rope=rope,
        rope_is_interleaved=config.rope_interleave,
        scale=scale,
        query_down=query_down,
        query=query,
        kv_down=scope.linear({"kv_a_proj_with_mqa": latent + rope.dim}, hidden, bias=bias),
        latent_norm=scope.norm("kv_a_layernorm", latent, _LATENT_NORM_EPSILON),
        kv_up=kv_up,
        output=scope.linear({"o_proj": hidden}, heads * value_dim, bias=bias),
    )


def gguf_layout(file: GgufMetadata) -> GgufLayout:
    # In newer files, the keys without "_mla" describe the latent.
    key_dim = file.count("attention.key_length_mla", file.count("attention.key_length"))
    value_dim = file.count("attention.value_length_mla", file.count("attention.value_length"))
    rotated = file.count("rope.dimension_count")
    config = {
        "kv_lora_rank": file.count("attention.kv_lora_rank"),
        "qk_nope_head_dim": key_dim - rotated,
        "qk_rope_head_dim": rotated,
        "v_head_dim": value_dim,
        "partial_rotary_factor": 1,
    }
    layout = decoder_layout(file, "deepseek_v3", config, _GGUF_NAMES)
    # Only a tenth of `mscale_all_dim` is recorded. Every published model's `mscale` equals it.
    if mscale := 10 * file.get("rope.scaling.yarn_log_multiplier", float, 0.0):
        layout.config["rope_scaling"] |= {"mscale": mscale, "mscale_all_dim": mscale}
    return layout
