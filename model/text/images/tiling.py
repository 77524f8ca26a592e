"""`Tiling`: how a family scales an image, cuts it into tiles, and spells it in a prompt."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

import msgspec

from tercet.model.errors import StartupError
from tercet.model.protocol import Tile
from tercet.model.text.picture import Grid

if TYPE_CHECKING:
    from PIL.Image import Image


class Tiling(ABC):
    in_template: ClassVar[str]  # what a chat template prints for an image
    # The family's templates take every message as a list of parts, even one that has only text.
    needs_parts: ClassVar[bool]
    placeholder: int  # the token that a tile's embeddings replace

    @property
    @abstractmethod
    def description(self) -> str:
        """For the start-up log."""

    @abstractmethod
    def grid(self, width: int, height: int, detail: str | None = None) -> Grid: ...

    @abstractmethod
    def spell(self, grid: Grid) -> str:
        """The text that stands for the image in a prompt."""

    @abstractmethod
    def cut(self, image: "Image", grid: Grid) -> list[Tile]:
        """The tiles, which have no start and no key yet."""


class ProcessorConfig(msgspec.Struct, frozen=True):
    """The keys of preprocessor_config.json that all families share."""

    resample: Literal[0, 1, 2, 3, 4, 5] | None = None  # Pillow's number for the filter
    do_resize: bool = True
    do_rescale: bool = True
    do_normalize: bool = True
    rescale_factor: float = 1 / 255
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_std: tuple[float, ...] = (0.5, 0.5, 0.5)

    @property
    def is_as_published(self) -> bool:
        """Our vision encoders always map the values 0 to 255 onto -1 to 1."""
        steps = self.do_resize and self.do_rescale and self.do_normalize
        halves = {*self.image_mean, *self.image_std} == {0.5}
        return steps and halves and abs(self.rescale_factor * 255 - 1) < 1e-6


Config = TypeVar("Config", bound=ProcessorConfig)


def read_processor_config(settings: Any, kind: type[Config]) -> Config:
    try:
        processor = msgspec.convert(settings, kind, strict=False)
    except msgspec.ValidationError as error:
        raise unusable_processor(str(error).replace("$.", "")) from None
    if not processor.is_as_published:
        raise unusable_processor(
            "it doesn't scale images and their values as the published models do"
        )
    return processor


def unusable_processor(cause: str) -> StartupError:
    return StartupError(
        f"The image processor's settings (preprocessor_config.json) can't be used: {cause}. "
        "Use those that came with these weights."
    )
