"""The image processor: checks a conversation's images, and cuts a prompt's images into tiles.

Any thread may call it. A bad image is a 400, except in a tool result, where it becomes a notice,
because an agent sends its results again with every turn. For the same reason the sizes and tiles of
recent images are cached. The caches are keyed by owner too, or the time of a reply would tell one
API key which images another has sent.
"""

import threading
from collections.abc import Callable
from dataclasses import replace
from hashlib import blake2b
from itertools import count

from cachetools import LRUCache, cached
from msgspec import structs

from tercet.model.protocol import Tile
from tercet.model.text.images.decoding import decode
from tercet.model.text.images.tiling import Tiling
from tercet.model.text.picture import (
    MAX_IMAGES,
    BadImage,
    Downloaded,
    Picture,
    images_of,
    is_remote,
    within_limit,
)
from tercet.model.text.prompt import Prompt
from tercet.wire.documents import Unreadable, file_bytes, notice
from tercet.wire.errors import InvalidRequest
from tercet.wire.request import Conversation, Image, Message

_CACHED_SIZES = 4096
_CACHED_TILE_BYTES = 256 * 2**20
_TOO_MANY = f"a request may hold at most {MAX_IMAGES} images"

CancelCheck = Callable[[], None]  # called before each image, and raises to give up


def _never_cancelled() -> None:
    pass


class ImageProcessor:
    def __init__(self, tiling: Tiling) -> None:
        self._tiling = tiling
        # A digest covers the file and its owner. No lock is held while an image is decoded.
        self._size = cached(
            LRUCache(_CACHED_SIZES), key=lambda digest, data: digest, lock=threading.Lock()
        )(lambda digest, data: decode(data).size)
        self._tiles = cached(
            LRUCache(_CACHED_TILE_BYTES, _pixel_bytes),
            key=lambda picture, owner: (picture.digest, picture.grid),
            lock=threading.Lock(),
        )(self._cut)

    def inspect(
        self,
        conversation: Conversation,
        owner: str | None = None,
        check_cancelled: CancelCheck = _never_cancelled,
    ) -> Conversation:
        """Give a `Picture`, or a notice, for each image. With no owner, nothing is kept."""
        _check_count(conversation)
        numbers, wanted = count(1), within_limit(conversation)

        def read(image: Image, message: Message) -> Picture | str:
            check_cancelled()
            number = next(numbers)
            if number not in wanted:
                return notice("image", _TOO_MANY)
            try:
                return self._picture(image, owner)
            except BadImage as fault:
                if message.role == "tool":
                    return notice("image", str(fault))
                raise _refusal(number, str(fault)) from None

        messages = (
            replace(m, content=tuple(p if isinstance(p, str) else read(p, m) for p in m.content))
            for m in conversation.messages
        )
        return replace(conversation, messages=tuple(messages))

    def with_tiles(
        self, prompt: Prompt, owner: str, check_cancelled: CancelCheck = _never_cancelled
    ) -> Prompt:
        tiles, end = [], 0
        for picture in prompt.pictures:
            check_cancelled()
            for tile in self._tiles(picture, owner):
                start = prompt.tokens.index(self._tiling.placeholder, end)
                tiles.append(structs.replace(tile, start=start))
                end = start + tile.tokens
        return replace(prompt, pictures=(), tiles=tuple(tiles))

    def _picture(self, image: Image, owner: str | None) -> Picture:
        data = _file(image)
        digest = _digest(data, owner or "")

        size = decode(data).size if owner is None else self._size(digest, data)
        grid = self._tiling.grid(*size, image.detail)
        return Picture(image.url, image.detail, data=data, digest=digest, grid=grid)

    def _cut(self, picture: Picture, owner: str) -> list[Tile]:
        tiles = self._tiling.cut(decode(picture.data), picture.grid)
        # A wide image and a tall one may have the same bytes, so the key covers the shape too.
        return [
            structs.replace(tile, key=_digest(tile.pixels, owner, salt=tile.columns))
            for tile in tiles
        ]


def _pixel_bytes(tiles: list[Tile]) -> int:
    return sum(len(tile.pixels) for tile in tiles)


def _check_count(conversation: Conversation) -> None:
    attached = [n for n, (role, _) in enumerate(images_of(conversation), 1) if role != "tool"]
    if len(attached) > MAX_IMAGES and not conversation.truncate:
        raise _refusal(attached[MAX_IMAGES], _TOO_MANY)


def _refusal(number: int, cause: str) -> InvalidRequest:
    message = f"Image {number} of the conversation can't be read: {cause}."
    return InvalidRequest(message, param="messages", code="invalid_image")


def _file(image: Image) -> bytes:
    if isinstance(image, Downloaded):
        if image.fault:
            raise BadImage(image.fault)
        return image.data
    if is_remote(image):
        raise BadImage(
            "this server fetches no remote images; send a data URL, or start it with --image-hosts"
        )
    if image.url[:5].lower() != "data:":
        raise BadImage("its URL begins with neither data:, http:// nor https://")
    try:
        return file_bytes(image.url, "")
    except Unreadable as error:
        raise BadImage(error.reason) from None


def _digest(data: bytes, owner: str, salt: int = 0) -> bytes:
    key = blake2b(owner.encode()).digest()
    return blake2b(data, digest_size=16, key=key, salt=salt.to_bytes(16)).digest()
