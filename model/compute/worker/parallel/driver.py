"""The driver's side of tensor parallelism, which makes all the ranks look like one executor.

Once a rank fails, the others can't be resynchronized, and would wait forever in an all-reduce. So
any failure ends the driver's process. That closes the pipes, which ends the other ranks, and the
server starts a new set of them.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence

import msgspec
from torch import Tensor

from tercet.model.compute.backends.interface import OUT_OF_MEMORY
from tercet.model.compute.distributed import Rank
from tercet.model.compute.kv_cache.operations import LocalKvMemory
from tercet.model.compute.network import ForwardBatch
from tercet.model.compute.worker.executor import Decisions, Wanted
from tercet.model.compute.worker.parallel.messages import (
    AbandonStatus,
    Allocate,
    Command,
    Commit,
    CopyKv,
    Forward,
    KvBytes,
    LoadShard,
    MemoryProfile,
    Response,
)
from tercet.model.compute.worker.pipes import PipeWriter, receive
from tercet.model.compute.worker.shard import join_process_group, load_shard
from tercet.model.errors import StartupError
from tercet.model.protocol import CacheLocation, Note, ReadKv, Refused, WorkerConfig, WriteKv

_responses = msgspec.msgpack.Decoder(Response)


class _RankProcess:
    """The process of another rank, and the pipes to it."""

    def __init__(self, index: int, rendezvous: int) -> None:
        (child_commands, commands), (responses, child_responses) = os.pipe(), os.pipe()
        arguments = [
            "-P",
            "-m",
            "tercet.model.compute.worker.parallel",
            str(child_commands),
            str(child_responses),
        ]
        self._process = subprocess.Popen(
            [sys.executable, *arguments], pass_fds=(child_commands, child_responses, rendezvous)
        )
        os.close(child_commands)
        os.close(child_responses)
        self.index = index
        self.send = PipeWriter(os.fdopen(commands, "wb")).send
        self._responses = os.fdopen(responses, "rb")
        threading.Thread(target=self._end_with_it, name=f"rank {index}", daemon=True).start()

    def response(self) -> Response:
        response: Response = _responses.decode(receive(self._responses))
        if isinstance(response, Refused):
            raise StartupError(f"Rank {self.index}: {response.message}")
        return response

    def _end_with_it(self) -> None:
        status = self._process.wait()
        print(f"tercet: rank {self.index} ended with status {status}.", file=sys.stderr, flush=True)
        os._exit(1)


class ParallelExecutor:
    """An `Executor` and a `Kv` over all the ranks.

    When KV is read or written, the data is rank 0's bytes for all the locations, then rank 1's, and
    so on.
    """

    def __init__(self, config: WorkerConfig) -> None:
        if not hasattr(os, "memfd_create"):
            raise StartupError("--tensor-parallel needs Linux: leave the setting out.")
        self._rank = Rank(0, config.tensor_parallel)
        # NCCL reads this file for as long as it runs. It has no name, so no crash leaves it behind.
        rendezvous = os.memfd_create("tercet-ranks")
        path = f"/proc/self/fd/{rendezvous}"
        self._processes = [_RankProcess(index, rendezvous) for index in range(1, self._rank.size)]
        for process in self._processes:
            process.send(LoadShard(config, process.index, path))
        join_process_group(config, self._rank, path)
        shard = load_shard(config, self._rank)
        self.network, self._executor, self._kv = (
            shard.network,
            shard.executor,
            LocalKvMemory(shard.network),
        )
        self.max_step_tokens = self._executor.max_step_tokens
        self.max_steps_in_flight = self._executor.max_steps_in_flight
        self.loading_notes = shard.notes
        self.notes: tuple[Note, ...] = (
            Note(f"The model is split over {self._rank.size} ranks; KV memory is that of each."),
        )

    def kv_memory(self, asked: int | None) -> int | None:
        """The least that any rank can give, or None on CPUs if the setting is left out."""
        with self._rank.alone():
            kv_memory = self._executor.kv_memory(asked)
        self.max_step_tokens = self._executor.max_step_tokens
        for process in self._processes:
            profile = process.response()
            assert isinstance(profile, MemoryProfile)
            if kv_memory is None or profile.kv_memory is None:
                kv_memory = None
            else:
                kv_memory = min(kv_memory, profile.kv_memory)
            self.max_step_tokens = min(self.max_step_tokens, profile.max_step_tokens)
            for note in profile.warnings:
                self.notes += (Note(f"{note.text} (rank {process.index})", is_warning=True),)
        return kv_memory

    def allocate(self, num_blocks: int, num_states: int) -> None:
        self._broadcast(Allocate(num_blocks, num_states, self.max_step_tokens))
        self._executor.max_step_tokens = self.max_step_tokens
        self._executor.allocate(num_blocks, num_states)
        self.notes += self._executor.notes

    def forward(self, batch: ForwardBatch, abandoned: Callable[[], bool]) -> Tensor | None:
        def abandoned_by_all() -> bool:
            self._broadcast(status := AbandonStatus(abandoned()))
            return status.abandoned

        self._broadcast(Forward.of(batch))
        try:
            return self._executor.forward(batch, abandoned_by_all)
        except OUT_OF_MEMORY as error:
            # The model runner would recover from this error, but the other ranks can't.
            raise RuntimeError("the first rank ran out of memory in a step") from error

    def decide(self, hidden: Tensor, wanted: Sequence[Wanted]) -> Decisions:
        return self._executor.decide(hidden, wanted)

    def to_host(self, hidden: Tensor) -> Tensor:
        return self._executor.to_host(hidden)

    def most_draft_tokens(self, sequences: int, tokens: int) -> int | None:
        return self._executor.most_draft_tokens(sequences, tokens)

    def commit(self, counts: Sequence[int]) -> None:
        self._broadcast(Commit(list(counts)))
        self._executor.commit(counts)

    @property
    def block_bytes(self) -> int:
        return self._rank.size * self._kv.block_bytes

    @property
    def state_bytes(self) -> int:
        return self._rank.size * self._kv.state_bytes

    def copy(self, source: CacheLocation, target: CacheLocation) -> None:
        self._broadcast(CopyKv(source, target))
        self._kv.copy(source, target)

    def read(self, locations: list[CacheLocation]) -> bytes:
        self._broadcast(ReadKv(locations))
        parts = [self._kv.read(locations)]
        for process in self._processes:
            response = process.response()
            assert isinstance(response, KvBytes)
            parts.append(response.data)
        return b"".join(parts)

    def write(self, locations: list[CacheLocation], data: bytes) -> None:
        size = len(data) // self._rank.size
        for process in self._processes:
            start = process.index * size
            process.send(WriteKv(locations, data[start : start + size]))
        self._kv.write(locations, data[:size])

    def _broadcast(self, command: Command) -> None:
        for process in self._processes:
            process.send(command)
