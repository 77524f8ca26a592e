"""The buffers from which CUDA graphs read a step's batch, and the padding that fits it to a graph.

A padding sequence is an ordinary one that starts at position 0, with a KV block and a state slot
that no real sequence uses, so networks need no special case for it. All KV cache groups share that
block, because the results of padding are discarded.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.model.compute.network import ForwardBatch
from tercet.model.compute.worker.gpu.transfer import upload

_TOKENS, _POSITIONS, _ROPE, _SLOTS, _STARTS, _ROWS = _VECTORS = range(6)
_MOST_TOKENS = 256


class Shape(NamedTuple):
    """Of a graph's batch. One with more tokens than sequences verifies draft tokens."""

    tokens: int
    sequences: int

    @property
    def draft_tokens(self) -> int:
        return self.tokens - self.sequences

    def holds(self, sequences: int, draft_tokens: int) -> bool:
        """Each padding sequence has one token, and the last also has any that are left over."""
        if not draft_tokens:
            return not self.draft_tokens and sequences <= self.sequences
        return draft_tokens <= self.draft_tokens and sequences < self.sequences


class StaticBatch:
    def __init__(
        self, width: int, padding_block: int, padding_slot: int, device: torch.device
    ) -> None:
        self.width = width  # of the block tables
        self._padding_block, self._padding_slot = padding_block, padding_slot
        # A vector is longer than need be, so that each is as aligned as an uploaded one.
        self._vectors = torch.zeros(
            len(_VECTORS), _MOST_TOKENS + 4, dtype=torch.int32, device=device
        )
        self._block_tables = torch.zeros(_MOST_TOKENS, width, dtype=torch.int32, device=device)
        self._arange = torch.arange(_MOST_TOKENS, dtype=torch.int32, device=device)

    def fill(self, shape: Shape, batch: ForwardBatch, rows: Tensor | None = None) -> Tensor:
        """Pad a batch in host memory and copy it in. Returns `batch.wanted` on the device.

        Columns past the batch's block tables keep stale entries, which no position reaches.
        """
        tokens, (sequences, width) = len(batch.tokens), batch.block_tables.shape
        vectors = np.zeros((len(_VECTORS), shape.tokens + 1), np.int32)
        vectors[_SLOTS] = self._padding_slot
        vectors[_STARTS] = np.arange(shape.tokens + 1) + tokens - sequences
        last = vectors[_STARTS, shape.sequences - 1]
        if sequences < shape.sequences:
            vectors[_POSITIONS, last : shape.tokens] = range(shape.tokens - last)
        vectors[_STARTS, shape.sequences] = shape.tokens
        # A graph computes only text, whose position is the same on all of M-RoPE's axes.
        rope = batch.positions if batch.rope_positions is None else batch.rope_positions[0]
        parts = batch.tokens, batch.positions, rope, batch.states, batch.query_starts, rows
        for vector, given in zip(vectors, parts, strict=True):
            if given is not None:
                vector[: len(given)] = given.numpy()
        tables = np.full((shape.sequences, width), self._padding_block, np.int32)
        tables[:sequences] = batch.block_tables.numpy()
        arrays = {"vectors": vectors, "tables": tables, "wanted": batch.wanted.numpy()}
        moved = upload(arrays, self._vectors.device)
        self._vectors[:, : shape.tokens + 1].copy_(moved["vectors"])
        self._block_tables[: shape.sequences, :width].copy_(moved["tables"])
        return moved["wanted"]

    def batch(self, shape: Shape) -> ForwardBatch:
        """Views of the buffers. The hidden state of every token is wanted."""
        vectors, (tokens, sequences) = self._vectors, shape
        return ForwardBatch(
            vectors[_TOKENS, :tokens],
            vectors[_POSITIONS, :tokens],
            vectors[_STARTS, : sequences + 1],
            self._block_tables[:sequences],
            self._arange[:tokens],
            vectors[_SLOTS, :sequences] if self._padding_slot else None,
            is_fixed=tokens == sequences,
            rope_positions=vectors[_ROPE, :tokens],
        )

    def rows(self, shape: Shape) -> Tensor:
        """The `rows` that `fill` was last given."""
        return self._vectors[_ROWS, : shape.tokens]
