"""What most families share: the keys of config.json and the tensor names that Llama established.

A family subclasses `DecoderConfig` with its own keys and defaults, and builds its layers from the
methods here. They raise `StartupError` for a config that can't work.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeVar

from tercet.model.specs.config_fields import Count, Positive, unusable
from tercet.model.specs.rope import RopeConfig, RopeSpec, context_length, read_rope
from tercet.model.specs.spec import (
    SWIGLU,
    Activation,
    AttentionSpec,
    FeedForwardSpec,
    Heads,
    LayerSpec,
    MixerSpec,
    MlpSpec,
    ModelSpec,
)
from tercet.model.specs.tensors import NormSpec, Scope

T = TypeVar("T")


def text_model(
    stated: Mapping[str, Any], root: Scope, *, ties_by_default: bool = False
) -> tuple[dict[str, Any], Scope]:
    """The config and the tensors of a text model, alone or inside a multimodal one.

    The config keeps the outer `model_type`, and the tensors answer to the names of a model alone.
    """
    scope, text = root.with_aliases(_multimodal_names), stated.get("text_config")
    if not isinstance(text, dict):
        return dict(stated), scope
    # transformers ties by the outer config, unless the checkpoint has an output head of its own.
    is_tied = stated.get("tie_word_embeddings", ties_by_default or text.get("tie_word_embeddings"))
    is_tied = bool(is_tied) and "lm_head.weight" not in scope
    return text | {"model_type": stated["model_type"], "tie_word_embeddings": is_tied}, scope


def _multimodal_names(name: str) -> Iterator[str]:
    yield name.replace("model.", "model.language_model.", 1)
    yield f"language_model.{name}"


class DecoderConfig(RopeConfig, frozen=True, kw_only=True):
    norm_offset: ClassVar[float] = 0.0  # Some families store each norm's weight less one.
    allows_partial_rope: ClassVar[bool] = False
    known_layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")

    model_type: str
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    sliding_window: int | None = None
    layer_types: list[str] | None = None

    def __post_init__(self) -> None:
        for layer_type in self.layer_types or ():
            if layer_type not in self.known_layer_types:
                raise unusable(
                    f"{self.model_type} has layers of the type {layer_type!r}, "
                    f"which is not one of {', '.join(self.known_layer_types)}"
                )

    def heads(self) -> Heads:
        queries = self.num_attention_heads
        kv = self.num_key_value_heads or queries
        if queries % kv:
            raise unusable(f"{queries} attention heads can't share {kv} key-value heads evenly")
        return Heads(queries, kv, self.head_dim or self.hidden_size // queries)

    def rope(self) -> RopeSpec:
        return read_rope(self, self.heads().dim, allow_partial=self.allows_partial_rope)

    def window(self, layer: int, *, slides_by_default: bool) -> int | None:
        """A layer's sliding window, as `layer_types` says, if the config has that list."""
        slides = slides_by_default
        if self.layer_types is not None:
            slides = self.of_layer(layer, "layer_types", self.layer_types) == "sliding_attention"
        if slides and self.sliding_window is not None and self.sliding_window < 1:
            raise unusable(f"sliding_window is {self.sliding_window}")
        return self.sliding_window if slides else None

    def of_layer(self, layer: int, key: str, values: Sequence[T]) -> T:
        """A list may go on past the last layer, to layers that we don't run."""
        if len(values) < self.num_hidden_layers:
            raise unusable(f"{key} names {len(values)} layers of {self.num_hidden_layers}")
        return values[layer]

    def norm(self, scope: Scope, name: str, size: int | None = None) -> NormSpec:
        return scope.norm(name, size or self.hidden_size, self.rms_norm_eps, self.norm_offset)

    def attention(
        self,
        layer: Scope,
        *,
        qkv_bias: bool | None = None,
        output_bias: bool | None = None,
        qk_norm: bool = False,
        window: int | None = None,
        is_gated: bool = False,
        heads: Heads | None = None,
    ) -> AttentionSpec:
        """Biases and heads are as the config says, unless the family says otherwise."""
        scope, heads, hidden = layer / "self_attn", heads or self.heads(), self.hidden_size
        queries, kv = heads.queries * heads.dim, heads.kv * heads.dim
        widths = {"q_proj": 2 * queries if is_gated else queries, "k_proj": kv, "v_proj": kv}
        qkv_bias = self.attention_bias if qkv_bias is None else qkv_bias
        output_bias = self.attention_bias if output_bias is None else output_bias
        return AttentionSpec(
            heads,
            qkv=scope.linear(widths, hidden, bias=qkv_bias),
            output=scope.linear({"o_proj": hidden}, queries, bias=output_bias),
            rope=self.rope(),
            window=window,
            query_norm=self.norm(scope, "q_norm", heads.dim) if qk_norm else None,
            key_norm=self.norm(scope, "k_norm", heads.dim) if qk_norm else None,
            is_gated=is_gated,
        )

    def activation(self) -> Activation:
        return SWIGLU

    def mlp(
        self,
        scope: Scope,
        width: int | None = None,
        *,
        bias: bool = False,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> MlpSpec:
        (gate, up, down), inner = names, width or self.intermediate_size
        return MlpSpec(
            gate=scope.linear({gate: inner}, self.hidden_size, bias=bias),
            up=scope.linear({up: inner}, self.hidden_size, bias=bias),
            down=scope.linear({down: self.hidden_size}, inner, bias=bias),
            activation=self.activation(),
        )

    def layer(self, scope: Scope, mixer: MixerSpec, feed_forward: FeedForwardSpec) -> LayerSpec:
        """A layer's two parts, with the norms and whatever else the family has around them."""
        return LayerSpec(
            self.norm(scope, "input_layernorm"),
            mixer,
            self.norm(scope, "post_attention_layernorm"),
            feed_forward,
        )

    def model(
        self,
        root: Scope,
        layer_parts: Callable[[int, Scope], tuple[MixerSpec, FeedForwardSpec]],
        body: str = "model",
    ) -> ModelSpec:
        """`layer_parts` takes a layer's index and scope. All but the head lies under `body`."""
        scope, vocabulary = root / body, (self.vocab_size, self.hidden_size)

        def layer(index: int) -> LayerSpec:
            own = scope / "layers" / index
            return self.layer(own, *layer_parts(index, own))

        head = root.embedding("lm_head.weight", *vocabulary)
        return ModelSpec(
            self.model_type,
            context_length(self, self.rope()),
            embedding=scope.embedding("embed_tokens.weight", *vocabulary),
            layers=tuple(map(layer, range(self.num_hidden_layers))),
            norm=self.norm(scope, "norm"),
            head=None if self.tie_word_embeddings else head,
        )
