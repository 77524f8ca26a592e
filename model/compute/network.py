"""What the runner needs of a network, whatever its architecture and its kernels."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from tercet.model.protocol import Tile


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    """The new tokens of several sequences, packed into one row. Every tensor is int32."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    query_starts: Tensor  # [sequences + 1]: where each sequence's tokens begin in the row
    block_tables: Tensor  # [sequences, most blocks], padded with zeros; groups take turns in a row
    wanted: Tensor  # [rows], ascending: the tokens whose hidden state the runner needs
    states: Tensor | None = None  # [sequences]: each one's slot, where the network has state
    # Images: from each of these tokens on, float32 [rows, hidden] stands for the embeddings.
    embedded: tuple[tuple[int, Tensor], ...] = ()
    # For a graph: each sequence has one token, and the host may read nothing but shapes.
    is_fixed: bool = False
    token_types: Tensor | None = None  # [tokens]: 1 in the second text of a pair, and else 0
    # What RoPE takes in place of `positions`: [3, tokens] for M-RoPE's axes, or [tokens] for all.
    rope_positions: Tensor | None = None
    # The sequences with draft tokens, by rising index. Their state waits for `Network.commit`.
    deferred: tuple[int, ...] = ()


def never() -> bool:
    return False


class Network(Protocol):
    vocab_size: int
    context_length: int  # the most that the checkpoint allows
    block_size: int  # tokens in a KV block
    block_bytes: int  # of one block, which holds the layers of one KV cache group
    kv_groups: tuple[int | None, ...]  # each group's sliding window, if it has one
    state_bytes: int  # of what a sequence keeps beside its blocks; 0 if the blocks are all
    numerics: str  # names each choice that changes results, such as the quantization

    def allocate_kv(self, num_blocks: int, num_states: int = 0) -> None:
        """Reserve the KV pool and the slots for state, without touching their pages."""

    def state(self, index: int) -> Tensor:
        """A writable view of one slot: contiguous uint8 [state_bytes]."""

    def block(self, index: int) -> Tensor:
        """A writable view of one KV block: contiguous uint8 [block_bytes].

        Its bytes mean the same to any network with the same weights and `numerics`.
        """

    def forward(self, batch: ForwardBatch, abandoned: Callable[[], bool] = never) -> Tensor | None:
        """Write the batch's KV, and return the wanted hidden states: [rows, hidden].

        Asks `abandoned` before each layer, and returns None as soon as it says so. The batch's
        own positions then hold no usable KV, and all others are as they were.

        State is moved on in place, and an abandoned pass spoils it. A sequence that starts at
        position 0 starts from nothing, whatever its slot holds.
        """

    def commit(self, counts: Sequence[int]) -> None:
        """Move each deferred sequence of the last pass on by this many of its tokens, at least 1.

        Until then, or if it is never called, their states are as they were before that pass.
        """

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to float32 [rows, vocab_size], which the caller may overwrite."""


@runtime_checkable
class CommitsRows(Protocol):
    """The extra interface of a network whose `commit` a CUDA graph can hold."""

    def commit_rows(self, accepted: ForwardBatch, places: Tensor) -> None:
        """As `Network.commit`, given the result of `DeferredUpdates.accepted`."""


EncoderRun = Generator[None, None, Tensor]


@runtime_checkable
class SupportsMultimodal(Protocol):
    """The extra interface of a network that takes images."""

    max_tile_tokens: int

    def takes(self, tile: Tile) -> bool:
        """Whether the tile has a size and a shape that the vision encoder can take."""

    def largest_tile(self) -> Tile:
        """A blank one, with which to measure the encoder's memory."""

    def encode(self, tile: Tile) -> EncoderRun:
        """Yields wherever it may be paused or dropped, and returns [tile.tokens, hidden]."""


def int32_tensor(values: Sequence[int]) -> Tensor:
    """For the fields of a `ForwardBatch`. numpy converts a sequence faster than torch does."""
    return torch.from_numpy(np.array(values, np.int32))
