"""The text side of a model: its vocabulary, its tool format, and how a request becomes a prompt.

A conversation is normalized and escaped, rendered by the chat template, and tokenized. Client text
that spells a special token stays text; only a raw completion's prompt is taken as written.

A `TextModel` doesn't change once loaded, so any number of threads may render at once.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.checkpoint.folder import read_text
from tercet.model.checkpoint.text_files import TemplateSources
from tercet.model.errors import StartupError
from tercet.model.specs.families import idefics3, qwen_vision
from tercet.model.specs.pooling import read_pooling
from tercet.model.text.constraints import marker_tokens
from tercet.model.text.format_detection import best_format, named_format, round_trip
from tercet.model.text.images import marks
from tercet.model.text.images.idefics3 import Idefics3Tiling
from tercet.model.text.images.qwen import QwenTiling
from tercet.model.text.images.tiling import Tiling
from tercet.model.text.infill import (
    infill_markers,
    lay_out_files,
    middle_stop_strings,
    middle_stop_tokens,
)
from tercet.model.text.picture import Picture, images_of
from tercet.model.text.pooling_prompts import PoolingPrompts
from tercet.model.text.prompt import Prompt
from tercet.model.text.templates.chat import (
    Chat,
    RenderedPrompt,
    Renderer,
    find_user_start,
    normalize,
)
from tercet.model.text.templates.jinja import ChatTemplate, template_for_images
from tercet.model.text.templates.template_renderer import TemplateRenderer
from tercet.model.text.tokenizer.escaping import SpecialTokenEscaper, reveal
from tercet.model.text.tokenizer.oversize import counting_limit, oversize_estimate
from tercet.model.text.tokenizer.vocabulary import Vocabulary, encodable
from tercet.model.text.tool_formats import TOOL_FORMATS, ToolFormat
from tercet.wire.errors import ContextOverflow, InvalidRequest, Unsupported
from tercet.wire.request import (
    ContextFile,
    Conversation,
    Infill,
    JsonSchema,
    OutputFormat,
    PoolingText,
    RawText,
    RawTokens,
    Source,
)

_RECIPE_FORMATS = ("deepseek_v4", "deepseek_v41")
_NO_TEMPLATE = (
    "This model has no chat template, so it only completes plain text. "
    "Start the server with --chat-template to hold conversations."
)
_ONLY_TOKENS = (
    "A message holds an image, and a gateway in completions mode can send only tokens. "
    "Start it with --upstream-api chat to pass images on."
)


@dataclass(frozen=True, slots=True)
class _Renderers:
    chat: Renderer
    tool_use: Renderer

    def with_format(self, tool_format: ToolFormat) -> "_Renderers":
        chat, tool_use = (
            each.with_format(tool_format) if isinstance(each, TemplateRenderer) else each
            for each in (self.chat, self.tool_use)
        )
        return _Renderers(chat, tool_use)


@dataclass(frozen=True, slots=True)
class TextModel:
    tool_format: ToolFormat
    vocabulary: Vocabulary
    stop_tokens: frozenset[int]
    notes: tuple[str, ...]  # for the start-up log, as are the warnings
    warnings: tuple[str, ...]
    tool_aliases: bool
    tiling: Tiling | None  # for a model that takes images
    _escaper: SpecialTokenEscaper
    _renderers: _Renderers | None
    _pooling_prompts: PoolingPrompts | None = None

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        *,
        format: str | None = None,
        chat_template: Path | None = None,
        tool_aliases: bool = True,
        image_size: int | None = None,
        takes_images: bool = True,
    ) -> Self:
        """Without `takes_images`, a model that has a vision encoder reads only text."""
        if format is not None and format not in TOOL_FORMATS:
            raise StartupError(f"Unknown format {format!r}: choose from {', '.join(TOOL_FORMATS)}.")
        pooling = read_pooling(checkpoint.config)
        vocabulary = Vocabulary(checkpoint.tokenizer(), allows_word_piece=pooling is not None)
        templates = _templates(checkpoint, chat_template)
        tool_format = TOOL_FORMATS[format] if format else _format_of(checkpoint, templates)
        tiling, image_faults = _tiling(checkpoint, vocabulary, image_size)
        renderers = _renderers(checkpoint, templates, tool_format, tiling)
        if not takes_images:
            tiling, image_faults = None, ()
        eos = checkpoint.named_tokens().get("eos_token", "")
        stop_tokens = _tokens_among(vocabulary, [eos]).union(checkpoint.eos_ids())
        warnings: tuple[str, ...] = () if pooling else (_NO_TEMPLATE,)
        if renderers:
            stops = [eos, *(vocabulary.decode([token]) for token in stop_tokens)]
            if format:
                trip = round_trip(renderers.tool_use, tool_format, stops)
            else:
                stated = checkpoint.tokenizer_config.get("response_template")
                trip = best_format(renderers.tool_use, tool_format, stops, stated)
            tool_format, warnings = trip.tool_format, trip.warnings
            renderers = renderers.with_format(tool_format)
            if not warnings:
                # Some checkpoints don't list the token with which their template ends a turn.
                # Gemma's newline is an added token too, and must not end every reply's first line.
                stop_tokens |= _tokens_among(vocabulary, [trip.turn_end.strip()])
        stop_tokens |= _tokens_among(vocabulary, tool_format.stop_markers)

        notes = []
        if renderers or not pooling:
            notes.append(
                f"Format: {tool_format.name} ({'from --format' if format else 'detected'})"
            )
        if renderers:
            notes.append(f"Prompts: by {renderers.tool_use.description}")
        if tiling:
            notes.append(f"Images: {tiling.description}")
        escaper = SpecialTokenEscaper(vocabulary, stop_tokens)
        return cls(
            tool_format,
            vocabulary,
            stop_tokens,
            tuple(notes),
            (*warnings, *image_faults),
            tool_aliases,
            tiling,
            escaper,
            renderers,
            PoolingPrompts(pooling, vocabulary, escaper) if pooling else None,
        )

    def render(
        self,
        source: Source,
        *,
        output_format: OutputFormat | None = None,
        limit: int | None = None,
    ) -> Prompt:
        """`output_format` is shown to some models, and enforces nothing.

        Text that is far over `limit` tokens raises `ContextOverflow`, and is never tokenized whole.
        """
        if limit and source.tokenization.keep_last:
            limit = counting_limit(limit)  # Only the prompt's end has to fit.
        self._refuse_far_too_long(source, limit)
        match source:
            case Conversation():
                try:
                    prompt = self._render_conversation(source, output_format, limit)
                except RecursionError as error:
                    raise InvalidRequest("A schema or an argument nests too deeply.") from error
            case RawText():
                prompt = self._from_text(source)
            case RawTokens():
                prompt = self._from_tokens(source)
            case PoolingText():
                assert self._pooling_prompts and limit  # The model's tasks have been checked.
                prompt = self._pooling_prompts.render(source, limit)
            case Infill():
                prompt = self._infill(source)
                if len(prompt.tokens) > (source.tokenization.keep_last or len(prompt.tokens)):
                    param = "truncate_prompt_tokens"
                    raise Unsupported(f"{param} can't cut a prompt with a suffix.", param=param)
        if not prompt.tokens:
            raise InvalidRequest("The prompt is empty.", param="prompt")
        return self._truncated(prompt, source.tokenization.keep_last)

    @property
    def marker_tokens(self) -> tuple[int, ...]:
        return marker_tokens(self.tool_format, self.vocabulary)

    def is_skippable(self, token: int, *, in_conversation: bool) -> bool:
        """Whether `skip_special_tokens` drops a token. The parser must still see its markers."""
        added = self.vocabulary.added.get(token)
        if added is None or not added.special:
            return False
        return not (in_conversation and self.tool_format.spells(added.content))

    def _render_conversation(
        self,
        conversation: Conversation,
        output_format: OutputFormat | None,
        limit: int | None,
    ) -> Prompt:
        if self._renderers is None:
            raise Unsupported(_NO_TEMPLATE, param="messages")
        if self.tiling and _has_unread_image(conversation):
            raise Unsupported(_ONLY_TOKENS, param="messages")
        if isinstance(output_format, JsonSchema):
            output_format = JsonSchema(self._escaper.hide_within(output_format.schema))
        chat = replace(normalize(conversation, self._escaper), output_format=output_format)
        renderer = self._renderers.tool_use if chat.tools else self._renderers.chat
        marked = renderer.render(chat)
        marked = replace(marked, user_start=find_user_start(chat, marked))
        rendered = self._with_pictures(marked, chat) if chat.pictures else marked
        self._refuse_far_too_long(RawText(rendered.text), limit)
        encoding = self._escaper.encode(rendered.text)
        bos = self._bos() if conversation.tokenization.add_special else []
        bos = [] if encoding.ids[:1] == bos else bos
        return Prompt(
            bos + encoding.ids if bos else encoding.ids,
            reveal(rendered.text),
            system_end=len(bos) + encoding.tokens_before(rendered.system_end),
            user_start=len(bos) + encoding.tokens_before(rendered.user_start),
            suffix_start=len(bos) + encoding.tokens_before(rendered.suffix_start),
            pictures=marks.in_order(marked.text, chat.pictures) if chat.pictures else (),
            starts_in_reasoning=rendered.starts_in_reasoning,
            may_reason=rendered.may_reason,
        )

    def _refuse_far_too_long(self, source: Source, limit: int | None) -> None:
        if limit and (estimate := oversize_estimate(source, self.vocabulary, limit)):
            raise ContextOverflow(estimate, limit)

    def _with_pictures(self, marked: RenderedPrompt, chat: Chat) -> RenderedPrompt:
        def spelt(end: int | None) -> str:
            assert self.tiling is not None
            return marks.spelt_out(marked.text[:end], chat.pictures, self.tiling)

        return replace(
            marked,
            text=spelt(None),
            system_end=len(spelt(marked.system_end)),
            user_start=len(spelt(marked.user_start)),
            suffix_start=len(spelt(marked.suffix_start)),
        )

    def _bos(self) -> list[int]:
        """The token that the tokenizer puts before a text, if it puts any."""
        return self.vocabulary.encode("", add_special=True)[:1]

    def _truncated(self, prompt: Prompt, keep_last: int | None) -> Prompt:
        if keep_last is None or len(prompt.tokens) <= keep_last:
            return prompt
        if prompt.pictures:
            param = "truncate_prompt_tokens"
            raise Unsupported(f"{param} can't cut a prompt that has images.", param=param)
        tokens = prompt.tokens[-keep_last:]
        suffix_start = max(prompt.suffix_start - (len(prompt.tokens) - keep_last), 0)
        text = self.vocabulary.decode(tokens)
        return replace(
            prompt, tokens=tokens, text=text, system_end=0, user_start=0, suffix_start=suffix_start
        )

    def _from_text(self, source: RawText) -> Prompt:
        add_special = bool(source.text) and source.tokenization.add_special is not False
        tokens = self.vocabulary.encode(source.text, add_special=add_special)
        # A client that has applied the chat template itself has written the BOS already.
        if add_special and tokens[:1] == tokens[1:2] == self._bos():
            tokens = tokens[1:]
        return Prompt(tokens, encodable(source.text), suffix_start=len(tokens))

    def _from_tokens(self, source: RawTokens) -> Prompt:
        size = self.vocabulary.size
        for token in source.tokens:
            if not 0 <= token < size:
                raise InvalidRequest(
                    f"Token {token} is not in the vocabulary, which runs from 0 to {size - 1}.",
                    param="prompt",
                )
        tokens = list(source.tokens)
        return Prompt(tokens, self.vocabulary.decode(tokens), suffix_start=len(tokens))

    def _infill(self, source: Infill) -> Prompt:
        markers, hide = infill_markers(self.vocabulary), self._escaper.hide
        files = [ContextFile(hide(file.name), hide(file.text)) for file in source.files]
        # A model with no middle marker has the prefix last in any case.
        suffix_first = source.order == "spm" or markers.middle is None
        cut = len(source.prefix) - (0 if suffix_first else source.typed)
        text = (
            lay_out_files(files, self.vocabulary)
            + markers.lay_out(
                hide(source.prefix[:cut]), hide(source.suffix), suffix_first=suffix_first
            )
            + hide(source.prefix[cut:])
        )
        bos = [] if source.tokenization.add_special is False else self._bos()
        tokens = bos + self._escaper.encode(text).ids
        return Prompt(
            tokens,
            reveal(text),
            suffix_start=len(tokens),
            stop=middle_stop_strings(source.suffix),
            stop_tokens=middle_stop_tokens(self.vocabulary),
        )


def _has_unread_image(conversation: Conversation) -> bool:
    """A local engine decodes every image before rendering, and a gateway decodes none.

    An image in a tool result doesn't count, because it is replaced by a notice.
    """
    images = images_of(conversation)
    return any(role != "tool" and not isinstance(image, Picture) for role, image in images)


def _tiling(
    checkpoint: Checkpoint, vocabulary: Vocabulary, size: int | None
) -> tuple[Tiling | None, tuple[str, ...]]:
    """With any warning. Qwen is mostly used for text, which a fault here must not prevent."""
    if checkpoint.config.get("model_type") in idefics3.MODEL_TYPES:
        return Idefics3Tiling.read(checkpoint, vocabulary, size), ()
    if not qwen_vision.states_encoder(checkpoint.config):
        return None, ()
    try:
        return QwenTiling.read(checkpoint, vocabulary, size), ()
    except StartupError as error:
        return None, (f"This model will read only text. {error}",)


def _templates(checkpoint: Checkpoint, override: Path | None) -> TemplateSources | None:
    if override is not None:
        source = read_text(override)
        return TemplateSources(source, source)
    return (
        None
        if checkpoint.config.get("model_type") in _RECIPE_FORMATS
        else checkpoint.chat_templates()
    )


def _format_of(checkpoint: Checkpoint, templates: TemplateSources | None) -> ToolFormat:
    return named_format(
        str(checkpoint.config.get("model_type")), templates.tool_use if templates else ""
    )


def _renderers(
    checkpoint: Checkpoint,
    templates: TemplateSources | None,
    tool_format: ToolFormat,
    tiling: Tiling | None,
) -> _Renderers | None:
    if templates is not None:
        compiled = partial(template_for_images, tiling=tiling) if tiling else ChatTemplate
        by_source = {
            source: TemplateRenderer(compiled(source, checkpoint.named_tokens()), tool_format)
            for source in {templates.chat, templates.tool_use}
        }
        return _Renderers(by_source[templates.chat], by_source[templates.tool_use])
    names = (tool_format.name, checkpoint.config.get("model_type"))
    version = next((name for name in names if name in _RECIPE_FORMATS), None)
    if version is None:
        return None
    from tercet.model.text.templates.deepseek_renderer import DeepseekRenderer

    # The retrained V4 checkpoints differ from the preview's by their drafter's settings. A GGUF
    # file has none of those, but its template has the prompt for their added level of effort.
    own = checkpoint.chat_templates()
    retrained = any(key.startswith("dspark_") for key in checkpoint.config) or (
        own is not None and "Reasoning Effort: Beyond maximum" in own.chat
    )
    v41 = version == "deepseek_v41"
    renderer = DeepseekRenderer(v41=v41, preview=not (v41 or retrained))
    return _Renderers(renderer, renderer)


def _tokens_among(vocabulary: Vocabulary, spellings: Iterable[str]) -> frozenset[int]:
    spelt = (vocabulary.token_id(spelling) for spelling in spellings)
    return frozenset(token for token in spelt if token is not None)
