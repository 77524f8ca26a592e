"""The prefix cache for models whose whole state is paged K and V.

A prompt shares the full blocks whose hashes match: for each KV cache group (`groups.py`), all that
the first new token can see. Where it leaves a cached prefix in the middle of a block, it gets a
copy of that block, so a hit is exact to the token and no shared block is ever written. Blocks that
are not in memory are loaded from the disk cache, where that is faster than computing them.

An admitted sequence registers as the producer of the blocks that it is about to compute. Others
that need the same block wait for it, unless their priority is higher, and compute it themselves if
the producer leaves.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import cycle, islice

from tercet.actors.engine.kv_cache.block_hashes import (
    BlockHashes,
    SequenceTokens,
    Tokens,
    common_length,
)
from tercet.actors.engine.kv_cache.block_pool import CONTINUATIONS_TRIED, Block, BlockPool
from tercet.actors.engine.kv_cache.disk_index import DiskCacheIndex
from tercet.actors.engine.kv_cache.eviction import CacheEntry, EvictionOrder
from tercet.actors.engine.kv_cache.groups import BlockTable, KvGroup, kv_groups, release_tables
from tercet.actors.engine.kv_cache.interface import (
    QUOTED_TOKENS,
    CacheStatistics,
    KvExport,
    KvImport,
    PrefixMatch,
)
from tercet.actors.engine.kv_cache.losses import Losses
from tercet.actors.engine.kv_cache.resume_points import message_boundaries
from tercet.actors.job import Caller, Priority
from tercet.actors.trace import Divergence, Loss
from tercet.model.protocol import (
    CacheLocation,
    CacheOperation,
    CopyBlock,
    LoadBlock,
    RunnerOutput,
    WorkerInfo,
)
from tercet.model.text.prompt import Prompt

# Each resume point retains two sliding windows, so they lie at least this many windows apart.
_WINDOWS_PER_RESUME_POINT = 8


@dataclass(frozen=True, slots=True)
class _Hit:
    """The lengths of a prompt's cached prefixes, in full blocks."""

    in_memory: int = 0
    with_disk: int = 0
    first_group: int = 0  # This is more than `in_memory` where another group's window was evicted.
    too_slow_to_read: int = 0  # on disk, where `with_disk` does without it


class PagedCache:
    def __init__(self, worker: WorkerInfo, turn_ends: Collection[int]) -> None:
        self.block_size = worker.block_size
        self.groups = kv_groups(worker)
        self.order = EvictionOrder[Block](worker.block_size)
        self.losses = Losses(worker.block_size)
        self.pool = BlockPool(worker.num_blocks, self.order, self.losses)
        self.disk = DiskCacheIndex(worker)
        self._turn_ends = turn_ends
        self.producers: dict[bytes, PagedAllocation] = {}  # by block hash
        self.num_flushes = 0
        self._worker = worker

    def new_allocation(
        self, prompt: Prompt, tokens: SequenceTokens, caller: Caller
    ) -> "PagedAllocation":
        hashes = BlockHashes(self._worker, tokens, caller)
        ends = {prompt.system_end, prompt.user_start, prompt.suffix_start, len(prompt.tokens) - 1}
        if window := max(window or 0 for window in self._worker.kv_groups):
            spacing = _WINDOWS_PER_RESUME_POINT * window
            ends |= message_boundaries(prompt.tokens, self._turn_ends, spacing)
        resume_points = {end // self.block_size for end in ends if end}
        entry = self.order.arrive(caller, prompt, len(tokens), hashes)
        return PagedAllocation(self, tokens, hashes, entry, resume_points, caller.priority)

    def length_in_memory(self, tokens: list[int], caller: Caller) -> int:
        hashes, size = BlockHashes(self._worker, tokens, caller), self.block_size
        count, _ = self.longest_hit(hashes, len(tokens) // size, self.pool.is_cached)
        return count * size

    def length_to_export(self, prompt: Prompt, caller: Caller) -> int:
        return len(prompt.tokens)

    def export(self, prompt: Prompt, caller: Caller) -> KvExport | None:
        """Only full blocks are exported: the rest of another may hold what its last user left."""
        hashes = BlockHashes(self._worker, prompt.cache_tokens(), caller)
        most = (len(prompt.tokens) - 1) // self.block_size
        count, _ = self.longest_hit(hashes, most, self.pool.is_cached)
        if not count:
            return None
        tables = self.look_up(self.order.new_entry(caller.request_id), hashes, count)
        for table in tables:
            table.hold()
        parts = [CacheLocation(table.blocks[index].id) for table, index in _parts(tables, count)]
        position = count * self.block_size
        return KvExport(position, parts, lambda: release_tables(self.pool, tables, None))

    def reserve_import(self, prompt: Prompt, caller: Caller, position: int) -> KvImport | None:
        tokens, size = prompt.cache_tokens(), self.block_size
        hashes = BlockHashes(self._worker, tokens, caller)
        entry = self.order.new_entry(caller.request_id)
        tables = self.look_up(entry, hashes, position // size)
        if self.pool.available < sum(table.cost_to_hold() for table in tables):
            return None
        missing = {
            number: (table, index)
            for number, (table, index) in enumerate(_parts(tables, position // size))
            if index not in table.blocks
        }
        for table in tables:
            table.hold()
        for table in tables:
            table.fill_gaps()

        def close(written: Collection[int]) -> None:
            for table, index in (missing[number] for number in sorted(written)):
                self.cache_full_block(table, index, hashes, tokens)
            release_tables(self.pool, tables, entry)

        parts = {n: CacheLocation(table.blocks[index].id) for n, (table, index) in missing.items()}
        return KvImport(parts, close)

    def longest_hit(
        self, hashes: BlockHashes, most: int, is_cached: Callable[[bytes], bool]
    ) -> tuple[int, int]:
        """The longest prefix in blocks that all groups have, and the longest in the first group."""
        count = first_group = self.groups[0].longest_hit(hashes, most, is_cached)
        # A shorter prefix has another window, so the groups are asked until all of them agree.
        agreed, groups = 1, islice(cycle(self.groups), 1, None)
        while agreed < len(self.groups):
            hit = next(groups).longest_hit(hashes, count, is_cached)
            agreed = agreed + 1 if hit == count else 1
            count = hit
        return count, first_group

    def look_up(
        self, entry: CacheEntry[Block], hashes: BlockHashes, count: int
    ) -> list[BlockTable]:
        return [BlockTable(group, self.pool, entry, hashes, count) for group in self.groups]

    def is_cached_anywhere(self, key: bytes) -> bool:
        return key in self.disk.blocks or self.pool.is_cached(key)

    def cache_full_block(
        self, table: BlockTable, index: int, hashes: BlockHashes, tokens: Tokens
    ) -> None:
        size = self.block_size
        its_tokens = tuple(tokens[index * size : (index + 1) * size])
        table.cache(index, hashes[index + 1], its_tokens)
        self.save(table, index)

    def save(self, table: BlockTable, index: int) -> None:
        if (block := table.blocks.get(index)) and block.contents:
            self.disk.save_block(block.id, table.key(index), (index + 1) * len(self.groups))

    def touch_on_disk(self, hashes: BlockHashes, count: int) -> None:
        if self.disk.blocks:
            prefix = hashes.first(count)
            self.disk.touch([each + group.suffix for each in prefix for group in self.groups])

    def take_operations(self) -> list[CacheOperation]:
        return self.disk.take_operations()

    def update_from_output(self, output: RunnerOutput, seconds_per_token: float) -> None:
        self.disk.update_from_output(output, seconds_per_token)

    def flush(self) -> None:
        self.num_flushes += 1
        self.pool.flush("flushed")
        self.disk.clear()

    def reset(self, worker: WorkerInfo) -> None:
        assert self.pool.available == self.pool.size
        self._worker = worker
        self.groups = kv_groups(worker)
        self.pool.flush("restarted")
        self.pool = BlockPool(worker.num_blocks, self.order, self.losses)
        self.disk = DiskCacheIndex(worker)

    def statistics(self) -> CacheStatistics:
        return CacheStatistics(
            blocks=self.pool.size,
            held_blocks=self.pool.size - self.pool.available,
            idle_blocks=self.pool.idle,
            block_tokens=self.block_size,
            disk_blocks=len(self.disk.blocks),
        )


class PagedAllocation:
    state = 0

    def __init__(
        self,
        cache: PagedCache,
        tokens: SequenceTokens,
        hashes: BlockHashes,
        entry: CacheEntry[Block],
        resume_points: set[int],
        priority: Priority,
    ) -> None:
        self._cache = cache
        self._block_size = cache.block_size
        self._tokens = tokens
        self._hashes = hashes
        self._entry = entry  # which the prompt's other choices share
        self._resume_points = resume_points  # logical blocks
        self._priority = priority
        self._hit = _Hit()
        self._flushes_at_admission = 0
        self._tables: list[BlockTable] = []  # one for each group, while it is admitted
        self._num_reserved_blocks = 0  # logical blocks that every group has reached
        self._num_sent_blocks = 0  # logical blocks that the worker has been told of
        self._num_computed_tokens = 0  # Blocks that are still loading don't count.
        self._producing = range(0)  # the prefixes, in blocks, that it registered to compute
        self._copy_sources: list[Block] = []  # held until the step that copies them returns
        self._operations: list[CacheOperation] = []

    def fork(self, tokens: SequenceTokens) -> "PagedAllocation":
        hashes, resume_points = self._hashes.fork(tokens), set(self._resume_points)
        return PagedAllocation(
            self._cache, tokens, hashes, self._entry, resume_points, self._priority
        )

    def match(self) -> PrefixMatch:
        hit, size = self._find_hit(), self._block_size
        _, extra = self._closest_continuation(hit.in_memory, self._cache.groups)
        tokens = max(hit.in_memory * size + extra, hit.with_disk * size)
        is_partial = hit.in_memory < self._num_sharable_blocks
        if not is_partial or (producer := self._producer_of(hit.in_memory + 1)) is None:
            return PrefixMatch(tokens)
        shared = self._num_blocks_shared_with(producer)
        producer._resume_points.add(shared)
        return PrefixMatch(tokens, producer, wanted=shared * size)

    def allocate(self, *, reuse: bool) -> int | None:
        cache, pool = self._cache, self._cache.pool
        hit = self._find_hit() if reuse else _Hit()
        tables = cache.look_up(self._entry, self._hashes, hit.with_disk)
        count = self._blocks_for(len(self._tokens))
        spare = pool.available - sum(t.cost_to_hold() + t.cost_to_grow(count) for t in tables)
        if spare < 0:
            return None
        extra = 0
        if reuse and spare >= len(tables) and hit.with_disk == hit.in_memory:
            self._copy_sources, extra = self._closest_continuation(hit.in_memory, cache.groups)
        self._hit, self._tables = hit, tables
        self._flushes_at_admission = cache.num_flushes
        self._num_computed_tokens = hit.in_memory * self._block_size
        # Prompts have been seen to branch at these two places, and may do so again.
        self._resume_points |= {hit.with_disk, hit.first_group} - {0}
        position = hit.with_disk * self._block_size + extra
        cache.order.admit(self._entry, len(self._tokens) - hit.in_memory * self._block_size)
        if hit.too_slow_to_read:
            cache.disk.note_declined_read()

        # Hold first, or allocating could evict the very blocks that matched.
        for block in self._copy_sources:
            pool.hold(block)
        for table in tables:
            table.hold()
            for block in table.cached_behind(self._resume_points).values():
                pool.hold(block)
                pool.release(block, self._entry)
        for table in tables:
            gaps = table.fill_gaps()
            self._operations += [LoadBlock(table.blocks[i].id, table.key(i)) for i in gaps]
        self._grow(count)
        for source, table in zip(self._copy_sources, tables, strict=False):
            self._operations.append(CopyBlock(source.id, table.blocks[hit.in_memory].id))
        cache.touch_on_disk(self._hashes, hit.with_disk)
        self._start_producing(range(hit.in_memory + 1, self._num_sharable_blocks + 1))
        return position

    def reserve(self, length: int) -> bool:
        count = self._blocks_for(length)
        if count <= self._num_reserved_blocks:
            return True
        if sum(table.cost_to_grow(count) for table in self._tables) > self._cache.pool.available:
            return False
        self._grow(count)
        return True

    def chunk_end(self, start: int, limit: int) -> int:
        return limit

    def divergence(self, position: int) -> Divergence:
        pool, size = self._cache.pool, self._block_size
        index = max(position // size, self._hit.first_group)
        closest, extra = self._closest_continuation(index, self._cache.groups[:1])
        shared = position if index == position // size else index * size + extra
        contents = closest[0].contents if closest else pool.newest_child(self._hashes[index])
        tokens: list[int] = []
        while contents and len(tokens) < size + QUOTED_TOKENS:
            tokens += contents.tokens
            contents = pool.newest_child(contents.key)
        loss = self._cache.losses.longest(self._hashes, position, len(self._tokens))
        if self._hit.too_slow_to_read:
            loss = Loss(self._hit.too_slow_to_read * size, "slow_disk")
        theirs = tokens[shared - index * size :][:QUOTED_TOKENS]
        on_disk = self._hit.with_disk > self._hit.in_memory and not theirs
        return Divergence(position, shared, theirs, loss, on_disk)

    def take_changes(self) -> tuple[list[int], list[CacheOperation]]:
        if self._num_sent_blocks == self._num_reserved_blocks and not self._operations:
            return [], []
        # No kernel reads an entry that is before the window, so any valid id will do there.
        block_ids = [
            table.blocks[index].id if index >= table.start else 0
            for index in range(self._num_sent_blocks, self._num_reserved_blocks)
            for table in self._tables
        ]
        self._num_sent_blocks = self._num_reserved_blocks
        operations, self._operations = self._operations, []
        return block_ids, operations

    def commit(self, computed: int) -> None:
        # Accepted draft tokens may have run past the reply's end.
        computed = min(computed, len(self._tokens) - 1)
        self._release_copy_sources()
        filled = range(self._num_computed_tokens // self._block_size, computed // self._block_size)
        self._num_computed_tokens = max(self._num_computed_tokens, computed)
        if not filled:
            return
        for index in filled:
            for table in () if self._was_flushed else self._tables:
                self._cache.cache_full_block(table, index, self._hashes, self._tokens)
            self._stop_producing(index + 1)
        # Steps in flight start at `computed` or later, so they can't see what is released here.
        for table in self._tables:
            table.slide(filled.stop, self._resume_points)

    def release(self) -> None:
        cache = self._cache
        if not self._tables:
            cache.order.withdraw(self._entry)
            return
        self._release_copy_sources()
        end = self._num_computed_tokens
        index = end // self._block_size
        last_tokens = tuple(self._tokens[index * self._block_size : end])
        if last_tokens and not self._was_flushed:
            for table in self._tables:
                table.cache(index, self._hashes.through(index, end), last_tokens)
        for count in self._producing:
            self._stop_producing(count)
        # The disk may have dropped some of its blocks, or been too busy to take them.
        for table in self._tables if cache.disk.capacity else ():
            for full in range(table.start, index):
                cache.save(table, full)
        cache.touch_on_disk(self._hashes, index)
        release_tables(cache.pool, self._tables, self._entry, {*self._resume_points, index})
        cache.order.release(self._entry)
        self._tables, self._operations, self._producing = [], [], range(0)
        self._num_computed_tokens = self._num_reserved_blocks = self._num_sent_blocks = 0

    @property
    def _was_flushed(self) -> bool:
        return self._flushes_at_admission != self._cache.num_flushes

    @property
    def _num_sharable_blocks(self) -> int:
        """Full blocks before the last token, which is always computed afresh for its logits."""
        return (len(self._tokens) - 1) // self._block_size

    def _blocks_for(self, length: int) -> int:
        return -(-length // self._block_size)

    def _grow(self, count: int) -> None:
        for table in self._tables:
            table.grow(count)
        self._num_reserved_blocks = min(table.end for table in self._tables)

    def _find_hit(self) -> _Hit:
        cache, most = self._cache, self._num_sharable_blocks
        in_memory, first_group = cache.longest_hit(self._hashes, most, cache.pool.is_cached)
        if not cache.disk.blocks or in_memory == most:
            return _Hit(in_memory, in_memory, first_group)
        with_disk, _ = cache.longest_hit(self._hashes, most, cache.is_cached_anywhere)
        tables = cache.look_up(self._entry, self._hashes, with_disk)
        num_reads = sum(table.end - table.start - len(table.blocks) for table in tables)
        if cache.disk.beats_computing((with_disk - in_memory) * self._block_size, num_reads):
            return _Hit(in_memory, with_disk, first_group)
        return _Hit(in_memory, in_memory, first_group, too_slow_to_read=with_disk)

    def _closest_continuation(self, index: int, groups: list[KvGroup]) -> tuple[list[Block], int]:
        """Find the cached block that starts most like ours at `index`, in each of these groups.

        Also return how many tokens agree.
        """
        pool, start = self._cache.pool, index * self._block_size
        wanted = tuple(self._tokens[start : min(start + self._block_size, len(self._tokens) - 1)])
        best: list[Block] = []
        longest = 0
        for contents in islice(pool.children(self._hashes[index]), CONTINUATIONS_TRIED):
            if longest < len(wanted) and contents.tokens[: longest + 1] == wanted[: longest + 1]:
                blocks = [block for g in groups if (block := pool.find(contents.key + g.suffix))]
                if len(blocks) == len(groups):
                    best, longest = blocks, common_length(wanted, contents.tokens)
        return best, longest

    def _producer_of(self, count: int) -> "PagedAllocation | None":
        """Who is about to compute our first `count` blocks, unless our priority is higher."""
        producer = self._cache.producers.get(self._hashes[count])
        return producer if producer and producer._priority <= self._priority else None

    def _num_blocks_shared_with(self, other: "PagedAllocation") -> int:
        counts = range(1, min(self._num_sharable_blocks, other._num_sharable_blocks) + 1)
        return bisect_left(counts, True, key=lambda n: self._hashes[n] != other._hashes[n])

    def _start_producing(self, counts: range) -> None:
        self._producing = counts
        for count in counts:
            if self._producer_of(count) is None:
                self._cache.producers[self._hashes[count]] = self

    def _stop_producing(self, count: int) -> None:
        if count in self._producing and self._cache.producers.get(self._hashes[count]) is self:
            del self._cache.producers[self._hashes[count]]

    def _release_copy_sources(self) -> None:
        while self._copy_sources:
            block = self._copy_sources.pop()
            self._cache.pool.release(block, block.entry)


def _parts(tables: list[BlockTable], count: int) -> list[tuple[BlockTable, int]]:
    """The blocks of a transfer, head first. Both replicas number them by their place here."""
    return [(table, index) for index in range(count) for table in tables if index >= table.start]
