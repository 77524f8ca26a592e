"""Describes a tool format from a checkpoint's `response_template`.

That is transformers' description of a reply, in tokenizer_config.json. It has a field for the
reasoning, the calls and the answer, each with its opener, its closer and a parser for what lies
between them. Many of those are regexes, from which neither a writer nor a grammar follows. So this
module writes a call that the field would read, and `derivation` describes that call's markup, as it
does for a call that a chat template has rendered.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import msgspec

from tercet.model.text.format_detection.derivation import (
    PROBE_ARGUMENTS,
    PROBE_NAME,
    Underivable,
    call_syntax,
)
from tercet.model.text.format_detection.round_trip import TAG
from tercet.model.text.grammar.reply import Framing
from tercet.model.text.parsing.notations import Notation
from tercet.model.text.tool_formats.described import CallSyntax
from tercet.model.text.tool_formats.tagged_syntax import TaggedSyntax
from tercet.wire.request import Json

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# One item of a regex, and its quantifier. A quantifier follows the parenthesis that ends a group.
_REGEX_ITEM = re.compile(
    r"(\\.|\[(?:\\.|[^\]\\])+\]|\((?:\?P?<\w+>|\?<?[:=!])?|.)((?:[*+?]|\{[\d,]+\})\??)?", re.DOTALL
)
_LINE_BREAKS = (r"\s", r"\n")


class _Field(msgspec.Struct, frozen=True):
    open: str | list[str] = []
    open_pattern: str | None = None
    close: str | list[str] = []
    close_pattern: str | None = None
    content: str = "text"
    content_args: dict[str, Any] = {}
    repeats: bool = False
    transform: Any = None
    transform_each: bool = False

    def opener(self, **captures: str) -> str:
        return _spellings(self.open, self.open_pattern, captures)[0]

    @property
    def closers(self) -> list[str]:
        return _spellings(self.close, self.close_pattern, {})


class _ResponseTemplate(msgspec.Struct, frozen=True):
    fields: dict[str, _Field]
    version: Literal[1] = 1


@dataclass(frozen=True, slots=True)
class StatedSyntax:
    """What a `response_template` says of a reply. Whatever it doesn't describe is None or empty."""

    think_tags: tuple[str, str] | None
    calls: CallSyntax | None
    has_calls: bool  # even in a syntax that no `CallSyntax` covers
    framing: Framing
    stop_markers: tuple[str, ...]

    @classmethod
    def read(cls, response_template: object) -> Self:
        """Raises `Underivable`, with the cause."""
        try:
            fields = msgspec.convert(response_template, _ResponseTemplate).fields
        except msgspec.ValidationError as error:
            raise Underivable(str(error).replace("$.", "")) from None
        answer, calling = fields.get("content", _Field()), fields.get("tool_calls")
        opener, closers = answer.opener().strip(), [each.strip() for each in answer.closers]
        # With no opener, the answer runs to the end of the turn.
        is_framed = bool(TAG.fullmatch(opener) and closers[0])
        return cls(
            _think_tags(fields),
            _calls(calling) if calling else None,
            calling is not None,
            Framing(opener, closers[0]) if is_framed else Framing(),
            () if opener else tuple(filter(None, closers)),
        )


def _think_tags(fields: Mapping[str, _Field]) -> tuple[str, str] | None:
    thought = next((fields[name] for name in _REASONING_FIELDS if name in fields), _Field())
    tags = thought.opener().strip(), thought.closers[0].strip()
    return tags if all(tags) else None


def _calls(field: _Field) -> CallSyntax | None:
    try:
        syntax = call_syntax(_two_calls(field))
    except Underivable:
        return None
    # A regex allows whitespace between two tags without saying that the model writes any.
    return replace(syntax, gap="") if isinstance(syntax, TaggedSyntax) else syntax


def _two_calls(field: _Field) -> str:
    """Probe calls that the field would read. They are two, unless it reads only one."""
    name, arguments = _sources(field.transform)
    closer = field.closers[0]
    if arguments == "content":  # The opener's regex captures the name.
        call = field.opener(**{name: PROBE_NAME}) + _arguments(field) + closer
        return call * (1 + field.repeats)
    if field.content == "python-call-list":
        call = PROBE_NAME + Notation.PYTHON.write(PROBE_ARGUMENTS)
    elif field.content == "json":
        keys = (path.removeprefix("content.") for path in (name, arguments))
        call = json.dumps(dict(zip(keys, (PROBE_NAME, PROBE_ARGUMENTS), strict=True)))
    else:
        raise Underivable
    if field.transform_each or field.content == "python-call-list" or not field.repeats:
        return f"{field.opener()}[{call}, {call}]{closer}"
    return f"{field.opener()}{call}{closer}" * 2


def _sources(transform: Any) -> tuple[str, str]:
    """Where a field's transform takes a call's name and its arguments from."""
    match transform:
        case {"function": {"name": str(name), "arguments": str(arguments)}}:
            return name.strip("{}"), arguments.strip("{}")
        case None | "{content}" | {"function": "{content}"}:
            return "content.name", "content.arguments"
    raise Underivable


def _arguments(field: _Field) -> str:
    options: Json = field.content_args
    if field.content == "json":
        notation = Notation.GEMMA if options.get("string_delims") else Notation.JSON
        return notation.write(PROBE_ARGUMENTS)
    # With `value_parser_by`, an argument's tag depends on its type, which strings don't show.
    if field.content != "xml-inline" or "value_parser_by" in options:
        raise Underivable
    pattern = str(options.get("tag_pattern"))
    return "".join(
        _examples(pattern, {"key": key, "value": value})[0]
        for key, value in PROBE_ARGUMENTS.items()
    )


def _spellings(
    literals: str | list[str], pattern: str | None, captures: Mapping[str, str]
) -> list[str]:
    if pattern is not None:
        return _examples(pattern, captures)
    return [literals] if isinstance(literals, str) else literals or [""]


def _examples(pattern: str, captures: Mapping[str, str]) -> list[str]:
    """Texts that a regex matches, with `captures` in its named groups: one for each alternative.

    Whitespace is a line break, and whatever else is optional is left out.
    """
    items = (found.groups("") for found in _REGEX_ITEM.finditer(pattern))
    return _alternatives(items, captures)[0]


def _alternatives(
    items: Iterator[tuple[str, ...]], captures: Mapping[str, str]
) -> tuple[list[str], str]:
    """Read items to the end of a group. Returns its examples, and the group's quantifier."""
    finished: list[str] = []
    current = [""]
    for item, quantifier in items:
        if item == ")":
            return finished + current, quantifier
        if item == "|":
            finished, current = finished + current, [""]
            continue
        if item.startswith("("):
            texts, quantifier = _alternatives(items, captures)
            if item.endswith(("=", "!")):  # A look-around matches no text of its own.
                continue
            if item.endswith(">"):
                texts = [captures.get(item[:-1].partition("<")[2], "0")]
        else:
            texts = [_character(item)]
        if item in _LINE_BREAKS or not quantifier.startswith(("*", "?", "{0")):
            # Only the first example so far is continued in several ways, which bounds their number.
            current = [current[0] + text for text in texts] + [c + texts[0] for c in current[1:]]
    return finished + current, ""


def _character(item: str) -> str:
    """A character that one item of a regex matches. A set stands for a word, such as an id."""
    if item in _LINE_BREAKS:
        return "\n"
    if item in ("^", "$", r"\A", r"\Z", r"\b"):
        return ""
    is_set = item in (".", r"\w", r"\d", r"\S") or item.startswith("[")
    return "0" if is_set else item[-1]
