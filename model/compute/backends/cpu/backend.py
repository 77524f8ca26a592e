"""The `Backend` for CPUs, which calls the C++ kernels.

A decoder layer is two native calls, one for its mixer and one for its feed-forward part. The
kernels check nothing, so every shape and index that could make them reach outside a buffer is
checked here first. Checks on the batch run once a step, in `prepare`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tercet.model.compute.backends.composed import compose_linear
from tercet.model.compute.backends.cpu import library, sparse
from tercet.model.compute.backends.cpu.context import (
    KernelContext,
    WeightStore,
    address_of,
    check_range,
)
from tercet.model.compute.backends.cpu.fused import MOST_TAPS, DeltaNetBlock, MoeBlock
from tercet.model.compute.backends.cpu.layers import (
    BlockLinear,
    LinearByHead,
    NativeLinear,
    NativeMoe,
    PackedLinear,
    are_fusable,
    check_mlp,
    check_query_starts,
    choose_format,
    norm_struct,
)
from tercet.model.compute.backends.cpu.rowwise import NativeRowwiseKernels
from tercet.model.compute.backends.interface import (
    AttentionMetadata,
    AttentionParams,
    DeltaNetParams,
    Expert,
    FusedMoe,
    Linear,
    Matrix,
    MlpLayers,
    Norm,
    RouterParams,
    embedding_precision,
)
from tercet.model.compute.backends.pages import Arena, reserve
from tercet.model.compute.backends.reference.backend import (
    LoopedMoe,
    add_attention,
    add_mlp,
    expert_layers,
)
from tercet.model.compute.backends.reference.sinkhorn import Balance, Sinkhorn
from tercet.model.compute.backends.reference.sparse import SparseKernels
from tercet.model.specs.spec import BLOCK_SIZE, Activation, Heads

_NO_WINDOW = 2**31 - 1
_TILE = 8 * BLOCK_SIZE  # as in csrc/kv.h


@dataclass(frozen=True, slots=True)
class NativeMetadata:
    """`AttentionMetadata` as a C struct. `source` keeps alive the tensors that it points into."""

    struct: library.AttentionMetadata
    source: AttentionMetadata


class NativeBackend:
    """Packed weights go to `store` if their matrices have a `name`, as a checkpoint's do."""

    def __init__(
        self,
        instruction_set: str,
        precision: torch.dtype,
        threads: int,
        store: WeightStore | None = None,
        keeps_stored: bool = False,  # as `Precision` explains
        has_int8_kv: bool = False,
    ) -> None:
        self.name = f"{instruction_set} {library.source_digest(instruction_set)}"
        if keeps_stored:
            self.name += " with stored weights"
        if has_int8_kv:
            self.name += " with int8 KV"
        self.precision = precision
        self.device = torch.device("cpu")
        self.threads = threads
        self._keeps_stored = keeps_stored
        self._context = KernelContext(
            instruction_set, precision, threads, store or Arena(), has_int8_kv
        )
        self.rowwise = NativeRowwiseKernels(self._context)

    def linear(self, matrices: Sequence[Matrix], bias: Tensor | None = None) -> Linear:
        return self._linear(matrices, bias, self.precision)

    def embedding(self, matrix: Matrix) -> Linear:
        return self._linear([matrix], None, embedding_precision(self.precision))

    def linear_by_head(self, matrices: Tensor) -> LinearByHead:
        return LinearByHead(self._context, matrices)

    def experts(self, experts: Sequence[Expert], activation: Activation) -> FusedMoe:
        layers = expert_layers(self.linear, experts)
        if are_fusable(layers):
            return NativeMoe(self._context, layers, activation)
        return LoopedMoe(layers, activation)

    def sparse(self) -> SparseKernels:
        kernels = sparse.sparse_attention, sparse.index_scores
        return SparseKernels(*(partial(kernel, self._context) for kernel in kernels))

    def balance(self, sinkhorn: Sinkhorn) -> Balance:
        return partial(sparse.balance, self._context, sinkhorn)

    def reserve(self, size: int) -> Tensor:
        return reserve(size)

    def kv_bytes(self, heads: Heads, latent: bool = False) -> int:
        return heads.kv * int(
            self._context.kernels.kv_head_bytes(self._context.handle, heads.dim, latent)
        )

    def prepare(self, metadata: AttentionMetadata) -> NativeMetadata:
        batch, rotation, tokens = metadata.batch, metadata.rotation, len(metadata.batch.positions)
        (sequences, width), visible = batch.block_tables.shape, metadata.visible
        check_range("block", batch.block_tables, len(metadata.pool))
        check_range("position", batch.positions, width * BLOCK_SIZE)
        _check_consecutive(batch.positions, batch.query_starts)
        struct = library.AttentionMetadata(
            address_of(batch.positions, tokens, dtype=torch.int32),
            address_of(batch.query_starts, sequences + 1, dtype=torch.int32),
            address_of(batch.block_tables, sequences, width, dtype=torch.int32),
            None if rotation is None else address_of(rotation, tokens, rotation.shape[1]),
            metadata.pool.data_ptr(),
            *metadata.pool.stride()[:2],
            *(tokens, sequences, width, 0 if rotation is None else rotation.shape[1]),
            None if visible is None else address_of(visible, tokens, width, dtype=torch.int32),
        )
        return NativeMetadata(struct, metadata)

    def attention(self, attention: AttentionParams) -> Callable[[Tensor, NativeMetadata], Tensor]:
        struct, check = _attention_struct(attention), self._metadata_check(attention)
        inputs, outputs = attention.inputs, attention.outputs

        def attend(qkv: Tensor, metadata: NativeMetadata) -> Tensor:
            check(metadata)
            qkv, tokens = qkv.contiguous(), metadata.struct.tokens
            out = torch.empty(tokens, outputs)
            address = address_of(qkv, tokens, inputs)
            self._context.run("attention", struct, metadata.struct, address, out.data_ptr())
            return out

        return attend

    def attention_block(
        self, norm: Norm, qkv: Linear, attention: AttentionParams, output: Linear
    ) -> Callable[[Tensor, NativeMetadata], None]:
        if not (isinstance(qkv, NativeLinear) and isinstance(output, NativeLinear)):
            return partial(add_attention, norm, qkv, self.attention(attention), output)
        normalize, attend = norm_struct(norm, qkv.inputs), _attention_struct(attention)
        check = self._metadata_check(attention)
        qkv.check_shape(attention.inputs, qkv.inputs)
        output.check_shape(qkv.inputs, attention.outputs)

        def block(hidden: Tensor, metadata: NativeMetadata) -> None:
            check(metadata)
            address = address_of(hidden, metadata.struct.tokens, qkv.inputs)
            self._context.run(
                "attention_block",
                normalize,
                qkv.struct,
                attend,
                output.struct,
                metadata.struct,
                address,
            )

        return block

    def mlp_block(
        self, norm: Norm, gate: Linear, up: Linear, down: Linear
    ) -> Callable[[Tensor], None]:
        if are_fusable(mlps := [(gate, up, down)]):
            return self._fused_mlp_block(norm, *mlps[0])
        return partial(add_mlp, norm, gate, up, down)

    def delta_net_block(
        self, norm: Norm | None, qkvz: Linear, params: DeltaNetParams, output: Linear
    ) -> DeltaNetBlock | None:
        if (
            isinstance(qkvz, NativeLinear)
            and isinstance(output, NativeLinear)
            and len(params.taps) <= MOST_TAPS
        ):
            return DeltaNetBlock(self._context, norm, qkvz, params, output)
        return None

    def moe_block(
        self, norm: Norm | None, router: RouterParams, experts: FusedMoe, shared: MlpLayers | None
    ) -> Callable[[Tensor, Tensor], None] | None:
        if not isinstance(experts, NativeMoe):
            return None
        if shared is None:
            return MoeBlock(self._context, norm, router, experts, None)
        if not are_fusable(mlps := [shared.linears]):
            return None
        as_expert = NativeMoe(self._context, mlps, shared.activation)
        return MoeBlock(self._context, norm, router, experts, as_expert)

    def _linear(
        self, matrices: Sequence[Matrix], bias: Tensor | None, precision: torch.dtype
    ) -> Linear:
        return compose_linear(
            matrices,
            bias,
            format_of=partial(choose_format, precision=precision, keeps_stored=self._keeps_stored),
            from_blocks=partial(BlockLinear, self._context, precision),
            from_matrices=partial(PackedLinear, self._context),
        )

    def _fused_mlp_block(
        self, norm: Norm, gate: NativeLinear, up: NativeLinear, down: NativeLinear
    ) -> Callable[[Tensor], None]:
        check_mlp(gate, up, down, gate.inputs, gate.outputs)
        normalize = norm_struct(norm, gate.inputs)

        def block(hidden: Tensor) -> None:
            tokens = hidden.shape[0]
            address = address_of(hidden, tokens, gate.inputs)
            self._context.run(
                "mlp_block", normalize, gate.struct, up.struct, down.struct, tokens, address
            )

        return block

    def _metadata_check(self, attention: AttentionParams) -> Callable[[NativeMetadata], None]:
        """A check that a step's KV pool and RoPE table fit this layer."""
        size, dim = self.kv_bytes(attention.heads, bool(attention.latent)), attention.heads.dim

        def check(metadata: NativeMetadata) -> None:
            _, layers, layer_bytes = metadata.source.pool.shape
            if not 0 <= attention.layer < layers or layer_bytes < size:
                raise ValueError(f"the pool has no layer {attention.layer} of {size} bytes")
            if (rotated := metadata.struct.rotated) > dim or rotated % 2:
                raise ValueError(f"the rotation is {rotated} wide, and a head {dim}")

        return check


def _attention_struct(attention: AttentionParams) -> library.AttentionParams:
    heads, latent, sinks = attention.heads, attention.latent or 0, attention.sinks
    scale = heads.dim**-0.5 if attention.scale is None else attention.scale
    if heads.queries % heads.kv or not 0 <= latent <= heads.dim or not scale > 0:
        raise ValueError(f"no attention has {heads}, a latent of {latent} and a scale of {scale}")
    table, (bias_dim, extent) = None, attention.bias_shape
    if attention.position_bias is not None:
        table = functional.pad(attention.position_bias.flip(1), (_TILE, _TILE)).contiguous()
    struct = library.AttentionParams(
        *(attention.layer, heads.queries, heads.kv, heads.dim),
        min(attention.window or _NO_WINDOW, _NO_WINDOW),
        latent,
        scale,
        norm_struct(attention.query_norm, heads.dim),
        norm_struct(attention.key_norm, heads.dim),
        None if sinks is None else address_of(sinks, heads.queries),
        attention.is_gated,
        norm_struct(attention.value_norm, heads.dim),
        *(attention.reads_only, attention.has_token_sinks),
        None if table is None else address_of(table, bias_dim, extent + 2 * _TILE),
        *(bias_dim, extent),
    )
    struct.source = attention, table  # This keeps alive all that the struct points into.
    return struct


def _check_consecutive(positions: Tensor, query_starts: Tensor) -> None:
    check_query_starts(query_starts, tokens := positions.shape[0])
    if tokens == 1:
        return
    jumps = (np.flatnonzero(np.diff(positions.numpy()) != 1) + 1).tolist()
    if not set(jumps) <= set(query_starts.tolist()):
        raise ValueError("a sequence's positions must be consecutive")
