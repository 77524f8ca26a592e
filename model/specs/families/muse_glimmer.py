"""Muse Glimmer, without its image encoder.

Three layers with a window and RoPE come before each that has neither. Attention has a gate, and as
in Gemma every block has a norm on both sides.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from tercet.model.specs.config_fields import Count, Positive, read_fields
from tercet.model.specs.families.decoder import DecoderConfig, text_model
from tercet.model.specs.families.gemma3 import GGUF_NORMS
from tercet.model.specs.families.gguf_layout import (
    GgufLayout,
    GgufMetadata,
    Names,
    decoder_layout,
    plus_one,
)
from tercet.model.specs.spec import AttentionSpec, FeedForwardSpec, LayerSpec, MixerSpec, ModelSpec
from tercet.model.specs.tensors import Scope, UnweightedNormSpec


class MuseGlimmerConfig(DecoderConfig, frozen=True, kw_only=True):
    vocab_size: Count = 202048
    max_position_embeddings: Count = 131072
    hidden_size: Count = 6656
    intermediate_size: Count = 19968
    num_hidden_layers: Count = 52
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = 2
    head_dim: Count | None = 128
    hidden_activation: Literal["silu"] = "silu"
    rms_norm_eps: Positive = 1e-5
    post_norm_eps: Positive = 1e-8
    sliding_window: int | None = 2048
    layer_rope_theta: list[float] | None = None  # Only a 0, for no RoPE, has any effect.
    qk_scale_factor: Positive = 3.87
    output_multiplier: Positive = 26**-0.5
    final_logit_softcapping: Positive | None = 20.0

    def layer(self, scope: Scope, mixer: MixerSpec, feed_forward: FeedForwardSpec) -> LayerSpec:
        hidden, before, after = self.hidden_size, self.rms_norm_eps, self.post_norm_eps
        return LayerSpec(
            scope.norm("input_layernorm", hidden, before, offset=1),
            mixer,
            scope.norm("pre_feedforward_layernorm", hidden, before, offset=1),
            feed_forward,
            mixer_output_norm=scope.norm("post_attention_layernorm", hidden, after, offset=1),
            feed_forward_output_norm=scope.norm(
                "post_feedforward_layernorm", hidden, after, offset=1
            ),
        )


def read_muse_glimmer(stated: Mapping[str, Any], root: Scope) -> ModelSpec:
    text, root = text_model(stated, root)
    config = read_fields(text, MuseGlimmerConfig)

    def layer(index: int, scope: Scope) -> tuple[MixerSpec, FeedForwardSpec]:
        return _attention(config, index, scope), config.mlp(scope / "mlp")

    return replace(
        config.model(root, layer),
        embedding_norm=UnweightedNormSpec(config.hidden_size, config.rms_norm_eps),
        logit_scale=config.output_multiplier,
        logit_softcap=config.final_logit_softcapping,
    )


def _attention(config: MuseGlimmerConfig, index: int, scope: Scope) -> AttentionSpec:
    has_rope = is_local = (config.num_hidden_layers - 1 - index) % 4 != 0
    if config.layer_rope_theta is not None:
        has_rope = config.of_layer(index, "layer_rope_theta", config.layer_rope_theta) != 0
    window = config.window(index, slides_by_default=is_local)
    # GGUF gives these norms weights, and the queries' weights hold `qk_scale_factor`.
    usual = config.attention(scope, qk_norm="self_attn.q_norm.weight" in scope, window=window)
    heads = usual.heads
    norm = UnweightedNormSpec(heads.dim, config.rms_norm_eps)
    gate = scope.linear({"self_attn.gate_proj": heads.queries * heads.dim}, config.hidden_size)
    return replace(
        usual,
        rope=usual.rope if has_rope else None,
        scale=config.qk_scale_factor * heads.dim**-0.5,
        query_norm=usual.query_norm or norm,
        key_norm=usual.key_norm or norm,
        output_gate=gate,
    )


def gguf_layout(file: GgufMetadata) -> GgufLayout:
    types = file.layer_types(4)
    config = {
        "layer_types": types,
        "layer_rope_theta": [float(kind == "sliding_attention") for kind in types],
        "qk_scale_factor": 1.0,
        "output_multiplier": file.get("logit_scale", float, 1.0),
        "final_logit_softcapping": file.get("final_logit_softcapping", float, 0.0) or None,
    }
    names: Names = {**plus_one(GGUF_NORMS), "self_attn.gate_proj": "attn_gate"}
    usual = file.without("final_logit_softcapping")
    return decoder_layout(usual, "muse_glimmer_text", config, names, permutes_rope=True)
