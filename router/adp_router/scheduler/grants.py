"""From the leases of a job to what its HTTP worker is told."""

from adp_policies.legs import Leg
from adp_router.config.releases import ignores_pin
from adp_router.dispatch.jobs import Job
from adp_router.dispatch.pairs import decode_leg
from adp_router.fleet.ranks import Rank
from adp_router.messages.errors import RefusedError
from adp_router.messages.placement import Placement, RankLease
from adp_router.observe.requests import RequestTelemetry
from adp_router.scheduler.attempts import Attempts
from adp_router.scheduler.targeting import pairing_of


def placement_of(attempts: Attempts, job: Job, telemetry: RequestTelemetry, now_s: float) -> Placement:
    """Where both legs of a pair run at once, this places the decode leg too. Raises `RefusedError`."""
    attempts.cached_tokens = None  # an earlier attempt's prefill leg may have told them
    leases, split = [_grant(attempts, job, telemetry)], attempts.pool.fleet.split
    if job.leg is not Leg.PREFILL or not job.may_pair:
        return Placement(leases, job.fallback, None, job.unpaired)
    assert job.lease is not None
    attempts.prefill = job
    if split is not None and not split.protocol.is_concurrent:
        return Placement(leases, job.fallback, pairing_of(split, job.lease.rank))
    decode = split and grant_decode(attempts, decode_leg(job, streams=attempts.request.streams), telemetry, now_s)
    if split is None or decode is None:  # the ranks have changed since it got its lease
        attempts.prefill = None
        attempts.pool.dispatcher.release(job, None, now_s)
        raise RefusedError(503, "no_healthy_rank", "No rank that could decode the request is healthy.")
    return Placement([*leases, decode], job.fallback, pairing_of(split, job.lease.rank))


def grant_decode(attempts: Attempts, job: Job, telemetry: RequestTelemetry, now_s: float) -> RankLease | None:
    """None if no rank is left for it."""
    assert attempts.prefill is not None
    if not attempts.pool.dispatcher.place_decode(attempts.prefill, job, now_s):
        return None
    attempts.job = job
    return _grant(attempts, job, telemetry)


def grant_moved(attempts: Attempts, destination: str, now_s: float) -> RankLease | None:
    """The request has kept its pin, which may mean a rank of the endpoint that it went to."""
    pool, job = attempts.pool, attempts.job
    assert job is not None
    assert job.lease is not None
    ranks = [rank for rank in pool.fleet.ranks if str(rank.endpoint.destination) == destination]
    if not ranks:
        pool.dispatcher.release(job, None, now_s)
        attempts.job = None
        return None
    pin = _pin_of(job.lease.rank)
    rank = next((rank for rank in ranks if _pin_of(rank) == pin), ranks[0])
    attempts.job = job = pool.dispatcher.move(job, rank, now_s)
    assert job.lease is not None
    del job.lease.verdict
    return RankLease(
        rank.id, pool.address_of(rank.endpoint), pin, rank.remote_id, job.lease.matched_tokens, 0, 0.0, 0.0
    )


def _pin_of(rank: Rank) -> int | None:
    endpoint = rank.endpoint
    if endpoint.is_sidecar:
        return rank.number
    number = endpoint.first_rank + rank.number
    return number if number or len(endpoint.ranks) > 1 else None


def _grant(attempts: Attempts, job: Job, telemetry: RequestTelemetry) -> RankLease:
    pool, lease = attempts.pool, job.lease
    assert lease is not None
    rank, endpoint, matched = lease.rank, lease.rank.endpoint, lease.matched_tokens
    if ignores_pin(rank.server.engine, rank.server.version, job.route):
        siblings = [sibling for sibling in endpoint.ranks if sibling.server is rank.server]
        if len(siblings) > 1:
            job.is_pinned, matched = False, pool.dispatcher.surely_matched(job, siblings)
    if attempts.entry is not None:
        attempts.entry.trial.placed(attempts.entry, job, rank)
    opinion = None if pool.shadow is None else pool.shadow.claim(job, attempts.request.request_id)
    why = telemetry.placed(pool.fleet, pool.feeds, job, attempts.request, matched, opinion)
    if not job.follows_prefill:
        attempts.why, attempts.held_s = why, lease.verdict.held_s
    del lease.verdict  # the telemetry keeps it within a budget, and a lease may last for minutes
    return RankLease(
        rank.id,
        pool.address_of(endpoint),
        _pin_of(rank),
        rank.remote_id,
        matched,
        job.ticket,
        attempts.held_s or 0.0,
        max(pool.dispatcher.max_hold_s(job, lease.work_s) - (lease.placed_s - job.arrived_s), 0),
        attempts.request.leg if pool.fleet.split is None else job.leg,
    )
