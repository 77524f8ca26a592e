"""A tiny model of each family, converted by llama.cpp, against transformers on the original."""

import json
import math
from dataclasses import replace
from itertools import product

import pytest
import torch
from gguf import GGUFReader
from safetensors.torch import load_file, save_file

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.checkpoint.folder import read_json
from tercet.model.checkpoint.gguf.model import GgufModel
from tercet.model.checkpoint.gguf.parts import read_local_header
from tercet.model.compute.backends.reference.backend import ReferenceBackend
from tercet.model.compute.models.loading import build_network, weights_of
from tercet.model.errors import StartupError
from tercet.model.specs.families import GGUF_LAYOUTS
from tercet.model.specs.spec import ModelSpec, tensors_in
from tercet.model.specs.tensors import MatrixSpec
from tests.support.converter import convert
from tests.support.deepseek_v4 import QUANTIZED, TINY, load_oracle, write_deepseek_v4
from tests.support.deepseek_v41 import one_pass_oracle, write_deepseek_v41
from tests.support.exactness import TOLERANCE, assert_network_is_exact, random_tokens
from tests.support.gguf_files import write_file
from tests.support.llama import llama_logprobs
from tests.support.networks import logits_alone
from tests.support.published import dequantized, mxfp4
from tests.support.tiny_models import SHAPE, write_tiny_model

pytestmark = pytest.mark.e2e

LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 32.0}
YARN |= {"original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}
GPT_OSS = {"rope_parameters": YARN | {"truncate": False}, "swiglu_limit": 7.0}
BIASES = {"attention_bias": True, "mlp_bias": True}
# With three value heads for each of two key heads, an order differs from its inverse.
DELTA = {"linear_num_value_heads": 6}
IN_BLOCKS = DELTA | {"hidden_size": 64, "linear_value_head_dim": 16, "moe_intermediate_size": 32}
# Each is a family, the changes to its tiny config, and the converter's options.
CASES = {
    "llama": ("llama", {"rope_parameters": LLAMA_3, "head_dim": 16}, []),
    "llama, fused": ("llama", BIASES | {"rope_parameters": LINEAR}, ["--fuse-qkv"]),
    "mistral": ("mistral", {"sliding_window": None}, []),
    "qwen2": ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}, []),
    "qwen3": ("qwen3", {}, []),
    "qwen3_moe": ("qwen3_moe", {}, []),
    "smollm3": ("smollm3", {}, []),
    "granite": ("granite", {}, []),
    "granitemoe": ("granitemoe", {}, []),
    "glm4_moe": ("glm4_moe", {}, []),
    "minimax_m2": ("minimax_m2", {}, []),
    "gpt_oss": ("gpt_oss", GPT_OSS | {"hidden_size": 96, "intermediate_size": 64}, []),
    "deepseek_v3": ("deepseek_v3", {}, []),
    "deepseek_v3, one group": ("deepseek_v3", {"n_group": 1, "q_lora_rank": None}, []),
    "qwen3_next": ("qwen3_next", DELTA, []),
    "qwen3_5": ("qwen3_5", DELTA | {"tie_word_embeddings": True}, []),
    "qwen3_5_moe": ("qwen3_5_moe", DELTA, []),
    "qwen3_5_moe, fused": ("qwen3_5_moe", DELTA, ["--fuse-qkv", "--fuse-gate-up-exps"]),
    "deepseek_v4": ("deepseek_v4", {}, []),
    "deepseek_v41": ("deepseek_v41", {}, []),
}
# These are also compared with llama-server. It assumes some of their sizes.
QWEN_4 = DELTA | {"linear_value_head_dim": 12, "ple_embed_dim": 72}
SIGMOID = {"scoring_func": "sigmoid"}  # as published configs say
INDEXER = SIGMOID | {"index_head_dim": 128}
GEMMA_3 = {"query_pre_attn_scalar": 16, "num_hidden_layers": 6}
GEMMA_3 |= {"layer_types": [*["sliding_attention"] * 5, "full_attention"]}
BESIDE_LLAMA_SERVER = {
    "qwen4_exp": ("qwen4_exp", QWEN_4, ["--no-mtp"]),
    "gemma4": ("gemma4", {}, []),
    "gemma4, small": ("gemma4_text", {}, []),
    "gemma3": ("gemma3", GEMMA_3, []),
    "mistral3": ("mistral3", {}, []),
    "muse_glimmer": ("muse_glimmer", {}, []),
    "glm4_moe_lite": ("glm4_moe_lite", SIGMOID, []),
    "kimi_k25": ("kimi_k25", SIGMOID, []),
    "deepseek_v32": ("deepseek_v32", INDEXER, []),
    "glm_moe_dsa": ("glm_moe_dsa", INDEXER, []),
    "inkling2": ("inkling2", {}, []),
    "inkling2_loop": ("inkling2_loop", {}, []),
}
CASES |= BESIDE_LLAMA_SERVER
IN_Q8_0 = {"Q8_0": ("qwen3_5_moe", IN_BLOCKS, ["--outtype", "q8_0"])}


def write(folder, family, changes):
    """Gives the oracle."""
    if family == "deepseek_v4":
        return write_deepseek_v4_for_conversion(folder)
    if family == "deepseek_v41":
        return one_pass_oracle(write_deepseek_v41(folder))
    oracle = write_tiny_model(folder, family, **changes)
    tensors = load_file(file := folder / "model.safetensors")
    config = read_json(folder / "config.json")
    if family.startswith(("qwen3_next", "qwen3_5")):  # The converter expects a draft head.
        tensors["mtp.layers.0.input_layernorm.weight"] = torch.ones(changes.get("hidden_size", 72))
    if family.startswith("gemma"):  # The converter keeps an embedding for each of these tokens.
        tokens = {"model": {"vocab": [""] * SHAPE["vocab_size"]}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(tokens))
    if (
        family == "qwen4_exp"
    ):  # The converter knows only the published name, which AutoConfig changes.
        config["model_type"] = "unknown to AutoConfig"
        config["text_config"]["layer_types"][1] = "full_attention"
    if family == "kimi_k25":  # as it is published
        config["architectures"] = ["KimiK25ForConditionalGeneration"]
        tensors = {name.replace("model.blocks.", "model.layers."): t for name, t in tensors.items()}
    if family == "gpt_oss":  # which is published with its experts in MXFP4
        for name in [name for name in tensors if name.endswith("_proj")]:
            tensors |= (packed := mxfp4(name, tensors.pop(name)))
            oracle.get_parameter(name).data = dequantized(packed)
        config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)
    return oracle


def write_deepseek_v4_for_conversion(folder):
    """The converter needs experts in FP4, and would round FP8 to Q8_0, so the rest are floats."""
    write_deepseek_v4(folder, TINY | QUANTIZED)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file)
        for scale in [n for n in tensors if n.endswith(".scale") and ".experts." not in n]:
            name = scale.removesuffix("scale") + "weight"
            tensors[name] = dequantized({name: tensors[name], scale: tensors.pop(scale)}).float()
            del index["weight_map"][scale]
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return load_oracle(folder)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Each case's GGUF file, which lies in its original's folder, and its oracle."""
    cases, commands = {}, []
    for case, (family, changes, options) in (CASES | IN_Q8_0).items():
        folder = tmp_path_factory.mktemp(family)
        cases[case] = folder / "model.gguf", write(folder, family, changes)
        commands.append([folder, "--outfile", cases[case][0], "--outtype", "f32", *options])
    convert(*commands, vocabulary=False)
    return cases


def network_in(path):
    checkpoint = Checkpoint(path)
    return build_network(checkpoint.spec, weights_of(checkpoint), ReferenceBackend(torch.float32))


def assert_file_is_exact(path, oracle):
    assert_network_is_exact(network_in(path), oracle)


@pytest.mark.parametrize("case", CASES)
def test_logits_match_the_originals(converted, case):
    assert_file_is_exact(*converted[case])


@pytest.mark.parametrize("case", BESIDE_LLAMA_SERVER)
def test_logprobs_match_llama_servers(converted, case):
    path, prompt = converted[case][0], random_tokens(70, 0)
    tokens, expected = llama_logprobs(path, prompt, 12)
    logprobs = logits_alone(network_in(path), prompt + tokens)[len(prompt) - 1 : -1].log_softmax(1)
    tolerance = 0.03 if "gemma" in case else TOLERANCE  # llama.cpp rounds GELU to float16.
    torch.testing.assert_close(logprobs, torch.tensor(expected), rtol=0, atol=tolerance)


# Earlier converters left these tensors as they were: the family, the tensor's names in transformers
# and in GGUF, what has replaced it, and the keys that differed.
EARLIER_LAYOUTS = [
    ("qwen3_next", "linear_attn.in_proj_qkvz", "ssm_in", ("attn_qkv", "attn_gate"), {}),
    (
        "deepseek_v3",
        "self_attn.kv_b_proj",
        "attn_kv_b",
        ("attn_k_b", "attn_v_b"),
        {"key_length": 20, "value_length": 10, "key_length_mla": None, "value_length_mla": None},
    ),
]


@pytest.mark.parametrize(("case", "module", "name", "newer", "keys"), EARLIER_LAYOUTS)
def test_files_from_earlier_converters(converted, tmp_path, case, module, name, newer, keys):
    path, oracle = converted[case]
    metadata = read_local_header(path).metadata
    metadata |= {f"deepseek2.attention.{key}": value for key, value in keys.items()}
    tensors = {
        t.name: t.data for t in GGUFReader(path).tensors if t.name.split(".")[-2] not in newer
    }
    for original, values in oracle.state_dict().items():
        if original.endswith(f".{module}.weight"):
            tensors[f"blk.{original.split('.')[2]}.{name}.weight"] = values.numpy()
    architecture = metadata.pop("general.architecture")
    assert_file_is_exact(write_file(tmp_path / "a.gguf", architecture, metadata, tensors), oracle)


@pytest.mark.parametrize("case", ["qwen3_5", "qwen3_5_moe"])
def test_qwen3_5_as_ollamas_converter_writes_it(converted, tmp_path, case):
    path, oracle = converted[case]
    metadata = read_local_header(path).metadata
    architecture = metadata.pop("general.architecture")
    tensors = {t.name.replace("ssm_dt.bias", "ssm_dt"): t.data for t in GGUFReader(path).tensors}
    kv_heads, blocks = f"{architecture}.attention.head_count_kv", f"{architecture}.block_count"
    metadata[kv_heads] = [
        0 if f"blk.{n}.ssm_dt" in tensors else metadata[kv_heads] for n in range(metadata[blocks])
    ]
    others = ("v.blk.0.attn_q.weight", "mm.0.weight", "mtp.fc.weight")
    tensors |= dict.fromkeys(others, tensors["output_norm.weight"])
    assert_file_is_exact(write_file(tmp_path / "blob", architecture, metadata, tensors), oracle)


def test_every_architecture_has_a_case(converted):
    """BERT's is in test_pooling.py."""
    files = (read_local_header(path).metadata for path, _ in converted.values())
    assert {metadata["general.architecture"] for metadata in files} == set(GGUF_LAYOUTS) - {"bert"}


def test_reordered_and_stacked_blocks_have_the_originals_values(converted):
    path, _ = converted["Q8_0"]
    checkpoint, original = Checkpoint(path), Checkpoint(path.parent)
    weights, originals, orders = weights_of(checkpoint), weights_of(original), set()
    for spec, same in zip(tensors_in(checkpoint.spec), tensors_in(original.spec), strict=True):
        view = weights(spec)
        torch.testing.assert_close(view[:].float(), originals(same)[:], rtol=0, atol=0.01)
        if isinstance(spec, MatrixSpec) and (blocks := view.blocks) is not None:
            assert torch.equal(blocks.dequantize(), view[:])
            orders.add((blocks.row_order is not None, blocks.column_order is not None))
    assert orders == {(False, False), (True, False), (False, True)}


@pytest.mark.parametrize("case", ["granitemoe", "deepseek_v3", "qwen3_next", "deepseek_v4"])
def test_any_value_of_any_key_is_refused_or_gives_a_spec(converted, case):
    path, _ = converted[case]
    header, outcomes = read_local_header(path), set()
    keys = [key for key in header.metadata if not key.startswith(("general.", "tokenizer."))]
    for key, value in product(keys, (None, 0, 1, 3, -1, 2**63, 0.5, math.inf, "\x1b", [2])):
        changed = {k: v for k, v in (header.metadata | {key: value}).items() if v is not None}
        model = GgufModel(path, {path: replace(header, metadata=changed)}.get)
        try:
            outcomes.add(type(model.spec))
        except StartupError as error:
            assert str(error).isprintable()
            outcomes.add(StartupError)
    assert outcomes == {ModelSpec, StartupError}
