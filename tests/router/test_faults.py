"""Engines that are down, fail, freeze or break off."""

import asyncio
import errno
import itertools
import time
from contextlib import AsyncExitStack, suppress

import aiohttp
import anthropic
import openai
import pytest
from aiohttp import web

from adp_router.dispatch.forecast import Forecast
from tests.support.routers import configuration, load, running
from tests.support.stubs import RawStub, Stub, never
from tests.support.topologies import (
    ADAPTER,
    DONE,
    ERROR_EVENT,
    FAILING_REPLIES,
    TOKEN_EVENT,
    await_states,
    hang_up,
    serve,
    states,
    streaming,
)
from tests.support.topologies import engine as listing_engine
from tests.support.waiting import Clock, until
from tests.support.wire import CHUNKED_HEAD, chunk, connect, post_head

IN_TURN = {"policy": "round-robin"}
OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}"
UNCHECKED = {"interval": "1h"}


def answering(*statuses):
    turns = itertools.cycle(statuses)

    async def reply(request):
        status = next(turns)
        return web.json_response({"status": status}, status=status)

    return reply


@pytest.fixture
async def engines():
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(Stub()) for _ in range(4)]


async def test_the_router_starts_with_an_endpoint_down_and_admits_it_later(engines):
    a, b, c, _ = engines
    b.routes["/v1/models"] = {"data": [{"id": "m"}]}
    await a.close()
    async with running(a.url, b.url, c.url, pool=IN_TURN, wait=False) as router:
        await await_states(router, "down", "up", "up")
        assert (await router.call("GET", router.url + "/v1/models")).json["data"] == [{"id": "m"}]
        assert {(await router.complete("x")).rank for _ in range(6)} == {"b/0", "c/0"}
        await a.start()
        await until(router.is_healthy)
        assert {(await router.complete("x")).rank for _ in range(6)} == {"a/0", "b/0", "c/0"}


async def test_with_no_rank_up_the_router_is_alive_but_not_ready(engines):
    async with running(engines[0].url) as router:
        await engines[0].close()
        await await_states(router, "down")
        assert [(await router.admin(route)).status for route in ("/healthz", "/readyz")] == [200, 503]
        assert (await router.call("GET", router.url + "/health")).status == 503
        reply = await router.complete("x")
        assert (reply.status, reply.error_code, reply.headers["retry-after"]) == (503, "no_healthy_rank", "1")


async def test_health_changes_only_after_a_streak(engines):
    answers, seen = [503, 503, 200, 503, 503, 503, 200, 503, 200, 200, 200], []
    async with running(engines[0].url, health={"interval": "1ms"}) as router:

        async def health(request):
            seen.append(router.router.scheduler.catalog.pools["*"].is_ready)
            return web.Response(status=answers[min(len(seen), len(answers)) - 1])

        engines[0].routes["/health"] = health
        await until(lambda: len(seen) >= len(answers))
    assert seen[: len(answers)] == [True] * 6 + [False] * 4 + [True]


async def test_the_endpoints_of_one_replica_fail_together(engines):
    a, b, c, _ = engines
    async with running({"url": a.url, "replica": "r"}, {"url": b.url, "replica": "r"}, c.url) as router:
        await a.close()
        await await_states(router, "down", "down", "up")


@pytest.mark.parametrize("fault", ["closed", "hangs up", "silent", 429, 500, 502, 503, 504])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_failure_that_the_client_has_not_seen_is_tried_on_another_replica(engines, fault, stream):
    bad, good, *_ = engines
    timeouts = {"first_byte": "1s"} if fault == "silent" else {}
    async with running(
        {"url": bad.url, "ranks": 2}, good.url, pool=IN_TURN, health=UNCHECKED, timeouts=timeouts
    ) as router:
        bad.reply = {"hangs up": hang_up, "silent": never}.get(fault) or answering(fault)
        if fault == "closed":
            await bad.close()
        replies = await asyncio.gather(*(router.complete("x", stream=stream) for _ in range(3)))
        assert [(reply.status, reply.rank) for reply in replies] == [(200, "b/0")] * 3
        assert await router.metric("adp_retries_total") >= 1
        assert max(line["attempts"] for line in router.lines) == 2
        assert await router.is_idle()


async def test_a_stream_that_dies_before_its_first_event_is_moved(engines):
    async def reply(writer):
        writer.write(CHUNKED_HEAD)

    async with RawStub(reply) as bad, running(bad.url, engines[0].url, pool=IN_TURN, clock=Clock()) as router:
        assert [(await router.complete("x", stream=True)).rank for _ in range(2)] == ["b/0"] * 2
    assert bad.requests


async def test_when_every_attempt_fails_the_client_gets_the_last_engines_own_reply(engines):
    for engine in engines:
        engine.reply = answering(503)
    async with running(*(engine.url for engine in engines)) as router:
        reply = await router.complete("x")
    assert (reply.status, reply.json) == (503, {"status": 503})
    assert sorted(len(engine.seen) for engine in engines) == [0, 1, 1, 1]


async def test_with_one_replica_another_rank_is_tried(engines):
    async def fail_on_rank_0(request):
        return web.Response(status=500 if request.headers["x-data-parallel-rank"] == "0" else 200)

    engines[0].reply = fail_on_rank_0
    async with running({"url": engines[0].url, "ranks": 2}, pool=IN_TURN) as router:
        assert [(await router.complete("x")).status for _ in range(20)] == [200] * 20
        assert await states(router) == ["ejected", "up"], "a rank is set aside without its replica"


async def test_retries_have_a_budget(engines):
    a, b, *_ = engines
    a.reply = b.reply = answering(503)
    async with running(a.url, b.url, retry={"budget": 0.25, "burst": 5}, health={"max_ejected": 0}) as router:
        assert {(await router.complete("x")).status for _ in range(41)} == {503}
        assert len(a.seen) + len(b.seen) == 41 + 5 + 10
        assert await router.metric("adp_retries_denied_total") == 41 - 15


async def test_a_failing_replica_is_ejected_for_longer_after_a_failed_trial(engines):
    bad, good, *_ = engines
    bad.reply, clock = answering(503), Clock()
    async with running(bad.url, good.url, pool=IN_TURN, clock=clock) as router:
        for times, period_s in enumerate([10, 20, 20], 1):
            assert {(await router.complete("x")).status for _ in range(20)} == {200}
            assert len(bad.seen) == 4 + times, "one request is its trial"
            clock.now_s += period_s - 1
            router.router.scheduler.pools[0].review_health()
            assert await states(router) == ["ejected", "up"]
            clock.now_s += 1
            await until(router.is_healthy)
        assert await router.metric("adp_ejections_total", endpoint="a") == 3


async def test_ejection_has_a_cap_and_gives_way_when_nothing_else_is_up(engines):
    a, b, c, _ = engines
    a.reply = b.reply = answering(503)
    async with running(a.url, b.url, c.url, pool=IN_TURN, clock=Clock()) as router:
        assert {(await router.complete("x")).status for _ in range(30)} == {200}
        before = await states(router)
        assert sorted(before) == ["ejected", "up", "up"]
        for engine, state in zip(engines, before, strict=False):
            if state == "up":
                await engine.close()
        await await_states(router, *("up" if state == "ejected" else "down" for state in before))


async def test_a_clients_error_neither_trips_nor_resets_the_count(engines):
    a, b, *_ = engines
    pinned = {"x-data-parallel-rank": "0"}
    async with running(a.url, b.url, trust_client_pins=True, clock=Clock()) as router:
        a.reply = answering(400)
        assert {(await router.complete("x", pinned)).status for _ in range(100)} == {400}
        assert (await states(router), b.seen) == (["up", "up"], [])
        a.reply = answering(400, 500)
        assert [(await router.complete("x", pinned)).status for _ in range(10)] == [400, 200] * 5
        assert await states(router) == ["ejected", "up"]


async def test_a_request_that_fails_everywhere_is_held_against_no_rank(engines):
    a, b, *_ = engines
    a.reply = b.reply = answering(500)
    async with running(a.url, b.url, retry={"burst": 3}) as router:
        assert {(await router.complete("x")).status for _ in range(40)} == {500}
        assert await states(router) == ["up", "up"]


async def test_an_endpoint_that_returns_is_eased_in(engines):
    a, b, *_ = engines
    clock = Clock()
    await b.close()
    a.gate.clear()
    b.gate.clear()
    async with running(a.url, b.url, pool={"policy": "least-load"}, clock=clock, wait=False) as router:
        await await_states(router, "up", "down")
        replies = []

        async def send(count):
            for _ in range(count):
                replies.append(asyncio.create_task(router.complete("x")))
            await until(lambda: a.active + b.active == len(replies))

        await send(40)
        await b.start()
        await until(router.is_healthy)
        await send(10)
        assert b.active == 1
        clock.now_s += 15
        await send(40)
        assert b.active == 30
        clock.now_s += 15
        await send(30)
        assert a.active == b.active
        a.gate.set()
        b.gate.set()
        await asyncio.gather(*replies)


async def test_slow_start_strands_no_request_that_waits(engines):
    a, b, *_ = engines
    await b.close()
    a.gate.clear()
    b.gate.clear()
    async with running(a.url, b.url, pool={"policy": {"max_active": 2}}, clock=Clock(), wait=False) as router:
        await await_states(router, "up", "down")
        await b.start()
        await until(router.is_healthy)
        replies = asyncio.gather(*(router.complete("x") for _ in range(8)))
        await until(lambda: router.router.http_worker.reception.active == 8 and a.active == 2)
        b.gate.set()
        await until(lambda: len(b.seen) == 6)
        a.gate.set()
        assert {reply.status for reply in await replies} == {200}


async def test_requests_leave_a_frozen_replica(engines):
    frozen, good, *_ = engines
    async with running(frozen.url, good.url, pool=IN_TURN, health={"timeout": "300ms", "down_after": 1}) as router:
        frozen.reply = frozen.routes["/health"] = never
        replies = await asyncio.gather(*(router.complete("x") for _ in range(4)))
    assert len(frozen.seen) == 2
    assert [(reply.status, reply.rank) for reply in replies] == [(200, "b/0")] * 4


@pytest.mark.parametrize("before", ["removed", "replaced under its name", "down"])
async def test_requests_leave_a_replica_that_freezes_after_it_has_left_service(engines, before):
    frozen, good, new, _ = engines
    settings = {"pool": IN_TURN, "health": {"timeout": "300ms", "down_after": 1}}
    frozen.reply = never
    async with running(frozen.url, good.url, **settings) as router:
        replies = asyncio.gather(router.complete("x"), router.complete("x"))
        await until(lambda: frozen.active and good.seen)
        if before == "down":
            frozen.routes["/health"] = answering(503)
            await await_states(router, "down", "up")
        else:
            endpoints = [{"name": "b", "url": good.url}, *[{"name": "a", "url": new.url}] * (before != "removed")]
            await router.router.reload(load(configuration(*endpoints, **settings)))
        frozen.routes["/health"] = never
        assert [reply.status for reply in await replies] == [200, 200]


async def test_requests_leave_a_replica_whose_host_has_gone(engines, monkeypatch):
    gone, good, *_ = engines
    gone.reply, request = never, aiohttp.ClientSession.request

    def find_no_route(session, method, url, **options):
        if url.startswith(f"{gone.url}/"):
            raise aiohttp.ClientOSError(errno.EHOSTUNREACH, "No route to host")
        return request(session, method, url, **options)

    async with running(gone.url, good.url, pool=IN_TURN) as router:
        replies = asyncio.gather(router.complete("x"), router.complete("x"))
        await until(lambda: gone.active)
        monkeypatch.setattr(aiohttp.ClientSession, "request", find_no_route)
        assert [reply.rank for reply in await replies] == ["b/0", "b/0"]


async def test_an_engine_that_drains_keeps_the_requests_that_it_has(engines):
    leaving, good, *_ = engines
    leaving.gate.clear()
    async with running(leaving.url, good.url, pool=IN_TURN) as router:
        replies = asyncio.gather(router.complete("x"), router.complete("x"))
        await until(lambda: leaving.active)
        leaving.routes["/health"] = answering(503)
        await await_states(router, "down", "up")
        await router.router.http_worker.relay.review()
        leaving.gate.set()
        assert {reply.rank for reply in await replies} == {"a/0", "b/0"}


async def test_idle_connections_retire_before_the_engine_closes_them():
    async def reply(writer):
        writer.write(OK)
        return True

    clock = Clock()
    async with RawStub(reply) as engine, running(engine.url, clock=clock) as router:
        connections = []
        for idle_s in (0, 2.9, 4.9):
            clock.now_s += idle_s
            await router.complete("x")
            connections.append(engine.connections)
    assert connections == [1, 1, 2]


async def test_a_connection_closed_as_it_is_used_costs_a_fresh_one_and_no_blame(engines):
    turns = itertools.cycle([True, False])

    async def reply(writer):
        if answers := next(turns):
            writer.write(OK)
        return answers

    pinned = {"x-data-parallel-rank": "0"}
    async with RawStub(reply) as engine:
        settings = {"health": {"eject_after": 1}, "retry": {"burst": 0}, "trust_client_pins": True, "clock": Clock()}
        async with running(engine.url, engines[0].url, **settings) as router:
            assert [(await router.complete("x", pinned)).rank for _ in range(10)] == ["a/0"] * 10
            assert await router.metric("adp_retries_total", reason="stale_connection") == 9


@pytest.mark.parametrize("framing", ["chunked", "close"])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_each_sdk_raises_on_a_stream_that_the_engine_cut(api, framing, engines):
    async def reply(writer):
        event = b'event: ping\ndata: {"type": "ping", "choices": []}\n\n'
        writer.write(CHUNKED_HEAD + chunk(event) if framing == "chunked" else CHUNKED_HEAD[:-30] + b"\r\n" + event)

    async with RawStub(reply) as engine, running(engine.url) as router:
        sdk = anthropic.AsyncAnthropic if api == "messages" else openai.AsyncOpenAI
        async with sdk(base_url=router.url + "/v1" * (api != "messages"), api_key="k", max_retries=0) as client:
            if api == "responses":
                stream = await client.responses.create(model="m", input="x", stream=True)
            else:
                route = client.messages if api == "messages" else client.chat.completions
                stream = await route.create(model="m", messages=[], max_tokens=1, stream=True)
            with pytest.raises((openai.APIError, anthropic.APIError), match="broke off"):
                _ = [event async for event in stream]
        await until(lambda: router.lines)
    assert (len(engine.requests), router.lines[0]["ended_by"]) == (1, "upstream")


@pytest.mark.parametrize("sent", [CHUNKED_HEAD + chunk(b"data: {"), b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n{"])
async def test_a_reply_that_was_cut_never_ends_as_if_whole(sent):
    async def reply(writer):
        writer.write(sent)

    async with RawStub(reply) as engine, running(engine.url) as router:
        with pytest.raises(aiohttp.ClientPayloadError):
            await router.complete("x")


@pytest.mark.parametrize("sent", [b"", b"nonsense\r\n\r\n", b"HTTP/1.1 200 OK\r\nx: " + b"a" * 300_000], ids=len)
async def test_an_engine_with_no_valid_reply_gives_a_502(sent):
    async def reply(writer):
        writer.write(sent)
        return bool(sent)

    async with RawStub(reply) as engine, running(engine.url) as router:
        reply = await router.complete("x")
    assert (reply.status, reply.error_code) == (502, "upstream_failed")


async def test_a_long_prefill_is_waited_for_and_a_silent_stream_is_not():
    first_token, clock = asyncio.Event(), Clock()

    async def reply(writer):
        writer.write(CHUNKED_HEAD)
        await first_token.wait()
        writer.write(chunk(b"data: 1\n\n"))
        await asyncio.Event().wait()

    def pass_time(seconds):
        for step_s in (0, seconds):
            clock.now_s += step_s
            router.router.http_worker.relay.sweep(clock())

    async with RawStub(reply) as engine, running(engine.url, clock=clock) as router:
        async with connect(router.url) as (reader, writer):
            writer.write(post_head(2) + b"{}")
            await until(lambda: any(one.reply.status for one in router.router.http_worker.relay.exchanges))
            pass_time(1)
            await reader.readuntil(b"\r\n\r\n")
            pass_time(1700)
            first_token.set()
            await reader.readuntil(b"data: 1\n\n")
            pass_time(300)
            rest = await reader.read()
    assert b"stream_cut" in rest
    assert not rest.endswith(chunk(b""))
    assert router.lines[0]["ended_by"] == "timeout"


async def test_a_client_that_never_reads_is_cut_off_and_the_rank_is_not_blamed(engines):
    async def flood(writer):
        writer.write(CHUNKED_HEAD)
        while not writer.is_closing():
            writer.write(chunk(b"x" * 65536))
            await writer.drain()

    settings = {"timeouts": {"client": "300ms"}, "health": {"eject_after": 1}, "trust_client_pins": True}
    async with RawStub(flood) as engine, running(engine.url, engines[0].url, **settings) as router:
        async with connect(router.url) as (_, writer):
            writer.write(post_head(2, "x-data-parallel-rank: 0") + b"{}")
            await until(lambda: router.lines)
        assert router.lines[0]["ended_by"] == "client_timeout"
        assert await router.is_idle()
        assert await router.is_healthy()


async def test_a_drained_rank_finishes_its_requests_and_gets_no_more(engines):
    engine = engines[0]
    engine.gate.clear()
    async with running({"url": engine.url, "ranks": 2}, pool=IN_TURN) as router:
        replies = asyncio.gather(router.complete("x"), router.complete("x"))
        await until(lambda: engine.active == 2)
        drained = (await router.admin("/v1/ranks/a/1/drain", {})).json
        assert (drained["state"], drained["active_requests"]) == ("drained", 1)
        engine.gate.set()
        assert {reply.status for reply in await replies} == {200}
        assert {(await router.complete("x")).rank for _ in range(4)} == {"a/0"}
        await router.admin("/v1/ranks/a/1/resume", {})
        assert {(await router.complete("x")).rank for _ in range(4)} == {"a/0", "a/1"}
        assert (await router.admin("/v1/ranks/a/2/drain", {})).status == 404
        assert (await router.admin("/v1/ranks/a/1/drain", {}, {"sec-fetch-site": "cross-site"})).status == 403


@pytest.mark.parametrize(("route", "after_s"), [("/v1/completions", 2), ("/pause", 2), ("/pause", 0)])
async def test_a_request_that_the_engine_may_have_had_is_not_sent_again_for_free(route, after_s):
    async def reply(writer):
        if len(engine.requests) == 1:
            writer.write(OK)
            return True
        clock.now_s += after_s
        return False

    clock, settings = Clock(), {"forward_routes": ["/pause"], "retry": {"attempts": 3 if route == "/pause" else 1}}
    async with RawStub(reply) as engine, running(engine.url, clock=clock, **settings) as router:
        assert [(await router.post({}, route)).status for _ in range(2)] == [200, 502]
    assert len(engine.requests) == 2


@pytest.mark.parametrize("other", ["serves", "fails", "does not stream"])
async def test_a_stream_whose_head_has_gone_out_is_still_moved_from_a_frozen_replica(engines, other):
    (frozen, good, *_), clock = engines, Clock()
    frozen.reply = streaming(then=never)
    good.reply = {"serves": serve, "fails": answering(500)}.get(other, good.reply)
    settings = {"health": {"timeout": "2s", "down_after": 1}, "trust_client_pins": True, "clock": clock}
    async with running(frozen.url, good.url, **settings) as router, connect(router.url) as (reader, writer):
        writer.write(post_head(15, "x-data-parallel-rank: 0") + b'{"stream":true}')
        relay = router.router.http_worker.relay
        await until(lambda: any(exchange.is_stream for exchange in relay.exchanges))
        for clock.now_s in (1000, 1001):
            relay.sweep(clock())
        await reader.readuntil(b"\r\n\r\n")
        frozen.routes["/health"] = never
        rest = await reader.read()
    if other == "serves":
        assert rest == chunk(TOKEN_EVENT + DONE) + chunk(b"")
    else:
        assert (b"stream_cut" in rest, rest.endswith(chunk(b"")), b"choices" in rest) == (True, False, False)


async def test_a_stream_that_has_begun_is_not_cut_when_health_checks_are_slow(engines):
    async def finish(request):
        await is_let_go.wait()

    (slow, good, *_), is_let_go = engines, asyncio.Event()
    slow.reply = streaming(TOKEN_EVENT, then=finish)
    async with running(slow.url, good.url, health={"timeout": "2s", "down_after": 1}, trust_client_pins=True) as router:
        reply = asyncio.create_task(router.complete("x", {"x-data-parallel-rank": "0"}, stream=True))
        await until(lambda: any(one.is_passing for one in router.router.http_worker.relay.exchanges))
        slow.routes["/health"] = never
        await await_states(router, "frozen", None, field="reason")
        await router.router.http_worker.relay.review()
        is_let_go.set()
        assert (await reply).body == TOKEN_EVENT


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages"])
async def test_an_error_after_a_streams_opening_events_is_retried(engines, route):
    bad, good, *_ = engines
    opening, token = b"event: start\ndata: {}\n\n", b'event: delta\ndata: {"delta": "a"}\n\n'
    bad.reply, good.reply = streaming(opening, b"event: error\ndata: {}\n\n"), streaming(opening, token)
    async with running(bad.url, good.url, pool=IN_TURN, clock=Clock()) as router:
        assert {(await router.post({"stream": True}, route)).body for _ in range(2)} == {opening + token}
    assert bad.seen


async def test_an_engine_whose_streams_end_in_errors_is_avoided(engines):
    async def fail_later(request):
        await until(lambda: any(one.is_passing for one in router.router.http_worker.relay.exchanges))
        await request.writer.write(ERROR_EVENT)

    bad, good, *_ = engines
    bad.reply, good.reply = streaming(TOKEN_EVENT, then=fail_later), serve
    async with running(bad.url, good.url, pool=IN_TURN, clock=Clock()) as router:
        bodies = [(await router.complete("x", stream=True)).body for _ in range(30)]
        assert (bodies.count(TOKEN_EVENT + ERROR_EVENT), await states(router, "substate")) == (
            5,
            ["avoided", "serving"],
        )


async def test_one_good_engine_among_many_that_fail_is_found(engines):
    *bad, good = engines
    for engine in bad:
        engine.reply = answering(503)
    good.gate.clear()
    async with running(*(engine.url for engine in engines), clock=Clock()) as router:
        replies = []
        for _ in range(40):
            replies.append(asyncio.create_task(router.complete("x")))
            await until(lambda: good.active + len(router.lines) == len(replies))
        good.gate.set()
        assert sum(reply.status != 200 for reply in await asyncio.gather(*replies)) <= 1


async def test_a_rank_whose_streams_flow_is_not_silent_to_those_that_wait_for_a_place(engines):
    async def flow(request):
        if len(full.seen) > 1:
            await never(request)
        while True:
            await request.writer.write(TOKEN_EVENT)
            await asyncio.sleep(0.01)

    (full, other, *_), clock = engines, Clock()
    full.reply, other.reply = streaming(then=flow), serve
    async with running(full.url, other.url, trust_client_pins=True, clock=clock) as router:
        pool, tasks = router.router.scheduler.pools[0], []
        for count in range(1, 8):
            tasks.append(asyncio.create_task(router.complete("x", {"x-data-parallel-rank": "0"}, stream=True)))
            await until(lambda count=count: full.active == count)
        for _ in range(4):
            clock.now_s += 2
            await router.complete("x", {"x-data-parallel-rank": "1"}, stream=True)
            await until(lambda: pool.silence._signs[pool.fleet.ranks[0]].heard_s == clock.now_s)
            pool.review_health()
            assert await states(router, "substate") == ["serving", "serving"]
        for task in tasks:
            task.cancel()


@pytest.mark.parametrize("is_slow", [False, True])
async def test_a_slow_readers_time_is_not_learned_as_decoding(monkeypatch, is_slow):
    async def reply(writer):
        writer.write(CHUNKED_HEAD + chunk(TOKEN_EVENT * (200_000 if is_slow else 3)) + chunk(b""))
        await writer.drain()

    steps = []
    monkeypatch.setattr(Forecast, "_sample", lambda forecast, index, counts, seconds: steps.append(counts[3]))
    async with RawStub(reply) as engine, running(engine.url) as router, connect(router.url) as (reader, writer):
        writer.write(post_head(15) + b'{"stream":true}')
        exchanges = router.router.http_worker.relay.exchanges
        await until(lambda: not is_slow or any(exchange.was_paused for exchange in exchanges))
        await reader.read()
        assert (router.lines[0]["ended_by"], await router.is_healthy()) == ("complete", True)
    assert any(steps) != is_slow


async def test_each_rank_says_why_it_is_not_serving_and_since_when(engines):
    a, b, c, _ = engines
    clock = Clock()
    async with running(a.url, b.url, c.url, clock=clock) as router:
        before = await states(router, "since")
        clock.now_s += 7
        await a.close()
        b.routes["/health"] = answering(503)
        await await_states(router, "unreachable", "unhealthy", None, field="reason")
        later = [now - then for now, then in zip(await states(router, "since"), before, strict=True)]
    assert (later, abs(before[0] - time.time()) < 600) == (pytest.approx([7, 7, 0], abs=0.01), True)


@pytest.mark.parametrize("case", ["an adapter on one replica", "a forwarded route", "a strict pin", "no budget left"])
async def test_bad_requests_that_get_no_second_opinion_set_no_rank_aside(case):
    async def reply(request):
        if b"bad" not in request["body"]:
            return await serve(request)
        return await (FAILING_REPLIES["error event"] if case == "no budget left" else answering(403))(request)

    settings = {"forward_routes": ["/pause"], "trust_client_pins": True, "retry": {"budget": 0, "burst": 1}}
    async with listing_engine(ADAPTER) as a, listing_engine() as b:
        a.reply = b.reply = reply
        async with running({"url": a.url, "ranks": 4}, {"url": b.url, "ranks": 4}, clock=Clock(), **settings) as router:
            pin = {"x-data-parallel-rank": "0", "x-data-parallel-strict": "true"} if case == "a strict pin" else {}
            body = {"model": ADAPTER if "adapter" in case else "emulated", "prompt": "bad"}
            for _ in range(30):
                await router.post(body, "/pause" if case == "a forwarded route" else None, pin)
                await until(router.is_idle)
                assert set(await states(router, "substate")) == {"serving"}


@pytest.mark.parametrize(("status", "state"), [(401, "avoided"), (500, "avoided"), (503, "ejected")])
async def test_with_retries_off_a_failing_engine_still_loses_its_traffic(engines, status, state):
    bad, good, *_ = engines
    bad.reply = answering(status)
    async with running(bad.url, good.url, pool=IN_TURN, retry={"attempts": 1}, clock=Clock()) as router:
        assert [(await router.complete("x")).status for _ in range(30)].count(status) == 5
        assert await states(router, "substate") == [state, "serving"]


async def test_answers_on_a_forwarded_route_do_not_hide_a_silent_engine(engines):
    (silent, good, *_), clock = engines, Clock()
    silent.reply, silent.routes["/tokenize"], good.reply = never, {}, serve
    async with running(
        silent.url, good.url, forward_routes=["/tokenize"], trust_client_pins=True, clock=clock
    ) as router:
        replies = asyncio.gather(*(router.complete("x", {"x-data-parallel-rank": "0"}, stream=True) for _ in range(5)))
        await until(lambda: silent.active == 5)
        await router.complete("x", {"x-data-parallel-rank": "1"}, stream=True)
        clock.now_s += 2
        assert (await router.post({}, "/tokenize", {"x-data-parallel-rank": "0"})).rank == "a/0"
        clock.now_s += 2
        assert {reply.rank for reply in await replies} == {"b/0"}


async def test_a_trial_ends_with_the_first_token_of_a_long_stream(engines):
    (healed, good, *_), clock, pin = engines, Clock(), {"x-data-parallel-rank": "0"}
    healed.reply = answering(503)
    async with running(healed.url, good.url, trust_client_pins=True, clock=clock) as router:
        for _ in range(5):
            await router.complete("x", pin)
        healed.reply, clock.now_s = streaming(TOKEN_EVENT, then=never), clock.now_s + 10
        await await_states(router, "trial", "serving", field="substate")
        reply = asyncio.create_task(router.complete("x", pin, stream=True))
        await await_states(router, "warming", "serving", field="substate")
        reply.cancel()


async def test_like_requests_on_frozen_ranks_share_one_search_for_another(engines, monkeypatch):
    frozen, searches = engines[0], []
    frozen.reply = never
    async with running({"url": frozen.url, "ranks": 4}, health={"timeout": "2s", "down_after": 1}) as router:
        replies = [asyncio.create_task(router.complete("x")) for _ in range(20)]
        await until(lambda: frozen.active == 20)
        frozen.routes["/health"] = never
        await await_states(router, *["down"] * 4)
        scheduler, prepare = router.router.scheduler, router.router.scheduler.prepare
        monkeypatch.setattr(scheduler, "prepare", lambda *arguments: searches.append(1) or prepare(*arguments))
        await router.router.http_worker.relay.review()
        assert (len(searches), frozen.active) == (1, 20)
        for reply in replies:
            reply.cancel()


async def test_an_engine_that_breaks_off_whole_replies_is_ejected(engines):
    async def reply(writer):
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n{")

    async with RawStub(reply) as bad, running(bad.url, engines[0].url, pool=IN_TURN, clock=Clock()) as router:
        for _ in range(20):
            with suppress(aiohttp.ClientPayloadError):
                await router.complete("x")
        assert (len(bad.requests), await states(router)) == (5, ["ejected", "up"])


async def test_an_error_event_counts_though_the_sdk_hangs_up_at_it(engines):
    async def fail_later(request):
        await has_token.wait()
        await request.writer.write(ERROR_EVENT)
        await never(request)

    has_token, engines[0].reply = asyncio.Event(), streaming(TOKEN_EVENT, then=fail_later)
    async with running(engines[0].url) as router:
        async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="k", max_retries=0) as client:
            stream = await client.chat.completions.create(model="m", messages=[], stream=True)
            has_token.set()
            with pytest.raises(openai.APIError, match="is dead"):
                _ = [event async for event in stream]
        await until(lambda: router.lines)
    assert (router.lines[0]["ended_by"], router.lines[0]["error"]) == ("upstream", "stream_error")
