"""Reading prompts of every shape, and what happens when one cannot be read."""

import asyncio
import json
import threading
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adp_router.prompts.apis import Api
from adp_router.prompts.dialects import DIALECTS
from adp_router.prompts.reader import FALLBACKS, PromptReader
from adp_router.prompts.threads import Threads
from tests.prompts.readers import SCOPE, Spy, assert_exact, cases, chat, decode, encode, make_reader, read

XLM = "FacebookAI/xlm-roberta-base"
PARAGRAPH = "The ferry left the harbor at dawn, and the gulls followed it out. " * 40


async def test_a_schema_keeps_the_order_of_its_keys(threads):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"why": {}, "answer": {}}}}}
    for dialect in DIALECTS:
        reader = make_reader(threads, template="{{ tools | tojson }}.", dialect=dialect)
        reading = await read(reader, chat("Hi", tools=[tool]))
        assert '{"why": {}, "answer": {}}' in decode(reading.prompt.tokens)


async def test_null_content_an_empty_prompt_and_a_batch_do_not_fail(threads):
    reader = make_reader(threads)
    assert (await read(reader, chat(None))).prompt.exact
    assert (await read(reader, {"prompt": ""}, Api.COMPLETIONS)).fallback == "unreadable"
    assert (await read(reader, {"prompt": ["a b", "c"]}, Api.COMPLETIONS)).prompt.length == 3


async def test_a_stalled_tokenizer_costs_a_long_prompt_the_deadline_and_others_nothing():
    gate, stalled = threading.Event(), threading.Event()

    def stall():
        if threading.current_thread() is not threading.main_thread():
            stalled.set()
            gate.wait()

    with closing(Threads(0.5)) as threads:
        reader = make_reader(threads, tokenizer=Spy(stall))
        body = chat(PARAGRAPH * 330)
        long = asyncio.create_task(read(reader, body))
        try:
            await asyncio.to_thread(stalled.wait, 60)
            short = [await read(reader, chat(f"Hello {number}")) for number in range(50)]
            prompt, fallback = await long
        finally:
            gate.set()
    assert all(reading.prompt.exact for reading in short)
    assert (fallback, len(prompt.tokens), prompt.length) == ("tokenize_timeout", 0, len(json.dumps(body)) // 4)


async def test_a_new_turn_of_a_long_chat_tokenizes_only_itself_and_needs_no_thread():
    spy = Spy()
    history = [f"{number} {PARAGRAPH}" for number in range(213)]
    with closing(Threads(60.0)) as threads:
        reader = make_reader(threads, tokenizer=spy)
        assert (await read(reader, chat(*history))).prompt.length > 128_000
    spy.texts.clear()
    reading = await read(reader, chat(*history, "Yes.", "Why?"))
    assert spy.texts == ["<|im_start|>assistant\nYes.<|im_end|>\n", "<|im_start|>user\nWhy?<|im_end|>\n"]
    assert reading.prompt.exact
    assert reading.prompt.tokens.tolist() == encode(decode(reading.prompt.tokens))


@pytest.mark.parametrize(
    "body",
    [chat("word " * 10_000), chat(*["a"] * 2000), chat([{"type": "text", "text": "a"}] * 2000)],
    ids=["new text", "many messages", "many parts"],
)
async def test_long_work_is_never_done_on_the_event_loop(threads, body):
    assert (await read(make_reader(threads), body)).prompt.exact
    with closing(Threads(60.0, max_waiting=0)) as full:
        assert (await read(make_reader(full), body)).fallback == "tokenize_busy"


@pytest.mark.parametrize(("api", "field"), [(Api.COMPLETIONS, "prompt"), (Api.EMBEDDINGS, "input")])
async def test_token_ids_need_no_tokenizer(threads, api, field):
    reader = PromptReader(DIALECTS["vllm"], threads)
    assert_exact(await read(reader, {field: [0, 1, 2**32 - 1, 5]}, api), [0, 1, 2**32 - 1, 5])
    assert_exact(await read(reader, {field: [[7, 8]]}, api), [7, 8])
    batch = (await read(reader, {field: [[1, 2, 3], [4, 5]]}, api)).prompt
    assert (batch.tokens.tolist(), batch.length, batch.exact) == ([1, 2], 5, False)


@pytest.mark.parametrize(
    "prompt", [None, 7, {}, [], [[]], [1, True], [False], [1, -1], [2**32], [1, 2.0], [1, "a"], ["a", [1]], [{"a": 1}]]
)
async def test_a_prompt_that_is_neither_text_nor_ids_is_unreadable(threads, prompt):
    assert (await read(make_reader(threads), {"prompt": prompt}, Api.COMPLETIONS)).fallback == "unreadable"


@pytest.mark.parametrize(
    "body",
    [
        {},
        chat(),
        {"messages": "Hi"},
        chat(7),
        chat("Hi", chat_template="{{ 1 }}"),
        chat("Hi", chat_template_kwargs={"chat_template": "{{ 1 }}"}),
        chat("Hi", "Go", continue_final_message=True),
        chat("Hi", truncate_prompt_tokens=0),
    ],
)
async def test_an_unreadable_chat_is_weighed_by_its_size(threads, body):
    prompt, fallback = await make_reader(threads).read(Api.CHAT, body, 400, SCOPE)
    assert (fallback, prompt.scope, len(prompt.tokens), prompt.length) == ("unreadable", SCOPE, 0, 100)


async def test_a_raw_prompt_gets_special_tokens_and_a_chat_does_not(threads):
    reader = make_reader(threads, name=XLM, template="{{ messages[0].content }}")
    wrapped, bare = encode("one two", XLM, special=True), encode("one two", XLM)
    assert len(wrapped) == len(bare) + 2
    assert_exact(await read(reader, {"prompt": "one two"}, Api.COMPLETIONS), wrapped)
    assert_exact(await read(reader, {"prompt": "one two", "add_special_tokens": False}, Api.COMPLETIONS), bare)
    assert_exact(await read(reader, chat("one two")), bare)
    assert_exact(await read(reader, chat("one two", add_special_tokens=True)), wrapped)
    assert_exact(await read(reader, {"input": "one two"}, Api.RESPONSES), wrapped)


async def test_truncation_keeps_the_end_of_a_completion_and_the_start_of_an_embedding(threads):
    reader = make_reader(threads, name=XLM)
    body = {"prompt": "one two three", "input": "one two three", "truncate_prompt_tokens": 4}
    assert_exact(await read(reader, body, Api.COMPLETIONS), encode("two three", XLM, special=True))
    assert_exact(await read(reader, body, Api.EMBEDDINGS), encode("one two", XLM, special=True))
    assert_exact(await read(reader, {**body, "prompt": [1, 2, 3, 4, 5]}, Api.COMPLETIONS), [2, 3, 4, 5])


async def test_a_batch_holds_its_first_prompt_and_weighs_all(threads):
    texts = ["one two three", "four", "five six"]
    prompt = (await read(make_reader(threads, name=XLM), {"input": texts}, Api.EMBEDDINGS)).prompt
    assert prompt.tokens.tolist() == encode(texts[0], XLM, special=True)[:-1]
    assert prompt.length == sum(len(encode(text, XLM, special=True)) for text in texts)


@pytest.mark.parametrize("field", ["messages", "input"])
async def test_an_embedded_chat_has_no_generation_prompt(threads, field):
    reader, messages = make_reader(threads), [{"role": "system", "content": "Hi"}]
    ids = encode("<|im_start|>system\nHi<|im_end|>\n")
    assert_exact(await read(reader, {field: messages}, Api.EMBEDDINGS), ids)
    batch = (await read(reader, {field: [messages, messages]}, Api.EMBEDDINGS)).prompt
    assert batch.tokens.tolist() == ids[:-1]
    assert batch.length > len(ids)


async def test_a_follow_up_to_a_stored_response_is_unread_but_no_fallback(threads):
    body = {"input": "And then?", "previous_response_id": "resp_1"}
    prompt, fallback = await make_reader(threads).read(Api.RESPONSES, body, 400, SCOPE)
    assert (fallback, len(prompt.tokens), prompt.length) == (None, 0, 100)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | st.sampled_from(["", "text", "assistant", "system", "tool"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "role", "text"]), inner),
    max_leaves=5,
)


def places(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(inner, dict | list):
            yield from places(inner)


@pytest.mark.parametrize("dialect", [*DIALECTS, "no tokenizer"])
def test_no_damage_to_a_body_makes_reading_raise_or_change_it(threads, dialect):
    reader = make_reader(threads, dialect=dialect) if dialect in DIALECTS else PromptReader(DIALECTS["vllm"], threads)

    @settings(deadline=None, max_examples=150)
    @given(st.sampled_from(cases("vllm-0.32.0-renderer.jsonl")), st.integers(0, 1000), JSON)
    def check(case, at, junk):
        body = json.loads(json.dumps(case["request"]))
        every_place = list(places(body))
        owner, key = every_place[at % len(every_place)]
        owner[key] = junk
        prompt, fallback = runner.run(read(reader, body, Api(case["path"])))
        assert fallback is None or fallback in FALLBACKS
        assert prompt.known <= len(prompt.tokens) < prompt.length

    with asyncio.Runner() as runner:
        check()
