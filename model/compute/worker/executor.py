"""How the runner's batches reach the network.

`HostExecutor` calls it directly, for a CPU; `gpu/` and `parallel/` have the other executors. An
executor also says how large a step may be, and how many steps may be in flight.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tercet.model.compute.network import ForwardBatch, Network
from tercet.model.compute.sampling.sampler import SampledRow
from tercet.model.compute.worker.sequence import WorkerSequence
from tercet.model.protocol import Note
from tercet.model.specs.kv_pool import CPU_STEP_TOKENS

_LOGIT_ROWS = 64  # held at a time: 39 MB at a vocabulary of 150,000

Wanted = tuple[WorkerSequence, int]  # a position whose logits are needed


def placeholder(row: int) -> int:
    """Stands in a batch for the token of this row of the last `Decisions`."""
    return -1 - row


@dataclass(frozen=True, slots=True)
class Decisions:
    # For each row, its logits in the host's memory, or the token that was sampled on the device.
    rows: Iterable[Tensor | SampledRow] = ()
    is_ready: Callable[[], bool] = lambda: True  # Until it is, reading `rows` waits for the device.
    on_device: Container[int] = ()  # the rows that can have a `placeholder`


class Executor(Protocol):
    max_step_tokens: int
    max_steps_in_flight: int
    notes: tuple[Note, ...]  # once `allocate` has run

    def kv_memory(self, asked: int | None) -> int | None:
        """The bytes that KV and state get. None leaves that to `size_kv_pool`."""

    def allocate(self, num_blocks: int, num_states: int) -> None: ...

    def forward(self, batch: ForwardBatch, abandoned: Callable[[], bool]) -> Tensor | None:
        """As `Network.forward`, for a batch in the host's memory."""

    def decide(self, hidden: Tensor, wanted: Sequence[Wanted]) -> Decisions: ...

    def to_host(self, hidden: Tensor) -> Tensor:
        """It is valid once the rows of the next `decide` have been read."""

    def most_draft_tokens(self, sequences: int, tokens: int) -> int | None:
        """How many can be added to a step of this size, if there is a limit."""

    def commit(self, counts: Sequence[int]) -> None:
        """As `Network.commit`."""


class HostExecutor:
    max_step_tokens = CPU_STEP_TOKENS
    max_steps_in_flight = 1
    notes: tuple[Note, ...] = ()

    def __init__(self, network: Network) -> None:
        self._network = network

    def kv_memory(self, asked: int | None) -> int | None:
        return asked

    def allocate(self, num_blocks: int, num_states: int) -> None:
        self._network.allocate_kv(num_blocks, num_states)

    def forward(self, batch: ForwardBatch, abandoned: Callable[[], bool]) -> Tensor | None:
        return self._network.forward(batch, abandoned)

    def decide(self, hidden: Tensor, wanted: Sequence[Wanted]) -> Decisions:
        parts = (
            hidden[first : first + _LOGIT_ROWS] for first in range(0, len(hidden), _LOGIT_ROWS)
        )
        return Decisions(row for part in parts for row in self._network.logits(part).unbind())

    def to_host(self, hidden: Tensor) -> Tensor:
        return hidden

    def most_draft_tokens(self, sequences: int, tokens: int) -> None:
        return None

    def commit(self, counts: Sequence[int]) -> None:
        self._network.commit(counts)
