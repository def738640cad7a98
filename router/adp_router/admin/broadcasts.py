"""The routes that make one call to every engine of a pool."""

from collections.abc import Callable

import msgspec
from aiohttp import web

from adp_router.admin.bodies import changing, checked, pool_for, read_object
from adp_router.control.broadcast import Broadcaster
from adp_router.control.calls import Order
from adp_router.messages.errors import RefusedError
from adp_router.proxy.replies import json_reply
from adp_router.scheduler.pool import Pool
from adp_router.scheduler.scheduler import Scheduler

_MAX_BODY_BYTES = 16 * 2**20


class BroadcastRoutes:
    def __init__(
        self, scheduler: Scheduler, broadcaster: Broadcaster, is_admin: Callable[[web.BaseRequest], bool]
    ) -> None:
        self._scheduler = scheduler
        self._broadcaster = broadcaster
        self._is_admin = is_admin

    async def broadcast(self, request: web.BaseRequest) -> web.StreamResponse:
        order = await self._read(request)
        return await self._answer(pool_for(self._scheduler, order.pool), order)

    async def relay(self, request: web.BaseRequest) -> web.StreamResponse:
        """For a front. As with its requests, a sidecar of one pool does not ask what the front calls the model."""
        order, pools = await self._read(request), self._scheduler.pools
        if order.effect is None and not self._is_admin(request):
            fix = "Give the endpoint one of the sidecar's admin tokens as cache.token."
            raise RefusedError(403, "forbidden", f"A peer token opens only flushes, pauses and adapters. {fix}")
        pool = pool_for(self._scheduler, order.pool if len(pools) > 1 else None)
        if any(endpoint.is_sidecar for endpoint in pool.fleet.endpoints):
            raise RefusedError(409, "not_a_sidecar", "This router has sidecars itself, and a call is passed on once.")
        return await self._answer(pool, order)

    async def _read(self, request: web.BaseRequest) -> Order:
        return checked(Order, await read_object(request, _MAX_BODY_BYTES, self._scheduler.config.timeouts.client))

    async def _answer(self, pool: Pool, order: Order) -> web.StreamResponse:
        with changing():
            results = await self._broadcaster.send(pool, order)
        is_ok = all(result.ok for result in results)
        answer = {"pool": pool.fleet.name, "ok": is_ok, "paused": pool.fleet.is_paused}
        return json_reply(answer | {"results": list(map(msgspec.structs.asdict, results))}, 200 if is_ok else 502)
