"""`tercet models fit`: the memory plan and the KV pool's size, for a machine that may be imagined.

It does the same arithmetic as a worker at its start, so on a CPU the two agree. A GPU's worker also
measures a step's working space, which here is only allowed for.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from tercet.model.checkpoint.outline import Outline
from tercet.model.errors import StartupError
from tercet.model.protocol import WorkerConfig
from tercet.model.specs.gpu_support import require_gpu_kernels
from tercet.model.specs.kv_pool import CPU_STEP_TOKENS, GPU_LEAST_STEP_TOKENS, size_kv_pool
from tercet.model.specs.memory import Hardware, MemoryPlan, kv_layout, memory_planner, remedies
from tercet.model.specs.sharding import possible_ranks

_GIB = 2**30


@dataclass(frozen=True, slots=True)
class Fit:
    """Its fields are public, as the command's JSON. Sizes are bytes."""

    model: str
    fits: bool
    context: int  # the tokens that one sequence can have, or 0
    max_context: int  # the model's own limit
    device: str
    weights_bytes: int
    needed_bytes: int  # for the weights, working space and the least KV
    free_bytes: int
    is_estimate: bool
    would_help: tuple[str, ...]
    expert_layers_in_ram: int  # beside a GPU; `weights_bytes` leaves them out
    experts_in_ram_bytes: int


def judge_fit(outline: Outline, config: WorkerConfig, hardware: Hardware) -> Fit:
    spec, storage = outline.spec, outline.storage
    if hardware.gpus:
        require_gpu_kernels(spec)
    plan, context = _plan(outline, config, hardware)
    if not context:
        plan_for = memory_planner(spec, storage, config, hardware)
        helps = remedies(config, plan, plan_for, possible_ranks(spec), storage.is_quantized)
    elif context < spec.context_length:
        helps = _ways_to_more_context(outline, config, hardware, context)
    else:
        helps = iter(())
    return Fit(
        model=outline.name,
        fits=context > 0,
        context=context,
        max_context=spec.context_length,
        device="gpu" if plan.gpus else "cpu",
        weights_bytes=plan.weights,
        needed_bytes=plan.needed,
        free_bytes=plan.free,
        is_estimate=outline.is_estimate,
        would_help=tuple(helps),
        expert_layers_in_ram=plan.expert_layers_in_ram,
        experts_in_ram_bytes=plan.experts_in_ram,
    )


def _plan(outline: Outline, config: WorkerConfig, hardware: Hardware) -> tuple[MemoryPlan, int]:
    plan_for = memory_planner(outline.spec, outline.storage, config, hardware)
    plan = plan_for(config.device, config.quantize, config.tensor_parallel)
    if not plan.fits:
        return plan, 0
    pool = size_kv_pool(
        kv_layout(outline.spec, plan),
        plan.spare,
        plan.spare if plan.gpus else None,  # A GPU's memory has no other use.
        None,
        tokens_in_flight=2 * GPU_LEAST_STEP_TOKENS if plan.gpus else CPU_STEP_TOKENS,
    )
    return plan, pool.context_length


def _ways_to_more_context(
    outline: Outline, config: WorkerConfig, hardware: Hardware, context: int
) -> Iterator[str]:
    """A setting is suggested only once its own plan has been seen to give more."""
    changed = partial(replace, config)
    choices = {
        "--kv-dtype int8": changed(kv_dtype="int8"),
        "--quantize int4": changed(quantize="int4"),
    }
    if hardware.gpus:  # A longer context sends more experts to RAM.
        whole = outline.spec.context_length
        choices[f"--context-length {whole}"] = changed(context_length=whole)
        choices["--device cpu"] = changed(device="cpu")
    for flags, other in choices.items():
        try:
            _, longer = _plan(outline, other, hardware)
        except StartupError:  # as for int8 KV without the native kernels
            continue
        if longer > context:
            yield f"{flags}, for {longer:,} tokens"
    field = "gpu_memory" if hardware.gpus else "memory"
    size = -(-getattr(hardware, field) // _GIB)
    while _plan(outline, config, replace(hardware, **{field: size * _GIB}))[1] < (
        outline.spec.context_length
    ):
        size += max(1, size // 16)
    yield f"{size:,} GiB of {'GPU' if hardware.gpus else 'free'} memory, for all of it"
