"""Which of the requests that end are learned from. It is all of them, unless they come faster than means can move."""

from math import inf

_BURST = 128
_A_SECOND = 100
_A_RANK = 4
"""Each rank adds this to both, as its own speed has to be learned too."""


class Sampler:
    """A token bucket."""

    def __init__(self) -> None:
        self.keeps_up = True
        """The last request was taken."""
        self._left = inf
        self._filled_s = 0.0

    def takes(self, ranks: int, now_s: float) -> bool:
        more = _A_RANK * ranks
        left = min(self._left + max(now_s - self._filled_s, 0) * (_A_SECOND + more), _BURST + more)
        self.keeps_up = left >= 1
        self._left, self._filled_s = left - self.keeps_up, now_s
        return self.keeps_up
