"""One choice of one request: its tokens, and how far the worker has come with them.

The `n` choices of a prompt are a `SequenceGroup`. They share the prompt's tokens, hashes and
logprobs, and the worker is sent the prompt only once.

There is no prefill or decode phase. `num_computed_tokens` is what the worker's outputs have
confirmed, `num_scheduled_tokens` is where the steps in flight will end, and `num_new_tokens` is
what remains for the next step: much of a prompt, or one token.

A step is scheduled on the assumption that those before it do all that they were asked. When one
doesn't, the sequence is `mispredicted`. It is not scheduled again until all its steps have
returned, and then goes on from `num_computed_tokens`.
"""

from collections.abc import Collection
from dataclasses import InitVar, dataclass, field

from tercet.actors.engine.kv_cache.block_hashes import SequenceTokens
from tercet.actors.engine.kv_cache.interface import Allocation
from tercet.actors.engine.messages import NewTokens, Submission
from tercet.actors.job import Job
from tercet.actors.trace import Mark
from tercet.model.protocol import (
    CacheOperation,
    ChunkOutput,
    ForkedSequence,
    ImageGrid,
    NewSequence,
    PoolingParams,
    ScheduledChunk,
    Tile,
    TokenLogprobs,
)
from tercet.model.text.prompt import Prompt
from tercet.wire.events import FinishReason

AGEING_SECONDS = 30.0  # A sequence that is not served for this long gains one level of priority.


@dataclass(eq=False, slots=True)
class SequenceGroup:
    id: int  # Ids rise in order of arrival.
    submission: Submission
    prompt_index: int
    unfinished: int  # choices
    is_warm: bool = False  # Most of its prompt was cached when it arrived.
    known_to_worker: bool = False
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    scorer: Allocation | None = None  # of the running choice that computes `prompt_logprobs`


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    group: SequenceGroup
    choice: int
    tokens: SequenceTokens  # whose prompt is as `Prompt.cache_tokens` gives it
    allocation: Allocation
    context_length: InitVar[int]
    prompt_index: int = field(init=False)
    prompt: Prompt = field(init=False)
    prompt_length: int = field(init=False)
    num_tokens: int = field(init=False)  # `len(tokens)`, which every step needs several times
    max_length: int = field(init=False)
    job: Job = field(init=False)

    num_computed_tokens: int = 0
    num_scheduled_tokens: int = 0
    steps_in_flight: int = 0
    num_output_placeholders: int = 0  # tokens that the steps in flight should sample
    mispredicted: bool = False
    known_to_worker: bool = False

    last_served: float = field(init=False)
    started: float | None = None
    cached_tokens: int = 0  # of the prompt, when it started
    num_once_computed_tokens: int = 0  # by it or by an earlier request, at some time
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    # Workers that crashed while computing it. The count is cleared when it gets past the furthest
    # position at which one did.
    num_crashes: int = 0
    crash_position: int = 0
    finished: bool = False

    def __post_init__(self, context_length: int) -> None:
        self.job = self.group.submission.job
        self.prompt_index = self.group.prompt_index
        self.prompt = self.group.submission.prompts[self.prompt_index]
        self.last_served = self.job.arrived
        self.prompt_length = self.num_tokens = len(self.tokens)
        self.fit_to_context(context_length)

    def fit_to_context(self, context_length: int) -> None:
        wanted = self.job.request.max_tokens
        room = context_length - self.prompt_length
        self.max_length = self.prompt_length + (room if wanted is None else min(wanted, room))

    @property
    def is_out_of_room(self) -> bool:
        """Whether it has generated as many tokens as it may. With none, its prompt is still due."""
        return self.num_tokens > self.prompt_length and self.num_tokens >= self.max_length

    @property
    def scores_prompt(self) -> bool:
        """Whether prompt logprobs are still due."""
        request = self.job.request
        is_incomplete = len(self.group.prompt_logprobs) < self.prompt_length - 1
        return request.echo and request.logprobs is not None and is_incomplete

    @property
    def is_pooled(self) -> bool:
        return self.job.request.task != "generate"

    @property
    def may_reuse_kv(self) -> bool:
        """Cached KV has no hidden states, so it gives neither logits nor anything to pool."""
        return not (self.scores_prompt or self.is_pooled)

    @property
    def expected_length(self) -> int:
        return self.num_tokens + self.num_output_placeholders

    @property
    def num_new_tokens(self) -> int:
        """How many positions the next step could compute."""
        length = self.expected_length
        if self.mispredicted or (self.num_output_placeholders and length >= self.max_length):
            return 0
        if self.job.paused:
            # It may not sample, so it stops short of its last token. Others may want its prefix.
            # An encoder can't take part of a prompt, so a pooled sequence stops where it is.
            length = 0 if self.is_pooled else length - 1
        return max(0, length - self.num_scheduled_tokens)

    @property
    def waits_for_reader(self) -> bool:
        """Whether it has gone as far as it may until its client reads."""
        return self.job.paused and not self.num_new_tokens and not self.steps_in_flight

    def effective_priority(self, now: float) -> int:
        """Its priority, raised by the time since it was last served. Lower goes first."""
        return max(0, self.job.caller.priority - int((now - self.last_served) / AGEING_SECONDS))

    def record_crash(self) -> None:
        self.num_crashes += 1
        self.crash_position = max(self.crash_position, self.num_scheduled_tokens)

    def resume_at(self, position: int) -> None:
        self.num_computed_tokens = self.num_scheduled_tokens = position
        self.steps_in_flight = self.num_output_placeholders = 0
        self.mispredicted = False

    def start(self, now: float) -> None:
        self.started, self.cached_tokens = now, self.num_scheduled_tokens
        self.job.trace.mark(Mark.STARTED, now)
        if self.choice == 0:
            divergence = self.allocation.divergence(self.num_scheduled_tokens)
            self.job.trace.divergence = divergence
            self.num_once_computed_tokens = max(
                self.num_once_computed_tokens, divergence.computed_before
            )

    def count_recomputed(self, chunk: ScheduledChunk, output: ChunkOutput) -> int:
        """How many of the positions that a chunk computed had been computed before."""
        return max(0, min(output.computed, self.num_once_computed_tokens) - chunk.start)

    def introduce(self, num_flushes: int) -> NewSequence | ForkedSequence:
        """What the worker needs to build this sequence, which it is then taken to have."""
        group, request, generated = self.group, self.job.request, self.tokens.generated
        self.known_to_worker = True
        if group.known_to_worker:
            return ForkedSequence(
                sequence=self.id,
                group=group.id,
                generated=generated.copy(),
                choice=self.choice,
                score_prompt=self.scores_prompt,
                state=self.allocation.state,
                tiles=self._uncached_tiles(),
            )
        group.known_to_worker = request.n > 1
        return NewSequence(
            sequence=self.id,
            tokens=self.prompt.tokens[: self.prompt_length] + generated,
            prompt_length=self.prompt_length,
            sampling=group.submission.sampling,
            choice=self.choice,
            constraint=group.submission.constraints[self.prompt_index],
            logprobs=request.logprobs,
            score_prompt=self.scores_prompt,
            state=self.allocation.state,
            tiles=self._uncached_tiles(),
            group=group.id if group.known_to_worker else None,
            pooling=self._pooling_params() if self.is_pooled else None,
            # Drafts are counted in replies, so what they come from is as private as the prefix
            # cache, and is forgotten with it.
            cache_salt=f"{num_flushes} {self.job.caller.cache_owner}",
            image_grids=[
                ImageGrid(tile.start, tile.tokens // tile.columns, tile.columns)
                for tile in self.prompt.tiles
                if tile.columns
            ],
        )

    def _pooling_params(self) -> PoolingParams:
        prompt = self.prompt
        return PoolingParams(
            self.job.request.dimensions, prompt.first_pooled, prompt.second_text_start
        )

    def _uncached_tiles(self) -> list[Tile]:
        return [tile for tile in self.prompt.tiles if tile.end > self.num_scheduled_tokens]

    def schedule_chunk(
        self, num_tokens: int, max_lookahead: int
    ) -> tuple[ScheduledChunk, list[CacheOperation]]:
        """Schedule up to `num_tokens` positions. The cache operations must run before them."""
        start = self.num_scheduled_tokens
        end = self.allocation.chunk_end(start, start + num_tokens)
        sample = end == self.expected_length and end < self.max_length
        lookahead = 0
        if sample and num_tokens == 1:  # Only a decode may have draft tokens.
            lookahead = min(max_lookahead, self.max_length - end - 1)
        if lookahead and not self.allocation.reserve(end + lookahead):
            lookahead = 0
        new_blocks, operations = self.allocation.take_changes()
        self.num_scheduled_tokens = end
        self.steps_in_flight += 1
        self.num_output_placeholders += sample
        chunk = ScheduledChunk(self.id, start, end - start, new_blocks, sample, lookahead)
        return chunk, operations

    def update_from_output(
        self, chunk: ScheduledChunk, output: ChunkOutput, stop_tokens: Collection[int]
    ) -> NewTokens | None:
        """Take in a chunk's output, and return what the detokenizer needs of it, if anything."""
        self.steps_in_flight -= 1
        self.num_output_placeholders -= chunk.sample
        if output.computed >= self.crash_position:
            self.num_crashes = 0
        if output.lost and self.num_tokens == self.prompt_length:
            self.started = None  # Its cached tokens are counted afresh when it is admitted again.
        scheduled_end = chunk.start + chunk.count
        self.mispredicted |= output.lost or output.computed < scheduled_end
        new_tokens = None
        # If an earlier step was abandoned, this one was computed on KV that is not there.
        is_contiguous = chunk.start <= self.num_computed_tokens
        if is_contiguous and output.computed > chunk.start and output.error is None:
            new_tokens = self._append_tokens(chunk, output, stop_tokens)
            # The last token counts as uncomputed, since its logits are needed to sample the next.
            self.num_computed_tokens = min(output.computed, self.num_tokens - 1)
            self.num_once_computed_tokens = max(
                self.num_once_computed_tokens, self.num_computed_tokens
            )
            self.allocation.commit(output.computed)
            self.mispredicted = self.num_computed_tokens != scheduled_end
        if self.steps_in_flight == 0:
            self.resume_at(self.num_computed_tokens)
        return new_tokens

    def _append_tokens(
        self, chunk: ScheduledChunk, output: ChunkOutput, stop_tokens: Collection[int]
    ) -> NewTokens | None:
        if self.finished:
            return None
        if output.pooled is not None:
            return NewTokens(self.choice, finish=FinishReason.END, pooled=output.pooled)
        if output.prompt_logprobs:
            self.group.prompt_logprobs[chunk.start :] = output.prompt_logprobs
        finish, before = None, self.num_tokens
        for token in output.tokens[: self.max_length - before]:
            self.tokens.generated.append(token)
            self.num_tokens += 1
            if token in stop_tokens and not self.job.request.ignore_eos:
                finish = FinishReason.END
                break
        num_appended = self.num_tokens - before
        if output.proposed:
            self.num_draft_tokens += output.proposed
            self.num_accepted_tokens += num_appended - 1  # One token is sampled in any case.
        # With `max_tokens` 0 it is at its length from the start, but must compute its prompt first.
        if finish is None and self.num_tokens == self.max_length and output.computed >= before:
            limited = self.max_length - self.prompt_length == self.job.request.max_tokens
            finish = FinishReason.MAX_TOKENS if limited else FinishReason.CONTEXT_FULL
        if not num_appended and finish is None:
            return None
        prompt_logprobs = self.group.prompt_logprobs if before == self.prompt_length else ()
        tokens, logprobs = output.tokens[:num_appended], output.logprobs[:num_appended]
        return NewTokens(self.choice, tokens, logprobs, prompt_logprobs, finish)
