"""From a request to what the scheduler is asked, and what the engine is sent. Each configuration has its own intake."""

from collections.abc import Mapping, Sequence
from typing import Any

from adp_router.cache.keys import Prompt, Scope
from adp_router.config.salts import still_barred
from adp_router.config.schema import Config
from adp_router.config.transfer import ProtocolName
from adp_router.messages.catalog import Model
from adp_router.messages.errors import RefusedError
from adp_router.messages.link import SchedulerLink
from adp_router.messages.placement import ANY_POOL, PlacementRequest
from adp_router.messages.record import RequestRecord
from adp_router.peer import legacy
from adp_router.peer.headers import BARRED, TOKEN, FromPeer, read_request
from adp_router.prompts.apis import Api
from adp_router.prompts.reader import PromptReader
from adp_router.request import bodies, isolation, responses
from adp_router.request.contents import contents_of, fields_of, model_in, renamed
from adp_router.request.context import RequestContext
from adp_router.request.headers import (
    ENGINES_CONVERSATIONS,
    PIN,
    REQUEST_ID,
    STRICT,
    Headers,
    RawHeaders,
    is_among,
    sort_headers,
    values_of,
)
from adp_router.request.hidden_usage import ask_for_usage
from adp_router.request.routes import Routes, Tenancy, Way
from adp_router.request.splitting import check_form, prepare_split
from adp_router.request.tenants import Tenant, Tenants
from adp_router.request.turns import turns_of
from adp_router.telemetry.logs import clip

_BYTES_PER_TOKEN = 4
_MAX_BARS = 16


class Intake:
    def __init__(
        self, config: Config, scheduler: SchedulerLink, readers: Mapping[str, PromptReader], peer_tokens: Sequence[str]
    ) -> None:
        self.config = config
        self.readers = readers
        self.tenants = None if config.tenants is None else Tenants(config.tenants)
        self.routes = Routes(config.forward_routes)
        allowed = () if config.tenants is None else config.tenants.allow_unsalted
        self._barred = {path: still_barred(route.bars, allowed) for path, route in self.routes.exact.items()}
        self._scheduler = scheduler
        self._peer_tokens = peer_tokens
        self._pools = {pool.name: pool for pool in config.pools}
        self._dialects = {pool.name: pool.dialect for pool in config.pools}
        self._pools_with_arms = {pool.name for pool in config.pools if pool.arms and pool.time_slices is None}
        self._strict_pools = {
            pool.name
            for pool in config.pools
            if pool.dialect == "trtllm" and all(one.engine in ("trtllm", "adp-router") for one in pool.endpoints)
        }
        """Their engines take a salt in chats alone, and call it an unknown field elsewhere."""

    def identify(self, context: RequestContext) -> None:
        """Who is calling: a front, a tenant or anyone. Raises `RefusedError`."""
        context.headers = headers = sort_headers(context.raw_headers)
        record = context.record
        if REQUEST_ID in headers.read:
            record.client_request_id = clip(headers.read[REQUEST_ID].decode(errors="replace"))
        if TOKEN in headers.read and is_among(headers.read[TOKEN], self._peer_tokens):
            context.peer = read_request(headers.read)
        if context.peer is not None:
            record.id = context.peer.request_id or record.id
        elif self.tenants is not None and context.route.tenancy is Tenancy.NO_KEY:
            context.headers = isolation.confine_preflight(context.raw_headers)
        elif self.tenants is not None:
            self.confine(context, self.tenants.identify(context.raw_headers, context.origin))

    def confine(self, context: RequestContext, tenant: Tenant) -> None:
        """Raises `RefusedError`."""
        route, target = context.route, context.target
        context.tenant, context.record.tenant, context.target = tenant, tenant.name, context.record.route
        if route.tenancy is Tenancy.REFUSAL:
            message = "The router cannot keep tenants apart on this route. See tenants.allow_unsalted."
            raise RefusedError(403, "isolation_unavailable", message)
        if route.names_response:
            context.sealed_previous = responses.id_in(target)
            context.target = responses.confined_target(route.path, target, tenant)
        context.headers = isolation.confine_headers(context.raw_headers, context.headers.read, tenant)

    def is_peer(self, headers: RawHeaders) -> bool:
        return any(is_among(token, self._peer_tokens) for token in values_of(headers, TOKEN)[:1])

    def shows(self, tenant: Tenant, name: str) -> bool:
        """Whether a listed model exists for the tenant. An alias is as private as what it stands for."""
        assert self.tenants is not None
        model = self._scheduler.catalog.resolve(name)
        return all(self.tenants.may_use(tenant, one) for one in (name, model.real_name if model else None))

    async def read(self, context: RequestContext) -> None:
        """From the body, make what the scheduler is asked and what the engine is sent. Raises `RefusedError`."""
        body, peer = context.body or b"", context.peer
        if not context.route.has_body:
            self._read_target(context)
            return
        if peer is not None:
            body = await self._read_from_peer(context, peer, body)
        else:
            try:
                body = await self._read_from_client(context, body)
            except RefusedError as error:
                if error.code != "model_not_found":
                    raise
                await self._scheduler.find_adapters()  # also for another tenant's, or the time would give it away
                body = await self._read_from_client(context, body)
        wanted = context.wanted
        wanted.is_errand, wanted.gateway = context.api is None and context.route.way is Way.ERRAND, context.gateway
        if BARRED in context.headers.read:
            bars = frozenset(context.headers.read[BARRED].decode(errors="replace").split(",")[:_MAX_BARS])
            wanted.barred_engines |= bars if peer is None else legacy.completed_bars(peer.choice, wanted.route, bars)
        context.record.prompt_tokens = wanted.prompt.length
        wants_usage = self._pools[wanted.pool].request_usage and context.api in (Api.CHAT, Api.COMPLETIONS)
        can_remove_it = context.gateway is None or context.gateway.shows_body
        if wants_usage and can_remove_it and (spliced := ask_for_usage(body)) is not None:
            body, context.removes_usage = spliced, True
        context.body = body

    def follow_errand(self, context: RequestContext, pool: str, rank_id: str) -> None:
        """It is about to be sent there. A sidecar has to be told which of its pools is meant."""
        record = context.record
        record.pool, record.rank, record.matched_tokens, record.is_errand = pool, rank_id, 0, True
        if context.wanted.pool == ANY_POOL:
            context.wanted.prompt.scope = Scope("" if pool == "*" else pool)

    def _read_target(self, context: RequestContext) -> None:
        """For an errand with no body, which any pool may answer unless a front has chosen one."""
        record, peer = context.record, context.peer
        pool = self._resolve(peer.model, record).pool if peer and peer.model and len(self._pools) > 1 else ANY_POOL
        context.wanted = wanted = PlacementRequest(pool, Prompt.unread(Scope(""), 0), record.id, record.route)
        wanted.is_errand, wanted.choice, wanted.gateway = True, None if peer is None else peer.choice, context.gateway
        if context.route.names_response:
            wanted.previous_response = responses.id_in(context.target)

    async def _read_from_peer(self, context: RequestContext, peer: FromPeer, body: bytes) -> bytes:
        api, record = context.api, context.record
        model = self._resolve(peer.model if len(self._pools) > 1 else None, record)
        if (pool := self._pools[model.pool]).aliases and peer.model != pool.model:  # the front knows only an alias
            fields, form = await contents_of(context, body, is_needed=False)
            named = self._scheduler.catalog.resolve(model_in(fields, form))
            if named is not None and named.real_name is not None:
                body = renamed(body, fields, form, named.real_name)
        prompt = Prompt.unread(Scope(model.base, peer.adapter), peer.prompt_tokens)
        context.wanted = wanted = PlacementRequest(model.pool, prompt, record.id, record.route, peer.streams)
        wanted.priority, wanted.choice, wanted.leg = peer.priority, peer.choice, peer.leg
        if (
            context.route.family is Api.RESPONSES
            and legacy.leaves_choices(peer.choice)
            and b"previous_response_id" in body
        ):
            wanted.previous_response = _previous_response(fields_of(api, body) or {})
        if peer.leg is None and (protocol := self._protocol_of(model.pool)):  # the front knows nothing of the roles
            return prepare_split(context, body, fields_of(api, body), protocol)
        return body

    async def _read_from_client(self, context: RequestContext, body: bytes) -> bytes:
        api, record, tenant = context.api, context.record, context.tenant
        if api is None:
            is_needed = tenant is not None or len(self._pools) > 1 or any(map(self._protocol_of, self._pools))
            parsed, form = await contents_of(context, body, is_needed=is_needed)
        else:
            parsed, form = fields_of(api, body), None
        fields = {} if parsed is None else parsed
        name = model_in(parsed, form)
        model = self._resolve(name, record)
        if model.real_name is not None:
            context.body = body = renamed(body, parsed, form, model.real_name)
        if tenant is not None:
            context.sealed_previous, tenancy = _previous_response(fields), context.route.tenancy
            self._check_adapters(tenant, name, model.real_name, model.adapter, bodies.text_of(fields, "lora_path"))
            if form is not None and tenancy is Tenancy.WAIVER:
                isolation.confine_form(form, context.headers)
            elif parsed is not None:
                refuses_salt = model.pool in self._strict_pools and api not in (Api.CHAT, None)
                salted = tenancy is not Tenancy.NO_SALT and not refuses_salt
                context.body = body = isolation.confine_body(body, fields, tenant, salted=salted)
            elif body or api is not None:
                raise isolation.cannot_salt("its body is not a JSON object")
        prompt = await self._read_prompt(api, parsed, len(body), model, record)
        wanted = PlacementRequest(model.pool, prompt, record.id, record.route, fields.get("stream") is True)
        most = fields.get("max_tokens") or fields.get("max_completion_tokens") or fields.get("max_output_tokens")
        wanted.max_output_tokens = most if type(most) is int and 0 < most < 2**31 else None
        if (api or context.route.family) is Api.RESPONSES:
            wanted.previous_response = _previous_response(fields)
        if tenant is not None:
            allowance = tenant.allowance
            wanted.tenant, wanted.priority, wanted.share = tenant.name, allowance.priority, allowance.share
            wanted.barred_engines = self._barred[record.route]
        if context.headers.read or "conversation_params" in fields or self._dialects[model.pool] == "trtllm":
            self._steer(wanted, fields, context.headers)
        if model.pool in self._pools_with_arms and wanted.conversation is None:
            wanted.turns = turns_of(fields, prompt.scope)
        context.wanted, protocol = wanted, self._protocol_of(model.pool)
        if protocol is not None and form is not None:
            check_form(form)
        return body if protocol is None else prepare_split(context, body, parsed, protocol)

    def _protocol_of(self, pool: str) -> ProtocolName | None:
        listing = self._scheduler.catalog.pools.get(pool)
        return None if listing is None else listing.protocol

    def _check_adapters(self, tenant: Tenant, model: str | None, *adapters: str | None) -> None:
        """Whatever the pool's dialect, there may be an engine that reads the model as base:adapter."""
        assert self.tenants is not None
        for name in (model, model and model.partition(":")[2].strip(), *adapters):
            if not self.tenants.may_use(tenant, name):
                raise not_served(name)

    async def _read_prompt(
        self, api: Api | None, fields: dict[str, Any] | None, body_bytes: int, model: Model, record: RequestRecord
    ) -> Prompt:
        dialect = self._dialects[model.pool]
        scope = bodies.scope_of(api, fields or {}, model, dialect)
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

    def _steer(self, wanted: PlacementRequest, fields: dict[str, Any], headers: Headers) -> None:
        """Add the client's pin and conversation."""
        read, scope = headers.read, wanted.prompt.scope
        if self.config.trust_client_pins and PIN in read:
            wanted.pin, wanted.strict = (
                read[PIN].decode(errors="replace"),
                read.get(STRICT, b"").lower() in (b"true", b"1"),
            )
        if conversation := bodies.conversation_id(fields, read):
            wanted.conversation = bodies.conversation_key(conversation, scope)
        if self._dialects[wanted.pool] != "trtllm" or bodies.conversation_id(fields, read, ENGINES_CONVERSATIONS):
            return
        # The server chooses among its ranks itself, and keeps a conversation together only by an id that it reads.
        if name := conversation or bodies.opening_of(fields):
            headers.passed += b"x-session-id: %x\r\n" % bodies.conversation_key(name, scope)

    def _resolve(self, name: str | None, record: RequestRecord) -> Model:
        model = self._scheduler.catalog.resolve(name)
        if model is None and name is None:
            raise RefusedError(400, "model_required", "The request names no model, and the router serves several.")
        if model is None:
            raise not_served(name)
        if model.pool not in self._pools:
            raise RefusedError(503, "reloading", "The model was added while the request came in. Try again.")
        record.pool = model.pool
        return model


def not_served(name: str | None) -> RefusedError:
    return RefusedError(404, "model_not_found", f"The model `{clip(str(name))}` is not served here.")


def _previous_response(fields: dict[str, Any]) -> str | None:
    return bodies.text_of(fields, "previous_response_id") or None
