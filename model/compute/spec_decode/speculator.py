"""The runner's one view of speculation: ask each proposer, and choose the tokens to verify."""

import math
import time
from collections.abc import Callable, Collection, Sequence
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
        self._last_step_end = -math.inf

    def draft(
        self, requests: Sequence[DraftRequest], rows: int, most: int | None = None
    ) -> list[list[int]]:
        """The tokens to verify for each request, in a step that has `rows` rows without them."""
        if not requests or most == 0 or self._costs.needs_step_without_drafts:
            return [[] for _ in requests]
        for proposer in self._proposers:
            drafts = proposer.propose(requests, rows, self._costs)
            for request, draft in zip(requests, drafts, strict=True):
                # The caches must end where the reply does, so no draft includes a stop token.
                usable = list(takewhile(lambda each: each[0] not in self._stop_tokens, draft))
                request.best = max(request.best, usable, key=_expected_tokens)
        counts = self._costs.select([request.best for request in requests], rows, most=most).counts
        return [
            [token for token, _ in request.best[:count]]
            for request, count in zip(requests, counts, strict=True)
        ]

    def time_step(self, decodes: Collection[object] | None, rows: int) -> Callable[[], None]:
        """Begin to measure a step, and return the function to call at its end.

        The arguments are those of `StepCosts.observe`. A step that is launched while the last one
        runs counts from that one's end.
        """
        launched = self._clock()

        def end() -> None:
            began, self._last_step_end = max(launched, self._last_step_end), self._clock()
            self._costs.observe(decodes, rows, self._last_step_end - began)

        return end

    def drop_proposers(self) -> None:
        """For an executor that turns out to be unable to verify draft tokens."""
        self._proposers, self.num_hidden_states = (), 0

    def release(self, sequence: DraftSequence) -> None:
        for proposer in self._proposers:
            proposer.release(sequence)


def _expected_tokens(draft: Draft) -> float:
    return sum(probability for _, probability in draft)
