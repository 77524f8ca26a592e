"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3, whose tokens attend only to those that an indexer chooses.

From GLM-5.2 on, most layers have no indexer, and reuse the choice of an earlier layer.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from tercet.model.specs.config_fields import Count, Positive, read_fields, unusable
from tercet.model.specs.families import deepseek_v3
from tercet.model.specs.families.gguf_layout import GgufLayout, GgufMetadata
from tercet.model.specs.spec import (
    FeedForwardSpec,
    IndexedLatentAttentionSpec,
    LayerNormSpec,
    MixerSpec,
    ModelSpec,
    TokenIndexerSpec,
)
from tercet.model.specs.tensors import Scope

_KEY_NORM_EPSILON = 1e-6
_GGUF_NAMES = {
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.k_norm": "indexer.k_norm",
    "self_attn.indexer.weights_proj": "indexer.proj",
}
_GLM_5_2_CONTEXT = 2**20


class DeepseekV32Config(deepseek_v3.DeepseekV3Config, frozen=True, kw_only=True):
    known_layer_types: ClassVar[tuple[str, ...]] = (
        "indexed_attention",
        "deepseek_sparse_attention",
    )
    indexer_rope_is_interleaved: ClassVar[bool] = False

    max_position_embeddings: Count = 163840
    index_topk: Count = 2048
    index_head_dim: Count = 128
    index_n_heads: Count = 64

    def has_indexer(self, layer: int) -> bool:
        return True


class GlmMoeDsaConfig(DeepseekV32Config, frozen=True, kw_only=True):
    indexer_rope_is_interleaved: ClassVar[bool] = True

    vocab_size: Count = 154880
    max_position_embeddings: Count = 202752
    hidden_size: Count = 6144
    intermediate_size: Count = 12288
    num_hidden_layers: Count = 78
    num_attention_heads: Count = 64
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Count | None = 2048
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    n_group: Count = 1
    topk_group: Count = 1
    index_n_heads: Count = 32
    indexer_rope_interleave: Literal[True] = True
    # Three ways to say which layers have an indexer. The first that is given decides.
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: str | list[Literal["full", "shared"]] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    def has_indexer(self, layer: int) -> bool:
        if types := self.indexer_types or self.index_topk_pattern:
            return self.of_layer(layer, "indexer_types", types) in ("full", "F")
        return max(layer - self.index_skip_topk_offset + 1, 0) % max(self.index_topk_freq, 1) == 0


def read_deepseek_v32(stated: Mapping[str, Any], root: Scope) -> ModelSpec:
    return _model(read_fields(stated, DeepseekV32Config), root)


def read_glm_moe_dsa(stated: Mapping[str, Any], root: Scope) -> ModelSpec:
    return _model(read_fields(stated, GlmMoeDsaConfig), root)


def _model(config: DeepseekV32Config, root: Scope) -> ModelSpec:
    def layer(index: int, scope: Scope) -> tuple[MixerSpec, FeedForwardSpec]:
        attention = deepseek_v3.latent_attention(config, scope / "self_attn")
        indexer = (
            _indexer(config, scope / "self_attn.indexer") if config.has_indexer(index) else None
        )
        mixer = IndexedLatentAttentionSpec(attention, config.index_topk, indexer)
        return mixer, config.feed_forward(index, scope)

    if not config.has_indexer(0):
        raise unusable("the first layer has no indexer")
    return config.model(root, layer)


def _indexer(config: DeepseekV32Config, scope: Scope) -> TokenIndexerSpec:
    heads, dim, rank = config.index_n_heads, config.index_head_dim, config.q_lora_rank
    if rank is None:
        raise unusable("the indexer needs a q_lora_rank")
    if dim < config.qk_rope_head_dim:
        raise unusable(
            f"RoPE can't turn {config.qk_rope_head_dim} values of an index_head_dim of {dim}"
        )
    weight, bias = scope.parameter("k_norm.weight", dim), scope.parameter("k_norm.bias", dim)
    return TokenIndexerSpec(
        query=scope.linear({"wq_b": heads * dim}, rank),
        key=scope.linear({"wk": dim}, config.hidden_size),
        key_norm=LayerNormSpec(weight, bias, _KEY_NORM_EPSILON),
        head_weights=scope.parameter("weights_proj.weight", heads, config.hidden_size),
        rope_is_interleaved=config.indexer_rope_is_interleaved,
    )


def deepseek_v32_gguf_layout(file: GgufMetadata) -> GgufLayout:
    layout = deepseek_v3.gguf_layout(file)
    config = {
        "model_type": "deepseek_v32",
        "index_n_heads": file.count("attention.indexer.head_count"),
        "index_head_dim": file.count("attention.indexer.key_length"),
        "index_topk": file.count("attention.indexer.top_k"),
    }
    return replace(layout, config=layout.config | config, layer={**layout.layer, **_GGUF_NAMES})


def glm_moe_dsa_gguf_layout(file: GgufMetadata) -> GgufLayout:
    layout = deepseek_v32_gguf_layout(file)
    has_indexer = file.get("attention.indexer.types", list[bool], None)
    if has_indexer is None:  # llama.cpp tells early files of GLM-5.2 by their context length.
        shares = file.count("context_length") >= _GLM_5_2_CONTEXT
        layers = range(file.count("block_count"))
        has_indexer = [not shares or layer < 2 or layer % 4 == 2 for layer in layers]
    types = ["full" if has else "shared" for has in has_indexer]
    return replace(
        layout,
        config=layout.config | {"model_type": "glm_moe_dsa", "indexer_types": types},
        unused=tuple(f"blk.{n}.indexer." for n, has in enumerate(has_indexer) if not has),
    )
