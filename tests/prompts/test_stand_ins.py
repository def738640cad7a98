"""Prompts whose tokens the router cannot work out: media, and text without a tokenizer or a template."""

import asyncio
from contextlib import closing

import pytest

from adp_router.prompts.apis import Api
from adp_router.prompts.dialects import DIALECTS
from adp_router.prompts.media import STAND_IN_TOKENS
from adp_router.prompts.reader import PromptReader
from adp_router.prompts.threads import Threads
from tests.prompts.readers import assert_exact, chat, decode, encode, make_reader, read, shared_tokens

GPT2 = "openai-community/gpt2"
PARTS = "{% for m in messages %}<|im_start|>{% for p in m.content %}{{ p.text }}{% endfor %}<|im_end|>{% endfor %}"


def with_image(api, url):
    text, image = {
        Api.CHAT: ("text", {"type": "image_url", "image_url": {"url": url}}),
        Api.RESPONSES: ("input_text", {"type": "input_image", "image_url": url}),
        Api.MESSAGES: ("text", {"type": "image", "source": {"type": "url", "url": url}}),
    }[api]
    body = chat([{"type": text, "text": "Look:"}, image, {"type": text, "text": "What is it?"}])
    return {"input": body["messages"]} if api is Api.RESPONSES else body


@pytest.mark.parametrize("api", [Api.CHAT, Api.RESPONSES, Api.MESSAGES])
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_another_image_matches_only_up_to_the_image(threads, dialect, api):
    reader = make_reader(threads, template=PARTS, dialect=dialect, version="0.5.23")
    x, y, x_again = [
        (await read(reader, with_image(api, url), api)).prompt for url in ("data:,x", "data:,y", "data:,x")
    ]
    assert decode(x.tokens[: x.known]) == "<|im_start|>Look:"
    assert (x.tokens[x.known : x.known + STAND_IN_TOKENS] >= 2**31).all()
    assert decode(x.tokens[x.known + STAND_IN_TOKENS :]) == "What is it?"
    assert not x.exact
    assert shared_tokens(x, y) == x.known
    assert shared_tokens(x, x_again) == len(x.tokens)


async def test_sglang_1_may_store_even_the_text_before_an_image_apart(threads):
    reader = make_reader(threads, template=PARTS, dialect="sglang", version="1.0.1")
    prompt, fallback = await read(reader, with_image(Api.CHAT, "data:,x"))
    assert (fallback, prompt.known) == (None, 0)
    assert len(prompt.tokens) > STAND_IN_TOKENS


async def test_for_a_template_of_strings_media_go_before_the_text_of_their_message(threads):
    prompt = (await read(make_reader(threads), with_image(Api.CHAT, "data:,x"))).prompt
    assert decode(prompt.tokens[: prompt.known]).endswith("<|im_start|>user\n")
    assert decode(prompt.tokens[prompt.known + STAND_IN_TOKENS :]).startswith("\nLook:\nWhat is it?")


async def test_media_with_one_uuid_are_the_same_with_or_without_their_data(threads):
    reader = make_reader(threads)
    sent, named = [
        (await read(reader, chat([{"type": "image_url", "image_url": image, "uuid": "u1"}]))).prompt
        for image in ({"url": "data:,x"}, None)
    ]
    assert shared_tokens(sent, named) == len(sent.tokens) > sent.known


@pytest.fixture
def by_bytes(threads):
    return PromptReader(DIALECTS["vllm"], threads)


@pytest.mark.parametrize("api", [Api.CHAT, Api.MESSAGES])
@pytest.mark.parametrize("first", ["a", "ab", "abc", "Tschüß 🙂"])
async def test_without_a_tokenizer_a_later_turn_extends_the_earlier(by_bytes, api, first):
    marked = [{"type": "text", "text": first, "cache_control": {"type": "ephemeral"}}]
    earlier, fallback = await read(by_bytes, chat(marked), api)
    later, _ = await read(by_bytes, chat(first, "Yes?", "Go on."), api)
    assert shared_tokens(earlier, later) == len(earlier.tokens) > 0
    assert (fallback, earlier.known, later.known) == (None, 0, 0)


async def test_without_a_tokenizer_tools_roles_calls_and_media_count(by_bytes):
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    bodies = [
        chat("Hello there"),
        chat("Hello there", tools=[{"type": "function", "function": {"name": "f"}}]),
        {"messages": [{"role": "assistant", "content": "Hello there"}]},
        {"messages": [{"role": "assistant", "content": "Hello there", "tool_calls": [call]}]},
        with_image(Api.CHAT, "data:,x"),
        with_image(Api.CHAT, "data:,y"),
    ]
    assert len({(await read(by_bytes, body)).prompt.tokens.tobytes() for body in bodies}) == len(bodies)


@pytest.mark.parametrize("text", ["a", "abcd", "abcdefgh"])
async def test_bytes_are_never_taken_for_the_engines_tokens(by_bytes, text):
    assert not (await read(by_bytes, {"prompt": text}, Api.COMPLETIONS)).prompt.exact


class Engine:
    def __init__(self):
        self.asked = []

    async def __call__(self, api, body):
        self.asked.append((api, body))
        return [5, 6, 7]


async def test_without_a_template_the_engine_is_asked_about_chats_only(threads):
    engine = Engine()
    reader = make_reader(threads, name=GPT2, remote=engine)
    assert_exact(await read(reader, chat("Hi")), [5, 6, 7])
    assert_exact(await read(reader, {"prompt": "Hi there"}, Api.COMPLETIONS), encode("Hi there", GPT2))
    assert engine.asked == [(Api.CHAT, chat("Hi"))]


async def test_without_a_template_or_an_engine_to_ask_a_chat_is_matched_by_bytes(threads):
    prompt, fallback = await read(make_reader(threads, name=GPT2), chat("Hello there"))
    assert (fallback, prompt.known, len(prompt.tokens)) == ("no_template", 0, 4)


async def test_the_engine_is_asked_about_the_first_text_of_a_batch_and_not_about_ids_or_media(threads):
    engine = Engine()
    reader = PromptReader(DIALECTS["vllm"], threads, remote=engine)
    assert (await read(reader, {"prompt": ["first", "12345678"]}, Api.COMPLETIONS)).prompt.length == 5
    assert_exact(await read(reader, {"prompt": [1, 2]}, Api.COMPLETIONS), [1, 2])
    assert (await read(reader, with_image(Api.CHAT, "data:,x"))).prompt.known == 0
    assert engine.asked == [(Api.COMPLETIONS, {"prompt": "first"})]


async def refuse(api, body):
    raise ConnectionError


async def answer_nothing(api, body):
    return []


async def hang(api, body):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("remote", "label"), [(refuse, "tokenize_failed"), (answer_nothing, "tokenize_failed"), (hang, "tokenize_timeout")]
)
async def test_when_the_engine_does_not_answer_text_is_matched_by_bytes(by_bytes, remote, label):
    with closing(Threads(0.01)) as threads:
        prompt, fallback = await read(PromptReader(DIALECTS["vllm"], threads, remote=remote), chat("Hello there"))
    assert fallback == label
    assert prompt.tokens.tolist() == (await read(by_bytes, chat("Hello there"))).prompt.tokens.tolist()
