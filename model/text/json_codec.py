"""JSON as prompts and calls hold it.

What is read here is held to what a client can send back in its next request: an agent can't repair
a history that is refused.
"""

import json
import re
from typing import Any

from wire.embedded_json import parse_embedded

MAX_DEPTH = 100  # leaves room, within a body's limit, for the request around a call

_SURROGATE = re.compile("[\ud800-\udfff]")


def to_json(value: Any) -> str:
    """JSON as chat templates write it."""
    return escape_surrogates(json.dumps(value, ensure_ascii=False))


def escape_surrogates(text: str) -> str:
    """JSON text that UTF-8 can carry."""
    return _SURROGATE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def from_json(text: str) -> Any:
    """Raises ValueError for anything but JSON proper, within the limits on depth and numbers."""
    value = parse_embedded(text)
    if text.count("[") + text.count("{") > MAX_DEPTH and _depth(value) > MAX_DEPTH:
        raise ValueError("nested too deeply")
    return value


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while nested := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [x for each in nested for x in (each.values() if isinstance(each, dict) else each)]
    return depth
