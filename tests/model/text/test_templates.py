"""Public chat templates, and the DeepSeek encoder, on histories both tidy and not."""

import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet.wire import messages, responses
from tercet.wire.request import Image, Message, Thinking, Tool, ToolCall, ToolChoice
from tests.support.prompts import (
    EVERY_MODEL,
    READ,
    SERVED,
    TEMPLATE_FORMATS,
    assistant,
    call,
    conversation,
    decode_chat,
    result,
    system,
    template_source,
    text_model,
    user,
)

NEMO = "mistralai-Mistral-Nemo-Instruct-2407"
HERMES_3 = "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"
MINISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"

FUNCTION = {"name": READ.name, "description": READ.description, "parameters": READ.parameters}
ARGUMENTS = {"path": "café <b>.py", "limit": 5}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello, 漢字 & <b>."},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": " And now?\n"},
]


def tool_loop(id, arguments):
    function = {"name": READ.name, "arguments": arguments}
    calls = [{"id": id, "type": "function", "function": function}]
    return [
        *CHAT,
        {"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": id, "content": 'say "é"\n'},
    ]


def by_transformers(name, history, tools, **arguments):
    from transformers.utils.chat_template_utils import render_jinja_template

    rendered, _ = render_jinja_template(
        [history], tools, chat_template=template_source(name), eos_token="</s>", **arguments
    )
    return rendered[0]


def text_of(name, *history, **options):
    return text_model(name).render(conversation(*history, **options)).text


@pytest.mark.parametrize(("name", "format"), TEMPLATE_FORMATS.items())
def test_the_format_is_detected_and_reads_its_own_calls_back(name, format):
    model = text_model(name)
    assert (model.tool_format.name, model.warnings) == (format, ())


@pytest.mark.parametrize("name", TEMPLATE_FORMATS)
@pytest.mark.parametrize("arguments", [{}, {"enable_thinking": True}])
def test_a_chat_renders_as_under_transformers(name, arguments):
    history = CHAT[1:] if name == NEMO else CHAT  # its system text is moved: see below
    request = decode_chat({"messages": history, "chat_template_kwargs": arguments})
    tools = [] if name == HERMES_3 else None  # it loops over them unasked
    expected = by_transformers(name, history, tools, add_generation_prompt=True, **arguments)
    assert text_model(name).render(request.sources[0]).text == expected


# Transformers' sandbox refuses the first, and the second leaves the tool list to us.
@pytest.mark.parametrize(
    "name", sorted(TEMPLATE_FORMATS.keys() - {"Kimi-K2-Thinking", "deepseek-ai-DeepSeek-V3.1"})
)
def test_a_tool_loop_renders_as_under_transformers(name):
    id = "functions.read_file:0" if "Kimi" in name else "a1B2c3D4e"
    tools = [{"type": "function", "function": FUNCTION}]
    start = 1 if name == NEMO else 0
    request = decode_chat(
        {"messages": tool_loop(id, json.dumps(ARGUMENTS))[start:], "tools": tools}
    )
    history = tool_loop(id, ARGUMENTS)[start:]
    if name == MINISTRAL:
        history[-2]["content"] = [{"type": "thinking", "thinking": "Look."}]
    expected = by_transformers(name, history, tools, add_generation_prompt=True)
    assert text_model(name).render(request.sources[0]).text == expected


@pytest.mark.parametrize("name", TEMPLATE_FORMATS)
def test_a_continuation_renders_as_under_transformers(name):
    tools = [] if name == HERMES_3 else None
    expected = by_transformers(name, CHAT[1:3], tools, continue_final_message=True)
    history = conversation(user(CHAT[1]["content"]), assistant("Hi."), continue_last=True)
    prompt = text_model(name).render(history)
    assert prompt.text == expected
    assert (prompt.suffix_start, prompt.may_reason) == (len(prompt.tokens), False)


def images(message):
    return [part for part in message.content if isinstance(part, Image)]


def agent_requests():
    folder = Path(__file__).parents[2] / "data" / "agent-requests"
    for path in sorted(folder.glob("*.json")):
        # One is a reply, one may be refused, and two are deltas to a WebSocket's state.
        if any(word in path.stem for word in ("catalog", "web_search", "ws_2", "ws_3")):
            continue
        dialect = messages if path.stem.startswith("claude") else responses
        body = {"max_tokens": 1} | json.loads(path.read_text())
        yield path.stem, dialect.CREATE.decode(body, SERVED).request.sources[0]


@pytest.fixture(scope="module")
def agent_conversations():
    return dict(agent_requests())


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_whatever_the_agents_send_renders(name, agent_conversations):
    assert len(agent_conversations) > 25
    for stem, source in agent_conversations.items():
        # A vocabulary of single bytes is slow on whole prompts, and only their shape matters here.
        short = tuple(
            replace(message, content=(f"<{index}>", *images(message)))
            for index, message in enumerate(source.messages)
        )
        tools = tuple(replace(tool, description="") for tool in source.tools)
        text = text_model(name).render(replace(source, messages=short, tools=tools)).text
        said = [f"<{i}>" for i, message in enumerate(short) if message.role != "assistant"]
        shown = [tool.name for tool in tools if not tool.deferred]
        assert [word for word in said + shown if word not in text] == [], stem


@st.composite
def untidy_histories(draw):
    """Any order of roles, with results that are missing, orphaned or out of order."""
    kinds = ["system", "user", "reply", "empty", "call", "calls", "result"]
    history = []
    for i, kind in enumerate(draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=7))):
        calls = [call(f"toolu_{n}", path=f"<{i}.{n}>") for n in range(1 + (kind == "calls"))]
        history.append(
            {
                "system": system(f"<{i}>"),
                "user": user(f"<{i}>"),
                "reply": assistant(f"<{i}>"),
                "empty": assistant(),
                "result": result(f"<{i}>", draw(st.sampled_from(["toolu_0", "toolu_1", "x"]))),
            }.get(kind, assistant("Preamble", *calls, reasoning="Thought"))
        )
    return history


@pytest.mark.parametrize("name", EVERY_MODEL)
@settings(max_examples=25)
@given(history=untidy_histories(), tools=st.sampled_from([(), (READ,)]))
def test_any_history_renders_and_nothing_in_it_is_lost(name, history, tools):
    text = text_of(name, *history, tools=tools)
    for message in history:
        if "Mistral-" in name and message.role == "assistant" and not message.calls:
            continue  # it may be joined to a call, beside which these templates print no text
        words = [json.loads(made.arguments)["path"] for made in message.calls] or message.content
        assert [text.count(word) for word in words if word] == [1 for word in words if word]


def assert_each_prompt_extends_the_last(name, history, ends, **options):
    prompts = [text_model(name).render(conversation(*history[:end], **options)) for end in ends]
    for earlier, later in pairwise(prompts):
        kept = earlier.suffix_start
        if name == HERMES_3:  # it ends a result with a newline only once more follows
            kept -= len("\n<|im_end|>")
        assert later.tokens[:kept] == earlier.tokens[:kept]
        assert len(earlier.tokens) - kept < 50  # a token is a byte here
        assert later.system_end == earlier.system_end


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_late_system_messages_stay_in_place_and_keep_the_prefix(name):
    history = [
        *(system("Rules."), system("More rules."), user("Context."), user("Go."), system("N1")),
        *(assistant("Done."), user("Again."), system("N2")),
        *(assistant("Done again."), system("N3"), user("Last.")),
    ]
    assert_each_prompt_extends_the_last(name, history, (5, 8, 11))
    text = text_of(name, *history)
    places = [text.index(message.content[0]) for message in history]
    assert places == sorted(places)


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_a_tool_loop_keeps_the_prefix_through_system_notes(name):
    history = [
        *(system("Rules."), user("Go."), system("N1")),
        assistant("", call("toolu_1", path="a"), call("toolu_2", path="b"), reasoning="R1"),
        *(result("B", "toolu_2"), result("A", "toolu_1")),
        *(assistant("", call("toolu_3", path="c"), reasoning="R2"), result("C", "toolu_3")),
        system("N2"),
    ]
    assert_each_prompt_extends_the_last(name, history, (3, 6, 9), tools=(READ,))


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_the_head_ends_after_the_tools_and_before_the_user(name):
    model = text_model(name)
    prompt = model.render(conversation(system("Rules."), user("Question"), tools=(READ,)))
    head = model.vocabulary.decode(prompt.tokens[: prompt.system_end])
    assert "Rules." in head
    assert READ.description in head
    assert prompt.text.removeprefix(head).startswith("Question")


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_tool_choice_and_deferred_tools_leave_the_prompt_alone(name):
    expected = text_of(name, user("Go."), tools=(READ,))
    later = Tool("found_later", "", {}, deferred=True)
    assert text_of(name, user("Go."), tools=(later, READ)) == expected
    for choice in (ToolChoice("none"), ToolChoice("required", (READ.name,), parallel=False)):
        assert text_of(name, user("Go."), tools=(READ,), tool_choice=choice) == expected


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_loose_schemas_and_bad_old_calls_are_accepted(name):
    odd = {"level": {"enum": [1, 2], "default": 1, "description": None}, "anything": True}
    tools = (Tool("odd", "", {"properties": odd, "required": 5}), Tool("bare", "", {}))
    texts = ['{"cut": "sho', "[1]", "", '{"n": NaN}', '{"s": "\\ud83d"}', "[" * 5000]
    calls = [ToolCall(str(index), "odd", text) for index, text in enumerate(texts)]
    history = (user("half a pair: \ud83d"), Message("assistant", calls=tuple(calls)))
    text = text_of(name, *history, tools=tools)
    for word in ("level", "anything", "bare", "sho", "[1]", "NaN", "half a pair: \ufffd"):
        assert word in text


@pytest.mark.parametrize(
    ("name", "enabled", "ending", "starts_in_reasoning", "may_reason"),
    [
        ("Qwen2.5", True, "assistant\n", False, False),
        ("Qwen3-Instruct-2507", True, "assistant\n", False, False),
        ("Qwen3", None, "assistant\n", False, True),
        ("Qwen3", False, "<think>\n\n</think>\n\n", False, False),
        ("Qwen3.5-nothink", None, "</think>\n\n", False, False),
        ("Qwen3.5-nothink", True, "<think>\n", True, True),
        ("GLM-4.7-Flash", None, "<think>", True, True),
        ("GLM-4.7-Flash", False, "<|assistant|></think>", False, False),
        ("MiniMax-M2", None, "ai\n<think>\n", True, True),
        ("MiniMax-M2", False, "ai\n<think>\n</think>\n\n", False, False),
        ("Kimi-K2-Thinking", None, "<|im_middle|>", False, True),
        ("Kimi-K2-Thinking", False, "<|im_middle|><think></think>", False, False),
        ("deepseek-ai-DeepSeek-V3.1", True, "<｜Assistant｜><think>", True, True),
        ("gpt-oss", False, "<|start|>assistant", False, True),
        (MINISTRAL, None, "[/INST]", False, True),
        (NEMO, None, "[/INST]", False, False),
        ("chatml", True, "assistant\n", False, False),
        ("deepseek_v4", None, "<｜Assistant｜><think>", True, True),
        ("deepseek_v4", False, "<｜Assistant｜></think>", False, False),
    ],
)
def test_the_thinking_switch(name, enabled, ending, starts_in_reasoning, may_reason):
    prompt = text_model(name).render(conversation(user("<think>"), thinking=Thinking(enabled)))
    assert prompt.text.endswith(ending)
    assert (prompt.starts_in_reasoning, prompt.may_reason) == (starts_in_reasoning, may_reason)


@pytest.mark.parametrize(
    ("name", "effort", "shown"),
    [
        ("gpt-oss", None, "Reasoning: medium"),
        ("gpt-oss", "none", "Reasoning: low"),
        ("gpt-oss", "minimal", "Reasoning: low"),
        ("gpt-oss", "max", "Reasoning: high"),
        ("GLM-5.2", "low", "Effort: High"),
        ("GLM-5.2", "xhigh", "Effort: Max"),
    ],
)
def test_effort_snaps_to_a_level_that_the_template_knows(name, effort, shown):
    assert shown in text_of(name, user("Hi"), thinking=Thinking(effort=effort))


@pytest.mark.parametrize("name", ["Qwen3.6", "GLM-4.7-Flash", "GLM-5.2", "deepseek_v4"])
def test_earlier_reasoning_is_kept_or_dropped_on_request(name):
    history = (user("One"), assistant("Done", reasoning="Thought"), user("Two"))
    for keep in (True, False):
        text = text_of(name, *history, tools=(READ,), thinking=Thinking(keep_history=keep))
        assert ("Thought" in text) == keep


@pytest.mark.parametrize("name", ["Qwen3", "gpt-oss", MINISTRAL, "deepseek_v4"])
def test_reasoning_alone_is_continued_as_reasoning(name):
    history = conversation(user("Hi"), assistant(reasoning="Let me "), continue_last=True)
    prompt = text_model(name).render(history)
    assert prompt.text.endswith("Let me ")
    assert prompt.starts_in_reasoning


@pytest.mark.parametrize(("name", "last"), [("Kimi-K2-Thinking", 1), ("moonshotai-Kimi-K2", 0)])
def test_kimi_results_name_their_calls(name, last):
    step = (assistant("", call("toolu_x", path="a")), result("A", "toolu_x"))
    text = text_of(name, user("Go."), *step, *step, tools=(READ,))
    assert "toolu_x" not in text
    assert text.rpartition("## Return of ")[2].startswith(f"functions.read_file:{last}")


def test_a_system_text_that_the_template_would_drop_or_move_joins_the_first_user_turn():
    history = (system("Rules."), user("Go."), assistant("", call(path="a")), result("A"))
    assert "[INST]Rules.\n\nGo.[/INST]" in text_of(NEMO, *history, tools=(READ,))


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_the_users_latest_message_is_found_though_a_result_quotes_it(name):
    model, earlier = text_model(name), (system("Rules."), user("Go."), assistant("Where?"))
    loop = assistant("", call(path="a")), result("x" * 2000 + "Go.")
    prompt = model.render(conversation(*earlier, user("Go."), *loop, tools=(READ,)))
    rest = model.vocabulary.decode(prompt.tokens[prompt.user_start :])
    assert rest.startswith("Go.") and rest.count("Go.") == 2
