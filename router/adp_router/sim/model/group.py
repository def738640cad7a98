"""Ranks that step together: all of a lockstep replica, or one independent rank.

Attention is each rank's own work, and the experts' work is shared evenly. Take two ranks, an `expert_share` of 0.6,
and prefills of 1 s of work. One makes a step of 0.4 + 0.3 s, and two side by side one of 0.4 + 0.6 s.
"""

import math
from bisect import bisect_left

from adp_router.sim.model.jobs import StepReport
from adp_router.sim.model.rank import Rank
from adp_router.sim.model.spec import FleetSpec


class Run:
    """Steps in which no batch changes, timed in closed form.

    On one rank, step j takes `seconds + growth * j`, as each context gains a token. The group waits for its slowest
    rank, so the run is a few stretches, each an arithmetic series set by one rank.
    """

    def __init__(self, start: float, steps: int, paces: list[tuple[float, float]]) -> None:
        self.steps = steps
        self.done = 0
        self._start = start
        self._stretches: list[tuple[int, int, float, float]] = []
        first = 0
        while first < steps:
            seconds, growth = max(paces)
            length = steps - first
            if length > 1:
                for other_seconds, other_growth in paces:
                    if other_growth > growth:
                        length = min(length, int((seconds - other_seconds) / (other_growth - growth)) + 1)
            self._stretches.append((first, length, seconds, growth))
            first += length
            if first < steps:
                paces = [(seconds + growth * length, growth) for seconds, growth in paces]

    def time_after(self, steps: int) -> float:
        time = self._start
        for first, length, seconds, growth in self._stretches:
            if first >= steps:
                break
            count = min(length, steps - first)
            time += count * (seconds + growth * (count - 1) / 2)
        return time

    def steps_before(self, now: float) -> int:
        """How many steps ended before `now`. The last one is never counted."""
        return bisect_left(range(self.steps + 1), now, self.done + 1, self.steps, key=self.time_after) - 1


class StepGroup:
    def __init__(self, ranks: list[Rank], spec: FleetSpec, *, every_step: bool) -> None:
        self.due = math.inf
        """When `turn` must be called."""
        self._ranks = ranks
        self._spec = spec
        self._every_step = every_step
        self._run: Run | None = None
        self._caught_up = 0.0
        self._delaying = False
        self._delayed_steps = 0

    def catch_up(self, now: float) -> None:
        """Account for the steps of the run that are over."""
        if now != self._caught_up and self._run and self._run.steps - self._run.done > 1:
            self._caught_up = now
            self._decode(self._run, self._run.steps_before(now))

    def interrupt(self, now: float) -> None:
        """Schedule again as soon as the present step ends."""
        if self._run is None:
            self.due = now
        elif self._run.steps - self._run.done > 1:
            self.catch_up(now)
            self._run.steps = self._run.done + 1
            self.due = self._run.time_after(self._run.steps)

    def turn(self, reports: list[StepReport]) -> None:
        """End the run that is due, and plan the next."""
        now = self.due
        if self._run:
            self._decode(self._run, self._run.steps)
            for rank in self._ranks:
                if rank.running and (report := rank.end_step(now, always_report=self._every_step)):
                    reports.append(report)
        self._run = self._plan(now)
        self.due = self._run.time_after(self._run.steps) if self._run else math.inf

    def _decode(self, run: Run, until: int) -> None:
        steps, run.done = until - run.done, until
        if self._delaying:
            self._delayed_steps += steps
        for rank in self._ranks:
            if rank.running:
                rank.decode(steps)

    def _plan(self, now: float) -> Run | None:
        ranks = self._ranks
        if self._spec.pin_running:
            for rank in ranks:
                rank.make_room()
        ready = [rank for rank in ranks if rank.prefilling or (rank.waiting and rank.can_admit())]
        self._delaying = bool(ready) and self._should_delay(ready)
        if not self._delaying:
            self._delayed_steps = 0
        paces = [rank.decode_pace() if rank.decoding else rank.idle_pace for rank in ranks]
        chunks = [0] * len(ranks)
        if ready and not self._delaying:
            for at, rank in enumerate(ranks):
                if rank.prefilling or rank.waiting:
                    paces[at] = (paces[at][0] + rank.schedule_prefills(), 0.0)
                    chunks[at] = rank.chunk_tokens
            return Run(now, 1, self._share_experts(paces, chunks))
        quiet = [rank.quiet_steps() for rank in ranks if rank.decoding]
        if not quiet:
            return None
        if self._delaying:  # where decoding takes memory, any step can take the room that a delayed job needs
            quiet.append(1 if self._spec.pin_running else self._spec.align_steps - self._delayed_steps)
        return Run(now, 1 if self._every_step else min(quiet), self._share_experts(paces, chunks))

    def _share_experts(self, paces: list[tuple[float, float]], chunks: list[int]) -> list[tuple[float, float]]:
        """Each rank gives the experts' work on its own tokens away, and takes an even part of that on all of them."""
        share, costs = self._spec.expert_share, self._spec.costs
        if not share:
            return paces
        given = [
            share * (costs.decode_request * len(rank.decoding) + costs.prefill_token * tokens)
            for rank, tokens in zip(self._ranks, chunks, strict=True)
        ]
        taken = sum(given) / len(given)
        return [
            (seconds + (taken - own) / rank.speed, growth)
            for rank, own, (seconds, growth) in zip(self._ranks, given, paces, strict=True)
        ]

    def _should_delay(self, ready: list[Rank]) -> bool:
        """An aligning engine waits for more prefills, unless one is under way or there is no decoding to protect."""
        return (
            self._delayed_steps < self._spec.align_steps
            and len(ready) < len(self._ranks)
            and not any(rank.prefilling for rank in ready)
            and any(rank.decoding for rank in self._ranks)
        )
