"""Describes the tool format of a chat template that no named format reads.

The template renders a thought, an answer and two calls that are made of probe words. The text
between those words is the format's markup. With two calls, and two arguments in each, what repeats
shows which markup belongs to an argument, which to a call, and which to the block around them:

    BEFORE name ... arguments BETWEEN name ... arguments AFTER

A call begins with what BEFORE and BETWEEN both end in, and ends with what BETWEEN and AFTER both
begin with. The result is a guess, which counts only if it passes the round trip.
"""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from tercet.model.text.format_detection.round_trip import TAG, before_any
from tercet.model.text.grammar.reply import Framing
from tercet.model.text.parsing.notations import Notation
from tercet.model.text.parsing.patterns import Pattern
from tercet.model.text.parsing.reply_builder import ReplyLayout
from tercet.model.text.templates.chat import PastCall, Turn
from tercet.model.text.templates.template_renderer import TemplateRenderer
from tercet.model.text.tool_formats.described import CallSyntax, DescribedFormat
from tercet.model.text.tool_formats.json_syntax import JsonSyntax
from tercet.model.text.tool_formats.tagged_syntax import TaggedSyntax
from tercet.wire.request import Json

PROBE_NAME, _ID = "probe_tool", "probeCall"
PROBE_ARGUMENTS: Json = {"probe_first": "ProbeOne", "probe_second": "ProbeTwo"}
_THOUGHT, _TEXT, _RESULT = "ProbeThought", "ProbeAnswer", "ProbeResult"
_QUESTION, _SEQUEL = Turn("user", "ProbeQuestion"), Turn("user", "ProbeSequel")

# Markup is compared in these units, so that two tags never share half of their letters.
_UNIT = re.compile(rf"{TAG.pattern}|\$?\w+|(?s:.)")
_NUMBER = re.compile(rf'{_ID}|(?<=")[0-9]+(?=")')
_QUOTE = r"""(?:["']|<\|"\|>)"""
_PAIRS = r",\s*".join(
    rf"{_QUOTE}?{key}{_QUOTE}?[:=] ?{_QUOTE}{value}{_QUOTE}"
    for key, value in PROBE_ARGUMENTS.items()
)
_NOTATED = re.compile(rf"{PROBE_NAME}(.*?)([{{(]\s*{_PAIRS}\s*[}})])", re.DOTALL)
_OBJECT = re.compile(rf'\{{\s*"name": ?"{PROBE_NAME}",\s*"(\w+)": ?\{{\s*{_PAIRS}\s*\}}\s*\}}')
_TAGGED = re.compile(
    "(.*?)".join([PROBE_NAME, *(word for pair in PROBE_ARGUMENTS.items() for word in pair)]),
    re.DOTALL,
)


class Underivable(Exception):
    """The template writes something that no description covers."""


@dataclass(frozen=True, slots=True)
class _Block:
    """The markup around the calls, without whitespace at the ends of any part."""

    opener: str
    call_start: str  # up to the tool's name
    call_end: str  # from the last argument on
    separator: str
    closer: str


def derive_format(renderer: TemplateRenderer, stops: Collection[str]) -> DescribedFormat | None:
    try:
        return _Deriver(renderer, stops).tool_format()
    except Underivable:
        return None


class _Deriver:
    def __init__(self, renderer: TemplateRenderer, stops: Collection[str]) -> None:
        self._renderer = renderer
        self._stops = [*stops]
        self._header = self._render(add_generation_prompt=True)
        self._think_tags = ("<think>", "</think>")

    def tool_format(self) -> DescribedFormat:
        padded = self._find_think_tags()
        framing = self._find_framing()
        count = 2 if self._renderer.supports.parallel_calls else 1
        calls = call_syntax(self._calls_text(PROBE_ARGUMENTS, count))
        if isinstance(calls, TaggedSyntax):
            listed = self._calls_text(PROBE_ARGUMENTS | {"probe_list": ["ProbeItem", True]}, 1)
            calls = replace(calls, python_values="['ProbeItem', True]" in listed)
        beside_text = self._render(_calling(PROBE_ARGUMENTS, 1, _TEXT))
        gap = re.search(rf"{_TEXT}(\n*){re.escape(calls.opener)}", beside_text)
        return DescribedFormat(
            name="derived",
            calls=calls,
            stop_markers=tuple(self._stops),
            think_open=self._think_tags[0],
            think_close=self._think_tags[1],
            framing=framing,
            layout=ReplyLayout(padded_reasoning=padded, call_gap=gap[1] if gap else ""),
        )

    def _find_think_tags(self) -> bool:
        """Returns whether the reasoning has lines of its own."""
        text = self._render(replace(_calling(PROBE_ARGUMENTS, 1), reasoning=_THOUGHT))
        found = re.search(rf"({TAG.pattern})(\s*){_THOUGHT}\s*({TAG.pattern})", text)
        if found:
            self._think_tags = (found[1], found[3])
        return not found or "\n" in found[2]

    def _find_framing(self) -> Framing:
        """The tags around an answer. The tag that follows them ends the turn."""
        text = self._reply(self._render(Turn("assistant", _TEXT), _SEQUEL))
        before, _, after = text.partition(_SEQUEL.text)[0].partition(_TEXT)
        opener, tags = before.strip(), TAG.findall(after)
        framing = Framing(opener, tags.pop(0)) if TAG.fullmatch(opener) and tags else Framing()
        self._stops += tags[:1]
        return framing

    def _calls_text(self, arguments: Json, count: int) -> str:
        """Calls as the model writes them, without the token that ends its turn."""
        calling = _calling(arguments, count)
        results = (Turn("tool", _RESULT, call_id=call.id) for call in calling.calls)
        text = self._reply(self._render(calling, *results)).partition(_RESULT)[0]
        if before_any(text, self._stops) == text:
            # Another token ends a turn that has calls, and it is the last one in such a turn.
            text = self._reply(self._render(calling))
            self._stops += TAG.findall(text)[-1:]
        return _NUMBER.sub("$id", before_any(text, self._stops))

    def _reply(self, history: str) -> str:
        """A history without the assistant's header, and without an empty thought."""
        header = before_any(self._header, self._think_tags)
        reply = history.removeprefix(_shared_start(header, history))
        for tag in self._think_tags:
            reply = reply.lstrip().removeprefix(tag)
        return reply

    def _render(self, *turns: Turn, add_generation_prompt: bool = False) -> str:
        text = self._renderer.probe([_QUESTION, *turns], add_generation_prompt)
        return text.rpartition(_QUESTION.text)[2]


def _calling(arguments: Json, count: int, text: str = "") -> Turn:
    return Turn("assistant", text, calls=(PastCall(_ID, PROBE_NAME, arguments),) * count)


def call_syntax(text: str) -> CallSyntax:
    """Describe one or two calls of `PROBE_NAME` with `PROBE_ARGUMENTS`. Raises `Underivable`."""
    if objects := [*_OBJECT.finditer(text)]:
        return replace(_json_syntax(text, objects), arguments_key=objects[0][1])
    if notated := [*_NOTATED.finditer(text)]:
        after_name, arguments = notated[0].groups()
        syntax = _json_syntax(text, notated, head_end=f"$name{after_name}".rstrip())
        return replace(syntax, notation=_notation(arguments))
    if tagged := [*_TAGGED.finditer(text)]:
        return _tagged_syntax(text, tagged)
    raise Underivable


def _notation(arguments: str) -> Notation:
    if arguments.startswith("("):
        return Notation.PYTHON
    try:
        json.loads(arguments)
    except ValueError:
        return Notation.GEMMA
    return Notation.JSON


def _json_syntax(text: str, calls: Sequence[re.Match[str]], head_end: str = "") -> JsonSyntax:
    block = _block(_around(text, calls))
    opener, start, end, closer = block.opener, block.call_start, block.call_end, block.closer
    if block_for_each_call := not opener:
        opener = first[0] if (first := TAG.match(start)) else Pattern(start).prefix
        start, end, closer = start.removeprefix(opener).strip(), "", end
    if in_array := opener.endswith("[") and closer.startswith("]"):
        opener, closer = opener.removesuffix("[").strip(), closer.removeprefix("]").strip()
    if not opener or (not head_end and (start or end)) or block.separator != "," * in_array:
        raise Underivable
    return JsonSyntax(
        opener=opener,
        head=Pattern(start + head_end) if head_end else None,
        tail=end,
        closer=closer,
        in_array=in_array,
        block_for_each_call=block_for_each_call,
        gap="\n" if f"{opener}\n" in text else "",
    )


def _tagged_syntax(text: str, calls: Sequence[re.Match[str]]) -> TaggedSyntax:
    after_name, after_key, after_value, _ = calls[0].groups()
    before_key = _shared_end(after_name, after_value)
    parameter_end = after_value.removesuffix(before_key)
    padded = after_key.endswith("\n") and parameter_end.startswith("\n")
    before, *others = _around(text, calls)
    block = _block([before, *(each.removeprefix(parameter_end) for each in others)])
    opener, start, end, closer = block.opener, block.call_start, block.call_end, block.closer
    if block_for_each_call := not opener:
        first, last = TAG.match(start), [*TAG.findall(end)][1:]
        opener, closer = (first[0], last[-1]) if first and last else (Pattern(start).prefix, "")
        if closer:
            start, end = start.removeprefix(opener).strip(), end.removesuffix(closer).strip()
    if not all((opener, start, end, before_key.strip(), parameter_end.strip())) or block.separator:
        raise Underivable
    return TaggedSyntax(
        opener=opener,
        invoke=Pattern(f"{start}$name{after_name.removesuffix(before_key)}".strip()),
        parameter=Pattern(f"{before_key}$key{after_key}".strip()),
        parameter_end=parameter_end.strip(),
        invoke_end=end,
        closer=closer,
        block_for_each_call=block_for_each_call,
        gap="\n" if before_key.startswith("\n") and f"{opener}\n" in text else "",
        padded=padded,
        python_words=True,
    )


def _around(text: str, calls: Sequence[re.Match[str]]) -> list[str]:
    """The text before, between and after the calls."""
    edges = [0, *(edge for call in calls for edge in call.span()), len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


def _block(around: Sequence[str]) -> _Block:
    match [part.strip() for part in around]:
        case [before, after]:  # A turn has one call at most, so all the markup is that call's.
            return _Block("", before, after, "", "")
        case [before, between, after]:
            start = _shared_end(before, between)
            between = between.removesuffix(start)
            end = _shared_start(between, after)
            parts = (before.removesuffix(start), start, end, between[len(end) :], after[len(end) :])
            return _Block(*(part.strip() for part in parts))
    raise Underivable


def _shared_start(one: str, other: str) -> str:
    return "".join(_shared_units(_UNIT.findall(one), _UNIT.findall(other)))


def _shared_end(one: str, other: str) -> str:
    return "".join(_shared_units(_UNIT.findall(one)[::-1], _UNIT.findall(other)[::-1])[::-1])


def _shared_units(one: Sequence[str], other: Sequence[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [unit for unit, _ in pairs]
