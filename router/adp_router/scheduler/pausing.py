"""The requests that wait while a pool is paused. Each is prepared anew after it, as the ranks may have changed."""

import asyncio
from itertools import count

from adp_router.dispatch.jobs import Job
from adp_router.dispatch.waiting import Waiting
from adp_router.fleet.fleet import Fleet
from adp_router.messages.errors import RefusedError
from adp_router.messages.placement import PlacementRequest
from adp_router.peer import legacy

_FOR_A_FRONT_S = 1.0
"""Then it takes another rank, or waits itself. Refused at once, it could use up its tries before it knew why."""


class PauseQueue:
    def __init__(self, fleet: Fleet, waiting: Waiting) -> None:
        self._fleet = fleet
        self._waiting = waiting
        self._futures: dict[Job, asyncio.Future[None]] = {}
        self._numbers = count()
        fleet.watchers.append(self._follow_fleet)

    def takes(self, request: PlacementRequest) -> bool:
        """A front may have other ranks than those that sleep here."""
        return self._fleet.is_resting and (request.choice is None or self._fleet.is_paused)

    async def wait(self, request: PlacementRequest, max_waiting: int, max_wait_s: float) -> None:
        """Until the pause ends. Raises `RefusedError`."""
        job = Job(prompt=request.prompt, arrived_s=self._fleet.clock(), number=next(self._numbers))
        job.tenant, job.priority, job.share = request.tenant, request.priority, request.share
        self._futures[job] = future = asyncio.get_running_loop().create_future()
        self._waiting.add(job)
        if len(self._futures) > max_waiting:
            error = RefusedError(429, "queue_full", "The model is paused, and the router's queue is full.")
            self._end(self._waiting.least_entitled(), error)
        has_other_places = request.choice is not None and not legacy.leaves_choices(request.choice)
        try:
            async with asyncio.timeout(_FOR_A_FRONT_S if has_other_places else max_wait_s):
                await future
        except TimeoutError:
            if has_other_places:
                raise RefusedError(503, "no_healthy_rank", "The chosen rank is paused.") from None
            raise RefusedError(503, "queue_timeout", "The model is still paused. Try again soon.") from None
        finally:
            self._end(job, None)

    def _follow_fleet(self) -> None:
        if self._futures and not self._fleet.is_resting:
            for job in list(self._waiting.in_turn(self._fleet.clock())):
                self._end(job, None)

    def _end(self, job: Job, error: RefusedError | None) -> None:
        self._waiting.remove(job, served=False)
        if (future := self._futures.pop(job, None)) is None or future.done():
            return
        if error is None:
            future.set_result(None)
        else:
            future.set_exception(error)
