"""Drafting by lookup: find the sequence's last tokens in some text, and draft what followed there.

Every sampled token is compared with what would have been drafted, whether or not it was. So a
lookup learns at no cost how often it is right for its sequence, and its drafts say so.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tercet.model.compute.spec_decode.costs import Draft, StepCosts
from tercet.model.compute.spec_decode.proposer import (
    MAX_DRAFT_TOKENS,
    AcceptanceRate,
    DraftRequest,
    DraftSequence,
)

# The lengths of n-gram that are tracked apart, each with its acceptance rate before any evidence.
_PRIOR = {2: 0.1, 4: 0.3, 8: 0.6, 16: 0.8}
NGRAM_LENGTHS = tuple(_PRIOR)
_WEIGHT = 10
_MIN_PROBABILITY = 0.05


class Match(NamedTuple):
    source: int  # where in the text the token lies that is expected next
    length: int  # how many tokens before it equal the sequence's latest ones


class Text(Protocol):
    """The text that one sequence's lookups search."""

    def find(self, end: int) -> Match | None:
        """An occurrence of the longest n-gram that ends the sequence's first `end` tokens."""

    def read(self, source: int, count: int) -> list[int]:
        """It gives fewer tokens where the text ends."""


class LookupProposer(ABC):
    """A `Proposer`, given the text to search."""

    num_hidden_states = 0

    def __init__(self) -> None:
        self._lookups: dict[DraftSequence, _Lookup] = {}

    def propose(self, requests: Sequence[DraftRequest], rows: int, costs: StepCosts) -> list[Draft]:
        for request in requests:
            if (sequence := request.sequence) not in self._lookups:
                self._lookups[sequence] = _Lookup(sequence, self._text_for(sequence))
        return [self._lookups[request.sequence].propose(request.most) for request in requests]

    def release(self, sequence: DraftSequence) -> None:
        self._lookups.pop(sequence, None)

    @abstractmethod
    def _text_for(self, sequence: DraftSequence) -> Text: ...


class _Lookup:
    """One sequence's place in a text, which it keeps for as long as the two agree."""

    def __init__(self, sequence: DraftSequence, text: Text) -> None:
        self._tokens, self._text = sequence.tokens, text
        self._rates = {n: AcceptanceRate(rate, _WEIGHT, _WEIGHT) for n, rate in _PRIOR.items()}
        self._num_seen = len(self._tokens)
        self._match = text.find(self._num_seen)

    def propose(self, most: int) -> Draft:
        self._follow()
        draft: Draft = []
        if self._match is None:
            return draft
        probability = 1.0
        for ahead, token in enumerate(self._text.read(self._match.source, most)):
            probability *= self._rate(self._match.length + ahead).value
            if probability < _MIN_PROBABILITY:
                break
            draft.append((token, probability))
        return draft

    def _follow(self) -> None:
        """Take in the new tokens. After steps that had no room for drafts, only the last few."""
        first = max(self._num_seen, len(self._tokens) - 2 * MAX_DRAFT_TOKENS)
        match = self._match if first == self._num_seen else None
        for position in range(first, len(self._tokens)):
            if match and (expected := self._text.read(match.source, 1)):
                was_right = expected[0] == self._tokens[position]
                self._rate(match.length).observe(was_right)
                if was_right:
                    match = Match(match.source + 1, match.length + 1)
                    continue
            match = self._text.find(position + 1)
        self._match, self._num_seen = match, len(self._tokens)

    def _rate(self, length: int) -> AcceptanceRate:
        """That of the longest of `NGRAM_LENGTHS`, which are powers of two, up to `length`."""
        return self._rates[min(1 << (length.bit_length() - 1), NGRAM_LENGTHS[-1])]
