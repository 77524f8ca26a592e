"""Published configs and tensor lists, and the defaults of the families that they may leave out."""

import json
import math

import pytest
import torch

from tercet.model.checkpoint.folder import read_config
from tercet.model.errors import StartupError
from tercet.model.specs.families import FAMILIES, read_spec
from tercet.model.specs.memory import weight_bytes
from tercet.model.specs.precision import choose_precision
from tercet.model.specs.spec import ExpertsSpec, tensors_in, weights_in
from tercet.model.specs.stated_storage import StatedStorage
from tercet.model.specs.tensors import IndicesSpec
from tests.support.shared import third_party


def our_values(part):
    """How many floats the loader reads. Rows that serve twice, as keys and values, count once."""
    total = 0
    for weight in {id(weight): weight for weight in weights_in(part)}.values():
        if isinstance(weight, ExpertsSpec):
            total += len(weight.local) * our_values(weight.expert(0))
        elif not isinstance(weight, IndicesSpec):
            total += math.prod(weight.shape)
    return total


def transformers_values(text_config):
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(**text_config)
    with torch.device("meta"):
        stored = AutoModel.from_config(config).state_dict().values()
    is_tied = getattr(config, "tie_word_embeddings", False)
    head = 0 if is_tied else config.vocab_size * config.hidden_size
    return head + sum(tensor.numel() for tensor in stored if tensor.is_floating_point())


def test_every_config_of_a_family_is_admitted_and_the_rest_are_refused_by_name():
    admitted = set()
    for path in third_party("model-configs").glob("*/config.json"):
        config = read_config(path.parent)
        if config["model_type"] in FAMILIES:
            admitted.add(read_spec(config).model_type)
            continue
        with pytest.raises(StartupError, match=f"'{config['model_type']}' is not supported"):
            read_spec(config)
    assert admitted >= {"gemma3", "gemma4", "mistral3", "kimi_k25", "deepseek_v32", "glm_moe_dsa"}


@pytest.mark.parametrize(
    "name",
    [
        "google--gemma-4-26B-A4B",
        "nvidia--Gemma-4-31B-IT-NVFP4",
        "ome--gemma3",
        "mistralai--Devstral-Small-2-24B-Instruct",
        "deepseek-ai--DeepSeek-V3.2",
        "zai-org--GLM-5.2",
    ],
)
def test_a_published_config_has_the_weights_that_transformers_gives_it(name):
    config = read_config(third_party(f"model-configs/{name}"))
    assert our_values(read_spec(config)) == transformers_values(config.get("text_config", config))


@pytest.mark.parametrize(
    "model_type",
    [
        *("qwen4_text", "qwen4_moe_text", "gemma3_text", "gemma4_text", "gemma4_unified_text"),
        *("ministral3", "muse_glimmer_text", "glm4_moe_lite", "glm_moe_dsa", "deepseek_v32"),
    ],
)
def test_missing_sizes_have_the_defaults_of_transformers(model_type):
    config = {"model_type": model_type, "num_hidden_layers": 6}
    assert our_values(read_spec(config)) == transformers_values(config)


@pytest.mark.parametrize("model_type", ["inkling2_text", "inkling2_loop_text"])
def test_inklings_missing_sizes_have_the_defaults_of_transformers(model_type):
    config = {"model_type": model_type, "unpadded_vocab_size": 201024}  # We read no padding.
    assert our_values(read_spec(config)) == transformers_values(config)


def test_devstrals_spec_names_the_tensors_of_the_real_checkpoint():
    folder = third_party("model-configs/mistralai--Devstral-Small-2507")
    stored = set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"])
    assert {tensor.name for tensor in tensors_in(read_spec(read_config(folder), stored))} == stored


def test_qwen4s_ngram_table_is_not_counted_as_memory():
    def planned(rows):
        config = {"model_type": "qwen4_moe", "ple_layer_ids": [2], "eos_token_id": 0}
        spec = read_spec(config | {"ngram_vocab_size_base": rows})
        precision = choose_precision("cpu", "bfloat16", "int8", "auto", False)
        return weight_bytes(spec, StatedStorage(config), precision), our_values(spec)

    (small, few), (large, many) = planned(1000), planned(10_000_000)
    assert large == small and 2 * (many - few) > 38 * 2**30
