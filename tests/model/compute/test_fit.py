"""What is said of a model's memory, before its weights are downloaded."""

import json
import logging
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from model.compute.fit import Placement, answer, judge
from model.compute.footprint import loaded_bytes
from model.compute.shards import Entry
from model.errors import StartupError
from model.fit import Described, Question, check_fit
from model.protocol import Launch

GIB = 2**30
LLAMA = {"model_type": "llama", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}
LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 1}
UP = "model.layers.1.mlp.up_proj.weight"
SQUARE = (1024, 1024)


@pytest.mark.parametrize(
    ("tensors", "precision", "bits"),
    [
        ({UP: ("BF16", SQUARE)}, torch.float32, 32),
        ({UP: ("BF16", SQUARE)}, torch.int8, 8.25),
        ({UP: ("BF16", SQUARE)}, torch.int4, 4.5),
        ({"lm_head.weight": ("BF16", SQUARE)}, torch.int4, 8.25),
        ({"layers.0.experts.down_proj": ("BF16", (4, 256, 1024))}, torch.bfloat16, 16),
        ({UP: ("F8_E4M3", SQUARE), f"{UP}_scale_inv": ("F32", (8, 8))}, torch.bfloat16, 8.5),
        ({"w1.weight": ("I8", (1024, 512)), "w1.scale": ("F8_E8M0", (1024, 32))}, torch.int8, 4.25),
        (
            {"p_blocks": ("U8", (4, 256, 32, 16)), "p_scales": ("U8", (4, 256, 32))},
            torch.int8,
            4.25,
        ),
        ({"model.layers.0.self_attn.kv_b_proj.weight": ("F8_E4M3", SQUARE)}, torch.int8, 32),
        ({"model.layers.2.mlp.up_proj.weight": ("BF16", SQUARE)}, torch.int8, 0),
        ({"mtp.layers.0.mlp.up_proj.weight": ("BF16", SQUARE)}, torch.int8, 0),
        ({"model.visual.merger.weight": ("BF16", SQUARE)}, torch.int8, 0),
    ],
)
def test_the_bits_that_a_weight_takes(tensors, precision, bits):
    entries = [Entry(Path(), name, shape, dtype, 0, 0) for name, (dtype, shape) in tensors.items()]
    platform = SimpleNamespace(precision=precision, fast=True)
    assert loaded_bytes(LLAMA, entries, platform) * 8 / 2**20 == bits


@pytest.mark.parametrize(
    ("model_type", "name", "share"),
    [
        ("llama", "self_attn.q_proj.weight", 1 / 8),
        ("llama", "self_attn.v_proj.weight", 1 / 2),  # four ranks copy each head
        ("llama", "mlp.down_proj.weight", 1 / 8),
        ("glm4_moe", "self_attn.q_proj.weight", 1),
        ("glm4_moe", "mlp.shared_experts.up_proj.weight", 1),
        ("glm4_moe", "mlp.experts.3.up_proj.weight", 1 / 8),
    ],
)
def test_a_rank_counts_only_what_is_split_as_smaller(model_type, name, share):
    config = LLAMA | {"model_type": model_type, "num_attention_heads": 8, "num_key_value_heads": 2}
    entries = [Entry(Path(), f"model.layers.0.{name}", SQUARE, "BF16", 0, 0)]
    platform = SimpleNamespace(precision=torch.bfloat16, fast=True)
    assert loaded_bytes(config, entries, platform, ranks=8) == 2 * 2**20 * share


def verdict(bf16, memory, gpu=0, gpus=0, experts=64, **settings):
    """Sizes are in GiB."""

    def place(device, quantize, ranks):
        if experts % ranks:
            raise StartupError(f"{ranks} ranks can't split {experts} experts")
        if gpus and device != "cpu":
            return Placement(bf16 * GIB // ranks, gpu * GIB, gpus)
        weights = bf16 * GIB // {"none": 1, "int4": 4}.get(quantize, 2)
        return Placement(weights // ranks, memory * GIB // ranks)

    try:
        return judge("acme/big", Launch("", (), **settings), place)
    except StartupError as refusal:
        return f"refused: {refusal}"


@pytest.mark.parametrize(
    ("said", "has", "lacks"),
    [
        (verdict(60, 32), "will fit: its weights take 30.0 GiB, and 32.0 GiB", "refused"),
        (verdict(60, 32, quantize="none"), "--quantize int8, in 30.0 GiB", "int4"),
        (verdict(60, 16), "--quantize int4, in 15.0 GiB", "int8"),
        (verdict(600, 16), "--upstream", "--quantize"),
        (verdict(60, 16, tensor_parallel=4), "won't fit", "will fit"),
        (verdict(160, 30, gpu=79, gpus=8), "--tensor-parallel 4; or", "such GPUs"),
        (verdict(160, 99, gpu=79, gpus=1), "4 such GPUs; or --device cpu", "will fit"),
        (verdict(160, 30, gpu=79, gpus=8, tensor_parallel=4), "will fit", "refused"),
        (verdict(160, 30, gpu=79, gpus=2, tensor_parallel=4), "there are 2", "will fit"),
        (verdict(60, 32, kv_memory=8 * GIB), "--kv-memory 8.0 GiB", "will fit"),
        (verdict(600, 16), "several GPUs and --tensor-parallel", "--device"),
        (verdict(600, 16, experts=1), "more memory; or", "--tensor-parallel"),
        (verdict(160, 30, gpu=79, gpus=8, experts=1), "--upstream", "--tensor-parallel"),
    ],
    ids=range(13),
)
def test_the_verdict_names_only_what_would_help(said, has, lacks):
    assert has in said and lacks not in said and "\n" not in said


def headers(rows):
    embedding = {"dtype": "BF16", "shape": [rows, 1024], "data_offsets": [0, rows * 2048]}
    return {"model.embed_tokens.weight": embedding}


def test_a_real_process_refuses_what_no_machine_holds(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    with pytest.raises(StartupError, match=r"acme/bíg won't fit.* 1,081,344\.0 GiB"):
        check_fit(Launch("", (), quantize="int8"), "acme/bíg", tmp_path, headers(2**40))


def test_layers_are_judged_before_the_download_too(tmp_path):
    def ask(**changes):
        config = {"model_type": "qwen3_next", "num_hidden_layers": 1, **changes}
        (tmp_path / "config.json").write_text(json.dumps(config))
        tensors = {name: Described(**fields) for name, fields in headers(64).items()}
        return answer(Question("acme/small", Launch(str(tmp_path), ()), tensors))

    assert ask(layer_types=["full_attention"]).runs
    refusal = ask(layer_types=["linear_attention"])
    assert not refusal.runs and "no attention layer" in refusal.message


@pytest.mark.parametrize("python", ["/bin/false", "/bin/true", "/missing"])
def test_without_an_answer_nothing_is_refused(tmp_path, monkeypatch, caplog, python):
    monkeypatch.setattr(sys, "executable", python)
    with caplog.at_level(logging.INFO):
        check_fit(Launch("", ()), "acme/big", tmp_path, headers(2**40))
    assert "Can't tell yet whether acme/big will fit" in caplog.text
