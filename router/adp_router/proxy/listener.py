"""The public listener: its routes, and the life of a request from accept to log line."""

import asyncio
import logging
import os
from collections.abc import Callable
from typing import Any

from aiohttp import web

from adp_router.engines.client import FROZEN_HEADER
from adp_router.messages.errors import RefusedError
from adp_router.messages.link import SchedulerLink
from adp_router.messages.record import CLIENT_LEFT, RequestRecord
from adp_router.prompts.apis import Api
from adp_router.proxy.delivery import KEYS, Delivery
from adp_router.proxy.relay import Relay
from adp_router.proxy.replies import json_reply, refusal
from adp_router.request.bodies import Buffers, Room, read_body
from adp_router.request.intake import Intake
from adp_router.telemetry.logs import clip

_log = logging.getLogger(__name__)

_APIS = {api.value: api for api in Api}
_FORWARDED_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")


class Listener:
    """Call `configure` before anything else."""

    def __init__(self, scheduler: SchedulerLink, relay: Relay, clock: Callable[[], float]) -> None:
        self.is_draining = False
        self.drained = asyncio.Event()
        self.buffers = Buffers()
        self._handlers: dict[asyncio.Task[Any], RequestRecord] = {}
        self._is_closing = False
        self._scheduler = scheduler
        self._relay = relay
        self._clock = clock

    @property
    def active(self) -> int:
        return len(self._handlers)

    def configure(self, intake: Intake) -> None:
        self.intake = intake
        limits = intake.config.limits
        self.buffers.max_bytes = max(limits.buffered_bodies // intake.config.workers, limits.body)

    def drain(self) -> None:
        self.is_draining = True
        self._relay.keeps_clients = False
        if not self.active:
            self.drained.set()

    def reject_waiting(self) -> None:
        """Answer the requests whose reply has not begun with 503."""
        self._is_closing = True
        self.drain()
        for handler, record in self._handlers.items():
            if record.status == CLIENT_LEFT:
                handler.cancel()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        # The path as it was sent: it has to be a listed route letter for letter, whatever an engine would make of it.
        route, method = request.raw_path.partition("?")[0], request.method
        api = _APIS.get(route)
        if api is not None and method == "POST":
            return await self._route(request, route, api)
        if route == "/health" and method in ("GET", "HEAD"):
            return self._health()
        is_forwarded = route in self.intake.config.forward_routes and route != "/v1/models"
        if is_forwarded and api is None and method in _FORWARDED_METHODS:
            return await self._route(request, route, None)
        record = RequestRecord(os.urandom(16).hex(), clip(route), self._clock())
        try:
            if route == "/v1/models" and method == "GET":
                return await self._list_models(request, record)
            if is_forwarded or api is not None or route in ("/health", "/v1/models"):
                raise RefusedError(405, "method_not_allowed", "This route does not take that method.")
            raise RefusedError(404, "unknown_route", "The router does not serve this route.")
        except RefusedError as error:
            return _refuse(error, api, record)
        finally:
            record.duration_s = self._clock() - record.arrived_s
            self._scheduler.finish(next(KEYS), record)

    def _health(self) -> web.Response:
        catalog = self._scheduler.catalog
        if catalog.is_ready:
            return web.Response(status=503 if self.is_draining else 200)
        is_frozen = all(listing.is_frozen for listing in catalog.pools.values())
        return web.Response(status=503, headers={FROZEN_HEADER: "1"} if is_frozen else None)

    async def _list_models(self, request: web.BaseRequest, record: RequestRecord) -> web.StreamResponse:
        tenants = self.intake.tenants
        if tenants is None or self.intake.is_peer(request):
            models = await self._scheduler.list_models(request.headers.get("authorization"))
        else:
            tenant = tenants.identify(request)
            record.tenant = tenant.name
            models = [
                model for model in await self._scheduler.list_models(None) if tenants.may_use(tenant, model["id"])
            ]
        record.status, record.ended_by = 200, "complete"
        return json_reply({"object": "list", "data": models})

    async def _route(self, request: web.BaseRequest, route: str, api: Api | None) -> web.StreamResponse:
        intake, key, room = self.intake, next(KEYS), Room(self.buffers)
        config = intake.config
        record = RequestRecord(os.urandom(16).hex(), route, self._clock())
        handler = asyncio.current_task()
        assert handler is not None
        self._handlers[handler] = record
        try:
            caller = intake.identify(request, record)
            if (tenant := caller.tenant) and (tenant.allowance.max_concurrent or tenant.allowance.max_rate):
                await self._scheduler.admit(key, tenant.name, tenant.allowance)
            body = await read_body(request, config.limits.body, config.timeouts.client, room)
            whole_s = self._clock()
            order = await intake.read(api, caller, body, record)
            del body  # the order drops it once the reply has begun
            delivery = Delivery(request, order, record, room, self._scheduler, self._relay, self._clock)
            return await delivery.run(whole_s, config.retry.attempts)
        except RefusedError as error:
            return _refuse(error, api, record)
        except asyncio.CancelledError:
            if not self._is_closing or record.status != CLIENT_LEFT or request.transport is None:
                raise
            return _refuse(RefusedError(503, "shutting_down", "The router is stopping. Try again."), api, record)
        except ConnectionError:
            raise
        except Exception:  # noqa: BLE001 - the client still gets an answer in its API's shape
            _log.exception("Request %s failed in the router.", record.id)
            if request.transport is not None and record.status != CLIENT_LEFT:
                request.transport.abort()  # a part of the reply has gone out
            return _refuse(RefusedError(500, "internal_error", "The router failed. Its log says how."), api, record)
        finally:
            room.release()
            record.duration_s = self._clock() - record.arrived_s
            self._scheduler.finish(key, record)
            del self._handlers[handler]
            if self.is_draining and not self.active:
                self.drained.set()


def _refuse(error: RefusedError, api: Api | None, record: RequestRecord) -> web.StreamResponse:
    record.status, record.ended_by, record.error = error.status, "router", error.code
    return refusal(error, api, record.id)
