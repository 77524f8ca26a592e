"""Rollback of recurrent state for speculative decoding, by deferring the state's update.

A rejected draft token's KV does no harm, since it is overwritten before anything reads it. But
state in a slot is updated in place, and can't be taken back. So for a sequence with draft tokens, a
pass only reads the slot, and each layer keeps the few rows that it would have updated the slot
from. Once the accepted tokens are known, each layer replays just those, as if they had been a step
of their own. That needs none of the large weights, and a slot never holds a draft token.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate

from torch import Tensor

from tercet.model.compute.network import ForwardBatch


class DeferredUpdates:
    """What the layers of one forward pass have left undone for `batch.deferred`."""

    def __init__(self, batch: ForwardBatch) -> None:
        self._batch = batch
        self._updates: list[tuple[Callable[..., object], Sequence[Tensor]]] = []

    @cached_property
    def _spans(self) -> list[range]:
        """A CUDA graph never asks for these, as it can't read values on the host."""
        starts = self._batch.query_starts.tolist() if self._batch.deferred else []
        return [range(starts[index], starts[index + 1]) for index in self._batch.deferred]

    @cached_property
    def rows(self) -> list[int]:
        """The deferred sequences' tokens."""
        return [row for span in self._spans for row in span]

    def add(self, update: Callable[..., object], inputs: Sequence[Tensor]) -> None:
        """Each input has a row for each of `rows`.

        `update` will be given those of the accepted tokens, and then their `ForwardContext`.
        """
        self._updates.append((update, inputs))

    def accepted(self, counts: Sequence[int]) -> tuple[ForwardBatch, Tensor]:
        """A batch of each deferred sequence's first `counts` tokens, and their places in `rows`."""
        batch, sequences = self._batch, list(self._batch.deferred)
        assert batch.states is not None
        firsts = accumulate(map(len, self._spans[:-1]), initial=0)
        places = [
            n for at, count in zip(firsts, counts, strict=True) for n in range(at, at + count)
        ]
        rows = [self.rows[place] for place in places]
        accepted = ForwardBatch(
            tokens=batch.tokens[rows],
            positions=batch.positions[rows],
            query_starts=batch.query_starts.new_tensor([0, *accumulate(counts)]),
            block_tables=batch.block_tables[sequences],
            wanted=batch.wanted[:0],
            states=batch.states[sequences],
        )
        return accepted, batch.tokens.new_tensor(places)

    def updates(self, places: Tensor) -> Iterator[Callable[..., object]]:
        """Each layer's update for the tokens at these places, which still needs their context."""
        for update, inputs in self._updates:
            yield partial(update, *(each.index_select(0, places) for each in inputs))
