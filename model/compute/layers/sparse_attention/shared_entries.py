"""DeepSeek-V4.1's long context, in which one layer's entries and choices serve the layers after it.

An indexer may also name candidate blocks of entries, to which all later indexers then keep.
"""

import torch
from torch import Tensor
from torch.nn import functional

from tercet.model.compute.backends.reference.rowwise import RmsNorm
from tercet.model.compute.backends.reference.sparse import Selection, best_columns
from tercet.model.compute.kv_cache.allocator import Table
from tercet.model.compute.layers.context import BuildContext, ForwardContext
from tercet.model.compute.layers.indexers import index_scores
from tercet.model.compute.layers.rotary import Rotary, rotate_pairs
from tercet.model.compute.layers.sparse_attention.metadata import SparseMetadata
from tercet.model.specs.spec import (
    CandidateBlocksSpec,
    EntryWriterSpec,
    SharedEntriesSpec,
    SharedIndexerSpec,
)


class SharedEntries:
    def __init__(self, spec: SharedEntriesSpec, rotary: Rotary, build: BuildContext) -> None:
        _, self._entries, keys, *pending = build.caches.tables(spec.source)[: 2 + spec.rate]
        tables = self._entries, keys
        self._write = spec.writer and _Writer(spec.writer, *tables, pending, rotary, build)
        self._choose = spec.indexer and _Indexer(spec.indexer, *tables, rotary, build)

    def __call__(
        self, x: Tensor, low_rank_query: Tensor, metadata: SparseMetadata, context: ForwardContext
    ) -> Selection:
        if self._write:
            self._write(x, metadata)
        if self._choose:
            context.indexed_rows = self._choose(x, low_rank_query, metadata, context)
        assert context.indexed_rows is not None
        return Selection(self._entries.rows, context.indexed_rows)


class _Writer:
    """Stores the entry and the indexers' key of every group that ends in this step."""

    def __init__(
        self,
        spec: EntryWriterSpec,
        entries: Table,
        keys: Table,
        pending: list[Table],
        rotary: Rotary,
        build: BuildContext,
    ) -> None:
        load = build.load
        self._entries, self._keys, self._rotary = entries, keys, rotary
        self._pending = next(iter(pending), None)  # A group of one token has nothing to wait for.
        self._project, self._norm = load.linear(spec.projection), RmsNorm(load.norm(spec.norm))
        self._key, self._key_norm = load.linear(spec.key), RmsNorm(load.norm(spec.key_norm))

    def __call__(self, x: Tensor, metadata: SparseMetadata) -> None:
        pooled = self._project(x)
        if ring := self._pending:
            access = metadata.ring_access(ring, ring.spec.rows)
            projected = access.advance(ring, pooled)
            if not len(access.rows):
                return
            values, gates = projected[access.rows].chunk(2, dim=2)  # [groups, their tokens, dim]
            shares = (gates - gates.amax(1, keepdim=True)).exp_()
            pooled = (values * shares).sum(1).div_(shares.sum(1))
        entries = self._norm(pooled)
        keys = self._key_norm(self._key(entries))
        for table, rows in ((self._entries, entries), (self._keys, keys)):
            groups = metadata.groups(table, self._rotary)
            rotate_pairs(rows, groups.rotation)
            table.rows.index_copy_(0, groups.targets, rows.to(table.dtype))


class _Indexer:
    def __init__(
        self,
        spec: SharedIndexerSpec,
        entries: Table,
        keys: Table,
        rotary: Rotary,
        build: BuildContext,
    ) -> None:
        self._spec, self._entries, self._keys, self._rotary = spec, entries, keys, rotary
        self._kernels, self._query = build.backend.sparse(), build.load.linear(spec.query)
        # The model also scales the scores by a constant, which changes no choice.
        self._head_weights = build.load.exact_linear(spec.head_weights)

    def __call__(
        self, x: Tensor, low_rank_query: Tensor, metadata: SparseMetadata, context: ForwardContext
    ) -> Tensor:
        """[tokens, at most top_k]: rows of the entries, padded with -1."""
        top_k, candidates = self._spec.top_k, self._spec.candidates
        chosen = metadata.visible(self._entries, top_k)
        if not metadata.searches(self._keys, top_k):
            return chosen
        chosen, weights = chosen.clone(), self._head_weights(x)
        queries = self._query(low_rank_query).view(*weights.shape, -1)
        rotate_pairs(queries, metadata.rotation(self._rotary))
        # Indexers that share candidates have one rate, and so they have the same searches.
        blocks: list[Tensor] = context.once(CandidateBlocksSpec, list)
        scored = index_scores(self._kernels, queries, weights, self._keys, top_k, metadata)
        for number, (search, scores) in enumerate(scored):
            if candidates and candidates.is_source:
                blocks.append(_best_blocks(scores, search.counts, candidates))
            elif candidates:
                _keep_to_blocks(scores, blocks[number], candidates.size)
            own_tables = metadata.block_tables[search.sequences]
            chosen[search.tokens] = self._entries.locate(own_tables, best_columns(scores, top_k))
        return chosen


def _best_blocks(scores: Tensor, counts: Tensor, spec: CandidateBlocksSpec) -> Tensor:
    """A block is as good as its best entry. The newest may be nearly empty, and is always kept."""
    padded = functional.pad(scores, (0, -scores.shape[1] % spec.size), value=-torch.inf)
    by_block = padded.view(len(scores), -1, spec.size).amax(2)
    by_block.scatter_(1, (counts[:, None] - 1) // spec.size, torch.inf)
    return best_columns(by_block, min(spec.count, by_block.shape[1]))


def _keep_to_blocks(scores: Tensor, blocks: Tensor, size: int) -> None:
    tokens, width = scores.shape
    is_out = torch.ones(tokens, -(-width // size), dtype=torch.bool).scatter_(1, blocks, False)
    scores.masked_fill_(is_out.repeat_interleave(size, dim=1)[:, :width], -torch.inf)
