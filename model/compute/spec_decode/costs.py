"""What a step costs as it gains rows, as measured, and so which draft tokens are worth verifying.

A step's time drifts with the context's length and the machine's load, so times are compared only
between consecutive decode steps of the same sequences. If those differ in their number of draft
tokens, the ratio of their times says what the extra rows cost. That is little in a dense model,
whose step is spent reading weights, and more in a mixture, where each row reads its own experts.

The ratios are noisy, and most numbers of rows are never seen. So they feed a Kalman filter, whose
prior says that one row costs about as much as another.
"""

import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np

# The next tokens, each with the probability that it and all before it are accepted.
Draft = list[tuple[int, float]]

# Costs are relative to a step of one row. Rows 2, 3 to 4, 5 to 8 and so on form the tiers, and the
# rows of a tier each add the same cost. The last tier has no end.
_NUM_TIERS = 7
_PRIOR_ROW_COST = 1 / 7
_PRIOR_COVARIANCE = 0.2**2 + 0.08**2 * np.eye(_NUM_TIERS)
_LEAST_ROW_COST = 0.02
_MOST_ROW_COST = 0.9  # A nearly certain token is always verified, so the measuring never stops.
_NOISE = 0.15  # in the logarithm of two steps' ratio
_FORGETTING = 0.002  # with each ratio, since a row's cost changes with the context's length
# Drafts that seem to pay would otherwise never be compared with none.
_MOST_STEPS_WITH_DRAFTS = 48


@dataclass(frozen=True, slots=True)
class Selection:
    counts: list[int]  # how many tokens of each draft to verify
    seconds_per_token: float  # that the step is then expected to take


class StepCosts:
    def __init__(self) -> None:
        self.total_seconds = 0.0  # of all steps so far
        self._row_costs = [_PRIOR_ROW_COST] * _NUM_TIERS
        self._covariance = _PRIOR_COVARIANCE.copy()
        self._steps_with_drafts = 0  # in a row
        self._one_row_seconds = deque[float](maxlen=5)  # as each of the latest decode steps implies
        self._last: tuple[Collection[object], int, float] | None = None

    @property
    def needs_step_without_drafts(self) -> bool:
        return self._steps_with_drafts >= _MOST_STEPS_WITH_DRAFTS

    def observe(self, decodes: Collection[object] | None, rows: int, seconds: float) -> None:
        """`decodes` names the step's sequences, and is None if any of them was in prefill."""
        self.total_seconds += seconds
        last, self._last = self._last, None
        has_drafts = decodes is not None and rows > len(decodes)
        self._steps_with_drafts = self._steps_with_drafts + 1 if has_drafts else 0
        if decodes is None or seconds <= 0:
            return
        if last and last[0] == decodes and last[1] != rows:
            fewer, more = sorted([last[1:], (rows, seconds)])
            self._learn(fewer[0], more[0], more[1] / fewer[1])
        self._last = decodes, rows, seconds
        self._one_row_seconds.append(seconds / self._cost(rows))

    def seconds(self, rows: int) -> float:
        """How long a step of this many rows should take. It is a guess until one has run."""
        return self._cost(rows) * median_low(self._one_row_seconds or [1.0])

    def select(
        self, drafts: Sequence[Draft], rows: int, overhead: float = 0.0, most: int | None = None
    ) -> Selection:
        """The likeliest draft tokens, as many as give the least time for each expected token.

        The step has `rows` rows without them, and making the drafts takes `overhead` seconds.
        """
        # The sort is stable and a draft's probabilities never rise, so its tokens stay in order.
        candidates = [(p, index) for index, draft in enumerate(drafts) for _, p in draft]
        candidates.sort(key=lambda candidate: -candidate[0])
        unit = self.seconds(1)
        tokens, seconds = float(rows), unit * self._cost(rows) + overhead
        least, num_chosen = seconds / tokens, 0
        for number, (probability, _) in enumerate(candidates[:most], start=1):
            tokens += probability
            seconds += unit * self._row_costs[_tier(rows + number)]
            if seconds / tokens < least:
                least, num_chosen = seconds / tokens, number
        counts = [0] * len(drafts)
        for _, index in candidates[:num_chosen]:
            counts[index] += 1
        return Selection(counts, least)

    def _cost(self, rows: int) -> float:
        return 1 + sum(n * cost for n, cost in zip(_by_tier(rows), self._row_costs, strict=True))

    def _learn(self, fewer: int, more: int, ratio: float) -> None:
        low, high = self._cost(fewer), self._cost(more)
        # How the logarithm of the expected ratio changes with each tier's cost.
        slopes = np.array(_by_tier(more)) / high - np.array(_by_tier(fewer)) / low
        spread = self._covariance @ slopes
        variance = slopes @ spread + _NOISE**2
        limit = 2 * math.sqrt(variance)  # A step that another process delayed counts for no more.
        error = max(-limit, min(math.log(ratio * low / high), limit))
        learnt = self._row_costs + spread * (error / variance)
        self._row_costs = learnt.clip(_LEAST_ROW_COST, _MOST_ROW_COST).tolist()
        self._covariance -= np.outer(spread, spread) / variance
        self._covariance += _FORGETTING * (_PRIOR_COVARIANCE - self._covariance)


def _tier(row: int) -> int:
    return min((row - 1).bit_length(), _NUM_TIERS) - 1


def _by_tier(rows: int) -> list[int]:
    """How many of a step's rows lie in each tier."""
    counts = [max(0, min(rows, 2 << tier) - (1 << tier)) for tier in range(_NUM_TIERS - 1)]
    return [*counts, rows - 1 - sum(counts)]
