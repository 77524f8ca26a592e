"""Checks that a tool format reads what a model writes, by parsing what its template renders."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tercet.model.text.reply_parser import ReplyParser
from tercet.model.text.templates.chat import Chat, PastCall, Renderer, Turn, shared_length
from tercet.model.text.templates.template_renderer import TemplateRenderer
from tercet.model.text.tool_formats import ToolFormat
from tercet.model.text.tool_formats.described import CallSyntax
from tercet.wire.errors import InvalidRequest
from tercet.wire.events import (
    CallArguments,
    CallClosed,
    CallOpened,
    FinishReason,
    ReasoningDelta,
    TextDelta,
)
from tercet.wire.request import Json, Tool

TAG = re.compile(r"<[^<>\s\"=]+>|\[/?[A-Z_]+\]")

_PROPERTIES = {
    "path": {"type": "string"},
    "limit": {"type": "integer"},
    "exact": {"type": "boolean"},
    "globs": {"type": "array", "items": {"type": "string"}},
}
_FUNCTIONS: tuple[Json, ...] = tuple(
    {
        "name": name,
        "description": "Read a file.",
        "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["path"]},
    }
    for name in ("read_file", "read_more")
)
_TOOLS = [Tool(**function) for function in _FUNCTIONS]
_CALLS = (
    PastCall("a1B2c3D4e", "read_file", {"path": 'café <1>\n"2"', "limit": 5, "exact": True}),
    PastCall("f5G6h7I8j", "read_more", {"path": "7", "globs": ["*.py", "*.c"]}),
)
_THOUGHT, _RESULT = "I need the file.", "The file is empty."
_QUESTION, _SEQUEL = Turn("user", "Read the file."), Turn("user", "Thank you.")
_ANSWER = Turn("assistant", "It holds nothing.", _THOUGHT)
_CALLING = Turn("assistant", reasoning=_THOUGHT, calls=_CALLS)
_RESULTS = tuple(Turn("tool", _RESULT, call_id=call.id) for call in _CALLS)
ADVICE = "Choose another --format or --chat-template."


@dataclass(frozen=True, slots=True)
class RoundTrip:
    tool_format: ToolFormat
    parses: bool  # the calls and the answer came back
    warnings: tuple[str, ...]
    turn_end: str = ""  # what the template writes after an answer, if that is no known stop token


@dataclass(frozen=True, slots=True)
class _Reply:
    text: str
    starts_in_reasoning: bool


def round_trip(renderer: Renderer, tool_format: ToolFormat, stops: Collection[str]) -> RoundTrip:
    """`stops` are the checkpoint's own stop tokens."""
    stops = [*stops, *tool_format.stop_markers]
    try:
        answer = _rendered(renderer, tool_format, (_ANSWER, _SEQUEL), ())
        calling = _rendered(renderer, tool_format, (_CALLING, *_RESULTS), _FUNCTIONS)
    except InvalidRequest as error:
        return RoundTrip(tool_format, False, (f"Tool calls will fail. {error.message}",))
    turn_end = _turn_end(answer.text, tool_format, stops)
    ends = [*stops, turn_end, _RESULT, _SEQUEL.text]
    failures = []
    for reply, turn, outcome, what in (
        (calling, _CALLING, "Tool calls will probably fail", "a call"),
        (answer, _ANSWER, "Answers will probably hold markup", "an answer"),
    ):
        text = before_any(reply.text, ends)
        if not _parses_to(turn, text, tool_format, reply.starts_in_reasoning):
            failures.append(
                f"{outcome}: the prompt shows {what} as {text[:200]!r}, which the "
                f"{tool_format.name} format doesn't read back. {ADVICE}"
            )
    warnings = (*failures, *_unknown_syntax(renderer, tool_format))
    return RoundTrip(tool_format, not failures, warnings, turn_end)


def reads_calls(tool_format: ToolFormat, syntax: CallSyntax) -> bool:
    """Whether a format parses the calls that a description writes."""
    text = syntax.write([(call.name, call.arguments) for call in _CALLS])
    return _parses_to(_CALLING, text, tool_format, in_reasoning=False)


def before_any(text: str, ends: Collection[str]) -> str:
    return text[: min((text.find(end) for end in ends if end and end in text), default=None)]


def _unknown_syntax(renderer: Renderer, tool_format: ToolFormat) -> list[str]:
    """Warnings for what the model writes and its template doesn't, so that nothing can check it."""
    if not isinstance(renderer, TemplateRenderer):
        return []
    supports, warnings = renderer.supports, []
    only_lists_tools = supports.tool_list and not supports.calls
    if renderer.has_unknown_calls or (only_lists_tools and tool_format.name == "smollm2"):
        warnings.append(
            "Tool calls will probably fail: the chat template takes tools, but doesn't show how "
            f"the model calls one. {ADVICE}"
        )
    if supports.thinks_by_default is not None and not renderer.is_reasoning_model:
        warnings.append(
            "Reasoning will probably come back as the answer: the chat template has a switch for "
            f"it, but doesn't show how the model marks it. {ADVICE}"
        )
    return warnings


def _rendered(
    renderer: Renderer, tool_format: ToolFormat, turns: Sequence[Turn], tools: tuple[Json, ...]
) -> _Reply:
    """A history from where the model began to write the first of `turns`."""

    def chat(*turns: Turn) -> Chat:
        return Chat((_QUESTION, *turns), tools, thinking=True, keep_reasoning=True)

    prompt = renderer.render(chat())
    header = prompt.text.rpartition(_QUESTION.text)[2]
    history = renderer.render(chat(*turns)).text.rpartition(_QUESTION.text)[2]
    if history.startswith(header):
        return _Reply(history.removeprefix(header), prompt.starts_in_reasoning)
    # A past turn may lack the think tags that a new one starts with.
    tags = (tool_format.think_open or "", tool_format.think_close or "")
    header = before_any(header, tags).rstrip()
    shared = shared_length(header, history)
    split_tags = (tag for tag in TAG.finditer(history) if tag.start() < shared < tag.end())
    return _Reply(history[next((tag.start() for tag in split_tags), shared) :], False)


def _turn_end(history: str, tool_format: ToolFormat, stops: Collection[str]) -> str:
    """The first tag after the answer that is no part of the format, or else all that follows it."""
    between = history.partition(_ANSWER.text)[2].partition(_SEQUEL.text)[0]
    before_stop = before_any(between, stops)
    tags = (tag for tag in TAG.findall(before_stop) if not tool_format.spells(tag))
    return next(tags, between if before_stop == between else "")


def _parses_to(turn: Turn, text: str, tool_format: ToolFormat, in_reasoning: bool) -> bool:
    """A template may leave out the reasoning, and put the second call in a turn of its own."""
    parser = ReplyParser(0, tool_format, tools=_TOOLS, starts_in_reasoning=in_reasoning)
    reasoning = answer = arguments = name = ""
    calls = []
    for event in parser.feed(text) + parser.finish(FinishReason.END):
        match event:
            case ReasoningDelta():
                reasoning += event.text
            case TextDelta():
                answer += event.text
            case CallOpened():
                name, arguments = event.name, ""
            case CallArguments():
                arguments += event.fragment
            case CallClosed():
                calls.append((name, json.loads(arguments)))
    shown = [*turn.calls[:1], *(call for call in turn.calls[1:] if call.name in text)]
    return (
        calls == [(call.name, call.arguments) for call in shown]
        and answer.strip() == turn.text
        and reasoning.strip() == (_THOUGHT if _THOUGHT in text else "")
    )
