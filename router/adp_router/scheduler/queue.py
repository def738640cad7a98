"""Takes a job from its arrival to its lease: probes it, and lets it wait while the policy has no rank for it."""

import asyncio
from collections.abc import Callable
from itertools import takewhile
from math import inf

from adp_router.dispatch.dispatcher import Dispatcher
from adp_router.dispatch.jobs import Job
from adp_router.messages.errors import RefusedError
from adp_router.probe.prober import Prober
from adp_router.scheduler.targeting import nowhere

_RECHECK_S = 0.1  # room can also come from load that others report


class Queue:
    def __init__(
        self, dispatcher: Dispatcher, prober: Prober, max_waiting: int, max_wait_s: float, clock: Callable[[], float]
    ) -> None:
        self._dispatcher = dispatcher
        self._prober = prober
        self._max_waiting = max_waiting
        self._max_wait_s = max_wait_s
        self._clock = clock
        self._futures: dict[Job, asyncio.Future[None]] = {}
        self._woken = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_s = inf
        self._fleet_has_changed = False
        dispatcher.fleet.watchers.append(self._follow_fleet)

    async def lease(self, job: Job) -> None:
        """Returns once the job holds a lease. The caller releases the job, however this ends."""
        dispatcher = self._dispatcher
        if self._needs_probe(job):
            await self._probe(job)
        if not dispatcher.can_serve(job):
            raise _no_rank(job)
        if not dispatcher.place_at_once(job, self._clock()):
            dispatcher.enqueue(job)
            admitted = dispatcher.admit(self._clock())
            if not self._futures or job in admitted:  # room is given out in turn, so nobody jumps the queue
                self._bind([other for other in admitted if other is job or not self._is_stale(other)])
        if job.lease is not None:
            if self._futures or self._timer is None:  # else the timer that is set will do
                self._set_timer()
            return
        self._set_timer()
        job.held_for = job.held_for or "room"
        self._futures[job] = future = asyncio.get_running_loop().create_future()
        if len(self._futures) > self._max_waiting:
            self._shed_one()
        self._woken.set()
        try:
            await future
        finally:
            if self._futures.pop(job, None) is not None:  # it was cancelled, and must not be placed meanwhile
                dispatcher.release(job, None, self._clock())

    async def refresh(self, job: Job) -> None:
        """Probe a job again, unless its probe is recent."""
        if self._is_stale(job):
            await self._probe(job)

    def set_limits(self, max_waiting: int, max_wait_s: float) -> None:
        """Jobs that wait beyond a lowered `max_waiting` keep their place."""
        self._max_waiting, self._max_wait_s = max_waiting, max_wait_s
        self.wake()

    def wake(self) -> None:
        """Something has changed that may let a waiting job go."""
        if self._futures:
            self._woken.set()

    async def run(self) -> None:
        try:
            while True:
                await self._woken.wait()
                self._woken.clear()
                await self._place_waiting()
                self._set_timer()
        finally:
            if self._timer is not None:
                self._timer.cancel()

    async def _place_waiting(self) -> None:
        self._refuse_rankless()
        self._refuse_overdue()
        admitted = self._dispatcher.admit(self._clock())
        if stale := {job for job in admitted if self._is_stale(job)}:
            await asyncio.gather(*map(self._probe, stale))
            self._refuse_rankless()
            admitted = self._dispatcher.admit(self._clock())
        fresh = [job for job in admitted if job in stale or not self._is_stale(job)]
        if len(fresh) < len(admitted):
            self._woken.set()
        self._bind(fresh)

    def _set_timer(self) -> None:
        due_s = self._dispatcher.due_s
        if not self._futures and due_s == inf:
            return
        now_s = self._clock()
        # With nobody waiting, only estimates of load are due, and the next arrival brings those up to date itself.
        due_s = min(due_s, now_s + _RECHECK_S) if self._dispatcher.waiting else now_s + _RECHECK_S
        if due_s < self._timer_s:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._timer_s = asyncio.get_running_loop().call_later(due_s - now_s, self._ring), due_s

    def _ring(self) -> None:
        self._timer, self._timer_s = None, inf
        self._woken.set()

    def _follow_fleet(self) -> None:
        self._fleet_has_changed = True
        self.wake()

    def _bind(self, jobs: list[Job]) -> None:
        for job in self._dispatcher.bind(jobs, self._clock()) if jobs else ():
            future = self._futures.pop(job, None)
            if future is not None and not future.done():
                future.set_result(None)

    def _refuse_overdue(self) -> None:
        too_old_s = self._clock() - self._max_wait_s
        for job in list(takewhile(lambda job: job.arrived_s <= too_old_s, self._dispatcher.waiting.queued())):
            if job.arrived_s + job.unseated_s <= too_old_s:  # the wait for a seat has a bound of its own
                self._reject(job, RefusedError(503, "queue_timeout", "No rank had room in time. Try again soon."))

    def _refuse_rankless(self) -> None:
        """Call this before binding, which needs a fleet that has ranks."""
        if self._fleet_has_changed:
            self._fleet_has_changed = False
            for job in [job for job in self._futures if not self._dispatcher.can_serve(job)]:
                self._refuse(job, _no_rank(job))

    def _shed_one(self) -> None:
        """The session that has waited longest goes. If there is none, or it finds no place, a job is refused."""
        unseated, last = self._dispatcher.waiting.longest_unseated(), self._dispatcher.waiting.least_entitled()
        if unseated is not None and self._goes_now(unseated):
            return
        if (job := last or unseated) is not None:
            message = "Every rank is full, and so is the router's queue. Try again soon."
            self._reject(job, RefusedError(429, "queue_full", message))

    def _reject(self, job: Job, error: RefusedError) -> None:
        if not self._goes_now(job):
            self._refuse(job, error)

    def _goes_now(self, job: Job) -> bool:
        """A job that only waits for a wave or a seat is never refused for it."""
        if self._dispatcher.waiting.end_hold(job, self._clock()):
            self._bind([job])
        return job.lease is not None

    def _refuse(self, job: Job, error: RefusedError) -> None:
        future = self._futures.pop(job, None)
        self._dispatcher.release(job, None, self._clock())
        if future is not None and not future.done():
            future.set_exception(error)

    def _needs_probe(self, job: Job) -> bool:
        return bool(self._prober.targets) and job.front is None

    def _is_stale(self, job: Job) -> bool:
        return self._needs_probe(job) and self._clock() - job.probed_s > self._dispatcher.fleet.config.probe_timeout

    async def _probe(self, job: Job) -> None:
        job.ticket, report = await self._prober.probe(job.prompt, self._dispatcher.shortlist(job))
        job.report = report if report is None or job.report is None else report.after(job.report)
        job.probed_s = self._clock()


def _no_rank(job: Job) -> RefusedError:
    if job.pin is not None and job.strict:
        return RefusedError(503, "no_healthy_rank", f"The request is pinned to rank {job.pin.id}, which is down.")
    return nowhere()
