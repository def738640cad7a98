"""How many requests each rank should be given, where batch slots or KV memory make others wait in the engine.

`Batch` learns it from streams, and `Plateau` from whole replies. A wrong limit throttles a healthy engine, so it
lasts only for as long as the traffic keeps bearing it out.
"""

from collections import defaultdict
from math import inf

import numpy as np

from adp_policies import BoolArray, FloatArray
from adp_policies.loads import REQUESTS
from adp_router.dispatch.batches import Batch, Start
from adp_router.dispatch.jobs import Lease
from adp_router.dispatch.plateau import Plateau
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.ranks import Endpoint, Rank

_LASTS_REPLIES = 2.0
_LASTS_S = 5.0
_MEAN_OVER = 32
_NEAR = 0.9
_LEAST_UNTRIED = 8


class Slots:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._batches: defaultdict[Rank, Batch] = defaultdict(Batch)
        self._plateaus: defaultdict[Endpoint, Plateau] = defaultdict(Plateau)
        self._limits: FloatArray = np.zeros(0)
        self._limited: set[Rank] = set()
        self._reply_s = 0.0
        self._review_s = inf

    @property
    def has_limits(self) -> bool:
        return bool(self._limited)

    def lay_out(self) -> None:
        ranks = self._fleet.ranks
        self._batches = defaultdict(Batch, {rank: self._batches[rank] for rank in ranks})
        self._plateaus = defaultdict(Plateau, {rank.endpoint: self._plateaus[rank.endpoint] for rank in ranks})
        self._limits, self._limited = np.full(len(ranks), inf), set()
        self._publish(ranks)

    def limit(self, rank: Rank, now_s: float) -> float:
        self._expire(now_s)
        return self._limits.item(rank.index)

    def room(self, ranks: BoolArray, prefilling: FloatArray, now_s: float) -> tuple[float, float]:
        """How many more requests these ranks should be given, and how soon a limit may lapse."""
        self._expire(now_s)
        limits, own = self._limits[ranks], self._fleet.own[ranks, REQUESTS]
        is_known = limits < inf
        if not is_known.any():
            return inf, inf
        # However much others send, half of a rank's places are this router's.
        free = np.maximum(limits - own - self._fleet.foreign[ranks, REQUESTS], np.ceil(limits / 2) - own)
        # One with no limit, such as a new one, is given no more than it starts on, or the queue would pour into it.
        untried = max(limits[is_known].max(), _LEAST_UNTRIED) - prefilling[ranks]
        return float(np.where(is_known, free, untried).clip(0).sum()), self._review_s - now_s

    def placed(self, lease: Lease, *, streams: bool) -> bool:
        """Says whether it should find a free slot."""
        batch = self._batches[lease.rank]
        batch.unstarted += streams
        if lease.rank not in self._limited:
            return True
        return lease.place <= (batch.running if batch.limit < inf else self._limits.item(lease.rank.index))

    def stream_left(self, lease: Lease) -> None:
        """Before its first token."""
        self._batches[lease.rank].unstarted -= 1

    def stream_started(self, lease: Lease, alone_s: float, stalled_s: float, now_s: float) -> None:
        fleet, rank = self._fleet, lease.rank
        batch, plateau = self._batches[rank], self._plateaus[rank.endpoint]
        if now_s > batch.seen_full_s + self._lasts_s:
            batch.forget()
        active = fleet.own.item(rank.index, REQUESTS) + fleet.foreign.item(rank.index, REQUESTS)
        is_on_time = batch.started(lease, Start(active, fleet.kv_usage.item(rank.index), alone_s, stalled_s), now_s)
        if is_on_time and lease.place >= _NEAR * plateau.limit:
            plateau.forget()
            self._publish(rank.endpoint.ranks)
        elif rank in self._limited or batch.limit < inf:
            self._publish([rank])

    def ended(self, lease: Lease, now_s: float) -> None:
        self._batches[lease.rank].freed_s = now_s
        seconds = now_s - (lease.prefilled_s if lease.saw_first_token else lease.placed_s)
        self._reply_s += (seconds - self._reply_s) / (_MEAN_OVER if self._reply_s else 1)

    def replied_whole(self, lease: Lease, work_s: float, now_s: float) -> None:
        """`work_s` is in proportion to the request's size."""
        plateau = self._plateaus[lease.rank.endpoint]
        earlier = plateau.limit
        plateau.add(lease.place, work_s, max(now_s - lease.placed_s, 1e-6), now_s)
        if plateau.limit != earlier:
            self._publish(lease.rank.endpoint.ranks)

    @property
    def _lasts_s(self) -> float:
        return _LASTS_REPLIES * self._reply_s + _LASTS_S

    def _publish(self, ranks: list[Rank]) -> None:
        for rank in ranks:
            limit = self._batches[rank].limit
            self._limits[rank.index] = limit = limit if limit < inf else self._plateaus[rank.endpoint].limit
            if limit == inf:
                self._limited.discard(rank)
            elif rank not in self._limited:
                self._limited.add(rank)
                self._review_s = -inf

    def _expire(self, now_s: float) -> None:
        if now_s < self._review_s:
            return
        ranks, oldest_s, lasts_s = list(self._limited), inf, self._lasts_s
        for rank in ranks:
            for source in (self._batches[rank], self._plateaus[rank.endpoint]):
                if source.limit < inf and source.seen_full_s + lasts_s <= now_s:
                    source.forget()
                elif source.limit < inf:
                    oldest_s = min(oldest_s, source.seen_full_s)
        self._publish(ranks)
        self._review_s = oldest_s + lasts_s
