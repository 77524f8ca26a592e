"""A runner's steps on a GPU: one copy in for the batch, one for the sampler, and one copy out.

Nothing waits for the device until that last copy, so the host prepares grammars' masks and queues
the sampler while the layers are still running.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from model.compute.executor import Wanted
from model.compute.gpu import sampling
from model.compute.gpu.card import Card
from model.compute.gpu.graphs import SIZES, DecodeGraphs, NoGraphs
from model.compute.gpu.transfer import upload_batch
from model.compute.network import Batch, Network
from model.compute.parallel.rank import Rank
from model.compute.sampler import Drawn, Sampler
from model.compute.sequence import LiveSequence
from model.errors import StartupError
from model.protocol import Note, SamplingParams

STEP_TOKENS = 4096
_FEWEST_STEP_TOKENS = 256
_LOGIT_ROWS = 128  # held at a time: sorting them takes about 0.5 GB at a vocabulary of 150,000
_MARGIN = 1 << 30  # for graphs, for kernels' code, and for what long contexts add to a step


class GpuExecutor:
    max_plans_in_flight = 2

    def __init__(
        self,
        network: Network,
        card: Card,
        step_tokens: int = STEP_TOKENS,
        graph_sizes: tuple[int, ...] = SIZES,
        rank: Rank | None = None,  # the one that the network was built with
    ) -> None:
        self.max_step_tokens = step_tokens
        self.notes: tuple[Note, ...] = ()
        self._network = network
        self._card = card
        self._rank = rank or Rank()
        self._graph_sizes = graph_sizes
        self._graphs: DecodeGraphs | None = None

    def kv_memory(self, asked: int | None) -> int:
        """All that is free, but for what the largest step was seen to need."""
        with torch.inference_mode():
            working = self._working_bytes()
            self._network.allocate_kv(1, self._slots(1))
        spare = self._network.block_bytes + self._network.state_bytes
        room = self._card.free_bytes() - working - working // 4 - _MARGIN - spare
        if room <= 0:
            raise StartupError(
                "The weights leave no GPU memory for KV: free some, or use --tensor-parallel."
            )
        if asked is not None and asked > room:
            raise StartupError(
                f"Too little GPU memory for --kv-memory {asked / 2**30:.1f} GiB: the weights leave "
                f"{room / 2**30:.1f} GiB. Ask for less, or leave the setting out."
            )
        return room if asked is None else asked

    def allocate(self, num_blocks: int, num_states: int) -> None:
        self._network.allocate_kv(num_blocks + 1, num_states and num_states + 1)  # for padding
        graphs = DecodeGraphs(self._network, self._card, self._rank, num_blocks, num_states)
        try:
            with torch.inference_mode():
                wrong = graphs.record(self._graph_sizes)
        except NoGraphs as reason:
            self.notes = (reason.note,)
            return
        self._graphs = graphs
        most = max(self._graph_sizes, default=0)
        self.notes = (
            Note(f"Decode steps of up to {most} sequences are replayed as graphs."),
            *(
                Note(
                    f"The graph for {size} sequences {fault}, so those steps do without.",
                    is_warning=True,
                )
                for size, fault in wrong.items()
            ),
        )

    def forward(self, batch: Batch, abandoned: Callable[[], bool]) -> Tensor | None:
        """Never gives up: the next plan, made already, may build on this one's KV."""
        if self._graphs and (hidden := self._graphs.forward(batch)) is not None:
            return hidden
        return self._network.forward(upload_batch(batch, self._card.device))

    def decide(self, hidden: Tensor, wanted: Sequence[Wanted]) -> list[Tensor | Drawn]:
        if not wanted:
            hidden.new_zeros(1).cpu()  # Steps are sized by their time, so this one must be over.
            return []
        orders = [_order(*each) for each in wanted]
        rows = self._fulfil(hidden, [order or sampling.Order() for order in orders])
        return [
            sampling.read(row, order) if order else self._network.logits(hidden[i, None])[0].cpu()
            for i, (row, order) in enumerate(zip(rows, orders, strict=True))
        ]

    def _fulfil(self, hidden: Tensor, orders: Sequence[sampling.Order]) -> list[list[float]]:
        most = min(max(order.alternatives or 0 for order in orders), self._network.vocab_size)
        spans = [slice(first, first + _LOGIT_ROWS) for first in range(0, len(orders), _LOGIT_ROWS)]
        parts = [sampling.fulfil(self._network.logits(hidden[s]), orders[s], most) for s in spans]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).cpu().tolist()

    def _working_bytes(self) -> int:
        """Makes steps smaller for as long as one doesn't fit."""
        while True:
            tokens = min(self.max_step_tokens, self._network.context_length)
            try:
                return self._card.peak_bytes(partial(self._rehearse, tokens))
            except torch.OutOfMemoryError:
                if self.max_step_tokens <= _FEWEST_STEP_TOKENS:
                    raise
            self.max_step_tokens //= 2

    def _rehearse(self, tokens: int) -> None:
        """The largest step with the costliest sampling; and smaller ones, for their kernels."""
        network = self._network
        blocks = -(-tokens // network.block_size)
        network.allocate_kv(blocks, self._slots(1))
        table = torch.arange(blocks, dtype=torch.int32)[None]
        params = SamplingParams(seed=0, top_p=0.9, repetition_penalty=1.1)
        order = sampling.Order(Sampler(params, 0, network.vocab_size, [0]), alternatives=1)
        for count in sorted({tokens, *(min(4**power, tokens) for power in range(6))}, reverse=True):
            positions = torch.arange(count, dtype=torch.int32)
            starts = torch.tensor([0, count], dtype=torch.int32)
            states = starts[:1] if network.state_bytes else None
            batch = Batch(
                positions % network.vocab_size, positions, starts, table, positions, states
            )
            hidden = network.forward(upload_batch(batch, self._card.device))
            assert hidden is not None
            self._fulfil(hidden[:_LOGIT_ROWS], [order] * min(count, _LOGIT_ROWS))

    def _slots(self, count: int) -> int:
        return count if self._network.state_bytes else 0


def _order(sequence: LiveSequence, position: int) -> sampling.Order | None:
    """None leaves the row to the host, which waits for a grammar or reports its fault."""
    if sequence.scored_positions(position, position + 1):
        token = sequence.tokens[position + 1]
        return sampling.Order(token=token, alternatives=sequence.logprobs or 0)
    try:
        if not sequence.can_sample(timeout=0):
            return None
        allowed = sequence.guide.allowed() if sequence.guide else None
    except Exception:
        return None
    return sampling.Order(sequence.sampler, position + 1, allowed, alternatives=sequence.logprobs)
