from types import SimpleNamespace

import pytest

from model.compute.memory import memory_for_kv, size_kv_pool
from model.errors import StartupError

MIB, GIB = 2**20, 2**30
# A full context takes 1 GiB.
NETWORK = SimpleNamespace(context_length=8192, block_size=16, block_bytes=2 * MIB, state_bytes=0)


def test_what_the_weights_leave_is_for_kv():
    assert memory_for_kv(8 * GIB, 2 * GIB, GIB, None) == 6 * GIB - 400 * MIB


def test_a_very_large_model_gets_more_working_space():
    assert memory_for_kv(1000 * GIB, 800 * GIB, 800 * GIB, None) == 192 * GIB
    with pytest.raises(StartupError, match=r"needs 808\.1 GiB.* weights take under 799\.9 GiB"):
        memory_for_kv(808 * GIB, 800 * GIB, 800 * GIB, None)


@pytest.mark.parametrize(
    ("available", "kv_memory", "remedy"),
    [
        (3 * GIB, None, "--quantize int8, which needs 1.5 GiB"),
        (GIB, None, "weights take under 560.0 MiB"),
        (100 * MIB, None, "raise the limit"),
        (6 * GIB, 2 * GIB, "--kv-memory 2.0 GiB: the weights leave 1.6 GiB"),
    ],
)
def test_too_little_memory_says_what_would_fit(available, kv_memory, remedy):
    with pytest.raises(StartupError, match=remedy):
        memory_for_kv(available, 4 * GIB, GIB, kv_memory)


@pytest.mark.parametrize(
    ("spare", "kv_memory", "asked", "blocks", "context", "reduced"),
    [
        (8 * GIB, None, None, 2048, 8192, False),
        (1536 * MIB, None, None, 512, 8192, False),
        (GIB, None, None, 384, 6144, True),
        (500 * GIB, None, None, 32 * 512, 8192, False),
        (8 * GIB, None, 17, 64, 17, False),
        (8 * GIB, 21 * MIB, None, 10, 160, True),
        (8 * GIB, 21 * MIB, 160, 10, 160, False),
        (8 * GIB, 21 * MIB, 161, 10, 160, True),
    ],
)
def test_the_pool_and_the_context(spare, kv_memory, asked, blocks, context, reduced):
    pool = size_kv_pool(NETWORK, spare, kv_memory, asked)
    assert (pool.num_blocks, pool.context_length) == (blocks, context)
    assert any(f"to {context:,} tokens" in note.text for note in pool.notes[1:]) == reduced


def test_a_context_beyond_the_models_is_refused():
    with pytest.raises(StartupError, match="8193 is more than this model's 8192"):
        size_kv_pool(NETWORK, 8 * GIB, None, 8193)


def test_a_pool_of_no_blocks_is_refused():
    with pytest.raises(StartupError, match="raise --kv-memory"):
        size_kv_pool(NETWORK, 8 * GIB, 4096, None)


@pytest.mark.parametrize(
    ("kv_memory", "states", "context"),
    [(4 * GIB, 128, 8192), (GIB + GIB // 2, 32, 8192), (GIB // 2, 8, 3072), (GIB // 16, 2, 256)],
)
def test_states_and_blocks_share_one_budget(kv_memory, states, context):
    network = SimpleNamespace(**vars(NETWORK) | {"state_bytes": GIB // 64})
    pool = size_kv_pool(network, 8 * GIB, kv_memory, None)
    assert (pool.num_states, pool.context_length) == (states, context)
    assert pool.num_states * GIB // 64 + pool.num_blocks * network.block_bytes == kv_memory
