"""The public listener: finds a request's route, and relays it or answers it."""

import asyncio
import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import msgspec
from aiohttp import web

from adp_router.messages.errors import RefusedError
from adp_router.messages.link import SchedulerLink
from adp_router.messages.record import RequestRecord
from adp_router.peer import legacy, table
from adp_router.peer.headers import RESULT, result_of_error
from adp_router.proxy.calls import Caller
from adp_router.proxy.delivery import Delivery
from adp_router.proxy.relay import Relay
from adp_router.proxy.replies import Relayed, json_reply, refusal
from adp_router.request import phases
from adp_router.request.context import KEYS, RequestContext
from adp_router.request.intake import Intake, not_served
from adp_router.request.rewriting import STREAM_FORMS
from adp_router.request.routes import ADMINISTERING, HEALTH, MODELS, USE_BROADCAST, Route, Way, preflight_of
from adp_router.telemetry.logs import clip

_log = logging.getLogger(__name__)

_ORIGIN_OF_URL = re.compile(r"\Ahttps?://[^/?#]*", re.IGNORECASE)  # a client of a proxy sends the whole URL
_OF_PREFLIGHT = ("origin", "access-control-request-method")
_LIST_IT = "If an engine does, list it in forward_routes"


class Listener:
    intake: Intake
    """That of the present configuration."""

    def __init__(self, scheduler: SchedulerLink, relay: Relay, clock: Callable[[], float]) -> None:
        self.is_draining = False
        self.drained = asyncio.Event()
        self._contexts: set[RequestContext] = set()
        self._scheduler = scheduler
        self._relay = relay
        self._clock = clock

    @property
    def active(self) -> int:
        return len(self._contexts)

    def drain(self) -> None:
        self.is_draining = True
        self._relay.keeps_clients = False
        if not self.active:
            self.drained.set()

    def end_all(self) -> None:
        """Answer with 503, or cut the reply where it has begun."""
        self.drain()
        passing = {context: exchange for exchange, context in self._relay.exchanges.items() if exchange.is_passing}
        for context in self._contexts:
            exchange = passing.get(context)
            if exchange is not None and exchange.client.is_committed:
                exchange.end("recall")
            else:
                context.interrupt(RefusedError(503, "shutting_down", "The router is stopping. Try again."))

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        target, method = request.raw_path, request.method
        if target[:1] != "/":
            target = _ORIGIN_OF_URL.sub("", target)
        path = target.partition("?")[0]
        route = self.intake.routes.find(path)
        if route is not None and method == "OPTIONS" and all(name in request.headers for name in _OF_PREFLIGHT):
            route, target = preflight_of(route), route.path.format(id="-")
        if route is None or method not in route.methods:
            reply = await self._answer(request, path, route)
        elif route.way is not Way.OWN:
            reply = await self._route(request, target, route)
        else:
            reply = self._health(request) if path == HEALTH else await self._answer(request, path, route)
        if type(reply) is not Relayed and "origin" in request.headers and not self.is_draining:
            with suppress(RefusedError):  # or a page could not read the reply, as it could an engine's
                reply.headers.update(await self._scheduler.cors_headers(request.headers["origin"]))
        return reply

    async def _answer(self, request: web.BaseRequest, path: str, route: Route | None) -> web.StreamResponse:
        """A request for models, or one that is not served."""
        record = RequestRecord(os.urandom(16).hex(), clip(path), self._clock())
        try:
            if route is None:
                why = f"It administers an engine, so {USE_BROADCAST}" if path in ADMINISTERING else _LIST_IT
                raise RefusedError(404, "unknown_route", f"The router does not serve this route. {why}.")
            if request.method not in route.methods:
                raise RefusedError(405, "method_not_allowed", "This route does not take that method.")
            return await self._describe_models(request, path, record)
        except RefusedError as error:
            reply = _refuse(error, route, record)
            if route is not None and error.status == 405:
                reply.headers["allow"] = ", ".join(route.methods)
            return reply
        finally:
            record.duration_s = self._clock() - record.arrived_s
            self._scheduler.finish(next(KEYS), record)

    def _health(self, request: web.BaseRequest) -> web.Response:
        """A front that asks for the table of ranks learns from it which are up."""
        catalog = self._scheduler.catalog
        if self.is_draining:
            return web.Response(status=503)
        if (model := request.headers.get(table.HEADER)) is not None:
            found = table.answer(catalog, unquote(model) or None, is_peer=self.intake.is_peer(request.raw_headers))
            if catalog.is_ready or found.servers is not None:
                return web.Response(body=msgspec.json.encode(found), content_type="application/json")
        return web.Response() if catalog.is_ready else web.Response(status=503, headers=legacy.health_headers(catalog))

    async def _describe_models(self, request: web.BaseRequest, path: str, record: RequestRecord) -> web.Response:
        models = await self._list_models(request, record)
        found: object = {"object": "list", "data": models}
        if path != MODELS:
            name = unquote(path.removeprefix(f"{MODELS}/"))
            if (found := next((model for model in models if model["id"] == name), None)) is None:
                raise not_served(name)
        record.status, record.ended_by = 200, "complete"
        return json_reply(found)

    async def _list_models(self, request: web.BaseRequest, record: RequestRecord) -> list[dict[str, Any]]:
        intake = self.intake
        if intake.tenants is None or intake.is_peer(request.raw_headers):
            return await self._scheduler.list_models(request.headers.get("authorization"))
        tenant = intake.tenants.identify(request.raw_headers, request.remote)
        record.tenant = tenant.name
        return [model for model in await self._scheduler.list_models(None) if intake.shows(tenant, model["id"])]

    async def _route(self, request: web.BaseRequest, target: str, route: Route) -> web.StreamResponse:
        record, intake = RequestRecord(os.urandom(16).hex(), route.path, self._clock()), self.intake
        context = RequestContext(record, route.api, target, request.raw_headers, route, task=asyncio.current_task())
        if intake.tenants is not None:
            context.remote = request.remote
        caller = Caller(request, context, self._relay, self._clock)
        delivery, client = Delivery(caller), caller.client
        self._contexts.add(context)
        try:
            await phases.serve(context, delivery, intake, self._scheduler, self._clock)
            return Relayed(keep_alive=client.keeps_alive and client.is_ended)
        except ConnectionError:
            raise
        except Exception as error:  # noqa: BLE001 - the client still gets an answer in its API's shape
            if not isinstance(error, RefusedError):
                _log.exception("Request %s failed in the router.", record.id)
                error = RefusedError(500, "internal_error", "The router failed. Its log says how.")
            reply = _refuse(error, route, record)
            if context.peer is not None and (result := result_of_error(error.status, error.code)):
                reply.headers[RESULT] = result
            if client.status and not client.is_committed:
                client.cut(STREAM_FORMS[route.family].cut_event)
            return Relayed(keep_alive=False) if client.status else reply
        finally:
            delivery.close()
            context.interruption = None  # its traceback holds the context, and what was read of the body
            record.status, record.duration_s = client.status or record.status, self._clock() - record.arrived_s
            self._scheduler.finish(context.key, record)
            self._contexts.remove(context)
            if self.is_draining and not self.active:
                self.drained.set()


def _refuse(error: RefusedError, route: Route | None, record: RequestRecord) -> web.StreamResponse:
    record.status, record.ended_by, record.error = error.status, "router", error.code
    if route is None or route.way is Way.OWN:
        return refusal(error, None, record.id, for_any_api=True)
    return refusal(error, route.family, record.id)
