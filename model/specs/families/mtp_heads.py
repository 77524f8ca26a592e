"""The multi-token prediction (MTP) heads that some families' checkpoints carry.

DeepSeek and GLM store the head as one more layer, and so does GGUF for every family. Qwen's
safetensors have it under `mtp`. Where a checkpoint has several, only the first is used.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any

from tercet.model.specs.config_fields import read_fields
from tercet.model.specs.drafts import MtpHeadSpec
from tercet.model.specs.families import deepseek_v3, glm4_moe, qwen3_next
from tercet.model.specs.families.decoder import DecoderConfig, text_model
from tercet.model.specs.spec import FeedForwardSpec, MixerSpec, ModelSpec
from tercet.model.specs.tensors import Scope

# The names of the embedding's norm, the hidden state's, the projection and the last norm.
_AS_A_LAYER = "enorm", "hnorm", "eh_proj", "shared_head.norm"
_QWEN = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"

# From a config, and the index and scope of the head's layer, to that layer's parts.
_Parts = tuple[DecoderConfig, MixerSpec, FeedForwardSpec]


def _qwen(stated: Mapping[str, Any], index: int, layer: Scope) -> _Parts:
    config = qwen3_next.read_config(text_model(stated, Scope())[0])
    attention = config.attention(layer, qk_norm=True, is_gated=True)
    return config, attention, config.feed_forward(index, layer)


def _glm(stated: Mapping[str, Any], index: int, layer: Scope) -> _Parts:
    config = read_fields(stated, glm4_moe.Glm4MoeConfig)
    return config, *glm4_moe.layer_parts(config, index, layer)


def _deepseek(stated: Mapping[str, Any], index: int, layer: Scope) -> _Parts:
    is_glm = stated["model_type"] == "glm4_moe_lite"
    kind = deepseek_v3.Glm4MoeLiteConfig if is_glm else deepseek_v3.DeepseekV3Config
    config = read_fields(stated, kind)
    attention = deepseek_v3.latent_attention(config, layer / "self_attn")
    return config, attention, config.feed_forward(index, layer)


_READERS: Mapping[str, Callable[[Mapping[str, Any], int, Scope], _Parts]] = {
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_text"), _qwen),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), _qwen),
    "glm4_moe": _glm,
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), _deepseek),
}


def read_mtp_head(
    model: ModelSpec, stated: Mapping[str, Any], tensor_names: Container[str]
) -> MtpHeadSpec | None:
    """The tensors decide whether there is one, since fine-tunes drop it and keep the config."""
    root, index = Scope(tensor_names), len(model.layers)
    as_a_layer = root / "model" / "layers" / index
    places = [
        (as_a_layer, as_a_layer, _AS_A_LAYER),
        *((mtp, mtp / "layers" / 0, _QWEN) for mtp in (root / "mtp", root / "model" / "mtp")),
    ]
    for scope, layer, (embedding_norm, hidden_norm, projection, norm) in places:
        if model.model_type in _READERS and f"{projection}.weight" in scope:
            config, mixer, feed_forward = _READERS[model.model_type](stated, index, layer)
            decoder = replace(
                model,
                layers=(config.layer(layer, mixer, feed_forward),),
                norm=config.norm(scope, norm),
                vision_encoder=None,
            )
            return MtpHeadSpec(
                config.norm(scope, embedding_norm),
                config.norm(scope, hidden_norm),
                scope.linear({projection: model.hidden_size}, 2 * model.hidden_size),
                decoder,
            )
    return None
