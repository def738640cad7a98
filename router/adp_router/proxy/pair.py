"""One attempt in two legs: a prefill leg, whose reply the router reads, and a decode leg, whose reply is the client's.

Whatever ends one leg ends the other. No leg is ever sent twice: a retry is a new pair.
"""

import asyncio
import logging
import re
import secrets
from contextlib import suppress
from functools import lru_cache
from math import inf
from typing import Any

import orjson
from msgspec.structs import replace

from adp_router.messages.errors import RefusedError
from adp_router.messages.placement import Address, Pairing, RankLease
from adp_router.messages.results import Outcome, Result, Usage
from adp_router.prompts.apis import Api
from adp_router.proxy.calls import Call, Caller
from adp_router.proxy.exchange import Exchange
from adp_router.request.bodies import parse, raw_fields
from adp_router.request.headers import REQUEST_ID
from adp_router.request.members import join_members
from adp_router.request.rewriting import Chain
from adp_router.transfer.base import BadReplyError, Next, Transfer
from adp_router.transfer.events import as_events
from adp_router.transfer.registry import TRANSFERS
from adp_router.transfer.usage import CachedTokens

_log = logging.getLogger(__name__)

_USABLE_LEASE = 2 / 3  # the decode server needs the rest to read the request
_WARN_EVERY_S = 60
_ROUTERS_OWN = (Result.SHORTAGE, Result.STALE, Result.RECALLED)
_REQUEST_ID_LINE = re.compile(rb"^x-request-id:[^\n]*\n", re.IGNORECASE | re.MULTILINE)


class Pair:
    def __init__(self, caller: Caller) -> None:
        self.ending: Call | None = None
        """The leg that would be the attempt's last, if that ended now."""
        self._caller = caller
        self._context = context = caller.context
        self._clock = caller.clock
        own = context.headers.read.get(REQUEST_ID) or context.record.id.encode()
        name = b"x-request-id: %b-%b\r\n" % (own, secrets.token_hex(6).encode())  # some connectors match legs by it
        self._headers = _REQUEST_ID_LINE.sub(b"", context.headers.passed) + name
        self._cached_tokens: int | None = None
        self._prefilled_s: float | None = None

    async def run(self, leases: list[RankLease], pairing: Pairing) -> None:
        context, record = self._context, self._context.record
        record.attempts += 1
        context.is_sent = True
        try:
            if len(leases) > 1:
                await self._run_together(leases[0], leases[1], self._new_transfer(pairing))
            elif (decode := await self._prefill_first(leases[0], self._new_transfer(pairing))) is not None:
                self.ending = decode
                await self._caller.make(decode)
        finally:
            if self._cached_tokens is not None:
                record.cached_tokens = self._cached_tokens
                if (outcome := self.ending and self.ending.outcome) and outcome.usage is not None:
                    outcome.usage = outcome.usage._replace(cached_tokens=self._cached_tokens)
            if self._prefilled_s is not None and record.ttft_s is not None and record.unpaired is None:
                record.transfer_s = max(record.arrived_s + record.ttft_s - self._prefilled_s, 0.0)

    async def _prefill_first(self, lease: RankLease, transfer: Transfer) -> Call | None:
        """Gives the decode leg, if one follows."""
        context, record = self._context, self._context.record
        if (failure := await self._look_up(lease, transfer)) is not None:
            self.ending = Call(lease, b"", b"", outcome=Outcome(failure))
            return None
        self.ending = prefill = self._prefill_call(lease, transfer)
        following = await self._prefill(prefill, transfer)
        if following in (None, Next.ANSWER):
            return None
        self.ending, prefilled_s = None, self._report_prefill(prefill)
        if following is Next.RECOMPUTE:
            record.unpaired, self._cached_tokens = "no_transfer", None
            self._warn(f"Prefill rank {lease.rank_id} has handed nothing over; run adp-router doctor.")
        decode_lease = await self._caller.relay.scheduler.place_decode(
            context.key, transfers=following is Next.TRANSFER
        )
        if decode_lease is None:
            self.ending = Call(lease, b"", b"", outcome=Outcome(Result.TRANSFER_FAILED))
            return None
        record.rank, record.handover_s = decode_lease.rank_id, self._clock() - prefilled_s
        if following is Next.RECOMPUTE:
            record.matched_tokens = decode_lease.matched_tokens
            return Call(decode_lease, self._headers, join_members(transfer.body), context.rewriter())
        decode = self._decode_call(decode_lease, transfer)
        decode.answer_by_s = prefilled_s + _USABLE_LEASE * (transfer.pairing.lease_s or inf)
        return decode

    async def _run_together(self, prefill_lease: RankLease, decode_lease: RankLease, transfer: Transfer) -> None:
        self.ending = decode = self._decode_call(decode_lease, transfer)
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as scope:
                watching = asyncio.create_task(self._prefill_beside(decode, prefill_lease, transfer, scope))
                del transfer  # it holds the client's body, and a stream may last for minutes
                try:
                    await self._caller.make(decode)
                finally:
                    watching.cancel()

    async def _prefill_beside(self, decode: Call, lease: RankLease, transfer: Transfer, scope: asyncio.Timeout) -> None:
        """Once the decode leg has begun, it has the blocks, whatever becomes of the prefill's reply."""
        prefill = self._prefill_call(lease, transfer)
        has_answered, exchange = await self._prefill(prefill, transfer) is not None, decode.exchange
        if has_answered or (exchange is not None and exchange.is_passing and exchange.has_begun):
            self._report_prefill(prefill)
            return
        self.ending = prefill
        scope.reschedule(0)
        if exchange is not None:
            exchange.end("upstream")
            if exchange.client.is_committed:  # that stream is the one to cut
                prefill.exchange = exchange

    async def _prefill(self, call: Call, transfer: Transfer) -> Next | None:
        """None if it has failed."""
        sent_s = self._clock()
        await self._caller.make(call)
        if call.exchange is None or call.outcome is None or call.outcome.result is not Result.SERVED:
            return None
        try:
            reply = _object_of(call.exchange)
            following = transfer.take_reply(reply)
        except BadReplyError as error:
            self._warn(f"The reply of prefill rank {call.lease.rank_id} cannot be handed over: {error}.")
            call.exchange, call.outcome = None, Outcome(Result.TRANSFER_FAILED)
            return None
        self._context.record.prefill_s = self._clock() - sent_s
        if following is Next.ANSWER:
            self._answer(call.exchange, reply, transfer.api)
        return following

    async def _look_up(self, lease: RankLease, transfer: Transfer) -> Result | None:
        """Gives the failure, if there is one."""
        if (url := transfer.directory_url) is None:
            return None
        elsewhere = replace(lease, address=Address(url, None, None, is_sidecar=False, peer_token=None))
        call = Call(elsewhere, b"", None, None, self._clock() + self._caller.relay.timeouts.connect, is_withheld=True)
        await self._caller.make(call)
        assert call.outcome is not None
        if call.outcome.result in _ROUTERS_OWN:
            return call.outcome.result
        try:
            if call.exchange is None or call.outcome.result is not Result.SERVED:
                raise BadReplyError(f"{url} does not answer")
            transfer.take_directory(_object_of(call.exchange))
        except BadReplyError as error:
            self._warn(f"Prefill rank {lease.rank_id} cannot be used: {error}; check its bootstrap_port.")
            return Result.UNREACHABLE
        return None

    def _new_transfer(self, pairing: Pairing) -> Transfer:
        assert self._context.api is not None
        return TRANSFERS[pairing.protocol](self._context.api, raw_fields(self._context.body or b"") or {}, pairing)

    def _prefill_call(self, lease: RankLease, transfer: Transfer) -> Call:
        return Call(lease, self._headers, join_members(transfer.prefill_body()), is_withheld=True)

    def _decode_call(self, lease: RankLease, transfer: Transfer) -> Call:
        context = self._context
        rewriter = context.rewriter()
        # Any rewriter makes each event of a stream dearer.
        is_chunked_api = transfer.api in (Api.CHAT, Api.COMPLETIONS)
        is_unseen = context.removes_usage or (
            is_chunked_api and context.wanted.streams and "stream_options" not in transfer.body
        )
        if not (transfer.reports_prefill or is_unseen) and self._cached_tokens is not None:
            correction = CachedTokens(
                self._cached_tokens, only_last=transfer.api is Api.MESSAGES and not context.wanted.streams
            )
            rewriter = correction if rewriter is None else Chain(correction, rewriter)
        return Call(lease, self._headers + transfer.decode_headers, join_members(transfer.decode_body()), rewriter)

    def _report_prefill(self, call: Call) -> float:
        """Gives the time."""
        usage = (call.outcome and call.outcome.usage) or Usage()
        self._prefilled_s, self._cached_tokens = self._clock(), usage.cached_tokens
        self._caller.relay.scheduler.prefilled(self._context.key, Outcome(Result.SERVED, usage))
        return self._prefilled_s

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

    def _warn(self, message: str) -> None:
        _warn_once(message, int(self._clock() // _WARN_EVERY_S))


@lru_cache(1024)
def _warn_once(message: str, period: int) -> None:
    _log.warning("%s", message)


def _object_of(exchange: Exchange) -> dict[str, Any]:
    if exchange.reply.status != 200:
        raise BadReplyError(f"its status is {exchange.reply.status}")
    try:
        reply = parse(exchange.withheld)
    except RefusedError:
        reply = None
    if not isinstance(reply, dict):
        raise BadReplyError("it is no JSON object")
    return reply
