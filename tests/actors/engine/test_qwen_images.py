"""Tiny Qwens, from an image's file through the real scheduler to logits, against transformers.

The encoder is paused after each piece of its work, so chunks are cut short before every image.
"""

from contextlib import asynccontextmanager

import msgspec
import pytest
import torch
import trio

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.compute.layers import vision_encoder
from tercet.model.compute.worker import encoder_cache, serve
from tercet.model.compute.worker.sequence import WorkerSequence
from tercet.model.protocol import WorkerConfig
from tercet.model.text.text_model import TextModel
from tests.support.exactness import assert_close
from tests.support.harness import scripted_pipeline, socketless_client
from tests.support.pictures import data_url, noise
from tests.support.qwen_pictures import TinyQwen
from tests.support.scripted import ScriptedWorker

WIDE, TALL, LARGE = noise(1, (56, 24)), noise(2, (16, 40)), noise(3, (130, 100))
TWO_IMAGES = (("user", "Compare ", WIDE, TALL, ", please."),)
FLOAT32 = {"quantize": "none", "dtype": "float32", "device": "cpu", "threads": 1}
LETTERS = range(64, 90)  # Replies keep to these tokens, since a random model would pick any.


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    written = {}

    def model(model_type):
        if model_type not in written:
            written[model_type] = TinyQwen.write(tmp_path_factory.mktemp(model_type), model_type)
        return written[model_type]

    return model


@pytest.fixture(autouse=True)
def in_small_pieces(monkeypatch):
    monkeypatch.setattr(encoder_cache, "_SLICE_SECONDS", 0)
    monkeypatch.setattr(vision_encoder, "_PATCHES_AT_ONCE", 76)


class RealWorker(ScriptedWorker):
    """The scripted worker's link and faults, around the real runner."""

    def __init__(self, tiny, **info):
        super().__init__(TextModel.load(Checkpoint(tiny.folder)))
        self.tiny, self.sampled, self.pipeline = tiny, [], None
        self._config = WorkerConfig(str(tiny.folder), (), kv_memory=32 << 20, **FLOAT32)
        self.runner, told = serve.start(self._config)
        self.info = msgspec.structs.replace(told, **{"max_step_tokens": 19} | info)

    @asynccontextmanager
    async def open_worker(self):
        if self.starts:
            self.runner, _ = serve.start(self._config)
        async with super().open_worker() as link:
            yield link

    def run(self, step):
        for sequence in step.released:
            del self.sequences[sequence]
        self.sequences |= {new.sequence: new for new in (*step.new_sequences, *step.forks)}
        piped = msgspec.msgpack.decode(msgspec.msgpack.encode(step), type=type(step))
        return self.runner.run(piped).outputs

    @property
    def statistics(self):
        return self.pipeline.engine.statistics().scheduler


@pytest.fixture
def serving(monkeypatch):
    """Gives `ask`, which holds the logits of each token of each choice to transformers'."""

    @asynccontextmanager
    async def serving(worker):
        def noting(sequence, logits, sample=WorkerSequence.sample):
            before, row = list(sequence.tokens), logits.clone()
            token, score = sample(sequence, logits)
            worker.sampled.append((before, token, row))
            return token, score

        async def ask(messages, count=6, n=1):
            body = {"model": "any", "messages": [*map(chat_message, messages)], "n": n}
            body |= {"max_tokens": count, "seed": 0, "logit_bias": dict.fromkeys(LETTERS, 50)}
            response = await client.post("/v1/chat/completions", json=body)
            assert response.status_code == 200, response.text
            prompt = worker.tiny.inputs(*messages)["input_ids"][0].tolist()
            replies = [choice["message"]["content"] for choice in response.json()["choices"]]
            for reply in map(worker.text.vocabulary.encode, replies):
                rows = {(*before, token): row for before, token, row in worker.sampled}
                ours = [rows[(*prompt, *reply[: at + 1])] for at in range(count)]
                assert_close(torch.stack(ours), worker.tiny.logits(messages, reply))
            return replies[0], response.json()["usage"]

        monkeypatch.setattr(WorkerSequence, "sample", noting)
        async with (
            scripted_pipeline(worker) as worker.pipeline,
            socketless_client(worker.pipeline) as client,
        ):
            yield ask

    return serving


def chat_message(message):
    role, *parts = message
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": role, "content": content}


def cached(usage):
    return usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen4_moe"])
async def test_alone_in_chunks_after_a_snapshot_and_batched(models, serving, model_type):
    worker = RealWorker(models(model_type))
    async with serving(worker) as ask:
        reply, first = await ask(TWO_IMAGES)
        # Both images are cached whole, and yet they shift every later position.
        _, later = await ask((*TWO_IMAGES, ("assistant", reply), ("user", "And ", LARGE)))
        assert cached(later) > first["prompt_tokens"]
        assert len([new for step in worker.steps for new in step.new_sequences][-1].tiles) == 1

        worker.steps.clear()
        async with trio.open_nursery() as nursery:
            for parts in (["No image."], [TALL, "?"], ["Hm ", noise(4, (56, 24))]):
                nursery.start_soon(ask, [("user", *parts)], 12, 2)
        assert max(len(step.chunks) for step in worker.steps) > 3


async def test_another_image_of_the_same_shape_misses_the_cache(models, serving):
    async with serving(RealWorker(models("qwen3_5"))) as ask:
        await ask([("user", WIDE)])
        _, other = await ask([("user", noise(5, WIDE.size))])
    assert cached(other) == 1 + len("user\n")


@pytest.mark.parametrize("in_flight", [1, 2])
async def test_preempted(models, serving, in_flight):
    sizes = {"num_blocks": 4, "context_length": 128, "lookahead": 0}
    worker = RealWorker(models("qwen3_5"), max_steps_in_flight=in_flight, **sizes)
    async with serving(worker) as ask:
        async with trio.open_nursery() as nursery:
            for seed in (1, 2):
                nursery.start_soon(ask, [("user", "?" * seed, noise(seed, WIDE.size))], 60)
        assert worker.statistics.preemptions


@pytest.mark.parametrize("step", [3, 16, 24])  # in an encoding, in an image's tokens, in the reply
async def test_after_the_worker_has_been_replaced(models, serving, step):
    worker = RealWorker(models("qwen3_5"))
    worker.before_step = lambda each: each.step == step and worker.kill()
    async with serving(worker) as ask:
        await ask(TWO_IMAGES, 12)
    assert worker.starts == 2
