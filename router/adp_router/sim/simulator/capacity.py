"""Searches for the point at which a policy stops serving enough requests well."""

from collections.abc import Callable
from math import sqrt

ATTAINMENT = 0.9
PRECISION = 1.06

_MAX_FACTOR = 1024


def find_capacity(attainment_at: Callable[[float], float], start: float, step: float = 2.0) -> float | None:
    """Brackets the rate by factors of `step`, halves the bracket, and interpolates within what is left.

    None if it is not within a factor of 1,024 of `start`: no rate is low enough, or the run is too short to overload.
    """
    rate, share = start, attainment_at(start)
    passed, failed = ((rate, share), None) if share >= ATTAINMENT else (None, (rate, share))
    while passed is None or failed is None or failed[0] / passed[0] > PRECISION:
        if passed is None or failed is None:
            rate = rate / step if passed is None else rate * step
            step = min(step * step, 2.0)
            if not 1 / _MAX_FACTOR <= rate / start <= _MAX_FACTOR:
                return None
        else:
            rate = sqrt(passed[0] * failed[0])
        share = attainment_at(rate)
        passed, failed = ((rate, share), failed) if share >= ATTAINMENT else (passed, (rate, share))
    return passed[0] + (failed[0] - passed[0]) * (passed[1] - ATTAINMENT) / (passed[1] - failed[1])


def find_last(holds: Callable[[int], bool], start: int, top: int, precision: float = 1.0) -> int:
    """The highest of 1 to `top` that `holds`, or 0. All below it are taken to hold, and none above it.

    It may be too low by the factor `precision`.
    """
    low, high, trying = 0, top + 1, start
    while high - low > 1 and (high > top or high > low * precision):
        low, high = (trying, high) if holds(trying) else (low, trying)
        trying = min(2 * low, top) if high > top else (low + high) // 2
    return low
