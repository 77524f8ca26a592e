"""The runner's one view of speculation: ask each proposer, and choose the tokens to verify."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile

from tercet.model.compute.spec_decode.costs import Draft, StepCosts
from tercet.model.compute.spec_decode.proposer import DraftRequest, DraftSequence, Proposer


class Speculator:
    """`proposers` have the cheapest first, so a costly one runs only where it can do better."""

    def __init__(
        self,
        proposers: Sequence[Proposer] = (),
        stop_tokens: Collection[int] = (),
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.num_hidden_states = max((each.num_hidden_states for each in proposers), default=0)
        self._proposers = proposers
        self._stop_tokens = stop_tokens
        self._clock = clock
        self._costs = StepCosts()

    def draft(self, requests: Sequence[DraftRequest], rows: int) -> list[list[int]]:
        """The tokens to verify for each request, in a step that has `rows` rows without them."""
        if not requests or self._costs.needs_step_without_drafts:
            return [[] for _ in requests]
        for proposer in self._proposers:
            drafts = proposer.propose(requests, rows, self._costs)
            for request, draft in zip(requests, drafts, strict=True):
                # The caches must end where the reply does, so no draft includes a stop token.
                usable = list(takewhile(lambda each: each[0] not in self._stop_tokens, draft))
                request.best = max(request.best, usable, key=_expected_tokens)
        counts = self._costs.select([request.best for request in requests], rows).counts
        return [
            [token for token, _ in request.best[:count]]
            for request, count in zip(requests, counts, strict=True)
        ]

    @contextmanager
    def timing(self, decodes: Collection[object] | None, rows: int) -> Iterator[None]:
        """Measure the step that runs within. The arguments are those of `StepCosts.observe`."""
        began = self._clock()
        yield
        self._costs.observe(decodes, rows, self._clock() - began)

    def release(self, sequence: DraftSequence) -> None:
        for proposer in self._proposers:
            proposer.release(sequence)


def _expected_tokens(draft: Draft) -> float:
    return sum(probability for _, probability in draft)
