"""What the worker needs of a GPU besides kernels: memory statistics and CUDA graphs.

`GpuDevice` is an interface so that tests can simulate a GPU. A ROCm build of torch offers the same
`torch.cuda` functions, so `CudaDevice` serves AMD's GPUs too.
"""

import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Protocol

import torch
from torch import distributed

from tercet.model.machine import available_memory

HostWork = Callable[[], None]
_handle_host_work: ContextVar[Callable[[HostWork], None]] = ContextVar("handle_host_work")


def run_on_host(work: HostWork) -> None:
    """For the part of a step that the CPU does, which may wait for the device.

    A graph can't hold it, so a capture makes one graph before it and another after it.
    """
    _handle_host_work.get(operator.call)(work)


@contextmanager
def handling_host_work(handle: Callable[[HostWork], None]) -> Iterator[None]:
    token = _handle_host_work.set(handle)
    try:
        yield
    finally:
        _handle_host_work.reset(token)


class Event(Protocol):
    """A point in the device's queue of work."""

    def query(self) -> bool:
        """Whether the device has reached it."""

    def synchronize(self) -> None: ...


class GpuDevice(Protocol):
    device: torch.device
    is_unified: bool  # Its memory is the host's, as on a DGX Spark or a Jetson.

    def free_bytes(self) -> int:
        """The memory that is free once torch's allocator has released its cache."""

    def peak_bytes(self, run: Callable[[], object]) -> int:
        """The most memory that `run` held at once, beyond what was held before it."""

    def warm_up(self, run: Callable[[], object]) -> None:
        """Call `run` under the conditions of a graph capture, but without capturing.

        Raises `RuntimeError` if it synchronizes with the device, which a capture may not do.
        """

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Capture `run` as a graph, and return a function that replays it on the same addresses."""

    def record_event(self) -> Event:
        """The point after all that has been queued so far."""


class CudaDevice:
    """The process's current GPU, which `select` chooses."""

    def __init__(self) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        # An AMD APU is integrated too, but its driver reports the share that it may really use.
        is_integrated = torch.cuda.get_device_properties(self.device).is_integrated
        self.is_unified = bool(is_integrated) and torch.version.hip is None
        self._stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()
        # The memory pool is usable only for as long as one of its graphs is alive.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        if not self.is_unified:
            return free
        # The driver counts the page cache as used, and reading the weights has just filled that.
        # Device memory can't be swapped, so the system is left an eighth, from 1 GiB to 8.
        return max(0, available_memory() - min(max(total // 8, 1 << 30), 8 << 30))

    def peak_bytes(self, run: Callable[[], object]) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_reserved(self.device)
        run()
        return torch.cuda.max_memory_reserved(self.device) - before

    def warm_up(self, run: Callable[[], object]) -> None:
        # BLAS initializes itself once for each stream, and hipBLASLt aborts the process if that
        # happens during a capture. So the warm-up runs on the stream that will capture.
        torch.cuda.synchronize()
        with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(self._stream), handling_host_work(lambda work: None):
                run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        # NCCL's watchdog thread polls each all-reduce until it sees it finished, and on ROCm a poll
        # invalidates a capture.
        if (group := distributed.group.WORLD) is not None:
            group._wait_for_pending_works()
        pieces: list[Callable[[], None]] = []
        stream, capturing = torch.cuda.current_stream(), ExitStack()

        def begin_graph() -> None:
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            pieces.append(graph.replay)
            capturing.enter_context(
                torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
            )

        def cut(work: HostWork) -> None:
            capturing.close()
            pieces.append(work)
            begin_graph()

        def replay() -> None:
            for piece in pieces:
                piece()

        try:
            with capturing, handling_host_work(cut):
                begin_graph()
                run()
        finally:
            torch.cuda.set_stream(stream)  # A failed capture leaves torch on the capture's stream.
        return replay

    def record_event(self) -> Event:
        event: Event = torch.cuda.current_stream().record_event()
        return event


def select(index: int) -> None:
    """Use this GPU in this process. Without a call, it is the first that is visible."""
    torch.cuda.set_device(index)


def why_unavailable() -> str | None:
    """The reason why torch has no GPU, or None if it has one."""
    if torch.version.cuda is None and torch.version.hip is None:
        return f"this torch ({torch.__version__}) is built for CPUs: install a CUDA or ROCm build"
    if not torch.cuda.is_available():
        build = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        return f"torch sees no GPU: check CUDA_VISIBLE_DEVICES, and that the driver runs {build}"
    return None


def why_unsupported() -> str | None:
    """The reason why torch's GPU can't be used, or None if it can."""
    if find_spec("triton") is None:
        return "Triton is not installed: pip install triton"
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        return f"the {torch.cuda.get_device_name()} has no bfloat16"
    return None
