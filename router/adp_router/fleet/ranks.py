"""One endpoint, and one rank."""

from dataclasses import dataclass, field
from ssl import SSLContext

from adp_router.cache.mirror import Mirror
from adp_router.config.schema import EndpointConfig

LOAD_NAMES = ("active_requests", "active_tokens", "queued_prefill_tokens", "context_tokens")
REQUESTS, TOKENS, QUEUED, CONTEXT = range(len(LOAD_NAMES))
MIN_GRAIN = 16
GONE = -1


@dataclass(eq=False)
class Endpoint:
    """One URL, with one or more ranks behind it."""

    config: EndpointConfig
    incarnation: str = ""
    """Tells a discovered endpoint from an earlier one of the same name and address."""
    ssl: SSLContext | None = None
    """For its https URLs, if the system's certificates will not do."""
    healthy: bool = False
    """By its health checks."""
    is_frozen: bool = False
    """It is down, and its checks get no answer at all."""
    is_ejected: bool = False
    """It is set aside for failing requests."""
    joins_late: bool = False
    """It was not there, or not up, when the router started."""
    ranks: list["Rank"] = field(default_factory=list)
    first_rank: int = 0
    """The engine's own number for this endpoint's rank 0."""
    version: str | None = None
    block_size: int | None = None
    capacity_tokens: int | None = None
    adapters: dict[str, str] = field(default_factory=dict)
    """The adapters that it has shown, each with its base model."""
    pins_responses: bool | None = None
    """Whether it obeys a pin on /v1/responses, if that is known."""
    probe_reports_load: bool = False
    load_read_s: float | None = None
    """When the load that is in use was scraped, by the monotonic clock."""
    offered_token: str | None = None
    """The peer token that a sidecar gives out, which it does only if it has none configured."""

    @property
    def peer_token(self) -> str | None:
        """What makes a sidecar honour our choice. None for an engine."""
        return (self.offered_token or self.config.cache.token) if self.config.engine == "adp-router" else None

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def replica(self) -> str:
        return self.config.replica or self.config.name


@dataclass(eq=False, slots=True)
class Rank:
    id: str
    endpoint: Endpoint
    number: int
    """Counts from 0 within the endpoint."""
    learned_lane: int
    pending_lane: int
    index: int = GONE
    """Its place in the fleet's arrays."""
    mirror: Mirror | None = None
    learned_capacity_tokens: int | None = None
    reported_down: bool = False
    is_drained: bool = False

    @property
    def source(self) -> str:
        if self.mirror is not None:
            return "events"
        return "probe" if self.endpoint.config.source == "probe" else "learned"

    @property
    def block_size(self) -> int | None:
        return (self.mirror and self.mirror.block_size) or self.endpoint.block_size

    @property
    def capacity_tokens(self) -> int | None:
        endpoint = self.endpoint
        return endpoint.config.cache.capacity_tokens or endpoint.capacity_tokens or self.learned_capacity_tokens

    @property
    def is_guessed(self) -> bool:
        """Whether what was sent there has to stand in for a report of its cache."""
        return self.mirror.partial if self.mirror is not None else self.endpoint.config.source != "probe"
