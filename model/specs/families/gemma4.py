"""Gemma 4, without its image and audio encoders.

It has Gemma 3's layers, with wider heads where there is no window. The small models (E2B, E4B) add
per-layer embeddings, and their last layers read the KV of earlier ones. The large ones use their
keys as values where there is no window, and 26B-A4B has experts beside each MLP.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

import msgspec

from tercet.model.specs.config_fields import Count, read_fields, unusable
from tercet.model.specs.families.decoder import text_model
from tercet.model.specs.families.gemma3 import GGUF_NORMS, GemmaConfig
from tercet.model.specs.families.gguf_layout import (
    GgufLayout,
    GgufMetadata,
    decoder_layout,
    mlp_names,
)
from tercet.model.specs.families.moe import NonNegative, read_experts
from tercet.model.specs.spec import (
    AttentionSpec,
    FeedForwardSpec,
    Heads,
    LayerSpec,
    MixerSpec,
    MlpAndMoeSpec,
    ModelSpec,
    MoeSpec,
    PerLayerEmbeddingSpec,
    PerLayerInputSpec,
    RouterSpec,
)
from tercet.model.specs.tensors import LinearSpec, NormSpec, Scope, UnweightedNormSpec

_GGUF_NAMES = {
    **GGUF_NORMS,
    **mlp_names("experts", "_exps"),
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
}
_GGUF_ROOT = {
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}


class _LayerHeads(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Config(GemmaConfig, frozen=True, kw_only=True):
    default_full_rope: ClassVar[Mapping[str, Any]] = {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
    }

    vocab_size: Count = 262144
    num_hidden_layers: Count = 30
    sliding_window: int | None = 512
    use_bidirectional_attention: Literal["vision"] | None = None
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    # transformers saves this in place of those two, by the numbers of the layers.
    per_layer_config: dict[str, _LayerHeads] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegative = 0
    use_double_wide_mlp: bool = False  # in the layers that share KV
    vocab_size_per_layer_input: NonNegative = 262144
    hidden_size_per_layer_input: NonNegative | None = 256
    enable_moe_block: bool = False
    num_experts: NonNegative | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    def slides(self, layer: int) -> bool:
        return layer < self.num_hidden_layers - 1 and super().slides(layer)

    def heads_of(self, layer: int) -> Heads:
        own = _LayerHeads()
        if self.per_layer_config is not None:
            listed = self.per_layer_config.items()
            own = next((h for n, h in listed if n.lstrip("0") == str(layer).lstrip("0")), own)
        elif not self.slides(layer):
            kv = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = _LayerHeads(self.global_head_dim, kv)
        return msgspec.structs.replace(
            self,
            head_dim=own.head_dim or self.head_dim,
            num_key_value_heads=own.num_key_value_heads or self.num_key_value_heads,
        ).heads()

    def kv_source(self, layer: int) -> int | None:
        """The last layer of the same type that has KV of its own, unless this one has."""
        owners = range(self.num_hidden_layers - self.num_kv_shared_layers)
        if layer in owners:
            return None
        alike = [owner for owner in owners if self.slides(owner) == self.slides(layer)]
        if not alike or self.heads_of(alike[-1]) != self.heads_of(layer):
            raise unusable(f"num_kv_shared_layers leaves layer {layer} no KV to read")
        return alike[-1]

    def layer(self, scope: Scope, mixer: MixerSpec, feed_forward: FeedForwardSpec) -> LayerSpec:
        per_layer_input = None
        if width := self.hidden_size_per_layer_input:
            per_layer_input = PerLayerInputSpec(
                gate=scope.linear({"per_layer_input_gate": width}, self.hidden_size),
                down=scope.linear({"per_layer_projection": self.hidden_size}, width),
                output_norm=self.norm(scope, "post_per_layer_input_norm"),
            )
        return replace(
            super().layer(scope, mixer, feed_forward),
            per_layer_input=per_layer_input,
            output_scale=scope.parameter("layer_scalar", 1),
        )


class Gemma4UnifiedConfig(Gemma4Config, frozen=True, kw_only=True):
    """The models whose images and audio need no encoder. Their text model is the same."""

    max_position_embeddings: Count = 262144
    sliding_window: int | None = 1024
    hidden_size_per_layer_input: NonNegative | None = 0


def read_gemma4(stated: Mapping[str, Any], root: Scope) -> ModelSpec:
    text, root = text_model(stated, root, ties_by_default=True)
    is_unified = "unified" in text["model_type"]
    config = read_fields(text, Gemma4UnifiedConfig if is_unified else Gemma4Config)

    def layer(index: int, scope: Scope) -> tuple[MixerSpec, FeedForwardSpec]:
        return _attention(config, index, scope), _feed_forward(config, index, scope)

    spec = config.scaled(config.model(root, layer))
    return replace(spec, per_layer_embedding=_per_layer_embedding(config, root / "model"))


def _attention(config: Gemma4Config, index: int, scope: Scope) -> AttentionSpec:
    slides, heads, source = config.slides(index), config.heads_of(index), config.kv_source(index)
    window = config.window(index, slides_by_default=True) if slides else None
    usual = config.attention(scope, qk_norm=True, window=window, heads=heads)
    parts = [0, 1, 2]  # which of the usual matrices give the queries, the keys and the values
    if source is not None:
        parts = [0]
    elif config.attention_k_eq_v and not slides:
        parts = [0, 1, 1]
    matrices, biases = usual.qkv.matrices, usual.qkv.biases
    return replace(
        usual,
        qkv=LinearSpec(
            tuple(matrices[n] for n in parts), tuple(biases[n] for n in parts if biases)
        ),
        rope=config.rope(slides, heads.dim),
        scale=1.0,
        key_norm=usual.key_norm if source is None else None,
        value_norm=UnweightedNormSpec(heads.dim, config.rms_norm_eps),
        kv_source=source,
    )


def _feed_forward(config: Gemma4Config, index: int, scope: Scope) -> FeedForwardSpec:
    is_wide = config.use_double_wide_mlp and config.kv_source(index) is not None
    mlp = config.mlp(scope / "mlp", config.intermediate_size * (2 if is_wide else 1))
    if not config.enable_moe_block:
        return mlp
    count, top_k, width = config.num_experts, config.top_k_experts, config.moe_intermediate_size
    if not (count and top_k and width) or top_k > count:
        raise unusable(f"top_k_experts is {top_k}, of {count} experts that are {width} wide")
    hidden, own = config.hidden_size, scope / "router"
    router = RouterSpec(
        own.parameter("proj.weight", count, hidden),
        top_k,
        expert_scales=own.parameter("per_expert_scale", count),
        norm=NormSpec(own.parameter("scale", hidden), config.rms_norm_eps, multiplier=hidden**-0.5),
    )
    return MlpAndMoeSpec(
        mlp,
        mlp_output_norm=config.norm(scope, "post_feedforward_layernorm_1"),
        moe_norm=config.norm(scope, "pre_feedforward_layernorm_2"),
        moe=MoeSpec(router, read_experts(config, scope / "experts", count, width)),
        moe_output_norm=config.norm(scope, "post_feedforward_layernorm_2"),
    )


def _per_layer_embedding(config: Gemma4Config, scope: Scope) -> PerLayerEmbeddingSpec | None:
    if not (width := config.hidden_size_per_layer_input):
        return None
    rows, total = config.vocab_size_per_layer_input, config.num_hidden_layers * width
    if rows < config.vocab_size:
        raise unusable(f"vocab_size_per_layer_input is {rows}, of {config.vocab_size} tokens")
    # The model divides the norm's input by sqrt(hidden_size), which equals a larger epsilon.
    epsilon = config.rms_norm_eps * config.hidden_size
    return PerLayerEmbeddingSpec(
        scope.disk_table("embed_tokens_per_layer.weight", rows, total),
        scope.linear({"per_layer_model_projection": total}, config.hidden_size),
        scope.norm("per_layer_projection_norm", width, epsilon),
    )


def gguf_layout(file: GgufMetadata) -> GgufLayout:
    """The file's `rope_freqs` stop the frequencies that "proportional" RoPE leaves still."""
    types, widths = file.layer_types(6), file.of_layers("feed_forward_length")
    kv_heads = file.of_layers("attention.head_count_kv")
    dims = {
        "sliding_attention": file.count("attention.key_length_swa"),
        "full_attention": file.count("attention.key_length"),
    }
    layers = range(file.count("block_count"))
    full = next((layer for layer in layers if types[layer] == "full_attention"), 0)
    owners = len(layers) - file.get("attention.shared_kv_layers", NonNegative, 0)
    if file.has_tensor("attn_qkv.weight"):
        raise unusable("Gemma 4 with fused queries, keys and values is not supported")
    config = {
        "layer_types": types,
        "per_layer_config": {
            str(n): {"head_dim": dims[types[n]], "num_key_value_heads": kv_heads[n]} for n in layers
        },
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in file.shapes,
        "num_kv_shared_layers": len(layers) - owners,
        "use_double_wide_mlp": widths[-1] != widths[0],
        "rope_parameters": {"full_attention": {}},
        "rope_local_base_freq": file.get("rope.freq_base_swa", float, 1e4),
        "final_logit_softcapping": file.get("final_logit_softcapping", float, 0.0) or None,
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": file.shapes.get("per_layer_token_embd.weight", (0,))[0],
        "enable_moe_block": file.has_tensor("ffn_gate_inp.weight"),
        "top_k_experts": file.get("expert_used_count", int, 0) or None,
    }
    first = {"feed_forward_length": widths[0], "attention.head_count_kv": kv_heads[0]}
    usual = file.without("final_logit_softcapping").with_values(first)
    layout = decoder_layout(usual, "gemma4_text", config, _GGUF_NAMES)
    # Published files keep the keys' and values' weights of the layers that read another's KV.
    unused = tuple(f"blk.{n}.attn_{part}" for n in layers if n >= owners for part in "kv")
    return replace(layout, root={**layout.root, **_GGUF_ROOT}, unused=unused)
