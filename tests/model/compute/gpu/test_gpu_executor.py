"""Whole tiny models through a runner, with graphs and the device's sampler, against the CPU."""

import pytest
import torch

from tercet.model.compute.backends.reference.backend import ReferenceBackend
from tercet.model.compute.distributed import Rank
from tercet.model.compute.models.loading import build_network
from tercet.model.compute.worker.gpu.executor import GpuExecutor
from tercet.model.compute.worker.gpu.profile_run import MemoryNeeds
from tercet.model.compute.worker.gpu.static_batch import Shape
from tercet.model.compute.worker.gpu.transfer import download
from tercet.model.compute.worker.runner import ModelRunner
from tercet.model.errors import StartupError
from tercet.model.protocol import Constraint, Note, ScheduledChunk, Tile
from tercet.model.specs.families import read_spec
from tests.support.conversation import (
    BLOCKS,
    PROMPT,
    SAMPLED,
    Odd,
    assert_drafts_change_no_reply,
    assert_same_conversation,
    converse,
    driver_for,
)
from tests.support.deepseek_v4 import QUANTIZED, TINY, write_deepseek_v4
from tests.support.gpus import REAL, open_gpu, triton_backend
from tests.support.networks import network_of
from tests.support.pictures import give_vision_encoder
from tests.support.random_weights import RandomWeights
from tests.support.real_shapes import TOY, random_network
from tests.support.simulated_device import SimulatedDevice
from tests.support.steps import Driver, admission
from tests.support.tiny_models import write_tiny_model

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "hidden_size": 32}
simulated = pytest.mark.skipif(REAL, reason="needs the simulated device's controls")


def write(folder, family):
    if family == "deepseek_v4":
        layers = {"num_hidden_layers": 1, "compress_ratios": [4, 0], "vocab_size": 288}
        write_deepseek_v4(folder, TINY | QUANTIZED | layers | {"num_attention_heads": 2})
    elif family == "qwen3_next":
        layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
        write_tiny_model(folder, family, **SMALL, **layers, num_experts=2)
    else:
        # Of gpt-oss's two layers, one has a sliding window, so it has two KV cache groups.
        write_tiny_model(folder, family, **SMALL, num_hidden_layers=2, intermediate_size=32)


@pytest.mark.parametrize(
    "family", ["qwen3", "gpt_oss", pytest.param("deepseek_v4", marks=pytest.mark.e2e)]
)
def test_a_model_says_what_it_says_on_the_cpu(tmp_path, family):
    write(tmp_path, family)
    ours, reference = (
        network_of(tmp_path, backend)
        for backend in (triton_backend(torch.float32, 1), ReferenceBackend(torch.float32))
    )
    executor = GpuExecutor(ours, gpu := open_gpu(), graph_sizes=(4,))
    driver, gpu.replays = driver_for(ours, executor), 0
    assert_same_conversation(converse(driver), converse(driver_for(reference)))
    (note,) = executor.notes
    assert "are replayed as graphs" in note.text
    assert REAL or gpu.replays == 2  # Both decode steps were replayed.


def test_a_hybrid_verifies_drafts_in_a_graph_and_keeps_only_the_accepted_in_its_state(tmp_path):
    write(tmp_path, "qwen3_next")
    ours, reference = (
        network_of(tmp_path, backend)
        for backend in (triton_backend(torch.float32, 0), ReferenceBackend(torch.float32))
    )
    executor = GpuExecutor(ours, gpu := open_gpu(), graph_sizes=(), draft_shapes=(Shape(10, 5),))
    assert_drafts_change_no_reply(ours, executor, reference)
    assert not [note for note in executor.notes if note.is_warning]
    assert REAL or gpu.replays == 3 + 2  # The check made three, and the step one of each graph.
    limits = [executor.most_draft_tokens(*size) for size in [(1, 1), (4, 4), (5, 5), (1, 2)]]
    assert limits == [5, 5, 0, 0]


@simulated
def test_a_step_that_no_graph_holds_verifies_its_drafts_too(monkeypatch):
    config = TOY | {"model_type": "qwen3_5_text", "num_hidden_layers": 2}
    config |= {"full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
    ours, reference = (random_network(config, ReferenceBackend(torch.float32)) for _ in range(2))
    executor = GpuExecutor(ours, open_gpu(), graph_sizes=(), draft_shapes=(Shape(4, 2),))
    monkeypatch.setattr(executor, "most_draft_tokens", lambda *size: 15)
    assert_drafts_change_no_reply(ours, executor, reference)
    assert executor.notes[-1].text.startswith("No draft tokens are verified, as with them no graph")


@pytest.fixture
def network():
    """Torch's kernels, which are quicker than the interpreter's, where the device can run them."""
    backend = triton_backend(torch.float32) if REAL else ReferenceBackend(torch.float32)
    return random_network(TOY, backend)


@pytest.fixture
def driver(network):
    return driver_for(network, GpuExecutor(network, open_gpu(), graph_sizes=()))


def test_padding_writes_only_to_the_padding_block():
    network = random_network(TOY, triton_backend(torch.float32, 0))
    driver = driver_for(network, GpuExecutor(network, open_gpu(), graph_sizes=(2,)))
    driver.admit(admission(0, [7]))
    with torch.inference_mode():
        for block in range(BLOCKS + 1):
            network.block(block).zero_()
    driver.generate(0, 1)
    written = [block for block in range(BLOCKS + 1) if network.block(block).any()]
    assert written == [*driver.blocks[0], BLOCKS]


@simulated
def test_a_wrong_graph_is_reported_and_not_used():
    class Forgetful(SimulatedDevice):
        def capture(self, run):
            run()
            return lambda: None

    network = random_network(TOY, triton_backend(torch.float32, 0))
    executor = GpuExecutor(network, Forgetful(), graph_sizes=(1,))
    reference = random_network(TOY, ReferenceBackend(torch.float32))
    replies = []
    for driver in (driver_for(network, executor), driver_for(reference)):
        driver.admit(admission(0, [7], **SAMPLED))
        replies.append(driver.generate(0, 2))
    assert replies[0] == replies[1]
    assert executor.notes[1].text.startswith("The graph for 1 sequences is off by")
    assert executor.notes[1].is_warning


def capturing_rank(monkeypatch, backend, gpu, failed_vote):
    """The notes of one rank of two, and the all-reduces that it takes part in while it captures."""
    sums = []

    def all_reduce(part):
        sums.append(tuple(part.shape))
        if sums[-1] == (1,):
            part += sums.count((1,)) == failed_vote

    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    rank = Rank(0, 2)
    network = build_network(read_spec(TOY), RandomWeights(gpu.device), backend, rank=rank)
    executor = GpuExecutor(network, gpu, graph_sizes=(1, 2), rank=rank)
    executor.allocate(BLOCKS, 0)
    return executor.notes, sums


@simulated
def test_a_rank_whose_reference_kernel_synchronizes_leaves_no_other_in_an_all_reduce(monkeypatch):
    (own,), its_sums = capturing_rank(monkeypatch, ReferenceBackend(torch.float32), open_gpu(), 0)
    (other,), sums = capturing_rank(monkeypatch, triton_backend(torch.float32, 0), open_gpu(), 1)
    assert its_sums == sums
    assert (2, 32) in sums  # A layer's all-reduce is among them.
    assert own.text.endswith("waits for the device).")
    warning = "Decode is slower, as no graph can hold this model (on another rank)."
    assert other == Note(warning, is_warning=True)


@simulated
def test_no_rank_replays_a_graph_that_another_failed_to_capture(monkeypatch):
    class Failing(SimulatedDevice):
        def capture(self, run):
            raise RuntimeError("capture invalidated")

    backend, gpu = triton_backend(torch.float32, 0), SimulatedDevice()
    (own,), _ = capturing_rank(monkeypatch, backend, Failing(), 0)
    (other,), _ = capturing_rank(monkeypatch, backend, gpu, 2)
    warning = "Decode is slower, as capturing a graph failed"
    assert own == Note(f"{warning} (RuntimeError: capture invalidated).", is_warning=True)
    assert (other, gpu.replays) == (Note(f"{warning} (on another rank).", is_warning=True), 0)


def test_a_wait_in_the_first_pass_alone_costs_no_graph():
    network = random_network(TOY, triton_backend(torch.float32, 0))

    def first_pass(batch):
        del network.forward
        batch.tokens.tolist()
        return network.forward(batch)

    network.forward = first_pass
    (executor := GpuExecutor(network, open_gpu(), graph_sizes=(1,))).allocate(BLOCKS, 0)
    assert executor.notes == (Note("Decode steps of up to 1 sequences are replayed as graphs."),)


def test_a_fault_of_the_device_is_not_taken_for_a_lack_of_graphs(network):
    def fault(batch):
        raise torch.AcceleratorError("an illegal memory access was encountered")

    network.forward = fault
    with pytest.raises(torch.AcceleratorError):
        GpuExecutor(network, open_gpu()).allocate(BLOCKS, 0)


def test_a_step_makes_one_transfer_to_the_host(driver, monkeypatch):
    transfers = []
    monkeypatch.setattr(
        "tercet.model.compute.worker.gpu.executor.download",
        lambda values: transfers.append(values.shape) or download(values),
    )
    monkeypatch.setattr("tercet.model.compute.worker.gpu.sampling.LOGIT_ROWS", 16)
    converse(driver)
    assert len(transfers) == 4
    assert max(shape[1] for shape in transfers) < 10


def test_plans_made_ahead_wait_out_a_compiling_grammar(driver):
    """As the scheduler does, each step is scheduled before the previous one's output is read."""
    fields = {"constraint": Constraint("slow"), **SAMPLED}
    driver.admit(admission(0, PROMPT[:3], **fields), admission(1, PROMPT[:3], **fields))
    ahead = [driver.next_chunk(0), ScheduledChunk(0, 3, 1, [], True)]
    assert [driver.step(chunk)[0].tokens for chunk in ahead] == [[], []]
    assert driver.generate(0, 1) == driver.generate(1, 1)
    ahead = [ScheduledChunk(0, position, 1, [], True) for position in (3, 4, 5)]
    assert [driver.step(each)[0].tokens[0] for each in ahead] == driver.generate(1, 3)


def test_a_step_is_finished_even_if_abandoned(network):
    executor = GpuExecutor(network, open_gpu(), graph_sizes=())
    runner = ModelRunner(network, BLOCKS, Odd, executor=executor)
    driver = Driver(lambda step: runner.run(step, lambda number: True), network.block_size, BLOCKS)
    driver.admit(admission(0, PROMPT))
    assert driver.step(driver.next_chunk(0, chunk=20))[0].computed == 20


def test_a_broken_grammar_fails_alone(driver):
    driver.admit(admission(0, PROMPT, constraint=Constraint("broken")), admission(1, PROMPT))
    broken, other = driver.step(driver.next_chunk(0), driver.next_chunk(1))
    assert "broken grammar" in broken.error
    assert len(other.tokens) == 1


@pytest.mark.parametrize("method", ["forward", "logits"])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError])  # as CPU kernels raise
def test_running_out_of_memory_fails_the_largest_and_preempts_the_rest(
    driver, network, method, error
):
    def exhausted(*arguments):
        delattr(network, method)
        raise error("out of memory")

    driver.admit(*(admission(n, PROMPT[:length]) for n, length in enumerate([3, 30, 3])))
    setattr(network, method, exhausted)
    small, large = driver.step(driver.next_chunk(0), driver.next_chunk(1))
    assert (small.lost, small.error, small.computed) == (True, None, 0)
    assert "out of memory" in large.error
    (ahead,) = driver.step(ScheduledChunk(0, 3, 1, [], True))
    assert (ahead.lost, ahead.tokens) == (True, [])
    driver.admit(admission(0, PROMPT[:3]))
    assert driver.generate(0, 2) == driver.generate(2, 2)


def test_running_out_of_memory_on_an_image_fails_its_request_alone(driver, network):
    def encode(tile):
        yield
        raise torch.OutOfMemoryError("out of memory")

    give_vision_encoder(network, encode)
    driver.admit(admission(0, PROMPT, tiles=[Tile(1, 2, b"key", b"rgb")]), admission(1, PROMPT))
    with_image, other = driver.step(driver.next_chunk(0), driver.next_chunk(1))
    assert "out of memory" in with_image.error
    assert len(other.tokens) == 1


@simulated
def test_kv_gets_what_a_step_leaves_of_the_free_memory(network):
    def kv_memory(free, asked=None, graph_sizes=()):
        gpu = SimulatedDevice(free, peak=4 << 30)
        return GpuExecutor(network, gpu, 16, graph_sizes).kv_memory(asked)

    room = kv_memory(20 << 30)
    assert 12 << 30 < room < 16 << 30  # The step's peak is set aside, with a modest margin.
    assert kv_memory(30 << 30) == room + (10 << 30)
    assert kv_memory(20 << 30, graph_sizes=(2,)) == room - (4 << 30)  # Graphs have their own pool.
    assert kv_memory(20 << 30, asked=1 << 30) == 1 << 30
    assert kv_memory(20 << 30, asked=room) == room
    with pytest.raises(StartupError, match=rf"17\.0 GiB: the weights leave {room / 2**30:.1f} GiB"):
        kv_memory(20 << 30, asked=17 << 30)
    with pytest.raises(StartupError, match="no GPU memory for KV"):
        kv_memory((20 << 30) - room)


@simulated
def test_steps_shrink_only_while_that_gains_context(network, monkeypatch):
    def profile(network, gpu, tokens, graph_rows):
        return MemoryNeeds(tokens, tokens << 18, 0)

    def chosen(free, **options):
        executor = GpuExecutor(network, SimulatedDevice(free), **options)
        return executor.kv_memory(None) / 2**30, executor.max_step_tokens

    monkeypatch.setattr("tercet.model.compute.worker.gpu.executor.profile_run", profile)
    network.context_length, network.block_bytes = 1 << 16, 2 << 20  # A context takes 4 GiB.
    assert chosen(7 << 30) == (pytest.approx(4.75, abs=0.01), 4096)
    assert chosen(6 << 30) == (pytest.approx(4.875, abs=0.01), 2048)
    assert chosen(2 << 30) == (pytest.approx(1.47, abs=0.01), 512)
    assert chosen(6 << 30, context_length=1 << 15)[1] == 4096
    network.context_length = 1 << 24
    assert chosen(70 << 30)[1] == 4096  # Smaller steps would gain under 3%.
