"""The rules that were read from the source of SGLang, TensorRT-LLM and llama.cpp."""

import json

import pytest

from adp_router.prompts.dialects import DIALECTS
from adp_router.prompts.media import Media
from adp_router.prompts.releases import NEWEST
from adp_router.prompts.template import Templates
from tests.prompts.readers import assert_exact, chat, make_reader, read

DUMP = "{{ [messages, tools, add_generation_prompt, enable_thinking | default(none)] | tojson }}"
LOOP = "{% for m in messages %}{% for part in m.content %}{% endfor %}{% endfor %}"
TWO_PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
TOOLS = [{"type": "function", "function": {"parameters": {}, "name": name, "description": ""}} for name in "fg"]


def render(dialect, body, source=DUMP):
    return DIALECTS[dialect].render(body, Templates({"default": source}, {}), Media(), NEWEST)


def seen(dialect, body, source=DUMP):
    """What the template is given."""
    return dict(
        zip(("messages", "tools", "prompted", "thinking"), json.loads(render(dialect, body, source)[0]), strict=True)
    )


def with_call(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    reply = {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "r"}
    return {"messages": [reply, {"role": "tool", "tool_call_id": "1", "content": TWO_PARTS}]}


@pytest.mark.parametrize(
    ("dialect", "source", "content", "expected"),
    [
        ("sglang", DUMP, TWO_PARTS, "a b"),
        ("sglang", LOOP + DUMP, TWO_PARTS, TWO_PARTS),
        ("sglang", "{# image #}" + DUMP, TWO_PARTS, TWO_PARTS),
        ("sglang", LOOP + DUMP, "a", "a"),
        ("trtllm", LOOP + DUMP, TWO_PARTS, "a\nb"),
        ("llamacpp", LOOP + DUMP, TWO_PARTS, TWO_PARTS),
        ("llamacpp", LOOP + DUMP, "a", "a"),
    ],
)
def test_the_form_of_content(dialect, source, content, expected):
    assert seen(dialect, chat(content), source)["messages"] == [{"role": "user", "content": expected}]


def test_llamacpp_wraps_a_string_for_a_template_that_takes_only_parts():
    source = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    assert render("llamacpp", chat("Hello"), source) == ["Hello"]


@pytest.mark.parametrize(("dialect", "result"), [("sglang", "a b"), ("trtllm", "a\nb"), ("llamacpp", "a\nb")])
def test_a_tool_call_has_its_arguments_parsed(dialect, result):
    reply, answer = seen(dialect, with_call('{"x": 1}'))["messages"]
    assert (reply["content"], reply["reasoning_content"]) == ("", "r")
    assert reply["tool_calls"][0]["function"] == {"name": "f", "arguments": {"x": 1}}
    assert answer == {"role": "tool", "content": result, "tool_call_id": "1"}


@pytest.mark.parametrize("dialect", ["sglang", "trtllm", "llamacpp"])
async def test_arguments_that_the_engine_refuses_are_unreadable(threads, dialect):
    assert (await read(make_reader(threads, dialect=dialect), with_call("{bad"))).fallback == "unreadable"


@pytest.mark.parametrize(
    ("choice", "shown"), [("auto", TOOLS), ("none", None), ({"type": "function", "function": {"name": "g"}}, TOOLS[1:])]
)
def test_sglang_shows_the_tools_that_may_be_chosen_in_the_clients_order(choice, shown):
    assert json.dumps(seen("sglang", chat("a", tools=TOOLS, tool_choice=choice))["tools"]) == json.dumps(shown)


def test_sglang_tries_bare_functions_on_a_template_that_fails():
    source = "{% for tool in tools or [] %}{{ tool.name + '!' }}{% endfor %}"
    assert render("sglang", chat("a", tools=TOOLS), source) == ["f!g!"]


def test_sglang_gives_a_final_reply_to_the_user_unless_it_is_continued():
    assert seen("sglang", chat("a", "b"))["messages"][1] == {"role": "user", "content": "b"}
    continued = chat("a", "b", continue_final_message=True, add_generation_prompt=False)
    assert render("sglang", continued, "{{ messages | length }} {{ add_generation_prompt }}") == ["1 True", "b"]


def test_in_sglang_an_effort_sets_thinking_unless_the_client_does():
    assert seen("sglang", chat("a", reasoning_effort="none"))["thinking"] is False
    overruled = chat("a", reasoning_effort="none", chat_template_kwargs={"enable_thinking": True})
    assert seen("sglang", overruled)["thinking"] is True


@pytest.mark.parametrize(("dialect", "field"), [("sglang", "input_ids"), ("trtllm", "prompt_token_ids")])
async def test_token_ids_replace_the_messages_only_where_the_engine_takes_them(threads, dialect, field):
    body = chat("Hello", **{field: [4, 5, 6]})
    assert_exact(await read(make_reader(threads, dialect=dialect), body), [4, 5, 6])
    assert (await read(make_reader(threads), body)).prompt.length == 31
