"""A rendered prompt: what the engine computes, and what the reply's parser must know of it."""

import struct
from dataclasses import dataclass
from hashlib import shake_128

from tercet.model.protocol import Tile
from tercet.model.text.picture import Picture

FIRST_STAND_IN = 2**31  # image hashes become token ids from here up, past any vocabulary


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    text: str
    system_end: int = 0  # tokens up to the end of the system text and the tools; 0 if unknown
    user_start: int = 0  # where the text of the user's latest message begins; 0 if unknown
    suffix_start: int = 0  # where the generation prompt begins; the next turn may not keep it
    pictures: tuple[Picture, ...] = ()  # in order, until they have been cut into `tiles`
    tiles: tuple[Tile, ...] = ()
    stop: tuple[str, ...] = ()  # stop strings that end the reply, beside the request's own
    stop_tokens: frozenset[int] = frozenset()  # and tokens that do
    starts_in_reasoning: bool = False
    may_reason: bool = False  # the reply begins in reasoning, or may open it itself
    first_pooled: int = 0  # These two are as in `PoolingParams`.
    second_text_start: int | None = None

    def cache_tokens(self) -> list[int]:
        """A copy of the tokens in which each image tile's placeholders are replaced by its hash.

        The prefix cache can then tell two images apart without knowing anything about images.
        """
        tokens = self.tokens.copy()
        for tile in self.tiles:
            words = struct.iter_unpack("<I", shake_128(tile.key).digest(4 * tile.tokens))
            tokens[tile.start : tile.end] = [FIRST_STAND_IN | word for (word,) in words]
        return tokens
