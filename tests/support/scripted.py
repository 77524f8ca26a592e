"""A worker that computes nothing and says what it is told to, for testing everything around it.

It keeps a model of the KV, in which each slot holds a hash of the tokens up to it, and checks every
step against that. So a block that is freed early, shared wrongly or never copied fails the test.
A KV cache group with a sliding window is checked for just the positions that a chunk can see.
"""

import itertools
import math
from array import array
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import msgspec
import trio

from tercet.actors.engine.worker.actor import WorkerDisconnected
from tercet.actors.engine.worker.load_progress import LoadProgress
from tercet.model.protocol import (
    Abandon,
    CacheLocation,
    ChunkOutput,
    CopyBlock,
    CopyState,
    DiskContents,
    DropSaved,
    LoadBlock,
    LoadState,
    NewSequence,
    Profile,
    ReadKv,
    Report,
    RunnerOutput,
    SaveBlock,
    SaveState,
    SchedulerOutput,
    ShowStack,
    TokenLogprobs,
    TouchBlocks,
    WorkerConfig,
    WorkerInfo,
    WriteKv,
)
from tercet.model.specs.kv_pool import size_kv_pool

_LOADS_PER_STEP = 4
TORN = "torn"  # a file on disk whose write was cut short


@dataclass(frozen=True)
class Endless:
    """A script's answer for a model that repeats `text` and never stops."""

    text: str


@dataclass(frozen=True)
class _Layout:
    context_length: int
    block_size: int
    kv_groups: tuple
    block_bytes: int = 1
    state_bytes: int = 0


def _context_that_fits(num_blocks, block_size, kv_groups, tokens_in_flight):
    layout = _Layout(block_size * num_blocks, block_size, kv_groups)
    pool = size_kv_pool(layout, 0, num_blocks, None, tokens_in_flight=tokens_in_flight)
    return pool.context_length


@dataclass
class _Sequence:
    new: NewSequence
    tokens: list
    reply: list
    endless: bool
    blocks: list = field(default_factory=list)
    hashes: list = field(default_factory=lambda: [0])  # hashes[i] is of the first i tokens
    checked: int = 0
    loads: list = field(default_factory=list)
    resumes_at: int | None = None  # once its loads are over
    lost: bool = False
    has_pending_logits: bool = False
    corrupted: bool = False  # by an abandoned step

    def hash_through(self, position):
        for token in self.tokens[len(self.hashes) - 1 : position + 1]:
            self.hashes.append(hash((self.hashes[-1], token)))
        return self.hashes[position + 1]

    def kv_by_block(self, start, end, block_size, group):
        """For each logical block of these positions, what its slots must hold."""
        if start < end:
            self.hash_through(end - 1)
        while start < end:
            index, slot = divmod(start, block_size)
            hashes = self.hashes[start + 1 : min(end, start - slot + block_size) + 1]
            yield index, dict(enumerate([h ^ group for h in hashes] if group else hashes, slot))
            start += len(hashes)


class ScriptedWorker:
    """`script` is a reply, or a function from the prompt's text to one."""

    def __init__(
        self,
        text,
        script="Hello.",
        *,
        block_size=8,
        num_blocks=4096,
        context_length=None,
        max_step_tokens=256,
        efficient_step_tokens=0,
        plans_in_flight=1,
        step_seconds=0.0,
        token_seconds=0.0,
        tokens_per_step=1,
        lookahead=0,
        disk=None,
        disk_capacity=1000,
        num_states=0,
        kv_groups=(None,),
    ):
        self.text = text
        self.script = script
        if context_length is None:
            in_flight = max_step_tokens * plans_in_flight
            context_length = _context_that_fits(num_blocks, block_size, kv_groups, in_flight)
        self.info = WorkerInfo(
            block_size=block_size,
            num_blocks=num_blocks,
            context_length=context_length,
            vocab_size=text.vocabulary.size,
            fingerprint="scripted",
            max_step_tokens=max_step_tokens,
            efficient_step_tokens=efficient_step_tokens,
            max_steps_in_flight=plans_in_flight,
            lookahead=lookahead,
            num_states=num_states,
            block_bytes=8 * block_size,
            state_bytes=8 if num_states else 0,
            kv_format="scripted",
            kv_groups=kv_groups,
        )
        self.disk = disk  # a dict that stands for the disk tier
        self.disk_capacity = disk_capacity  # files
        self.disk_seconds_per_byte = 0.0  # which it reports, but doesn't take
        self.last_saved = []  # the keys that the latest step with any saves wrote
        self._last_used = dict.fromkeys(disk or ())  # the files' keys, in order of use
        self._has_read_disk = False
        self.forgotten = []
        self.read = []
        self.stops_early = False  # when a step is abandoned
        self.abandoned = []  # steps
        self.step_seconds = step_seconds
        self.token_seconds = token_seconds
        self.tokens_per_step = tokens_per_step
        self.steps = []
        self.prompts = []  # the text of each admission
        self.sequences = {}
        self.groups = {}  # the `NewSequence` that brought each one's prompt
        self.starts = 0
        self.load_seconds = 0.0
        self.load_stalls_after = math.inf  # seconds
        self.before_step = lambda step: None  # may call `kill`
        self.withholds = lambda new: False  # as when a grammar is still compiling
        self.fails = lambda new: False

    @property
    def computed_tokens(self):
        return sum(chunk.count for step in self.steps for chunk in step.chunks)

    def resize(self, num_blocks):
        """As when the next worker finds more or less memory. Call it while there is no worker."""
        info = self.info
        in_flight = info.max_step_tokens * info.max_steps_in_flight
        context = _context_that_fits(num_blocks, info.block_size, info.kv_groups, in_flight)
        self.info = msgspec.structs.replace(info, num_blocks=num_blocks, context_length=context)

    def kill(self):
        self._link.close()

    @asynccontextmanager
    async def open_worker(self):
        self.starts += 1
        self.sequences, self.groups = {}, {}
        self._slots, self._states = {}, {}
        self._link = _Link(self)
        yield self._link

    def run(self, step):
        for sequence in step.released:
            del self.sequences[sequence]
        for group in step.released_groups:
            del self.groups[group]
        for new in step.new_sequences:
            assert new.group not in self.groups
            if new.group is not None:
                self.groups[new.group] = new
            self._add_sequence(new)
        for fork in step.forks:
            first, own = self.groups[fork.group], msgspec.structs.asdict(fork)
            tokens = first.tokens[: first.prompt_length] + own.pop("generated")
            self._add_sequence(msgspec.structs.replace(first, tokens=tokens, **own))
        self._loads = {}
        saves = [op.key for op in step.operations if isinstance(op, SaveBlock | SaveState)]
        self.last_saved = saves or self.last_saved
        for operation in step.operations:
            self._operate(operation)
        skip = step.step in self.abandoned
        return [self._run_chunk(chunk, skip) for chunk in step.chunks]

    def take_disk_speed(self):
        has_read, self._has_read_disk = self._has_read_disk, False
        return self.disk_seconds_per_byte if has_read else None

    def load_model(self):
        if self.disk is None:
            return self.info
        return msgspec.structs.replace(
            self.info, disk=DiskContents(self.disk_capacity, list(self.disk))
        )

    def _operate(self, operation):
        match operation:
            case CopyBlock(source, target):
                self._slots[target] = dict(self._slots[source])
            case CopyState(source, target):
                # A step that was scheduled ahead of a load may copy a slot that has nothing yet.
                self._states[target] = self._states.get(source)
            case DropSaved(keys):
                for key in list(self.disk) if keys is None else keys:
                    self.disk.pop(key, None)
                    self._last_used.pop(key, None)
            case SaveBlock(block, key):
                self._save(key, dict(self._slots[block]))
            case SaveState(state, key):
                self._save(key, self._states[state])
            case TouchBlocks(keys):
                for key in filter(self._last_used.__contains__, keys):
                    self._last_used[key] = self._last_used.pop(key)
            case LoadBlock(block, key):
                self._loads[CacheLocation(block)] = key
            case LoadState(state, key):
                self._loads[CacheLocation(state, is_state=True)] = key
            case ReadKv(locations):
                self.read.append(array("q", itertools.chain(*map(self._dump, locations))).tobytes())
            case WriteKv(locations, data):
                values = iter(array("q", data))
                for location in locations:
                    if location.is_state:
                        self._states[location.index] = next(values)
                    else:
                        slots = itertools.islice(values, self.info.block_size)
                        self._slots[location.index] = dict(enumerate(slots))

    def _save(self, key, contents):
        self.disk[key], self._last_used[key] = contents, None
        if len(self._last_used) > self.disk_capacity:
            oldest = next(iter(self._last_used))
            del self._last_used[oldest]
            self.disk.pop(oldest, None)
            self.forgotten.append(oldest)

    def _dump(self, location):
        if location.is_state:
            return [self._states[location.index]]
        return [self._slots[location.index].get(slot, 0) for slot in range(self.info.block_size)]

    def _add_sequence(self, new):
        assert new.sequence not in self.sequences
        prompt = self.text.vocabulary.decode(new.tokens[: new.prompt_length])
        self.prompts.append(prompt)
        reply = self.script(prompt) if callable(self.script) else self.script
        endless = isinstance(reply, Endless)
        tokens = self.text.vocabulary.encode(reply.text if endless else reply)
        tokens += [] if endless else [min(self.text.stop_tokens)]
        self.sequences[new.sequence] = _Sequence(new, list(new.tokens), tokens, endless)

    def _run_chunk(self, chunk, skip):
        sequence = self.sequences[chunk.sequence]
        sequence.blocks += chunk.new_blocks
        assert all(block < self.info.num_blocks for block in chunk.new_blocks)
        end = chunk.start + chunk.count
        if self._waits_for_disk(sequence, chunk.start):
            return ChunkOutput(chunk.sequence, chunk.start)
        sequence.corrupted |= skip
        if skip and self.info.num_states and not sequence.has_pending_logits:
            self._states[sequence.new.state] = "corrupted"
        if skip or sequence.lost or not chunk.count or end > len(sequence.tokens):
            return ChunkOutput(chunk.sequence, chunk.start, lost=sequence.lost)
        if sequence.corrupted:  # It was scheduled after an abandoned step, and computes rubbish.
            return ChunkOutput(chunk.sequence, end)
        if self.info.num_states and not sequence.has_pending_logits:
            self._move_state(sequence, chunk.start, end)
        self._write(sequence, range(chunk.start, end))
        self._check(sequence, chunk.start, end)
        if self.fails(sequence.new):
            return ChunkOutput(chunk.sequence, end, error="scripted failure")
        prompt_logprobs = []
        if sequence.new.score_prompt:
            scored = sequence.tokens[chunk.start + 1 : min(end + 1, sequence.new.prompt_length)]
            prompt_logprobs = [self._score(sequence, token) for token in scored]
        tokens = []
        if chunk.sample and not self.withholds(sequence.new):
            assert end == len(sequence.tokens)
            tokens = self._sample(sequence, self.tokens_per_step + chunk.lookahead)
        sequence.has_pending_logits = chunk.sample and not tokens
        drafted = chunk.lookahead if tokens else 0  # Every draft token is accepted.
        self._write(sequence, range(end, end + drafted))
        if self.info.num_states and drafted:
            self._move_state(sequence, end, end + drafted)
        logprobs = [self._score(sequence, t) for t in tokens if sequence.new.logprobs is not None]
        return ChunkOutput(
            chunk.sequence, end + drafted, tokens, logprobs, prompt_logprobs, None, drafted
        )

    def _waits_for_disk(self, sequence, start):
        """As the real worker, it loads a few blocks a step."""
        if self._loads:
            visible = [CacheLocation(sequence.new.state, is_state=True)]
            for table, first in self._visible(sequence, start):
                visible += map(CacheLocation, table[first // self.info.block_size :])
            if own := [(each, self._loads[each]) for each in visible if each in self._loads]:
                sequence.loads, sequence.resumes_at = own, start
        for location, key in sequence.loads[:_LOADS_PER_STEP]:
            self._has_read_disk = True
            if self.disk.get(key, TORN) == TORN:
                sequence.lost = True
                self.disk.pop(key, None)
                self.forgotten.append(key)
            elif location.is_state:
                self._states[location.index] = self.disk[key]
            else:
                self._slots[location.index] = dict(self.disk[key])
        del sequence.loads[:_LOADS_PER_STEP]
        if not sequence.loads and start == sequence.resumes_at:
            sequence.resumes_at = None
        return sequence.resumes_at is not None

    def _move_state(self, sequence, start, end):
        slot = sequence.new.state
        assert slot < self.info.num_states
        assert not start or self._states[slot] == sequence.hash_through(start - 1), "wrong state"
        self._states[slot] = sequence.hash_through(end - 1)

    def _write(self, sequence, positions):
        size, groups = self.info.block_size, len(self.info.kv_groups)
        for group in range(groups):
            for index, kv in sequence.kv_by_block(positions.start, positions.stop, size, group):
                self._slots.setdefault(sequence.blocks[index * groups + group], {}).update(kv)

    def _visible(self, sequence, start):
        """Each group's block table, and the first position that a query at `start` sees in it."""
        groups = self.info.kv_groups
        for group, window in enumerate(groups):
            yield sequence.blocks[group :: len(groups)], max(0, start - window + 1) if window else 0

    def _check(self, sequence, start, end):
        """All that is new to the sequence, and the last slot of each block that it knew already."""
        size = self.info.block_size
        for group, (table, first) in enumerate(self._visible(sequence, start)):
            known = range(first // size * size + size - 1, sequence.checked, size)[:64]
            for position in known:
                found = self._slots[table[position // size]][size - 1]
                expected = sequence.hashes[position + 1] ^ group
                assert found == expected, f"wrong KV at position {position} of group {group}"
            for index, kv in sequence.kv_by_block(max(first, sequence.checked), end, size, group):
                found = self._slots[table[index]]
                assert kv.items() <= found.items(), f"wrong KV in block {index} of group {group}"
        sequence.checked = end

    def _sample(self, sequence, count):
        tokens = []
        for _ in range(count):
            position = len(sequence.tokens) - sequence.new.prompt_length
            tokens.append(sequence.reply[position % len(sequence.reply)])
            sequence.tokens.append(tokens[-1])
        return tokens

    def _score(self, sequence, token):
        others = (other for other in itertools.count() if other != token)
        ranked = itertools.chain([(token, 0.0)], ((other, -9999.0) for other in others))
        return TokenLogprobs(token, 0.0, list(itertools.islice(ranked, sequence.new.logprobs)))


class _Link:
    def __init__(self, worker):
        self._worker = worker
        self._send, self._receive = trio.open_memory_channel(math.inf)
        self._step, self._computing = None, trio.CancelScope()
        self._opened = trio.current_time()
        self._loaded = self._opened + worker.load_seconds

    def load_progress(self):
        return LoadProgress(min(trio.current_time() - self._opened, self._worker.load_stalls_after))

    def close(self):
        self._receive.close()

    async def send(self, message):
        if isinstance(message, Abandon):
            if self._worker.stops_early:
                self._worker.abandoned.append(message.step)
                if message.step == self._step:
                    self._computing.cancel()
            return
        try:
            await self._send.send(message)
        except trio.BrokenResourceError:
            raise WorkerDisconnected("killed by the test") from None

    async def receive(self):
        worker = self._worker
        if trio.current_time() < self._loaded:
            await trio.sleep_until(self._loaded)
        try:
            message = await self._receive.receive()
        except trio.ClosedResourceError:
            raise WorkerDisconnected("killed by the test") from None
        if isinstance(message, WorkerConfig):
            return worker.load_model()
        if isinstance(message, ShowStack | Profile):
            return Report(message.id, f"A scripted answer to {type(message).__name__}.")
        assert isinstance(message, SchedulerOutput)
        worker.steps.append(message)
        worker.before_step(message)
        count = sum(chunk.count for chunk in message.chunks)
        seconds = worker.step_seconds + worker.token_seconds * count if count else 0
        self._step = message.step
        with trio.CancelScope() as self._computing:
            await trio.sleep(seconds)
        if not self._send.statistics().open_receive_channels:
            raise WorkerDisconnected("killed by the test")
        outputs = worker.run(message)
        forgotten, worker.forgotten = worker.forgotten, []
        read, worker.read = worker.read, []
        speed = worker.take_disk_speed()
        return RunnerOutput(message.epoch, message.step, outputs, seconds, forgotten, read, speed)
