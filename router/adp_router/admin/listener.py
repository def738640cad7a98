"""The admin listener: its routes, and which token opens each."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from adp_router.admin import publications
from adp_router.admin.broadcasts import BroadcastRoutes
from adp_router.admin.endpoints import EndpointRoutes
from adp_router.admin.experiments import describe_experiments
from adp_router.admin.explanations import ExplanationRoutes
from adp_router.admin.overview import overview
from adp_router.admin.page import Page
from adp_router.admin.probes import ProbeRoutes
from adp_router.admin.status import describe_ranks
from adp_router.config.values import HostPort
from adp_router.control.broadcast import Broadcaster
from adp_router.control.calls import RELAY_ROUTE
from adp_router.control.keeper import Keeper
from adp_router.messages.errors import RefusedError
from adp_router.probe import frames, json_form
from adp_router.proxy.http import Handler
from adp_router.proxy.replies import json_reply, response_of
from adp_router.request.headers import bearer_token, is_among
from adp_router.request.intake import Intake
from adp_router.request.replies import refusal
from adp_router.reuse.stores import Stores
from adp_router.scheduler.scheduler import Scheduler

_Kind = Literal["open", "peer", "read", "admin"]


class _Route(NamedTuple):
    kind: _Kind
    """The kind of token that opens it. An admin token opens every route."""
    handler: Handler


class _Collected(Collector):
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


class AdminListener:
    """Call `configure` before anything else."""

    def __init__(
        self,
        scheduler: Scheduler,
        stores: Stores,
        keeper: Keeper,
        broadcaster: Broadcaster,
        is_ready: Callable[[], bool],
    ) -> None:
        self._scheduler = scheduler
        self._is_ready = is_ready
        self._probes = ProbeRoutes(scheduler)
        self._explanations = ExplanationRoutes(scheduler)
        endpoints = EndpointRoutes(scheduler, keeper)
        broadcasts = BroadcastRoutes(scheduler, broadcaster, self._is_admin)
        publish = publications.PublicationRoutes(scheduler, stores).answer
        self._routes: defaultdict[str, dict[str, _Route]] = defaultdict(dict)
        routes: list[tuple[str, str, _Kind, Handler]] = [
            ("GET", "/", "open", Page().serve),
            ("GET", "/page/data", "read", self._page_data),
            ("GET", "/healthz", "open", self._healthz),
            ("GET", "/readyz", "open", self._readyz),
            ("GET", "/metrics", "read", self._metrics),
            ("GET", "/v1/ranks", "read", self._ranks),
            ("POST", "/v1/ranks/*", "admin", endpoints.drain_rank),
            ("GET", "/v1/endpoints", "read", endpoints.list_all),
            ("GET", "/v1/endpoints/*", "read", endpoints.show),
            ("PUT", "/v1/endpoints/*", "admin", endpoints.put),
            ("DELETE", "/v1/endpoints/*", "admin", endpoints.remove),
            ("POST", "/v1/endpoints/*", "admin", endpoints.drain),
            ("POST", "/v1/broadcast", "admin", broadcasts.broadcast),
            ("POST", RELAY_ROUTE, "peer", broadcasts.relay),
            ("POST", "/v1/explain", "admin", self._explanations.explain),
            ("GET", "/v1/decisions", "read", self._explanations.recent),
            ("GET", "/v1/decisions/*", "read", self._explanations.decision),
            ("GET", "/v1/experiments", "read", self._experiments),
            ("POST", json_form.ROUTE, "peer", self._probes.answer),
            ("GET", frames.ROUTE, "peer", self._probes.stream),
        ]
        for method, path, kind, handler in routes:
            self._routes[path][method] = _Route(kind, handler)
        for path in publications.ROUTES:
            self._routes[path]["POST"] = _Route("peer", publish)

    def configure(self, intake: Intake, own_peer_token: str | None) -> None:
        self._tokens = intake.config.admin.tokens
        self._explanations.intake = intake
        self._probes.configure(own_peer_token)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            path = request.path
            methods = self._routes.get(path) or self._routes.get("/".join([*path.split("/")[:3], "*"]))
            if methods is None:
                raise RefusedError(404, "unknown_route", "The admin listener does not serve this route.")
            method = "GET" if request.method == "HEAD" else request.method
            if (route := methods.get(method)) is None:
                raise RefusedError(405, "method_not_allowed", f"This route takes {', '.join(methods)}.")
            if route.kind != "open" and self._tokens.are_set:
                self._authorize(request, getattr(self._tokens, route.kind))
            elif method != "GET" and _is_from_another_site(request):
                raise RefusedError(403, "forbidden", "Another site's page may not call this route.")
            return await route.handler(request)
        except RefusedError as error:
            return response_of(refusal(error, None))

    def _is_admin(self, request: web.BaseRequest) -> bool:
        return not self._tokens.are_set or is_among(bearer_token(request.raw_headers), self._tokens.admin)

    def _authorize(self, request: web.BaseRequest, accepted: tuple[str, ...]) -> None:
        token = bearer_token(request.raw_headers)
        if is_among(token, (*accepted, *self._tokens.admin)):
            return
        if is_among(token, (*self._tokens.peer, *self._tokens.read)):
            raise RefusedError(403, "forbidden", "This kind of token does not open this route.")
        raise RefusedError(401, "unauthorized", "This route needs a bearer token from admin.tokens.")

    async def _healthz(self, request: web.BaseRequest) -> web.StreamResponse:
        return web.Response(text="ok\n")

    async def _readyz(self, request: web.BaseRequest) -> web.StreamResponse:
        return web.Response(text="ready\n") if self._is_ready() else web.Response(status=503, text="not ready\n")

    async def _metrics(self, request: web.BaseRequest) -> web.StreamResponse:
        """Values are read on the loop, where they cannot change, and written out in a thread."""
        families = []
        for family in self._scheduler.telemetry.metrics.registry.collect():
            families.append(family)
            await asyncio.sleep(0)  # with hundreds of ranks, reading them all at once would hold up the streams
        page = await asyncio.to_thread(generate_latest, _Collected(families))
        return web.Response(body=page, headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _ranks(self, request: web.BaseRequest) -> web.StreamResponse:
        return json_reply({"ranks": describe_ranks(self._scheduler)})

    async def _experiments(self, request: web.BaseRequest) -> web.StreamResponse:
        return json_reply(describe_experiments(self._scheduler))

    async def _page_data(self, request: web.BaseRequest) -> web.StreamResponse:
        return json_reply(
            overview(self._scheduler) | {"ready": self._is_ready()}, headers={"cache-control": "no-store"}
        )


def _is_from_another_site(request: web.BaseRequest) -> bool:
    """With no tokens the listener is on loopback. A site can point its own name there, and so pass for this one."""
    if request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        return True
    try:
        return not HostPort(urlsplit(request.headers.get("origin", "//localhost")).hostname or "", 0).is_loopback
    except ValueError:
        return True
