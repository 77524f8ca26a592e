"""The prefix cache for models with recurrent state beside their KV: DeepSeek-V4 and the hybrids.

A state can't be taken back, so a prompt resumes only where a snapshot of it was taken. Chunks end
at those positions, and the next step copies the state before it moves on:

- Always at the end of the system text and of the prompt, and where the prompt left a cached one.
- Before the user's latest message, at some other boundaries of messages (`resume_points.py`) and at
  a fixed interval, unless every slot holds something of more use.
- A sequence that ends leaves its own slot as a snapshot.

They also go to the disk cache (`saved_snapshots.py`), except the periodic ones after the system
text. Those within it serve an agent's other projects, whose system texts differ near their ends.

An admitted sequence registers as the producer of the snapshots that it is about to take of its
prompt. Others that could resume there wait for it, unless their priority is higher, and compute the
prefix themselves if the producer leaves.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from tercet.actors.engine.kv_cache.block_hashes import BlockHashes, SequenceTokens
from tercet.actors.engine.kv_cache.disk_index import DiskCacheIndex, SavedState
from tercet.actors.engine.kv_cache.eviction import CacheEntry, EvictionOrder
from tercet.actors.engine.kv_cache.interface import (
    QUOTED_TOKENS,
    CacheStatistics,
    KvExport,
    KvImport,
    PrefixMatch,
)
from tercet.actors.engine.kv_cache.losses import Losses
from tercet.actors.engine.kv_cache.resume_points import message_boundaries
from tercet.actors.engine.kv_cache.saved_snapshots import SavedSnapshots
from tercet.actors.engine.kv_cache.snapshot_blocks import SnapshotBlocks
from tercet.actors.engine.kv_cache.state_pool import Snapshot, StatePool, miss_cost
from tercet.actors.job import Caller, Priority
from tercet.actors.trace import Divergence, Loss
from tercet.model.protocol import (
    CacheLocation,
    CacheOperation,
    CopyBlock,
    CopyState,
    LoadBlock,
    LoadState,
    RunnerOutput,
    WorkerInfo,
)
from tercet.model.text.prompt import Prompt

SNAPSHOT_INTERVAL = 2048  # tokens
# Each snapshot ends a chunk and copies a state, so the optional ones are about this far apart.
SNAPSHOT_SPACING = 512  # tokens
_LEAST_SPACING = 64  # tokens from an optional snapshot to any other


@dataclass(frozen=True, slots=True)
class _ResumePoints:
    """Where a prompt's choices take snapshots."""

    system_end: int  # Other conversations are expected to start here.
    certain: set[int]  # that, and the prompt's end
    optional: set[int]


@dataclass(frozen=True, slots=True)
class _Hit:
    in_memory: Snapshot | None = None
    on_disk: SavedState | None = None  # if that is longer, and worth reading
    blocks: list[int] = field(default_factory=list)  # those of `on_disk` that are in memory
    too_slow_to_read: SavedState | None = None

    @property
    def position(self) -> int:
        longest = self.on_disk or self.in_memory
        return longest.position if longest else 0


class SnapshotCache:
    def __init__(self, worker: WorkerInfo, turn_ends: Collection[int]) -> None:
        self.block_size = worker.block_size
        self.contents = SnapshotBlocks(worker.block_size)
        self.order = EvictionOrder[Snapshot](worker.block_size)
        self.losses = Losses(worker.block_size)
        # The snapshots that admitted sequences will take: by the hash of their full blocks, and
        # then by producer and position.
        self.pending: dict[bytes, dict[tuple[SnapshotAllocation, int], bytes]] = {}
        self.num_flushes = 0
        self._turn_ends = turn_ends
        self._start(worker)

    def new_allocation(
        self, prompt: Prompt, tokens: SequenceTokens, caller: Caller
    ) -> "SnapshotAllocation":
        hashes = BlockHashes(self._worker, tokens, caller)
        end = _last_resume_point(prompt)
        system_end = min(prompt.system_end, len(prompt.tokens) - 1)
        boundaries = message_boundaries(prompt.tokens, self._turn_ends, SNAPSHOT_SPACING)
        # A message's boundary is only a few tokens from these, which mark the texts themselves.
        marks = system_end, prompt.user_start, end
        optional = {p for p in boundaries if all(abs(p - mark) > _LEAST_SPACING for mark in marks)}
        if system_end < prompt.user_start < end:
            optional.add(prompt.user_start)
        points = _ResumePoints(system_end, {system_end, end} - {0}, optional)
        entry = self.order.arrive(caller, prompt, len(tokens), hashes)
        return SnapshotAllocation(self, tokens, hashes, entry, points, caller.priority)

    def length_in_memory(self, tokens: list[int], caller: Caller) -> int:
        hashes = BlockHashes(self._worker, tokens, caller)
        snapshot = self.longest_snapshot(hashes, before=len(tokens) + 1)
        return snapshot.position if snapshot else 0

    def length_to_export(self, prompt: Prompt, caller: Caller) -> int:
        """Ending at the resume point leaves a snapshot even when no slot is spare for a copy."""
        hashes = BlockHashes(self._worker, prompt.cache_tokens(), caller)
        resume_point = _last_resume_point(prompt)
        known = self.longest_snapshot(hashes, before=len(prompt.tokens))
        return (
            resume_point if resume_point > (known.position if known else 0) else len(prompt.tokens)
        )

    def export(self, prompt: Prompt, caller: Caller) -> KvExport | None:
        hashes = BlockHashes(self._worker, prompt.cache_tokens(), caller)
        if (snapshot := self.longest_snapshot(hashes, before=len(prompt.tokens))) is None:
            return None
        self.pool.pin(snapshot)
        parts = [
            *map(CacheLocation, snapshot.blocks),
            CacheLocation(snapshot.state, is_state=True),
        ]
        return KvExport(snapshot.position, parts, lambda: self.pool.unpin(snapshot))

    def reserve_import(self, prompt: Prompt, caller: Caller, position: int) -> KvImport | None:
        pool, size, tokens = self.pool, self.block_size, prompt.cache_tokens()
        hashes = BlockHashes(self._worker, tokens, caller)
        known = self.longest_snapshot(hashes, before=position)
        blocks = known.blocks[: known.position // size] if known else []
        missing = range(len(blocks), -(-position // size))
        if not pool.has_spare_state or pool.spare_blocks(blocks) < len(missing):
            return None
        pool.hold(blocks)
        blocks += [pool.allocate_block(caller.request_id) for _ in missing]
        state, index = pool.allocate_state(caller.request_id), position // size
        parts = {number: CacheLocation(blocks[number]) for number in missing}
        parts[len(blocks)] = CacheLocation(state, is_state=True)

        def close(written: Collection[int]) -> None:
            if len(written) == len(parts):
                key = hashes.through(index, position)
                entry = self.order.new_entry(caller.request_id, position)
                self.contents.record(blocks, position, hashes, tokens)
                pool.add(Snapshot(hashes[index], key, position, state, blocks, entry), after=known)
            else:
                pool.release_state(state)
            pool.release(blocks)

        return KvImport(parts, close)

    def longest_snapshot(self, hashes: BlockHashes, *, before: int) -> Snapshot | None:
        for count in reversed(range((before - 1) // self.block_size + 1)):
            if not (by_key := self.pool.find(hashes[count])):
                continue
            positions = {each.position for each in by_key.values() if each.position < before}
            for position in sorted(positions, reverse=True):
                if snapshot := by_key.get(hashes.through(count, position)):
                    return snapshot
        return None

    def take_operations(self) -> list[CacheOperation]:
        return self.disk.take_operations()

    def update_from_output(self, output: RunnerOutput, seconds_per_token: float) -> None:
        self.disk.update_from_output(output, seconds_per_token)

    def flush(self) -> None:
        self.num_flushes += 1
        self.pool.flush("flushed")
        self.disk.clear()

    def reset(self, worker: WorkerInfo) -> None:
        assert not self.pool.held_blocks and not self.pool.held_states
        self.pool.flush("restarted")
        self._start(worker)

    def statistics(self) -> CacheStatistics:
        pool = self.pool
        return CacheStatistics(
            blocks=pool.num_blocks,
            held_blocks=pool.held_blocks,
            idle_blocks=pool.idle_blocks,
            block_tokens=self.block_size,
            disk_blocks=len(self.disk.blocks),
            held_states=pool.held_states,
            snapshots=pool.snapshots,
        )

    def _start(self, worker: WorkerInfo) -> None:
        self._worker = worker
        self.pool = StatePool(
            worker.num_blocks, worker.num_states, self.contents, self.order, self.losses
        )
        self.disk = DiskCacheIndex(worker)


class SnapshotAllocation:
    def __init__(
        self,
        cache: SnapshotCache,
        tokens: SequenceTokens,
        hashes: BlockHashes,
        entry: CacheEntry[Snapshot],
        points: _ResumePoints,
        priority: Priority,
    ) -> None:
        self.state = 0
        self._priority = priority
        self._cache = cache
        self._block_size = cache.block_size
        self._tokens = tokens
        self._hashes = hashes
        self._entry = entry  # which the prompt's other choices share, as they do `points`
        self._points = points
        self._is_admitted = False
        self._flushes_at_admission = 0
        self._divergence = Divergence(0, 0, [])
        self._blocks: list[int] = []
        self._num_sent_blocks = 0
        self._num_saved_blocks = 0
        self._num_scheduled_tokens = 0  # where the steps in flight will leave the state
        self._num_computed_tokens: int | None = None  # None until its first step returns
        self._source: Snapshot | None = None  # pinned until the step that copies it returns
        self._latest: Snapshot | None = None  # of its own tokens; it may have been evicted since
        self._in_flight: list[Snapshot] = []  # that the steps in flight are copying
        self._producing: list[int] = []  # its positions in `cache.pending`, the last first
        self._last_chunk_start = 0
        self._operations: list[CacheOperation] = []

    def fork(self, tokens: SequenceTokens) -> "SnapshotAllocation":
        hashes = self._hashes.fork(tokens)
        return SnapshotAllocation(
            self._cache, tokens, hashes, self._entry, self._points, self._priority
        )

    def match(self) -> PrefixMatch:
        position, size = self._find_hit().position, self._block_size
        for count in reversed(range(position // size, (len(self._tokens) - 1) // size + 1)):
            for (producer, target), key in self._cache.pending.get(self._hashes[count], {}).items():
                is_useful = position < target < len(self._tokens) and key == self._hash(target)
                if is_useful and producer._priority <= self._priority:
                    # We will wait for that snapshot, so its producer may no longer skip it.
                    producer._points.certain.add(target)
                    return PrefixMatch(position, producer, wanted=target)
        return PrefixMatch(position)

    def allocate(self, *, reuse: bool) -> int | None:
        cache, pool, needed = self._cache, self._cache.pool, self._blocks_for(len(self._tokens))
        if not pool.has_spare_state:
            return None
        found = self._find_hit()
        hit = found if reuse else _Hit()
        if hit.in_memory and not hit.on_disk:
            # Its last block is held too, until that has been copied.
            held, num_shared = hit.in_memory.blocks, hit.position // self._block_size
        else:
            held, num_shared = hit.blocks, len(hit.blocks)
        if pool.spare_blocks(held) < needed - num_shared:
            if pool.spare_blocks() < needed:
                return None
            hit, num_shared = _Hit(), 0
        start = hit.position
        # This comes before its own evictions can change the closest prompt.
        if start < found.position:
            self._divergence = Divergence(0, 0, self._tokens[: min(found.position, QUOTED_TOKENS)])
        else:
            self._note_divergence(hit)
        self._is_admitted, self._latest = True, hit.in_memory
        self._flushes_at_admission = cache.num_flushes
        cache.order.admit(self._entry, len(self._tokens) - num_shared * self._block_size)
        pool.use(self._latest, self._entry)
        if hit.in_memory and not hit.on_disk:
            self._resume(hit.in_memory)
        else:
            self._blocks = hit.blocks.copy()
            pool.hold(self._blocks)
            self.reserve(len(self._tokens))
            self.state = pool.allocate_state(self._entry.request_id)
        if hit.on_disk:
            self._load(hit.on_disk, first_block=num_shared)
        if hit.too_slow_to_read:
            cache.disk.note_declined_read()
        self._num_scheduled_tokens = self._last_chunk_start = start
        self._num_saved_blocks = start // self._block_size
        self._start_producing(start)
        return start

    def reserve(self, length: int) -> bool:
        pool, needed = self._cache.pool, self._blocks_for(length) - len(self._blocks)
        if needed > pool.spare_blocks():
            return False
        self._blocks += [pool.allocate_block(self._entry.request_id) for _ in range(needed)]
        return True

    def chunk_end(self, start: int, limit: int) -> int:
        """Also schedule a snapshot at `start`, if one is due there and a slot is spare."""
        pool = self._cache.pool
        # A chunk is repeated while a grammar compiles or the disk is read. By then the state has
        # passed its start, or had not reached the starts of the chunks that were scheduled ahead.
        is_repeat = start <= self._last_chunk_start
        # Accepted draft tokens may have taken the state a little past the interval's end.
        ends_interval = start // SNAPSHOT_INTERVAL > self._last_chunk_start // SNAPSHOT_INTERVAL
        self._last_chunk_start = start
        while is_repeat and self._in_flight and self._in_flight[-1].position > start:
            pool.release_state(self._in_flight.pop().state)
        stop = start - start % SNAPSHOT_INTERVAL + SNAPSHOT_INTERVAL
        # Past the known tokens, the step before this one may yet fail to sample.
        if start < len(self._tokens):
            stop = min([stop, *(point for point in self._producing if point > start)])
            if not is_repeat and self._is_snapshot_due(start, stop, ends_interval):
                state = pool.allocate_state(self._entry.request_id)
                self._in_flight.append(self._snapshot(start, state))
                self._operations.append(CopyState(self.state, state))
        self._num_scheduled_tokens = min(limit, stop)
        return self._num_scheduled_tokens

    def divergence(self, position: int) -> Divergence:
        return self._divergence

    def take_changes(self) -> tuple[list[int], list[CacheOperation]]:
        blocks, self._num_sent_blocks = self._blocks[self._num_sent_blocks :], len(self._blocks)
        operations, self._operations = self._operations, []
        return blocks, operations

    def commit(self, computed: int) -> None:
        self._num_computed_tokens = computed
        self._num_scheduled_tokens = max(self._num_scheduled_tokens, computed)  # by accepted drafts
        self._unpin_source()
        # Steps that were scheduled ahead may have run past the reply's end.
        num_full = min(computed, len(self._tokens)) // self._block_size
        if num_full > self._num_saved_blocks and not self._was_flushed:
            self._saved.save_blocks(self._blocks, range(self._num_saved_blocks, num_full))
            self._num_saved_blocks = num_full
        self._cache_finished_copies(before=computed)
        self._stop_producing(before=computed)

    def release(self) -> None:
        cache, pool, computed = self._cache, self._cache.pool, self._num_computed_tokens or 0
        if not self._is_admitted:
            cache.order.withdraw(self._entry)
            return
        self._unpin_source()
        self._stop_producing(before=len(self._tokens) + 1)
        # A step makes its copies first, so they are valid even if it was abandoned.
        self._cache_finished_copies(before=computed + 1)
        for snapshot in self._in_flight:
            pool.release_state(snapshot.state)
        # Unless every step ran to its end, the state's position is unknown.
        if self._num_computed_tokens == self._num_scheduled_tokens <= len(self._tokens):
            self._cache_snapshot(self._snapshot(computed, self.state), is_periodic=False)
        else:
            pool.release_state(self.state)
        pool.use(self._latest, self._entry)
        pool.release(self._blocks)
        cache.order.release(self._entry)
        length = min(computed, len(self._tokens))
        self._saved.thin(length, self._entry, self._points.system_end)
        self._saved.touch(length)
        self._blocks, self._in_flight, self._operations = [], [], []
        self._num_sent_blocks, self._num_computed_tokens = 0, None
        self._is_admitted, self._latest = False, None

    @property
    def _was_flushed(self) -> bool:
        return self._flushes_at_admission != self._cache.num_flushes

    @property
    def _saved(self) -> SavedSnapshots:
        """It is made afresh, since a new worker brings a new index of the disk."""
        return SavedSnapshots(self._cache.disk, self._hashes, self._block_size)

    def _find_hit(self) -> _Hit:
        cache, length, size = self._cache, len(self._tokens), self._block_size
        in_memory = _Hit(cache.longest_snapshot(self._hashes, before=length))
        if not cache.disk.states:
            return in_memory
        blocks = cache.contents.leading(self._hashes, (length - 1) // size)
        saved = self._saved.usable(length, len(blocks))
        if not saved or (position := saved[-1].position) <= in_memory.position:
            return in_memory
        del blocks[position // size :]
        num_reads = self._blocks_for(position) - len(blocks)
        if cache.disk.beats_computing(position - in_memory.position, num_reads, num_states=1):
            return _Hit(in_memory.in_memory, saved[-1], blocks)
        return _Hit(in_memory.in_memory, too_slow_to_read=saved[-1])

    def _note_divergence(self, hit: _Hit) -> None:
        cache, start, length = self._cache, hit.position, len(self._tokens)
        shared, theirs = cache.contents.closest(self._hashes, self._tokens, start)
        loss = cache.losses.longest(self._hashes, start, length)
        if hit.too_slow_to_read:
            loss = Loss(hit.too_slow_to_read.position, "slow_disk")
        saved = self._saved.length_on_disk(start, length)
        if on_disk := saved > shared or (hit.on_disk is not None and not theirs):
            shared, theirs = max(saved, shared), []
        self._divergence = Divergence(start, shared, theirs, loss, on_disk)
        # Prompts have been seen to branch here, and may do so again. The tokens just before a
        # branch often agree only by chance, so it is moved back to the start of their block.
        branch = shared - shared % self._block_size
        if (theirs or on_disk) and start + SNAPSHOT_SPACING <= branch < self._entry.length - 1:
            self._points.certain.add(branch)

    def _resume(self, source: Snapshot) -> None:
        pool, full = self._cache.pool, source.position // self._block_size
        pool.pin(source)
        self._source, self._blocks = source, source.blocks[:full]
        pool.hold(self._blocks)
        self.reserve(len(self._tokens))
        if full < len(source.blocks):
            self._operations.append(CopyBlock(source.blocks[full], self._blocks[full]))
        if pool.has_spare_state:
            self.state = pool.allocate_state(self._entry.request_id)
            self._operations.append(CopyState(source.state, self.state))
        else:
            self.state = pool.consume(source, self._entry.request_id)

    def _load(self, saved: SavedState, first_block: int) -> None:
        full = saved.position // self._block_size
        for index in range(first_block, self._blocks_for(saved.position)):
            key = self._hashes[index + 1] if index < full else saved.hash
            self._operations.append(LoadBlock(self._blocks[index], key))
        self._operations.append(LoadState(self.state, saved.key))
        self._saved.touch(saved.position)

    def _start_producing(self, start: int) -> None:
        optional = {point for point in self._points.optional if point > start + _LEAST_SPACING}
        points = self._points.certain | optional
        self._producing = sorted(
            (p for p in points if start < p <= len(self._tokens)), reverse=True
        )
        for position in self._producing:
            parent = self._hashes[position // self._block_size]
            self._cache.pending.setdefault(parent, {})[self, position] = self._hash(position)

    def _stop_producing(self, before: int) -> None:
        while self._producing and self._producing[-1] < before:
            position = self._producing.pop()
            parent = self._hashes[position // self._block_size]
            del self._cache.pending[parent][self, position]
            if not self._cache.pending[parent]:
                del self._cache.pending[parent]

    def _is_snapshot_due(self, position: int, next_stop: int, ends_interval: bool) -> bool:
        pool = self._cache.pool
        if position in self._points.certain:
            return pool.has_spare_state
        if not ends_interval and position not in self._points.optional:
            return False
        latest = self._in_flight[-1] if self._in_flight else self._latest
        start = latest.position if latest else 0
        return pool.is_worth_a_slot(miss_cost(self._entry, start, position, next_stop))

    def _cache_finished_copies(self, before: int) -> None:
        while self._in_flight and self._in_flight[0].position < before:
            snapshot, points = self._in_flight.pop(0), self._points
            is_periodic = snapshot.position not in points.certain | points.optional
            self._cache_snapshot(snapshot, is_periodic=is_periodic)

    def _cache_snapshot(self, snapshot: Snapshot, *, is_periodic: bool) -> None:
        if self._was_flushed:
            self._cache.pool.release_state(snapshot.state)
            return
        self._cache.contents.record(snapshot.blocks, snapshot.position, self._hashes, self._tokens)
        self._latest = self._cache.pool.add(snapshot, after=self._latest)
        if not is_periodic or snapshot.position < self._points.system_end:
            self._saved.save(snapshot)

    def _snapshot(self, position: int, state: int) -> Snapshot:
        parent, key = self._hashes[position // self._block_size], self._hash(position)
        blocks = self._blocks[: self._blocks_for(position)]
        is_shared = position == self._points.system_end
        return Snapshot(parent, key, position, state, blocks, self._entry, is_shared)

    def _hash(self, position: int) -> bytes:
        return self._hashes.through(position // self._block_size, position)

    def _blocks_for(self, length: int) -> int:
        return -(-length // self._block_size)

    def _unpin_source(self) -> None:
        if self._source:
            self._cache.pool.unpin(self._source)
            self._source = None


def _last_resume_point(prompt: Prompt) -> int:
    """The next turn may rewrite the generation suffix, and the last token is always computed."""
    last = len(prompt.tokens) - 1
    return min(prompt.suffix_start or last, last)
