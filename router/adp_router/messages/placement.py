"""What a request asks of the scheduler, and what it is given."""

from msgspec import Struct

from adp_router.cache.keys import Prompt
from adp_router.config.tls import EndpointTls
from adp_router.messages.results import Usage


class FrontChoice(Struct):
    """What a front router has decided, and tells its sidecar."""

    router: str
    rank: int
    ticket: int
    matched_tokens: int
    max_hold_s: float


class PlacementRequest(Struct):
    pool: str
    prompt: Prompt
    request_id: str = ""
    streams: bool = False
    tenant: str | None = None
    priority: int = 0
    share: float = 1.0
    barred_engines: frozenset[str] = frozenset()
    """Those that would not keep the request's salt apart."""
    pin: str | None = None
    """A rank's id, or its number in the pool."""
    strict: bool = False
    conversation: int | None = None
    is_response: bool = False
    """It is for /v1/responses."""
    previous_response: str | None = None
    choice: FrontChoice | None = None
    tried: tuple[str, ...] = ()
    """The ranks of earlier attempts."""
    retry: str | None = None
    """What went wrong in the last of them: connect, reset, timeout, overloaded, error or response_elsewhere."""


class Address(Struct, frozen=True, cache_hash=True):
    """How to reach an endpoint."""

    url: str
    api_key: str | None
    tls: EndpointTls | None


class Placement(Struct):
    rank_id: str
    address: Address
    pin: int | None
    """The number by which the endpoint knows the rank, if it has several or is a sidecar."""
    matched_tokens: int
    fallback: str | None
    is_sidecar: bool
    peer_token: str | None
    """Set for a sidecar that honours our choice."""
    ticket: int
    max_hold_s: float


class Outcome(Struct):
    """How an attempt ended. With nothing set it says nothing of the rank, as when the client left or was wrong."""

    usage: Usage | None = None
    """Set if the rank served the request."""
    response_id: str | None = None
    is_fault: bool = False
