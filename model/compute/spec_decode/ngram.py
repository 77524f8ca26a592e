"""N-gram speculation, or prompt lookup: the text that is searched is the sequence's own."""

from array import array
from itertools import cycle, islice

from tercet.model.compute.spec_decode.lookup import NGRAM_LENGTHS, LookupProposer, Match, Text
from tercet.model.compute.spec_decode.proposer import DraftSequence


class NgramProposer(LookupProposer):
    def _text_for(self, sequence: DraftSequence) -> Text:
        return _OwnText(sequence.tokens)


class _OwnText:
    def __init__(self, tokens: "array[int]") -> None:
        self._tokens = tokens
        self._packed = bytearray()  # for `rfind`, which searches at the speed of C

    def find(self, end: int) -> Match | None:
        """Of equally long matches, the latest."""
        size, match = self._tokens.itemsize, None
        self._packed += self._tokens[len(self._packed) // size : end]
        limit = max(0, end - 1) * size  # A match must have a token after it.
        for length in NGRAM_LENGTHS:
            wanted = self._packed[-length * size :]
            found = self._packed.rfind(wanted, 0, limit)
            while found > 0 and found % size:  # The bytes match across tokens' boundaries.
                found = self._packed.rfind(wanted, 0, found + len(wanted) - 1)
            if found < 0:
                break
            limit = found + len(wanted)  # A longer match is this one, or an earlier one.
            match = Match(limit // size, length)
        return match

    def read(self, source: int, count: int) -> list[int]:
        """In a short loop, the source runs past the sequence's end and into the draft itself."""
        return list(islice(cycle(self._tokens[source : source + count]), count))
