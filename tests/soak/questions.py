"""One question in each dialect's words, and each dialect's reply as plain text."""

import json
import re
from dataclasses import dataclass

from tests.support.http import BODIES

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES
HELD = "Say on."  # the prompt of the streams that are held open
NEVER_ENDING = {"ignore_eos": True, "max_tokens": 10**6}

_SYSTEM = "You are a careful assistant, and you answer in few words. "
_SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
_TOOLS = {
    CHAT: {"type": "function", "function": {"name": "note", "parameters": _SCHEMA}},
    RESPONSES: {"type": "function", "name": "note", "parameters": _SCHEMA},
    MESSAGES: {"name": "note", "input_schema": _SCHEMA},
}
_CALL = (
    "<tool_call>\n<function=note>\n<parameter=word>\n{}\n</parameter>\n</function>\n</tool_call>"
)
_TOPICS = ("the sea", "bread", "a bicycle", "the moon", "rain", "chess")


@dataclass
class Question:
    path: str
    text: str
    fields: dict  # in chat's words
    expected: str | None = None

    def body(self, **more):
        fields = self.fields | more
        if self.path == COMPLETIONS:
            return {"prompt": self.text, **fields}
        if self.path == RESPONSES:
            return {"input": self.text, "max_output_tokens": fields.pop("max_tokens"), **fields}
        return {"messages": [{"role": "user", "content": self.text}], **fields}


def script(prompt):
    """The scripted worker's answer, which no other request would get."""
    verb, word = re.findall(r"(Say|Note) (\w+)\.", prompt)[-1]
    return f"{word} é" if verb == "Say" else _CALL.format(word)


def scripted_question(rng):
    path, word = rng.choice(list(BODIES)), f"{rng.getrandbits(32):x}"
    fields = {"max_tokens": 200} | ({"store": rng.random() < 0.1} if path == RESPONSES else {})
    preface = _SYSTEM * rng.randrange(4)
    if path in _TOOLS and rng.random() < 0.1:
        fields["tools"] = [_TOOLS[path]]
        return Question(path, f"{preface}Note {word}.", fields, f'{{"word": "{word}"}}')
    return Question(path, f"{preface}Say {word}.", fields, f"{word} é")


def real_questions():
    """Greedy, seeded and constrained. What is expected of each is found by asking it alone."""
    shape = {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}
    styles = [
        *((path, {"temperature": 0}) for path in BODIES),
        (CHAT, {"temperature": 1, "seed": 7}),
        (CHAT, {"temperature": 1, "seed": 8, "response_format": shape}),
    ]
    return [
        Question(path, f"{_SYSTEM * number}Three facts about {topic}:", {"max_tokens": 16} | style)
        for number, topic in enumerate(_TOPICS)
        for path, style in styles
    ]


def piece_of(event):
    """The text or arguments that one event of a stream adds."""
    for choice in event.get("choices", ()):
        return choice["text"] if "text" in choice else _chat_text(choice["delta"])
    match event.get("delta"):
        case str(text) | {"text": text} | {"partial_json": text}:
            return text
    return ""


def ends_well(event):
    finished = any(choice["finish_reason"] for choice in event.get("choices", ()))
    ends = ("message_stop", "response.completed", "response.incomplete")
    return finished or event.get("type") in ends


def whole_text(reply):
    for choice in reply.get("choices", ()):
        return choice["text"] if "text" in choice else _chat_text(choice["message"])
    items = reply.get("output") or reply.get("content", ())
    parts = [part for item in items for part in item.get("content", [item])]
    return "".join(p.get("text") or p.get("arguments") or json.dumps(p["input"]) for p in parts)


def _chat_text(message):
    calls = message.get("tool_calls", ())
    return (message.get("content") or "") + "".join(c["function"]["arguments"] for c in calls)
