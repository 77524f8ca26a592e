"""Which request's KV is evicted next: the one whose conversation is least likely to need it soon.

Plain LRU fails agents in two ways. One-off prompts push out the conversation that waits for them,
and conversations that take turns each evict the very one that comes next. So each request's share
of the cache is a `CacheEntry`, and a prompt that contains most of an earlier one is taken to be
that conversation's next turn. Entries are evicted in three classes:

1. Those that nobody is expected back for: one-off prompts, and conversations that are overdue. This
   is LRU, on a clock of tokens computed, in which a conversation counts as more recent by what
   recomputing it would cost, for each time that it has returned (GreedyDual).
2. Conversations that are returning at their usual interval, the one that is due last first.
3. Those that a waiting or running request needs, the newest first.

An entry is evicted from its tail, and only as far as room is needed. No operation here looks at
more than one entry, so its cost doesn't grow with the cache.
"""

import itertools
from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from cachetools import FIFOCache

from tercet.actors.engine.kv_cache.block_hashes import BlockHashes
from tercet.actors.job import Caller
from tercet.model.text.prompt import Prompt

Item = TypeVar("Item")  # a block or a snapshot

# For each return, a conversation outlasts other prompts of this many times its own length. More
# would let conversations that have ended crowd out the live ones.
_LENGTHS_PER_RETURN = 2
_MOST_RETURNS = 4
# A conversation is recognized even after its KV has gone, or it could never earn its place.
_CONVERSATIONS_REMEMBERED = 4096


@dataclass(eq=False, slots=True)
class CacheEntry(Generic[Item]):
    """What one prompt and its replies have left in the cache, and its conversation's history."""

    request_id: str
    length: int = 0  # of the prompt, in tokens
    user_start: int = 0  # as in `Prompt`
    items: OrderedDict[Item, None] = field(default_factory=OrderedDict)  # that could be evicted
    returns: int = 0  # how many earlier turns its conversation has had
    interval: int = 0  # how many requests arrived from the last turn's end to this turn
    previous: "CacheEntry[Item] | None" = None  # the last turn, until this one is admitted
    num_users: int = 0  # its own running sequences, and the next turn while that waits
    # The two clocks of `EvictionOrder`, when it was last released.
    num_requests: int = 0
    num_tokens: int = 0
    place: "tuple[SortedItems[CacheEntry[Item]], Rank] | None" = None  # while it has items


Rank = tuple[float, int]  # a priority, and a serial number that breaks ties in order of insertion


class SortedItems(Generic[Item]):
    """A priority queue from which any item can be removed, and whose both ends can be read."""

    def __init__(self) -> None:
        self._ranked: list[tuple[float, int, Item]] = []
        self._serials = itertools.count()

    def __len__(self) -> int:
        return len(self._ranked)

    def __getitem__(self, index: int) -> tuple[float, Item]:
        priority, _, item = self._ranked[index]
        return priority, item

    def add(self, priority: float, item: Item) -> Rank:
        rank = priority, next(self._serials)
        insort(self._ranked, (*rank, item))
        return rank

    def remove(self, rank: Rank) -> None:
        del self._ranked[bisect_left(self._ranked, rank)]


class EvictionOrder(Generic[Item]):
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._num_requests = 0  # that have arrived
        self._num_tokens = 0  # of prompts, that were not cached
        self._unexpected = SortedItems[CacheEntry[Item]]()
        self._expected = SortedItems[CacheEntry[Item]]()  # by the time that they are overdue
        self._needed = SortedItems[CacheEntry[Item]]()
        # Each conversation's latest turn, by the hash of a prefix that its next turn will have.
        self._latest_turns = FIFOCache[bytes, CacheEntry[Item]](_CONVERSATIONS_REMEMBERED)

    def new_entry(self, request_id: str, length: int = 0) -> CacheEntry[Item]:
        return CacheEntry(
            request_id, length, num_requests=self._num_requests, num_tokens=self._num_tokens
        )

    def arrive(
        self, caller: Caller, prompt: Prompt, length: int, hashes: BlockHashes
    ) -> CacheEntry[Item]:
        """Return the entry for the first `length` tokens of a prompt, and protect its last turn."""
        # Idle prefill is our own guess at the next turn, and no sign that there will be one.
        is_request = caller.via != "idle"
        self._num_requests += is_request
        entry, turns = self.new_entry(caller.request_id, length), self._latest_turns
        entry.user_start = prompt.user_start
        num_blocks = length // self._block_size
        prefixes = reversed(hashes.first(num_blocks))
        if known := next((prefix for prefix in prefixes if prefix in turns), None):
            previous = entry.previous = turns.pop(known)
            entry.returns = min(previous.returns + is_request, _MOST_RETURNS)
            absence = self._num_requests - previous.num_requests
            entry.interval = absence if is_request else previous.interval
            self._add_users(previous, 1)
        # All of an agent's conversations share its system text, and the next turn may rewrite the
        # end of this one. So the prefix ends three quarters of the way from one to the other.
        count = (prompt.system_end + 3 * length) // 4 // self._block_size
        if count * self._block_size > prompt.system_end:
            turns[hashes[count]] = entry
        return entry

    def admit(self, entry: CacheEntry[Item], num_new_tokens: int) -> None:
        """A sequence starts to run. What it leaves of the last turn is an abandoned branch."""
        self._num_tokens += num_new_tokens
        if entry.previous is not None:
            entry.previous.returns = 0
        self.withdraw(entry)
        self._add_users(entry, 1)

    def withdraw(self, entry: CacheEntry[Item]) -> None:
        """A sequence leaves the queue, so its conversation's last turn is no longer protected."""
        if entry.previous is not None:
            self._add_users(entry.previous, -1)
            entry.previous = None

    def release(self, entry: CacheEntry[Item]) -> None:
        """A sequence that was admitted has stopped running."""
        entry.num_requests, entry.num_tokens = self._num_requests, self._num_tokens
        self._add_users(entry, -1)

    def add(self, entry: CacheEntry[Item], item: Item) -> None:
        entry.items[item] = None
        if entry.place is None:
            self._rank(entry)

    def remove(self, entry: CacheEntry[Item], item: Item) -> None:
        del entry.items[item]
        if not entry.items:
            self._rank(entry)

    def victim(self) -> CacheEntry[Item]:
        """The entry to evict from. There must be an item in some entry."""
        while self._expected and self._expected[0][0] < self._num_requests:
            self._rank(self._expected[0][1])
        if self._unexpected:
            return self._unexpected[0][1]
        return (self._expected or self._needed)[-1][1]

    def _add_users(self, entry: CacheEntry[Item], count: int) -> None:
        entry.num_users += count
        self._rank(entry)

    def _rank(self, entry: CacheEntry[Item]) -> None:
        if entry.place is not None:
            queue, rank = entry.place
            queue.remove(rank)
            entry.place = None
        if not entry.items:
            return
        overdue_after = entry.num_requests + 2 * entry.interval
        if entry.num_users:
            queue, priority = self._needed, 0
        elif entry.returns and self._num_requests <= overdue_after:
            queue, priority = self._expected, overdue_after
        else:
            credit = _LENGTHS_PER_RETURN * entry.returns * entry.length
            queue, priority = self._unexpected, entry.num_tokens + credit
        entry.place = queue, queue.add(priority, entry)
