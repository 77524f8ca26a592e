"""Whatever is put wherever in a body, it is served or gets a 400 that points into the body."""

import copy
import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from tests.support.dialects import SERVED
from wire import chat, completions, messages
from wire.compact_json import dumps
from wire.errors import InvalidRequest

JUNK = [None, True, -1, 2**70, 0.5, "", "\ud800", [], [[]], {}, {"type": []}, {"\ud800": 1}]
TEXT = {"type": "text", "text": "a"}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
FUNCTION = {"type": "function", "function": {"name": "f"}}
CHAT = {
    "messages": [
        {"role": "user", "content": [TEXT, {"type": "file", "file": {"file_data": "YQ=="}}]},
        {"role": "assistant", "content": "a", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": [TEXT]},
    ],
    "tools": [FUNCTION],
    "tool_choice": FUNCTION,
    "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
    "chat_template_kwargs": {"a": 1},
    "logit_bias": {"1": 1},
    "stop": ["a"],
    "seed": 1,
}
COMPLETION = {"prompt": ["a", "b"], "suffix": "z", "n": 2, "start_deadline_ms": 1}
CAPTURE = Path(__file__).parents[1] / "data" / "agent-requests" / "claude_tool_addition.json"
MESSAGES = {
    **json.loads(CAPTURE.read_text()),
    "tools": [{"name": "mcp__demo__second", "input_schema": {}, "defer_loading": True}],
}
DIALECTS = [(chat, CHAT), (completions, COMPLETION), (messages, MESSAGES)]


def spoilt(node):
    """Every copy of `node` with one value replaced by junk."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        for value in (*JUNK, *spoilt(node[key])):
            changed = copy.copy(node)
            changed[key] = value
            yield changed


@pytest.mark.parametrize(("dialect", "body"), DIALECTS, ids=["chat", "completions", "messages"])
def test_junk_anywhere_is_served_or_named(dialect, body):
    decode, refused = dialect.CREATE.decode, 0
    decode(body, SERVED)
    for bad in spoilt(body):
        try:
            decode(bad, SERVED)
        except InvalidRequest as error:
            refused += 1
            assert dumps(error.message)
            node = bad
            for step in error.param.split(".")[:-1]:  # the last may be what is missing
                node = node[int(step) if isinstance(node, list) else step]
    assert refused > len(body)


@pytest.mark.parametrize(("dialect", "body"), DIALECTS, ids=["chat", "completions", "messages"])
def test_the_published_schema_accepts_a_good_body(dialect, body):
    for endpoint in dialect.ENDPOINTS:
        Draft202012Validator(endpoint.body.model_json_schema()).validate(body)
