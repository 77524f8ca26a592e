"""Renders prompts with a model's own chat template.

A history that the template can render reaches it unchanged, so the prompt equals that of
transformers' `apply_chat_template`. Any other history gets only the rewrites that this template
needs. Words of our own about tools are added only if the template doesn't list tools.
"""

from contextlib import suppress
from dataclasses import replace

from tercet.model.text.json_codec import to_json
from tercet.model.text.schemas import ToolSchema
from tercet.model.text.templates import rewrites, tool_prompt
from tercet.model.text.templates.capabilities import (
    TOOL_LOOP,
    USER,
    TemplateCapabilities,
    effort_switches,
    probe,
    thinking_switches,
)
from tercet.model.text.templates.chat import Chat, RenderedPrompt, shared_length
from tercet.model.text.templates.jinja import ChatTemplate, TemplateFailed, message
from tercet.model.text.templates.rewrites import Turns
from tercet.model.text.tool_formats import ToolFormat
from tercet.wire.errors import InvalidRequest, Unsupported
from tercet.wire.request import Effort, Json

_END_OF_PREFILL = "TercetContinuesHere"


class TemplateRenderer:
    def __init__(
        self,
        template: ChatTemplate,
        tool_format: ToolFormat,
        supports: TemplateCapabilities | None = None,
    ) -> None:
        self._template = template
        self._format = tool_format
        self.supports = supports or probe(template)
        spells_calls = any(opener in template.source for opener in tool_format.openers)
        self._knows_tools = self.supports.tool_list or spells_calls
        # The template has code for calls in some other syntax, which none of our probes could run.
        self.has_unknown_calls = "tool_calls" in template.source and not (
            self.supports.calls or spells_calls or tool_format.calls_are_stated
        )
        opener = tool_format.think_open
        mentions_opener = opener is not None and opener in template.source
        self.is_reasoning_model = (
            self.supports.reasoning or mentions_opener or tool_format.think_tags_are_stated
        )
        self.supports = replace(self.supports, efforts=self._readable_efforts())

    def with_format(self, tool_format: ToolFormat) -> "TemplateRenderer":
        if tool_format is self._format:
            return self
        return TemplateRenderer(self._template, tool_format, self.supports)

    def probe(self, turns: Turns, add_generation_prompt: bool) -> str:
        """The template's own text for a history, with thinking on. It is empty if that fails."""
        with suppress(TemplateFailed):
            chat = Chat((), thinking=True)
            return self._text(turns, chat, add_generation_prompt=add_generation_prompt)
        return ""

    def _readable_efforts(self) -> tuple[Effort, ...]:
        """K2-Horizon has other think tags for its lower efforts, and a format reads one pair."""
        opener, efforts = self._format.think_open, self.supports.efforts
        if not opener or not efforts or not self.probe([USER], True).rstrip().endswith(opener):
            return efforts
        endings = (
            self._generation_prompt([USER], Chat((), thinking=True, effort=e)) for e in efforts
        )
        return tuple(e for e, ending in zip(efforts, endings, strict=True) if opener in ending)

    @property
    def description(self) -> str:
        if self.supports.tool_list:
            return "the chat template"
        addition = "a list of the tools" if self._knows_tools else "our own tool prompt"
        return f"the chat template, with {addition}"

    def render(self, chat: Chat) -> RenderedPrompt:
        if self.supports.tool_list and not self.supports.references:
            chat = replace(chat, tools=tuple(map(self._without_references, chat.tools)))
        try:
            try:
                return self._render(chat)
            except TemplateFailed:
                if not chat.tools:
                    raise
                # Templates that turn a schema into prose trip over the less common keywords.
                return self._render(replace(chat, tools=tuple(map(_outline, chat.tools))))
        except TemplateFailed as error:
            raise InvalidRequest(
                f"The model's chat template refused this conversation: {error}", param="messages"
            ) from error

    def _without_references(self, function: Json) -> Json:
        """For a template that turns a schema into a notation of its own, and knows no `$ref`."""
        schema = ToolSchema(function["parameters"])
        keys = schema.referenced_keys()
        if keys is None:
            return function
        inlined = function | {"parameters": schema.inlined()}
        with suppress(TemplateFailed):
            text = self._text([USER], Chat((), (inlined,)))
            if all(key in text for key in keys):
                return inlined
        # Such notations also give up on some nested objects, as gpt-oss's does inside an array.
        whole = f"JSON Schema of the parameters: {to_json(function['parameters'])}"
        return inlined | {"description": f"{function['description']} {whole}".lstrip()}

    def _render(self, chat: Chat) -> RenderedPrompt:
        turns = self._rewritten(chat.turns, chat)
        if chat.continues:
            return self._continuation(turns, chat)
        text = self._text(turns, chat)
        suffix = self._generation_prompt(turns, chat)
        suffix_start = len(text) - shared_length(suffix[::-1], text[::-1])
        system_end = min(self._system_end(text, chat), suffix_start)
        if not text.endswith(self._format.reply_start):
            text += self._format.reply_start
        addition, opened, may_reason = self._reasoning_state(suffix, turns, chat)
        return RenderedPrompt(text + addition, system_end, suffix_start, opened, may_reason)

    def _reasoning_state(self, suffix: str, turns: Turns, chat: Chat) -> tuple[str, bool, bool]:
        """Make the prompt do what the request asks about reasoning, if the template has not.

        Returns the text to add after the generation prompt `suffix`, whether the reply then starts
        in reasoning, and whether it may reason at all.
        """
        opener, closer = self._format.think_open, self._format.think_close
        if opener is None or closer is None:
            return "", False, False
        opened = suffix.rstrip().endswith(opener)
        if not opened and (closer in suffix or not self.is_reasoning_model):
            return "", False, False
        default = self.supports.thinks_by_default
        if not opened and default is not None:
            wanted = default if chat.thinking is None else chat.thinking
            if wanted and not default and self._ignores_thinking_switch(turns, chat):
                return opener, True, True
            return "", False, wanted
        if chat.thinking is False and not self.supports.efforts:
            # The template can turn reasoning neither off nor down, so it gets an empty thought.
            return self._empty_thought(suffix, opened=opened), False, False
        return "", opened, True

    def _ignores_thinking_switch(self, turns: Turns, chat: Chat) -> bool:
        """Granite's switch only changes its default system text, and only if there are no tools."""
        stand_in = [*rewrites.split_head(turns)[0], USER]
        on, off = (
            self._text(
                stand_in,
                replace(chat, arguments=chat.arguments | thinking_switches(self._template, value)),
            )
            for value in (True, False)
        )
        return on == off

    def _empty_thought(self, suffix: str, *, opened: bool) -> str:
        opener, closer = self._format.think_open or "", self._format.think_close or ""
        if not opened:
            return opener + closer
        # Where the tags stand on lines of their own, a blank line follows them.
        return closer + ("\n\n" if suffix.endswith("\n") else "")

    def _continuation(self, turns: Turns, chat: Chat) -> RenderedPrompt:
        """Render the last turn as if it went on, and cut the prompt where it really ends."""
        *earlier, last = turns
        in_reasoning = not last.text
        if in_reasoning:
            last = replace(last, reasoning=last.reasoning + _END_OF_PREFILL)
        else:
            last = replace(last, text=last.text + _END_OF_PREFILL)
        whole = self._text([*earlier, last], chat, add_generation_prompt=False)
        text, found, _ = whole.rpartition(_END_OF_PREFILL)
        if not found:
            raise Unsupported(
                "The model's chat template doesn't print the message to be continued.",
                param="messages",
            )
        system_end = self._system_end(text, chat)
        return RenderedPrompt(text, system_end, len(text), in_reasoning, in_reasoning)

    def _rewritten(self, turns: Turns, chat: Chat) -> Turns:
        supports = self.supports
        if chat.tools and not supports.tool_list:
            if self._knows_tools:
                addition = tool_prompt.declarations(chat.tools, self._format)
            else:
                addition = tool_prompt.instructions(chat, self._format)
            turns = rewrites.with_one_system_text(turns, addition)
        if not supports.late_system:
            turns = rewrites.with_one_system_text(turns)
            turns = rewrites.without_late_system(turns, into_results=True)
        if supports.calls:
            turns = self._with_renderable_calls(turns)
            if self._format.name == "lfm2" and not supports.escapes_arguments:
                turns = rewrites.with_escaped_calls_as_text(turns, self._format)
        elif self._knows_tools:
            turns = rewrites.with_calls_as_text(turns, self._format)
            if not supports.tool_role:
                turns = rewrites.with_results_as_user_turns(turns)
        else:
            turns = tool_prompt.with_results_explained(turns, chat, self._format)
        if not supports.empty_reply:
            turns = rewrites.without_empty_replies(turns)
        if not supports.any_first_turn or not turns:
            turns = rewrites.with_user_first(turns)
        if not supports.system:
            turns = rewrites.without_system(turns)
        if not supports.reply_after_reply and not chat.continues:
            turns = rewrites.with_user_last(turns)
        return turns if supports.any_order else rewrites.alternating(turns)

    def _with_renderable_calls(self, turns: Turns) -> Turns:
        supports = self.supports
        if not supports.text_beside_reasoning:
            turns = rewrites.with_text_as_reasoning(turns)
        if not supports.parallel_calls:
            turns = rewrites.with_one_call_a_turn(turns)
        if self._format.name == "kimi_k2":
            return rewrites.with_named_ids(turns, count_across_turns=supports.prints_call_ids)
        return turns if supports.any_call_id else rewrites.with_short_ids(turns)

    def _generation_prompt(self, turns: Turns, chat: Chat) -> str:
        """The text that `add_generation_prompt` appends.

        A short stand-in for the history spares a second full rendering. The system text stays,
        because SmolLM3's template takes `/think` and `/no_think` from it.
        """
        head, _ = rewrites.split_head(turns)
        stand_in = [*head, *(TOOL_LOOP if turns[-1].role == "tool" else [USER])]
        without_tools = replace(chat, tools=())
        closed = self._text(stand_in, without_tools, add_generation_prompt=False)
        opened = self._text(stand_in, without_tools)
        return opened[shared_length(closed, opened) :]

    def _system_end(self, text: str, chat: Chat) -> int:
        """The length of the prefix that all prompts with this system text and tools share."""
        head, _ = rewrites.split_head(chat.turns)
        turns = self._rewritten([*head, USER], chat)
        other = self._text(turns, chat, add_generation_prompt=False).rpartition(USER.text)[0]
        return shared_length(other, text)

    def _text(self, turns: Turns, chat: Chat, *, add_generation_prompt: bool = True) -> str:
        supports = self.supports
        messages = [
            message(
                turn,
                reasoning_as_block=supports.reasoning_as_block,
                needs_reasoning=supports.needs_reasoning,
            )
            for turn in turns
        ]
        tools = chat.tools if supports.tool_list else ()
        return self._template.render(
            messages,
            tools or (None if supports.takes_null_tools else []),
            add_generation_prompt=add_generation_prompt,
            arguments=self._switches(chat) | chat.arguments,
            day=chat.day,
        )

    def _switches(self, chat: Chat) -> Json:
        """The template arguments for the request's reasoning, under every family's names."""
        switches = {} if chat.thinking is None else thinking_switches(self._template, chat.thinking)
        if chat.keep_reasoning:
            switches |= {"preserve_thinking": True, "clear_thinking": False, "drop_thinking": False}
        effort = self._effort(chat)
        return switches | effort_switches(effort) if effort else switches

    def _effort(self, chat: Chat) -> str | None:
        supports = self.supports
        if chat.thinking is False:
            return supports.no_effort or supports.nearest_effort("minimal")
        if chat.effort:
            return supports.nearest_effort(chat.effort)
        return (
            supports.nearest_effort("medium") if chat.thinking and supports.needs_effort else None
        )


def _outline(function: Json) -> Json:
    """A copy of a function whose parameters have only a plain type and a description."""
    schema = function["parameters"]
    properties, required = schema.get("properties"), schema.get("required")
    outlines = {
        name: {
            keyword: value
            for keyword, value in (part.items() if isinstance(part, dict) else ())
            if keyword in ("type", "description") and isinstance(value, str)
        }
        for name, part in (properties.items() if isinstance(properties, dict) else ())
    }
    names = required if isinstance(required, list) else []
    return function | {"parameters": {"type": "object", "properties": outlines, "required": names}}
