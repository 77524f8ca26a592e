"""Linear and fused MoE layers for the C++ kernels.

The kernels trust their arguments, so a layer checks its weights as it is built, and its inputs at
each call.
"""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import TypeGuard

import torch
from torch import Tensor
from torch.nn import functional

from tercet.model.compute.backends.cpu import library
from tercet.model.compute.backends.cpu.context import KernelContext, address_of, check_range
from tercet.model.compute.backends.interface import (
    QUANTIZED,
    Format,
    Linear,
    Matrix,
    Norm,
    block_scaled_slices,
    format_to_hold,
    row_slices,
)
from tercet.model.compute.backends.quantization.blocks import BlockRows, codebook
from tercet.model.compute.backends.quantization.fp8_fp4 import FP4_GROUP, BlockScaledRows
from tercet.model.compute.backends.quantization.int8 import GROUP
from tercet.model.specs.blocks import BLOCK_TYPES
from tercet.model.specs.spec import Activation


def choose_format(matrix: Matrix, precision: torch.dtype, keeps_stored: bool) -> Format:
    """Which of `library.FORMATS` holds a matrix that is not in blocks."""
    format = format_to_hold(matrix, precision, keeps_stored)
    if format == "fp4" and precision in QUANTIZED:
        return "fp4 by int8"
    return format


class NativeLinear:
    """A layer that the kernels compute in one call. A subclass gives `struct` its weights."""

    def __init__(
        self,
        context: KernelContext,
        shapes: Sequence[tuple[int, ...]],
        bias: Tensor | None,
        format: Format,
    ) -> None:
        self.outputs, self.inputs = sum(shape[0] for shape in shapes), shapes[0][1]
        if any(shape[1:] != (self.inputs,) for shape in shapes):
            raise ValueError(f"can't stack {[list(shape) for shape in shapes]}")
        self.format = format
        self._context = context
        self._bias = bias
        bias_address = None if bias is None else address_of(bias, self.outputs)
        precision = library.FORMATS.index(format)
        self.struct = library.Linear(None, bias_address, self.outputs, self.inputs, precision)

    def __call__(self, x: Tensor) -> Tensor:
        x, tokens = x.contiguous(), x.shape[0]
        out = torch.empty(tokens, self.outputs)
        address = address_of(x, tokens, self.inputs)
        self._context.run("linear", self.struct, address, tokens, out.data_ptr())
        return out

    def rows(self, indices: Tensor) -> Tensor:
        check_range("row", indices, self.outputs)
        out = torch.empty(len(indices), self.inputs)
        address = address_of(indices, len(indices), dtype=torch.int32)
        self._context.run("read_rows", self.struct, address, len(indices), out.data_ptr())
        return out

    def check_shape(self, outputs: int, inputs: int) -> None:
        if (actual := [self.outputs, self.inputs]) != [outputs, inputs]:
            raise ValueError(f"expected a layer of {[outputs, inputs]}, got {actual}")


class PackedLinear(NativeLinear):
    """Packs its weights once: the library quantizes them and lays them out as csrc/linear.h says.

    If the `WeightStore` has the packed weights already, the checkpoint's are never read.
    """

    def __init__(
        self,
        context: KernelContext,
        matrices: Sequence[Matrix],
        bias: Tensor | None,
        format: Format,
    ) -> None:
        super().__init__(context, [matrix.shape for matrix in matrices], bias, format)

        def pack(buffer: Tensor) -> None:
            self.struct.weights = buffer.data_ptr()
            for first, rows in self._source_rows(matrices):
                size = rows.shape[1] * rows.itemsize
                context.run("write_rows", self.struct, rows.data_ptr(), size, first, len(rows))

        names = [getattr(matrix, "name", None) or "" for matrix in matrices]
        store = context.store if all(names) else context.unnamed
        size = context.kernels.packed_bytes(self.struct)
        self._packed = store.packed(" ".join([str(format), *names]), size, pack)
        self.struct.weights = self._packed.data_ptr()

    def _source_rows(self, matrices: Sequence[Matrix]) -> Iterator[tuple[int, Tensor]]:
        """Contiguous slices as `write_rows` takes them, each with its first row's index."""
        if isinstance(self.format, str):
            yield from (
                (first, _interleave_scales(part)) for first, part in block_scaled_slices(matrices)
            )
            return
        dtype = torch.float32 if self.format in QUANTIZED else self.format
        for first, stored in row_slices(matrices):
            rows = self._context.staged(stored, dtype)
            address_of(rows, len(rows), self.inputs, dtype=dtype)  # only for its checks
            yield first, rows


class BlockLinear(NativeLinear):
    """Reads quantized blocks where they lie, as csrc/blocks.h describes. Their types may differ."""

    def __init__(
        self,
        context: KernelContext,
        precision: torch.dtype,
        matrices: Sequence[BlockRows],
        bias: Tensor | None,
    ) -> None:
        format = "blocks by int8" if precision in QUANTIZED else "blocks"
        super().__init__(context, [matrix.shape for matrix in matrices], bias, format)
        self._matrices = matrices  # This keeps their memory alive.
        self._structs = (library.BlockMatrix * len(matrices))(*map(self._struct_of, matrices))
        self.struct.weights = ctypes.addressof(self._structs)
        self._column_order = matrices[0].column_order  # which all the matrices share
        if self._column_order is not None:
            self._input_order = self._column_order.argsort().int()
            self.struct.input_order = address_of(self._input_order, self.inputs, dtype=torch.int32)

    def rows(self, indices: Tensor) -> Tensor:
        stored = super().rows(indices)
        return stored if self._column_order is None else stored[:, self._column_order]

    def _struct_of(self, matrix: BlockRows) -> library.BlockMatrix:
        block, data, order = BLOCK_TYPES[matrix.type], matrix.data, matrix.row_order
        codec = self._context.kernels.find_block_codec(
            matrix.type.encode(), block.inputs, block.bytes
        )
        if not codec:
            raise ValueError(f"the kernels have no {matrix.type}")
        if data.dtype != torch.uint8 or data.stride(1) != 1 or data.shape[1] % block.bytes:
            raise ValueError(f"{list(data.shape)} of {data.dtype} is not rows of {matrix.type}")
        if order is not None:
            check_range("row", order, len(data))
        table = codebook(matrix.type)
        return library.BlockMatrix(
            codec,
            data.data_ptr(),
            data.stride(0),
            None if order is None else address_of(order, len(order), dtype=torch.int32),
            None if table is None else table.data_ptr(),
            len(matrix),
            matrix.global_scale,
        )


class LinearByHead:
    """A float32 layer for each head, all in one call. `matrices` is [heads, outputs, inputs]."""

    def __init__(self, context: KernelContext, matrices: Tensor) -> None:
        self._context, self._shape = context, matrices.shape
        self._layers = [PackedLinear(context, [each], None, torch.float32) for each in matrices]
        self._structs = (library.Linear * len(matrices))(*(each.struct for each in self._layers))

    def __call__(self, x: Tensor) -> Tensor:
        (heads, outputs, inputs), x, tokens = self._shape, x.contiguous(), len(x)
        out, address = torch.empty(tokens, heads, outputs), address_of(x, tokens, heads, inputs)
        self._context.run("linear_by_head", self._structs, heads, address, tokens, out.data_ptr())
        return out


NativeMlp = tuple[NativeLinear, NativeLinear, NativeLinear]  # gate, up and down


class NativeMoe:
    """A `FusedMoe` that computes all of a layer's routed experts in one native call."""

    def __init__(
        self, context: KernelContext, experts: Sequence[NativeMlp], activation: Activation
    ) -> None:
        inner, self.hidden = experts[0][0].outputs, experts[0][0].inputs
        self._context, self._experts = context, experts
        for expert in experts:
            check_mlp(*expert, self.hidden, inner)
        structs = [library.Expert(*(part.struct for part in parts)) for parts in self._experts]
        array = (library.Expert * len(structs))(*structs)
        self.struct = library.FusedMoe(array, len(array), library.Activation(*astuple(activation)))

    def __call__(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        x, topk_ids, topk_weights = x.contiguous(), topk_ids.contiguous(), topk_weights.contiguous()
        tokens, top_k = topk_ids.shape
        check_range("expert", topk_ids, len(self._experts), start=-1)
        out = torch.empty(tokens, self.hidden)
        self._context.run(
            "experts",
            self.struct,
            address_of(x, tokens, self.hidden),
            address_of(topk_ids, tokens, top_k, dtype=torch.int32),
            address_of(topk_weights, tokens, top_k),
            *(tokens, top_k, out.data_ptr()),
        )
        return out


def are_fusable(mlps: Sequence[Sequence[Linear]]) -> TypeGuard[Sequence[NativeMlp]]:
    """The fused kernels encode inputs in one format for gates and ups, and one for downs."""
    formats = [list(map(_input_format, mlp)) for mlp in mlps]
    gate, _, down = formats[0]
    return None not in (gate, down) and all(each == [gate, gate, down] for each in formats)


def _input_format(linear: Linear) -> Format | None:
    """None for a layer that can't take inputs that were encoded for another."""
    return (
        linear.format
        if isinstance(linear, NativeLinear) and not linear.struct.input_order
        else None
    )


def norm_struct(norm: Norm | None, size: int) -> library.Norm:
    if norm is None:
        return library.Norm()
    struct = library.Norm(address_of(norm.weight, size), norm.epsilon)
    struct.source = norm  # This keeps the weight alive.
    return struct


def check_query_starts(query_starts: Tensor, tokens: int) -> None:
    starts = query_starts.tolist()
    if starts != sorted(starts) or (starts[0], starts[-1]) != (0, tokens):
        raise ValueError("query_starts must rise from 0 to the number of tokens")


def check_mlp(
    gate: NativeLinear, up: NativeLinear, down: NativeLinear, hidden: int, inner: int
) -> None:
    gate.check_shape(inner, hidden)
    up.check_shape(inner, hidden)
    down.check_shape(hidden, inner)


def _interleave_scales(part: BlockScaledRows) -> Tensor:
    """uint8 [rows, bytes]: for each group of 64 inputs, its codes and then its scales."""
    if part.encoding == "fp4":
        codes, scales = (
            _split_rows(part.codes, GROUP // 2),
            _split_rows(part.scales, GROUP // FP4_GROUP),
        )
    else:
        codes = _split_rows(part.codes, GROUP)
        blocks = torch.arange(codes.shape[1]) * GROUP // part.group
        scales = _split_rows(
            part.scales[:, blocks].flatten().view(torch.uint8).view(len(codes), -1), 4
        )
    return torch.cat([codes, scales], dim=2).flatten(1)


def _split_rows(rows: Tensor, size: int) -> Tensor:
    """[rows, width] to [rows, pieces, size], padded with zeros."""
    return functional.pad(rows, (0, -rows.shape[1] % size)).view(len(rows), -1, size)
