"""One process's part of the model: all of it, unless there are several ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.checkpoint.companions import plan_checkpoint
from tercet.model.checkpoint.lora.adapter import open_adapter
from tercet.model.compute.backends.cuda import device as cuda
from tercet.model.compute.backends.interface import OUT_OF_MEMORY
from tercet.model.compute.backends.platforms import detect_hardware, uses_gpu
from tercet.model.compute.distributed import Rank
from tercet.model.compute.models.loading import load_network
from tercet.model.compute.network import Network
from tercet.model.compute.worker.executor import Executor, HostExecutor
from tercet.model.compute.worker.gpu.executor import GpuExecutor
from tercet.model.compute.worker.gpu.graphs import CAPTURE_SIZES, DRAFT_SHAPES
from tercet.model.errors import StartupError
from tercet.model.machine import usable_cores
from tercet.model.protocol import Note, WorkerConfig
from tercet.model.specs.memory import MemoryPlan
from tercet.model.specs.spec import ExpertsSpec, ModelSpec, weights_in
from tercet.model.units import in_units

# With more sequences the CPU's experts take most of a step, and checking a graph would be slow.
_GRAPHS_WITH_EXPERTS_IN_RAM = CAPTURE_SIZES[:5]


@dataclass(frozen=True, slots=True)
class ModelShard:
    network: Network
    executor: Executor
    notes: tuple[Note, ...]  # on the precision and the kernels in use


@contextmanager
def refusals() -> Iterator[None]:
    """Running out of memory while loading is one more `StartupError`."""
    try:
        yield
    except OUT_OF_MEMORY:
        raise StartupError(
            "Memory ran out while loading: free some, or lower --kv-memory."
        ) from None


def join_process_group(config: WorkerConfig, rank: Rank, rendezvous: str) -> None:
    if on_gpu := uses_gpu(config.device):
        cuda.select(rank.index)
    rank.join(rendezvous, on_gpu)


def load_shard(config: WorkerConfig, rank: Rank) -> ModelShard:
    cache = Path(config.weights_dir) if config.weights_dir else None
    if cache and rank.size > 1:
        cache /= f"rank-{rank.index}-of-{rank.size}"
    notes: list[Note] = []
    checkpoint = Checkpoint.for_worker(config)
    adapter, in_ram = open_adapter(config, checkpoint.spec), 0
    if uses_gpu(config.device):
        # Each rank plans for the free memory of its own GPU.
        plan = plan_checkpoint(checkpoint, config, detect_hardware(config.device)).memory
        if in_ram := plan.expert_layers_in_ram:
            notes.append(_placement_note(checkpoint.spec, plan))
    network = load_network(
        checkpoint,
        quantize=config.quantize,
        dtype=config.dtype,
        kv_dtype=config.kv_dtype,
        threads=max(1, (config.threads or usable_cores()) // rank.size),
        cache=cache,
        device=config.device,
        expert_layers_in_ram=in_ram,
        rank=rank,
        adapter=adapter,
        report=notes.append,
    )
    if checkpoint.spec.text_encoder:  # It has no decode steps to capture, and no KV to size.
        return ModelShard(network, HostExecutor(network), tuple(notes))
    executor = open_executor(network, config, rank, in_ram > 0)
    return ModelShard(network, executor, tuple(notes))


def open_executor(
    network: Network, config: WorkerConfig, rank: Rank, has_experts_in_ram: bool
) -> Executor:
    if not uses_gpu(config.device):
        return HostExecutor(network)
    # All ranks need graphs of the same sizes, and each places its own experts.
    sizes = _GRAPHS_WITH_EXPERTS_IN_RAM if has_experts_in_ram and rank.size == 1 else CAPTURE_SIZES
    return GpuExecutor(
        network,
        cuda.CudaDevice(),
        graph_sizes=sizes,
        rank=rank,
        context_length=config.context_length,
        draft_shapes=DRAFT_SHAPES if config.speculate else (),
    )


def _placement_note(spec: ModelSpec, plan: MemoryPlan) -> Note:
    layers = sum(isinstance(part, ExpertsSpec) for part in weights_in(spec.layers))
    return Note(
        f"The experts of {plan.expert_layers_in_ram} of {layers} layers are in RAM "
        f"({in_units(plan.experts_in_ram)}) and run on the CPU. The other weights are on the GPU "
        f"({in_units(plan.weights)}); a lower --context-length puts more experts there."
    )
