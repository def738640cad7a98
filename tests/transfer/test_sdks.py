"""The `openai` and `anthropic` SDKs before a split pool."""

import anthropic
import openai
import pytest

from tests.support.split_engines import CACHED, answer_to
from tests.support.split_pools import PROTOCOLS, last_line, split, streamed_or_not
from tests.support.split_replies import PROMPT_TOKENS

ASKED = [{"role": "user", "content": "rivers"}]
RIGHT = answer_to("rivers"), CACHED


@pytest.fixture(params=[*PROTOCOLS, "trtllm, ending in the prefill"])
async def client(request):
    protocol, _, ends_early = request.param.partition(", ")
    async with (
        split(protocol) as (router, sides),
        openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="key", max_retries=0) as sdk,
    ):
        sides.prefill.stops_at_once = bool(ends_early)
        yield sdk
        line = await last_line(router)
        assert (line["status"], line["ended_by"], line["cached_tokens"]) == (200, "complete", CACHED)
        assert (line["unpaired"], sides.decode.fetched) == (("ended_in_prefill", 0) if ends_early else (None, 1))


@streamed_or_not
async def test_chat(client, stream):
    if stream:
        options = {"include_usage": True}
        async with client.chat.completions.stream(model="emulated", messages=ASKED, stream_options=options) as events:
            reply = await events.get_final_completion()
    else:
        reply = await client.chat.completions.create(model="emulated", messages=ASKED)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens_details.cached_tokens) == RIGHT


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on the completions API
@streamed_or_not
async def test_completions(client, stream):
    options = {"stream_options": {"include_usage": True}} if stream else {}
    reply = await client.completions.create(model="emulated", prompt="rivers", stream=stream, **options)
    chunks = [chunk async for chunk in reply] if stream else [reply]
    text = "".join(choice.text for chunk in chunks for choice in chunk.choices)
    assert (text, chunks[-1].usage.prompt_tokens_details.cached_tokens) == RIGHT


@streamed_or_not
async def test_responses(client, stream):
    if stream:
        async with client.responses.stream(model="emulated", input="rivers") as events:
            assert [event.delta async for event in events if event.type == "response.output_text.delta"] == [RIGHT[0]]
            reply = await events.get_final_response()
    else:
        reply = await client.responses.create(model="emulated", input="rivers")
    assert (reply.output_text, reply.usage.input_tokens_details.cached_tokens) == RIGHT


@pytest.mark.parametrize("protocol", PROTOCOLS)
@streamed_or_not
async def test_messages(protocol, stream):
    """TensorRT-LLM cannot split them."""
    async with (
        split(protocol) as (router, _),
        anthropic.AsyncAnthropic(base_url=router.url, api_key="key", max_retries=0) as sdk,
    ):
        if stream:
            async with sdk.messages.stream(model="emulated", max_tokens=8, messages=ASKED) as events:
                reply = await events.get_final_message()
        else:
            reply = await sdk.messages.create(model="emulated", max_tokens=8, messages=ASKED)
    cached = 0 if protocol == "trtllm" else CACHED
    assert reply.content[0].text == RIGHT[0]
    assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens) == (PROMPT_TOKENS - cached, cached)
