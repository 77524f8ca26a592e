"""A layer's blocks: each sublayer with its norms and residual connection, fused if possible."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tercet.model.compute.backends.interface import FusingBackend
from tercet.model.compute.layers.attention import Attention, fused_attention_block, is_fusable
from tercet.model.compute.layers.context import (
    BuildContext,
    ForwardContext,
    FusedBlock,
    ResidualBlock,
    Sublayer,
)
from tercet.model.compute.layers.delta_net import DeltaNet
from tercet.model.compute.layers.feed_forward import Mlp, Moe, fused_mlp_block
from tercet.model.compute.layers.gated_residual import GatedResidual
from tercet.model.compute.layers.hyper_connections import HyperConnection
from tercet.model.compute.layers.latent_attention import IndexedLatentAttention, LatentAttention
from tercet.model.compute.layers.sparse_attention.attention import SparseAttention
from tercet.model.specs.spec import (
    SWIGLU,
    AttentionSpec,
    ConnectionSpec,
    DeltaNetSpec,
    FeedForwardSpec,
    GatedResidualSpec,
    IndexedLatentAttentionSpec,
    LatentAttentionSpec,
    MixerSpec,
    MlpAndMoeSpec,
    MlpSpec,
    MoeSpec,
    SparseAttentionSpec,
)
from tercet.model.specs.tensors import NormSpec

SublayerSpec = MixerSpec | FeedForwardSpec

# The layer for each kind of spec. Each is made from its spec, its index and a `BuildContext`.
SUBLAYERS: Mapping[type, Callable[[Any, int, BuildContext], Sublayer]] = {
    AttentionSpec: Attention,
    LatentAttentionSpec: LatentAttention,
    IndexedLatentAttentionSpec: IndexedLatentAttention,
    SparseAttentionSpec: SparseAttention,
    DeltaNetSpec: DeltaNet,
    MlpSpec: Mlp,
    MoeSpec: Moe,
}


def residual_block(
    norm: NormSpec,
    spec: SublayerSpec,
    output_norm: NormSpec | None,
    connection: ConnectionSpec | None,
    layer: int,
    build: BuildContext,
) -> ResidualBlock:
    if isinstance(connection, GatedResidualSpec):
        residual = GatedResidual(norm, connection, build)
        return _gated_block(residual, normalized_sublayer(None, spec, layer, build))
    if connection is None and output_norm is None:
        return _plain_block(norm, spec, layer, build)
    sublayer = normalized_sublayer(norm, spec, layer, build)
    if output_norm is not None:
        normalize = build.load.rms_norm(output_norm)
        return lambda hidden, context: hidden.add_(normalize(sublayer(hidden, context)))
    assert connection is not None
    connect = HyperConnection(connection, build)
    return lambda streams, context: connect(streams, lambda x: sublayer(x, context))


def normalized_sublayer(
    norm: NormSpec | None, spec: SublayerSpec, layer: int, build: BuildContext
) -> Sublayer:
    """A sublayer that first applies `norm`, if there is one."""
    if isinstance(spec, MlpAndMoeSpec):
        return _mlp_and_moe(norm, spec, layer, build)
    unfused, fused = _build(norm, spec, layer, build)
    if fused is None:
        return unfused

    def sublayer(x: Tensor, context: ForwardContext) -> Tensor:
        fused(x, context, out := torch.zeros_like(x))
        return out

    return sublayer


def _plain_block(
    norm: NormSpec, spec: SublayerSpec, layer: int, build: BuildContext
) -> ResidualBlock:
    """hidden += sublayer(norm(hidden))"""
    match spec:
        case AttentionSpec() if is_fusable(spec, build):
            return fused_attention_block(norm, spec, layer, build)
        case MlpSpec(activation=activation) if activation == SWIGLU:
            return fused_mlp_block(norm, spec, build)
    unfused, fused = _build(norm, spec, layer, build)
    if fused is None:
        return lambda hidden, context: hidden.add_(unfused(hidden, context))

    def block(hidden: Tensor, context: ForwardContext) -> Tensor:
        fused(hidden, context, hidden)
        return hidden

    return block


def _build(
    norm_spec: NormSpec | None, spec: SublayerSpec, layer: int, build: BuildContext
) -> tuple[Sublayer, FusedBlock | None]:
    """The norm and the sublayer in torch, and as one call if the backend can make it."""
    params = build.load.norm(norm_spec) if norm_spec else None
    sublayer, fused = SUBLAYERS[type(spec)](spec, layer, build), None
    if isinstance(sublayer, DeltaNet | Moe) and isinstance(build.backend, FusingBackend):
        fused = sublayer.fuse(params, build.backend)
    if params is None:
        return sublayer, fused
    norm = build.load.rowwise.rms_norm(params)
    if isinstance(sublayer, Moe) and isinstance(spec, MoeSpec) and spec.router.norm:
        return lambda hidden, context: sublayer(norm(hidden), context, hidden), fused
    return lambda hidden, context: sublayer(norm(hidden), context), fused


def _gated_block(residual: GatedResidual, sublayer: Sublayer) -> ResidualBlock:
    def block(streams: Tensor, context: ForwardContext) -> Tensor:
        x, gates = residual.read(streams)
        return residual.write(streams, sublayer(x, context), gates)

    return block


def _mlp_and_moe(
    norm: NormSpec | None, spec: MlpAndMoeSpec, layer: int, build: BuildContext
) -> Sublayer:
    mlp = normalized_sublayer(norm, spec.mlp, layer, build)
    moe = normalized_sublayer(spec.moe_norm, spec.moe, layer, build)
    mlp_norm = build.load.rms_norm(spec.mlp_output_norm)
    moe_norm = build.load.rms_norm(spec.moe_output_norm)
    return lambda x, context: mlp_norm(mlp(x, context)).add_(moe_norm(moe(x, context)))
