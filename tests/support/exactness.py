"""Holds any checkpoint's float32 logits to transformers', however its tokens reach the network.

`oracle` is the transformers model. The checkpoint needs a text side to be served.
"""

import random
from contextlib import asynccontextmanager
from dataclasses import replace
from unittest import mock

import msgspec
import torch
import trio

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.compute.worker import serve as worker
from tercet.model.compute.worker.sequence import WorkerSequence
from tercet.model.protocol import SchedulerOutput, WorkerConfig
from tercet.model.text.text_model import TextModel
from tests.support.batches import make_batch
from tests.support.harness import scripted_server

TOLERANCE = 1e-3
_STEP_TOKENS = 41  # so that chunks end inside blocks, groups and windows
_POOL_BLOCKS = 6
_WINDOW_BLOCKS = 5  # A short window needs fewer, but two prompts must be able to start together.
# Replies keep to these tokens, since a random model would also pick markers and unused ones.
_ORDINARY, _BIAS = range(32, 96), 20


def expected_logits(oracle, tokens):
    with torch.no_grad():
        return oracle(torch.tensor([tokens]), use_cache=False).logits[0]


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=TOLERANCE)


def random_tokens(count, seed):
    return random.Random(seed).choices(range(256), k=count)


def assert_network_is_exact(network, oracle):
    """At every position: alone, and then in ragged chunks beside other sequences.

    Some of those chunks end in draft tokens, which are rejected.
    """
    texts = [random_tokens(count, seed) for seed, count in enumerate((110, 45, 12))]
    expected = [expected_logits(oracle, text) for text in texts]
    width = -(-110 // network.block_size)
    groups = len(network.kv_groups)
    network.allocate_kv(3 * width * groups, 3)
    for slot in range(3 if network.state_bytes else 0):
        network.state(slot).fill_(255)  # NaN, if a new sequence reads its slot

    def run(*steps):
        """Each step gives some of the sequences a number of new tokens."""
        done, logits = [0, 0, 0], [[], [], []]
        for counts in steps:
            drafts = {
                n: random_tokens(9 if (n + count) % 2 else 0, n) for n, count in counts.items()
            }
            chunks = [
                (texts[n][done[n] :][:count] + drafts[n], done[n], range(3 * width)[::-1][n::3])
                for n, count in counts.items()
            ]
            deferred = [(i, n) for i, n in enumerate(counts) if drafts[n] and network.state_bytes]
            slots = torch.tensor([2 - n for n in counts], dtype=torch.int32)
            batch = make_batch(chunks, groups=groups)
            batch = replace(batch, states=slots, deferred=tuple(i for i, _ in deferred))
            with torch.inference_mode():
                rows = network.logits(network.forward(batch))
                if deferred:
                    network.commit([counts[n] for _, n in deferred])
            for n, part in zip(counts, rows.split([len(c[0]) for c in chunks]), strict=True):
                logits[n].append(part[: counts[n]])
                done[n] += counts[n]
        return [torch.cat(parts) for parts in logits if parts]

    assert_close(run({0: 110})[0], expected[0])
    steps = [{0: 33, 1: 40, 2: 1}, {2: 1, 0: 1, 1: 1}, {1: 3, 2: 2, 0: 70}, {0: 5, 2: 7}]
    for actual, wanted in zip(run(*steps, {1: 1, 0: 1, 2: 1}), expected, strict=True):
        assert_close(actual, wanted)


class InProcessWorker:
    """The real network and runner, without their process. It can stand in for a scripted worker.

    `info` overrides what the scheduler is told, such as the size of the pool.
    """

    def __init__(self, folder, config=(), **info):
        self.text = TextModel.load(Checkpoint(folder))
        self.steps = []
        self.sequences = set()
        settings = {"quantize": "none", "dtype": "float32", "device": "cpu", "threads": 1}
        settings |= {"kv_memory": 8 << 20, **dict(config)}
        self._runner, told = worker.start(
            WorkerConfig(str(folder), tuple(self.text.stop_tokens), **settings)
        )
        self.info = msgspec.structs.replace(told, **info)

    def close_disk(self):
        """Wait until the disk cache has written all its files."""
        self._runner._disk.close()

    @asynccontextmanager
    async def open_worker(self):
        self._send, self._receive = trio.open_memory_channel(8)
        yield self

    async def send(self, message):
        if isinstance(message, WorkerConfig | SchedulerOutput):
            await self._send.send(message)

    async def receive(self):
        step = await self._receive.receive()
        if isinstance(step, WorkerConfig):
            return self.info
        self.steps.append(step)
        self.sequences -= set(step.released)
        self.sequences |= {new.sequence for new in (*step.new_sequences, *step.forks)}
        return self._runner.run(step)


async def assert_server_is_exact(folder, oracle):
    """Over HTTP, through the real scheduler: alone, batched, chunked, cached and preempted."""
    link = InProcessWorker(folder, max_step_tokens=_STEP_TOKENS)
    block, groups = link.info.block_size, len(link.info.kv_groups)
    num_blocks = _POOL_BLOCKS + (groups - 1) * _WINDOW_BLOCKS
    link.info = msgspec.structs.replace(
        link.info, num_blocks=num_blocks, context_length=_POOL_BLOCKS * block
    )
    async with scripted_server(link) as server:
        await _complete(server, oracle, [random_tokens(11, 1)])

        await _complete(server, oracle, [random_tokens(count, count) for count in (2, 9, 14)])
        assert max(len(step.chunks) for step in link.steps) == 3, "nothing was batched"

        prompt = random_tokens(max(2 * _STEP_TOKENS, 2 * block) + 9, 2)
        (conversation,), _ = await _complete(server, oracle, [prompt])
        _, usage = await _complete(server, oracle, [conversation + random_tokens(13, 3)])
        assert usage["prompt_tokens_details"]["cached_tokens"] >= 2 * block, "the cache missed"

        # These two fill the pool, and need more of it after their sixth token.
        crowd = [random_tokens(_POOL_BLOCKS // 2 * block - 6, seed) for seed in (4, 5)]
        await _complete(server, oracle, crowd, count=12)
        assert server.pipeline.engine.statistics().scheduler.preemptions, "nothing was preempted"


async def _complete(server, oracle, prompts, count=5):
    """Check the logits that the sampler got, and the logprobs that the client got."""
    seen, sample = [], WorkerSequence.sample

    def watch(sequence, logits):
        before, row = list(sequence.tokens), logits.clone()
        token, score = sample(sequence, logits)
        seen.append(([*before, token], row))
        return token, score

    body = {"model": "any", "prompt": prompts, "max_tokens": count, "ignore_eos": True}
    body |= {"temperature": 0, "logprobs": 0, "logit_bias": dict.fromkeys(_ORDINARY, _BIAS)}
    with mock.patch.object(WorkerSequence, "sample", watch):
        reply = await server.client.post("/v1/completions", json=body)
    assert reply.status_code == 200, reply.text
    texts = []
    for prompt, choice in zip(prompts, reply.json()["choices"], strict=True):
        own = [(text, row) for text, row in seen if text[: len(prompt)] == prompt][:count]
        text = own[-1][0]
        assert len(text) == len(prompt) + count
        expected = expected_logits(oracle, text)[len(prompt) - 1 : -1]
        assert_close(torch.stack([row for _, row in own]), expected)
        expected[:, _ORDINARY] += _BIAS
        logprobs = expected.log_softmax(1)[range(count), text[len(prompt) :]]
        assert_close(torch.tensor(choice["logprobs"]["token_logprobs"]), logprobs)
        texts.append(text)
    return texts, reply.json()["usage"]
