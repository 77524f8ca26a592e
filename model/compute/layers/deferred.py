"""Rollback of recurrent state for speculative decoding, by deferring the state's update.

A rejected draft token's KV does no harm, since it is overwritten before anything reads it. But
state in a slot is updated in place, and can't be taken back. So for a sequence with draft tokens, a
pass only reads the slot, and each layer keeps the few rows that it would have updated the slot
from. Once the accepted tokens are known, each layer replays just those, as if they had been a step
of their own. That needs none of the large weights, and a slot never holds a draft token.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from tercet.model.compute.network import ForwardBatch


class DeferredUpdates:
    """What the layers of one forward pass have left undone for `batch.deferred`."""

    def __init__(self, batch: ForwardBatch) -> None:
        self._batch = batch
        starts = batch.query_starts.tolist() if batch.deferred else []
        self._spans = [range(starts[index], starts[index + 1]) for index in batch.deferred]
        self.rows = [row for span in self._spans for row in span]  # those sequences' tokens
        self._updates: list[tuple[Callable[..., object], Sequence[Tensor]]] = []

    def add(self, update: Callable[..., object], inputs: Sequence[Tensor]) -> None:
        """Each input has a row for each of `rows`.

        `update` will be given those of the accepted tokens, and then their `ForwardContext`.
        """
        self._updates.append((update, inputs))

    def accepted(self, counts: Sequence[int]) -> ForwardBatch:
        """A batch of the first `counts` tokens of each deferred sequence."""
        batch, sequences = self._batch, list(self._batch.deferred)
        assert batch.states is not None
        rows = [row for span, n in zip(self._spans, counts, strict=True) for row in span[:n]]
        return ForwardBatch(
            tokens=batch.tokens[rows],
            positions=batch.positions[rows],
            query_starts=batch.query_starts.new_tensor([0, *accumulate(counts)]),
            block_tables=batch.block_tables[sequences],
            wanted=batch.wanted[:0],
            states=batch.states[sequences],
        )

    def updates(
        self, counts: Sequence[int], device: torch.device
    ) -> Iterator[Callable[..., object]]:
        """Each layer's update for those tokens, which still needs their context."""
        firsts = accumulate(map(len, self._spans), initial=0)
        places = [
            first + n for first, count in zip(firsts, counts, strict=False) for n in range(count)
        ]
        index = torch.tensor(places, device=device)
        for update, inputs in self._updates:
            yield partial(update, *(each.index_select(0, index) for each in inputs))
