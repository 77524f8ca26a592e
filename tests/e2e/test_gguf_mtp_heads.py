"""Random MTP heads, converted by llama.cpp, against transformers on the originals."""

import pytest

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.checkpoint.companions import checked_mtp_head
from tests.support.converter import convert
from tests.support.mtp_heads import assert_head_is_exact, write_model_with_head

pytestmark = pytest.mark.e2e

FAMILIES = ["qwen3_5", "qwen3_5_moe", "glm4_moe"]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in FAMILIES}
    oracles = {family: write_model_with_head(folder, family) for family, folder in folders.items()}
    commands = [[f, "--outfile", f / "model.gguf", "--outtype", "f32"] for f in folders.values()]
    convert(*commands, vocabulary=False)
    return {family: (folders[family] / "model.gguf", oracles[family]) for family in FAMILIES}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_heads_logits_match_the_originals(converted, family):
    path, oracles = converted[family]
    checkpoint = Checkpoint(path)
    assert_head_is_exact(checkpoint, checked_mtp_head(checkpoint), *oracles)
