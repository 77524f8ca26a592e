"""Every family's checkpoint on torch's meta device, which like a GPU is not the host."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.compute.models.mtp_head import MtpHead
from tercet.model.compute.spec_decode.draft_runner import DraftRunner
from tercet.model.compute.weights.loader import WeightLoader
from tercet.model.compute.worker.gpu.transfer import upload_batch
from tercet.model.specs.families.mtp_heads import read_mtp_head
from tests.support.deepseek_v4 import QUANTIZED, TINY, write_deepseek_v4
from tests.support.gpus import REAL, DeviceProperties, TritonBackend
from tests.support.networks import network_of
from tests.support.pictures import write_vision_model
from tests.support.random_weights import RandomWeights
from tests.support.real_shapes import batch_of
from tests.support.speculation import draft_sequence
from tests.support.tiny_models import write_tiny_model

pytestmark = pytest.mark.skipif(REAL, reason="takes the place of the interpreter's launches")
META = torch.device("meta")
_COPIES = (torch.ops.aten.to, torch.ops.aten._to_copy, torch.ops.aten.copy_)


def on_host(*arguments):
    """A single number may stay there."""
    return [x for x in tree_leaves(arguments) if torch.is_tensor(x) and x.is_cpu and x.dim()]


class Strict(TorchDispatchMode):
    """Many of meta's operators would take a host's tensor. A graph can't even copy one."""

    def __init__(self, as_graph=False):
        super().__init__()
        self._as_graph = as_graph

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        on_device = any(torch.is_tensor(x) and x.is_meta for x in tree_leaves(result))
        if self._as_graph or (on_device and operator.overloadpacket not in _COPIES):
            assert not on_host(arguments, keywords), f"{operator} got a host's tensor"
        return result


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    def launch(kernel, *arguments, **options):
        assert not on_host(arguments), f"{kernel} got a host's tensor"

    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", launch)


def require_on_host(actual, expected, precision):
    assert expected.is_cpu and expected.shape == actual.shape


def load(folder):
    """Through the self-tests, which fail for a tensor in the wrong place."""
    from tercet.model.compute.backends.cuda.checked import CheckedBackend

    backend = CheckedBackend(
        TritonBackend(torch.bfloat16, META, DeviceProperties(132, 227 << 10)), pytest.fail
    )
    with (
        patch.object(torch.Tensor, "cpu", lambda x: torch.ones(x.shape, dtype=x.dtype)),
        patch("tercet.model.compute.backends.cuda.self_test.require_close", require_on_host),
    ):
        network = network_of(folder, backend)
    network.allocate_kv(8, 2)
    return network


@pytest.mark.parametrize(
    "family",
    [
        "qwen3",
        "qwen3_moe",
        "glm4_moe",
        "minimax_m2",
        "deepseek_v3",
        "gpt_oss",
        "qwen3_next",
        "qwen3_5_moe",
        "gemma4",
        "mistral3",
    ],
)
@torch.inference_mode()
def test_decode_needs_nothing_of_the_host(tmp_path, family):
    write_tiny_model(tmp_path, family)
    network = load(tmp_path)
    batch = upload_batch(batch_of([(5, 1), (0, 1)], len(network.kv_groups)), META)
    network.forward(batch)  # which moves constants
    with Strict(as_graph=True):
        assert network.logits(network.forward(batch)).is_meta


@torch.inference_mode()
def test_deepseek_v4_moves_what_the_host_works_out_and_needs_none_of_it_in_a_graph(tmp_path):
    layers = {"num_hidden_layers": 2, "compress_ratios": [128, 4, 0]}
    write_deepseek_v4(tmp_path, TINY | QUANTIZED | layers)
    network = load(tmp_path)
    with Strict():
        assert network.logits(network.forward(batch_of([(0, 130), (0, 1)]))).is_meta
    batch = upload_batch(replace(batch_of([(130, 1), (0, 1)]), is_fixed=True), META)
    with Strict(as_graph=True):
        assert network.logits(network.forward(batch)).is_meta


@torch.inference_mode()
def test_an_image_is_encoded_and_embedded_on_the_device(tmp_path):
    write_vision_model(tmp_path)
    network = load(tmp_path)
    with Strict():
        encoding = network.encode(network.largest_tile())
        with pytest.raises(StopIteration) as done:
            while True:
                next(encoding)
        batch = replace(batch_of([(0, 30)]), embedded=((1, done.value.value),))
        assert done.value.value.is_meta
        assert network.forward(upload_batch(batch, META)).is_meta


@torch.inference_mode()
def test_an_mtp_head_drafts_on_the_device_from_hidden_states_on_the_host(tmp_path, monkeypatch):
    write_tiny_model(tmp_path, "qwen3_5_text")
    checkpoint, network = Checkpoint(tmp_path), load(tmp_path)
    spec = read_mtp_head(checkpoint.spec, checkpoint.config, {"mtp.fc.weight"})
    backend = TritonBackend(torch.bfloat16, META, DeviceProperties(132, 227 << 10))
    head = MtpHead(spec, WeightLoader(RandomWeights(META), backend), network)
    upload, sequence = partial(upload_batch, device=META), draft_sequence([1, 2, 3])
    runner = DraftRunner(head, network.vocab_size, head.combine, upload)
    sequence.hidden.append(0, torch.zeros(2, checkpoint.spec.hidden_size), 4)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: torch.ones(x.shape))
    with Strict():
        assert runner.admit(sequence) and runner.begin([sequence]) and runner.extend([sequence])
