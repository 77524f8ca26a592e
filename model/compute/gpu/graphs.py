"""Decode steps as CUDA graphs: one launch in place of hundreds.

A graph repeats its kernels on fixed addresses and shapes. So each step's batch is copied into
buffers that never move, and padded to the next size that has a graph. A row of padding is an
ordinary sequence at position 0 with a spare block and a spare slot, so networks need not know.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from model.compute.gpu.agreement import Mismatch, require_close
from model.compute.gpu.card import Card
from model.compute.gpu.transfer import upload
from model.compute.network import Batch, Network

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


@dataclass(frozen=True, slots=True)
class _Graph:
    replay: Callable[[], None]
    hidden: Tensor  # where it leaves its result, until any graph is replayed


class DecodeGraphs:
    """The network has a block after `num_blocks` others, and likewise a slot if it has any."""

    def __init__(self, network: Network, card: Card, num_blocks: int, num_states: int) -> None:
        self._network = network
        self._card = card
        self._spare_block, self._spare_slot = num_blocks, num_states
        self._graphs: dict[int, _Graph] = {}
        rows, device = max(SIZES), card.device
        width = min(-(-network.context_length // network.block_size), num_blocks)
        self._vectors = torch.zeros(3, rows, dtype=torch.int32, device=device)
        self._tables = torch.zeros(rows, width, dtype=torch.int32, device=device)
        self._counting = torch.arange(rows + 1, dtype=torch.int32, device=device)

    def record(self, sizes: tuple[int, ...]) -> None:
        """Raises `RuntimeError` or `Mismatch`. Overwrites KV and state, so it comes first."""
        for size in sorted(sizes, reverse=True):  # the smaller reuse the memory of the larger
            self._fill(size, self._trial(size, position=0, seed=0))
            self._graphs[size] = self._recorded(size)
            self._check(size)

    def forward(self, batch: Batch) -> Tensor | None:
        """None if no graph fits the batch, which is in the host's memory."""
        count, width = batch.block_tables.shape
        size = min((size for size in self._graphs if size >= count), default=None)
        decoding = np.array_equal(batch.query_starts.numpy(), np.arange(count + 1))
        if size is None or not decoding or batch.embedded or width > self._tables.shape[1]:
            return None
        wanted = self._fill(size, batch)
        graph = self._graphs[size]
        graph.replay()
        return (
            graph.hidden[:count] if len(wanted) == count else graph.hidden.index_select(0, wanted)
        )

    def _fill(self, size: int, batch: Batch) -> Tensor:
        """Returns `batch.wanted` on the device. Old entries stay past the tables' ends, unread."""
        count, width = batch.block_tables.shape
        vectors = np.zeros((3, size), np.int32)
        vectors[2] = self._spare_slot
        for vector, given in zip(
            vectors, (batch.tokens, batch.positions, batch.states), strict=True
        ):
            vector[:count] = 0 if given is None else given.numpy()
        tables = np.full((size, width), self._spare_block, np.int32)
        tables[:count] = batch.block_tables.numpy()
        arrays = {"vectors": vectors, "tables": tables, "wanted": batch.wanted.numpy()}
        moved = upload(arrays, self._card.device)
        self._vectors[:, :size].copy_(moved["vectors"])
        self._tables[:size, :width].copy_(moved["tables"])
        return moved["wanted"]

    def _forward(self, size: int) -> Tensor:
        tokens, positions, slots = self._vectors[:, :size]
        starts, wanted = self._counting[: size + 1], self._counting[:size]
        states = slots if self._spare_slot else None
        hidden = self._network.forward(
            Batch(tokens, positions, starts, self._tables[:size], wanted, states)
        )
        assert hidden is not None
        return hidden

    def _recorded(self, size: int) -> _Graph:
        results: list[Tensor] = []
        replay = self._card.record(lambda: results.append(self._forward(size)))
        return _Graph(replay, results[-1])

    def _check(self, size: int) -> None:
        """Two steps that the graph has not seen, of which the second reads what the first wrote."""
        graph = self._graphs[size]
        steps = [self._trial(size, position, seed=1 + position) for position in range(2)]
        for batch in steps:
            self._fill(size, batch)
            graph.replay()
        live = len(steps[0].tokens)
        replayed = graph.hidden[:live].clone()
        for batch in steps:
            self._fill(size, batch)
            computed = self._forward(size)[:live]
        try:
            require_close(replayed, computed, torch.bfloat16)
        except Mismatch as mismatch:
            raise Mismatch(f"the graph for {size} sequences {mismatch}") from None

    def _trial(self, size: int, position: int, seed: int) -> Batch:
        count = min(size, self._spare_block, self._spare_slot or size)
        random = torch.Generator().manual_seed(seed)
        tokens = torch.randint(self._network.vocab_size, (count,), generator=random).int()
        starts = torch.arange(count + 1, dtype=torch.int32)
        rows = starts[:-1]
        places = rows if seed == 0 else self._spare_block - 1 - rows
        return Batch(tokens, torch.full_like(rows, position), starts, places[:, None], rows, rows)
