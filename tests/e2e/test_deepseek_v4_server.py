"""A tiny DeepSeek-V4 in its published layout, behind a real server and the official SDKs.

Its weights are random, so whatever sense its calls make is the grammar's doing.
"""

import json
import socket

import anthropic
import openai
import pytest

from tests.support.deepseek_v4 import write_deepseek_v4
from tests.support.http import BODIES, raw_post
from tests.support.processes import served, until

pytestmark = pytest.mark.e2e

NAME, CITIES = "weather", ["Paris", "Lima"]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": CITIES}},
    "required": ["city"],
    "additionalProperties": False,
}
OPENING = 2  # tokens at a prompt's end, which come after its snapshot
VALID = [{"city": city} for city in CITIES]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_deepseek_v4(tmp_path_factory.mktemp("model"))
    with served(folder, env={"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}) as server:
        yield server


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def test_it_is_detected_with_no_flags(server):
    assert "deepseek_v4" in server.log and "running sequences and snapshots" in server.log


def test_chat(client):
    tools = [{"type": "function", "function": {"name": NAME, "parameters": SCHEMA}}]
    messages = [{"role": "user", "content": "The weather, by chat?"}]
    request = {"model": "any", "messages": messages, "tools": tools, "reasoning_effort": "none"}
    first = client.chat.completions.create(
        **request, tool_choice="required", parallel_tool_calls=False, max_tokens=400, seed=0
    )
    (call,) = first.choices[0].message.tool_calls
    assert first.choices[0].finish_reason == "tool_calls"
    assert call.function.name == NAME and json.loads(call.function.arguments) in VALID
    messages += [
        first.choices[0].message,
        {"role": "tool", "tool_call_id": call.id, "content": "17"},
    ]
    second = client.chat.completions.create(**request, max_tokens=4)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - OPENING


def test_responses(client):
    tools = [{"type": "function", "name": NAME, "parameters": SCHEMA}]
    items = [{"role": "user", "content": "The weather, by responses?"}]
    request = {"model": "any", "input": items, "tools": tools, "reasoning": {"effort": "none"}}
    with client.responses.stream(
        **request, tool_choice="required", parallel_tool_calls=False, max_output_tokens=400
    ) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    assert call.name == NAME and json.loads(call.arguments) in VALID
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "17"}]
    second = client.responses.create(**request, max_output_tokens=16)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - OPENING


def test_messages(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
    tools = [{"name": NAME, "input_schema": SCHEMA}]
    messages = [{"role": "user", "content": "The weather, by messages?"}]
    request = {
        "model": "any",
        "messages": messages,
        "tools": tools,
        "thinking": {"type": "disabled"},
    }
    choice = {"type": "tool", "name": NAME, "disable_parallel_tool_use": True}
    with client.messages.stream(**request, tool_choice=choice, max_tokens=400) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert (first.stop_reason, call.name) == ("tool_use", NAME) and call.input in VALID
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "17"}
    messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    second = client.messages.create(**request, max_tokens=4)
    prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens >= prompt - OPENING


def test_a_reply_that_comes_back_as_it_was_written_is_cached_too(client):
    messages = [{"role": "user", "content": "Say something."}]
    request = {"model": "any", "messages": messages, "reasoning_effort": "none", "max_tokens": 9}
    first = client.chat.completions.create(**request, logit_bias={str(ord("a") - 33): 100})
    assert first.choices[0].message.content == "a" * 9
    messages += [first.choices[0].message, {"role": "user", "content": "Again."}]
    second = client.chat.completions.create(**request)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_a_disconnect_frees_the_state(server, path):
    def held():
        return server.metric("tercet_states_held"), server.metric("tercet_kv_blocks_held")

    until(lambda: held() == (0, 0))
    hang_ups = server.log.count(" 499 ")
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(raw_post(path, BODIES[path] | {"stream": True, "ignore_eos": True}))
        until(lambda: all(held()))
    until(lambda: held() == (0, 0) and server.log.count(" 499 ") == hang_ups + 1)
