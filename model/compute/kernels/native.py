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
        self.unnamed = Arena()  # for weights that a later run couldn't tell from others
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

        names = [getattr(matrix, "name", None) or "" for matrix in matrices]
        store = engine.store if all(names) else engine.unnamed
        size = engine.kernels.packed_bytes(self.record)
        self._packed = store.packed(" ".join([str(dtype), *names]), size, pack)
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
    rotation_width: int | None


class NativeBackend:
    """`store` gets the matrices that have a `name`, as a checkpoint's do."""

    def __init__(
        self, instruction_set: str, precision: torch.dtype, threads: int, store: Store | None = None
    ) -> None:
        self.name = f"{instruction_set} {library.digest(instruction_set)}"
        self.precision = precision
        self.device = torch.device("cpu")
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
        return heads.kv * int(
            self._engine.kernels.kv_head_bytes(self._engine.handle, heads.dim, latent)
        )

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
        return NativeStep(record, step, None if rotation is None else rotation.shape[1])

    def attention(self, attention: Attention) -> Callable[[Tensor, NativeStep], Tensor]:
        record, check = _attention_record(attention), self._step_check(attention)

        def attend(qkv: Tensor, step: NativeStep) -> Tensor:
            check(step)
            qkv, tokens = qkv.contiguous(), step.record.tokens
            out = torch.empty(tokens, attention.outputs)
            address = _address(qkv, tokens, attention.inputs)
            self._engine.run("attention", record, step.record, address, out.data_ptr())
            return out

        return attend

    def attention_block(
        self, norm: Norm, qkv: NativeLinear, attention: Attention, output: NativeLinear
    ) -> Callable[[Tensor, NativeStep], None]:
        normalize, attend = _norm_record(norm, qkv.inputs), _attention_record(attention)
        check = self._step_check(attention)
        _check_layer(qkv, attention.inputs, qkv.inputs)
        _check_layer(output, qkv.inputs, attention.outputs)

        def block(hidden: Tensor, step: NativeStep) -> None:
            check(step)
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

    def _step_check(self, attention: Attention) -> Callable[[NativeStep], None]:
        size, dim = self.kv_bytes(attention.heads, bool(attention.latent)), attention.heads.dim

        def check(step: NativeStep) -> None:
            _, layers, room = step.source.pool.shape
            if not 0 <= attention.layer < layers or room < size:
                raise ValueError(f"the pool has no layer {attention.layer} of {size} bytes")
            if step.rotation_width not in (None, dim):
                raise ValueError(f"the rotation is {step.rotation_width} wide, and a head {dim}")

        return check


def _check_layer(layer: NativeLinear, outputs: int, inputs: int) -> None:
    if (layer.outputs, layer.inputs) != (outputs, inputs):
        raise ValueError(
            f"expected a layer {[outputs, inputs]}, got {[layer.outputs, layer.inputs]}"
        )


def _norm_record(norm: Norm | None, size: int) -> library.Norm:
    if norm is None:
        return library.Norm()
    record = library.Norm(_address(norm.weight, size), norm.epsilon)
    record.source = norm
    return record


def _attention_record(attention: Attention) -> library.Attention:
    heads, latent, sinks = attention.heads, attention.latent or 0, attention.sinks
    scale = heads.dim**-0.5 if attention.scale is None else attention.scale
    if heads.queries % heads.kv or not 0 <= latent <= heads.dim or not scale > 0:
        raise ValueError(f"no attention has {heads}, a latent of {latent} and a scale of {scale}")
    record = library.Attention(
        *(attention.layer, heads.queries, heads.kv, heads.dim),
        min(attention.window or _NO_WINDOW, _NO_WINDOW),
        latent,
        scale,
        _norm_record(attention.query_norm, heads.dim),
        _norm_record(attention.key_norm, heads.dim),
        None if sinks is None else _address(sinks, heads.queries),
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
