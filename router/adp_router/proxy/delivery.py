"""The proxy's `Transport`: takes one request from aiohttp through its attempts, and ends its reply."""

from adp_policies.legs import Leg
from adp_router.messages.bills import Delivered
from adp_router.messages.errors import RefusedError
from adp_router.messages.placement import Placement, RankLease
from adp_router.messages.results import Result, Usage, says_more
from adp_router.prompts.apis import Api
from adp_router.proxy.calls import Call, Caller
from adp_router.proxy.exchange import Exchange
from adp_router.proxy.http import read_body
from adp_router.proxy.pair import Pair
from adp_router.request.buffers import BodyReservation
from adp_router.request.headers import REQUEST_ID
from adp_router.request.rewriting import STREAM_FORMS
from adp_router.request.routes import Way

_TIMED_OUT = 504, "upstream_timeout", "The engine did not answer in time."
_OWN_ERRORS = {
    Result.UNREACHABLE: (502, "upstream_unreachable", "No engine that could serve the request can be reached."),
    Result.SHORTAGE: (503, "router_overloaded", "The router cannot open another connection. Try again soon."),
    Result.STALE: (502, "upstream_closed", "The engine closed an idle connection as the request was sent on it."),
    Result.TRANSFER_FAILED: (502, "transfer_failed", "The prompt could not be handed from prefill to decode."),
    Result.TIMEOUT: _TIMED_OUT,
    Result.RECALLED: _TIMED_OUT,
}

_STORED_ANSWER_S = 15.0


class Delivery:
    __slots__ = ("_caller", "_context", "_exchange", "_result")

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._context = caller.context
        self._result = Result.UNREACHABLE
        """With `_exchange`, of the attempt that has most to tell the client."""
        self._exchange: Exchange | None = None

    async def receive(self) -> bytes:
        context, relay, tenant = self._context, self._caller.relay, self._context.tenant
        of_tenant = () if tenant is None else (tenant.name, tenant.allowance.share, context.lose_body)
        context.reservation = BodyReservation(relay.buffers, *of_tenant)
        body = await read_body(self._caller.client.request, relay.max_body, relay.timeouts.client, context.reservation)
        if self._caller.spans is not None:
            self._caller.spans.received()
        return body

    async def send(self, placement: Placement) -> None:
        context, lease = self._context, placement.leases[0]
        if self._caller.spans is not None:
            self._caller.spans.placed()
        if placement.pairing is not None:
            pair = Pair(self._caller)
            try:
                await pair.run(placement.leases, placement.pairing)
            finally:
                self._keep(pair.ending)
            return
        call = self._call(lease)
        try:
            await self._caller.make(call)
            is_stale = call.outcome is not None and call.outcome.result is Result.STALE
            if is_stale and context.body is not None and lease.leg in (None, Leg.WHOLE):  # no leg is sent twice
                context.record.stale_connections += 1
                call = self._call(lease)
                await self._caller.make(call)
        finally:
            self._keep(call)

    def conclude(self) -> None:
        """A reply that was cut short lacks its last chunk and ends the connection, so no client takes it as whole."""
        exchange, self._exchange, client, record = self._exchange, None, self._caller.client, self._context.record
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
            self._log_ending(exchange, self._result, None)
            if not is_whole:
                exchange.tell_of_cut()
        elif not client.status:
            failed = 502, "upstream_failed", "The engine ended the connection without a valid reply."
            raise RefusedError(*_OWN_ERRORS.get(self._result, failed))
        elif not client.is_committed:
            record.ended_by = "timeout" if self._result in (Result.TIMEOUT, Result.RECALLED) else "upstream"
            client.cut(STREAM_FORMS[self._context.route.family].cut_event)

    def close(self) -> None:
        self._exchange = None  # it refers back to this, and would wait for the collector
        if not self._caller.client.is_committed:
            self._context.drop_body()
        if self._caller.spans is not None:
            self._caller.spans.end(self._caller.client.status or self._context.record.status)

    def _call(self, lease: RankLease) -> Call:
        context, record, headers = self._context, self._context.record, self._context.headers
        record.attempts += 1
        named = b"" if REQUEST_ID in headers.read else b"x-request-id: %b\r\n" % record.id.encode()
        call = Call(lease, headers.passed + named, context.body or b"", context.rewriter())
        if context.peer is not None:
            call.answer_by_s = record.arrived_s + context.peer.lease_s
        elif context.route.names_response:  # one stuck server must not hold up the search
            call.answer_by_s = self._caller.clock() + _STORED_ANSWER_S
        return call

    def _keep(self, call: Call | None) -> None:
        """The attempt has ended with this call."""
        context = self._context
        context.is_sent = False
        if call is None or (outcome := call.outcome) is None:
            return
        context.outcome, outcome.is_final = outcome, self._caller.client.is_committed
        outcome.is_of_prefill = call.lease.leg is Leg.PREFILL
        if (usage := outcome.usage) is not None:
            context.record.cached_tokens, context.record.output_tokens = usage.cached_tokens, usage.output_tokens
        if self._exchange is None or says_more(outcome.result, self._result):
            self._exchange, self._result = call.exchange, outcome.result
        if call.exchange is not None and call.exchange.is_passing:
            self._log_ending(call.exchange, outcome.result, usage)

    def _log_ending(self, exchange: Exchange, result: Result, usage: Usage | None) -> None:
        record, ended_by = self._context.record, exchange.ended_by or "client"
        record.ended_by = "timeout" if ended_by == "recall" else ended_by
        if result is Result.ERROR and exchange.is_stream:
            record.ended_by, record.error = "upstream", "stream_error"
        if record.delivered is None and exchange.has_begun and (usage is not None or exchange.is_stream):
            record.delivered = self._to_bill(exchange, usage)

    def _to_bill(self, exchange: Exchange, usage: Usage | None) -> Delivered | None:
        """A front bills what it sends through a sidecar."""
        context, api = self._context, self._context.api
        if context.peer is not None or not exchange.client.is_committed:
            return None
        if api is None:  # the router has not read its prompt, so only the engine's count will do
            if context.route.way is not Way.PLACED or usage is None or not usage.prompt_tokens:
                return None
            return Delivered(usage.prompt_tokens, usage.cached_tokens or 0, usage.output_tokens or 0)
        delivered = exchange.observer.delivered(usage)
        return delivered._replace(output_tokens=0) if api is Api.EMBEDDINGS else delivered
