"""The public listener's routes."""

import asyncio
import logging
import os
from collections.abc import Callable
from urllib.parse import unquote

import msgspec
from aiohttp import web

from adp_router.messages.errors import RefusedError
from adp_router.messages.link import SchedulerLink
from adp_router.messages.record import RequestRecord
from adp_router.peer import legacy, table
from adp_router.peer.headers import RESULT, result_of_error
from adp_router.prompts.apis import Api
from adp_router.proxy.calls import Caller
from adp_router.proxy.delivery import Delivery
from adp_router.proxy.relay import Relay
from adp_router.proxy.replies import Relayed, json_reply, refusal
from adp_router.request import phases
from adp_router.request.context import KEYS, RequestContext
from adp_router.request.intake import Intake
from adp_router.request.rewriting import STREAM_FORMS
from adp_router.telemetry.logs import clip

_log = logging.getLogger(__name__)

_APIS = {api.value: api for api in Api}
_FORWARDED_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")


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
        # The path as it was sent: it has to be a listed route letter for letter, whatever an engine would make of it.
        route, method = request.raw_path.partition("?")[0], request.method
        api = _APIS.get(route)
        if api is not None and method == "POST":
            return await self._route(request, route, api)
        if route == "/health" and method in ("GET", "HEAD"):
            return self._health(request)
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

    async def _list_models(self, request: web.BaseRequest, record: RequestRecord) -> web.StreamResponse:
        tenants = self.intake.tenants
        if tenants is None or self.intake.is_peer(request.raw_headers):
            models = await self._scheduler.list_models(request.headers.get("authorization"))
        else:
            tenant = tenants.identify(request.raw_headers, request.remote)
            record.tenant = tenant.name
            models = [
                model for model in await self._scheduler.list_models(None) if tenants.may_use(tenant, model["id"])
            ]
        record.status, record.ended_by = 200, "complete"
        return json_reply({"object": "list", "data": models})

    async def _route(self, request: web.BaseRequest, route: str, api: Api | None) -> web.StreamResponse:
        record, intake = RequestRecord(os.urandom(16).hex(), route, self._clock()), self.intake
        context = RequestContext(record, api, request.raw_path, request.raw_headers, task=asyncio.current_task())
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
            reply = _refuse(error, api, record)
            if context.peer is not None and (result := result_of_error(error.status, error.code)):
                reply.headers[RESULT] = result
            if client.status and not client.is_committed:
                client.cut(STREAM_FORMS[api].cut_event)
            return Relayed(keep_alive=False) if client.status else reply
        finally:
            delivery.close()
            context.interruption = None  # its traceback holds the context, and what was read of the body
            record.status, record.duration_s = client.status or record.status, self._clock() - record.arrived_s
            self._scheduler.finish(context.key, record)
            self._contexts.remove(context)
            if self.is_draining and not self.active:
                self.drained.set()


def _refuse(error: RefusedError, api: Api | None, record: RequestRecord) -> web.StreamResponse:
    record.status, record.ended_by, record.error = error.status, "router", error.code
    return refusal(error, api, record.id)
