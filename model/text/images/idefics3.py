"""How Idefics3 and SmolVLM were trained to see an image, as their processor in transformers has it.

The image is scaled to a set size, stretched to whole tiles and cut up. A last tile shows all of it.
"""

from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, Annotated, Self

import msgspec

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.errors import StartupError
from tercet.model.protocol import Tile
from tercet.model.specs.config_fields import read_fields
from tercet.model.specs.families.idefics3 import Idefics3Config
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

_PLACEHOLDER = "<image>"
_IMAGE_BOUNDARY = "<fake_token_around_image>"
_GLOBAL_IMAGE = "<global-img>"
_LARGEST_SIZE = 4096
_LANCZOS = 1


class _Edge(msgspec.Struct, frozen=True):
    longest_edge: Annotated[int, msgspec.Meta(gt=0)]


class _ProcessorConfig(ProcessorConfig, frozen=True):
    size: _Edge | None = None
    max_image_size: _Edge | None = None
    do_image_splitting: bool = True


@dataclass(frozen=True)
class Idefics3Tiling(Tiling):
    in_template = _PLACEHOLDER
    needs_parts = True

    size: int  # of the scaled image's longer side
    side: int  # of a tile
    tile_tokens: int
    placeholder: int
    splits: bool
    resample: int

    @classmethod
    def read(cls, checkpoint: Checkpoint, vocabulary: Vocabulary, size: int | None) -> Self:
        """`size` is the operator's, if any."""
        model = read_fields(checkpoint.config, Idefics3Config)
        processor = read_processor_config(checkpoint.image_processor_config, _ProcessorConfig)
        side = model.vision_config.image_size
        if processor.max_image_size not in (None, _Edge(side)):
            raise unusable_processor(f"its max_image_size is not the vision encoder's {side}")
        if vocabulary.token_id(_PLACEHOLDER) != model.image_token_id:
            raise StartupError(
                f"The tokenizer's {_PLACEHOLDER} is not config.json's image_token_id, "
                f"{model.image_token_id}: use the files that came with these weights."
            )
        size = size or (processor.size.longest_edge if processor.size else 4 * side)
        return cls(
            min(size, _LARGEST_SIZE),
            side,
            model.tile_tokens,
            model.image_token_id,
            processor.do_image_splitting,
            _LANCZOS if processor.resample is None else processor.resample,
        )

    @property
    def description(self) -> str:
        most = self.grid(1, 1).tiles
        tiles = f"up to {most} tiles" if most > 1 else "one tile"
        return f"scaled to {self.size} pixels, as {tiles} of {self.tile_tokens} tokens"

    def grid(self, width: int, height: int, detail: str | None = None) -> Grid:
        # A ratio is always width over height: the rounding decides a pixel, or a row of tiles.
        if width >= height:
            short = int(self.size / (width / height))
            width, height = self.size, max(1, short + short % 2)
        else:
            short = int(self.size * (width / height))
            width, height = max(1, short + short % 2), self.size
        across = ceil(max(width, height) / self.side)
        if detail == "low" or not self.splits or across == 1:
            return Grid((width, height))
        if width >= height:
            rows = ceil(int(across * self.side / (width / height)) / self.side)
            return Grid((width, height), across, max(1, rows))
        columns = ceil(int(across * self.side * (width / height)) / self.side)
        return Grid((width, height), max(1, columns), across)

    def spell(self, grid: Grid) -> str:
        tile = _PLACEHOLDER * self.tile_tokens
        lines = (
            "".join(
                f"{_IMAGE_BOUNDARY}<row_{row}_col_{at}>{tile}" for at in range(1, grid.columns + 1)
            )
            for row in range(1, grid.rows + 1)
        )
        parts = "".join(f"{line}\n" for line in lines)
        separator = "\n" if parts else ""
        return parts + separator + f"{_IMAGE_BOUNDARY}{_GLOBAL_IMAGE}{tile}{_IMAGE_BOUNDARY}"

    def cut(self, image: "Image", grid: Grid) -> list[Tile]:
        side = self.side
        image = image.resize(grid.size, self.resample)
        if grid.rows:
            image = image.resize((grid.columns * side, grid.rows * side), self.resample)
        parts = (
            image.crop((left, top, left + side, top + side))
            for top in range(0, grid.rows * side, side)
            for left in range(0, grid.columns * side, side)
        )
        squares = *parts, image.resize((side, side), self.resample)
        return [Tile(0, self.tile_tokens, b"", square.tobytes()) for square in squares]
