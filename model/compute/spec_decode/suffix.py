"""Suffix decoding: the text that is searched is the replies to the same API key's earlier requests.

An agent writes the same calls and phrases in one conversation after another, where no prompt has
them. The replies lie in one ring buffer of a fixed size, and the oldest are overwritten. A hash
table gives the latest place at which each n-gram occurred. The table is only a hint: what it names
is used only if the tokens there are the right ones, and have the sequence's own cache salt.
"""

from array import array
from itertools import takewhile
from zlib import crc32

from tercet.model.compute.spec_decode.lookup import NGRAM_LENGTHS, LookupProposer, Match, Text
from tercet.model.compute.spec_decode.proposer import DraftSequence

_CAPACITY = 2**19  # tokens, which take 28 bytes each
_END = -1  # It follows each reply, so no match and no draft runs from one into the next.


class SuffixIndex:
    def __init__(self, capacity: int) -> None:
        self._tokens = array("i", [_END]) * capacity
        self._salts: list[str | None] = [None] * capacity
        self._places = array("i", [0]) * (capacity * len(NGRAM_LENGTHS))
        self._next = 0

    def add(self, salt: str, tokens: "array[int]") -> None:
        tokens = tokens[-(len(self._tokens) // 8) :]  # One reply must not displace all the others.
        start = self._next if self._next + len(tokens) < len(self._tokens) else 0
        end = start + len(tokens)
        self._tokens[start:end], self._tokens[end] = tokens, _END
        self._salts[start:end] = [salt] * len(tokens)
        self._next, seed = end + 1, _seed(salt)
        for length in NGRAM_LENGTHS:
            for place in range(start + length, end):
                self._places[self._bucket(seed, self._tokens[place - length : place])] = place

    def find(self, salt: str, latest: "array[int]") -> Match | None:
        """`latest` are the tokens that end a sequence."""
        seed = _seed(salt)
        for length in reversed(NGRAM_LENGTHS):
            if len(ngram := latest[-length:]) == length:
                place = self._places[self._bucket(seed, ngram)]
                if self._tokens[place - length : place] == ngram and self.read(salt, place, 1):
                    return Match(place, length)
        return None

    def read(self, salt: str, place: int, count: int) -> list[int]:
        """Another salt's reply may have overwritten a place since it was found."""
        if self._salts[place] != salt:
            return []
        return list(takewhile(_END.__ne__, self._tokens[place : place + count]))

    def _bucket(self, seed: int, ngram: "array[int]") -> int:
        return crc32(ngram, seed) % len(self._places)


def _seed(salt: str) -> int:
    return crc32(salt.encode())


class SuffixProposer(LookupProposer):
    def __init__(self, capacity: int = _CAPACITY) -> None:
        super().__init__()
        self._index = SuffixIndex(capacity)

    def release(self, sequence: DraftSequence) -> None:
        """The prompt's last tokens are kept too, since they say how such a reply begins."""
        super().release(sequence)
        if len(sequence.tokens) > sequence.prompt_length + 1:
            first = max(0, sequence.prompt_length - NGRAM_LENGTHS[-1])
            self._index.add(sequence.cache_salt, sequence.tokens[first:])

    def _text_for(self, sequence: DraftSequence) -> Text:
        return _EarlierReplies(self._index, sequence)


class _EarlierReplies:
    def __init__(self, index: SuffixIndex, sequence: DraftSequence) -> None:
        self._index, self._salt, self._tokens = index, sequence.cache_salt, sequence.tokens

    def find(self, end: int) -> Match | None:
        return self._index.find(self._salt, self._tokens[max(0, end - NGRAM_LENGTHS[-1]) : end])

    def read(self, source: int, count: int) -> list[int]:
        return self._index.read(self._salt, source, count)
