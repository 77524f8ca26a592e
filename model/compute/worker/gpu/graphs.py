"""Decode steps as CUDA graphs, which replace hundreds of kernel launches with one.

A graph replays its kernels on fixed addresses and shapes. So each step's batch is copied into
static buffers, and padded to the smallest shape that has a graph.

A step with draft tokens has shapes of its own. If the network has state, such a graph defers every
sequence's update, and a second graph commits the accepted tokens. The second reads the first's
temporary tensors, so no other graph may be replayed between the two.

With tensor parallelism a graph contains all-reduces. All ranks must therefore agree on whether
there are graphs, and pad each step to the same shape.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tercet.model.compute.backends.cuda.device import GpuDevice
from tercet.model.compute.backends.cuda.tolerance import Mismatch, require_close, summary
from tercet.model.compute.distributed import Rank
from tercet.model.compute.layers.deferred import DeferredUpdates
from tercet.model.compute.network import CommitsRows, ForwardBatch, Network
from tercet.model.compute.worker.gpu.static_batch import Shape, StaticBatch
from tercet.model.protocol import MOST_DRAFTING_SEQUENCES

CAPTURE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
# Each has one sequence more than it can serve, to pad with.
DRAFT_SHAPES = (
    *(Shape(tokens, 2) for tokens in (4, 8, 16)),
    Shape(16, 5),
    Shape(32, MOST_DRAFTING_SEQUENCES + 1),
)


def max_logical_blocks(network: Network, num_blocks: int) -> int:
    """A bound on one sequence's length in blocks, if the KV cache has `num_blocks`.

    Only the groups with full attention hold a block for every logical block. A windowed group
    reuses its blocks, so if every group has a window, only the context length is a limit.
    """
    context_blocks = -(-network.context_length // network.block_size)
    full_groups = network.kv_groups.count(None)
    return min(context_blocks, num_blocks // full_groups) if full_groups else context_blocks


class CaptureError(Exception):
    """No graph of these shapes can be used. All ranks raise it together, with the cause."""


@dataclass(frozen=True, slots=True)
class _Graph:
    forward: Callable[[], Tensor]  # Its result is valid only until the next replay of any graph.
    commit: Callable[[], None]


class DecodeGraphs:
    """A graph for each shape.

    The network must have one more block than `num_blocks`, and one more state slot than
    `num_states` if it has any. Padding uses those.
    """

    def __init__(
        self, network: Network, gpu: GpuDevice, rank: Rank, num_blocks: int, num_states: int
    ) -> None:
        self._network = network
        self._gpu = gpu
        self._rank = rank
        self._num_blocks, self._num_states = num_blocks, num_states
        self._graphs: dict[Shape, _Graph] = {}
        width = max_logical_blocks(network, num_blocks) * len(network.kv_groups)
        self._static = StaticBatch(width, num_blocks, num_states, gpu.device)

    def capture(self, shapes: Iterable[Shape]) -> dict[Shape, Mismatch]:
        """Capture and check a graph for each shape. This overwrites KV and state.

        Raises `CaptureError` if any rank can't capture. Returns the shapes whose graphs gave wrong
        results. Those steps run eagerly, but are still padded, because other ranks' graphs expect
        all-reduces of the padded size.
        """
        graphs, mismatches = {}, {}
        # The largest graph comes first, so that the smaller ones reuse its memory.
        for shape in sorted(shapes, reverse=True):
            eager = _Graph(partial(self._forward, shape), partial(self._commit, shape))
            self._static.fill(shape, self._dummy_batch(shape, position=0, seed=0))
            graphs[shape] = self._capture(eager, self._defers(shape))
            try:
                results = [self._check_result(shape, each) for each in (graphs[shape], eager)]
                require_close(results[0], results[1], torch.bfloat16)
            except Mismatch as mismatch:
                graphs[shape], mismatches[shape] = eager, mismatch
        self._graphs = dict(sorted((self._graphs | graphs).items()))
        return mismatches

    def most_draft_tokens(self, sequences: int) -> int:
        """How many a decode step of this many sequences can have, and still be a graph."""
        return max((s.draft_tokens for s in self._graphs if sequences < s.sequences), default=0)

    def shape_for(self, batch: ForwardBatch) -> Shape | None:
        """The smallest graph that holds this batch, if any does."""
        tokens, (sequences, width) = len(batch.tokens), batch.block_tables.shape
        if batch.embedded or width > self._static.width:
            return None
        # A short prompt has a shape that drafts might have, but needs its state stored at once.
        if tokens > sequences and self._num_states and not batch.deferred:
            return None
        return next((s for s in self._graphs if s.holds(sequences, tokens - sequences)), None)

    def forward(
        self, shape: Shape, batch: ForwardBatch, fill_placeholders: Callable[[Tensor], None] | None
    ) -> Tensor:
        """`batch` is in host memory. `fill_placeholders` is given its tokens on the device."""
        wanted = self._static.fill(shape, batch)
        if fill_placeholders:
            fill_placeholders(self._static.batch(shape).tokens)
        hidden, count = self._graphs[shape].forward(), len(batch.tokens)
        return hidden[:count] if len(wanted) == count else hidden.index_select(0, wanted)

    def commit(self, shape: Shape, batch: ForwardBatch, counts: Sequence[int]) -> None:
        """As `Network.commit`, after `forward` has been given this shape and batch."""
        self._static.fill(shape, *DeferredUpdates(batch).accepted(counts))
        self._graphs[shape].commit()

    def _defers(self, shape: Shape) -> bool:
        return bool(self._num_states and shape.draft_tokens)

    def _forward(self, shape: Shape) -> Tensor:
        """An eager forward pass on the static buffers."""
        deferred = tuple(range(shape.sequences)) if self._defers(shape) else ()
        hidden = self._network.forward(replace(self._static.batch(shape), deferred=deferred))
        assert hidden is not None
        return hidden

    def _commit(self, shape: Shape) -> None:
        if self._defers(shape):
            assert isinstance(self._network, CommitsRows)
            self._network.commit_rows(self._static.batch(shape), self._static.rows(shape))

    def _capture(self, eager: _Graph, defers: bool) -> _Graph:
        def run() -> None:
            eager.forward()
            eager.commit()

        # The first pass may synchronize, to compile kernels, move constants or connect the ranks.
        run()
        # The warm-up skips all-reduces, or a rank that fails in it would leave the others waiting.
        with self._fail_on_all_ranks("no graph can hold this model"), self._rank.alone():
            self._gpu.warm_up(run)
        results: list[Tensor] = []
        with self._fail_on_all_ranks("capturing a graph failed"):
            replay = self._gpu.capture(lambda: results.append(eager.forward()))
            commit = self._gpu.capture(eager.commit) if defers else eager.commit
        hidden = results[-1]

        def replayed() -> Tensor:
            replay()
            return hidden

        return _Graph(replayed, commit)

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
            raise CaptureError(f"{message} ({cause or 'on another rank'})")

    def _check_result(self, shape: Shape, graph: _Graph) -> Tensor:
        """Its result for inputs that it wasn't captured with.

        There are two steps, so that the second reads the KV and the state that the first wrote.
        """
        first, second = (self._dummy_batch(shape, position, 1 + position) for position in range(2))
        self._static.fill(shape, first)
        graph.forward()
        if first.deferred:
            self._static.fill(shape, *DeferredUpdates(first).accepted([1] * len(first.deferred)))
            graph.commit()
        self._static.fill(shape, second)
        return graph.forward()[: len(second.tokens)].clone()

    def _dummy_batch(self, shape: Shape, position: int, seed: int) -> ForwardBatch:
        """As many sequences as can each have a slot and blocks. The last has any draft tokens."""
        groups, most = len(self._network.kv_groups), shape.sequences - bool(shape.draft_tokens)
        count = min(most, self._num_blocks // groups, self._num_states or most)
        rows = torch.arange(count + shape.draft_tokens, dtype=torch.int32)
        random = torch.Generator().manual_seed(seed)
        tokens = torch.randint(self._network.vocab_size, rows.shape, generator=random).int()
        positions = position + (rows - (count - 1)).clamp(min=0)
        starts = torch.tensor([*range(count), len(rows)], dtype=torch.int32)
        blocks = torch.arange(count * groups, dtype=torch.int32).view(count, groups)
        if seed:  # The check uses other blocks than the capture did.
            blocks = self._num_blocks - 1 - blocks
        deferred = tuple(range(count)) if self._defers(shape) else ()
        return ForwardBatch(
            tokens, positions, starts, blocks, rows, rows[:count], deferred=deferred
        )
