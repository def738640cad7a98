"""When the jobs of a split pool may leave the router's queue, and in which order.

All waiting is done before the prefill: one that had to wait for a decode rank would hold its blocks meanwhile, and
could outlast their lease.

A prefill rank is given work only while it has under one and a half usual steps left, so that none runs dry while
another has a line. Short prompts may pass long ones for a limited time, within priorities and tenants' shares.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, islice
from math import inf

import numpy as np

from adp_policies import BoolArray, FloatArray, Request
from adp_policies.kernels import TOKEN_S
from adp_policies.legs import Leg
from adp_policies.loads import QUEUED, REQUESTS
from adp_policies.split_kernels import LEFT, PACE_S, STEP_TOKENS
from adp_router.dispatch.eligibility import ranks_of
from adp_router.dispatch.forecast import Forecast
from adp_router.dispatch.jobs import Job
from adp_router.dispatch.means import Mean
from adp_router.dispatch.pairs import free_places, open_way
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.roles import Split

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
        self.due_s = inf
        """When a prefill rank may next need more, if none did at the last look."""
        self._fleet = fleet
        self._forecast = forecast
        self._deferred: dict[Job, float] = {}
        """The jobs that are known to need a prefill rank, each with the time of its prefill."""
        self._on_trial: set[Job] = set()
        self._lacks_prefill = False
        self._owed: dict[Job, str] = {}
        """The prefill legs whose decode legs have no rank yet, each with its arm."""
        self._owed_requests: Counter[str] = Counter()
        self._owed_tokens: Counter[str] = Counter()
        self._usual_tokens = Mean(64, 1.0)

    def promise(self, job: Job, arm: str) -> None:
        self._owed[job] = arm
        self._owed_requests[arm] += 1
        self._owed_tokens[arm] += job.prompt.length
        self._usual_tokens.add(max(job.prompt.length, 1))

    def redeem(self, job: Job) -> None:
        if (arm := self._owed.pop(job, None)) is not None:
            self._owed_requests[arm] -= 1
            self._owed_tokens[arm] -= job.prompt.length
            if not self._owed_requests[arm]:
                del self._owed_requests[arm], self._owed_tokens[arm]

    def forget(self, job: Job) -> None:
        self._on_trial.discard(job)
        self._deferred.pop(job, None)

    def waiting_s(self, apart_from: Job) -> list[float]:
        """The prefills that wait here, unless it is for room on the decode ranks."""
        return [work_s for job, work_s in self._deferred.items() if job is not apart_from and self._lacks_prefill]

    def rooms(self, split: Split, arm: str, now_s: float) -> tuple[float, float]:
        """For how many more prefill legs, and for how many more requests on the ranks that make the replies."""
        places = free_places(self._fleet, split, self._fleet.arms[arm].policy)
        return self._rooms(split, arm, self._sides(split, arm), places, now_s)

    def _rooms(
        self, split: Split, arm: str, sides: tuple[BoolArray, BoolArray], places: FloatArray, now_s: float
    ) -> tuple[float, float]:
        fleet, policy, (prefills, decodes) = self._fleet, self._fleet.arms[arm].policy, sides
        arms = [
            one for one in self._owed_requests if one not in fleet.arms or (self._sides(split, one)[1] & decodes).any()
        ]
        requests, tokens = (sum(owed[one] for one in arms) for owed in (self._owed_requests, self._owed_tokens))
        to_prefill = float(places[prefills].sum()) if prefills.any() else inf
        to_decode = max(float(places[decodes].sum()) - requests, 0)
        self.due_s = inf
        if policy.max_backlog is None or not decodes.any():
            return to_prefill, to_decode
        to_decode = min(to_decode, self._decode_room(decodes, requests, tokens, now_s))
        if not self._forecast.has_seen_backlogs:
            return to_prefill, to_decode
        if prefills.any():
            return min(to_prefill, self._prefill_room(prefills, now_s)), to_decode
        room, wait_s = self._forecast.room(decodes, policy.max_backlog, now_s)
        self.due_s = now_s + max(wait_s, _LEAST_WAIT_S) if room == 0 else inf
        return inf, to_decode if room is None else min(to_decode, room)

    def in_turn(self, split: Split, arm: str, unqueued: list[Job], queued: Iterator[Job], now_s: float) -> list[Job]:
        """Those that find room. Where only a prefill rank lacks it, a new job is let out on trial.

        It then goes if it needs no prefill rank, and else `defers` takes it back.
        """
        fleet, policy = self._fleet, self._fleet.arms[arm].policy
        places, sides = free_places(fleet, split, policy), self._sides(split, arm)
        to_prefill, to_decode = self._rooms(split, arm, sides, places, now_s)
        self._lacks_prefill, is_pairing = to_prefill < to_decode, sides[0].any()
        window = list(islice(queued, _WINDOW))
        self._on_trial.difference_update(chain(unqueued, window))
        chosen = []
        for job in chain(unqueued, window if policy.max_backlog is None else self._shortest_first(window)):
            needs_decode = job.generates and (job.may_pair or job.front is None)
            if (needs_decode and to_decode < 1) or not self._finds_place(split, job, places):
                continue
            if job.may_pair and is_pairing and job.front is None:
                if to_prefill < 1 and job in self._deferred:
                    continue
                if to_prefill < 1:
                    self._on_trial.add(job)
                to_prefill -= 1
            to_decode -= needs_decode
            chosen.append(job)
        return chosen

    def defers(self, job: Job, request: Request) -> bool:
        """For a job that needs a prefill rank: whether it waits on."""
        if job not in self._on_trial:
            return False
        self._on_trial.remove(job)
        ranks = True if request.allowed is None else request.allowed
        self._deferred[job] = float(request.work_s.min(where=ranks, initial=inf))
        return True

    def _sides(self, split: Split, arm: str) -> tuple[BoolArray, BoolArray]:
        """An arm that lacks a role uses the pool's. Where requests cannot be paired, there is no prefill side."""
        up, own = self._fleet.available, ranks_of(self._fleet, arm)
        prefills, decodes = (side & (own if (own & side).any() else up) for side in (split.prefills, split.decodes))
        if prefills.any() and decodes.any() and (own & ~split.both).any():
            return prefills, decodes
        return np.zeros_like(own), own

    def _decode_room(self, ranks: BoolArray, owed_requests: int, owed_tokens: int, now_s: float) -> float:
        """By the learned limits and by KV memory."""
        fleet, forecast, room = self._fleet, self._forecast, inf
        load = (fleet.own + fleet.foreign)[ranks]
        if forecast.slots.has_limits:
            free, _ = forecast.slots.room(ranks, forecast.latency.prefilling_requests, now_s)
            room = free and free + int(_ENDS_MEANWHILE * load[:, REQUESTS].sum()) - owed_requests
        capacity, usage = forecast.latency.capacity_tokens[ranks], fleet.kv_usage[ranks]
        if capacity.max() < inf:
            free = float(np.maximum(capacity * (_FULL_USAGE - usage) - load[:, QUEUED], 0).sum())
            spare = free and free + _ENDS_MEANWHILE * float(capacity.dot(usage)) - owed_tokens
            room = min(room, -(-spare // self._usual_tokens.value))
        elif (usage >= _FULL_USAGE).all():
            room = 0
        is_idle = not (owed_requests or fleet.own[ranks, REQUESTS].any())  # others' load must not shut this router out
        return max(room, is_idle)

    def _prefill_room(self, ranks: BoolArray, now_s: float) -> int:
        """How many of these ranks need more for their next steps."""
        fleet, latency = self._fleet, self._forecast.latency
        ahead = latency.lines((fleet.own + fleet.foreign)[:, QUEUED], now_s)[:, ranks]
        excess = ahead[LEFT] - _STEPS_AHEAD * STEP_TOKENS
        if not (room := int(np.count_nonzero(excess <= 0))):
            wait_s = float((excess * np.maximum(ahead[PACE_S], latency.constants[TOKEN_S])).min())
            self.due_s = now_s + max(wait_s, _LEAST_WAIT_S)
        return room

    def _shortest_first(self, jobs: list[Job]) -> Iterable[Job]:
        """Each tenant keeps the places that its share and priority have given it."""
        lines: defaultdict[tuple[int, Hashable], list[Job]] = defaultdict(list)
        for job in sorted(jobs, key=lambda job: job.arrived_s + _PASSED_FOR * self._deferred.get(job, 0.0))[::-1]:
            lines[job.priority, job.tenant].append(job)
        return (lines[job.priority, job.tenant].pop() for job in jobs)

    def _finds_place(self, split: Split, job: Job, places: FloatArray) -> bool:
        """One whose own ranks are full would take the turn of another that could go."""
        if job.leg is Leg.DECODE or (job.may_pair and not job.strict and job.ranks is None):
            return True
        if job.strict and job.pin is not None:
            return bool(places[job.pin.index])
        way = open_way(self._fleet, split, job)
        return way is not None and bool(places[way.ranks].any())
