"""The router's own resources run out: the right client is refused, and no engine is blamed."""

import asyncio
import errno
import gc
import os
from collections import Counter

import aiohttp
import psutil
import pytest

from adp_router.proxy.upstream import Upstream
from adp_router.request.context import RequestContext
from tests.support.processes import serving
from tests.support.routers import configuration, running
from tests.support.stubs import Stub
from tests.support.topologies import states
from tests.support.waiting import until

TENANTS = {
    "secret": "a-long-secret",
    "keys": [{"name": "bulk", "api_key": "bulk"}, {"name": "chat", "api_key": "chat", "priority": 10}],
}


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("flood", ["waits in the queue", "is with the engine"])
async def test_the_tenant_over_its_share_of_the_buffers_gives_way(flood):
    def post(tenant):
        return asyncio.create_task(router.post({"prompt": "a" * 20_000}, headers={"x-api-key": tenant}))

    is_queued, limits = flood == "waits in the queue", {"body": "50kB", "buffered_bodies": "130kB"}
    pool = {"policy": {"max_active": 1 if is_queued else None}}
    async with Stub() as engine, running(engine.url, pool=pool, tenants=TENANTS, limits=limits) as router:

        async def holds(count):
            return engine.active + await router.metric("adp_waiting_requests") == count

        engine.gate.clear()
        bulk = []
        for count in range(1, 7):
            bulk.append(post("bulk"))
            await until(lambda count=count: holds(count))
        assert (await post("bulk")).error_code == "buffers_full"
        chat = [post("chat"), post("chat")]
        await until(lambda: len(router.lines) == 3 if is_queued else engine.active == 8)
        assert (await post("bulk")).error_code == "buffers_full"
        engine.gate.set()
        assert [reply.status for reply in await asyncio.gather(*chat)] == [200, 200]
        assert [reply.status for reply in await asyncio.gather(*bulk)] == [200] * 4 + [503 if is_queued else 200] * 2
        buffers = router.router.http_worker.reception.buffers
        await until(lambda: not (buffers.used_bytes or buffers.of_tenant or buffers.tenant_bytes))
        kept = [one for one in gc.get_objects() if isinstance(one, RequestContext) and one.record.tenant == "bulk"]
        assert not kept, "an evicted body must not wait for the collector"


@pytest.mark.slow
async def test_at_the_limit_on_open_files_clients_get_503_and_the_log_names_the_limit(tmp_path):
    async with Stub() as a, Stub() as b, serving(tmp_path, configuration(a.url, b.url)) as router:
        psutil.Process(router.process.pid).rlimit(psutil.RLIMIT_NOFILE, (200, 200))
        a.gate.clear()
        b.gate.clear()
        replies = []
        for _ in range(140):
            replies.append(asyncio.create_task(router.complete("x")))
            await until(lambda: a.active + b.active + sum(reply.done() for reply in replies) == len(replies))
        assert await states(router, "substate") == ["serving", "serving"]
        a.gate.set()
        b.gate.set()
        ends = Counter(
            reply.status == 200 or (reply.status, reply.error_code) for reply in await asyncio.gather(*replies)
        )
        assert ends.keys() == {True, (503, "router_overloaded")}
        assert sum("limit on open files is 200" in message for message in router.messages) >= 1


@pytest.mark.parametrize("number", [errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM])
async def test_neither_requests_nor_health_checks_hold_a_shortage_against_an_engine(monkeypatch, number):
    checks, request = [], aiohttp.ClientSession.request

    async def connect(upstream):
        raise OSError(number, os.strerror(number))

    def call(session, method, url, **options):
        if url.startswith(f"{a.url}/"):
            checks.append(url)
            raise aiohttp.ClientOSError(number, os.strerror(number))
        return request(session, method, url, **options)

    async with Stub() as a, Stub() as b, running(a.url, b.url, health={"eject_after": 1}) as router:
        monkeypatch.setattr(Upstream, "connect", connect)
        monkeypatch.setattr(aiohttp.ClientSession, "request", call)
        assert {(await router.complete("x")).status for _ in range(10)} == {503}
        await until(lambda: checks.count(f"{a.url}/health") > 4)
        assert await states(router, "substate") == ["serving", "serving"]
