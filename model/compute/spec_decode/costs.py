"""What a step costs as it gains rows, as measured, and so which draft tokens are worth verifying.

A step's time drifts with the context's length and the machine's load, so times are compared only
between consecutive decode steps of the same sequences. If those differ in their number of draft
tokens, the ratio of their times says what the extra rows cost. That is little in a dense model,
whose step is spent reading weights, and more in a mixture, where each row reads its own experts.
"""

import math
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import median_low

# The next tokens, each with the probability that it and all before it are accepted.
Draft = list[tuple[int, float]]

# Costs are relative to a step of one row. Rows 2, 3 to 4, 5 to 8 and so on form the tiers, and the
# rows of a tier each add the same cost. The last tier has no end.
_NUM_TIERS = 7
_PRIOR_ROW_COST = 1 / 7
_LEAST_ROW_COST = 0.02
_MOST_ROW_COST = 0.9  # A nearly certain token is always verified, so the measuring never stops.
_LEARNING_RATE = 0.15
_MOST_LOG_ERROR = 0.2  # A step that another process has delayed must not count for more.


@dataclass(frozen=True, slots=True)
class Selection:
    counts: list[int]  # how many tokens of each draft to verify
    seconds_per_token: float  # that the step is then expected to take


class StepCosts:
    def __init__(self) -> None:
        self.total_seconds = 0.0  # of all steps so far
        self._row_costs = [_PRIOR_ROW_COST] * _NUM_TIERS
        self._one_row_seconds = deque[float](maxlen=5)  # as each of the latest decode steps implies
        self._last: tuple[Hashable, int, float] | None = None

    def observe(self, decodes: Hashable | None, rows: int, seconds: float) -> None:
        """`decodes` names the step's sequences, and is None if any of them was in prefill."""
        self.total_seconds += seconds
        last, self._last = self._last, None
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

    def select(self, drafts: Sequence[Draft], rows: int, overhead: float = 0.0) -> Selection:
        """The likeliest draft tokens, as many as give the least time for each expected token.

        The step has `rows` rows without them, and making the drafts takes `overhead` seconds.
        """
        # The sort is stable and a draft's probabilities never rise, so its tokens stay in order.
        candidates = [(p, index) for index, draft in enumerate(drafts) for _, p in draft]
        candidates.sort(key=lambda candidate: -candidate[0])
        unit = self.seconds(1)
        tokens, seconds = float(rows), unit * self._cost(rows) + overhead
        least, num_chosen = seconds / tokens, 0
        for number, (probability, _) in enumerate(candidates, start=1):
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
        """One step of normalized least mean squares, on the tiers that lie between the two."""
        cost = self._cost(more)
        error = math.log(ratio * self._cost(fewer) / cost)
        error = cost * max(-_MOST_LOG_ERROR, min(error, _MOST_LOG_ERROR))
        added = [b - a for a, b in zip(_by_tier(fewer), _by_tier(more), strict=True)]
        # Noise grows with a step's time, so a few rows more in a large step count for little.
        rate = _LEARNING_RATE / (sum(n * n for n in added) + cost * cost)
        for tier, count in enumerate(added):
            learnt = self._row_costs[tier] + rate * error * count
            self._row_costs[tier] = max(_LEAST_ROW_COST, min(learnt, _MOST_ROW_COST))


def _tier(row: int) -> int:
    return min((row - 1).bit_length(), _NUM_TIERS) - 1


def _by_tier(rows: int) -> list[int]:
    """How many of a step's rows lie in each tier."""
    counts = [max(0, min(rows, 2 << tier) - (1 << tier)) for tier in range(_NUM_TIERS - 1)]
    return [*counts, rows - 1 - sum(counts)]
