"""Finds the ranks that answer nothing while their peers answer, though their health checks pass. No I/O.

A request is *late* when it has waited longer for its answer than any recent one on any rank, and for at least a
second. A longer prompt or a higher `max_tokens` earns more time. A late request counts even after its client has
given up.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from adp_policies.legs import Leg
from adp_router.dispatch.jobs import Job, Lease
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.health import State
from adp_router.fleet.ranks import GONE, Rank
from adp_router.health.outliers import SILENT, OutlierDetector

_KEPT_BY_AN_ANSWER = 0.98
_SLOWEST_PREFILL_TOKENS_PER_S = 1000
_SLOWEST_DECODE_TOKENS_PER_S = 5
_UNLIMITED_OUTPUT_TOKENS = 4096
_LATE_AFTER_S = 1.0
_SILENT_AFTER_S = 3.0
_PATIENCE_WITH_WHOLE_REPLIES = 4
_MAX_ABANDONED = 64


@dataclass(slots=True)
class _Usual:
    """The highest values of recent answers, each fading slowly."""

    wait_s: float = 0.0
    uncached_tokens: float = 1.0
    output_tokens: float = 1.0


class _Wait(NamedTuple):
    from_s: float
    to_s: float
    expected_s: float
    streams: bool
    is_proof: bool
    """No long reply could explain it."""
    is_prefill: bool


@dataclass(slots=True)
class _Signs:
    heard_s: float = -inf
    kv_usage: float = 0.0
    reports_kv_usage: bool = False
    abandoned: deque[_Wait] = field(default_factory=lambda: deque(maxlen=_MAX_ABANDONED))


class SilenceDetector:
    """An answer is a stream's first token, or a whole reply. More tokens, or a growing cache, are signs of life too."""

    def __init__(self, fleet: Fleet, outliers: OutlierDetector) -> None:
        self._fleet = fleet
        self._outliers = outliers
        self._signs: defaultdict[Rank, _Signs] = defaultdict(_Signs)
        self._usual = {leg: (_Usual(), _Usual()) for leg in Leg}
        """Of whole replies, and of streams."""
        self._last_answered_s = [-inf, -inf]
        """When the latest request that has been answered was placed, and the latest prefill leg. Neither kind tells of
        the other's ranks: each answer of a prefill rank is followed by one of a decode rank."""

    def answered(self, job: Job, lease: Lease, now_s: float) -> None:
        usual, is_prefill = self._usual[job.leg][job.streams], job.leg is Leg.PREFILL
        usual.wait_s = max(now_s - lease.placed_s, usual.wait_s * _KEPT_BY_AN_ANSWER, 1e-6)
        usual.uncached_tokens = max(lease.uncached_tokens, usual.uncached_tokens * _KEPT_BY_AN_ANSWER)
        output_tokens = job.max_output_tokens or _UNLIMITED_OUTPUT_TOKENS
        usual.output_tokens = max(output_tokens, usual.output_tokens * _KEPT_BY_AN_ANSWER)
        self._last_answered_s[is_prefill] = max(lease.placed_s, self._last_answered_s[is_prefill])
        self.heard(lease.rank, now_s)

    def heard(self, rank: Rank, now_s: float) -> None:
        self._signs[rank].heard_s = now_s
        if rank.health.reason == SILENT and rank.index != GONE:
            self._outliers.restore(rank)

    def abandoned(self, job: Job, lease: Lease, now_s: float) -> None:
        """The client left before any answer."""
        if (wait := self._late_wait(job, lease, now_s)) is not None:
            self._signs[lease.rank].abandoned.append(wait._replace(is_proof=True))

    def gives_up_on(self, job: Job, lease: Lease, now_s: float) -> bool:
        """A reply that does not stream may be nearly done, so it is given much longer."""
        if lease.rank.health.reason != SILENT or lease.rank.health.state is State.TRIAL:
            return False
        patience_s = _PATIENCE_WITH_WHOLE_REPLIES * max(2 * self._expected_s(job, lease), _SILENT_AFTER_S)
        return job.streams or (now_s - lease.placed_s > patience_s and self._is_proof(job, lease, now_s))

    def tick(self, leased: Iterable[Job]) -> None:
        now_s = self._fleet.clock()
        self._follow_ranks(now_s)
        waits = {rank: list(signs.abandoned) for rank, signs in self._signs.items()}
        longest_s: defaultdict[str, float] = defaultdict(float)
        queued_s: defaultdict[Rank, float] = defaultdict(float)
        for job in leased:
            if (
                (lease := job.lease) is not None
                and lease.prefilling
                and not lease.awaits_prefill
                and lease.rank.index != GONE
            ):
                replica = lease.rank.endpoint.replica  # in lockstep, one rank's prefill holds up the others
                longest_s[replica] = max(longest_s[replica], self._extra_prefill_s(job, lease))
                queued_s[lease.rank] += lease.work_s
                if (wait := self._late_wait(job, lease, now_s)) is not None:
                    waits[lease.rank].append(wait)
        for endpoint in {rank.endpoint for rank, late in waits.items() if late}:
            ranks = [rank for rank in endpoint.ranks if _is_watched(rank)]
            for group in (ranks, *([rank] for rank in ranks)) if ranks else ():
                prefill_s = max(longest_s[endpoint.replica], *(2 * queued_s[rank] for rank in group))
                late = [wait for rank in group for wait in waits[rank] if _counts(wait, rank)]
                if late and self._is_silent(group, late, prefill_s):
                    self._outliers.set_aside(group, SILENT, is_proven=any(wait.is_proof for wait in late))

    def _follow_ranks(self, now_s: float) -> None:
        fleet = self._fleet
        for rank in [rank for rank in self._signs if rank.index == GONE]:
            del self._signs[rank]
        for rank, kv_usage in zip(fleet.ranks, fleet.kv_usage.tolist(), strict=True):
            signs = self._signs[rank]
            if kv_usage > signs.kv_usage > 0:
                self.heard(rank, now_s)
            signs.kv_usage = kv_usage
            signs.reports_kv_usage |= kv_usage > 0
            while signs.abandoned and signs.abandoned[0].to_s <= max(signs.heard_s, rank.health.since_s):
                signs.abandoned.popleft()

    def _is_silent(self, ranks: Sequence[Rank], waits: list[_Wait], prefill_s: float) -> bool:
        """Several requests are late, or one stream is very late, and a peer has answered one that came since."""
        is_on_trial = any(rank.health.state is State.TRIAL for rank in ranks)
        heard_s = max(self._signs[rank].heard_s for rank in ranks)
        from_s = max(min(wait.from_s for wait in waits), heard_s)
        quiet_s = max(wait.to_s for wait in waits) - from_s
        limit_s = max(2 * min(wait.expected_s for wait in waits), _SILENT_AFTER_S) + prefill_s
        needed = self._outliers.config.eject_after
        if is_on_trial:  # one late request is enough, or a second would have to suffer
            needed, limit_s = 1, _LATE_AFTER_S + prefill_s
        if len(waits) < needed:
            limit_s *= needed if any(wait.streams for wait in waits) else inf
        return quiet_s > limit_s and any(self._last_answered_s[wait.is_prefill] >= from_s for wait in waits)

    def _late_wait(self, job: Job, lease: Lease, now_s: float) -> _Wait | None:
        if now_s - lease.placed_s <= _LATE_AFTER_S:
            return None
        expected_s = self._expected_s(job, lease)
        if now_s - lease.placed_s <= expected_s:
            return None
        is_proof = self._is_proof(job, lease, now_s)
        return _Wait(lease.placed_s, now_s, expected_s, job.streams, is_proof, job.leg is Leg.PREFILL)

    def _is_proof(self, job: Job, lease: Lease, now_s: float) -> bool:
        """A reply that is being made shows in a stream or in the KV cache, and has an end."""
        longest_s = (job.max_output_tokens or _UNLIMITED_OUTPUT_TOKENS) / _SLOWEST_DECODE_TOKENS_PER_S
        return job.streams or self._signs[lease.rank].reports_kv_usage or now_s - lease.placed_s > longest_s

    def _expected_s(self, job: Job, lease: Lease) -> float:
        """The most that peers have lately taken, and more for a longer prompt or reply than theirs."""
        usual = self._usual[job.leg][job.streams]
        if not usual.wait_s:
            return inf
        longer = 1 if job.streams else (job.max_output_tokens or _UNLIMITED_OUTPUT_TOKENS) / usual.output_tokens
        return usual.wait_s * max(longer, 1) + self._extra_prefill_s(job, lease)

    def _extra_prefill_s(self, job: Job, lease: Lease) -> float:
        extra_tokens = max(lease.uncached_tokens - self._usual[job.leg][job.streams].uncached_tokens, 0)
        return max(
            extra_tokens / _SLOWEST_PREFILL_TOKENS_PER_S, 2 * lease.work_s * extra_tokens / lease.uncached_tokens
        )


def _is_watched(rank: Rank) -> bool:
    return rank.health.is_up and rank.health.state is not State.EJECTED


def _counts(wait: _Wait, rank: Rank) -> bool:
    """A rank that has come back is judged by the requests that it has been given since."""
    return wait.from_s >= rank.health.since_s or (rank.health.state is State.AVOIDED and rank.health.reason == SILENT)
