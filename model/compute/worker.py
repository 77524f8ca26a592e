"""The worker's side of the conversation in `model.protocol`: load once, then answer each plan."""

import gc
import hashlib
from pathlib import Path
from typing import BinaryIO

import msgspec
import torch

from model.compute.backends import free_memory, open_executor, uses_gpu
from model.compute.constraints import Guides
from model.compute.control import Controls
from model.compute.disk import open_disk_tier
from model.compute.loading import load_network, weight_bytes
from model.compute.machine import usable_cores
from model.compute.memory import memory_for_kv, size_kv_pool
from model.compute.pipes import Outbox, receive
from model.compute.runner import Runner
from model.compute.speculation import MAX_GUESSES
from model.errors import StartupError
from model.folder import weights_identity
from model.protocol import Launch, Plan, Ready, Refused


def serve(inbox: BinaryIO, outbox: Outbox, controls: Controls) -> None:
    """Returns after a refusal. Otherwise it ends in `EOFError` or `BrokenPipeError`."""
    launch = msgspec.msgpack.decode(receive(inbox), type=Launch)
    try:
        runner, ready = start(launch)
    except StartupError as error:
        outbox.send(Refused(str(error)))
        return
    except (MemoryError, torch.OutOfMemoryError):
        outbox.send(Refused("Memory ran out while loading: free some, or lower --kv-memory."))
        return
    gc.freeze()  # or a full collection would walk all of torch's objects in mid-stream
    outbox.send(ready)
    plans = msgspec.msgpack.Decoder(Plan)
    while True:
        plan = plans.decode(receive(inbox))
        with controls.step():
            result = runner.run(plan, lambda step: step == controls.abandoned_step)
        outbox.send(result)


def start(launch: Launch) -> tuple[Runner, Ready]:
    folder = Path(launch.folder)
    on_gpu = uses_gpu(launch.device, launch.quantize)
    size = weight_bytes(folder, quantize=launch.quantize, dtype=launch.dtype, device=launch.device)
    spare = memory_for_kv(
        available=free_memory(launch.device, launch.quantize),
        weights=size,
        int8_weights=size if on_gpu else weight_bytes(folder, quantize="int8", dtype="auto"),
        kv_memory=launch.kv_memory,
    )
    threads = launch.threads or usable_cores()
    cache = Path(launch.weights_dir) if launch.weights_dir else None
    network = load_network(
        folder,
        quantize=launch.quantize,
        dtype=launch.dtype,
        threads=threads,
        cache=cache,
        device=launch.device,
    )
    executor = open_executor(network, launch.device, launch.quantize)
    pool = size_kv_pool(network, spare, executor.kv_memory(launch.kv_memory), launch.context_length)
    guides = Guides(folder, network.vocab_size, launch.stop_tokens)
    fingerprint = hashlib.sha256(weights_identity(folder) + network.numerics.encode())
    kv_format = hashlib.sha256(weights_identity(folder, any_copy=True) + network.numerics.encode())
    if launch.kv_disk and pool.num_states:
        raise StartupError("--kv-disk can't keep this model's state: leave the setting out.")
    disk = open_disk_tier(launch, network.block_bytes, fingerprint.hexdigest())
    runner = Runner(
        network, pool.num_blocks, guides.start, launch.stop_tokens, disk, pool.num_states, executor
    )
    # A wrong guess can't be taken back out of a state, and a right one would spoil the next plan.
    speculates = launch.speculate and not pool.num_states and executor.max_plans_in_flight == 1
    ready = Ready(
        block_size=network.block_size,
        num_blocks=pool.num_blocks,
        context_length=pool.context_length,
        vocab_size=network.vocab_size,
        fingerprint=fingerprint.hexdigest(),
        max_step_tokens=executor.max_step_tokens,
        max_plans_in_flight=executor.max_plans_in_flight,
        lookahead=MAX_GUESSES if speculates else 0,
        disk=disk.contents() if disk else None,
        notes=(*network.notes, *pool.notes, *executor.notes, *(disk.notes() if disk else ())),
        num_states=pool.num_states,
        block_bytes=network.block_bytes,
        state_bytes=network.state_bytes,
        kv_format=kv_format.hexdigest(),
    )
    return runner, ready
