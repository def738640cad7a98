"""Waiting, placing and leases for one pool. The live router and the simulator both drive this class."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress, count, islice
from random import Random

import numpy as np
from msgspec.structs import replace

from adp_policies import BoolArray, FloatArray, IntArray, Ranks, Request
from adp_policies.latency import LatencyModel
from adp_policies.legs import Leg
from adp_policies.loads import REQUESTS
from adp_policies.verdicts import Verdict
from adp_router.config.arms import CONTROL
from adp_router.config.transfer import Role
from adp_router.dispatch.admission import Admission
from adp_router.dispatch.credit import credit
from adp_router.dispatch.demand import Demand
from adp_router.dispatch.eligibility import allowed, arm_name_of, preferred, ranks_of, usable
from adp_router.dispatch.forecast import Forecast
from adp_router.dispatch.jobs import Job
from adp_router.dispatch.leases import Leases
from adp_router.dispatch.pairs import open_way
from adp_router.dispatch.placers import Onlooker, Placer
from adp_router.dispatch.popularity import Popularity
from adp_router.dispatch.split_binding import Assessed, SplitBinder, View
from adp_router.dispatch.trail import Trail
from adp_router.dispatch.unanswered import Unanswered
from adp_router.dispatch.waiting import Waiting
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.matching import Match, ProbeReport, match
from adp_router.fleet.ranks import GONE, Rank
from adp_router.fleet.reusing import BRANCH
from adp_router.fleet.shortlist import Shortlist
from adp_router.messages.results import Usage


class Dispatcher:
    """Call `admit` and then `bind` after each arrival, after each event while jobs wait, and at `due_s`."""

    def __init__(self, fleet: Fleet, rng: Random) -> None:
        self.fleet = fleet
        self._forecast = Forecast(fleet)
        self.waiting = Admission(fleet, self._forecast)
        self.paused = Waiting()
        """Those that wait for the end of a pause. They are not placed from here."""
        self.demand = Demand(fleet, self._forecast)
        self._leases = Leases(fleet, self._forecast, self.demand)
        self._popularity = Popularity()
        self._trail = Trail()
        self._placers: dict[str, Placer] = {}
        self._onlooker: Onlooker | None = None
        self._rng = rng
        self._split_binder = SplitBinder(fleet, self.waiting, rng, self._wave_limit_s, self._place, self._carry_out)
        self._numbers = count()
        self._layout = 0
        self._follow_fleet()
        fleet.watchers.append(self._follow_fleet)

    @property
    def leased(self) -> set[Job]:
        return self._leases.jobs

    @property
    def active_requests(self) -> int:
        """A pair holds two leases only while its decode leg awaits its prefill leg."""
        if self.fleet.split is None:
            return len(self.leased)
        return sum(job.lease is not None and not job.lease.awaits_prefill for job in self.leased)

    @property
    def waiting_requests(self) -> int:
        return len(self.waiting) + len(self.paused)

    @property
    def latency(self) -> LatencyModel:
        return self._forecast.latency

    @property
    def due_s(self) -> float:
        """When the mere passing of time next changes something."""
        estimate_s = self._leases.next_estimate_s
        return min(self.waiting.due_s, estimate_s) if self.waiting else estimate_s

    def learned_limit(self, rank: Rank, now_s: float) -> float:
        return self._forecast.slots.limit(rank, now_s)

    def demanded_ranks(self, now_s: float) -> dict[Role, float]:
        return self.demand.ranks(len(self.waiting) - len(self.waiting.holds), now_s)

    def max_hold_s(self, job: Job, work_s: float) -> float:
        """How long after its arrival a job with this much prefill may be held for a wave, here or by a sidecar."""
        if job.leg is not Leg.WHOLE or job.unpaired == "cheaper":
            return 0.0
        placer = self._placer_of(job)
        limit_s = placer.spec.max_hold
        if placer.patience is not None:
            limit_s = placer.patience.limit_s(limit_s, work_s)
        return limit_s if job.max_hold_s is None else min(limit_s, job.max_hold_s)

    def set_onlooker(self, onlooker: Onlooker | None) -> None:
        self._onlooker = onlooker
        self._track_sharing()

    def enqueue(self, job: Job) -> None:
        job.number = next(self._numbers)
        self.waiting.add(job)

    def place_at_once(self, job: Job, now_s: float) -> bool:
        """Where nobody waits, a job that finds room needs no turn. If this gives False, enqueue it."""
        placer = self._placer_of(job)
        if placer.is_capped or self.waiting.has_queue:
            return False
        if now_s >= self._leases.next_estimate_s:
            self._leases.end_estimated_prefills(now_s)
        job.number = next(self._numbers)
        if job.front is None and self.waiting.room(arm_name_of(self.fleet, job), now_s) == 0:
            return False
        return bool(self._bind(placer, (job,), now_s))

    def can_serve(self, job: Job) -> bool:
        """Whether some rank that the job may use is up."""
        if self.fleet.is_paused and not job.follows_prefill:
            return False
        if job.pin is not None and job.strict:
            if job.pin.index == GONE or not self.fleet.available.item(job.pin.index):
                return False
            if self.fleet.split is None:
                return True
        if self.fleet.split is not None:
            return open_way(self.fleet, self.fleet.split, job) is not None
        ranks = allowed(self.fleet, job)
        return self.fleet.is_ready if ranks is None else bool((ranks & self.fleet.available).any())

    def shortlist(self, job: Job) -> BoolArray | None:
        """Choose the ranks to probe for the job, and give them unless they are all."""
        fleet, job.shortlist = self.fleet, None
        if len(fleet.endpoints) > fleet.config.max_probes:
            ranks = usable(fleet, job)
            sides = [ranks] if fleet.split is None else [ranks & fleet.split.prefills, ranks & ~fleet.split.prefills]
            chosen = [self._shortlist.choose(job.prompt, preferred(fleet, job, side)) for side in sides]
            job.shortlist = np.logical_or.reduce(chosen)
        return job.shortlist

    def admit(self, now_s: float) -> list[Job]:
        """The waiting jobs that may leave now, in turn. Those that have waited should be probed again."""
        if now_s >= self._leases.next_estimate_s:
            self._leases.end_estimated_prefills(now_s)
        self.waiting.end_due_waits(self._ranks() if self.waiting.holds else None, now_s)
        return [job for arm in self.waiting.ruling_arms() for job in self._admit_to(arm, now_s)]

    def bind(self, jobs: Sequence[Job], now_s: float) -> list[Job]:
        """Choose ranks for admitted jobs and charge them, in one step. Gives those that now hold a lease."""
        if len(self._placers) == 1:
            return self._bind(self._placers[CONTROL], jobs, now_s)
        batches = [(one, [job for job in jobs if self._binder_of(job) is one]) for one in self._placers.values()]
        return [job for placer, batch in batches if batch for job in self._bind(placer, batch, now_s)]

    def explain(self, job: Job, now_s: float) -> Verdict:
        """Where the job would go now. It need not be enqueued, and nothing changes."""
        report = self.report_for(job)
        request = self._assess(job, self._match(job, report), report, is_first=False)
        placer = self._placer_of(job)
        view = partial(self._ranks, None if report is None else report.unanswered, placer.spec.max_active)
        if self.fleet.split is not None:
            return self._split_binder.preview(self.fleet.split, placer, job, request, view, now_s)
        return placer.preview(request, view, now_s, self._rng)

    def place_decode(self, prefill: Job, decode: Job, now_s: float) -> bool:
        """A decode leg takes the room that was kept for it, and never waits. False if no rank is left for it."""
        self.waiting.pairs.redeem(prefill)
        if self.fleet.split is None or not self.can_serve(decode):
            return False
        decode.number = next(self._numbers)
        self._bind(self._placer_of(decode), [decode], now_s)
        assert decode.lease is not None
        assert prefill.lease is not None
        decode.lease.awaits_prefill = prefill.lease.prefilling
        self.waiting.hand_over(prefill, decode)
        return True

    def move(self, job: Job, rank: Rank, now_s: float) -> Job:
        """The request runs on that rank after all, room or not. Gives the job that takes this one's place."""
        self.release(job, None, now_s)
        moved = replace(job, lease=None, is_pinned=False)  # its prediction comes too late to be audited
        found = self._match(moved, self.report_for(moved))
        request = self._request(moved, found.matched, found.expected)
        self._leases.open(moved, found, Verdict(request, self._ranks(), [], 0, rank.index, "pin"), now_s)
        return moved

    def report_for(self, job: Job) -> ProbeReport | None:
        """What the probes said, unless ranks have come or gone since."""
        return job.report if job.report is not None and job.report.layout == self._layout else None

    def surely_matched(self, job: Job, ranks: Sequence[Rank]) -> int:
        """What a job will find cached on whichever of these ranks it runs."""
        matched = match(self.fleet, job.prompt, self.report_for(job), job.trust).matched
        return min(matched.item(rank.index) for rank in ranks)

    def first_token(self, job: Job, now_s: float) -> None:
        """The rank has prefilled the prompt."""
        self._leases.first_token(job, now_s)

    def note_output(self, tokens: float) -> None:
        """An estimate, for a reply that will tell no usage."""
        self._forecast.note_steps(tokens - 1)

    def prefilled(self, prefill: Job, decode: Job | None, now_s: float) -> None:
        """A prefill leg has answered. The time of a decode leg that was sent with it counts from here."""
        self._leases.first_token(prefill, now_s)
        if decode is not None and decode.lease is not None and decode.lease.awaits_prefill:
            decode.lease.awaits_prefill, decode.lease.placed_s = False, now_s

    def release(self, job: Job, usage: Usage | None, now_s: float) -> None:
        """End the job, whether it waits or holds a lease. `usage` is None unless the rank served it."""
        if job.leg is not Leg.WHOLE:
            self.waiting.pairs.redeem(job)
            if usage is not None and job.leg is Leg.PREFILL:
                self._leases.first_token(job, now_s)
            elif usage is not None:
                usage = usage._replace(cached_tokens=None)  # it is the prefill rank's
        self.waiting.release(job, usage, now_s)
        if (lease := job.lease) is not None:
            self._leases.close(job, usage, now_s)
            self._forecast.publish_verdict(lease.rank)
            if (patience := self._placer_of(job).patience) and usage is not None and job.leg is not Leg.PREFILL:
                patience.served(job, lease, usage.output_tokens or usage.events, now_s)

    def load_apart_from(self, front: str | None) -> IntArray:
        """Each rank's load without what `front` sent, and with what other fronts' jobs wait here to add."""
        load = self.fleet.own + self.fleet.foreign
        if front in self._leases.load_of_front:
            load -= self._leases.load_of_front[front]
        for job in self.waiting.holds:
            if job.front not in (None, front) and job.pin is not None and job.report is not None:
                uncached = max(job.prompt.length - int(job.report.matched.max()), 1)
                load[job.pin.index] += 1, uncached, uncached, job.prompt.length
        return load

    def _placer_of(self, job: Job) -> Placer:
        return self._placers.get(job.arm) or self._placers[CONTROL]

    def _binder_of(self, job: Job) -> Placer:
        """An earlier slice's `max_active` would starve its jobs, as the present slice's keep the ranks above it."""
        placer = self._placer_of(job)
        return placer if placer.spec.max_active is None else self._placers[self.waiting.ruling_arm_of(job)]

    def _admit_to(self, arm: str, now_s: float) -> list[Job]:
        placer = self._placers[arm]
        in_turn, room = self.waiting.in_turn(arm, now_s)
        if placer.spec.max_active is None or self.fleet.split is not None:
            return list(islice(in_turn, room))
        ranks, own = self._ranks(None, placer.spec.max_active), ranks_of(self.fleet, arm)
        is_open = ranks.available & (ranks.active_requests < placer.spec.max_active)
        if not (is_open & own).any():
            return []
        open_ranks, ranks.available = set(compress(self.fleet.ranks, is_open)), own
        job_of: dict[int, Job] = {}
        unmatched = np.zeros(len(self.fleet.ranks), np.int64)

        def requests() -> Iterator[Request]:
            """One whose ranks are all full would take the turn of another that could go."""
            for job in in_turn:
                its_ranks = (job.pin,) if job.strict and job.pin is not None else job.ranks
                if its_ranks is None or not open_ranks.isdisjoint(its_ranks):
                    request = self._request(job_of.setdefault(job.number, job), unmatched)
                    request.strict &= request.pin is None or bool(own[request.pin])  # the policy counts only `own`
                    yield request

        return [job_of[request.id] for request in placer.policy.admit(requests(), ranks, now_s)[:room]]

    def _bind(self, placer: Placer, admitted: Sequence[Job], now_s: float) -> list[Job]:
        unanswered, batch = None, []
        for job in admitted:
            if job.may_pair and self.fleet.split is None:  # the pool was split when it came
                job.leg, job.may_pair, job.unpaired = Leg.WHOLE, False, None
            job.report = report = self.report_for(job)
            found = self._match(job, report)
            request = self._assess(job, found, report, is_first=job.popularity is None)
            if placer.spec.working_set is None or self.waiting.seats(job, request, now_s):
                batch.append((job, found, request))
                unanswered = unanswered if report is None or report.unanswered is None else report.unanswered
        view = partial(self._ranks, unanswered, placer.spec.max_active)
        if (split := self.fleet.split) is None:
            return self._place(placer, batch, view, now_s)
        return self._split_binder.bind(split, placer, batch, view, now_s)

    def _place(self, placer: Placer, batch: Assessed, view: View, now_s: float) -> list[Job]:
        if not batch:
            return []
        if len(batch) == 1 and self._onlooker is None:
            ((job, found, request),) = batch
            self._carry_out(job, found, placer.place((job,), (request,), view, now_s, self._rng)[0], now_s)
            return [] if job.lease is None else [job]
        jobs, matches, requests = zip(*batch, strict=True)
        verdicts = placer.place(jobs, requests, view, now_s, self._rng)
        if self._onlooker is not None and (self.fleet.split is None or jobs[0].leg is Leg.PREFILL):
            self._onlooker.see(jobs, verdicts, view(), now_s)
        outcomes = sorted(zip(jobs, matches, verdicts, strict=True), key=lambda outcome: outcome[2].turn)
        for job, found, verdict in outcomes:
            self._carry_out(job, found, verdict, now_s)
        return [job for job, _, _ in outcomes if job.lease is not None]

    def _carry_out(self, job: Job, found: Match, verdict: Verdict, now_s: float) -> None:
        if verdict.hold is not None:
            self.waiting.hold(job, verdict.hold)
        elif verdict.rank is None:
            return
        else:
            self.waiting.remove(job, served=True)
            job.streams = job.streams or job.leg is Leg.PREFILL  # its reply is its first token
            lease = self._leases.open(job, found, verdict, now_s)
            if job.conversation is not None and not job.follows_prefill:
                self._trail.note(job, lease.rank)
            if job.may_pair and job.leg is Leg.PREFILL:
                self.waiting.pairs.promise(job, arm_name_of(self.fleet, job))
            if job.held_for is not None:
                verdict.held_for, verdict.held_s = job.held_for, now_s - job.arrived_s
            if job.report is not None and job.front is None:
                self._unanswered.placed(verdict.rank, job.report.unanswered, self.fleet.available)
        self.waiting.due_s = now_s  # this may give others cover, or leave room for them

    def _match(self, job: Job, report: ProbeReport | None) -> Match:
        found = match(self.fleet, job.prompt, report, job.trust)
        if job.conversation is not None:
            self._trail.credit(job, found.expected)
        return found

    def _assess(self, job: Job, found: Match, report: ProbeReport | None, *, is_first: bool) -> Request:
        scored = found.expected
        if report is not None and report.unanswered is not None:
            scored = self._unanswered.scored(scored, report.unanswered)
        request = self._request(job, found.matched, scored)
        if found.reuse is not None and job.leg is not Leg.DECODE:
            credit(request, found.reuse, self.fleet, self.latency)
            if found.reuse[BRANCH].any():
                self._popularity.is_hybrid = True
        best = int(scored.argmax())
        if job.popularity is not None:
            request.popularity = job.popularity
        elif job.front is None or job.may_pair or not job.strict:  # else nothing is left to choose
            size, matched, held = self.fleet.match_block_size, found.matched.item(best), scored.item(best)
            length = job.prompt.length
            request.popularity = self._popularity.of(found.keys, size, length, matched, held, counts=is_first)
        if is_first:
            job.popularity = request.popularity
            self._forecast.note_arrival(job.arrived_s, request.work_s.item(best))
        if self._leases.sharing is not None:
            request.repeated_tokens = self._leases.sharing.repeated_tokens(job)
        return request

    def _request(self, job: Job, matched: IntArray, expected: IntArray | None = None) -> Request:
        expected = matched if expected is None else expected
        latency = self._forecast.latency
        work_s = (latency.transfer_s if job.leg is Leg.DECODE else latency.work_s)(job.prompt.length, expected)
        return Request(
            id=job.number,
            prompt_tokens=job.prompt.length,
            matched_tokens=matched,
            expected_tokens=expected,
            work_s=work_s,
            tokens=job.prompt.tokens,
            arrived_s=job.arrived_s,
            wave_limit_s=self._wave_limit_s(job, work_s) if latency.timed_groups else 0.0,
            pin=None if job.pin is None or job.pin.index == GONE else job.pin.index,
            strict=job.strict,
            conversation=job.conversation,
            allowed=preferred(self.fleet, job, allowed(self.fleet, job)),
            leg=job.leg,
            max_output_tokens=job.max_output_tokens,
        )

    def _wave_limit_s(self, job: Job, work_s: FloatArray) -> float:
        """A little is kept back from `max_hold` for the probe that follows the wait."""
        if job.held_for in ("wave", "cache"):
            return 0.0
        limit_s = self.max_hold_s(job, work_s.item(work_s.argmin()))
        return limit_s - min(self.fleet.config.probe_timeout, limit_s / 10)

    def _ranks(self, unanswered: BoolArray | None = None, max_active: int | None = None) -> Ranks:
        fleet = self.fleet
        foreign = fleet.foreign
        if unanswered is not None:  # silence must make a rank look neither idle nor busy
            heard = foreign[fleet.available & ~unanswered]
            foreign = np.where(unanswered[:, None], heard.sum(axis=0) // max(len(heard), 1), foreign)
        load = fleet.own + foreign
        if fleet.penalty is not None:  # it raises a rank's cost, but takes none of its places
            full = np.maximum(load[:, REQUESTS], (max_active or 2**31) - 1)
            load += fleet.penalty
            np.minimum(load[:, REQUESTS], full, out=load[:, REQUESTS])
        kv_usage, latency = fleet.kv_usage.copy(), self._forecast.latency
        return Ranks(ids=fleet.ids, available=fleet.available, load=load, kv_usage=kv_usage, latency=latency)

    def _follow_fleet(self) -> None:
        fleet, earlier = self.fleet, self._placers
        groups, is_new_layout = (self.latency.groups, self.latency.timed_groups), self._layout != fleet.layout
        self._placers = {}
        for name, arm in fleet.arms.items():
            placer = earlier.get(name)
            is_same = placer is not None and placer.spec is arm.policy
            self._placers[name] = placer if placer and is_same else Placer(fleet.name, arm.policy, placer)
        self.waiting.follow_arms()
        is_new_policy = [one.spec for one in earlier.values()] != [one.spec for one in self._placers.values()]
        if is_new_layout:
            self._layout = fleet.layout
            self._unanswered = Unanswered(len(fleet.ranks))
            self._popularity.is_hybrid = False  # the new ranks may run another model
            self._shortlist = Shortlist(fleet)
            self._forecast.lay_out()
            self._leases.charge_again()
        self._forecast.group()
        if is_new_layout or is_new_policy or groups != (self.latency.groups, self.latency.timed_groups):
            self._track_sharing()
            for job in list(self.waiting.holds):
                self.waiting.end_hold(job, fleet.clock())

    def _track_sharing(self) -> None:
        specs = [placer.spec for placer in self._placers.values()] + ([self._onlooker.spec] if self._onlooker else [])
        specs += [spec.decode for spec in specs if spec.decode is not None]
        self._leases.track_sharing(wanted=any("resident_tokens" in spec.costs for spec in specs))
