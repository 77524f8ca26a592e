"""Decode steps as CUDA graphs, which replace hundreds of kernel launches with one.

A graph replays its kernels on fixed addresses and shapes. So each step's batch is copied into
static buffers, and padded to the next batch size that has a graph. A padding row is an ordinary
sequence at position 0, with a KV block and a state slot that no real sequence uses, so networks
need no special case for it.

With tensor parallelism a graph contains all-reduces. All ranks must therefore agree on whether
there are graphs, and pad each step to the same size.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tercet.model.compute.backends.cuda.device import GpuDevice
from tercet.model.compute.backends.cuda.tolerance import Mismatch, require_close, summary
from tercet.model.compute.distributed import Rank
from tercet.model.compute.network import ForwardBatch, Network
from tercet.model.compute.worker.gpu.transfer import upload

CAPTURE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def max_logical_blocks(network: Network, num_blocks: int) -> int:
    """A bound on one sequence's length in blocks, if the KV cache has `num_blocks`.

    Only the groups with full attention hold a block for every logical block. A windowed group
    reuses its blocks, so if every group has a window, only the context length is a limit.
    """
    context_blocks = -(-network.context_length // network.block_size)
    full_groups = network.kv_groups.count(None)
    return min(context_blocks, num_blocks // full_groups) if full_groups else context_blocks


class CaptureError(Exception):
    """No graphs can be used. All ranks raise it together, with a message for the operator."""


class DecodeGraphs:
    """The graphs for each batch size, and their static input buffers.

    The network must have one more block than `num_blocks`, and one more state slot than
    `num_states` if it has any. Padding rows use those. All KV cache groups share the padding
    block, because the results of padding rows are discarded.
    """

    def __init__(
        self, network: Network, gpu: GpuDevice, rank: Rank, num_blocks: int, num_states: int
    ) -> None:
        self._network = network
        self._gpu = gpu
        self._rank = rank
        self._padding_block, self._padding_slot = num_blocks, num_states
        # By batch size. A graph's result is valid only until the next replay of any graph.
        self._graphs: dict[int, Callable[[], Tensor]] = {}
        rows, device = max(CAPTURE_SIZES), gpu.device
        width = max_logical_blocks(network, num_blocks) * len(network.kv_groups)
        # The rows are the tokens, the positions, the state slots and the positions for RoPE.
        self._vectors = torch.zeros(4, rows, dtype=torch.int32, device=device)
        self._block_tables = torch.zeros(rows, width, dtype=torch.int32, device=device)
        self._arange = torch.arange(rows + 1, dtype=torch.int32, device=device)

    def capture(self, sizes: tuple[int, ...]) -> dict[int, Mismatch]:
        """Capture and check a graph for each size. This overwrites KV and state.

        Raises `CaptureError` if any rank can't capture. Returns the sizes whose graphs gave wrong
        results. Those steps run eagerly, but are still padded, because other ranks' graphs expect
        all-reduces of the padded size.
        """
        mismatches = {}
        # The largest graph comes first, so that the smaller ones reuse its memory.
        for size in sorted(sizes, reverse=True):
            self._copy_inputs(size, self._dummy_batch(size, position=0, seed=0))
            self._graphs[size] = self._capture(size)
            try:
                self._check(size)
            except Mismatch as mismatch:
                self._graphs[size], mismatches[size] = partial(self._forward, size), mismatch
        return mismatches

    def forward(self, batch: ForwardBatch) -> Tensor | None:
        """Replay a graph for a batch in host memory, or return None if no graph fits the batch."""
        count, width = batch.block_tables.shape
        size = min((size for size in self._graphs if size >= count), default=None)
        decoding = np.array_equal(batch.query_starts.numpy(), np.arange(count + 1))
        if size is None or not decoding or batch.embedded or width > self._block_tables.shape[1]:
            return None
        wanted = self._copy_inputs(size, batch)
        hidden = self._graphs[size]()
        return hidden[:count] if len(wanted) == count else hidden.index_select(0, wanted)

    def _copy_inputs(self, size: int, batch: ForwardBatch) -> Tensor:
        """Pad the batch and copy it into the static buffers. Returns `batch.wanted` on the device.

        Columns past the batch's block tables keep stale entries, which no position reaches.
        """
        count, width = batch.block_tables.shape
        vectors = np.zeros((4, size), np.int32)
        vectors[2] = self._padding_slot
        # A graph computes only text, whose position is the same on all of M-RoPE's axes.
        rope = batch.positions if batch.rope_positions is None else batch.rope_positions[0]
        for vector, given in zip(
            vectors, (batch.tokens, batch.positions, batch.states, rope), strict=True
        ):
            vector[:count] = 0 if given is None else given.numpy()
        tables = np.full((size, width), self._padding_block, np.int32)
        tables[:count] = batch.block_tables.numpy()
        arrays = {"vectors": vectors, "tables": tables, "wanted": batch.wanted.numpy()}
        moved = upload(arrays, self._gpu.device)
        self._vectors[:, :size].copy_(moved["vectors"])
        self._block_tables[:size, :width].copy_(moved["tables"])
        return moved["wanted"]

    def _forward(self, size: int) -> Tensor:
        """An eager forward pass on the static buffers."""
        tokens, positions, slots, rope = self._vectors[:, :size]
        starts, wanted = self._arange[: size + 1], self._arange[:size]
        states = slots if self._padding_slot else None
        batch = ForwardBatch(tokens, positions, starts, self._block_tables[:size], wanted, states)
        hidden = self._network.forward(replace(batch, is_fixed=True, rope_positions=rope))
        assert hidden is not None
        return hidden

    def _capture(self, size: int) -> Callable[[], Tensor]:
        run = partial(self._forward, size)
        # The first pass may synchronize, to compile kernels, move constants or connect the ranks.
        run()
        # The warm-up skips all-reduces, or a rank that fails in it would leave the others waiting.
        message = "Decode is slower, as no graph can hold this model"
        with self._fail_on_all_ranks(message), self._rank.alone():
            self._gpu.warm_up(run)
        results: list[Tensor] = []
        with self._fail_on_all_ranks("Decode is slower, as capturing a graph failed"):
            replay = self._gpu.capture(lambda: results.append(run()))
        hidden = results[-1]

        def replayed() -> Tensor:
            replay()
            return hidden

        return replayed

    @contextmanager
    def _fail_on_all_ranks(self, message: str) -> Iterator[None]:
        """Raise `CaptureError` on every rank if the body raises `RuntimeError` on any.

        Reading the count of failures synchronizes, which also surfaces a fault of the device
        itself. That error is not caught, because no fallback could run after it.
        """
        cause = None
        try:
            yield
        except RuntimeError as error:
            cause = summary(error)
        if self._rank.sum(torch.tensor([float(bool(cause))], device=self._gpu.device)).item():
            raise CaptureError(f"{message} ({cause or 'on another rank'}).")

    def _check(self, size: int) -> None:
        """Compare the graph with eager execution, on inputs that it wasn't captured with.

        There are two steps, so that the second reads the KV that the first wrote.
        """
        results = []
        for run in (self._graphs[size], partial(self._forward, size)):
            for position in range(2):
                batch = self._dummy_batch(size, position, seed=1 + position)
                self._copy_inputs(size, batch)
                hidden = run()
            results.append(hidden[: len(batch.tokens)].clone())
        require_close(results[0], results[1], torch.bfloat16)

    def _dummy_batch(self, size: int, position: int, seed: int) -> ForwardBatch:
        """Up to `size` sequences, as many as can each have their own slot and blocks."""
        groups = len(self._network.kv_groups)
        count = min(size, self._padding_block // groups, self._padding_slot or size)
        random = torch.Generator().manual_seed(seed)
        tokens = torch.randint(self._network.vocab_size, (count,), generator=random).int()
        starts = torch.arange(count + 1, dtype=torch.int32)
        rows = starts[:-1]
        blocks = torch.arange(count * groups, dtype=torch.int32).view(count, groups)
        if seed:  # The check uses other blocks than the capture did.
            blocks = self._padding_block - 1 - blocks
        return ForwardBatch(tokens, torch.full_like(rows, position), starts, blocks, rows, rows)
