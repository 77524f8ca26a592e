"""Whether a model will run here, asked before its weights are downloaded.

The tensors' headers are checked against the model's spec, and the memory plan against this machine.
Only torch knows which device and kernels a worker would get, and the server never imports it, so a
short-lived process describes the hardware. If that fails the download goes ahead, and the worker
judges for itself.
"""

import logging
import os
import subprocess
import sys
from dataclasses import dataclass

import msgspec

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.checkpoint.companions import plan_checkpoint
from tercet.model.checkpoint.lora.adapter import open_adapter
from tercet.model.errors import StartupError
from tercet.model.protocol import WorkerConfig
from tercet.model.specs.kv_pool import size_kv_pool
from tercet.model.specs.memory import Hardware, kv_layout
from tercet.wire.children import own_path_first

logger = logging.getLogger("tercet")

_TIMEOUT = 300  # seconds; importing torch from a cold network disk can take minutes
_NO_ANSWER = (OSError, subprocess.SubprocessError, msgspec.DecodeError)
_LEAST_SHARED_KV = 256 * 2**20  # so that a model with a short context can still batch
_SHARED_STATES = 16


def check_fit(config: WorkerConfig, checkpoint: Checkpoint) -> None:
    """Log that the model will fit, or raise `StartupError` with why it won't run and what would."""
    name = checkpoint.name
    checkpoint.tensors.check(checkpoint.spec)
    open_adapter(config, checkpoint.spec)  # for its refusals, which need no hardware
    try:
        hardware = _detect_hardware(config)
    except _NO_ANSWER as error:
        logger.warning("Can't tell yet whether %s will fit (%s).", name, type(error).__name__)
        return
    logger.info("%s will fit: %s.", name, plan_checkpoint(checkpoint, config, hardware).memory)


def free_memory(config: WorkerConfig) -> int | None:
    """The bytes that all ranks together can have for a model, or None if that can't be told yet."""
    if (hardware := detect_hardware(config)) is None:
        return None
    if hardware.gpus and config.device != "cpu":
        return hardware.gpu_memory * config.tensor_parallel
    return hardware.memory


@dataclass(frozen=True, slots=True)
class Share:
    """What one of several models takes from their common budget. Sizes are bytes."""

    memory: int  # on each GPU, or on the host for all ranks together
    kv_memory: int  # on each rank
    context_length: int
    on_gpu: bool
    identity: bytes  # of the weights
    has_mtp_head: bool = False


def plan_share(config: WorkerConfig, checkpoint: Checkpoint, budget: Hardware) -> Share:
    """Raise `StartupError` if the model wouldn't fit even with the whole budget to itself.

    A model that is served alone takes half of the free memory for its prefix cache. One of several
    takes no more than two full contexts, so that the others can stay loaded beside it.
    """
    planned = plan_checkpoint(checkpoint, config, budget)
    plan, has_mtp_head = planned.memory, planned.mtp_head is not None
    layout = kv_layout(checkpoint.spec, plan)
    pool = size_kv_pool(layout, plan.spare, config.kv_memory, config.context_length)
    kv_memory = pool.num_blocks * layout.block_bytes + pool.num_states * layout.state_bytes
    if config.kv_memory is None:
        blocks = -(-pool.context_length // layout.block_size) * len(layout.kv_groups)
        wanted = 2 * blocks * layout.block_bytes + _SHARED_STATES * layout.state_bytes
        kv_memory = min(kv_memory, max(wanted, _LEAST_SHARED_KV))
    pool = size_kv_pool(layout, plan.spare, kv_memory, config.context_length)
    memory = (plan.free - plan.spare + kv_memory) * (1 if plan.gpus else plan.ranks)
    on_gpu, identity = bool(plan.gpus), checkpoint.identity()
    return Share(memory, kv_memory, pool.context_length, on_gpu, identity, has_mtp_head)


def detect_hardware(config: WorkerConfig) -> Hardware | None:
    """None if that can't be told. Raises `StartupError` for a device that the machine lacks."""
    try:
        return _detect_hardware(config)
    except _NO_ANSWER:
        return None


def _detect_hardware(config: WorkerConfig) -> Hardware:
    child = subprocess.run(
        [sys.executable, "-P", "-m", "tercet.model.compute.backends"],
        input=msgspec.json.encode(config),
        capture_output=True,
        env=os.environ | own_path_first(),
        timeout=_TIMEOUT,
        check=True,
    )
    last_line = child.stdout.rpartition(b"\n")[2]  # A library may have printed something first.
    answer: Hardware | str = msgspec.json.decode(last_line, type=Hardware | str)
    if isinstance(answer, str):
        raise StartupError(answer)
    return answer
