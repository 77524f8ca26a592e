"""Inkling 2, without its image encoder and its draft head. In Mini, the middle layers run 3 times.

Attention has a relative position bias and, in five layers of six, a window. Short convolutions
follow the keys, the values and every sublayer, and the residual stream is an attention over blocks
of layers. Tensors have the names that they are published with, which transformers saves too.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from tercet.model.specs.config_fields import Count, Positive, read_fields, unusable, without_nulls
from tercet.model.specs.families.gguf_layout import (
    GgufLayout,
    GgufMetadata,
    decoder_layout,
)
from tercet.model.specs.families.moe import MoeConfig, NonNegative, stacked_experts
from tercet.model.specs.spec import (
    Activation,
    AttentionResidualSpec,
    ConvolutionSpec,
    Heads,
    LayerSpec,
    MessageGateSpec,
    ModelSpec,
    MoeSpec,
    RelativeAttentionSpec,
)
from tercet.model.specs.tensors import LinearSpec, ParameterSpec, Scope, UnweightedNormSpec

# Published configs have the first name of each pair, and transformers saves the second.
_SAVED_AS = {
    "sliding_window": "sliding_window_size",
    "sconv_kernel_size": "conv_kernel_size",
    "model_max_length": "max_position_embeddings",
    "intermediate_size": "moe_intermediate_size",
    "routed_scaling_factor": "route_scale",
}
_LOOP_KEYS = {
    "core_start": "loop_layer_index_start",
    "core_end": "loop_layer_index_end",
    "num_passes": "loop_num_passes",
    "gate_rank": "loop_gate_rank",
}
_GATED_INPUTS = {"attn": "q", "k": "k", "v": "v", "mlp": "ffn"}  # and GGUF's names for them
_GGUF_NAMES = {
    "attn_norm": "attn_norm",
    "attn.wq_du": "attn_q",
    "attn.wr_du": "attn_rel",
    "attn.attn_sink_proj": "attn_sink_proj",
    "attn.gate_attn": "attn_gate",
    "attn.wo_ud": "attn_output",
    "attn.q_l2_clip.scale": "attn_q_clip.weight",
    "attn.rel_l2_clip.scale": "attn_rel_clip.weight",
    "attn.rel_logits_proj.transposed": "attn_rel_bias.weight",
    **{f"{part}_input_norm": f"attn_{part}_inp_norm" for part in "qkv"},
    **{f"attn.w{part}_dv": f"attn_{part}" for part in "kv"},
    **{f"attn.{part}_sconv": f"attn_{part}_conv" for part in "kv"},
    **{f"attn.{part}_sconv.weight_proj": f"attn_{part}_conv_proj.weight" for part in "kv"},
    "attn_sconv": "attn_post_conv",
    "mlp_norm": "ffn_norm",
    "mlp.gate.bias": "exp_probs_b.bias",
    "mlp_sconv": "ffn_post_conv",
    "message_queries": "loop_msg_query.weight",
    **{
        f"controllers.{ours}.{part}_weight": f"loop_{name}_ctrl_{part}.weight"
        for ours, name in _GATED_INPUTS.items()
        for part in ("down", "gain", "forget")
    },
}
_GGUF_KEYS = {
    "vocab_size_unpadded": "unpadded_vocab_size",
    "attention.key_length_swa": "swa_head_dim",
    "attention.relative_length": "d_rel",
    "attention.relative_extent": "rel_extent",
    "attention.qk_clip": "qk_l2_clip_threshold",
    "attention.relative_clip": "rel_l2_clip_threshold",
    "attention.log_scale_floor": "log_scaling_n_floor",
    "attention.log_scale_alpha": "log_scaling_alpha",
    "shortconv.l_cache": "conv_kernel_size",
    "activation.situ_beta": "mlp_gate_softcap",
    "activation.situ_linear_beta": "mlp_up_softcap",
    "attn_res.block_size": "n_layers_per_attn_res_block",
    "final_logit_softcapping": "final_logit_softcapping",
    "loop.start": "loop_layer_index_start",
    "loop.end": "loop_layer_index_end",
    "loop.count": "loop_num_passes",
    "loop.gate_rank": "loop_gate_rank",
}


class Inkling2Config(MoeConfig, frozen=True, kw_only=True):
    known_layer_types: ClassVar[tuple[str, ...]] = ("hybrid", "hybrid_sliding")
    scoring: ClassVar[str] = "sigmoid"

    vocab_size: Count = 201024
    unpadded_vocab_size: Count = 200058
    max_position_embeddings: Count = 1048576
    hidden_size: Count = 4608
    intermediate_size: Count = 2304  # There is no dense MLP.
    num_hidden_layers: Count = 48
    num_attention_heads: Count = 48
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    swa_num_attention_heads: Count = 48
    swa_num_key_value_heads: Count = 8
    swa_head_dim: Count = 128
    sliding_window_size: Count = 1024
    local_layer_ids: list[int] | None = None  # those with a window, if there are no `layer_types`
    d_rel: Count = 16
    rel_extent: Count = 1024
    log_scaling_n_floor: Count = 128000
    log_scaling_alpha: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 0.1
    qk_l2_clip_threshold: Positive = 512**0.5
    rel_l2_clip_threshold: Positive = 8.0
    conv_kernel_size: Count = 4
    n_layers_per_attn_res_block: Count = 6
    num_experts: NonNegative = 384
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 2304
    route_scale: Positive = 8.0
    mlp_gate_softcap: Positive = 4.0
    mlp_up_softcap: Positive = 25.0
    final_logit_softcapping: Positive = 30.0
    loop_layer_index_start: NonNegative = 0
    loop_layer_index_end: NonNegative = 0
    loop_num_passes: Annotated[int, msgspec.Meta(gt=0, le=64)] = 1
    loop_gate_rank: Count = 64
    # Another value in any of these would be another network.
    q_bias: Literal[False] = False
    o_bias: Literal[False] = False
    n_shared_experts: Literal[0] = 0
    use_value_norm_no_gamma: Literal[True] = True
    attn_res_normalize_values: Literal[True] = True

    @property
    def loop(self) -> range:
        return range(self.loop_layer_index_start, self.loop_layer_index_end)

    def slides(self, layer: int) -> bool:
        if self.layer_types is not None:
            return self.of_layer(layer, "layer_types", self.layer_types) == "hybrid_sliding"
        return layer % 6 != 5 if self.local_layer_ids is None else layer in self.local_layer_ids

    def heads_of(self, layer: int) -> Heads:
        if not self.slides(layer):
            return self.heads()
        return msgspec.structs.replace(
            self,
            num_attention_heads=self.swa_num_attention_heads,
            num_key_value_heads=self.swa_num_key_value_heads,
            head_dim=self.swa_head_dim,
        ).heads()

    def activation(self) -> Activation:
        return Activation(gate_softcap=self.mlp_gate_softcap, up_softcap=self.mlp_up_softcap)


class Inkling2LoopConfig(Inkling2Config, frozen=True, kw_only=True):
    hidden_size: Count = 2304
    num_hidden_layers: Count = 24
    num_attention_heads: Count = 24
    swa_num_attention_heads: Count = 24
    log_scaling_n_floor: Count = 8192
    num_experts: NonNegative = 128
    moe_intermediate_size: Count = 1152
    loop_layer_index_start: NonNegative = 6
    loop_layer_index_end: NonNegative = 18
    loop_num_passes: Annotated[int, msgspec.Meta(gt=0, le=64)] = 3


def read_inkling2(stated: Mapping[str, Any], root: Scope) -> ModelSpec:
    config, scope = _read_config(stated), root.with_aliases(_other_names) / "model.llm"
    hidden, loop, block = config.hidden_size, config.loop, config.n_layers_per_attn_res_block
    if loop and (not loop.start or loop.start % block or loop.stop % block):
        raise unusable(f"the loop must be of whole blocks of {block} layers, after the first block")
    if loop.stop > config.num_hidden_layers or config.unpadded_vocab_size > config.vocab_size:
        raise unusable("the loop goes past the last layer, or unpadded_vocab_size past vocab_size")

    def layer(index: int) -> LayerSpec:
        own = scope / "layers" / index
        return LayerSpec(
            config.norm(own, "attn_norm" if config.slides(index) else "q_input_norm"),
            _attention(config, index, own / "attn"),
            config.norm(own, "mlp_norm"),
            _moe(config, own / "mlp"),
            attention_residual=_attention_residual(config, index, scope),
            passes=config.loop_num_passes if index in loop else 1,
        )

    embedding, head = (
        scope.embedding(f"{name}.weight", config.vocab_size, hidden).rows(
            0, config.unpadded_vocab_size
        )
        for name in ("embed", "unembed")
    )
    return ModelSpec(
        config.model_type,
        config.max_position_embeddings,
        embedding,
        layers=tuple(map(layer, range(config.num_hidden_layers))),
        norm=config.norm(scope, "norm"),
        head=head,
        head_query=scope.parameter("attn_res.output_query", hidden),
        embedding_norm=config.norm(scope, "embed_norm"),
        logit_softcap=config.final_logit_softcapping,
    )


def _read_config(stated: Mapping[str, Any]) -> Inkling2Config:
    text = stated.get("text_config")
    text = without_nulls(text if isinstance(text, dict) else stated)
    loop = text.get("loop_config")
    fields = {saved: text[key] for key, saved in _SAVED_AS.items() if key in text} | text
    if isinstance(loop, dict):
        fields |= {saved: loop[key] for key, saved in _LOOP_KEYS.items() if key in loop}
    model_type = fields["model_type"] = stated["model_type"]
    return read_fields(fields, Inkling2LoopConfig if "loop" in model_type else Inkling2Config)


def _other_names(name: str) -> Iterator[str]:
    """GGUF's layout knows the layers by the usual prefix."""
    yield name.replace("model.llm.", "model.", 1)


def _attention(config: Inkling2Config, index: int, scope: Scope) -> RelativeAttentionSpec:
    heads, slides, hidden = config.heads_of(index), config.slides(index), config.hidden_size
    count, width, taps = heads.queries, config.d_rel, config.conv_kernel_size
    queries, kv = count * heads.dim, heads.kv * heads.dim
    extent = config.sliding_window_size if slides else config.rel_extent
    bias_table = scope.parameter("rel_logits_proj.proj", width, extent)
    if "rel_logits_proj.transposed" in scope:  # as GGUF has it
        bias_table = scope.parameter("rel_logits_proj.transposed", extent, width).transposed()

    def convolution(own: Scope) -> ConvolutionSpec:
        if slides or "weight" in own:  # GGUF has every convolution in this one form.
            return ConvolutionSpec(
                own.parameter("weight", kv, 1, taps), heads=0 if slides else heads.kv
            )
        return ConvolutionSpec(own.parameter("static_w", taps, kv), True, heads.kv)

    def projection(part: str) -> LinearSpec:
        own = scope.linear({f"w{part}_dv": kv}, hidden)
        if slides:
            return own
        return LinearSpec(
            (*own.matrices, scope.matrix(f"{part}_sconv.weight_proj", heads.kv * taps, hidden))
        )

    outputs = {
        "wq_du": queries,
        "wr_du": count * width,
        "attn_sink_proj": count,
        "gate_attn": queries,
    }
    return RelativeAttentionSpec(
        heads,
        window=config.sliding_window_size if slides else None,
        query=scope.linear(outputs, hidden),
        key=projection("k"),
        value=projection("v"),
        key_convolution=convolution(scope / "k_sconv"),
        value_convolution=convolution(scope / "v_sconv"),
        value_norm=UnweightedNormSpec(heads.dim, config.rms_norm_eps),
        query_scale=scope.parameter("q_l2_clip.scale", count, heads.dim),
        bias_scale=scope.parameter("rel_l2_clip.scale", count, width),
        bias_table=bias_table,
        query_and_key_clip=config.qk_l2_clip_threshold,
        bias_clip=config.rel_l2_clip_threshold,
        growth=0.0 if slides else config.log_scaling_alpha,
        onset=config.log_scaling_n_floor,
        output=scope.linear({"wo_ud": hidden}, queries),
    )


def _moe(config: Inkling2Config, scope: Scope) -> MoeSpec:
    count, width, hidden = config.expert_count, config.moe_intermediate_size, config.hidden_size
    router = replace(
        config.router(scope),
        scoring="sigmoid",
        scale=config.route_scale,
        selection_bias=scope.parameter("gate.bias", count),
    )
    if "experts.0.gate_proj.weight" in scope:  # GGUF has them as the other families do.
        return MoeSpec(router, config.experts(scope / "experts", width))
    gate_up = scope.matrix("experts.w13_weight", count, 2 * width, hidden)
    down = scope.matrix("experts.w2_weight", count, hidden, width)
    stacks = gate_up.every_other_row(0), gate_up.every_other_row(1), down
    return MoeSpec(router, stacked_experts(stacks, config.activation()))


def _attention_residual(config: Inkling2Config, index: int, model: Scope) -> AttentionResidualSpec:
    own, hidden, slides = model / "layers" / index, config.hidden_size, config.slides(index)
    shape = (hidden,) if slides else (3, hidden)
    mixer_queries = model.parameter(f"attn_res.attn_queries.{index - 1}", *shape)
    mixer, feed_forward = (
        ConvolutionSpec(own.parameter(f"{name}_sconv.weight", hidden, 1, config.conv_kernel_size))
        for name in ("attn", "mlp")
    )
    return AttentionResidualSpec(
        starts_block=index % config.n_layers_per_attn_res_block == 0,
        mixer_queries=mixer_queries if index else None,
        feed_forward_query=model.parameter(f"attn_res.mlp_queries.{index}", hidden),
        key_and_value_norms=tuple(config.norm(own, f"{n}_input_norm") for n in "kv" if not slides),
        mixer_convolution=mixer,
        feed_forward_convolution=feed_forward,
        message_gates=tuple(_message_gates(config, index, model)) if index in config.loop else (),
    )


def _message_gates(config: Inkling2Config, index: int, model: Scope) -> Iterator[MessageGateSpec]:
    own, hidden, rank = model / "layers" / index, config.hidden_size, config.loop_gate_rank
    queries: list[ParameterSpec]
    if "message_queries" in own:  # as GGUF has them
        queries = [own.parameter("message_queries", 4, hidden).select(0, n) for n in range(4)]
    else:
        shape, first = (2 * len(config.loop), hidden), 2 * config.loop.index(index)
        ends = model.parameter("middle_cycle_cross_pass_queries", *shape)
        kv = model.parameter("middle_cycle_cross_pass_kv_queries", *shape)
        rows = (ends, first), (kv, first), (kv, first + 1), (ends, first + 1)
        queries = [tensor.select(0, row) for tensor, row in rows]
    for name, query in zip(_GATED_INPUTS, queries, strict=True):
        gate = own / "controllers" / name
        yield MessageGateSpec(
            query,
            down=gate.parameter("down_weight", rank, 2 * hidden),
            gain=gate.parameter("gain_weight", hidden, rank),
            forget=gate.parameter("forget_weight", hidden, rank),
            epsilon=config.rms_norm_eps,
        )


def gguf_layout(file: GgufMetadata) -> GgufLayout:
    slides = [kind == "sliding_attention" for kind in file.layer_types(6)]
    config = file.renamed(_GGUF_KEYS)
    config["layer_types"] = ["hybrid_sliding" if each else "hybrid" for each in slides]
    full = {}
    for key, ours in (("head_count", "attention"), ("head_count_kv", "key_value")):
        by_type = dict(zip(slides, file.of_layers(f"attention.{key}"), strict=False))
        full[f"attention.{key}"] = by_type.get(False) or by_type[True]
        config[f"swa_num_{ours}_heads"] = by_type.get(True) or by_type[False]
    usual = file.without("final_logit_softcapping", "rope.dimension_count").with_values(full)
    model_type = "inkling2_loop_text" if "loop.count" in file.values else "inkling2_text"
    root = {
        "model.embed": "token_embd",
        "model.embed_norm": "token_embd_norm",
        "model.norm": "output_norm",
        "model.unembed": "output",
        "model.attn_res.output_query": "output_res_query.weight",
    }
    for n in range(len(slides)):
        root[f"model.attn_res.attn_queries.{n - 1}"] = f"blk.{n}.attn_res_query.weight"
        root[f"model.attn_res.mlp_queries.{n}"] = f"blk.{n}.ffn_res_query.weight"
    return replace(decoder_layout(usual, model_type, config, _GGUF_NAMES), root=root)
