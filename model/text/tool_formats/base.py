"""The interface of a tool format, and the reply that most formats share: reasoning, text and calls.

A format describes its calls three times, and the three must agree. Whatever `write_calls` writes,
`read_calls` parses back unchanged and `calls_grammar` admits. Most formats get all three from one
description; see `described`.

Terms used throughout the parser and the grammars:

- An *opener* is the literal that begins a call, such as `<tool_call>`.
- A call is *marked* if it has an opener that ordinary text is unlikely to contain. An unmarked call
  may be a mere example, so it counts only if it names a declared tool.
- A call in a Markdown code fence or span is *quoted*. It is prose, but see `fenced_calls.py`.
- *Prose* is any text that is not a call: the reasoning or the answer.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Self

from tercet.model.text.grammar.reply import Framing, ReplyGrammar, ReplySpec
from tercet.model.text.grammar.rules import LarkRules
from tercet.model.text.json_codec import to_json
from tercet.model.text.parsing.fenced_calls import FencedCallReader
from tercet.model.text.parsing.reply_builder import ReplyBuilder, ReplyLayout
from tercet.model.text.parsing.scanner import MalformedCall, Markers, Parser, Scanner, discard
from tercet.wire.request import Json, Tool

NamedArguments = Sequence[tuple[str, Json]]


class ToolFormat(ABC):
    name: str
    # A model has this format if its chat template holds all the markers of any one signature.
    signatures: tuple[tuple[str, ...], ...] = ()
    model_types: tuple[str, ...] = ()  # These have this format, whatever their template holds.
    stop_markers: tuple[str, ...]  # the tokens that end a turn, as text
    think_open: str | None = "<think>"
    think_close: str | None = "</think>"
    answer_tags: tuple[str, str] | None = None  # around an answer that follows reasoning
    framing = Framing()
    reply_start = ""  # The prompt must end in this. It is added if the template leaves it out.
    reasons_again = False  # the model may reopen its reasoning
    calls_in_reasoning = True  # a call ends the reasoning, and is not just a part of it
    layout = ReplyLayout()
    openers: tuple[str, ...] = ()  # these begin a call anywhere, unless they are quoted
    unmarked_openers: tuple[str, ...] = ()  # these do so only at a line's start
    # The openers after which the grammar constrains the call. A forced call uses the first.
    grammar_triggers: tuple[str, ...] = ()
    opens_each_call = False  # each call has its own opener, and not one for a block of calls
    other_markers: tuple[str, ...] = ()  # special tokens of a reply that `write_calls` never uses
    # The checkpoint's `response_template` states these, so its chat template need not show them.
    calls_are_stated = False
    think_tags_are_stated = False

    @abstractmethod
    def write_calls(self, calls: NamedArguments) -> str:
        """The calls as the model would write them."""

    @abstractmethod
    def read_calls(self, scanner: Scanner, reply: ReplyBuilder) -> Parser[None]:
        """Parse from an opener on. After a `MalformedCall`, the held text is emitted as prose."""

    @abstractmethod
    def calls_grammar(self, rules: LarkRules, tools: Sequence[Tool], parallel: bool) -> list[str]:
        """For each grammar trigger, a Lark expression for the calls that follow it."""

    def with_stated_think_tags(self, opener: str, closer: str) -> Self:
        other = copy.copy(self)
        other.think_open, other.think_close, other.think_tags_are_stated = opener, closer, True
        vars(other).pop("_markup", None)
        return other

    def spells(self, token: str) -> bool:
        """Whether replies in this format may contain a special token."""
        return any(token in text for text in self._markup)

    @cached_property
    def _markup(self) -> tuple[str, ...]:
        sample = self.write_calls([("name", {"key": ""})])
        tags = (self.think_open, self.think_close, *(self.answer_tags or ()), *self.framing)
        return tuple(filter(None, (sample, *tags, *self.openers, *self.other_markers)))

    def reply_grammar(self, rules: LarkRules, spec: ReplySpec) -> str:
        """The Lark expression for a whole reply."""
        rests = self.calls_grammar(rules, spec.tools, spec.parallel) if spec.tools else []
        calls = dict(zip(self.grammar_triggers, map(rules.rule, rests), strict=False))
        grammar = ReplyGrammar(
            rules, spec, calls, self.openers, self.framing, opens_each_call=self.opens_each_call
        )
        return grammar.with_reasoning(
            self.think_open,
            self.think_close,
            padded=self.layout.padded_reasoning,
            with_calls=self.calls_in_reasoning,
        )

    def read_reply(self, scanner: Scanner, reply: ReplyBuilder) -> Parser[None]:
        """Parse a whole reply."""
        fenced_calls = FencedCallReader(self.openers + self.unmarked_openers, self.read_calls)
        yield from self._read_opening(scanner, reply)
        yield from fenced_calls.read(scanner, reply)
        answer_closer = None  # until the model has opened its answer with a tag
        while marker := (
            yield from scanner.until(self._markers(reply, answer_closer), reply.prose)
        ):
            if reply.in_reasoning and marker in (self.think_close, self.framing.answer_open):
                scanner.take(len(marker))
                reply.end_reasoning()
                answer_closer = yield from self._read_answer_opener(scanner, reply)
                yield from fenced_calls.read(scanner, reply)
            elif marker == answer_closer:
                yield from self._read_answer_closer(scanner, reply, marker)
            elif marker == self.think_open:
                scanner.take(len(marker))
                reply.begin_reasoning()
            elif marker == self.think_close or marker in self.framing:
                scanner.take(len(marker))
            elif self._opens_call(marker, reply):
                was_reasoning = reply.in_reasoning
                yield from self.try_calls(scanner, reply, marked=marker in self.openers)
                if was_reasoning and not reply.in_reasoning and self.think_close:
                    yield from scanner.accept(self.think_close)
            elif marker in self.openers:
                yield from fenced_calls.read_quoted(scanner, reply, marker)
            else:
                reply.prose(scanner.take(len(marker)))

    def try_calls(self, scanner: Scanner, reply: ReplyBuilder, *, marked: bool) -> Parser[None]:
        """Read calls, or else the same text as prose. Either way the scanner moves on."""
        scanner.hold()
        calls, failed = reply.calls, False
        try:
            yield from self.read_calls(scanner, reply)
        except MalformedCall:
            failed = True
        held = scanner.release()
        truncated_call = scanner.truncated and scanner.hit_end
        if reply.in_call and not truncated_call:
            reply.repair("broken_call")
        # No event may follow an unclosed call, and a call that the token limit cut is not prose.
        if reply.in_call or (truncated_call and (marked or reply.calls > calls)):
            yield from scanner.until(Markers(()), discard)
        elif failed and (held or reply.calls == calls):
            reply.prose(held or scanner.take(1))

    def _opens_call(self, opener: str, reply: ReplyBuilder) -> bool:
        if opener in self.openers:
            return not reply.quotes.is_quoted()
        return reply.quotes.at_unquoted_line_start()

    def _read_opening(self, scanner: Scanner, reply: ReplyBuilder) -> Parser[None]:
        """Only the first thing in a reply can open the reasoning."""
        if not self.think_open or not self.think_close:
            return
        spaces = yield from scanner.spaces()
        tag = yield from scanner.accept(self.think_open, self.think_close)
        if tag == self.think_open:
            if reply.in_reasoning:
                reply.repair("repeated_think")
            reply.begin_reasoning()
        elif tag == self.think_close:
            if not reply.in_reasoning and tag not in self.framing:
                reply.repair("stray_think_end")
            reply.end_reasoning()
        elif spaces:
            reply.prose(spaces)

    def _read_answer_opener(self, scanner: Scanner, reply: ReplyBuilder) -> Parser[str | None]:
        """Consume the tag that opens the answer, if it is there, and return its closing tag."""
        if self.answer_tags is None:
            return None
        opener, closer = self.answer_tags
        spaces = yield from scanner.spaces()
        if (yield from scanner.accept(opener)):
            return closer
        if spaces:
            reply.prose(spaces)
        return None

    def _read_answer_closer(self, scanner: Scanner, reply: ReplyBuilder, tag: str) -> Parser[None]:
        """If more text follows the tag, the answer only quotes it, as an XML document might."""
        text = scanner.take(len(tag)) + (yield from scanner.spaces())
        if (yield from scanner.peek()) and not (yield from scanner.peek_literal(*self.openers)):
            reply.prose(text)

    def _markers(self, reply: ReplyBuilder, answer_closer: str | None) -> Markers:
        """The literals that interrupt prose at this point of the reply."""
        if reply.in_reasoning:
            tags = [self.think_close, self.framing.answer_open]
            openers = self.openers if self.calls_in_reasoning else ()
        else:
            tags = [answer_closer, *self.framing]
            tags += [self.think_open, self.think_close] if self.reasons_again else []
            openers = self.openers + self.unmarked_openers
        return _compiled_markers((*tags, *(openers if reply.tools else ())))


@cache
def _compiled_markers(markers: tuple[str | None, ...]) -> Markers:
    return Markers(filter(None, markers))


def unquoted(value: object) -> str:
    """A value as the XML-like formats write it: a string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else to_json(value)
