"""Start a worker on a GPU that isn't there: `python -m tests.support.metered_card [CASE...]`.

The checkpoint has a published model's tensors, in a sparse file. The device is torch's meta device,
where tensors have sizes but no values, and every allocation is counted against the card's size. So
the memory plan, the loader, the profile run and the KV pool are the real ones. Left out are the
kernels, the arithmetic of quantizing, the CUDA context, and the fragmentation of torch's allocator.
"""

import json
import math
import sys
import tempfile
import weakref
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from tercet.model.compute.backends import platforms
from tercet.model.compute.backends.cuda import checked
from tercet.model.compute.backends.cuda.kernels import weights
from tercet.model.compute.backends.pages import Arena
from tercet.model.compute.backends.quantization.blocks import BlockRows
from tercet.model.compute.weights import view
from tercet.model.compute.worker import serve
from tercet.model.compute.worker.gpu.graphs import CAPTURE_SIZES, DecodeGraphs
from tercet.model.protocol import WorkerConfig
from tercet.model.specs.blocks import BLOCK_TYPES
from tercet.model.specs.families import qwen_vision, read_spec
from tercet.model.specs.families.mtp_heads import read_mtp_head
from tercet.model.specs.spec import tensors_in
from tercet.model.specs.tensors import Scope
from tests.support import real_shapes
from tests.support.simulated_device import install
from tests.support.tiny_text import write_text_side

GIB = 2**30
CASES = {  # a config, the free GPU memory and the free RAM
    "27b": (real_shapes.with_images(real_shapes.QWEN3_5_27B), 23 * GIB, 30 * GIB),
    "35b": (real_shapes.with_images(real_shapes.QWEN3_5_35B), 11 * GIB, 30 * GIB),
    "gpt-oss": (real_shapes.GPT_OSS_20B, 15 * GIB, 0),
}


class MeteredCard(TorchDispatchMode):
    """A `GpuDevice` that counts the meta tensors which are made while it is entered."""

    device, is_unified = torch.device("meta"), False

    def __init__(self, size):
        super().__init__()
        self.size, self.used, self.peak, self.ram = size, 0, 0, 0
        self._sizes = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if operator is torch.ops.aten.copy_.default and arguments[1].is_meta:
            return arguments[0]
        result = operator(*arguments, **keywords)
        for tensor in (result,) if torch.is_tensor(result) else tree_leaves(result):
            if torch.is_tensor(tensor) and tensor.is_meta and not operator.is_view:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        if (key := storage._cdata) not in self._sizes:
            size = -(-storage.nbytes() // 512) * 512  # as torch's allocator rounds it
            if self.used + size > self.size:
                raise torch.OutOfMemoryError("the card is full")
            self._sizes[key], self.used = size, self.used + size
            self.peak = max(self.peak, self.used)
            weakref.finalize(storage, self._free, key)

    def _free(self, key):
        self.used -= self._sizes.pop(key)

    def free_bytes(self):
        return self.size - self.used

    def peak_bytes(self, run):
        self.peak = before = self.used
        run()
        return self.peak - before

    def packed(self, name, size, pack):
        """In place of the CPU's store of weights, whose pages are then never touched."""
        self.ram += size
        return torch.empty(1, dtype=torch.uint8)


def whole_spec(config):
    """The spec, with any vision encoder."""
    spec = read_spec(config)
    return qwen_vision.with_encoder(spec, config, Scope()) if "vision_config" in config else spec


def write_sparse_checkpoint(folder, config):
    """In bfloat16, except for gpt-oss's experts."""
    write_text_side(folder)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {}
    spec = whole_spec(config)
    head = read_mtp_head(spec, config, {"mtp.fc.weight"})
    for tensor in tensors_in((spec, head and head.own_weights)):
        if "quantization_config" in config and len(tensor.stored_shape) == 3:
            experts, inputs, outputs = tensor.stored_shape
            tensors[f"{tensor.name}_blocks"] = "U8", (experts, outputs, inputs // 32, 16)
            tensors[f"{tensor.name}_scales"] = "U8", (experts, outputs, inputs // 32)
        else:
            tensors[tensor.name] = "BF16", tensor.stored_shape
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * (2 if dtype == "BF16" else 1)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def _empty_blocks(type, rows):
    size = BLOCK_TYPES[type].row_bytes(rows.shape[1])
    return BlockRows(type, rows.new_empty(len(rows), size, dtype=torch.uint8))


def start_worker(folder, card, ram, patch, **settings):
    """Returns the runner, which holds the card's memory, and the `WorkerInfo`."""
    install(card, patch.setattr, CAPTURE_SIZES)
    mapped = view.mapped
    patch.setattr(view, "mapped", lambda entry: _unread(mapped(entry)))
    patch.setattr(platforms, "available_memory", lambda: ram)
    patch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *arguments, **options: None)
    patch.setattr(checked.CheckedBackend, "_passes", lambda *_: True)
    patch.setattr(DecodeGraphs, "capture", lambda *_: {})
    patch.setattr(weights, "quantize_rows", _empty_blocks)
    patch.setattr(torch.Tensor, "cpu", lambda x: torch.zeros(x.shape, dtype=x.dtype))
    patch.setattr(Arena, "packed", card.packed)
    with card:
        return serve.start(WorkerConfig(str(folder), (), device="cuda", threads=1, **settings))


def _unread(tensor):
    """A stack of experts is copied on the host before its upload, so it is left without values."""
    if tensor.dtype != torch.uint8:
        return tensor
    with torch.utils._python_dispatch._disable_current_modes():
        return tensor.to("meta")


def main():
    for case in sys.argv[1:] or CASES:
        config, size, ram = CASES[case]
        with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
            write_sparse_checkpoint(Path(folder), config)
            card = MeteredCard(size)
            _, info = start_worker(Path(folder), card, ram, patch, quantize="int4")
        print(f"{case}: {info.context_length:,} tokens of context on {size / GIB:.0f} GiB")
        print(f"  {card.used / GIB:.2f} GiB of it in use, and {card.ram / GIB:.2f} GiB of RAM")
        print(*(f"  {note.text}" for note in info.notes), sep="\n", flush=True)


if __name__ == "__main__":
    main()
