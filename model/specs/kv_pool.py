"""How the memory that the weights leave is shared out: blocks of KV, and slots of state.

The context length that comes out always fits in the pool, so a sequence that runs alone can always
go on. The scheduler relies on that, and bounds a windowed group by the same two functions,
`blocks_behind` and `blocks_ahead`.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from tercet.model.errors import StartupError
from tercet.model.protocol import Note
from tercet.model.units import in_units

CPU_STEP_TOKENS = 512  # A CPU's matmuls reach their full rate well before this.
GPU_LEAST_STEP_TOKENS = 512  # A GPU's steps shrink to this, where that makes room for KV.
_DEFAULT_CONTEXTS = 32  # the default pool holds no more full contexts than this
LEAST_STATES = 2  # a running sequence's, and a snapshot
_MOST_STATES = 1024


class KvLayout(Protocol):
    @property
    def context_length(self) -> int: ...

    @property
    def block_size(self) -> int: ...

    @property
    def block_bytes(self) -> int:
        """The size of one group's block."""

    @property
    def state_bytes(self) -> int: ...

    @property
    def kv_groups(self) -> tuple[int | None, ...]:
        """As in `WorkerInfo`."""


@dataclass(frozen=True, slots=True)
class KvPool:
    num_blocks: int
    context_length: int
    notes: tuple[Note, ...]
    num_states: int = 0


def blocks_behind(window: int, block_size: int) -> int:
    """How many blocks before its own a query with this sliding window may see."""
    return max(1, -(-(window - 1) // block_size))


def blocks_ahead(tokens_in_flight: int, block_size: int) -> int:
    """How many blocks the steps in flight may write, when they start in the middle of one."""
    return -(-tokens_in_flight // block_size) + 1


def choose_context_length(asked: int | None, most: int) -> int:
    """`asked` is the operator's, and `most` is the model's own."""
    if asked and asked > most:
        raise StartupError(
            f"--context-length {asked} is more than this model's {most} tokens: "
            "lower it, or leave it out."
        )
    return asked or most


def size_kv_pool(
    layout: KvLayout,
    spare: int,
    kv_memory: int | None,
    context_length: int | None,
    *,
    tokens_in_flight: int | None = None,
) -> KvPool:
    """`tokens_in_flight` is the worker's `max_step_tokens` times its `max_steps_in_flight`.

    Without it a step may be as long as the context, so sliding windows save nothing.
    """
    wanted = choose_context_length(context_length, layout.context_length)
    size = layout.block_size
    groups = layout.kv_groups
    blocks_held = partial(_blocks_held, layout, tokens_in_flight or wanted)
    context_blocks = -(-wanted // size)
    least_state = LEAST_STATES * layout.state_bytes
    context_bytes = least_state + blocks_held(context_blocks) * layout.block_bytes
    if kv_memory is None:
        # The prefix cache fills the pool in time, so half stays free, unless one context needs it.
        most = least_state + (spare - least_state) * 3 // 4
        share = max(spare // 2, min(context_bytes, most))
        # Blocks behind a window still serve the prefix cache, so a whole context counts here.
        whole_context = least_state + context_blocks * len(groups) * layout.block_bytes
        useful = _DEFAULT_CONTEXTS * whole_context + _MOST_STATES * layout.state_bytes
        kv_memory = min(share, useful)
    num_states = _count_states(layout.state_bytes, kv_memory, context_bytes)
    num_blocks = (kv_memory - num_states * layout.state_bytes) // layout.block_bytes
    if num_blocks < len(groups):
        raise StartupError(
            f"{in_units(kv_memory)} of KV memory holds no tokens: raise --kv-memory "
            f"({in_units(context_bytes)} holds a context of {wanted:,})."
        )
    # If every group has a window, a sequence may be longer than the pool.
    lengths = range(1, max(num_blocks, context_blocks) + 1)
    capacity = bisect_right(lengths, num_blocks, key=blocks_held) * size
    tokens = capacity if None in groups else num_blocks // len(groups) * size
    notes = [f"KV memory: up to {in_units(num_blocks * layout.block_bytes)}, {tokens:,} tokens"]
    if num_states:
        state_memory = in_units(num_states * layout.state_bytes)
        notes.append(
            f"State: up to {state_memory}, for {num_states:,} running sequences and snapshots"
        )
    if capacity < wanted:
        notes.append(
            f"The context is reduced from {wanted:,} to {capacity:,} tokens, which is what KV "
            f"memory holds; all of it needs {in_units(context_bytes)} (--kv-memory)"
        )
    return KvPool(num_blocks, min(wanted, capacity), tuple(map(Note, notes)), num_states)


def kv_memory_for(layout: KvLayout, context_length: int, tokens_in_flight: int) -> int:
    """The memory with which `size_kv_pool` is sure to give this context."""
    blocks = _blocks_held(layout, tokens_in_flight, -(-context_length // layout.block_size))
    size = blocks * layout.block_bytes
    return size + (
        max(LEAST_STATES * layout.state_bytes, size // 3 + 1) if layout.state_bytes else 0
    )


def _blocks_held(layout: KvLayout, tokens_in_flight: int, logical_blocks: int) -> int:
    """The most that a sequence of this length holds at once, over all groups."""
    ahead = blocks_ahead(tokens_in_flight, layout.block_size)
    return sum(
        logical_blocks
        if window is None
        else min(logical_blocks, blocks_behind(window, layout.block_size) + ahead)
        for window in layout.kv_groups
    )


def _count_states(state_bytes: int, kv_memory: int, context_bytes: int) -> int:
    """States get half of the memory; less if a full context needs it, down to a quarter."""
    if not state_bytes:
        return 0
    beyond_a_context = kv_memory - context_bytes + LEAST_STATES * state_bytes
    share = min(kv_memory // 2, max(kv_memory // 4, beyond_a_context))
    return min(max(share // state_bytes, LEAST_STATES), _MOST_STATES)
