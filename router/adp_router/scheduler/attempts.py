"""What the scheduler keeps of one request, through all its attempts."""

from msgspec import Struct

from adp_policies.legs import Leg
from adp_router.dispatch.jobs import Job
from adp_router.fleet.health import STALLED, Outage
from adp_router.health.outliers import Failure
from adp_router.messages.placement import PlacementRequest
from adp_router.messages.results import Outcome, Result, Usage
from adp_router.scheduler.pool import Pool
from adp_router.scheduler.trials import Entry

_LOST = STALLED | {Outage.UNREACHABLE, Outage.UNHEALTHY, Outage.SIBLING_DOWN, Outage.REPORTED_DOWN}
_FETCHED_WITHIN_S = 30.0  # also covers the time that health checks take to notice


class Attempts(Struct, gc=False):
    request: PlacementRequest
    pool: Pool
    job: Job | None = None
    """That of the attempt which is under way. Of a pair: its prefill leg, until its decode leg has a rank."""
    prefill: Job | None = None
    """Set while the attempt is a pair, also after this leg has ended."""
    prefill_usage: Usage | None = None
    """Set once that leg has answered."""
    failures: tuple[Failure, ...] = ()
    failed_transfers: int = 0
    has_failed_midway: bool = False
    why: str | None = None
    held_s: float | None = None
    cached_tokens: int | None = None
    entry: Entry | None = None
    """Set if its pool has arms."""

    def enter(self, pool: Pool, job: Job) -> None:
        """Its first pool, or one that a reload has put in that one's place. It leaves the old pool's experiment."""
        if self.entry is not None:
            self.entry.trial.finish(self.entry, None, self.pool.unix_s)
        self.pool = pool
        self.entry = None if pool.trial is None else pool.trial.enter(self.request, job, pool.unix_s)

    def forgive_pause(self) -> tuple[Failure, ...]:
        """The ranks that turned it away because they slept are as good as any now. Gives the other failures."""
        self.failures = tuple(one for one in self.failures if one.result not in (Result.REFUSED, Result.RECALLED))
        return self.failures

    def running(self) -> list[Job]:
        """The jobs that a rank is working on."""
        is_prefilling = self.prefill is not None and self.prefill is not self.job and self.prefill_usage is None
        jobs = (self.prefill, self.job) if is_prefilling else (self.job,)
        return [job for job in jobs if job is not None and job.lease is not None]

    def has_lost_prefill(self) -> bool:
        """The decode leg may be waiting, for minutes, for the blocks of a rank that has gone down.

        A reply that does not stream shows no first token, so only a recent one is doubted. NIXL fails at once.
        """
        if self.prefill is None or self.job is None or self.job.leg is not Leg.DECODE:
            return False
        prefill, decode = self.prefill.lease, self.job.lease
        if prefill is None or decode is None or prefill.rank.outage not in _LOST or not decode.prefilling:
            return False
        is_recent = decode.placed_s > prefill.rank.health.since_s - _FETCHED_WITHIN_S
        return self.request.streams or (is_recent and self.request.protocol != "nixl")

    def ended_by(self, outcome: Outcome) -> Job:
        """The leg of a pair that the outcome tells of. A decode leg that waits for its prefill is not late."""
        job, prefill = self.job, self.prefill
        assert job is not None
        assert job.lease is not None
        assert prefill is not None
        if outcome.result in (Result.CLIENT_LEFT, Result.RECALLED, Result.TIMEOUT):
            is_waiting = job.lease.awaits_prefill or self.has_lost_prefill()
            return prefill if is_waiting and not job.lease.rank.is_stalled else job
        return prefill if outcome.is_of_prefill else job

    def convict(self) -> None:
        """The present attempt serves, so the request was not at fault in the earlier ones.

        If it is a pair, it clears its own ranks of a failed transfer.
        """
        scope, outliers = self.request.prompt.scope, self.pool.outliers
        legs = () if self.prefill is None else (self.prefill, self.job)
        serving = {job.lease.rank for job in legs if job is not None and job.lease is not None}
        cleared = [one for one in self.failures if one.result is Result.TRANSFER_FAILED and one.rank in serving]
        outliers.weigh(cleared, had_no_retry=False)
        guilty = [failure for failure in self.failures if failure not in cleared]
        outliers.convict(guilty, self.request.route, scope.adapter or scope.model)
        self.failures = ()
