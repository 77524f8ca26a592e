"""One prompt's KV, from the peer that holds it into our worker, a few pieces at a time."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import trio

from actors.handover.handles import Arrival
from actors.handover.peers import Peer, PeerFailed, Peers
from actors.scheduler.errands import size_of
from actors.scheduler.imports import Imports
from model.protocol import Place, Ready
from wire.handover import MAX_PARTS, PIECE_BYTES

logger = logging.getLogger("tercet.handover")

PIECE_SECONDS = 30.0  # with its wait for a turn: past that, we had better compute it ourselves
_LANES = 8


@dataclass(frozen=True, slots=True)
class Courier:
    arrival: Arrival
    replica: bytes
    request_id: str
    peers: Peers
    imports: Imports
    worker: Ready

    async def run(self, wanted: trio.CancelScope) -> None:
        """Fetch until done, or no longer `wanted`. Either way, let the peer have its room back."""
        try:
            peer = await self.peers.find(self.replica)
        except PeerFailed as fault:
            self._give_up(fault)
            return
        with wanted:
            await self.arrival.decided.wait()
            pieces = in_pieces(self.arrival.wanted, self.worker)
            async with trio.open_nursery() as lanes:
                for _ in range(_LANES):
                    lanes.start_soon(self._run_lane, peer, pieces, lanes.cancel_scope)
            self.imports.end(self.arrival, "received")
        await peer.release(self.arrival.offer.id)

    async def _run_lane(
        self, peer: Peer, pieces: Iterator[list[int]], lanes: trio.CancelScope
    ) -> None:
        try:
            for numbers in pieces:
                if self.arrival.over:
                    return
                with trio.move_on_after(PIECE_SECONDS) as patience:
                    await self._carry(peer, numbers)
                if patience.cancelled_caught:
                    raise PeerFailed(f"a piece from {peer.url} took over {PIECE_SECONDS:g} s")
        except PeerFailed as fault:
            self._give_up(fault)
            lanes.cancel()

    async def _carry(self, peer: Peer, numbers: list[int]) -> None:
        size = size_of([self.arrival.wanted[number] for number in numbers], self.worker)
        async with peer.pieces:
            data = await peer.read(self.arrival.offer.id, numbers, size)
            if not self.arrival.over:
                await self.imports.write(self.arrival, numbers, data).ended.wait()

    def _give_up(self, fault: PeerFailed) -> None:
        if not self.arrival.over:
            logger.warning("%s computes its own prompt, as %s.", self.request_id, fault)
            self.imports.end(self.arrival, "failed")


def in_pieces(parts: dict[int, Place], worker: Ready) -> Iterator[list[int]]:
    """The head goes first, since it is of use even if the rest never comes."""
    for _, alike in groupby(sorted(parts), lambda number: parts[number].is_state):
        numbers = list(alike)
        count = min(max(PIECE_BYTES // size_of([parts[numbers[0]]], worker), 1), MAX_PARTS)
        for start in range(0, len(numbers), count):
            yield numbers[start : start + count]
