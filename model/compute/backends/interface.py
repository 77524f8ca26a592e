"""The interface between a network and its kernels.

A network hands a `Backend` its weights once, as it loads, and gets back callables: linear layers,
fused MoE layers and paged attention. The backend chooses how weights and KV are laid out in memory,
so a network never looks inside either.

Activations cross this interface as contiguous float32, one row for each token. `Linear`, `FusedMoe`
and `Backend.attention` are the primitives. `attention_block` and `mlp_block` are the two halves of
a pre-norm decoder layer, which a backend may fuse. Each half ends where tensor-parallel ranks
all-reduce.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar, cast, get_args, runtime_checkable

import torch
from torch import Tensor

from tercet.model.compute.backends.quantization import int4
from tercet.model.compute.backends.quantization.blocks import BlockRows
from tercet.model.compute.backends.quantization.fp8_fp4 import BlockScaledRows
from tercet.model.compute.backends.reference.sinkhorn import Balance, Sinkhorn
from tercet.model.compute.backends.reference.sparse import SparseKernels
from tercet.model.compute.network import ForwardBatch
from tercet.model.specs.precision import (
    Encoding,
    WeightFormat,
    embedding_format,
    held_format,
    kv_format,
)
from tercet.model.specs.spec import Activation, DeltaNetSpec, Heads, RouterSpec

QUANTIZED = (int4.DTYPE, torch.int8)  # the precisions that we quantize to while loading
OUT_OF_MEMORY = (MemoryError, torch.OutOfMemoryError)  # from the CPU's kernels, and from a GPU
_SLICE_ELEMENTS = 1 << 22

Format = torch.dtype | str  # of a matrix in memory: a precision, or the name of an encoding


class Matrix(Protocol):
    """A weight matrix, [outputs, inputs]: a tensor, or a view that reads rows when asked."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> Tensor: ...


class BlockScaledMatrix(Matrix, Protocol):
    """A matrix that its checkpoint may store in FP8 or FP4.

    `encoding` is None if the checkpoint stores plain floats. Otherwise `group` inputs share a
    scale, and `block_scaled_rows` reads rows without dequantizing them.
    """

    @property
    def encoding(self) -> Encoding | None: ...

    @property
    def group(self) -> int: ...

    def block_scaled_rows(self, rows: slice, /) -> BlockScaledRows: ...


@dataclass(frozen=True, slots=True)
class ExactMatrix:
    """A `Matrix` of floats that a CPU backend holds as they are, whatever its precision."""

    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __getitem__(self, rows: slice, /) -> Tensor:
        return self.values[rows]


def blocks_of(matrix: Matrix) -> BlockRows | None:
    """The matrix as quantized blocks, if it has them to offer as its `blocks`."""
    return getattr(matrix, "blocks", None)


def format_to_hold(matrix: Matrix, precision: torch.dtype, keeps_stored: bool) -> Format:
    """The `held_format` of a matrix that is not in blocks."""
    if isinstance(matrix, ExactMatrix):
        return matrix.values.dtype
    dtype = getattr(matrix, "dtype", torch.float32)
    stored = getattr(matrix, "encoding", None) or _format_of(dtype)
    held = held_format(stored, _format_of(precision), keeps_stored)
    return held if held in get_args(Encoding) else cast(torch.dtype, getattr(torch, held))


def embedding_precision(precision: torch.dtype) -> torch.dtype:
    """The precision of the embedding and the output head in a model of this precision."""
    return cast(torch.dtype, getattr(torch, embedding_format(_format_of(precision))))


def kv_precision(precision: torch.dtype) -> torch.dtype:
    return cast(torch.dtype, getattr(torch, kv_format(_format_of(precision))))


def _format_of(precision: torch.dtype) -> WeightFormat:
    return cast(WeightFormat, str(precision).removeprefix("torch."))


def row_slices(matrices: Sequence[Matrix]) -> Iterator[tuple[int, Tensor]]:
    """The rows of the concatenated matrices, a slice at a time, each with its first row's index.

    Reading in slices keeps a whole unquantized matrix from ever being in memory.
    """
    return ((first, matrix[rows]) for first, matrix, rows in _row_ranges(matrices))


def block_scaled_slices(matrices: Sequence[Matrix]) -> Iterator[tuple[int, BlockScaledRows]]:
    """As `row_slices`, but as codes and scales, for matrices that have an `encoding`."""
    for first, matrix, rows in _row_ranges(matrices):
        yield first, cast(BlockScaledMatrix, matrix).block_scaled_rows(rows)


def _row_ranges(matrices: Sequence[Matrix]) -> Iterator[tuple[int, Matrix, slice]]:
    offset = 0
    for matrix in matrices:
        outputs, inputs = matrix.shape
        step = max(1, _SLICE_ELEMENTS // inputs)
        for start in range(0, outputs, step):
            yield offset + start, matrix, slice(start, min(start + step, outputs))
        offset += outputs


@dataclass(frozen=True, slots=True)
class Norm:
    """The parameters of an RMSNorm."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True, slots=True)
class AttentionParams:
    """What is fixed about one layer's attention."""

    layer: int  # this layer's index within a block of the KV pool
    heads: Heads
    window: int | None = None  # the sliding window, in tokens, counting the query's own
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    scale: float | None = None  # multiplies the attention logits; 1 / sqrt(head_dim) if None
    sinks: Tensor | None = None  # [query heads]: attention sinks, each a logit with no value
    # For MLA. No values are given or stored: a key's first `latent` dimensions are its value.
    latent: int | None = None
    # Each query head is followed by a sigmoid gate for its output. Only for a `FusingBackend`.
    is_gated: bool = False
    value_norm: Norm | None = None
    reads_only: bool = False  # Only queries are given, and another layer has stored the KV.
    # The GPU's kernels have neither of the last two.
    # [width, distances]. Each query brings a vector of this width, and its product with a key's
    # column is added to their logit. A key further back than the last column gets no bias.
    position_bias: Tensor | None = None
    has_token_sinks: bool = False  # Each query brings its own sink.

    @property
    def bias_shape(self) -> tuple[int, ...]:
        return (0, 0) if self.position_bias is None else self.position_bias.shape

    @property
    def input_widths(self) -> tuple[int, ...]:
        """Of a token's queries, keys, values, vectors for the position bias, and sinks."""
        heads = self.heads
        keys = 0 if self.reads_only else heads.kv * heads.dim
        return (
            (2 if self.is_gated else 1) * heads.queries * heads.dim,
            *(keys, 0 if self.latent else keys),
            *(heads.queries * self.bias_shape[0], heads.queries * self.has_token_sinks),
        )

    @property
    def inputs(self) -> int:
        """The width of a token's row, which has the parts of `input_widths` end to end."""
        return sum(self.input_widths)

    @property
    def outputs(self) -> int:
        """The width of a token's result, over all its query heads."""
        return self.heads.queries * (self.latent or self.heads.dim)


@dataclass(frozen=True, slots=True)
class DeltaNetParams:
    """A gated delta net's small weights, in float32."""

    spec: DeltaNetSpec
    beta_and_dt: Tensor  # [2 * value heads, hidden]
    taps: Tensor  # of the convolution: [taps, channels]
    decay_rates: Tensor  # [value heads], all negative
    dt_bias: Tensor
    norm: Norm


@dataclass(frozen=True, slots=True)
class RouterParams:
    """A router's weights, in float32."""

    spec: RouterSpec
    weight: Tensor  # [experts, hidden]
    bias: Tensor | None
    selection_bias: Tensor | None
    shared_expert_gate: Tensor | None  # [1, hidden]
    expert_scales: Tensor | None = None
    norm: Norm | None = None  # of the router's input, in place of the block's norm


@dataclass(frozen=True, slots=True)
class Expert:
    """The weights of one expert's gated MLP."""

    gate: Matrix
    up: Matrix
    down: Matrix
    biases: tuple[Tensor, Tensor, Tensor] | None = None


class FusedMoe(Protocol):
    def __call__(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, /) -> Tensor:
        """[tokens, hidden] to the weighted sum of each token's experts' outputs.

        `topk_ids` is int32 [tokens, k], where -1 stands for no expert. `topk_weights` has the same
        shape.
        """


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """What every layer's attention shares in one forward pass."""

    batch: ForwardBatch
    rotation: Tensor | None  # RoPE's cosines, then its sines: [tokens, rope.dim]. None for no RoPE
    pool: Tensor  # uint8 [blocks, layers, `Backend.kv_bytes`]; unused slots may hold anything
    # For indexed attention, int32 [tokens, the block tables' width]: a bit for each position in
    # each block, which says whether the token may attend to it. The GPU's kernels don't take it.
    visible: Tensor | None = None


@dataclass(frozen=True, slots=True)
class StateMetadata:
    """One forward pass, and one delta net's states, each of which is [slots, rows, width]."""

    batch: ForwardBatch
    conv_states: Tensor
    recurrent_states: Tensor


class Linear(Protocol):
    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, inputs] to [tokens, outputs]."""

    def rows(self, indices: Tensor) -> Tensor:
        """These rows of the weights as float32, so that a layer can serve as an embedding table."""


@dataclass(frozen=True, slots=True)
class MlpLayers:
    linears: Sequence[Linear]  # gate, up and down; or gate and up as one layer, and then down
    activation: Activation


L = TypeVar("L", bound=Linear)
S = TypeVar("S")


class Backend(Protocol[L, S]):
    """Builds layers for one device and one precision.

    `L` is the backend's own type of linear layer, and `S` is what its `prepare` returns.
    """

    @property
    def name(self) -> str:
        """Identifies the kernels, and how they hold weights. KV under another name may differ."""

    @property
    def device(self) -> torch.device: ...

    @property
    def precision(self) -> torch.dtype:
        """The precision of the weights: int4, int8, or a float type."""

    def linear(self, matrices: Sequence[Matrix], bias: Tensor | None = None) -> L:
        """One layer whose outputs are those of `matrices`, concatenated, as in a fused QKV."""

    def embedding(self, matrix: Matrix) -> L:
        """An embedding table or an output head, in `embedding_precision`."""

    def experts(self, experts: Sequence[Expert], activation: Activation) -> FusedMoe:
        """One layer's routed experts. Routing is left to the network."""

    def sparse(self) -> SparseKernels:
        """DeepSeek-V4's sparse attention, and its indexer's scores."""

    def balance(self, sinkhorn: Sinkhorn, /) -> Balance:
        """The Sinkhorn-Knopp balancing of hyper-connections."""

    def reserve(self, size: int) -> Tensor:
        """Allocate `size` zero bytes on the device, for KV or recurrent state."""

    def kv_bytes(self, heads: Heads, latent: bool = False) -> int:
        """Of one block in one layer."""

    def prepare(self, metadata: AttentionMetadata) -> S:
        """Convert the metadata to the backend's own form, once for all the layers that share it."""

    def attention(self, attention: AttentionParams) -> Callable[[Tensor, S], Tensor]:
        """Paged attention for one layer, as a function of [tokens, `attention.inputs`].

        The function normalizes queries and keys, applies RoPE, writes the new KV to the pool, and
        attends causally. It writes the whole batch's KV first, so a sequence may read a block that
        another sequence fills in the same step.
        """

    def attention_block(
        self, norm: Norm, qkv: L, attention: AttentionParams, output: L
    ) -> Callable[[Tensor, S], None]:
        """hidden += output(attention(qkv(norm(hidden))))"""

    def mlp_block(self, norm: Norm, gate: L, up: L, down: L) -> Callable[[Tensor], None]:
        """hidden += down(silu(gate(x)) * up(x)), where x = norm(hidden)"""


@runtime_checkable
class ProjectsByHead(Protocol):
    """A backend with a batched matmul of its own. Unlike torch's, its bits don't vary by batch."""

    def linear_by_head(self, matrices: Tensor) -> Callable[[Tensor], Tensor]:
        """[tokens, heads, inputs] by float32 [heads, outputs, inputs]: [tokens, heads, outputs]."""


class FusedDeltaNet(Protocol):
    """A delta net as one call. The states' layout is then the backend's own."""

    def __call__(self, hidden: Tensor, metadata: StateMetadata, out: Tensor) -> tuple[Tensor, ...]:
        """out += delta_net(norm(hidden))

        The states of `metadata.batch.deferred` are not updated. If there are such sequences, the
        result is their tokens' two projections, for `update`.
        """

    def update(self, qkvz: Tensor, rates: Tensor, metadata: StateMetadata) -> None:
        """Move states on over tokens that an earlier call has projected."""


@runtime_checkable
class FusingBackend(Protocol):
    """The extra interface of a backend that runs more kinds of block in one call.

    The torch code in `layers/` is the reference for these, and runs where a method returns None.
    Such a backend's attention also takes a gate, and a rotation that is narrower than a head.
    A block's last argument is `out`, which may be `hidden` itself.
    """

    def delta_net_block(
        self, norm: Norm | None, qkvz: Linear, params: DeltaNetParams, output: Linear
    ) -> FusedDeltaNet | None: ...

    def moe_block(
        self, norm: Norm | None, router: RouterParams, experts: FusedMoe, shared: MlpLayers | None
    ) -> Callable[[Tensor, Tensor], None] | None:
        """out += moe(norm(hidden)). `shared` is the expert that every token uses."""
