"""Qwen4, Gemma, Inkling 2 and the rest of `INDEXED_AND_WINDOWED`, against transformers."""

import json
import re
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.checkpoint.folder import read_json
from tercet.model.compute.backends.cpu.backend import NativeBackend
from tercet.model.compute.backends.reference.backend import ReferenceBackend
from tercet.model.errors import StartupError
from tests.support import exactness
from tests.support.backends import NATIVE
from tests.support.exactness import (
    assert_close,
    assert_network_is_exact,
    assert_server_is_exact,
    expected_logits,
    random_tokens,
)
from tests.support.networks import logits_alone, network_of
from tests.support.quantized import QUANTIZERS, quantize_checkpoint
from tests.support.tiny_models import INDEXED_AND_WINDOWED, write_tiny_model
from tests.support.tiny_text import write_text_side

# Between them, these use all that the attention and rowwise kernels do for such families.
WITH_OWN_KERNELS = ("qwen4_moe", "gemma4", "gemma4_text", "inkling2_loop", "glm_moe_dsa")


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Gives a family's folder and its oracle, written once."""
    written = {}

    def checkpoint(family):
        if family not in written:
            write_text_side(folder := tmp_path_factory.mktemp(family))
            written[family] = folder, write_tiny_model(folder, family)
        return written[family]

    return checkpoint


def build(folder, **changes):
    return network_of(folder, ReferenceBackend(torch.float32), **changes)


def assert_exact_alone(folder, oracle, **changes):
    tokens = random_tokens(70, 0)
    assert_close(logits_alone(build(folder, **changes), tokens), expected_logits(oracle, tokens))


def rewrite(source, target, config, change, only=""):
    """`change` gives the replacements of each tensor that has `only` in its name."""
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if only in name]:
        tensors |= change(name, tensors.pop(name))
    save_file(tensors, target / "model.safetensors")
    (target / "config.json").write_text(json.dumps(config))


def rounded(name, tensor):
    """To what FP8 holds, with a scale of 1 / 64."""
    return {name: (tensor * 64).to(torch.float8_e4m3fn).float() / 64}


@pytest.mark.parametrize("family", INDEXED_AND_WINDOWED)
def test_logits_match_transformers(checkpoints, family):
    folder, oracle = checkpoints(family)
    assert_network_is_exact(build(folder), oracle)


@pytest.mark.parametrize("family", INDEXED_AND_WINDOWED)
async def test_logits_match_transformers_through_the_server(checkpoints, family, monkeypatch):
    # A random Gemma repeats itself, so with draft tokens it would end before it is preempted.
    worker = partial(exactness.InProcessWorker, config={"speculate": "gemma" not in family})
    monkeypatch.setattr(exactness, "InProcessWorker", worker)
    await assert_server_is_exact(*checkpoints(family))


@pytest.mark.parametrize("family", WITH_OWN_KERNELS)
@pytest.mark.parametrize("kernels", NATIVE)
def test_every_build_of_the_kernels_matches_the_reference(checkpoints, family, kernels):
    (folder, _), tokens = checkpoints(family), random_tokens(300, 0)  # more than a tile of KV
    native = network_of(folder, NativeBackend(kernels, torch.float32, 2))
    assert_close(logits_alone(native, tokens), logits_alone(build(folder), tokens))


@pytest.mark.parametrize(
    "family",
    ["qwen4_moe", "qwen4", "gemma4", "gemma3", "mistral3", "muse_glimmer", "kimi_k25", "inkling2"],
)
def test_a_text_model_saved_without_its_image_encoder(checkpoints, tmp_path, family):
    def text_only(name, tensor):
        own = name.replace("language_model.", "").replace("model.blocks.", "model.layers.")
        return {} if "vis" in name else {own: tensor}

    folder, oracle = checkpoints(family)
    rewrite(folder, tmp_path, read_json(folder / "config.json")["text_config"], text_only)
    assert_exact_alone(tmp_path, oracle)


def test_kimi_k25_under_its_published_names(checkpoints, tmp_path):
    folder, oracle = checkpoints("kimi_k25")
    config = read_json(folder / "config.json")
    rewrite(folder, tmp_path, config, lambda n, t: {n.replace("l.blocks.", "l.layers."): t})
    assert "language_model.model.layers.0.input_layernorm.weight" in Checkpoint(tmp_path).tensors
    assert_exact_alone(tmp_path, oracle)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen4_moe_text", {"stacked": True, "ple_layer_ids": [1, 3], "output_gate_type": None}),
        ("inkling2_loop_text", {"dtype": torch.bfloat16}),
        ("gemma3_text", {"final_logit_softcapping": 3.0}),
        ("mistral3", {"text_type": "mistral", "rope_parameters": {"rope_theta": 500.0}}),
    ],
)
def test_other_layouts_and_settings(tmp_path, family, changes):
    assert_exact_alone(tmp_path, write_tiny_model(tmp_path, family, **changes))


def test_an_ngram_table_in_fp8_with_one_scale_for_all_its_parts(checkpoints, tmp_path):
    (folder, _), tokens = checkpoints("qwen4_moe"), random_tokens(40, 0)

    def quantized(name, tensor):
        scale = {f"{name.partition('.shard_')[0]}.weight_scale": torch.tensor([1 / 64])}
        return {name: (tensor * 64).to(torch.float8_e4m3fn), **scale}

    logits = []
    for change in (rounded, quantized):
        (own := tmp_path / change.__name__).mkdir()
        rewrite(folder, own, read_json(folder / "config.json"), change, ".shard_")
        logits.append(logits_alone(build(own), tokens))
    assert torch.equal(*logits)


def test_the_ngram_table_is_read_from_its_file_as_tokens_need_it(checkpoints, tmp_path):
    folder, _ = checkpoints("qwen4_moe")
    rewrite(folder, tmp_path, read_json(folder / "config.json"), lambda name, t: {name: t})
    checkpoint, network, tokens = Checkpoint(tmp_path), build(tmp_path), random_tokens(20, 0)
    before = logits_alone(network, tokens)
    entry = checkpoint.tensors.locate(checkpoint.spec.layers[2].ngram_embedding.table[0]).entry
    with entry.file.open("r+b") as file:
        file.seek(entry.start)
        file.write(bytes(entry.end - entry.start))
    assert (logits_alone(network, tokens) - before).abs().max() > 0.1


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen4_moe", {"ple_layer_ids": [2]}, "not the number of a delta net's layer"),
        ("qwen4_moe", {"indexer_compress_ratio": 3}, "indexer_compress_ratio must divide 32"),
        ("qwen4_moe", {"ngram_vocab_size_base": 300}, "shard_0.weight.*shape"),
        ("qwen4_moe", {"eos_token_id": None}, "need an eos_token_id"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "leaves layer 1 no KV"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("mistral3", {"model_type": "mistral4"}, "'mistral4' is not one of"),
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 3}, "first layer has no indexer"),
        ("inkling2_loop", {"loop_config": {"core_start": 1}}, "whole blocks"),
    ],
)
def test_a_config_that_cannot_work_is_refused_in_one_line(checkpoints, family, changes, cause):
    folder, _ = checkpoints(family)
    if text := read_json(folder / "config.json").get("text_config"):
        changes = {"text_config": text | changes}
    with pytest.raises(StartupError, match=cause) as refusal:
        build(folder, **changes)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("family", "layout", "targets"),
    [
        ("gemma4_unified_text", "modelopt's NVFP4", ".mlp."),
        ("kimi_k25", "int4", ".experts."),
        ("glm_moe_dsa", "modelopt's NVFP4", ".experts."),
        ("deepseek_v32", "modelopt's FP8", "(_proj|wk|wq_b)"),
    ],
)
def test_quantized_as_published(tmp_path, family, layout, targets):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
    write_tiny_model(plain := tmp_path / "plain", family, **sizes)
    packed, tokens = shutil.copytree(plain, tmp_path / "packed"), random_tokens(40, 0)
    values = quantize_checkpoint(packed, QUANTIZERS[layout], re.compile(targets).search)
    assert values
    rewrite(plain, tmp_path, read_json(plain / "config.json"), lambda n, t: {n: values.get(n, t)})
    assert_close(logits_alone(build(packed), tokens), logits_alone(build(tmp_path), tokens))


def test_devstral_2s_fp8_which_has_one_scale_for_each_matrix(checkpoints, tmp_path):
    (folder, _), tokens = checkpoints("mistral3"), random_tokens(40, 0)
    config, logits = read_json(folder / "config.json"), []

    def quantized(name, tensor):
        scales = {f"{name}_scale_inv": 1 / 64, name.replace("weight", "activation_scale"): 3.0}
        codes = (tensor * 64).to(torch.float8_e4m3fn)
        return {name: codes} | {key: torch.tensor(each).bfloat16() for key, each in scales.items()}

    fp8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    for change, stated in ((rounded, None), (quantized, fp8)):
        (own := tmp_path / change.__name__).mkdir()
        rewrite(folder, own, config | {"quantization_config": stated}, change, "_proj.")
        logits.append(logits_alone(build(own), tokens))
    assert_close(*logits)
