"""Real ranks over gloo, behind a real server."""

import json
import signal
import socket
from contextlib import closing

import httpx
import psutil
import pytest
import torch

from tests.support.deepseek_v4 import load_oracle, write_deepseek_v4
from tests.support.exactness import assert_close, expected_logits, random_tokens
from tests.support.http import raw_post
from tests.support.processes import has_ended, served, until
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_text import write_text_side

pytestmark = pytest.mark.e2e

FLOAT32 = ("--quantize", "none", "--dtype", "float32", "--kv-memory", "64MiB")
LETTERS = range(65, 91)
GREEDY = {"model": "any", "temperature": 0, "logit_bias": dict.fromkeys(LETTERS, 20)}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    write_text_side(folder)
    shape = {"hidden_size": 64, "num_attention_heads": 8, "max_position_embeddings": 8192}
    oracle = write_tiny_model(folder, "qwen2", **shape)
    with served(folder, "--tensor-parallel", 4, *FLOAT32) as server:
        yield server, oracle


def post(server, **body):
    reply = httpx.post(
        f"{server.url}/v1/completions", json=GREEDY | body, timeout=200, trust_env=False
    )
    assert reply.status_code == 200, reply.text
    return reply.json()


def stream(server, **body):
    url, body = f"{server.url}/v1/completions", GREEDY | body | {"stream": True}
    with httpx.stream("POST", url, json=body, timeout=200, trust_env=False) as reply:
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                yield json.loads(line[6:])["choices"][0]["text"]


def assert_exact(server, oracle, prompt):
    """Return the prompt with its reply, and how much of it was cached."""
    reply = post(server, prompt=prompt, max_tokens=4, logprobs=0)
    tokens = list(prompt)
    for logprob in reply["choices"][0]["logprobs"]["token_logprobs"]:
        logits = expected_logits(oracle, tokens)[-1]
        logits[LETTERS] += 20
        assert_close(torch.tensor(logprob), logits.log_softmax(0).max())
        tokens.append(int(logits.argmax()))
    assert len(tokens) == len(prompt) + 4
    return tokens, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_four_ranks_give_transformers_logits_and_copy_their_blocks(dense):
    server, oracle = dense
    first, _ = assert_exact(server, oracle, random_tokens(45, 1))
    _, cached = assert_exact(server, oracle, first[:40] + random_tokens(5, 2))
    assert cached == 40


def test_ranks_listen_on_loopback_alone(dense):
    ranks = dense[0].descendants()
    addresses = {c.laddr.ip for rank in ranks for c in rank.net_connections("tcp")}
    assert len(ranks) == 4
    assert addresses == {"127.0.0.1"}


def test_an_abort_frees_every_rank_and_leaves_them_in_step(dense):
    server, oracle = dense
    body = GREEDY | {"prompt": random_tokens(5000, 3), "max_tokens": 3000}
    computed = server.metric("tercet_computed_tokens_total")
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(raw_post("/v1/completions", body))
        until(lambda: server.metric("tercet_computed_tokens_total") > computed)
        assert server.metric("tercet_kv_blocks_held") > 0
    until(lambda: server.metric("tercet_kv_blocks_held") == 0)
    assert server.metric("tercet_computed_tokens_total") < computed + 7000
    assert_exact(server, oracle, random_tokens(20, 4))
    assert server.metric("tercet_worker_restarts_total") == 0


def test_deepseek_v4_on_two_ranks_resumes_a_snapshot_and_survives_a_ranks_death(tmp_path):
    oracle = load_oracle(write_deepseek_v4(tmp_path))
    with served(tmp_path, "--tensor-parallel", 2, *FLOAT32) as server:
        first, _ = assert_exact(server, oracle, random_tokens(45, 1))
        _, cached = assert_exact(server, oracle, first + random_tokens(5, 2))
        assert cached == len(first) - 1

        leader, follower = ranks = server.descendants()
        assert follower.parent() == leader
        prompt, before = random_tokens(9, 5), server.metric("tercet_computed_tokens_total")
        with closing(stream(server, prompt=prompt, max_tokens=10_000)) as pieces:
            text = next(pieces)
            follower.send_signal(signal.SIGKILL)
            until(lambda: all(map(has_ended, ranks)))
            # A token is a letter, so those past this many can only be the next group's.
            written = server.metric("tercet_computed_tokens_total") - before
            while len(text) < written + 5:
                text += next(pieces)
        assert text == "".join(stream(server, prompt=prompt, max_tokens=len(text)))
        assert server.metric("tercet_worker_restarts_total") == 1

        ranks = server.descendants()
        psutil.Process(server.process.pid).kill()
        until(lambda: all(map(has_ended, ranks)))
        assert len(ranks) == 2
