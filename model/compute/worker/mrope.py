"""Multimodal RoPE (M-RoPE): a token's position on three axes, which are time, rows and columns.

Text has the same position on all three. An image's tokens share one time, and count their rows and
columns from it. The text after an image goes on from the highest position so far, so an image
advances the positions only by its longer side.

Only RoPE uses these positions. The caches and the causal mask go by a token's place in the text.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from tercet.model.protocol import ImageGrid


class MropePositions:
    """Of one prompt, and of whatever is generated after it."""

    def __init__(self, images: Sequence[ImageGrid]) -> None:
        self.images = images
        saved = (image.rows * image.columns - max(image.rows, image.columns) for image in images)
        # How far the positions lag behind the places, before each image and after the last.
        self._lags = [0, *accumulate(saved)]

    def between(self, start: int, end: int) -> NDArray[np.int32]:
        """[3, tokens]"""
        first = bisect_left(self.images, start + 1, key=lambda image: image.end)
        positions = np.tile(np.arange(start, end, dtype=np.int32) - self._lags[first], (3, 1))
        for index, image in enumerate(self.images[first:], first):
            if image.start >= end:
                break
            places = np.arange(max(start, image.start), min(end, image.end))
            rows, columns = np.divmod(places - image.start, image.columns)
            time = image.start - self._lags[index]
            positions[:, places - start] = time + np.stack([0 * rows, rows, columns])
            positions[:, image.end - start :] -= self._lags[index + 1] - self._lags[index]
        return positions
