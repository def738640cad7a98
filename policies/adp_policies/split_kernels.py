"""The prices of a request's legs in a pool that splits prefill from decode.

Prefill ranks in lockstep each take the same number of tokens a step. So all of them advance at the pace of the one
whose tokens are dearest, which is the one that is deepest into its prompt.

A prefill leg pays for its wait and, far more, for its work, which delays others too. A decode leg pays for the step
that it lengthens. In lockstep the slowest rank sets the step, so a request is cheapest where it fits below that rank.

To skip the prefill leg, two prices are compared. A pair costs the wait for a prefill rank, the prefill with its delay
to other prompts, and the transfer. One decode rank alone costs the wait for its other prefills, the prefill of what
it lacks, and the stall of every stream that steps with it.
"""

import numpy as np
from numba import types

from adp_policies.arrays import BoolArray, FloatArray, IntArray
from adp_policies.compiled import BOOLS, FLOATS, INTS, TABLE, kernel
from adp_policies.kernels import (
    ATTENTION_S,
    CONTEXT_S,
    COPY_A_USE,
    DECODE,
    DECODE_SLOWNESS,
    DELAY,
    FULL_FROM,
    GROUP,
    HEAD_AT,
    HEAD_DONE,
    HEAD_START,
    HEAD_TOKENS,
    INDEPENDENT,
    MEMORY,
    PREFILL,
    PREFILL_SLOWNESS,
    QUEUED_S,
    QUEUED_TOKENS,
    REQUEST_S,
    STALLING,
    STEP_S,
    TOKEN_S,
    WAIT,
)

DONE, LEFT, LEFT_S, PACE_S, PACED = range(5)
"""Of `lines`: what a rank has done of its first prefill, and the tokens and seconds that it has left in all. Of its
group: the time for a token, and for how many more tokens that holds."""
STEP_TOKENS = 8192.0
"""Engines do not tell their budget for a step. This is a usual one."""

_DELAY_A_PREFILL = 10.0
_LONGER_FOR_OTHERS = 0.15  # later requests fill the other ranks up to the new step, so little of it is wasted
_LEVEL = 0.3
_HOME = 4.0  # a conversation that stays on its decode rank can skip its next prefill leg
_STALL_A_TOKEN_S = 6.0
_CALM_WAIT_S, _URGENT_WAIT_S = 0.7, 1.5
_SCARCE_FROM, _SCARCITY = 0.5, 10.0


@kernel()
def _token_s(table: FloatArray, constants: FloatArray, rank: int, done: float) -> float:
    position = table[HEAD_START, rank] + done
    return float((constants[TOKEN_S] + constants[ATTENTION_S] * position) * table[PREFILL_SLOWNESS, rank])


@kernel()
def _leader(table: FloatArray, rank: int) -> int:
    group = int(table[GROUP, rank])
    return rank if group == INDEPENDENT else group


@kernel(TABLE, FLOATS, INTS, types.float64)
def lines(table: FloatArray, constants: FloatArray, queued_tokens: IntArray, now_s: float) -> FloatArray:
    count = len(queued_tokens)
    found, pace_s = np.zeros((PACED + 1, count)), np.zeros(count)
    for rank in range(count):
        if table[HEAD_DONE, rank] < table[HEAD_TOKENS, rank]:
            leader = _leader(table, rank)
            pace_s[leader] = max(pace_s[leader], _token_s(table, constants, rank, table[HEAD_DONE, rank]))
    for rank in range(count):
        leader, done = _leader(table, rank), table[HEAD_DONE, rank]
        if done < table[HEAD_TOKENS, rank]:
            done = min(done + max(now_s - table[HEAD_AT, rank], 0.0) / pace_s[leader], table[HEAD_TOKENS, rank])
        foreign = max(queued_tokens[rank] - table[QUEUED_TOKENS, rank], 0.0)
        own_s = max(table[QUEUED_S, rank] - done * _token_s(table, constants, rank, done / 2), 0.0)
        found[DONE, rank], found[LEFT, rank] = done, max(queued_tokens[rank] - done, 0.0)
        found[LEFT_S, rank] = own_s + foreign * constants[TOKEN_S] * table[PREFILL_SLOWNESS, rank]
        left = table[HEAD_TOKENS, rank] - done
        if left > 0 and _token_s(table, constants, rank, done) > found[PACE_S, leader]:
            found[PACE_S, leader], found[PACED, leader] = _token_s(table, constants, rank, done), left
    for rank in range(count):
        found[PACE_S:, rank] = found[PACE_S:, _leader(table, rank)]
    return found


@kernel(TABLE, TABLE, FLOATS, INTS, types.float64, BOOLS)
def price_prefill(
    table: FloatArray,
    ahead: FloatArray,
    work_s: FloatArray,
    uncached: IntArray,
    popularity: float,
    eligible: BoolArray,
) -> FloatArray:
    count = len(work_s)
    parts, least_s = np.zeros((MEMORY + 1, count)), np.inf
    for rank in range(count):
        if eligible[rank]:
            least_s = min(least_s, work_s[rank] / table[PREFILL_SLOWNESS, rank])
    for rank in range(count):
        slowness = table[PREFILL_SLOWNESS, rank]
        own_s = min(least_s * slowness, work_s[rank])
        seconds = own_s + (work_s[rank] - own_s) / (1 + COPY_A_USE * popularity)
        parts[WAIT, rank], parts[PREFILL, rank] = ahead[LEFT_S, rank], seconds
        parts[DELAY, rank] = seconds / slowness * _DELAY_A_PREFILL
        if table[GROUP, rank] != INDEPENDENT:
            tokens, pace_s, paced = ahead[LEFT, rank] + max(uncached[rank], 1), ahead[PACE_S, rank], ahead[PACED, rank]
            slowed_s = max(pace_s - (ahead[LEFT_S, rank] + work_s[rank]) / tokens, 0.0) * min(tokens, paced)
            parts[WAIT, rank] += slowed_s + pace_s * min(paced, STEP_TOKENS)
    return parts


@kernel(TABLE, FLOATS, FLOATS, FLOATS, types.float64, types.float64, INTS, FLOATS, FLOATS)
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
    slowest_s, running = np.zeros(count), np.zeros(count)
    for rank in range(count):
        leader = _leader(table, rank)
        slowest_s[leader] = max(slowest_s[leader], batch_s[rank])
        running[leader] += active[rank]
    for rank in range(count):
        leader, with_s, slowness = _leader(table, rank), batch_s[rank] + own_s, table[DECODE_SLOWNESS, rank]
        longer_s = max(with_s - slowest_s[leader], 0.0)
        parts[WAIT, rank], parts[PREFILL, rank] = backlog_s[rank], transfer_s[rank]
        parts[DECODE, rank] = steps * (constants[STEP_S] + slowest_s[leader] + longer_s) * slowness
        parts[STALLING, rank] = steps * longer_s * running[leader] * slowness * _LONGER_FOR_OTHERS
        parts[DELAY, rank] = steps * with_s * _LEVEL * slowness + _HOME * transfer_s[rank]
        fullness = max(kv_usage[rank] - FULL_FROM, 0.0) / (1 - FULL_FROM)
        parts[MEMORY, rank] = parts[DECODE, rank] * fullness**2
    return parts


@kernel(TABLE, FLOATS, FLOATS, INTS, FLOATS, types.float64, types.float64, types.float64, types.float64, types.float64)
def price_stall(
    table: FloatArray,
    backlog_s: FloatArray,
    work_s: FloatArray,
    active: IntArray,
    kv_usage: FloatArray,
    wait_s: float,
    serial_share: float,
    arrivals_per_s: float,
    token_s: float,
    steps: float,
) -> FloatArray:
    """What a prefill on a decode rank costs the requests that decode with it, and those that come while it runs."""
    count = len(work_s)
    stall_s, cover_s, running = np.zeros(count), np.zeros(count), np.zeros(count)
    for rank in range(count):
        leader = _leader(table, rank)
        cover_s[leader] = max(cover_s[leader], backlog_s[rank])
        running[leader] += active[rank]
    for rank in range(count):
        leader = _leader(table, rank)
        exposed_s = max(backlog_s[rank] + work_s[rank] - cover_s[leader], serial_share * work_s[rank])
        stalled = running[leader] + arrivals_per_s * exposed_s / 2
        # It counts for more where streams are slow anyway, and for less where first tokens are late.
        weight = _STALL_A_TOKEN_S * (token_s + exposed_s / steps) / min(_CALM_WAIT_S + wait_s, _URGENT_WAIT_S)
        # Stalled requests keep their memory for longer.
        scarcity = 1 + _SCARCITY * (max(kv_usage[rank] - _SCARCE_FROM, 0.0) / (1 - _SCARCE_FROM)) ** 2
        stall_s[rank] = exposed_s * (1 + stalled * weight) * scarcity
    return stall_s
