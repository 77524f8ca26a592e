"""With the native kernels, a token's logits have the same bits however it is batched."""

from dataclasses import replace

import pytest
import torch

from tercet.model.compute.backends.cpu.backend import NativeBackend
from tests.support.backends import NATIVE
from tests.support.batches import make_batch
from tests.support.deepseek_v4 import write_deepseek_v4
from tests.support.deepseek_v41 import write_deepseek_v41
from tests.support.exactness import random_tokens
from tests.support.networks import logits_alone, network_of
from tests.support.tiny_models import INDEXED_AND_WINDOWED, MIXTURES_AND_HYBRIDS, write_tiny_model

OWN_WRITERS = {"deepseek_v4": write_deepseek_v4, "deepseek_v41": write_deepseek_v41}


@pytest.mark.parametrize("family", [*MIXTURES_AND_HYBRIDS, *INDEXED_AND_WINDOWED, *OWN_WRITERS])
@pytest.mark.parametrize("kernels", NATIVE[-1:])
@torch.inference_mode()
def test_logits_have_the_same_bits_in_any_chunks_and_batch(tmp_path, family, kernels):
    OWN_WRITERS[family](tmp_path) if family in OWN_WRITERS else write_tiny_model(tmp_path, family)
    tokens, other = random_tokens(150, 0), random_tokens(60, 1)
    network = network_of(tmp_path, NativeBackend(kernels, torch.int8, 2))
    whole, groups = logits_alone(network, tokens), len(network.kv_groups)
    own = range(-(-len(tokens) // network.block_size))
    others = range(own.stop, 2 * own.stop)
    network.allocate_kv(others.stop * groups, 2)
    parts, start = [], 0
    for step, count in enumerate([1, 2, 70, 1, 65, 1, 10]):
        chunks = [(tokens[start : start + count], start, own)]
        if step in (0, 2, 4):
            chunks.append((other[5 * step : 5 * step + 10], 5 * step, others))
        batch = make_batch(chunks, range(count), groups)
        states = torch.arange(len(chunks), dtype=torch.int32)
        parts.append(network.logits(network.forward(replace(batch, states=states))))
        start += count
    assert torch.equal(torch.cat(parts), whole)
