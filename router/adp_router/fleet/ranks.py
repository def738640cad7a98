"""One endpoint, one server and one rank."""

from dataclasses import dataclass, field
from math import inf
from ssl import SSLContext

from adp_router.cache.mirror import Mirror
from adp_router.config.releases import omits_zero
from adp_router.config.schema import EndpointConfig
from adp_router.config.transfer import ProtocolName, Role
from adp_router.config.values import HostPort
from adp_router.fleet.health import STALLED, Health, Outage
from adp_router.fleet.lockstep import Basis
from adp_router.messages.results import Usage
from adp_router.messages.table import RankTable

MIN_MATCH_BLOCK_SIZE = 16
GONE = -1


@dataclass(eq=False)
class Server:
    """One engine's HTTP server: an endpoint itself, or one of those behind a sidecar."""

    name: str
    engine: str
    version: str | None = None
    adapters: dict[str, bool] = field(default_factory=dict)
    """Whether each that it has ever listed is loaded now."""
    counting_routes: set[str] = field(default_factory=set)
    """Those on which it has reported cached tokens."""
    role: Role | None = None
    """This and the rest are as the engine or its sidecar tells them."""
    protocol: ProtocolName | None = None
    bootstrap_host: str | None = None
    bootstrap_port: int | None = None
    rank_count: int | None = None

    def completed(self, usage: Usage, route: str) -> Usage:
        """Some engines leave out the count of cached tokens when it is 0."""
        if usage.cached_tokens is not None:
            self.counting_routes.add(route)
        elif usage.prompt_tokens is not None and self.counting_routes:
            is_zero = route in self.counting_routes or omits_zero(self.engine, self.version, route)
            return usage._replace(cached_tokens=0) if is_zero else usage
        return usage


@dataclass(eq=False)
class Endpoint:
    """One URL, with one or more ranks behind it."""

    config: EndpointConfig
    server: Server
    """That of its ranks, unless a table names others."""
    incarnation: str = ""
    """Tells a discovered endpoint from an earlier one of the same name and address."""
    ssl: SSLContext | None = None
    """For its https URLs, if the system's certificates will not do."""
    outage: Outage | None = Outage.STARTING
    """By its health checks."""
    ranks: list["Rank"] = field(default_factory=list)
    first_rank: int = 0
    """The engine's own number for this endpoint's rank 0."""
    block_size: int | None = None
    capacity_tokens: int | None = None
    adapters: dict[str, str] = field(default_factory=dict)
    """The adapters that it has shown, each with its base model."""
    lockstep_signs: dict[Basis, bool] = field(default_factory=dict)
    """What each source has said on whether its replica's ranks step together."""
    probe_reports_load: bool = False
    load_read_s: float | None = None
    """When the load that is in use was scraped, by the monotonic clock."""
    offered_token: str | None = None
    """The peer token that a sidecar gives out, which it does only if it has none configured."""
    table: RankTable | None = None
    """The last that a sidecar gave. One of the first release gives none."""
    destination: HostPort | None = None
    """Its `ip:port`, where the router is a gateway's endpoint picker."""

    def __post_init__(self) -> None:
        """These are part of its identity, so they outlast a change of its `config`."""
        self.is_sidecar = self.config.engine == "adp-router"
        self.is_probed = self.config.source == "probe"

    @property
    def healthy(self) -> bool:
        return self.outage is None

    @property
    def has_table(self) -> bool:
        """If so, the table alone says how many ranks it has and which are down."""
        return self.table is not None and self.table.servers is not None

    @property
    def peer_token(self) -> str | None:
        """What makes a sidecar honour our choice. None for an engine."""
        return (self.offered_token or self.config.cache.token) if self.is_sidecar else None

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
    server: Server
    health: Health
    index: int = GONE
    """Its place in the fleet's arrays."""
    mirror: Mirror | None = None
    learned_capacity_tokens: int | None = None
    placed_s: float = -inf
    """When it was last given a request."""
    remote_id: str | None = None
    """Its id in its sidecar's table."""
    remote_number: int | None = None
    """The number by which the engine behind that sidecar knows it."""
    report: Outage | None = None
    """What its sidecar or probe says."""
    outage: Outage | None = Outage.STARTING
    """By that and by the checks of its replica's endpoints, also while it is drained."""

    @property
    def is_stalled(self) -> bool:
        return self.outage in STALLED or self.endpoint.outage in STALLED

    @property
    def role(self) -> Role:
        return self.endpoint.config.role or self.server.role or "both"

    @property
    def engine_number(self) -> int:
        return self.endpoint.first_rank + self.number if self.remote_number is None else self.remote_number

    @property
    def source(self) -> str:
        if self.mirror is not None:
            return "events"
        return "probe" if self.endpoint.is_probed else "learned"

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
        return self.mirror.partial if self.mirror is not None else not self.endpoint.is_probed
