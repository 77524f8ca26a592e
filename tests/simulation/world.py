"""One seed's run of the real actors on the mock clock, over the scripted worker.

The seed decides the worker's shape, the clients, the faults, and the order in which trio runs
its tasks. So a failure replays from its seed.
"""

import logging
import math
import random
from collections import Counter
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from unittest import mock

import trio
import trio.testing

from tercet.actors.engine.local import open_engine
from tercet.actors.engine.scheduler.scheduler import Scheduler
from tercet.actors.pipeline import Pipeline
from tercet.model.protocol import DropSaved, LoadBlock, LoadState
from tercet.wire.errors import Cancelled
from tests.simulation.clients import FAULTY, POISON, PROSE, STALL_SECONDS, Chatter, Client, script
from tests.support.harness import completion, engine_config, leftovers, run, scripted_pipeline
from tests.support.mock_time import all_tasks, run_inline
from tests.support.scripted import TORN, ScriptedWorker

_STEP_SECONDS = 0.01
_STEP_TIMEOUT = 2.0
_DEADLOCK_SECONDS = 1000
_SETTLING_SECONDS = 300  # in which a load that hangs is given up
_MOST_STEPS = 5000
_KV_GROUPS = [(None,), (None,), (None,), (None, 8), (13,), (None, 5, 5), (None, 6, 20)]


class World:
    def __init__(self, text, seed):
        rng = self.rng = random.Random(seed)
        self.seen = Counter()  # what happened, by name
        self.credit = rng.choice([2, 8, 64])
        self.group_tokens = rng.choice([1, 2**15])
        self.worker = _draw_worker(text, rng)
        self.worker.before_step = self._before_step
        self.worker.fails = lambda new: self._ending(new) == FAULTY
        self._open_worker, self.worker.open_worker = self.worker.open_worker, self._open_reluctantly
        self.limits = {
            "max_running": rng.choice([1, 3, 64]),
            "max_waiting": rng.choice([4, 64, 64]),
            "stall_timeout": STALL_SECONDS,
        }
        # Three deaths can fail a request that caused none. Only a storm has as many by chance.
        self.fate = rng.choice(["calm", "deaths", "deaths", "storm", "poison"])
        deaths = {"deaths": rng.choice([1, 2]), "storm": 6}.get(self.fate, 0)
        self._faults = [rng.choice([self._kill, self._kill, self._hang]) for _ in range(deaths)]
        others = [self._restart, self._flush, self._cancel, self._damage_disk, self._hold]
        self._faults += [*rng.sample(others, 2), *[self._shut_down] * (rng.random() < 0.15)]
        endings = [POISON * (self.fate == "poison"), FAULTY * (rng.random() < 0.2)]
        endings += [""] * rng.randrange(1, 6)
        self.clients = [Client.draw(rng, *numbered) for numbered in enumerate(endings)]
        self.chatters = [Chatter.draw(rng, number) for number in range(rng.choice([0, 0, 1, 2]))]
        self._idle_faults = [self._restart, self._flush, self._damage_disk, self._hold]
        self._idle_faults += [self._kill] * (self.fate in ("calm", "storm"))
        self._idle_step = trio.Event()
        self.errors = []  # from the log
        self._first_num_blocks = self.worker.info.num_blocks
        self._contexts = {self.worker.info.context_length}  # that the workers have had
        self._hangs = False
        self._poisoned, self._poisoned_groups, self._cancelled = set(), set(), set()

    async def run(self):
        before = all_tasks()
        with trio.fail_after(_DEADLOCK_SECONDS):
            if self.worker.disk is not None and self.rng.random() < 0.6:
                await self._run_earlier_server()
            config = engine_config(self.worker, _STEP_TIMEOUT, **self.limits)
            async with open_engine(replace(config, idle_prefill=True)) as engine:
                self.pipeline = Pipeline(engine)
                await trio.testing.wait_all_tasks_blocked()
                at_rest = len(all_tasks())
                async with trio.open_nursery() as nursery:
                    for client in [*self.clients, *self.chatters]:
                        nursery.start_soon(client.run, self.pipeline)
                    for fault in self._faults:
                        nursery.start_soon(self._later, self.rng.random() * 0.6, fault)
                    if self.chatters and self.rng.random() < 0.5:
                        nursery.start_soon(self._disturb_idle_prefill)
                await trio.sleep(_SETTLING_SECONDS)
                assert engine.healthy and not leftovers(self.pipeline, self.worker)
                assert len(all_tasks()) == at_rest
                self.seen["preemption"] += engine.statistics().scheduler.preemptions
        assert all_tasks() == before

    def check(self):
        for client in self.clients:
            client.check(self._contexts)
            if client.error is not None:
                assert self._deserved(client), client
            self.seen["hang-up" if client.left else getattr(client.error, "status", 200)] += 1
        for chatter in self.chatters:
            chatter.check(self._contexts)
            assert chatter.error is None or self._deserved(chatter), chatter
        assert not any("its next turn" in line for line in self.errors), self.errors
        blamed = Counter(line.split()[0] for line in self.errors if line.startswith("req_"))
        assert max(blamed.values(), default=1) == 1, self.errors
        self.seen["stateful" if self.worker.info.num_states else "paged"] += 1
        self.seen["sliding window"] += any(self.worker.info.kv_groups)
        self.seen[f"{self.worker.info.max_steps_in_flight} in flight"] += 1

    def _deserved(self, client):
        id = client.caller.request_id
        match client.error.status:
            case 400:
                return client.prompt_tokens > min(self._contexts)
            case 408:
                return max(client.pauses, default=0) > STALL_SECONDS
            case 429:
                replies = sum(len(each.prompts) for each in self.clients) + len(self.chatters)
                return replies > self.limits["max_waiting"]
            case 499:
                return id in self._cancelled
            case 500 if not any(line.startswith(id + " ") for line in self.errors):
                return False
            case 500 if not client.is_harmful:
                return self.fate == "storm" and any(f"{id} was running" in e for e in self.errors)
            case 500:
                return True
            case 503:
                return self.seen["shutdown"] > 0
        return False

    def _ending(self, new):
        return self.worker.text.vocabulary.decode([new.tokens[new.prompt_length - 1]])

    def _before_step(self, step):
        assert len(self.worker.steps) < _MOST_STEPS, "it schedules for ever"
        self.worker.step_seconds = 10**6 if self._hangs else _STEP_SECONDS
        self._hangs &= not any(chunk.count for chunk in step.chunks)
        for operation in step.operations:
            if isinstance(operation, LoadBlock | LoadState):
                self.seen["state loaded"] += isinstance(operation, LoadState)
                self.seen["torn file read"] += self.worker.disk.get(operation.key) == TORN
            self.seen["states thinned"] += isinstance(operation, DropSaved) and bool(operation.keys)
        for new in step.new_sequences:
            if self._ending(new) == POISON:
                self._poisoned.add(new.sequence)
                self._poisoned_groups.add(new.group)
        self._poisoned.update(f.sequence for f in step.forks if f.group in self._poisoned_groups)
        if any(chunk.sequence in self._poisoned and chunk.sample for chunk in step.chunks):
            self.seen["poison"] += 1
            self.worker.kill()

    @asynccontextmanager
    async def _open_reluctantly(self):
        if self.worker.starts:
            self.worker.load_seconds = self.rng.choice([0, 0.05])
            if not self.seen["hung load"] and self.rng.random() < 0.05:
                self.seen["hung load"] += 1
                self.worker.load_seconds, self.worker.load_stalls_after = math.inf, 0
            if self.seen["failed start"] < 3 and self.rng.random() < 0.2:
                self.seen["failed start"] += 1
                raise OSError("no more processes")
            self._change_memory()
            self._tear_last_writes(self.worker)
        async with self._open_worker() as link:
            yield link

    def _change_memory(self):
        share = self.rng.choice([1, 1, 2, 3])
        self.worker.resize(self._first_num_blocks // share)
        self._contexts.add(self.worker.info.context_length)
        self.seen["less memory"] += share > 1

    async def _run_earlier_server(self):
        """It leaves the start of some prompts on the disk, and is killed."""
        info, shape = self.worker.info, ("block_size", "num_blocks", "num_states", "kv_groups")
        shape = {name: getattr(info, name) for name in shape}
        earlier = ScriptedWorker(self.worker.text, "", disk=self.worker.disk, **shape)
        async with scripted_pipeline(earlier) as pipeline:
            for length in (9, 17, self.rng.randrange(18, 42)):
                await run(pipeline, completion(PROSE[:length]), owner="A")
        self._tear_last_writes(earlier)

    def _tear_last_writes(self, worker):
        """The worker was killed while it wrote one file, and before it began the next ones."""
        disk = self.worker.disk or {}
        if keys := [key for key in worker.last_saved if key in disk]:
            torn, *unwritten = keys[self.rng.randrange(len(keys)) :]
            disk[torn] = TORN
            for key in unwritten:
                disk.pop(key, None)
            self.seen["kill in mid-write"] += 1

    async def _later(self, delay, fault):
        await trio.sleep(delay)
        if self.pipeline.jobs:
            await fault()

    async def _disturb_idle_prefill(self):
        with trio.move_on_after(100):
            await self._idle_step.wait()
            await trio.sleep(self.rng.random() * _STEP_SECONDS)
            fault = self.rng.choice(self._idle_faults)
            self.seen[f"{fault.__name__.lstrip('_')} in idle prefill"] += 1
            await fault()

    def watch(self, schedule):
        """Wrap `Scheduler.schedule` in the checks that every step must pass."""

        def checked(scheduler, epoch, now):
            made = schedule(scheduler, epoch, now)
            sequences = [*scheduler.waiting, *scheduler.running]
            # The worker may stand idle only if every sequence waits for its own reader.
            if not scheduler._in_flight:
                assert all(s.job.paused for s in sequences), "it waits in vain"
            idle = {s.id for s in sequences if s.job.caller.via == "idle"}
            if made and any(chunk.sequence in idle for chunk in made.chunks):
                assert len(sequences) == 1, "idle prefill delays a request"
                self.seen["idle prefill"] += 1
                self._idle_step.set()
            in_flight = (s for _, its_sequences in scheduler._in_flight for s in its_sequences)
            if sequences and any(s.finished and s.job.caller.via == "idle" for s in in_flight):
                self.seen["request in idle prefill"] += 1
            return made

        return checked

    async def _kill(self):
        self.seen["death"] += 1
        self.worker.kill()

    async def _hang(self):
        self.seen["hang"] += 1
        self._hangs = True

    async def _restart(self):
        self.pipeline.engine.worker.restart()

    async def _flush(self):
        self.pipeline.engine.flush_cache()

    async def _cancel(self):
        job = self.rng.choice(list(self.pipeline.jobs))
        self._cancelled.add(job.id)
        job.abort(Cancelled("The operator cancelled it."))

    async def _damage_disk(self):
        for key in list(self.worker.disk or ()):
            if self.rng.random() < 0.5:
                del self.worker.disk[key]

    async def _hold(self):
        self.pipeline.engine.allow_steps(0)
        await trio.sleep(0.1)
        self.pipeline.engine.allow_steps(None)

    async def _shut_down(self):
        self.seen["shutdown"] += 1
        await self.pipeline.drain(self.rng.choice([0, 0.1, 30]))


def _draw_worker(text, rng):
    plans_in_flight, num_states = rng.choice([1, 2, 3]), rng.choice([0, 0, 0, 0, 2, 4, 16])
    block_size = rng.choice([4, 16])
    kv_groups = (None,) if num_states else rng.choice(_KV_GROUPS)
    worker = ScriptedWorker(
        text,
        script,
        block_size=block_size,
        num_blocks=rng.choice([96, 160, 1024]) // block_size * len(kv_groups),
        max_step_tokens=rng.choice([8, 32, 100]),
        plans_in_flight=plans_in_flight,
        lookahead=rng.choice([0, 5]),
        disk=rng.choice([None, {}, {}]),
        disk_capacity=rng.choice([12, 1000, 1000]),
        num_states=num_states,
        kv_groups=kv_groups,
    )
    worker.disk_seconds_per_byte = rng.choice([0, 0, 0, 1e-3])
    worker.stops_early = rng.random() < 0.5
    worker.withholds = lambda new: rng.random() < 0.05
    return worker


class _Collector(logging.Handler):
    def __init__(self, lines):
        super().__init__(logging.ERROR)
        self._lines = lines

    def emit(self, record):
        self._lines.append(record.getMessage())


def simulate(text, seed):
    """Return the world once it has passed every check."""
    world, logger = World(text, seed), logging.getLogger("tercet")
    with ExitStack() as patches:
        for target, value in {
            "tercet.actors.job.CREDIT": world.credit,  # so that short replies can run out of it
            "tercet.actors.engine.scheduler.scheduler.Scheduler.schedule": world.watch(
                Scheduler.schedule
            ),
            "tercet.actors.engine.scheduler.scheduler._GROUP_TOKENS_PER_STEP": world.group_tokens,
            # These are scaled down to the prompts' length.
            "tercet.actors.engine.kv_cache.snapshots.SNAPSHOT_INTERVAL": 32,
            "tercet.actors.engine.kv_cache.snapshots.SNAPSHOT_SPACING": 4,
            "tercet.actors.engine.kv_cache.resume_points.LONGEST_MESSAGE": 8,
            "tercet.actors.engine.kv_cache.saved_snapshots.LEAST_TOKENS_PER_STATE": 3,
            "tercet.actors.engine.idle_prefill._LEAST_TOKENS": 4,
            "trio.to_thread.run_sync": run_inline,
            # As trio's own hook for hypothesis does.
            "trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING": True,
            "trio._core._run._r": random.Random(seed),
        }.items():
            patches.enter_context(mock.patch(target, value))
        patches.enter_context(mock.patch.object(logger, "handlers", [_Collector(world.errors)]))
        try:
            trio.run(world.run, clock=trio.testing.MockClock(autojump_threshold=0))
            world.check()
        except BaseException as failure:
            failure.add_note(f"To replay it: python -m tests.simulation --first {seed} --seeds 1")
            raise
    return world
