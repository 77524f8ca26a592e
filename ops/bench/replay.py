"""`tercet bench --replay`: how many prompt tokens a server computes for recorded conversations.

A recording is a folder of `--console-capture`. Its requests are sent one at a time, in their order
of arrival, and each asks for a single token. So the replies that were recorded are new input to
every server alike, and what the model says doesn't matter.

The least possible is what an exact cache of unlimited size would compute. Servers don't show their
tokens, so it is worked out from the recorded text and this server's counts: a prompt shares as
large a part of an earlier one's tokens as it does of its characters.
"""

import json
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from os.path import commonprefix
from pathlib import Path

import msgspec

from tercet.ops.bench.client import BenchError, BenchServer
from tercet.ops.console.server.capture import read_capture
from tercet.ops.console.views import Record
from tercet.wire.request import Json

_LENGTH_FIELDS = {  # by route
    "chat/completions": "max_tokens",
    "responses": "max_output_tokens",
    "messages": "max_tokens",
}
_LEFT_OUT = ("stream_options", "max_completion_tokens", "background", "type", "generate")


@dataclass(frozen=True, slots=True)
class RecordedRequest:
    route: str  # after /v1/
    body: Json
    prompt: str  # as the server that recorded it rendered it


class ReplayResult(msgspec.Struct, frozen=True):
    url: str
    requests: int
    prompt_tokens: int
    computed_tokens: int
    least_tokens: int

    def __str__(self) -> str:
        return (
            f"{self.url}: computed {self.computed_tokens:,} of {self.prompt_tokens:,} prompt "
            f"tokens in {self.requests:,} requests, {self.computed_tokens / self.least_tokens:.2f} "
            f"times the least possible, {self.least_tokens:,}"
        )


def read_recording(folder: Path) -> tuple[list[RecordedRequest], int]:
    """Return the requests that can be sent again, and how many others there are."""
    records = sorted(read_capture(folder), key=lambda record: record.request.time)
    requests = [request for record in records if (request := _replayable(record))]
    if not requests:
        raise BenchError(
            f"{folder} has no conversation to replay. Record some with "
            "`tercet serve --console-capture FOLDER`."
        )
    return requests, len(records) - len(requests)


async def replay(server: BenchServer, requests: Sequence[RecordedRequest]) -> ReplayResult:
    lengths, cached = [], 0
    for request in requests:
        body = {name: value for name, value in request.body.items() if name not in _LEFT_OUT}
        body |= {"model": server.model, "stream": False, _LENGTH_FIELDS[request.route]: 1}
        # Messages refuses a thinking budget that is not less than `max_tokens`.
        if request.route == "messages" and (body.get("thinking") or {}).get("budget_tokens"):
            body["thinking"] = {"type": "adaptive"}
        if request.route == "responses" and isinstance(body.get("input"), list):
            body["input"] = list(map(_with_reasoning_text, body["input"]))
        prompt_tokens, cached_tokens = await server.prompt_usage(request.route, body)
        lengths.append(prompt_tokens)
        cached += cached_tokens
    least = least_possible([request.prompt for request in requests], lengths)
    return ReplayResult(server.url, len(requests), sum(lengths), sum(lengths) - cached, least)


def least_possible(prompts: Sequence[str], lengths: Sequence[int]) -> int:
    """`lengths` are the prompts' numbers of tokens. The last token of each is always computed."""
    earlier: list[tuple[str, int]] = []  # sorted, so that the closest is a neighbour
    total = 0
    for prompt, length in zip(prompts, lengths, strict=True):
        place = bisect_left(earlier, prompt, key=itemgetter(0))
        shared = (
            its_length * len(commonprefix([other, prompt])) // len(other)  # noqa: RUF071
            for other, its_length in earlier[max(0, place - 1) : place + 1]
        )
        total += max(1, length - max(shared, default=0))
        insort(earlier, (prompt, length))
    return total


def _with_reasoning_text(item: Json) -> Json:
    """Codex sends reasoning back as a summary, and llama-server refuses it without `content`."""
    if item.get("type") != "reasoning" or item.get("content"):
        return item
    text = "\n\n".join(part["text"] for part in item.get("summary") or ())
    return {**item, "content": [{"type": "reasoning_text", "text": text}]}


def _replayable(record: Record) -> RecordedRequest | None:
    route, detail = record.request.path.removeprefix("/v1/"), record.detail
    if route not in _LENGTH_FIELDS or detail.body is None or len(detail.prompts) != 1:
        return None
    body = json.loads(detail.body)
    # Another server doesn't have the responses that this one stored.
    if detail.clipped or body.get("previous_response_id"):
        return None
    return RecordedRequest(route, body, detail.prompts[0])
