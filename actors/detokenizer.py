"""The detokenizer's loop: each step's tokens become events in their jobs' own channels."""

import logging
from dataclasses import dataclass

import trio

from actors.channel import Channel
from actors.job import Job
from actors.messages import Accepted, Generated, Retired, Update
from actors.reply import Reply
from model.text.text_model import TextModel
from wire.errors import InternalError
from wire.events import Event, Failed

logger = logging.getLogger("tercet.detokenizer")


@dataclass(frozen=True, slots=True)
class DetokenizerStatistics:
    replies: int
    tokens: int


class DetokenizerActor:
    def __init__(self, text: TextModel, inbox: Channel[list[Update]]) -> None:
        self._text = text
        self._inbox = inbox
        self._replies: dict[Job, Reply] = {}
        self._tokens = 0

    async def run(self) -> None:
        async for updates in self._inbox:
            now = trio.current_time()
            for update in updates:
                job = update.submission.job if isinstance(update, Accepted) else update.job
                try:
                    events = self._translate(job, update, now)
                except Exception:
                    logger.exception("%s failed in the detokenizer", job.id)
                    self._replies.pop(job, None)
                    job.abort(InternalError())
                    events = [Failed(InternalError())] if isinstance(update, Retired) else []
                job.deliver(events)

    def statistics(self) -> DetokenizerStatistics:
        return DetokenizerStatistics(len(self._replies), self._tokens)

    def _translate(self, job: Job, update: Update, now: float) -> list[Event]:
        match update, self._replies.get(job):
            case Generated(chunks=chunks), Reply() as reply:
                tokens = sum(len(chunk.tokens) for chunk in chunks)
                self._tokens += tokens
                job.trace.generated_tokens += tokens
                return reply.feed(chunks, now)
            case Accepted(submission=submission, warm_tokens=warm_tokens), _:
                self._replies[job] = Reply(submission, self._text)
                return self._replies[job].start(warm_tokens)
            case Retired() as retired, Reply() as reply:
                del self._replies[job]
                job.trace.repairs = reply.repairs
                return [reply.end(retired, now)]
            case Retired(error=error), None:  # it was never accepted, or its reply has failed
                return [Failed(error or InternalError())]
            case _:
                return []
