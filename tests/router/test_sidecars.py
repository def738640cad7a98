"""A front and its sidecars together behave as one router would."""

import asyncio
import json
import math

import pytest

from adp_router.sim.emulator import Emulator
from tests.support.mirrors import until_ranks
from tests.support.routers import ids, running, through
from tests.support.stubs import RawStub, Stub, never
from tests.support.waiting import until
from tests.support.wire import CHUNKED_HEAD, chunk, exchange, post_head

IN_TURN = {"policy": "round-robin"}
SOON_FROZEN = {"timeout": "300ms", "down_after": 1}


async def test_a_front_is_ready_again_when_its_sidecar_is_though_no_request_comes():
    async with Stub() as engine, running(engine.url) as sidecar:
        async with running(through(sidecar), health={"interval": "1h"}) as front:
            await sidecar.admin("/v1/ranks/a/0/drain", {})
            assert ((await front.complete("x")).status, (await front.admin("/readyz")).status) == (503, 503)
            await sidecar.admin("/v1/ranks/a/0/resume", {})
            await until(front.is_healthy)
            assert (await front.admin("/readyz")).status == 200


async def test_a_request_leaves_the_queue_when_that_of_another_front_ends():
    async with Stub() as engine, running(engine.url) as sidecar:
        one_at_a_time = {"policy": {"max_active": 1}}
        async with running(through(sidecar)) as one, running(through(sidecar), pool=one_at_a_time) as other:
            engine.gate.clear()
            first = asyncio.create_task(one.complete("x"))
            await until(lambda: engine.active)
            second = asyncio.create_task(other.complete("y"))
            await until(lambda: other.metric("adp_waiting_requests"))
            engine.gate.set()
            assert [(await reply).status for reply in (first, second)] == [200, 200]


async def test_a_sidecar_gives_up_on_its_frozen_engine_if_the_front_has_another():
    async with Stub(never) as frozen, Stub() as good, running(frozen.url, health=SOON_FROZEN) as sidecar:
        async with running(through(sidecar), good.url, pool=IN_TURN) as front:
            replies = asyncio.gather(front.complete("x"), front.complete("x"))
            await until(lambda: frozen.active)
            frozen.routes["/health"] = never
            assert [(reply.status, reply.rank) for reply in await replies] == [(200, "b/0")] * 2


async def test_a_sidecar_waits_for_its_frozen_engine_if_the_front_has_no_other():
    async with Stub() as engine, running(engine.url, health=SOON_FROZEN) as sidecar:
        async with running(through(sidecar)) as front:
            engine.gate.clear()
            reply = asyncio.create_task(front.complete("x"))
            await until(lambda: engine.active)
            engine.routes["/health"] = never
            await until_ranks(sidecar, "state", ["down"])
            sidecar.router.frontend.relay.sweep(0)
            engine.gate.set()
            assert (await reply).status == 200


@pytest.mark.parametrize("source", ["probe", "learned"])
@pytest.mark.parametrize("token", [None, "of-another-sidecar"])
async def test_a_sidecar_with_no_tokens_follows_the_fronts_choice(source, token):
    async with Emulator(ranks=2, speed=math.inf) as engine:
        async with running({"url": engine.url, "cache": {"source": source}}) as sidecar:
            async with running(through(sidecar, token=token) | {"ranks": 2}, pool=IN_TURN) as front:
                replies = [await front.complete(ids(500)) for _ in range(4)]
    assert [f"a/{reply.headers['x-emulated-rank']}" for reply in replies] == [reply.rank for reply in replies]
    assert {reply.rank for reply in replies} == {"a/0", "a/1"}


async def test_the_token_is_offered_to_routers_alone_and_never_once_tokens_are_set():
    query, as_router = {"model": "m", "tokens_b64": ""}, {"x-adp-router": "r", "authorization": "Bearer root"}
    async with Stub() as engine, running(engine.url) as open_one:
        async with running(engine.url, admin={"tokens": {"admin": ["root"]}}) as guarded:
            calls = (open_one, as_router), (open_one, {}), (guarded, as_router)
            answers = [(await router.admin("/v1/probe", query, headers)).json for router, headers in calls]
    assert [list(answer) for answer in answers] == [["ranks", "peer_token"], ["ranks"], ["ranks"]]


async def test_models_are_listed_through_a_sidecar_that_has_tenants_too():
    tenants = {"secret": "a-long-secret", "keys": [{"name": "acme", "api_key": "acme-key"}]}
    async with Stub(routes={"/v1/models": {"data": [{"id": "m"}]}}) as engine:
        async with running(engine.url, tenants=tenants) as sidecar, running(through(sidecar), tenants=tenants) as front:
            listed = await front.call("GET", f"{front.url}/v1/models", headers={"x-api-key": "acme-key"})
            assert listed.json["data"] == [{"id": "m"}]
            for headers in ({}, {"x-adp-peer-token": ""}, {"x-adp-peer-token": "wrong"}):
                assert (await sidecar.call("GET", f"{sidecar.url}/v1/models", headers=headers)).status == 401


async def test_an_adapter_that_one_engine_of_a_sidecar_has_is_served_there():
    base, tuned = {"id": "emulated"}, {"id": "tuned ü", "parent": "emulated"}
    async with Stub(routes={"/v1/models": {"data": [base]}}) as a, Stub(routes={"/v1/models": {"data": [tuned]}}) as b:
        async with running(a.url, b.url) as sidecar, running(through(sidecar), pool=IN_TURN) as front:
            for model in ("emulated", "emulated", "tuned ü", "tuned ü"):
                assert (await front.complete(ids(100), model=model)).status == 200
            assert await sidecar.is_idle()
    assert [seen.json["model"] for seen in a.seen] == ["emulated"]
    assert [seen.json["model"] for seen in b.seen] == ["emulated", "tuned ü", "tuned ü"]


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/messages", "/v1/responses"])
async def test_a_cut_stream_says_so_once(route):
    async def reply(writer):
        writer.write(CHUNKED_HEAD + chunk(b'data: {"delta": "a"}\n\n'))

    body = json.dumps({"stream": True}).encode()
    async with RawStub(reply) as engine, running(engine.url) as sidecar, running(through(sidecar)) as front:
        received = await exchange(front.url, post_head(len(body), path=route) + body)
    assert sum(b"broke off" in event for event in received.split(b"\n\n")) == 1
    assert not received.endswith(chunk(b""))
