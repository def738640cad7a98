"""Each fault has one outcome for the client, whatever stands between the front and the engine."""

import asyncio
from collections import Counter
from itertools import product

import pytest

from tests.support.stubs import never
from tests.support.topologies import (
    ADAPTER,
    BASE,
    DONE,
    ERROR_EVENT,
    FAILING_REPLIES,
    TOKEN_EVENT,
    TOPOLOGIES,
    answering,
    await_states,
    deployed,
    engine,
    listing,
    serve,
    states,
    streaming,
)
from tests.support.waiting import Clock, until

BY_DEFAULT = [("direct", BASE), ("sidecar by stream", ADAPTER)]
pytestmark = pytest.mark.parametrize(
    ("topology", "model"),
    [
        pytest.param(*case, marks=() if case in BY_DEFAULT else pytest.mark.slow)
        for case in product(TOPOLOGIES, [BASE, ADAPTER])
    ],
)

FAST_FAULTS = [fault for fault in FAILING_REPLIES if not fault.startswith("silent")]
UNCHECKED = {"interval": "1h"}


@pytest.fixture
async def engines():
    async with engine(ADAPTER) as bad, engine(ADAPTER) as good:
        yield bad, good


async def outcomes(front, model, count, **fields):
    """Of requests sent one after another."""
    replies = [await front.complete("x", model=model, **fields) for _ in range(count)]
    return Counter((reply.status, reply.headers.get("x-adp-rank")) for reply in replies)


@pytest.mark.parametrize("fault", FAST_FAULTS)
async def test_an_engine_that_fails_at_once_loses_its_traffic_and_gets_it_back(engines, topology, model, fault):
    (bad, _), clock = engines, Clock()
    async with deployed(topology, engines, clock=clock) as front:
        bad.reply = FAILING_REPLIES[fault]
        first_rejection = {(400, "a/0"): 1} if fault == "400" else {}  # it may well be the request's fault
        assert (
            await outcomes(front, model, 30, stream=True) == {(200, "b/0"): 30 - len(first_rejection)} | first_rejection
        )
        assert len(bad.seen) == (1 if fault == "404" else 5 + len(first_rejection))
        if fault != "404":  # which only keeps that model away from it
            assert await states(front) == ["ejected", "up"]
        bad.reply = serve
        clock.now_s += 10
        front.router.scheduler.pools[0].review_health()
        assert await outcomes(front, model, 10) == {(200, "a/0"): 5, (200, "b/0"): 5}
        assert await front.is_idle()


@pytest.mark.parametrize("status", [400, 401, 404, 429, 500, 503])
async def test_requests_that_fail_everywhere_get_the_engines_reply_and_eject_nobody(engines, topology, model, status):
    async def reply(request):
        return await (answering(status) if b"poison" in request["body"] else serve)(request)

    for one in engines:
        one.reply = reply
    async with deployed(topology, engines, clock=Clock()) as front:
        for _ in range(3):
            replies = await asyncio.gather(*(front.complete("poison", model=model) for _ in range(12)))
            assert [(reply.status, reply.json) for reply in replies] == [(status, {"status": status})] * 12
            await until(front.is_idle)
            assert await states(front, "substate") == ["serving", "serving"]
            assert await outcomes(front, model, 2) == {(200, "a/0"): 1, (200, "b/0"): 1}


@pytest.mark.parametrize("begun", [False, True])
async def test_an_error_event_that_cannot_be_retried_reaches_the_client_as_an_error(engines, topology, model, begun):
    events = [TOKEN_EVENT] * begun + [ERROR_EVENT, DONE]
    for one in engines:
        one.reply = streaming(*events)
    async with deployed(topology, engines, clock=Clock()) as front:
        reply = await front.complete("x", model=model, stream=True)
        await until(lambda: front.lines)
    assert (reply.status, reply.body) == (200, b"".join(events))
    assert (front.lines[0]["ended_by"], front.lines[0]["error"]) == ("upstream", "stream_error")


async def test_no_connection_costs_no_attempt(engines, topology, model):
    settings = {"retry": {"attempts": 1, "burst": 0}, "health": UNCHECKED, "clock": Clock()}
    async with deployed(topology, engines, **settings) as front:
        await engines[0].close()
        assert await outcomes(front, model, 12) == {(200, "b/0"): 12}
        assert await front.metric("adp_retries_total", reason="connect") == 5
        await engines[1].close()
        assert (await front.complete("x", model=model)).error_code == "upstream_unreachable"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", ["frozen", "asleep", "silent"])
async def test_requests_leave_an_engine_that_stops_answering(engines, topology, model, fault, stream):
    (bad, good), clock = engines, Clock()
    bad.routes["/is_sleeping"] = {"is_sleeping": False}
    async with deployed(topology, engines, clock=clock, health={"timeout": "2s", "down_after": 1}) as front:
        bad.reply = FAILING_REPLIES["silent after its head" if stream else "silent"]
        replies = asyncio.gather(*(front.complete("x", model=model, stream=stream) for _ in range(10)))
        await until(lambda: bad.active == len(front.lines) == 5)
        if fault == "silent":
            clock.now_s += 13
        else:
            bad.routes |= {"/health": never} if fault == "frozen" else {"/is_sleeping": {"is_sleeping": True}}
        assert [reply.status for reply in await replies] == [200] * 10
        assert len(good.seen) == 10
        assert await states(front, "reason") == [fault, None]
        assert await outcomes(front, model, 4) == {(200, "b/0"): 4}
        await until(lambda: not bad.active)


async def test_a_request_stays_with_a_frozen_engine_if_no_other_could_take_it(engines, topology, model):
    frozen, _ = engines
    async with deployed(topology, engines, health={"timeout": "2s", "down_after": 1}) as front:
        await front.admin("/v1/ranks/b/0/drain", {})
        frozen.gate.clear()
        reply = asyncio.create_task(front.complete("x", model=model))
        await until(lambda: frozen.active)
        frozen.routes["/health"] = never
        await await_states(front, "frozen", "drained", field="reason")
        for router in (*front.sidecars, front):
            await router.router.http_worker.relay.review()
        frozen.gate.set()
        assert (await reply).status == 200


async def test_a_drained_rank_gets_nothing_and_no_blame(engines, topology, model):
    async with deployed(topology, engines, health=UNCHECKED, retry={"attempts": 1}, clock=Clock()) as front:
        router, rank = (front.sidecars[0], "engine/0") if front.sidecars else (front, "a/0")
        await router.admin(f"/v1/ranks/{rank}/drain", {})
        assert await outcomes(front, model, 12) == {(200, "b/0"): 12}
        await await_states(front, "drained", None, field="reason")
        assert await front.metric("adp_ejections_total") == 0


async def test_an_engine_that_has_lost_an_adapter_still_serves_the_base_model(engines, topology, model):
    async def reply(request):
        return await (answering(404) if ADAPTER.encode() in request["body"] else serve)(request)

    (bad, _), clock = engines, Clock()
    async with deployed(topology, engines, clock=clock) as front:
        bad.reply = reply
        wanted = {(200, "b/0"): 12} if model == ADAPTER else {(200, "a/0"): 6, (200, "b/0"): 6}
        assert await outcomes(front, model, 12) == wanted
        bad.routes["/v1/models"] = listing()
        await until(lambda: not front.router.scheduler.pools[0].fleet.ranks[0].server.adapters[ADAPTER])
        clock.now_s += 60
        front.router.scheduler.pools[0].review_health()
        assert await outcomes(front, model, 12) == wanted
        assert len(bad.seen) == (1 if model == ADAPTER else 12)
