"""A tiny Qwen and its mmproj file from llama.cpp's converter, in Tercet and in llama-server."""

import anthropic
import openai
import pytest
import torch

from tests.support.exactness import assert_close
from tests.support.llama import llama_server
from tests.support.pictures import data_url, in_base64, noise
from tests.support.processes import served
from tests.support.qwen_pictures import FOR_LLAMA_CPP, TinyQwen

pytestmark = pytest.mark.e2e

# No engine scales these, which are whole tokens and as long as `--image-size` lets them be.
WIDE, TALL = noise(1, (48, 24)), noise(2, (32, 48))
PARTS = ("Compare ", WIDE, " with ", TALL, ", please.")
FLOAT32 = ("--quantize", "none", "--dtype", "float32", "--device", "cpu")
REPLY_TOKENS = 8
PRINTABLE_TOKENS = 94  # the first of the vocabulary


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    tiny = TinyQwen.write(tmp_path_factory.mktemp("qwen"), "qwen3_5_moe", **FOR_LLAMA_CPP)
    # Greedy replies keep to printable ASCII, since llama-server refuses to send broken UTF-8.
    tiny.oracle.lm_head.weight.data[PRINTABLE_TOKENS:] = 0
    tiny.oracle.save_pretrained(tiny.folder)
    tiny.convert("f32")
    return tiny


def content(text_type, image_part):
    return [{"type": text_type, "text": p} if isinstance(p, str) else image_part(p) for p in PARTS]


def greedy_chat(server):
    """The reply's text, and its tokens' logprobs."""
    parts = content("text", lambda p: {"type": "image_url", "image_url": {"url": data_url(p)}})
    reply = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any").chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": parts}],
        temperature=0,
        max_tokens=REPLY_TOKENS,
        logprobs=True,
        top_logprobs=1,
    )
    (choice,) = reply.choices
    return choice.message.content, torch.tensor([each.logprob for each in choice.logprobs.content])


@pytest.fixture(scope="module")
def expected(tiny):
    """The logprobs of transformers' greedy reply."""
    reply, logprobs = [], []
    for _ in range(REPLY_TOKENS):
        best = tiny.logits([("user", *PARTS)], [*reply, 0])[-1].log_softmax(0).max(0)
        reply, logprobs = [*reply, int(best.indices)], [*logprobs, best.values]
    return torch.stack(logprobs)


def test_a_model_and_the_mmproj_beside_it_in_every_dialect(tiny, expected):
    with served(tiny.folder / "gguf", *FLOAT32, "--image-size", 48) as server:
        text, logprobs = greedy_chat(server)
        assert_close(logprobs, expected)

        parts = content("input_text", lambda p: {"type": "input_image", "image_url": data_url(p)})
        response = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any").responses.create(
            model="any",
            input=[{"role": "user", "content": parts}],
            temperature=0,
            max_output_tokens=REPLY_TOKENS,
        )
        assert response.output_text == text

        source = {"type": "base64", "media_type": "image/png"}
        parts = content(
            "text", lambda p: {"type": "image", "source": source | {"data": in_base64(p)}}
        )
        message = anthropic.Anthropic(base_url=server.url, api_key="any").messages.create(
            model="any",
            messages=[{"role": "user", "content": parts}],
            max_tokens=REPLY_TOKENS,
            extra_body={"temperature": 0},
        )
        assert message.content[0].text == text


def test_llama_server_reads_the_same_files_alike(tiny, expected):
    files = tiny.folder / "gguf"
    exact = ("--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32")
    options = ("--mmproj", files / "mmproj-f32.gguf", "--threads", 1, "--no-warmup", *exact)
    with llama_server(files / "tiny-f32.gguf", *options) as server:
        _, logprobs = greedy_chat(server)
    # llama.cpp reads GELU from a table of float16, and has its tanh form in the merger too.
    torch.testing.assert_close(logprobs, expected, rtol=0, atol=0.05)
