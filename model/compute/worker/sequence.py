"""What the worker keeps of one sequence: its tokens, block table, sampler and grammar.

All of it can be rebuilt from a `NewSequence`, so a sequence goes on unchanged after a preemption
or on a new worker. The choices of one prompt are all built from one `SharedPrompt`.
"""

from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from torch import Tensor

from tercet.model.compute.kv_cache.loads import DiskLoads
from tercet.model.compute.sampling.sampler import MIN_TEMPERATURE, Row, SampledRow, Sampler, score
from tercet.model.compute.spec_decode.proposer import DraftSequence
from tercet.model.compute.worker.encoder_cache import MultimodalInputs
from tercet.model.compute.worker.mrope import MropePositions
from tercet.model.compute.worker.pooling import Pooler
from tercet.model.protocol import Constraint, ForkedSequence, NewSequence, TokenLogprobs


class Matcher(Protocol):
    """One sequence's grammar matcher: it masks the tokens that its constraint forbids."""

    def ready(self, timeout: float = 0.0) -> bool: ...

    def restrict(self, logits: Tensor) -> None: ...

    def allowed(self) -> bytes | None: ...

    def accept(self, token: int) -> None: ...


StartMatcher = Callable[[Constraint, Sequence[int]], Matcher]


class SharedPrompt:
    """All of a `NewSequence` that is the same for every choice of its prompt."""

    def __init__(self, new: NewSequence, vocab_size: int) -> None:
        prompt = new.tokens[: new.prompt_length]
        self.vocab_size = vocab_size
        self.tokens = _packed(prompt, vocab_size)
        self.sampler = Sampler(new.sampling, 0, vocab_size, prompt)  # is only ever forked
        self.constraint = new.constraint
        self.logprobs = new.logprobs
        self.cache_salt = new.cache_salt
        self.mrope = MropePositions(new.image_grids)


def as_fork(new: NewSequence) -> ForkedSequence:
    """The rest of a `NewSequence`."""
    generated = new.tokens[new.prompt_length :]
    return ForkedSequence(
        new.sequence, new.group, generated, new.choice, new.score_prompt, new.state, new.tiles
    )


def _packed(tokens: list[int], vocab_size: int) -> "array[int]":
    """As int32, so that a batch is built by copying memory, whatever the context's length."""
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
        raise ValueError("a token is outside the vocabulary")
    return array("i", tokens)


class WorkerSequence:
    def __init__(
        self,
        prompt: SharedPrompt,
        new: ForkedSequence,
        start_matcher: StartMatcher,
        pooler: Pooler | None = None,
    ) -> None:
        self.pooler = pooler
        self.tokens = prompt.tokens + _packed(new.generated, prompt.vocab_size)
        self.block_table = array("i")
        self.multimodal_inputs = MultimodalInputs(new.tiles)
        self.mrope = prompt.mrope
        self.state = new.state
        self.pending_logits: Tensor | None = None  # logits that wait for the grammar to compile
        # For its next token, while that has been sampled on the device but not read back.
        self.placeholder: int | None = None
        self.loads: DiskLoads | None = None  # until it has resumed after them
        self.lost = False  # one of its blocks failed to load, or its step ran out of memory
        self._num_scored_positions = len(prompt.tokens) - 1 if new.score_prompt else 0
        self.logprobs = prompt.logprobs
        self.sampler = prompt.sampler.fork(new.choice)
        for token in new.generated:
            self.sampler.accept(token)
        constraint = prompt.constraint
        self.matcher = start_matcher(constraint, new.generated) if constraint else None
        self.drafting = DraftSequence(
            self.tokens,
            len(prompt.tokens),
            prompt.cache_salt,
            partial(_adjust_and_draw, self.sampler),
            is_greedy=self.sampler.params.temperature < MIN_TEMPERATURE,
        )

    @property
    def expected_length(self) -> int:
        """The sequence's tokens, and any one that a step in flight is still sampling."""
        return len(self.tokens) + (self.placeholder is not None)

    def scored_positions(self, start: int, end: int) -> range:
        """The positions among these whose logits give a prompt token's logprob."""
        return range(start, min(end, self._num_scored_positions))

    def score_prompt(self, position: int, logits: Tensor | SampledRow) -> TokenLogprobs:
        if isinstance(logits, SampledRow):
            return logits.checked()
        return score(logits.numpy(), self.tokens[position + 1], self.logprobs or 0)

    def can_verify_drafts(self) -> bool:
        return self.pending_logits is None and self.can_sample(timeout=0)

    def can_sample(self, timeout: float) -> bool:
        return self.matcher is None or self.matcher.ready(timeout)

    def sample(self, logits: Tensor | SampledRow) -> tuple[int, TokenLogprobs | None]:
        """Choose the next token, and append it. Overwrites `logits`."""
        if isinstance(logits, SampledRow):
            sampled_row = logits.checked()
            self._append(sampled_row.token)
            return sampled_row.token, None if self.logprobs is None else sampled_row
        if self.matcher is not None:
            self.matcher.restrict(logits)
        row = logits.numpy()
        token = _adjust_and_draw(self.sampler, row, len(self.tokens))
        self._append(token)
        return token, None if self.logprobs is None else score(row, token, self.logprobs)

    def _append(self, token: int) -> None:
        if self.matcher is not None:
            self.matcher.accept(token)
        self.sampler.accept(token)
        self.tokens.append(token)


def _adjust_and_draw(sampler: Sampler, logits: Row, position: int) -> int:
    sampler.adjust(logits)
    return sampler.draw(logits, position)
