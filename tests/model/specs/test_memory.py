"""What is said of a model's memory, before its weights are downloaded or loaded."""

import json
import logging
import math
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.checkpoint.entries import TensorEntry
from tercet.model.checkpoint.headers import TensorHeader
from tercet.model.checkpoint.safetensors_model import SafetensorsModel
from tercet.model.checkpoint.tensors import TensorIndex
from tercet.model.compute.backends.cpu.backend import NativeBackend
from tercet.model.compute.backends.reference.backend import ReferenceBackend
from tercet.model.compute.distributed import Rank
from tercet.model.compute.weights.loader import WeightLoader
from tercet.model.errors import StartupError
from tercet.model.preflight import check_fit
from tercet.model.protocol import WorkerConfig
from tercet.model.specs.cache_layout import lay_out_caches
from tercet.model.specs.families import read_spec
from tercet.model.specs.memory import Hardware, MemoryPlan, plan_memory, require_fit
from tercet.model.specs.precision import Precision
from tercet.model.specs.spec import tensors_in
from tests.support.backends import NATIVE
from tests.support.deepseek_v4 import write_deepseek_v4
from tests.support.networks import network_of
from tests.support.pictures import write_vision_model
from tests.support.tiny_models import DENSE, MIXTURES_AND_HYBRIDS, write_tiny_model

GIB = 2**30
LLAMA = {"model_type": "llama", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}
LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 1}
WRITERS = {
    **{name: partial(write_tiny_model, model_type=name) for name in DENSE | MIXTURES_AND_HYBRIDS},
    "deepseek_v4": write_deepseek_v4,  # in FP8 and FP4
    "idefics3": write_vision_model,
}
NOT_SPLIT = ("qwen3_5", "idefics3")  # A shard of either would be mostly padding.


@pytest.fixture(scope="module", params=WRITERS)
def checkpoint(request, tmp_path_factory):
    WRITERS[request.param](folder := tmp_path_factory.mktemp(request.param))
    return Checkpoint(folder)


class Meter:
    """A store of packed weights that adds up what it hands out."""

    total = 0

    def packed(self, name, size, pack):
        self.total += size
        return torch.zeros(size, dtype=torch.uint8)


@pytest.mark.parametrize("kernels", NATIVE[-1:])
@pytest.mark.parametrize(("weights", "ranks"), [("int8", 1), ("int4", 2), ("float32", 1)])
def test_the_plan_is_what_loading_takes(checkpoint, kernels, weights, ranks, monkeypatch):
    ranks = 1 if checkpoint.spec.model_type in NOT_SPLIT else ranks
    meter, parameter = Meter(), WeightLoader.parameter

    def metered(loader, spec):
        meter.total += (tensor := parameter(loader, spec)).nbytes
        return tensor

    monkeypatch.setattr(WeightLoader, "parameter", metered)
    backend = NativeBackend(kernels, getattr(torch, weights), 1, meter)
    network = network_of(checkpoint.folder, backend, Rank(0, ranks))
    quantize = "none" if weights == "float32" else weights
    config = WorkerConfig("", (), quantize, "float32", tensor_parallel=ranks)
    if kernels not in ("avx512", "vnni"):  # The plan allows for AVX-512's padding, the widest.
        monkeypatch.setattr("tercet.model.specs.precision.GROUPS_PADDING", 64)
    plan = plan_memory("it", checkpoint.spec, checkpoint.tensors, config, Hardware(8 * GIB, True))
    # Matrices that are fused share their padding, which shows in ones as small as these.
    assert meter.total <= plan.weights < 1.22 * meter.total
    assert plan.state == network.state_bytes


@pytest.mark.parametrize("kernels", ["reference", *NATIVE])
@pytest.mark.parametrize("weights", ["int8", "float32"])
def test_a_blocks_size_is_known_without_a_backend(checkpoint, kernels, weights):
    dtype, is_reference = getattr(torch, weights), kernels == "reference"
    backend = ReferenceBackend(dtype) if is_reference else NativeBackend(kernels, dtype, 1)
    precision = Precision(weights, "reference" if is_reference else "cpu")
    layout = lay_out_caches(checkpoint.spec, precision.kv_bytes, precision.kv_element_bytes)
    assert layout.block.size == network_of(checkpoint.folder, backend).block_bytes


def verdict(bf16, memory, gpu=0, gpus=0, experts=64, state=0, **settings):
    """Sizes are in GiB."""

    def weigh(device, quantize, ranks):
        if gpus and device != "cpu":
            return MemoryPlan(bf16 * GIB // ranks, state * GIB, gpu * GIB, ranks, gpus)
        weights = bf16 * GIB // {"none": 1, "int4": 4}.get(quantize, 2)
        return MemoryPlan(weights // ranks, state * GIB, memory * GIB // ranks, ranks)

    splits = [ranks for ranks in range(2, 65) if experts % ranks == 0]
    try:
        return (
            f"will fit: {require_fit('acme/big', WorkerConfig('', (), **settings), weigh, splits)}"
        )
    except StartupError as refusal:
        return f"refused: {refusal}"


@pytest.mark.parametrize(
    ("said", "has", "lacks"),
    [
        (
            verdict(60, 32),
            "needs 30.5 GiB, of which its weights take 30.0 GiB, and 32.0",
            "refused",
        ),
        (verdict(60, 32, quantize="none"), "--quantize int8, in 30.5 GiB", "int4"),
        (verdict(60, 16), "--quantize int4, in 15.5 GiB", "int8"),
        (verdict(60, 32, state=1), "won't fit: it needs 32.5 GiB", "int8"),
        (verdict(600, 16), "--upstream", "--quantize"),
        (verdict(60, 16, tensor_parallel=4), "won't fit: on each of 4 ranks", "will fit"),
        (verdict(160, 30, gpu=79, gpus=8), "--tensor-parallel 4; or", "such GPUs"),
        (verdict(160, 99, gpu=79, gpus=1), "4 such GPUs; or --device cpu", "will fit"),
        (verdict(160, 30, gpu=79, gpus=8, tensor_parallel=4), "will fit", "refused"),
        (verdict(160, 30, gpu=79, gpus=2, tensor_parallel=4), "there are 2", "will fit"),
        (verdict(60, 32, kv_memory=8 * GIB), "8.0 GiB: the weights leave 1.6 GiB", "will fit"),
        (verdict(600, 16), "several GPUs and --tensor-parallel", "--device"),
        (verdict(600, 16, experts=1), "would: more free memory; or", "--tensor-parallel"),
        (verdict(160, 30, gpu=79, gpus=8, experts=1), "--upstream", "--tensor-parallel"),
    ],
    ids=range(14),
)
def test_the_verdict_names_only_what_would_help(said, has, lacks):
    assert has in said and lacks not in said and "\n" not in said


def test_the_kv_of_a_model_that_barely_fits_leaves_it_working_space():
    for weights in (GIB, 800 * GIB):
        barely = MemoryPlan(weights, 0, free=MemoryPlan(weights, 0, free=0).needed)
        assert barely.fits and barely.spare > 0
        assert barely.free - barely.spare > weights * 1.005


def headers_of(config):
    tensors = tensors_in(read_spec(config))
    return {
        t.name: TensorHeader("BF16", t.stored_shape, 0, 2 * math.prod(t.shape)) for t in tensors
    }


def preflight(folder, config, changed_headers=(), **settings):
    (folder / "config.json").write_text(json.dumps(config))
    headers = headers_of(config) | dict(changed_headers)
    entries = [TensorEntry.of(Path("acme/bíg"), *each) for each in headers.items()]
    checkpoint = Checkpoint(folder, "acme/bíg", SafetensorsModel(folder, entries))
    check_fit(WorkerConfig("", (), **settings), checkpoint)


def test_a_real_process_refuses_what_no_machine_holds(tmp_path):
    vast = LLAMA | {"vocab_size": 2**40, "hidden_size": 1024, "tie_word_embeddings": True}
    with pytest.raises(StartupError, match=r"acme/bíg won't fit.* 1,081,344\.0 GiB"):
        preflight(tmp_path, vast, quantize="int8")


def test_a_missing_gpu_is_named_before_the_download(tmp_path):
    with pytest.raises(StartupError, match="--device cuda can't be used"):
        preflight(tmp_path, LLAMA, device="cuda")


UP = "model.layers.1.mlp.up_proj.weight"
NVFP4 = {
    UP: TensorHeader("U8", (64, 32), 0, 0),
    f"{UP}_scale": TensorHeader("F8_E4M3", (64, 4), 0, 0),
}


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        (NVFP4, "up_proj.weight in bíg is quantized, but its weight_scale_2 is missing"),
        ({UP: TensorHeader("BF16", (32, 64), 0, 0)}, r"\[32, 64\], but config.json implies"),
    ],
)
def test_tensors_that_the_config_does_not_announce_are_refused_before_the_download(
    tmp_path, headers, cause
):
    with pytest.raises(StartupError, match=cause):
        preflight(tmp_path, LLAMA, headers)


@pytest.mark.parametrize("python", ["/bin/false", "/bin/true", "/missing"])
def test_without_an_answer_nothing_is_refused(tmp_path, monkeypatch, caplog, python):
    monkeypatch.setattr(sys, "executable", python)
    with caplog.at_level(logging.INFO):
        preflight(tmp_path, LLAMA | {"vocab_size": 2**40})
    assert "Can't tell yet whether acme/bíg will fit" in caplog.text


def test_a_context_beyond_the_models_is_refused_before_the_download(tmp_path):
    with pytest.raises(StartupError, match="513 is more than this model's 512"):
        preflight(tmp_path, LLAMA | {"max_position_embeddings": 512}, context_length=513)


def test_the_plan_counts_a_shard_that_cuts_across_fp8_blocks_as_floats():
    def weights(width):
        config = LLAMA | {"num_attention_heads": 2, "hidden_size": 256, "intermediate_size": width}
        config |= {"num_hidden_layers": 1, "tie_word_embeddings": True}
        headers = headers_of(config)
        name = "model.layers.0.mlp.down_proj.weight"
        entries = [TensorEntry.of(Path("file"), *each) for each in headers.items()]
        entries = [replace(e, stored_as="F8_E4M3") if e.name == name else e for e in entries]
        scales = {"name": f"{name}_scale_inv", "stored_as": "F32", "shape": (2, -(-width // 128))}
        tensors = TensorIndex([*entries, replace(entries[0], **scales)], config)
        settings = WorkerConfig("", (), "none", tensor_parallel=2)
        spec, hardware = read_spec(config, tensors), Hardware(8 * GIB, True)
        return plan_memory("it", spec, tensors, settings, hardware).weights

    # Both widths pad to the same shard, but the second rank's starts at column 96 of 192.
    assert weights(192) - weights(256) == 256 * 2 * (256 - 68)


def test_int8_kv_is_refused_where_no_kernel_reads_it(checkpoint):
    config, hardware = WorkerConfig("", (), kv_dtype="int8"), Hardware(GIB, False)
    with pytest.raises(StartupError, match="--kv-dtype int8 needs the native CPU kernels"):
        plan_memory("it", checkpoint.spec, checkpoint.tensors, config, hardware)


def test_a_quantized_checkpoint_that_does_not_fit_gets_remedies_that_keep_its_values():
    def weigh(device, quantize, ranks):
        if device == "cpu":
            return MemoryPlan(5 * GIB, 0, 16 * GIB)
        return MemoryPlan(18 * GIB, 0, 12 * GIB, gpus=1)

    with pytest.raises(StartupError, match=r"would: --device cpu, in 5.*smaller quantization"):
        require_fit("it", WorkerConfig("", ()), weigh, [], is_quantized=True)
