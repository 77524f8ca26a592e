"""Grouped-query attention over paged KV.

The backend's kernel stores the new tokens' KV and attends. Where it can, it also does the
norms and RoPE, and the whole block is one call. The other kinds prepare their heads in torch.
"""

from functools import partial

import torch
from torch import Tensor

from tercet.model.compute.backends.interface import AttentionParams, FusingBackend
from tercet.model.compute.backends.reference.backend import sigmoid
from tercet.model.compute.backends.reference.rowwise import RmsNorm
from tercet.model.compute.layers.context import BuildContext, ForwardContext, ResidualBlock
from tercet.model.compute.layers.indexers import GroupIndexer
from tercet.model.compute.layers.rotary import rotate_halves
from tercet.model.specs.spec import AttentionSpec, QueryScalingSpec
from tercet.model.specs.tensors import NormSpec


def is_fusable(spec: AttentionSpec, build: BuildContext) -> bool:
    return _kernel_prepares(spec, build) and not (
        spec.output_gate or spec.query_scaling or spec.indexer
    )


def _kernel_prepares(spec: AttentionSpec, build: BuildContext) -> bool:
    """Whether the kernel can do the norms, RoPE, and a gate that lies among the queries."""
    return spec.is_plain or (spec.norms_each_head and isinstance(build.backend, FusingBackend))


def _kernel_params(
    spec: AttentionSpec, layer: int, build: BuildContext
) -> tuple[AttentionParams, int]:
    """With the number of the layer's KV cache group."""
    load, prepares = build.load, _kernel_prepares(spec, build)
    kv = build.caches.paged_kv(layer if spec.kv_source is None else spec.kv_source)
    params = AttentionParams(
        kv.layer,
        spec.heads,
        spec.window,
        query_norm=load.norm(spec.query_norm) if spec.query_norm and prepares else None,
        key_norm=load.norm(spec.key_norm) if spec.key_norm and prepares else None,
        value_norm=load.norm(spec.value_norm) if spec.value_norm else None,
        scale=spec.scale,
        sinks=load.parameter(spec.sinks) if spec.sinks else None,
        is_gated=spec.is_gated and prepares,
        reads_only=spec.kv_source is not None,
    )
    return params, kv.group


def fused_attention_block(
    norm: NormSpec, spec: AttentionSpec, layer: int, build: BuildContext
) -> ResidualBlock:
    """hidden += attention(norm(hidden)), for attention that `is_fusable`."""
    load, (params, group) = build.load, _kernel_params(spec, layer, build)
    rotary = build.rotary(spec.rope) if spec.rope else None
    add_attention = build.backend.attention_block(
        load.norm(norm), load.linear(spec.qkv), params, load.linear(spec.output)
    )
    if spec.output.is_partial:
        add_attention = build.rank.summed(add_attention)

    def block(hidden: Tensor, context: ForwardContext) -> Tensor:
        add_attention(hidden, context.attention_metadata(group, rotary))
        return hidden

    return block


class Attention:
    """For attention that can't be one call with its norm and its residual connection."""

    def __init__(self, spec: AttentionSpec, layer: int, build: BuildContext) -> None:
        load, (params, self._group) = build.load, _kernel_params(spec, layer, build)
        self._spec, self._attend = spec, build.backend.attention(params)
        self._rotary = build.rotary(spec.rope) if spec.rope else None
        self._qkv, self._output = load.linear(spec.qkv), load.linear(spec.output)
        self._prepare = None if _kernel_prepares(spec, build) else _HeadPreparation(spec, build)
        self._gate = load.linear(spec.output_gate) if spec.output_gate else None
        self._rank = build.rank if spec.output.is_partial else None
        self._index = None
        if spec.indexer and self._rotary:
            self._index = GroupIndexer(spec.indexer, self._rotary, layer, build)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        heads, rotary = self._spec.heads, self._rotary
        qkv, gate = self._qkv(x), self._gate(x) if self._gate else None
        if self._prepare:
            qkv, own_gate = self._prepare(qkv, context.rotation(rotary) if rotary else None)
            gate, rotary = gate if own_gate is None else own_gate, None
        if scaling := self._spec.query_scaling:
            scales = context.once(scaling, partial(_query_scales, scaling, context))
            qkv[:, : heads.queries * heads.dim].mul_(scales)
        visible = self._index(x, context) if self._index else None
        attended = self._attend(qkv, context.attention_metadata(self._group, rotary, visible))
        if gate is not None:
            attended *= sigmoid(gate)
        out = self._output(attended)
        return self._rank.sum(out) if self._rank else out


def _query_scales(scaling: QueryScalingSpec, context: ForwardContext) -> Tensor:
    periods = context.batch.positions.to(context.device)[:, None] // scaling.period
    return (periods + 1.0).log_().mul_(scaling.beta).add_(1)


class _HeadPreparation:
    """The norms and RoPE in torch, for gates, partial RoPE, or norms that span heads."""

    def __init__(self, spec: AttentionSpec, build: BuildContext) -> None:
        load, self._spec = build.load, spec
        self._query_norm = RmsNorm(load.norm(spec.query_norm)) if spec.query_norm else None
        self._key_norm = RmsNorm(load.norm(spec.key_norm)) if spec.key_norm else None
        self._widths = [matrix.shape[0] for matrix in spec.qkv.matrices]

    def __call__(self, qkv: Tensor, rotation: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The queries, keys and values, and then any gates that were among them."""
        tokens, heads = len(qkv), self._spec.heads
        query, key, value = qkv.split_with_sizes(self._widths, dim=1)
        gate = None
        if self._spec.is_gated:
            query, gate = query.view(tokens, heads.queries, 2, heads.dim).unbind(2)
            gate = gate.flatten(1)
        query, key = _normalize(query, self._query_norm), _normalize(key, self._key_norm)
        qkv = torch.cat([query, key, value], dim=1)
        if rotation is not None:
            rotated_heads = qkv.view(tokens, -1, heads.dim)[:, : heads.queries + heads.kv]
            rotate_halves(rotated_heads[..., : rotation.shape[1]], rotation)
        return qkv, gate


def _normalize(heads: Tensor, norm: RmsNorm | None) -> Tensor:
    """To [tokens, the width of all heads]. The norm's own width says what it spans."""
    normalized = norm(heads.reshape(len(heads), -1, norm.size)) if norm else heads
    return normalized.flatten(1)
