"""Marks that hold each image's place in a conversation's text while the template is rendered.

A mark is text, so whatever merges or moves turns for a template moves their images too. No client
can forge one, because it begins with the character that special-token escaping replaces. After
rendering, each mark is replaced by its image's placeholder tokens.
"""

import re
from collections.abc import Sequence

from tercet.model.text.images.tiling import Tiling
from tercet.model.text.picture import Picture
from tercet.model.text.tokenizer.escaping import IMAGE_MARK
from tercet.wire.request import Json

_MARK = re.compile(f"({IMAGE_MARK}[0-9]+;)")
_NUMBER = f"{IMAGE_MARK}([0-9]+);"


def mark(number: int) -> str:
    return f"{IMAGE_MARK}{number};"


def as_parts(text: str) -> list[Json]:
    """Content as a vision model's template takes it. Each image is followed by its mark."""
    parts: list[Json] = []
    for index, piece in enumerate(_MARK.split(text)):
        if index % 2:
            parts.append({"type": "image"})
        if piece or not text:
            parts.append({"type": "text", "text": piece})
    return parts


def spelt_out(text: str, pictures: Sequence[Picture], tiling: Tiling) -> str:
    shown = f"(?:{re.escape(tiling.in_template)})?{_NUMBER}"
    return re.sub(shown, lambda found: tiling.spell(pictures[int(found[1])].grid), text)


def in_order(text: str, pictures: Sequence[Picture]) -> tuple[Picture, ...]:
    return tuple(pictures[int(number)] for number in re.findall(_NUMBER, text))
