"""One attempt in two legs: a prefill leg, whose reply the router reads, and a decode leg, whose reply is the client's.

Whatever ends one leg ends the other. No leg is ever sent twice: a retry is a new pair.
"""

import asyncio
import logging
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from math import inf
from typing import Any, Protocol

import orjson
from msgspec.structs import replace

from adp_router.messages.errors import RefusedError
from adp_router.messages.placement import Address, Pairing, Placement, RankLease
from adp_router.messages.results import Outcome, Result
from adp_router.prompts.apis import Api
from adp_router.proxy.exchange import Exchange
from adp_router.proxy.relay import Relay
from adp_router.request.bodies import parse, raw_fields
from adp_router.request.context import RequestContext
from adp_router.request.headers import REQUEST_ID
from adp_router.request.members import join_members
from adp_router.request.rewriting import Chain, Rewriter
from adp_router.transfer.base import Adapter, BadReplyError, Next
from adp_router.transfer.events import as_events
from adp_router.transfer.registry import ADAPTERS
from adp_router.transfer.usage import CachedTokens

_log = logging.getLogger(__name__)

_USABLE_LEASE = 2 / 3  # the decode server needs the rest to read the request
_WARN_EVERY_S = 60
_REQUEST_ID_LINE = re.compile(rb"^x-request-id:[^\n]*\n", re.IGNORECASE | re.MULTILINE)


@dataclass(slots=True)
class Call:
    """One leg's request, and what came of it."""

    lease: RankLease
    headers: bytes
    body: bytes | None
    """None asks for the page at the lease's address."""
    is_withheld: bool = True
    rewriter: Rewriter | None = None
    answer_by_s: float = inf
    """It fails if it is not sent by then, or if a stream's or a page's head has not come."""
    exchange: Exchange | None = None
    outcome: Outcome | None = None
    """Set once it has ended, unless it was cancelled before it went out."""


class Carrier(Protocol):
    async def carry(self, call: Call) -> None: ...

    def keep(self, exchange: Exchange | None, outcome: Outcome) -> None: ...


class Pair:
    def __init__(self, carrier: Carrier, context: RequestContext, relay: Relay, clock: Callable[[], float]) -> None:
        self._carrier = carrier
        self._context = context
        self._relay = relay
        self._clock = clock
        own = context.headers.read.get(REQUEST_ID) or context.record.id.encode()
        name = b"x-request-id: %b-%b\r\n" % (own, secrets.token_hex(6).encode())  # some connectors match legs by it
        self._headers = _REQUEST_ID_LINE.sub(b"", context.headers.passed) + name
        self._cached_tokens: int | None = None
        self._prefilled_s: float | None = None

    async def run(self, placement: Placement, pairing: Pairing) -> None:
        context, record = self._context, self._context.record
        assert context.api is not None
        adapter = ADAPTERS[pairing.protocol](context.api, raw_fields(context.body or b"") or {}, pairing)
        record.attempts += 1
        context.is_sent = True
        try:
            if len(placement.leases) > 1:
                prefill = Call(placement.leases[0], self._headers, join_members(adapter.prefill_body()))
                decode = self._decode_call(placement.leases[1], adapter)
                del adapter  # it holds the client's body, and a stream may last for minutes
                await self._run_together(prefill, decode)
            elif (following := await self._prefill_first(placement.leases[0], adapter)) is not None:
                del adapter
                await self._decode(following)
        finally:
            context.is_sent = False
            if self._cached_tokens is not None:
                record.cached_tokens = self._cached_tokens
            if self._prefilled_s is not None and record.ttft_s is not None and record.unpaired is None:
                record.transfer_s = max(record.arrived_s + record.ttft_s - self._prefilled_s, 0.0)

    async def _prefill_first(self, lease: RankLease, adapter: Adapter) -> Call | None:
        """Gives the decode leg. Without one, the attempt has its outcome."""
        context, scheduler = self._context, self._relay.scheduler
        if adapter.directory_url is not None and not await self._look_up(lease, adapter, adapter.directory_url):
            self._end_on_prefill(None, Outcome(Result.UNREACHABLE))
            return None
        prefill = Call(lease, self._headers, join_members(adapter.prefill_body()))
        if not await self._prefill(prefill):
            self._end_on_prefill(prefill.exchange, prefill.outcome)
            return None
        assert prefill.exchange is not None
        assert prefill.outcome is not None
        try:
            reply = _object_of(prefill.exchange)
            following = adapter.take_reply(reply)
        except BadReplyError as error:
            self._warn(f"The reply of prefill rank {lease.rank_id} cannot be handed over: {error}.")
            self._end_on_prefill(None, Outcome(Result.TRANSFER_FAILED))
            return None
        if following is Next.ANSWER:
            self._answer(prefill.exchange, reply, adapter.api)
            self._end_on_prefill(prefill.exchange, prefill.outcome)
            return None
        self._report_prefill(prefill.outcome)
        if following is Next.RECOMPUTE:
            context.record.unpaired, self._cached_tokens = "no_transfer", None
            self._warn(f"Prefill rank {lease.rank_id} has handed nothing over; run adp-router doctor.")
        decode_lease = await scheduler.place_decode(context.key, transfers=following is Next.TRANSFER)
        if decode_lease is None:
            self._end_on_prefill(None, Outcome(Result.TRANSFER_FAILED))
            return None
        context.record.rank = decode_lease.rank_id
        assert self._prefilled_s is not None
        context.record.handover_s = self._clock() - self._prefilled_s
        if following is Next.RECOMPUTE:
            context.record.matched_tokens = decode_lease.matched_tokens
            return Call(decode_lease, self._headers, join_members(adapter.body), False, context.rewriter())
        call = self._decode_call(decode_lease, adapter)
        call.answer_by_s = self._prefilled_s + _USABLE_LEASE * (adapter.pairing.lease_s or inf)
        return call

    async def _run_together(self, prefill: Call, decode: Call) -> None:
        async def watch_prefill() -> None:
            if await self._prefill(prefill):
                assert prefill.outcome is not None
                self._report_prefill(prefill.outcome)
            elif decode.exchange is None or not decode.exchange.has_begun:
                scope.reschedule(0)

        scope = asyncio.timeout(None)
        try:
            with suppress(TimeoutError):
                async with scope:
                    watching = asyncio.create_task(watch_prefill())
                    try:
                        await self._carrier.carry(decode)
                    finally:
                        watching.cancel()
        finally:
            if scope.expired() and not (decode.exchange and decode.exchange.client.is_committed):
                self._end_on_prefill(prefill.exchange, prefill.outcome)
            elif decode.outcome is not None:
                self._carrier.keep(decode.exchange, decode.outcome)

    async def _prefill(self, call: Call) -> bool:
        record, sent_s = self._context.record, self._clock()
        await self._carrier.carry(call)
        if call.outcome is None or call.outcome.usage is None:
            return False
        record.prefill_s = self._clock() - sent_s
        return True

    async def _decode(self, call: Call) -> None:
        try:
            await self._carrier.carry(call)
        finally:
            if call.outcome is not None:
                self._carrier.keep(call.exchange, call.outcome)

    async def _look_up(self, lease: RankLease, adapter: Adapter, url: str) -> bool:
        elsewhere = replace(lease, address=Address(url, None, None, is_sidecar=False, peer_token=None))
        call = Call(elsewhere, b"", None, answer_by_s=self._clock() + self._relay.timeouts.connect)
        await self._carrier.carry(call)
        try:
            if call.exchange is None or call.outcome is None or call.outcome.usage is None:
                raise BadReplyError(f"{url} does not answer")
            adapter.take_directory(_object_of(call.exchange))
        except BadReplyError as error:
            self._warn(f"Prefill rank {lease.rank_id} cannot be used: {error}; check its bootstrap_port.")
            return False
        return True

    def _decode_call(self, lease: RankLease, adapter: Adapter) -> Call:
        context = self._context
        rewriter = context.rewriter()
        # Any rewriter makes each event of a stream dearer.
        is_chunked_api = adapter.api in (Api.CHAT, Api.COMPLETIONS)
        is_unseen = context.removes_usage or (
            is_chunked_api and context.wanted.streams and "stream_options" not in adapter.body
        )
        if not (adapter.reports_prefill or is_unseen) and self._cached_tokens is not None:
            correction = CachedTokens(self._cached_tokens)
            rewriter = correction if rewriter is None else Chain(correction, rewriter)
        return Call(lease, self._headers + adapter.decode_headers, join_members(adapter.decode_body()), False, rewriter)

    def _report_prefill(self, outcome: Outcome) -> None:
        self._prefilled_s, self._cached_tokens = self._clock(), outcome.usage and outcome.usage.cached_tokens
        self._relay.scheduler.prefilled(self._context.key, outcome)

    def _answer(self, exchange: Exchange, reply: dict[str, Any], api: Api) -> None:
        context, streams = self._context, self._context.wanted.streams
        context.record.unpaired = "ended_in_prefill"
        if streams:
            options = parse(context.body or b"{}").get("stream_options")
            body = as_events(api, reply, with_usage=isinstance(options, dict) and bool(options.get("include_usage")))
            context.record.ttft_s = self._clock() - context.record.arrived_s
        else:
            body = orjson.dumps(reply)
        if (rewriter := context.rewriter()) is not None:
            body = rewriter.feed(body) + rewriter.rest()
        exchange.answer_with(body, is_stream=streams)

    def _end_on_prefill(self, exchange: Exchange | None, outcome: Outcome | None) -> None:
        outcome = outcome or Outcome()
        if outcome.result is Result.SERVED and outcome.usage is None:  # a 2xx other than 200
            exchange, outcome = None, Outcome(Result.TRANSFER_FAILED)
        outcome.is_of_prefill = True
        self._carrier.keep(exchange, outcome)

    def _warn(self, message: str) -> None:
        _warn_once(message, int(self._clock() // _WARN_EVERY_S))


@lru_cache(1024)
def _warn_once(message: str, period: int) -> None:
    _log.warning("%s", message)


def _object_of(exchange: Exchange) -> dict[str, Any]:
    try:
        reply = parse(exchange.withheld)
    except RefusedError:
        reply = None
    if not isinstance(reply, dict):
        raise BadReplyError("it is no JSON object")
    return reply
