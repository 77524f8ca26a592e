"""Good inputs to start from. Each is a line that names its variant, and then its bytes."""

import json
from pathlib import Path

import msgspec

from tests.fuzz import bodies
from tests.support import upstreams as up
from tests.support.sockets import create, request

DATA = Path(__file__).parents[1] / "data"
_LONGEST_STRING = 40  # the agents' prose would only slow each run down


def _example(variant, data):
    return variant.encode() + b"\n" + (data if isinstance(data, bytes) else _brief(data))


def _brief(value):
    def cut(fields):
        prose = [key for key in ("text", "description") if isinstance(fields.get(key), str)]
        return fields | {key: fields[key][:_LONGEST_STRING] for key in prose}

    return json.dumps(json.loads(json.dumps(value), object_hook=cut)).encode()


def replies():
    cases = map(json.loads, (DATA / "parser_cases.jsonl").read_bytes().splitlines())
    return [_example(case["format"], case["raw"].encode()) for case in cases]


def upstream_streams():
    scores = {"tokens": ["a"], "token_logprobs": [-1.0], "top_logprobs": [{"bytes:\\xe2": -2.0}]}
    scored = up.said("b")
    scored["choices"][0]["logprobs"] = {"content": [{"token": "b", "logprob": -1, "bytes": [98]}]}
    calls = [
        up.called(0, "x", "read", '{"a"'),
        up.called(0, arguments=":1}"),
        up.called(1, "y", "write"),
    ]
    tangled = [
        up.called(0, arguments='{"a": "}'),
        up.called(1, "y", "write", "{}"),
        up.said("Between"),
        up.called(0, "x", "read", '"}'),
        up.called(None, "z", "read", "not JSON"),
    ]
    whole = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}
    error = {"error": {"message": "The maximum context length is 9 tokens, not 20.", "code": 400}}
    streams = [
        ("chat", [up.delta(reasoning_content="Hm"), up.said("Hi <think>"), scored, *up.ending()]),
        ("chat", [*calls, *up.ending("tool_calls")]),
        *(("chat", [*tangled, *up.ending(reason)]) for reason in ("tool_calls", "length")),
        ("chat", [json.dumps(whole).encode()]),
        ("chat", [up.said("Hi"), b"event: error\r\n", error]),
        ("plain", [up.raw("a", logprobs=scores), up.raw("", "length"), up.usage(), up.DONE]),
    ]
    return [_example(kind, b"".join(map(up.event_bytes, stream))) for kind, stream in streams]


def batch_files():
    body = {"messages": [{"role": "user", "content": "é"}], "max_tokens": 1}
    theirs = [{"custom_id": id, "params": body} for id in "ab"]
    lines = [*theirs, {"custom_id": "c", "method": "POST", "url": up.CHAT, "body": body}]
    jsonl = "\r\n".join(map(json.dumps, lines))
    fields = {
        "purpose": "batch",
        "expires_after[anchor]": "created_at",
        "expires_after[seconds]": 3600,
        'file"; filename="a': "{}\n",
    }
    part = '--edge\r\nContent-Disposition: form-data; name="{}"\r\n\r\n{}\r\n'
    form = "".join(part.format(*field) for field in fields.items()) + "--edge--\r\n"
    return [
        *(_example("jsonl", jsonl.encode(encoding)) for encoding in ("utf-8", "utf-16")),
        _example("list", {"requests": theirs, "other": 1e5}),
        _example("form", form.encode()),
    ]


def socket_messages():
    messages = [
        create(stream_id="a", previous_response_id="resp_1"),
        {"type": "response.interrupt", "response_id": "resp_1"},
        {"type": "response.steer", "previous_response_id": "resp_1", "input": [{"a": "b"}]},
    ]
    calls = [request("a", up.CHAT, {"messages": []}), {"type": "cancel", "id": 1}]
    return [
        *(_example("responses", m) for m in messages),
        *(_example("multiplex", m) for m in calls),
    ]


def requests():
    cases = json.loads((DATA / "user-cases.json").read_bytes())
    found = [(case["route"], case["request"]) for case in cases if case["route"] in up.BODIES]
    for path in sorted((DATA / "agent-requests").glob("c*.json")):
        route = up.MESSAGES if path.name.startswith("claude") else up.RESPONSES
        found.append((route, json.loads(path.read_bytes())))
    found += bodies.by_route()
    packed = _example(f"{up.CHAT} application/msgpack", msgspec.msgpack.encode(up.BODIES[up.CHAT]))
    return [*(_example(route, body) for route, body in found), packed]
