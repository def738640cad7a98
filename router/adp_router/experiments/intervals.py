"""Confidence intervals for ratios of sums, which hold however often one looks.

They are confidence sequences from a sequential t test, and so more than twice as wide as the usual 95% interval.
"""

from math import inf, sqrt
from typing import NamedTuple

from adp_policies import FloatArray

_MAX_CORRELATION = 0.8


class Estimate(NamedTuple):
    """A value, and how much of its error is due to each batch and to each group. Each array adds up to 0."""

    value: float
    by_batch: FloatArray
    by_group: FloatArray | None
    other_variance: float
    """That which neither array shows."""

    def minus(self, other: "Estimate") -> "Estimate":
        """Batch by batch, so that what befell both arms at once, such as a busy hour, cancels."""
        by_group = None if self.by_group is None or other.by_group is None else self.by_group - other.by_group
        by_batch, variance = self.by_batch - other.by_batch, self.other_variance + other.other_variance
        return Estimate(self.value - other.value, by_batch, by_group, variance)

    def margin(self, periods: int, risk: float) -> float:
        """Half the width of its interval. The variances are added, which errs on the wide side."""
        variance = _variance(self.by_batch) * _persistence(self.by_batch) + self.other_variance
        if self.by_group is not None:
            variance += _variance(self.by_group)
        return critical_t(len(self.by_batch), periods, risk) * sqrt(variance)


def errors(parts: FloatArray, wholes: FloatArray) -> FloatArray:
    """Each cluster's part in the error of `sum(parts) / sum(wholes)`, to the first order."""
    whole = float(wholes.sum())
    return (parts - wholes * (float(parts.sum()) / whole)) / whole


def relative_variance(amounts: FloatArray) -> float:
    """Of the total of the clusters' amounts, over its square."""
    return _variance(amounts / amounts.sum() - 1 / len(amounts))


def critical_t(batches: int, periods: int, risk: float) -> float:
    """The t statistic at which the Bayes factor of a t test reaches `1 / risk`, with a unit normal prior on effects.

    With no effect that factor is a martingale, so by Ville's inequality the chance that it ever gets there is at most
    `risk`. That is exact while each batch is one period of independent normal data, and else an approximation.
    """
    shrinkage = 1 / (1 + periods)
    bound = float((risk**2 * shrinkage) ** (-1 / batches))
    return inf if shrinkage * bound >= 1 else sqrt((batches - 1) * (bound - 1) / (1 - shrinkage * bound))


def _variance(parts: FloatArray) -> float:
    return float(parts @ parts) * len(parts) / (len(parts) - 1)


def _persistence(parts: FloatArray) -> float:
    """A queue may outlast a batch. This is how much that widens the variance, if each batch echoes the one before."""
    square = float(parts @ parts)
    correlation = min(max(float(parts[1:] @ parts[:-1]) / square, 0), _MAX_CORRELATION) if square else 0
    return (1 + correlation) / (1 - correlation)
