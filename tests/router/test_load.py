"""Load is counted from the choice to the end of a request, however it ends."""

import asyncio
import json
import threading
from collections import Counter

import pytest
from aiohttp import web

from adp_router.prompts.assembly import Assembly
from adp_router.proxy.upstream import Upstream
from tests.support.routers import COMPLETIONS, ids, running
from tests.support.stubs import SSE, Stub
from tests.support.waiting import until
from tests.support.wire import connect, post_head

LONG_TEXT = "word " * 5000


async def endless(request):
    response = web.StreamResponse(headers=SSE)
    await response.prepare(request)
    await response.write(b"data: 1\n\n")
    await asyncio.Event().wait()


def probe_answering(*ranks):
    return {"/v1/probe": {"ranks": [{"rank": at, "matched_tokens": 0, **rank} for at, rank in enumerate(ranks)]}}


async def hold(router, engine, bodies):
    """Send all at once, and count them by rank while all are active."""
    engine.seen.clear()
    engine.gate.clear()
    replies = asyncio.gather(*map(router.post, bodies))
    await until(lambda: engine.active == len(bodies))
    engine.gate.set()
    return Counter(reply.rank for reply in await replies)


@pytest.fixture
def stalled_tokenizer(monkeypatch):
    """Long prompts wait in their threads until the event is set."""
    released, finish = threading.Event(), Assembly.finish

    def stall(self):
        if threading.current_thread() is not threading.main_thread():
            released.wait()
        return finish(self)

    monkeypatch.setattr(Assembly, "finish", stall)
    yield released
    released.set()


async def test_a_popular_prefix_spreads_over_all_ranks():
    async with Stub() as engine, running({"url": engine.url, "ranks": 4}) as router:
        await router.complete(ids(2001))
        counts = await hold(
            router, engine, [{"model": "emulated", "prompt": ids(2000) + ids(200, n)} for n in range(200)]
        )
    assert len(counts) == 4
    assert max(counts.values()) <= 1.5 * 50


async def test_load_is_what_runs_and_not_what_is_cached():
    routes = probe_answering({"active_requests": 50, "active_tokens": 5000}, {"active_requests": 0})
    async with (
        Stub(routes=routes) as engine,
        running({"url": engine.url, "ranks": 2, "cache": {"source": "probe"}}) as router,
    ):
        assert {(await router.complete(ids(2000, number))).rank for number in range(20)} == {"a/1"}


async def test_a_burst_behind_a_slow_tokenizer_spreads_evenly(emulated_tokenizer, stalled_tokenizer):
    settings = {"pool": {"tokenizer": emulated_tokenizer}, "timeouts": {"tokenize": "30s"}}
    async with Stub() as engine, running({"url": engine.url, "ranks": 8}, **settings) as router:
        burst = asyncio.create_task(hold(router, engine, [{"prompt": f"{n} {LONG_TEXT}"} for n in range(64)]))
        await until(lambda: router.router.http_worker.threads.waiting == 62)
        stalled_tokenizer.set()
        assert set((await burst).values()) <= {7, 8, 9}


async def test_a_burst_with_one_cold_prefix_is_not_prefilled_everywhere():
    async with Stub() as engine, running({"url": engine.url, "ranks": 8}) as router:
        counts = await hold(router, engine, [{"prompt": ids(20_000) + ids(20, n), "stream": True} for n in range(4)])
    assert len(counts) == 1


@pytest.mark.parametrize("stage", ["reading", "tokenizing", "probing", "queued", "connecting", "awaiting", "streaming"])
async def test_clients_that_leave_leave_nothing_behind(stage, emulated_tokenizer, stalled_tokenizer, monkeypatch):
    arrived = []

    async def never(*_):
        arrived.append(None)
        await asyncio.Event().wait()

    body = json.dumps({"prompt": LONG_TEXT if stage == "tokenizing" else ids(100), "stream": stage == "streaming"})
    async with Stub(
        endless if stage == "streaming" else never, {"/v1/probe": never} if stage == "probing" else {}
    ) as engine:
        endpoint = {"url": engine.url, "ranks": 2, "cache": {"source": "probe" if stage == "probing" else "learned"}}
        pool = {"tokenizer": emulated_tokenizer, "probe_timeout": "30s"}
        pool |= {"policy": {"preset": "default", "max_active": 1}} if stage == "queued" else {}
        tenants = {"secret": "s", "keys": [{"name": "t", "api_key": "k", "max_concurrent": 100}]}
        async with running(endpoint, pool=pool, tenants=tenants, timeouts={"tokenize": "30s"}) as router:
            if stage == "connecting":
                monkeypatch.setattr(Upstream, "connect", never)
            http_worker = router.router.http_worker

            async def have_arrived():
                waiting = await router.metric("adp_waiting_requests")
                return {
                    "reading": http_worker.reception.active,
                    "tokenizing": http_worker.threads.waiting + 2,
                    "queued": waiting + 2,
                    "streaming": engine.active,
                }.get(stage, len(arrived)) == 100

            async def client():
                async with connect(router.url) as (_, writer):
                    writer.write(post_head(len(body) + (stage == "reading"), "x-api-key: k") + body.encode())
                    await leave.wait()

            leave = asyncio.Event()
            clients = asyncio.gather(*(client() for _ in range(100)))
            await until(have_arrived)
            leave.set()
            await clients
            await until(lambda: len(router.lines) == 100 and (stage == "probing" or not engine.active))
            assert await router.is_idle()
            assert {line["ended_by"] for line in router.lines} == {"client"}
            assert (
                http_worker.reception.active
                == http_worker.reception.buffers.used_bytes
                == http_worker.threads.waiting
                == 0
            )
            assert not http_worker.relay.exchanges
            assert router.router.scheduler.table.used_bytes == 0 or stage == "streaming"
            assert (await router.post(b"{", headers={"x-api-key": "k"})).status == 400, "the tenant has room again"


@pytest.mark.slow
async def test_there_is_no_cap_on_connections_to_an_engine():
    async with Stub() as engine, running(engine.url) as router:
        engine.gate.clear()
        replies = asyncio.gather(*(router.complete("x") for _ in range(500)))
        await until(lambda: engine.active == 500)
        checked = asyncio.Event()

        async def health(request):
            checked.set()
            return web.Response()

        engine.routes["/health"] = health
        await until(checked.is_set)
        engine.gate.set()
        assert {reply.status for reply in await replies} == {200}


async def test_a_stalled_tokenizer_holds_up_nothing_and_ends_in_a_fallback(emulated_tokenizer, stalled_tokenizer):
    settings = {"pool": {"tokenizer": emulated_tokenizer}, "timeouts": {"tokenize": "100ms"}}
    async with Stub(endless) as engine, running(engine.url, **settings) as router:
        bodies = [{"prompt": "word " * 200_000, "stream": True}, *[{"prompt": "short", "stream": True}] * 50]
        data = [json.dumps(body) for body in bodies]
        streams = await asyncio.gather(*(router.session.post(router.url + COMPLETIONS, data=text) for text in data))
        assert [await stream.content.readline() for stream in streams] == [b"data: 1\n"] * 51
        assert (await router.admin("/healthz")).status == 200
        for stream in streams:
            stream.close()
        await until(lambda: len(router.lines) == 51)
        assert await router.metric("adp_fallbacks_total", reason="tokenize_timeout") == 1


async def test_a_hard_cap_counts_requests_that_run_and_a_full_queue_refuses_at_once():
    settings = {"pool": {"policy": {"preset": "default", "max_active": 4}}, "limits": {"queue": 3}}
    async with Stub() as engine, running(engine.url, **settings) as router:
        engine.gate.clear()
        replies = asyncio.gather(*(router.complete("x") for _ in range(7)))

        async def is_full():
            return engine.active == 4 and await router.metric("adp_waiting_requests") == 3

        await until(is_full)
        refused = await router.complete("x")
        assert (refused.status, refused.error_code, refused.headers["retry-after"]) == (429, "queue_full", "1")
        engine.gate.set()
        assert {reply.status for reply in await replies} == {200}


async def test_a_long_wait_is_refused():
    settings = {"pool": {"policy": {"preset": "default", "max_active": 1}}, "timeouts": {"queue": "50ms"}}
    async with Stub() as engine, running(engine.url, **settings) as router:
        engine.gate.clear()
        first = asyncio.create_task(router.complete("x"))
        await until(lambda: engine.active)
        refused = await router.complete("x")
        assert (refused.status, refused.error_code, refused.headers["retry-after"]) == (503, "queue_timeout", "1")
        engine.gate.set()
        await first


@pytest.mark.parametrize("trusted", [True, False])
async def test_a_clients_pin_counts_only_where_it_is_trusted(trusted):
    async with (
        Stub() as engine,
        running({"url": engine.url, "ranks": 4}, pool={"policy": "round-robin"}, trust_client_pins=trusted) as router,
    ):
        replies = [await router.complete("x", {"x-data-parallel-rank": "2"}) for _ in range(4)]
        beyond = await router.complete("x", {"x-data-parallel-rank": "9"})
    assert len({reply.rank for reply in replies}) == (1 if trusted else 4)
    assert [seen.pin for seen in engine.seen[:4]] == [reply.rank[2:] for reply in replies]
    assert beyond.status == (400 if trusted else 200)


async def test_a_popular_prefix_spreads_also_after_replies_that_took_no_time():
    async with Stub({"usage": {"completion_tokens": 1}}) as engine, running({"url": engine.url, "ranks": 4}) as router:
        for number in range(100):
            await router.complete(ids(300, number))
        await router.complete(ids(4001, 999))
        bodies = [{"model": "emulated", "prompt": ids(4000, 999) + ids(20, n)} for n in range(64)]
        assert max((await hold(router, engine, bodies)).values()) <= 1.5 * 16
