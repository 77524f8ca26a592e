"""The model runner: one step's `SchedulerOutput` in, and its `RunnerOutput` out.

A step updates the sequences, runs the cache operations, adds draft tokens for speculative decoding,
packs every chunk into one `ForwardBatch`, and samples or pools. Prefills and decodes share it.

A step has three phases: `launch`, `sample` and `finish`. On a GPU the first two only queue work, so
`overlap.py` can launch the next step before this one is finished.

Whatever goes wrong with one sequence (its tokens, its grammar, its logits) fails that sequence
alone, and it stays failed until it is released. A fault of the network itself is raised.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from tercet.model.compute.backends.interface import OUT_OF_MEMORY
from tercet.model.compute.kv_cache.disk import DiskTier
from tercet.model.compute.kv_cache.loads import DiskLoads
from tercet.model.compute.kv_cache.operations import KvMemory, LocalKvMemory, run_cache_operations
from tercet.model.compute.network import Network, never
from tercet.model.compute.sampling.sampler import SampledRow
from tercet.model.compute.spec_decode.proposer import DraftRequest
from tercet.model.compute.spec_decode.speculator import Speculator
from tercet.model.compute.worker.chunks import ActiveChunk, pack_batch, split_by_chunk
from tercet.model.compute.worker.encoder_cache import EncoderCache
from tercet.model.compute.worker.executor import Decisions, Executor, HostExecutor, placeholder
from tercet.model.compute.worker.pooling import Pooler
from tercet.model.compute.worker.sequence import SharedPrompt, StartMatcher, WorkerSequence, as_fork
from tercet.model.protocol import (
    CacheLocation,
    ChunkOutput,
    ForkedSequence,
    NewSequence,
    RunnerOutput,
    ScheduledChunk,
    SchedulerOutput,
)
from tercet.model.specs.spec import PoolerSpec

# A step with nothing to compute waits this many seconds for grammars or for the disk, or else the
# scheduler would spin.
_IDLE_WAIT = 0.02
_LOAD_BYTES_PER_STEP = 64 << 20  # A step copies no more than this from the disk's reads.


@dataclass(eq=False, slots=True)
class LaunchedStep:
    """A step between `ModelRunner.launch` and `ModelRunner.finish`."""

    scheduled: SchedulerOutput
    began: float
    read: list[bytes]
    chunks: dict[int, ActiveChunk]  # It is emptied if the pass is abandoned or runs out of memory.
    forwarded: dict[int, ActiveChunk] = field(default_factory=dict)  # those in the forward pass
    hidden: Tensor | None = None
    kept_hidden: dict[ActiveChunk, Tensor] = field(default_factory=dict)  # for proposers
    rows: list[tuple[int, int]] = field(default_factory=list)  # their sequences and positions
    decisions: Decisions = field(default_factory=Decisions)  # for `rows`
    end_timing: Callable[[], None] = lambda: None


class ModelRunner:
    def __init__(
        self,
        network: Network,
        num_blocks: int,
        start_matcher: StartMatcher,
        speculator: Speculator | None = None,
        disk: DiskTier | None = None,
        num_states: int = 0,
        executor: Executor | None = None,
        kv: KvMemory | None = None,
        pooler: PoolerSpec | None = None,
    ) -> None:
        self._pooler = pooler
        self._kv = kv or LocalKvMemory(network)
        self._executor = executor or HostExecutor(network)
        self._executor.allocate(num_blocks, num_states)
        self._num_states = num_states
        self._network = network
        self._kv_groups = network.kv_groups
        self._num_blocks = num_blocks
        self._start_matcher = start_matcher
        self._speculator = speculator or Speculator()
        self._disk = disk
        self._encoder_cache = EncoderCache(network)
        self._sequences: dict[int, WorkerSequence] = {}
        self._prompts: dict[int | None, SharedPrompt] = {}  # by group
        self._errors: dict[int, str] = {}
        self._last_step_end = 0.0

    def run(
        self, step: SchedulerOutput, is_abandoned: Callable[[int], bool] = lambda step: False
    ) -> RunnerOutput:
        launched = self.launch(step, is_abandoned)
        self.sample(launched)
        return self.finish(launched)

    def launch(
        self, step: SchedulerOutput, is_abandoned: Callable[[int], bool] = lambda step: False
    ) -> LaunchedStep:
        """All up to the forward pass. The last step may be unfinished, unless either has drafts."""
        began = time.perf_counter()
        for id in step.released:
            self._release(id)
        for group in step.released_groups:
            self._prompts.pop(group, None)
        for new in step.new_sequences:
            self._add_sequence(new)
        for fork in step.forks:
            self._add_sequence(fork)
        self._encoder_cache.begin_step(partial(is_abandoned, step.step))
        with torch.inference_mode():
            outcome = run_cache_operations(step.operations, self._kv, self._disk)
            prepared = ((c.sequence, self._prepare(c, outcome.loads)) for c in step.chunks)
            chunks = {id: chunk for id, chunk in prepared if chunk}
            if self._disk:
                self._advance_loads(is_idle=not chunks)
        launched = LaunchedStep(step, began, outcome.read, chunks)
        if chunks:
            with self._computing(launched):
                self._add_drafts(launched)
                self._forward(launched, partial(is_abandoned, step.step))
        return launched

    def sample(self, launched: LaunchedStep) -> None:
        """The last step must be finished, because grammars and penalties need its tokens."""
        if (hidden := launched.hidden) is None:
            return
        chunks, launched.hidden = launched.forwarded, None
        with self._computing(launched):
            if keeping := [chunk for chunk in chunks.values() if self._keeps_hidden(chunk)]:
                on_host = split_by_chunk(chunks.values(), self._executor.to_host(hidden))
                launched.kept_hidden = {chunk: on_host[chunk] for chunk in keeping}
            if any(chunk.for_proposers or chunk.sequence.pooler for chunk in chunks.values()):
                hidden = self._rows_for_logits(chunks, split_by_chunk(chunks.values(), hidden))
            decided = ((id, chunk) for id, chunk in chunks.items() if not chunk.sequence.pooler)
            rows = [(id, at) for id, chunk in decided for at in chunk.wanted_positions()]
            wanted = [(chunks[id].sequence, at) for id, at in rows]
            decisions = self._executor.decide(hidden, wanted)
            launched.rows, launched.decisions = rows, decisions
            for row, (id, position) in enumerate(rows):
                if row in decisions.on_device and position not in chunks[id].scored:
                    chunks[id].sequence.placeholder = placeholder(row)

    def finish(self, launched: LaunchedStep) -> RunnerOutput:
        """Wait for the step's tokens, and give them to its sequences."""
        for chunk in launched.forwarded.values():
            chunk.sequence.placeholder = None
        if launched.chunks:
            with self._computing(launched):
                self._consume_decisions(launched)
                self._consume_pending_logits(launched)
                launched.end_timing()
        step = launched.scheduled
        outputs = [self._output(c, launched.chunks.get(c.sequence)) for c in step.chunks]
        forgotten = self._disk.take_forgotten() if self._disk else []
        disk_speed = self._disk.take_seconds_per_byte() if self._disk else None
        began, self._last_step_end = max(launched.began, self._last_step_end), time.perf_counter()
        seconds = self._last_step_end - began
        return RunnerOutput(
            step.epoch, step.step, outputs, seconds, forgotten, launched.read, disk_speed
        )

    @contextmanager
    def _computing(self, launched: LaunchedStep) -> Iterator[None]:
        try:
            with torch.inference_mode():
                yield
        except OUT_OF_MEMORY as error:
            self._fail_largest(launched.chunks, error)
            launched.chunks = {}

    def _release(self, id: int) -> None:
        self._drop(id)
        self._errors.pop(id, None)

    def _drop(self, id: int) -> None:
        if sequence := self._sequences.pop(id, None):
            self._speculator.release(sequence.drafting)

    def _fail(self, id: int, error: Exception) -> None:
        self._drop(id)
        self._errors.setdefault(id, f"{type(error).__name__}: {error}")

    def _fail_largest(self, chunks: dict[int, ActiveChunk], error: Exception) -> None:
        """Memory ran out. Fail the largest chunk, so that the others can succeed on a retry."""
        for chunk in chunks.values():
            chunk.sequence.lost = True
        sizes = {id: (chunk.end - chunk.start, chunk.end) for id, chunk in chunks.items()}
        self._fail(max(sizes, key=sizes.__getitem__), error)

    def _add_sequence(self, new: NewSequence | ForkedSequence) -> None:
        self._release(new.sequence)
        try:
            self._encoder_cache.check(new.tiles)
            pooler = None
            if isinstance(new, NewSequence):
                if new.pooling:
                    assert self._pooler
                    pooler = Pooler(self._pooler, self._network, new.pooling, new.prompt_length)
                prompt = SharedPrompt(new, self._network.vocab_size)
                if new.group is not None:
                    self._prompts[new.group] = prompt
                new = as_fork(new)
            else:
                prompt = self._prompts[new.group]
            sequence = WorkerSequence(prompt, new, self._start_matcher, pooler)
        except Exception as error:
            self._fail(new.sequence, error)
        else:
            self._sequences[new.sequence] = sequence

    def _prepare(
        self, scheduled: ScheduledChunk, loads: dict[CacheLocation, bytes]
    ) -> ActiveChunk | None:
        """Take the chunk's new blocks, and return as much of it as can be computed now."""
        sequence = self._sequences.get(scheduled.sequence)
        if sequence is None:
            self._fail(scheduled.sequence, LookupError("the sequence was never admitted"))
            return None
        start, end = scheduled.start, scheduled.start + scheduled.count
        if fault := self._find_fault(scheduled, sequence):
            self._fail(scheduled.sequence, ValueError(f"positions {start} to {end}: {fault}"))
            return None
        sequence.block_table.extend(scheduled.new_blocks)
        visible = self._visible_locations(sequence, start) if loads else ()
        if own := {location: loads[location] for location in visible if location in loads}:
            assert self._disk
            sequence.loads = DiskLoads(own, start, self._disk, self._kv)
        if sequence.loads:
            # A later start was scheduled ahead, as if the chunk that waited had been computed.
            if not sequence.loads.is_over or start > sequence.loads.start:
                return None
            sequence.lost |= sequence.loads.has_failed
            sequence.loads = None
        if start == end or end > sequence.expected_length or sequence.lost:
            return None
        try:
            reach = self._encoder_cache.reach(sequence.multimodal_inputs, start, end)
        except OUT_OF_MEMORY as error:
            self._fail(scheduled.sequence, error)
            return None
        scored = sequence.scored_positions(start, reach)
        if reach < end:  # An image is not encoded yet, so the chunk stops before it.
            return ActiveChunk(sequence, start, reach, scored, False, 0) if reach > start else None
        return ActiveChunk(sequence, start, end, scored, scheduled.sample, scheduled.lookahead)

    def _advance_loads(self, *, is_idle: bool) -> None:
        loading = [sequence.loads for sequence in self._sequences.values() if sequence.loads]
        for loads in loading:
            loads.advance(_LOAD_BYTES_PER_STEP // len(loading))
            if is_idle:
                loads.wait(_IDLE_WAIT / len(loading))

    def _visible_locations(self, sequence: WorkerSequence, start: int) -> Iterator[CacheLocation]:
        """The entries before a window are left out, since those blocks may be another's now."""
        stride = len(self._kv_groups)
        for group, window in enumerate(self._kv_groups):
            first = 0 if window is None else max(0, start - window + 1) // self._network.block_size
            yield from map(CacheLocation, sequence.block_table[first * stride + group :: stride])
        yield CacheLocation(sequence.state, is_state=True)

    def _find_fault(self, scheduled: ScheduledChunk, sequence: WorkerSequence) -> str | None:
        """The kernels trust their indices, so a wrong one must stop here."""
        end = scheduled.start + scheduled.count
        blocks = (len(sequence.block_table) + len(scheduled.new_blocks)) // len(self._kv_groups)
        if not 0 <= scheduled.start <= end <= self._network.context_length - scheduled.lookahead:
            return "outside the context"
        if end + scheduled.lookahead > blocks * self._network.block_size:
            return "past the sequence's blocks"
        if any(not 0 <= block < self._num_blocks for block in scheduled.new_blocks):
            return "a block is outside the pool"
        if self._num_states and not 0 <= sequence.state < self._num_states:
            return "its state is outside the slots"
        if scheduled.sample and (scheduled.count == 0 or end < sequence.expected_length):
            return "sampling needs the sequence's last token"
        return None

    def _add_drafts(self, launched: LaunchedStep) -> None:
        chunks = launched.chunks
        rows = sum(chunk.num_rows for chunk in chunks.values())
        is_decode = rows == len(chunks) and all(
            chunk.sequence.pending_logits is None for chunk in chunks.values()
        )
        drafting = [c for id, c in chunks.items() if c.lookahead and self._can_verify_drafts(id)]
        requests = [DraftRequest(chunk.sequence.drafting, chunk.lookahead) for chunk in drafting]
        most = self._executor.most_draft_tokens(len(chunks), rows)
        drafts = self._speculator.draft(requests, rows, most)
        for chunk, tokens in zip(drafting, drafts, strict=True):
            chunk.draft_tokens = tokens
            rows += len(tokens)
        decodes = frozenset(chunks) if is_decode else None
        launched.end_timing = self._speculator.time_step(decodes, rows)

    def _can_verify_drafts(self, id: int) -> bool:
        try:
            return self._sequences[id].can_verify_drafts()
        except Exception as error:  # Its grammar has failed to compile.
            self._fail(id, error)
            return False

    def _forward(self, launched: LaunchedStep, is_abandoned: Callable[[], bool]) -> None:
        # Recurrent state can't take a position twice, so logits that await a grammar were kept.
        forwarded = {
            id: c for id, c in launched.chunks.items() if c.sequence.pending_logits is None
        }
        if not forwarded:
            return
        if self._num_states and all(chunk.end - chunk.start == 1 for chunk in forwarded.values()):
            # Stopping would corrupt states that are worth caching, and a decode step is short.
            is_abandoned = never
        num_kept = self._speculator.num_hidden_states
        for chunk in filter(self._keeps_hidden, forwarded.values()):
            first = max(chunk.start, chunk.sequence.expected_length - num_kept)
            chunk.for_proposers = range(first, chunk.end - chunk.sample)
        batch = pack_batch(list(forwarded.values()), with_states=self._num_states > 0)
        launched.forwarded, launched.hidden = forwarded, self._executor.forward(batch, is_abandoned)
        if launched.hidden is None:
            launched.end_timing()
            launched.chunks = {}

    def _keeps_hidden(self, chunk: ActiveChunk) -> bool:
        is_wanted = self._speculator.num_hidden_states > 0
        return is_wanted and not (chunk.scored or chunk.sequence.pooler)

    def _consume_decisions(self, launched: LaunchedStep) -> None:
        chunks = launched.forwarded
        for (id, position), logits in zip(launched.rows, launched.decisions.rows, strict=True):
            self._consume_logits(id, chunks[id], position, logits, timeout=0.0)
        counts = [chunk.computed - chunk.start for chunk in chunks.values() if chunk.draft_tokens]
        if counts and self._num_states:
            self._executor.commit(counts)
        num_kept = self._speculator.num_hidden_states
        for chunk, hidden in launched.kept_hidden.items():
            first, drafting = chunk.for_proposers.start, chunk.sequence.drafting
            if chunk.computed > first:
                drafting.hidden.append(first, hidden[: chunk.computed - first], num_kept)

    def _consume_pending_logits(self, launched: LaunchedStep) -> None:
        pending = {
            id: chunk for id, chunk in launched.chunks.items() if id not in launched.forwarded
        }
        for id, chunk in pending.items():
            logits, chunk.sequence.pending_logits = chunk.sequence.pending_logits, None
            assert logits is not None
            timeout = 0.0 if launched.forwarded else _IDLE_WAIT / len(pending)
            self._consume_logits(id, chunk, chunk.end - 1, logits, timeout)

    def _rows_for_logits(
        self, chunks: dict[int, ActiveChunk], hidden: dict[ActiveChunk, Tensor]
    ) -> Tensor:
        """Leave out the rows that only proposers want, and give pooled sequences their own."""
        others = []
        for id, chunk in chunks.items():
            rows = hidden[chunk]
            if chunk.sequence.pooler is None:
                others.append(rows[len(chunk.for_proposers) :])
                continue
            others.append(rows[:0])
            try:
                chunk.consume_hidden(chunk.sequence.pooler, rows)
            except FloatingPointError as error:
                self._fail(id, error)
        return torch.cat(others)

    def _consume_logits(
        self,
        id: int,
        chunk: ActiveChunk,
        position: int,
        logits: Tensor | SampledRow,
        timeout: float,
    ) -> None:
        if id not in self._errors:
            try:
                chunk.consume_logits(position, logits, timeout)
            except Exception as error:
                self._fail(id, error)

    def _output(self, scheduled: ScheduledChunk, chunk: ActiveChunk | None) -> ChunkOutput:
        error = self._errors.get(scheduled.sequence)
        if chunk is None or error is not None:
            lost = error is None and self._sequences[scheduled.sequence].lost
            return ChunkOutput(scheduled.sequence, scheduled.start, error=error, lost=lost)
        return ChunkOutput(
            scheduled.sequence,
            chunk.computed,
            chunk.tokens,
            chunk.logprobs,
            chunk.prompt_logprobs,
            proposed=len(chunk.draft_tokens),
            pooled=chunk.pooled,
        )
