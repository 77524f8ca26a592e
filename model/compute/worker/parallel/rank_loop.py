"""The main loop of a rank other than the driver: load a shard, and run the driver's commands.

The rank runs commands in the order that they were sent, which keeps its all-reduces and its KV
cache in step with the driver's.
"""

import gc
from collections.abc import Callable
from typing import BinaryIO

import msgspec
import torch

from tercet.model.compute.distributed import Rank
from tercet.model.compute.kv_cache.operations import LocalKvMemory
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
)
from tercet.model.compute.worker.pipes import PipeWriter, receive
from tercet.model.compute.worker.shard import ModelShard, join_process_group, load_shard, refusals
from tercet.model.errors import StartupError
from tercet.model.protocol import ReadKv, Refused, WriteKv

_commands = msgspec.msgpack.Decoder(Command)


def run_rank(inbox: BinaryIO, pipe: BinaryIO) -> None:
    """Ends in `EOFError` or `BrokenPipeError` when the driver exits.

    Any other error ends this process, and with it all the ranks.
    """
    outbox, load = PipeWriter(pipe), _commands.decode(receive(inbox))
    assert isinstance(load, LoadShard)
    rank = Rank(load.index, load.config.tensor_parallel)
    join_process_group(load.config, rank, load.rendezvous)
    try:
        with refusals(), rank.alone():
            shard = load_shard(load.config, rank)
            kv_memory = shard.executor.kv_memory(load.config.kv_memory)
    except StartupError as error:
        outbox.send(Refused(str(error)))
        # Wait for the driver to exit. It would report our exit as a crash, and hide the reason.
        inbox.read()
        return
    gc.freeze()
    warnings = [note for note in shard.notes if note.is_warning]
    outbox.send(MemoryProfile(kv_memory, shard.executor.max_step_tokens, warnings))
    _run_commands(shard, lambda: _commands.decode(receive(inbox)), outbox)


def _run_commands(
    shard: ModelShard, next_command: Callable[[], Command], outbox: PipeWriter
) -> None:
    kv = LocalKvMemory(shard.network)

    def abandoned() -> bool:
        command = next_command()
        assert isinstance(command, AbandonStatus)
        return command.abandoned

    allocate = next_command()
    assert isinstance(allocate, Allocate)
    shard.executor.max_step_tokens = allocate.max_step_tokens
    shard.executor.allocate(allocate.num_blocks, allocate.num_states)
    with torch.inference_mode():
        while True:
            match next_command():
                case Forward() as command:
                    shard.executor.forward(command.batch(), abandoned)
                case Commit(counts):
                    shard.executor.commit(counts)
                case CopyKv(source, target):
                    kv.copy(source, target)
                case ReadKv(locations):
                    outbox.send(KvBytes(kv.read(locations)))
                case WriteKv(locations, data):
                    kv.write(locations, data)
