"""Which policy won, by how much, and how sure that is.

The interval is by batch means: each run is cut into ten parts, and the two policies are compared part by part.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adp_policies import FloatArray
from adp_router.sim.simulator.outcomes import Outcomes
from adp_router.sim.simulator.study import Result

LATENCY, THROUGHPUT = "latency_mean_s", "output_tokens_per_s"
FIGURE_NAMES = {LATENCY: "mean latency", THROUGHPUT: "output tokens a second"}
MIN_REQUESTS = 200

_BATCHES = 10
_STUDENT_T = 2.262  # two-sided 95%, with 9 degrees of freedom


class Verdict(NamedTuple):
    figure: str
    best: str
    runner_up: str
    ratio: float
    """The best policy's figure over the runner-up's."""
    interval: tuple[float, float] | None
    """Of the ratio, at 95%. None if the run is too short to give one."""

    @property
    def is_clear(self) -> bool:
        return self.interval is not None and not self.interval[0] <= 1 <= self.interval[1]

    @property
    def is_tie(self) -> bool:
        """The two agree in every part, as policies do that place each request alike."""
        return self.interval == (1, 1)


def best_first(results: Sequence[Result], figure: str) -> list[Result]:
    return sorted(results, key=lambda result: result.figures[figure], reverse=figure == THROUGHPUT)


def judge(results: Sequence[Result], figure: str) -> Verdict | None:
    """None if there is only one policy."""
    if len(results) < 2:
        return None
    best, second, *_ = best_first(results, figure)
    return Verdict(figure, best.policy, second.policy, *compare(best, second, figure))


def compare(one: Result, other: Result, figure: str) -> tuple[float, tuple[float, float] | None]:
    """The one's figure over the other's, and the interval of that ratio."""
    ratio = one.figures[figure] / other.figures[figure]
    if one.figures["requests"] < MIN_REQUESTS:
        return ratio, None
    ours, theirs = _batches(one.outcome, figure), _batches(other.outcome, figure)
    # On a log scale, so that it does not matter which of the two came out ahead.
    error = np.std(ours / ours.mean() - theirs / theirs.mean(), ddof=1) / np.sqrt(_BATCHES)
    factor = float(np.exp(_STUDENT_T * error))
    return ratio, (ratio / factor, ratio * factor)


def _batches(outcome: Outcomes, figure: str) -> FloatArray:
    """For latency a part has the same requests under each policy. For throughput it is a tenth of the time."""
    if figure == LATENCY:
        return np.array([part.mean() for part in np.array_split(outcome.latency_s, _BATCHES)])
    return outcome.output_rates(_BATCHES)
