"""The GPU under `make gpu-check`, and otherwise the CPU, with Triton's interpreter."""

import importlib.util
import os

import pytest
import torch

if importlib.util.find_spec("triton") is None:
    if os.environ.get("TERCET_CI"):
        pytest.fail("Triton is not installed")
    pytest.skip("Triton is not installed", allow_module_level=True)

from tercet.model.compute.backends.cuda.backend import TritonBackend
from tercet.model.compute.backends.cuda.device import CudaDevice
from tercet.model.compute.backends.cuda.kernels.properties import DeviceProperties
from tests.support.simulated_device import SimulatedDevice

REAL = bool(os.environ.get("TERCET_TEST_GPU"))


def open_gpu():
    return CudaDevice() if REAL else SimulatedDevice()


def triton_backend(precision, num_sms=2, **formats):
    """With fewer `num_sms`, a small step's attention has fewer KV splits."""
    device = open_gpu().device
    shared_bytes = DeviceProperties.of(device).shared_bytes if REAL else 227 << 10
    return TritonBackend(precision, device, DeviceProperties(num_sms, shared_bytes), **formats)


def assert_rows_close(actual, expected, precision):
    actual, expected = actual.cpu().float().flatten(1), expected.float().flatten(1)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)
    assert errors.max() < (2e-5 if precision == torch.float32 else 2e-2)
