"""The GPU's memory and graphs. ROCm answers to the same names in torch."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Protocol

import torch


class Card(Protocol):
    device: torch.device

    def free_bytes(self) -> int: ...

    def peak_bytes(self, run: Callable[[], object]) -> int:
        """How much more memory than before is held at the worst moment of `run`."""

    def forbid_waits(self, run: Callable[[], object]) -> None:
        """Raises `RuntimeError` if `run` waits for the device. That would spoil a recording."""

    def record(self, run: Callable[[], None]) -> Callable[[], None]:
        """A function that repeats the device's part of `run`, on the same addresses."""


class CudaCard:
    """The process's current device: see `select`."""

    def __init__(self) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # the pool is usable only while one lives

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def peak_bytes(self, run: Callable[[], object]) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_reserved(self.device)
        run()
        return torch.cuda.max_memory_reserved(self.device) - before

    def forbid_waits(self, run: Callable[[], object]) -> None:
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def record(self, run: Callable[[], None]) -> Callable[[], None]:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        stream = torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                run()
        finally:
            torch.cuda.set_stream(stream)  # After a failed capture, torch stays on that one's.
        return graph.replay


def select(index: int) -> None:
    """Use this GPU in this process. Without a call, it is the first that is visible."""
    torch.cuda.set_device(index)


def absence() -> str | None:
    """Why torch has no GPU, if it has none."""
    if torch.version.cuda is None and torch.version.hip is None:
        return f"this torch ({torch.__version__}) is built for CPUs: install a CUDA or ROCm build"
    if not torch.cuda.is_available():
        return "torch sees no GPU: check the driver, and CUDA_VISIBLE_DEVICES"
    return None


def unfitness() -> str | None:
    """Why the GPU that torch has can't be used, if it can't."""
    if find_spec("triton") is None:
        return "Triton is not installed: pip install triton"
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        return f"the {torch.cuda.get_device_name()} has no bfloat16"
    return None
