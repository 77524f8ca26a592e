"""Chunked prefill: how many tokens a step may have, and which sequences get them.

Every decode gets its one token first, and prefills share the rest. A step can't be interrupted, so
its length bounds the inter-token latency of running streams, adds to a new request's time to first
token (TTFT), and is how long an aborted request holds its KV. The token budget is therefore set in
time, from the measured rate.

A mixture of experts needs far more tokens in a step before reading its weights stops being the
greater cost. So while no stream is waiting for its next token, its prefill takes longer steps.
"""

import itertools
from collections.abc import Iterable

from tercet.actors.engine.scheduler.sequence import Sequence
from tercet.actors.job import Priority

_Demand = tuple[Sequence, int]  # a sequence, and a number of its tokens

STEP_SECONDS = 0.4
LONG_STEP_SECONDS = 4.0  # the longest that a new request should wait for a mixture's step
# With fewer tokens than this, reading the weights once a step costs more than the matmuls do.
MIN_CHUNK = 32
# Within a priority, API keys take turns and short prefills go first. So that a long one can't
# starve, the oldest goes first on one step in this many.
_OLDEST_FIRST_EVERY = 4


class StepBudget:
    def __init__(self, max_tokens: int, chunks_prompts: bool, efficient_tokens: int) -> None:
        self._chunks_prompts = chunks_prompts
        self._efficient_tokens = efficient_tokens
        self.max_tokens = max_tokens
        self.seconds_per_token = STEP_SECONDS / (2 * MIN_CHUNK)
        self._steps_oldest_waited = 0
        self._turns = itertools.count(1)
        self._last_turn: dict[str, int] = {}  # by API key

    @property
    def tokens(self) -> int:
        in_time = int(STEP_SECONDS / self.seconds_per_token)
        return min(max(in_time, MIN_CHUNK), self.max_tokens)

    @property
    def _long_step_tokens(self) -> int:
        in_time = int(LONG_STEP_SECONDS / self.seconds_per_token)
        return max(self.tokens, min(in_time, self._efficient_tokens, self.max_tokens))

    def observe(self, tokens: int, seconds: float) -> None:
        # A small step's time is mostly overhead, and says little about a large one's.
        if tokens >= MIN_CHUNK and seconds > 0:
            self.seconds_per_token = (self.seconds_per_token + seconds / tokens) / 2

    def divide(self, running: Iterable[Sequence], now: float) -> list[_Demand]:
        """Spend one step's tokens. `running` is in order of admission."""
        demands = [(s, num_tokens) for s in running if (num_tokens := s.num_new_tokens)]
        if has_foreground_prefill := any(_is_foreground_prefill(*demand) for demand in demands):
            # Background work then adds no more to TTFT than the step that was already running.
            demands = [
                (s, n) for s, n in demands if s.effective_priority(now) < Priority.BACKGROUND
            ]
        decodes = [demand for demand in demands if demand[1] == 1]
        prefills = [demand for demand in demands if demand[1] > 1]
        scheduled = decodes[: self.max_tokens]
        budget = self._long_step_tokens if has_foreground_prefill and not decodes else self.tokens
        # Prefills get `MIN_CHUNK` tokens however many decodes there are, if the worker has room.
        left = min(max(budget - len(scheduled), MIN_CHUNK), self.max_tokens - len(scheduled))
        has_first_token = False
        for sequence, num_tokens in self._order_prefills(prefills, now):
            if num_tokens > left and not self._chunks_prompts:
                if len(scheduled) > len(decodes):
                    break
                left = num_tokens  # A prompt that is longer than a step gets one to itself.
            # Filling a step that has a short prompt with part of a long one would add to its TTFT.
            if left == 0 or (has_first_token and num_tokens > left):
                break
            has_first_token |= num_tokens <= left and not sequence.known_to_worker
            scheduled.append((sequence, min(num_tokens, left)))
            left -= min(num_tokens, left)
            self._last_turn[sequence.job.caller.owner] = next(self._turns)
        return scheduled

    def _order_prefills(self, prefills: list[_Demand], now: float) -> list[_Demand]:
        if len(prefills) < 2:
            return prefills
        best = min(sequence.effective_priority(now) for sequence, _ in prefills)
        oldest = next(demand for demand in prefills if demand[0].effective_priority(now) == best)

        def sort_key(demand: _Demand) -> tuple[int, int, int]:
            sequence, num_tokens = demand
            last_turn = self._last_turn.get(sequence.job.caller.owner, 0)
            return sequence.effective_priority(now), last_turn, num_tokens

        order = sorted(prefills, key=sort_key)
        self._steps_oldest_waited = 0 if order[0] is oldest else self._steps_oldest_waited + 1
        if self._steps_oldest_waited < _OLDEST_FIRST_EVERY:
            return order
        self._steps_oldest_waited = 0
        return [oldest, *(demand for demand in order if demand is not oldest)]


def _is_foreground_prefill(sequence: Sequence, num_tokens: int) -> bool:
    is_prefill = num_tokens > 1 or not sequence.known_to_worker
    return is_prefill and sequence.job.caller.priority < Priority.BACKGROUND
