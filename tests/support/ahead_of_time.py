"""Compile for GPUs that aren't there: `python -m tests.support.ahead_of_time TARGET...`.

Networks of real shapes take steps on torch's meta device, where tensors have no values, and each
launch is compiled and not run. So these are the variants that serving would ask for, and a tensor
that was left on the host is an error here too. Prints a line of JSON for each variant.
"""

import argparse
import itertools
import json
from dataclasses import replace

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tercet.model.compute.backends.cuda.backend import TritonBackend
from tercet.model.compute.backends.cuda.kernels.properties import DeviceProperties
from tercet.model.compute.backends.interface import AttentionMetadata, AttentionParams, Norm
from tercet.model.compute.backends.quantization.blocks import BlockRows
from tercet.model.compute.worker.gpu.transfer import upload_batch
from tercet.model.specs.blocks import BLOCK_TYPES
from tercet.model.specs.spec import Heads
from tests.support import real_shapes
from tests.support.blocks import InBlocks

META = torch.device("meta")
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), DeviceProperties(108, 163 << 10)),
    "sm_86": (GPUTarget("cuda", 86, 32), DeviceProperties(82, 99 << 10)),
    "sm_89": (GPUTarget("cuda", 89, 32), DeviceProperties(128, 99 << 10)),
    "sm_90": (GPUTarget("cuda", 90, 32), DeviceProperties(132, 227 << 10)),
    "sm_100": (GPUTarget("cuda", 100, 32), DeviceProperties(148, 227 << 10)),
    "sm_120": (GPUTarget("cuda", 120, 32), DeviceProperties(170, 99 << 10)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), DeviceProperties(304, 64 << 10)),
    "gfx950": (GPUTarget("hip", "gfx950", 64), DeviceProperties(256, 160 << 10)),
}
NETWORKS = {
    "dense": real_shapes.QWEN3_8B | {"num_hidden_layers": 1},
    "moe": real_shapes.QWEN3_CODER_30B | {"num_hidden_layers": 1},
    "hybrid": real_shapes.QWEN3_5_27B | {"num_hidden_layers": 2, "full_attention_interval": 2},
    "v4": real_shapes.V4_FLASH_LAYERS
    | {"num_hidden_layers": 1, "compress_ratios": [4, 0], "n_routed_experts": 32},
}
ATTENTIONS = {
    "latent": AttentionParams(0, Heads(128, 1, 576), latent=512),  # DeepSeek-V3
    "sinks": AttentionParams(0, Heads(64, 8, 64), 128, sinks=torch.zeros(64)),  # gpt-oss
    "everything": AttentionParams(0, Heads(128, 1, 576), 128, sinks=torch.zeros(128), latent=512),
    "wide": AttentionParams(0, Heads(16, 2, 256)),  # Qwen3-Next
    "widest": AttentionParams(
        0, Heads(16, 2, 512), value_norm=Norm(torch.ones(512), 1e-6)
    ),  # Gemma 4
}
QUANTIZED = {"hybrid": {"weights": "int4", "has_int8_kv": True}}
# Each sequence's first position and length. The later steps must compile nothing, though their pool
# is one of over 2 GiB, as in serving but not in the profile run.
FIRST_STEPS = [[(0, 1)], [(4000, 1)], [(4000, 100)], [(0, 1024)], [(0, 4096)]]
LATER_STEPS = [[(9000, 1)] * 16, [(2100, 7), (40, 1), (0, 33)], [(1, 1)], [(31000, 1000)]]


def network_stepper(config, backend):
    network = real_shapes.random_network(config, backend)

    def step(batch, blocks):
        network.allocate_kv(blocks, blocks // 100)
        reads_batch = config["model_type"] == "deepseek_v4"
        network.logits(network.forward(batch if reads_batch else upload_batch(batch, META)))
        if len(batch.tokens) == len(batch.block_tables):
            network.forward(upload_batch(replace(batch, is_fixed=True), META))

    return step


def attention_stepper(attention, backend):
    attend = backend.attention(attention)
    size = backend.kv_bytes(attention.heads, bool(attention.latent))

    def step(batch, blocks):
        pool = backend.reserve(blocks * size).view(blocks, 1, size)
        prepared = backend.prepare(AttentionMetadata(upload_batch(batch, META), None, pool))
        attend(torch.empty(len(batch.tokens), attention.inputs, device=META), prepared)

    return step


def blocks_stepper(type, backend):
    data = torch.empty(4096, BLOCK_TYPES[type].row_bytes(4096), dtype=torch.uint8, device=META)
    layer = backend.embedding(InBlocks(BlockRows(type, data)))

    def step(batch, blocks):
        layer.apply(layer.rows(batch.tokens.to(META)).to(backend.precision))

    return step


class Compiler:
    """Takes the place of Triton's driver, and of its launches."""

    def __init__(self):
        self.place = {}  # what is being compiled, for the report
        self._known = set()
        triton.runtime.driver.set_active(self)
        run = JITFunction.run

        def compile_only(function, *arguments, grid, warmup, **options):
            tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
            assert all(tensor.is_meta for tensor in tensors), f"{function} got a host's tensor"
            assert max(grid[1:], default=0) < 2**16, f"{function} has the grid {grid}"
            self._report(function, run(function, *arguments, grid=grid, warmup=True, **options))

        JITFunction.run = compile_only

    def get_current_device(self):
        return self.place["target"]

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return TARGETS[self.place["target"]][0]

    def _report(self, function, kernel):
        if kernel.hash not in self._known:
            self._known.add(kernel.hash)
            name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
            shared, (_, properties) = kernel.metadata.shared, TARGETS[self.place["target"]]
            facts = {"kernel": name, "shared": shared, "fits": shared <= properties.shared_bytes}
            print(json.dumps(self.place | facts | {"hash": kernel.hash}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    parser.add_argument("--cases", nargs="+", default=[*NETWORKS, *ATTENTIONS, *BLOCK_TYPES])
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    asked, compiler = parser.parse_args(), Compiler()
    for target, case in itertools.product(asked.targets, asked.cases):
        compiler.place = {"target": target, "case": case, "late": False}
        backend = TritonBackend(
            getattr(torch, asked.dtype), META, TARGETS[target][1], **QUANTIZED.get(case, {})
        )
        if case in NETWORKS:
            step = network_stepper(NETWORKS[case], backend)
        elif case in BLOCK_TYPES:
            step = blocks_stepper(case, backend)
        else:
            step = attention_stepper(ATTENTIONS[case], backend)
        for chunks in (*FIRST_STEPS, *LATER_STEPS):
            compiler.place["late"] = late = chunks in LATER_STEPS
            with torch.inference_mode():
                step(real_shapes.batch_of(chunks), blocks=100_000 if late else 200)


if __name__ == "__main__":
    main()
