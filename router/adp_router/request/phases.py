"""The phases of a request. Whatever carries its bytes is a `Transport`, so none of this needs an HTTP server."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from adp_router.messages.errors import RefusedError
from adp_router.messages.link import SchedulerLink
from adp_router.messages.placement import Placement
from adp_router.messages.results import RULES, Outcome, Result, Retry, may_retry
from adp_router.peer import legacy
from adp_router.request.context import RequestContext
from adp_router.request.intake import Intake

_UNSENT = Outcome()


class Transport(Protocol):
    async def receive(self) -> bytes:
        """The request's body."""

    async def send(self, placement: Placement) -> None:
        """Make one attempt. Sets the context's outcome, also if it is cancelled once the request has gone out."""

    def conclude(self) -> None:
        """Give the client what it still lacks of the reply, or raise `RefusedError`."""


async def serve(
    context: RequestContext, transport: Transport, intake: Intake, scheduler: SchedulerLink, clock: Callable[[], float]
) -> None:
    """Raises `RefusedError`. However it ends, the caller tells the scheduler to `finish` the request."""
    key, record, results = context.key, context.record, list[Result]()
    try:
        intake.identify(context)
        if (tenant := context.tenant) and (tenant.allowance.max_concurrent or tenant.allowance.max_rate):
            await scheduler.admit(key, tenant.name, tenant.allowance)
        context.body = await transport.receive() if context.route.has_body else b""
        received_s = clock()
        if context.spans is not None and context.route.has_body:
            context.spans.received()
        await intake.read(context)
        record.read_s = clock() - record.arrived_s
        while not results or (context.body is not None and _tries_again(context, results, intake)):
            try:
                placement = await scheduler.place(key, context.wanted)
                if not placement.leases:
                    break
                if placement.errand_pool is None:
                    record.placed(placement, clock() - received_s)
                else:
                    intake.follow_errand(context, placement.errand_pool, placement.leases[0].rank_id)
                if context.spans is not None:
                    context.spans.placed()
                await transport.send(placement)
            except RefusedError:
                if not results:
                    raise
                break  # the failure that led to this retry tells the client more
            finally:
                outcome, context.outcome = context.outcome or _UNSENT, None
                scheduler.settle(key, outcome)
            results.append(outcome.result)
        transport.conclude()
    except asyncio.CancelledError:
        if context.interruption is None or context.task is None or context.task.uncancel():
            raise
        raise context.interruption from None


def _tries_again(context: RequestContext, results: list[Result], intake: Intake) -> bool:
    wanted = context.wanted
    if context.peer is not None:  # its front does
        return legacy.searches_on(context.peer.choice, wanted.previous_response, results[-1])
    if wanted.is_errand and wanted.previous_response is not None:  # a server that stores none may give any error
        return RULES[results[-1]].retry is not Retry.NOWHERE
    return may_retry(results, intake.config.retry.attempts, is_repeatable=context.route.is_repeatable)
