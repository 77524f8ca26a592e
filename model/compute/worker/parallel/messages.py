"""The driver's commands to the other ranks, and their responses, framed as in `model.protocol`.

Start-up is `LoadShard` and then `Allocate`. After that, the other commands come in any order. Only
`LoadShard` and `ReadKv` get a response.
"""

import numpy as np
import torch
from torch import Tensor

from tercet.model.compute.network import ForwardBatch
from tercet.model.protocol import (
    CacheLocation,
    Note,
    ReadKv,
    Record,
    Refused,
    WorkerConfig,
    WriteKv,
)


class LoadShard(Record, frozen=True, tag=True):
    """Join the process group, and load. The response is `MemoryProfile` or `Refused`."""

    config: WorkerConfig
    index: int
    rendezvous: str


class MemoryProfile(Record, frozen=True, tag=True):
    """What a rank has room for, once it has loaded its shard."""

    kv_memory: int | None
    max_step_tokens: int
    warnings: list[Note]


class Allocate(Record, frozen=True, tag=True):
    num_blocks: int
    num_states: int
    max_step_tokens: int  # the least of any rank's, from which all derive the same graph sizes


class Forward(Record, frozen=True, tag=True):
    """Run a `ForwardBatch`, whose int32 tensors are sent as bytes.

    An `AbandonStatus` follows for each time that the network asks whether the step was abandoned.
    """

    tokens: bytes
    positions: bytes
    query_starts: bytes
    block_tables: bytes
    wanted: bytes
    states: bytes | None
    rope_positions: bytes | None
    embedded: list[tuple[int, int, bytes]]  # each one's first token, its rows, and their float32s
    deferred: tuple[int, ...]

    @classmethod
    def of(cls, batch: ForwardBatch) -> "Forward":
        parts = batch.tokens, batch.positions, batch.query_starts, batch.block_tables, batch.wanted
        tokens, positions, starts, tables, wanted = (part.numpy().tobytes() for part in parts)
        states, rope_positions = (
            None if part is None else part.numpy().tobytes()
            for part in (batch.states, batch.rope_positions)
        )
        embedded = [(at, len(rows), rows.cpu().numpy().tobytes()) for at, rows in batch.embedded]
        inputs = tokens, positions, starts, tables, wanted, states, rope_positions
        return cls(*inputs, embedded, batch.deferred)

    def batch(self) -> ForwardBatch:
        starts, rope = _integers(self.query_starts), self.rope_positions
        return ForwardBatch(
            tokens=_integers(self.tokens),
            positions=_integers(self.positions),
            query_starts=starts,
            block_tables=_integers(self.block_tables).view(len(starts) - 1, -1),
            wanted=_integers(self.wanted),
            states=None if self.states is None else _integers(self.states),
            rope_positions=None if rope is None else _integers(rope).view(3, -1),
            embedded=tuple(
                (at, _integers(values).view(torch.float32).view(rows, -1))
                for at, rows, values in self.embedded
            ),
            deferred=self.deferred,
        )


class Commit(Record, frozen=True, tag=True):
    """Call `Network.commit`."""

    counts: list[int]


class AbandonStatus(Record, frozen=True, tag=True):
    """Whether to stop the step before the next layer. All ranks must stop at the same layer."""

    abandoned: bool


class CopyKv(Record, frozen=True, tag=True):
    source: CacheLocation
    target: CacheLocation


class KvBytes(Record, frozen=True, tag=True):
    """The response to `ReadKv`."""

    data: bytes


Command = LoadShard | Allocate | Forward | Commit | AbandonStatus | CopyKv | ReadKv | WriteKv
Response = MemoryProfile | Refused | KvBytes


def _integers(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.int32).copy())
