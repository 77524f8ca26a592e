"""What is set aside for steps, before KV gets the rest."""

import pytest
import torch

from tercet.model.compute.backends.reference.backend import ReferenceBackend
from tercet.model.compute.worker.gpu.profile_run import MemoryNeeds, profile_run
from tests.support.gpus import REAL, SimulatedDevice
from tests.support.pictures import give_vision_encoder
from tests.support.real_shapes import TOY, random_network

pytestmark = pytest.mark.skipif(REAL, reason="needs the simulated device's controls")


class Metered(SimulatedDevice):
    """Its peak is the most that the network has claimed."""

    def peak_bytes(self, run):
        self.peak = 0
        run()
        return self.peak

    def claim(self, size):
        if size > self.free:
            raise torch.OutOfMemoryError("out of memory")
        self.peak = max(self.peak, size)


@pytest.fixture
def network():
    return random_network(TOY, ReferenceBackend(torch.float32))


def needs(network, cost, free=2 << 30, graph_rows=0):
    gpu, forward = Metered(free), network.forward
    network.forward = lambda batch: gpu.claim(cost(batch)) or forward(batch)
    return profile_run(network, gpu, 16, graph_rows)


def depth(batch):
    return int(batch.positions.max()) + 1


def test_the_largest_step_is_taken_at_the_end_of_the_context(network):
    assert needs(network, lambda b: len(b.tokens) * depth(b)) == MemoryNeeds(16, 16 * 256, 0)


def test_but_no_deeper_than_memory_could_hold(network):
    assert needs(network, depth, free=3 * network.block_bytes).step_bytes == 3 * 32


@pytest.mark.parametrize("deep_cost", [3 << 29, 3 << 30])
def test_a_deep_step_gets_no_more_than_half(network, deep_cost):
    assert needs(network, lambda b: deep_cost if depth(b) > 16 else 1) == MemoryNeeds(
        16, 1 << 30, 0
    )


def test_the_largest_graph_is_counted_apart(network):
    def cost(batch):
        return batch.block_tables.numel() if batch.is_fixed else 1

    assert needs(network, cost, graph_rows=5) == MemoryNeeds(16, 1, 5 * 256 // 32)


def test_an_image_is_encoded_to_its_end(network):
    gpu = Metered()

    def encode(tile):
        yield
        gpu.claim(100 * len(tile.pixels))

    give_vision_encoder(network, encode)
    assert profile_run(network, gpu, 16, 0).step_bytes == 300


def test_steps_shrink_until_one_fits(network, monkeypatch):
    def cost(batch):
        return len(batch.tokens) << 20

    with pytest.raises(torch.OutOfMemoryError):
        needs(network, cost, free=5 << 20)
    del network.forward
    monkeypatch.setattr("tercet.model.compute.worker.gpu.profile_run._MIN_STEP_TOKENS", 2)
    assert needs(network, cost, free=5 << 20).step_tokens == 4
