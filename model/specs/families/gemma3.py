"""Gemma 3, without its image encoder: five windowed layers for each full one, GELU, and a norm on
both sides of every block.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from tercet.model.specs.config_fields import Count, Positive, read_fields, unusable
from tercet.model.specs.families.decoder import DecoderConfig, text_model
from tercet.model.specs.families.gguf_layout import (
    GgufLayout,
    GgufMetadata,
    decoder_layout,
    plus_one,
)
from tercet.model.specs.rope import RopeConfig, RopeSpec, read_rope
from tercet.model.specs.spec import (
    GEGLU,
    Activation,
    FeedForwardSpec,
    LayerSpec,
    MixerSpec,
    ModelSpec,
)
from tercet.model.specs.tensors import Scope

GGUF_NORMS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_LAYERS_OF_27B = 62


class GemmaConfig(DecoderConfig, frozen=True, kw_only=True):
    """What Gemma 3 and Gemma 4 share."""

    default_full_rope: ClassVar[Mapping[str, Any]] = {}

    max_position_embeddings: Count = 131072
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    final_logit_softcapping: Positive | None = None
    attn_logit_softcapping: None = None
    sliding_window_pattern: Count = 6
    # `rope_parameters` has an entry for each type of layer. These are their older forms.
    rope_theta: Positive | None = 1e6
    rope_local_base_freq: Positive = 1e4

    def slides(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.sliding_window_pattern != 0
        return self.of_layer(layer, "layer_types", self.layer_types) == "sliding_attention"

    def rope(self, slides: bool = False, head_dim: int | None = None) -> RopeSpec:
        by_type = self.rope_parameters or {"full_attention": dict(self.default_full_rope)}
        given = by_type.get("sliding_attention" if slides else "full_attention") or {}
        if not all(isinstance(each, dict | None) for each in by_type.values()):
            raise unusable("rope_parameters must have an entry for each type of layer")
        config = RopeConfig(
            max_position_embeddings=self.max_position_embeddings,
            rope_theta=self.rope_local_base_freq if slides else self.rope_theta,
            rope_parameters=given if slides else given | (self.rope_scaling or {}),
        )
        return read_rope(config, head_dim or self.heads().dim)

    def activation(self) -> Activation:
        return GEGLU

    def layer(self, scope: Scope, mixer: MixerSpec, feed_forward: FeedForwardSpec) -> LayerSpec:
        return LayerSpec(
            self.norm(scope, "input_layernorm"),
            mixer,
            self.norm(scope, "pre_feedforward_layernorm"),
            feed_forward,
            mixer_output_norm=self.norm(scope, "post_attention_layernorm"),
            feed_forward_output_norm=self.norm(scope, "post_feedforward_layernorm"),
        )

    def scaled(self, spec: ModelSpec) -> ModelSpec:
        scale, softcap = self.hidden_size**0.5, self.final_logit_softcapping
        return replace(spec, embedding_scale=scale, logit_softcap=softcap)


class Gemma3Config(GemmaConfig, frozen=True, kw_only=True):
    norm_offset: ClassVar[float] = 1.0

    vocab_size: Count = 262208
    num_hidden_layers: Count = 26
    sliding_window: int | None = 4096
    query_pre_attn_scalar: Positive = 256
    use_bidirectional_attention: Literal[False] | None = None


def read_gemma3(stated: Mapping[str, Any], root: Scope) -> ModelSpec:
    text, root = text_model(stated, root, ties_by_default=True)
    config = read_fields(text, Gemma3Config)

    def layer(index: int, scope: Scope) -> tuple[MixerSpec, FeedForwardSpec]:
        slides = config.slides(index)
        window = config.window(index, slides_by_default=slides)
        attention = replace(
            config.attention(scope, qk_norm=True, window=window),
            rope=config.rope(slides),
            scale=config.query_pre_attn_scalar**-0.5,
        )
        return attention, config.mlp(scope / "mlp")

    return config.scaled(config.model(root, layer))


def gguf_layout(file: GgufMetadata) -> GgufLayout:
    config = {
        "layer_types": file.layer_types(6),
        "final_logit_softcapping": file.get("final_logit_softcapping", float, 0.0) or None,
        "rope_local_base_freq": file.get("rope.freq_base_swa", float, 1e4),
    }
    norms = GGUF_NORMS | {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
    usual = file.without("final_logit_softcapping")
    layout = decoder_layout(usual, "gemma3_text", config, plus_one(norms))
    # The scores' scale is not recorded. llama.cpp knows the one model that differs by its depth.
    sizes = layout.config
    sizes["query_pre_attn_scalar"] = sizes["head_dim"]
    if sizes["num_hidden_layers"] == _LAYERS_OF_27B:
        sizes["query_pre_attn_scalar"] = sizes["hidden_size"] // sizes["num_attention_heads"]
    return replace(layout, root={**layout.root, **plus_one({"model.norm": "output_norm"})})
