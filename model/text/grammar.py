"""Builds the one constraint on a whole reply, and refuses a request that has none that compiles.

The worker applies it. Nothing here needs the vocabulary's trie, so the server holds none.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache

import msgspec

from model.protocol import Constraint, ThinkingBudget
from model.text.json_codec import to_json
from model.text.lark.compiling import fault_in, fault_in_rule
from model.text.lark.reply import Demands, call_start, formatted
from model.text.lark.rules import Rules, Unfit, json_value
from model.text.prompt import Prompt
from model.text.syntax import Syntax
from model.text.vocabulary import Vocabulary
from wire.errors import InvalidRequest, Unsupported
from wire.request import Conversation, JsonSchema, Lark, OutputFormat, Request, Source, Tool

_CACHED_GRAMMARS = 32


@dataclass(frozen=True, slots=True)
class _Keyed:
    """Schemas are dicts, so the cache knows them by their text."""

    key: bytes | str
    demands: Demands = field(compare=False)


class Grammars:
    """Safe to share between threads."""

    def __init__(self, syntax: Syntax, vocabulary: Vocabulary, stop_tokens: Collection[int]):
        self._syntax = syntax
        self._vocabulary = vocabulary
        self._can_end = bool(stop_tokens)
        self._chat_grammar = lru_cache(_CACHED_GRAMMARS)(lambda keyed: self._build(keyed.demands))

    def constrain(self, request: Request, source: Source, prompt: Prompt) -> Constraint | None:
        format = request.output_format
        if not isinstance(source, Conversation):
            return Constraint(self._format_grammar(format)) if format else None
        demands = _demands(source, format, prompt)
        budget = self._budget(source.thinking.budget, demands)
        grammar = None
        if demands.tools or demands.barred or format or (budget and self._syntax.reasons_again):
            grammar = self._chat_grammar(_Keyed(_key(demands), demands))
        return Constraint(grammar, budget) if grammar or budget else None

    def _budget(self, tokens: int | None, demands: Demands) -> ThinkingBudget | None:
        syntax = self._syntax
        if tokens is None or syntax.think_close is None or not demands.may_reason:
            return None
        opener = None if demands.starts_in_reasoning else syntax.think_open
        calls = None
        if demands.tools and syntax.guarded_openers:
            calls = call_start(syntax.guarded_openers)
        return ThinkingBudget(tokens, opener, syntax.think_close, calls)

    def _build(self, demands: Demands) -> str:
        if demands.output_format:  # alone, as some faults show only in a grammar's first mask
            self._format_grammar(demands.output_format)
        with suppress(Unfit):
            return self._checked(demands)
        demands = replace(demands, tools=tuple(map(self._fitted, demands.tools)))
        with suppress(Unfit):
            return self._checked(demands)
        # They are too much only when taken together.
        demands = replace(demands, tools=tuple(map(_loosened, demands.tools)))
        try:
            return self._checked(demands)
        except Unfit as error:
            message = f"The tools' schemas can't be enforced together: {error}"
            raise InvalidRequest(message, param="tools") from None

    def _fitted(self, tool: Tool) -> Tool:
        """The tool, or the same with any arguments if its own schema doesn't compile."""
        for candidate in (tool, _loosened(tool)):
            try:
                self._checked(Demands((candidate,), must_call=True))
            except Unfit as error:
                fault = str(error)
            else:
                return candidate
        raise _bad_tool(tool, fault)

    def _checked(self, demands: Demands) -> str:
        rules = self._rules()
        try:
            for tool in demands.tools:
                _check_as_written(tool)
            source = rules.source(self._syntax.reply_grammar(rules, demands))
        except RecursionError:
            raise Unfit("it is nested too deeply") from None
        if fault := fault_in(source):
            raise Unfit(fault)
        return source

    def _format_grammar(self, format: OutputFormat) -> str:
        rules = self._rules()
        try:
            source = rules.source(formatted(rules, format))
            fault = fault_in(source)
        except (Unfit, RecursionError) as error:
            fault = str(error)
        if fault:
            kind = {JsonSchema: "JSON Schema", Lark: "Lark grammar"}.get(type(format), "regex")
            message = f"The {kind} of the response format doesn't compile: {fault}"
            raise InvalidRequest(message, param="response_format")
        return source

    def _rules(self) -> Rules:
        if not self._can_end:
            raise Unsupported("This model has no end-of-turn token, so no grammar could finish.")
        return Rules(lambda text: self._vocabulary.token_id(text) is not None)


def _demands(source: Conversation, format: OutputFormat | None, prompt: Prompt) -> Demands:
    choice = source.tool_choice
    declared = {tool.name: tool for tool in source.tools}
    for name in choice.names or ():
        if name not in declared:
            message = f"tool_choice names the tool {to_json(name)}, which is not declared in tools."
            raise InvalidRequest(message, param="tool_choice")
    names = () if choice.mode == "none" else declared if choice.names is None else choice.names
    if choice.mode == "required" and not names:
        message = "tool_choice requires a tool call, but there are no tools to call."
        raise InvalidRequest(message, param="tool_choice")
    return Demands(
        tools=tuple(replace(declared[name], description="") for name in dict.fromkeys(names)),
        barred=() if names else tuple(declared),
        must_call=choice.mode == "required",
        parallel=choice.parallel,
        output_format=format,
        starts_in_reasoning=prompt.starts_in_reasoning,
        may_reason=prompt.may_reason or prompt.starts_in_reasoning,
        continues=source.continue_last,
    )


def _key(demands: Demands) -> bytes | str:
    try:
        return msgspec.json.encode(demands)
    except UnicodeEncodeError:
        return ascii(demands)


def _check_as_written(tool: Tool) -> None:
    """Our grammars read only what they know of a schema, so llguidance sees the whole of it."""
    fault = None
    if isinstance(tool.input_format, Lark):
        fault = fault_in(to_json({"grammars": [{"lark_grammar": tool.input_format.grammar}]}))
    elif tool.strict:
        fault = fault_in_rule(json_value(tool.parameters))
    if fault:
        raise Unfit(fault)


def _loosened(tool: Tool) -> Tool:
    return tool if tool.strict or tool.input_format else replace(tool, parameters={})


def _bad_tool(tool: Tool, fault: str) -> InvalidRequest:
    kind = "grammar" if tool.input_format else "schema"
    message = f"The {kind} of the tool {to_json(tool.name)} can't be enforced: {fault}"
    return InvalidRequest(message, param="tools")
