"""The memory plan: whether a model fits a machine under the settings, and if not, what would.

It is arithmetic on a `ModelSpec`, so the server asks it before a download and the worker at every
start. What the plan leaves spare is divided by `kv_pool`. Where a mixture is too large for its
GPU, the plan also says how many layers' experts stay in RAM.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import msgspec

from tercet.model.errors import StartupError
from tercet.model.protocol import Device, Quantize, WorkerConfig
from tercet.model.specs.cache_layout import CacheLayout, lay_out_caches
from tercet.model.specs.encoder_memory import image_working_space
from tercet.model.specs.gpu_support import require_gpu_kernels
from tercet.model.specs.kv_pool import (
    GPU_LEAST_STEP_TOKENS,
    LEAST_STATES,
    choose_context_length,
    kv_memory_for,
)
from tercet.model.specs.precision import Float, Kernels, Precision, choose_precision
from tercet.model.specs.sharding import possible_ranks, shard
from tercet.model.specs.spec import ExpertsSpec, ModelSpec, weights_in
from tercet.model.specs.tensors import DiskTableSpec, EmbeddingSpec, MatrixSpec, TensorSpec
from tercet.model.units import in_units

# Working space is for activations, logits, grammars, and the server's growth. The largest models'
# activations alone outgrow the minimum, so working space also grows with the weights.
_LEAST_WORKING_SPACE = 400 * 2**20
_WEIGHTS_PER_WORKING_BYTE = 100
_GPU_WORKING_SPACE = 704 * 2**20  # for the smallest steps, and for the executor's margin
_LEAST_KV = 64 * 2**20
# Unless the operator asks for a context, all experts stay on the GPU if that leaves the first. If
# some must go to RAM anyway, a few more cost little speed, so enough go to leave the second.
_CONTEXT_WITHOUT_RAM, _CONTEXT_WITH_RAM = 65_536, 131_072
_RAM_BESIDE_EXPERTS = 2**30


class Hardware(msgspec.Struct, frozen=True):
    """What a machine has free for a model. Sizes are bytes."""

    memory: int
    has_cpu_kernels: bool
    gpus: int = 0  # that the settings let a worker use
    gpu_memory: int = 0  # on each
    is_unified: bool = False  # The GPU's memory is the host's.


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
    image_space: int = 0  # working space for the vision encoder
    encoder_weights: int = 0  # which `weights` includes
    expert_layers_in_ram: int = 0  # the first MoE layers, whose experts `weights` leaves out
    experts_in_ram: int = 0

    @property
    def spare(self) -> int:
        """What is left for KV and state."""
        return self.free - self._loaded - self.image_space

    @property
    def needed(self) -> int:
        return self._loaded + self.image_space + _LEAST_KV + LEAST_STATES * self.state

    @property
    def fits(self) -> bool:
        return self.needed <= self.free

    @property
    def _loaded(self) -> int:
        growth = self.weights // _WEIGHTS_PER_WORKING_BYTE
        least = _GPU_WORKING_SPACE + growth if self.gpus else _LEAST_WORKING_SPACE
        return self.weights + max(least, growth)

    def __str__(self) -> str:
        each = f"on each of {self.ranks} ranks " if self.ranks > 1 else ""
        in_ram = ""
        if layers := self.expert_layers_in_ram:
            in_ram = f"; {layers} layers' experts take {in_units(self.experts_in_ram)} of RAM"
        return (
            f"{each}it needs {in_units(self.needed)}, of which its weights take "
            f"{in_units(self.weights)}, and {in_units(self.free)} of "
            f"{'GPU memory' if self.gpus else 'memory'} is free{in_ram}"
        )


@dataclass(frozen=True, slots=True)
class PlannedKv:
    """A `KvLayout` for a model that has not been loaded."""

    context_length: int
    block_size: int
    block_bytes: int
    state_bytes: int
    kv_groups: tuple[int | None, ...]


def kv_layout(spec: ModelSpec, plan: MemoryPlan) -> PlannedKv:
    assert plan.caches is not None
    windows = tuple(group.window for group in plan.caches.groups)
    sizes = plan.caches.block.size, plan.caches.slot.size
    return PlannedKv(spec.context_length, spec.block_size, *sizes, windows)


PlanFor = Callable[[Device, Quantize, int], MemoryPlan]  # The last is the number of ranks.


def plan_memory(
    name: str,
    spec: ModelSpec,
    storage: TensorStorage,
    config: WorkerConfig,
    hardware: Hardware,
    companion_bytes: int = 0,
) -> MemoryPlan:
    """Raises `StartupError` for settings that this model or this machine can't meet."""
    choose_context_length(config.context_length, spec.context_length)  # for its refusal
    if hardware.gpus and config.device != "cpu":
        require_gpu_kernels(spec)
    plan_for = memory_planner(spec, storage, config, hardware, companion_bytes)
    return require_fit(name, config, plan_for, possible_ranks(spec), storage.is_quantized)


def memory_planner(
    spec: ModelSpec,
    storage: TensorStorage,
    config: WorkerConfig,
    hardware: Hardware,
    companion_bytes: int = 0,
) -> PlanFor:
    stored = storage.float_type(spec.embedding)  # which quantized checkpoints too keep in floats
    cpu: Kernels = "cpu" if hardware.has_cpu_kernels else "reference"
    precision_on = partial(
        choose_precision, stored=stored, dtype=config.dtype, is_quantized=storage.is_quantized
    )

    def plan_for(device: Device, quantize: Quantize, ranks: int) -> MemoryPlan:
        gpus = 0 if device == "cpu" else hardware.gpus
        precision = precision_on(
            "cuda" if gpus else cpu, quantize=quantize, kv_dtype=config.kv_dtype
        )
        shards = [shard(spec, rank, ranks) for rank in range(ranks)]
        caches = lay_out_caches(shards[0], precision.kv_bytes, precision.kv_element_bytes)
        free = hardware.gpu_memory if gpus else hardware.memory // ranks
        weights = companion_bytes + max(weight_bytes(each, storage, precision) for each in shards)
        images = image_working_space(spec), weight_bytes(spec.vision_encoder, storage, precision)
        plan = MemoryPlan(weights, caches.slot.size, free, ranks, gpus, caches, *images)
        if not gpus or hardware.is_unified or not hardware.has_cpu_kernels:
            return plan
        on_cpu = precision_on(cpu, quantize=quantize)
        layers = [
            (weight_bytes(part, storage, precision), weight_bytes(part, storage, on_cpu))
            for part in weights_in(shards[0].layers)
            if isinstance(part, ExpertsSpec)
        ]
        ram = (hardware.memory - _RAM_BESIDE_EXPERTS) // ranks
        return _place_experts(plan, spec, config, layers, ram)

    return plan_for


def _place_experts(
    plan: MemoryPlan,
    spec: ModelSpec,
    config: WorkerConfig,
    layers: Sequence[tuple[int, int]],
    ram: int,
) -> MemoryPlan:
    """`layers` has the size of each MoE layer's experts on the GPU, and in RAM."""

    def leaves(plan: MemoryPlan, default_context: int) -> bool:
        context = config.context_length or min(spec.context_length, default_context)
        wanted = kv_memory_for(kv_layout(spec, plan), context, 2 * GPU_LEAST_STEP_TOKENS)
        return plan.fits and plan.spare >= (config.kv_memory or wanted)

    if leaves(plan, _CONTEXT_WITHOUT_RAM):
        return plan
    for on_gpu, in_ram in layers:
        if leaves(plan, _CONTEXT_WITH_RAM) or plan.experts_in_ram + in_ram > ram:
            break
        plan = replace(
            plan,
            weights=plan.weights - on_gpu,
            expert_layers_in_ram=plan.expert_layers_in_ram + 1,
            experts_in_ram=plan.experts_in_ram + in_ram,
        )
    return plan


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
    if (text_only := asked.needed - asked.image_space - asked.encoder_weights) <= asked.free:
        yield f"--no-images, in {in_units(text_only)}"
    choices: list[Quantize] = ["auto", "int8", "int4"]
    for quantize in choices[1:] if asked.gpus else ():
        if (smaller := plan_for(config.device, quantize, asked.ranks)).fits:
            yield f"--quantize {quantize}, in {in_units(smaller.needed)}"
            break
    for ranks in splits if asked.gpus else ():
        if ranks > asked.ranks and plan_for(config.device, config.quantize, ranks).fits:
            lacking = f", on a machine with {ranks} such GPUs" if ranks > asked.gpus else ""
            yield f"--tensor-parallel {ranks}{lacking}"
            break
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
