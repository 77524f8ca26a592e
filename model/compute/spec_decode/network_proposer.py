"""When a draft model or an MTP head should run, and for how many tokens.

Unlike a lookup, a network takes time whether or not it is right. So each step starts with a
forecast, from the measured acceptance rates and the measured times of the network and the model.
The network runs only if that beats the drafts that the step has already. It stops as soon as its
own confidence says that one more token would not repay one more pass.

While the forecast says no, a small share of the time goes on probes. A probe drafts one token,
which is not verified but only compared with the next real one, so the forecast can change again.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median_low

from tercet.model.compute.spec_decode.costs import Draft, StepCosts
from tercet.model.compute.spec_decode.draft_runner import (
    MAX_CATCH_UP_TOKENS,
    DraftRunner,
    DraftToken,
)
from tercet.model.compute.spec_decode.proposer import (
    MAX_DRAFT_TOKENS,
    AcceptanceRate,
    DraftRequest,
    DraftSequence,
)

_PROBE_SHARE = 0.01  # of the model's time
_LEAST_SAVING = 0.05  # of a step's time for each token; a smaller forecast may be only noise
_PRIOR_ACCEPTANCE = 0.6
_PRIOR_REPLY_TOKENS = 128
_CONFIDENCE_BUCKETS = 5
_SMALL_PASS = MAX_DRAFT_TOKENS + 1  # Up to this many tokens, a pass takes about as long as one.


@dataclass(slots=True)
class _Record:
    """Of one sequence."""

    acceptance: AcceptanceRate
    position: int = 0  # of the first token of `unjudged`
    unjudged: list[DraftToken] = field(default_factory=list)


class _Seconds:
    """The median of the latest times. The first are slow, as the weights' pages are faulted in."""

    def __init__(self) -> None:
        self._latest = deque([0.0, 0.0], maxlen=9)
        self.value = 0.0

    def observe(self, seconds: float) -> None:
        self._latest.append(seconds)
        self.value = median_low(self._latest)


class NetworkProposer:
    def __init__(self, runner: DraftRunner, clock: Callable[[], float] = time.perf_counter) -> None:
        self.num_hidden_states = runner.num_hidden_states
        self._runner, self._clock = runner, clock
        self._records: dict[DraftSequence, _Record] = {}
        self._acceptance = AcceptanceRate(_PRIOR_ACCEPTANCE, 4, 50)  # A sequence starts from this.
        self._by_confidence = {
            (is_greedy, bucket): AcceptanceRate((bucket + 0.5) / _CONFIDENCE_BUCKETS, 4, 50)
            for is_greedy in (False, True)
            for bucket in range(_CONFIDENCE_BUCKETS)
        }
        self._pass_seconds, self._catch_up_token_seconds = _Seconds(), _Seconds()
        self._reply_tokens = float(_PRIOR_REPLY_TOKENS)  # a running mean
        self._next_probe = 0.0  # the `StepCosts.total_seconds` from which time is saved up for it

    def propose(self, requests: Sequence[DraftRequest], rows: int, costs: StepCosts) -> list[Draft]:
        backlogs = {}
        for request in requests:
            acceptance = self._judge(request.sequence).acceptance.value
            may_do_better = not request.best or request.best[0][1] < acceptance
            if may_do_better and (backlog := self._runner.admit(request.sequence)):
                backlogs[request.sequence] = backlog
        if not backlogs:
            return [[] for _ in requests]
        without = costs.select([request.best for request in requests], rows).seconds_per_token
        forecast = self._forecast(requests, backlogs, rows, costs)
        saving = (without - forecast) * rows / len(backlogs)  # for each token of each sequence
        chosen = {s: n for s, n in backlogs.items() if self._is_worth_catching_up(s, n, saving)}
        if forecast > (1 - _LEAST_SAVING) * without or not chosen:
            self._probe(backlogs, costs)
            return [[] for _ in requests]
        self._next_probe = costs.total_seconds
        limits = {request.sequence: request.most for request in requests}
        row_seconds = (costs.seconds(rows + _SMALL_PASS) - costs.seconds(rows)) / _SMALL_PASS
        drafts = self._draft(chosen, limits, forecast, row_seconds)
        return [drafts.get(request.sequence, []) for request in requests]

    def release(self, sequence: DraftSequence) -> None:
        self._runner.release(sequence)
        if self._records.pop(sequence, None):
            self._reply_tokens += (_num_generated(sequence) - self._reply_tokens) / 4

    def _judge(self, sequence: DraftSequence) -> _Record:
        """Compare its last draft with the real tokens, whether or not the draft was verified."""
        if (record := self._records.get(sequence)) is None:
            rate = AcceptanceRate(self._acceptance.value, min(self._acceptance.weight, 10), 25)
            record = self._records[sequence] = _Record(rate)
        real = sequence.tokens[record.position : record.position + len(record.unjudged)]
        for drafted, token in zip(record.unjudged, real, strict=False):
            for rate in (record.acceptance, self._acceptance, self._calibrated(sequence, drafted)):
                rate.observe(drafted.token == token)
            if drafted.token != token:
                break
        record.position, record.unjudged = len(sequence.tokens), []
        return record

    def _calibrated(self, sequence: DraftSequence, drafted: DraftToken) -> AcceptanceRate:
        bucket = min(int(drafted.confidence * _CONFIDENCE_BUCKETS), _CONFIDENCE_BUCKETS - 1)
        return self._by_confidence[sequence.is_greedy, bucket]

    def _forecast(
        self,
        requests: Sequence[DraftRequest],
        backlogs: dict[DraftSequence, int],
        rows: int,
        costs: StepCosts,
    ) -> float:
        """The step's seconds for each token if these sequences drafted, at the best length."""
        others = [request.best for request in requests if request.sequence not in backlogs]
        rates = [self._records[sequence].acceptance.value for sequence in backlogs]
        least = float("inf")
        for length in range(1, MAX_DRAFT_TOKENS + 1):
            drafts = [[(0, rate ** (n + 1)) for n in range(length)] for rate in rates]
            overhead = length * self._pass_seconds.value
            if (
                seconds := costs.select(others + drafts, rows, overhead).seconds_per_token
            ) >= least:
                break
            least = seconds
        return least

    def _is_worth_catching_up(self, sequence: DraftSequence, backlog: int, saving: float) -> bool:
        """A reply is taken to go on for as long as it has so far, or as long as most do."""
        tokens_left = max(_num_generated(sequence), self._reply_tokens)
        return backlog * self._catch_up_token_seconds.value < saving * tokens_left

    def _probe(self, backlogs: dict[DraftSequence, int], costs: StepCosts) -> None:
        sequence = min(backlogs, key=backlogs.__getitem__)
        seconds = self._pass_seconds.value + backlogs[sequence] * self._catch_up_token_seconds.value
        if seconds <= _PROBE_SHARE * (costs.total_seconds - self._next_probe):
            began = self._clock()
            for drafted in self._begin({sequence: backlogs[sequence]}).values():
                self._records[sequence].unjudged.append(drafted)
            self._next_probe += (self._clock() - began) / _PROBE_SHARE

    def _begin(self, backlogs: dict[DraftSequence, int]) -> dict[DraftSequence, DraftToken]:
        began = self._clock()
        drafted = self._runner.begin(list(backlogs))
        seconds, tokens = self._clock() - began, min(sum(backlogs.values()), MAX_CATCH_UP_TOKENS)
        if tokens <= _SMALL_PASS:
            self._pass_seconds.observe(seconds)
        else:
            self._catch_up_token_seconds.observe(
                max(0, seconds - self._pass_seconds.value) / tokens
            )
        return drafted

    def _draft(
        self,
        backlogs: dict[DraftSequence, int],
        limits: dict[DraftSequence, int],
        token_seconds: float,
        row_seconds: float,
    ) -> dict[DraftSequence, Draft]:
        """A token that is accepted saves `token_seconds`, and any that is verified costs a row."""
        drafts: dict[DraftSequence, Draft] = {sequence: [] for sequence in backlogs}
        latest = self._begin(backlogs)
        while True:
            savings = {}
            for sequence, drafted in latest.items():
                record, draft = self._records[sequence], drafts[sequence]
                probability = self._calibrated(sequence, drafted).value
                probability *= draft[-1][1] if draft else 1
                draft.append((drafted.token, probability))
                record.unjudged.append(drafted)
                saving = probability * record.acceptance.value * token_seconds - row_seconds
                if saving > 0 and len(draft) < limits[sequence]:
                    savings[sequence] = saving
            if sum(savings.values()) <= self._pass_seconds.value:
                return drafts
            began = self._clock()
            latest = self._runner.extend(list(savings))
            self._pass_seconds.observe(self._clock() - began)


def _num_generated(sequence: DraftSequence) -> int:
    return len(sequence.tokens) - sequence.prompt_length
