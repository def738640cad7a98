"""A replica, as its driver sees it: submit jobs, ask when something is next due, and advance to that time."""

import math
from bisect import insort
from collections import deque
from collections.abc import Sequence
from operator import itemgetter

from adp_router.sim.model.group import StepGroup
from adp_router.sim.model.jobs import Job, Load, Reusable, StepReport, Windows
from adp_router.sim.model.reusing import new_rank
from adp_router.sim.model.spec import FleetSpec


class Replica:
    """Times are seconds from any origin at or after 0, and never go back. The driver bounds how many jobs it submits.

    Steps that only decode are skipped in closed form, unless `every_step` asks for a report from each.
    """

    def __init__(self, spec: FleetSpec, *, every_step: bool = False) -> None:
        self.spec = spec
        self.now = 0.0
        """How far it has advanced. Questions are answered for this time."""
        self._ranks = [new_rank(index, spec) for index in range(spec.ranks)]
        members = [self._ranks] if spec.lockstep else [[rank] for rank in self._ranks]
        self._groups = [StepGroup(ranks, spec, every_step=every_step) for ranks in members]
        self._due = [math.inf] * len(members)
        self._arriving: deque[tuple[float, Job]] = deque()
        self._read_until = 0.0
        """When the API process is through with the requests that it has."""
        self._fetched_until = [0.0] * spec.ranks

    @property
    def next_event_time(self) -> float:
        """Nothing is reported before this time, unless a job is submitted or aborted. Infinite when idle."""
        due = min(self._due)
        return min(due, self._arriving[0][0]) if self._arriving else due

    def submit(self, job: Job, rank: int, now: float) -> None:
        """The job joins its rank at the next step boundary. Those submitted before one `advance` can share a step."""
        if job.prompt_tokens < 1 or job.output_tokens < 1 or not 0 <= rank < len(self._ranks):
            raise ValueError("a job needs a token of prompt, a token of output and one of the replica's ranks")
        job.rank = rank
        admission, transfer = self.spec.admission, self.spec.transfer
        due = max(now, self.now, self._read_until) + admission.request + admission.token * job.prompt_tokens
        self._read_until = due
        if job.is_transferred:
            held = 0 if transfer.protocol == "sglang" else self.match(rank, job.keys, job.prompt_tokens - 1)
            self._fetched_until[rank] = max(due, self._fetched_until[rank]) + transfer.token * (
                job.prompt_tokens - held
            )
            due = self._fetched_until[rank] + transfer.request
        insort(self._arriving, (due, job), key=itemgetter(0))

    def abort(self, job: Job) -> None:
        """Drop a job at the end of the present step. Nothing happens to one that has ended."""
        if job.finished_at is None and job.rank >= 0:
            self._arriving = deque(entry for entry in self._arriving if entry[1] is not job)
            self._interrupt(job.rank, self.now)
            self._ranks[job.rank].abort(job)

    def advance(self, now: float) -> list[StepReport]:
        """Run up to and including `now`, a finite time, and give the reports in order."""
        reports: list[StepReport] = []
        arriving, due = self._arriving, self._due
        while True:
            soonest = min(due)
            if arriving and arriving[0][0] <= min(soonest, now):
                time, job = arriving.popleft()
                self._ranks[job.rank].enqueue(job)
                self._interrupt(job.rank, time)
            elif soonest <= now and soonest < math.inf:
                at = due.index(soonest)
                self._groups[at].turn(reports)
                due[at] = self._groups[at].due
            else:
                self.now = max(self.now, now)
                return reports

    def match(self, rank: int, keys: Sequence[int], tokens: int) -> int:
        """How many of a prompt's first `tokens` tokens the rank could resume from. Recency does not change."""
        if self.spec.pin_running:  # only then does decoding evict
            self._catch_up(rank)
        return self._ranks[rank].match(keys, tokens)

    def reusable(self, rank: int, keys: Sequence[int], windows: Windows, tokens: int) -> Reusable:
        """What the rank has of them beyond that match. Ask for the match first."""
        return self._ranks[rank].reusable(keys, windows, tokens)

    def generated(self, job: Job) -> int:
        self._catch_up(job.rank)
        return self._ranks[job.rank].generated(job)

    def load(self, rank: int) -> Load:
        """Jobs that the API process has yet to pass on are not counted."""
        self._catch_up(rank)
        return self._ranks[rank].load()

    def kv_usage(self, rank: int) -> float:
        self._catch_up(rank)
        return self._ranks[rank].kv_usage()

    def preemptions(self, rank: int) -> int:
        return self._ranks[rank].preemptions

    def set_speed(self, rank: int, speed: float) -> None:
        """It holds from the next change in the rank's batch."""
        self._ranks[rank].set_speed(speed)

    def reset_cache(self, rank: int) -> bool:
        """Empty a rank's cache, unless it runs a job. As in vLLM, the rank tells of it with its next step."""
        return self._ranks[rank].reset_cache()

    def _group_of(self, rank: int) -> int:
        return 0 if self.spec.lockstep else rank

    def _catch_up(self, rank: int) -> None:
        self._groups[self._group_of(rank)].catch_up(self.now)

    def _interrupt(self, rank: int, now: float) -> None:
        at = self._group_of(rank)
        self._groups[at].interrupt(now)
        self._due[at] = self._groups[at].due
