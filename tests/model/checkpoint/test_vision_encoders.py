"""Where Qwen's vision encoder is found: in safetensors, or in an mmproj file. Else, text works."""

import json
import logging
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tercet.model import preflight
from tercet.model.checkpoint.checkpoint import Checkpoint, ImageSettings
from tercet.model.checkpoint.fetch import fetch_checkpoint
from tercet.model.checkpoint.gguf.quantizations import list_mmprojs
from tercet.model.checkpoint.outline import read_outline
from tercet.model.errors import StartupError
from tercet.model.protocol import WorkerConfig
from tercet.model.specs.families import qwen_vision, read_spec
from tercet.model.specs.memory import Hardware, plan_memory
from tercet.model.specs.spec import tensors_in
from tercet.model.specs.tensors import Scope
from tercet.ops.model_settings import check_engine_settings
from tercet.ops.service import load_engine_config
from tercet.ops.settings import load_settings
from tests.support import gguf_files
from tests.support.gguf_files import HIDDEN, write_file, write_gguf
from tests.support.qwen_pictures import ENCODER, IMAGE_TOKENS, write_qwen_text_side
from tests.support.shared import third_party
from tests.support.tiny_models import SHAPE

NAME = "acme/Tiny-GGUF"


def file_bytes(architecture, metadata, shapes):
    tensors = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    with tempfile.TemporaryDirectory() as folder:
        return write_file(Path(folder, "a"), architecture, metadata, tensors).read_bytes()


@cache
def model():
    """A Qwen3.5 whose layers all have attention."""
    metadata = {key.replace("llama.", "qwen35."): v for key, v in gguf_files.METADATA.items()}
    counts = ("group_count", "time_step_rank", "state_size", "inner_size", "conv_kernel")
    metadata |= {f"qwen35.ssm.{key}": 2 for key in counts} | {"qwen35.full_attention_interval": 1}
    metadata["qwen35.rope.dimension_sections"] = [4, 3, 1, 0]
    metadata["tokenizer.ggml.tokens"] = [*gguf_files.TOKENS, *IMAGE_TOKENS]
    metadata["tokenizer.ggml.token_type"] = [1] * 257 + [3] * 5
    shapes = {
        name.replace("ffn_norm", "post_attention_norm"): values.shape
        for name, values in gguf_files.random_tensors().items()
    }
    for block in ("blk.0", "blk.1"):
        shapes[f"{block}.attn_q.weight"] = 2 * HIDDEN, HIDDEN
        shapes[f"{block}.attn_q_norm.weight"] = shapes[f"{block}.attn_k_norm.weight"] = (16,)
    return file_bytes("qwen35", metadata, shapes | {"token_embd.weight": (262, HIDDEN)})


@cache
def mmproj(width=HIDDEN, projector="qwen3vl_merger", deepstack=False, without=""):
    sizes = {"block_count": 1, "embedding_length": 8, "feed_forward_length": 8, "patch_size": 2}
    sizes |= {"attention.head_count": 1, "projection_dim": width}
    metadata = {f"clip.vision.{key}": value for key, value in sizes.items()}
    metadata |= {"clip.projector_type": projector, "clip.vision.is_deepstack_layers": [deepstack]}
    modules = {f"v.blk.0.{name}": (8, 8) for name in ("attn_out", "ffn_up", "ffn_down")}
    modules |= {"v.blk.0.attn_qkv": (24, 8), "mm.0": (32, 32), "mm.2": (width, 32)}
    modules |= dict.fromkeys(("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"), (8,))
    modules["v.patch_embd"] = patch = 8, 3, 2, 2
    shapes = {"v.patch_embd.weight.1": patch, "v.position_embd.weight": (9, 8)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return file_bytes("clip", metadata, {k: v for k, v in shapes.items() if k != without})


def folder_of(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def engine_config(model, **settings):
    return load_engine_config(load_settings(model=str(model), **settings))


@pytest.fixture(autouse=True)
def hardware(monkeypatch):
    monkeypatch.setattr(preflight, "_detect_hardware", lambda config: Hardware(2**32, True))


@pytest.mark.parametrize(
    ("model", "files", "expected"),
    [
        ("Q-9B-UD-Q4_K_XL", "mmproj-F32 mmproj-F16", "mmproj-F16 mmproj-F32"),
        ("Q-9B.i1-Q4_K_M", "Q-9B.mmproj-f16 Q-9B.mmproj-Q8_0", "Q-9B.mmproj-Q8_0 Q-9B.mmproj-f16"),
        (
            "Q-9B-Q8_0",
            "mmproj-model-f16 mmproj-Q-27B-f16 mmproj-Q-9B-f32",
            "mmproj-Q-9B-f32 mmproj-model-f16",
        ),
        ("Q8_0/Q-Q8_0-00001-of-00002", "mmproj-F16 BF16/mmproj-BF16 ._mmproj-F16", "mmproj-F16"),
    ],
)
def test_a_file_is_chosen_by_its_name_and_its_place(model, files, expected):
    sizes = {f"{name}.gguf": 2 if "32" in name else 1 for name in files.split()}
    found = list_mmprojs(sizes, f"{model}.gguf", any_name=False)
    assert found == [f"{name}.gguf" for name in expected.split()]


@pytest.mark.parametrize("path", ["Tiny-Q8_0.gguf", "Q8_0/Tiny-Q8_0.gguf"])
def test_the_file_beside_the_model_reaches_the_worker(tmp_path, path):
    others = {"mmproj-Other-Q8_0.gguf": mmproj(), "mmproj-Q8_0.gguf": mmproj(width=32)}
    folder_of(tmp_path, {path: model(), "mmproj-F16.gguf": mmproj()} | others)
    config = engine_config(tmp_path, image_size=40)
    assert config.text.tiling and config.worker_config.mmproj == str(tmp_path / "mmproj-F16.gguf")
    in_worker = Checkpoint.for_worker(config.worker_config)
    assert in_worker.spec.vision_encoder.max_tokens == 100
    assert in_worker.spec.layers[0].mixer.rope.mrope_section == (4, 3, 1)

    config = engine_config(tmp_path, images=False)
    text_only = Checkpoint.for_worker(config.worker_config)
    assert (config.text.tiling, text_only.spec.vision_encoder) == (None, None)
    assert text_only.identity() != in_worker.identity()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: mmproj(width=32), "a model that is 32 wide, and this one is 64"),
        (lambda: mmproj(projector="gemma3"), "its projector type is 'gemma3'"),
        (lambda: mmproj(deepstack=True), "it is Qwen3-VL's"),
        (lambda: mmproj(without="mm.0.bias"), "no tensor mm.0.bias"),
        (lambda: mmproj(without="v.patch_embd.weight"), "lacks the encoder's tensors"),
        (lambda: mmproj()[:-100], "mmproj.gguf"),
        (model, "not an mmproj file"),
    ],
)
def test_a_wrong_file_is_refused_if_named_and_else_passed_over(tmp_path, caplog, content, words):
    folder_of(tmp_path, {"tiny.gguf": model(), "mmproj.gguf": content()})
    with pytest.raises(StartupError, match=words):
        engine_config(tmp_path, mmproj=str(tmp_path / "mmproj.gguf"))
    config = engine_config(tmp_path)
    assert (config.text.tiling, config.worker_config.mmproj) == (None, "")
    assert "will read only text" in caplog.text and words in caplog.text


def test_a_setting_that_cannot_apply_is_refused(tmp_path):
    named = str(folder_of(tmp_path, {"mmproj.gguf": mmproj()}) / "mmproj.gguf")
    llama = write_gguf(tmp_path / "llama.gguf")
    assert engine_config(llama).text.tiling is None
    for source, value, words in (
        (llama, named, "only Qwen3.5 and later take one, and this model is llama"),
        (llama, "mmporj.gguf", "names no file: give mmproj.gguf"),
        (safetensors(tmp_path / "folder"), named, "--mmproj is for a GGUF model"),
    ):
        with pytest.raises(StartupError, match=words):
            engine_config(source, mmproj=value)
    for other in ({"images": False}, {"engine": "llama.cpp"}):
        with pytest.raises(StartupError, match="--mmproj"):
            check_engine_settings(load_settings(mmproj=named, **other))


@pytest.fixture
def repository(hub):
    files = {"Tiny-Q8_0.gguf": model(), "Tiny-Q4_0.gguf": model(), "mmproj-F32.gguf": mmproj()}
    hub.repositories[NAME] = files | {"mmproj-Q8_0.gguf": mmproj()}
    return hub


def test_the_repositorys_file_is_downloaded_with_the_model_and_only_once(repository):
    first = engine_config(f"{NAME}:Q8_0")
    assert repository.downloaded() == {"Tiny-Q8_0.gguf", "mmproj-Q8_0.gguf"}
    repository.requests.clear()
    again = engine_config(NAME)
    assert first.text.tiling == again.text.tiling is not None
    assert (again.worker_config, repository.requests) == (first.worker_config, [])
    assert Checkpoint.for_worker(again.worker_config).spec.vision_encoder


def test_a_model_that_is_cached_without_one_says_how_to_get_it(repository, caplog):
    fetch_checkpoint(f"{NAME}:Q4_0", images=ImageSettings(enabled=False))
    repository.requests.clear()
    with caplog.at_level(logging.INFO, "tercet"):
        assert engine_config(NAME).text.tiling is None
    assert "--mmproj mmproj-Q8_0.gguf" in caplog.text and repository.requests == []
    assert engine_config(NAME, mmproj="mmproj-F32.gguf").text.tiling
    assert repository.downloaded() == {"Tiny-Q4_0.gguf", "mmproj-F32.gguf"}
    assert engine_config(NAME).worker_config.mmproj.endswith("mmproj-F32.gguf")


def safetensors(folder, rename=lambda name: name, **changes):
    """`rename` gives the stored name of each of the encoder's tensors, or None."""
    text = SHAPE | {"full_attention_interval": 1}
    config = write_qwen_text_side(folder) | {"model_type": "qwen3_5", "text_config": text}
    spec = qwen_vision.with_encoder(read_spec(config), config, Scope())
    shapes = {
        rename(each.name) if "visual" in each.name else each.name: each.stored_shape
        for each in tensors_in(spec)
    }
    tensors = {name: np.zeros(shape, np.float32) for name, shape in shapes.items() if name}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.parametrize("rename", [str, lambda name: name.removeprefix("model.")])
def test_safetensors_have_their_own_encoder(tmp_path, rename):
    config = engine_config(safetensors(tmp_path, rename))
    assert config.text.tiling and Checkpoint.for_worker(config.worker_config).spec.vision_encoder


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"rename": lambda name: None}, None),
        ({"vision_config": None}, None),
        ({"language_model_only": True}, None),
        ({"rename": lambda name: None if "merger" in name else name}, "no tensor model.visual.m"),
        ({"vision_config": ENCODER | {"hidden_act": "relu"}}, "Invalid enum value 'relu'"),
    ],
)
def test_safetensors_without_a_usable_encoder_serve_text(tmp_path, caplog, options, warning):
    config = engine_config(safetensors(tmp_path, **options))
    assert (config.text.tiling, config.text.warnings) == (None, ())
    assert Checkpoint.for_worker(config.worker_config).spec.vision_encoder is None
    assert [warning in record.message for record in caplog.records] == [True] * bool(warning)


def test_every_published_config_that_has_an_encoder_is_read():
    configs = sorted(third_party("model-configs").glob("*Qwen3.[5-9]*/config.json"))
    outlines = [read_outline(str(path), lambda: None) for path in configs]
    stated = ["vision_config" in json.loads(path.read_text()) for path in configs]
    assert [bool(each.spec.vision_encoder) for each in outlines] == stated and sum(stated) >= 8


def test_the_plan_has_the_encoder_and_the_largest_image(tmp_path):
    def plan(free, **images):
        checkpoint = Checkpoint(tmp_path, images=ImageSettings(**images))
        config, hardware = WorkerConfig("", (), quantize="none"), Hardware(free, True)
        return plan_memory("It", checkpoint.spec, checkpoint.tensors, config, hardware)

    safetensors(tmp_path)
    text, small, large = plan(2**32, enabled=False), plan(2**32, size=8), plan(2**32, size=800)
    assert text.weights < small.weights == large.weights
    # A token has 4 patches, each with 4 vectors of 32 floats, and then an embedding of 72.
    assert large.needed - small.needed == 1.25 * (100**2 - 1) * 4 * (4 * 4 * 32 + 72)
    with pytest.raises(StartupError, match="What would: --no-images, in "):
        plan(text.needed)
