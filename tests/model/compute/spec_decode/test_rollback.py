"""Speculation with recurrent state. `assert_network_is_exact` also rolls back every family."""

import random

import pytest
import torch

from tercet.model.compute.backends.cpu.backend import NativeBackend
from tercet.model.compute.spec_decode.speculator import Speculator
from tercet.model.compute.worker.runner import ModelRunner
from tests.support.backends import NATIVE
from tests.support.deepseek_v4 import write_deepseek_v4
from tests.support.exactness import InProcessWorker, random_tokens
from tests.support.harness import scripted_server
from tests.support.networks import network_of
from tests.support.speculation import KnowingProposer
from tests.support.steps import Driver, admission
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_text import write_text_side


def knowing(texts):
    return Speculator([KnowingProposer(texts, random.Random(0))], clock=lambda: 0)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    write_text_side(folder := tmp_path_factory.mktemp("hybrid"))
    write_tiny_model(folder, "qwen3_5_moe", linear_value_head_dim=40)
    return folder


@pytest.fixture(scope="module")
def deepseek_v4(tmp_path_factory):
    return write_deepseek_v4(tmp_path_factory.mktemp("deepseek"))


@pytest.mark.parametrize("model", ["hybrid", "deepseek_v4"])
@pytest.mark.parametrize("build", NATIVE)
def test_logprobs_and_states_have_the_same_bits_as_without_drafts(request, model, build):
    prompts, length = [[5], random_tokens(9, 1), random_tokens(50, 2)], 70

    def generate(speculator):
        network = network_of(request.getfixturevalue(model), NativeBackend(build, torch.int8, 2))
        runner = ModelRunner(network, 16, None, speculator, num_states=3)
        driver, counts = Driver(runner.run, network.block_size, 16), []
        for n, prompt in enumerate(prompts):
            driver.admit(admission(n, prompt, temperature=1.0, logprobs=2, state=2 - n))
        while room := {n: length - len(t) for n, t in driver.tokens.items() if len(t) < length}:
            # The longest prompt is still in prefill while the others have drafts.
            is_decode = {n: len(driver.tokens[n]) - driver.computed[n] == 1 for n in room}
            chunks = [
                driver.next_chunk(n, 7, (), min(15, room[n] - 1) * is_decode[n]) for n in room
            ]
            counts += [(each.proposed, len(each.tokens) - 1) for each in driver.step(*chunks)]
        return driver, counts, torch.stack([network.state(slot) for slot in range(3)])

    plain, _, plain_states = generate(None)
    speculating, counts, states = generate(knowing(list(plain.tokens.values())))
    assert any(0 < accepted < proposed for proposed, accepted in counts)
    assert any(accepted == 0 < proposed for proposed, accepted in counts)
    assert speculating.logprobs == plain.logprobs
    assert torch.equal(states, plain_states)


async def test_replies_have_the_same_bits_through_snapshots_preemption_abort_and_restart(hybrid):
    async def converse(speculator):
        link = InProcessWorker(hybrid, {"quantize": "int8"}, num_blocks=6, context_length=192)
        link._runner._speculator, replies = speculator, []
        async with scripted_server(link) as server:

            def body(prompts, count):
                fields = {"model": "any", "prompt": prompts, "max_tokens": count, "seed": 1}
                fields |= {"logit_bias": dict.fromkeys(range(32, 90), 20), "ignore_eos": True}
                return fields | {"logprobs": 0}

            async def complete(*prompts, count=30):
                reply = (
                    await server.client.post("/v1/completions", json=body(prompts, count))
                ).json()
                for prompt, choice in zip(prompts, reply["choices"], strict=True):
                    tokens = link.text.vocabulary.encode(choice["text"])
                    replies.append((prompt + tokens, choice["logprobs"]))
                return reply

            await complete(random_tokens(20, 0))
            second = await complete([*replies[0][0], 1, 2, 3])
            assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == 49
            await complete(random_tokens(85, 1), random_tokens(85, 2))
            assert server.pipeline.engine.statistics().scheduler.preemptions

            for interrupt in ("abort", "restart"):
                prompt = random_tokens(10, interrupt)
                stream = body([prompt], 150) | {"stream": True}
                async with server.client.stream("POST", "/v1/completions", json=stream) as response:
                    lines = response.aiter_lines()
                    await anext(lines)
                    if interrupt == "restart":
                        server.pipeline.engine.worker.restart()
                        assert "error" not in "".join([line async for line in lines])
                    await lines.aclose()
                await complete(prompt, count=150)
        return replies, second["tercet"]["spec"]

    plain, _ = await converse(Speculator())
    speculating, counts = await converse(knowing([text for text, _ in plain]))
    assert 0 < counts["accepted"] < counts["proposed"]
    assert speculating == plain
