"""What `benchmarks.gpu` measures, one case to a process.

Weights are random, and made on the device. Steps go through a runner and include sampling.
"""

# mypy: allow-untyped-calls

import gc
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch

from tercet.model.compute.backends.cpu import library
from tercet.model.compute.backends.cpu.backend import NativeBackend
from tercet.model.compute.backends.cuda.backend import TritonBackend
from tercet.model.compute.backends.cuda.checked import CheckedBackend
from tercet.model.compute.backends.cuda.device import CudaDevice, GpuDevice
from tercet.model.compute.backends.cuda.host_experts import HostExperts
from tercet.model.compute.backends.cuda.kernels.properties import DeviceProperties
from tercet.model.compute.backends.quantization import int4
from tercet.model.compute.worker.gpu.executor import STEP_TOKENS, GpuExecutor
from tercet.model.compute.worker.gpu.graphs import CAPTURE_SIZES, DRAFT_SHAPES
from tercet.model.compute.worker.overlap import OverlappedSteps
from tercet.model.compute.worker.runner import ModelRunner
from tercet.model.machine import usable_cores
from tercet.model.protocol import RunnerOutput, ScheduledChunk, SchedulerOutput
from tercet.model.specs.families import read_spec
from tercet.model.specs.kv_pool import size_kv_pool
from tercet.model.specs.memory import weight_bytes
from tercet.model.specs.precision import Precision, WeightFormat
from tercet.model.specs.spec import MoeSpec
from tercet.model.specs.stated_storage import StatedStorage
from tests.support import real_shapes
from tests.support.deepseek_v4 import TINY
from tests.support.gpus import REAL
from tests.support.simulated_device import SimulatedDevice
from tests.support.steps import Driver, admission

Config = dict[str, Any]

_TOY_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 2, "num_experts_per_tok": 2}
_TOY_EXPERTS |= {"moe_intermediate_size": 32}
_TOY_HYBRID = {"model_type": "qwen3_5_text", "num_hidden_layers": 2, "full_attention_interval": 2}
_TOY_HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_TOY_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_TOY_V4 = {"num_hidden_layers": 1, "compress_ratios": [4, 0], "max_position_embeddings": 256}


@dataclass(frozen=True, slots=True)
class _Scale:
    streams: int = 64
    prompt: int = 128
    reply: int = 128
    depth: int = 32_000
    rounds: int = 3
    step_tokens: int = STEP_TOKENS
    graphs: tuple[int, ...] = CAPTURE_SIZES
    copied_bytes: int = 1 << 31


class _Served:
    """A network behind a runner, set up as the worker does it."""

    def __init__(
        self, config: Config, backend: CheckedBackend, gpu: GpuDevice, scale: _Scale, tiny: bool
    ) -> None:
        self.network = network = real_shapes.random_network(config, backend)
        shapes = DRAFT_SHAPES[:1] if tiny else DRAFT_SHAPES  # They are captured, but not timed.
        self.executor = executor = GpuExecutor(
            network, gpu, scale.step_tokens, scale.graphs, draft_shapes=shapes
        )
        kv_memory = executor.kv_memory(1 << 20 if tiny else None)
        pool = size_kv_pool(network, kv_memory, kv_memory, None)
        self._runner = runner = ModelRunner(
            network, pool.num_blocks, _no_matcher, None, None, pool.num_states, executor
        )
        self._open = lambda: Driver(runner.run, network.block_size, pool.num_blocks)
        self._rounds = scale.rounds

    def seconds(self, streams: int, prompt: int, reply: int, **sampling: float) -> list[float]:
        """To every stream's first token, and from there to its last: medians of the rounds."""
        self._round(streams, prompt, 2, sampling)
        rounds = [self._round(streams, prompt, reply, sampling) for _ in range(self._rounds)]
        return [statistics.median(each) for each in zip(*rounds, strict=True)]

    def _round(
        self, streams: int, prompt: int, reply: int, sampling: dict[str, float]
    ) -> tuple[float, float]:
        driver, vocabulary = self._open(), range(self.network.vocab_size)
        prompts = [random.Random(n).choices(vocabulary, k=prompt) for n in range(streams)]
        began = time.perf_counter()
        driver.admit(*(admission(n, text, state=n, **sampling) for n, text in enumerate(prompts)))
        budget = self.executor.max_step_tokens
        while waiting := [n for n in range(streams) if len(driver.tokens[n]) == prompt]:
            some = waiting[: max(1, budget // prompt)]
            _step(driver, [driver.next_chunk(n, budget) for n in some])
        prefilled = time.perf_counter()
        outputs: list[RunnerOutput] = []
        # As in the server, each step is there before the last has ended.
        steps = OverlappedSteps(self._runner, outputs.append, lambda: True)
        for number in range(reply - 1):
            chunks = [driver.next_chunk(n) for n in range(streams)]
            steps.run(SchedulerOutput(0, number, [], [], [], chunks))
            for chunk in chunks:
                driver.computed[chunk.sequence] += 1
                driver.tokens[chunk.sequence].append(0)  # Only their number matters here.
        steps.run(SchedulerOutput(0, reply, [], [], [], []))
        if sum(len(each.tokens) for step in outputs for each in step.outputs) != streams * (
            reply - 1
        ):
            raise RuntimeError("a sequence failed, or memory ran out")
        return prefilled - began, time.perf_counter() - prefilled


class Bench:
    def __init__(self, tiny: bool) -> None:
        self.warnings: list[str] = []
        self._tiny = tiny
        self._scale = _Scale(2, 4, 3, 24, 1, 32, (2,), 1 << 20) if tiny else _Scale()
        self._open_gpu: Callable[[], GpuDevice] = SimulatedDevice if tiny else CudaDevice
        self._device = self._open_gpu().device
        self._bandwidth = self._measure_bandwidth()
        name = (
            "The interpreter, whose figures mean nothing" if tiny else torch.cuda.get_device_name()
        )
        print(f"{name}: a copy reads and writes {self._bandwidth / 1e9:,.0f} GB/s")

    def dense(self) -> None:
        config, scale = real_shapes.TOY if self._tiny else real_shapes.QWEN3_8B, self._scale
        served = self._serve("Dense 8B", config)
        self._one_stream(served, config, scale.prompt)
        print("  The target for that is 70%.")
        _, decode = served.seconds(1, scale.prompt, scale.reply, temperature=0.7, top_p=0.9)
        print(f"  the same with top_p: {(scale.reply - 1) / decode:,.1f} tokens/s")
        ours = sum(served.seconds(scale.streams, scale.prompt, scale.reply))
        del served
        gc.collect()  # Its KV has all of the device's memory.
        theirs, tokens = self._transformers_seconds(config), scale.streams * scale.reply
        print(
            f"  {scale.streams} streams, {scale.prompt} in and {scale.reply} out: "
            f"{tokens / ours:,.0f} tokens/s, transformers {tokens / theirs:,.0f}: "
            f"{theirs / ours:.2f}x (target: 5x)"
        )

    def int4(self) -> None:
        config = real_shapes.TOY if self._tiny else real_shapes.QWEN3_8B
        served = self._serve("Dense 8B in int4", config, "int4")
        self._one_stream(served, config, self._scale.prompt, "int4")

    def hybrid(self) -> None:
        config = real_shapes.TOY | _TOY_HYBRID if self._tiny else real_shapes.QWEN3_5_27B
        served = self._serve("Qwen3.5-27B in int4", config, "int4")
        self._one_stream(served, config, self._scale.depth, "int4")

    def offload(self) -> None:
        """Only a fifth of the layers, as making and quantizing the CPU's experts takes long."""
        config: Config = real_shapes.QWEN3_5_35B | {"num_hidden_layers": 8}
        if self._tiny:
            config = real_shapes.TOY | _TOY_EXPERTS | {"num_hidden_layers": 2}
        layers, depth = config["num_hidden_layers"], self._scale.step_tokens
        title = f"Qwen3.5-35B-A3B in int4, {layers} layers, half of their experts in RAM"
        self._time_one_stream(self._serve(title, config, "int4", layers // 2), depth)

    def mixture(self) -> None:
        config = real_shapes.TOY | _TOY_EXPERTS if self._tiny else real_shapes.QWEN3_CODER_30B
        self._one_stream(self._serve("Qwen3-Coder-30B-A3B", config), config, self._scale.depth)

    def v4(self) -> None:
        config, scale = TINY | _TOY_V4 if self._tiny else real_shapes.V4_FLASH_LAYERS, self._scale
        served = self._serve(f"DeepSeek-V4-Flash, {config['num_hidden_layers']} layers", config)
        self._time_one_stream(served, scale.depth)

    def _time_one_stream(self, served: _Served, depth: int) -> None:
        prefill, decode = served.seconds(1, depth, reply := self._scale.reply)
        print(
            f"  one stream at a depth of {depth:,}: prefill {depth / prefill:,.0f} "
            f"tokens/s, decode {1000 * decode / (reply - 1):.2f} ms a step"
        )

    def _serve(
        self, title: str, config: Config, weights: WeightFormat = "bfloat16", in_ram: int = 0
    ) -> _Served:
        began, gpu = time.perf_counter(), self._open_gpu()
        properties = (
            DeviceProperties(1, 227 << 10) if self._tiny else DeviceProperties.of(gpu.device)
        )
        kernels = TritonBackend(torch.bfloat16, gpu.device, properties, weights)
        backend = CheckedBackend(kernels, self.warnings.append)
        if in_ram:
            cpu = NativeBackend(library.runnable()[-1], int4.DTYPE, usable_cores())
            backend.keep_in_ram(HostExperts(cpu, in_ram))
        served = _Served(config, backend, gpu, self._scale, self._tiny)
        notes = served.executor.notes
        self.warnings += [note.text for note in notes if note.is_warning]
        print(
            f"{title}: ready in {time.perf_counter() - began:.0f} s.",
            *(note.text for note in notes),
        )
        return served

    def _one_stream(
        self, served: _Served, config: Config, depth: int, weights: WeightFormat = "bfloat16"
    ) -> None:
        reply, network = self._scale.reply, served.network
        prefill, decode = served.seconds(1, depth, reply)
        kv_bytes = (depth + reply / 2) * network.block_bytes / network.block_size
        rate = (reply - 1) / decode
        share = rate * (_weight_bytes_a_token(config, weights) + kv_bytes) / self._bandwidth
        print(
            f"  one stream at a depth of {depth:,}: prefill {depth / prefill:,.0f} tokens/s, "
            f"decode {rate:,.1f} tokens/s, which is {share:.0%} of bandwidth"
        )

    def _transformers_seconds(self, config: Config) -> float:
        from transformers import AutoConfig, AutoModelForCausalLM

        scale, factory = self._scale, AutoModelForCausalLM.from_config
        with self._device:
            model: Any = factory(AutoConfig.for_model(**config), dtype=torch.bfloat16)
            prompts = torch.randint(config["vocab_size"], (scale.streams, scale.prompt))

        def generate(count: int) -> None:
            options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
            output = model.eval().generate(prompts, attention_mask=prompts * 0 + 1, **options)
            assert output.shape == (scale.streams, scale.prompt + count)

        generate(2)
        return self._median_seconds(lambda: generate(scale.reply), scale.rounds)

    def _measure_bandwidth(self) -> float:
        size, copies = self._scale.copied_bytes, 10
        source = torch.rand(size // 4, device=self._device)
        target = source.clone()
        seconds = self._median_seconds(lambda: [target.copy_(source) for _ in range(copies)], 5)
        return 2 * size * copies / seconds

    def _median_seconds(self, run: Callable[[], object], rounds: int) -> float:
        def now() -> float:
            if self._device.type == "cuda":
                torch.cuda.synchronize()
            return time.perf_counter()

        seconds = []
        for _ in range(rounds):
            began = now()
            run()
            seconds.append(now() - began)
        return statistics.median(seconds)


def _weight_bytes_a_token(config: Config, weights: WeightFormat) -> int:
    """Of the weights that one token's step must read."""
    spec, total = read_spec(config), 0
    size = partial(
        weight_bytes, storage=StatedStorage(config), precision=Precision(weights, "cuda")
    )
    for layer in spec.layers:
        total += size(layer)
        if isinstance(moe := layer.feed_forward, MoeSpec):
            total -= (moe.router.num_experts - moe.router.top_k) * size(moe.experts.expert(0))
    return total + size(spec.head or spec.embedding)


def _step(driver: Driver, chunks: Sequence[ScheduledChunk]) -> None:
    for output in driver.step(*chunks):
        if output.error or output.lost:
            raise RuntimeError(f"a sequence failed: {output.error or 'memory ran out'}")


def _no_matcher(*arguments: object) -> NoReturn:
    raise AssertionError("no sequence here has a grammar")


if __name__ == "__main__":
    bench = Bench(tiny=not REAL)
    getattr(bench, sys.argv[1])()
    sys.exit("\n".join(bench.warnings) or None)  # Those are of failed self-tests and graphs.
