"""Our DeepSeek-V4 against transformers', and what its passes cost."""

import random
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.compute.backends.cpu.backend import NativeBackend
from tercet.model.compute.backends.reference.backend import ReferenceBackend
from tercet.model.compute.layers.sparse_attention import packed
from tercet.model.errors import StartupError
from tests.support.backends import NATIVE
from tests.support.batches import make_batch
from tests.support.deepseek_v4 import TINY, load_oracle, write_deepseek_v4
from tests.support.exactness import (
    assert_close,
    assert_network_is_exact,
    assert_server_is_exact,
    expected_logits,
    random_tokens,
)
from tests.support.networks import network_of

BACKENDS = ["torch", NATIVE[-1]]


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return write_deepseek_v4(tmp_path_factory.mktemp("published"))


@pytest.fixture(scope="module")
def oracle(published):
    return load_oracle(published)


def build(folder, name="torch", precision=torch.float32):
    backend = ReferenceBackend(precision) if name == "torch" else NativeBackend(name, precision, 1)
    return network_of(folder, backend)


def allocate_nans(network, blocks, slots):
    network.allocate_kv(blocks, slots)
    for memory in (*map(network.block, range(blocks)), *map(network.state, range(slots))):
        memory.fill_(255)


@torch.inference_mode()
def run(network, chunks, slots, wanted=None, is_fixed=False):
    states = torch.tensor(slots, dtype=torch.int32)
    batch = replace(make_batch(chunks, wanted), states=states, is_fixed=is_fixed)
    hidden = network.forward(batch)
    return network.logits(hidden) if len(hidden) else hidden


def test_the_tiny_checkpoint_is_laid_out_like_deepseeks(published):
    tensors = {k: v for file in published.glob("*.safetensors") for k, v in load_file(file).items()}
    expected = {
        "layers.1.attn.wq_b.weight": (torch.float8_e4m3fn, (256, 32)),
        "layers.1.attn.wq_b.scale": (torch.float8_e8m0fnu, (2, 1)),
        "layers.1.ffn.experts.3.w1.weight": (torch.int8, (32, 32)),
        "layers.1.ffn.experts.3.w1.scale": (torch.float8_e8m0fnu, (32, 2)),
        "layers.1.attn.indexer.compressor.wgate.weight": (torch.bfloat16, (32, 64)),
        "layers.0.ffn.gate.tid2eid": (torch.int64, (288, 2)),
        "mtp.0.attn.attn_sink": (torch.float32, (8,)),
    }
    assert {name: (tensors[name].dtype, tensors[name].shape) for name in expected} == expected


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_published_layout_gives_transformers_logits(published, oracle, backend):
    assert_network_is_exact(build(published, backend), oracle)


async def test_the_server_gives_them_batched_chunked_cached_and_preempted(published, oracle):
    await assert_server_is_exact(published, oracle)


@pytest.mark.parametrize(
    ("shape", "rates"),
    [
        ({"q_lora_rank": 17, "hc_mult": 3, "sliding_window": 5, "rope_scaling": None}, (4, 16)),
        ({"compress_ratios": [0] * 4, "sliding_window": 1, "hc_sinkhorn_iters": 1}, (4, 128)),
        ({"compress_ratios": [128, 4, 4, 128], "num_hash_layers": 4, "index_topk": 64}, (3, 10)),
    ],
)
def test_what_transformers_saves_gives_its_logits(tmp_path, shape, rates):
    sparse, heavy = rates
    config = TINY | shape | {"compress_rate_csa": sparse, "compress_rate_hca": heavy}
    model = load_oracle(write_deepseek_v4(tmp_path / "published", config))
    model.save_pretrained(tmp_path / "saved")
    assert "model.hc_head.hc_fn" in Checkpoint(tmp_path / "saved").tensors
    assert_network_is_exact(build(tmp_path / "saved"), model)


@pytest.mark.parametrize("seed", range(3))
def test_any_schedule_gives_the_same_logits(published, oracle, monkeypatch, seed):
    """Chunks end anywhere, sequences move between slots, and unwritten memory holds NaN."""
    monkeypatch.setattr(packed, "_SCORES_AT_ONCE", 5000)
    dice, network = random.Random(seed), build(published)
    allocate_nans(network, 9, 4)
    texts = [random_tokens(count, seed) for count in (530, 270, 135)]
    texts = [dice.sample(text, len(text)) for text in texts]
    expected = [expected_logits(oracle, text) for text in texts]
    blocks, slots, spare, done = dice.sample(range(9), 9), [0, 1, 2], 3, [0, 0, 0]
    while left := [n for n in range(3) if done[n] < len(texts[n])]:
        members = dice.sample(left, dice.randint(1, len(left)))
        # A lone token takes another way through the rings, so meet it at the ends of long groups.
        lone = any(done[n] % 128 in (127, 0) for n in members) and dice.random() < 0.8
        sizes = [
            1 if lone else dice.choice([1, 3, 8, 9, 140, 127 - done[n] % 128 or 2]) for n in members
        ]
        chunks = [
            (texts[n][done[n] : done[n] + size], done[n], blocks[n::3])
            for n, size in zip(members, sizes, strict=True)
        ]
        logits = run(network, chunks, [slots[n] for n in members])
        for n, rows in zip(members, logits.split([len(c[0]) for c in chunks]), strict=True):
            assert_close(rows, expected[n][done[n] : done[n] + len(rows)])
            done[n] += len(rows)
        moved = dice.randrange(3)
        network.state(spare).copy_(network.state(slots[moved]))
        slots[moved], spare = spare, slots[moved]
        network.state(spare).fill_(255)


def test_the_steps_of_a_graph_give_them_too(published, oracle):
    """From nothing, over the end of a long group, and into a new block; with chunks between."""
    network, firsts = build(published), [0, 110, 240]
    allocate_nans(network, 7, 3)
    texts = [random_tokens(first + 26, seed) for seed, first in enumerate(firsts)]
    expected = [expected_logits(oracle, text) for text in texts]
    tables = [[3, 0, 6], [5, 1, 6], [2, 4, 6]]  # wider than needed, as a graph has them
    run(network, [(texts[n][: firsts[n]], 0, tables[n]) for n in (1, 2)], [1, 2], wanted=[])
    done = 0
    for size in [*[1] * 6, 3, *[1] * 15, 2]:
        spans = [slice(first + done, first + done + size) for first in firsts]
        chunks = [(texts[n][span], span.start, tables[n]) for n, span in enumerate(spans)]
        logits = run(network, chunks, range(3), is_fixed=size == 1)
        assert_close(logits, torch.cat([expected[n][span] for n, span in enumerate(spans)]))
        done += size


def test_a_pass_that_wants_nothing_still_leaves_its_state(published, oracle):
    network, text = build(published), random_tokens(40, 0)
    allocate_nans(network, 1, 1)
    assert not len(run(network, [(text[:30], 0, [0])], [0], wanted=[]))
    logits = run(network, [(text[30:], 30, [0])], [0], wanted=[2, 9])
    assert_close(logits, expected_logits(oracle, text)[[32, 39]])


def test_an_abandoned_pass_stops_between_layers(published):
    network, answers = build(published), [False, False, True, False]
    network.allocate_kv(1, 1)
    batch = replace(make_batch([([1, 2], 0, [0])]), states=torch.zeros(1, dtype=torch.int32))
    assert network.forward(batch, lambda: answers.pop(0)) is None
    assert answers == [False]


@pytest.mark.parametrize("precision", [torch.int8, torch.bfloat16])
def test_lower_precisions_stay_near_in_half_the_blocks(published, oracle, precision):
    network, text = build(published, BACKENDS[-1], precision), random_tokens(140, 0)
    assert network.block_bytes * 2 == build(published).block_bytes
    allocate_nans(network, 1, 1)
    chunks = [(text[start:end], start, [0]) for start, end in ((0, 127), (127, 128), (128, 140))]
    logits = torch.cat([run(network, [chunk], [0]) for chunk in chunks])
    # Rounding sometimes changes a choice of expert or entry, which moves that token's logits far.
    errors = (logits - expected_logits(oracle, text)).abs().mean(1)
    assert errors.isfinite().all() and errors.median() < 0.15 * logits.std()


class Operators(TorchDispatchMode):
    """Counts torch's operators, and notes the most memory that one of them allocates."""

    count = largest = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.count += 1
        if isinstance(result, torch.Tensor) and not operator._schema.returns[0].alias_info:
            self.largest = max(self.largest, result.nbytes)
        return result


@pytest.mark.parametrize("count", [1, 9])
def test_more_sequences_take_no_more_operators(published, count):
    network = build(published)
    network.allocate_kv(60, 60)

    def operators(sequences):
        chunks = [(random_tokens(count, n), 128 - count, [n]) for n in range(sequences)]
        with Operators() as seen:
            run(network, chunks, range(sequences))
        return seen.count

    # The reference loops over the chosen experts, but there is not one operator for each sequence.
    assert operators(60) - operators(12) < 48


def test_working_memory_does_not_grow_with_the_context(published, monkeypatch):
    monkeypatch.setattr(packed, "_SCORES_AT_ONCE", 1 << 16)
    monkeypatch.setattr("tercet.model.compute.backends.reference.sparse._TILE", 1 << 16)
    network = build(published)
    network.allocate_kv(1, 1)

    def largest(context):
        with Operators() as seen:
            run(network, [(random_tokens(64, 0), context - 64, [0] * (context // 256))], [0])
        return seen.largest

    assert largest(1 << 16) == largest(1 << 13) <= 1 << 19


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("layers.0.ffn.gate.tid2eid", lambda t: t + 1, "tid2eid names the expert 4, but"),
        ("layers.0.ffn.gate.tid2eid", lambda t: t - 1, "tid2eid names the expert -1, but"),
        ("layers.0.attn.attn_sink", lambda t: t[:3], r"attn_sink in .* has the shape \[3\]"),
        ("layers.0.attn.kv_norm.weight", None, "no tensor layers.0.attn.kv_norm.weight"),
        ("layers.0.attn.wo_a.scale", None, "wo_a.weight .* scales are missing"),
    ],
)
def test_a_wrong_tensor_is_named(published, tmp_path, name, change, cause):
    shard = shutil.copytree(published, tmp_path / "copy") / "model-00002.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    original = tensors.pop(name)
    save_file(tensors | ({name: change(original)} if change else {}), shard)
    with pytest.raises(StartupError, match=cause):
        build(shard.parent)
