"""Sequences for proposers, and a proposer that knows the reply but errs where it is told to."""

from array import array

from tercet.model.compute.spec_decode.costs import StepCosts
from tercet.model.compute.spec_decode.proposer import (
    MAX_DRAFT_TOKENS,
    DraftRequest,
    DraftSequence,
)


def draft_sequence(prompt, salt=""):
    return DraftSequence(array("i", prompt), len(prompt), salt, lambda row, _: int(row.argmax()))


def drafted(proposer, sequence, most=MAX_DRAFT_TOKENS):
    (draft,) = proposer.propose([DraftRequest(sequence, most)], 1, StepCosts())
    return [token for token, _ in draft]


class KnowingProposer:
    """`texts` are whole sequences. A draft has a random length, and errs at a random place."""

    num_hidden_states = 0

    def __init__(self, texts, rng):
        self.texts, self._rng = texts, rng

    def propose(self, requests, rows, costs):
        return [self._draft(list(each.sequence.tokens), each.most) for each in requests]

    def release(self, sequence):
        pass

    def _draft(self, tokens, most):
        text = next((text for text in self.texts if text[: len(tokens)] == tokens), [])
        draft = text[len(tokens) :][: self._rng.randint(0, most)]
        if (wrong := self._rng.randint(0, len(draft))) < len(draft):
            draft[wrong] ^= 1
        return [(token, 1.0) for token in draft]
