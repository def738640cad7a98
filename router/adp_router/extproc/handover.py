"""The picker's `Transport`: gives a request back to its gateway with a destination, and follows it to its end."""

from math import inf
from urllib.parse import urlsplit

from adp_router.extproc.closings import Closings
from adp_router.extproc.inbound import Inbound
from adp_router.extproc.messages import DUPLEX, NONE
from adp_router.extproc.reply import Reply
from adp_router.extproc.stream import Stream
from adp_router.messages.bills import Delivered
from adp_router.messages.placement import Placement, RankLease
from adp_router.messages.record import BY_DEADLINE, BY_GATEWAY
from adp_router.messages.results import Outcome, Result
from adp_router.request import outbound
from adp_router.request.context import RequestContext
from adp_router.request.outcomes import bill, log_ending, outcome_of
from adp_router.request.reception import Reception
from adp_router.request.refusals import late_engine


class Handover:
    """There is one attempt. Any retry is the gateway's."""

    def __init__(
        self, stream: Stream, inbound: Inbound, context: RequestContext, reception: Reception, closings: Closings
    ) -> None:
        self.reply: Reply | None = None
        """From the moment that the gateway is told a destination."""
        self._stream = stream
        self._inbound = inbound
        self._context = context
        self._reception = reception
        self._closings = closings
        self._config = reception.intake.config

    async def receive(self) -> bytes:
        return await self._inbound.receive(self._config.limits.body, self._reception.reserve(self._context))

    async def send(self, placement: Placement) -> None:
        context, (lease,), spans = self._context, placement.leases, self._context.spans
        if not self._inbound.is_received:  # its route takes no body, so none goes on
            await self.receive()
        context.record.attempts += 1
        span, lines = None, outbound.passed_on(context)
        if spans is not None:
            span, lines = spans.begin_call(lease, lines)
        reply = Reply(self._stream, self._inbound.modes.response, context, lease, self._reception.scheduler)
        self.reply, context.is_sent = reply, True
        try:
            await self._hand_over(lease, lines)
            await self._follow(reply)
        except TimeoutError:  # a client that stops reading also stops the gateway, so silence blames no rank
            reply.ended_by = "recall" if reply.has_begun else "timeout"
        except ConnectionAbortedError:
            reply.ended_by = "client_timeout"
        except ConnectionError:
            pass
        finally:
            context.outcome = self._judge(reply)
            if spans is not None and span is not None:
                spans.end_call(span, context.outcome, reply.reply.status)

    def conclude(self) -> None:
        if self._context.record.ended_by == "timeout":
            raise late_engine()

    async def _hand_over(self, lease: RankLease, lines: bytes) -> None:
        context, address = self._context, lease.address
        lines += outbound.for_rank(context, lease, self._reception.scheduler.catalog.router_id, inf)
        target = (urlsplit(address.url).path + context.target).encode(errors="surrogateescape")
        await self._inbound.hand_over(str(address.destination), target, lines, context.body or b"")
        context.drop_body()

    async def _follow(self, reply: Reply) -> None:
        stream, timeouts = self._stream, self._config.timeouts
        until_s = stream.clock() + self._max_lease_s
        while reply.ended_by is None:
            if self._inbound.modes.response == NONE:
                patience_s = until_s - stream.clock()
            else:
                patience_s = timeouts.silence if reply.has_begun else timeouts.first_byte
            await reply.take(*await stream.read(patience_s))

    @property
    def _max_lease_s(self) -> float:
        assert self._config.extproc is not None
        return self._config.extproc.max_lease

    def _judge(self, reply: Reply) -> Outcome:
        context, is_shown = self._context, self._inbound.modes.response != NONE
        context.drop_body()
        if not is_shown and not (reply.ended_by == "complete" and reply.is_passing and not reply.is_stream):
            return self._unseen(reply)
        if reply.ended_by is None:  # SDKs hang up at a stream's last event, ahead of its last chunk
            reply.ended_by = "complete" if reply.is_stream and reply.observer.ends_with_last_event() else "client"
        outcome = outcome_of(context, reply, reply.lease)
        outcome.is_final = reply.is_passing
        if (usage := outcome.usage) is not None:
            context.record.cached_tokens, context.record.output_tokens = usage.cached_tokens, usage.output_tokens
        log_ending(context, reply, outcome.result, usage, is_committed=reply.has_begun)
        if not is_shown and usage is not None:
            bill(context, Delivered(None, None, None), usage)
        return outcome

    def _unseen(self, reply: Reply) -> Outcome:
        context, stream = self._context, self._stream
        may_let_go = reply.is_passing or self._inbound.modes.request == DUPLEX  # Envoy does not after a buffered body
        is_closed = reply.ended_by is None and context.interruption is None
        is_let_go = (
            may_let_go
            and is_closed
            and self._closings.lets_go(stream.clock() - stream.wrote_s, has_head=reply.is_passing)
        )
        context.record.status = reply.reply.status
        context.record.ended_by = BY_DEADLINE if is_let_go or reply.ended_by == "timeout" else BY_GATEWAY
        if reply.is_passing:
            bill(context, Delivered(None, None, None), None)
        result = Result.SERVED if reply.is_passing else Result.CLIENT_LEFT
        return Outcome(result, unseen_for_s=self._max_lease_s if is_let_go else 0.0)
