"""A tiny random Idefics3, from the image's file to logits, against transformers."""

import itertools
from dataclasses import dataclass

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.compute.backends.reference.backend import ReferenceBackend
from tercet.model.compute.models.loading import load_network
from tercet.model.compute.worker import encoder_cache
from tercet.model.compute.worker.runner import ModelRunner
from tercet.model.protocol import ScheduledChunk, Tile
from tercet.model.text.images.processor import ImageProcessor
from tercet.model.text.text_model import TextModel
from tercet.wire.request import Image
from tests.support.networks import network_of
from tests.support.pictures import (
    SIDE,
    data_url,
    noise,
    their_inputs,
    their_processor,
    write_vision_model,
)
from tests.support.prompts import conversation, user
from tests.support.steps import Driver, admission

BLOCKS = 64
WIDE = ("Compare: ", noise(1, (50, 30)), " with ", noise(2, (20, 70)), ", please.")
SQUARE = (noise(3, (200, 200)), "What is this?")
PLAIN = ("No image here.",)


@dataclass
class Tiny:
    folder: object
    oracle: object
    processor: object
    text: TextModel

    def prompt(self, parts, detail=None):
        viewer = ImageProcessor(self.text.tiling)
        message = user(*(p if isinstance(p, str) else Image(data_url(p), detail) for p in parts))
        return viewer.with_tiles(self.text.render(viewer.inspect(conversation(message))), "")

    def expected(self, parts):
        with torch.no_grad():
            return self.oracle(**their_inputs(self.processor, *parts)).logits[0]

    def network(self):
        return load_network(Checkpoint(self.folder), quantize="none", dtype="float32", threads=2)


def build(folder, model_type):
    oracle = write_vision_model(folder, model_type)
    return Tiny(folder, oracle, their_processor(folder), TextModel.load(Checkpoint(folder)))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return build(tmp_path_factory.mktemp("idefics3"), "idefics3")


@pytest.fixture
def one_piece_a_step(monkeypatch):
    monkeypatch.setattr(encoder_cache, "_SLICE_SECONDS", 0)


class Rig:
    """The real runner, with the logits that it computes written down by sequence and position."""

    def __init__(self, network):
        self.abandons = lambda: False
        self.encoded = 0
        self._rows, self._logits = [], {}
        logits, encode = network.logits, network.encode

        def noting_logits(hidden):
            rows = logits(hidden)
            self._rows += rows.clone().unbind()
            return rows

        def counting_encode(tile):
            self.encoded += 1
            return encode(tile)

        network.logits, network.encode = noting_logits, counting_encode
        runner = ModelRunner(network, BLOCKS, start_matcher=None)
        self.driver = Driver(
            lambda step: runner.run(step, lambda number: self.abandons()),
            network.block_size,
            BLOCKS,
        )

    def admit(self, number, prompt, start=0):
        tiles = [tile for tile in prompt.tiles if tile.end > start]
        self.driver.admit(admission(number, prompt.tokens, tiles=tiles, score_prompt=True))
        self.driver.computed[number], self._logits[number] = start, []

    def step(self, *chunks):
        outputs = self.driver.step(*chunks)
        for chunk, output in zip(chunks, outputs, strict=True):
            assert output.error is None
            count = output.computed - chunk.start
            self._logits[chunk.sequence] += self._rows[:count]
            del self._rows[:count]
        return outputs

    def finish(self, *numbers, chunk=10**9):
        lengths = {number: len(self.driver.tokens[number]) for number in numbers}
        while left := [n for n in numbers if len(self.driver.tokens[n]) == lengths[n]]:
            self.step(*(self.driver.next_chunk(number, chunk) for number in left))
        return [torch.stack(self._logits[number]) for number in numbers]


def assert_near(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


@settings(max_examples=40)
@given(st.integers(1, 300), st.integers(1, 300), st.booleans())
@example(1, 300, False)
@example(96, 33, False)
@example(64, 96, False)
def test_tokens_and_pixels_are_those_of_transformers(tiny, width, height, low):
    parts = (noise(0, (width, height)), "Hm?")
    theirs = their_inputs(tiny.processor, *parts, do_image_splitting=not low)
    prompt = tiny.prompt(parts, "low" if low else "auto")
    assert prompt.tokens == theirs.input_ids[0].tolist()
    pixels = torch.tensor([list(tile.pixels) for tile in prompt.tiles]).view(-1, SIDE, SIDE, 3)
    torch.testing.assert_close(pixels.permute(0, 3, 1, 2) / 127.5 - 1, theirs.pixel_values[0])


@pytest.mark.parametrize("chunk", [10**9, 7, 1])
def test_logits_alone_and_in_chunks(tiny, chunk):
    rig = Rig(tiny.network())
    rig.admit(0, prompt := tiny.prompt(WIDE))
    assert_near(rig.finish(0, chunk=chunk)[0], tiny.expected(WIDE))
    assert rig.encoded == len(prompt.tiles)


def test_logits_of_smolvlm_on_the_torch_twins(tmp_path):
    tiny = build(tmp_path, "smolvlm")
    rig = Rig(network_of(tmp_path, ReferenceBackend(torch.float32)))
    rig.admit(0, tiny.prompt(WIDE))
    assert_near(rig.finish(0)[0], tiny.expected(WIDE))


@pytest.mark.parametrize("sliced", [False, True])
def test_logits_in_a_batch(tiny, sliced, request):
    if sliced:
        request.getfixturevalue("one_piece_a_step")
    rig, cases = Rig(tiny.network()), (PLAIN, WIDE, SQUARE, (noise(4, (200, 200)), SQUARE[1]))
    for number, parts in enumerate(cases):
        rig.admit(number, tiny.prompt(parts))
    for ours, parts in zip(rig.finish(*range(len(cases)), chunk=19), cases, strict=True):
        assert_near(ours, tiny.expected(parts))


def test_logits_after_a_preemption_in_the_middle_of_a_tile(tiny, one_piece_a_step):
    rig, prompt = Rig(tiny.network()), tiny.prompt(WIDE)
    rig.admit(0, prompt)
    for _ in range(8):
        rig.step(rig.driver.next_chunk(0))
    assert rig.driver.computed[0] == prompt.tiles[1].start
    rig.driver.step(release=[0])
    rig.admit(0, prompt)
    assert_near(rig.finish(0)[0], tiny.expected(WIDE))
    assert rig.encoded == len(prompt.tiles) + 1  # only the unfinished one was begun twice


def test_logits_after_a_cache_hit_that_ends_in_a_tile(tiny, monkeypatch):
    monkeypatch.setattr(encoder_cache, "ENCODER_CACHE_BYTES", 0)
    rig, prompt = Rig(tiny.network()), tiny.prompt(WIDE)
    hit = 32
    assert any(tile.start < hit < tile.end for tile in prompt.tiles)
    rig.admit(0, prompt)
    rig.finish(0)
    rig.admit(1, prompt, start=hit)
    rig.step(rig.driver.next_chunk(1, 3, inherited=rig.driver.blocks[0][:1]))
    assert_near(rig.finish(1)[0], tiny.expected(WIDE)[hit:])
    assert rig.encoded == len(prompt.tiles) + sum(tile.end > hit for tile in prompt.tiles)


def test_a_stream_gets_a_token_at_each_step_of_another_sequences_tile(tiny, one_piece_a_step):
    rig, prompt = Rig(tiny.network()), tiny.prompt(SQUARE)
    rig.admit(0, tiny.prompt(PLAIN))
    rig.finish(0)
    rig.admit(1, prompt)
    for _ in range(4):
        image, stream = rig.step(rig.driver.next_chunk(1), rig.driver.next_chunk(0))
        assert (image.computed, len(stream.tokens)) == (prompt.tiles[0].start, 1)


def test_a_plan_made_ahead_of_an_unfinished_tile_computes_nothing(tiny, one_piece_a_step):
    rig, prompt = Rig(tiny.network()), tiny.prompt(SQUARE)
    rig.admit(0, prompt)
    after = prompt.tiles[-1].end
    rig.step(rig.driver.next_chunk(0, after))
    (output,) = rig.step(ScheduledChunk(0, after, 2, [], sample=False))
    assert output.computed == after


def test_an_abandoned_step_stops_within_the_tower(tiny):
    rig, prompt = Rig(tiny.network()), tiny.prompt(SQUARE)
    rig.admit(0, prompt)
    asked = itertools.count()
    rig.abandons = lambda: next(asked) >= 2
    (output,) = rig.step(rig.driver.next_chunk(0))
    assert (output.computed, rig.encoded) == (0, 1)


def test_a_tile_of_the_wrong_size_fails_its_sequence_alone(tiny):
    driver, tokens = Rig(tiny.network()).driver, [1] * 9
    driver.admit(admission(0, tokens, tiles=[Tile(1, 4, b"key", b"rgb")]), admission(1, tokens))
    bad, good = driver.step(driver.next_chunk(0), driver.next_chunk(1))
    assert "not of the size" in bad.error and len(good.tokens) == 1
