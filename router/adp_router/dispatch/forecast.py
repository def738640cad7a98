"""Keeps a pool's `LatencyModel` true: which ranks step together, their prefill ahead, and how fast they are."""

from math import inf

import numpy as np

from adp_policies import BoolArray
from adp_policies.kernels import (
    CONTEXT_S,
    INDEPENDENT,
    LAG_S,
    OUTPUT_TOKENS,
    REQUEST_S,
    STALL,
    STEP_S,
    TOKEN_S,
)
from adp_policies.latency import PRIOR, PRIOR_TRANSFER_TOKEN_S, LatencyModel
from adp_policies.legs import Leg
from adp_policies.loads import CONTEXT, QUEUED, REQUESTS
from adp_router.dispatch import speeds
from adp_router.dispatch.eligibility import arm_of
from adp_router.dispatch.jobs import Job, Lease
from adp_router.dispatch.lines import Lines
from adp_router.dispatch.means import Mean
from adp_router.dispatch.overlap import Overlap
from adp_router.dispatch.sampling import Sampler
from adp_router.dispatch.slots import Slots
from adp_router.dispatch.stalls import StallWatch
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.lockstep import Basis
from adp_router.fleet.ranks import Rank
from adp_router.messages.results import Usage

_MEAN_OVER = 128
_LONGEST_GAP_S = 5.0
_TELLING_WAIT_S = 0.25
_USUAL_TRANSFER_TOKENS = 4096


class _Stalls:
    """A clock that runs while some rank of one group is predicted to prefill."""

    __slots__ = ("total_s", "until_s")

    def __init__(self) -> None:
        self.total_s = self.until_s = 0.0

    def read(self, now_s: float) -> float:
        return self.total_s - (self.until_s - now_s) if self.until_s > now_s else self.total_s

    def extend(self, until_s: float, now_s: float) -> None:
        if until_s > self.until_s:
            self.total_s += until_s - max(self.until_s, now_s)
            self.until_s = until_s


class Forecast:
    def __init__(self, fleet: Fleet) -> None:
        self.latency = LatencyModel(0)
        self.slots = Slots(fleet)
        self._fleet = fleet
        self._sampler = Sampler()
        self._speeds = speeds.Speeds()
        self._overlap = Overlap()
        self._lines = Lines()
        self._ranks: list[Rank] = []
        self._stalls_of: dict[Rank, _Stalls] = {}
        self._stalls: list[_Stalls] = []
        self._watches: dict[Rank, StallWatch] = {}
        self._arrived_s = -inf
        self._gap_s, self._work_s = Mean(_MEAN_OVER), Mean(_MEAN_OVER)
        self._steps = Mean(_MEAN_OVER, PRIOR[OUTPUT_TOKENS], weight=1)
        self._waited_share = Mean(_MEAN_OVER, weight=8)
        self._token_s = Mean(_MEAN_OVER, PRIOR[STEP_S], weight=1)
        self._transfer_tokens = Mean(_MEAN_OVER, _USUAL_TRANSFER_TOKENS, weight=1)
        self._transfer_s = Mean(_MEAN_OVER, _USUAL_TRANSFER_TOKENS * PRIOR_TRANSFER_TOKEN_S, weight=1)

    @property
    def has_seen_backlogs(self) -> bool:
        """Whether requests have really waited behind others' prefills. Until then a backlog is only a guess."""
        return self._waited_share.value > 0.5

    @property
    def has_seen_overload(self) -> bool:
        return self.slots.has_limits or self.has_seen_backlogs

    def room(self, ranks: BoolArray, backlog_s: float, now_s: float) -> tuple[int | None, float]:
        """How many more requests these ranks can take, if that has a limit. With 0: how soon time alone may help."""
        room = wait_s = inf
        if self.slots.has_limits:
            room, wait_s = self.slots.room(ranks, self.latency.prefilling_requests, now_s)
        if room and self.has_seen_backlogs:
            queued = (self._fleet.own + self._fleet.foreign)[:, QUEUED]
            by_backlog, wait_s = self.latency.room(queued, ranks, backlog_s, now_s)
            room = min(room, by_backlog)
        return None if room == inf else int(room), wait_s

    def lay_out(self) -> None:
        """Follow the fleet's ranks. Those that stay keep what is known of them."""
        ranks, earlier = self._fleet.ranks, self.latency
        self.latency = latency = LatencyModel(len(ranks))
        latency.constants = earlier.constants
        latency.arrivals_per_s, latency.usual_work_s = earlier.arrivals_per_s, earlier.usual_work_s
        latency.serial_share, latency.token_s = earlier.serial_share, earlier.token_s
        latency.transfer_token_s = earlier.transfer_token_s
        errors, present = np.zeros((2, len(ranks))), set(ranks)
        for was, rank in enumerate(self._ranks):
            if rank in present:
                latency.table[:, rank.index], errors[:, rank.index] = earlier.table[:, was], self._speeds.errors[:, was]
        self._ranks, self._speeds.errors = list(ranks), errors
        self.slots.lay_out()
        self._lines.lay_out()

    def group(self) -> None:
        ranks, lockstep = self._ranks, self._fleet.lockstep
        first: dict[str, int] = {}
        for rank in ranks:
            if lockstep[rank.endpoint.replica].holds:
                first.setdefault(rank.endpoint.replica, rank.index)
        self._watch_open_replicas()
        self.latency.capacity_tokens = np.array([rank.capacity_tokens or inf for rank in ranks], np.float64)
        groups = [first.get(rank.endpoint.replica, INDEPENDENT) for rank in ranks]
        timed = (group for group in first.values() if not ranks[group].endpoint.is_sidecar)
        if groups != self.latency.groups:
            self._overlap.forget_waves()
        self.latency.set_groups(groups, tuple(timed))
        leaders = [rank if group == INDEPENDENT else ranks[group] for rank, group in zip(ranks, groups, strict=True)]
        self._stalls_of = {leader: self._stalls_of.get(leader) or _Stalls() for leader in leaders}
        self._stalls = [self._stalls_of[leader] for leader in leaders]

    def note_arrival(self, arrived_s: float, work_s: float) -> None:
        latency = self.latency
        if self._arrived_s > -inf:
            gap_s = min(max(arrived_s - self._arrived_s, 0.0), _LONGEST_GAP_S)
            latency.arrivals_per_s = 1 / max(self._gap_s.add(gap_s), 1e-6)
        self._arrived_s = max(arrived_s, self._arrived_s)
        latency.usual_work_s = self._work_s.add(work_s)
        if self._sampler.keeps_up:  # or it would forget faster than it learns
            self._speeds.forget_a_little(latency.table)

    def start_prefill(self, job: Job, lease: Lease) -> float:
        """Call this before the lease is charged. Gives the time at which its prefill should end."""
        index, now_s, latency = lease.rank.index, lease.placed_s, self.latency
        own, foreign = self._fleet.own.item, self._fleet.foreign.item
        stalls, group = self._stalls[index], latency.groups[index]
        until_s = latency.start_prefill(index, lease.work_s, lease.uncached_tokens, now_s)
        is_first = not (own(index, QUEUED) or foreign(index, QUEUED))
        lease.runs_alone = is_first and (group == INDEPENDENT or stalls.until_s <= now_s)
        lease.ahead_s = until_s - lease.work_s - now_s
        lease.place = own(index, REQUESTS) + foreign(index, REQUESTS) + 1
        lease.stalls_s = stalls.read(now_s)
        if group in latency.timed_groups and job.leg is not Leg.DECODE:
            self._overlap.placed(job, lease, group, is_idle=lease.runs_alone and job.streams)
        if job.leg is Leg.PREFILL:  # which takes no slot
            self._lines.add(latency, job, lease)
        else:
            lease.runs_alone &= self.slots.placed(lease, streams=job.streams)
        stalls.extend(until_s, now_s)
        if (watch := self._watches.get(lease.rank)) is not None and job.leg is Leg.WHOLE:
            watch.placed(lease, None if job.streams else until_s)
        return until_s

    def end_prefill(self, job: Job, lease: Lease, now_s: float) -> None:
        index, latency, decodes = lease.rank.index, self.latency, job.leg is not Leg.PREFILL
        stalls_s = self._stalls[index].read(now_s)
        latency.end_prefill(index, lease.work_s, lease.uncached_tokens, now_s, decodes=decodes)
        if not decodes:
            self._lines.remove(latency, lease, now_s)
        elif lease.saw_first_token:
            if lease.awaits_prefill:
                lease.awaits_prefill, lease.placed_s = False, now_s
            self._watch_slots(job, lease, stalls_s - lease.stalls_s, now_s)
        elif job.streams:
            self.slots.stream_left(lease)
        if (group := latency.groups[index]) in latency.timed_groups:
            self._overlap.prefilled(lease, group, now_s)
            latency.serial_share, latency.pauses_waves = self._overlap.serial_share, self._overlap.pauses_waves
        lease.prefilled_s, lease.stalls_s = now_s, stalls_s
        if lease.saw_first_token and (watch := self._watches.get(lease.rank)) is not None and job.leg is Leg.WHOLE:
            watch.prefilled(lease, now_s)

    def end_request(self, job: Job, lease: Lease, usage: Usage | None, now_s: float) -> bool:
        """Call this before the lease is released. `usage` is None unless the request was served to its end.

        Says whether it is in the sample that is learned from.
        """
        if job.leg is not Leg.PREFILL:
            self.slots.ended(lease, now_s)
            self.latency.end_decoding(lease.rank.index, lease.prefilled_s)
        is_sampled = (usage is not None or lease.saw_first_token) and self._sampler.takes(len(self._ranks), now_s)
        if not job.is_pinned:
            usage = None
        if (watch := self._watches.get(lease.rank)) is not None and job.leg is Leg.WHOLE:
            is_telling = usage is not None and not lease.was_paused and lease.saw_first_token == job.streams
            watch.ended(lease, self._weighed_steps(lease, usage) if usage and is_telling else 0.0, now_s)
        if usage is not None and is_sampled:
            self._learn(job, lease, usage, now_s)
        return is_sampled

    def note_steps(self, steps: float) -> None:
        """Of one reply, after its first token."""
        self.latency.constants[OUTPUT_TOKENS] = self._steps.add(max(steps, 1))

    def publish_verdict(self, rank: Rank) -> None:
        """Let the fleet know what traffic has shown of the rank's replica."""
        watch = self._watches.get(rank)
        if watch and watch.verdict is not None and watch.verdict != rank.endpoint.lockstep_signs.get(Basis.TRAFFIC):
            for sibling in watch.ranks:
                sibling.endpoint.lockstep_signs[Basis.TRAFFIC] = watch.verdict
            self._fleet.refresh()

    def _watch_slots(self, job: Job, lease: Lease, stalled_s: float, now_s: float) -> None:
        index, fleet, constants = lease.rank.index, self._fleet, self.latency.constants
        alone_s = lease.work_s + constants.item(LAG_S) + constants.item(STEP_S)
        if job.leg is Leg.DECODE:
            alone_s += lease.uncached_tokens * self.latency.transfer_token_s + self.latency.token_s
        if self.latency.groups[index] == INDEPENDENT:
            stalled_s = 0.0
        elif job.leg is Leg.WHOLE and lease.rank.endpoint.is_sidecar:  # which may have held it for a wave
            alone_s += arm_of(fleet, job).policy.max_hold
        self.slots.stream_started(lease, alone_s, stalled_s, now_s)

    def _watch_open_replicas(self) -> None:
        fleet, earlier, self._watches = self._fleet, self._watches, {}
        for replica, endpoints in fleet.replicas.items():
            ranks = [rank for endpoint in endpoints for rank in endpoint.ranks]
            # A sidecar may have several replicas behind it, and sees their traffic better itself.
            if ranks and fleet.lockstep[replica].is_open and not any(one.is_sidecar for one in endpoints):
                watch = earlier.get(ranks[0])
                self._watches |= dict.fromkeys(ranks, watch if watch and watch.ranks == ranks else StallWatch(ranks))

    def _weighed_steps(self, lease: Lease, usage: Usage) -> float:
        """A step counts for more on a busy rank, or a burst would look like a stall."""
        index, constants = lease.rank.index, self.latency.constants
        load = (self._fleet.own[index] + self._fleet.foreign[index]).tolist()
        extra_s: float = constants.item(REQUEST_S) * load[REQUESTS] + constants.item(CONTEXT_S) * load[CONTEXT]
        steps = max((usage.output_tokens or usage.events or 0) - 1, 0)
        return steps * (1 + extra_s / float(constants[STEP_S]))

    def _learn(self, job: Job, lease: Lease, usage: Usage, now_s: float) -> None:
        index, constants, length = lease.rank.index, self.latency.constants, job.prompt.length
        output_tokens = usage.events if usage.output_tokens is None else usage.output_tokens
        if job.leg is Leg.PREFILL:
            steps = 0.0
        elif output_tokens is None:
            steps = constants.item(OUTPUT_TOKENS)  # the product with the time of a step still comes out right
        else:
            steps = max(output_tokens - 1.0, 0.0)
            self.note_steps(steps)
        uncached = float(lease.uncached_tokens)
        if job.leg is Leg.DECODE:
            uncached = 1.0
        elif (cached := usage.cached_of(length)) is not None:
            if lease.may_load and cached > lease.expected_tokens:
                lease.runs_alone = False  # its time went partly into loading, and so tells no speed
            uncached = max(length - cached, 1.0)
        prefill = 1.0, uncached, uncached * (length - uncached / 2)
        own, foreign = self._fleet.own[index].tolist(), self._fleet.foreign[index].tolist()
        requests, context = own[REQUESTS] + foreign[REQUESTS], own[CONTEXT] + foreign[CONTEXT]
        stalled_s = max(self._stalls[index].read(now_s) - lease.stalls_s, 0.0)
        decode = steps, steps * requests, steps * context, stalled_s
        if lease.ahead_s > _TELLING_WAIT_S:
            decode_s = 0.0 if lease.saw_first_token else constants[STEP_S:STALL] @ decode[:-1]
            self._note_wait(lease, (lease.prefilled_s if lease.saw_first_token else now_s) - decode_s)
        if not lease.saw_first_token:
            work_s = uncached * PRIOR[TOKEN_S] + (steps + 1) * PRIOR[STEP_S]  # learned speeds would take in the waits
            if job.generates and not lease.was_paused:
                self.slots.replied_whole(lease, work_s, now_s)
            if lease.runs_alone and not lease.was_paused:
                self._sample(index, prefill + decode, now_s - lease.placed_s)
            return
        if job.leg is Leg.DECODE:
            self._note_transfer(lease)
        elif lease.runs_alone:
            self._sample(index, (*prefill, 0.0, 0.0, 0.0, 0.0), lease.prefilled_s - lease.placed_s)
        if steps and not lease.was_paused:
            self._sample(index, (0.0, 0.0, 0.0, *decode), now_s - lease.prefilled_s)
            self.latency.token_s = self._token_s.add(max((now_s - lease.prefilled_s) / steps, 1e-6))

    def _note_transfer(self, lease: Lease) -> None:
        """A decode leg also waits for the step that is under way, and for its own first."""
        latency = self.latency
        if lease.runs_alone:
            seconds = lease.prefilled_s - lease.placed_s - latency.constants.item(LAG_S) - 1.5 * latency.token_s
            mean_s = max(self._transfer_s.add(seconds), 0.0)
            latency.transfer_token_s = mean_s / self._transfer_tokens.add(lease.uncached_tokens)

    def _note_wait(self, lease: Lease, prefilled_s: float) -> None:
        self._waited_share.add(min(max((prefilled_s - lease.placed_s - lease.work_s) / lease.ahead_s, 0.0), 1.0))

    def _sample(self, index: int, counts: tuple[float, ...], seconds: float) -> None:
        latency, evidence = self.latency, self._speeds
        speeds.learn(latency.table, latency.constants, evidence.errors, evidence.samples, index, counts, seconds)
