"""Idefics3 and SmolVLM: a SigLIP vision encoder, whose output is read by a dense decoder."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import msgspec

from tercet.model.specs.config_fields import Count, Positive, read_fields, unusable
from tercet.model.specs.families import llama, qwen3
from tercet.model.specs.spec import EncoderLayerSpec, LayerNormSpec, ModelSpec, SiglipEncoderSpec
from tercet.model.specs.tensors import Scope

MODEL_TYPES = ("idefics3", "smolvlm")
_DECODERS = {
    "llama": llama.read_llama,
    "mistral": llama.read_mistral,
    "qwen2": qwen3.read_qwen2,
    "qwen3": qwen3.read_qwen3,
}


class VisionConfig(msgspec.Struct, frozen=True):
    hidden_size: Count = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 16
    num_channels: Literal[3] = 3
    image_size: Count = 224
    patch_size: Count = 32
    hidden_act: Literal["gelu_pytorch_tanh", "gelu"] = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6

    @property
    def patches_across(self) -> int:
        return self.image_size // self.patch_size


class Idefics3Config(msgspec.Struct, frozen=True):
    text_config: dict[str, Any]
    vision_config: VisionConfig = VisionConfig()
    scale_factor: Count = 2  # Each token stands for a square of patches with this side.
    image_token_id: int = 128257
    tie_word_embeddings: bool = False

    def __post_init__(self) -> None:
        vision = self.vision_config
        if vision.hidden_size % vision.num_attention_heads:
            raise unusable("the vision encoder's heads don't divide its hidden_size")
        if not vision.patches_across or vision.patches_across % self.scale_factor:
            raise unusable(f"scale_factor doesn't divide {vision.patches_across} patches across")

    @property
    def tile_tokens(self) -> int:
        return (self.vision_config.patches_across // self.scale_factor) ** 2


def read_idefics3(stated: Mapping[str, Any], root: Scope) -> ModelSpec:
    config = read_fields(stated, Idefics3Config)
    tying = {"tie_word_embeddings": config.tie_word_embeddings}
    text = {"model_type": "llama"} | config.text_config | tying
    if (decoder := str(text["model_type"])) not in _DECODERS:
        raise unusable(f"the decoder {decoder!r} is not one of {', '.join(_DECODERS)}")
    spec = _DECODERS[decoder](text, root, "model.text_model")
    encoder = _vision_encoder(config, root / "model", spec.hidden_size)
    return replace(spec, model_type=stated["model_type"], vision_encoder=encoder)


def _vision_encoder(config: Idefics3Config, model: Scope, text_hidden: int) -> SiglipEncoderSpec:
    vision, scope = config.vision_config, model / "vision_model"
    hidden, inner, patch = vision.hidden_size, vision.intermediate_size, vision.patch_size

    def norm(own: Scope) -> LayerNormSpec:
        weight, bias = own.parameter("weight", hidden), own.parameter("bias", hidden)
        return LayerNormSpec(weight, bias, vision.layer_norm_eps)

    def layer(index: int) -> EncoderLayerSpec:
        own = scope / "encoder.layers" / index
        qkv = {f"self_attn.{part}_proj": hidden for part in "qkv"}
        return EncoderLayerSpec(
            attention_norm=norm(own / "layer_norm1"),
            qkv=own.linear(qkv, hidden, bias=True),
            output=own.linear({"self_attn.out_proj": hidden}, hidden, bias=True),
            mlp_norm=norm(own / "layer_norm2"),
            up=own.linear({"mlp.fc1": inner}, hidden, bias=True),
            down=own.linear({"mlp.fc2": hidden}, inner, bias=True),
        )

    embeddings, merged = scope / "embeddings", hidden * config.scale_factor**2
    return SiglipEncoderSpec(
        tile_size=vision.image_size,
        tile_tokens=config.tile_tokens,
        num_heads=vision.num_attention_heads,
        merged_across=config.scale_factor,
        gelu_is_exact=vision.hidden_act == "gelu",
        patch_weight=embeddings.parameter("patch_embedding.weight", hidden, 3, patch, patch),
        patch_bias=embeddings.parameter("patch_embedding.bias", hidden),
        position_embedding=embeddings.parameter(
            "position_embedding.weight", vision.patches_across**2, hidden
        ),
        layers=tuple(map(layer, range(vision.num_hidden_layers))),
        norm=norm(scope / "post_layernorm"),
        connector=model.linear({"connector.modality_projection.proj": text_hidden}, merged),
    )
