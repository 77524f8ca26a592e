"""Runs a network that drafts: a draft model, or a checkpoint's multi-token prediction (MTP) head.

The network has caches of its own, for a few sequences, which the scheduler knows nothing of. They
are filled only when a sequence is about to draft, so a network that doesn't pay costs no prefill.
A finished sequence's cache stays for a later one that continues it, as a conversation's next turn
does. Of a long sequence the network sees only the end, which can spoil drafts but never a reply.

A cache holds real tokens alone. Draft tokens are computed after them, and then overwritten.
"""

import itertools
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.model.compute.network import ForwardBatch, Network, int32_tensor
from tercet.model.compute.spec_decode.proposer import MAX_DRAFT_TOKENS, DraftSequence
from tercet.model.specs.drafts import DRAFT_SEQUENCES, draft_blocks, draft_context

# No step gives the network more real tokens than this, so that other streams are not held up.
MAX_CATCH_UP_TOKENS = 256
_HIDDEN_STATES = 256  # An MTP head starts from this many of the prompt's last positions.

# An MTP head's input, from tokens and from the hidden state of the position before each.
Combine = Callable[[Tensor, Tensor], Tensor]


class DraftToken(NamedTuple):
    token: int
    confidence: float  # its probability under the network that drafted it


@dataclass(eq=False, slots=True)
class _Cache:
    index: int  # of its slot of state, and of its run of blocks
    salt: str | None = None
    start: int = 0  # the position in the sequence that is position 0 for the network
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    draft: list[int] = field(default_factory=list)
    hidden: Tensor | None = None  # from which the draft's last token was drawn

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True, slots=True)
class _Chunk:
    sequence: DraftSequence
    position: int  # for the network
    tokens: Sequence[int]
    hidden: Tensor | None  # for an MTP head


class DraftRunner:
    """`vocab_size` is that of the model, which may pad its vocabulary otherwise.

    `upload` moves a batch to the network's device.
    """

    def __init__(
        self,
        network: Network,
        vocab_size: int,
        combine: Combine | None = None,
        upload: Callable[[ForwardBatch], ForwardBatch] = lambda batch: batch,
    ) -> None:
        self._upload = upload
        self.num_hidden_states = _HIDDEN_STATES if combine else 0
        self._network, self._vocab_size, self._combine = network, vocab_size, combine
        self._context = draft_context(network.context_length)
        blocks = draft_blocks(self._context, network.block_size, len(network.kv_groups))
        network.allocate_kv(DRAFT_SEQUENCES * blocks, DRAFT_SEQUENCES if network.state_bytes else 0)
        self._block_tables = int32_tensor(range(DRAFT_SEQUENCES * blocks)).view(-1, blocks)
        self._free = [_Cache(index) for index in range(DRAFT_SEQUENCES)]  # the oldest first
        self._held: dict[DraftSequence, _Cache] = {}

    def admit(self, sequence: DraftSequence) -> int | None:
        """How many real tokens the network must compute to draft for it, or None if it can't."""
        length, first = len(sequence.tokens), sequence.hidden.start + 1 if self._combine else 0
        if self._combine and not first <= sequence.hidden.end == length - 1:
            return None
        if sequence not in self._held:
            if not self._free:
                return None
            self._held[sequence] = self._take_cache(sequence)
        cache = self._held[sequence]
        room = self._context - MAX_DRAFT_TOKENS
        if not cache.tokens or cache.end < first or length - cache.start > room:
            # Starting half full leaves the cache a long time until it must start again.
            cache.start = max(first, 0 if length <= room * 3 // 4 else length - room // 2)
            del cache.tokens[:]
        return length - cache.end if length > cache.end else None

    def release(self, sequence: DraftSequence) -> None:
        if cache := self._held.pop(sequence, None):
            self._free.append(cache)

    def begin(self, sequences: Sequence[DraftSequence]) -> dict[DraftSequence, DraftToken]:
        """Compute admitted sequences' real tokens, and draft one for each that has caught up."""
        chunks, left = [], MAX_CATCH_UP_TOKENS
        for sequence in sorted(sequences, key=lambda s: len(s.tokens) - self._held[s].end):
            cache = self._held[sequence]
            if tokens := sequence.tokens[cache.end : cache.end + left]:
                before = cache.end - 1, cache.end - 1 + len(tokens)
                hidden = sequence.hidden.between(*before) if self._combine else None
                chunks.append(_Chunk(sequence, len(cache.tokens), tokens, hidden))
                cache.tokens += tokens
                cache.draft, left = [], left - len(tokens)
        return self._run(chunks, are_drafts=False)

    def extend(self, sequences: Sequence[DraftSequence]) -> dict[DraftSequence, DraftToken]:
        """Draft one more token for each of these, which all got one from the last call."""
        chunks = []
        for sequence in sequences:
            cache = self._held[sequence]
            # State never takes in a draft token, so each pass starts again from the first.
            skipped = 0 if self._network.state_bytes else len(cache.draft) - 1
            position = len(cache.tokens) + skipped
            chunks.append(_Chunk(sequence, position, cache.draft[skipped:], cache.hidden))
        return self._run(chunks, are_drafts=True)

    def _take_cache(self, sequence: DraftSequence) -> _Cache:
        shared = {cache: self._reusable_tokens(cache, sequence) for cache in self._free}
        cache = max(shared, key=shared.__getitem__)
        self._free.remove(cache)
        cache.salt = sequence.cache_salt
        del cache.tokens[shared[cache] :]
        return cache

    def _reusable_tokens(self, cache: _Cache, sequence: DraftSequence) -> int:
        if cache.salt != sequence.cache_salt:
            return 0
        own = np.array(sequence.tokens[cache.start : min(cache.end, len(sequence.tokens) - 1)])
        differences = np.flatnonzero(own != np.array(cache.tokens[: len(own)]))
        count = int(differences[0]) if len(differences) else len(own)
        # State can't be cut short. KV can, but another conversation may yet want most of it.
        least = len(cache.tokens) if self._network.state_bytes else len(cache.tokens) // 2
        return count if count >= least else 0

    def _run(self, chunks: list[_Chunk], *, are_drafts: bool) -> dict[DraftSequence, DraftToken]:
        caches = [self._held[chunk.sequence] for chunk in chunks]
        ends = list(itertools.accumulate(len(chunk.tokens) for chunk in chunks))
        ready = [n for n, chunk in enumerate(chunks) if caches[n].end == len(chunk.sequence.tokens)]
        tokens = int32_tensor([token for chunk in chunks for token in chunk.tokens])
        tokens.masked_fill_(tokens >= self._network.vocab_size, 0)  # which only pad the model's
        indices, has_state = int32_tensor([c.index for c in caches]), self._network.state_bytes > 0
        embedded: tuple[tuple[int, Tensor], ...] = ()
        if self._combine:
            previous = torch.cat([chunk.hidden for chunk in chunks if chunk.hidden is not None])
            embedded = ((0, self._combine(tokens, previous)),)
        batch = ForwardBatch(
            tokens,
            positions=int32_tensor([c.position + n for c in chunks for n in range(len(c.tokens))]),
            query_starts=int32_tensor([0, *ends]),
            block_tables=self._block_tables[indices],
            wanted=int32_tensor([ends[n] - 1 for n in ready]),
            states=indices if has_state else None,
            embedded=embedded,
            deferred=tuple(range(len(chunks))) if are_drafts and has_state else (),
        )
        hidden = self._network.forward(self._upload(batch))
        assert hidden is not None
        drafted = {}
        for row, logits in enumerate(self._network.logits(hidden).cpu() if ready else ()):
            sequence, cache = chunks[ready[row]].sequence, caches[ready[row]]
            if choice := self._draw(sequence, logits, cache.end + len(cache.draft)):
                drafted[sequence], cache.hidden = choice, hidden[row, None]
                cache.draft.append(choice.token)
        return drafted

    def _draw(self, sequence: DraftSequence, logits: Tensor, position: int) -> DraftToken | None:
        """The sequence's own sampler draws, with the random numbers that it will verify by.

        So at any temperature, a network that agrees with the model's probabilities is right.
        """
        row = np.full(self._vocab_size, -np.inf, np.float32)
        row[: len(logits)] = logits[: self._vocab_size].numpy()
        try:
            token = sequence.draw(row, position)
        except ValueError:  # The logits are not finite, which is no fault of the sequence's.
            return None
        return DraftToken(token, float(torch.from_numpy(row).softmax(0)[token]))
