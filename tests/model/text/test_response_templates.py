"""A checkpoint's `response_template` gives the format where its chat template doesn't show one.

transformers' own parser of those templates is the oracle.
"""

import json

import pytest
from transformers.utils.chat_parsing import parse_response

from tercet.model.checkpoint.checkpoint import Checkpoint
from tercet.model.text.text_model import TextModel
from tests.support.guided import Guided
from tests.support.prompts import conversation, user
from tests.support.replies import parse_every_way, tool
from tests.support.tiny_text import CHATML, write_text_side

READ = tool("read", ["path"], path="string", note="string")
CALLS = [("read", {"path": "a b.py", "note": "it's <1>"}), ("read", {"path": "7"})]
LISTS_TOOLS = "{{ tools | tojson }}" + CHATML
HERMES_CALLS = CHATML.replace(
    "{{ message.content }}",
    "{{ message.content }}{% for call in message.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}",
)
THOUGHT = {"open": "<plan>", "close": "</plan>"}


def calling(name="{name}", arguments="{content}"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


# Each field for calls, with `CALLS` as a model that has it would write them.
SYNTAXES = {
    "objects": (
        {
            "open_pattern": r"\s*<act>",
            "close": "</act>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        '<act>\n{"name": "read", "arguments": {"path": "a b.py", "note": "it\'s <1>"}}\n</act>\n'
        '<act>{"name": "read", "arguments": {"path": "7"}}</act>',
    ),
    "array with other keys": (
        {
            "open": ["[DO]", "[RUN]"],
            "close": "[/DO]",
            "content": "json",
            "transform_each": True,
            "transform": calling("{tool}", "{inputs}"),
        },
        '[DO][{"tool": "read", "inputs": {"path": "a b.py", "note": "it\'s <1>"}}, '
        '{"tool": "read", "inputs": {"path": "7"}}][/DO]',
    ),
    "name in the opener": (
        {
            "open_pattern": r"<\|use\|>(?:tools\.)?(?P<tool>[\w.]+)(?=<)<\|with\|>",
            "close_pattern": r"<\|used\|>",
            "repeats": True,
            "content": "json",
            "transform": calling("{tool}"),
        },
        '<|use|>read<|with|>{"path": "a b.py", "note": "it\'s <1>"}<|used|>'
        '<|use|>read<|with|>{"path": "7"}<|used|>',
    ),
    "unquoted keys": (
        {
            "open_pattern": r"<go>call:(?P<name>\w+)",
            "close": "</go>",
            "repeats": True,
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": calling(),
        },
        '<go>call:read{path:<|"|>a b.py<|"|>,note:<|"|>it\'s <1><|"|>}</go>'
        '<go>call:read{path:<|"|>7<|"|>}</go>',
    ),
    "tags": (
        {
            "open_pattern": r"\s*<act>\s*<tool=(?P<name>[^>\n]+)>",
            "close_pattern": r"</tool>\s*</act>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<arg=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</arg>"},
            "transform": calling(),
        },
        "<act>\n<tool=read>\n<arg=path>\na b.py\n</arg>\n<arg=note>\nit's <1>\n</arg>\n"
        "</tool>\n</act>\n<act><tool=read><arg=path>\n7\n</arg></tool></act>",
    ),
    "python": (
        {
            "open": "<py>",
            "close": "</py>",
            "content": "python-call-list",
            "transform_each": True,
            "transform": calling(arguments="{arguments}"),
        },
        "<py>[read(path='a b.py', note=\"it's <1>\"), read(path='7')]</py>",
    ),
}


def response_template(**fields):
    answer = {"content": {"close_pattern": r"\s*(?:<\|im_end\|>|<\|done\|>)"}}
    return {"start_anchor": "<|im_start|>assistant\n", "fields": answer | fields}


def load(folder, template, stated, **options):
    write_text_side(folder, template=template, special=("<|im_start|>", "<|done|>"))
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"response_template": stated}))
    return TextModel.load(Checkpoint(folder), **options)


def calls_by_transformers(text, stated):
    calls = parse_response(text, stated, prefix="")["tool_calls"]
    return [(call["function"]["name"], call["function"]["arguments"]) for call in calls]


@pytest.mark.parametrize(("field", "written"), SYNTAXES.values(), ids=SYNTAXES)
def test_calls_and_a_thought_are_read_as_transformers_reads_them(tmp_path, field, written):
    stated = response_template(thinking=THOUGHT, tool_calls=field)
    text = load(tmp_path, LISTS_TOOLS, stated)
    assert (text.tool_format.name, text.warnings) == ("response_template", ())
    assert text.stop_tokens == set(text.vocabulary.encode("<|im_end|><|done|>"))

    reply = f"<plan>Look.</plan>{written}"
    parsed = parse_every_way(text.tool_format, reply, tools=[READ])
    assert parsed.calls == calls_by_transformers(reply, stated) == CALLS
    assert (parsed.reasoning, parsed.text.strip(), parsed.repairs) == ("Look.", "", [])
    assert calls_by_transformers(text.tool_format.write_calls(CALLS), stated) == CALLS

    guided = Guided.tiny(text.tool_format, tmp_path / "guided")
    constraint = guided.constrain([READ], "required", thinking="may")
    assert guided.admits(constraint, reply)
    assert not guided.admits(constraint, reply.replace("path", "file"))


def test_the_stated_reasoning_joins_the_calls_that_the_chat_template_shows(tmp_path):
    template = "{{ 'Think.' if enable_thinking }}" + HERMES_CALLS
    assert "Reasoning will probably" in load(tmp_path, template, None).warnings[0]
    stated = response_template(reasoning_content=THOUGHT, tool_calls=SYNTAXES["tags"][0])
    text = load(tmp_path, template, stated)
    assert (text.tool_format.name, text.warnings) == ("hermes", ())
    reply = "<plan>Look.</plan>" + text.tool_format.write_calls(CALLS)
    parsed = parse_every_way(text.tool_format, reply, tools=[READ])
    assert (parsed.reasoning, parsed.calls) == ("Look.", CALLS)
    assert load(tmp_path, HERMES_CALLS, None).tool_format.think_open == "<think>"


def test_a_model_that_only_states_its_reasoning_may_reason(tmp_path):
    text = load(tmp_path, CHATML, response_template(thinking=THOUGHT))
    assert text.render(conversation(user("Hi."))).may_reason
    assert not load(tmp_path, CHATML, None).render(conversation(user("Hi."))).may_reason


def test_a_named_format_stays_if_it_reads_the_stated_calls_or_was_asked_for(tmp_path):
    field = SYNTAXES["objects"][0] | {"open_pattern": "<tool_call>", "close": "</tool_call>"}
    text = load(tmp_path, "<tool_call>" + LISTS_TOOLS, response_template(tool_calls=field))
    assert (text.tool_format.name, text.warnings) == ("hermes", ())
    stated = response_template(tool_calls=SYNTAXES["tags"][0])
    assert load(tmp_path, LISTS_TOOLS, stated, format="glm").tool_format.name == "glm"


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        (
            response_template(tool_calls=SYNTAXES["tags"][0] | {"content": "kv-lines"}),
            "no format can be derived for the calls",
        ),
        (response_template() | {"version": 2}, "response_template is ignored: Invalid enum value"),
        ("<think>", "response_template is ignored: Expected `object`"),
    ],
)
def test_what_cannot_be_derived_is_a_warning(tmp_path, stated, words):
    assert [words in warning for warning in load(tmp_path, CHATML, stated).warnings] == [True]
