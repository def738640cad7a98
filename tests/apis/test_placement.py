"""Requests whose place depends on more than their text: stored responses and media."""

import json
from contextlib import AsyncExitStack

import pytest
from aiohttp import web

from adp_router.sim.tokenizer import encode
from tests.support.publishers import Publisher
from tests.support.routers import running, through
from tests.support.stubs import SSE, Stub

RESPONSES = "/v1/responses"


def store_of_responses(name):
    ids = []

    async def reply(request):
        body = json.loads(request["body"])
        if body.get("previous_response_id", "resp_none") not in ("resp_none", *ids):
            return web.json_response({"error": {"message": "no such response"}}, status=404)
        ids.append(f"resp_{name}{len(ids)}")
        if body.get("stream"):
            event = {"type": "response.created", "response": {"id": ids[-1]}}
            return web.Response(text=f"data: {json.dumps(event)}\n\n", headers=SSE)
        return web.json_response({"id": ids[-1]})

    return Stub(reply)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("through_sidecars", [False, True])
async def test_a_follow_up_reaches_the_server_that_stores_it_through_any_front(through_sidecars, stream):
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        stores = [await enter(store_of_responses(name)) for name in "abc"]
        endpoints = [store.url for store in stores]
        if through_sidecars:
            sidecars = [await enter(running(url)) for url in endpoints]
            endpoints = list(map(through, sidecars))
        front, other_front = [await enter(running(*endpoints, pool={"policy": "round-robin"})) for _ in range(2)]
        for name in "abc":
            assert (await front.post({"input": "Hi", "stream": stream}, RESPONSES)).rank == f"{name}/0"
        for router in (front, other_front):
            for name in "cab":
                reply = await router.post({"input": "So?", "previous_response_id": f"resp_{name}0"}, RESPONSES)
                assert (reply.status, reply.rank) == (200, f"{name}/0")
        assert await front.metric("adp_retries_total") == 0
        lost = await other_front.post({"input": "So?", "previous_response_id": "resp_lost"}, RESPONSES)
    assert (lost.status, lost.json["error"]["message"]) == (404, "no such response")


async def test_a_sidecar_of_several_servers_searches_them_for_a_response_that_it_does_not_know():
    async with store_of_responses("a") as a, store_of_responses("b") as b:
        async with running(a.url, b.url, pool={"policy": "round-robin"}) as earlier:
            for _ in range(2):
                await earlier.post({"input": "Hi"}, RESPONSES)
        async with running(a.url, b.url) as sidecar, running(through(sidecar), pool={"policy": "round-robin"}) as front:
            names = ["a0", "a0", "b0", "b0", "lost"]
            replies = [await front.post({"previous_response_id": f"resp_{name}"}, RESPONSES) for name in names]
            assert await sidecar.is_idle()
    assert [reply.status for reply in replies] == [200, 200, 200, 200, 404]


@pytest.mark.parametrize(("version", "is_predicted"), [("0.32.0", False), ("0.35.0", True)])
async def test_a_response_is_predicted_warm_only_where_the_release_obeys_the_pin(version, is_predicted):
    async with (
        Stub(routes={"/version": {"version": version}}) as vllm,
        running({"url": vllm.url, "ranks": 2}) as router,
    ):
        replies = [await router.post({"input": "Hello there. " * 40}, RESPONSES) for _ in range(2)]
    assert (replies[1].matched > 0) == is_predicted


@pytest.mark.parametrize(
    "part",
    [
        lambda data: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        lambda data: {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}},
    ],
)
@pytest.mark.parametrize("has_events", [False, True])
async def test_other_media_end_the_match_and_the_same_media_match_further(emulated_tokenizer, part, has_events):
    def chat(data):
        system = {"role": "system", "content": "Say what you find in it. " * 20}
        question = {"type": "text", "text": "What is this? " * 20}
        return {"messages": [system, {"role": "user", "content": [part(data), question]}]}

    async with Publisher() as rank, Stub() as stub:
        endpoint = {"url": stub.url, "cache": rank.cache if has_events else {}}
        async with running(endpoint, pool={"tokenizer": emulated_tokenizer}) as router:
            first, other, same = [await router.post(chat(data)) for data in ("WFhY", "WVlZ", "WFhY")]
    before_media = len(encode(chat("")["messages"][0]["content"]))
    assert first.matched == 0
    assert before_media - 16 < other.matched < before_media + 32
    assert same.matched > other.matched + 256
