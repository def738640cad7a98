"""One request to one rank, from finding a connection to the outcome. An attempt is one call, or a pair's several."""

from collections.abc import Awaitable, Callable
from math import inf
from typing import TYPE_CHECKING

from aiohttp import web
from msgspec import Struct

from adp_router.messages.placement import RankLease
from adp_router.messages.results import Outcome, Result
from adp_router.proxy.client_stream import ClientStream
from adp_router.proxy.exchange import Exchange, Plan
from adp_router.proxy.relay import Relay
from adp_router.proxy.upstream import Upstream
from adp_router.request import outbound
from adp_router.request.context import RequestContext
from adp_router.request.outcomes import note_first_token, outcome_of
from adp_router.request.rewriting import STREAM_FORMS, Rewriter
from adp_router.telemetry.shortage import is_shortage

if TYPE_CHECKING:
    from adp_router.request.spans import RequestSpans

_STALE_WITHIN_S = 0.25  # a connection that closes later than this after a request was not closed for being idle
_MAX_REPLY_BYTES = 16 * 2**20  # of a prefill leg, beyond the prompt that it may give back


class Call(Struct):
    lease: RankLease
    headers: bytes
    body: bytes | None
    """None asks for the page at the lease's address."""
    rewriter: Rewriter | None = None
    answer_by_s: float = inf
    """It fails if it is not sent by then, or if a stream's or a page's head has not come."""
    is_withheld: bool = False
    """The reply is the router's own to read."""
    exchange: Exchange | None = None
    outcome: Outcome | None = None
    """Set once it has ended, unless it was cancelled before it went out."""


class Caller:
    """Makes the calls of one client's request."""

    __slots__ = ("_may_reuse", "client", "clock", "context", "relay")

    def __init__(
        self, request: web.BaseRequest, context: RequestContext, relay: Relay, clock: Callable[[], float]
    ) -> None:
        self.client = ClientStream(request, context.drop_body)
        self.context = context
        self.relay = relay
        self.clock = clock
        self._may_reuse = context.route.is_repeatable  # any other request must not be sent twice, even by mistake

    def make(self, call: Call) -> Awaitable[None]:
        """Sends it once at most."""
        spans = self.context.spans
        return self._make(call) if spans is None or call.body is None else self._make_traced(call, spans)

    async def _make_traced(self, call: Call, spans: "RequestSpans") -> None:
        span, call.headers = spans.begin_call(call.lease, call.headers)
        try:
            await self._make(call)
        finally:
            spans.end_call(span, call.outcome, 0 if call.exchange is None else call.exchange.reply.status)

    async def _make(self, call: Call) -> None:
        relay, lease = self.relay, call.lease
        try:
            upstream = relay.upstream(lease.address)
            used = upstream.take() if self._may_reuse else None
            connection = used or await upstream.connect()
        except OSError as error:
            call.outcome = Outcome(Result.SHORTAGE if is_shortage(error) else Result.UNREACHABLE)
            return
        if (sent_s := self.clock()) >= call.answer_by_s:
            upstream.give_back(connection)
            call.outcome = Outcome(Result.TRANSFER_FAILED)
            return
        call.exchange = exchange = Exchange(self.client, connection, self._plan(call), sent_s)
        exchange.send(self._head(call, upstream, sent_s), call.body or b"")
        relay.exchanges[exchange], self.context.is_sent = self.context, True
        call.body = b""  # a stream may last for minutes
        try:
            if await exchange.run():
                upstream.give_back(connection)
        finally:
            del relay.exchanges[exchange]
            is_unheard = exchange.ended_by == "upstream" and not (exchange.heard_bytes or exchange.reply.status)
            if is_unheard and used is not None and self.clock() - sent_s < _STALE_WITHIN_S:
                call.outcome, self._may_reuse = Outcome(Result.STALE), False
            else:
                call.outcome = outcome_of(self.context, exchange, lease)

    def _plan(self, call: Call) -> Plan:
        context = self.context
        headers, form = outbound.for_client(context, call.lease), STREAM_FORMS[context.route.family]
        plan = Plan(headers, self._on_first_token, form, call.rewriter, self.relay.keeps_clients)
        if call.is_withheld:
            plan.max_withheld_bytes = self.relay.max_body + _MAX_REPLY_BYTES
        if context.wanted.streams or context.wanted.is_errand or call.body is None:
            plan.head_by_s = call.answer_by_s
        return plan

    def _head(self, call: Call, upstream: Upstream, now_s: float) -> bytes:
        if call.body is None:
            key = outbound.authorization(call.lease.address)
            return b"GET %b HTTP/1.1\r\n%b%b\r\n" % (upstream.path, upstream.host_line, key)
        context, method, size = self.context, self.client.request.method, len(call.body)
        return b"%b %b%b HTTP/1.1\r\n%b%b%b%b\r\n" % (
            method.encode(),
            upstream.path,
            context.target.encode(errors="surrogateescape"),
            upstream.host_line,
            call.headers,
            outbound.for_rank(context, call.lease, self.relay.scheduler.catalog.router_id, call.answer_by_s - now_s),
            b"content-length: %d\r\n" % size if size or method != "GET" else b"",
        )

    def _on_first_token(self) -> None:
        note_first_token(self.context, self.relay.scheduler, self.clock())
