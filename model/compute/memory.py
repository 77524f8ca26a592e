"""How the available memory is shared out: the weights, working space, and the KV pool."""

from dataclasses import dataclass

from model.compute.network import Network
from model.errors import StartupError
from model.protocol import Note

# Working space is for activations, logits, grammars, and the server's growth. The largest models'
# activations alone outgrow the least, so it keeps up with the weights.
_LEAST_WORKING_SPACE = 400 * 2**20
_WEIGHTS_PER_WORKING_BYTE = 100
_LEAST_KV = 64 * 2**20
_DEFAULT_CONTEXTS = 32  # the default pool holds no more full contexts than this
_LEAST_STATES = 2  # a running sequence's, and a snapshot
_MOST_STATES = 1024


@dataclass(frozen=True, slots=True)
class KvPool:
    num_blocks: int
    context_length: int
    notes: tuple[Note, ...]
    num_states: int = 0


def memory_for_kv(available: int, weights: int, int8_weights: int, kv_memory: int | None) -> int:
    """The bytes that loading the weights will leave for KV. Refuses if those are too few."""
    spare = available - _with_working_space(weights)
    wanted = _LEAST_KV if kv_memory is None else kv_memory
    if wanted <= spare:
        return spare
    if spare >= _LEAST_KV:
        raise StartupError(
            f"Too little memory for --kv-memory {_size(wanted)}: the weights leave "
            f"{_size(spare)}. Ask for less, or leave the setting out."
        )
    room = available - _LEAST_KV
    if (int8 := _with_working_space(int8_weights)) <= room:
        remedy = f"use --quantize int8, which needs {_size(int8 + _LEAST_KV)}"
    elif (most := _most_weights(room)) > 0:
        remedy = f"choose a model whose weights take under {_size(most)}"
    else:
        remedy = "raise the limit that this process runs under"
    raise StartupError(
        f"Too little memory: the model needs {_size(available - spare + _LEAST_KV)}, and "
        f"{_size(available)} is available. Free some, or {remedy}."
    )


def _with_working_space(weights: int) -> int:
    return weights + max(_LEAST_WORKING_SPACE, weights // _WEIGHTS_PER_WORKING_BYTE)


def _most_weights(room: int) -> int:
    return room - max(_LEAST_WORKING_SPACE, room // (_WEIGHTS_PER_WORKING_BYTE + 1))


def size_kv_pool(
    network: Network, spare: int, kv_memory: int | None, context_length: int | None
) -> KvPool:
    wanted = context_length or network.context_length
    if wanted > network.context_length:
        raise StartupError(
            f"--context-length {wanted} is more than this model's {network.context_length} "
            "tokens: lower it, or leave it out."
        )
    context_bytes = -(-wanted // network.block_size) * network.block_bytes
    context_bytes += _LEAST_STATES * network.state_bytes
    if kv_memory is None:
        # The prefix cache fills the pool in time, so half stays free, unless one context needs it.
        share = max(spare // 2, min(context_bytes, spare * 3 // 4))
        kv_memory = min(
            share, _DEFAULT_CONTEXTS * context_bytes + _MOST_STATES * network.state_bytes
        )
    num_states = _count_states(network.state_bytes, kv_memory, context_bytes)
    num_blocks = (kv_memory - num_states * network.state_bytes) // network.block_bytes
    if num_blocks < 1:
        raise StartupError(
            f"{_size(kv_memory)} of KV memory holds no tokens: raise --kv-memory "
            f"({_size(context_bytes)} holds a context of {wanted:,})."
        )
    capacity = num_blocks * network.block_size
    notes = [f"KV memory: up to {_size(num_blocks * network.block_bytes)}, {capacity:,} tokens"]
    if num_states:
        size = _size(num_states * network.state_bytes)
        notes.append(f"State: up to {size}, for {num_states:,} running sequences and snapshots")
    if capacity < wanted:
        notes.append(
            f"The context is reduced from {wanted:,} to {capacity:,} tokens, which is what KV "
            f"memory holds; all of it needs {_size(context_bytes)} (--kv-memory)"
        )
    return KvPool(num_blocks, min(wanted, capacity), tuple(map(Note, notes)), num_states)


def _count_states(state_bytes: int, kv_memory: int, context_bytes: int) -> int:
    """States get half of the memory; less if a full context needs it, down to a quarter."""
    if not state_bytes:
        return 0
    beyond_a_context = kv_memory - context_bytes + _LEAST_STATES * state_bytes
    share = min(kv_memory // 2, max(kv_memory // 4, beyond_a_context))
    return min(max(share // state_bytes, _LEAST_STATES), _MOST_STATES)


def _size(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"
