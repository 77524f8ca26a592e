"""DeepSeek-V4.1, without its image encoder and its DSpark drafter.

It is DeepSeek-V4 with three changes. A few layers write compressed entries and a few choose among
them, for the layers after them too. A sublayer reads the residual streams by the gates of the
sublayer before it. And some layers have an Engram, whose table of n-grams stays on disk.

transformers has no module for it, so what it computes follows llama.cpp.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, islice
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from tercet.model.specs.config_fields import Count, read_fields, unusable, without_nulls
from tercet.model.specs.families import deepseek_v4, deepseek_v4_gguf
from tercet.model.specs.families.gguf_layout import GgufLayout, GgufMetadata
from tercet.model.specs.families.moe import NonNegative
from tercet.model.specs.families.qwen4 import Few, Int64, TableRows, primes_from
from tercet.model.specs.spec import (
    CandidateBlocksSpec,
    EngramSpec,
    EntryWriterSpec,
    LayerSpec,
    ModelSpec,
    MoeSpec,
    SharedEntriesSpec,
    SharedIndexerSpec,
    SparseAttentionSpec,
)
from tercet.model.specs.tensors import Scope

MODEL_TYPE = "deepseek_v41"
_SEED_PER_LAYER = 10007  # of the hashes' multipliers, which the checkpoint doesn't store


class _StatedHashing(msgspec.Struct, frozen=True):
    """GGUF has these as metadata, for one Engram after another, and one table for them all."""

    multipliers: tuple[Int64, ...]
    head_rows: tuple[Int64, ...]
    head_offsets: tuple[Int64, ...]
    rows: Count


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """The keys that DeepSeek-V4 lacks, or has with other values."""

    num_hidden_layers: Count
    compress_ratios: list[Literal[0, 1, 2]]
    kv_source_layer_ids: list[NonNegative]
    index_source_layer_ids: list[NonNegative]
    candidate_source_layer_id: int = -1
    candidate_topk_blocks: Annotated[int, msgspec.Meta(gt=0, le=2**20)] = 2048
    candidate_block_size: Annotated[int, msgspec.Meta(gt=0, le=1024)] = 8
    engram_layer_ids: Annotated[list[NonNegative], msgspec.Meta(max_length=16)] = []
    engram_max_ngram_size: Annotated[int, msgspec.Meta(gt=1, le=64)] = 4
    engram_n_heads: Few = 8
    engram_head_dim: Count = 256
    engram_vocab_size: TableRows = 16_000_000
    engram_pad_token_id: NonNegative = 2
    engram_compressed_vocab_size: Count = 99092
    # The checkpoint adds this, from its tokenizer. A memory plan can do without it.
    engram_token_map: tuple[Annotated[int, msgspec.Meta(ge=0, le=2**24)], ...] = ()
    engram_hashing: _StatedHashing | None = None
    gate_temp: Annotated[float, msgspec.Meta(ge=1, le=1)] = 1.0  # Any other is another router.


def text_config(stated: Mapping[str, Any]) -> dict[str, Any]:
    text = stated.get("text_config")
    return without_nulls({**stated, **(text if isinstance(text, dict) else {})})


def read_deepseek_v41(stated: Mapping[str, Any], root: Scope) -> ModelSpec:
    text = text_config(stated) | {"model_type": stated["model_type"]}
    config = read_fields(text, Config)
    count = config.num_hidden_layers
    if len(config.compress_ratios) < count:
        raise unusable(f"compress_ratios names {len(config.compress_ratios)} layers of {count}")
    sources = *config.kv_source_layer_ids, *config.index_source_layer_ids
    if any(layer >= count or not config.compress_ratios[layer] for layer in sources):
        raise unusable("a source of entries or of indices is not a layer with a compress ratio")
    if any(layer >= count for layer in config.engram_layer_ids):
        raise unusable("engram_layer_ids goes past the last layer")

    # All but the three changes is a DeepSeek-V4 whose layers have only their windows.
    windowed = text | {"compress_ratios": [0] * count, "layer_types": None, "num_hash_layers": 0}
    v4, spec = deepseek_v4.read_config(windowed), deepseek_v4.read_deepseek_v4(windowed, root)

    def changed(index: int, layer: LayerSpec) -> LayerSpec:
        scope, attention, moe = root / "layers" / index, layer.mixer, layer.feed_forward
        assert isinstance(attention, SparseAttentionSpec) and isinstance(moe, MoeSpec)
        attention = replace(attention, normalizes_query_heads=False)
        if config.compress_ratios[index]:
            entries = _shared_entries(config, v4.sizes, index, scope / "attn")
            attention = replace(attention, rope=v4.compressed_rope, shared_entries=entries)
        moe = replace(moe, router=replace(moe.router, renormalize=moe.router.top_k > 1))
        has_engram = index in config.engram_layer_ids
        engram = _engram(config, v4.sizes, index, scope / "engram") if has_engram else None
        return replace(layer, mixer=attention, feed_forward=moe, ngram_embedding=engram)

    layers = tuple(map(changed, range(count), spec.layers))
    return replace(spec, layers=layers, head_connection=None, has_lagged_reads=True)


def _shared_entries(
    config: Config, sizes: deepseek_v4.Sizes, layer: int, scope: Scope
) -> SharedEntriesSpec:
    rate, hidden, dim = config.compress_ratios[layer], sizes.hidden_size, sizes.head_dim
    source, chooser = (
        max((each for each in listed if each <= layer), default=-1)
        for listed in (config.kv_source_layer_ids, config.index_source_layer_ids)
    )
    rates = {config.compress_ratios[each] for each in (source, chooser)}
    if not 0 <= source <= chooser or rates != {rate}:
        raise unusable(f"no layer up to {layer} writes and chooses entries at its compress ratio")
    writer = indexer = None
    if layer == source:
        outputs = {"wkv": dim, "wgate": dim} if rate > 1 else {"wkv": dim}
        writer = EntryWriterSpec(
            (scope / "compressor").linear(outputs, hidden),
            scope.norm("compressor.norm", dim, sizes.rms_norm_eps),
            key=scope.linear({"indexer.wk": sizes.index_head_dim}, dim),
            key_norm=scope.norm("indexer.k_norm", sizes.index_head_dim, sizes.rms_norm_eps),
        )
    if layer == chooser:
        heads = sizes.index_n_heads
        indexer = SharedIndexerSpec(
            sizes.index_topk,
            scope.linear({"indexer.wq_b": heads * sizes.index_head_dim}, sizes.q_lora_rank),
            scope.parameter("indexer.weights_proj.weight", heads, hidden),
            _candidates(config, sizes.index_topk, layer),
        )
    return SharedEntriesSpec(rate, source, writer, indexer)


def _candidates(config: Config, top_k: int, layer: int) -> CandidateBlocksSpec | None:
    first = config.candidate_source_layer_id
    count, size = config.candidate_topk_blocks, config.candidate_block_size
    if not 0 <= first <= layer:
        return None
    ratios = config.compress_ratios
    if first not in config.index_source_layer_ids or ratios[first] != ratios[layer]:
        raise unusable(f"layer {first} has no indexer that can name candidates for layer {layer}")
    if (count - 1) * size < top_k:  # The newest block may have just one entry.
        raise unusable(f"{count} candidate blocks of {size} are too few to choose {top_k} from")
    return CandidateBlocksSpec(count, size, is_source=layer == first)


def _engram(config: Config, sizes: deepseek_v4.Sizes, layer: int, scope: Scope) -> EngramSpec:
    size, hidden, streams = config.engram_max_ngram_size, sizes.hidden_size, sizes.hc_mult
    heads, dim = (size - 1) * config.engram_n_heads, config.engram_head_dim
    tokens = config.engram_token_map
    if config.engram_pad_token_id >= sizes.vocab_size or len(tokens) not in (0, sizes.vocab_size):
        raise unusable("the Engram's token map or its padding doesn't fit the vocabulary")
    hashing = _hashing(config, layer, heads)
    factors = ["gate"] if "gate" in scope else ["q_weight", "k_weight"]  # GGUF has their product.
    return EngramSpec(
        size=size,
        heads=config.engram_n_heads,
        multipliers=hashing.multipliers,
        head_rows=hashing.head_rows,
        head_offsets=hashing.head_offsets,
        table=(scope.disk_table("embed.weight", hashing.rows, dim),),
        key_and_value=scope.linear({"wkv": (streams + 1) * hidden}, heads * dim),
        token_map=tokens,
        padding=config.engram_pad_token_id,
        gate_factors=tuple(scope.parameter(name, streams, hidden) for name in factors),
        epsilon=sizes.rms_norm_eps,
    )


def _hashing(config: Config, layer: int, heads: int) -> _StatedHashing:
    """Of this layer's Engram alone."""
    number, size = config.engram_layer_ids.index(layer), config.engram_max_ngram_size
    first, last = number * heads, (number + 1) * heads
    if stated := config.engram_hashing:
        multipliers = stated.multipliers[number * size : (number + 1) * size]
        rows, offsets = stated.head_rows[first:last], stated.head_offsets[first:last]
        if (len(multipliers), len(rows), len(offsets)) != (size, heads, heads):
            raise unusable(f"the hashes of layer {layer}'s Engram are missing")
        return _StatedHashing(multipliers, rows, offsets, stated.rows)
    # Each head, in each layer, has the next prime number of rows.
    rows = tuple(islice(primes_from(config.engram_vocab_size), first, last))
    # The multipliers are odd, and no token times one of them overflows.
    bound = max(1, (2**63 - 1) // config.engram_compressed_vocab_size // 2)
    halves = np.random.default_rng(_SEED_PER_LAYER * layer).integers(bound, size=size).tolist()
    offsets = tuple(accumulate(rows[:-1], initial=0))
    return _StatedHashing(tuple(2 * half + 1 for half in halves), rows, offsets, sum(rows))


_GGUF_KEYS = {
    "attention.kv_source_layers": "kv_source_layer_ids",
    "attention.indexer.source_layers": "index_source_layer_ids",
    "attention.indexer.candidate_source_layer": "candidate_source_layer_id",
    "attention.indexer.candidate_top_k_blocks": "candidate_topk_blocks",
    "attention.indexer.candidate_block_size": "candidate_block_size",
    "ple.layers": "engram_layer_ids",
    "ple.ngram_size": "engram_max_ngram_size",
    "ple.heads_per_ngram": "engram_n_heads",
    "embedding_length_per_layer_input": "engram_head_dim",
    "engram.pad_token_id": "engram_pad_token_id",
    "engram.token_map": "engram_token_map",
}
_GGUF_HASHING = {
    "ple.layer_multipliers": "multipliers",
    "ple.head_vocab_sizes": "head_rows",
    "ple.head_offsets": "head_offsets",
}
_GGUF_NAMES = {
    "attn.indexer.wk": "indexer.attn_k",
    "attn.indexer.k_norm": "indexer.k_norm",
    "engram.wkv": "engram_kv",
    "engram.gate": "engram_gate.weight",
}


def gguf_layout(file: GgufMetadata) -> GgufLayout:
    layout = deepseek_v4_gguf.gguf_layout(file)
    config = layout.config | file.renamed(_GGUF_KEYS) | {"model_type": MODEL_TYPE}
    if layers := file.get("ple.layers", list[NonNegative], list[int]()):
        shape = file.shapes.get("per_layer_token_embd.weight", ())
        if len(shape) != 2 or not file.values.get("engram.token_map"):
            raise unusable("the Engrams' table or their token map is not in this file")
        config["engram_hashing"] = file.renamed(_GGUF_HASHING) | {"rows": shape[0]}
    tables = {f"layers.{layer}.engram.embed": "per_layer_token_embd" for layer in layers}
    return GgufLayout(config, {**layout.layer, **_GGUF_NAMES}, {**layout.root, **tables})
