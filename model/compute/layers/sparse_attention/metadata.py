"""Which rows a forward pass reads and writes, for all its sequences at once.

This follows from positions alone, so it is worked out once for all the layers that ask the same
question, and they need no loop over sequences. `packed` works it out on the host for any step, and
`fixed` on the device for a CUDA graph.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tercet.model.compute.kv_cache.allocator import Table
from tercet.model.compute.layers.context import Memo
from tercet.model.compute.layers.rotary import Rotary
from tercet.model.compute.network import ForwardBatch


@dataclass(frozen=True, slots=True)
class RingAccess:
    """How tokens read the positions just before them, from a ring buffer in their slot.

    A reader is a token that reads the ring: any token for a window, and for a compressor the token
    that ends a group.
    """

    rows: Tensor  # [readers, ring size]: a reader's own row, then back in time; -1 before the start
    targets: Tensor  # the ring's rows for the new tokens that stay in it
    kept: Tensor | None = None  # those tokens; None for all
    # The rows that are read from a copy, or None to read the ring in place.
    overwritten: Tensor | None = None
    # Keeps the rows of the deferred sequences, none of which are among `kept`.
    defer: Callable[[Table, Tensor], None] | None = None

    def advance(self, ring: Table, new: Tensor) -> Tensor:
        """Put the step's rows in the ring, and return the tensor that `rows` points into."""
        new = new.to(ring.dtype)
        readable = ring.rows
        if self.overwritten is not None:
            readable = torch.cat([new, ring.rows.index_select(0, self.overwritten)])
        ring.rows.index_copy_(0, self.targets, new if self.kept is None else new[self.kept])
        if self.defer:
            self.defer(ring, new)
        return readable


@dataclass(frozen=True, slots=True)
class Groups:
    """The group of each reader of a compressor's `RingAccess`."""

    targets: Tensor  # the rows of their entries
    rotation: Tensor  # the rotation at each one's first position


@dataclass(frozen=True, slots=True)
class Search:
    """Tokens whose indexer's scores are held together."""

    tokens: Tensor
    sequences: Tensor
    counts: Tensor  # how many entries each chooses among
    blocks: int  # that hold the most of those


class SparseMetadata(ABC):
    def __init__(self, batch: ForwardBatch, block_size: int, device: torch.device) -> None:
        self.block_tables = batch.block_tables.to(device).long()
        self._batch = batch
        self._block_size = block_size
        self._device = device
        self._once = Memo()

    def rotation(self, rotary: Rotary) -> Tensor:
        """Each token's rotation, as complex [tokens, 1, pairs]."""
        positions = self._batch.positions
        return self._once(rotary, lambda: rotation_at(rotary, positions.to(self._device))[:, None])

    def ring_access(self, ring: Table, rate: int = 1) -> RingAccess:
        """The readers include every token that ends a group of `rate` positions."""
        return self._once(("ring_access", ring.spec, rate), partial(self._ring_access, ring, rate))

    def groups(self, entries: Table, rotary: Rotary) -> Groups:
        return self._once(("groups", entries.spec, rotary), partial(self._groups, entries, rotary))

    def visible(self, entries: Table, most: int | None = None) -> Tensor:
        """[tokens, entries]: the rows of each token's first `most` complete groups, then -1."""
        return self._once(("visible", entries.spec, most), partial(self._visible, entries, most))

    def searches(self, entries: Table, most: int) -> list[Search]:
        """The tokens that see more than `most` entries, in batches for the indexer to score."""
        key = ("searches", entries.spec, most)
        return self._once(key, lambda: list(self._searches(entries, most)))

    @abstractmethod
    def _ring_access(self, ring: Table, rate: int) -> RingAccess: ...

    @abstractmethod
    def _groups(self, entries: Table, rotary: Rotary) -> Groups: ...

    @abstractmethod
    def _visible(self, entries: Table, most: int | None) -> Tensor: ...

    @abstractmethod
    def _searches(self, entries: Table, most: int) -> Iterator[Search]: ...

    def _rate(self, entries: Table) -> int:
        return self._block_size // entries.spec.rows


def rotation_at(rotary: Rotary, positions: Tensor) -> Tensor:
    """`positions` must be on the network's device: a graph holds the rotary's own tensor there."""
    cosines, sines = rotary(positions).chunk(2, dim=1)
    return torch.complex(cosines, sines)
