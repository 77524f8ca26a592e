"""The encoder cache: runs the vision encoder on image tiles, and keeps recent embeddings.

A tile is encoded when prefill first reaches its positions. On two cores that takes from a second to
minutes, which is longer than a step may be, so each step gives the encoder a slice of time and then
pauses it. A prefill chunk ends before the first tile whose embeddings are not ready.

A sequence holds its own reference to the embeddings that it still needs, so eviction never affects
a running sequence. Sequences that need one tile share its encoding, which ends when the last of
them does.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from cachetools import LRUCache
from torch import Tensor

from tercet.model.compute.network import EncoderRun, SupportsMultimodal, never
from tercet.model.protocol import Tile
from tercet.model.specs.encoder_memory import ENCODED_AT_ONCE, ENCODER_CACHE_BYTES

_SLICE_SECONDS = 0.25


@dataclass
class _Encoding:
    tile: Tile
    run: EncoderRun | None = None
    embeddings: Tensor | None = None


@dataclass(slots=True)
class _PendingTile:
    tile: Tile
    encoding: _Encoding | None = None
    embeddings: Tensor | None = None


class MultimodalInputs:
    """The tiles of one sequence that prefill has not passed yet, in order."""

    def __init__(self, tiles: Sequence[Tile]) -> None:
        self.pending = deque(map(_PendingTile, tiles))
        self.stopped_at: int | None = None  # where its last chunk was cut short

    def embedded(self, start: int, end: int) -> Iterator[tuple[int, Tensor]]:
        """For each tile within these positions, give its first position and its embeddings."""
        for pending in self.pending:
            first = pending.tile.start
            if first >= end:
                return
            assert pending.embeddings is not None
            yield max(first, start), pending.embeddings[max(0, start - first) : end - first]


class EncoderCache:
    def __init__(self, network: object) -> None:
        self._network = network
        self._cache: LRUCache[bytes, Tensor] = LRUCache(
            ENCODER_CACHE_BYTES, lambda tensor: tensor.nbytes
        )
        self._encodings = WeakValueDictionary[bytes, _Encoding]()  # under way, the oldest first
        self._deadline: float | None = None  # of this step's slice, once that has begun
        self._is_abandoned: Callable[[], bool] = never

    def check(self, tiles: Sequence[Tile]) -> None:
        network = self._network
        for tile in tiles:
            if not isinstance(network, SupportsMultimodal):
                raise ValueError("this network takes no images")
            if not network.takes(tile):
                raise ValueError("a tile is not of the size that the network takes")

    def begin_step(self, is_abandoned: Callable[[], bool]) -> None:
        self._deadline, self._is_abandoned = None, is_abandoned

    def reach(self, inputs: MultimodalInputs, start: int, end: int) -> int:
        """Encode the tiles within these positions, and return where the chunk can end."""
        if inputs.stopped_at is not None and start > inputs.stopped_at:
            # This chunk was scheduled before the previous one was known to be cut short.
            return start
        inputs.stopped_at = None
        while inputs.pending and inputs.pending[0].tile.end <= start:
            inputs.pending.popleft()
        for pending in inputs.pending:
            if pending.tile.start >= end:
                break
            if not self._try_encode(pending):
                inputs.stopped_at = max(start, pending.tile.start)
                return inputs.stopped_at
        return end

    def _try_encode(self, pending: _PendingTile) -> bool:
        tile = pending.tile
        while pending.embeddings is None:
            encoding = pending.encoding = pending.encoding or self._encodings.get(tile.key)
            if encoding and encoding.embeddings is not None:
                pending.encoding, pending.embeddings = None, encoding.embeddings
            elif tile.key in self._cache:
                pending.encoding, pending.embeddings = None, self._cache[tile.key]
            elif not self._has_time():
                return False
            else:
                pending.encoding = encoding or self._begin(tile)
                # A tile that has no room waits for the oldest encoding, and so works on that.
                self._advance(pending.encoding or next(iter(self._encodings.values())))
        return True

    def _begin(self, tile: Tile) -> _Encoding | None:
        """None if the encodings that are under way leave no room for this one's activations."""
        assert isinstance(self._network, SupportsMultimodal)
        tokens = sum(each.tile.tokens for each in self._encodings.values()) + tile.tokens
        if tokens > ENCODED_AT_ONCE * self._network.max_tile_tokens:
            return None
        encoding = self._encodings[tile.key] = _Encoding(tile)
        return encoding

    def _advance(self, encoding: _Encoding) -> None:
        assert isinstance(self._network, SupportsMultimodal)
        # A run that has raised can't go on, so whoever else waits for this tile begins it again.
        run, encoding.run = encoding.run or self._network.encode(encoding.tile), None
        try:
            next(run)
            encoding.run = run
        except StopIteration as done:
            key, encoding.embeddings = encoding.tile.key, done.value
            del self._encodings[key]
            if done.value.nbytes <= self._cache.maxsize:
                self._cache[key] = done.value

    def _has_time(self) -> bool:
        if self._is_abandoned():
            return False
        if self._deadline is None:
            self._deadline = time.monotonic() + _SLICE_SECONDS
            return True
        return time.monotonic() < self._deadline
