"""A step of any chunks, worked out on the host, so that it holds only the rows that it needs."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tercet.model.compute.kv_cache.allocator import Table
from tercet.model.compute.layers.context import ForwardContext
from tercet.model.compute.layers.deferred import DeferredUpdates
from tercet.model.compute.layers.rotary import Rotary
from tercet.model.compute.layers.sparse_attention.metadata import (
    Groups,
    RingAccess,
    Search,
    SparseMetadata,
    rotation_at,
)
from tercet.model.specs.spec import BLOCK_SIZE

Integers = NDArray[np.int64]

_SCORES_AT_ONCE = 1 << 22


class PackedMetadata(SparseMetadata):
    def __init__(self, context: ForwardContext, block_size: int) -> None:
        super().__init__(batch := context.batch, block_size, context.device)
        self._deferred = context.deferred
        self._tables = _integers(batch.block_tables)
        lengths = np.diff(_integers(batch.query_starts))
        self._decoding = lengths.max() == 1 and not batch.deferred
        # The rest have a value for each token.
        self._positions = _integers(batch.positions)
        self._sequences = np.repeat(np.arange(len(lengths)), lengths)
        firsts = (lengths.cumsum() - lengths)[self._sequences]
        self._before = np.arange(len(self._positions)) - firsts
        self._after = lengths[self._sequences] - 1 - self._before

    def token_rows(self, table: Table) -> Tensor:
        """Each token's own row, in a table that has one for every position."""
        return self._once(
            ("token_rows", table.spec),
            lambda: self._tensor(self._rows(table, self._sequences, self._positions)),
        )

    def _ring_access(self, ring: Table, rate: int) -> RingAccess:
        assert self._batch.states is not None, "every sequence needs a slot"
        slots = _integers(self._batch.states)[self._sequences]
        size, first_rows = ring.spec.rows, slots * ring.pitch
        readers, ages = self._group_ends(rate)[:, None], np.arange(size)
        positions = self._positions[readers] - ages
        rows = np.where(positions < 0, -1, first_rows[readers] + positions % size)
        targets = first_rows + self._positions % size
        if self._decoding:  # A lone token displaces the one position that it no longer sees.
            return RingAccess(self._tensor(rows), self._tensor(targets))
        is_new = ages <= self._before[readers]
        is_old = ~is_new & (positions >= 0)
        overwritten, places = np.unique(rows[is_old], return_inverse=True)
        rows = np.where(is_new, readers - ages, -1)
        rows[is_old] = len(self._positions) + places
        stays = self._after < size
        stays[self._deferred.rows] = False
        kept = np.flatnonzero(stays)
        rows_there, targets_there, kept_there, overwritten_there = map(
            self._tensor, (rows, targets[kept], kept, overwritten)
        )
        defer = partial(_defer, self._deferred) if self._deferred.rows else None
        return RingAccess(rows_there, targets_there, kept_there, overwritten_there, defer)

    def _groups(self, entries: Table, rotary: Rotary) -> Groups:
        rate = self._rate(entries)
        ends = self._group_ends(rate)
        numbers = self._positions[ends] // rate
        targets = self._rows(entries, self._sequences[ends], numbers)
        return Groups(self._tensor(targets), rotation_at(rotary, self._tensor(numbers * rate)))

    def _visible(self, entries: Table, most: int | None) -> Tensor:
        counts = self._counts(entries)
        numbers = np.arange(counts.max() if most is None else min(most, counts.max()))
        rows = self._rows(entries, np.arange(len(self._tables))[:, None], numbers)
        return self._tensor(np.where(numbers < counts[:, None], rows[self._sequences], -1))

    def _searches(self, entries: Table, most: int) -> Iterator[Search]:
        counts = self._counts(entries)
        # Longest first, so that a short sequence is seldom padded to the length of a long one.
        waiting = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts > most)]
        while len(waiting):
            blocks = -(-int(counts[waiting[0]]) // entries.spec.rows)
            room = max(1, _SCORES_AT_ONCE // (blocks * entries.spec.rows))
            tokens, waiting = waiting[:room], waiting[room:]
            columns = (tokens, self._sequences[tokens], counts[tokens])
            tokens_there, sequences, counts_there = map(self._tensor, columns)
            yield Search(tokens_there, sequences, counts_there, blocks)

    def _counts(self, entries: Table) -> Integers:
        return (self._positions + 1) // self._rate(entries)

    def _group_ends(self, rate: int) -> Integers:
        return np.flatnonzero((self._positions + 1) % rate == 0)

    def _rows(self, entries: Table, sequences: Integers, numbers: Integers) -> Integers:
        blocks, rows = np.divmod(numbers, entries.spec.rows)
        return self._tables[sequences, blocks] * entries.pitch + rows

    def _tensor(self, values: Integers) -> Tensor:
        return torch.from_numpy(values).to(self._device)


def packed_metadata(context: ForwardContext) -> PackedMetadata:
    """For the layers that run only on a CPU, all of which have blocks of the usual size."""
    return context.once(PackedMetadata, lambda: PackedMetadata(context, BLOCK_SIZE))


def _defer(deferred: DeferredUpdates, ring: Table, new: Tensor) -> None:
    def update(rows: Tensor, context: ForwardContext) -> None:
        packed_metadata(context).ring_access(ring).advance(ring, rows)

    deferred.add(update, [new[deferred.rows]])


def _integers(tensor: Tensor) -> Integers:
    return tensor.cpu().numpy().astype(np.int64)
