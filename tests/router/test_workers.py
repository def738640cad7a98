"""Several workers behind one port are one router."""

import asyncio
import json
import math

import psutil
import pytest

from adp_router.sim.emulator import Emulator
from tests.support.processes import serving
from tests.support.routers import configuration, ids
from tests.support.stubs import Stub, never
from tests.support.waiting import until

KEY = {"x-api-key": "k", "connection": "close"}


def settings(*endpoints, key="k", **more):
    tenants = {"secret": "s", "keys": [{"name": "acme", "api_key": key, "max_concurrent": 8}]}
    return configuration(*endpoints, workers=2, tenants=tenants, **more)


async def through(worker, router, send):
    """Start a request on a new connection while the other workers are stopped."""
    others = [other for other in psutil.Process(router.process.pid).children() if other != worker]
    for other in others:
        other.suspend()
    try:
        return await send()
    finally:
        for other in others:
            other.resume()


@pytest.mark.slow
async def test_workers_share_load_and_limits_and_a_dead_one_is_replaced(tmp_path):
    async with Stub() as engine, serving(tmp_path, settings({"url": engine.url, "ranks": 4})) as router:
        scheduler = psutil.Process(router.process.pid)
        first, second = scheduler.children()
        engine.gate.clear()

        async def hold_four():
            wanted = engine.active + 4
            replies = [asyncio.create_task(router.complete(ids(50, wanted + n), KEY)) for n in range(4)]
            await until(lambda: engine.active == wanted)
            return replies

        lost, kept = await through(first, router, hold_four), await through(second, router, hold_four)
        assert await router.active() == [2, 2, 2, 2]
        assert (await router.complete("x", KEY)).error_code == "concurrency_limit"
        await until(lambda: router.lines)

        first.kill()
        assert all(isinstance(reply, Exception) for reply in await asyncio.gather(*lost, return_exceptions=True))

        async def is_released():
            return sum(await router.active()) == engine.active == 4

        await until(is_released)
        await until(lambda: len(scheduler.children()) == 2)
        (third,) = (worker for worker in scheduler.children() if worker != second)
        kept += await through(third, router, hold_four)

        router.process.terminate()
        await until(lambda: any("Draining" in message for message in router.messages))
        engine.gate.set()
        assert [reply.status for reply in await asyncio.gather(*kept)] == [200] * 8
        assert await router.process.wait() == 0
    assert sorted(line["status"] for line in router.lines) == [200] * 8 + [429]
    assert not any(worker.is_running() for worker in (second, third))


async def test_a_reload_reaches_every_worker_and_none_outlives_the_scheduler(tmp_path):
    async with Emulator(ranks=2, speed=math.inf) as ranks:
        endpoint, pool = {"url": ranks.url, "cache": {"source": "probe"}}, {"tokenizer": "engine"}
        async with serving(tmp_path, settings(endpoint, pool=pool)) as router:
            workers = psutil.Process(router.process.pid).children()
            router.path.write_text(json.dumps(settings(endpoint, pool=pool, key="new")))
            await until(lambda: router.metric("adp_reloads_total", outcome="applied"))

            async def ask():
                old, new = ({"x-api-key": key, "connection": "close"} for key in ("k", "new"))
                assert (await router.call("GET", router.url + "/v1/models", headers=old)).status == 401
                assert (await router.call("GET", router.url + "/v1/models", headers=new)).json["data"]
                return await router.complete("some words " * 50, new)

            cold, warm = [await through(worker, router, ask) for worker in workers]
            assert (cold.matched, warm.rank, warm.matched) == (0, cold.rank, warm.cached)
            assert warm.cached > 0
            deep = b'{"prompt": "x", "nested": ' + b"[" * 900 + b"]" * 900 + b"}"
            await router.post(deep, headers={"x-api-key": "new"})
            await until(lambda: len(router.lines) == 7)
            assert await router.metric("adp_requests_total") == 7
            assert await router.is_idle()

            router.process.kill()
            await until(lambda: all(not worker.is_running() or worker.status() == "zombie" for worker in workers))


@pytest.mark.slow
async def test_workers_take_their_requests_back_from_a_frozen_engine(tmp_path):
    async with Stub(never) as frozen, Stub() as good:
        data = settings(frozen.url, good.url, pool={"policy": "round-robin"}, health={"timeout": "2s", "down_after": 1})
        async with serving(tmp_path, data) as router:
            replies = asyncio.gather(*(router.complete("x", KEY) for _ in range(8)))
            await until(lambda: frozen.active == 4)
            frozen.routes["/health"] = never
            assert [reply.rank for reply in await replies] == ["b/0"] * 8
