"""How Qwen3.5 and later were trained to see an image, as their processor in transformers has it.

An image is one tile of about its own size and shape. Its sides are rounded to whole tokens, and it
is scaled only if it would otherwise have too few tokens or too many.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import msgspec

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.errors import StartupError
from tercet.model.protocol import Tile
from tercet.model.specs.config_fields import Count, read_fields
from tercet.model.specs.families.qwen_vision import VisionConfig
from tercet.model.text.images.tiling import (
    ProcessorConfig,
    Tiling,
    read_processor_config,
    unusable_processor,
)
from tercet.model.text.picture import Grid
from tercet.model.text.tokenizer.vocabulary import Vocabulary

if TYPE_CHECKING:
    from PIL.Image import Image

_START, _PLACEHOLDER, _END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
_BICUBIC = 3
_LOW_DETAIL_SIDE = 512


class _Area(msgspec.Struct, frozen=True):
    """Despite their names these count pixels. The defaults are the published models'."""

    shortest_edge: Count = 256**2
    longest_edge: Count = 4096**2


class _ProcessorConfig(ProcessorConfig, frozen=True):
    size: _Area | None = None
    min_pixels: Count | None = None  # These two are older, and override `size`.
    max_pixels: Count | None = None
    patch_size: Count | None = None
    merge_size: Count | None = None


@dataclass(frozen=True)
class QwenTiling(Tiling):
    in_template = _START + _PLACEHOLDER + _END
    needs_parts = False

    token_side: int  # pixels across one token
    min_pixels: int
    max_pixels: int
    longest_side: int | None
    placeholder: int
    resample: int

    @classmethod
    def read(cls, checkpoint: Checkpoint, vocabulary: Vocabulary, size: int | None) -> Self:
        """`size` is the operator's, if any."""
        vision = read_fields(checkpoint.config["vision_config"], VisionConfig)
        processor = read_processor_config(checkpoint.image_processor_config, _ProcessorConfig)
        sizes = vision.patch_size, vision.spatial_merge_size
        if (processor.patch_size or sizes[0], processor.merge_size or sizes[1]) != sizes:
            raise unusable_processor("its patch_size or merge_size is not the vision encoder's")
        start, placeholder, end = map(vocabulary.token_id, (_START, _PLACEHOLDER, _END))
        stated = checkpoint.config.get("image_token_id", placeholder)
        if start is None or placeholder is None or end is None or placeholder != stated:
            raise StartupError(
                f"The tokenizer lacks one of {cls.in_template}, or they are not config.json's "
                "tokens: use the files that came with these weights."
            )
        area, side = processor.size or _Area(), vision.token_side
        return cls(
            side,
            processor.min_pixels or area.shortest_edge,
            min(processor.max_pixels or area.longest_edge, vision.max_tokens(size) * side**2),
            size,
            placeholder,
            _BICUBIC if processor.resample is None else processor.resample,
        )

    @property
    def description(self) -> str:
        side, longest = self.token_side, self.longest_side
        scaled = f"scaled to at most {longest} pixels, with " if longest else ""
        return f"{scaled}a token for each {side} by {side} pixels, up to {self._max_tokens} tokens"

    @property
    def _max_tokens(self) -> int:
        return max(1, self.max_pixels // self.token_side**2)

    def grid(self, width: int, height: int, detail: str | None = None) -> Grid:
        side, area = self.token_side, width * height
        least, most = float(min(self.min_pixels, self.max_pixels)), float(self.max_pixels)
        for limit in filter(None, (self.longest_side, _LOW_DETAIL_SIDE * (detail == "low"))):
            at_limit = area * (limit / max(width, height)) ** 2
            least = min(least, at_limit)
            most = min(most, at_limit) if at_limit < area else most
        # The order of the divisions is transformers', since the rounding decides a row of tokens.
        columns, rows = round(width / side), round(height / side)
        if columns * rows * side**2 > most:
            shrink = math.sqrt(area / most)
            columns, rows = (max(1, math.floor(each / shrink / side)) for each in (width, height))
        elif columns * rows * side**2 < least:
            stretch = math.sqrt(least / area)
            columns, rows = (math.ceil(each * stretch / side) for each in (width, height))
        # Rounding up, as for a very thin image, must not pass what the memory plan allows for.
        if columns >= rows:
            rows = min(rows, math.isqrt(self._max_tokens))
            columns = min(columns, self._max_tokens // rows)
        else:
            columns = min(columns, math.isqrt(self._max_tokens))
            rows = min(rows, self._max_tokens // columns)
        return Grid((columns * side, rows * side))

    def spell(self, grid: Grid) -> str:
        return _START + _PLACEHOLDER * self._tokens(grid) + _END

    def cut(self, image: "Image", grid: Grid) -> list[Tile]:
        pixels = image.resize(grid.size, self.resample).tobytes()
        return [Tile(0, self._tokens(grid), b"", pixels, grid.size[0] // self.token_side)]

    def _tokens(self, grid: Grid) -> int:
        return math.prod(grid.size) // self.token_side**2
