"""The proxy's `Transport`: takes one request from aiohttp to its ranks, and a reply back."""

from collections.abc import Callable
from math import inf

from aiohttp import web

from adp_policies.legs import Leg
from adp_router.messages.errors import RefusedError
from adp_router.messages.placement import Placement, RankLease
from adp_router.messages.results import Outcome, Result, result_of_failure, says_more
from adp_router.peer import headers as peer
from adp_router.prompts.apis import Api
from adp_router.proxy.client_stream import ClientStream
from adp_router.proxy.exchange import Exchange, Plan
from adp_router.proxy.http import read_body
from adp_router.proxy.pair import Call, Pair
from adp_router.proxy.relay import Relay
from adp_router.proxy.upstream import Upstream
from adp_router.request.buffers import BodyReservation
from adp_router.request.context import RequestContext
from adp_router.request.headers import REQUEST_ID
from adp_router.request.rewriting import STREAM_FORMS, Rewriter
from adp_router.request.usage import response_id
from adp_router.telemetry.shortage import is_shortage

_STALE_WITHIN_S = 0.25  # a connection that closes later than this after a request was not closed for being idle
_MAX_REPLY_BYTES = 16 * 2**20  # of a prefill leg, beyond the prompt that it may give back
_OF_ENDING = {"timeout": Result.TIMEOUT, "recall": Result.RECALLED}
_TIMED_OUT = 504, "upstream_timeout", "The engine did not answer in time."
_OWN_ERRORS = {
    Result.UNREACHABLE: (502, "upstream_unreachable", "No engine that could serve the request can be reached."),
    Result.SHORTAGE: (503, "router_overloaded", "The router cannot open another connection. Try again soon."),
    Result.TRANSFER_FAILED: (502, "transfer_failed", "The prompt could not be handed from prefill to decode."),
    Result.TIMEOUT: _TIMED_OUT,
    Result.RECALLED: _TIMED_OUT,
}


class Delivery:
    __slots__ = ("_clock", "_context", "_exchange", "_relay", "_result", "client")

    def __init__(
        self, request: web.BaseRequest, context: RequestContext, relay: Relay, clock: Callable[[], float]
    ) -> None:
        self.client = ClientStream(request, context.drop_body)
        self._context = context
        self._relay = relay
        self._clock = clock
        self._result = Result.UNREACHABLE
        """With `_exchange`, of the attempt that has most to tell the client."""
        self._exchange: Exchange | None = None

    async def receive(self) -> bytes:
        context, relay, tenant = self._context, self._relay, self._context.tenant
        of_tenant = () if tenant is None else (tenant.name, tenant.allowance.share, context.lose_body)
        context.reservation = BodyReservation(relay.buffers, *of_tenant)
        return await read_body(self.client.request, relay.max_body, relay.timeouts.client, context.reservation)

    async def send(self, placement: Placement) -> None:
        context, lease = self._context, placement.leases[0]
        if placement.pairing is not None:
            await Pair(self, context, self._relay, self._clock).run(placement, placement.pairing)
            return
        may_reuse = context.api is not None  # any other request must not be sent twice, even by mistake
        may_repeat = lease.leg in (None, Leg.WHOLE)
        while True:
            context.record.attempts += 1
            try:
                upstream = self._relay.upstream(lease.address)
                used = upstream.take() if may_reuse else None
                connection = used or await upstream.connect()
            except OSError as error:
                self.keep(None, _unconnected(error))
                return
            sent_s = self._clock()
            exchange = Exchange(self.client, connection, self._plan(lease, context.rewriter()), sent_s)
            headers, body = context.headers, context.body or b""
            named = b"" if REQUEST_ID in headers.read else b"x-request-id: %b\r\n" % context.record.id.encode()
            exchange.send(self._head(lease, upstream, headers.passed + named, len(body)), body)
            del body
            self._relay.exchanges[exchange], context.is_sent = context, True
            try:
                if await exchange.run():
                    upstream.give_back(connection)
            finally:
                del self._relay.exchanges[exchange]
                context.is_sent = False
                is_unheard = exchange.ended_by == "upstream" and not (exchange.heard_bytes or exchange.reply.status)
                is_stale = is_unheard and used is not None and self._clock() - sent_s < _STALE_WITHIN_S
                if not (is_stale and may_repeat) or context.body is None:
                    self.keep(exchange, self._outcome_of(exchange, lease))
            if context.outcome is not None:
                return
            may_reuse = False
            context.record.stale_connections += 1

    async def carry(self, call: Call) -> None:
        """One leg of a pair."""
        relay, lease = self._relay, call.lease
        try:
            upstream = relay.upstream(lease.address)
            connection = upstream.take() or await upstream.connect()
        except OSError as error:
            call.outcome = _unconnected(error)
            return
        if self._clock() >= call.answer_by_s:
            upstream.give_back(connection)
            call.outcome = Outcome(Result.TRANSFER_FAILED)
            return
        plan = self._plan(lease, call.rewriter)
        plan.max_withheld_bytes = relay.max_body + _MAX_REPLY_BYTES if call.is_withheld else 0
        plan.head_by_s = call.answer_by_s if call.body is None or self._context.wanted.streams else inf
        call.exchange = exchange = Exchange(self.client, connection, plan, self._clock())
        if call.body is None:
            exchange.send(b"GET %b HTTP/1.1\r\n%b\r\n" % (upstream.path, upstream.headers), b"")
        else:
            exchange.send(self._head(lease, upstream, call.headers, len(call.body)), call.body)
        relay.exchanges[exchange], call.body = self._context, b""
        try:
            if await exchange.run():
                upstream.give_back(connection)
        finally:
            del relay.exchanges[exchange]
            call.outcome = self._outcome_of(exchange, lease)

    def conclude(self) -> None:
        """A reply that was cut short lacks its last chunk and ends the connection, so no client takes it as whole."""
        exchange, self._exchange, client, record = self._exchange, None, self.client, self._context.record
        if client.is_ended or self._result is Result.CLIENT_LEFT:
            return
        is_whole = exchange is not None and exchange.ended_by == "complete"
        if (
            exchange is not None
            and exchange.fits_client()
            and (is_whole or (exchange.is_stream and exchange.observer.tail))
        ):
            if not exchange.is_passing:
                exchange.release()
            self._log_ending(exchange, self._result)
            if not is_whole:
                exchange.tell_of_cut()
        elif not client.status:
            failed = 502, "upstream_failed", "The engine ended the connection without a valid reply."
            raise RefusedError(*_OWN_ERRORS.get(self._result, failed))
        elif not client.is_committed:
            record.ended_by = "timeout" if self._result in (Result.TIMEOUT, Result.RECALLED) else "upstream"
            client.cut(STREAM_FORMS[self._context.api].cut_event)

    def close(self) -> None:
        self._exchange = None  # it refers back to this, and would wait for the collector
        if not self.client.is_committed:
            self._context.drop_body()

    def _plan(self, lease: RankLease, rewriter: Rewriter | None) -> Plan:
        context, record = self._context, self._context.record
        added = f"x-request-id: {record.id}\r\nx-adp-rank: {lease.rank_id}\r\n"
        if record.prefill_rank is not None:
            added += f"x-adp-prefill-rank: {record.prefill_rank}\r\n"
        headers = f"{added}x-adp-matched-tokens: {record.matched_tokens}\r\n".encode()
        if lease.held_s and context.peer is not None:
            headers += peer.write_hold(lease.held_s)
        return Plan(headers, self._on_first_token, STREAM_FORMS[context.api], rewriter, self._relay.keeps_clients)

    def _head(self, lease: RankLease, upstream: Upstream, passed: bytes, size: int) -> bytes:
        context, method = self._context, self.client.request.method
        lines = [
            b"%b %b%b HTTP/1.1\r\n" % (method.encode(), upstream.path, context.target.encode(errors="surrogateescape")),
            upstream.headers,
            passed,
            b"" if lease.address.api_key else context.headers.credentials,
        ]
        if lease.address.is_sidecar:
            lines.append(peer.write_request(lease, self._relay.scheduler.catalog.router_id, context.wanted))
        if lease.pin is not None:
            lines.append(b"X-data-parallel-rank: %d\r\n" % lease.pin)
        lines.append(b"content-length: %d\r\n\r\n" % size if size or method != "GET" else b"\r\n")
        return b"".join(lines)

    def _on_first_token(self) -> None:
        record = self._context.record
        record.ttft_s = self._clock() - record.arrived_s
        self._relay.scheduler.first_token(self._context.key)

    def _outcome_of(self, exchange: Exchange, lease: RankLease) -> Outcome:
        context, reply, ended_by = self._context, exchange.reply, exchange.ended_by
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
        if reply.status != 200:
            return Outcome(Result.SERVED)
        stored_as = response_id(observer.opening) if context.api is Api.RESPONSES else None
        held_s = peer.read_hold(reply.headers) if lease.address.is_sidecar else 0.0
        return Outcome(Result.SERVED, usage, stored_as, held_s, was_paused=exchange.was_paused)

    def keep(self, exchange: Exchange | None, outcome: Outcome) -> None:
        """This is how the attempt has ended."""
        self._context.outcome, outcome.is_final = outcome, self.client.is_committed
        if (usage := outcome.usage) is not None:
            self._context.record.cached_tokens, self._context.record.output_tokens = (
                usage.cached_tokens,
                usage.output_tokens,
            )
        if self._exchange is None or says_more(outcome.result, self._result):
            self._exchange, self._result = exchange, outcome.result
        if exchange is not None and exchange.is_passing:
            self._log_ending(exchange, outcome.result)

    def _log_ending(self, exchange: Exchange, result: Result) -> None:
        record, ended_by = self._context.record, exchange.ended_by or "client"
        record.ended_by = "timeout" if ended_by == "recall" else ended_by
        if result is Result.ERROR and exchange.is_stream:
            record.ended_by, record.error = "upstream", "stream_error"


def _unconnected(error: OSError) -> Outcome:
    return Outcome(Result.SHORTAGE if is_shortage(error) else Result.UNREACHABLE)
