"""One request, from its arrival to its log line."""

import asyncio
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING

from adp_router.messages.errors import RefusedError
from adp_router.messages.placement import Gateway, PlacementRequest
from adp_router.messages.record import RequestRecord
from adp_router.messages.results import Outcome
from adp_router.peer.headers import FromPeer
from adp_router.prompts.apis import Api
from adp_router.request.buffers import BodyReservation
from adp_router.request.headers import Headers, RawHeaders
from adp_router.request.hidden_usage import UsageRemover
from adp_router.request.responses import Sealer, StoredSealer
from adp_router.request.rewriting import Rewriter
from adp_router.request.routes import Route
from adp_router.request.tenants import Origin, Tenant

if TYPE_CHECKING:
    from adp_router.request.spans import RequestSpans

KEYS = count()
"""Name requests to the scheduler."""
_PLAIN = Route()
_UNKNOWN = Origin(None)


@dataclass(slots=True, eq=False)
class RequestContext:
    """Each phase fills in its part."""

    record: RequestRecord
    api: Api | None
    """None for a route whose prompt is not read."""
    target: str
    raw_headers: RawHeaders
    route: Route = _PLAIN
    origin: Origin = _UNKNOWN
    gateway: Gateway | None = None
    """Set if a gateway will send it, and not the router."""
    spans: "RequestSpans | None" = None
    key: int = field(default_factory=KEYS.__next__)
    task: asyncio.Task[object] | None = None
    interruption: RefusedError | None = None

    # identify
    headers: Headers = field(init=False)
    peer: FromPeer | None = None
    tenant: Tenant | None = None

    # receive and read
    body: bytes | None = None
    """None again once it cannot be sent any more."""
    reservation: BodyReservation | None = None
    wanted: PlacementRequest = field(init=False)
    removes_usage: bool = False
    sealed_previous: str | None = None
    """The stored response that it follows or asks for, as its tenant knows it."""

    # send
    outcome: Outcome | None = None
    """Of the attempt that is under way, once it is known."""
    is_sent: bool = False

    def rewriter(self) -> Rewriter | None:
        """A new one for each reply."""
        if self.tenant is not None:
            stored, sealed = self.wanted.previous_response, self.sealed_previous
            if self.api is Api.RESPONSES:
                return Sealer(self.tenant, stored, sealed)
            if stored and sealed and self.route.names_response:
                return StoredSealer(self.tenant, stored, sealed)
        return UsageRemover() if self.removes_usage else None

    def drop_body(self) -> None:
        """There can be no retry now, and a stream may last for minutes."""
        self.body = None
        if self.reservation is not None:
            self.reservation.release()

    def lose_body(self, error: RefusedError) -> None:
        """To another tenant. A request that is with its engine only loses its retries."""
        self.body = None
        if not self.is_sent:
            self.interrupt(error)

    def interrupt(self, error: RefusedError) -> None:
        """End the request with this error, in whatever phase it is."""
        if self.task is not None and self.interruption is None:
            self.interruption = error
            self.task.cancel()
