"""Which kernels run the model, on which device, and in what precision."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch
from msgspec.structs import replace

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.checkpoint.quantized_copies import copy_prefix
from tercet.model.compute.backends.cpu import library
from tercet.model.compute.backends.cpu.backend import NativeBackend
from tercet.model.compute.backends.cpu.packed_cache import PackedCache
from tercet.model.compute.backends.cuda import device as cuda
from tercet.model.compute.backends.cuda.host_experts import HostExperts
from tercet.model.compute.backends.interface import QUANTIZED, Backend
from tercet.model.compute.backends.reference.backend import ReferenceBackend
from tercet.model.errors import StartupError
from tercet.model.machine import available_memory
from tercet.model.protocol import Device, Dtype, KvDtype, Note, Quantize
from tercet.model.specs.memory import Hardware
from tercet.model.specs.precision import Float, Precision, choose_precision

if TYPE_CHECKING:
    from tercet.model.compute.backends.cuda.platform import Gpu


class Platform(Protocol):
    """The device, kernels and precision that were chosen. Nothing is loaded until `open`."""

    precision: torch.dtype
    notes: tuple[Note, ...]

    def open(self, checkpoint: Checkpoint, threads: int, cache: Path | None) -> Backend[Any, Any]:
        """Also sets how many threads torch uses, in the whole process."""

    def loaded(self) -> tuple[Note, ...]:
        """Called once the network is built. Returns more notes."""


def choose_platform(
    stored: Float,
    quantize: Quantize,
    dtype: Dtype,
    device: Device = "auto",
    is_quantized: bool = False,
    kv_dtype: KvDtype = "auto",
    expert_layers_in_ram: int = 0,
) -> Platform:
    """`stored` and `is_quantized` describe the checkpoint, as for `choose_precision`."""
    if uses_gpu(device):
        from tercet.model.compute.backends.cuda.platform import Gpu  # which imports Triton

        gpu = Gpu(choose_precision("cuda", stored, quantize, dtype, kv_dtype=kv_dtype))
        if not expert_layers_in_ram:
            return gpu
        return GpuBesideCpu(
            gpu, Cpu(stored, quantize, dtype, is_quantized, "auto"), expert_layers_in_ram
        )
    platform = Cpu(stored, quantize, dtype, is_quantized, kv_dtype)
    if device == "auto" and cuda.why_unavailable() is None:
        unused = f"The GPU is not in use: {cuda.why_unsupported()}."
        platform.notes += (Note(unused, is_warning=True),)
    elif device == "auto" and sys.platform == "darwin":
        unused = "Tercet can't use a Mac's GPU; `tercet serve FILE.gguf --engine llama.cpp` can."
        platform.notes += (Note(unused, is_warning=True),)
    return platform


def uses_gpu(device: Device) -> bool:
    """Raises `StartupError` if one was asked for and can't be had."""
    if device == "cpu":
        return False
    obstacle = cuda.why_unavailable() or cuda.why_unsupported()
    if obstacle and device == "cuda":
        raise StartupError(f"--device cuda can't be used, because {obstacle}.")
    return obstacle is None


def detect_hardware(device: Device) -> Hardware:
    """Raises `StartupError` if a GPU was asked for and can't be had."""
    has_cpu_kernels = not isinstance(_best_instruction_set(), library.KernelsUnavailable)
    if not uses_gpu(device):
        return Hardware(available_memory(), has_cpu_kernels)
    gpus, gpu = torch.cuda.device_count(), cuda.CudaDevice()
    return Hardware(available_memory(), has_cpu_kernels, gpus, gpu.free_bytes(), gpu.is_unified)


def _best_instruction_set() -> str | library.KernelsUnavailable:
    try:
        best = library.runnable()[-1]
        library.load(best)
    except library.KernelsUnavailable as reason:
        return reason
    return best


class Cpu:
    def __init__(
        self, stored: Float, quantize: Quantize, dtype: Dtype, is_quantized: bool, kv_dtype: KvDtype
    ) -> None:
        self._store: PackedCache | None = None
        self._instruction_set: str | None = None
        if isinstance(best := _best_instruction_set(), library.KernelsUnavailable):
            kernels = Note(f"The slow path is in use: {best}.", is_warning=True)
        else:
            self._instruction_set = best
            kernels = Note(f"Native CPU kernels are in use ({library.INSTRUCTION_SETS[best]}).")
        precision = choose_precision(
            "cpu" if self._instruction_set else "reference",
            stored,
            quantize,
            dtype,
            is_quantized,
            kv_dtype,
        )
        self.precision: torch.dtype = getattr(torch, precision.weights)
        self._keeps_stored, self._has_int8_kv = precision.keeps_stored, precision.has_int8_kv
        self.notes: tuple[Note, ...] = (Note(_describe(precision, is_quantized)), kernels)

    def open(self, checkpoint: Checkpoint, threads: int, cache: Path | None) -> Backend[Any, Any]:
        if self._instruction_set is None:
            torch.set_num_threads(threads)
            name = "torch with stored weights" if self._keeps_stored else "torch"
            return ReferenceBackend(self.precision, name, keeps_stored=self._keeps_stored)
        torch.set_num_threads(1)  # Its threads spin after each operator, on the cores that we need.
        if cache is not None and self.precision in QUANTIZED and not self._keeps_stored:
            self._store = _open_cache(
                cache, checkpoint, self._instruction_set, self.precision, threads
            )
        return NativeBackend(
            self._instruction_set,
            self.precision,
            threads,
            self._store,
            self._keeps_stored,
            self._has_int8_kv,
        )

    def loaded(self) -> tuple[Note, ...]:
        return () if self._store is None or self._store.is_empty else (_update_cache(self._store),)


class GpuBesideCpu:
    """A GPU, with the experts of the first `layers` MoE layers in RAM."""

    def __init__(self, gpu: "Gpu", cpu: Cpu, layers: int) -> None:
        self.precision = gpu.precision
        self.notes = (
            *gpu.notes,
            *(replace(n, text=f"For experts in RAM: {n.text}") for n in cpu.notes),
        )
        self._gpu, self._cpu, self._layers = gpu, cpu, layers

    def open(self, checkpoint: Checkpoint, threads: int, cache: Path | None) -> Backend[Any, Any]:
        backend = self._gpu.open(checkpoint, threads, cache)
        backend.keep_in_ram(HostExperts(self._cpu.open(checkpoint, threads, cache), self._layers))
        return backend

    def loaded(self) -> tuple[Note, ...]:
        return (*self._gpu.loaded(), *self._cpu.loaded())


def _describe(precision: Precision, is_quantized: bool) -> str:
    if precision.keeps_stored:
        return "Weights have exactly the checkpoint's values."
    if is_quantized:
        return (
            f"Weights are {precision.weights}, except those that stay as the checkpoint has them."
        )
    if precision.weights in ("int4", "int8"):
        return (
            f"Weights are quantized to {precision.weights}; "
            "--quantize none keeps the checkpoint's precision."
        )
    return f"Weights are {precision.weights}, not quantized."


def _open_cache(
    cache: Path, checkpoint: Checkpoint, instruction_set: str, precision: torch.dtype, threads: int
) -> PackedCache:
    """The file's name omits the weights' and kernels' versions, so a new file replaces the old."""
    place = copy_prefix(checkpoint.path)
    version = f"{checkpoint.identity().hex()} {library.binary_digest(instruction_set)}"
    return PackedCache(
        cache / f"{place}-{_name(precision)}-{instruction_set}.packed", version, threads
    )


def _update_cache(store: PackedCache) -> Note:
    if not store.misses:
        return Note(f"Quantized weights are mapped from {store.file}.")
    try:
        store.save()
    except OSError as error:
        return Note(
            f"Quantized weights can't be kept in {store.file.parent} ({error.strerror}), so the "
            "next start will quantize them again; --cache-dir chooses another folder.",
            is_warning=True,
        )
    return Note(f"Quantized weights are kept for the next start in {store.file}.")


def _name(precision: torch.dtype) -> str:
    return str(precision).removeprefix("torch.")
