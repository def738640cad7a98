"""Kernels that add up each rank's costs and find the least."""

import numpy as np
from numba import types

from adp_policies.arrays import BoolArray, FloatArray
from adp_policies.compiled import BOOLS, FLOATS, ROW, kernel


@kernel(ROW, types.Array(types.float64, 2, "A", readonly=True))
def add_rows(total: FloatArray, rows: FloatArray) -> None:
    """Raises `ValueError` unless they fit."""
    for row in rows:
        total += row


@kernel(ROW, BOOLS)
def rule_out(total: FloatArray, eligible: BoolArray) -> bool:
    """Ranks that are not eligible come to cost infinity. Says whether the least cost is a finite number."""
    for rank in range(len(total)):
        if not eligible[rank]:
            total[rank] += np.inf
    return bool(np.isfinite(total.min()))


@kernel(FLOATS, FLOATS)
def least_recent_of_cheapest(costs: FloatArray, last_picked: FloatArray) -> int:
    best = 0
    for rank in range(min(len(costs), len(last_picked))):
        if costs[rank] < costs[best] or (costs[rank] == costs[best] and last_picked[rank] < last_picked[best]):
            best = rank
    return best
