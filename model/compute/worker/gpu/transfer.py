"""Asynchronous copies between the host and the device.

An upload packs many small arrays into one pinned buffer, and the tensors that come back are views
of its copy on the device.
"""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tercet.model.compute.network import ForwardBatch

_ALIGNMENT = 16  # Triton compiles another variant of a kernel for a less aligned pointer.


def upload(arrays: Mapping[str, NDArray[Any]], device: torch.device) -> dict[str, Tensor]:
    spans, size = {}, 0
    for name, values in arrays.items():
        spans[name] = slice(size, size + values.nbytes)
        size += values.nbytes + -values.nbytes % _ALIGNMENT
    # torch reuses pinned memory only once the copies from it have run.
    staged = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    host = staged.numpy()
    for name, values in arrays.items():
        host[spans[name]] = values.ravel().view(np.uint8)
    whole = staged.to(device, non_blocking=True)
    return {
        name: whole[spans[name]].view(getattr(torch, values.dtype.name)).view(values.shape)
        for name, values in arrays.items()
    }


def download(values: Tensor) -> Tensor:
    """A copy in host memory, which is valid once the device has done all that is queued now."""
    staged = torch.empty(values.shape, dtype=values.dtype, pin_memory=values.is_cuda)
    return staged.copy_(values, non_blocking=True)


def upload_batch(batch: ForwardBatch, device: torch.device) -> ForwardBatch:
    """The batch with its tensors on the device. `embedded` is there already."""
    values = {field.name: getattr(batch, field.name) for field in fields(batch)}
    arrays = {name: value.numpy() for name, value in values.items() if isinstance(value, Tensor)}
    moved: dict[str, Any] = upload(arrays, device)
    return replace(batch, **moved)
