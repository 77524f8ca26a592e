"""A chat template, compiled in a sandbox with the environment that transformers gives it."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tercet.model.errors import StartupError
from tercet.model.text.images.marks import as_parts, mark
from tercet.model.text.images.tiling import Tiling
from tercet.model.text.templates.chat import Turn
from tercet.model.text.tokenizer import escaping
from tercet.wire.interruption import check_interrupted
from tercet.wire.limits import MAX_TEMPLATE_SECONDS, OverLimit
from tercet.wire.request import Json

ANY_DAY = date(2000, 1, 1)  # for probes, whose results are compared with each other

_DICT_ATTRIBUTES = frozenset(dir(dict))
_TICKS_PER_CHECK = 64
# The name of a filter, and of a variable. With its space, no template can spell it.
_TIMER = "tercet timer"


class TemplateFailed(Exception):
    """The template raised an error, on purpose or not."""


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters |= {"tojson": _to_json, "from_json": json.loads, _TIMER: _tick}
        sandbox.globals |= {"raise_exception": _raise, **named_tokens}
        try:
            self._template = sandbox.from_string(_with_ticks(sandbox.parse(source)))
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template has an error on line {error.lineno} ({error.message}): "
                "pass a correct one with --chat-template."
            ) from error
        self._template.globals = dict(self._template.globals)  # a ChainMap, slow to copy each time

    def render(
        self,
        messages: Sequence[Json],
        functions: Sequence[Json] | None,
        *,
        add_generation_prompt: bool,
        arguments: Mapping[str, Any],
        day: date = ANY_DAY,
    ) -> str:
        """The template's clock has no time of day, or no two prompts would share a prefix."""
        tools = functions and [{"type": "function", "function": entry} for entry in functions]
        variables = {
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            _TIMER: _Timer(),
        }
        defaults = {"documents": None, "strftime_now": day.strftime}
        try:
            return self._template.render({**defaults, **arguments, **variables})
        except OverLimit:
            raise
        except Exception as error:  # a template is a program, and can fail like any other
            raise TemplateFailed(escaping.reveal(" ".join(str(error).split()))) from error


class _Timer:
    """Stops one run of a template that takes too long, or whose request has been interrupted."""

    def __init__(self) -> None:
        self.ticks = 0
        self._deadline = time.thread_time() + MAX_TEMPLATE_SECONDS

    def check(self) -> None:
        check_interrupted()
        if time.thread_time() > self._deadline:
            cost = f"takes over {MAX_TEMPLATE_SECONDS} s for this many messages"
            raise OverLimit(f"The model's chat template {cost}.", param="messages")


def _with_ticks(template: nodes.Template) -> nodes.Template:
    """Make every body that can run again and again start with a tick, whether it prints or not."""
    repeatable = (nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)
    for node in list(template.find_all(repeatable)):
        assert isinstance(node, repeatable)
        tick = nodes.ExprStmt(nodes.Filter(nodes.Const(None), _TIMER, [], [], None, None))
        node.body.insert(0, tick.set_lineno(node.lineno))
    return template


@jinja2.pass_context
def _tick(context: Context, _: None) -> None:
    timer: _Timer = context.parent[_TIMER]
    timer.ticks += 1
    if timer.ticks % _TICKS_PER_CHECK == 0:
        timer.check()


def message(turn: Turn, *, reasoning_as_block: bool = False, needs_reasoning: bool = False) -> Json:
    """A turn as an OpenAI-style message. Empty keys are left out, as templates test for them."""
    shaped: Json = {"role": turn.role, "content": turn.text}
    if turn.reasoning and reasoning_as_block:
        shaped["content"] = [
            {"type": "thinking", "thinking": turn.reasoning},
            {"type": "text", "text": turn.text},
        ]
    elif turn.reasoning or (needs_reasoning and turn.role == "assistant"):
        shaped |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning)
    if turn.calls:
        shaped["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in turn.calls
        ]
    if turn.call_id is not None:
        shaped["tool_call_id"] = turn.call_id
    return shaped


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja reads `message.role` by way of an AttributeError, which is most of a render's time.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # These two types are read in inner loops, where the full check is slow.
        if type(obj) in (LoopContext, Namespace):
            return not attr.startswith("_")
        # Kimi's template uses a list as a queue. That is safe, because no list that a template can
        # reach outlives the request.
        is_queue = type(obj) is list and attr in ("append", "pop")
        return is_queue or super().is_safe_attribute(obj, attr, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and only prints its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    text = json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if ensure_ascii:
        for sequence in escaping.SEQUENCES:
            text = text.replace(json.dumps(sequence)[1:-1], sequence)
    return text


def _raise(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def template_for_images(
    source: str, named_tokens: Mapping[str, str], tiling: Tiling
) -> ChatTemplate:
    """Most vision models' templates take a message's content as a list of text and image parts.

    A template that doesn't gets plain text, in which an image's mark stands in for the part.
    """
    template = _PartsTemplate(source, named_tokens, tiling.needs_parts)
    probe = [{"role": "user", "content": mark(0)}]
    with suppress(TemplateFailed):
        if tiling.in_template + mark(0) in template.render(
            probe, None, add_generation_prompt=True, arguments={}
        ):
            return template
    return ChatTemplate(source, named_tokens)


class _PartsTemplate(ChatTemplate):
    """Unless the template `needs_parts`, only a user's message that has an image is given so."""

    def __init__(self, source: str, named_tokens: Mapping[str, str], needs_parts: bool) -> None:
        super().__init__(source, named_tokens)
        self._needs_parts = needs_parts

    def _in_parts(self, message: Json) -> Json:
        if not isinstance(text := message["content"], str):
            return message
        has_image = message["role"] == "user" and escaping.IMAGE_MARK in text
        return message | {"content": as_parts(text)} if self._needs_parts or has_image else message

    def render(
        self,
        messages: Sequence[Json],
        functions: Sequence[Json] | None,
        *,
        add_generation_prompt: bool,
        arguments: Mapping[str, Any],
        day: date = ANY_DAY,
    ) -> str:
        return super().render(
            list(map(self._in_parts, messages)),
            functions,
            add_generation_prompt=add_generation_prompt,
            arguments=arguments,
            day=day,
        )
