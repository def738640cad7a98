"""Which requests to take back from ranks that have stopped answering."""

from collections.abc import Callable, Hashable, Sequence

from adp_policies.legs import Leg
from adp_router.dispatch.jobs import Job
from adp_router.health.outliers import Failure
from adp_router.messages.catalog import Catalog
from adp_router.messages.errors import RefusedError
from adp_router.messages.placement import PlacementRequest
from adp_router.messages.results import Result
from adp_router.peer import legacy
from adp_router.scheduler.attempts import Attempts
from adp_router.scheduler.pool import Pool

Prepare = Callable[[PlacementRequest, Sequence[Failure]], tuple[Pool, Job]]


class Recalls:
    """For one review, in which like requests share one search for another rank."""

    def __init__(self, prepare: Prepare, catalog: Catalog, now_s: float) -> None:
        self._prepare = prepare
        self._catalog = catalog
        self._now_s = now_s
        self._known: dict[Hashable, bool] = {}

    def should_move(self, attempts: Attempts) -> bool:
        """Only if its rank has stopped answering, and one that answers could take it."""
        if (
            attempts.prefill is not None
            and attempts.has_lost_prefill()
            and self._has_better(attempts, attempts.prefill)
        ):
            return True
        return any(self._should_leave(attempts, job) for job in attempts.running())

    def _should_leave(self, attempts: Attempts, job: Job) -> bool:
        request, lease = attempts.request, job.lease
        assert lease is not None
        if job.leg is Leg.DECODE and lease.rank.is_stalled:  # it would wake to fetch blocks that are another's by then
            return True
        if request.choice is not None:
            return lease.rank.is_stalled and legacy.ends_stalled(request.choice, self._catalog)
        is_stuck = lease.rank.is_stalled or attempts.pool.silence.gives_up_on(job, lease, self._now_s)
        return is_stuck and self._has_better(attempts, job)

    def _has_better(self, attempts: Attempts, job: Job) -> bool:
        request, lease = attempts.request, job.lease
        assert lease is not None
        pin = request.pin if request.strict and request.previous_response is None else None
        kind = (
            request.pool,
            request.prompt.scope.adapter,
            request.barred_engines,
            pin,
            attempts.failures,
            job.leg,
            request.obstacle,
        )
        if kind not in self._known:
            try:
                _, retry = self._prepare(request, (*attempts.failures, Failure(lease.rank, Result.RECALLED)))
                is_better = not all(rank.health.is_set_aside for rank in retry.ranks or ())
                self._known[kind] = is_better and attempts.pool.dispatcher.can_serve(retry)
            except RefusedError:
                self._known[kind] = False
        return self._known[kind]
