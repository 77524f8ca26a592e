"""The backend over the C++ kernels.

The kernels trust their arguments, so every shape and index is checked here. They are given bare
addresses, so each record keeps hold of the tensors that it points into.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from model.architecture import Heads
from model.compute.kernels import library
from model.compute.kernels.backend import (
    BLOCK_SIZE,
    QUANTIZED,
    Activation,
    Attention,
    Expert,
    Matrix,
    Mixture,
    Norm,
    Step,
    row_slices,
    vocabulary_precision,
)
from model.compute.kernels.reference import LoopedMixture
from model.compute.pages import Arena, reserve

_NO_WINDOW = 2**31 - 1


class Store(Protocol):
    """Where packed weights live."""

    def packed(self, name: str, size: int, pack: Callable[[Tensor], None]) -> Tensor:
        """The `size` bytes that `pack` makes out of zeros, now or in an earlier run."""


class Engine:
    """One library's thread pool and working memory, for one precision."""

    def __init__(
        self, instruction_set: str, precision: torch.dtype, threads: int, store: Store
    ) -> None:
        self.kernels = library.load(instruction_set)
        self.store = store
        self._staging = torch.empty(0, dtype=torch.uint8)
        self.handle = self.kernels.engine_open(library.PRECISIONS.index(precision), max(1, threads))
        weakref.finalize(self, self.kernels.engine_close, self.handle).atexit = False

    def staged(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """A converted copy, good until the next. A fresh one each time would fragment the heap."""
        size = rows.numel() * dtype.itemsize
        if size > len(self._staging):
            self._staging = reserve(size)
        return self._staging[:size].view(dtype).view(rows.shape).copy_(rows)

    def run(self, kernel: str, *arguments: object) -> None:
        if not getattr(self.kernels, kernel)(self.handle, *arguments):
            raise MemoryError(f"no working memory for the {kernel} kernel")


class NativeLinear:
    def __init__(
        self, engine: Engine, matrices: Sequence[Matrix], bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        self.outputs = sum(matrix.shape[0] for matrix in matrices)
        self.inputs = matrices[0].shape[1]
        self._engine = engine
        self._bias = bias
        bias_address = None if bias is None else _address(bias, self.outputs)
        precision = library.PRECISIONS.index(dtype)
        self.record = library.Linear(None, bias_address, self.outputs, self.inputs, precision)
        source = torch.float32 if dtype in QUANTIZED else dtype

        def pack(buffer: Tensor) -> None:
            self.record.weights = buffer.data_ptr()
            for first, stored in row_slices(matrices):
                rows = engine.staged(stored, source)
                address = _address(rows, len(rows), self.inputs, dtype=source)
                engine.run("write_rows", self.record, address, first, len(rows))

        name = " ".join([str(dtype), *(getattr(matrix, "name", "") or "?" for matrix in matrices)])
        self._packed = engine.store.packed(name, engine.kernels.packed_bytes(self.record), pack)
        self.record.weights = self._packed.data_ptr()

    def __call__(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        out = torch.empty(len(x), self.outputs)
        address = _address(x, len(x), self.inputs)
        self._engine.run("linear", self.record, address, len(x), out.data_ptr())
        return out

    def rows(self, indices: Tensor) -> Tensor:
        _check_range("row", indices, self.outputs)
        out = torch.empty(len(indices), self.inputs)
        address = _address(indices, len(indices), dtype=torch.int32)
        self._engine.run("read_rows", self.record, address, len(indices), out.data_ptr())
        return out


@dataclass(frozen=True, slots=True)
class NativeStep:
    record: library.Step
    source: Step


class NativeBackend:
    """A `store` that outlives the process needs matrices that have a `name`, as stored ones do."""

    def __init__(
        self, instruction_set: str, precision: torch.dtype, threads: int, store: Store | None = None
    ) -> None:
        self.name = f"{instruction_set} {library.digest(instruction_set)}"
        self.precision = precision
        self.device = torch.device("cpu")
        self.threads = threads
        self._engine = Engine(instruction_set, precision, threads, store or Arena())

    def linear(self, matrices: Sequence[Matrix], bias: Tensor | None = None) -> NativeLinear:
        return NativeLinear(self._engine, matrices, bias, self.precision)

    def vocabulary(self, matrix: Matrix) -> NativeLinear:
        return NativeLinear(self._engine, [matrix], None, vocabulary_precision(self.precision))

    def experts(self, experts: Sequence[Expert], activation: Activation) -> Mixture:
        return LoopedMixture(self.linear, experts, activation)

    def reserve(self, size: int) -> Tensor:
        return reserve(size)

    def kv_bytes(self, heads: Heads, latent: bool = False) -> int:
        return heads.kv * int(self._engine.kernels.kv_head_bytes(self._engine.handle, heads.dim))

    def prepare(self, step: Step) -> NativeStep:
        batch, rotation, tokens = step.batch, step.rotation, len(step.batch.positions)
        sequences, width = batch.block_tables.shape
        _check_range("block", batch.block_tables, len(step.pool))
        _check_range("position", batch.positions, width * BLOCK_SIZE)
        _check_consecutive(batch.positions, batch.query_starts)
        record = library.Step(
            _address(batch.positions, tokens, dtype=torch.int32),
            _address(batch.query_starts, sequences + 1, dtype=torch.int32),
            _address(batch.block_tables, sequences, width, dtype=torch.int32),
            None if rotation is None else _address(rotation, tokens, rotation.shape[1]),
            step.pool.data_ptr(),
            *step.pool.stride()[:2],
            *(tokens, sequences, width),
        )
        return NativeStep(record, step)

    def attention(self, attention: Attention) -> Callable[[Tensor, NativeStep], Tensor]:
        record, heads = _attention_record(attention), attention.heads

        def attend(qkv: Tensor, step: NativeStep) -> Tensor:
            tokens = step.record.tokens
            out = torch.empty(tokens, heads.queries * heads.dim)
            address = _address(qkv, tokens, (heads.queries + 2 * heads.kv) * heads.dim)
            self._engine.run("attention", record, step.record, address, out.data_ptr())
            return out

        return attend

    def attention_block(
        self, norm: Norm, qkv: NativeLinear, attention: Attention, output: NativeLinear
    ) -> Callable[[Tensor, NativeStep], None]:
        normalize, attend = _norm_record(norm, qkv.inputs), _attention_record(attention)

        def block(hidden: Tensor, step: NativeStep) -> None:
            address = _address(hidden, step.record.tokens, qkv.inputs)
            self._engine.run(
                "attention_block",
                normalize,
                qkv.record,
                attend,
                output.record,
                step.record,
                address,
            )

        return block

    def mlp_block(
        self, norm: Norm, gate: NativeLinear, up: NativeLinear, down: NativeLinear
    ) -> Callable[[Tensor], None]:
        normalize = _norm_record(norm, gate.inputs)

        def block(hidden: Tensor) -> None:
            tokens = hidden.shape[0]
            address = _address(hidden, tokens, gate.inputs)
            self._engine.run(
                "mlp_block", normalize, gate.record, up.record, down.record, tokens, address
            )

        return block


def _norm_record(norm: Norm | None, size: int) -> library.Norm:
    if norm is None:
        return library.Norm()
    record = library.Norm(_address(norm.weight, size), norm.epsilon)
    record.source = norm
    return record


def _attention_record(attention: Attention) -> library.Attention:
    heads = attention.heads
    record = library.Attention(
        *(attention.layer, heads.queries, heads.kv, heads.dim),
        min(attention.window or _NO_WINDOW, _NO_WINDOW),
        _norm_record(attention.query_norm, heads.dim),
        _norm_record(attention.key_norm, heads.dim),
    )
    record.source = attention
    return record


def _address(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_contiguous():
        raise ValueError(
            f"expected contiguous {dtype} {list(shape)}, got {tensor.dtype} {list(tensor.shape)}"
        )
    return tensor.data_ptr()


def _check_range(noun: str, indices: Tensor, end: int) -> None:
    values = indices.numpy()
    if len(outside := values[(values < 0) | (values >= end)]):
        raise IndexError(f"{noun} {outside[0]} is not among the {end} that there are")


def _check_consecutive(positions: Tensor, query_starts: Tensor) -> None:
    starts = query_starts.tolist()
    jumps = (np.flatnonzero(np.diff(positions.numpy()) != 1) + 1).tolist()
    if starts != sorted(starts) or (starts[0], starts[-1]) != (0, len(positions)):
        raise ValueError("query_starts must rise from 0 to the number of tokens")
    if not set(jumps) <= set(starts):
        raise ValueError("a sequence's positions must be consecutive")
