"""The `Executor` for a GPU, which sizes the KV cache and runs the model runner's steps.

A step makes two copies to the device, for the batch and for the sampler's inputs, and one copy
back. The host waits only for that last copy, so it computes grammar masks and queues the sampler
while the layers are still running.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tercet.model.compute.backends.cuda.device import GpuDevice
from tercet.model.compute.distributed import Rank
from tercet.model.compute.network import ForwardBatch, Network
from tercet.model.compute.sampling.sampler import SampledRow
from tercet.model.compute.worker.executor import Wanted
from tercet.model.compute.worker.gpu import sampling
from tercet.model.compute.worker.gpu.graphs import CAPTURE_SIZES, CaptureError, DecodeGraphs
from tercet.model.compute.worker.gpu.profile_run import profile_run
from tercet.model.compute.worker.gpu.transfer import upload_batch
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
    ) -> None:
        self.max_step_tokens = step_tokens
        self.notes: tuple[Note, ...] = ()
        self._network = network
        self._gpu = gpu
        self._rank = rank or Rank()
        self._graph_sizes = graph_sizes
        self._context_length = context_length or network.context_length
        self._graphs: DecodeGraphs | None = None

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
        enough = room if is_asked else min(room, _NEARLY * room)
        return next((tokens, room) for tokens, room in rooms.items() if room >= enough)

    def _graph_sizes_for(self, step_tokens: int) -> tuple[int, ...]:
        return tuple(size for size in self._graph_sizes if size <= max(step_tokens // 8, 64))

    def allocate(self, num_blocks: int, num_states: int) -> None:
        """Allocate the KV cache, and capture the decode graphs."""
        # The rows that pad a graph's batch get a block of their own, and a state slot if needed.
        self._network.allocate_kv(num_blocks + 1, num_states + 1 if num_states else 0)
        graphs = DecodeGraphs(self._network, self._gpu, self._rank, num_blocks, num_states)
        sizes = self._graph_sizes_for(self.max_step_tokens)
        if num_states:  # No more sequences than that can run, so one graph as large is enough.
            sizes = sizes[: bisect_left(sizes, num_states) + 1]
        try:
            with torch.inference_mode():
                mismatches = graphs.capture(sizes)
        except CaptureError as reason:
            self.notes += (Note(str(reason), is_warning=True),)
            return
        self._graphs = graphs
        self.notes += (
            Note(
                f"Decode steps of up to {max(sizes, default=0)} sequences are replayed as graphs."
            ),
            *(
                Note(
                    f"The graph for {size} sequences {mismatch}, so those steps do without.",
                    is_warning=True,
                )
                for size, mismatch in mismatches.items()
            ),
        )

    def forward(self, batch: ForwardBatch, abandoned: Callable[[], bool]) -> Tensor | None:
        """Ignores `abandoned`, because the next step is scheduled already and may need this KV."""
        if self._graphs and (hidden := self._graphs.forward(batch)) is not None:
            return hidden
        return self._network.forward(upload_batch(batch, self._gpu.device))

    def commit(self, counts: Sequence[int]) -> None:
        self._network.commit(counts)

    def decide(self, hidden: Tensor, wanted: Sequence[Wanted]) -> list[Tensor | SampledRow]:
        if not wanted:
            # The scheduler sizes steps by how long they take, so wait for this one to finish.
            hidden.new_zeros(1).cpu()
            return []
        requests = [_sample_request(*each) for each in wanted]
        rows = sampling.sample_hidden(
            self._network,
            hidden,
            [each or sampling.SampleRequest() for each in requests],
            sampling.logit_rows(self.max_step_tokens),
        )
        return [
            sampling.read_result(row, request)
            if request
            else self._network.logits(hidden[i, None])[0].cpu()
            for i, (row, request) in enumerate(zip(rows, requests, strict=True))
        ]


def _sample_request(sequence: WorkerSequence, position: int) -> sampling.SampleRequest | None:
    """None leaves the row to the host, which waits for its grammar or reports its error."""
    if sequence.scored_positions(position, position + 1):
        token = sequence.tokens[position + 1]
        return sampling.SampleRequest(token=token, alternatives=sequence.logprobs or 0)
    try:
        if not sequence.can_sample(timeout=0):
            return None
        allowed = sequence.matcher.allowed() if sequence.matcher else None
    except Exception:
        return None
    return sampling.SampleRequest(
        sequence.sampler, position + 1, allowed, alternatives=sequence.logprobs
    )
