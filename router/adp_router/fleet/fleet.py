"""The ranks of one pool, and what is known of them. Plain state with no I/O."""

from collections.abc import Callable, Mapping
from math import gcd

import numpy as np

from adp_policies import BoolArray, FloatArray, IntArray
from adp_router.cache.keys import Scope
from adp_router.cache.mirror import Mirror
from adp_router.cache.table import NO_LANE, BlockTable
from adp_router.config.schema import EndpointConfig, PoolConfig
from adp_router.fleet.ranks import GONE, LOAD_NAMES, MIN_GRAIN, Endpoint, Rank
from adp_router.fleet.reusing import Reuse
from adp_router.reuse.stores import Stores

_MAX_ADAPTERS = 4096


class Fleet:
    """Keeps the facts about ranks also as arrays, one entry for each rank. Call `refresh` after changing any."""

    def __init__(self, config: PoolConfig, table: BlockTable) -> None:
        self.config = config
        self.name = config.name
        self.table = table
        self.stores = Stores()
        """The router puts its own here."""
        self.reuse: Reuse | None = None
        self.endpoints = [self.new_endpoint(entry) for entry in config.endpoints if entry.discover is None]
        self.trusts_reports = True
        """False while the audit finds mirrors and probes wrong."""
        self.watchers: list[Callable[[], None]] = []
        """Called after each refresh."""
        self.ranks: list[Rank] = []
        self.layout = 0
        """Goes up whenever ranks come or go, which makes older arrays meaningless."""
        self.grain = MIN_GRAIN
        """The block size of what is learned and pending."""
        self._lay_out()

    def new_endpoint(self, config: EndpointConfig) -> Endpoint:
        """One for `set_endpoints`."""
        endpoint = Endpoint(config, first_rank=config.first_rank or 0)
        self._set_rank_count(endpoint, config.ranks or 1)
        return endpoint

    def set_endpoints(self, endpoints: list[Endpoint]) -> None:
        """Those that leave lose their ranks."""
        if endpoints == self.endpoints:
            self.refresh()
            return
        for endpoint in set(self.endpoints).difference(endpoints):
            endpoint.healthy = False
            self._set_rank_count(endpoint, 0)
        self.endpoints = endpoints
        self._lay_out()

    def resize(self, endpoint: Endpoint, count: int) -> None:
        if endpoint.ranks and count != len(endpoint.ranks):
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

    def add_adapters(self, endpoint: Endpoint, adapters: Mapping[str, str]) -> None:
        """A name is never withdrawn: an engine goes on caching an adapter's blocks apart after unloading it."""
        added = {name: base for name, base in adapters.items() if not endpoint.adapters.get(name)}
        if added.items() - endpoint.adapters.items():
            endpoint.adapters = dict(list((endpoint.adapters | added).items())[-_MAX_ADAPTERS:])
            self.refresh()

    def forget_learned(self, rank: Rank) -> None:
        self.table.clear(rank.learned_lane)

    def key_model(self, scope: Scope) -> str:
        return scope.model if self.fixed_model is None else self.fixed_model

    def refresh(self) -> None:
        down = {endpoint.replica for endpoint in self.endpoints if not endpoint.healthy}
        ejected = {endpoint.replica for endpoint in self.endpoints if endpoint.is_ejected}
        up = self._mask(lambda rank: not (rank.endpoint.replica in down or rank.reported_down or rank.is_drained))
        in_good_standing = up & self._mask(lambda rank: rank.endpoint.replica not in ejected)
        self.available: BoolArray = in_good_standing if in_good_standing.any() else up
        self.is_ready = bool(self.available.any())
        self.common_block_size = gcd(*(rank.block_size or MIN_GRAIN for rank in self.ranks))
        self.grain = max(self.common_block_size, MIN_GRAIN)
        self.mirror_lanes: dict[int, IntArray] = {}
        for rank in self.ranks:
            if rank.mirror is not None and rank.mirror.block_size:
                lanes = self.mirror_lanes.setdefault(rank.mirror.block_size, np.full(len(self.ranks), NO_LANE))
                lanes[rank.index] = rank.mirror.lane
            self.limit_learned(rank)
        guessed = [rank.is_guessed or not self.trusts_reports for rank in self.ranks]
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
        for watcher in self.watchers:
            watcher()

    def limit_learned(self, rank: Rank) -> None:
        tokens = rank.capacity_tokens
        self.table.limit(rank.learned_lane, tokens and tokens // self.grain)

    def _mask(self, holds: Callable[[Rank], bool]) -> BoolArray:
        return np.fromiter(map(holds, self.ranks), np.bool_, len(self.ranks))

    def _set_rank_count(self, endpoint: Endpoint, count: int) -> None:
        for rank in endpoint.ranks[count:]:
            rank.index = GONE
            self.detach_mirror(rank)
            self.table.close_lane(rank.learned_lane)
            self.table.close_lane(rank.pending_lane)
        endpoint.ranks = endpoint.ranks[:count] + [
            Rank(f"{endpoint.name}/{number}", endpoint, number, self.table.open_lane(), self.table.open_lane())
            for number in range(len(endpoint.ranks), count)
        ]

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
        self.kv_usage: FloatArray = np.zeros(len(self.ranks))
        self.learned_lanes: IntArray = np.array([rank.learned_lane for rank in self.ranks], np.int64)
        self.pending_lanes: IntArray = np.array([rank.pending_lane for rank in self.ranks], np.int64)
        self.refresh()
