"""The blocks and state slots of a model that has both, and the snapshots kept in the spare ones.

A snapshot is a slot and every block up to its position. Snapshots form a tree, in which each one's
`previous` is where a prompt would resume without it. Unless it is pinned, a snapshot is evicted as
soon as a running sequence needs either kind of memory, and the two kinds choose differently:

- Only a leaf frees blocks. So for a block, `eviction.py` chooses an entry, which loses its last
  snapshot.
- Any snapshot frees a slot. So for a slot, the one goes whose loss would cost least: the tokens
  back to the previous snapshot, times the chance that a prompt resumes there. That thins a
  conversation's snapshots by their distance from its end. As in GreedyDual, a priority is that cost
  plus the last evicted priority at the time of use, so a snapshot that is never used goes in time.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from tercet.actors.engine.kv_cache.eviction import CacheEntry, EvictionOrder, Rank, SortedItems
from tercet.actors.engine.kv_cache.losses import Losses
from tercet.actors.engine.kv_cache.snapshot_blocks import SnapshotBlocks
from tercet.actors.trace import LossCause

# This share of a conversation's turns is taken to be edits, half of which fall within this many
# tokens of its end. The other share is of turns that find its tail evicted, up to any position.
_EDITED_SHARE, _EVICTED_SHARE = 0.2, 0.1
_MEDIAN_EDIT_DISTANCE = 2048


@dataclass(eq=False, slots=True)
class Snapshot:
    parent: bytes  # the hash of its full blocks
    key: bytes  # the hash of all its tokens
    position: int
    state: int
    blocks: list[int]
    entry: "CacheEntry[Snapshot]"  # that used it last
    is_shared: bool = False  # Several conversations start here, as at the end of a system text.
    previous: "Snapshot | None" = None
    following: "dict[Snapshot, None]" = field(default_factory=dict)  # whose `previous` it is
    is_cached: bool = False
    pin_count: int = 0  # sequences and exports that have yet to copy it
    base_priority: float = 0.0
    rank: Rank | None = None  # while it can be evicted


class StatePool:
    def __init__(
        self,
        num_blocks: int,
        num_states: int,
        contents: SnapshotBlocks,
        order: EvictionOrder[Snapshot],
        losses: Losses,
    ) -> None:
        self.num_blocks, self.num_states = num_blocks, num_states
        self.snapshots = 0  # that a prompt could match
        self._contents = contents
        self._order = order
        self._losses = losses
        # Taken from the end, so that memory which was never needed is never touched.
        self._free_blocks = list(reversed(range(num_blocks)))
        self._free_states = list(reversed(range(num_states)))
        self._held_counts = Counter[int]()  # how many sequences hold each block
        self._ref_counts = [0] * num_blocks  # how many sequences and snapshots have each block
        self._evictable = SortedItems[Snapshot]()
        self._evicted_priority = 0.0
        self._by_parent: dict[bytes, dict[bytes, Snapshot]] = {}

    @property
    def held_blocks(self) -> int:
        return len(self._held_counts)

    @property
    def idle_blocks(self) -> int:
        return self.num_blocks - len(self._free_blocks) - self.held_blocks

    @property
    def held_states(self) -> int:
        return self.num_states - len(self._free_states) - len(self._evictable)

    @property
    def has_spare_state(self) -> bool:
        return bool(self._free_states or self._evictable)

    def spare_blocks(self, after_holding: Iterable[int] = ()) -> int:
        more = sum(block not in self._held_counts for block in after_holding)
        return self.num_blocks - self.held_blocks - more

    def find(self, parent: bytes) -> dict[bytes, Snapshot]:
        """The snapshots whose full blocks have this hash, by their keys."""
        return self._by_parent.get(parent, {})

    def is_worth_a_slot(self, cost: float) -> bool:
        """Whether a new snapshot with this `miss_cost` would outlast the one that it evicts."""
        if self._free_states:
            return True
        return bool(self._evictable) and self._evictable[0][0] < self._evicted_priority + cost

    def hold(self, blocks: list[int]) -> None:
        self._held_counts.update(blocks)
        self._add_refs(blocks)

    def release(self, blocks: list[int]) -> None:
        for block in blocks:
            self._held_counts[block] -= 1
            if not self._held_counts[block]:
                del self._held_counts[block]
        self._drop_refs(blocks)

    def allocate_block(self, request_id: str) -> int:
        while not self._free_blocks:
            entry = self._order.victim()
            last = max(entry.items, key=attrgetter("position"))
            if heir := next((each for each in last.following if each.rank), None):
                self._move(last, heir.entry)  # It frees no blocks until that branch has gone too.
            else:
                self._evict(last, "evicted", request_id)
        block = self._free_blocks.pop()
        self.hold([block])
        return block

    def allocate_state(self, request_id: str) -> int:
        if not self._free_states:
            priority, cheapest = self._evictable[0]
            self._evicted_priority = max(self._evicted_priority, priority)
            self._evict(cheapest, "evicted", request_id)
        return self._free_states.pop()

    def release_state(self, state: int) -> None:
        self._free_states.append(state)

    def add(self, snapshot: Snapshot, after: Snapshot | None) -> Snapshot:
        """Take over the snapshot's slot, and return it or its equal. Its blocks must be held."""
        siblings = self._by_parent.setdefault(snapshot.parent, {})
        if equal := siblings.get(snapshot.key):
            self.release_state(snapshot.state)
            return equal
        siblings[snapshot.key] = snapshot
        self.snapshots += 1
        self._add_refs(snapshot.blocks)
        snapshot.is_cached, snapshot.base_priority = True, self._evicted_priority
        if previous := next(_path_back(after), None):
            snapshot.previous, previous.following[snapshot] = previous, None
            self._rank(previous)
        self._rank(snapshot)
        return snapshot

    def use(self, last: Snapshot | None, entry: CacheEntry[Snapshot]) -> None:
        """Count a snapshot, and all those before it, as just used by this entry."""
        for snapshot in _path_back(last):
            snapshot.base_priority = self._evicted_priority
            self._move(snapshot, entry)

    def pin(self, snapshot: Snapshot) -> None:
        """Protect it from eviction until `unpin`."""
        snapshot.pin_count += 1
        self.hold(snapshot.blocks)
        self._unrank(snapshot)

    def unpin(self, snapshot: Snapshot) -> None:
        snapshot.pin_count -= 1
        self.release(snapshot.blocks)
        self._rank(snapshot)
        is_matchable = self._by_parent.get(snapshot.parent, {}).get(snapshot.key) is snapshot
        if snapshot.rank is not None and not is_matchable:
            self._evict(snapshot, "flushed")

    def consume(self, snapshot: Snapshot, request_id: str) -> int:
        """Evict a snapshot for the only sequence that pins it, which goes on in its slot."""
        self._evict(snapshot, "evicted", request_id)
        return self._free_states.pop()

    def flush(self, cause: LossCause) -> None:
        """Pinned snapshots can no longer be matched, and are evicted when they are unpinned."""
        while self._evictable:
            self._evict(self._evictable[-1][1], cause)
        self._by_parent.clear()
        self._contents.clear()
        self.snapshots = 0

    def _move(self, snapshot: Snapshot, entry: CacheEntry[Snapshot]) -> None:
        self._unrank(snapshot)
        snapshot.entry = entry
        self._rank(snapshot)

    def _rank(self, snapshot: Snapshot) -> None:
        """Work out a snapshot's priority afresh, if it can be evicted."""
        if snapshot.pin_count or not snapshot.is_cached:
            return
        if snapshot.rank is None:
            self._order.add(snapshot.entry, snapshot)
        else:
            self._evictable.remove(snapshot.rank)
        start = snapshot.previous.position if snapshot.previous else 0
        stop = None
        if len(snapshot.following) == 1 and not snapshot.is_shared:
            stop = next(iter(snapshot.following)).position
        cost = miss_cost(snapshot.entry, start, snapshot.position, stop)
        snapshot.rank = self._evictable.add(snapshot.base_priority + cost, snapshot)

    def _unrank(self, snapshot: Snapshot) -> None:
        if snapshot.rank is not None:
            self._order.remove(snapshot.entry, snapshot)
            self._evictable.remove(snapshot.rank)
            snapshot.rank = None

    def _evict(self, snapshot: Snapshot, cause: LossCause, request_id: str | None = None) -> None:
        self._unrank(snapshot)
        snapshot.is_cached = False
        siblings = self.find(snapshot.parent)
        if siblings.get(snapshot.key) is snapshot:
            self._losses.record(snapshot.parent, cause, request_id)
            self.snapshots -= 1
            del siblings[snapshot.key]
            if not siblings:
                del self._by_parent[snapshot.parent]
        # It keeps its own `previous`, for a running sequence that still refers to it.
        previous, following, snapshot.following = snapshot.previous, snapshot.following, {}
        for each in following:
            each.previous = previous
            self._rank(each)
        if previous:
            del previous.following[snapshot]
            previous.following |= following
            self._rank(previous)
        self._drop_refs(snapshot.blocks)
        self.release_state(snapshot.state)

    def _add_refs(self, blocks: list[int]) -> None:
        for block in blocks:
            self._ref_counts[block] += 1

    def _drop_refs(self, blocks: list[int]) -> None:
        for block in blocks:
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                self._contents.forget(block)
                self._free_blocks.append(block)


def miss_cost(entry: CacheEntry[Snapshot], start: int, position: int, stop: int | None) -> float:
    """How many tokens a snapshot at `position` is expected to save, given those on either side.

    `stop` is None where no other snapshot could serve the prompts that go on from this one.
    """

    def chance_of_an_edit_before(point: int) -> float:
        return _MEDIAN_EDIT_DISTANCE / (_MEDIAN_EDIT_DISTANCE + max(0, entry.length - point))

    # The next turn may well rewrite the reply, so a snapshot there can't replace this one.
    # A rewind goes back to the user's latest message, as does a template that drops reasoning.
    if stop is None or stop >= entry.length or position <= entry.user_start < stop:
        chance = 1.0
    else:
        edited = chance_of_an_edit_before(stop) - chance_of_an_edit_before(position)
        chance = _EDITED_SHARE * edited + _EVICTED_SHARE * (stop - position) / entry.length
    return (position - start) * chance * (1 + entry.returns)


def _path_back(snapshot: Snapshot | None) -> Iterator[Snapshot]:
    while snapshot is not None:
        if snapshot.is_cached:
            yield snapshot
        snapshot = snapshot.previous
