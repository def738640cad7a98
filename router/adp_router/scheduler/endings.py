"""Learns from how attempts and their legs end: releases their leases, judges their ranks and audits the prediction."""

from collections import OrderedDict

from adp_policies.legs import Leg
from adp_router.dispatch.jobs import Job, Lease
from adp_router.fleet.ranks import Rank
from adp_router.health.outliers import Failure
from adp_router.messages.results import Outcome, Result, Usage
from adp_router.observe.requests import RequestTelemetry
from adp_router.scheduler.attempts import Attempts
from adp_router.scheduler.unseen import OnEnd

_MAX_RESPONSE_IDS = 100_000


class Endings:
    def __init__(self, telemetry: RequestTelemetry) -> None:
        self.rank_of_response: OrderedDict[str, Rank] = OrderedDict()
        self._telemetry = telemetry

    def note_home(self, response_id: str, rank: Rank) -> None:
        self.rank_of_response[response_id] = rank
        if len(self.rank_of_response) > _MAX_RESPONSE_IDS:
            self.rank_of_response.popitem(last=False)

    def prefilled(self, attempts: Attempts, usage: Usage, now_s: float) -> None:
        """Where the decode leg has no rank yet, the prefill leg keeps its room until it has."""
        pool, job = attempts.pool, attempts.prefill
        assert job is not None
        lease, decode = _lease_of(job), None if attempts.job is job else attempts.job
        pool.silence.answered(job, lease, now_s)
        self._telemetry.history.first_tokens.add(lease, now_s)
        pool.dispatcher.prefilled(job, decode, now_s)
        attempts.prefill_usage = usage = lease.rank.server.completed(usage, job.route)
        self._audit(attempts, job, usage, now_s)
        if decode is not None:
            pool.dispatcher.release(job, usage, now_s)

    def first_token(self, attempts: Attempts, job: Job, now_s: float) -> None:
        pool, lease = attempts.pool, job.lease
        assert lease is not None
        if job.is_pinned and not job.is_forwarded:
            self._telemetry.history.first_tokens.add(lease, now_s)
        pool.dispatcher.first_token(job, now_s)
        if not job.is_forwarded:
            pool.silence.answered(job, lease, now_s)
            if pool.fleet.restricted:
                pool.outliers.began(lease.rank)
        if job.follows_prefill:
            _credit_prefill(attempts, job, now_s)
        if attempts.failures:
            attempts.convict()

    def settle(self, attempts: Attempts, last: Job, outcome: Outcome, now_s: float) -> None:
        """`last` is the attempt's present job."""
        dispatcher, prefill = attempts.pool.dispatcher, attempts.prefill
        job = last if prefill is None else attempts.ended_by(outcome)
        if job.lease is not None and outcome.result is Result.SERVED:
            self._note_served(attempts, job, job.lease, outcome, now_s)
        dispatcher.release(last, outcome.usage, now_s)
        if prefill is not None and prefill is not last and attempts.prefill_usage is None:
            dispatcher.release(prefill, None, now_s)
        if job.lease is not None and outcome.result is not Result.SERVED:
            attempts.failures += _failures(attempts, job, last, outcome)
            attempts.has_failed_midway = outcome.is_final
        attempts.job = attempts.prefill = attempts.prefill_usage = None

    def settle_unseen(self, attempts: Attempts, job: Job, outcome: Outcome, on_end: OnEnd, now_s: float) -> None:
        if outcome.result is Result.SERVED and not job.is_forwarded:
            attempts.pool.outliers.served(_lease_of(job).rank, now_s)
        attempts.pool.unseen.end(job, outcome.unseen_for_s or 0.0, on_end, now_s)
        attempts.job = None

    def _note_served(self, attempts: Attempts, job: Job, lease: Lease, outcome: Outcome, now_s: float) -> None:
        pool = attempts.pool
        if job.follows_prefill:
            if attempts.prefill_usage is None and outcome.usage is not None:  # this reply has overtaken the other
                self.prefilled(attempts, outcome.usage, now_s)
            if not lease.saw_first_token:
                _credit_prefill(attempts, job, now_s)
        if not job.is_forwarded:
            if lease.prefilling:
                pool.silence.answered(job, lease, now_s)
            pool.outliers.served(lease.rank, now_s)
            if outcome.usage is not None:
                outcome.usage = lease.rank.server.completed(outcome.usage, job.route)
        if attempts.failures:
            attempts.convict()
        if outcome.usage is not None:
            if job.leg is not Leg.DECODE and not job.follows_prefill:
                self._audit(attempts, job, outcome.usage, now_s)
            self._telemetry.record(job, outcome.usage)
        lease.placed_s += outcome.held_s  # the rank had it only from then on
        job.held_for = job.held_for or ("wave" if outcome.held_s else None)
        lease.was_paused = outcome.was_paused
        if outcome.response_id is not None:
            self.note_home(outcome.response_id, lease.rank)
        if attempts.entry is not None:
            attempts.entry.trial.served(attempts.entry, outcome)

    def _audit(self, attempts: Attempts, job: Job, usage: Usage, now_s: float) -> None:
        assert job.lease is not None
        attempts.pool.audit.record(job, job.lease, usage, now_s)
        attempts.cached_tokens = usage.cached_tokens
        self._telemetry.served(attempts.pool.fleet, job, usage)


def _credit_prefill(attempts: Attempts, decode: Job, now_s: float) -> None:
    """A prefill rank has served only when its decode rank begins, as its transfers may all fail."""
    rank = _lease_of(attempts.prefill).rank
    attempts.pool.outliers.served(rank, now_s)
    attempts.pool.transfers.succeeded(rank, _lease_of(decode).rank)


def _failures(attempts: Attempts, job: Job, last: Job, outcome: Outcome) -> tuple[Failure, ...]:
    """`job` is the one that has failed."""
    result = outcome.result
    if job is attempts.prefill and attempts.prefill_usage is not None:  # it lacked a decode rank, or is down by now
        return ()
    is_transferring = attempts.prefill is not None and last.leg is Leg.DECODE and not outcome.is_final
    if is_transferring and result in (Result.ERROR, Result.TRANSFER_FAILED):
        attempts.failed_transfers += 1
        return _of_transfer(attempts, job, last)
    attempts.failed_transfers += result is Result.TRANSFER_FAILED
    return (attempts.pool.note_failure(job, _lease_of(job), result),)


def _of_transfer(attempts: Attempts, job: Job, decode: Job) -> tuple[Failure, ...]:
    """Either rank may be at fault, whichever has told of it. The retry leaves that one, at least."""
    pool, result = attempts.pool, Result.TRANSFER_FAILED
    first, second = _lease_of(attempts.prefill), _lease_of(decode)
    teller, other = (second, first) if job is decode else (first, second)
    if (suspect := pool.transfers.failed(first.rank, second.rank)) is None:
        partner = other.rank if pool.transfers.has_stand_in(teller.rank) else None
        return Failure(other.rank, result), Failure(teller.rank, result, partner=partner)
    guilty, innocent = (first, second) if suspect is first.rank else (second, first)
    return Failure(innocent.rank, result), pool.note_failure(job, guilty, result)


def _lease_of(job: Job | None) -> Lease:
    assert job is not None
    assert job.lease is not None
    return job.lease
