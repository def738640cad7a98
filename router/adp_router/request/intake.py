"""From a request to what the scheduler is asked, and what the engine is sent. Each configuration has its own intake."""

from collections.abc import Mapping, Sequence
from typing import Any

from aiohttp import web
from msgspec import Struct

from adp_router.cache.keys import Prompt, Scope
from adp_router.config.schema import Config
from adp_router.engines.client import PEER_TOKEN_HEADER
from adp_router.messages.catalog import Model
from adp_router.messages.errors import RefusedError
from adp_router.messages.link import SchedulerLink
from adp_router.messages.placement import PlacementRequest
from adp_router.messages.record import RequestRecord
from adp_router.prompts.apis import Api
from adp_router.prompts.reader import PromptReader
from adp_router.request import bodies, isolation
from adp_router.request.headers import (
    BARRED,
    PIN,
    REQUEST_ID,
    STRICT,
    FromPeer,
    Headers,
    from_peer,
    is_among,
    sort_headers,
)
from adp_router.request.rewriting import Rewriter
from adp_router.request.tenants import Tenant, Tenants
from adp_router.request.usage import UsageRemover, ask_for_usage
from adp_router.telemetry.logs import clip

_BYTES_PER_TOKEN = 4
_MAX_BARS = 16


class Caller(Struct):
    """What a request's head says."""

    target: str
    headers: Headers
    peer: FromPeer | None = None
    tenant: Tenant | None = None


class Order(Struct):
    """A request that is ready to be placed and sent."""

    api: Api | None
    ask: PlacementRequest
    target: str
    headers: Headers
    body: bytes
    removes_usage: bool = False
    tenant: Tenant | None = None
    sealed_previous: str | None = None

    def rewriter(self) -> Rewriter | None:
        """A new one for each reply."""
        if self.tenant is not None and self.api is Api.RESPONSES:
            return isolation.Sealer(self.tenant, self.ask.previous_response, self.sealed_previous)
        return UsageRemover() if self.removes_usage else None


class Intake:
    def __init__(
        self, config: Config, scheduler: SchedulerLink, readers: Mapping[str, PromptReader], peer_tokens: Sequence[str]
    ) -> None:
        self.config = config
        self.readers = readers
        self.tenants = None if config.tenants is None else Tenants(config.tenants)
        self._scheduler = scheduler
        self._peer_tokens = peer_tokens
        self._pools = {pool.name: pool for pool in config.pools}
        self._dialects = {pool.name: pool.dialect for pool in config.pools}
        self._strict_pools = {
            pool.name
            for pool in config.pools
            if pool.dialect == "trtllm" and all(one.engine in ("trtllm", "adp-router") for one in pool.endpoints)
        }
        """Their engines take a salt in chats alone, and call it an unknown field elsewhere."""

    def identify(self, request: web.BaseRequest, record: RequestRecord) -> Caller:
        """Raises `RefusedError`."""
        headers = sort_headers(request.raw_headers)
        if REQUEST_ID in headers.read:
            record.client_request_id = clip(headers.read[REQUEST_ID].decode(errors="replace"))
        if headers.read and (peer := from_peer(headers.read, self._peer_tokens)) is not None:
            record.id = peer.request_id or record.id
            return Caller(request.raw_path, headers, peer)
        if self.tenants is None:
            return Caller(request.raw_path, headers)
        tenant = self.tenants.identify(request)
        record.tenant = tenant.name
        return Caller(record.route, isolation.confine_headers(request.raw_headers, headers.read, tenant), None, tenant)

    def is_peer(self, request: web.BaseRequest) -> bool:
        return is_among(request.headers.get(PEER_TOKEN_HEADER, "").encode(errors="replace"), self._peer_tokens)

    async def read(self, api: Api | None, caller: Caller, body: bytes, record: RequestRecord) -> Order:
        """`api` is None for a route that is only forwarded. Raises `RefusedError`."""
        if caller.peer is not None:
            order = Order(
                api, self._take_from_peer(api, caller.peer, body, record), caller.target, caller.headers, body
            )
        else:
            order = await self._take_from_client(api, caller, body, record)
        if BARRED in caller.headers.read:
            named = caller.headers.read[BARRED].decode(errors="replace").split(",")
            order.ask.barred_engines |= frozenset(named[:_MAX_BARS])
        record.prompt_tokens = order.ask.prompt.length
        wants_usage = self._pools[order.ask.pool].request_usage and api in (Api.CHAT, Api.COMPLETIONS)
        if wants_usage and (spliced := ask_for_usage(order.body)) is not None:
            order.body, order.removes_usage = spliced, True
        return order

    def _take_from_peer(self, api: Api | None, peer: FromPeer, body: bytes, record: RequestRecord) -> PlacementRequest:
        model = self._resolve(peer.model if len(self._pools) > 1 else None, record)
        is_follow_up = api is Api.RESPONSES and b"previous_response_id" in body
        return PlacementRequest(
            model.pool,
            Prompt.unread(Scope(model.base, peer.adapter), peer.prompt_tokens),
            record.id,
            peer.streams,
            priority=peer.priority,
            is_response=api is Api.RESPONSES,
            previous_response=_previous_response(_fields(api, body) or {}) if is_follow_up else None,
            choice=peer.choice,
        )

    async def _take_from_client(self, api: Api | None, caller: Caller, body: bytes, record: RequestRecord) -> Order:
        tenant, parsed = caller.tenant, _fields(api, body)
        fields = {} if parsed is None else parsed
        name = bodies.text_of(fields, "model") or None
        model = self._resolve(name, record)
        sealed_previous = None
        if tenant is not None:
            sealed_previous = _previous_response(fields)
            self._check_adapters(tenant, name, model.adapter, bodies.text_of(fields, "lora_path"))
            if parsed is None and (body or api is not None):
                raise isolation.cannot_salt("its body is not a JSON object")
            refuses_salt = model.pool in self._strict_pools and api not in (Api.CHAT, None)
            body = body and isolation.confine_body(body, fields, tenant, salted=not refuses_salt)
        prompt = await self._read_prompt(api, parsed, len(body), model, record)
        ask = PlacementRequest(model.pool, prompt, record.id, fields.get("stream") is True)
        if api is Api.RESPONSES:
            ask.is_response, ask.previous_response = True, _previous_response(fields)
        if tenant is not None and self.tenants is not None:
            ask.tenant, ask.priority, ask.share = tenant.name, tenant.allowance.priority, tenant.allowance.share
            ask.barred_engines = self.tenants.barred_engines(api)
        if caller.headers.read or "conversation_params" in fields or self._dialects[model.pool] == "trtllm":
            self._steer(ask, fields, caller.headers)
        return Order(api, ask, caller.target, caller.headers, body, False, tenant, sealed_previous)

    def _check_adapters(self, tenant: Tenant, model: str | None, *adapters: str | None) -> None:
        """Whatever the pool's dialect, there may be an engine that reads the model as base:adapter."""
        assert self.tenants is not None
        for name in (model, model and model.partition(":")[2].strip(), *adapters):
            if not self.tenants.may_use(tenant, name):
                raise _not_served(name)

    async def _read_prompt(
        self, api: Api | None, fields: dict[str, Any] | None, body_bytes: int, model: Model, record: RequestRecord
    ) -> Prompt:
        dialect = self._dialects[model.pool]
        scope = bodies.scope_of(fields or {}, model, dialect)
        if api is None:
            return Prompt.unread(scope, 0)
        if fields is None or (scope.salt is None and fields.get("cache_salt") is not None):
            record.fallback = "unreadable"
            return Prompt.unread(scope, body_bytes // _BYTES_PER_TOKEN)
        prompt, record.fallback = await self.readers[model.pool].read(api, fields, body_bytes, scope)
        if dialect == "sglang" and (extra_key := bodies.text_of(fields, "extra_key")):
            # It divides the cache too, but neither events nor probes know of it: only what was sent can match.
            return Prompt(scope._replace(adapter=f"{scope.adapter}\0{extra_key}"), prompt.tokens, prompt.length, 0)
        return prompt

    def _steer(self, ask: PlacementRequest, fields: dict[str, Any], headers: Headers) -> None:
        """Add the client's pin and conversation."""
        read, scope = headers.read, ask.prompt.scope
        if self.config.trust_client_pins and PIN in read:
            ask.pin, ask.strict = read[PIN].decode(errors="replace"), read.get(STRICT, b"").lower() in (b"true", b"1")
        if conversation := bodies.conversation_id(fields, read):
            ask.conversation = bodies.conversation_key(conversation, scope)
        elif self._dialects[ask.pool] == "trtllm" and (opening := bodies.opening_of(fields)):
            # The server chooses among its ranks itself, and keeps a conversation together only if it has an id.
            headers.passed += b"x-session-id: %x\r\n" % bodies.conversation_key(opening, scope)

    def _resolve(self, name: str | None, record: RequestRecord) -> Model:
        model = self._scheduler.catalog.resolve(name)
        if model is None and name is None:
            raise RefusedError(400, "model_required", "The request names no model, and the router serves several.")
        if model is None:
            raise _not_served(name)
        if model.pool not in self._pools:
            raise RefusedError(503, "reloading", "The model was added while the request came in. Try again.")
        record.pool = model.pool
        return model


def _fields(api: Api | None, body: bytes) -> dict[str, Any] | None:
    try:
        value = bodies.parse(body)
    except RefusedError:
        if api is not None:
            raise
        return None
    return value if isinstance(value, dict) else None


def _not_served(name: str | None) -> RefusedError:
    return RefusedError(404, "model_not_found", f"The model `{clip(str(name))}` is not served here.")


def _previous_response(fields: dict[str, Any]) -> str | None:
    return bodies.text_of(fields, "previous_response_id") or None
