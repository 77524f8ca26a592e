"""A tool format that is made from a description: its reasoning tags, and a `CallSyntax`.

A `CallSyntax` holds only the markup. The writer, the parser and the grammar all come from that, so
they agree. `families` has the descriptions that have names, and `format_detection.derivation` makes
one from a chat template.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from tercet.model.text.grammar.reply import Framing
from tercet.model.text.grammar.rules import LarkRules
from tercet.model.text.parsing.reply_builder import ReplyBuilder, ReplyLayout
from tercet.model.text.parsing.scanner import Parser, Scanner
from tercet.model.text.tool_formats.base import NamedArguments, ToolFormat
from tercet.wire.request import Tool


@dataclass(frozen=True, kw_only=True)
class CallSyntax(ABC):
    """Calls stand in a block, between its opener and its closer."""

    opener: str
    closer: str = ""
    block_for_each_call: bool = False  # Otherwise one block holds all of a reply's calls.
    gap: str = ""  # the newline between one tag and the next, if the template writes one
    other_openers: tuple[str, ...] = ()  # other spellings of `opener`
    unmarked_openers: tuple[str, ...] = ()  # see `ToolFormat`

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, *self.other_openers)

    def write(self, calls: NamedArguments) -> str:
        blocks = [[call] for call in calls] if self.block_for_each_call else [calls]
        return self.gap.join(map(self.write_block, blocks))

    @abstractmethod
    def write_block(self, calls: NamedArguments) -> str: ...

    @abstractmethod
    def read(self, scanner: Scanner, reply: ReplyBuilder) -> Parser[None]:
        """Parse from an opener on."""

    @abstractmethod
    def grammar(self, rules: LarkRules, tools: Sequence[Tool], parallel: bool) -> str:
        """A Lark expression for all that follows the first opener."""


@dataclass(kw_only=True, eq=False)
class DescribedFormat(ToolFormat):
    """`ToolFormat` explains the fields."""

    name: str
    calls: CallSyntax
    stop_markers: tuple[str, ...]
    signatures: tuple[tuple[str, ...], ...] = ()
    model_types: tuple[str, ...] = ()
    think_open: str | None = "<think>"
    think_close: str | None = "</think>"
    answer_tags: tuple[str, str] | None = None
    framing: Framing = ToolFormat.framing
    layout: ReplyLayout = ToolFormat.layout
    reasons_again: bool = False
    calls_in_reasoning: bool = True
    calls_are_stated: bool = False

    def __post_init__(self) -> None:
        self.openers = self.grammar_triggers = self.calls.openers
        self.unmarked_openers = self.calls.unmarked_openers
        self.opens_each_call = self.calls.block_for_each_call

    def write_calls(self, calls: NamedArguments) -> str:
        return self.calls.write(calls)

    def read_calls(self, scanner: Scanner, reply: ReplyBuilder) -> Parser[None]:
        return self.calls.read(scanner, reply)

    def calls_grammar(self, rules: LarkRules, tools: Sequence[Tool], parallel: bool) -> list[str]:
        return [self.calls.grammar(rules, tools, parallel)] * len(self.grammar_triggers)
