"""GLM-4.5 and GLM-4.6: attention that rotates half of each head, and DeepSeek-V3's mixture."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from tercet.model.specs.config_fields import Count, Positive, read_fields
from tercet.model.specs.families.gguf_layout import GgufLayout, GgufMetadata, decoder_layout
from tercet.model.specs.families.moe import GroupedMoeConfig, NonNegative
from tercet.model.specs.spec import (
    FeedForwardSpec,
    MixerSpec,
    ModelSpec,
)
from tercet.model.specs.tensors import Scope


class Glm4MoeConfig(GroupedMoeConfig, frozen=True, kw_only=True):
    known_layer_types: ClassVar[tuple[str, ...]] = ("full_attention",)
    allows_partial_rope: ClassVar[bool] = True

    vocab_size: Count = 151552
    max_position_embeddings: Count = 131072
    hidden_size: Count = 4096
    intermediate_size: Count = 10944
    num_hidden_layers: Count = 46
    num_attention_heads: Count = 96
    num_key_value_heads: Count | None = 8
    partial_rotary_factor: Positive | None = 0.5
    rms_norm_eps: Positive = 1e-5
    use_qk_norm: bool = False
    num_experts: NonNegative = 128
    moe_intermediate_size: Count = 1408
    first_k_dense_replace: NonNegative = 1


def read_glm4_moe(stated: Mapping[str, Any], root: Scope) -> ModelSpec:
    config = read_fields(stated, Glm4MoeConfig)
    return config.model(root, partial(layer_parts, config))


def layer_parts(
    config: Glm4MoeConfig, index: int, scope: Scope
) -> tuple[MixerSpec, FeedForwardSpec]:
    attention = config.attention(scope, output_bias=False, qk_norm=config.use_qk_norm)
    return attention, config.feed_forward(index, scope)


def gguf_layout(file: GgufMetadata) -> GgufLayout:
    config = {"use_qk_norm": file.has_tensor("attn_q_norm.weight")}
    names = {"post_attention_layernorm": "post_attention_norm"}
    return decoder_layout(file, "glm4_moe", config, names)
