"""Finds the number of requests on a rank beyond which it gets no more done, from the times of whole replies alone.

Replies are sorted into bins by their *place*: how many requests their rank had with them. In each bin, place times work
over time is the rank's throughput. It rises with the place on an engine that batches, and is level on one that queues.
"""

from math import ceil, exp, inf, log2, sqrt

import numpy as np
from numba import types

from adp_policies import FloatArray
from adp_policies.compiled import TABLE, kernel

_BINS_AN_OCTAVE = 2
_BINS = 14 * _BINS_AN_OCTAVE
_LEAST_REPLIES = 1.5
_LEAST_FAR_REPLIES = 16
_JUDGE_EVERY = 8
_MOST_REPLIES = 4000
_KEPT_BY_JUDGING = 1 - _JUDGE_EVERY / _MOST_REPLIES
_FADES_OVER_REPLIES = 12  # in the time that one takes
_KNEE_LOSS = 0.08
_LIMIT_LOSS = 0.02
_NOISE = 0.5
_MOST_GROWTH = 1.5
_USUAL_OVER = 256
_OTHER_TRAFFIC_OCTAVES = 2.5


class Plateau:
    def __init__(self) -> None:
        self.limit = inf
        self.seen_full_s = -inf
        self._sums = np.zeros((4, _BINS))
        self._replies = 0.0
        self._unjudged = 0
        self._added_s = self._reply_s = 0.0
        self._size = self._usual_size = 0.0
        """The mean logarithm of the replies' work: of the last few, and of many."""

    def forget(self) -> None:
        self.limit = inf
        self._sums[:] = self._replies = 0

    def add(self, place: int, work_s: float, seconds: float, now_s: float) -> None:
        self._reply_s += (seconds - self._reply_s) / (_JUDGE_EVERY if self._reply_s else 1)
        if not self._replies:
            self._size = self._usual_size = log2(work_s)
        self._size += (log2(work_s) - self._size) / _JUDGE_EVERY
        self._usual_size += (self._size - self._usual_size) / min(self._replies + 1, _USUAL_OVER)
        if abs(self._size - self._usual_size) > _OTHER_TRAFFIC_OCTAVES:
            self.forget()
            return
        # What lies above the limit gets no news. As it fades, the limit is put to the test again.
        stale = 0 if self.limit == inf else _bin(self.limit) + 1
        fade = exp((self._added_s - now_s) / (_FADES_OVER_REPLIES * self._reply_s))
        self._replies = _add(self._sums, stale, fade, _bin(place), (1.0, float(place), place * work_s, seconds))
        self._added_s, self._unjudged = now_s, (self._unjudged + 1) % _JUDGE_EVERY
        if not self._unjudged:
            self._sums *= _KEPT_BY_JUDGING
            self._replies *= _KEPT_BY_JUDGING
            # A limit gives way only as fast as it is used, or the router's whole queue would pour into the engine.
            self.limit = min(self._knee(), max(self.limit, ceil(min(place, self.limit) * _MOST_GROWTH)))
        if place * _MOST_GROWTH >= self.limit or self.limit == inf:
            self.seen_full_s = now_s

    def _knee(self) -> float:
        """The place after the first whose throughput is about that of places twice as high, if its own is too."""
        replies, places, work_s, seconds = self._sums[:, self._sums[0] >= _LEAST_REPLIES]
        places, throughput = places / replies, work_s / seconds
        for at in range(len(replies) - 1):
            far = places >= 2 * places[at]
            far[at + 1] = False
            if replies[far].sum() < _LEAST_FAR_REPLIES:
                break
            level = work_s[far].sum() / seconds[far].sum() * (1 - _NOISE / sqrt(replies[far].sum()))
            if throughput[at] >= level * (1 - _KNEE_LOSS) and throughput[at + 1] >= level * (
                1 - _LIMIT_LOSS - _NOISE / sqrt(replies[at + 1])
            ):
                return ceil(float(places[at + 1]))
        return inf


@kernel(TABLE, types.int64, types.float64, types.int64, types.UniTuple(types.float64, 4))
def _add(sums: FloatArray, stale: int, fade: float, at: int, reply: tuple[float, float, float, float]) -> float:
    """Fade the bins from `stale` on, and add a reply to one. Gives the replies in all of them."""
    for row in range(len(reply)):
        for column in range(stale, sums.shape[1]):
            sums[row, column] *= fade
        sums[row, at] += reply[row]
    return float(sums[0].sum())


def _bin(place: float) -> int:
    return min(int(log2(place) * _BINS_AN_OCTAVE), _BINS - 1)
