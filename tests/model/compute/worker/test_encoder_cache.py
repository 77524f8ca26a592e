"""Which encodings run at once. test_vision.py has the cache with a real encoder."""

import pytest
import torch

from tercet.model.compute.worker import encoder_cache
from tercet.model.compute.worker.encoder_cache import EncoderCache, MultimodalInputs
from tercet.model.protocol import Tile


class Network:
    """It takes a piece of work for each of a tile's tokens."""

    max_tile_tokens = 8

    def __init__(self):
        self.pieces, self.running = [], set()

    def takes(self, tile):
        return True

    def largest_tile(self):
        raise AssertionError

    def encode(self, tile):
        self.running.add(tile.key)
        try:
            for _ in range(tile.tokens):
                self.pieces.append(tile.key)
                yield
            return torch.zeros(tile.tokens, 1)
        finally:
            self.running.discard(tile.key)


@pytest.fixture
def network(monkeypatch):
    monkeypatch.setattr(encoder_cache, "_SLICE_SECONDS", 0)
    monkeypatch.setattr(encoder_cache, "ENCODER_CACHE_BYTES", 0)
    return Network()


def needing(key, tokens):
    return MultimodalInputs([Tile(0, tokens, key, b"")])


def take_turns(network, *sequences):
    """One has each step. Returns them in the order that they finish, and the most that ran."""
    cache, finished, most = EncoderCache(network), [], set()
    while waiting := [each for each in sequences if each not in finished]:
        for each in waiting:
            cache.begin_step(lambda: False)
            finished += [each] * cache.reach(each, 0, 1)
            most = max(most, set(network.running), key=len)
    return finished, most


def test_a_small_image_passes_a_large_one_and_another_large_one_waits(network):
    large, other, small = needing(b"large", 8), needing(b"other", 8), needing(b"small", 2)
    assert take_turns(network, large, other, small) == ([small, large, other], {b"large", b"small"})
    assert len(network.pieces) == 18


def test_sequences_that_need_one_tile_share_its_encoding(network):
    take_turns(network, needing(b"one", 4), needing(b"one", 4))
    assert len(network.pieces) == 4


def test_an_encoding_ends_with_its_sequence(network):
    cache, sequence = EncoderCache(network), needing(b"gone", 8)
    assert (cache.reach(sequence, 0, 1), network.running) == (0, {b"gone"})
    del sequence
    assert network.running == set()
