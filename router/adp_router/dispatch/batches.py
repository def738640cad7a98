"""Tells from a rank's streams how many requests it runs at once: the next one starts late, when another has ended."""

from math import inf
from typing import NamedTuple

from adp_router.dispatch.jobs import Lease

_LATE_FACTOR = 2.0
_LATE_S = 0.25
FULL_KV_USAGE = 0.85
_SURE_AFTER = 6
_RATE = 0.25
_SLACK = 1.125  # so that a slot that falls free is filled from the engine's own queue
_LEAST_SLACK = 2
_DISPROVED_AT = 1.5


class Start(NamedTuple):
    """How things stood at a stream's first token."""

    active: int
    """The requests of its rank."""
    kv_usage: float
    alone_s: float
    """Its time to a first token on an idle rank."""
    stalled_s: float
    """For how much of its wait the ranks that step with its own were prefilling."""


class Batch:
    __slots__ = ("_full_at", "_signs", "_started_s", "freed_s", "running", "seen_full_s", "unstarted")

    def __init__(self) -> None:
        self.running = 0.0
        """The most that have lately run at once."""
        self.unstarted = 0
        """The streams that have no first token yet."""
        self.freed_s = self.seen_full_s = self._started_s = -inf
        self._full_at = 0.0
        self._signs = 0

    @property
    def limit(self) -> float:
        if self._signs < _SURE_AFTER:
            return inf
        return round(max(self.running + _LEAST_SLACK, self.running * _SLACK))

    def forget(self) -> None:
        self._signs = 0

    def started(self, lease: Lease, start: Start, now_s: float) -> bool:
        """Says whether it started on time."""
        self.unstarted -= 1
        running, late_s = start.active - self.unstarted, _LATE_FACTOR * start.alone_s + _LATE_S
        is_late, is_sure = now_s - lease.placed_s > late_s, self._signs >= _SURE_AFTER
        follows_an_end = self.freed_s > lease.placed_s
        # It may only have been behind other prefills, but not if the rank has long finished none.
        was_idle = now_s - max(self._started_s, lease.placed_s) > late_s + _LATE_FACTOR * start.stalled_s
        was_kept_out = start.kv_usage > FULL_KV_USAGE or (was_idle and now_s - self.freed_s < late_s)
        self._started_s = now_s
        if is_late and follows_an_end and (was_kept_out or running == self.running):
            if is_sure:
                self.running += min(running - self.running, 0) * _RATE
            self._signs, self._full_at, self.seen_full_s = self._signs + 1, max(self.running, running), now_s
        elif is_sure and follows_an_end and running <= self.running < lease.place:  # a wait too short to look late
            self.seen_full_s = now_s
        elif running > self._full_at * (_DISPROVED_AT if is_sure else 1):
            self.forget()
        self.running = max(self.running, running)
        return not is_late
