"""Multi-head latent attention (MLA), over all earlier tokens or over those that an indexer chooses.

Only the latent is cached. Its expansion is absorbed into the queries and into the output, so all
heads share one key, whose first part is also the value.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tercet.model.compute.backends.interface import AttentionParams, ProjectsByHead
from tercet.model.compute.backends.reference.rowwise import RmsNorm
from tercet.model.compute.backends.reference.sparse import Selection
from tercet.model.compute.layers.context import BuildContext, ForwardContext
from tercet.model.compute.layers.indexers import TokenIndexer
from tercet.model.compute.layers.rotary import deinterleave, rotate_halves
from tercet.model.compute.layers.sparse_attention.packed import packed_metadata
from tercet.model.specs.spec import IndexedLatentAttentionSpec, LatentAttentionSpec

_NO_SINK = -1e30  # a logit that takes no weight


class LatentAttention:
    def __init__(self, spec: LatentAttentionSpec, layer: int, build: BuildContext) -> None:
        kv = build.caches.paged_kv(layer)
        self._projections, self._group = _Projections(spec, build), kv.group
        params = AttentionParams(kv.layer, spec.heads, scale=spec.scale, latent=spec.latent_dim)
        self._attend = build.backend.attention(params)
        self._num_heads = spec.num_heads

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        heads, _ = self._projections.heads(x, context)
        attended = self._attend(heads.flatten(1), context.attention_metadata(self._group, None))
        return self._projections.output(attended.view(len(x), self._num_heads, -1))


class IndexedLatentAttention:
    """Its keys lie in a table, from which the sparse kernel reads only the chosen rows."""

    def __init__(self, spec: IndexedLatentAttentionSpec, layer: int, build: BuildContext) -> None:
        self._spec, self._projections = spec.attention, _Projections(spec.attention, build)
        self._attend = build.backend.sparse().attention
        self._sinks = torch.full((spec.attention.num_heads,), _NO_SINK)
        self._keys = build.caches.tables(layer)[0]
        self._index = None
        if spec.indexer:
            rotary = build.rotary(spec.attention.rope)
            self._index = TokenIndexer(spec.indexer, spec.top_k, rotary, layer, build)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        heads, low_rank_query = self._projections.heads(x, context)
        keys, targets = self._keys, packed_metadata(context).token_rows(self._keys)
        keys.rows.index_copy_(0, targets, heads[:, -1].to(keys.dtype))
        if self._index:  # Every layer's table has the same rows for the same tokens.
            context.indexed_rows = self._index(x, low_rank_query, keys, context)
        assert context.indexed_rows is not None
        chosen = Selection(keys.rows, context.indexed_rows)
        attended = self._attend(heads[:, :-1], [chosen], self._sinks, self._spec.scale)
        return self._projections.output(attended[..., : self._spec.latent_dim])


class _Projections:
    def __init__(self, spec: LatentAttentionSpec, build: BuildContext) -> None:
        load, self._spec = build.load, spec
        self._rotary = build.rotary(spec.rope)
        self._query_down = None
        if spec.query_down:
            linear, norm = spec.query_down
            self._query_down = load.linear(linear), RmsNorm(load.norm(norm))
        self._query, self._output = load.linear(spec.query), load.linear(spec.output)
        self._rank = build.rank if spec.output.is_partial else None
        self._kv_down = load.linear(spec.kv_down)
        self._latent_norm = RmsNorm(load.norm(spec.latent_norm))
        by_head = (spec.num_heads, -1, spec.latent_dim)
        kv_up = torch.cat([load.parameter(part).view(by_head) for part in spec.kv_up], dim=1)
        key_up, value_up = kv_up.tensor_split([spec.unrotated_dim], dim=1)
        self._query_to_latent = _linear_by_head(key_up.mT, build)
        self._latent_to_value = _linear_by_head(value_up, build)

    def heads(self, x: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """The queries and the one key, as [tokens, heads + 1, width]; and the low-rank query."""
        spec = self._spec
        latent, key_rope = self._kv_down(x)[:, None].tensor_split([spec.latent_dim], dim=2)
        if self._query_down:
            down, norm = self._query_down
            x = norm(down(x))
        query = self._query(x).view(len(x), spec.num_heads, -1)
        query, query_rope = query.tensor_split([spec.unrotated_dim], dim=2)
        latents = torch.cat([self._query_to_latent(query), self._latent_norm(latent)], dim=1)
        rope = torch.cat([query_rope, key_rope], dim=1)
        if spec.rope_is_interleaved:
            rope = deinterleave(rope)
        rotate_halves(rope, context.rotation(self._rotary))
        return torch.cat([latents, rope], dim=2), x

    def output(self, attended: Tensor) -> Tensor:
        """From [tokens, heads, latent]."""
        out = self._output(self._latent_to_value(attended).flatten(1))
        return self._rank.sum(out) if self._rank else out


def _linear_by_head(matrices: Tensor, build: BuildContext) -> Callable[[Tensor], Tensor]:
    """[tokens, heads, inputs] by `matrices`, [heads, outputs, inputs]: [tokens, heads, outputs]."""
    if isinstance(build.backend, ProjectsByHead):
        return build.backend.linear_by_head(matrices)
    return lambda x: torch.bmm(x.transpose(0, 1), matrices.mT).transpose(0, 1)
