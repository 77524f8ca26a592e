"""The vision encoder that Qwen3.5, Qwen3.6, Qwen3.8 and Qwen4 share, and its `mmproj` file.

These families are also published without the encoder, so it is read apart from the decoder.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from tercet.model.specs.config_fields import Count, Positive, read_fields, unusable, without_nulls
from tercet.model.specs.families.gguf_layout import GgufMetadata, Names
from tercet.model.specs.spec import (
    EncoderLayerSpec,
    LayerNormSpec,
    ModelSpec,
    VariableResolutionEncoderSpec,
)
from tercet.model.specs.tensors import Scope

MODEL_TYPES = ("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp")
PROJECTOR_TYPE = "qwen3vl_merger"

# The published processors allow 16,384, but the encoder's attention grows with the square of this.
# llama.cpp has the same default.
_DEFAULT_MAX_TOKENS = 4096
_EPSILON = 1e-6
_SCOPE, _PATCHES = "model.visual", "patch_embed.proj"
_Few = Annotated[int, msgspec.Meta(gt=0, le=512)]


class _Rope(msgspec.Struct, frozen=True):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Positive = 10000.0


class VisionConfig(msgspec.Struct, frozen=True):
    depth: _Few = 27
    hidden_size: Count = 1152
    intermediate_size: Count = 4304
    num_heads: Count = 16
    hidden_act: Literal["gelu_pytorch_tanh", "gelu"] = "gelu_pytorch_tanh"
    in_channels: Literal[3] = 3
    patch_size: _Few = 16
    spatial_merge_size: _Few = 2
    temporal_patch_size: _Few = 2
    out_hidden_size: Count = 3584
    num_position_embeddings: Count = 2304
    rope_parameters: _Rope | None = None

    @property
    def token_side(self) -> int:
        """The pixels across one token."""
        return self.patch_size * self.spatial_merge_size

    def max_tokens(self, image_size: int | None) -> int:
        """Of one image. `image_size` is the operator's limit on its longer side."""
        return math.ceil(image_size / self.token_side) ** 2 if image_size else _DEFAULT_MAX_TOKENS


def states_encoder(config: Mapping[str, Any]) -> bool:
    has_config = isinstance(config.get("vision_config"), dict)
    is_left_out = config.get("language_model_only") is True
    return config.get("model_type") in MODEL_TYPES and has_config and not is_left_out


def has_weights(root: Scope) -> bool:
    return f"{_PATCHES}.weight" in _scope(root)


def with_encoder(
    spec: ModelSpec, config: Mapping[str, Any], root: Scope, image_size: int | None = None
) -> ModelSpec:
    """`spec` is the decoder's. Raises `StartupError` for an encoder that we can't run."""
    if spec.pooler or not states_encoder(config):
        return spec
    return replace(spec, vision_encoder=_encoder(config, root, spec.hidden_size, image_size))


def _encoder(
    config: Mapping[str, Any], root: Scope, text_hidden: int, image_size: int | None
) -> VariableResolutionEncoderSpec:
    vision, scope = read_fields(config["vision_config"], VisionConfig), _scope(root)
    hidden, inner, patch = vision.hidden_size, vision.intermediate_size, vision.patch_size
    positions, merged = vision.num_position_embeddings, hidden * vision.spatial_merge_size**2
    if vision.out_hidden_size != text_hidden:
        raise unusable(
            f"the vision encoder is for a model that is {vision.out_hidden_size} wide, "
            f"and this one is {text_hidden} wide"
        )
    if hidden % (4 * vision.num_heads):  # RoPE turns pairs of a head's values on two axes.
        raise unusable("the vision encoder's hidden_size is no multiple of 4 times its heads")
    if math.isqrt(positions) ** 2 != positions:
        raise unusable(f"the vision encoder's {positions} position embeddings are not a square")

    def norm(own: Scope) -> LayerNormSpec:
        weight, bias = own.parameter("weight", hidden), own.parameter("bias", hidden)
        return LayerNormSpec(weight, bias, _EPSILON)

    def layer(index: int) -> EncoderLayerSpec:
        own = scope / "blocks" / index
        return EncoderLayerSpec(
            attention_norm=norm(own / "norm1"),
            qkv=own.linear({"attn.qkv": 3 * hidden}, hidden, bias=True),
            output=own.linear({"attn.proj": hidden}, hidden, bias=True),
            mlp_norm=norm(own / "norm2"),
            up=own.linear({"mlp.linear_fc1": inner}, hidden, bias=True),
            down=own.linear({"mlp.linear_fc2": hidden}, inner, bias=True),
        )

    patches, merger = scope / _PATCHES, scope / "merger"
    if "weight.1" in patches:  # GGUF has a tensor for each of the two frames.
        names, shape = ["weight", "weight.1"], [hidden, 3, patch, patch]
    else:
        names, shape = ["weight"], [hidden, 3, vision.temporal_patch_size, patch, patch]
    return VariableResolutionEncoderSpec(
        max_tokens=vision.max_tokens(image_size),
        num_heads=vision.num_heads,
        merged_across=vision.spatial_merge_size,
        gelu_is_exact=vision.hidden_act == "gelu",
        rope_theta=(vision.rope_parameters or _Rope()).rope_theta,
        patch_weights=tuple(patches.parameter(name, *shape) for name in names),
        patch_bias=patches.parameter("bias", hidden),
        position_embedding=scope.parameter("pos_embed.weight", positions, hidden),
        layers=tuple(map(layer, range(vision.depth))),
        norm=norm(merger / "norm"),
        merger_up=merger.linear({"linear_fc1": merged}, merged, bias=True),
        merger_down=merger.linear({"linear_fc2": text_hidden}, merged, bias=True),
    )


def _scope(root: Scope) -> Scope:
    return root.with_aliases(lambda name: [name.removeprefix("model.")]) / _SCOPE


_GGUF_KEYS = {
    "vision.block_count": "depth",
    "vision.embedding_length": "hidden_size",
    "vision.feed_forward_length": "intermediate_size",
    "vision.attention.head_count": "num_heads",
    "vision.patch_size": "patch_size",
    "vision.spatial_merge_size": "spatial_merge_size",
    "vision.projection_dim": "out_hidden_size",
}
_GGUF_NAMES = {
    _PATCHES: "v.patch_embd",
    f"{_PATCHES}.weight.1": "v.patch_embd.weight.1",
    "pos_embed": "v.position_embd",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
}
_GGUF_LAYER_NAMES = {
    "norm1": "ln1",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "norm2": "ln2",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
}


def mmproj_layout(file: GgufMetadata) -> tuple[dict[str, Any], Names]:
    """The `vision_config` of an mmproj file, and where each of transformers' tensors lies in it."""
    kind = file.get("vision.projector_type", str, file.get("projector_type", str, ""))
    if kind != PROJECTOR_TYPE:
        raise unusable(f"its projector type is {kind!r:.40}, and only {PROJECTOR_TYPE} is read")
    if any(file.get("vision.is_deepstack_layers", list[bool], list[bool]())):
        raise unusable("it has DeepStack layers, so it is Qwen3-VL's")
    positions = next(iter(file.shapes.get("v.position_embd.weight", ())), None)
    config = file.renamed(_GGUF_KEYS) | without_nulls({"num_position_embeddings": positions})
    names = _GGUF_NAMES | {
        f"blocks.{index}.{ours}": f"v.blk.{index}.{name}"
        for index in range(read_fields(config, VisionConfig).depth)
        for ours, name in _GGUF_LAYER_NAMES.items()
    }
    return config, {f"{_SCOPE}.{ours}": name for ours, name in names.items()}
