"""Real networks with state, restarted over the files that they wrote."""

import random

import pytest

from tests.support.deepseek_v4 import write_deepseek_v4
from tests.support.exactness import InProcessWorker
from tests.support.harness import scripted_server
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_text import write_text_side

TOKENS = random.Random(0).choices(range(32, 96), k=345)
FIRST, SECOND = TOKENS[:301], TOKENS  # The second goes on from the first's prompt, not its reply.


async def complete(server, prompt):
    """Return the likeliest logprobs at each position, and how much of the prompt was cached."""
    body = {"model": "any", "prompt": prompt, "max_tokens": 4, "ignore_eos": True}
    reply = await server.client.post("/v1/completions", json=body | {"seed": 1, "logprobs": 5})
    logprobs = reply.json()["choices"][0]["logprobs"]["top_logprobs"]
    return logprobs, reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("model_type", ["qwen3_5", "deepseek_v4"])
async def test_a_restored_conversation_has_the_bits_of_a_cold_one(tmp_path, model_type):
    """torch's rounding depends on how a prompt is cut, so all runs are cut at the same places."""
    folder, files = tmp_path / "model", tmp_path / "kv"
    if model_type == "deepseek_v4":
        write_deepseek_v4(folder)
    else:
        write_text_side(folder)
        write_tiny_model(folder, model_type)

    async def start_and_complete(prompt):
        config = {"kv_disk": 1 << 30, "kv_disk_dir": str(files)}
        worker = InProcessWorker(folder, config, max_step_tokens=30)
        async with scripted_server(worker) as server:
            reply = await complete(server, prompt)
        worker.close_disk()
        return reply

    def states():
        return [path for path in files.iterdir() if len(path.name) > 60]

    async with scripted_server(InProcessWorker(folder, max_step_tokens=30)) as server:
        cold, _ = await complete(server, SECOND)
    await start_and_complete(FIRST)
    (state,) = states()
    assert await start_and_complete(SECOND) == (cold, 300)
    state.write_bytes(state.read_bytes()[:1000])  # as a kill in the middle of its write leaves it
    assert await start_and_complete(SECOND) == (cold, 0)


@pytest.mark.parametrize("model_type", ["gemma4_text", "inkling2_loop", "qwen4_moe", "glm_moe_dsa"])
async def test_windows_and_index_keys_are_restored_too(tmp_path, model_type):
    write_text_side(folder := tmp_path / "model")
    write_tiny_model(folder, model_type)

    async def start_and_complete(prompt, **config):
        worker = InProcessWorker(folder, config | {"quantize": "int8"})
        async with scripted_server(worker) as server:
            reply = await complete(server, prompt)
        if config:
            worker.close_disk()
        return reply

    disk = {"kv_disk": 1 << 30, "kv_disk_dir": str(tmp_path / "kv")}
    cold, _ = await start_and_complete(SECOND)
    await start_and_complete(FIRST, **disk)
    restored, cached = await start_and_complete(SECOND, **disk)
    assert restored == cold
    assert cached >= 288  # the first prompt's whole blocks
