"""Each rank's own time to the first token: from being given a stream, so without any wait in this router."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from adp_router.dispatch.jobs import Lease
from adp_router.fleet.ranks import GONE, Rank

_LASTS_S = 60.0
_KEPT = 64


def quantile(ordered: Sequence[float], share: float) -> float | None:
    return round(ordered[int(len(ordered) * share)], 4) if ordered else None


class RecentTimes(NamedTuple):
    streams: int = 0
    median_s: float | None = None
    p95_s: float | None = None


class _Times:
    __slots__ = ("at_s", "count", "seconds", "total_s")

    def __init__(self) -> None:
        self.at_s: deque[float] = deque(maxlen=_KEPT)
        self.seconds: deque[float] = deque(maxlen=_KEPT)
        self.count, self.total_s = 0, 0.0


class FirstTokens:
    """A time counts as soon as it is known, so also for a stream that is long, or that its client leaves."""

    def __init__(self) -> None:
        self._of_rank: dict[Rank, _Times] = {}

    def add(self, lease: Lease, now_s: float) -> None:
        """For a prefill leg, its reply stands for the first token."""
        if (times := self._of_rank.get(lease.rank)) is None:
            times = self._of_rank[lease.rank] = _Times()
        seconds = now_s - lease.placed_s
        times.at_s.append(now_s)
        times.seconds.append(seconds)
        times.count += 1
        times.total_s += seconds

    def recent(self, rank: Rank, now_s: float) -> RecentTimes:
        if (times := self._of_rank.get(rank)) is None:
            return RecentTimes()
        while times.at_s and now_s - times.at_s[0] > _LASTS_S:
            times.at_s.popleft()
            times.seconds.popleft()
        ordered = sorted(times.seconds)
        return RecentTimes(len(ordered), quantile(ordered, 0.5), quantile(ordered, 0.95))

    def totals(self, rank: Rank) -> tuple[int, float]:
        """How many there have ever been, and their sum."""
        times = self._of_rank.get(rank)
        return (0, 0.0) if times is None else (times.count, times.total_s)

    def forget_gone(self) -> None:
        for rank in [rank for rank in self._of_rank if rank.index == GONE]:
            del self._of_rank[rank]
