"""The `Backend` for GPUs, which launches the Triton kernels.

The residual stream is float32, and so is every accumulator. Weights, KV and the activations inside
a block have the working precision, which is `precision`: bfloat16 or float32. Quantized weights and
KV are widened to it inside the kernels. The blocks accept any `Linear`, such as one with a LoRA
adapter, but only this backend's own layers avoid a round trip through float32.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
import triton
from torch import Tensor

from tercet.model.compute.backends.composed import ConcatenatedLinear, ReorderedLinear
from tercet.model.compute.backends.cuda.delta_net import TritonDeltaNet
from tercet.model.compute.backends.cuda.kernels import sinkhorn, sparse
from tercet.model.compute.backends.cuda.kernels.attention import attend
from tercet.model.compute.backends.cuda.kernels.experts import TritonMoe, can_stack
from tercet.model.compute.backends.cuda.kernels.linear import (
    BlasLinear,
    TritonLinear,
    merge_linears,
)
from tercet.model.compute.backends.cuda.kernels.paged import TritonMetadata, rope_and_store_kv
from tercet.model.compute.backends.cuda.kernels.properties import DeviceProperties
from tercet.model.compute.backends.cuda.kernels.rowwise import activate, rms_norm
from tercet.model.compute.backends.cuda.kernels.weights import (
    QuantizedMatrix,
    Storage,
    load_floats,
    load_stacked,
)
from tercet.model.compute.backends.interface import (
    AttentionMetadata,
    AttentionParams,
    DeltaNetParams,
    ExactMatrix,
    Expert,
    FusedDeltaNet,
    FusedMoe,
    Linear,
    Matrix,
    MlpLayers,
    Norm,
    RouterParams,
)
from tercet.model.compute.backends.reference.backend import (
    LoopedMoe,
    ReferenceBackend,
    expert_layers,
)
from tercet.model.compute.backends.reference.sinkhorn import Balance, Sinkhorn
from tercet.model.compute.backends.reference.sparse import SparseKernels
from tercet.model.specs.precision import GPU_BLOCKS, WeightFormat, embedding_format
from tercet.model.specs.spec import Activation, Heads


class TritonBackend:
    """With `weights` of int8 or int4, floats and FP8 are rounded to that as they load."""

    def __init__(
        self,
        precision: torch.dtype,
        device: torch.device,
        properties: DeviceProperties,
        weights: WeightFormat = "bfloat16",
        has_int8_kv: bool = False,
    ) -> None:
        self.name = f"triton with {weights} weights" if weights in GPU_BLOCKS else "triton"
        if has_int8_kv:
            self.name += " with int8 KV"
        self.reference = ReferenceBackend(precision, has_int8_kv=has_int8_kv)
        self._weights = weights
        self.precision = precision
        self.device = device
        self._properties = properties
        # With buffer instructions, Triton compiles another AMD kernel for a tensor of over 2 GiB.
        # A real KV pool would then run kernels that no self-test saw, compiled during a request.
        triton.knobs.amd.use_buffer_ops = False
        # Otherwise cuBLAS may reduce a split-K matmul in bfloat16.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def without_split_kv(self) -> "TritonBackend":
        """A backend whose attention never splits KV, as in a step that fills the GPU anyway."""
        other = copy(self)
        other._properties = replace(self._properties, num_sms=0)
        return other

    def as_held(self, matrix: Matrix, is_embedding: bool = False) -> Matrix:
        """The matrix with the values that this backend gives it, by the rule of `held_format`."""
        type = GPU_BLOCKS.get(embedding_format(self._weights) if is_embedding else self._weights)
        if not type or isinstance(matrix, ExactMatrix):
            return matrix
        is_rounded = Storage.of(matrix).format in (None, "fp8")
        return QuantizedMatrix(matrix, type, self.device) if is_rounded else matrix

    def expert_as_held(self, expert: Expert) -> Expert:
        gate, up, down = map(self.as_held, (expert.gate, expert.up, expert.down))
        return Expert(gate, up, down, expert.biases)

    def linear(self, matrices: Sequence[Matrix], bias: Tensor | None = None) -> Linear:
        """Neighbouring matrices share a launch if they are stored alike."""
        parts, first = [], 0
        for storage, group in groupby(map(self.as_held, matrices), Storage.of):
            alike = list(group)
            end = first + sum(matrix.shape[0] for matrix in alike)
            build = self._triton_linear if storage.format else self.blas_linear
            parts.append(build(alike, None if bias is None else bias[first:end]))
            first = end
        return parts[0] if len(parts) == 1 else ConcatenatedLinear(parts)

    def blas_linear(self, matrices: Sequence[Matrix], bias: Tensor | None = None) -> BlasLinear:
        """A layer that needs none of our kernels, because it is dequantized as it loads."""
        return BlasLinear(load_floats(matrices, self.precision, self.device), bias)

    def embedding(self, matrix: Matrix) -> Linear:
        return self._triton_linear([self.as_held(matrix, is_embedding=True)], None)

    def experts(self, experts: Sequence[Expert], activation: Activation) -> FusedMoe:
        experts = list(map(self.expert_as_held, experts))
        if not can_stack(experts):
            return LoopedMoe(expert_layers(self.linear, experts), activation)
        return TritonMoe(experts, activation, self.precision, self.device, self._properties)

    def sparse(self) -> SparseKernels:
        return SparseKernels(
            partial(sparse.sparse_attention, self._properties), sparse.index_scores
        )

    def balance(self, settings: Sinkhorn) -> Balance:
        return partial(sinkhorn.balance, settings)

    def reserve(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8, device=self.device)

    def kv_bytes(self, heads: Heads, latent: bool = False) -> int:
        return self.reference.kv_bytes(heads, latent)

    def prepare(self, metadata: AttentionMetadata) -> TritonMetadata:
        return TritonMetadata.of(metadata)

    def attention(self, attention: AttentionParams) -> Callable[[Tensor, TritonMetadata], Tensor]:
        run_attention = self._attention_kernel(attention)
        return lambda qkv, metadata: run_attention(qkv.contiguous(), metadata).float()

    def attention_block(
        self, norm: Norm, qkv: Linear, attention: AttentionParams, output: Linear
    ) -> Callable[[Tensor, TritonMetadata], None]:
        norm, run_attention = self.norm_on_device(norm), self._attention_kernel(attention)
        project, project_out = self._apply_of(qkv), self._apply_of(output)

        def block(hidden: Tensor, metadata: TritonMetadata) -> None:
            hidden += project_out(
                run_attention(project(rms_norm(hidden, norm, self.precision)), metadata)
            )

        return block

    def mlp_block(
        self, norm: Norm, gate: Linear, up: Linear, down: Linear
    ) -> Callable[[Tensor], None]:
        norm, project_out = self.norm_on_device(norm), self._apply_of(down)
        if isinstance(gate, BlasLinear) and isinstance(up, BlasLinear):
            projections = [self._apply_of(merge_linears([gate, up]))]
        else:
            projections = [self._apply_of(gate), self._apply_of(up)]

        def block(hidden: Tensor) -> None:
            x = rms_norm(hidden, norm, self.precision)
            results = [project(x) for project in projections]
            gates, ups = results if len(results) == 2 else results[0].chunk(2, dim=1)
            hidden += project_out(activate(gates, ups, Activation()))

        return block

    def delta_net_block(
        self, norm: Norm | None, qkvz: Linear, params: DeltaNetParams, output: Linear
    ) -> FusedDeltaNet:
        return TritonDeltaNet(
            norm and self.norm_on_device(norm),
            self._apply_of(qkvz),
            self.delta_net_on_device(params),
            self._apply_of(output),
            self.precision,
        )

    def moe_block(
        self, norm: Norm | None, router: RouterParams, experts: FusedMoe, shared: MlpLayers | None
    ) -> None:
        """The router is left to torch."""

    def delta_net_on_device(self, params: DeltaNetParams) -> DeltaNetParams:
        small = (params.beta_and_dt, params.taps, params.decay_rates, params.dt_bias)
        beta_and_dt, taps, decay_rates, dt_bias = map(self._vector, small)
        norm = self.norm_on_device(params.norm)
        return DeltaNetParams(params.spec, beta_and_dt, taps, decay_rates, dt_bias, norm)

    def norm_on_device(self, norm: Norm) -> Norm:
        return replace(norm, weight=self._vector(norm.weight))

    def attention_on_device(self, attention: AttentionParams) -> AttentionParams:
        return replace(
            attention,
            query_norm=attention.query_norm and self.norm_on_device(attention.query_norm),
            key_norm=attention.key_norm and self.norm_on_device(attention.key_norm),
            value_norm=attention.value_norm and self.norm_on_device(attention.value_norm),
            sinks=None if attention.sinks is None else self._vector(attention.sinks),
        )

    def _triton_linear(self, matrices: Sequence[Matrix], bias: Tensor | None) -> Linear:
        stacked = load_stacked([matrices], bias, self.precision, self.device)
        linear = TritonLinear(stacked, self.precision, self._properties)
        if (order := stacked.storage.column_order) is None:
            return linear
        return ReorderedLinear(linear, torch.tensor(order).to(self.device), stacked.storage.inputs)

    def _vector(self, values: Tensor) -> Tensor:
        """Always a copy, because Triton would recompile for a view with another alignment."""
        return values.detach().to(self.device, torch.float32, copy=True).contiguous()

    def _attention_kernel(
        self, attention: AttentionParams
    ) -> Callable[[Tensor, TritonMetadata], Tensor]:
        """As `attention`, but the result stays in the working precision."""
        attention = self.attention_on_device(attention)
        heads, kv_dtype = attention.heads, self.reference.kv_dtype(bool(attention.latent))

        def run_attention(qkv: Tensor, metadata: TritonMetadata) -> Tensor:
            queries = rope_and_store_kv(attention, qkv, metadata, self.precision, kv_dtype)
            out = attend(attention, queries, metadata, kv_dtype, self._properties)
            if attention.is_gated:
                gates = qkv.view(len(qkv), -1, heads.dim)[:, 1 : 2 * heads.queries : 2]
                out.view_as(gates).mul_(gates.sigmoid())
            return out

        return run_attention

    def _apply_of(self, layer: Linear) -> Callable[[Tensor], Tensor]:
        """The layer as a function whose input and output have the working precision."""
        if isinstance(layer, BlasLinear | TritonLinear):
            return layer.apply
        if isinstance(layer, ConcatenatedLinear):
            parts = list(map(self._apply_of, layer.parts))
            return lambda x: torch.cat([part(x) for part in parts], dim=1)
        return lambda x: layer(x.float()).to(self.precision)
