"""What placed requests put on their ranks, from the charge to the release."""

from math import inf
from operator import itemgetter

import numpy as np
from numba import types

from adp_policies import IntArray
from adp_policies.compiled import kernel
from adp_policies.legs import Leg
from adp_policies.verdicts import Verdict
from adp_router.dispatch.credit import claim, predict_states
from adp_router.dispatch.demand import Demand
from adp_router.dispatch.forecast import Forecast
from adp_router.dispatch.jobs import Job, Lease
from adp_router.dispatch.sharing import Sharing
from adp_router.fleet import learning
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.matching import Match, Trust, match
from adp_router.fleet.ranks import GONE
from adp_router.messages.results import Usage

_REMEMBER_FOR_S = 600.0


class Leases:
    def __init__(self, fleet: Fleet, forecast: Forecast, demand: Demand) -> None:
        self.jobs: set[Job] = set()
        self.load_of_front: dict[str, IntArray] = {}
        self.sharing: Sharing | None = None
        self.next_estimate_s = inf
        """No prefill that will give no sign of its end is expected to end before this."""
        self._fleet = fleet
        self._forecast = forecast
        self._demand = demand
        self._estimates: dict[Job, float] = {}
        self._remember_until_s = -inf
        """After a probe has failed, all prompts are learned for a while, as the next one may fail too."""

    def open(self, job: Job, found: Match, verdict: Verdict, now_s: float) -> Lease:
        fleet, prompt, index = self._fleet, job.prompt, verdict.rank
        assert index is not None
        matched, expected = found.matched.item(index), found.expected.item(index)
        unanswered = None if job.report is None else job.report.unanswered
        if unanswered is not None:
            self._remember_until_s = now_s + _REMEMBER_FOR_S
        job.lease = lease = Lease(
            rank=fleet.ranks[index],
            verdict=verdict,
            reported_tokens=found.reported.item(index),
            matched_tokens=matched,
            expected_tokens=expected,
            uncached_tokens=max(prompt.length - expected, 1),
            work_s=0.0 if job.leg is Leg.DECODE else verdict.request.work_s.item(index),
            unanswered=unanswered is not None and bool(unanswered[index]),
            placed_s=now_s,
            pending_keys=found.keys[matched // fleet.match_block_size :],
        )
        self.jobs.add(job)
        lease.rank.placed_s = now_s
        self._demand.placed(job, lease)
        if found.reuse is not None:
            claim(fleet, job, lease, found.reuse)
        until_s = self._forecast.start_prefill(job, lease)
        if not job.streams:
            self._estimates[job] = until_s
            if until_s < self.next_estimate_s:
                self.next_estimate_s = until_s
        self._charge(job, lease, (1, lease.uncached_tokens, lease.uncached_tokens, prompt.length))
        if len(lease.pending_keys):
            fleet.table.store(lease.rank.pending_lane, lease.pending_keys, lease.pending_keys)
        if self.sharing is not None:
            self.sharing.add(job, index)
        return lease

    def end_estimated_prefills(self, now_s: float) -> None:
        """They stop counting as queued. Their prompts stay pending, since nothing shows that they are stored."""
        for job, until_s in sorted(self._estimates.items(), key=itemgetter(1)):
            if until_s > now_s:
                self.next_estimate_s = until_s
                return
            assert job.lease is not None
            self._unqueue(job, job.lease, until_s)
        self.next_estimate_s = inf

    def first_token(self, job: Job, now_s: float) -> None:
        lease = job.lease
        if lease is not None and lease.prefilling and lease.rank.index != GONE:
            lease.saw_first_token = job.streams
            self._end_prefill(job, lease, now_s)
            self._learn_prompt(job, lease)

    def close(self, job: Job, usage: Usage | None, now_s: float) -> None:
        lease = job.lease
        if lease is None or job not in self.jobs:
            return
        self.jobs.remove(job)
        if lease.rank.index == GONE:
            self._estimates.pop(job, None)
            return
        if lease.prefilling:
            self._end_prefill(job, lease, now_s)
            if usage is not None:
                self._learn_prompt(job, lease)
        if lease.pinned_keys is not None:
            self._fleet.table.unpin(lease.rank.learned_lane, lease.pinned_keys)
        if usage is not None and not lease.outlived_cache:
            self._learn_at_end(job, lease, usage)
        if self._forecast.end_request(job, lease, usage, now_s):
            self._demand.ended(job, lease, usage, now_s)
        if self.sharing is not None:
            self.sharing.remove(job, lease.rank.index)
        self._charge(job, lease, (-1, -lease.uncached_tokens, 0, -job.prompt.length))
        if job.front is not None and not np.count_nonzero(self.load_of_front[job.front]):
            del self.load_of_front[job.front]

    def charge_again(self) -> None:
        """When ranks come or go, the fleet has new arrays."""
        self.load_of_front.clear()
        for job, lease in self._live():
            uncached = lease.uncached_tokens
            self._charge(job, lease, (1, uncached, uncached * lease.is_queued, job.prompt.length))

    def track_sharing(self, *, wanted: bool) -> None:
        if self.sharing is not None:
            self.sharing.close()
        self.sharing = None
        if wanted:
            self.sharing = Sharing(self._fleet)
            for job, lease in self._live():
                self.sharing.add(job, lease.rank.index)

    def _live(self) -> list[tuple[Job, Lease]]:
        return [(job, job.lease) for job in self.jobs if job.lease is not None and job.lease.rank.index != GONE]

    def _unqueue(self, job: Job, lease: Lease, now_s: float) -> None:
        lease.is_queued = False
        self._estimates.pop(job, None)
        if not self._estimates:
            self.next_estimate_s = inf
        if lease.rank.index == GONE:
            return
        self._forecast.end_prefill(job, lease, now_s)
        self._charge(job, lease, (0, 0, -lease.uncached_tokens, 0))

    def _end_prefill(self, job: Job, lease: Lease, now_s: float) -> None:
        lease.prefilling = False
        if lease.is_queued:
            self._unqueue(job, lease, now_s)
        if len(lease.pending_keys):
            self._fleet.table.remove(lease.rank.pending_lane, lease.pending_keys)

    def _learn_prompt(self, job: Job, lease: Lease) -> None:
        if lease.outlived_cache:
            return
        unreported = lease.rank.source == "learned" or lease.unanswered or job.trust is Trust.LEARNED
        # Where the pin is ignored, this at least brings the next turn to the same server.
        if unreported or job.prompt.has_stand_ins:
            lease.stamps = learning.learn(self._fleet, lease.rank, job.prompt)
            lease.pinned_keys = learning.pin(self._fleet, lease.rank, job.prompt)
        elif lease.placed_s < self._remember_until_s and lease.rank.endpoint.is_probed:
            learning.learn(self._fleet, lease.rank, job.prompt)
        if lease.resume is not None:
            predict_states(self._fleet, job, lease)

    def _learn_at_end(self, job: Job, lease: Lease, usage: Usage) -> None:
        fleet, rank, prompt = self._fleet, lease.rank, job.prompt
        if lease.stamps is None and job.is_pinned and rank.mirror is not None and rank.mirror.partial:
            # Only what the mirror missed: for the rest it knows better, as it also hears of evictions.
            mirrored = int(match(fleet, prompt, None).reported[rank.index])
            if mirrored + (rank.block_size or fleet.match_block_size) < prompt.length:
                lease.stamps = learning.learn(fleet, rank, prompt)
        if lease.stamps is None and usage.prompt_tokens not in (None, prompt.length) and prompt.exact:
            learning.learn(fleet, rank, prompt)  # the engine made other tokens of it, so no report will match ours
        if (lease.stamps is None and lease.resume is None) or usage.cached_tokens is None or not job.is_pinned:
            return
        cached = round(usage.cached_of(prompt.length) or usage.cached_tokens)
        if lease.resume is not None:
            predict_states(fleet, job, lease, cached)
        if lease.stamps is not None and (lease.resume is None or cached >= lease.matched_tokens):  # or a state is gone
            learning.correct(fleet, rank, lease.stamps, lease.matched_tokens, cached)

    def _charge(self, job: Job, lease: Lease, load: tuple[int, int, int, int]) -> None:
        _add(self._fleet.own, lease.rank.index, load)
        if job.front is not None:
            if job.front not in self.load_of_front:
                self.load_of_front[job.front] = np.zeros_like(self._fleet.own)
            _add(self.load_of_front[job.front], lease.rank.index, load)


@kernel(types.int64[:, ::1], types.int64, types.UniTuple(types.int64, 4))
def _add(loads: IntArray, rank: int, load: tuple[int, int, int, int]) -> None:
    for column in range(len(load)):
        loads[rank, column] += load[column]
