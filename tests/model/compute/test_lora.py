"""--lora, against PEFT's logits with the same adapter."""

import json
import shutil
import warnings
from dataclasses import replace

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.checkpoint.lora.adapter import Adapter
from tercet.model.checkpoint.lora.fetch import fetch_adapter
from tercet.model.compute.backends.pages import Arena
from tercet.model.compute.models.loading import load_network
from tercet.model.compute.worker import serve as worker
from tercet.model.errors import StartupError
from tercet.model.protocol import WorkerConfig
from tests.support.backends import NATIVE
from tests.support.batches import make_batch
from tests.support.exactness import (
    assert_close,
    assert_network_is_exact,
    expected_logits,
    random_tokens,
)
from tests.support.planning import plan_here
from tests.support.quantized import QUANTIZERS, quantize_checkpoint
from tests.support.thread_ranks import logits_on
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_text import write_text_side

WEIGHTS = "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
SIZES = {"hidden_size": 96, "intermediate_size": 128}
EVERYTHING = {"target_modules": r".*(_proj|embed_tokens|lm_head)"}
STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TOKENS = random_tokens(40, 0)


def adapt(oracle, folder, **config):
    """Saves a random adapter, and gives PEFT's model with it."""
    from peft import LoraConfig, get_peft_model

    with warnings.catch_warnings(action="ignore"):  # of tied embeddings, and of saving them
        model = get_peft_model(oracle, LoraConfig(**{"r": 4, "lora_alpha": 6} | config))
        generator = torch.Generator().manual_seed(0)
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.data.normal_(std=0.1, generator=generator)
        model.save_pretrained(folder)
    return model.eval()


def load(folder, adapter, quantize="none"):
    checkpoint = Checkpoint(folder)
    adapter = Adapter(fetch_adapter(str(adapter)), checkpoint.spec) if adapter else None
    return load_network(checkpoint, quantize=quantize, dtype="float32", threads=1, adapter=adapter)


def logits_of(network, *chunks):
    network.allocate_kv(8, 2)
    with torch.inference_mode():
        return network.logits(network.forward(make_batch(chunks or [(TOKENS, 0, [0, 1])])))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A model's folder, an adapter's, and PEFT's logits."""
    base, adapter = tmp_path_factory.mktemp("base"), tmp_path_factory.mktemp("adapter")
    write_text_side(base)
    oracle = adapt(write_tiny_model(base, **SIZES), adapter, **EVERYTHING)
    return base, adapter, expected_logits(oracle, TOKENS)


@pytest.mark.parametrize(
    ("family", "model", "config"),
    [
        ("qwen2", {}, {"target_modules": ["q_proj", "v_proj"], "use_rslora": True}),
        ("granite", {"tie_word_embeddings": True}, EVERYTHING),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]}),
        (
            "llama",
            {},
            {"target_modules": "all-linear", "rank_pattern": {"k_proj": 70, r"1\.mlp.up_proj": 2}}
            | {"alpha_pattern": {"^model.layers.0.*": 1, "v_proj": 20, "proj": 99}},
        ),
        ("qwen3_5", {}, {"target_modules": r".*(language_model.*_proj.*|visual.*qkv)"}),
        ("deepseek_v3", {}, {"target_modules": r".*self_attn.*_proj.*"}),
        ("qwen3_moe", {}, STACKS | {"alpha_pattern": {"experts.down_proj": 9}}),
        ("granitemoe", {"hidden_size": 96, "intermediate_size": 48}, STACKS),
        ("gpt_oss", {}, STACKS),
    ],
)
def test_logits_are_pefts(tmp_path, family, model, config):
    oracle = write_tiny_model(tmp_path, family, **model)
    unadapted = expected_logits(oracle, TOKENS)
    oracle = adapt(oracle, tmp_path / "adapter", **config)
    assert (expected_logits(oracle, TOKENS) - unadapted).abs().max() > 0.02
    assert_network_is_exact(load(tmp_path, tmp_path / "adapter"), oracle)


def test_experts_may_have_a_pair_each_or_ggufs_stacks(tmp_path):
    oracle = write_tiny_model(tmp_path, "qwen3_moe")
    a, b = torch.randn(3, 72) / 4, torch.randn(40, 3) / 4
    oracle.model.layers[1].mlp.experts.gate_up_proj.data[4, 40:] += 2 * b @ a
    name = "base_model.model.model.layers.1.mlp.experts.4.up_proj"
    save_file({f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}, tmp_path / WEIGHTS)
    (tmp_path / "adapter_config.json").write_text('{"r": 3, "lora_alpha": 6}', encoding="utf-16")
    assert_network_is_exact(load(tmp_path, tmp_path), oracle)

    stacks = {"a": torch.randn(6, 3, 72), "b": torch.zeros(6, 40, 3)}
    stacks["a"][4], stacks["b"][4] = a, b
    tensors = {f"blk.1.ffn_up_exps.weight.lora_{half}": stack for half, stack in stacks.items()}
    network = load(tmp_path, write_gguf(tmp_path / "a.gguf", "qwen3moe", tensors))
    assert_close(logits_of(network), expected_logits(oracle, TOKENS))


def test_each_rank_takes_its_share(llama):
    base, adapter, _ = llama
    adapter = Adapter(adapter, Checkpoint(base).spec)
    assert_close(logits_on(base, 2, adapter=adapter), logits_on(base, 1, adapter=adapter))


def test_a_quantized_base_keeps_its_own_values(tmp_path):
    oracle = write_tiny_model(tmp_path, **SIZES)
    oracle.load_state_dict(quantize_checkpoint(tmp_path, QUANTIZERS["AWQ by 32"]), strict=False)
    oracle = adapt(oracle, tmp_path / "adapter", **EVERYTHING)
    assert_close(logits_of(load(tmp_path, tmp_path / "adapter")), expected_logits(oracle, TOKENS))


def test_the_adapter_is_not_quantized_with_its_base(tmp_path):
    """With a head of zeros, the logits are the adapter's alone."""
    oracle = write_tiny_model(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = oracle.lm_head.weight.data.zero_()
    save_file(tensors, tmp_path / "model.safetensors")
    oracle = adapt(oracle, tmp_path / "adapter", target_modules=["lm_head"])
    hidden = torch.randn(5, 72)
    logits = load(tmp_path, tmp_path / "adapter", "int4").logits(hidden)
    torch.testing.assert_close(logits, oracle.lm_head(hidden).detach())


@pytest.mark.parametrize("build", NATIVE[-1:])
@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_a_token_has_the_same_bits_whatever_else_is_in_the_batch(tmp_path, quantize, build):
    oracle = write_tiny_model(tmp_path)  # whose widths are not whole vectors
    adapt(oracle, tmp_path / "adapter", **EVERYTHING)
    network = load(tmp_path, tmp_path / "adapter", quantize)
    assert network.numerics.startswith(build)
    alone = logits_of(network)
    for others in (1, 3, 21):
        beside = logits_of(network, (random_tokens(others, 1), 0, [2]), (TOKENS[:23], 0, [0]))
        assert torch.equal(beside[others:], alone[:23])
    assert torch.equal(logits_of(network, (TOKENS[:1], 0, [0])), alone[:1])


def write_gguf(path, architecture, tensors, kind=gguf.GGMLQuantizationType.F32):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 6)
    for name, values in tensors.items():
        own = kind if values.shape[-1] % 32 == 0 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(values.contiguous().numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def converted(peft_folder):
    """A Llama's tensors as llama.cpp's converter has them, with RoPE's pairs side by side."""
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}
    for name, values in load_file(peft_folder / WEIGHTS).items():
        module, _, factor = name.removeprefix("base_model.model.").partition(".lora_")
        if factor == "embedding_A":
            values = values.T
        if factor == "B.weight" and module.endswith(("q_proj", "k_proj")):
            values = values.view(-1, 2, 8, 4).transpose(1, 2).flatten(0, 2)
        if factor:
            tensors[f"{names.get_name(module)}.weight.lora_{'a' if 'A' in factor else 'b'}"] = (
                values
            )
    return tensors


def test_a_gguf_adapter_fits_a_model_in_safetensors(llama, tmp_path):
    base, adapter, expected = llama
    exact = write_gguf(tmp_path / "a.gguf", "llama", converted(adapter))
    assert_close(logits_of(load(base, exact)), expected)
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    rounded = write_gguf(tmp_path / "b.gguf", "llama", converted(adapter), q8_0)
    assert 1e-3 < (logits_of(load(base, rounded)) - expected).abs().max() < 0.1


def test_a_gguf_adapter_must_name_the_models_architecture(llama, tmp_path):
    """Its shapes may fit another family's, whose rows the converter orders differently."""
    base, adapter, _ = llama
    other = write_gguf(tmp_path / "other.gguf", "qwen3", converted(adapter))
    with pytest.raises(StartupError, match=r"architecture 'qwen3', and can't .* this llama model"):
        load(base, other)
    mistral = replace(Checkpoint(base).spec, model_type="mistral")
    assert Adapter(write_gguf(tmp_path / "own.gguf", "llama", converted(adapter)), mistral).pairs


def edited(adapter, folder, config={}, tensors={}):  # noqa: B006
    shutil.copytree(adapter, folder)
    stated = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(stated | config))
    stored = load_file(folder / WEIGHTS) | tensors
    save_file({name: t for name, t in stored.items() if t is not None}, folder / WEIGHTS)
    return folder


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, r"modules_to_save set to \['norm'\]"),
        ({"bias": "all"}, "bias set to 'all'"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"lora_alpha": "much"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "can't be used"),
    ],
)
def test_what_is_not_plain_lora_is_refused_without_the_base_model(llama, tmp_path, config, cause):
    with pytest.raises(StartupError, match=cause):
        fetch_adapter(str(edited(llama[1], tmp_path / "adapter", config)))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({f"{QUERY}.lora_A.weight": torch.ones(4, 50)}, r"\[96, 50\], but .*q_proj.* \[96, 96\]"),
        ({f"{QUERY}.lora_A.weight": torch.ones(5, 96)}, "rank of 5, its other half one of 4"),
        ({f"{QUERY}.lora_A.weight": None}, r"q_proj\.lora_B.* lacks the other half"),
        ({f"{QUERY}.lora_A.weight": torch.full((4, 96), torch.nan)}, "not finite"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(96)}, "lora_magnitude_vector' is not part"),
        (
            {f"{QUERY.replace('0', '7')}.lora_{half}.weight": torch.ones(4, 4) for half in "AB"},
            r"layers\.7\.self_attn\.q_proj\.lora_.\.weight' is not part",
        ),
        ({"base_model.model.lm_head.base_layer.weight": torch.ones(303, 96)}, r"\[303, 96\], but"),
        ({"base_model.model.lm_head.base_layer.weight": torch.ones(301, 96)}, "at the token 0"),
    ],
)
def test_tensors_that_do_not_fit_the_base_are_refused_by_name(llama, tmp_path, tensors, cause):
    with pytest.raises(StartupError, match=cause):
        load(llama[0], edited(llama[1], tmp_path / "adapter", tensors=tensors))


def test_what_is_no_adapter_is_refused(llama, tmp_path):
    (tmp_path / "adapter_model.bin").touch()
    for path, cause in (
        (llama[0], "neither adapter_config.json"),
        (llama[0] / "config.json", "is not a GGUF file"),
        (tmp_path, "pickled"),
        (tmp_path / "absent.gguf", "There is no file"),
    ):
        with pytest.raises(StartupError, match=cause):
            fetch_adapter(str(path))


def test_the_prefix_caches_identity_follows_the_adapters_contents(llama, tmp_path):
    def identity(adapter):
        config = WorkerConfig(str(llama[0]), (), "none", kv_memory=2**22, lora=str(adapter))
        info = worker.start(config)[1]
        return info.fingerprint, info.kv_format

    adapter = llama[1]
    assert identity(shutil.copytree(adapter, tmp_path / "copy")) == identity(adapter)
    other_alpha = edited(adapter, tmp_path / "alpha", {"lora_alpha": 7})
    other_values = shutil.copytree(adapter, tmp_path / "values")
    stored = load_file(adapter / WEIGHTS)
    stored[f"{QUERY}.lora_B.weight"][-1, -1] += 1
    save_file(stored, other_values / WEIGHTS)
    digests = [d for each in ("", adapter, other_alpha, other_values) for d in identity(each)]
    assert len(set(digests)) == 8


def test_the_memory_plan_counts_the_adapter(llama, monkeypatch):
    def planned_and_held(adapter):
        config = WorkerConfig(str(llama[0]), (), "int8", device="cpu", lora=str(adapter))
        sizes.clear()
        load(llama[0], adapter, "int8")
        return plan_here(llama[0], config).weights, sum(sizes)

    sizes, packed = [], Arena.packed
    monkeypatch.setattr(Arena, "packed", lambda *given: sizes.append(given[2]) or packed(*given))
    (plain_plan, plain), (plan, held) = planned_and_held(""), planned_and_held(llama[1])
    assert 0 < held - plain <= plan - plain_plan <= 2 * (held - plain)
