"""A layer's long context: the compressor that writes entries, and the indexer that picks some."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tercet.model.compute.backends.reference.rowwise import RmsNorm
from tercet.model.compute.backends.reference.sparse import SparseKernels, best_columns
from tercet.model.compute.kv_cache.allocator import Table
from tercet.model.compute.layers.rotary import Rotary, rotate_pairs
from tercet.model.compute.layers.sparse_attention.metadata import SparseMetadata
from tercet.model.compute.weights.loader import WeightLoader
from tercet.model.specs.spec import CompressorSpec, IndexerSpec


class Compressor:
    """Pools each group of `rate` tokens into one entry, by a softmax for each of its values.

    With two copies a token is projected twice: first for the next group's entry, then for its own.
    Projections wait for their group to end in a ring buffer in the sequence's slot.
    """

    def __init__(
        self, spec: CompressorSpec, tables: Sequence[Table], rotary: Rotary, load: WeightLoader
    ) -> None:
        self._spec = spec
        self._rotary = rotary
        self._project = load.linear(spec.projection)
        self._norm = RmsNorm(load.norm(spec.norm))
        # A ring buffer's rows come newest first.
        self._bias = torch.cat(load.parameter(spec.position_bias).chunk(spec.copies, dim=1)).flip(0)
        self._pending, self.entries = tables

    def __call__(self, x: Tensor, metadata: SparseMetadata) -> None:
        """Store the entry of every group that ends in this step."""
        access = metadata.ring_access(self._pending, self._spec.rate)
        projected = access.advance(self._pending, self._project(x))
        if not len(access.rows):
            return
        groups = metadata.groups(self.entries, self._rotary)
        entries = rotate_pairs(self._norm(self._pool(projected, access.rows)), groups.rotation)
        self.entries.rows.index_copy_(0, groups.targets, entries.to(self.entries.dtype))

    def _pool(self, projected: Tensor, rows: Tensor) -> Tensor:
        copies, absent = self._spec.copies, rows < 0  # The first group has none before it.
        members = projected.index_select(0, torch.where(absent, rows[:, :1], rows).flatten())
        members = members.view(len(rows), copies, self._spec.rate, 2, copies, self._spec.dim)
        # A group's own tokens come first, and give their last projection.
        members = torch.cat([members[:, n, :, :, -1 - n] for n in range(copies)], dim=1)
        values, gates = members.unbind(2)
        gates = (gates + self._bias).masked_fill_(absent[:, :, None], -torch.inf)
        return gates.softmax(1).mul_(values).sum(1)


class Indexer:
    """Scores each entry by a small key of its own, and keeps the best for each token."""

    def __init__(
        self,
        spec: IndexerSpec,
        tables: Sequence[Table],
        rotary: Rotary,
        load: WeightLoader,
        kernels: SparseKernels,
    ) -> None:
        self._top_k = spec.top_k
        self._rotary = rotary
        self._score = kernels.index_scores
        self._compress = Compressor(spec.compressor, tables, rotary, load)
        self._query = load.linear(spec.query)
        # The model also scales the scores by a constant, which changes no choice.
        self._head_weights = load.exact_linear(spec.head_weights)
        self._warm_up(spec.head_weights.shape[0], load.backend.device)

    def __call__(
        self, x: Tensor, latent: Tensor, entries: Table, metadata: SparseMetadata
    ) -> Tensor:
        """[tokens, at most top_k]: rows of `entries`, padded with -1."""
        self._compress(x, metadata)
        chosen = metadata.visible(entries, self._top_k)
        searches = metadata.searches(entries, self._top_k)
        if not searches:
            return chosen
        chosen = chosen.clone()
        keys, page = self._compress.entries, entries.spec.rows
        pages = keys.rows.view(-1, page, keys.spec.width)
        weights = self._head_weights(x)
        queries = self._query(latent).view(*weights.shape, -1)
        rotate_pairs(queries, metadata.rotation(self._rotary))
        for search in searches:
            blocks = metadata.block_tables[search.sequences, : search.blocks]
            scores = self._score(
                queries[search.tokens],
                weights[search.tokens],
                pages,
                blocks * (keys.pitch // page),
                search.counts,
            )
            best = best_columns(scores, self._top_k)
            unseen = best >= search.counts[:, None]  # for a token that has fewer to choose from
            chosen[search.tokens] = entries.locate(blocks, best).masked_fill_(unseen, -1)
        return chosen

    def _warm_up(self, heads: int, device: torch.device) -> None:
        """A GPU compiles and tests the kernel at its first call, which is slow."""
        table, zeros = self._compress.entries, partial(torch.zeros, device=device)
        queries = zeros(1, heads, table.spec.width)
        keys = zeros(1, table.spec.rows, table.spec.width, dtype=table.dtype)
        first = zeros(1, 1, dtype=torch.int64)
        self._score(queries, queries[:, :, 0], keys, first, first[0])
