"""Outlier detection: sets a rank aside when it fails what its peers serve. No I/O.

An engine that fails at once looks idle, and would draw all the traffic. So each failure adds 1 to a rank's score,
which policies see as load for a second, and each success takes a tenth off. Once all ranks of an endpoint have
failed, their scores are added up and they go together. A failure is *unproven* while its retry runs, since the
request itself may be at fault. Unproven failures can make a rank avoided but not ejected, and only while half of the
ranks stay in service.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from statistics import median
from typing import NamedTuple

import numpy as np

from adp_policies.loads import REQUESTS
from adp_router.config.sections import HealthConfig
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.health import Event, State
from adp_router.fleet.ranks import GONE, Endpoint, Rank, Server
from adp_router.messages.results import RULES, Blame, Result, Retry

_log = logging.getLogger(__name__)

SILENT = "silent"

_KEPT_BY_A_SUCCESS = 0.9
_WELL_UP_TO = 0.5
_TIMES_THE_USUAL = 4
_FORGOTTEN_BELOW = 0.05
_PENALTY = np.array([1, 512, 512, 512])  # the load of one ordinary request
_PENALTY_S = 1.0
_LONGEST_PERIOD_S = 20.0  # a trial costs one retry, so a rank that has healed need not wait long
_REJECTIONS_IN_A_ROW = 2
_MISSING_S = 10.0
_MAX_MISSING = 4096
_ANSWERS = (Blame.CLIENT, Blame.IF_SERVED_ELSEWHERE, Blame.IF_SERVED_OR_UNTESTED)


class Failure(NamedTuple):
    rank: Rank
    result: Result
    is_open: bool = False
    """It counts against the rank until the request's end shows whose fault it was."""
    partner: Rank | None = None
    """The other rank of a failed transfer, if a retry with it would tell which of the two is at fault."""


@dataclass(slots=True)
class _RankRecord:
    proven: float = 0.0
    suspected: float = 0.0
    failed_s: float = -inf
    """Of its last failure, unless it has served since."""
    periods: int = 0
    """How often it has been set aside."""


@dataclass(slots=True)
class _ServerRecord:
    served_s: float = -inf
    has_failed: bool = False
    rejections: int = 0
    """In a row."""
    served_before: int = 0
    """The pool's count of successes at the first of them."""


class OutlierDetector:
    def __init__(self, fleet: Fleet, config: HealthConfig, on_ejection: Callable[[Endpoint], None]) -> None:
        self.config = config
        self._fleet = fleet
        self._on_ejection = on_ejection
        self._ranks: dict[Rank, _RankRecord] = {}
        """Only those with something against them."""
        self._servers: defaultdict[Server, _ServerRecord] = defaultdict(_ServerRecord)
        self._served = 0
        self.missing: dict[tuple[str, str], dict[Server, float]] = {}
        """For a route and a model or adapter: until when each of some servers is taken to lack it."""

    def has_failed(self, subject: Rank | Server) -> bool:
        """Whether its last request failed, whoever was to blame."""
        if isinstance(subject, Server):
            return self._servers[subject].has_failed
        return subject in self._ranks and self._ranks[subject].failed_s > -inf

    def began(self, rank: Rank) -> None:
        """A stream may last for minutes, so its first token ends a trial."""
        if rank.health.state is State.TRIAL and rank.index != GONE:
            self.restore(rank)

    def served(self, rank: Rank, now_s: float) -> None:
        server = self._servers[rank.server]
        server.served_s, server.has_failed, server.rejections = now_s, False, 0
        self._served += 1
        if (record := self._ranks.get(rank)) is None:
            return
        kept = 0.0 if rank.health.state is State.TRIAL else _KEPT_BY_A_SUCCESS
        record.proven, record.suspected, record.failed_s = record.proven * kept, record.suspected * kept, -inf
        if rank.health.state is State.TRIAL:
            self.restore(rank)
        elif rank.health.state is State.AVOIDED:
            self._judge(rank, None)
        if self._fleet.penalty is not None:
            self._set_penalty()

    def failed(self, rank: Rank, result: Result, *, is_for_adapter: bool) -> Failure:
        """A rejection counts as a denial where its server has begun to reject all, while others work."""
        server, now_s = self._servers[rank.server], self._fleet.clock()
        if result is not Result.REJECTED:
            server.rejections = 0
        elif self._rejects_alone(rank.server, server):
            result = Result.DENIED
        blame = RULES[result].blame
        # A server may well lack one adapter, model or route, and serve the rest.
        is_excused = result is Result.NOT_FOUND and (is_for_adapter or now_s - server.served_s < _MISSING_S)
        if blame in (Blame.NOBODY, Blame.CLIENT) or is_excused or rank.index == GONE:
            return Failure(rank, result)
        record = self._ranks.setdefault(rank, _RankRecord())
        server.has_failed, record.failed_s = True, now_s
        record.proven += blame is Blame.RANK
        record.suspected += blame is not Blame.RANK
        self._judge(rank, result)
        return Failure(rank, result, is_open=blame in _ANSWERS)

    def convict(self, failures: Sequence[Failure], route: str, name: str) -> None:
        """Another attempt has served the request, which asked for the model or adapter `name`."""
        for failure in failures:
            self._close(failure, is_proven=True)
            if failure.result is Result.NOT_FOUND and len(self.missing) < _MAX_MISSING:
                self.missing.setdefault((route, name), {})[failure.rank.server] = self._fleet.clock() + _MISSING_S

    def weigh(self, failures: Sequence[Failure], *, had_no_retry: bool) -> None:
        """No attempt has served the request. Unless no retry was possible at all, that clears its ranks.

        Where none was, a rank that fails would otherwise never be found out.
        """
        fails_anywhere = len({failure.rank for failure in failures if RULES[failure.result].blame in _ANSWERS}) > 1
        for failure in failures:
            if fails_anywhere or not had_no_retry:
                self._close(failure, is_proven=False)
            elif RULES[failure.result].blame is Blame.IF_SERVED_OR_UNTESTED:
                self._close(failure, is_proven=True)

    def set_aside(self, ranks: Sequence[Rank], reason: str, *, is_proven: bool) -> None:
        """Eject ranks of one endpoint. Beyond the cap, or with no proof, they are only avoided."""
        fleet, config, now_s = self._fleet, self.config, self._fleet.clock()
        up = [rank for rank in fleet.ranks if rank.health.is_up]
        well = [rank for rank in up if not rank.health.is_set_aside and rank not in ranks]
        if not well or (not is_proven and 2 * len(well) < len(up)):
            return
        event = Event.EJECT if is_proven and self._is_within_cap(ranks) else Event.AVOID
        records = [self._ranks.setdefault(rank, _RankRecord()) for rank in ranks]
        periods = min(max(record.periods for record in records), 8)
        period_s = min(config.eject_for * 2**periods, max(config.eject_for, _LONGEST_PERIOD_S))
        changed = [rank.id for rank in ranks if rank.health.take(event, now_s, reason, period_s)]
        if not changed:
            return
        if event is Event.EJECT:
            self._on_ejection(ranks[0].endpoint)
            for record in records:
                record.periods += 1
        verb = "Ejected" if event is Event.EJECT else "Avoiding"
        level = logging.WARNING if is_proven else logging.DEBUG
        _log.log(level, "%s for %g s (%s): %s.", verb, period_s, reason, ", ".join(changed))
        fleet.refresh_health()

    def restore(self, rank: Rank) -> None:
        """Its endpoint's ranks on trial return with it. They keep their record, so one failure is enough then."""
        fleet = self._fleet
        for other in rank.endpoint.ranks:
            if other is rank or other.health.state is State.TRIAL:
                other.health.take(Event.CLEAR, fleet.clock(), for_s=fleet.slow_start_s)
        _log.info("Rank %s serves again.", rank.id)
        fleet.refresh_health()

    def tick(self) -> None:
        fleet, now_s = self._fleet, self._fleet.clock()
        if [rank for rank in fleet.ranks if now_s >= rank.health.until_s and rank.health.take(Event.EXPIRE, now_s)]:
            fleet.refresh_health()
        self._ranks = {rank: record for rank, record in self._ranks.items() if _is_worth_keeping(rank, record)}
        for server in self._servers.keys() - fleet.servers.keys():
            del self._servers[server]
        for key, servers in list(self.missing.items()):
            self.missing[key] = {server: until_s for server, until_s in servers.items() if until_s > now_s}
            if not self.missing[key]:
                del self.missing[key]
        self._set_penalty()

    def _rejects_alone(self, server: Server, record: _ServerRecord) -> bool:
        if not record.rejections:
            record.served_before = self._served
        record.rejections += 1
        if record.rejections < _REJECTIONS_IN_A_ROW:
            return False
        fleet = self._fleet
        others = (rank for rank in fleet.ranks if rank.server is not server)
        return self._served > record.served_before or any(fleet.own[rank.index, REQUESTS] for rank in others)

    def _close(self, failure: Failure, *, is_proven: bool) -> None:
        if failure.is_open and (record := self._ranks.get(failure.rank)) and failure.rank.index != GONE:
            record.suspected = max(record.suspected - 1, 0)
            record.proven += is_proven
            self._judge(failure.rank, failure.result if is_proven else None)

    def _judge(self, rank: Rank, result: Result | None) -> None:
        """`result` is the failure that has just counted against it. Without one, it can only be cleared."""
        fleet = self._fleet
        group = [other for other in rank.endpoint.ranks if other.health.is_up]
        if result is not None and RULES[result].retry is Retry.OTHER_SERVER:
            group = [other for other in group if other.server is rank.server]
        elif not all(self._score(other) > _WELL_UP_TO for other in group):
            group = [rank]
        peers = [self._score(other) for other in fleet.ranks if other not in group and fleet.available[other.index]]
        # Where no peer is well, only a rank that fails much more than most is an outlier.
        usual = median(peers) if min(peers, default=0) > _WELL_UP_TO else 0
        limit = self.config.eject_after + _TIMES_THE_USUAL * usual
        proven = sum(self._ranks[other].proven for other in group if other in self._ranks)
        if sum(map(self._score, group)) >= limit:
            if result is not None:
                self.set_aside(group, result, is_proven=proven >= limit)
        elif avoided := [other for other in rank.endpoint.ranks if self._is_avoided_for_little(other, limit)]:
            for other in avoided:
                other.health.take(Event.CLEAR, fleet.clock())
            fleet.refresh_health()
        self._set_penalty()

    def _is_avoided_for_little(self, rank: Rank, limit: float) -> bool:
        return rank.health.state is State.AVOIDED and rank.health.reason != SILENT and self._score(rank) < limit

    def _score(self, rank: Rank) -> float:
        record = self._ranks.get(rank)
        return 0.0 if record is None else record.proven + record.suspected

    def _is_within_cap(self, ranks: Sequence[Rank]) -> bool:
        """One replica's ranks always are, unless the cap is 0."""
        fleet, share = self._fleet, self.config.max_ejected
        ejected = {*ranks, *(rank for rank in fleet.ranks if rank.health.state is State.EJECTED)}
        replicas = {rank.endpoint.replica for rank in ejected}
        return share > 0 and (len(replicas) == 1 or len(ejected) <= share * len(fleet.ranks))

    def _set_penalty(self) -> None:
        fleet, since_s = self._fleet, self._fleet.clock() - _PENALTY_S
        counts = np.zeros(len(fleet.ranks), np.int64)
        for rank, record in self._ranks.items():
            if record.failed_s > since_s and rank.index != GONE and rank.health.state is not State.TRIAL:
                counts[rank.index] = round(record.proven + record.suspected)
        fleet.penalty = np.outer(counts, _PENALTY) if counts.any() else None


def _is_worth_keeping(rank: Rank, record: _RankRecord) -> bool:
    """A rank that comes back from being down or drained starts afresh."""
    if rank.index == GONE or not rank.health.is_up:
        return False
    is_clean = record.failed_s == -inf and record.proven + record.suspected < _FORGOTTEN_BELOW
    return not is_clean or rank.health.state is not State.SERVING
