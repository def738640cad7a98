"""Waves in running routers, whose clock stands still until the test moves it."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from adp_policies.loads import REQUESTS
from tests.support.routers import ids, running, through
from tests.support.stubs import Stub
from tests.support.waiting import until


@pytest.mark.parametrize("has_front", [False, True], ids=["alone", "behind a front"])
async def test_the_last_router_holds_prefills_and_starts_them_together(has_front):
    now_s = 100.0
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(Stub())
        endpoint = {"url": engine.url, "ranks": 4, "lockstep": True}
        first = last = await stack.enter_async_context(
            running(endpoint, clock=lambda: now_s, health={"load_interval": "1h"})
        )
        if has_front:
            sidecar = through(last)
            first = await stack.enter_async_context(running(sidecar, clock=lambda: now_s))
            latency = first.router.scheduler.pools[0].dispatcher.latency
            assert (latency.groups, latency.timed_groups) == ([0] * 4, ())
        await first.complete(ids(8000, 1))
        await until(last.is_idle)
        dispatcher = last.router.scheduler.pools[0].dispatcher
        dispatcher.fleet.foreign[:, REQUESTS] = 30
        calls = [asyncio.create_task(first.complete(ids(8000, start))) for start in (2, 3, 4)]
        await until(lambda: [job.held_for for job in dispatcher.waiting] == ["wave"] * 3)
        now_s += 2
        replies = await asyncio.gather(*calls)
    assert len({reply.rank for reply in replies}) == 3
    assert {reply.status for reply in replies} == {200}
