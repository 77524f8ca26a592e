"""Continuous batching: which sequences hold KV, and what each step computes for them.

Each step first reserves blocks for the running sequences, then admits waiting ones, and then
divides one token budget among all that run (`budget.py`).

Sequences wait in order of priority, then of their API key's turn, then of arrival, in which a hit
in the prefix cache has a head start (`waiting.py`). One is admitted when there are blocks for all
its tokens. When blocks run out, a sequence whose client has stopped reading is preempted, or else
the newest of the lowest priority. It later recomputes whatever the prefix cache has lost of it.

Several steps may be in flight, and their outputs come back in order. A sequence's blocks stay held
until every step that names it has returned, so only a sequence with no step in flight is preempted.
"""

from collections import Counter, deque
from collections.abc import Iterator, Mapping

from tercet.actors.engine.kv_cache.interface import Allocation, KvCacheManager
from tercet.actors.engine.scheduler.budget import StepBudget
from tercet.actors.engine.scheduler.draft_pacing import DraftPacing
from tercet.actors.engine.scheduler.imports import Imports
from tercet.actors.engine.scheduler.sequence import Sequence, SequenceGroup
from tercet.actors.engine.scheduler.transfer_queue import KvTransferQueue
from tercet.actors.engine.scheduler.waiting import WaitingQueue
from tercet.actors.job import Priority
from tercet.model.protocol import (
    Abandon,
    ChunkOutput,
    NewSequence,
    RunnerOutput,
    ScheduledChunk,
    SchedulerOutput,
    WorkerInfo,
)

_STEPS_REMEMBERED = 64
# A sequence that was running at this many worker crashes runs alone. If the worker crashes again,
# the sequence fails.
CRASHES_BEFORE_ISOLATION = 2
# Admitting a sequence takes time in proportion to its length, even if all of it is cached. So once
# a step has admitted this many tokens of one prompt's choices, the rest wait for the next.
_GROUP_TOKENS_PER_STEP = 2**15
_NEXT_STEP = "next step"  # a blocker in the waiting queue


class Scheduler:
    def __init__(
        self,
        worker: WorkerInfo,
        cache: KvCacheManager,
        max_running: int,
        transfers: KvTransferQueue,
        imports: Imports,
    ) -> None:
        self.waiting = WaitingQueue()
        self.running: dict[Sequence, None] = {}  # an ordered set, in order of admission
        self.budget = StepBudget(
            worker.max_step_tokens, worker.chunks_prompts, worker.efficient_step_tokens
        )
        self.steps = 0
        self.step_seconds = deque[float](maxlen=_STEPS_REMEMBERED)
        self.computed_tokens = 0
        self.recomputed_tokens = 0  # of those, the ones that an unlimited cache would have spared
        self.preemptions = 0
        self._cache = cache
        self._transfers = transfers
        self._imports = imports
        self._worker = worker
        self._draft_pacing = DraftPacing()
        self._last_abandoned = -1
        self._max_running = max_running
        self._in_flight: deque[tuple[SchedulerOutput, list[Sequence]]] = deque()
        self._released: list[int] = []  # sequence ids that the worker has yet to drop
        self._released_groups: list[int] = []  # likewise

    def remove(self, sequence: Sequence) -> None:
        sequence.finished = True
        if sequence in self.running:
            del self.running[sequence]
        else:
            self.waiting.remove(sequence)
        sequence.group.unfinished -= 1
        if sequence.group.known_to_worker and not sequence.group.unfinished:
            self._released_groups.append(sequence.group.id)
        if sequence.steps_in_flight == 0:
            self._release(sequence)

    def schedule(self, epoch: int, now: float) -> SchedulerOutput | None:
        """Build the next step, if the worker can take one and there is anything to do."""
        if len(self._in_flight) >= self._worker.max_steps_in_flight:
            return None
        if self._in_flight and any(chunk.lookahead for chunk in self._in_flight[-1][0].chunks):
            return None  # Where the next step starts depends on how many drafts are accepted.
        if not self._reserve_for_running(now):
            return None
        self._admit_waiting(now)
        if self._in_flight and any(map(_is_suspect, self.running)):
            return None  # With two steps in flight, a crash could be the fault of either.
        scheduled = self.budget.divide(self._eligible(), now)
        operations = [*self._cache.take_operations(), *self._transfers.take(self.steps)]
        if not (scheduled or self._released or self._released_groups or operations):
            return None
        step = SchedulerOutput(
            epoch, self.steps, self._released, [], operations, [], [], self._released_groups
        )
        lookahead = self._lookahead([num_tokens for _, num_tokens in scheduled])
        for sequence, num_tokens in scheduled:
            if not sequence.known_to_worker:
                if isinstance(new := sequence.introduce(self._cache.num_flushes), NewSequence):
                    step.new_sequences.append(new)
                else:
                    step.forks.append(new)
            if sequence.started is None:
                sequence.start(now)
            sequence.last_served = now
            chunk, its_operations = sequence.schedule_chunk(num_tokens, lookahead)
            step.chunks.append(chunk)
            step.operations.extend(its_operations)
        self._in_flight.append((step, [sequence for sequence, _ in scheduled]))
        self._released, self._released_groups = [], []
        self.steps += 1
        return step

    def abandon_finished_steps(self) -> list[Abandon]:
        """Tell the worker, once, of each step in flight whose sequences have all finished."""
        messages = []
        for step, sequences in self._in_flight:
            is_unwanted = sequences and all(sequence.finished for sequence in sequences)
            if is_unwanted and step.step > self._last_abandoned:
                self._last_abandoned = step.step
                messages.append(Abandon(step.epoch, step.step))
        return messages

    def update_from_output(
        self, runner_output: RunnerOutput
    ) -> Iterator[tuple[Sequence, ScheduledChunk, ChunkOutput]]:
        """Yield each chunk of the oldest step in flight, with its sequence and its output.

        The caller must update each sequence before it asks for the next.
        """
        step, sequences = self._in_flight.popleft()
        assert (step.epoch, step.step) == (runner_output.epoch, runner_output.step)
        self._cache.update_from_output(runner_output, self.budget.seconds_per_token)
        self._transfers.update_from_output(runner_output)
        self._draft_pacing.observe(runner_output.outputs)
        chunks = list(zip(sequences, step.chunks, runner_output.outputs, strict=True))
        if computed := sum(output.computed - chunk.start for _, chunk, output in chunks):
            self.computed_tokens += computed
            self.step_seconds.append(runner_output.seconds)
            self.budget.observe(computed, runner_output.seconds)
        for sequence, chunk, output in chunks:
            self.recomputed_tokens += sequence.count_recomputed(chunk, output)
            yield sequence, chunk, output
            if self.waiting:
                self.waiting.wake(sequence.allocation, sequence.num_computed_tokens)
            if sequence.finished and sequence.steps_in_flight == 0:
                self._release(sequence)
            elif output.lost and sequence.steps_in_flight == 0:
                self._requeue(sequence)

    def on_worker_ready(self, worker: WorkerInfo) -> None:
        """A new worker may have found less memory than the last, and so take smaller steps."""
        self._worker = worker
        self.budget.max_tokens = worker.max_step_tokens

    def on_worker_lost(self, *, crashed: bool) -> list[Sequence]:
        """Send every sequence back to the queue, and return those that may have caused a crash."""
        in_flight = [sequences for _, sequences in self._in_flight]
        self._in_flight.clear()
        suspects = in_flight[0] if in_flight and crashed else []
        for sequence in suspects:
            sequence.record_crash()
        for sequence in list(self.running):
            self._requeue(sequence)
        for sequences in in_flight:
            for sequence in sequences:
                self._release(sequence)
        for sequence in self.waiting:
            sequence.group.known_to_worker = False
        self._released, self._released_groups = [], []
        return suspects

    @property
    def _is_full(self) -> bool:
        return len(self.running) + len(self._imports) >= self._max_running

    def _lookahead(self, chunk_sizes: list[int]) -> int:
        """How many draft tokens each decode of the next step may have."""
        worker = self._worker
        # Draft tokens may use free blocks, but not those that a waiting sequence needs. While
        # the batch is full, no waiting sequence could be admitted whatever blocks were free.
        if not worker.lookahead or not (self._is_full or all(s.job.paused for s in self.waiting)):
            return 0
        if worker.max_steps_in_flight > 1 and not self._draft_pacing.allows_drafts(chunk_sizes):
            return 0
        return worker.lookahead

    def _eligible(self) -> list[Sequence]:
        """The sequences that may be in this step.

        One that is suspected of crashing the worker has every other step to itself, so that the
        next crash is blamed on no other.
        """
        suspects = [s for s in self.running if _is_suspect(s)]
        if not suspects:
            return list(self.running)
        others = [s for s in self.running if not _is_suspect(s) and s.num_new_tokens]
        alone = [s for s in suspects if s.num_new_tokens][:1]
        return (others or alone) if self.steps % 2 else (alone or others)

    def _reserve_for_running(self, now: float) -> bool:
        """Reserve blocks for each running sequence's next chunk, preempting others if need be.

        Return False if that has to wait until the steps in flight have returned.
        """
        for sequence in list(self.running):
            length = sequence.num_scheduled_tokens + sequence.num_new_tokens
            while sequence in self.running and not sequence.allocation.reserve(length):
                if self._in_flight:
                    return False
                self._preempt(self._preemption_victim(now))
        return True

    def _admit_waiting(self, now: float) -> None:
        if not self.waiting:
            return
        stalled = {s.allocation: s for s in self.running if s.waits_for_reader}
        for blocker in (_NEXT_STEP, *stalled):
            self.waiting.wake(blocker)
        turns = Counter(sequence.job.caller.owner for sequence in self.running)
        admitted_tokens = Counter[SequenceGroup]()
        # A sequence that doesn't fit blocks those behind it, so that short prompts can't starve a
        # long one. Only a higher priority may pass, since it can preempt sequences that this can't.
        blocked_priority = len(Priority)
        while sequence := self.waiting.first(turns, blocked_priority, now):
            group, caller = sequence.group, sequence.job.caller
            has_had_its_share = admitted_tokens[group] >= _GROUP_TOKENS_PER_STEP
            if sequence.job.paused:
                self.waiting.park(group, sequence.job)  # `RequestManager` wakes it.
            elif has_had_its_share or self._imports.is_receiving(sequence):
                self.waiting.park(group, _NEXT_STEP)
            elif awaited := self._awaited_producer(sequence, stalled):
                self.waiting.park(group, *awaited)
            elif self._admit_or_preempt(sequence, sequence.may_reuse_kv, now):
                turns[caller.owner] += 1
                admitted_tokens[group] += sequence.num_tokens
            else:
                blocked_priority = caller.priority

    def _awaited_producer(
        self, sequence: Sequence, stalled: Mapping[Allocation, Sequence]
    ) -> tuple[Allocation, int] | None:
        """Who is about to compute more of this sequence's prefix, and up to which position.

        A producer whose client has stopped reading is preempted instead of waited for, which leaves
        what it has computed in the prefix cache.
        """
        if not sequence.may_reuse_kv:
            scorer = sequence.group.scorer
            return None if scorer is None else (scorer, sequence.prompt_length - 1)
        while producer := (match := sequence.allocation.match()).producer:
            if producer not in stalled:
                return producer, match.wanted
            self._preempt(stalled[producer])
        return None

    def _admit_or_preempt(self, sequence: Sequence, reuse: bool, now: float) -> bool:
        """Admit the sequence, preempting any that are paused or of a lower priority."""
        while not self._try_admit(sequence, reuse):
            victim = self._preemption_victim(now) if self.running else None
            if victim is None or victim.steps_in_flight:
                return False
            is_lower = victim.effective_priority(now) > sequence.job.caller.priority
            if not (victim.job.paused or is_lower):
                return False
            self._preempt(victim)
        return True

    def _try_admit(self, sequence: Sequence, reuse: bool) -> bool:
        if self._is_full or not self._imports.begin(sequence):
            return False
        if self._imports.is_receiving(sequence):
            # Its blocks are reserved, and it is admitted once a peer's KV has filled them.
            return True
        if (position := sequence.allocation.allocate(reuse=reuse)) is None:
            return False
        sequence.resume_at(position)
        if not reuse:
            sequence.group.scorer = sequence.allocation
        self.waiting.remove(sequence)
        self.running[sequence] = None
        return True

    def _preemption_victim(self, now: float) -> Sequence:
        return max(reversed(self.running), key=lambda s: (s.job.paused, s.effective_priority(now)))

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self._release(sequence)
        self.waiting.add(sequence)

    def _release(self, sequence: Sequence) -> None:
        sequence.allocation.release()
        self.waiting.wake(sequence.allocation)
        if sequence.group.scorer is sequence.allocation:
            sequence.group.scorer = None
        sequence.resume_at(0)
        if sequence.finished:
            sequence.job.mark_released()
        if sequence.known_to_worker:
            sequence.known_to_worker = False
            self._released.append(sequence.id)


def _is_suspect(sequence: Sequence) -> bool:
    return sequence.num_crashes >= CRASHES_BEFORE_ISOLATION
