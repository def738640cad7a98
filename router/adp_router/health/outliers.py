"""Passive health: sets aside a replica whose requests fail, and eases one that returns back in."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from adp_router.config.sections import HealthConfig
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.ranks import GONE, REQUESTS, Endpoint, Rank

_log = logging.getLogger(__name__)

_MAX_DOUBLINGS = 5


@dataclass(slots=True)
class _History:
    failures: int = 0
    """In a row, on any of its ranks."""
    failures_of_rank: dict[int, int] = field(default_factory=dict)
    ejections: int = 0
    returns_s: float = 0.0
    was_usable: bool = False


class Standing:
    def __init__(self, fleet: Fleet, config: HealthConfig, clock: Callable[[], float]) -> None:
        self.config = config
        self._fleet = fleet
        self._clock = clock
        self._histories: dict[Endpoint, _History] = {}
        self._warming_since_s: dict[Endpoint, float] = {}
        self._follow_fleet()
        fleet.watchers.append(self._follow_fleet)

    def note_success(self, rank: Rank) -> None:
        history = self._histories.get(rank.endpoint)
        if history is not None and history.failures_of_rank:
            history.failures = 0
            history.failures_of_rank.pop(rank.number, None)

    def note_failure(self, rank: Rank) -> bool:
        """True if the rank's replica is ejected for it."""
        endpoint = rank.endpoint
        if rank.index == GONE or endpoint.is_ejected:
            return False
        history = self._histories[endpoint]
        history.failures += 1
        of_rank = history.failures_of_rank[rank.number] = history.failures_of_rank.get(rank.number, 0) + 1
        if max(history.failures, of_rank) < self.config.eject_after or not self._can_spare(endpoint.replica):
            return False
        self._eject(endpoint, history)
        return True

    def tick(self) -> None:
        now_s = self._clock()
        for endpoint in self._fleet.endpoints:
            if endpoint.is_ejected and now_s >= self._histories[endpoint].returns_s:
                _log.info("Endpoint %s is tried again.", endpoint.name)
                endpoint.is_ejected = False
                self._fleet.refresh()
        for endpoint, since_s in list(self._warming_since_s.items()):
            if now_s - since_s >= self.config.slow_start:
                del self._warming_since_s[endpoint]

    def full_while_warming(self) -> list[Endpoint]:
        """The endpoints in slow start whose ranks carry their growing part of the others' mean load."""
        if not self._warming_since_s or not self.config.slow_start:
            return []
        fleet, now_s = self._fleet, self._clock()
        active = (fleet.own[:, REQUESTS] + fleet.foreign[:, REQUESTS]).tolist()
        warm = [
            active[rank.index]
            for rank in fleet.ranks
            if fleet.available[rank.index] and rank.endpoint not in self._warming_since_s
        ]
        full = []
        for endpoint, since_s in self._warming_since_s.items() if warm else ():
            ramp = (now_s - since_s) / self.config.slow_start
            most = max(ramp * sum(warm) / len(warm), 1) * len(endpoint.ranks)
            if ramp < 1 and sum(active[rank.index] for rank in endpoint.ranks) >= most:
                full.append(endpoint)
        return full

    def _can_spare(self, replica: str) -> bool:
        fleet, share = self._fleet, self.config.max_ejected
        replicas = {endpoint.replica for endpoint in fleet.endpoints}
        ejected = {endpoint.replica for endpoint in fleet.endpoints if endpoint.is_ejected and endpoint.healthy}
        working = {rank.endpoint.replica for rank in fleet.ranks if fleet.available[rank.index]}
        most = max(int(share * len(replicas)), 1) if share else 0
        return len(ejected | {replica}) <= most and bool(working - ejected - {replica})

    def _eject(self, endpoint: Endpoint, history: _History) -> None:
        now_s, base_s = self._clock(), self.config.eject_for
        if now_s - history.returns_s > base_s * 2**_MAX_DOUBLINGS:
            history.ejections = 0
        period_s = base_s * 2 ** min(history.ejections, _MAX_DOUBLINGS)
        self._histories[endpoint] = _History(ejections=history.ejections + 1, returns_s=now_s + period_s)
        endpoint.is_ejected = endpoint.joins_late = True
        _log.warning("Endpoint %s fails its requests, so its replica is set aside for %g s.", endpoint.name, period_s)
        self._fleet.refresh()

    def _follow_fleet(self) -> None:
        self._histories = {endpoint: self._histories.get(endpoint) or _History() for endpoint in self._fleet.endpoints}
        for endpoint, history in self._histories.items():
            is_usable = endpoint.healthy and not endpoint.is_ejected
            if is_usable and not history.was_usable and endpoint.joins_late:
                self._warming_since_s[endpoint] = self._clock()
                history.failures, history.failures_of_rank = 0, {}
            history.was_usable = is_usable
        self._warming_since_s = {key: at_s for key, at_s in self._warming_since_s.items() if key.ranks}
