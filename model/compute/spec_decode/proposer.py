"""`Proposer`, the interface of a source of draft tokens, and what a proposer is given.

The runner computes a sequence's draft tokens in the same forward pass as its last real token. It
accepts each only if it is the very token that the sampler then draws. A draw depends on the seed
and the position alone, so speculative decoding changes no reply, whatever the proposer.
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tercet.model.compute.spec_decode.costs import Draft, StepCosts

MAX_DRAFT_TOKENS = 15


class RecentHiddenStates:
    """The model's last hidden states for a run of one sequence's positions, in a ring buffer."""

    def __init__(self) -> None:
        self.start = self.end = 0
        self._ring = torch.empty(0, 0)

    def append(self, position: int, rows: Tensor, capacity: int) -> None:
        """`rows` begin at `position`. If that leaves a gap, the earlier ones are forgotten."""
        if not len(self._ring):
            self._ring = rows.new_empty(capacity, rows.shape[1])
        first = self.start if position == self.end else position
        self.end = position + len(rows)
        self.start = max(first, self.end - capacity)
        kept = rows[-capacity:]
        self._ring[torch.arange(self.end - len(kept), self.end) % capacity] = kept

    def between(self, start: int, end: int) -> Tensor:
        assert self.start <= start <= end <= self.end
        return self._ring[torch.arange(start, end) % len(self._ring)]


@dataclass(eq=False, slots=True)
class DraftSequence:
    """What proposers know of a sequence. They keep their own records of it by its identity."""

    tokens: "array[int]"  # the sequence's own array, which only ever grows
    prompt_length: int
    cache_salt: str  # What a proposer keeps of one sequence may serve only those with its salt.
    # The token that the sequence's sampler would draw from these logits, at this position.
    draw: Callable[[NDArray[np.float32], int], int]
    is_greedy: bool = True
    hidden: RecentHiddenStates = field(default_factory=RecentHiddenStates)


@dataclass(slots=True)
class DraftRequest:
    sequence: DraftSequence
    most: int  # tokens, at least 1
    best: Draft = field(default_factory=list)  # of the proposers that have been asked already


class Proposer(Protocol):
    """One source of draft tokens, for all of a worker's sequences."""

    @property
    def num_hidden_states(self) -> int:
        """How many of each sequence's latest hidden states it reads."""

    def propose(self, requests: Sequence[DraftRequest], rows: int, costs: StepCosts) -> list[Draft]:
        """A draft for each request, in a step that has `rows` rows without them.

        A proposer learns how good its earlier drafts were from the tokens that each sequence has
        gained since. One that takes time to run judges by `costs` whether that would pay.
        """

    def release(self, sequence: DraftSequence) -> None:
        """The sequence has finished or was preempted. It may never have been in a request."""


@dataclass(slots=True)
class AcceptanceRate:
    """A running mean of whether draft tokens were right, in which old outcomes fade."""

    value: float
    weight: int  # how many outcomes `value` counts for
    most_weight: int

    def observe(self, was_right: bool) -> None:
        self.weight = min(self.weight + 1, self.most_weight)
        self.value += (was_right - self.value) / self.weight
