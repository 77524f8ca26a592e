"""The profile run, which measures the memory that the costliest steps need.

It runs dummy batches before the KV cache is sized, and the cache gets the memory that they leave.
They also compile every kernel that the self-tests have not, so that no request waits for a
compilation.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tercet.model.compute.backends.cuda.device import GpuDevice, handling_host_work
from tercet.model.compute.network import ForwardBatch, Network, SupportsMultimodal
from tercet.model.compute.sampling.sampler import Sampler
from tercet.model.compute.worker.gpu import sampling
from tercet.model.compute.worker.gpu.graphs import max_logical_blocks
from tercet.model.compute.worker.gpu.transfer import upload_batch
from tercet.model.protocol import SamplingParams

_MIN_STEP_TOKENS = 256


@dataclass(frozen=True, slots=True)
class MemoryNeeds:
    step_tokens: int  # the largest step that fits
    step_bytes: int  # the peak of the costliest eager step
    graph_bytes: int  # CUDA graphs have their own memory pool, which eager steps can't use


def profile_run(network: Network, gpu: GpuDevice, step_tokens: int, graph_rows: int) -> MemoryNeeds:
    """Measure steps of `step_tokens`, halving that until a step fits in memory.

    `graph_rows` is the batch size of the largest CUDA graph. The network is left with a KV cache of
    one block, so that the caller can measure the free memory.
    """
    while True:
        try:
            steps = _DummySteps(network, gpu, step_tokens)
            step_bytes = gpu.peak_bytes(steps.prefill)
            break
        except torch.OutOfMemoryError:
            if step_tokens <= _MIN_STEP_TOKENS:
                raise
        step_tokens //= 2
    free = gpu.free_bytes()
    logical_blocks = max_logical_blocks(network, free // network.block_bytes)
    depth = min(network.context_length, logical_blocks * network.block_size)
    # Only a reference kernel that replaced a Triton kernel can need over half the free memory here.
    # It gets no more than half, so that only long prompts fail and the server still starts.
    try:
        deep_bytes = min(gpu.peak_bytes(partial(steps.prefill_at_depth, depth)), free // 2)
    except torch.OutOfMemoryError:
        deep_bytes = free // 2
    graph_bytes = gpu.peak_bytes(partial(steps.decode, graph_rows, depth)) if graph_rows else 0
    network.allocate_kv(1, steps.slots)
    return MemoryNeeds(step_tokens, max(step_bytes, deep_bytes), graph_bytes)


class _DummySteps:
    """Dummy batches on a KV cache for one step's tokens. Longer contexts reuse its blocks."""

    def __init__(self, network: Network, gpu: GpuDevice, step_tokens: int) -> None:
        self.slots = 1 if network.state_bytes else 0
        self._network = network
        self._device = gpu.device
        self._tokens = tokens = min(step_tokens, network.context_length)
        self._logit_rows = sampling.logit_rows(step_tokens)
        self._blocks = -(-tokens // network.block_size) * len(network.kv_groups)
        network.allocate_kv(self._blocks, self.slots)

    def prefill(self) -> None:
        """The largest prefill with the costliest sampling, and an image tile if any are taken.

        Smaller prefills run too, to compile the kernels for their tile sizes.
        """
        network = self._network
        params = SamplingParams(seed=0, top_p=0.9, repetition_penalty=1.1)
        request = sampling.SampleRequest(
            Sampler(params, 0, network.vocab_size, [0]), alternatives=1
        )
        counts = {self._tokens, *(min(4**power, self._tokens) for power in range(6))}
        for count in sorted(counts, reverse=True):
            hidden = self._forward(self._chunk(0, count))[: self._logit_rows]
            sampling.sample_hidden(network, hidden, [request] * len(hidden), self._logit_rows)
        if isinstance(network, SupportsMultimodal):
            for _ in network.encode(network.largest_tile()):
                pass

    def prefill_at_depth(self, depth: int) -> None:
        """The largest prefill chunk, at the end of a context of `depth` tokens."""
        if depth > self._tokens:
            self._forward(self._chunk(depth - self._tokens, depth))

    def decode(self, rows: int, depth: int) -> None:
        """A decode step with the shapes of the largest CUDA graph."""
        arange = torch.arange(rows + 1, dtype=torch.int32)
        zeros, tables = torch.zeros_like(arange[1:]), self._block_table(depth).repeat(rows, 1)
        batch = ForwardBatch(
            zeros, zeros, arange, tables, arange[:-1], zeros if self.slots else None
        )
        self._forward(replace(batch, is_fixed=True))

    def _chunk(self, start: int, end: int) -> ForwardBatch:
        rows = torch.arange(end - start, dtype=torch.int32)
        starts = torch.tensor([0, len(rows)], dtype=torch.int32)
        tokens, states = rows % self._network.vocab_size, starts[:1] if self.slots else None
        return ForwardBatch(tokens, start + rows, starts, self._block_table(end), rows, states)

    def _block_table(self, depth: int) -> Tensor:
        """No two groups share a block, because the number of blocks is a multiple of theirs."""
        logical_blocks = max(1, -(-depth // self._network.block_size))
        width = logical_blocks * len(self._network.kv_groups)
        return torch.arange(width, dtype=torch.int32)[None] % self._blocks

    def _forward(self, batch: ForwardBatch) -> Tensor:
        with handling_host_work(lambda work: None):  # It is slow, and takes no GPU memory.
            hidden = self._network.forward(upload_batch(batch, self._device))
        assert hidden is not None
        return hidden
