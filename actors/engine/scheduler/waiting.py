"""The waiting queue, which is kept in order so that a step's cost doesn't grow with its length.

It holds `SequenceGroup`s, each with those of its choices that wait. A group that could be admitted
is in the list for its API key and priority, in order of arrival, and a step compares only the heads
of those lists. A group that must wait for something else is parked under that blocker, and costs
nothing until the scheduler wakes it.

Where memory is short, a prompt that misses the prefix cache could evict the prefix of one behind
it. So a warm prompt passes those that arrived shortly before it, and no others, so nobody starves.
"""

import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from tercet.actors.engine.scheduler.sequence import Sequence, SequenceGroup

WARM_HEAD_START_SECONDS = 30.0
_by_id = attrgetter("id")
_by_order = attrgetter("order")


@dataclass(eq=False, slots=True)
class _Entry:
    group: SequenceGroup
    sequences: list[Sequence] = field(default_factory=list)  # by id, and never empty
    blocker: object = None  # None while it is ready
    until: int = 0  # the blocker's position at which it is woken

    @property
    def order(self) -> tuple[int, int]:
        return self.until, self.group.id


class WaitingQueue:
    def __init__(self) -> None:
        self._entries: dict[SequenceGroup, _Entry] = {}
        # Each entry is in one of these lists, which are sorted by `order` and never empty.
        self._ready: dict[object, list[_Entry]] = {}  # by API key, priority and `is_warm`
        self._parked: dict[object, list[_Entry]] = {}  # by blocker
        self._num_sequences = 0

    def __len__(self) -> int:
        return self._num_sequences

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for entry in self._entries.values() for sequence in entry.sequences)

    def add(self, sequence: Sequence) -> None:
        if (entry := self._entries.get(sequence.group)) is None:
            entry = self._entries[sequence.group] = _Entry(sequence.group)
            self._link(entry)
        insort(entry.sequences, sequence, key=_by_id)
        self._num_sequences += 1

    def remove(self, sequence: Sequence) -> None:
        entry = self._entries[sequence.group]
        entry.sequences.remove(sequence)
        self._num_sequences -= 1
        if not entry.sequences:
            self._unlink(self._entries.pop(sequence.group))

    def first(self, running: Counter[str], blocked_priority: int, now: float) -> Sequence | None:
        """The next sequence to admit, of those that are not parked and outrank `blocked_priority`.

        API keys take turns by how many sequences each has `running`, so one can't fill the batch.
        """
        heads = (entries[0].sequences[0] for entries in self._ready.values())

        def sort_key(s: Sequence) -> tuple[int, int, float, int]:
            arrived = s.job.arrived - WARM_HEAD_START_SECONDS * s.group.is_warm
            return s.effective_priority(now), running[s.job.caller.owner], arrived, s.id

        eligible = (head for head in heads if head.job.caller.priority < blocked_priority)
        return min(eligible, key=sort_key, default=None)

    def park(self, group: SequenceGroup, blocker: object, until: int = 0) -> None:
        self._move(self._entries[group], blocker, until)

    def wake(self, blocker: object, position: float = math.inf) -> None:
        """Wake the groups that wait for `blocker` to come no further than `position`."""
        while (entries := self._parked.get(blocker)) and entries[0].until <= position:
            self._move(entries[0], None, 0)

    def _move(self, entry: _Entry, blocker: object, until: int) -> None:
        self._unlink(entry)
        entry.blocker, entry.until = blocker, until
        self._link(entry)

    def _link(self, entry: _Entry) -> None:
        lists, key = self._place_of(entry)
        insort(lists.setdefault(key, []), entry, key=_by_order)

    def _unlink(self, entry: _Entry) -> None:
        lists, key = self._place_of(entry)
        del lists[key][bisect_left(lists[key], entry.order, key=_by_order)]
        if not lists[key]:
            del lists[key]

    def _place_of(self, entry: _Entry) -> tuple[dict[object, list[_Entry]], object]:
        if entry.blocker is not None:
            return self._parked, entry.blocker
        caller = entry.group.submission.job.caller
        return self._ready, (caller.owner, caller.priority, entry.group.is_warm)
