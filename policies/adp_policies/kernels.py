"""The arithmetic of `LatencyModel`, over every rank at once.

`price` gives each rank six costs in seconds. P is its time to prefill what it lacks, n its active requests, and D the
mean length of recent replies.

- wait: the prefill ahead on the rank, and the lateness of one that is overdue. It counts once more for each usual
  reply that fits into the rank's longest prefill, since the session's later turns would wait there too.
- prefill: P. If k recent requests branched off where this one does, the part that another rank would have saved is
  divided by 1 + 3k. That fades as memory runs short.
- delay: P at the pool's speed * (10 + 1.5 * the mean n), for the work and the cache that later requests will lack.
- stall: 0.2 * P * n on an independent rank. In lockstep, 0.25 * the replica's requests * the time by which P would
  outlast its present prefills. So a replica that prefills anyway is preferred, and giant prefills gather on one.
- decode: D * (an empty step + twice what the rank's batch adds to it), as the request is slowed and slows others. In
  lockstep it also has the prefills that would go on after its own, which sends short turns away from a giant.
- memory: decode * ((KV usage - 0.8) / 0.2) ** 2 above a usage of 0.8, for waiting and preemption.

The factors were found by searches in simulation, on the Mooncake trace, the generated workloads and the later
sessions of a trace of coding agents, and then rounded. They have no unit, so they suit faster and slower engines.
Nothing prices what a placement evicts: preferring the rank with the oldest blocks raises no hit rate in simulation.
"""

import numpy as np
from numba import types

from adp_policies.arrays import BoolArray, FloatArray, IntArray
from adp_policies.compiled import BOOLS, FLOATS, INTS, ROW, TABLE, kernel
from adp_policies.loads import CONTEXT, QUEUED, REQUESTS

PREFILL_SLOWNESS, DECODE_SLOWNESS, BUSY_UNTIL, QUEUED_S, QUEUED_TOKENS, PREFILLING, DUTY, DUTY_AT, GROUP = range(9)
LONGEST_S, DECODING, DECODING_SINCE, HEAD_START, HEAD_TOKENS, HEAD_DONE, HEAD_AT = range(9, 16)
ROWS = 16
"""Of the table, which has a column for each rank. The queue is this router's own."""
LAG_S, TOKEN_S, ATTENTION_S, STEP_S, REQUEST_S, CONTEXT_S, STALL, OUTPUT_TOKENS = range(8)
"""The constants of a pool."""
INDEPENDENT = -1
WAIT, PREFILL, DELAY, STALLING, DECODE, MEMORY = range(6)

_TURNS_A_WAIT = 8.0
_DELAY_ALWAYS = 10.0
_DELAY_A_REQUEST = 1.5
_DELAY_A_NEIGHBOUR = 0.2
_STALL_A_REQUEST = 0.25
_DECODE_BOTH_WAYS = 2.0
_STALLS_TO_COME = 3.0
_DUTY_OVER_S = 30.0
COPY_A_USE = 3.0
_LEAST_A_REQUEST_S = 0.01  # however quick replies have been, load is never free
_MEAN_BACKLOGS = 4.0
_RANKS_A_LINE = 3
FULL_FROM = 0.8
_OVERDUE_AFTER_S = 1.0


@kernel(FLOATS, types.int64, types.int64)
def usual_prefill_s(constants: FloatArray, prompt_tokens: int, uncached: int) -> float:
    """Of a prompt's last `uncached` tokens, on a rank that is not slow."""
    return float(uncached * (constants[TOKEN_S] + constants[ATTENTION_S] * (prompt_tokens - uncached / 2)))


@kernel(TABLE, FLOATS, types.int64, INTS, ROW)
def prefill_seconds(
    table: FloatArray, constants: FloatArray, prompt_tokens: int, held: IntArray, seconds: FloatArray
) -> None:
    for rank in range(len(held)):
        uncached = max(prompt_tokens - held[rank], 1)
        seconds[rank] = usual_prefill_s(constants, prompt_tokens, uncached) * table[PREFILL_SLOWNESS, rank]


@kernel(FLOATS)
def usual_reply_s(constants: FloatArray) -> float:
    """On an idle rank."""
    return float(constants[OUTPUT_TOKENS] * constants[STEP_S])


@kernel()
def _duty(table: FloatArray, rank: int, now_s: float) -> float:
    """The share of its recent time for which the rank was given prefill."""
    return float(table[DUTY, rank] * np.exp(min(table[DUTY_AT, rank] - now_s, 0.0) / _DUTY_OVER_S))


@kernel()
def _backlog(table: FloatArray, constants: FloatArray, queued_tokens: IntArray, rank: int, now_s: float) -> float:
    foreign_tokens = max(queued_tokens[rank] - table[QUEUED_TOKENS, rank], 0.0)
    foreign_s = foreign_tokens * constants[TOKEN_S] * table[PREFILL_SLOWNESS, rank]
    return float(max(table[BUSY_UNTIL, rank] - now_s, 0.0) + foreign_s)


@kernel()
def _overdue(table: FloatArray, rank: int, now_s: float) -> float:
    """A prefill that is long overdue is not about to end."""
    return float(max(now_s - table[BUSY_UNTIL, rank] - _OVERDUE_AFTER_S, 0.0)) if table[PREFILLING, rank] else 0.0


@kernel(TABLE, types.float64)
def overdue(table: FloatArray, now_s: float) -> FloatArray:
    return np.array([_overdue(table, rank, now_s) for rank in range(table.shape[1])])


@kernel(TABLE, FLOATS, INTS, types.float64)
def backlogs(table: FloatArray, constants: FloatArray, queued_tokens: IntArray, now_s: float) -> FloatArray:
    seconds = np.empty(len(queued_tokens))
    for rank in range(len(seconds)):
        seconds[rank] = _backlog(table, constants, queued_tokens, rank, now_s)
    return seconds


@kernel(TABLE, FLOATS, INTS, BOOLS, types.float64, types.float64)
def room(
    table: FloatArray,
    constants: FloatArray,
    queued_tokens: IntArray,
    available: BoolArray,
    limit_s: float,
    now_s: float,
) -> tuple[int, float]:
    count, ranks, least_s, total_s = 0, 0, np.inf, 0.0
    lines, shortest_line_s = 0, np.inf
    for rank in range(len(available)):
        if available[rank]:
            seconds = _backlog(table, constants, queued_tokens, rank, now_s)
            count += seconds <= limit_s
            ranks, least_s, total_s = ranks + 1, min(least_s, seconds), total_s + seconds
            # One prefill is no line, however long it is: waiting in the router could not have spread it.
            left_s = table[BUSY_UNTIL, rank] - now_s
            if min(left_s, table[QUEUED_S, rank] - table[LONGEST_S, rank]) > limit_s:
                lines, shortest_line_s = lines + 1, min(shortest_line_s, left_s)
    # A rank may have a short backlog just because the policy shuns it. But a few ranks can raise the mean to any
    # height while the others would serve at once, so it counts only where lines are common.
    excess_s = total_s / max(ranks, 1) - _MEAN_BACKLOGS * limit_s
    if excess_s > 0 and lines * _RANKS_A_LINE > ranks:
        return 0, max(least_s - limit_s, min(excess_s, shortest_line_s - limit_s))
    return count, least_s - limit_s


@kernel(TABLE, FLOATS, INTS, INTS, types.int64, types.float64)
def survey(
    table: FloatArray, constants: FloatArray, active: IntArray, queued_tokens: IntArray, group: int, now_s: float
) -> tuple[float, float, int]:
    cover_s, decoding, size = 0.0, 0.0, 0
    for rank in range(len(active)):
        if table[GROUP, rank] == group:
            cover_s = max(cover_s, _backlog(table, constants, queued_tokens, rank, now_s))
            decoding += max(active[rank] - table[PREFILLING, rank], 0.0)
            size += 1
    return cover_s, decoding, size


@kernel(TABLE, FLOATS, FLOATS, types.float64, BOOLS, types.int64[:, ::1], FLOATS, types.float64, TABLE)
def price(
    table: FloatArray,
    constants: FloatArray,
    work_s: FloatArray,
    popularity: float,
    eligible: BoolArray,
    load: IntArray,
    kv_usage: FloatArray,
    now_s: float,
    parts: FloatArray,
) -> None:
    count, active, queued_tokens, context_tokens = len(work_s), load[:, REQUESTS], load[:, QUEUED], load[:, CONTEXT]
    cover_s, running = np.zeros(count), np.zeros(count)  # by group
    least_s, mean_active, mean_usage, choices = np.inf, 0.0, 0.0, 0
    for rank in range(count):
        parts[WAIT, rank] = _backlog(table, constants, queued_tokens, rank, now_s)
        group = int(table[GROUP, rank])
        if group != INDEPENDENT:
            cover_s[group] = max(cover_s[group], parts[WAIT, rank])
            running[group] += active[rank]
        if eligible[rank]:
            least_s = min(least_s, work_s[rank] / table[PREFILL_SLOWNESS, rank])
            mean_active += active[rank]
            mean_usage += kv_usage[rank]
            choices += 1
    mean_active /= max(choices, 1)
    # Where memory is short on all ranks, none is a way out, and a copy of a prefix takes room from running requests.
    spare = min(max(FULL_FROM - mean_usage / max(choices, 1), 0.0) / (1 - FULL_FROM), 1.0)
    reply_s = usual_reply_s(constants)
    for rank in range(count):
        # Later requests share the cost of copying a popular prefix to one more rank.
        own_s = min(least_s * table[PREFILL_SLOWNESS, rank], work_s[rank])
        seconds = own_s + (work_s[rank] - own_s) / (1 + COPY_A_USE * popularity * spare)
        parts[PREFILL, rank] = seconds
        # At the pool's speed: so heavy a factor on slowness would leave a rank idle that is only a little slow.
        parts[DELAY, rank] = seconds / table[PREFILL_SLOWNESS, rank] * (_DELAY_ALWAYS + _DELAY_A_REQUEST * mean_active)
        group = int(table[GROUP, rank])
        step_s, stalled_s = constants[STEP_S], 0.0
        if group == INDEPENDENT:
            step_s *= 1 + _STALLS_TO_COME * _duty(table, rank, now_s)
            parts[STALLING, rank] = seconds * _DELAY_A_NEIGHBOUR * active[rank]
        else:
            beyond_s = parts[WAIT, rank] + seconds - cover_s[group]
            exposed_s, stalled_s = max(beyond_s, 0.0), max(-beyond_s - reply_s, 0.0)
            parts[STALLING, rank] = exposed_s * _STALL_A_REQUEST * running[group]
        parts[WAIT, rank] += _overdue(table, rank, now_s)
        # The turns that follow will be kept waiting too, so a session leaves a rank that a giant prefill has taken.
        parts[WAIT, rank] *= min(1 + min(parts[WAIT, rank], table[LONGEST_S, rank]) / reply_s, _TURNS_A_WAIT)
        batch_s = constants[REQUEST_S] * active[rank] + constants[CONTEXT_S] * context_tokens[rank]
        token_s = (step_s + _DECODE_BOTH_WAYS * batch_s) * table[DECODE_SLOWNESS, rank]
        parts[DECODE, rank] = max(constants[OUTPUT_TOKENS] * token_s, _LEAST_A_REQUEST_S * active[rank])
        fullness = max(kv_usage[rank] - FULL_FROM, 0.0) / (1 - FULL_FROM)
        parts[MEMORY, rank] = parts[DECODE, rank] * fullness**2 * spare
        parts[DECODE, rank] += stalled_s


@kernel(TABLE, types.int64, types.float64, types.int64, types.float64)
def start_prefill(table: FloatArray, rank: int, work_s: float, tokens: int, now_s: float) -> float:
    table[DUTY, rank] = _duty(table, rank, now_s) + work_s / _DUTY_OVER_S
    table[DUTY_AT, rank] = now_s
    table[PREFILLING, rank] += 1
    table[QUEUED_S, rank] += work_s
    table[LONGEST_S, rank] = max(table[LONGEST_S, rank], work_s)
    table[QUEUED_TOKENS, rank] += tokens
    table[BUSY_UNTIL, rank] = max(table[BUSY_UNTIL, rank], now_s) + work_s
    return float(table[BUSY_UNTIL, rank])


@kernel(TABLE, types.int64, types.float64, types.int64)
def count_decoding(table: FloatArray, rank: int, since_s: float, requests: int) -> None:
    table[DECODING, rank] += requests
    table[DECODING_SINCE, rank] += requests * since_s


@kernel(TABLE, types.int64, types.float64, types.int64, types.float64, types.boolean)
def end_prefill(table: FloatArray, rank: int, work_s: float, tokens: int, now_s: float, decodes: bool) -> None:
    count_decoding(table, rank, now_s, int(decodes))
    table[PREFILLING, rank] -= 1
    table[QUEUED_S, rank] = table[QUEUED_S, rank] - work_s if table[PREFILLING, rank] else 0.0
    if work_s >= table[LONGEST_S, rank] or table[PREFILLING, rank] <= 1:
        # The mean stands in for the longest of those that are left, which the table does not know.
        table[LONGEST_S, rank] = table[QUEUED_S, rank] / max(table[PREFILLING, rank], 1)
    table[QUEUED_TOKENS, rank] -= tokens
    table[BUSY_UNTIL, rank] = now_s + table[QUEUED_S, rank] if table[PREFILLING, rank] else 0.0
