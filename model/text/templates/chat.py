"""Normalizes a client's conversation into the `Chat` that renderers take.

Invariants of a `Chat`:

- Every turn is plain text, with a mark where an image stood, and special tokens are escaped.
- A turn with calls is followed at once by one result for each call, in the calls' order, and there
  are no other results. Most templates link a result to its call by position alone.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from itertools import groupby
from typing import Protocol

from tercet.model.text.images.marks import mark
from tercet.model.text.picture import Picture
from tercet.model.text.tokenizer.escaping import SpecialTokenEscaper
from tercet.wire.documents import notice
from tercet.wire.embedded_json import parse_embedded
from tercet.wire.errors import InvalidRequest, Unsupported
from tercet.wire.request import Conversation, Effort, Image, Json, Message, OutputFormat, Role, Tool

_NO_RESULT = "[This call gave no result.]"
_THINK, _THINK_END = "<think>", "</think>"  # Clients write these, whatever the model's tags are.
_RESERVED_ARGUMENTS = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True, slots=True)
class PastCall:
    """A tool call in the history, with its arguments decoded."""

    id: str
    name: str
    arguments: Json


@dataclass(frozen=True, slots=True)
class Turn:
    role: Role
    text: str = ""
    reasoning: str = ""
    calls: tuple[PastCall, ...] = ()
    call_id: str | None = None


def today() -> date:
    """In UTC, so that replicas render the same prompt wherever they run."""
    return datetime.now(UTC).date()


@dataclass(frozen=True, slots=True)
class Chat:
    turns: tuple[Turn, ...]
    tools: tuple[Json, ...] = ()  # each has a name, a description and parameters
    thinking: bool | None = None
    effort: Effort | None = None
    keep_reasoning: bool = False
    continues: bool = False  # the reply extends the last turn, which has no calls
    arguments: Json = field(default_factory=dict)  # the client's `chat_template_kwargs`
    output_format: OutputFormat | None = None
    pictures: tuple[Picture, ...] = ()  # a mark in a turn's text is an index into these
    day: date = field(default_factory=today)  # read once, for all renderings of one prompt


@dataclass(frozen=True, slots=True)
class RenderedPrompt:
    """A `Prompt` before it is tokenized, so its offsets count characters."""

    text: str
    system_end: int
    suffix_start: int
    starts_in_reasoning: bool
    may_reason: bool
    user_start: int = 0


def find_user_start(chat: Chat, rendered: RenderedPrompt) -> int:
    """Where the text of the user's latest message begins, or 0 if the template has changed it."""
    end = rendered.suffix_start
    for turn in reversed(chat.turns):
        text = turn.text.strip()
        if turn.role == "user":
            return max(0, rendered.text.rfind(text, 0, max(0, end))) if text else 0
        end -= len(text)  # A later turn may quote a short message.
    return 0


class Renderer(Protocol):
    @property
    def description(self) -> str: ...

    def render(self, chat: Chat) -> RenderedPrompt: ...


def normalize(conversation: Conversation, escaper: SpecialTokenEscaper) -> Chat:
    if not conversation.messages:
        raise InvalidRequest("The conversation has no messages.", param="messages")
    for name in _RESERVED_ARGUMENTS:
        if name in conversation.template_arguments:
            raise InvalidRequest(
                f"The template argument {name!r} is the server's to set.",
                param="chat_template_kwargs",
            )
    conversation = _with_think_blocks_as_reasoning(conversation)
    pictures: list[Picture] = []
    turns = [_turn(message, escaper, pictures) for message in conversation.messages]
    continues = conversation.continue_last and _can_continue(turns[-1])
    if conversation.continue_last and not continues:
        turns.pop()
    if conversation.thinking.keep_history is False:
        turns = _without_earlier_reasoning(turns)
    effort = conversation.thinking.effort
    return Chat(
        turns=tuple(_with_results_in_place(turns)),
        tools=tuple(_function(tool, escaper) for tool in conversation.tools if not tool.deferred),
        thinking=_wants_thinking(conversation),
        effort=None if effort == "none" else effort,
        keep_reasoning=bool(conversation.thinking.keep_history),
        continues=continues,
        arguments=escaper.hide_within(conversation.template_arguments),
        pictures=tuple(pictures),
    )


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def shared_length(first: str, second: str) -> int:
    """The length of two texts' common prefix."""
    ends = range(1, len(first) + 1)
    return bisect_left(ends, True, key=lambda end: not second.startswith(first[:end]))


def _with_think_blocks_as_reasoning(conversation: Conversation) -> Conversation:
    """Some clients keep a turn's reasoning as a think block at the start of its text.

    Templates look for that block themselves, but would miss it once its tags have been escaped.
    A message that the reply continues is left as it is.
    """

    def split(message: Message) -> Message:
        first = message.content[0] if message.role == "assistant" and message.content else None
        if not (
            isinstance(first, str) and first.lstrip().startswith(_THINK) and _THINK_END in first
        ):
            return message
        thought, _, text = first.lstrip().removeprefix(_THINK).partition(_THINK_END)
        content = (text.lstrip("\n"), *message.content[1:])
        return replace(message, content=content, reasoning=message.reasoning or thought.strip("\n"))

    messages = conversation.messages
    finished = len(messages) - conversation.continue_last
    return replace(conversation, messages=(*map(split, messages[:finished]), *messages[finished:]))


def _turn(message: Message, escaper: SpecialTokenEscaper, pictures: list[Picture]) -> Turn:
    calls = (
        PastCall(
            escaper.hide(call.id), escaper.hide(call.name), _arguments(call.arguments, escaper)
        )
        for call in message.calls
    )
    return Turn(
        message.role,
        _text(message, escaper, pictures),
        escaper.hide(message.reasoning),
        tuple(calls),
        message.call_id and escaper.hide(message.call_id),
    )


def _text(message: Message, escaper: SpecialTokenEscaper, pictures: list[Picture]) -> str:
    """Adds the message's pictures to `pictures`. As in transformers, nothing stands around one."""
    text = ""
    parts = (_shown(part, message.role) for part in message.content)
    for are_texts, run in groupby(parts, lambda part: isinstance(part, str)):
        if are_texts:
            text += escaper.hide(paragraphs(*map(str, run)))
            continue
        for picture in run:
            assert isinstance(picture, Picture)
            text += mark(len(pictures))
            pictures.append(picture)
    return text


def _shown(part: str | Image, role: Role) -> str | Picture:
    if isinstance(part, str | Picture):
        return part
    if role == "tool":
        return notice("image")
    raise Unsupported(
        f"This model reads only text, and a {role} message holds an image.", param="messages"
    )


def _arguments(text: str, escaper: SpecialTokenEscaper) -> Json:
    """An agent can't remove a malformed call from its history, so one is never refused."""
    try:
        arguments = escaper.hide_within(parse_embedded(text.strip() or "{}"))
    except ValueError:
        arguments = None
    return arguments if isinstance(arguments, dict) else {"arguments": escaper.hide(text)}


def _function(tool: Tool, escaper: SpecialTokenEscaper) -> Json:
    return {
        "name": escaper.hide(tool.name),
        "description": escaper.hide(tool.description),
        "parameters": escaper.hide_within(tool.parameters),
    }


def _can_continue(last: Turn) -> bool:
    if last.role != "assistant" or last.calls:
        raise InvalidRequest(
            "Only an assistant message without tool calls can be continued.", param="messages"
        )
    return bool(last.text or last.reasoning)


def _wants_thinking(conversation: Conversation) -> bool | None:
    arguments, thinking = conversation.template_arguments, conversation.thinking
    for switch in (arguments.get("enable_thinking"), arguments.get("thinking"), thinking.enabled):
        if isinstance(switch, bool):
            return switch
    return None if thinking.effort is None else thinking.effort != "none"


def _without_earlier_reasoning(turns: Sequence[Turn]) -> list[Turn]:
    last_user = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=0)
    return [*(replace(turn, reasoning="") for turn in turns[:last_user]), *turns[last_user:]]


def _with_results_in_place(turns: Sequence[Turn]) -> Iterator[Turn]:
    calls: Sequence[PastCall] = ()
    between: list[Turn] = []
    for turn in turns:
        if turn.role != "assistant":
            between.append(turn)
            continue
        yield from _results_then_other_turns(calls, between)
        yield turn
        calls, between = turn.calls, []
    yield from _results_then_other_turns(calls, between)


def _results_then_other_turns(calls: Sequence[PastCall], between: Sequence[Turn]) -> Iterator[Turn]:
    """Reorder the turns `between` two assistant turns so that the results of `calls` come first."""
    by_id: dict[str | None, deque[int]] = {}
    for index, turn in enumerate(between):
        if turn.role == "tool":
            by_id.setdefault(turn.call_id, deque()).append(index)
    matches = [by_id[call.id].popleft() if by_id.get(call.id) else None for call in calls]
    # Some clients make up the ids of their results, or send none.
    unclaimed = iter(sorted(index for indices in by_id.values() for index in indices))
    matches = [next(unclaimed, None) if index is None else index for index in matches]
    for call, match in zip(calls, matches, strict=True):
        yield Turn("tool", _NO_RESULT if match is None else between[match].text, call_id=call.id)
    claimed = set(matches)
    for index, turn in enumerate(between):
        if turn.role != "tool":
            yield turn
        elif index not in claimed:
            yield Turn("user", f"The result of an earlier tool call:\n{turn.text}")
