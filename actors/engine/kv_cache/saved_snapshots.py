"""One sequence's snapshots in the disk cache: which it can resume from, and which it leaves there.

A snapshot on disk is a file for its state, the files of its full blocks, which other snapshots
share, and a file for its last block if that isn't full. A state is as large as thousands of tokens'
KV, so a conversation doesn't keep one for each turn: they are thinned by distance from its end.
"""

from itertools import pairwise

from tercet.actors.engine.kv_cache.block_hashes import BlockHashes
from tercet.actors.engine.kv_cache.disk_index import DiskCacheIndex, SavedState
from tercet.actors.engine.kv_cache.eviction import CacheEntry
from tercet.actors.engine.kv_cache.state_pool import Snapshot

# A state that spares fewer tokens than this is not worth the wear on the disk.
LEAST_TOKENS_PER_STATE = 256
_DISTANCE_PER_GAP = 2


class SavedSnapshots:
    def __init__(self, disk: DiskCacheIndex, hashes: BlockHashes, block_size: int) -> None:
        self._disk = disk
        self._hashes = hashes
        self._block_size = block_size

    def usable(self, before: int, blocks_in_memory: int = 0) -> list[SavedState]:
        """The states of our prefixes whose blocks are all there too, the shortest first."""
        disk, hashes, size = self._disk, self._hashes, self._block_size
        found: list[SavedState] = []
        for count in range((before - 1) // size + 1) if disk.states else ():
            if count > blocks_in_memory and hashes[count] not in disk.blocks:
                break
            states = [s for s in disk.states.get(hashes[count], ()) if s.position < before]
            ours = {at: hashes.through(count, at) for at in {state.position for state in states}}
            found += sorted(
                state
                for state in states
                if state.hash == ours[state.position]
                and (state.position % size == 0 or state.hash in disk.blocks)
            )
        return found

    def length_on_disk(self, start: int, before: int) -> int:
        """How far the disk has our full blocks, from the one at `start`, with or without states."""
        count, size = start // self._block_size, self._block_size
        while count < (before - 1) // size and self._hashes[count + 1] in self._disk.blocks:
            count += 1
        return count * size

    def save_blocks(self, blocks: list[int], indices: range) -> None:
        for index in indices if self._disk.capacity else ():
            self._disk.save_block(blocks[index], self._hashes[index + 1], index + 1)

    def save(self, snapshot: Snapshot) -> None:
        """Write a snapshot that has just been taken, unless there is one shortly before it."""
        disk, num_blocks = self._disk, len(snapshot.blocks)
        if not disk.capacity or not disk.has_room_for_state(num_blocks):
            return
        # The disk may have dropped some of the blocks, or been too busy to take them.
        self.save_blocks(snapshot.blocks, range(snapshot.position // self._block_size))
        earlier = [] if snapshot.is_shared else self.usable(snapshot.position + 1)
        if snapshot.position - (earlier[-1].position if earlier else 0) < LEAST_TOKENS_PER_STATE:
            return
        if snapshot.position % self._block_size:
            disk.save_block(snapshot.blocks[-1], snapshot.key, num_blocks)
        disk.save_state(
            snapshot.state, SavedState(snapshot.position, snapshot.parent, snapshot.key)
        )

    def thin(self, length: int, entry: CacheEntry[Snapshot], system_end: int) -> None:
        """Drop the states that a neighbour nearly replaces.

        Those within the system text stay, since other conversations start there. So does the last
        before the user's latest message.
        """
        dropped, last_kept = [], 0
        for state, following in pairwise(self.usable(length + 1)):
            gap, distance = following.position - last_kept, entry.length - following.position
            is_before_user = state.position <= entry.user_start < following.position
            stays = state.position <= system_end or is_before_user
            if gap * _DISTANCE_PER_GAP <= distance and not stays:
                dropped.append(state)
            else:
                last_kept = state.position
        self._disk.drop_states(dropped)

    def touch(self, length: int) -> None:
        if not self._disk.blocks:
            return
        size = self._block_size
        keys = [(count * size, self._hashes[count]) for count in range(1, length // size + 1)]
        keys += [(s.position, key) for s in self.usable(length + 1) for key in (s.hash, s.key)]
        self._disk.touch([key for _, key in sorted(keys, key=lambda each: each[0])])
