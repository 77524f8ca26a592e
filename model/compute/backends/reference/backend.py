"""The reference backend: every kernel in plain torch.

It is the specification of the C++ and Triton kernels, the oracle in their tests, and the fallback
where they can't run. Weights and KV are stored in the chosen precision, and all arithmetic is
float32.

A KV block of one layer is [tokens, keys or values, heads, dim]. The Triton kernels use the same
layout, which lets a reference kernel replace one of them for a single layer.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tercet.model.compute.backends import pages
from tercet.model.compute.backends.composed import ReorderedLinear, compose_linear
from tercet.model.compute.backends.interface import (
    QUANTIZED,
    AttentionMetadata,
    AttentionParams,
    Expert,
    Format,
    FusedMoe,
    Linear,
    Matrix,
    Norm,
    S,
    block_scaled_slices,
    embedding_precision,
    format_to_hold,
    row_slices,
)
from tercet.model.compute.backends.quantization import int4, int8, int8_kv
from tercet.model.compute.backends.quantization.blocks import BlockRows
from tercet.model.compute.backends.quantization.fp8_fp4 import BlockScaledRows
from tercet.model.compute.backends.reference.sinkhorn import Balance, Sinkhorn, plain_balance
from tercet.model.compute.backends.reference.sparse import SparseKernels
from tercet.model.specs.spec import BLOCK_SIZE, Activation, Heads

_ROWS_PER_SLICE = 512  # dequantized at a time, so that the float32 copy stays in the CPU's cache


class FloatLinear:
    """Unquantized weights."""

    def __init__(self, matrices: Sequence[Matrix], bias: Tensor | None, dtype: torch.dtype) -> None:
        outputs = sum(matrix.shape[0] for matrix in matrices)
        self._weight = torch.empty(outputs, matrices[0].shape[1], dtype=dtype)
        self._bias = bias
        for start, rows in row_slices(matrices):
            self._weight[start : start + len(rows)] = rows

    def __call__(self, x: Tensor) -> Tensor:
        y = torch.cat(
            [x @ rows.float().T for rows in torch.split(self._weight, _ROWS_PER_SLICE)], dim=1
        )
        return y if self._bias is None else y + self._bias

    def rows(self, indices: Tensor) -> Tensor:
        return self._weight[indices].float()


class QuantizedLinear:
    """int8 or int4 weights, with int8 activations. It stores a byte a weight, even in int4."""

    def __init__(
        self, matrices: Sequence[Matrix], bias: Tensor | None, dtype: torch.dtype, wide_sums: bool
    ) -> None:
        def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
            if dtype == torch.int8:
                return int8.quantize_weights(rows, wide_sums)
            return int4.quantize_weights(rows)

        self._wide_sums = wide_sums
        slices = [quantize(rows.float()) for _, rows in row_slices(matrices)]
        self._values = torch.cat([values for values, _ in slices])
        self._scales = torch.cat([scales for _, scales in slices])
        self._inputs = matrices[0].shape[1]
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        x = int8.dequantize(*int8.quantize_activations(x, self._wide_sums))
        slices = zip(
            torch.split(self._values, _ROWS_PER_SLICE),
            torch.split(self._scales, _ROWS_PER_SLICE),
            strict=True,
        )
        y = torch.cat([x @ int8.dequantize(*rows).T for rows in slices], dim=1)
        return y if self._bias is None else y + self._bias

    def rows(self, indices: Tensor) -> Tensor:
        rotated = int8.dequantize(self._values[indices], self._scales[indices])
        return int8.hadamard_transform(rotated).flatten(1)[:, : self._inputs].contiguous()


class DequantizingLinear:
    """A checkpoint's own codes, in FP8, FP4 or quantized blocks, dequantized at each call."""

    def __init__(
        self, slices: Sequence[BlockScaledRows | BlockRows], bias: Tensor | None, int8_inputs: bool
    ) -> None:
        self._slices, self._bias, self._int8_inputs = slices, bias, int8_inputs

    def __call__(self, x: Tensor) -> Tensor:
        x = int8.fake_quantize_unrotated(x) if self._int8_inputs else x
        y = torch.cat([x @ part.dequantize().T for part in self._slices], dim=1)
        return y if self._bias is None else y + self._bias

    def rows(self, indices: Tensor) -> Tensor:
        out, first = self._slices[0][:1].dequantize().repeat(len(indices), 1), 0
        for part in self._slices:
            if (here := (indices >= first) & (indices < first + len(part))).any():
                out[here] = part[indices[here] - first].dequantize()
            first += len(part)
        return out


def expert_layers(
    linear: Callable[[Sequence[Matrix], Tensor | None], Linear], experts: Sequence[Expert]
) -> list[list[Linear]]:
    """Each expert's gate, up and down."""
    return [
        [
            linear([matrix], bias)
            for matrix, bias in zip((e.gate, e.up, e.down), e.biases or [None] * 3, strict=True)
        ]
        for e in experts
    ]


class LoopedMoe:
    """A `FusedMoe` that runs one expert at a time, on any backend's `expert_layers`."""

    def __init__(self, experts: Sequence[Sequence[Linear]], activation: Activation) -> None:
        self._experts, self._activation = experts, activation

    def __call__(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for index in sorted(set(topk_ids.flatten().tolist()) - {-1}):
            gate, up, down = self._experts[index]
            tokens, choices = torch.where(topk_ids == index)
            inner = activate(gate(x[tokens]), up(x[tokens]), self._activation)
            out.index_add_(0, tokens, down(inner) * topk_weights[tokens, choices, None])
        return out


@dataclass(frozen=True, slots=True)
class ReferenceBackend:
    precision: torch.dtype
    name: str = "torch"
    wide_sums: bool = False  # Quantize as the kernels that accumulate in 32 bits do; see int8.py.
    keeps_stored: bool = False  # as `Precision` explains
    has_int8_kv: bool = False  # as on a GPU

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def linear(self, matrices: Sequence[Matrix], bias: Tensor | None = None) -> Linear:
        format_of = partial(
            format_to_hold, precision=self.precision, keeps_stored=self.keeps_stored
        )
        return compose_linear(matrices, bias, format_of, self._from_blocks, self._from_matrices)

    def embedding(self, matrix: Matrix) -> Linear:
        return replace(self, precision=embedding_precision(self.precision)).linear([matrix])

    def experts(self, experts: Sequence[Expert], activation: Activation) -> FusedMoe:
        return LoopedMoe(expert_layers(self.linear, experts), activation)

    def sparse(self) -> SparseKernels:
        return SparseKernels()

    def balance(self, sinkhorn: Sinkhorn) -> Balance:
        return plain_balance(sinkhorn, self.device)

    def reserve(self, size: int) -> Tensor:
        return pages.reserve(size)

    def kv_bytes(self, heads: Heads, latent: bool = False) -> int:
        if (dtype := self.kv_dtype(latent)) == torch.int8:
            return int8_kv.block_bytes(heads)
        return BLOCK_SIZE * (1 if latent else 2) * heads.kv * heads.dim * dtype.itemsize

    def kv_dtype(self, latent: bool) -> torch.dtype:
        if self.has_int8_kv and not latent:
            return torch.int8
        return torch.float16 if self.precision in QUANTIZED else self.precision

    def prepare(self, metadata: AttentionMetadata) -> AttentionMetadata:
        return metadata

    def attention(
        self, attention: AttentionParams
    ) -> Callable[[Tensor, AttentionMetadata], Tensor]:
        return partial(_paged_attention, attention, self.kv_dtype(bool(attention.latent)))

    def attention_block(
        self, norm: Norm, qkv: Linear, attention: AttentionParams, output: Linear
    ) -> Callable[[Tensor, AttentionMetadata], None]:
        return partial(add_attention, norm, qkv, self.attention(attention), output)

    def mlp_block(
        self, norm: Norm, gate: Linear, up: Linear, down: Linear
    ) -> Callable[[Tensor], None]:
        return partial(add_mlp, norm, gate, up, down)

    def _from_blocks(self, matrices: Sequence[BlockRows], bias: Tensor | None) -> Linear:
        slices = [
            replace(blocks[first : first + _ROWS_PER_SLICE], column_order=None)
            for blocks in matrices
            for first in range(0, len(blocks), _ROWS_PER_SLICE)
        ]
        linear = DequantizingLinear(slices, bias, self.precision in QUANTIZED)
        order = matrices[0].column_order
        return linear if order is None else ReorderedLinear(linear, order, len(order))

    def _from_matrices(
        self, matrices: Sequence[Matrix], bias: Tensor | None, format: Format
    ) -> Linear:
        if isinstance(format, str):
            slices = [part for _, part in block_scaled_slices(matrices)]
            return DequantizingLinear(slices, bias, format == "fp4" and self.precision in QUANTIZED)
        if format in QUANTIZED:
            return QuantizedLinear(matrices, bias, format, self.wide_sums)
        return FloatLinear(matrices, bias, format)


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight


def add_attention(
    norm: Norm,
    qkv: Linear,
    attend: Callable[[Tensor, S], Tensor],
    output: Linear,
    hidden: Tensor,
    metadata: S,
) -> None:
    """`Backend.attention_block`, on any backend's linear layers and attention."""
    hidden += output(attend(qkv(rms_norm(hidden, norm)), metadata))


def add_mlp(norm: Norm, gate: Linear, up: Linear, down: Linear, hidden: Tensor) -> None:
    """`Backend.mlp_block`, on any backend's linear layers."""
    x = rms_norm(hidden, norm)
    gates = gate(x)
    # torch's own SiLU rounds a tensor's last few values differently, so its bits vary by batch.
    hidden += down(gates / (1 + torch.exp(-gates)) * up(x))


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if activation.limit < math.inf:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    argument = gate.square().mul_(activation.cubic).add_(1).mul_(gate) if activation.cubic else gate
    up = softcap(up + activation.offset if activation.offset else up, activation.up_softcap)
    return (
        sigmoid(argument * activation.alpha).mul_(softcap(gate, activation.gate_softcap)).mul_(up)
    )


def sigmoid(x: Tensor) -> Tensor:
    """On a CPU torch's own rounds a tensor's last few values differently, so bits vary by batch."""
    return x.sigmoid() if x.is_cuda else x.neg().exp_().add_(1).reciprocal_()


def softcap(x: Tensor, cap: float | None) -> Tensor:
    return x.div(cap).tanh_().mul_(cap) if cap else x


def _apply_rope(heads: Tensor, rotation: Tensor | None) -> Tensor:
    """RoPE in the NeoX style, which pairs dimension i with dimension i + dim / 2.

    A rotation that is narrower than a head turns only its first dimensions.
    """
    if rotation is None:
        return heads
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    low, high, rest = heads.tensor_split([cos.shape[-1], rotation.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def _paged_attention(
    attention: AttentionParams, dtype: torch.dtype, qkv: Tensor, metadata: AttentionMetadata
) -> Tensor:
    heads, batch = attention.heads, metadata.batch
    widths = attention.input_widths
    q, k, v, bias_vectors, sinks = qkv.split_with_sizes(widths, dim=1)
    q, k, v = (x.view(len(x), x.shape[1] // heads.dim, heads.dim) for x in (q, k, v))
    q, gates = (q[:, ::2], q[:, 1::2]) if attention.is_gated else (q, None)
    q = _apply_rope(rms_norm(q, attention.query_norm), metadata.rotation)
    k = _apply_rope(rms_norm(k, attention.key_norm), metadata.rotation)
    if dtype == torch.int8:
        q, k = int8_kv.hadamard_transform(q), int8_kv.hadamard_transform(k)
    kv = torch.stack([k] if attention.latent else [k, rms_norm(v, attention.value_norm)], dim=1)
    pool = _PagedLayer(metadata.pool[:, attention.layer], attention, dtype)
    spans = [slice(*ends) for ends in pairwise(batch.query_starts.tolist())]
    sequences = [
        (span, batch.positions[span], table)
        for span, table in zip(spans, batch.block_tables, strict=True)
        if span.stop > span.start
    ]
    # All writes come first, because a sequence may read a block that another fills in this step.
    for span, positions, table in () if attention.reads_only else sequences:
        pool.write(table[positions // BLOCK_SIZE], positions % BLOCK_SIZE, kv[span])
    out = q.new_empty(len(q), heads.queries, attention.latent or heads.dim)
    for span, positions, table in sequences:
        window = attention.window or int(positions[-1]) + 1
        key_positions = torch.arange(max(0, int(positions[0]) - window + 1), int(positions[-1]) + 1)
        blocks, places = key_positions // BLOCK_SIZE, key_positions % BLOCK_SIZE
        stored = pool.read(table[blocks], places)
        keys, values = stored[:, 0], stored[:, -1, :, : attention.latent]
        distance = positions[:, None] - key_positions
        visible = (distance >= 0) & (distance < window)
        if metadata.visible is not None:
            visible &= (metadata.visible[span, blocks] >> places & 1).bool()
        mask = torch.where(visible, 0.0, -torch.inf)
        if attention.position_bias is not None:
            vectors = bias_vectors[span].view(len(positions), heads.queries, -1)
            mask = mask + _position_bias(vectors, attention.position_bias, distance)
        own_sinks = None if attention.sinks is None else attention.sinks[:, None]
        if attention.has_token_sinks:
            own_sinks = sinks[span].T
        out[span] = _attend(q[span], keys, values, mask, own_sinks, attention.scale)
    return (out if gates is None else out * sigmoid(gates)).flatten(1)


class _PagedLayer:
    """One layer's KV in the pool, written and read as [tokens, keys or values, heads, dim]."""

    def __init__(self, layer: Tensor, attention: AttentionParams, dtype: torch.dtype) -> None:
        heads, self._scales = attention.heads, None
        if dtype == torch.int8:
            self._values, self._scales = int8_kv.codes_and_scales(layer, heads)
            return
        # A layer's place in a block may be larger than its KV, where layers differ in their heads.
        shape = (BLOCK_SIZE, 1 if attention.latent else 2, heads.kv, heads.dim)
        self._values = torch.unflatten(layer.view(dtype)[:, : math.prod(shape)], 1, shape)

    def write(self, blocks: Tensor, places: Tensor, kv: Tensor) -> None:
        if self._scales is not None:
            kv, self._scales[blocks, places] = int8_kv.quantize(kv)
        self._values[blocks, places] = kv.to(self._values.dtype)

    def read(self, blocks: Tensor, places: Tensor) -> Tensor:
        kv = self._values[blocks, places].float()
        return kv if self._scales is None else kv * self._scales[blocks, places]


def _position_bias(vectors: Tensor, table: Tensor, distance: Tensor) -> Tensor:
    """From [queries, heads, width] and [queries, keys] to [heads, queries, keys]."""
    by_distance = functional.pad(vectors.transpose(0, 1) @ table, (0, 1))
    return by_distance.take_along_dim(distance.clamp(0, table.shape[1])[None], dim=2)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sinks: Tensor | None, scale: float | None
) -> Tensor:
    """`q`, `k`, `v` and the result are [tokens, heads, width].

    `mask` is added to the logits, [heads, queries, keys]. `sinks` is [heads, queries or 1].
    """
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    if sinks is not None:  # A sink is one more key, with a fixed logit and a zero value.
        k, v = (functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
        rows = q.shape[1:3]
        mask = torch.cat([mask.expand(*rows, -1), sinks[:, :, None].expand(*rows, 1)], dim=2)
    out = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)
