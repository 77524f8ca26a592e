"""Mistral Small 3, Ministral 3 and Devstral 2, without their image encoder.

Mistral Small 3 is Mistral. The later ones, `ministral3`, also scale queries by their position.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from tercet.model.specs.config_fields import Count, Positive, read_fields, unusable
from tercet.model.specs.families.decoder import text_model
from tercet.model.specs.families.gguf_layout import GgufLayout, GgufMetadata, decoder_layout
from tercet.model.specs.families.llama import MistralConfig, read_mistral
from tercet.model.specs.spec import FeedForwardSpec, MixerSpec, ModelSpec, QueryScalingSpec
from tercet.model.specs.tensors import Scope

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Ministral3Config(MistralConfig, frozen=True, kw_only=True):
    vocab_size: Count = 131072
    max_position_embeddings: Count = 262144
    hidden_size: Count = 4096
    intermediate_size: Count = 14336
    num_hidden_layers: Count = 34
    num_attention_heads: Count = 32
    head_dim: Count | None = 128
    rms_norm_eps: Positive = 1e-5
    sliding_window: int | None = None


class _QueryScaling(msgspec.Struct, frozen=True):
    llama_4_scaling_beta: float | None = None


def read_mistral3(stated: Mapping[str, Any], root: Scope) -> ModelSpec:
    if not isinstance(inner := stated.get("text_config"), dict):
        raise unusable("text_config is missing")
    if (decoder := inner.get("model_type", "mistral")) not in ("mistral", "ministral3"):
        raise unusable(f"the decoder {decoder!r} is not one of mistral, ministral3")
    text, scope = text_model(stated, root, ties_by_default=True)
    return read_mistral(text, scope) if decoder == "mistral" else read_ministral3(text, scope)


def read_ministral3(stated: Mapping[str, Any], root: Scope) -> ModelSpec:
    config = read_fields(stated, Ministral3Config)
    parameters = config.rope_scaling or config.rope_parameters or _DEFAULT_ROPE
    config = msgspec.structs.replace(config, rope_scaling=parameters)
    scaling = None
    if beta := read_fields(parameters, _QueryScaling).llama_4_scaling_beta:
        scaling = QueryScalingSpec(beta, config.rope().original_max_position_embeddings)

    def layer(index: int, scope: Scope) -> tuple[MixerSpec, FeedForwardSpec]:
        window = config.window(index, slides_by_default=True)
        attention = config.attention(scope, qkv_bias=False, output_bias=False, window=window)
        return replace(attention, query_scaling=scaling), config.mlp(scope / "mlp")

    return config.model(root, layer)


def gguf_layout(file: GgufMetadata) -> GgufLayout:
    key = "attention.temperature_scale"
    layout = decoder_layout(file.without(key), "ministral3", permutes_rope=True)
    rope = layout.config["rope_scaling"]
    rope["llama_4_scaling_beta"] = file.get(key, float, 0.0)
    # `mscale` is not recorded, and llama.cpp takes it to be 1.
    if mscale_all_dim := file.get("rope.scaling.yarn_log_multiplier", float, 0.0):
        rope |= {"mscale": 1.0, "mscale_all_dim": mscale_all_dim}
    return layout
