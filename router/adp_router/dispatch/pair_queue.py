"""When the jobs of a split pool may leave the router's queue, and in which order.

All waiting is done before the prefill: one that had to wait for a decode rank would hold its blocks meanwhile, and
could outlast their lease.
"""

from collections.abc import Iterator
from itertools import islice
from math import inf

import numpy as np

from adp_policies import BoolArray, Request
from adp_policies.kernels import TOKEN_S
from adp_policies.spec import PolicySpec
from adp_policies.split_kernels import LEFT, PACE_S, STEP_TOKENS
from adp_router.dispatch.forecast import Forecast
from adp_router.dispatch.jobs import Job
from adp_router.dispatch.means import Mean
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.ranks import QUEUED, REQUESTS

_STEPS_AHEAD = 1.5
_PASSED_FOR = 8.0
"""A job is passed by shorter ones that come within this many times its own prefill."""
_WINDOW = 128
_FULL_USAGE = 0.97
_ENDS_MEANWHILE = 0.25
"""The share of what decode ranks hold that is taken to be gone when the present prefills end."""
_LEAST_WAIT_S = 0.02


class PairQueue:
    def __init__(self, fleet: Fleet, forecast: Forecast) -> None:
        self._lacks_prefill = False
        self._deferred: dict[Job, float] = {}
        """The jobs that are known to need a prefill rank, each with the time of its prefill."""
        self._fleet = fleet
        self._forecast = forecast
        self._on_trial: set[Job] = set()
        self._owed: set[Job] = set()
        """The prefill legs whose decode legs have no rank yet."""
        self._owed_tokens = 0
        self._usual_tokens = Mean(64, 1.0)

    def promise(self, job: Job) -> None:
        self._owed.add(job)
        self._owed_tokens += job.prompt.length
        self._usual_tokens.add(max(job.prompt.length, 1))

    def redeem(self, job: Job) -> None:
        if job in self._owed:
            self._owed.remove(job)
            self._owed_tokens -= job.prompt.length

    def forget(self, job: Job) -> None:
        self._on_trial.discard(job)
        self._deferred.pop(job, None)

    def waiting_s(self, apart_from: Job) -> list[float]:
        """The prefills that wait here, unless it is for room on the decode ranks."""
        return (
            [work_s for job, work_s in self._deferred.items() if job is not apart_from] if self._lacks_prefill else []
        )

    def decode_room(self, ranks: BoolArray, policy: PolicySpec, now_s: float) -> float:
        """How many more requests these ranks can take, beyond those that are being prefilled for them."""
        fleet, forecast, room = self._fleet, self._forecast, inf
        load = (fleet.own + fleet.foreign)[ranks]
        if (cap := (policy.decode or policy).max_active) is not None:
            room = max(float(np.maximum(cap - load[:, REQUESTS], 0).sum()) - len(self._owed), 0)
        if policy.max_backlog is None:
            return room
        is_idle = not (self._owed or fleet.own[ranks, REQUESTS].any())  # others' load must not shut this router out
        if forecast.slots.has_limits:
            free, _ = forecast.slots.room(ranks, forecast.latency.prefilling_requests, now_s)
            spare = free and free + int(_ENDS_MEANWHILE * load[:, REQUESTS].sum()) - len(self._owed)
            room = min(room, max(spare, is_idle))
        capacity, usage = forecast.latency.capacity_tokens[ranks], fleet.kv_usage[ranks]
        if capacity.max() == inf:
            return min(room, is_idle) if (usage >= _FULL_USAGE).all() else room
        free = float(np.maximum(capacity * (_FULL_USAGE - usage) - load[:, QUEUED], 0).sum())
        spare = free and free + _ENDS_MEANWHILE * float(capacity.dot(usage)) - self._owed_tokens
        return min(room, max(-(-spare // self._usual_tokens.value), is_idle))

    def prefill_room(self, ranks: BoolArray, policy: PolicySpec, now_s: float) -> tuple[float, float]:
        """How many of these ranks need more for their next steps. With 0: how soon one may."""
        if policy.max_backlog is None or not self._forecast.has_seen_backlogs:
            return inf, inf
        fleet, latency = self._fleet, self._forecast.latency
        ahead = latency.lines((fleet.own + fleet.foreign)[:, QUEUED], now_s)[:, ranks]
        excess = ahead[LEFT] - _STEPS_AHEAD * STEP_TOKENS
        wait_s = float((excess * np.maximum(ahead[PACE_S], latency.constants[TOKEN_S])).min())
        return int(np.count_nonzero(excess <= 0)), max(wait_s, _LEAST_WAIT_S)

    def in_turn(self, queued: Iterator[Job], to_prefill: float, to_decode: float) -> list[Job]:
        """The shortest jobs, as many as both sides have room for. Before them come new ones, on trial.

        One on trial may go only if it needs no prefill rank. `defers` takes the others back.
        """
        room, self._lacks_prefill = min(to_prefill, to_decode), to_prefill < to_decode
        window = list(islice(queued, _WINDOW if to_decode else 0))
        self._on_trial.difference_update(window)
        if len(window) <= room:
            return window
        new, known = (
            [job for job in window if job not in self._deferred],
            [job for job in window if job in self._deferred],
        )
        self._on_trial.update(new)
        first = known[0].priority if known else 0
        known.sort(key=lambda job: job.arrived_s + _PASSED_FOR * self._deferred[job] if job.priority == first else inf)
        return new + known[: int(room)]

    def defers(self, job: Job, request: Request) -> bool:
        """For a job that needs a prefill rank: whether it waits on."""
        if job not in self._on_trial:
            return False
        self._on_trial.remove(job)
        self._deferred[job] = float(
            request.work_s.min(where=True if request.allowed is None else request.allowed, initial=inf)
        )
        return True
