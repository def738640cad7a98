"""What a request asks of the scheduler, and what it is given."""

from msgspec import Struct

from adp_policies.legs import Leg
from adp_router.cache.keys import Prompt
from adp_router.config.tls import EndpointTls
from adp_router.config.transfer import ProtocolName
from adp_router.config.values import HostPort

MAX_TURNS = 32
ANY_POOL = ""
"""The pool of an errand that names no model."""


class FrontChoice(Struct, gc=False):
    """What a front router has decided, and tells its sidecar."""

    router: str
    position: int
    """Of the rank, among those that the sidecar's probe answers for."""
    rank_id: str | None
    """The sidecar's own id of the rank. None from a front that has no table of its ranks."""
    ticket: int
    matched_tokens: int
    max_hold_s: float


class Gateway(Struct, gc=False):
    """What is known of the gateway for which an endpoint is picked."""

    subset: frozenset[str] | None
    """The only endpoints that it allows, each as `ip:port` or `ip`."""
    shows_body: bool
    """The router will see the reply's body."""
    shows_tokens: bool
    """It will see that piece by piece."""

    def allows(self, destination: HostPort | None) -> bool:
        if destination is None:
            return False
        return self.subset is None or not self.subset.isdisjoint((str(destination), destination.host))


class PlacementRequest(Struct, gc=False):
    pool: str
    prompt: Prompt
    request_id: str = ""
    route: str = ""
    streams: bool = False
    max_output_tokens: int | None = None
    tenant: str | None = None
    priority: int = 0
    share: float = 1.0
    barred_engines: frozenset[str] = frozenset()
    """Those that would not keep the request's salt apart."""
    pin: str | None = None
    """A rank's id, or its number in the pool."""
    strict: bool = False
    conversation: int | None = None
    previous_response: str | None = None
    choice: FrontChoice | None = None
    turns: tuple[int, ...] = ()
    """What stands in for `conversation` where arms need one: a hash of the prompt at each of its first turns."""
    protocol: ProtocolName | None = None
    """That of the split pool for which its body was prepared."""
    obstacle: str | None = None
    """What it has that keeps it from being split."""
    leg: Leg | None = None
    """Set if a front has split it, or has chosen not to."""
    is_errand: bool = False
    """An engine's HTTP server answers it without the model, so it needs no room on a rank."""
    gateway: Gateway | None = None


class Address(Struct, frozen=True, cache_hash=True, gc=False):
    """How to reach an endpoint."""

    url: str
    api_key: str | None
    tls: EndpointTls | None
    is_sidecar: bool
    peer_token: str | None
    """Set for a sidecar that honours our choice."""
    destination: HostPort | None = None


class RankLease(Struct, gc=False):
    """Leave to send a request to one rank."""

    rank_id: str
    address: Address
    pin: int | None
    """The number by which the endpoint knows the rank, if it has several or is a sidecar."""
    remote_id: str | None
    """The id by which a sidecar's table names the rank."""
    matched_tokens: int
    ticket: int
    held_s: float
    max_hold_s: float
    """What is left of the policy's `max_hold`."""
    leg: Leg | None = None
    """None unless the pool is split."""


class Pairing(Struct, gc=False):
    """How the decode leg finds what the prefill leg has computed."""

    protocol: ProtocolName
    host: str
    """With `port`, of the prefill rank's bootstrap server."""
    port: int
    rank: int
    """The prefill rank, by its engine's numbering."""
    ranks: int
    lease_s: float | None = None
    """For how long after its reply that rank keeps the blocks."""
    auth_key: str | None = None


class Placement(Struct, gc=False):
    """Where one attempt goes. No lease means no retry.

    With `pairing`, the first lease is for the prefill leg. The decode leg has the second, or gets one later.
    """

    leases: list[RankLease]
    fallback: str | None
    pairing: Pairing | None = None
    unpaired: str | None = None
    """Why it runs on one rank of a split pool."""
    errand_pool: str | None = None
    """Where an errand goes. Its lease charges nothing."""
