"""A running mean: of all samples at first, and later mostly of the recent ones."""


class Mean:
    __slots__ = ("_count", "_over", "value")

    def __init__(self, over: int, prior: float = 0.0, weight: int = 0) -> None:
        """`prior` counts as `weight` samples."""
        self.value, self._count, self._over = prior, weight, over

    def add(self, sample: float) -> float:
        if self._count < self._over:
            self._count += 1
        self.value += (sample - self.value) / self._count
        return self.value
