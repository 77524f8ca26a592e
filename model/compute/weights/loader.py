"""From the weights that a spec names to torch tensors and a backend's linear layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.nn import functional

from tercet.model.checkpoint.lora.adapter import Adapter
from tercet.model.checkpoint.lora.peft import MERGE_REMEDY
from tercet.model.compute.backends.interface import (
    Backend,
    ExactMatrix,
    Expert,
    FusedMoe,
    Linear,
    Matrix,
    Norm,
)
from tercet.model.compute.backends.reference.backend import LoopedMoe
from tercet.model.compute.backends.reference.rowwise import Rowwise, RowwiseKernels, rowwise_kernels
from tercet.model.compute.weights.disk_table import DiskTable, TablePart
from tercet.model.compute.weights.lora import LoraEmbedding, LoraLinear, LowRankUpdate
from tercet.model.errors import StartupError
from tercet.model.specs.spec import Integers, MlpSpec, ModelSpec
from tercet.model.specs.tensors import (
    AnyNormSpec,
    DiskTableSpec,
    LinearSpec,
    ParameterSpec,
    TensorSpec,
    UnweightedNormSpec,
)


class Weights(Protocol):
    """Where a network's weights come from: a checkpoint, or a generator of random ones."""

    def __call__(self, tensor: TensorSpec, /) -> Matrix:
        """Nothing is read until the result is sliced."""


class _TableMatrix(Protocol):
    """What a checkpoint's `Weights` give for a `DiskTableSpec`."""

    def table_part(self) -> TablePart: ...


@dataclass(frozen=True, slots=True)
class WeightLoader:
    weights: Weights
    backend: Backend[Any, Any]
    adapter: Adapter | None = None

    def parameter(self, spec: ParameterSpec) -> Tensor:
        """As float32 on the backend's device, in memory of its own."""
        values = self.weights(spec)[:].to(torch.float32, copy=True)
        if update := self._update(spec):  # In float32 the sum loses nothing, so it is made once.
            values += update.product()
        return values.to(self.backend.device).contiguous()

    def norm(self, spec: AnyNormSpec) -> Norm:
        if isinstance(spec, UnweightedNormSpec):
            return Norm(torch.ones(spec.size, device=self.backend.device), spec.epsilon)
        weight = self.parameter(spec.weight).add_(spec.offset).mul_(spec.multiplier)
        return Norm(weight, spec.epsilon)

    @property
    def rowwise(self) -> RowwiseKernels:
        return rowwise_kernels(self.backend)

    def rms_norm(self, spec: AnyNormSpec, streams: int = 1) -> Rowwise:
        """The layer, for [tokens, size], or for [tokens, streams, size]."""
        return self.rowwise.rms_norm(self.norm(spec), streams)

    def exact_linear(
        self, weight: ParameterSpec | Tensor, bias: Tensor | None = None
    ) -> Callable[[Tensor], Tensor]:
        """A float32 layer. On a CPU, unlike torch's, its bits don't vary with the batch."""
        values = weight if isinstance(weight, Tensor) else self.parameter(weight)
        if self.backend.device.type != "cpu":
            return partial(functional.linear, weight=values, bias=bias)
        linear: Linear = self.backend.linear([ExactMatrix(values)], bias)
        return linear

    def integers(self, spec: Integers) -> Tensor:
        """As int64, on the host."""
        if isinstance(spec, tuple):
            return torch.tensor(spec)
        if (values := self.weights(spec)[:]).dtype != torch.int64:
            raise StartupError(
                f"{spec.name} has been rounded from int64 to {values.dtype}: choose another copy "
                "of the model."
            )
        return values.clone()

    def disk_table(self, specs: Sequence[DiskTableSpec]) -> DiskTable:
        return DiskTable([cast(_TableMatrix, self.weights(spec)).table_part() for spec in specs])

    def linear(self, *specs: LinearSpec) -> Linear:
        """One layer for specs that share their inputs. Their outputs come end to end."""
        matrices = [matrix for spec in specs for matrix in spec.matrices]
        biases = [bias for spec in specs for bias in spec.biases]
        bias = self.stacked(biases) if biases else None
        linear: Linear = self.backend.linear([self.weights(matrix) for matrix in matrices], bias)
        return self._adapted(linear, matrices, [self._update(matrix) for matrix in matrices])

    def stacked(self, specs: Sequence[ParameterSpec]) -> Tensor:
        return torch.cat([self.parameter(spec) for spec in specs])

    def embedding(self, spec: ModelSpec) -> tuple[Linear, Linear]:
        """The embedding table and the output head, which share their weights if they are tied."""
        table: Linear = self.backend.embedding(self.weights(spec.embedding))
        head: Linear = self.backend.embedding(self.weights(spec.head)) if spec.head else table
        if self.adapter is None:
            return table, head
        if update := LowRankUpdate.read(self.adapter.embedding):
            table = LoraEmbedding(table, update, self.backend)
        update = LowRankUpdate.read(self.adapter.head)
        return table, self._adapted(head, [spec.head or spec.embedding], [update])

    def experts(self, specs: Sequence[MlpSpec]) -> FusedMoe:
        """One layer's routed experts."""
        pairs = self.adapter.expert_pairs if self.adapter else {}
        experts = [(spec.gate, spec.up, spec.down) for spec in specs]
        if not (pairs and any(part.matrices[0] in pairs for parts in experts for part in parts)):
            return self.backend.experts(list(map(self._expert, specs)), specs[0].activation)
        if self.backend.device.type != "cpu":  # A CUDA graph can't hold a loop over chosen experts.
            raise StartupError(f"On a GPU, --lora can't adapt routed experts. {MERGE_REMEDY}")

        def adapted(part: LinearSpec) -> Linear:
            update = LowRankUpdate.read(pairs.get(part.matrices[0]))
            return self._adapted(self.linear(part), part.matrices, [update])

        return LoopedMoe([list(map(adapted, parts)) for parts in experts], specs[0].activation)

    def _expert(self, spec: MlpSpec) -> Expert:
        parts = spec.gate, spec.up, spec.down
        gate, up, down = (self.weights(part.matrices[0]) for part in parts)
        if not spec.gate.biases:
            return Expert(gate, up, down)
        gate_bias, up_bias, down_bias = (self.parameter(part.biases[0]) for part in parts)
        return Expert(gate, up, down, (gate_bias, up_bias, down_bias))

    def _update(self, tensor: TensorSpec) -> LowRankUpdate | None:
        return LowRankUpdate.read(self.adapter.pair(tensor), tensor) if self.adapter else None

    def _adapted(
        self, base: Linear, matrices: Sequence[TensorSpec], updates: Sequence[LowRankUpdate | None]
    ) -> Linear:
        if not any(updates):
            return base
        return LoraLinear(base, [matrix.shape[0] for matrix in matrices], updates, self.backend)
