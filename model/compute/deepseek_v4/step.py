"""Which rows a forward pass reads and writes, for all its sequences at once.

This follows from positions alone, so it is worked out on the host, once for all the layers that
ask the same question. The layers then need no loop over sequences, and never wait for the device.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model.compute.deepseek_v4.storage import Table
from model.compute.network import Batch
from model.compute.rope import Rotary

T = TypeVar("T")
Integers = NDArray[np.int64]

_SCORES_AT_ONCE = 1 << 22


@dataclass(frozen=True, slots=True)
class Recall:
    """How tokens read the positions just before them, which a ring in their slot keeps."""

    rows: Tensor  # [readers, ring size]: a reader's own row, then back in time; -1 before the start
    kept: Tensor | None  # the new tokens that stay in the ring; None for all
    targets: Tensor  # their rows there
    rescued: Tensor | None  # rows of the ring that are read from a copy; None to read it in place

    def advance(self, ring: Table, new: Tensor) -> Tensor:
        """Put the step's rows in the ring, and return the tensor that `rows` points into."""
        new = new.to(ring.shape.dtype)
        readable = ring.rows
        if self.rescued is not None:
            readable = torch.cat([new, ring.rows.index_select(0, self.rescued)])
        ring.rows.index_copy_(0, self.targets, new if self.kept is None else new[self.kept])
        return readable


@dataclass(frozen=True, slots=True)
class Groups:
    """The groups that a step completes."""

    targets: Tensor  # the rows of their entries
    turns: Tensor  # the rotation at each one's first position


@dataclass(frozen=True, slots=True)
class Search:
    """Tokens whose indexer's scores are held together."""

    tokens: Tensor
    sequences: Tensor
    counts: Tensor  # how many entries each chooses among
    blocks: int  # that hold the most of those


class Step:
    def __init__(self, batch: Batch, block_size: int, device: torch.device) -> None:
        assert batch.states is not None, "every sequence needs a slot"
        self._block_size = block_size
        self._device = device
        self._answers: dict[Hashable, Any] = {}
        self._tables = _integers(batch.block_tables)
        lengths = np.diff(_integers(batch.query_starts))
        self._decoding = lengths.max() == 1
        # The rest have a value for each token.
        self._positions = _integers(batch.positions)
        self._sequences = np.repeat(np.arange(len(lengths)), lengths)
        self._slots = _integers(batch.states)[self._sequences]
        self._before = np.arange(len(self._positions)) - (lengths.cumsum() - lengths).repeat(
            lengths
        )
        self._after = lengths.repeat(lengths) - 1 - self._before
        self.block_tables = self._tensor(self._tables)

    def turns(self, rotary: Rotary) -> Tensor:
        """Each token's rotation, as complex [tokens, 1, pairs]."""
        return self._once(rotary, lambda: self._turns(rotary, self._positions)[:, None])

    def recall(self, ring: Table, rate: int = 1) -> Recall:
        """The readers are the tokens that end a group of `rate`."""
        return self._once(("recall", ring.shape, rate), partial(self._recall, ring, rate))

    def groups(self, entries: Table, rotary: Rotary) -> Groups:
        return self._once(("groups", entries.shape, rotary), partial(self._groups, entries, rotary))

    def visible(self, entries: Table, most: int | None = None) -> Tensor:
        """[tokens, entries]: the rows of each token's first `most` complete groups, then -1."""
        return self._once(("visible", entries.shape, most), partial(self._visible, entries, most))

    def searches(self, entries: Table, most: int) -> list[Search]:
        """Between them, they have every token that sees more than `most` entries."""
        key = ("searches", entries.shape, most)
        return self._once(key, lambda: list(self._searches(entries, most)))

    def _recall(self, ring: Table, rate: int) -> Recall:
        size, first_rows = ring.shape.rows, self._slots * ring.pitch
        readers, ages = self._group_ends(rate)[:, None], np.arange(size)
        positions = self._positions[readers] - ages
        rows = np.where(positions < 0, -1, first_rows[readers] + positions % size)
        targets = first_rows + self._positions % size
        if self._decoding:  # A lone token displaces the one position that it no longer sees.
            return Recall(self._tensor(rows), None, self._tensor(targets), None)
        is_new = ages <= self._before[readers]
        is_old = ~is_new & (positions >= 0)
        rescued, places = np.unique(rows[is_old], return_inverse=True)
        rows = np.where(is_new, readers - ages, -1)
        rows[is_old] = len(self._positions) + places
        kept = np.flatnonzero(self._after < size)
        return Recall(*map(self._tensor, (rows, kept, targets[kept], rescued)))

    def _groups(self, entries: Table, rotary: Rotary) -> Groups:
        rate = self._rate(entries)
        ends = self._group_ends(rate)
        numbers = self._positions[ends] // rate
        targets = self._rows(entries, self._sequences[ends], numbers)
        return Groups(self._tensor(targets), self._turns(rotary, numbers * rate))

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
            blocks = -(-int(counts[waiting[0]]) // entries.shape.rows)
            room = max(1, _SCORES_AT_ONCE // (blocks * entries.shape.rows))
            tokens, waiting = waiting[:room], waiting[room:]
            columns = (tokens, self._sequences[tokens], counts[tokens])
            tokens_there, sequences, counts_there = map(self._tensor, columns)
            yield Search(tokens_there, sequences, counts_there, blocks)

    def _rate(self, entries: Table) -> int:
        return self._block_size // entries.shape.rows

    def _counts(self, entries: Table) -> Integers:
        return (self._positions + 1) // self._rate(entries)

    def _group_ends(self, rate: int) -> Integers:
        return np.flatnonzero((self._positions + 1) % rate == 0)

    def _rows(self, entries: Table, sequences: Integers, numbers: Integers) -> Integers:
        blocks, rows = np.divmod(numbers, entries.shape.rows)
        return self._tables[sequences, blocks] * entries.pitch + rows

    def _turns(self, rotary: Rotary, positions: Integers) -> Tensor:
        cosines, sines = rotary(torch.from_numpy(positions)).chunk(2, dim=1)
        return torch.complex(cosines, sines).to(self._device)

    def _tensor(self, values: Integers) -> Tensor:
        return torch.from_numpy(values).to(self._device)

    def _once(self, question: Hashable, answer: Callable[[], T]) -> T:
        if question not in self._answers:
            self._answers[question] = answer()
        known: T = self._answers[question]
        return known


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Turn the last of the neighbouring pairs of values in `x`, in place."""
    x.view(torch.complex64)[..., -turns.shape[-1] :].mul_(turns)
    return x


def _integers(tensor: Tensor) -> Integers:
    return tensor.cpu().numpy().astype(np.int64)
