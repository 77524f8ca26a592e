"""Qwen4 and Qwen3.8-Flash-Next (`qwen4_exp`), whose vision encoder is in `qwen_vision.py`.

They are Qwen3.5 with three changes. The residual is several gated streams. Attention sees only the
groups of tokens that an indexer chooses. The mixtures also have embeddings of hashed n-grams, whose
table is larger than most machines' memory.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count, islice
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from tercet.model.specs.config_fields import Count, Positive, read_fields, unusable
from tercet.model.specs.families import qwen3_next
from tercet.model.specs.families.decoder import text_model
from tercet.model.specs.families.gguf_layout import GgufLayout, GgufMetadata, plus_one
from tercet.model.specs.families.moe import NonNegative
from tercet.model.specs.spec import (
    BLOCK_SIZE,
    FeedForwardSpec,
    GatedResidualSpec,
    GroupIndexerSpec,
    Integers,
    LayerSpec,
    MixerSpec,
    ModelSpec,
    NgramEmbeddingSpec,
)
from tercet.model.specs.tensors import DiskTableSpec, LinearSpec, NormSpec, Scope

# Time grows with these before any tensor's shape can contradict them.
Few = Annotated[int, msgspec.Meta(gt=0, le=64)]
TableRows = Annotated[int, msgspec.Meta(gt=1, le=2**31)]
Int64 = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _StatedHashing(msgspec.Struct, frozen=True):
    """GGUF has these as metadata. Otherwise the first three are tensors."""

    layer_multipliers: tuple[Int64, ...]
    ngram_heads_vocab_sizes: tuple[Int64, ...]
    ngram_heads_offsets: tuple[Int64, ...]
    rows: Count


class Qwen4MoeConfig(qwen3_next.Qwen35MoeConfig, frozen=True, kw_only=True):
    known_layer_types: ClassVar[tuple[str, ...]] = (
        "indexed_attention",
        "qwen_sparse_attention",  # its name in earlier versions of transformers
        "full_attention",
        "linear_attention",
    )

    partial_rotary_factor: Positive | None = None
    num_experts: NonNegative = 512
    num_experts_per_tok: Count = 10
    output_gate_type: Literal["sigmoid", "silu"] | None = None
    hc_count: Few = 4
    hc_lowrank: Count = 320
    indexer_n_heads: Count = 4
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: Count = 256
    indexer_budget: Count = 2048
    indexer_compress_ratio: Count = 4
    ple_layer_ids: list[Count] | None = None  # the layers with n-gram embeddings, counted from 1
    ple_embed_dim: Count | None = None
    ple_conv_kernel_size: Count = 4
    ngram_size: Few = 3
    heads_per_ngram: Few = 8
    ngram_vocab_size_base: TableRows = 20_000_000
    make_ngram_vocab_size_divisible_by: Count = 128
    split_ngram_parts: Annotated[int, msgspec.Meta(gt=0, le=2**16)] = 512
    ngram_hashing: _StatedHashing | None = None
    eos_token_id: NonNegative | list[NonNegative] | None = None

    def layer(self, scope: Scope, mixer: MixerSpec, feed_forward: FeedForwardSpec) -> LayerSpec:
        mixer_norm, mixer_gates = self.gated_residual(scope / "attn_hyper_connection")
        norm, gates = self.gated_residual(scope / "mlp_hyper_connection")
        return LayerSpec(mixer_norm, mixer, norm, feed_forward, mixer_gates, gates)

    def gated_residual(
        self, scope: Scope, writes: bool = True
    ) -> tuple[NormSpec, GatedResidualSpec]:
        width, rank = self.hc_count * self.hidden_size, self.hc_lowrank
        outputs = {"input_mix_weight_down": rank}
        if writes:
            outputs["block_inject_weight"] = self.hc_count
        down, up = scope.linear(outputs, width), scope.linear({"input_mix_weight_up": width}, rank)
        return self.norm(scope, "hc_norm", width), GatedResidualSpec(self.hc_count, rank, down, up)


class Qwen4Config(Qwen4MoeConfig, frozen=True, kw_only=True):
    intermediate_size: Count = 12288
    num_experts: NonNegative = 0
    indexer_n_heads: Count = 16


def read_qwen4(stated: Mapping[str, Any], root: Scope) -> ModelSpec:
    text, root = text_model(stated, root)
    is_dense = text["model_type"] in ("qwen4", "qwen4_text")
    config = read_fields(text, Qwen4Config if is_dense else Qwen4MoeConfig)

    def layer(index: int, scope: Scope) -> tuple[MixerSpec, FeedForwardSpec]:
        return _mixer(config, index, scope), config.feed_forward(index, scope)

    config.require_attention()
    spec = config.model(root, layer)
    layers = list(spec.layers)
    for number, id in enumerate(sorted(set(config.ple_layer_ids or ()))):
        if id > len(layers) or config.has_attention(id - 1):
            raise unusable(
                f"ple_layer_ids has {id}, which is not the number of a delta net's layer"
            )
        embedding = _ngram_embedding(config, number, root / "model.layers" / (id - 1) / "ple")
        layers[id - 1] = replace(layers[id - 1], ngram_embedding=embedding)
    norm, gates = config.gated_residual(root / "model.hyper_connection_mixer", writes=False)
    return replace(spec, layers=tuple(layers), norm=norm, head_connection=gates)


def _mixer(config: Qwen4MoeConfig, index: int, scope: Scope) -> MixerSpec:
    if config.has_attention(index):
        attention = config.attention(scope, qk_norm=True, is_gated=True)
        return replace(attention, indexer=_indexer(config, scope / "self_attn.indexer"))
    delta_net = qwen3_next.delta_net(config, scope / "linear_attn")
    return replace(delta_net, gate_is_sigmoid=config.output_gate_type == "sigmoid")


def _indexer(config: Qwen4MoeConfig, scope: Scope) -> GroupIndexerSpec:
    rate, dim, hidden = config.indexer_compress_ratio, config.indexer_head_dim, config.hidden_size
    if BLOCK_SIZE % rate or config.indexer_budget % rate:
        raise unusable(f"indexer_compress_ratio must divide {BLOCK_SIZE} and the indexer_budget")
    if (rotated := config.rope().dim) > dim:
        raise unusable(f"RoPE can't turn {rotated} values of an indexer_head_dim of {dim}")
    queries = config.indexer_n_heads * dim
    if "q_proj.weight" in scope:  # GGUF has the two apart.
        query, key = scope.linear({"q_proj": queries, "k_proj": dim}, hidden).matrices
    else:
        both = scope.matrix("index_qk_proj.weight", queries + dim, hidden)
        query, key = both.rows(0, queries), both.rows(queries, queries + dim)
    return GroupIndexerSpec(
        top_k=config.indexer_budget // rate,
        rate=rate,
        query=LinearSpec((query,)),
        key=LinearSpec((key,)),
        query_norm=config.norm(scope, "q_layernorm", dim),
        key_norm=config.norm(scope, "k_layernorm", dim),
    )


def _ngram_embedding(config: Qwen4MoeConfig, number: int, scope: Scope) -> NgramEmbeddingSpec:
    """`number` counts the layers that have one."""
    hidden, own = config.hidden_size, scope / "ple_embedding"
    heads, dim = (config.ngram_size - 1) * config.heads_per_ngram, config.ple_embed_dim or hidden
    if not heads or dim % heads:
        raise unusable(f"{heads} n-gram heads can't share a ple_embed_dim of {dim}")
    eos, width = config.eos_token_id, config.hc_count * hidden
    if (separator := next(iter(eos), None) if isinstance(eos, list) else eos) is None:
        raise unusable("n-gram embeddings need an eos_token_id")

    def integers(name: str, length: int) -> Integers:
        if config.ngram_hashing is None:
            return own.indices(name, length)
        values: tuple[int, ...] = getattr(config.ngram_hashing, name)
        if len(values) != length:
            raise unusable(f"{name} has {len(values)} values, and {length} are needed")
        return values

    if config.ngram_hashing:
        rows = config.ngram_hashing.rows
    else:  # Each head, in each layer, has the next prime number of rows.
        primes = primes_from(config.ngram_vocab_size_base)
        rows = sum(islice(primes, number * heads, (number + 1) * heads))
        rows += -rows % config.make_ngram_vocab_size_divisible_by
    return NgramEmbeddingSpec(
        size=config.ngram_size,
        heads=config.heads_per_ngram,
        separator=separator,
        multipliers=integers("layer_multipliers", config.ngram_size),
        head_rows=integers("ngram_heads_vocab_sizes", heads),
        head_offsets=integers("ngram_heads_offsets", heads),
        table=_table(own / "ngram_embedding", rows, dim // heads, config.split_ngram_parts),
        key_and_value=scope.linear({"key_proj": width, "value_proj": hidden}, dim),
        key_norm=config.norm(scope, "norm_key", width),
        query_norm=config.norm(scope, "norm_query", width),
        convolution_norm=config.norm(scope, "norm_conv", width),
        convolution=scope.parameter("conv1d.weight", width, 1, config.ple_conv_kernel_size),
    )


def _table(scope: Scope, rows: int, dim: int, parts: int) -> tuple[DiskTableSpec, ...]:
    if "weight" in scope:
        return (scope.disk_table("weight", rows, dim),)
    size = -(-rows // parts)
    return tuple(
        scope.disk_table(f"shard_{part}.weight", min(size, rows - first), dim)
        for part, first in enumerate(range(0, rows, size))
    )


def primes_from(least: int) -> Iterator[int]:
    return (n for n in count(least) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def gguf_layout(file: GgufMetadata) -> GgufLayout:
    """llama.cpp converts only the mixtures, all as `qwen4exp`, and assumes a sigmoid gate."""
    layout = qwen3_next.qwen3_5_gguf_layout(file)
    streams, rank = file.count("hyper_connection.count"), file.count("hyper_connection.low_rank")
    ratios = file.of_layers("attention.compress_ratios", NonNegative)
    if not any(ratios):  # llama-server would attend to every token, which is another model.
        raise unusable(
            "attention.compress_ratios gives no layer an indexer, as when the converter has run "
            "with a transformers that knows qwen4_exp"
        )
    if len(set(ratios) - {0}) > 1:
        raise unusable("attention.compress_ratios differs between layers, which is not supported")
    config = {
        "model_type": "qwen4_exp_text",
        "layer_types": ["indexed_attention" if r else "linear_attention" for r in ratios],
        "output_gate_type": "sigmoid",
        "hc_count": streams,
        "hc_lowrank": rank,
        "indexer_n_heads": file.count("attention.indexer.head_count"),
        "indexer_head_dim": file.count("attention.indexer.key_length"),
        "indexer_budget": file.count("attention.indexer.top_k"),
        "indexer_compress_ratio": max(ratios),
    }
    names = {
        **layout.layer,
        **_gguf_gates("attn_hyper_connection", "hc_attn"),
        **_gguf_gates("mlp_hyper_connection", "hc_ffn"),
        **{f"self_attn.indexer.{part}_proj": f"indexer.{part}_proj" for part in "qk"},
        **plus_one(
            {f"self_attn.indexer.{part}_layernorm": f"indexer.{part}_norm" for part in "qk"}
        ),
        **plus_one({f"ple.norm_{part}": f"ple_norm_{part}" for part in ("key", "query", "conv")}),
        "ple.key_proj": "ple_key",
        "ple.value_proj": "ple_value",
        "ple.conv1d": "ple_conv1d",
    }
    root = {**layout.root, **_gguf_gates("model.hyper_connection_mixer", "output_hc")}
    if layers := file.get("ple.layers", list[NonNegative], list[int]()):
        config |= _gguf_ngram_config(file, layers)
        root[f"model.layers.{layers[0]}.ple.ple_embedding.ngram_embedding"] = "per_layer_token_embd"
    fused = {
        f"{block}_down_inject": {f"{block}_down": rank, f"{block}_inject": streams}
        for block in ("hc_attn", "hc_ffn")
    }
    return GgufLayout(layout.config | config, names, root, {**layout.fused, **fused})


def _gguf_gates(module: str, name: str) -> dict[str, Any]:
    return {
        **plus_one({f"{module}.hc_norm": f"{name}_norm"}),
        f"{module}.input_mix_weight_down": f"{name}_down",
        f"{module}.input_mix_weight_up": f"{name}_up",
        f"{module}.block_inject_weight": f"{name}_inject",
    }


def _gguf_ngram_config(file: GgufMetadata, layers: list[int]) -> dict[str, Any]:
    if len(layers) > 1:
        raise unusable("ple.layers has several layers, and the file has one table")
    if len(shape := file.shapes.get("per_layer_token_embd.weight", ())) != 2:
        raise unusable("the n-gram table, per_layer_token_embd, is not in this file")
    size, heads = file.count("ple.ngram_size"), file.count("ple.heads_per_ngram")
    hashing = {
        "ple.layer_multipliers": "layer_multipliers",
        "ple.head_vocab_sizes": "ngram_heads_vocab_sizes",
        "ple.head_offsets": "ngram_heads_offsets",
    }
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": (size - 1) * heads * shape[1],
        "ple_conv_kernel_size": file.count("ple.conv_kernel"),
        "ngram_size": size,
        "heads_per_ngram": heads,
        "ngram_hashing": file.renamed(hashing) | {"rows": shape[0]},
        "eos_token_id": file.get("ple.eos_token_id", NonNegative, None),
    }
