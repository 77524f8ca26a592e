"""The record of one request's way through the server."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from tercet.model.text.prompt import Prompt
from tercet.wire.events import Completed, Event, Failed, Started
from tercet.wire.request import Json

Outcome = Completed | Failed  # a request's last event
_NO_OUTPUT = Started | Outcome


class Mark(Enum):
    """A point on a request's timeline. The values are public, in the console's JSON."""

    ARRIVED = "arrived"
    TOKENIZED = "tokenized"
    QUEUED = "queued"
    STARTED = "started"  # its first step was scheduled, or it was sent upstream
    FIRST_TOKEN = "first token"
    ABORTED = "aborted"
    RETIRED = "retired"  # the engine has sent its last event
    RELEASED = "released"  # the last of its KV was freed
    CLOSED = "closed"  # its reader left


# The values are public, in the console's JSON. It is the worker that was "restarted".
LossCause = Literal["evicted", "flushed", "restarted", "slow_disk"]


@dataclass(frozen=True, slots=True)
class Loss:
    """A prefix of a prompt that had been computed before, and why the cache didn't give it."""

    tokens: int
    cause: LossCause
    request_id: str | None = None  # of the request that it was evicted for


@dataclass(frozen=True, slots=True)
class Divergence:
    """Where a prompt diverged from the closest one in the prefix cache."""

    position: int  # tokens taken from the cache
    shared: int  # tokens in common, which are more where a model resumes only at snapshots
    cached: Sequence[int]  # the cached prompt's next tokens after the shared ones, if any
    loss: Loss | None = None
    on_disk: bool = False  # The closest prompt is only on disk, which has no tokens to compare.

    @property
    def computed_before(self) -> int:
        """How many of the prompt's tokens an unlimited cache is known to have had."""
        return max(self.shared, self.loss.tokens if self.loss else 0)


@dataclass(eq=False, slots=True)
class Trace:
    """What happened to one request. The actors write it; logs, metrics and the console read it."""

    marks: dict[Mark, float] = field(default_factory=dict)  # on trio's clock, in order
    prompts: tuple[Prompt, ...] = ()
    divergence: Divergence | None = None  # of the first prompt
    raw: defaultdict[int, list[str]] = field(default_factory=lambda: defaultdict(list))  # by choice
    events: list[Event] = field(default_factory=list)
    output_times: list[float] = field(default_factory=list)  # of each delivery, for TTFT and ITL
    generated_tokens: int = 0  # so far, by the local engine
    reply_tokens: list[int] = field(default_factory=list)  # of the first choice, once it has ended
    repairs: list[str] = field(default_factory=list)
    call_ids: Sequence[str] = ()  # as its dialect named them, in order of `CallOpened`
    seed: int | None = None
    upstream_request: Json | None = None
    upstream_reply: list[str] = field(default_factory=list)
    outcome: Outcome | None = None  # set when its reader leaves

    def mark(self, mark: Mark, now: float) -> None:
        self.marks.setdefault(mark, now)

    def record(self, events: Sequence[Event], now: float) -> None:
        self.events += events
        if not isinstance(events[0], _NO_OUTPUT):
            if not self.output_times:
                self.mark(Mark.FIRST_TOKEN, now)
            self.output_times.append(now)
        if isinstance(events[-1], Outcome):
            self.mark(Mark.RETIRED, now)
