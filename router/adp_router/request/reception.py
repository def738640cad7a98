"""Where one worker's requests begin and end, whether the proxy or the endpoint picker has taken them."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import msgspec
import orjson

from adp_router.messages.errors import RefusedError
from adp_router.messages.link import SchedulerLink
from adp_router.messages.record import RequestRecord
from adp_router.peer import legacy, table
from adp_router.peer.headers import RESULT, result_of_error
from adp_router.request.buffers import BodyReservation, Buffers
from adp_router.request.context import KEYS, RequestContext
from adp_router.request.headers import RawHeaders, text_of
from adp_router.request.intake import Intake, not_served
from adp_router.request.refusals import internal_error
from adp_router.request.replies import OwnReply, refusal
from adp_router.request.routes import ADMINISTERING, HEALTH, MODELS, USE_BROADCAST, Route, Way, preflight_of
from adp_router.request.tenants import Origin
from adp_router.telemetry.logs import clip

if TYPE_CHECKING:
    from adp_router.request.spans import Tracing

_log = logging.getLogger(__name__)

_OF_PREFLIGHT = (b"origin", b"access-control-request-method")
_LIST_IT = "If an engine does, list it in forward_routes"


class Reception:
    """Call `configure` before anything else."""

    def __init__(self, scheduler: SchedulerLink, clock: Callable[[], float]) -> None:
        self.scheduler = scheduler
        self.clock = clock
        self.buffers = Buffers()
        self.tracing: Tracing | None = None
        self.contexts: set[RequestContext] = set()
        self.is_draining = False
        self.drained = asyncio.Event()

    @property
    def active(self) -> int:
        return len(self.contexts)

    def configure(self, intake: Intake) -> None:
        self.intake, limits = intake, intake.config.limits
        self.buffers.max_bytes = max(limits.buffered_bodies // intake.config.workers, limits.body)

    def drain(self) -> None:
        self.is_draining = True
        if not self.contexts:
            self.drained.set()

    def open(self, method: str, target: str, headers: RawHeaders) -> RequestContext | None:
        """None for a request that goes to no engine, but to `answer`. Otherwise `close` must follow."""
        route = self.intake.routes.find(target.partition("?")[0])
        if route is not None and method == "OPTIONS" and all(text_of(headers, name) for name in _OF_PREFLIGHT):
            route, target = preflight_of(route), route.path.format(id="-")
        if route is None or method not in route.methods or route.way is Way.OWN:
            return None
        record = RequestRecord(_new_id(), route.path, self.clock())
        context = RequestContext(record, route.api, target, headers, route, task=asyncio.current_task())
        if self.tracing is not None:
            context.spans = self.tracing.begin(context, method)
        self.contexts.add(context)
        return context

    def reserve(self, context: RequestContext) -> BodyReservation:
        """Room for the body of a request whose caller is known."""
        tenant = context.tenant
        of_tenant = () if tenant is None else (tenant.name, tenant.allowance.share, context.lose_body)
        context.reservation = reservation = BodyReservation(self.buffers, *of_tenant)
        return reservation

    async def refuse(self, context: RequestContext, error: Exception) -> OwnReply:
        """Whatever has gone wrong, the client gets an answer in its API's shape."""
        if not isinstance(error, RefusedError):
            _log.error("Request %s failed in the router.", context.record.id, exc_info=error)
            error = internal_error()
        reply = _refuse(error, context.route, context.record)
        if context.peer is not None and (result := result_of_error(error.status, error.code)):
            reply.headers[RESULT] = result
        return await self._for_pages(reply, context.raw_headers)

    def close(self, context: RequestContext, status: int) -> None:
        """`status` is that of an engine's reply which the client was sent, or 0."""
        record = context.record
        record.status = status or record.status
        if context.spans is not None:
            context.spans.end(record.status)
        context.drop_body()
        context.interruption = context.spans = None  # both refer back to the context
        record.duration_s = self.clock() - record.arrived_s
        self.scheduler.finish(context.key, record)
        self.contexts.remove(context)
        if self.is_draining and not self.contexts:
            self.drained.set()

    async def answer(self, method: str, target: str, headers: RawHeaders, origin: Origin) -> OwnReply:
        """A request for health or for models, or one that is not served."""
        path = target.partition("?")[0]
        route = self.intake.routes.find(path)
        if path == HEALTH and route is not None and method in route.methods:
            return await self._for_pages(self._health(headers), headers)
        record = RequestRecord(_new_id(), clip(path), self.clock())
        try:
            if route is None:
                why = f"It administers an engine, so {USE_BROADCAST}" if path in ADMINISTERING else _LIST_IT
                raise RefusedError(404, "unknown_route", f"The router does not serve this route. {why}.")
            if method not in route.methods:
                raise RefusedError(405, "method_not_allowed", "This route does not take that method.")
            reply = _describe(await self._list_models(headers, origin, record), path)
            record.status, record.ended_by = 200, "complete"
        except RefusedError as error:
            reply = _refuse(error, route, record)
            if route is not None and error.status == 405:
                reply.headers["allow"] = ", ".join(route.methods)
        finally:
            record.duration_s = self.clock() - record.arrived_s
            self.scheduler.finish(next(KEYS), record)
        return await self._for_pages(reply, headers)

    async def _for_pages(self, reply: OwnReply, headers: RawHeaders) -> OwnReply:
        """A page that could read an engine's reply can read this one."""
        if (origin := text_of(headers, b"origin")) is not None and not self.is_draining:
            with suppress(RefusedError):
                reply.headers.update(await self.scheduler.cors_headers(origin))
        return reply

    def _health(self, headers: RawHeaders) -> OwnReply:
        """A front that asks for the table of ranks learns from it which are up."""
        catalog = self.scheduler.catalog
        if self.is_draining:
            return OwnReply(503, {})
        if (model := text_of(headers, table.HEADER.encode())) is not None:
            found = table.answer(catalog, unquote(model) or None, is_peer=self.intake.is_peer(headers))
            if catalog.is_ready or found.servers is not None:
                return OwnReply(200, {}, msgspec.json.encode(found))
        return OwnReply(200, {}) if catalog.is_ready else OwnReply(503, dict(legacy.health_headers(catalog)))

    async def _list_models(self, headers: RawHeaders, origin: Origin, record: RequestRecord) -> list[dict[str, Any]]:
        intake = self.intake
        if intake.tenants is None or intake.is_peer(headers):
            return await self.scheduler.list_models(text_of(headers, b"authorization"))
        tenant = intake.tenants.identify(headers, origin)
        record.tenant = tenant.name
        return [model for model in await self.scheduler.list_models(None) if intake.shows(tenant, model["id"])]


def _ids() -> Iterator[str]:
    """One call of the system's gives many."""
    while True:
        yield from os.urandom(16 * 256).hex(" ", 16).split()


_new_id = _ids().__next__


def _describe(models: list[dict[str, Any]], path: str) -> OwnReply:
    found: object = {"object": "list", "data": models}
    if path != MODELS:
        name = unquote(path.removeprefix(f"{MODELS}/"))
        if (found := next((model for model in models if model["id"] == name), None)) is None:
            raise not_served(name)
    return OwnReply(200, {}, orjson.dumps(found))


def _refuse(error: RefusedError, route: Route | None, record: RequestRecord) -> OwnReply:
    record.status, record.ended_by, record.error = error.status, "router", error.code
    if route is None or route.way is Way.OWN:
        return refusal(error, None, record.id, for_any_api=True)
    return refusal(error, route.family, record.id)
