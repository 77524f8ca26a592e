"""What the scheduler knows of the KV cache.

A sequence's `Allocation` goes through `match` and `allocate`, then through `reserve`, `chunk_end`,
`take_changes` and `commit` for each step, and ends in `release`. The cache decides where a sequence
may resume and where a chunk may end. The scheduler passes its block ids and operations on to the
worker without reading them.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from tercet.actors.engine.kv_cache.block_hashes import SequenceTokens
from tercet.actors.job import Caller
from tercet.actors.trace import Divergence
from tercet.model.protocol import CacheLocation, CacheOperation, RunnerOutput, WorkerInfo
from tercet.model.text.prompt import Prompt

QUOTED_TOKENS = 64  # of the closest cached prompt, in a `Divergence`


@dataclass(frozen=True, slots=True)
class PrefixMatch:
    tokens: int  # where the sequence could resume now; never at its end
    producer: "Allocation | None" = None  # is about to compute more of the prefix
    wanted: int = 0  # how many positions the producer must compute, before it is worth asking again


@dataclass(frozen=True, slots=True)
class CacheStatistics:
    blocks: int
    held_blocks: int
    idle_blocks: int  # not held, but still in the prefix cache
    block_tokens: int
    disk_blocks: int
    held_states: int = 0
    snapshots: int = 0


@dataclass(frozen=True, slots=True)
class KvExport:
    """All that another replica needs to resume a prompt at `position`, pinned until `release`."""

    position: int
    parts: list[CacheLocation]
    release: Callable[[], None]


@dataclass(frozen=True, slots=True)
class KvImport:
    """Blocks for the parts of another replica's `KvExport` that are not here already."""

    parts: dict[int, CacheLocation]  # by their number in the export
    # Caches the parts with these numbers, and releases all of the blocks.
    close: Callable[[Collection[int]], None]


class Allocation(Protocol):
    """One sequence's share of the cache. After `release` it may be allocated again."""

    state: int  # its slot while it is admitted, where sequences have state beside their blocks

    def fork(self, tokens: SequenceTokens) -> "Allocation":
        """The allocation of another choice of the same prompt, which holds nothing yet."""

    def match(self) -> PrefixMatch:
        """Look the sequence up in the prefix cache, without holding any block."""

    def allocate(self, *, reuse: bool) -> int | None:
        """Reserve blocks for the sequence's tokens, and return the position where it resumes.

        Return None, and hold nothing, if it doesn't fit. Without `reuse` it starts from 0.
        """

    def reserve(self, length: int) -> bool:
        """Reserve blocks for `length` positions in all. Return False if there are too few.

        A windowed group takes only what the steps in flight can reach, so call this every step.
        """

    def chunk_end(self, start: int, limit: int) -> int:
        """Choose where a chunk ends: after `start`, and at most at `limit`."""

    def divergence(self, position: int) -> Divergence:
        """Compare this prompt, just admitted at `position`, with the closest cached one."""

    def take_changes(self) -> tuple[list[int], list[CacheOperation]]:
        """Return the blocks and operations that the worker has not been told of yet."""

    def commit(self, computed: int) -> None:
        """Note that a step has returned, and that this many positions are in place."""

    def release(self) -> None:
        """Release every block. No step in flight may name this sequence.

        A sequence that leaves the queue without having run must call this too.
        """


class KvCacheManager(Protocol):
    num_flushes: int

    def new_allocation(self, prompt: Prompt, tokens: SequenceTokens, caller: Caller) -> Allocation:
        """`tokens` are the sequence's own, which start as the prompt and only ever grow."""

    def length_in_memory(self, tokens: list[int], caller: Caller) -> int:
        """The last full block or snapshot of these tokens from which a prompt could resume."""

    def length_to_export(self, prompt: Prompt, caller: Caller) -> int:
        """How much of a prompt to compute, so that `export` has the most when that has ended."""

    def export(self, prompt: Prompt, caller: Caller) -> KvExport | None:
        """Pin as much of a prompt as is cached and can be moved, short of its last token."""

    def reserve_import(self, prompt: Prompt, caller: Caller, position: int) -> KvImport | None:
        """Reserve blocks for another replica's export of this prompt, if there are enough."""

    def take_operations(self) -> list[CacheOperation]:
        """Return the operations that belong to no sequence, to go first in the very next step."""

    def update_from_output(self, output: RunnerOutput, seconds_per_token: float) -> None:
        """Note what the disk cache has lost, and how fast reading and computing have been."""

    def flush(self) -> None:
        """Empty the prefix cache.

        Running sequences keep the blocks that they hold, but leave nothing in the cache. A
        snapshot of theirs would bring back the whole of their prefix.
        """

    def reset(self, worker: WorkerInfo) -> None:
        """Start again with a new worker. Nothing may be held."""

    def statistics(self) -> CacheStatistics: ...
