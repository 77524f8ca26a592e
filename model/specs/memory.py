"""The memory plan: whether a model fits a machine under the settings, and if not, what would.

It is arithmetic on a `ModelSpec`, so the server asks it before a download and the worker at every
start. What the plan leaves spare is divided by `kv_pool`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import msgspec

from tercet.model.errors import StartupError
from tercet.model.protocol import Device, Quantize, WorkerConfig
from tercet.model.specs.cache_layout import CacheLayout, lay_out_caches
from tercet.model.specs.gpu_support import require_gpu_kernels
from tercet.model.specs.kv_pool import LEAST_STATES, choose_context_length
from tercet.model.specs.precision import Float, Kernels, Precision, choose_precision
from tercet.model.specs.sharding import possible_ranks, shard
from tercet.model.specs.spec import ExpertsSpec, ModelSpec, weights_in
from tercet.model.specs.tensors import DiskTableSpec, EmbeddingSpec, MatrixSpec, TensorSpec
from tercet.model.units import in_units

# Working space is for activations, logits, grammars, and the server's growth. The largest models'
# activations alone outgrow the minimum, so working space also grows with the weights.
_LEAST_WORKING_SPACE = 400 * 2**20
_WEIGHTS_PER_WORKING_BYTE = 100
_LEAST_KV = 64 * 2**20


class Hardware(msgspec.Struct, frozen=True):
    """What a machine has free for a model. Sizes are bytes."""

    memory: int
    has_cpu_kernels: bool
    gpus: int = 0  # that the settings let a worker use
    gpu_memory: int = 0  # on each


class TensorStorage(Protocol):
    """How a checkpoint stores its tensors."""

    @property
    def is_quantized(self) -> bool:
        """Whether `--quantize auto` leaves every weight as it is."""

    def float_type(self, tensor: TensorSpec) -> Float: ...

    def encoding(self, tensor: TensorSpec) -> str | None:
        """An `Encoding` or one of `BLOCK_TYPES`, or None if the tensor is read as floats."""


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    """One rank's shard, in one precision, on one kind of device. Sizes are bytes."""

    weights: int
    state: int  # of one slot
    free: int  # that the rank can have
    ranks: int = 1
    gpus: int = 0  # that the machine has, if the weights go to GPUs
    caches: CacheLayout | None = None

    @property
    def spare(self) -> int:
        """What is left for KV and state."""
        return self.free - self._loaded

    @property
    def needed(self) -> int:
        return self._loaded + _LEAST_KV + LEAST_STATES * self.state

    @property
    def fits(self) -> bool:
        return self.needed <= self.free

    @property
    def _loaded(self) -> int:
        return self.weights + max(_LEAST_WORKING_SPACE, self.weights // _WEIGHTS_PER_WORKING_BYTE)

    def __str__(self) -> str:
        each = f"on each of {self.ranks} ranks " if self.ranks > 1 else ""
        return (
            f"{each}it needs {in_units(self.needed)}, of which its weights take "
            f"{in_units(self.weights)}, and {in_units(self.free)} of "
            f"{'GPU memory' if self.gpus else 'memory'} is free"
        )


PlanFor = Callable[[Device, Quantize, int], MemoryPlan]  # The last is the number of ranks.


def plan_memory(
    name: str,
    spec: ModelSpec,
    storage: TensorStorage,
    config: WorkerConfig,
    hardware: Hardware,
    adapter_bytes: int = 0,
) -> MemoryPlan:
    """Raises `StartupError` for settings that this model or this machine can't meet."""
    choose_context_length(config.context_length, spec.context_length)  # for its refusal
    if hardware.gpus and config.device != "cpu":
        require_gpu_kernels(spec)
    plan_for = memory_planner(spec, storage, config, hardware, adapter_bytes)
    return require_fit(name, config, plan_for, possible_ranks(spec), storage.is_quantized)


def memory_planner(
    spec: ModelSpec,
    storage: TensorStorage,
    config: WorkerConfig,
    hardware: Hardware,
    adapter_bytes: int = 0,
) -> PlanFor:
    stored = storage.float_type(spec.embedding)  # which quantized checkpoints too keep in floats

    def plan_for(device: Device, quantize: Quantize, ranks: int) -> MemoryPlan:
        gpus = 0 if device == "cpu" else hardware.gpus
        kernels: Kernels = "cuda" if gpus else "cpu" if hardware.has_cpu_kernels else "reference"
        precision = choose_precision(
            kernels, stored, quantize, config.dtype, storage.is_quantized, config.kv_dtype
        )
        shards = [shard(spec, rank, ranks) for rank in range(ranks)]
        caches = lay_out_caches(shards[0], precision.kv_bytes, precision.kv_element_bytes)
        free = hardware.gpu_memory if gpus else hardware.memory // ranks
        weights = adapter_bytes + max(weight_bytes(each, storage, precision) for each in shards)
        return MemoryPlan(weights, caches.slot.size, free, ranks, gpus, caches)

    return plan_for


def weight_bytes(part: object, storage: TensorStorage, precision: Precision) -> int:
    """The memory that a spec's weights take once loaded, or those of any part of one."""
    total = 0
    for weight in weights_in(part):
        match weight:
            case ExpertsSpec(local, expert):
                total += len(local) * weight_bytes(expert(local[0]), storage, precision)
            case MatrixSpec(shape=(outputs, inputs)):
                own = precision.for_embedding() if isinstance(weight, EmbeddingSpec) else precision
                stored = storage.encoding(weight) or storage.float_type(weight)
                total += own.matrix_bytes(outputs, inputs, stored)
            case DiskTableSpec():
                pass
            case _:
                total += 4 * math.prod(weight.shape)
    return total


def require_fit(
    name: str,
    config: WorkerConfig,
    plan_for: PlanFor,
    splits: Sequence[int],
    is_quantized: bool = False,
) -> MemoryPlan:
    """`splits` are the numbers of ranks that can share the model, in rising order."""
    asked = plan_for(config.device, config.quantize, config.tensor_parallel)
    if 0 < asked.gpus < asked.ranks:
        raise StartupError(
            f"--tensor-parallel {asked.ranks} needs as many GPUs, and there are {asked.gpus}."
        )
    if not asked.fits:
        would = "; or ".join(remedies(config, asked, plan_for, splits, is_quantized))
        raise StartupError(f"{name} won't fit: {asked}. What would: {would}.")
    if config.kv_memory is not None and config.kv_memory > asked.spare:
        raise StartupError(
            f"Too little memory for --kv-memory {in_units(config.kv_memory)}: the weights leave "
            f"{in_units(asked.spare)}. Ask for less, or leave the setting out."
        )
    return asked


def remedies(
    config: WorkerConfig,
    asked: MemoryPlan,
    plan_for: PlanFor,
    splits: Sequence[int],
    is_quantized: bool,
) -> Iterator[str]:
    """A setting is suggested only once its own plan has been seen to fit."""
    for ranks in splits if asked.gpus else ():
        if ranks > asked.ranks and plan_for(config.device, config.quantize, ranks).fits:
            lacking = f", on a machine with {ranks} such GPUs" if ranks > asked.gpus else ""
            yield f"--tensor-parallel {ranks}{lacking}"
            break
    # A GPU expands most quantized weights, which a CPU keeps as they are.
    choices: list[Quantize] = ["auto", "int8", "int4"]
    for quantize in choices if is_quantized and asked.gpus else choices[1:]:
        if (on_cpu := plan_for("cpu", quantize, 1)).fits:
            flags = ["--device cpu"] if asked.gpus else []
            flags += [] if quantize == "auto" else [f"--quantize {quantize}"]
            alone = " on one rank" if asked.ranks > 1 else ""
            yield f"{' '.join(flags)}{alone}, in {in_units(on_cpu.needed)}"
            break
    if is_quantized:
        yield "a smaller quantization of the model"
    if splits and not asked.gpus:
        yield "several GPUs and --tensor-parallel"
    yield "more free memory"
    yield "--upstream URL, as a gateway to a larger machine"
