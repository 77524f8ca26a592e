"""`CudaDevice` on a model of `torch.cuda` that fails where CUDA, ROCm and NCCL are known to.

The model has the rules, and the tests say only what must come of using the device. So any sequence
of calls that keeps the rules passes.
"""

import gc
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from tercet.model.compute.backends.cuda.device import CudaDevice, run_on_host


class Stream:
    def __init__(self, device=None):
        self.has_blas = False
        self.queued = set()  # kernels that are known to run before this stream's next

    def wait_stream(self, other):
        self.queued |= other.queued


class Graph:
    def __init__(self, cuda):
        self.cuda, self.kernels, self.is_valid = cuda, [], True

    def capture_begin(self, pool=None, capture_error_mode="global"):
        cuda = self.cuda
        assert cuda.current is not cuda.default, "the default stream can't be captured"
        self.pool, self.mode, cuda.capturing = pool or object(), capture_error_mode, self
        if self.pool in cuda.pools:
            assert cuda.pools[self.pool], "a pool is gone once its last graph is"
        cuda.pools.setdefault(self.pool, weakref.WeakSet()).add(self)
        self.is_valid = not cuda.polled_all_reduces

    def capture_end(self):
        self.cuda.capturing = None
        if not self.is_valid:
            raise RuntimeError("the capture was invalidated")

    def replay(self):
        for name in self.kernels:
            self.cuda.launch(name)


class Cuda:
    def __init__(self):
        self.current = self.default = Stream()
        self.capturing, self.sync_mode, self.pools = None, "default", {}
        self.launched, self.unfinished, self.polled_all_reduces = [], set(), 0
        self.total, self.used, self.reserved, self.peak = 1000, 0, 0, 0
        self.is_integrated = 0

    # What a network does.

    def launch(self, name):
        if self.capturing:
            self.capturing.kernels.append(name)
            return
        assert self.unfinished <= self.current.queued, f"{name} races with another stream"
        self.current.queued.add(len(self.launched))
        self.unfinished.add(len(self.launched))
        self.launched.append(name)

    def matmul(self):
        assert self.current.has_blas or not self.capturing, "hipBLASLt aborts the process"
        self.current.has_blas = True
        self.launch("matmul")

    def read_value(self):
        if self.capturing:
            self.capturing.is_valid = False
        if self.capturing or self.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")

    def all_reduce(self):
        """NCCL's watchdog goes on polling it for a while, even after it has finished."""
        self.launch("all_reduce")
        self.polled_all_reduces += not self.capturing

    def call_from_another_thread(self):
        if self.capturing and self.capturing.mode == "global":
            self.capturing.is_valid = False

    def allocate(self, size):
        """A negative size frees memory, which torch's allocator then caches."""
        self.used += size
        self.reserved = max(self.reserved, self.used)
        self.peak = max(self.peak, self.reserved)

    # What torch offers.

    def synchronize(self, device=None):
        self.unfinished.clear()

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    @contextmanager
    def graph(self, cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        """As in torch, the stream is not restored if `capture_end` raises."""
        self.synchronize()
        before, self.current = self.current, stream or Stream()
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()
            self.current = before

    def functions(self):
        return {
            "CUDAGraph": lambda: Graph(self),
            "Stream": Stream,
            "current_device": lambda: 0,
            "current_stream": lambda device=None: self.current,
            "empty_cache": lambda: setattr(self, "reserved", self.used),
            "get_device_properties": lambda device: SimpleNamespace(
                is_integrated=self.is_integrated
            ),
            "graph": self.graph,
            "graph_pool_handle": object,
            "max_memory_reserved": lambda device=None: self.peak,
            "mem_get_info": lambda device=None: (self.total - self.reserved, self.total),
            "memory_reserved": lambda device=None: self.reserved,
            "reset_peak_memory_stats": lambda device=None: setattr(self, "peak", self.reserved),
            "set_stream": lambda stream: setattr(self, "current", stream),
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_mode", mode),
            "stream": self.stream,
            "synchronize": self.synchronize,
        }


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda()
    for name, function in cuda.functions().items():
        monkeypatch.setattr(torch.cuda, name, function)
    return cuda


def test_a_warmed_up_matmul_can_be_captured_and_replayed(cuda):
    gpu = CudaDevice()
    gpu.warm_up(cuda.matmul)
    replay = gpu.capture(cuda.matmul)
    cuda.launched.clear()
    replay()
    replay()
    assert cuda.launched == ["matmul", "matmul"]


def test_a_warm_up_races_with_neither_the_step_before_it_nor_the_one_after(cuda):
    gpu = CudaDevice()
    cuda.launch("before")
    gpu.warm_up(cuda.matmul)
    cuda.launch("after")
    assert cuda.launched == ["before", "matmul", "after"]


def test_a_warm_up_refuses_a_step_that_synchronizes_but_later_steps_may(cuda):
    with pytest.raises(RuntimeError, match="synchronizing"):
        CudaDevice().warm_up(cuda.read_value)
    cuda.read_value()
    assert cuda.current is cuda.default


def test_eager_steps_are_back_on_their_stream_after_a_failed_capture(cuda):
    with pytest.raises(RuntimeError, match="invalidated"):
        CudaDevice().capture(cuda.read_value)
    assert cuda.current is cuda.default


def test_an_all_reduce_can_be_captured_straight_after_an_eager_one(cuda, monkeypatch):
    assert hasattr(torch.distributed.ProcessGroup, "_wait_for_pending_works")  # It is private.
    world = SimpleNamespace(_wait_for_pending_works=lambda: setattr(cuda, "polled_all_reduces", 0))
    monkeypatch.setattr(torch.distributed, "group", SimpleNamespace(WORLD=world))
    cuda.all_reduce()
    CudaDevice().capture(cuda.all_reduce)()
    assert cuda.launched == ["all_reduce", "all_reduce"]


def test_other_threads_may_use_the_gpu_during_a_capture(cuda):
    def step():
        cuda.launch("norm")
        cuda.call_from_another_thread()

    CudaDevice().capture(step)()
    assert cuda.launched == ["norm"]


def test_graphs_share_one_pool_even_after_one_is_discarded(cuda):
    gpu = CudaDevice()
    gpu.capture(lambda: cuda.launch("discarded"))
    gc.collect()
    gpu.capture(lambda: cuda.launch("kept"))()
    assert (cuda.launched, len(cuda.pools)) == (["kept"], 1)


def test_the_hosts_work_runs_between_graphs_at_each_replay(cuda):
    def work():
        cuda.read_value()
        cuda.launched.append("host")

    def step():
        cuda.matmul()
        run_on_host(work)
        cuda.launch("after")

    gpu = CudaDevice()
    gpu.warm_up(step)
    replay = gpu.capture(step)
    cuda.launched.clear()
    replay()
    step()
    assert cuda.launched == ["matmul", "host", "after"] * 2


@pytest.mark.parametrize(("total", "available", "free"), [(128, 120, 112), (16, 9, 7), (4, 3, 2)])
def test_unified_memory_counts_the_page_cache_and_leaves_the_system_room(
    cuda, monkeypatch, total, available, free
):
    cuda.is_integrated, cuda.total, cuda.used = 1, total << 30, (total - 1) << 30
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(
        "tercet.model.compute.backends.cuda.device.available_memory", lambda: available << 30
    )
    assert CudaDevice().free_bytes() == free << 30


def test_memory_that_torch_has_only_cached_counts_as_free(cuda):
    cuda.allocate(700)
    cuda.allocate(-600)
    assert CudaDevice().free_bytes() == 900


def test_a_peak_counts_neither_the_weights_nor_earlier_steps(cuda):
    def step(size):
        cuda.allocate(size)
        cuda.allocate(-size)

    cuda.allocate(100)
    step(500)
    assert CudaDevice().peak_bytes(lambda: step(30)) == 30
