"""What the scheduler knows of a cache: match, reserve, commit and release.

The cache decides where a sequence may resume and where a chunk may end. The scheduler passes its
block ids and operations on to the worker without reading them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from actors.job import Caller
from model.protocol import CacheOperation, Ready
from model.text.prompt import Prompt


@dataclass(frozen=True, slots=True)
class Match:
    tokens: int  # where the sequence could resume now; never at its end
    pending: bool = False  # another sequence is about to compute more of it, so it pays to wait


@dataclass(frozen=True, slots=True)
class CacheStatistics:
    blocks: int
    held_blocks: int
    idle_blocks: int  # unheld, but kept for their prefix
    block_tokens: int
    disk_blocks: int
    held_states: int = 0
    snapshots: int = 0


class Lease(Protocol):
    """One sequence's share of the cache. After `release` it may be matched and admitted again."""

    state: int  # its slot while it is admitted, where sequences have state beside their blocks

    def match(self) -> Match:
        """Look, and take nothing."""

    def admit(self, *, reuse: bool) -> int | None:
        """Reserve room for all the sequence's tokens, and return where it resumes, if it fits."""

    def reserve(self, length: int) -> bool:
        """Make room for `length` positions in all, if there is any."""

    def chunk_end(self, start: int, limit: int) -> int:
        """Choose where a chunk ends: at most at `limit`, and at `start` while it is loading."""

    def rival(self, position: int) -> list[int]:
        """How the closest cached prompt goes on where this one, just admitted, leaves it."""

    def take_changes(self) -> tuple[list[int], list[CacheOperation]]:
        """Return the blocks and operations that the worker has not been told of yet."""

    def commit(self, computed: int) -> None:
        """Note that a step has returned, and that this many positions are in place."""

    def release(self) -> None:
        """Let go of everything. No plan in flight may name this sequence."""


class Cache(Protocol):
    def lease(self, prompt: Prompt, tokens: list[int], caller: Caller) -> Lease:
        """`tokens` is the sequence's own list, which starts as the prompt and only ever grows."""

    def take_operations(self) -> list[CacheOperation]:
        """Return what belongs to no sequence. It must go first in the very next plan."""

    def forget(self, keys: Iterable[bytes]) -> None:
        """The worker no longer has what it saved under these."""

    def flush(self) -> None:
        """Let nothing that is known now be matched. Running sequences keep what they hold."""

    def reset(self, worker: Ready) -> None:
        """Start again with a new worker. Nothing may be held."""

    def statistics(self) -> CacheStatistics: ...
