"""Runs the replica model against the event loop's clock."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from adp_router.sim.emulator.errors import ApiError
from adp_router.sim.emulator.sequences import Generation
from adp_router.sim.model import Change, FleetSpec, Replica, StepReport

_MAX_REQUESTS_PER_RANK = 4096
_MAX_EVENTS_PER_TURN = 64
_TIMER_RESOLUTION_S = 0.001


@dataclass(slots=True)
class RankState:
    active: set[Generation] = field(default_factory=set)
    started: set[Generation] = field(default_factory=set)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0


class Engine:
    """The model's time is real time multiplied by `speed`. At infinite speed it takes one event in each loop turn."""

    def __init__(self, spec: FleetSpec, speed: float, publish: Callable[[int, list[Change]], None]) -> None:
        self.replica = Replica(spec, every_step=True)
        self.ranks = [RankState() for _ in range(spec.ranks)]
        self._speed = speed
        self._publish = publish
        self._origin = time.monotonic()
        self._wakeup: asyncio.Handle | None = None
        self.holds: set[object] = set()
        """While there is one, new requests wait."""
        self._released = asyncio.Event()

    def hold(self, reason: object) -> None:
        self.holds.add(reason)
        self._released.clear()

    def release(self, reason: object) -> None:
        self.holds.discard(reason)
        if not self.holds:
            self._released.set()

    async def await_release(self) -> None:
        while self.holds:
            await self._released.wait()

    def least_loaded(self) -> int:
        return min(range(len(self.ranks)), key=lambda rank: len(self.ranks[rank].active))

    @contextmanager
    def running(self, generation: Generation, rank: int) -> Iterator[None]:
        """Leaving early aborts the request."""
        state = self.ranks[rank]
        if len(state.active) >= _MAX_REQUESTS_PER_RANK:
            raise ApiError("The rank's queue is full.", status=503, kind="ServiceUnavailableError")
        state.active.add(generation)
        self.replica.submit(generation, rank, self._now())
        self._wake_in(0)
        try:
            yield
        finally:
            state.active.discard(generation)
            state.started.discard(generation)
            self.replica.abort(generation)

    def stop(self) -> None:
        if self._wakeup:
            self._wakeup.cancel()

    def _now(self) -> float:
        return self.replica.now if self._speed == math.inf else (time.monotonic() - self._origin) * self._speed

    def _wake_in(self, seconds: float) -> None:
        self.stop()
        loop = asyncio.get_running_loop()
        if seconds > 0:
            self._wakeup = loop.call_later(max(seconds, _TIMER_RESOLUTION_S), self._turn)
        else:
            self._wakeup = loop.call_soon(self._turn)

    def _turn(self) -> None:
        replica = self.replica
        now = replica.next_event_time if self._speed == math.inf else self._now()
        for _ in range(_MAX_EVENTS_PER_TURN):
            due = replica.next_event_time
            if due > now or due == math.inf:
                break
            for report in replica.advance(due):
                self._tell(report)
        if (due := replica.next_event_time) < math.inf:
            self._wake_in((due - self._now()) / self._speed)

    def _tell(self, report: StepReport) -> None:
        """Events leave before the tokens of the same step."""
        state = self.ranks[report.rank]
        if report.changes:
            self._publish(report.rank, report.changes)
        for job in report.first_tokens:
            state.prompt_tokens += job.prompt_tokens
            state.cached_tokens += job.cached_tokens or 0
            if isinstance(job, Generation) and job in state.active:
                state.started.add(job)
        for generation in state.started:
            made = self.replica.generated(generation)
            if made > generation.made:
                state.generated_tokens += made - generation.made
                generation.made = made
                generation.progress.set()
        state.active.difference_update(report.finished)
        state.started.difference_update(report.finished)
