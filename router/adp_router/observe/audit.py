"""Sets predictions against what the engine reports, and sees whether the pin is obeyed."""

import logging
from collections import deque
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from adp_router.cache.kernels import Keys
from adp_router.cache.table import NO_LANE
from adp_router.dispatch.jobs import Job, Lease
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.matching import Trust
from adp_router.fleet.ranks import GONE, Endpoint, Rank
from adp_router.messages.results import Usage
from adp_router.observe.drift import ADVICE, Drift, Miss
from adp_router.prompts.apis import Api
from adp_router.telemetry.metrics import Metrics

_log = logging.getLogger(__name__)

_PIN_WINDOW = 16
_STRAYS_TO_WARN = 4
_EVENT_DELAY_S = 0.25


class Audit:
    def __init__(self, fleet: Fleet, metrics: Metrics) -> None:
        self.of_route = {api.value: Drift(fleet.name, api.value) for api in Api}
        self._fleet = fleet
        self._metrics = metrics
        self._sightings_due: deque[tuple[float, Rank, Keys]] = deque(maxlen=4 * _PIN_WINDOW)
        self._strays: WeakKeyDictionary[Endpoint, deque[bool]] = WeakKeyDictionary()
        """For each endpoint, or the many that obey the pin would hide the one that does not."""
        self._ignoring_pin: WeakSet[Endpoint] = WeakSet()

    @property
    def pin_is_ignored(self) -> bool:
        return any(endpoint.ranks for endpoint in self._ignoring_pin)

    def trust_in(self, route: str) -> Trust:
        drift = self.of_route.get(route)
        return Trust.REPORTS if drift is None else drift.trust

    def record(self, job: Job, lease: Lease, usage: Usage, now_s: float) -> None:
        rank, cached, drift = lease.rank, usage.cached_tokens, self.of_route.get(job.route)
        if drift is None:
            return
        length_differs = usage.prompt_tokens not in (None, job.prompt.length)
        if job.prompt.exact:
            drift.note_length(differs=length_differs)
        if not job.is_pinned or job.prompt.has_stand_ins or rank.index == GONE:
            return
        # A partial mirror is sure to hear of a prompt only if the rank computed all of it.
        if rank.mirror is not None and len(rank.endpoint.ranks) > 1 and (cached == 0 or not rank.mirror.partial):
            self._expect_sighting(job, lease, now_s)
        if cached is None or lease.unanswered:
            return
        if lease.may_load:
            cached = min(cached, max(lease.matched_tokens, lease.reported_tokens))
        mirror = rank.mirror
        is_untouched = mirror is not None and mirror.block_size is None
        if mirror and is_untouched and not mirror.epoch and not mirror.partial and cached > lease.expected_tokens:
            mirror.partial = True  # it was cached before the router came, and a hit causes no event
            self._fleet.refresh()
        if not job.prompt.exact:
            return
        error = lease.matched_tokens - cached
        outcome = "exact" if not error else "over" if error > 0 else "under"
        self._metrics.predictions(self._fleet.name, rank.id, outcome).value += 1
        self._metrics.prediction_error(self._fleet.name, rank.id).value += abs(error)
        if (cached or lease.reported_tokens) and (is_untouched or not rank.is_guessed):
            self._judge(drift, job, lease, cached, length_differs=length_differs)

    def tick(self, now_s: float) -> None:
        """See where the blocks of finished requests turned up."""
        while self._sightings_due and self._sightings_due[0][0] <= now_s:
            _, rank, key = self._sightings_due.popleft()
            if rank.index == GONE or rank.mirror is None:
                continue
            lanes = np.array([sibling.mirror.lane if sibling.mirror else NO_LANE for sibling in rank.endpoint.ranks])
            holds = np.zeros(len(lanes), np.int64)
            self._fleet.table.extend_matches(lanes, key, 1, holds)
            if holds.any():
                self._note_sighting(rank.endpoint, is_stray=not holds[rank.number])

    def _note_sighting(self, endpoint: Endpoint, *, is_stray: bool) -> None:
        strays = self._strays.setdefault(endpoint, deque(maxlen=_PIN_WINDOW))
        strays.append(is_stray)
        if not any(strays):
            self._ignoring_pin.discard(endpoint)
        elif sum(strays) >= _STRAYS_TO_WARN and endpoint not in self._ignoring_pin:
            self._ignoring_pin.add(endpoint)
            _log.warning("Blocks turn up on other ranks of %s than chosen: %s.", endpoint.name, ADVICE["pin"])

    def _expect_sighting(self, job: Job, lease: Lease, now_s: float) -> None:
        block_size = lease.rank.block_size or self._fleet.match_block_size
        assert lease.rank.mirror is not None
        keys = job.prompt.keys(block_size, self._fleet.key_model(job.prompt.scope), lease.rank.mirror.lookahead)
        if len(keys) * block_size > lease.reported_tokens and len(self._sightings_due) != self._sightings_due.maxlen:
            self._sightings_due.append((now_s + _EVENT_DELAY_S, lease.rank, keys[-1:].copy()))

    def _judge(self, drift: Drift, job: Job, lease: Lease, cached: int, *, length_differs: bool) -> None:
        """A rank may also have come to hold what was pending, and may reuse part of one more block."""
        pending = lease.expected_tokens if lease.expected_tokens > lease.matched_tokens else 0
        branch = 0 if lease.resume is None else lease.resume.branch_tokens  # a state may have been saved unseen
        block_size = max(lease.rank.block_size or 0, self._fleet.match_block_size)
        if lease.reported_tokens <= cached < max(lease.reported_tokens, pending, branch) + block_size:
            drift.note_right()
            return
        miss = Miss(lease.rank, lease.reported_tokens, cached, length_differs, job.prompt.scope.salt is not None)
        if not self._may_be_eviction(lease, miss):
            drift.note_miss(miss, pin_is_ignored=self.pin_is_ignored)

    def _may_be_eviction(self, lease: Lease, miss: Miss) -> bool:
        """In a full cache, the prefills ahead of a request evict a prefix that was truly there when it was placed."""
        has_other_cause = miss.length_differs or self.pin_is_ignored
        return miss.cached_tokens < miss.reported_tokens and not lease.runs_alone and not has_other_cause
