"""The proxy's `Transport`: takes one request from aiohttp through its attempts, and ends its reply."""

from adp_policies.legs import Leg
from adp_router.messages.errors import RefusedError
from adp_router.messages.placement import Placement, RankLease
from adp_router.messages.results import Result, says_more
from adp_router.proxy.calls import Call, Caller
from adp_router.proxy.exchange import Exchange
from adp_router.proxy.http import read_body
from adp_router.proxy.pair import Pair
from adp_router.request.outbound import passed_on
from adp_router.request.outcomes import log_ending
from adp_router.request.reception import Reception
from adp_router.request.refusals import late_engine
from adp_router.request.rewriting import STREAM_FORMS

_OWN_ERRORS = {
    Result.UNREACHABLE: (502, "upstream_unreachable", "No engine that could serve the request can be reached."),
    Result.SHORTAGE: (503, "router_overloaded", "The router cannot open another connection. Try again soon."),
    Result.STALE: (502, "upstream_closed", "The engine closed an idle connection as the request was sent on it."),
    Result.TRANSFER_FAILED: (502, "transfer_failed", "The prompt could not be handed from prefill to decode."),
}
_TIMED_OUT = (Result.TIMEOUT, Result.RECALLED)
_STORED_ANSWER_S = 15.0


class Delivery:
    __slots__ = ("_caller", "_context", "_exchange", "_reception", "_result")

    def __init__(self, caller: Caller, reception: Reception) -> None:
        self._reception = reception
        self._caller = caller
        self._context = caller.context
        self._result = Result.UNREACHABLE
        """With `_exchange`, of the attempt that has most to tell the client."""
        self._exchange: Exchange | None = None

    async def receive(self) -> bytes:
        relay, reservation = self._caller.relay, self._reception.reserve(self._context)
        return await read_body(self._caller.client.request, relay.max_body, relay.timeouts.client, reservation)

    async def send(self, placement: Placement) -> None:
        context, lease = self._context, placement.leases[0]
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
            log_ending(self._context, exchange, self._result, None, is_committed=client.is_committed)
            if not is_whole:
                exchange.tell_of_cut()
        elif not client.status:
            failed = 502, "upstream_failed", "The engine ended the connection without a valid reply."
            raise late_engine() if self._result in _TIMED_OUT else RefusedError(*_OWN_ERRORS.get(self._result, failed))
        elif not client.is_committed:
            record.ended_by = "timeout" if self._result in _TIMED_OUT else "upstream"
            client.cut(STREAM_FORMS[self._context.route.family].cut_event)

    def close(self) -> None:
        self._exchange = None  # it refers back to this, and would wait for the collector

    def _call(self, lease: RankLease) -> Call:
        context, record = self._context, self._context.record
        record.attempts += 1
        call = Call(lease, passed_on(context), context.body or b"", context.rewriter())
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
            log_ending(context, call.exchange, outcome.result, usage, is_committed=outcome.is_final)
