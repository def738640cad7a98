"""The configuration, its pools and their endpoints. docs/reference/configuration.md gives every key."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from adp_policies.settings import Location, Settings, invalid, suggest
from adp_policies.spec import PolicySpec
from adp_router.config.arms import MAX_ARMS, ArmConfig, TimeSlicesConfig, check_arms, refuse_empty_policy
from adp_router.config.discovery import DiscoverConfig
from adp_router.config.reuse import ChunksConfig, LayersConfig, LmcacheConfig, StatesConfig, TiersConfig
from adp_router.config.salts import SALTED_SINCE, UNSALTED_ENGINES
from adp_router.config.sections import (
    AdminConfig,
    ExtprocConfig,
    HealthConfig,
    LimitsConfig,
    LogConfig,
    RecordConfig,
    RetryConfig,
    SnapshotsConfig,
    StateConfig,
    TimeoutsConfig,
)
from adp_router.config.tenants import TenantsConfig
from adp_router.config.tls import EndpointTls, ListenerTls
from adp_router.config.transfer import PROTOCOLS, Role, TransferConfig, transfer_problems
from adp_router.config.values import (
    Host,
    HostPort,
    Listen,
    Name,
    Route,
    Secret,
    Text,
    Timeout,
    Url,
    ZmqAddress,
    empty_as_meant,
    refuse_repeats,
)

MAX_RANKS = 1024
PICKER_CANNOT_PAIR = (
    "a gateway sends each request once, so extproc cannot run a prefill leg and a decode leg; "
    "move the roles and transfer into a sidecar, and list that here with engine: adp-router"
)
Dialect = Literal["vllm", "sglang", "trtllm", "llamacpp", "openai"]
EngineName = Literal[Dialect, "adp-router"]
_ZMQ = ("vllm", "sglang")
_SOURCE_OF_KEY = {"url": "probe", "token": "probe", "address": "events", "replay": "events", "bind": "events"}


class CacheConfig(Settings):
    source: Literal["probe", "events", "learned"] | None = None
    url: Url | None = None
    token: Secret | None = Field(None, repr=False)
    address: ZmqAddress | None = None
    replay: ZmqAddress | None = None
    bind: bool = False
    nodes: tuple[Host, ...] = Field((), max_length=MAX_RANKS)
    eagle: bool = False
    capacity_tokens: int | None = Field(None, ge=1)
    offload_block_size: int | None = Field(None, ge=1, le=2**24)
    states: StatesConfig | None = None


class EndpointConfig(Settings):
    url: Url
    name: Name = ""
    engine: EngineName = "vllm"
    ranks: int | None = Field(None, ge=1, le=MAX_RANKS)
    replica: Name | None = None
    first_rank: int | None = Field(None, ge=0, le=MAX_RANKS)
    lockstep: bool | None = None
    role: Role | None = None
    bootstrap_host: Host | None = None
    bootstrap_port: int | None = Field(None, ge=1, le=65535)
    blend: bool = False
    api_key: Secret | None = Field(None, repr=False)
    tls: EndpointTls | None = None
    cache: CacheConfig = CacheConfig()
    discover: DiscoverConfig | None = None

    @property
    def is_named(self) -> bool:
        """Whether it has another name than its URL gives it."""
        return self.name != _name_of(self.url)

    @property
    def source(self) -> str:
        """The source to start with. Where none is named, events replace `learned` if the engine announces them."""
        if self.cache.source is not None:
            return self.cache.source
        if self.cache.address is not None:
            return "events"
        return "probe" if self.engine == "adp-router" or self.cache.url is not None else "learned"

    @property
    def probe_url(self) -> str:
        """Where the probe is. A sidecar's admin listener is by default one port above its public one."""
        if self.cache.url is not None or self.engine != "adp-router":
            return self.cache.url or self.url
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{HostPort(parts.hostname or '', (parts.port or 0) + 1)}"

    @property
    def has_probe_url(self) -> bool:
        has_port = urlsplit(self.url).port is not None or bool(self.discover and self.discover.inference_pool)
        return self.engine != "adp-router" or self.cache.url is not None or has_port

    @property
    def probe_token(self) -> str | None:
        """A probe on the engine's own port is behind the engine's key."""
        return self.cache.token or (self.api_key if self.probe_url == self.url else None)

    @property
    def tls_in_use(self) -> EndpointTls | None:
        """None unless one of its URLs is https. What is discovered proves itself by the name in the URL as written."""
        tls = self.tls or (EndpointTls() if "https" in (self.url[:5], self.probe_url[:5]) else None)
        if tls is None or self.discover is None or tls.server_name is not None:
            return tls
        return tls.model_copy(update={"server_name": urlsplit(self.url).hostname})

    @property
    def has_role(self) -> bool:
        """Whether the file or a label may make it a prefill or a decode endpoint."""
        return self.role not in (None, "both") or bool(self.discover and self.discover.role_label)

    @property
    def can_be_pinned(self) -> bool:
        return self.engine not in ("trtllm", "llamacpp")

    @model_validator(mode="before")
    @classmethod
    def _name_after_url(cls, data: Any) -> Any:
        if isinstance(data, str):
            data = {"url": data}
        if not isinstance(data, dict) or "name" in data:
            return data
        try:
            return {**data, "name": _name_of(str(data.get("url")))}
        except ValueError:
            return data  # the URL's own check reports it

    _take_empty_as_meant = field_validator("discover", mode="before")(empty_as_meant)

    @model_validator(mode="after")
    def _check_template(self) -> Self:
        if self.discover is None:
            return self
        if self.cache.bind:
            fix = "let each engine bind, and remove this key"
            raise invalid((("cache", "bind"), f"the endpoints that are found cannot all send to one address; {fix}"))
        host = urlsplit(self.url).hostname
        for key in ("url", "address", "replay"):
            if (address := getattr(self.cache, key)) and urlsplit(address).hostname != host:
                raise invalid((("cache", key), f"each endpoint's address takes this host's place; write {host} here"))
        if self.discover.replica_label and self.replica:
            raise invalid((("replica",), "discover.replica_label names the replicas; remove one of the two"))
        if self.bootstrap_host:
            raise invalid((("bootstrap_host",), "each endpoint that is found has its own address; remove this key"))
        if self.cache.nodes:
            fix = "remove this key, and let discover.leader_only find each replica's own"
            raise invalid((("cache", "nodes"), f"the endpoints that are found cannot all have the same nodes; {fix}"))
        if self.discover.index_label and self.ranks is None and not self.discover.leader_only:
            raise invalid((("discover", "index_label"), "the ranks of each pod are unknown; add the key ranks"))
        return self

    @model_validator(mode="after")
    def _check_cache(self) -> Self:
        for key, source in _SOURCE_OF_KEY.items():
            for_sidecar = key in ("url", "token") and self.engine == "adp-router"
            if getattr(self.cache, key) and source != self.source and not for_sidecar:
                raise invalid((("cache", key), f"this key is for another source; remove it, or set source: {source}"))
        for key in ("states", "offload_block_size", "eagle"):
            if self.source == "probe" and getattr(self.cache, key):
                raise invalid((("cache", key), "a probe reports what is usable by itself; remove this key"))
        if self.source == "events" and self.engine not in ("vllm", "sglang", "trtllm"):
            raise invalid((("cache",), f"{self.engine} publishes no KV events; remove this section"))
        if self.engine == "trtllm" and self.cache.address:
            raise invalid((("cache", "address"), "the events of trtllm are read over HTTP; write {source: events}"))
        if self.cache.nodes and (self.source == "probe" or self.cache.source == "learned" or self.engine not in _ZMQ):
            raise invalid((("cache", "nodes"), "only the KV events of vllm and sglang need the nodes; remove this key"))
        if self.cache.nodes and self.cache.bind:
            raise invalid(
                (("cache", "nodes"), "with bind, the ranks of every node come to the router; remove this key")
            )
        if (self.cache.replay or self.cache.bind) and self.cache.address is None:
            raise invalid((("cache",), "the events' address is missing; add one like address: tcp://127.0.0.1:5557"))
        if self.cache.replay and "*" in self.cache.replay:
            raise invalid((("cache", "replay"), "cannot connect to *; give the engine's host"))
        if self.cache.address and "*" in self.cache.address and not self.cache.bind:
            raise invalid((("cache", "address"), "cannot connect to *; give the engine's host, or set bind: true"))
        if self.source == "probe" and not self.has_probe_url:
            raise invalid((("cache",), "the sidecar's admin listener is unknown; add cache: {url: ...}"))
        if self.tls is not None and "https" not in (self.url[:5], self.probe_url[:5]):
            raise invalid((("tls",), "the URL is not https, so this would have no effect; change the URL"))
        if (self.ranks or 1) > 1 and not self.can_be_pinned:
            raise invalid((("ranks",), f"{self.engine} cannot be pinned to a rank over HTTP; remove this key"))
        return self


_NO_BRACKETS = str.maketrans("", "", "[]@")


def _name_of(url: str) -> str:
    return urlsplit(url.strip()).netloc.translate(_NO_BRACKETS) or "-"


class PoolConfig(Settings):
    endpoints: tuple[EndpointConfig, ...] = ()
    model: Text | None = None
    aliases: tuple[Text, ...] = ()
    adapters: tuple[Text, ...] = ()
    tokenizer: Text | None = None
    chat_template: Text | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    policy: PolicySpec = Field(default_factory=lambda: PolicySpec.model_validate("default"))
    arms: tuple[ArmConfig, ...] = Field((), max_length=MAX_ARMS)
    time_slices: TimeSlicesConfig | None = None
    shadow: PolicySpec | None = None
    transfer: TransferConfig | None = None
    probe_timeout: Timeout = 0.025
    max_probes: int = Field(32, ge=7)
    request_usage: bool = False
    dialect_name: Dialect | None = Field(None, alias="dialect")
    tiers: TiersConfig = TiersConfig()
    layers: LayersConfig | None = None
    lmcache_model: Text | None = None

    @property
    def name(self) -> str:
        return self.model or "*"

    @property
    def needs_tokens(self) -> bool:
        """Whether it matches more than the keys of a prompt's blocks can show."""
        return self.layers is not None or any(endpoint.blend for endpoint in self.endpoints)

    @property
    def declares_reuse(self) -> bool:
        return self.needs_tokens or any(endpoint.cache.states is not None for endpoint in self.endpoints)

    @property
    def declares_split(self) -> bool:
        return self.transfer is not None or any(endpoint.has_role for endpoint in self.endpoints)

    @property
    def dialect(self) -> Dialect:
        """Whose way of reading a request the pool follows. A sidecar does not say, so the protocol's stands in."""
        engines = (endpoint.engine for endpoint in self.endpoints if endpoint.engine != "adp-router")
        protocol = PROTOCOLS[(self.transfer and self.transfer.protocol) or "nixl"]
        return self.dialect_name or next(engines, protocol.engine)

    def role_problems(self) -> Iterator[tuple[Location, str]]:
        if self.declares_split:
            members = [(("endpoints", at, "role"), one.engine) for at, one in enumerate(self.endpoints) if one.has_role]
            yield from transfer_problems(self.transfer or TransferConfig(), self.dialect, members)

    @field_validator("model")
    @classmethod
    def _take_star_for_any(cls, model: str | None) -> str | None:
        return None if model == "*" else model

    _take_empty_as_meant = field_validator("transfer", mode="before")(empty_as_meant)

    _check_policies = field_validator("policy", "shadow", mode="before")(refuse_empty_policy)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = ((("endpoints", at, "name"), endpoint.name) for at, endpoint in enumerate(self.endpoints))
        refuse_repeats(names, "another endpoint of this pool has the same name; give each its own name")
        if self.chat_template and not self.tokenizer:
            raise invalid((("chat_template",), "a template needs a tokenizer; add the pool's tokenizer"))
        if self.aliases and self.model is None:
            raise invalid((("aliases",), "an alias stands for the model that the engines serve; add the pool's model"))
        if "*" in self.aliases:
            raise invalid((("aliases", self.aliases.index("*")), "an alias is one name; list each that clients use"))
        check_arms(self.arms, self.time_slices, self.endpoints)
        for problem in self.role_problems():
            raise invalid(problem)
        return self


class Config(Settings):
    pools: tuple[PoolConfig, ...] = Field(min_length=1)
    listen: Listen = HostPort("127.0.0.1", 8080)
    tls: ListenerTls | None = None
    admin: AdminConfig = AdminConfig()
    extproc: ExtprocConfig | None = None
    lmcache: LmcacheConfig | None = None
    chunks: ChunksConfig = ChunksConfig()
    tenants: TenantsConfig | None = None
    workers: int = Field(1, ge=1, le=128)
    trust_client_pins: bool = False
    forward_routes: tuple[Route, ...] = ()
    timeouts: TimeoutsConfig = TimeoutsConfig()
    health: HealthConfig = HealthConfig()
    retry: RetryConfig = RetryConfig()
    limits: LimitsConfig = LimitsConfig()
    snapshots: SnapshotsConfig | None = None
    state: StateConfig | None = None
    record: RecordConfig | None = None
    log: LogConfig = LogConfig()

    _take_empty_as_meant = field_validator("tenants", "tls", "state", "extproc", mode="before")(empty_as_meant)

    @model_validator(mode="after")
    def _check_isolation(self) -> Self:
        if self.tenants is None:
            return self
        if self.trust_client_pins:
            raise invalid((("trust_client_pins",), "tenants may not choose their ranks; remove this key"))
        for at, tenant in enumerate(self.tenants.keys):
            if set(tenant.api_key) & set(self.admin.tokens.of_peers):
                problem = "this is also a peer or admin token, with which the tenant could pass for any other"
                raise invalid((("tenants", "keys", at, "api_key"), f"{problem}; give it a key of its own"))
        names = (*UNSALTED_ENGINES | SALTED_SINCE, *self.forward_routes)
        for at, name in enumerate(self.tenants.allow_unsalted):
            if name not in names:
                problem = "this is neither an engine that ignores salts nor a forwarded route"
                raise invalid((("tenants", "allow_unsalted", at), f"{problem}; {suggest(name, names)}"))
        for at, route in enumerate(self.forward_routes):
            if route not in self.tenants.allow_unsalted:
                fix = f"remove it, or accept that by adding {route} to tenants.allow_unsalted"
                raise invalid((("forward_routes", at), f"the router cannot keep tenants apart on this route; {fix}"))
        return self

    @model_validator(mode="after")
    def _check_listeners(self) -> Self:
        listeners: list[tuple[Location, HostPort]] = [
            (("admin", "listen"), self.admin.listen),
            (("listen",), self.listen),
        ]
        for key, section in (("lmcache", self.lmcache), ("extproc", self.extproc)):
            listeners += [] if section is None else [((key, "listen"), section.listen)]
        for (other, earlier), (location, address) in combinations(listeners, 2):
            hosts = {earlier.host, address.host}
            # A file of 0.1.0 may give lmcache the port of a listener on all addresses, and must stay valid.
            overlaps = location[0] != "lmcache" and hosts & {"0.0.0.0", "::"}
            if 0 < address.port == earlier.port and (len(hosts) == 1 or overlaps):
                whose = "the admin listener" if other[0] == "admin" else "another listener"
                raise invalid((location, f"{whose} has the same address; give each its own port"))
        return self

    @model_validator(mode="after")
    def _check_picker(self) -> Self:
        for at, pool in enumerate(self.pools if self.extproc else ()):
            if pool.declares_split:
                raise invalid((("pools", at), PICKER_CANNOT_PAIR))
        return self

    @model_validator(mode="after")
    def _check_pools(self) -> Self:
        if self.limits.body > self.limits.buffered_bodies:
            problem = "this must hold one body of the largest size"
            raise invalid((("limits", "buffered_bodies"), f"{problem}; raise it, or lower limits.body"))
        names: list[tuple[Location, str | None]] = []
        for at, pool in enumerate(self.pools):
            names.append((("pools", at, "model"), pool.model))
            for key, others in (("aliases", pool.aliases), ("adapters", pool.adapters)):
                names += [(("pools", at, key, number), name) for number, name in enumerate(others)]
        refuse_repeats(
            names, "an earlier pool, alias or adapter answers to the same model; give each pool its own model"
        )
        return self
