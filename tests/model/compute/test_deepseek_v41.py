"""DeepSeek-V4.1, against llama-server's recorded logprobs for the same tiny checkpoint."""

import json

import pytest
import torch
from tokenizers import Tokenizer, decoders, models

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.checkpoint.engram_tokens import token_map, with_token_map
from tercet.model.compute.backends.cpu.backend import NativeBackend
from tercet.model.compute.backends.reference.backend import ReferenceBackend
from tercet.model.errors import StartupError
from tercet.model.specs.families import read_spec
from tercet.model.specs.memory import weight_bytes
from tercet.model.specs.precision import choose_precision
from tercet.model.specs.stated_storage import StatedStorage
from tests.support.backends import NATIVE
from tests.support.deepseek_v41 import (
    FLASH,
    RECORDED_IDS,
    RECORDING,
    TINY,
    one_pass_oracle,
    published,
    write_deepseek_v41,
)
from tests.support.exactness import assert_close, assert_server_is_exact
from tests.support.networks import logits_alone, network_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_deepseek_v41(tmp_path_factory.mktemp("deepseek_v41"))


@pytest.mark.parametrize("kernels", [None, *NATIVE[-1:]])
def test_logprobs_are_those_of_llama_server(folder, kernels):
    float32, recorded = torch.float32, json.loads(RECORDING.read_text())
    backend = NativeBackend(kernels, float32, 2) if kernels else ReferenceBackend(float32)
    logits = logits_alone(network_of(folder, backend), recorded["prompt"] + recorded["reply"])
    logprobs = logits[len(recorded["prompt"]) - 1 : -1].log_softmax(1)
    assert_close(logprobs[:, :RECORDED_IDS], torch.tensor(recorded["logprobs"]))


async def test_batches_chunks_the_cache_and_preemption_change_nothing(folder):
    """test_gguf_families.py also has it reject draft tokens."""
    await assert_server_is_exact(folder, one_pass_oracle(folder))


def test_flashs_tables_have_their_published_sizes_and_are_not_counted_as_memory():
    spec = read_spec(config := published(FLASH))
    engrams = [layer.ngram_embedding for layer in spec.layers if layer.ngram_embedding]
    assert [each.table[0].shape[0] for each in engrams] == FLASH["engram_num_embeddings"]
    precision = choose_precision("cpu", "bfloat16", "auto", "auto", True)
    experts = 40 * 384 * 3 * 5120 * 2304 * 17 // 32
    assert experts < weight_bytes(spec, StatedStorage(config), precision) < 1.07 * experts


def test_fp8_in_blocks_of_32_is_held_and_planned_for_as_bfloat16(folder):
    checkpoint = Checkpoint(folder)
    matrix = checkpoint.spec.layers[0].mixer.query_and_kv_down.matrices[0]
    assert checkpoint.tensors.encoding(matrix) is None
    assert checkpoint.tensors.float_type(matrix) == "bfloat16"


def test_tokens_that_differ_in_case_accents_or_spaces_share_a_mapped_id():
    spellings = ["the", "ĠThe", "thÃ©", "Ġ", "ĊĊ", "Ã", "Ä", "then"]
    tokenizer = Tokenizer(models.BPE({each: n for n, each in enumerate(spellings)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    assert token_map(tokenizer) == [0, 0, 0, 1, 1, 2, 3, 4]
    with pytest.raises(StartupError, match=r"maps to 5, and config\.json says 129280 and 99092"):
        with_token_map(published(FLASH), lambda: tokenizer)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"compress_ratios": [0, 4, 4, 1, 1, 1]}, "compress_ratios"),
        ({"kv_source_layer_ids": [1]}, "no layer up to 3 writes and chooses"),
        ({"kv_source_layer_ids": [0, 1, 3]}, "not a layer with a compress ratio"),
        ({"candidate_source_layer_id": 1}, "can name candidates for layer 3"),
        ({"candidate_topk_blocks": 2}, "too few to choose 6 from"),
        ({"gate_temp": 0.5}, "gate_temp"),
    ],
)
def test_a_config_that_cannot_work_is_refused(changes, cause):
    with pytest.raises(StartupError, match=cause):
        read_spec(published(TINY | changes))
