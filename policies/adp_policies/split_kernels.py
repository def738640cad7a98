"""The prices of a request's legs in a pool that splits prefill from decode. docs/disaggregation.md gives the rules."""

import numpy as np
from numba import types

from adp_policies.arrays import BoolArray, FloatArray, IntArray
from adp_policies.compiled import kernel
from adp_policies.kernels import (
    CONTEXT_S,
    DECODE,
    DECODE_SLOWNESS,
    DELAY,
    GROUP,
    INDEPENDENT,
    MEMORY,
    PREFILL,
    PREFILL_SLOWNESS,
    REQUEST_S,
    STALLING,
    STEP_S,
    WAIT,
)

_DELAY = 10.0
_COPY_A_USE = 3.0
_UNEVEN = 2.0
_LEVEL = 1.0
_FULL_FROM = 0.8
_STALL = 1.0

_TABLE = types.float64[:, ::1]
_FLOATS = types.Array(types.float64, 1, "A", readonly=True)
_INTS = types.Array(types.int64, 1, "A", readonly=True)
_BOOLS = types.Array(types.boolean, 1, "A", readonly=True)


@kernel(_TABLE, _FLOATS, _FLOATS, types.float64, _BOOLS)
def price_prefill(
    table: FloatArray, backlog_s: FloatArray, work_s: FloatArray, popularity: float, eligible: BoolArray
) -> FloatArray:
    count = len(work_s)
    parts = np.zeros((MEMORY + 1, count))
    cover_s, least_s = np.zeros(count), np.inf
    for rank in range(count):
        group = int(table[GROUP, rank])
        if group != INDEPENDENT:
            cover_s[group] = max(cover_s[group], backlog_s[rank])
        if eligible[rank]:
            least_s = min(least_s, work_s[rank] / table[PREFILL_SLOWNESS, rank])
    for rank in range(count):
        own_s = min(least_s * table[PREFILL_SLOWNESS, rank], work_s[rank])
        seconds = own_s + (work_s[rank] - own_s) / (1 + _COPY_A_USE * popularity)
        parts[WAIT, rank], parts[PREFILL, rank] = backlog_s[rank], seconds
        parts[DELAY, rank] = seconds / table[PREFILL_SLOWNESS, rank] * _DELAY
        group = int(table[GROUP, rank])
        if group != INDEPENDENT:
            parts[STALLING, rank] = _UNEVEN * max(backlog_s[rank] + seconds - cover_s[group], 0.0)
    return parts


@kernel(_TABLE, _FLOATS, _FLOATS, _FLOATS, types.float64, types.float64, _INTS, _FLOATS, _FLOATS)
def price_decode(
    table: FloatArray,
    constants: FloatArray,
    backlog_s: FloatArray,
    transfer_s: FloatArray,
    prompt_tokens: float,
    steps: float,
    active: IntArray,
    context_tokens: FloatArray,
    kv_usage: FloatArray,
) -> FloatArray:
    count = len(transfer_s)
    parts = np.zeros((MEMORY + 1, count))
    request_s = constants[REQUEST_S] + constants[CONTEXT_S] * steps / 2
    own_s = request_s + constants[CONTEXT_S] * prompt_tokens
    batch_s = request_s * active + constants[CONTEXT_S] * context_tokens
    slowest_s, running = np.zeros(count), np.zeros(count)  # by group
    for rank in range(count):
        group = int(table[GROUP, rank])
        if group != INDEPENDENT:
            slowest_s[group] = max(slowest_s[group], batch_s[rank])
            running[group] += active[rank]
    for rank in range(count):
        group, with_s = int(table[GROUP, rank]), batch_s[rank] + own_s
        paced_s, longer_s, others = with_s, own_s, float(active[rank])
        if group != INDEPENDENT:
            paced_s, longer_s, others = max(with_s, slowest_s[group]), max(with_s - slowest_s[group], 0), running[group]
        slowness = table[DECODE_SLOWNESS, rank]
        parts[WAIT, rank], parts[PREFILL, rank] = backlog_s[rank], transfer_s[rank]
        parts[DECODE, rank] = steps * (constants[STEP_S] + paced_s) * slowness
        parts[STALLING, rank] = steps * longer_s * others * slowness / 2
        parts[DELAY, rank] = steps * with_s * _LEVEL * slowness
        fullness = max(kv_usage[rank] - _FULL_FROM, 0.0) / (1 - _FULL_FROM)
        parts[MEMORY, rank] = parts[DECODE, rank] * fullness**2
    return parts
