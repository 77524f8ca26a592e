"""A `GpuDevice` on the CPU, whose graphs are as strict as CUDA's.

A graph is the list of operators and kernel launches that a function made, with the very tensors
that they had. Replaying it runs none of the function's Python, and capturing a function that reads
a tensor's value on the host fails.
"""

import itertools
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from tercet.model.compute.backends.cuda import device as cuda
from tercet.model.compute.backends.cuda.kernels.properties import DeviceProperties
from tercet.model.compute.worker import shard
from tests.support.interpreter import patch_interpreter

SIMULATED_MACHINE = Path(__file__).with_name("simulated_machine")
_READS = {"tolist", "numpy", "item", "cpu", "__bool__", "__int__", "__index__", "__float__"}
_SHAPED_BY_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class _ForbidHostReads(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ in _READS:
            raise RuntimeError(f"{function.__name__} waits for the device")
        return function(*arguments, **(keywords or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        indices = tree_leaves(arguments[1:]) if operator is torch.ops.aten.index.Tensor else None
        by_number = indices and all(i is None or i.dtype != torch.bool for i in indices)
        if _SHAPED_BY_VALUES & set(operator.tags) and not by_number:
            raise RuntimeError(f"{operator} waits for the device")
        call = partial(operator, *arguments, **(keywords or {}))
        result = call()
        self.calls.append(partial(_repeat, call, tree_leaves(result)))
        return result


def _repeat(call, results):
    for old, new in zip(results, tree_leaves(call()), strict=True):
        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


class _Event:
    """The work is done already, but a worker that asks must wait a little, as on a GPU."""

    def __init__(self):
        self._queries = itertools.count()

    def query(self):
        return next(self._queries) >= 100

    def synchronize(self):
        pass


class SimulatedDevice:
    device, is_unified = torch.device("cpu"), False

    def __init__(self, free=2 << 30, peak=0):
        patch_interpreter()
        self.free, self.peak, self.replays = free, peak, 0

    def free_bytes(self):
        return self.free

    def peak_bytes(self, run):
        run()
        return self.peak

    def warm_up(self, run):
        SimulatedDevice.capture(self, run)

    def record_event(self):
        return _Event()

    def capture(self, run):
        recorder, launch = _Recorder(), InterpretedFunction.run

        def defer(*arguments, **keywords):
            recorder.calls.append(partial(launch, *arguments, **keywords))

        with (
            patch.object(InterpretedFunction, "run", defer),
            _ForbidHostReads(),
            recorder,
            cuda.handling_host_work(recorder.calls.append),
        ):
            run()

        def replay():
            self.replays += 1
            for call in recorder.calls:
                call()

        return replay


def install(gpu, setattr=setattr, graph_sizes=(1,)):
    """Make `gpu` this process's one GPU, for a worker that starts as it would on a real one."""
    setattr(cuda, "why_unavailable", lambda: None)
    setattr(cuda, "why_unsupported", lambda: None)
    setattr(cuda, "CudaDevice", lambda: gpu)
    setattr(torch.cuda, "device_count", lambda: 1)
    setattr(torch.cuda, "get_device_name", lambda: "simulated GPU")
    setattr(DeviceProperties, "of", lambda device: DeviceProperties(1, 99 << 10))
    for name in ("CAPTURE_SIZES", "_GRAPHS_WITH_EXPERTS_IN_RAM"):
        setattr(shard, name, graph_sizes)
    setattr(shard, "DRAFT_SHAPES", shard.DRAFT_SHAPES[:1])
