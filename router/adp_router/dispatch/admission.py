"""The jobs that wait in the router, and what each waits for: room on a rank, a wave, or a seat for its session."""

from collections.abc import Collection, Iterator
from itertools import chain
from math import inf

from adp_policies import Ranks, Request
from adp_policies.waves import Hold, due_wave
from adp_router.config.arms import CONTROL
from adp_router.dispatch.eligibility import arm_name_of, ranks_of
from adp_router.dispatch.forecast import Forecast
from adp_router.dispatch.jobs import Job
from adp_router.dispatch.pair_queue import PairQueue
from adp_router.dispatch.waiting import Waiting
from adp_router.dispatch.working_set import WorkingSet
from adp_router.fleet.fleet import Fleet
from adp_router.messages.results import Usage

_TICK_S = 0.001


class Admission(Collection[Job]):
    def __init__(self, fleet: Fleet, forecast: Forecast) -> None:
        self.holds: dict[Job, Hold] = {}
        self.working_sets: dict[str, WorkingSet] = {}
        """Of the arms whose policies admit sessions."""
        self.due_s = inf
        """When the passing of time may next let a job go."""
        self.pairs = PairQueue(fleet, forecast)
        self._fleet = fleet
        self._forecast = forecast
        self._queues: dict[str, Waiting] = {CONTROL: Waiting()}
        """All but those that wait for a seat, by arm. Arms that take turns on the same ranks share the control's."""
        self._queue_of: dict[Job, Waiting] = {}
        self._in_slice = CONTROL
        """The arm of the newest job there, whose rule says when there is room, or older slices' jobs might starve."""
        self._unqueued: dict[Job, None] = {}
        """Those that no overload keeps back: their wave or seat has come, or a front has queued them."""

    def __len__(self) -> int:
        if not self.working_sets:
            return len(self._queue_of)
        return len(self._queue_of) + sum(len(one.waiting) for one in self.working_sets.values())

    def __iter__(self) -> Iterator[Job]:
        return chain(self._queue_of, *(one.waiting for one in self.working_sets.values()))

    def __contains__(self, job: object) -> bool:
        return job in self._queue_of or self.lacks_seat(job)

    @property
    def has_queue(self) -> bool:
        """Whether a newcomer would have to take its turn."""
        return bool(self._queue_of)

    @property
    def lacks_room(self) -> bool:
        """Whether some job waits for more than its wave or its seat."""
        return len(self._queue_of) > len(self.holds)

    def queued(self) -> Iterator[Job]:
        """All but those that wait for a seat, in the order in which they began to wait."""
        return iter(self._queue_of)

    def lacks_seat(self, job: object) -> bool:
        return any(job in one.waiting for one in self.working_sets.values())

    def ruling_arm_of(self, job: Job) -> str:
        """Its own, unless it is left over from an earlier time slice."""
        is_shared = job.front is None and job in self._queues[CONTROL]
        return self._in_slice if is_shared else arm_name_of(self._fleet, job)

    def add(self, job: Job) -> None:
        """A job that `bind` has left waiting is here already."""
        if not self.lacks_seat(job):
            tells_slice = job.front is None and not (job.retry and self._queues[CONTROL])  # a retry keeps its old arm
            if tells_slice and self._fleet.arms[arm := arm_name_of(self._fleet, job)].ranks is None:
                self._in_slice = arm
            self._enqueue(job)
            if job.front is not None and job not in self.holds:
                self._unqueued[job] = None

    def hold(self, job: Job, hold: Hold) -> None:
        self._unqueued.pop(job, None)
        self.holds[job], job.held_for = hold, "wave"

    def seats(self, job: Job, request: Request, now_s: float) -> bool:
        """Whether the job may be placed as far as its session goes. If not, it now waits for a seat."""
        arm = arm_name_of(self._fleet, job)
        working_set = self.working_sets.get(arm)
        # A front's choice and a turn that follows a stored response are strict.
        if working_set is None or job in working_set or job.strict or job.retry or not job.generates:
            return True
        if job.held_for == "cache" or job.follows_prefill:  # it has had its wait, perhaps in an arm that is gone
            return True
        if working_set.admits(job, request, ranks_of(self._fleet, arm), self._forecast.latency, now_s):
            return True
        self.remove(job, served=False)
        job.held_for, self.due_s = "cache", now_s  # the room that it was given is free for the next
        return False

    def end_hold(self, job: Job, now_s: float) -> bool:
        """Let a job go without its wave or its seat. False if it waits for neither."""
        for working_set in self.working_sets.values():
            if job in working_set.waiting:
                working_set.let_in(job, now_s)
                self._unqueue(job)
        if self.holds.pop(job, None) is not None:
            self._unqueued[job] = None
        return job.held_for in ("wave", "cache") and job in self._unqueued

    def remove(self, job: Job, *, served: bool) -> None:
        if not (self._queue_of or self.holds):
            return
        if (queue := self._queue_of.pop(job, None)) is not None:
            if served and self._fleet.split is not None:
                queue.put_first(job)
            queue.remove(job, served=served)
        self.holds.pop(job, None)
        self._unqueued.pop(job, None)
        self.pairs.forget(job)

    def hand_over(self, prefill: Job, decode: Job) -> None:
        for working_set in self.working_sets.values():
            if prefill in working_set:
                working_set.hand_over(prefill, decode)

    def release(self, job: Job, usage: Usage | None, now_s: float) -> None:
        """The job has ended, whether or not it ever left."""
        self.remove(job, served=False)
        for working_set in self.working_sets.values():
            if job in working_set:
                working_set.release(job, usage, now_s)

    def longest_unseated(self) -> Job | None:
        oldest = (next(iter(one.waiting)) for one in self.working_sets.values() if one.waiting)
        return min(oldest, key=lambda job: job.arrived_s, default=None)

    def least_entitled(self) -> Job | None:
        """Who is refused when too many wait. It is none of those that wait for a seat."""
        return max(self._queues.values(), key=len).least_entitled() if self._queue_of else None

    def end_due_waits(self, ranks: Ranks | None, now_s: float) -> None:
        """`ranks` are needed only while there are holds."""
        self.due_s = inf
        for working_set in self.working_sets.values():
            for job in working_set.due(now_s):
                self._unqueue(job)
            self.due_s = min(self.due_s, working_set.due_s)
        if ranks is not None:
            for job in due_wave(self.holds, ranks, now_s):
                self.end_hold(job, now_s)
            self.due_s = min([self.due_s, *(hold.until_s for hold in self.holds.values())])

    def ruling_arms(self) -> list[str]:
        """One for each queue that has jobs."""
        return [self._in_slice if name == CONTROL else name for name, queue in self._queues.items() if queue]

    def in_turn(self, arm: str, now_s: float) -> tuple[Iterator[Job], int]:
        """The jobs of the arm's queue that wait for nothing but room, and how many of them there is room for."""
        queue = self._queues[self._queue_name(arm)]
        unqueued = [job for job in self._unqueued if job in queue]
        queued = (job for job in queue.in_turn(now_s) if job not in self.holds and job not in self._unqueued)
        if (split := self._fleet.split) is not None:
            jobs = self.pairs.in_turn(split, arm, unqueued, queued, now_s)
            self.due_s = min(self.due_s, self.pairs.due_s)
            return iter(jobs), len(jobs)
        room = self.room(arm, now_s) if len(self._queue_of) > len(self.holds) + len(self._unqueued) else 0
        if room == 0:
            return iter(unqueued), len(unqueued)
        return chain(unqueued, queued), len(queue) if room is None else len(unqueued) + room

    def room(self, arm: str, now_s: float) -> int | None:
        """How many jobs the arm's ranks can take without overload. None if nothing limits it."""
        if (split := self._fleet.split) is not None:
            least = min(self.pairs.rooms(split, arm, now_s))
            return None if least == inf else int(least)
        limit_s = self._fleet.arms[arm].policy.max_backlog
        if limit_s is None or not self._forecast.has_seen_overload:
            return None
        room, wait_s = self._forecast.room(ranks_of(self._fleet, arm), limit_s, now_s)
        if not room:
            self.due_s = min(self.due_s, now_s + wait_s + _TICK_S)
        return room

    def follow_arms(self) -> None:
        arms = self._fleet.arms
        self._in_slice = self._in_slice if self._in_slice in arms and arms[self._in_slice].ranks is None else CONTROL
        if self._queues.keys() != (names := {self._queue_name(arm) for arm in arms}):
            self._queues = {name: Waiting() for name in arms if name in names}
            for job in list(self._queue_of):
                self._enqueue(job)
        earlier, self.working_sets = self.working_sets, {}
        for name, arm in self._fleet.arms.items():
            if (settings := arm.policy.working_set) is not None:
                self.working_sets[name] = earlier.pop(name) if name in earlier else WorkingSet(self._fleet, 0.0)
                self.working_sets[name].max_wait_s = settings.max_wait
                self.working_sets[name].rank_count = max(int(ranks_of(self._fleet, name).sum()), 1)
        for working_set in earlier.values():
            for job in list(working_set.waiting):
                working_set.let_in(job, self._fleet.clock())
                self._unqueue(job)

    def _queue_name(self, arm: str) -> str:
        return CONTROL if self._fleet.arms[arm].ranks is None else arm

    def _enqueue(self, job: Job) -> None:
        self._queue_of[job] = queue = self._queues[self._queue_name(arm_name_of(self._fleet, job))]
        queue.add(job)

    def _unqueue(self, job: Job) -> None:
        self._enqueue(job)
        self._unqueued[job] = None
