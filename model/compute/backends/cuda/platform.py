"""The choice of a GPU's kernels and precision."""

from pathlib import Path

import torch

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.compute.backends.cuda import device as cuda
from tercet.model.compute.backends.cuda.backend import TritonBackend
from tercet.model.compute.backends.cuda.checked import CheckedBackend
from tercet.model.compute.backends.cuda.kernels.properties import DeviceProperties
from tercet.model.compute.backends.cuda.tolerance import summary
from tercet.model.errors import StartupError
from tercet.model.protocol import Note
from tercet.model.specs.precision import GPU_BLOCKS, Precision


class Gpu:
    """A `Platform`, on the process's current device."""

    def __init__(self, precision: Precision) -> None:
        self.precision = torch.float32 if precision.weights == "float32" else torch.bfloat16
        self._formats = precision
        weights: str = precision.weights
        if weights in GPU_BLOCKS:
            weights += f" ({GPU_BLOCKS[weights]})"
        self.notes: tuple[Note, ...] = (
            Note(f"Weights are {weights}, except those that stay as the checkpoint has them."),
            Note(f"Triton kernels are in use on the {torch.cuda.get_device_name()}."),
        )
        self._warnings: list[str] = []

    def open(self, checkpoint: Checkpoint, threads: int, cache: Path | None) -> CheckedBackend:
        torch.set_num_threads(threads)
        device = cuda.CudaDevice().device
        try:
            device_properties = DeviceProperties.of(device)
        except Exception as error:
            raise StartupError(
                f"Triton can't reach the GPU ({summary(error)}). It needs a C compiler, Python's "
                "headers and a writable TRITON_CACHE_DIR; --device cpu does without."
            ) from None
        kernels = TritonBackend(
            self.precision,
            device,
            device_properties,
            self._formats.weights,
            self._formats.has_int8_kv,
        )
        return CheckedBackend(kernels, self._warnings.append)

    def loaded(self) -> tuple[Note, ...]:
        return tuple(Note(warning, is_warning=True) for warning in self._warnings)
