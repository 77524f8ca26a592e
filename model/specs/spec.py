"""`ModelSpec`, the one description of a model, and the specs of the layers in it.

A family (`families/`) reads a config into a `ModelSpec`. All else derives from the spec: the memory
plan, the split over ranks, the cache layout, and the network, which has a layer in
`model/compute/layers/` for each spec here. None of those knows which family a model is.

A decoder layer has a mixer, through which tokens see earlier tokens, and a feed-forward part, which
treats each token alone. A mixer's `caches` say what it must remember of a sequence.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from tercet.model.specs.rope import RopeSpec
from tercet.model.specs.tensors import (
    AnyNormSpec,
    DiskTableSpec,
    EmbeddingSpec,
    IndicesSpec,
    LinearSpec,
    NormSpec,
    ParameterSpec,
    TensorSpec,
    UnweightedNormSpec,
)
from tercet.wire.request import Task

BLOCK_SIZE = 32  # tokens in a block of paged KV, which the attention kernels are written for


@dataclass(frozen=True, slots=True)
class Heads:
    queries: int
    kv: int
    dim: int


@dataclass(frozen=True, slots=True)
class LayerNormSpec:
    weight: ParameterSpec
    bias: ParameterSpec
    epsilon: float


# Caches


@dataclass(frozen=True, slots=True)
class PagedKvSpec:
    """Keys and values for each token, in the layout of the backend's attention kernel."""

    heads: Heads
    window: int | None = None  # Tokens further back than this need not be kept.
    is_latent: bool = False  # Only keys are stored, and the values are part of them.


@dataclass(frozen=True, slots=True)
class TableSpec:
    """A cache other than paged KV, such as recurrent state or an indexer's keys.

    It is a 2-D tensor that its layer indexes for itself, with `rows` rows in each KV block or in
    each sequence's slot of state.
    """

    per: Literal["block", "slot"]
    rows: int
    width: int
    is_float32: bool = False  # Otherwise it has the precision of the KV.
    page_rows: int = 1  # The table can also be read as pages of this many rows.


CacheSpec = PagedKvSpec | TableSpec


# Mixers


@dataclass(frozen=True, slots=True)
class QueryScalingSpec:
    """Queries are scaled by 1 + beta * log(1 + position // period), as Llama 4 introduced."""

    beta: float
    period: int


@dataclass(frozen=True, slots=True)
class GroupIndexerSpec:
    """Qwen4's indexer. It chooses `top_k` groups of `rate` tokens, by the mean of a group's keys.

    A token also attends to the tokens since the last whole group.
    """

    top_k: int
    rate: int
    query: LinearSpec
    key: LinearSpec
    query_norm: NormSpec
    key_norm: NormSpec

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        """The keys that await their group's end, with their M-RoPE positions; the groups' keys."""
        dim, rows = self.key_norm.size, BLOCK_SIZE // self.rate
        return (
            TableSpec("slot", self.rate, dim + 3, is_float32=True),
            TableSpec("block", rows, dim, page_rows=rows),
        )


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """Grouped-query attention, over the whole context or over a sliding window."""

    heads: Heads
    qkv: LinearSpec
    output: LinearSpec
    rope: RopeSpec | None
    window: int | None = None  # how many tokens a query sees, its own included
    scale: float | None = None  # of the scores, if not 1 / sqrt(head_dim)
    # A norm as wide as one head applies to each head. A wider one spans all the heads.
    query_norm: AnyNormSpec | None = None
    key_norm: AnyNormSpec | None = None
    value_norm: UnweightedNormSpec | None = None
    sinks: ParameterSpec | None = None  # for each head, a score in the softmax that has no value
    is_gated: bool = False  # Each query head is followed by a sigmoid gate for its output.
    output_gate: LinearSpec | None = None  # the same gate, from a matrix of its own
    query_scaling: QueryScalingSpec | None = None  # only for queries that have no norm
    # An earlier layer whose KV this one reads. It then has none, and `qkv` gives only queries.
    kv_source: int | None = None
    indexer: GroupIndexerSpec | None = None

    @property
    def norms_each_head(self) -> bool:
        """Whether any norms of queries and keys cover one head at a time."""
        return all(norm.size == self.heads.dim for norm in (self.query_norm, self.key_norm) if norm)

    @property
    def is_plain(self) -> bool:
        """Whether its queries have no gates among them, and its norms and RoPE cover one head."""
        rotates_all = self.rope is None or self.rope.dim == self.heads.dim
        return self.norms_each_head and rotates_all and not self.is_gated

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        if self.kv_source is not None:
            return ()
        return (
            PagedKvSpec(self.heads, self.window),
            *(self.indexer.caches if self.indexer else ()),
        )


@dataclass(frozen=True, slots=True)
class LatentAttentionSpec:
    """Multi-head latent attention (MLA): every head's keys and values expand from one latent."""

    num_heads: int
    latent_dim: int
    unrotated_dim: int  # the part of a query or key head that RoPE leaves alone
    rope: RopeSpec  # of the rest, which follows the latent in `kv_down`'s output
    rope_is_interleaved: bool  # RoPE pairs neighbouring values, not the two halves.
    scale: float
    query_down: tuple[LinearSpec, NormSpec] | None  # a low-rank step before `query`
    query: LinearSpec
    kv_down: LinearSpec
    latent_norm: NormSpec
    # [heads, unrotated_dim + a value's width, latent_dim], or its keys' part and its values'.
    kv_up: tuple[ParameterSpec, ...]
    output: LinearSpec

    @property
    def heads(self) -> Heads:
        """As the kernel sees them: all queries share one key, which is the latent and the rest."""
        return Heads(self.num_heads, 1, self.latent_dim + self.rope.dim)

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (PagedKvSpec(self.heads, is_latent=True),)


@dataclass(frozen=True, slots=True)
class TokenIndexerSpec:
    """DeepSeek-V3.2's indexer, which scores every earlier token by a small key of its own."""

    query: LinearSpec  # from the attention's low-rank query
    key: LinearSpec
    key_norm: LayerNormSpec
    head_weights: ParameterSpec  # [heads, hidden]
    rope_is_interleaved: bool  # RoPE turns the first values of a head.


@dataclass(frozen=True, slots=True)
class IndexedLatentAttentionSpec:
    """DeepSeek sparse attention (DSA): latent attention over only `top_k` of the earlier tokens."""

    attention: LatentAttentionSpec
    top_k: int
    indexer: TokenIndexerSpec | None  # None to reuse the choice of the last layer that has one

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        """Each token's latent with the rest of its key, and then the indexer's keys."""
        latents = TableSpec("block", BLOCK_SIZE, self.attention.heads.dim)
        if self.indexer is None:
            return (latents,)
        dim = self.indexer.key_norm.weight.shape[0]
        return latents, TableSpec("block", BLOCK_SIZE, dim, page_rows=BLOCK_SIZE)


@dataclass(frozen=True, slots=True)
class DeltaNetSpec:
    """The gated delta net: a short convolution, then a recurrent matrix for each value head."""

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    qkvz: LinearSpec  # queries, keys, values, and the gate of the output
    beta_and_dt: tuple[ParameterSpec, ...]  # stacked: each value head's write strength, then step
    is_interleaved: bool  # Both of those are ordered by key head first, and then by part.
    convolution: tuple[ParameterSpec, ...]  # stacked: [channels, 1, taps]
    a_log: ParameterSpec
    dt_bias: ParameterSpec
    norm: NormSpec
    output: LinearSpec
    gate_is_sigmoid: bool = False  # Otherwise the output's gate is SiLU.

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        """The convolution's last inputs, and the recurrent matrices."""
        channels = sum(part.shape[0] for part in self.convolution)
        return (
            TableSpec("slot", self.convolution[0].shape[-1] - 1, channels, is_float32=True),
            TableSpec("slot", self.value_heads * self.key_dim, self.value_dim, is_float32=True),
        )


@dataclass(frozen=True, slots=True)
class CompressorSpec:
    """Pools each group of `rate` tokens into one entry of `dim` values."""

    rate: int
    dim: int
    copies: int  # With 2, a token also counts towards the entry of the next group.
    entries_per_block: int
    projection: LinearSpec  # values, then gates
    position_bias: ParameterSpec  # [rate, copies * dim]
    norm: NormSpec

    def caches(self, *, paged: bool = False) -> tuple[CacheSpec, ...]:
        """The projections that wait for their group to end, and the entries."""
        rows = self.entries_per_block
        return (
            TableSpec("slot", self.copies * self.rate, 2 * self.copies * self.dim, is_float32=True),
            TableSpec("block", rows, self.dim, page_rows=rows if paged else 1),
        )


@dataclass(frozen=True, slots=True)
class IndexerSpec:
    """Chooses each token's `top_k` entries, by small keys of its own."""

    top_k: int
    compressor: CompressorSpec
    query: LinearSpec
    head_weights: ParameterSpec  # [heads, hidden]


@dataclass(frozen=True, slots=True)
class EntryWriterSpec:
    projection: LinearSpec  # values; then, if a group has several tokens, the gates that pool them
    norm: NormSpec
    key: LinearSpec  # the indexers', from the normalized entry
    key_norm: NormSpec


@dataclass(frozen=True, slots=True)
class CandidateBlocksSpec:
    """One indexer names `count` blocks of `size` entries, and later ones choose only from those."""

    count: int
    size: int
    is_source: bool


@dataclass(frozen=True, slots=True)
class SharedIndexerSpec:
    top_k: int
    query: LinearSpec  # from the attention's low-rank query
    head_weights: ParameterSpec  # [heads, hidden]
    candidates: CandidateBlocksSpec | None


@dataclass(frozen=True, slots=True)
class SharedEntriesSpec:
    """DeepSeek-V4.1's entries, one for every `rate` tokens, which a run of layers shares."""

    rate: int  # 1 or 2
    source: int  # the layer that has the `writer`, and the caches
    writer: EntryWriterSpec | None
    indexer: SharedIndexerSpec | None  # None to reuse the choice of the last layer that has one

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        """The entries, their keys, and any projections that wait for their group to end."""
        if self.writer is None:
            return ()
        rows, dim = BLOCK_SIZE // self.rate, self.writer.norm.size
        entries = TableSpec("block", rows, dim)
        keys = TableSpec("block", rows, self.writer.key_norm.size, page_rows=rows)
        pending = TableSpec("slot", self.rate, 2 * dim, is_float32=True)
        return (entries, keys, pending) if self.rate > 1 else (entries, keys)


@dataclass(frozen=True, slots=True)
class SparseAttentionSpec:
    """DeepSeek-V4's attention: over a short window, and over compressed entries of the rest."""

    heads: Heads
    window: int
    rope: RopeSpec  # of the last values of each head
    query_and_kv_down: LinearSpec
    query_norm: NormSpec
    kv_norm: NormSpec
    query: LinearSpec
    sinks: ParameterSpec
    output_down: tuple[LinearSpec, ...]  # one for each group of heads
    output: LinearSpec
    compressor: CompressorSpec | None = None
    indexer: IndexerSpec | None = None
    shared_entries: SharedEntriesSpec | None = None  # in place of those two
    normalizes_query_heads: bool = True

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        """The window, then the compressor's tables, then the indexer's."""
        return (
            TableSpec("slot", self.window, self.heads.dim),
            *(self.compressor.caches() if self.compressor else ()),
            *(self.indexer.compressor.caches(paged=True) if self.indexer else ()),
            *(self.shared_entries.caches if self.shared_entries else ()),
        )


@dataclass(frozen=True, slots=True)
class ConvolutionSpec:
    """Inkling's short convolution over time. Its input is added to its output, then scaled."""

    weight: ParameterSpec  # [channels, 1, taps] with the oldest tap first; or [taps, channels]
    is_newest_first: bool = False  # which goes with the second shape
    heads: int = 0  # If there are any, each token adds to the taps of each head's channels.

    @property
    def taps(self) -> int:
        return self.weight.shape[0 if self.is_newest_first else -1]

    @property
    def cache(self) -> TableSpec:
        channels = math.prod(self.weight.shape) // self.taps
        return TableSpec("slot", self.taps, channels, is_float32=True)


@dataclass(frozen=True, slots=True)
class RelativeAttentionSpec:
    """Inkling's attention, which has a learned bias for each distance in place of RoPE.

    Queries, keys and values each have an input of their own. Queries, keys and the vectors that
    multiply `bias_table` are clipped to a greatest length.
    """

    heads: Heads
    window: int | None
    query: LinearSpec  # queries, their vectors for the bias, their sinks, and the output's gates
    key: LinearSpec  # keys, then what each token adds to its convolution's taps, if anything
    value: LinearSpec  # likewise
    key_convolution: ConvolutionSpec
    value_convolution: ConvolutionSpec
    value_norm: UnweightedNormSpec
    query_scale: ParameterSpec  # [heads, dim], applied before the clip
    bias_scale: ParameterSpec  # [heads, the bias's width], likewise
    bias_table: ParameterSpec  # [the bias's width, distances]
    query_and_key_clip: float
    bias_clip: float
    # Queries and their vectors are scaled by 1 + growth * log(max(1, (position + 1) / onset)).
    growth: float
    onset: int
    output: LinearSpec

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        convolutions = self.key_convolution.cache, self.value_convolution.cache
        return PagedKvSpec(self.heads, self.window), *convolutions


MixerSpec = (
    AttentionSpec
    | LatentAttentionSpec
    | IndexedLatentAttentionSpec
    | DeltaNetSpec
    | SparseAttentionSpec
    | RelativeAttentionSpec
)


# Feed-forward parts


@dataclass(frozen=True, slots=True)
class Activation:
    """A gated activation: (up + offset) * gate * sigmoid(alpha * (gate + cubic * gate ** 3)).

    The default is SwiGLU. First, gate is capped at `limit`, and up is clamped between -`limit` and
    `limit`. A softcap other than 0 turns its factor x into cap * tanh(x / cap).
    """

    limit: float = math.inf
    alpha: float = 1.0
    offset: float = 0.0
    cubic: float = 0.0
    gate_softcap: float = 0.0
    up_softcap: float = 0.0


SWIGLU = Activation()
GEGLU = Activation(alpha=math.sqrt(8 / math.pi), cubic=0.044715)  # with GELU's tanh approximation
Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]  # from a router's logits to its scores


@dataclass(frozen=True, slots=True)
class MlpSpec:
    gate: LinearSpec
    up: LinearSpec
    down: LinearSpec
    activation: Activation = SWIGLU


@dataclass(frozen=True, slots=True)
class RouterSpec:
    """Chooses each token's `top_k` experts, and their weights."""

    weight: ParameterSpec  # [experts, hidden]
    top_k: int
    scoring: Scoring = "softmax"
    renormalize: bool = True  # The chosen experts' weights sum to 1, before `scale`.
    scale: float = 1.0
    bias: ParameterSpec | None = None  # of the logits
    selection_bias: ParameterSpec | None = None  # It sways the choice, but not the weights.
    num_groups: int = 1
    top_groups: int = 1  # Experts are chosen only from this many of the groups.
    experts_by_token: IndicesSpec | None = None  # [vocabulary, top_k]: it replaces the choice
    expert_scales: ParameterSpec | None = None  # Each multiplies its expert's weight.
    norm: NormSpec | None = None  # of the residual stream, where the experts' input has another

    @property
    def num_experts(self) -> int:
        return self.weight.shape[0]


@dataclass(frozen=True, slots=True)
class ExpertsSpec:
    """The routed experts, all of one shape. There may be hundreds, so each is made on demand."""

    local: range  # those that this rank holds
    expert: Callable[[int], MlpSpec] = field(compare=False)

    def __iter__(self) -> Iterator[MlpSpec]:
        return map(self.expert, self.local)


@dataclass(frozen=True, slots=True)
class MoeSpec:
    router: RouterSpec
    experts: ExpertsSpec
    shared_expert: MlpSpec | None = None
    shared_expert_gate: ParameterSpec | None = None  # [1, hidden], under a sigmoid


@dataclass(frozen=True, slots=True)
class MlpAndMoeSpec:
    """Gemma 4's: the sum of an MLP and a mixture of experts, each with norms of its own."""

    mlp: MlpSpec  # Its input has the layer's `feed_forward_norm`.
    mlp_output_norm: NormSpec
    moe_norm: NormSpec
    moe: MoeSpec
    moe_output_norm: NormSpec


FeedForwardSpec = MlpSpec | MoeSpec | MlpAndMoeSpec


# What else writes to the residual stream


@dataclass(frozen=True, slots=True)
class HyperConnectionSpec:
    """The gates by which a block reads, writes and mixes several residual streams."""

    streams: int
    weight: ParameterSpec  # [gates, streams * hidden]
    bias: ParameterSpec
    scales: ParameterSpec  # one for each kind of gate
    norm_epsilon: float
    epsilon: float
    sinkhorn_rounds: int


@dataclass(frozen=True, slots=True)
class GatedResidualSpec:
    """Qwen4's gates, by which a block reads and writes several residual streams.

    The block's norm is as wide as all the streams, and normalizes each of them alone.
    """

    streams: int
    rank: int
    down: LinearSpec  # the low-rank step of the gates that read, then any gates that write
    up: LinearSpec


ConnectionSpec = HyperConnectionSpec | GatedResidualSpec
# Integers that a checkpoint has as a tensor, or in its metadata.
Integers = IndicesSpec | tuple[int, ...]


@dataclass(frozen=True, slots=True)
class NgramTableSpec:
    """Embeddings of the n-grams that end at a token, which are added to every stream.

    Each n from 2 to `size` has `heads` heads. Each head hashes its n-gram to a row of the table.
    """

    size: int
    heads: int
    multipliers: Integers  # of the hash, for the token itself and then for each before it
    head_rows: Integers
    head_offsets: Integers  # each head's first row
    table: tuple[DiskTableSpec, ...]  # its parts, all but the last of one length
    key_and_value: LinearSpec  # a key for each stream, then one value


@dataclass(frozen=True, slots=True)
class EngramSpec(NgramTableSpec):
    """DeepSeek-V4.1's, which hashes mapped ids in place of tokens."""

    token_map: tuple[int, ...]  # each token's mapped id
    padding: int  # the token that stands before a text's start
    gate_factors: tuple[ParameterSpec, ...]  # Their product, [streams, hidden], weights the keys.
    epsilon: float

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        """The last tokens."""
        return (TableSpec("slot", self.size, 1, is_float32=True),)


@dataclass(frozen=True, slots=True)
class NgramEmbeddingSpec(NgramTableSpec):
    """Qwen4's, which a convolution follows."""

    separator: int  # No n-gram reaches back past this token.
    key_norm: NormSpec
    query_norm: NormSpec
    convolution_norm: NormSpec
    convolution: ParameterSpec  # [streams * hidden, 1, taps], whose taps are `size` tokens apart

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        """The last tokens, and the convolution's last inputs."""
        channels, _, taps = self.convolution.shape
        return (
            TableSpec("slot", self.size, 1, is_float32=True),
            TableSpec("slot", (taps - 1) * self.size + 1, channels, is_float32=True),
        )


@dataclass(frozen=True, slots=True)
class PerLayerEmbeddingSpec:
    """Gemma's input to each layer: a row of a second table, plus a projection of the embedding."""

    table: DiskTableSpec  # [vocabulary, layers * width]
    projection: LinearSpec
    norm: NormSpec


@dataclass(frozen=True, slots=True)
class PerLayerInputSpec:
    """A third block, which is a gated MLP whose `up` is the layer's per-layer embedding."""

    gate: LinearSpec
    down: LinearSpec
    output_norm: NormSpec


@dataclass(frozen=True, slots=True)
class MessageGateSpec:
    """Mixes what the previous pass of a loop computed into one input of a layer."""

    query: ParameterSpec  # It attends over that pass's blocks, which gives the message.
    down: ParameterSpec  # [rank, 2 * hidden], from the input and the message
    gain: ParameterSpec  # [hidden, rank]: how much of the message is added
    forget: ParameterSpec  # how much of the input is dropped
    epsilon: float


@dataclass(frozen=True, slots=True)
class AttentionResidualSpec:
    """How one of Inkling's layers reads and writes the residual stream.

    Layers form blocks, each of which starts a new stream. A sublayer's input is an attention, with
    a learned query, over the streams of all blocks so far.
    """

    starts_block: bool
    # [1, hidden], or a query for each of the mixer's three inputs. The first layer has none.
    mixer_queries: ParameterSpec | None
    feed_forward_query: ParameterSpec
    key_and_value_norms: tuple[NormSpec, ...]  # of those inputs, where `mixer_norm` is not
    mixer_convolution: ConvolutionSpec  # of the sublayer's output
    feed_forward_convolution: ConvolutionSpec
    # In a loop: for the inputs of the queries, the keys, the values and the feed-forward part.
    message_gates: tuple[MessageGateSpec, ...] = ()

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return self.mixer_convolution.cache, self.feed_forward_convolution.cache


# The whole model


@dataclass(frozen=True, slots=True)
class LayerSpec:
    mixer_norm: NormSpec
    mixer: MixerSpec
    feed_forward_norm: NormSpec
    feed_forward: FeedForwardSpec
    # Without these, each block's output is simply added to the one residual stream.
    mixer_connection: ConnectionSpec | None = None
    feed_forward_connection: ConnectionSpec | None = None
    attention_residual: AttentionResidualSpec | None = None
    mixer_output_norm: NormSpec | None = None
    feed_forward_output_norm: NormSpec | None = None
    ngram_embedding: NgramEmbeddingSpec | EngramSpec | None = None  # before the mixer
    per_layer_input: PerLayerInputSpec | None = None  # after the feed-forward part
    output_scale: ParameterSpec | None = None  # of the residual stream, at the layer's end
    passes: int = 1  # Consecutive layers with more than one form a loop.

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        """The mixer's and then any others, for each pass in turn."""
        parts = self.mixer, self.ngram_embedding, self.attention_residual
        return tuple(cache for part in parts if part for cache in part.caches) * self.passes


@dataclass(frozen=True, slots=True)
class EncoderLayerSpec:
    attention_norm: LayerNormSpec
    qkv: LinearSpec
    output: LinearSpec
    mlp_norm: LayerNormSpec
    up: LinearSpec
    down: LinearSpec


@dataclass(frozen=True, slots=True)
class SiglipEncoderSpec:
    """A SigLIP encoder of square tiles, and the connector from its patches to token embeddings."""

    tile_size: int  # pixels across
    tile_tokens: int
    num_heads: int
    merged_across: int  # Each token stands for a square of patches with this side.
    gelu_is_exact: bool
    patch_weight: ParameterSpec  # [hidden, 3, a patch's height, its width]
    patch_bias: ParameterSpec
    position_embedding: ParameterSpec
    layers: tuple[EncoderLayerSpec, ...]
    norm: LayerNormSpec
    connector: LinearSpec


@dataclass(frozen=True, slots=True)
class VariableResolutionEncoderSpec:
    """Qwen's encoder of a whole image, and the MLP that merges its patches into tokens."""

    max_tokens: int  # of one image
    num_heads: int
    merged_across: int  # Each token stands for a square of patches with this side.
    gelu_is_exact: bool  # in the layers; the merger's always is
    rope_theta: float
    # [hidden, 3, frames, a patch's height, its width], or one tensor for each frame.
    patch_weights: tuple[ParameterSpec, ...]
    patch_bias: ParameterSpec
    position_embedding: ParameterSpec  # for a square of patches, row by row
    layers: tuple[EncoderLayerSpec, ...]
    norm: LayerNormSpec
    merger_up: LinearSpec
    merger_down: LinearSpec


VisionEncoderSpec = SiglipEncoderSpec | VariableResolutionEncoderSpec


@dataclass(frozen=True, slots=True)
class TextEncoderSpec:
    """BERT's layers, in which each norm follows its residual connection."""

    num_heads: int
    gelu_is_exact: bool
    position_embedding: ParameterSpec
    token_type_embedding: ParameterSpec | None  # It tells the two texts of a pair apart.
    embedding_norm: LayerNormSpec
    layers: tuple[EncoderLayerSpec, ...]
    relative_bias: ParameterSpec | None = None  # [buckets of distance, heads], added to the scores
    classifier: tuple[LinearSpec, LinearSpec] | None = None  # with a tanh between the two


PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True, slots=True)
class PoolerSpec:
    """From a prompt's last hidden states to its embedding, or through a classifier to its score."""

    task: Task
    mode: PoolingMode
    size: int  # of the result
    normalizes: bool = False
    has_sigmoid: bool = False
    is_guess: bool = False  # The checkpoint has no pooling settings.


@dataclass(frozen=True, slots=True)
class ModelSpec:
    model_type: str
    context_length: int  # the most that the checkpoint allows
    embedding: EmbeddingSpec
    layers: tuple[LayerSpec, ...]
    norm: NormSpec | None  # An encoder has `text_encoder` in place of these two.
    head: EmbeddingSpec | None  # None where the embedding is the output head too
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    block_size: int = BLOCK_SIZE
    head_connection: ConnectionSpec | None = None  # joins the streams after the last layer
    has_lagged_reads: bool = False  # Each hyper-connection's gates say how the next one reads.
    head_query: ParameterSpec | None = None  # joins those of an `AttentionResidualSpec`
    embedding_norm: AnyNormSpec | None = None
    per_layer_embedding: PerLayerEmbeddingSpec | None = None
    logit_softcap: float | None = None  # Logits become cap * tanh(logits / cap).
    vision_encoder: VisionEncoderSpec | None = None
    text_encoder: TextEncoderSpec | None = None
    pooler: PoolerSpec | None = None
    generates: bool = True

    @property
    def vocab_size(self) -> int:
        return self.embedding.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.embedding.shape[1]

    @property
    def tasks(self) -> tuple[Task, ...]:
        pooling = (self.pooler.task,) if self.pooler else ()
        return ("generate", *pooling) if self.generates else pooling


def weights_in(part: object) -> Iterator[TensorSpec | ExpertsSpec]:
    """Every weight in a spec, or in any part of one. A layer's experts come as one item."""
    if isinstance(part, TensorSpec | ExpertsSpec):
        yield part
    elif isinstance(part, tuple) and not (part and isinstance(part[0], int)):  # not a token map
        for item in part:
            yield from weights_in(item)
    elif dataclasses.is_dataclass(part):
        for member in dataclasses.fields(part):
            yield from weights_in(getattr(part, member.name))


def tensors_in(part: object) -> Iterator[TensorSpec]:
    """As `weights_in`, with each expert's tensors."""
    for weight in weights_in(part):
        yield from tensors_in(tuple(weight)) if isinstance(weight, ExpertsSpec) else (weight,)
