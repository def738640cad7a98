"""The ranks of one pool, and what is known of them. Plain state with no I/O."""

from collections.abc import Callable, Mapping
from math import gcd
from typing import TypeVar

import numpy as np

from adp_policies import BoolArray, FloatArray, IntArray
from adp_policies.loads import LOAD_NAMES
from adp_router.cache.kernels import Keys
from adp_router.cache.keys import Prompt, Scope
from adp_router.cache.mirror import MatchRule, Mirror
from adp_router.cache.table import NO_LANE, BlockTable
from adp_router.config.schema import MAX_RANKS, EndpointConfig, PoolConfig
from adp_router.fleet.arms import lay_out_arms
from adp_router.fleet.drains import Drains, covers
from adp_router.fleet.health import STALLED, Event, Health, Outage, State
from adp_router.fleet.lockstep import conclude
from adp_router.fleet.ranks import GONE, MIN_MATCH_BLOCK_SIZE, Endpoint, Rank, Server
from adp_router.fleet.reusing import Reuse
from adp_router.fleet.roles import Split, entries_of, lay_out_split
from adp_router.reuse.stores import Stores

_Value = TypeVar("_Value")

_MAX_ADAPTERS = 4096
_NEVER_COLD = (Outage.STARTING, Outage.DRAINED, Outage.PAUSED)  # a rank that comes up from these needs no slow start
_RESTING = (Outage.PAUSED, Outage.ASLEEP)


class Fleet:
    """Keeps the facts about ranks also as arrays, one entry for each rank. Call `refresh` after changing any."""

    def __init__(self, config: PoolConfig, table: BlockTable, clock: Callable[[], float] = lambda: 0.0) -> None:
        self.config = config
        self.clock = clock
        self.slow_start_s = 0.0
        self.name = config.name
        self.table = table
        self.stores = Stores()
        """Empty, until the router replaces it with those that all its pools share."""
        self.reuse: Reuse | None = None
        self.split: Split | None = None
        self.may_pair = True
        """Not as a gateway's endpoint picker. Then `entries` takes the place of `split`."""
        self.entries: frozenset[Rank] | None = None
        self.drains: Drains = {}
        self.is_paused = False
        self.is_settling = False
        """Its pause waits for the running requests, of which a split one has yet to be given its decode rank."""
        self.endpoints = [self.new_endpoint(entry) for entry in config.endpoints if entry.discover is None]
        self.watchers: list[Callable[[], None]] = []
        """Called after each refresh."""
        self.ranks: list[Rank] = []
        self.layout = 0
        """Goes up whenever ranks come or go, which makes older arrays meaningless."""
        self.match_block_size = MIN_MATCH_BLOCK_SIZE
        """The block size of what is learned and pending."""
        self._lay_out()

    def new_endpoint(self, config: EndpointConfig) -> Endpoint:
        """One for `set_endpoints`."""
        endpoint = Endpoint(config, Server(config.name, config.engine), first_rank=config.first_rank or 0)
        self._set_rank_count(endpoint, config.ranks or 1)
        return endpoint

    def set_endpoints(self, endpoints: list[Endpoint]) -> None:
        """Those that leave lose their ranks."""
        if endpoints == self.endpoints:
            self.refresh()
            return
        for endpoint in set(self.endpoints).difference(endpoints):
            endpoint.outage = Outage.REMOVED
            self._set_rank_count(endpoint, 0)
        self.endpoints = endpoints
        self._lay_out()

    def resize(self, endpoint: Endpoint, count: int, kept: int = MAX_RANKS) -> None:
        """The ranks after the first `kept` are replaced by new ones."""
        if endpoint.ranks and (count != len(endpoint.ranks) or kept < count):
            self._set_rank_count(endpoint, min(kept, len(endpoint.ranks)))
            self._set_rank_count(endpoint, count)
            self._lay_out()

    def attach_mirror(self, rank: Rank) -> Mirror:
        if rank.mirror is None:
            rank.mirror = Mirror(self.table, self.config.model or "")
        return rank.mirror

    def detach_mirror(self, rank: Rank) -> None:
        if rank.mirror is not None:
            if self.reuse is not None:
                self.reuse.lose_events(rank)
            self.table.close_lane(rank.mirror.lane)
            rank.mirror = None

    def start_reuse(self) -> Reuse:
        if self.reuse is None:
            self.reuse = Reuse(self)
        return self.reuse

    def add_adapters(self, endpoint: Endpoint, adapters: Mapping[str, str], *, are_all: bool = False) -> None:
        """One that is unloaded stays known, since an engine goes on caching its blocks apart."""
        server = endpoint.server
        earlier = dict.fromkeys(server.adapters, False) if are_all else server.adapters
        loaded = _latest(earlier | dict.fromkeys(adapters, True))
        added = {name: base for name, base in adapters.items() if not endpoint.adapters.get(name)}
        if loaded != server.adapters or added.items() - endpoint.adapters.items():
            server.adapters, endpoint.adapters = loaded, _latest(endpoint.adapters | added)
            self.refresh()

    def set_service(self, drains: Drains, *, is_paused: bool) -> None:
        if (drains, is_paused) != (self.drains, self.is_paused):
            self.drains, self.is_paused = drains, is_paused
            self.refresh_health()

    def forget_learned(self, rank: Rank) -> None:
        self.table.clear(rank.learned_lane)

    def key_model(self, scope: Scope) -> str:
        return scope.model if self.fixed_model is None else self.fixed_model

    def keys_of(self, prompt: Prompt) -> Keys:
        """Those under which it is learned and pending."""
        return prompt.keys(self.match_block_size, self.key_model(prompt.scope))

    def refresh(self) -> None:
        self.arms = lay_out_arms(self.config, self.ranks)
        if self.may_pair:
            self.split = lay_out_split(self.config, self.ranks, self.split)
        else:
            self.entries = entries_of(self.ranks)
        self.servers = {rank.server: rank.endpoint for rank in self.ranks}
        self.replicas: dict[str, list[Endpoint]] = {}
        for endpoint in self.endpoints:
            self.replicas.setdefault(endpoint.replica, []).append(endpoint)
        self.lockstep = {
            replica: conclude(
                ((one.config.lockstep, one.lockstep_signs) for one in endpoints),
                sum(len(one.ranks) for one in endpoints),
            )
            for replica, endpoints in self.replicas.items()
        }
        self.common_block_size = gcd(*(rank.block_size or MIN_MATCH_BLOCK_SIZE for rank in self.ranks))
        self.match_block_size = max(self.common_block_size, MIN_MATCH_BLOCK_SIZE)
        self.mirror_lanes: dict[MatchRule, IntArray] = {}
        for rank in self.ranks:
            if rank.mirror is not None and (rule := rank.mirror.rule):
                lanes = self.mirror_lanes.setdefault(rule, np.full(len(self.ranks), NO_LANE))
                lanes[rank.index] = rank.mirror.lane
            self.limit_learned(rank)
        guessed = [rank.is_guessed for rank in self.ranks]
        self.guessed_lanes: IntArray | None = np.where(guessed, self.learned_lanes, NO_LANE) if any(guessed) else None
        has_mirrors = any(rank.mirror is not None for rank in self.ranks)
        self.fixed_model = self.config.model or ("" if has_mirrors else None)
        """The name under which blocks are keyed. Events name no model; without them, each model has its own keys."""
        self.adapters = {name: base for endpoint in self.endpoints for name, base in endpoint.adapters.items()}
        self.adapters |= {name: self.adapters.get(name, "") for name in self.config.adapters}
        if self.reuse is not None or self.config.declares_reuse:
            reuse = self.start_reuse()
            reuse.follow_fleet()
            self.reuse = None if reuse.is_idle else reuse
        self.refresh_health()

    def refresh_health(self) -> None:
        """Enough by itself after a change of an outage or a rank's health."""
        self._follow_outages()
        up = self._mask(lambda rank: rank.health.is_up)
        kept = up & self._mask(lambda rank: rank.health.state is not State.EJECTED)
        self.available: BoolArray = kept if kept.any() else up
        sides = () if self.split is None else (self.split.prefills, self.split.decodes)
        for side in sides:
            if not (kept & side).any():
                self.available = self.available | (up & side)
        self.is_ready = bool(self.available.any())
        resting = self._mask(lambda rank: rank.health.reason in _RESTING)
        self.is_resting = self.is_paused or any(
            (resting & side).any() and not (up & side).any() for side in (np.True_, *sides)
        )
        """It is paused, or its engines are, so a request that finds no rank should wait for one."""
        self.restricted = [rank for rank in self.ranks if up[rank.index] and rank.health.state is not State.SERVING]
        """Those that are up, but not in full service."""
        for watcher in self.watchers:
            watcher()

    def limit_learned(self, rank: Rank) -> None:
        tokens = rank.capacity_tokens
        self.table.limit(rank.learned_lane, tokens and tokens // self.match_block_size)

    def _follow_outages(self) -> None:
        """The endpoints of one replica fail together."""
        now_s = self.clock()
        of_replica: dict[str, Outage] = {}
        for endpoint in self.endpoints:
            if endpoint.outage in STALLED:
                of_replica[endpoint.replica] = Outage.SIBLING_FROZEN
            elif endpoint.outage is not None:
                is_new = endpoint.outage in (Outage.STARTING, Outage.ADDED)
                of_replica.setdefault(endpoint.replica, endpoint.outage if is_new else Outage.SIBLING_DOWN)
        for rank in self.ranks:
            outages = rank.endpoint.outage, of_replica.get(rank.endpoint.replica), rank.report
            rank.outage = min(filter(None, outages), key=lambda outage: outage not in STALLED, default=None)
            is_needed = self.is_settling and self.split is not None and rank.role != "prefill"
            if self.is_paused and not is_needed and (rank.outage is None or rank.outage in STALLED):
                rank.outage = Outage.PAUSED  # SGLang's health check does not answer meanwhile
            rank.health.take(Event.DRAIN if covers(self.drains, rank) else Event.RESUME, now_s)
            if rank.outage is Outage.PAUSED:
                rank.health.take(Event.PAUSE, now_s)
            elif rank.outage is not None:
                rank.health.take(Event.LOST, now_s, rank.outage)
            else:
                event = Event.FOUND_AT_START if rank.health.reason in _NEVER_COLD else Event.FOUND
                rank.health.take(event, now_s, for_s=self.slow_start_s)

    def _mask(self, holds: Callable[[Rank], bool]) -> BoolArray:
        return np.fromiter(map(holds, self.ranks), np.bool_, len(self.ranks))

    def _set_rank_count(self, endpoint: Endpoint, count: int) -> None:
        for rank in endpoint.ranks[count:]:
            rank.index = GONE
            self.detach_mirror(rank)
            self.table.close_lane(rank.learned_lane)
            self.table.close_lane(rank.pending_lane)
        endpoint.ranks = endpoint.ranks[:count]
        for number in range(len(endpoint.ranks), count):
            name, lanes = f"{endpoint.name}/{number}", (self.table.open_lane(), self.table.open_lane())
            endpoint.ranks.append(Rank(name, endpoint, number, *lanes, endpoint.server, Health(self.clock())))

    def _lay_out(self) -> None:
        self.layout += 1
        self.ranks = [rank for endpoint in self.endpoints for rank in endpoint.ranks]
        for index, rank in enumerate(self.ranks):
            rank.index = index
        self.ids = [rank.id for rank in self.ranks]
        self.own: IntArray = np.zeros((len(self.ranks), len(LOAD_NAMES)), np.int64)
        """The load of this router's leases."""
        self.foreign: IntArray = np.zeros_like(self.own)
        """The load that ranks last reported beyond that."""
        self.penalty: IntArray | None = None
        """Load that policies see on ranks that have just failed, which would otherwise look idle."""
        self.kv_usage: FloatArray = np.zeros(len(self.ranks))
        self.learned_lanes: IntArray = np.array([rank.learned_lane for rank in self.ranks], np.int64)
        self.pending_lanes: IntArray = np.array([rank.pending_lane for rank in self.ranks], np.int64)
        self.refresh()


def _latest(adapters: dict[str, _Value]) -> dict[str, _Value]:
    return dict(list(adapters.items())[-_MAX_ADAPTERS:])
