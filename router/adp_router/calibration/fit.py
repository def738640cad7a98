"""From samples to the model's constants. Repeats count by their median, and no cost is negative."""

from collections.abc import Sequence
from itertools import accumulate, combinations
from math import ceil, comb, log2
from statistics import median, median_high, median_low
from typing import NamedTuple

import numpy as np

from adp_router.calibration.samples import Prefill, Samples
from adp_router.calibration.target import Told
from adp_router.fleet.lockstep import Basis, Lockstep, conclude

_STALLED_SHARE = 0.5
_MIN_SECONDS = 1e-6


class Fit(NamedTuple):
    costs: list[float]
    error: float
    """The root mean square of the relative errors."""


class Overlap(NamedTuple):
    expert_share: float
    interval: tuple[float, float] | None
    """At 95%, if the prefill costs are right. None if there are too few waves for one."""
    ranks: int
    times_one: float
    """What prefills on that many ranks cost side by side."""

    def is_within(self, width: float) -> bool:
        return self.interval is not None and self.interval[1] - self.interval[0] <= width


def non_negative(rows: Sequence[Sequence[float]], seconds: Sequence[float], scales: Sequence[float]) -> Fit:
    """The costs, one for each column, with the least squares of the errors, each as a part of its scale.

    There are so few columns that each choice of them is tried.
    """
    weights = 1 / np.maximum(scales, _MIN_SECONDS)
    matrix, wanted = np.array(rows, float) * weights[:, None], np.array(seconds) * weights
    columns = matrix.shape[1]
    best = Fit([0.0] * columns, float(np.sqrt(np.mean(wanted**2))))
    for count in range(1, columns + 1):
        for chosen in map(list, combinations(range(columns), count)):
            costs = np.zeros(columns)
            costs[chosen] = np.linalg.lstsq(matrix[:, chosen], wanted, rcond=None)[0]
            error = float(np.sqrt(np.mean((matrix @ costs - wanted) ** 2)))
            if costs.min() >= 0 and error < best.error - 1e-9:
                best = Fit(costs.tolist(), error)
    return best


def unsteadiness(samples: Samples) -> float:
    """By what part the slowest repeat of a decode step exceeded the quickest, as the median of the trials."""
    seconds = [[max(one.seconds, _MIN_SECONDS) for one in repeats] for repeats in samples.decodes if len(repeats) > 1]
    return median([max(repeats) / min(repeats) - 1 for repeats in seconds] or [0.0])


def slots(told: Told, samples: Samples) -> int | None:
    """They must have run out more than once, since a disturbance can keep a request waiting too."""
    return told.max_running or (median_high(samples.slots) if len(samples.slots) > 1 else None)


def step_tokens(told: Told, samples: Samples) -> int | None:
    """By the number of steps that the longest prompt slowed down. None if it was one."""
    if told.step_tokens:
        return told.step_tokens
    longest = max(samples.prefills, key=lambda repeats: repeats[0].tokens)
    tokens, steps = longest[0].tokens, median_low(prefill.slow_steps for prefill in longest)
    if steps == 1:
        return None
    usual: int = 2 ** round(log2(tokens / steps))
    return usual if tokens / (steps + 1) <= usual < tokens / (steps - 1) else ceil(tokens / steps)


def stalls_others(samples: Samples) -> bool | None:
    """Whether a prefill held a stream up on another rank about as much as on its own."""

    def share(prefills: list[Prefill]) -> float:
        return median(prefill.seconds / max(prefill.span_s, _MIN_SECONDS) for prefill in prefills)

    return share(samples.beside) > _STALLED_SHARE * share(samples.alone) if samples.beside and samples.alone else None


def lockstep(told: Told, samples: Samples) -> Lockstep:
    signs = dict([told.lockstep] if told.lockstep else [])
    if (stalls := stalls_others(samples)) is not None:
        signs[Basis.TRAFFIC] = stalls
    return conclude([(None, signs)], told.ranks)


def lone_prefill(samples: Samples) -> Fit:
    """The costs of a token, a token of context, a prompt and any token of it, while no other rank prefills."""
    middles = [sorted(repeats, key=lambda one: one.seconds)[len(repeats) // 2] for repeats in samples.prefills]
    rows = [_prefill_counts(one.tokens, one.position) for one in middles]
    return non_negative(rows, [one.seconds for one in middles], [max(one.span_s, one.seconds) for one in middles])


def _prefill_counts(tokens: int, position: int) -> tuple[float, ...]:
    return tokens, tokens * (position + tokens / 2), 1, position + tokens


def overlap(ranks: int, samples: Samples, prefill: Fit) -> Overlap | None:
    """The share with which the model's prefills side by side cost as many times one as the median wave did."""
    if not samples.waves:
        return None
    tokens, width, _ = samples.waves[0]
    alone_s = float(np.dot(prefill.costs, _prefill_counts(tokens, 0)))

    def share(times_one: float) -> float:
        """A lone prefill pays its `paid_share` of a token's cost, and each beside it adds `expert_share / ranks`."""
        each_s = (times_one - 1) * alone_s / (width - 1) / tokens
        return min(ranks * each_s / (prefill.costs[0] + (ranks - 1) * each_s), 1.0) if each_s > 0 else 0.0

    ratios = sorted(wave.times_one for wave in samples.waves)
    outside, middle = _outside_interval(len(ratios)), median(ratios)
    interval = None if outside is None else (share(ratios[outside]), share(ratios[-1 - outside]))
    return Overlap(share(middle), interval, width, middle)


def _outside_interval(count: int) -> int | None:
    """How many samples lie beyond each end of the median's 95% interval, by the sign test. None with fewer than 6."""
    tails = accumulate(comb(count, below) / 2**count for below in range(count))
    return max((below for below, chance in enumerate(tails) if chance <= 0.025), default=None)


def paid_share(expert_share: float, busy_ranks: int, ranks: int) -> float:
    """The part of a token's cost that a step takes when only some of the ranks have such a token."""
    return 1 - expert_share + expert_share * busy_ranks / ranks


def decode(ranks: int, samples: Samples, expert_share: float) -> Fit:
    """The costs of a step, of a request in it, and of a token of context."""
    middles = [sorted(repeats, key=lambda one: one.seconds)[len(repeats) // 2] for repeats in samples.decodes]
    rows = [(1, one.batch * paid_share(expert_share, one.ranks, ranks), one.context_tokens) for one in middles]
    seconds = [one.seconds for one in middles]
    return non_negative(rows, seconds, seconds)


def admission(samples: Samples, prefill: Fit, step_s: float) -> Fit | None:
    """The costs of a request and of a prompt token, by how much later the last of a burst is answered than one alone.

    If a burst takes several steps, its last request has waited for half of one on average.
    """
    rows, seconds = [], []
    for repeats in samples.bursts:
        requests, tokens, cached, *_ = repeats[0]
        prefill_s = float(np.dot(prefill.costs, _prefill_counts(tokens - cached, cached)))
        later_s = median(one.last_s - one.alone_s - min(one.last_s - one.first_s, step_s) / 2 for one in repeats)
        rows.append((1, tokens))
        seconds.append(max(later_s / (requests - 1) - prefill_s, 0.0))
    return non_negative(rows, seconds, [1.0] * len(rows)) if rows else None
