"""Learns from traffic whether a replica's ranks step together.

The time of each reply has three parts: no rank prefills, only siblings prefill, and its own rank prefills. A least
squares fit of the replies' tokens to those parts gives the speed of decoding in each. Independent ranks keep their
speed while a sibling prefills, and ranks in lockstep lose most of it.

The end of a prefill is only estimated for a reply that does not stream. With no streams at all, a rank that is far
slower than its siblings can therefore be taken for lockstep.
"""

from math import sqrt

import numpy as np

from adp_policies import FloatArray
from adp_router.dispatch.jobs import Lease
from adp_router.fleet.ranks import Rank

_MIN_PREFILL_TOKENS = 256  # a shorter prefill is lost in the time that a request takes to reach the rank
_MIN_REPLIES = 32
_MIN_PREFILLS = 12
_FIT_EVERY = 8
_KEPT_AT_A_FIT = 0.98
_ERRORS = 3.0
_KEPT_SHARE = 0.7  # of its speed: a rank in lockstep keeps less beside a prefill, and an independent one more


class _Prefills:
    """A clock that runs while some prefill is under way."""

    __slots__ = ("_read_s", "_total_s", "running", "until_s")

    def __init__(self) -> None:
        self.running = 0
        """Those whose end will be seen."""
        self.until_s = 0.0
        """When the others are expected to have ended."""
        self._read_s = self._total_s = 0.0

    def read(self, now_s: float) -> float:
        self._total_s += max((now_s if self.running else min(now_s, self.until_s)) - self._read_s, 0.0)
        self._read_s = max(now_s, self._read_s)
        return self._total_s


class StallWatch:
    """Of one replica."""

    def __init__(self, ranks: list[Rank]) -> None:
        self.ranks = ranks
        self.verdict: bool | None = None
        self._of_all = _Prefills()
        self._of_rank = {rank: _Prefills() for rank in ranks}
        self._running: set[Lease] = set()
        self._marks: dict[Lease, tuple[float, float, float]] = {}
        self._places = {rank: place for place, rank in enumerate(ranks)}
        self._moments = np.zeros((len(ranks), 4, 4))
        self._replies = 0.0
        self._prefills = self._unfitted = 0

    def placed(self, lease: Lease, until_s: float | None) -> None:
        """`until_s` is the expected end of a prefill that will give no sign of it."""
        now_s = lease.placed_s
        self._mark(lease, now_s)
        if lease.uncached_tokens < _MIN_PREFILL_TOKENS:
            return
        self._prefills += 1
        if until_s is None:
            self._running.add(lease)
        for clock in (self._of_all, self._of_rank[lease.rank]):
            clock.running += until_s is None
            clock.until_s = max(clock.until_s, until_s or 0.0)

    def prefilled(self, lease: Lease, now_s: float) -> None:
        if lease in self._marks:
            self._mark(lease, now_s)
        if lease in self._running:
            self._running.remove(lease)
            self._of_all.running -= 1
            self._of_rank[lease.rank].running -= 1

    def ended(self, lease: Lease, steps: float, now_s: float) -> None:
        """`steps` are those of its decoding, weighed by how full they were. With none, its time tells nothing."""
        began = self._marks.get(lease)
        self.prefilled(lease, now_s)
        ended = self._marks.pop(lease, None)
        if began is None or ended is None or not steps:
            return
        whole_s, any_s, own_s = (end - start for start, end in zip(began, ended, strict=True))
        if whole_s <= 0:
            return
        row = np.array((whole_s - own_s, any_s - own_s, own_s, steps))
        # The variance of a count grows with its time.
        self._moments[self._places[lease.rank]] += row[:, None] * (row / whole_s)
        self._replies += 1
        self._unfitted += 1
        if self._unfitted >= _FIT_EVERY and self._replies >= _MIN_REPLIES and self._prefills >= _MIN_PREFILLS:
            found = _judge(self._moments, self._replies)
            self.verdict = self.verdict if found is None else found
            self._moments *= _KEPT_AT_A_FIT
            self._replies *= _KEPT_AT_A_FIT
            self._unfitted = 0

    def _mark(self, lease: Lease, now_s: float) -> None:
        self._marks[lease] = now_s, self._of_all.read(now_s), self._of_rank[lease.rank].read(now_s)


def _judge(moments: FloatArray, replies: float) -> bool | None:
    """Fits steps = usual[rank] * (time without an own prefill) + change * (siblings' time) + stalled * (own time)."""
    moments = moments[moments[:, 0, 0] > 0]
    freedom = replies - len(moments) - 2
    if freedom < _MIN_REPLIES / 2:
        return None
    # Each rank's usual speed is taken out first, or a slow rank beside a busy one would look stalled by it.
    weights, crossed = moments[:, 0, 0], moments[:, 0, 1:]
    within = moments[:, 1:, 1:].sum(axis=0) - crossed.T @ (crossed / weights[:, None])
    mean = crossed.sum(axis=0) / weights.sum()
    # The ridge leaves a part that no reply has had with an error that is too large for any verdict.
    inverse = np.linalg.inv(within[:2, :2] + np.eye(2) * weights.sum() * 1e-9)
    fitted = inverse @ within[:2, 2]
    variance = max(within[2, 2] - fitted @ within[:2, 2], moments[:, 3, 3].sum() * 1e-4) / freedom

    def is_sure(usual: float, beside: float, stalled: float) -> bool:
        """Whether this mix of the usual speed, that beside a prefill and that during an own one is above 0."""
        of_mean = usual + beside
        mix = np.array((beside, stalled)) - of_mean * mean[:2]
        error = sqrt(variance * max(mix @ inverse @ mix + of_mean**2 / weights.sum(), 0.0))
        return bool(of_mean * mean[2] + mix @ fitted > _ERRORS * error)

    if is_sure(_KEPT_SHARE, -1, 0):
        return True
    return False if is_sure(-_KEPT_SHARE, 1, 0) and is_sure(0, 1, -1) else None  # if no prefill stalls, nothing shows
