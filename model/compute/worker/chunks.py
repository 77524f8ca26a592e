"""A step's chunks in the worker: what each wants and has got, and how they become one batch."""

from array import array
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tercet.model.compute.network import ForwardBatch, int32_tensor
from tercet.model.compute.sampling.sampler import SampledRow
from tercet.model.compute.worker.pooling import Pooler
from tercet.model.compute.worker.sequence import WorkerSequence
from tercet.model.protocol import TokenLogprobs


@dataclass(eq=False, slots=True)
class ActiveChunk:
    """A `ScheduledChunk` that is being computed, and what it has given so far."""

    sequence: WorkerSequence
    start: int
    end: int
    scored: range  # the positions whose logits give prompt logprobs
    sample: bool
    lookahead: int
    # The positions before the sampled ones whose hidden states only a proposer wants.
    for_proposers: range = range(0)
    draft_tokens: list[int] = field(default_factory=list)  # for the positions from `end` on
    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    pooled: bytes | None = None

    @property
    def num_rows(self) -> int:
        return self.end - self.start + len(self.draft_tokens)

    @property
    def computed(self) -> int:
        """Where the sequence's caches end after the step: past its accepted draft tokens too."""
        return self.end + max(0, len(self.tokens) - 1)

    def wanted_positions(self) -> list[int]:
        """The positions whose logits `consume_logits` must be given, in this order.

        For a sequence that is pooled, those whose hidden states `consume_hidden` must be given.
        """
        if pooler := self.sequence.pooler:
            return list(pooler.wanted_positions(self.start, self.end))
        sampled = range(self.end - 1, self.end + len(self.draft_tokens)) if self.sample else ()
        return [*self.scored, *sampled]

    def consume_logits(self, position: int, logits: Tensor | SampledRow, timeout: float) -> None:
        if position in self.scored:
            self.prompt_logprobs.append(self.sequence.score_prompt(position, logits))
        elif not self._drafts_accepted(position):
            return
        elif self.sequence.can_sample(timeout):
            token, logprobs = self.sequence.sample(logits)
            self.tokens.append(token)
            if logprobs is not None:
                self.logprobs.append(logprobs)
        else:
            assert isinstance(logits, Tensor)
            self.sequence.pending_logits = logits.clone()

    def consume_hidden(self, pooler: Pooler, hidden: Tensor) -> None:
        if positions := pooler.wanted_positions(self.start, self.end):
            pooler.add(positions, hidden)
        if self.end == len(self.sequence.tokens):
            self.pooled = pooler.result()

    def _drafts_accepted(self, position: int) -> bool:
        """Whether each draft token up to this position was the token that was then sampled."""
        count = position + 1 - self.end
        return self.tokens == self.draft_tokens[:count]


def pack_batch(chunks: list[ActiveChunk], with_states: bool) -> ForwardBatch:
    tokens, positions, wanted, query_starts = array("i"), array("i"), array("i"), array("i", [0])
    most_blocks = max(len(chunk.sequence.block_table) for chunk in chunks)
    block_tables = np.zeros((len(chunks), most_blocks), np.int32)
    embedded: list[tuple[int, Tensor]] = []
    second_texts: list[slice] = []
    for row, chunk in enumerate(chunks):
        offset = len(tokens) - chunk.start
        for position, rows in chunk.sequence.multimodal_inputs.embedded(chunk.start, chunk.end):
            embedded.append((offset + position, rows))
        wanted.extend([offset + at for at in (*chunk.for_proposers, *chunk.wanted_positions())])
        tokens.extend(chunk.sequence.tokens[chunk.start : chunk.end])
        if chunk.end > len(chunk.sequence.tokens):
            assert chunk.sequence.placeholder is not None
            tokens.append(chunk.sequence.placeholder)
        tokens.extend(chunk.draft_tokens)
        positions.extend(range(chunk.start, chunk.end + len(chunk.draft_tokens)))
        query_starts.append(len(tokens))
        if (pooler := chunk.sequence.pooler) and pooler.second_text_start is not None:
            second_texts.append(slice(offset + pooler.second_text_start, len(tokens)))
        block_tables[row, : len(chunk.sequence.block_table)] = chunk.sequence.block_table
    return ForwardBatch(
        tokens=int32_tensor(tokens),
        positions=int32_tensor(positions),
        query_starts=int32_tensor(query_starts),
        block_tables=torch.from_numpy(block_tables),
        wanted=int32_tensor(wanted),
        states=int32_tensor([c.sequence.state for c in chunks]) if with_states else None,
        deferred=tuple(n for n, c in enumerate(chunks) if c.draft_tokens) if with_states else (),
        embedded=tuple(embedded),
        token_types=_token_types(len(tokens), second_texts) if second_texts else None,
        rope_positions=_mrope_positions(chunks),
    )


def split_by_chunk(chunks: Collection[ActiveChunk], hidden: Tensor) -> dict[ActiveChunk, Tensor]:
    """Each chunk's part of the hidden states that `pack_batch` asked for."""
    counts = [len(chunk.for_proposers) + len(chunk.wanted_positions()) for chunk in chunks]
    return dict(zip(chunks, hidden.split_with_sizes(counts), strict=True))


def _mrope_positions(chunks: list[ActiveChunk]) -> Tensor | None:
    if not any(chunk.sequence.mrope.images for chunk in chunks):
        return None
    parts = [c.sequence.mrope.between(c.start, c.start + c.num_rows) for c in chunks]
    return torch.from_numpy(np.concatenate(parts, axis=1))


def _token_types(num_tokens: int, second_texts: list[slice]) -> Tensor:
    types = np.zeros(num_tokens, np.int32)
    for rows in second_texts:
        types[rows] = 1
    return torch.from_numpy(types)
