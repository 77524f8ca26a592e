"""Qwen's image processor, against transformers' Pillow one."""

import json
import math
import random

import pytest
import torch
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.text.images.processor import ImageProcessor
from tercet.model.text.text_model import TextModel
from tercet.wire.errors import Unsupported
from tercet.wire.request import Image, Message
from tests.support.pictures import data_url, noise, shape
from tests.support.prompts import assistant, call, conversation, user
from tests.support.qwen_pictures import (
    PAD,
    PATCH,
    PROCESSOR,
    TinyQwen,
    write_qwen_text_side,
)
from tests.support.shared import third_party


def load(folder, image_size=None, **files):
    write_qwen_text_side(folder, **files)
    return TextModel.load(Checkpoint(folder), image_size=image_size)


def published(folder, image_size=None):
    """With the published sizes, which are the defaults."""
    return load(folder, image_size, encoder={}, processor={}).tiling


def prompt_of(text, *messages, **settings):
    processor = ImageProcessor(text.tiling)
    return processor.with_tiles(
        text.render(processor.inspect(conversation(*messages, **settings))), ""
    )


def attached(*parts):
    return tuple(part if isinstance(part, str) else Image(data_url(part)) for part in parts)


def test_tokens_and_pixels_are_those_of_transformers(tmp_path):
    text, theirs, draw = load(tmp_path), TinyQwen(tmp_path), random.Random(0).randint
    sizes = [(1, 1), (3, 100), (12, 20), (64, 60), *((draw(2, 99), draw(2, 99)) for _ in range(25))]
    for size in sizes:
        parts = "Look:", noise(0, size), " Well?"
        prompt, inputs = prompt_of(text, user(*attached(*parts))), theirs.inputs(("user", *parts))
        assert prompt.tokens == inputs["input_ids"][0].tolist()
        (tile,), ((_, rows, columns),) = prompt.tiles, inputs["image_grid_thw"].tolist()
        assert (4 * tile.tokens, 2 * tile.columns) == (rows * columns, columns)
        pixels = torch.tensor(list(tile.pixels)).view(rows // 2, 2, PATCH, -1, 2, PATCH, 3)
        patches = pixels.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 1, PATCH**2) / 127.5 - 1
        torch.testing.assert_close(patches.expand(-1, 3, 2, -1).flatten(1), inputs["pixel_values"])


@pytest.mark.parametrize(("image_size", "most"), [(None, 4096 * 32**2), (4096, 4096**2)])
def test_sizes_are_those_of_transformers_under_the_published_settings(tmp_path, image_size, most):
    tiling, draw = published(tmp_path, image_size), random.Random(0).randint
    sizes = [(1920, 1080), (1170, 2532), (3840, 2160), (48, 48), (80, 16)]
    for width, height in sizes + [(draw(21, 4000), draw(21, 4000)) for _ in range(500)]:
        assert tiling.grid(width, height).size == smart_resize(height, width, 32, 65536, most)[::-1]


def test_low_detail_and_the_operators_size_limit_the_longer_side(tmp_path):
    assert published(tmp_path).grid(1920, 1080, "low").size == (512, 288)
    assert published(tmp_path).grid(320, 256, "low").size == (320, 256)
    assert published(tmp_path, 1024).grid(1080, 1920).size == (576, 1024)
    assert published(tmp_path, 128).grid(1920, 1080, "low").size == (128, 64)


@pytest.mark.parametrize(("image_size", "tokens"), [(None, 4096), (100, 16), (1, 1)])
def test_no_shape_has_more_tokens_than_were_planned_for(tmp_path, image_size, tokens):
    tiling, sides = published(tmp_path, image_size), (1, 2, 17, 33, 100, 977, 8000, 65535)
    for size in (tiling.grid(width, height).size for width in sides for height in sides):
        assert 1 <= math.prod(size) / 32**2 <= tokens


def test_a_wide_and_a_tall_image_of_the_same_bytes_are_cached_apart(tmp_path):
    text = load(tmp_path)
    blanks = (shape("rectangle", "white", size) for size in ((32, 16), (16, 32)))
    wide, tall = (prompt_of(text, user(*attached(blank))) for blank in blanks)
    assert (wide.tokens, wide.tiles[0].pixels) == (tall.tokens, tall.tiles[0].pixels)
    assert wide.cache_tokens() != tall.cache_tokens()


def test_a_placeholder_in_a_clients_text_stays_text(tmp_path):
    text = load(tmp_path)
    prompt = prompt_of(text, user(*attached(PAD, noise(0))))
    (tile,) = prompt.tiles
    placeholders = [at for at, each in enumerate(prompt.tokens) if each == text.tiling.placeholder]
    assert placeholders == list(range(tile.start, tile.end))


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "trl-qwen3_6_v2", "trl-qwen3_8_v2"])
def test_the_published_templates_give_transformers_prompt(tmp_path, name):
    template = third_party(f"templates/{name}.jinja").read_text("utf-8")
    text, first, second = load(tmp_path, template=template), noise(1), noise(2, (20, 40))
    assert text.warnings == ()
    arguments = {"add_vision_id": True}
    prompt = prompt_of(text, user(*attached(first, "and", second)), template_arguments=arguments)
    theirs = TinyQwen(tmp_path).inputs(("user", first, "and", second), **arguments)
    assert prompt.tokens == theirs["input_ids"][0].tolist()

    result = Message("tool", attached("The screen:", first), call_id="call00001")
    prompt = prompt_of(text, user("Look."), assistant("", call()), result)
    image = f"<|vision_start|>{PAD * prompt.tiles[0].tokens}<|vision_end|>"
    assert f"<tool_response>\nThe screen:{image}\n</tool_response>" in prompt.text


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("preprocessor_config.json", {"image_mean": [0.48, 0.46, 0.41]}, "as the published models"),
        ("preprocessor_config.json", {"patch_size": 2 * PROCESSOR["patch_size"]}, "patch_size"),
        ("preprocessor_config.json", {"size": 3}, "Expected `object"),
        ("config.json", {"image_token_id": 3}, "not config.json's tokens"),
    ],
)
def test_unusable_settings_leave_a_model_that_reads_text(tmp_path, file, change, words):
    write_qwen_text_side(tmp_path)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
    text = TextModel.load(Checkpoint(tmp_path))
    (warning,) = text.warnings
    assert warning.startswith("This model will read only text.") and words in warning
    assert text.render(conversation(user("Hi."))).tokens
    with pytest.raises(Unsupported, match="reads only text"):
        text.render(conversation(user(*attached(noise(0)))))
