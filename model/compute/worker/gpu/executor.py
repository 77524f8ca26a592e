"""The `Executor` for a GPU, which sizes the KV cache and runs the model runner's steps.

A step makes two copies to the device, for the batch and for the sampler's inputs, and one copy
back. Nothing here waits for the device until that copy is read. The sampled tokens also stay on the
device, where they replace the placeholders of a step that is launched before then.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tercet.model.compute.backends.cuda.device import GpuDevice
from tercet.model.compute.distributed import Rank
from tercet.model.compute.network import ForwardBatch, Network
from tercet.model.compute.sampling.sampler import SampledRow
from tercet.model.compute.worker.executor import Decisions, Wanted
from tercet.model.compute.worker.gpu import sampling
from tercet.model.compute.worker.gpu.graphs import CAPTURE_SIZES, CaptureError, DecodeGraphs
from tercet.model.compute.worker.gpu.profile_run import profile_run
from tercet.model.compute.worker.gpu.static_batch import Shape
from tercet.model.compute.worker.gpu.transfer import download, upload_batch
from tercet.model.compute.worker.sequence import WorkerSequence
from tercet.model.errors import StartupError
from tercet.model.protocol import Note
from tercet.model.specs.kv_pool import GPU_LEAST_STEP_TOKENS, kv_memory_for

STEP_TOKENS = 4096
# The margin is for the driver's kernels and graphs, the encoder cache, and torch's fragmentation.
_MARGIN_PER_STEP_TOKEN, _LEAST_MARGIN = 256 << 10, 384 << 20
_NEARLY = 0.97  # A step is not shrunk for the last 3% of KV.


class GpuExecutor:
    max_steps_in_flight = 2

    def __init__(
        self,
        network: Network,
        gpu: GpuDevice,
        step_tokens: int = STEP_TOKENS,
        graph_sizes: tuple[int, ...] = CAPTURE_SIZES,
        rank: Rank | None = None,  # the one that the network was built with
        context_length: int | None = None,  # that the operator asked for
        draft_shapes: tuple[Shape, ...] = (),  # Without any, no draft tokens are verified.
    ) -> None:
        self.max_step_tokens = step_tokens
        self.notes: tuple[Note, ...] = ()
        self._network = network
        self._gpu = gpu
        self._rank = rank or Rank()
        self._graph_sizes = graph_sizes
        self._context_length = context_length or network.context_length
        self._draft_shapes = draft_shapes
        self._graphs: DecodeGraphs | None = None
        self._sampled: Tensor | None = None  # the last step's tokens, on the first rank
        self._last: tuple[ForwardBatch, Shape | None] | None = None  # what `commit` refers to

    def kv_memory(self, asked: int | None) -> int:
        """The bytes for KV and state: the free memory, less what the profile run needed.

        Context comes before step size. While the whole context doesn't fit, steps are halved.
        """
        largest = self.max_step_tokens
        self.max_step_tokens, available = self._choose_step_tokens(asked)
        if self.max_step_tokens < largest:
            text = f"A step has up to {self.max_step_tokens:,} tokens, to leave more memory for KV."
            self.notes += (Note(text),)
        if available <= 0:
            raise StartupError(
                "The weights leave no GPU memory for KV: free some, or use --tensor-parallel."
            )
        if asked is not None and asked > available:
            raise StartupError(
                f"Too little GPU memory for --kv-memory {asked / 2**30:.1f} GiB: the weights leave "
                f"{available / 2**30:.1f} GiB. Ask for less, or leave the setting out."
            )
        return available if asked is None else asked

    def _choose_step_tokens(self, asked: int | None) -> tuple[int, int]:
        """The size of the largest step, and the memory that it leaves."""
        network, tokens, rooms = self._network, self.max_step_tokens, {}
        padding = network.block_bytes + network.state_bytes
        while True:
            graph_rows = max(self._graph_sizes_for(tokens), default=0)
            with torch.inference_mode():
                needs = profile_run(network, self._gpu, tokens, graph_rows)
            tokens = needs.step_tokens
            # The extra quarter is a safety margin over the measured peak.
            working = needs.step_bytes + needs.step_bytes // 4 + needs.graph_bytes
            margin = max(tokens * _MARGIN_PER_STEP_TOKEN, _LEAST_MARGIN)
            rooms[tokens] = room = self._gpu.free_bytes() - working - margin - padding
            in_flight = tokens * self.max_steps_in_flight
            if room >= (asked or kv_memory_for(network, self._context_length, in_flight)):
                return tokens, room
            if tokens <= GPU_LEAST_STEP_TOKENS:
                break
            tokens //= 2
        # Where the operator has asked for a size, every byte of it counts.
        is_asked = asked or self._context_length < network.context_length
        enough = room if is_asked else min(room, _NEARLY * room)  # `room` may be negative.
        return next((tokens, room) for tokens, room in rooms.items() if room >= enough)

    def _graph_sizes_for(self, step_tokens: int) -> tuple[int, ...]:
        return tuple(size for size in self._graph_sizes if size <= max(step_tokens // 8, 64))

    def allocate(self, num_blocks: int, num_states: int) -> None:
        """Allocate the KV cache, and capture the decode graphs."""
        # The rows that pad a graph's batch get a block of their own, and a state slot if needed.
        self._network.allocate_kv(num_blocks + 1, num_states + 1 if num_states else 0)
        self._graphs = DecodeGraphs(self._network, self._gpu, self._rank, num_blocks, num_states)
        sizes = self._graph_sizes_for(self.max_step_tokens)
        if num_states:  # No more sequences than that can run, so one graph as large is enough.
            sizes = sizes[: bisect_left(sizes, num_states) + 1]
        text = f"Decode steps of up to {max(sizes, default=0)} sequences are replayed as graphs."
        try:
            self._capture([Shape(size, size) for size in sizes], text)
        except CaptureError as reason:
            self.notes += (Note(f"Decode is slower, as {reason}.", is_warning=True),)
        if self._draft_shapes:
            most = max(shape.sequences for shape in self._draft_shapes) - 1
            text = f"Draft tokens are verified in graphs, in steps of up to {most} sequences."
            try:
                self._capture(self._draft_shapes, text)
            except CaptureError as reason:
                self.notes += (Note(f"No draft tokens are verified, as with them {reason}."),)

    def _capture(self, shapes: Sequence[Shape], success: str) -> None:
        assert self._graphs is not None
        with torch.inference_mode():
            mismatches = self._graphs.capture(shapes)
        self.notes += (Note(success),)
        for shape, mismatch in mismatches.items():
            drafts = " with draft tokens" if shape.draft_tokens else ""
            name = f"The graph for {shape.sequences} sequences{drafts}"
            self.notes += (Note(f"{name} {mismatch}, so those steps do without.", is_warning=True),)

    def most_draft_tokens(self, sequences: int, tokens: int) -> int:
        """Only a graph verifies any, since a step of eager launches costs more than they save."""
        is_decode = tokens == sequences
        return self._graphs.most_draft_tokens(sequences) if self._graphs and is_decode else 0

    def forward(self, batch: ForwardBatch, abandoned: Callable[[], bool]) -> Tensor | None:
        """Ignores `abandoned`, because the next step is scheduled already and may need this KV."""
        assert self._graphs is not None
        shape = self._graphs.shape_for(batch)
        self._last = batch, shape
        fill = self._fill_placeholders if batch.tokens.numpy().min() < 0 else None
        if shape:
            return self._graphs.forward(shape, batch, fill)
        uploaded = upload_batch(_all_or_none_deferred(batch), self._gpu.device)
        if fill:
            fill(uploaded.tokens)
        return self._network.forward(uploaded)

    def _fill_placeholders(self, tokens: Tensor) -> None:
        """Only the first rank samples, so the others get its tokens by adding zeros to them."""
        if self._sampled is None:
            sampled = torch.zeros_like(tokens)
        else:
            sampled = self._sampled.index_select(0, (-1 - tokens).clamp_(min=0))
        tokens.copy_(torch.where(tokens < 0, self._rank.sum(sampled), tokens))

    def commit(self, counts: Sequence[int]) -> None:
        assert self._last is not None and self._graphs is not None
        batch, shape = self._last
        lengths = dict(enumerate(batch.query_starts.diff().tolist()))
        counts = list((lengths | dict(zip(batch.deferred, counts, strict=True))).values())
        if shape:
            self._graphs.commit(shape, _all_or_none_deferred(batch), counts)
        else:
            self._network.commit(counts)

    def to_host(self, hidden: Tensor) -> Tensor:
        return download(hidden)

    def decide(self, hidden: Tensor, wanted: Sequence[Wanted]) -> Decisions:
        requests = [_sample_request(*each) for each in wanted]
        on_device = {row for row, request in enumerate(requests) if request}
        at_once, results = sampling.logit_rows(self.max_step_tokens), None
        if on_device:
            every = [request or sampling.SampleRequest() for request in requests]
            results = sampling.sample_hidden(self._network, hidden, every, at_once)
            self._sampled, results = sampling.sampled_tokens(results), download(results)
        others = [row for row in range(len(requests)) if row not in on_device]
        logits = [
            download(self._network.logits(hidden[others[first : first + at_once]]))
            for first in range(0, len(others), at_once)
        ]
        event = self._gpu.record_event()

        def rows() -> Iterator[Tensor | SampledRow]:
            event.synchronize()  # even with no rows, as the scheduler sizes steps by their time
            packed = [] if results is None else results.tolist()
            for_host = (row for part in logits for row in part.unbind())
            for row, request in enumerate(requests):
                yield sampling.read_result(packed[row], request) if request else next(for_host)

        return Decisions(rows(), event.query, on_device)


def _all_or_none_deferred(batch: ForwardBatch) -> ForwardBatch:
    """As the delta net's kernels need it."""
    everyone = tuple(range(len(batch.block_tables)))
    return replace(batch, deferred=everyone) if batch.deferred else batch


def _sample_request(sequence: WorkerSequence, position: int) -> sampling.SampleRequest | None:
    """None leaves the row to the host, which waits for its grammar or reports its error."""
    if sequence.scored_positions(position, position + 1):
        token = sequence.tokens[position + 1]
        return sampling.SampleRequest(token=token, alternatives=sequence.logprobs or 0)
    if position >= len(sequence.tokens) and (sequence.matcher or sequence.sampler.has_penalties):
        return None  # Its mask or its penalties depend on draft tokens that are not yet accepted.
    try:
        if not sequence.can_sample(timeout=0):
            return None
        allowed = sequence.matcher.allowed() if sequence.matcher else None
    except Exception:
        return None
    return sampling.SampleRequest(
        sequence.sampler, position + 1, allowed, alternatives=sequence.logprobs
    )
