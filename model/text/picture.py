"""An image's stages between a request and a prompt, and the limits on a request's images.

A dialect gives an `Image`, which is only a URL. A remote one becomes `Downloaded`. One that the
image processor has decoded becomes a `Picture`, and only those reach a prompt.
"""

from dataclasses import dataclass, field

from tercet.wire.request import Conversation, Image, Role

MAX_IMAGES = 100  # in one request
_STEPS_PER_LIMIT = 4
MAX_BYTES = 32 * 2**20
TOO_MANY_BYTES = f"it is over {MAX_BYTES // 2**20} MiB"


class BadImage(Exception):
    """The message is the cause, as a clause: "it is truncated"."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Downloaded(Image):
    data: bytes = field(default=b"", repr=False)
    fault: str | None = None


@dataclass(frozen=True, slots=True)
class Grid:
    """How an image is cut into tiles. A last tile, after any in the grid, shows the whole image."""

    size: tuple[int, int]  # the width and height that the image is scaled to first
    columns: int = 0
    rows: int = 0

    @property
    def tiles(self) -> int:
        return self.columns * self.rows + 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Picture(Image):
    """An image that is known to decode."""

    data: bytes = field(repr=False)
    digest: bytes  # of the file and its owner
    grid: Grid


def images_of(conversation: Conversation) -> list[tuple[Role, Image]]:
    return [(m.role, p) for m in conversation.messages for p in m.content if isinstance(p, Image)]


def within_limit(conversation: Conversation) -> dict[int, Image]:
    """The images to read, numbered from 1. An agent must see its latest screenshot.

    So past the limit the oldest images in tool results are dropped, or the oldest of any kind if
    the request allows truncation. They go a quarter at a time, because each drop changes an early
    part of the prompt, and the prefix cache then misses. The latest message with images loses no
    more than it must.
    """
    ranked = sorted(
        (role != "tool" and not conversation.truncate, number, image)
        for number, (role, image) in enumerate(images_of(conversation), 1)
    )
    room = MAX_IMAGES - sum(must_stay for must_stay, _, _ in ranked)
    excess, step = max(0, len(ranked) - MAX_IMAGES), max(1, room // _STEPS_PER_LIMIT)
    counts = (sum(isinstance(p, Image) for p in m.content) for m in reversed(conversation.messages))
    earlier = len(ranked) - next(filter(None, counts), 0)
    further = sum(number <= earlier for _, number, _ in ranked[excess:][: -excess % step])
    return {number: image for _, number, image in ranked[excess + further :]}


def is_remote(image: Image) -> bool:
    return image.url[:8].lower().startswith(("http://", "https://"))
