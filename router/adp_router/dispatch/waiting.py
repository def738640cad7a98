"""The order of the router's queue: by priority, and within a priority by each tenant's fair share."""

import heapq
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import takewhile

from adp_router.dispatch.jobs import Job

_AGED_AFTER_S = 5.0
_AGED_ONE_IN = 4
_TOKENS_A_REQUEST = 512  # what a request weighs beyond its prompt


class Waiting:
    """Start-time fair queueing, in tokens.

    Jobs of a lower priority that have waited `_AGED_AFTER_S` take one place in `_AGED_ONE_IN`, oldest first. So none
    starves, and a deep backlog of them still cannot crowd out the higher priority.
    """

    def __init__(self) -> None:
        self._starts: OrderedDict[Job, float] = OrderedDict()
        """Each job's virtual start, in order of arrival."""
        self._lines: dict[tuple[int, Hashable], OrderedDict[Job, None]] = {}
        self._ends: dict[tuple[int, Hashable], float] = {}
        """The virtual end of each line's last job, for as long as its priority has a queue."""
        self._virtual_now: dict[int, float] = {}
        self._priorities: dict[int, int] = {}
        """How many lines each has."""
        self._passed = 0
        """Jobs served since one last went ahead of a higher priority."""

    def __len__(self) -> int:
        return len(self._starts)

    def __contains__(self, job: object) -> bool:
        return job in self._starts

    def __iter__(self) -> Iterator[Job]:
        """In order of arrival."""
        return iter(self._starts)

    def add(self, job: Job) -> None:
        key = job.priority, job.tenant
        self._starts[job] = start = max(self._virtual_now.get(job.priority, 0.0), self._ends.get(key, 0.0))
        self._ends[key] = start + (job.prompt.length + _TOKENS_A_REQUEST) / job.share
        if key not in self._lines:
            self._lines[key] = OrderedDict()
            self._priorities[job.priority] = self._priorities.get(job.priority, 0) + 1
        self._lines[key][job] = None

    def remove(self, job: Job, *, served: bool) -> None:
        if job not in self._starts:
            return
        if served:
            self._passed = 0 if job.priority < max(self._priorities) else self._passed + 1
        key, start = (job.priority, job.tenant), self._starts.pop(job)
        line = self._lines[key]
        if served:
            self._virtual_now[job.priority] = max(start, self._virtual_now.get(job.priority, 0.0))
        elif job is next(reversed(line)):  # a tenant does not pay for what was refused
            self._ends[key] = start
        del line[job]
        if not line:
            del self._lines[key]
            if others := self._priorities.pop(job.priority) - 1:
                self._priorities[job.priority] = others
            self._forget_idle_lines()

    def put_first(self, job: Job) -> None:
        """Before a job is served ahead of its tenant's earlier ones: it takes the first place, and each the next."""
        earlier = list(takewhile(lambda other: other is not job, self._lines[job.priority, job.tenant]))
        starts = [self._starts[other] for other in (*earlier, job)]
        self._starts.update(zip((job, *earlier), starts, strict=True))

    def in_turn(self, now_s: float) -> Iterator[Job]:
        """Lazily, in the order in which they should be served."""
        if len(self._lines) == 1:
            return iter(self._starts)
        return self._with_ageing(now_s)

    def least_entitled(self) -> Job:
        """The job to refuse when the queue is over its bound: the last of the tenant that most exceeds its share."""
        counts: dict[Hashable, int] = {}
        for (_, tenant), line in self._lines.items():
            counts[tenant] = counts.get(tenant, 0) + len(line)
        last_jobs = (next(reversed(line)) for line in self._lines.values())
        return max(last_jobs, key=lambda job: ((counts[job.tenant] - 1) / job.share, -job.priority, job.number))

    def _with_ageing(self, now_s: float) -> Iterator[Job]:
        top = max(self._priorities, default=0)
        lower = (line for (priority, _), line in self._lines.items() if priority < top)
        by_age = heapq.merge(*lower, key=lambda job: job.number)
        given: set[Job] = set()
        passed = self._passed
        for job in heapq.merge(*self._lines.values(), key=lambda job: (-job.priority, self._starts[job], job.number)):
            if passed >= _AGED_ONE_IN - 1:
                oldest = next((other for other in by_age if other not in given), None)
                if oldest is not None and now_s - oldest.arrived_s >= _AGED_AFTER_S:
                    given.add(oldest)
                    yield oldest
                passed = 0
            if job not in given:
                given.add(job)
                passed += 1
                yield job

    def _forget_idle_lines(self) -> None:
        if not self._lines:
            self._ends.clear()
            self._virtual_now.clear()
        elif len(self._ends) > 2 * len(self._lines) + 1024:
            self._ends = {key: self._ends[key] for key in self._lines}
