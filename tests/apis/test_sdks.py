"""The `openai` and `anthropic` SDKs through the router, against emulated ranks and recorded replies."""

import json
import math
from contextlib import asynccontextmanager

import anthropic
import openai
import pytest
from aiohttp import web

from adp_router.sim.emulator import Emulator
from tests.support.hops import without
from tests.support.mirrors import recorded
from tests.support.paths import DATA
from tests.support.routers import running
from tests.support.stubs import SSE, RawStub, Stub
from tests.support.waiting import until

RECORDED = recorded("vllm-0.32.0-routes.json")
TEXT = "Tell me of the rivers and the islands. " * 12
ASKED = [{"role": "user", "content": TEXT}]


def openai_client(router):
    return openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="key", max_retries=0)


def events(*items):
    text = "".join(f"event: {item['type']}\ndata: {json.dumps(item)}\n\n" for item in items)
    return web.Response(text=text, headers=SSE)


@pytest.fixture
def two_engines(emulated_tokenizer):
    @asynccontextmanager
    async def start(reply):
        async with (
            Stub(reply) as a,
            Stub(reply) as b,
            running(a.url, b.url, pool={"tokenizer": emulated_tokenizer}) as router,
        ):
            yield router

    return start


def assert_repeats_found_their_rank(router):
    first, *repeats = router.lines
    assert first["matched_tokens"] == 0
    assert repeats
    assert all(line["rank"] == first["rank"] and line["matched_tokens"] > 64 for line in repeats)


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on the completions API
@pytest.mark.parametrize("api", ["chat", "completions"])
async def test_chat_and_completions(emulated_tokenizer, api):
    async with (
        Emulator(speed=math.inf) as engine,
        running({"url": engine.url, "cache": {"source": "probe"}}, pool={"tokenizer": emulated_tokenizer}) as router,
        openai_client(router) as client,
    ):
        route, prompt = (
            (client.chat.completions, {"messages": ASKED}) if api == "chat" else (client.completions, {"prompt": TEXT})
        )
        whole = await route.create(model="emulated", max_tokens=4, **prompt)
        stream = await route.create(
            model="emulated", max_tokens=4, stream=True, stream_options={"include_usage": True}, **prompt
        )
        chunks = [chunk async for chunk in stream]
        with pytest.raises(openai.NotFoundError, match="does not exist"):
            await route.create(model="other", **prompt)
    pieces = [choice.delta.content if api == "chat" else choice.text for chunk in chunks for choice in chunk.choices]
    assert "".join(filter(None, pieces)) == (
        whole.choices[0].message.content if api == "chat" else whole.choices[0].text
    )
    assert (
        int(stream.response.headers["x-adp-matched-tokens"]) == chunks[-1].usage.prompt_tokens_details.cached_tokens > 0
    )


@pytest.mark.parametrize(("engine", "cached"), [("vllm-0.32.0", 0), ("llama.cpp-b9222", 24)])
@pytest.mark.parametrize("options", [None, {"include_usage": False}, {"include_usage": True}])
async def test_usage_that_the_router_asks_for_reaches_only_a_client_that_did(engine, cached, options):
    async def reply(writer):
        writer.write((DATA / "engines" / f"{engine}-chat-stream.http").read_bytes())

    async with (
        RawStub(reply) as stub,
        running(stub.url, pool={"request_usage": True}) as router,
        openai_client(router) as client,
    ):
        asked = {"stream_options": options} if options else {}
        stream = await client.chat.completions.create(model="smol", messages=ASKED, stream=True, **asked)
        chunks = [chunk async for chunk in stream]
        await until(lambda: router.lines)
    assert json.loads(stub.requests[0].partition(b"\r\n\r\n")[2])["stream_options"] == {"include_usage": True}
    assert "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices) == "Hello! How"
    assert sum(not chunk.choices for chunk in chunks) == bool(options and options["include_usage"])
    assert router.lines[0]["cached_tokens"] == cached


async def test_responses(two_engines):
    response = without("usage")(RECORDED["/v1/responses"])

    async def reply(request):
        if not json.loads(request["body"]).get("stream"):
            return web.json_response(response)
        done = response | {"usage": {"input_tokens": 200, "input_tokens_details": {"cached_tokens": 192}}}
        return events(
            {"type": "response.output_text.delta", "delta": "Hello!"}, {"type": "response.completed", "response": done}
        )

    async with two_engines(reply) as router, openai_client(router) as client:
        whole = await client.responses.create(model="smol", input=TEXT)
        streamed = [event async for event in await client.responses.create(model="smol", input=ASKED, stream=True)]
    assert whole.output_text == streamed[0].delta == "Hello!"
    assert_repeats_found_their_rank(router)
    assert router.lines[-1]["cached_tokens"] == 192


async def test_messages(two_engines):
    message = RECORDED["/v1/messages"]

    async def reply(request):
        if not json.loads(request["body"]).get("stream"):
            return web.json_response(message)
        usage = {"input_tokens": 8, "output_tokens": 0, "cache_read_input_tokens": 192}
        return events(
            {"type": "message_start", "message": message | {"content": [], "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hello!"}},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": {"output_tokens": 2}},
            {"type": "message_stop"},
        )

    async with two_engines(reply) as router, anthropic.AsyncAnthropic(base_url=router.url, api_key="key") as client:
        whole = await client.messages.create(model="smol", max_tokens=2, messages=ASKED)
        async with client.messages.stream(model="smol", max_tokens=2, messages=ASKED) as stream:
            assert await stream.get_final_text() == whole.content[0].text == "Hello!"
    assert_repeats_found_their_rank(router)
    assert router.lines[-1]["cached_tokens"] == 192


async def test_the_routers_own_error_is_one_that_each_sdk_understands():
    async with (
        Stub() as stub,
        running(stub.url, pool={"model": "smol"}) as router,
        openai_client(router) as one,
        anthropic.AsyncAnthropic(base_url=router.url, api_key="key") as other,
    ):
        with pytest.raises(openai.NotFoundError) as first:
            await one.responses.create(model="other", input="Hi")
        with pytest.raises(anthropic.NotFoundError) as second:
            await other.messages.create(model="other", max_tokens=1, messages=ASKED)
    assert (first.value.code, second.value.body["error"]["type"]) == ("model_not_found", "not_found_error")


async def test_embeddings_and_batches_follow_their_first_prompt(two_engines):
    reply = {"data": [{"object": "embedding", "index": 0, "embedding": [0.5]}], "usage": {"prompt_tokens": 9}}
    async with two_engines(reply) as router, openai_client(router) as client:
        for given in (TEXT, [TEXT, "another"], [TEXT]):
            assert (await client.embeddings.create(model="smol", input=given)).data[0].embedding == [0.5]
        await router.complete([TEXT, "another"], model="smol")
    assert_repeats_found_their_rank(router)


async def test_models_are_merged_and_narrowed_to_what_is_routed():
    def listing(*names, parent=None):
        return [{"id": name, "object": "model", "created": 0, "owned_by": "vllm", "parent": parent} for name in names]

    async with (
        Stub(routes={"/v1/models": {"data": listing("one", "not-routed") + listing("tuned-a", parent="one")}}) as a,
        Stub(routes={"/v1/models": {"data": listing("one") + listing("tuned-b", parent="one")}}) as b,
        Stub() as mute,
    ):
        pools = [{"model": "one", "endpoints": [a.url, b.url]}, {"model": "two", "endpoints": [mute.url]}]
        async with running(pools=pools) as router, openai_client(router) as client:
            assert [model.id async for model in client.models.list()] == ["one", "tuned-a", "tuned-b", "two"]
            for start in range(6):
                await router.complete([start + 1] * 40, model="tuned-b")
    assert (len(a.seen), len(b.seen)) == (0, 6)
