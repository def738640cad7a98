"""Takes one request to a rank, and to another for as long as the client has seen nothing."""

from collections.abc import Callable
from itertools import count

from aiohttp import web

from adp_router.messages.errors import RefusedError
from adp_router.messages.link import SchedulerLink
from adp_router.messages.placement import Outcome, Placement, PlacementRequest
from adp_router.messages.record import RequestRecord
from adp_router.prompts.apis import Api
from adp_router.proxy.exchange import Exchange, Plan
from adp_router.proxy.relay import Relay
from adp_router.proxy.replies import Relayed
from adp_router.proxy.upstream import Upstream
from adp_router.request.bodies import Room
from adp_router.request.headers import BARRED, REQUEST_ID, for_sidecar
from adp_router.request.intake import Order
from adp_router.request.rewriting import STREAM_FORMS
from adp_router.request.usage import response_id

KEYS = count()
"""Name requests and attempts to the scheduler."""

_REASON_OF_STATUS = {
    404: "response_elsewhere",
    429: "overloaded",
    500: "error",
    502: "error",
    503: "error",
    504: "error",
}
_WITH_404 = frozenset(_REASON_OF_STATUS)
_RETRIED = _WITH_404 - {404}
_NO_OUTCOME = Outcome()
_FAULT = Outcome(is_fault=True)


class Delivery:
    __slots__ = ("_clock", "_exchange", "_key", "_order", "_record", "_relay", "_request", "_room", "_scheduler")

    def __init__(
        self,
        request: web.BaseRequest,
        order: Order,
        record: RequestRecord,
        room: Room,
        scheduler: SchedulerLink,
        relay: Relay,
        clock: Callable[[], float],
    ) -> None:
        self._request = request
        self._order = order
        self._record = record
        self._room = room
        self._scheduler = scheduler
        self._relay = relay
        self._clock = clock
        self._exchange: Exchange | None = None

    async def run(self, since_s: float, attempts: int) -> Relayed:
        """Raises `RefusedError` if the client has been sent nothing."""
        ask, record = self._order.ask, self._record
        if ask.choice is not None:
            attempts = 1  # the front retries, though it cannot search this sidecar for a stored response
        failed: Exchange | None = None
        while True:
            try:
                exchange, reason = await self._attempt(ask, since_s, may_retry=attempts > 1)
            except RefusedError:
                if not ask.tried:
                    raise
                return self._conclude(failed)
            if reason is None:
                return self._conclude(exchange)
            if exchange is not None and (failed is None or reason != "response_elsewhere"):
                failed = exchange  # a server that does not store the response says less than one that failed
            attempts -= reason not in ("connect", "response_elsewhere")
            is_for_front = ask.choice is not None and ask.previous_response is None
            if not attempts or is_for_front or (self._order.api is None and reason != "connect"):
                return self._conclude(failed)
            ask.tried, ask.retry = (*ask.tried, record.rank), reason

    async def _attempt(
        self, ask: PlacementRequest, since_s: float, *, may_retry: bool
    ) -> tuple[Exchange | None, str | None]:
        """Also gives the reason, if it failed and the client has seen nothing."""
        record, outcome, reason = self._record, _NO_OUTCOME, None
        self._key = next(KEYS)
        try:
            grant = await self._scheduler.place(self._key, ask)
            record.rank, record.matched_tokens = grant.rank_id, grant.matched_tokens
            record.fallback = record.fallback or grant.fallback
            if record.placement_s is None:
                record.placement_s = self._clock() - since_s
            held = _RETRIED if may_retry and self._order.api is not None else frozenset()
            if ask.previous_response is not None:
                held = _WITH_404 if may_retry else _WITH_404 - _RETRIED
            if not await self._send(grant, held):
                outcome, reason = _FAULT, "connect"
        finally:
            exchange, self._exchange = self._exchange, None  # it refers back to this, and would wait for the collector
            if exchange is not None:
                outcome, reason = self._judge(exchange, grant)
                if exchange.has_replied:
                    record.ended_by = exchange.ended_by or "client"
            self._scheduler.settle(self._key, outcome)
        return exchange, reason

    async def _send(self, grant: Placement, held_statuses: frozenset[int]) -> bool:
        """False if no connection could be made, so that nothing was sent."""
        order, record, relay = self._order, self._record, self._relay
        plan = Plan(
            f"x-request-id: {record.id}\r\nx-adp-rank: {grant.rank_id}\r\n"
            f"x-adp-matched-tokens: {grant.matched_tokens}\r\n".encode(),
            self._on_reply,
            self._on_first_token,
            STREAM_FORMS[order.api],
            held_statuses,
            order.rewriter(),
            relay.keeps_clients,
        )
        may_reuse = True
        while True:
            record.attempts, self._exchange = record.attempts + 1, None
            try:
                upstream = relay.upstream(grant.address)
                used = upstream.take() if may_reuse else None
                connection = used or await upstream.connect()
            except OSError:
                return False
            self._exchange = exchange = Exchange(self._request, connection, plan, self._clock())
            exchange.send(self._head(grant, upstream), order.body)
            relay.exchanges[exchange] = order.ask, grant
            try:
                if await exchange.run():
                    upstream.give_back(connection)
            finally:
                del relay.exchanges[exchange]
            if used is None or exchange.ended_by != "upstream" or exchange.has_heard or exchange.status:
                return True
            may_reuse = False  # the engine closed an idle connection just as we used it
            record.stale_connections += 1

    def _head(self, grant: Placement, upstream: Upstream) -> bytes:
        order, request_id, method = self._order, self._record.id, self._request.method
        headers = order.headers
        lines = [
            b"%b %b%b HTTP/1.1\r\n" % (method.encode(), upstream.path, order.target.encode(errors="surrogateescape")),
            upstream.headers,
            headers.passed,
            b"" if grant.address.api_key else headers.credentials,
            b"" if REQUEST_ID in headers.read else b"x-request-id: %b\r\n" % request_id.encode(),
        ]
        if grant.peer_token is not None:
            lines.append(for_sidecar(grant, self._scheduler.catalog.router_id, order.ask))
        if grant.is_sidecar and order.ask.barred_engines:  # only the sidecar knows what it has behind it
            lines.append(b"%b: %b\r\n" % (BARRED, ",".join(order.ask.barred_engines).encode()))
        if grant.pin is not None:
            lines.append(b"X-data-parallel-rank: %d\r\n" % grant.pin)
        has_length = order.body or method != "GET"
        lines.append(b"content-length: %d\r\n\r\n" % len(order.body) if has_length else b"\r\n")
        return b"".join(lines)

    def _on_reply(self, status: int) -> None:
        """There can be no retry now, and a stream may last for minutes."""
        self._record.status, self._order.body = status, b""
        self._room.release()

    def _on_first_token(self) -> None:
        self._record.ttft_s = self._clock() - self._record.arrived_s
        self._scheduler.first_token(self._key)

    def _judge(self, exchange: Exchange, grant: Placement) -> tuple[Outcome, str | None]:
        record, status, ended_by = self._record, exchange.status, exchange.ended_by
        if status == 200 and ended_by == "complete":
            usage = exchange.usage.result()
            record.cached_tokens, record.output_tokens = usage.cached_tokens, usage.output_tokens
            return Outcome(usage, response_id(exchange.opening) if self._order.api is Api.RESPONSES else None), None
        if ended_by in ("client", "client_timeout"):
            return _NO_OUTCOME, None
        if status == 500:
            record.erred_ranks += (record.rank,)
        is_fault = status in (502, 503, 504) or (ended_by != "complete" and status < 400)
        if status == 503 and grant.is_sidecar and self._order.ask.prompt.scope.adapter is not None:
            is_fault = False  # the only engine that has the adapter may be another rank's, and drained
        outcome = _FAULT if is_fault else _NO_OUTCOME
        if exchange.has_replied:
            return outcome, None
        return outcome, _REASON_OF_STATUS.get(status) or ("timeout" if ended_by == "timeout" else "reset")

    def _conclude(self, exchange: Exchange | None) -> Relayed:
        """A reply that was cut short lacks its last chunk and ends the connection, so no client takes it as whole."""
        if exchange is None:
            raise RefusedError(502, "upstream_unreachable", "No engine that could serve the request can be reached.")
        if not exchange.has_replied and exchange.ended_by == "complete":
            exchange.send_held()
            self._record.ended_by = "complete"
        if exchange.has_replied or exchange.ended_by in ("client", "client_timeout"):
            return Relayed(keep_alive=exchange.keeps_client and exchange.ended_by == "complete")
        if exchange.ended_by == "timeout":
            raise RefusedError(504, "upstream_timeout", "The engine did not answer in time.")
        raise RefusedError(502, "upstream_failed", "The engine ended the connection without a valid reply.")
