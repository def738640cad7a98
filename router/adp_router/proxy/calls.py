"""One request to one rank, from finding a connection to the outcome. An attempt is one call, or a pair's several."""

from collections.abc import Awaitable, Callable
from math import inf
from typing import TYPE_CHECKING

from aiohttp import web
from msgspec import Struct

from adp_router.messages.placement import RankLease
from adp_router.messages.results import Outcome, Result, result_of_failure
from adp_router.peer import headers as peer
from adp_router.prompts.apis import Api
from adp_router.proxy.client_stream import ClientStream
from adp_router.proxy.exchange import Exchange, Plan
from adp_router.proxy.relay import Relay
from adp_router.proxy.upstream import Upstream
from adp_router.request.context import RequestContext
from adp_router.request.rewriting import STREAM_FORMS, Rewriter
from adp_router.request.usage import response_id
from adp_router.telemetry.shortage import is_shortage

if TYPE_CHECKING:
    from adp_router.proxy.spans import RequestSpans

_STALE_WITHIN_S = 0.25  # a connection that closes later than this after a request was not closed for being idle
_MAX_REPLY_BYTES = 16 * 2**20  # of a prefill leg, beyond the prompt that it may give back
_OF_ENDING = {"timeout": Result.TIMEOUT, "recall": Result.RECALLED}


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

    __slots__ = ("_may_reuse", "client", "clock", "context", "relay", "spans")

    def __init__(
        self, request: web.BaseRequest, context: RequestContext, relay: Relay, clock: Callable[[], float]
    ) -> None:
        self.client = ClientStream(request, context.drop_body)
        self.context = context
        self.relay = relay
        self.clock = clock
        self.spans = None if relay.tracing is None else relay.tracing.begin(context, request.method)
        self._may_reuse = context.route.is_repeatable  # any other request must not be sent twice, even by mistake

    def make(self, call: Call) -> Awaitable[None]:
        """Sends it once at most."""
        return self._make(call) if self.spans is None or call.body is None else self._make_traced(call, self.spans)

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
                call.outcome = self._outcome_of(exchange, lease)

    def _plan(self, call: Call) -> Plan:
        context, record, lease = self.context, self.context.record, call.lease
        added = f"x-request-id: {record.id}\r\nx-adp-rank: {lease.rank_id}\r\n"
        if (family := context.route.family) is Api.MESSAGES:
            added += f"request-id: {record.id}\r\n"
        if record.prefill_rank is not None:
            added += f"x-adp-prefill-rank: {record.prefill_rank}\r\n"
        headers = f"{added}x-adp-matched-tokens: {record.matched_tokens}\r\n".encode()
        if lease.held_s and context.peer is not None:
            headers += peer.write_hold(lease.held_s)
        plan = Plan(headers, self._on_first_token, STREAM_FORMS[family], call.rewriter, self.relay.keeps_clients)
        if call.is_withheld:
            plan.max_withheld_bytes = self.relay.max_body + _MAX_REPLY_BYTES
        if context.wanted.streams or context.wanted.is_errand or call.body is None:
            plan.head_by_s = call.answer_by_s
        return plan

    def _head(self, call: Call, upstream: Upstream, now_s: float) -> bytes:
        if call.body is None:
            return b"GET %b HTTP/1.1\r\n%b\r\n" % (upstream.path, upstream.headers)
        context, lease, method, size = self.context, call.lease, self.client.request.method, len(call.body)
        lines = [
            b"%b %b%b HTTP/1.1\r\n" % (method.encode(), upstream.path, context.target.encode(errors="surrogateescape")),
            upstream.headers,
            call.headers,
            b"" if lease.address.api_key else context.headers.credentials,
        ]
        if lease.address.is_sidecar:
            router_id = self.relay.scheduler.catalog.router_id
            lines.append(peer.write_request(lease, router_id, context.wanted, call.answer_by_s - now_s))
        if lease.pin is not None:
            lines.append(b"X-data-parallel-rank: %d\r\n" % lease.pin)
        lines.append(b"content-length: %d\r\n\r\n" % size if size or method != "GET" else b"\r\n")
        return b"".join(lines)

    def _on_first_token(self) -> None:
        if self.context.wanted.is_errand:
            return
        record = self.context.record
        record.ttft_s = self.clock() - record.arrived_s
        self.relay.scheduler.first_token(self.context.key)

    def _outcome_of(self, exchange: Exchange, lease: RankLease) -> Outcome:
        context, reply, ended_by = self.context, exchange.reply, exchange.ended_by
        if ended_by in ("client", "client_timeout"):  # SDKs hang up at an error event
            saw_error = exchange.is_stream and exchange.is_passing and exchange.observer.finds_error()
            return Outcome(Result.ERROR if saw_error else Result.CLIENT_LEFT)
        if reply.status >= 300:
            told = lease.address.is_sidecar and peer.read_result(reply.status, reply.headers, exchange.observer.opening)
            follows = context.wanted.previous_response is not None
            return Outcome(told or result_of_failure(reply.status, follows_response=follows))
        if ended_by != "complete":
            has_body = reply.status and exchange.observer.opening
            return Outcome(_OF_ENDING.get(ended_by or "") or (Result.CUT if has_body else Result.RESET))
        observer, usage = exchange.observer, exchange.observer.result()
        if observer.has_error:
            return Outcome(Result.ERROR)
        if reply.status != 200 or context.wanted.is_errand:  # a stored response's usage was counted when it was made
            return Outcome(Result.SERVED)
        stored_as = response_id(observer.opening) if context.api is Api.RESPONSES else None
        held_s = peer.read_hold(reply.headers) if lease.address.is_sidecar else 0.0
        return Outcome(Result.SERVED, usage, stored_as, held_s, was_paused=exchange.was_paused)
