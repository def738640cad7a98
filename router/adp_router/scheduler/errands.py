"""Requests that an engine's HTTP server answers without the model, such as a count of tokens or a stored response.

They pass by the queue and the policy, and tell nothing of a rank's load or health.
"""

from collections import deque
from collections.abc import Sequence
from random import random
from typing import NamedTuple

from adp_router.fleet.health import Outage
from adp_router.fleet.ranks import Rank, Server
from adp_router.messages.errors import RefusedError
from adp_router.messages.placement import Placement, PlacementRequest, RankLease
from adp_router.messages.results import Result
from adp_router.peer import legacy
from adp_router.scheduler.endings import Endings
from adp_router.scheduler.pool import Pool
from adp_router.scheduler.targeting import chosen_rank, nowhere

_UNANSWERING = frozenset(
    {
        *(Outage.STARTING, Outage.ADDED, Outage.REMOVED, Outage.ABSENT, Outage.REPORTED_DOWN),
        *(Outage.UNREACHABLE, Outage.UNHEALTHY, Outage.FROZEN, Outage.SIBLING_FROZEN),
    }
)
"""A rank that is out for any other reason, such as a drain, still has its HTTP server."""


class _Stop(NamedTuple):
    """A server to ask, by one of its ranks."""

    pool: Pool
    rank: Rank


class Errand:
    """Goes from server to server, and asks each once at most."""

    def __init__(self, request: PlacementRequest, pools: Sequence[Pool], endings: Endings) -> None:
        """Raises `RefusedError`."""
        self._response = request.previous_response
        self._endings = endings
        self._asked: _Stop | None = None
        self._home = home = None if self._response is None else endings.rank_of_response.get(self._response)
        if request.choice is not None and not legacy.leaves_choices(request.choice):
            stops = [_Stop(pools[0], chosen_rank(pools[0].fleet, request.choice))]
        else:
            stops = [stop for pool in pools for stop in _stops_of(pool, request.prompt.scope.adapter)]
            if first := next((_Stop(pool, home) for pool in pools if home and home in pool.fleet.ranks), None):
                if first.rank.outage in _UNANSWERING:
                    raise RefusedError(503, "no_healthy_rank", "The engine that stores this response is down.")
                stops = [first, *(stop for stop in stops if stop.rank.server is not first.rank.server)]
        if request.gateway is not None:
            stops = [stop for stop in stops if request.gateway.allows(stop.rank.endpoint.destination)]
        if not stops:
            raise nowhere()
        self._stops = deque(stops)

    def place(self) -> Placement:
        if not self._stops:
            return Placement([], None)
        self._asked = pool, rank = self._stops.popleft()
        position = rank.number if rank.endpoint.is_sidecar else None
        lease = RankLease(rank.id, pool.address_of(rank.endpoint), position, rank.remote_id, 0, 0, 0.0, 0.0)
        return Placement([lease], None, errand_pool=pool.fleet.name)

    def settle(self, result: Result) -> None:
        asked, self._asked = self._asked, None
        if asked is None:
            return
        if self._response is None:
            if result is Result.REJECTED:  # the pool's other servers would say the same
                self._stops = deque(stop for stop in self._stops if stop.pool is not asked.pool)
        elif asked.rank is not self._home:
            if result is Result.SERVED:
                self._endings.note_home(self._response, asked.rank)
        elif result is not Result.RESPONSE_ELSEWHERE:  # another server's 404 would hide what has gone wrong here
            self._stops.clear()


def _stops_of(pool: Pool, adapter: str | None) -> list[_Stop]:
    """The likeliest first. A prefill server may store a leg under the id of the response that its partner has."""
    available, best = pool.fleet.available.tolist(), dict[Server, Rank]()
    for rank in pool.fleet.ranks:
        if rank.outage not in _UNANSWERING and (available[rank.index] or rank.server not in best):
            best[rank.server] = rank

    def doubts(rank: Rank) -> tuple[bool, bool, bool, float]:
        lacks_adapter = adapter is not None and not rank.server.adapters.get(adapter)
        return rank.role == "prefill", lacks_adapter, not available[rank.index], random()

    return [_Stop(pool, rank) for rank in sorted(best.values(), key=doubts)]
