"""Fetching a request's decision, and weighing those that a router keeps."""

import gc
import tracemalloc

from adp_router.observe.decisions import Decisions
from tests.support.routers import ids
from tests.support.waiting import until


async def decision_of(router, reply):
    await until(lambda: any(line["request_id"] == reply.headers["x-request-id"] for line in router.lines))
    return await router.admin(f"/v1/decisions/{reply.headers['x-request-id']}")


async def assert_decisions_stay_within(router, max_bytes, headers=None):
    """Sends more requests than there is room for, and holds the router's count against what is really allocated."""
    telemetry, oldest = router.router.scheduler.telemetry, await router.complete(ids(65))
    tracemalloc.start()
    try:
        for start in range(30):
            newest = await router.complete(ids(65, start), headers)
        assert [(await decision_of(router, reply)).status for reply in (oldest, newest)] == [404, 200]
        gc.collect()
        counted, before = telemetry.decisions.used_bytes, tracemalloc.get_traced_memory()[0]
        telemetry.decisions = Decisions()
        gc.collect()
        freed = before - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert counted / 8 < freed <= counted <= max_bytes
