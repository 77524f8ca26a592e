"""A backend that uses each Triton kernel only after it has passed a self-test on this GPU.

A kernel is tested once for each shape, against its reference kernel. If it gives a wrong result or
doesn't compile, the reference kernel replaces it for that shape alone, and the operator gets a
warning.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from tercet.model.compute.backends.cuda import self_test
from tercet.model.compute.backends.cuda.backend import TritonBackend
from tercet.model.compute.backends.cuda.host_experts import HostExperts
from tercet.model.compute.backends.cuda.kernels.paged import TritonMetadata
from tercet.model.compute.backends.cuda.kernels.weights import Storage
from tercet.model.compute.backends.cuda.tolerance import summary
from tercet.model.compute.backends.interface import (
    AttentionMetadata,
    AttentionParams,
    DeltaNetParams,
    Expert,
    FusedDeltaNet,
    FusedMoe,
    Linear,
    Matrix,
    MlpLayers,
    Norm,
    RouterParams,
)
from tercet.model.compute.backends.reference import sparse
from tercet.model.compute.backends.reference.backend import (
    LoopedMoe,
    expert_layers,
)
from tercet.model.compute.backends.reference.sinkhorn import Balance, Sinkhorn, plain_balance
from tercet.model.specs.spec import Activation, Heads

P = ParamSpec("P")
T = TypeVar("T")


class CheckedBackend:
    def __init__(self, kernels: TritonBackend, warn: Callable[[str], None]) -> None:
        self.name, self.device, self.precision = kernels.name, kernels.device, kernels.precision
        self._kernels, self._reference = kernels, kernels.reference
        self._host_experts: HostExperts | None = None
        self._warn = warn
        self._results: dict[tuple[str, Hashable], bool] = {}

    def keep_in_ram(self, host_experts: HostExperts) -> None:
        """`name` stays as it is: a worker's replacement may place its experts otherwise."""
        self._host_experts = host_experts

    def linear(self, matrices: Sequence[Matrix], bias: Tensor | None = None) -> Linear:
        matrices = list(map(self._kernels.as_held, matrices))
        storages = tuple(map(Storage.of, matrices))
        if formats := dict.fromkeys(each.format.upper() for each in storages if each.format):
            shape = (storages, *(matrix.shape for matrix in matrices), bias is None)
            layer = self._kernels.linear(matrices, bias)
            test = partial(self_test.check_linear, self._kernels, layer, matrices, bias)
            if self._passes(f"{' and '.join(formats)} matmul", shape, test):
                return layer
        return self._kernels.blas_linear(matrices, bias)

    def embedding(self, matrix: Matrix) -> Linear:
        matrix = self._kernels.as_held(matrix, is_embedding=True)
        layer = self._kernels.embedding(matrix)
        test = partial(self_test.check_embedding, self._kernels, layer, matrix)
        if self._passes("output head", (Storage.of(matrix), matrix.shape), test):
            return layer
        return self._kernels.blas_linear([matrix])

    def experts(self, experts: Sequence[Expert], activation: Activation) -> FusedMoe:
        if self._host_experts and self._host_experts.layers_left:
            return self._host_experts.build(experts, activation)
        experts = list(map(self._kernels.expert_as_held, experts))
        first = experts[0]
        storages = tuple(map(Storage.of, (first.gate, first.up, first.down)))
        shape = (len(experts), storages, first.biases is None)
        moe = self._kernels.experts(experts, activation)
        test = partial(self_test.check_experts, self._kernels, moe, experts, activation)
        if self._passes("experts", shape, test):
            return moe
        del moe, test  # Otherwise the weights would be in memory twice.
        return LoopedMoe(expert_layers(self.linear, experts), activation)

    def sparse(self) -> sparse.SparseKernels:
        """These kernels are tested at their first calls, which a network makes as it loads."""
        kernels = self._kernels.sparse()

        def attention(
            queries: Tensor, selections: Sequence[sparse.Selection], sinks: Tensor, scale: float
        ) -> Tensor:
            dtypes = tuple(each.entries.dtype for each in selections if each.indices.shape[1])
            shape = (queries.shape[1], queries.shape[2], dtypes)
            test = partial(self_test.check_sparse_attention, self._kernels, *shape)
            passes = self._passes("sparse attention", shape, test)
            attend = kernels.attention if passes else sparse.sparse_attention
            return attend(queries, selections, sinks, scale)

        def index_scores(
            queries: Tensor, weights: Tensor, keys: Tensor, pages: Tensor, counts: Tensor
        ) -> Tensor:
            shape = (queries.shape[1], keys.shape[1], keys.shape[2], keys.dtype)
            test = partial(self_test.check_index_scores, self._kernels, *shape)
            passes = self._passes("indexer", shape, test)
            score = kernels.index_scores if passes else sparse.index_scores
            return score(queries, weights, keys, pages, counts)

        return sparse.SparseKernels(attention, index_scores)

    def balance(self, sinkhorn: Sinkhorn) -> Balance:
        if self._passes(
            "Sinkhorn", sinkhorn, partial(self_test.check_balance, self._kernels, sinkhorn)
        ):
            return self._kernels.balance(sinkhorn)
        return plain_balance(sinkhorn, self.device)

    def reserve(self, size: int) -> Tensor:
        return self._kernels.reserve(size)

    def kv_bytes(self, heads: Heads, latent: bool = False) -> int:
        return self._kernels.kv_bytes(heads, latent)

    def prepare(self, metadata: AttentionMetadata) -> TritonMetadata:
        return self._kernels.prepare(metadata)

    def attention(self, attention: AttentionParams) -> Callable[[Tensor, TritonMetadata], Tensor]:
        if self._attention_passes(attention):
            return self._kernels.attention(attention)
        reference = self._on_device(
            self._reference.attention(self._kernels.attention_on_device(attention))
        )
        return lambda qkv, metadata: reference(qkv, metadata.source)

    def attention_block(
        self, norm: Norm, qkv: Linear, attention: AttentionParams, output: Linear
    ) -> Callable[[Tensor, TritonMetadata], None]:
        if self._rowwise_passes(norm) and self._attention_passes(attention):
            return self._kernels.attention_block(norm, qkv, attention, output)
        norm, attention = (
            self._kernels.norm_on_device(norm),
            self._kernels.attention_on_device(attention),
        )
        reference = self._on_device(self._reference.attention_block(norm, qkv, attention, output))
        return lambda hidden, metadata: reference(hidden, metadata.source)

    def mlp_block(
        self, norm: Norm, gate: Linear, up: Linear, down: Linear
    ) -> Callable[[Tensor], None]:
        if self._rowwise_passes(norm):
            return self._kernels.mlp_block(norm, gate, up, down)
        return self._reference.mlp_block(self._kernels.norm_on_device(norm), gate, up, down)

    def delta_net_block(
        self, norm: Norm | None, qkvz: Linear, params: DeltaNetParams, output: Linear
    ) -> FusedDeltaNet | None:
        spec = params.spec
        shape = (spec.key_heads, spec.key_dim, spec.value_heads, spec.value_dim, len(params.taps))
        test = partial(self_test.check_delta_net, self._kernels, params)
        if self._passes("delta net", shape, test) and (not norm or self._rowwise_passes(norm)):
            return self._kernels.delta_net_block(norm, qkvz, params, output)
        return None

    def moe_block(
        self, norm: Norm | None, router: RouterParams, experts: FusedMoe, shared: MlpLayers | None
    ) -> None:
        """The router is left to torch."""

    def _rowwise_passes(self, norm: Norm) -> bool:
        test = partial(self_test.check_rowwise, self._kernels, norm)
        return self._passes("norm and activation", len(norm.weight), test)

    def _attention_passes(self, attention: AttentionParams) -> bool:
        norms = (attention.query_norm, attention.key_norm, attention.value_norm)
        absent = [option is None for option in (attention.window, attention.sinks, *norms)]
        kind = (attention.latent, attention.is_gated, attention.reads_only)
        shape = (attention.heads, *kind, *absent)
        test = partial(self_test.check_attention, self._kernels, attention)
        return self._passes("attention", shape, test)

    def _passes(self, kernel: str, shape: Hashable, test: Callable[[], None]) -> bool:
        """Run the self-test unless this kernel has had it at this shape, and warn if it fails."""
        if (kernel, shape) not in self._results:
            try:
                test()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton's errors have no common base class.
                self._results[kernel, shape] = False
                self._warn(
                    f"The {kernel} kernel failed its self-test on this GPU "
                    f"({summary(error)}). Plain torch replaces it, and is much slower."
                )
            else:
                self._results[kernel, shape] = True
        return self._results[kernel, shape]

    def _on_device(self, reference: Callable[P, T]) -> Callable[P, T]:
        """Reference kernels create tensors on the default device, so make the GPU the default."""

        def run(*arguments: P.args, **keywords: P.kwargs) -> T:
            with self.device:
                return reference(*arguments, **keywords)

        return run
