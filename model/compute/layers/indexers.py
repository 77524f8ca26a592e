"""The indexers of Qwen4 and of DeepSeek-V3.2, which choose what each token attends to.

An indexer keeps a small key for each token, or for each group of tokens. A key's score is a
weighted sum over the indexer's heads of relu(query . key). A token with no more keys than `top_k`
needs no scores, so short contexts cost only the keys.
"""

from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from tercet.model.compute.backends.reference.rowwise import RmsNorm
from tercet.model.compute.backends.reference.sparse import SparseKernels, best_columns
from tercet.model.compute.kv_cache.allocator import Table
from tercet.model.compute.layers.context import BuildContext, ForwardContext
from tercet.model.compute.layers.rotary import Rotary, deinterleave, rotate_halves
from tercet.model.compute.layers.sparse_attention.metadata import Search, SparseMetadata
from tercet.model.compute.layers.sparse_attention.packed import packed_metadata
from tercet.model.specs.spec import GroupIndexerSpec, TokenIndexerSpec


class GroupIndexer:
    def __init__(
        self, spec: GroupIndexerSpec, rotary: Rotary, layer: int, build: BuildContext
    ) -> None:
        load = build.load
        self._spec, self._rotary, self._kernels = spec, rotary, build.backend.sparse()
        self._query, self._key = load.linear(spec.query), load.linear(spec.key)
        self._query_norm = RmsNorm(load.norm(spec.query_norm))
        self._key_norm = RmsNorm(load.norm(spec.key_norm))
        self._pending, self._keys = build.caches.tables(layer)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor | None:
        """As `AttentionMetadata.visible`, or None if every token sees all before it."""
        spec, metadata, per_block = self._spec, packed_metadata(context), self._keys.spec.rows
        self._store_keys(x, context.rope_positions, metadata)
        if not metadata.searches(self._keys, spec.top_k):
            return None
        queries = self._query_norm(self._query(x).view(len(x), -1, self._query_norm.size))
        rotate_halves(queries[..., : self._rotary.dim], context.rotation(self._rotary))
        weights, width = torch.ones(queries.shape[:2]), metadata.block_tables.shape[1]
        visible = torch.full((len(x), width), -1, dtype=torch.int32)
        scored = index_scores(self._kernels, queries, weights, self._keys, spec.top_k, metadata)
        for search, scores in scored:
            # The group that is not yet whole is always seen. It may begin one block past the last.
            groups = torch.cat([best_columns(scores, spec.top_k), search.counts[:, None]], dim=1)
            bits = (2**spec.rate - 1) << (groups % per_block * spec.rate)
            words = bits.new_zeros(len(groups), width + 1).scatter_add_(
                1, groups // per_block, bits
            )
            visible[search.tokens] = words[:, :width].int()
        return visible

    def _store_keys(self, x: Tensor, positions: Tensor, metadata: SparseMetadata) -> None:
        """Of every group that ends in this step. A key has the position of its group's start."""
        access = metadata.ring_access(self._pending, self._spec.rate)
        # A group may have begun in an earlier step, so each key waits with its position.
        new = torch.cat([self._key(x), positions.expand(3, -1).T], dim=1)
        pending = access.advance(self._pending, new)
        if not len(access.rows):
            return
        members, places = pending[access.rows.T].tensor_split([-3], dim=2)  # the last token first
        keys = self._key_norm(reduce(torch.add, members) / self._spec.rate)
        rotate_halves(keys[:, None, : self._rotary.dim], self._rotary(places[-1].T))
        targets = metadata.groups(self._keys, self._rotary).targets
        self._keys.rows.index_copy_(0, targets, keys.to(self._keys.dtype))


class TokenIndexer:
    def __init__(
        self, spec: TokenIndexerSpec, top_k: int, rotary: Rotary, layer: int, build: BuildContext
    ) -> None:
        load, norm = build.load, spec.key_norm
        self._spec, self._top_k, self._rotary = spec, top_k, rotary
        self._kernels = build.backend.sparse()
        self._query, self._key = load.linear(spec.query), load.linear(spec.key)
        self._key_norm = load.parameter(norm.weight), load.parameter(norm.bias), norm.epsilon
        # The model also scales the scores by a constant, which changes no choice.
        self._head_weights = load.exact_linear(spec.head_weights)
        self._keys = build.caches.tables(layer)[1]

    def __call__(
        self, x: Tensor, low_rank_query: Tensor, entries: Table, context: ForwardContext
    ) -> Tensor:
        """[tokens, at most top_k]: rows of `entries`, padded with -1."""
        metadata, table, dim = packed_metadata(context), self._keys, self._keys.spec.width
        keys = functional.layer_norm(self._key(x), (dim,), *self._key_norm)
        self._rotate(keys[:, None], context)
        table.rows.index_copy_(0, metadata.token_rows(table), keys.to(table.dtype))
        chosen = metadata.visible(entries, self._top_k)
        if not metadata.searches(table, self._top_k):
            return chosen
        chosen, weights = chosen.clone(), self._head_weights(x)
        queries = self._query(low_rank_query).view(len(x), -1, dim)
        self._rotate(queries, context)
        scored = index_scores(self._kernels, queries, weights, table, self._top_k, metadata)
        for search, scores in scored:
            best = best_columns(scores, self._top_k)
            chosen[search.tokens] = entries.locate(metadata.block_tables[search.sequences], best)
        return chosen

    def _rotate(self, heads: Tensor, context: ForwardContext) -> None:
        rotated = heads[..., : self._rotary.dim]
        if self._spec.rope_is_interleaved:
            rotated.copy_(deinterleave(rotated))
        rotate_halves(rotated, context.rotation(self._rotary))


def index_scores(
    kernels: SparseKernels,
    queries: Tensor,
    weights: Tensor,
    keys: Table,
    top_k: int,
    metadata: SparseMetadata,
) -> Iterator[tuple[Search, Tensor]]:
    """Batches of the tokens that have more than `top_k` keys, with the scores of those keys."""
    page = keys.spec.rows
    pages = keys.rows.view(-1, page, keys.spec.width)
    for search in metadata.searches(keys, top_k):
        own_pages = metadata.block_tables[search.sequences, : search.blocks] * (keys.pitch // page)
        own = queries[search.tokens], weights[search.tokens]
        yield search, kernels.index_scores(*own, pages, own_pages, search.counts)
