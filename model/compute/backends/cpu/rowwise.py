"""The C++ kernels for the work between matmuls, behind the signatures of their references.

The kernels check nothing, so every shape and index is checked here first.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import astuple

import torch
from torch import Tensor

from tercet.model.compute.backends.cpu import library
from tercet.model.compute.backends.cpu.context import KernelContext, address_of, check_range
from tercet.model.compute.backends.cpu.fused import unquantized_linear
from tercet.model.compute.backends.cpu.layers import NativeLinear, norm_struct
from tercet.model.compute.backends.interface import Linear, Norm
from tercet.model.compute.backends.reference.rowwise import (
    Convolve,
    GatedRead,
    MessageGate,
    RelativeHeads,
    RelativeRows,
    Rowwise,
    RowwiseKernels,
)
from tercet.model.specs.spec import Activation

_MOST_STATES = 64  # as in csrc/rowwise.h


class NativeRowwiseKernels(RowwiseKernels):
    """Where a layer has a LoRA adapter or several formats, the reference runs around it."""

    def __init__(self, context: KernelContext) -> None:
        self._context = context

    def rms_norm(self, norm: Norm, streams: int = 1) -> Rowwise:
        size = len(norm.weight) // streams
        struct, shape = norm_struct(norm, streams * size), (streams, size)[streams == 1 :]

        def normalize(x: Tensor) -> Tensor:
            x, tokens = x.contiguous(), x.shape[0]
            out, address = torch.empty_like(x), address_of(x, tokens, *shape)
            self._context.run("rms_norm", struct, streams, size, tokens, address, out.data_ptr())
            return out

        return normalize

    def activation(self, activation: Activation) -> Rowwise:
        struct = library.Activation(*astuple(activation))

        def activated(x: Tensor) -> Tensor:
            tokens, size = x.shape[0], x.shape[1] // 2
            out, address = torch.empty(tokens, size), address_of(x, tokens, 2 * size)
            self._context.run("activate_rows", struct, size, tokens, address, out.data_ptr())
            return out

        return activated

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        tokens, size = x.shape
        width = max(size, logits.shape[1])
        addresses = address_of(logits, tokens, width), address_of(x, tokens, size)
        self._context.run("gate_rows", size, width, tokens, *addresses)
        return x

    def gated_read(self, norm: Norm, count: int, rank: int, down: Linear, up: Linear) -> GatedRead:
        if not (isinstance(down, NativeLinear) and isinstance(up, NativeLinear)):
            return super().gated_read(norm, count, rank, down, up)
        size, writes = len(norm.weight) // count, max(0, down.outputs - rank)
        down.check_shape(rank + writes, count * size)
        up.check_shape(count * size, rank)
        struct = norm_struct(norm, count * size)

        def read(streams: Tensor) -> tuple[Tensor, Tensor]:
            tokens = streams.shape[0]
            out, gates = torch.empty(tokens, size), torch.empty(tokens, writes)
            addresses = address_of(streams, tokens, count, size), out.data_ptr(), gates.data_ptr()
            self._context.run(
                "gated_read", struct, down.struct, up.struct, count, tokens, *addresses
            )
            return out, gates

        return read

    def gated_write(self, streams: Tensor, result: Tensor, gates: Tensor) -> Tensor:
        (tokens, count, size), result = streams.shape, result.contiguous()
        inputs = address_of(result, tokens, size), address_of(gates, tokens, count)
        address = address_of(streams, tokens, count, size)
        self._context.run("gated_write", count, size, tokens, *inputs, address)
        return streams

    def attend_over_depth(self, states: Sequence[Tensor], queries: Tensor) -> Sequence[Tensor]:
        if len(states) > _MOST_STATES:
            return super().attend_over_depth(states, queries)
        (tokens, size), count = states[0].shape, queries.shape[0]
        array = (ctypes.c_void_p * len(states))(*[address_of(x, tokens, size) for x in states])
        out = torch.empty(count, tokens, size)
        addresses = address_of(queries, count, size), out.data_ptr()
        self._context.run("attend_over_depth", array, len(states), count, size, tokens, *addresses)
        return out.unbind()

    def message_gate(self, down: Tensor, up: Tensor, epsilon: float) -> MessageGate:
        first, second = (unquantized_linear(self._context, each) for each in (down, up))
        size = second.outputs // 2
        first.check_shape(second.inputs, 2 * size)
        second.check_shape(2 * size, first.outputs)

        def mix(x: Tensor, message: Tensor) -> Tensor:
            out, tokens = torch.empty_like(x), x.shape[0]
            inputs = address_of(x, tokens, size), address_of(message, tokens, size)
            layers = first.struct, second.struct
            self._context.run("message_gate", *layers, epsilon, tokens, *inputs, out.data_ptr())
            return out

        return mix

    def convolution(self, weights: Tensor, heads: int, scale: float) -> Convolve:
        taps, channels = weights.shape
        struct = library.Convolution(address_of(weights, taps, channels), taps, channels, heads)
        struct.scale, struct.source = scale, weights  # The second keeps the weights alive.
        if channels % heads:
            raise ValueError(f"{heads} heads can't share {channels} channels")

        def convolve(inputs: Tensor, rows: Tensor, added: Tensor | None) -> Tensor:
            tokens, height = rows.shape[0], inputs.shape[0]
            check_range("row", rows, height, start=-1)
            added = None if added is None else added.contiguous()
            out = torch.empty(tokens, channels)
            self._context.run(
                "convolve",
                *(struct, tokens, address_of(inputs, height, channels)),
                address_of(rows, tokens, taps, dtype=torch.int64),
                None if added is None else address_of(added, tokens, heads * taps),
                out.data_ptr(),
            )
            return out

        return convolve

    def relative_rows(self, params: RelativeHeads) -> RelativeRows:
        heads, bias_dim = params.heads, params.bias_scale.shape[1]
        struct = library.RelativeHeads(
            address_of(params.query_scale, heads.queries, heads.dim),
            address_of(params.bias_scale, heads.queries, bias_dim),
            *(heads.queries, heads.kv, heads.dim, bias_dim, params.clip, params.bias_clip),
        )
        struct.source = params  # This keeps the scales alive.
        queries, kv = heads.queries * heads.dim, heads.kv * heads.dim
        rest = heads.queries * (bias_dim + 1)

        def rows(projected: Tensor, keys: Tensor, values: Tensor, scales: Tensor | None) -> Tensor:
            tokens = keys.shape[0]
            out = torch.empty(tokens, queries + 2 * kv + rest)
            self._context.run(
                "relative_rows",
                *(struct, tokens, address_of(projected, tokens, 2 * queries + rest)),
                *(address_of(keys, tokens, kv), address_of(values, tokens, kv)),
                None if scales is None else address_of(scales, tokens, 1),
                out.data_ptr(),
            )
            return out

        return rows
