"""What a request costs in a split pool, in seconds: each of its legs, and the whole of it on a decode rank."""

from collections.abc import Collection

import numpy as np

from adp_policies import kernels, split_kernels
from adp_policies.arrays import BoolArray, FloatArray
from adp_policies.kernels import LAG_S, OUTPUT_TOKENS, PREFILL, WAIT
from adp_policies.views import Ranks, Request

_HELD_UP_A_PREFILL = 2.0
"""For each other prefill that a rank has: how many requests a second of this one's work holds up."""


def price_prefill(request: Request, ranks: Ranks, work_s: FloatArray, eligible: BoolArray, now_s: float) -> FloatArray:
    latency, uncached = ranks.latency, request.prompt_tokens - request.expected_tokens
    ahead = latency.lines(ranks.queued_prefill_tokens, now_s)
    parts = split_kernels.price_prefill(latency.table, ahead, work_s, uncached, request.popularity, eligible)
    parts[WAIT] += kernels.overdue(latency.table, now_s)
    return parts


def price_decode(request: Request, ranks: Ranks, transfer_s: FloatArray, now_s: float) -> FloatArray:
    latency, queued = ranks.latency, ranks.queued_prefill_tokens
    table, constants, usual_steps = latency.table, latency.constants, latency.constants.item(OUTPUT_TOKENS)
    steps = min(request.max_output_tokens or usual_steps, usual_steps)
    return split_kernels.price_decode(
        table,
        constants,
        kernels.backlogs(table, constants, queued, now_s),
        transfer_s,
        request.prompt_tokens,
        steps,
        ranks.active_requests,
        ranks.context_tokens + latency.generated_tokens(now_s),
        ranks.kv_usage + (queued + request.prompt_tokens + steps) / latency.capacity_tokens,
    )


def price_ways(
    request: Request, ranks: Ranks, prefills: BoolArray, wholes: BoolArray, waiting_s: Collection[float], now_s: float
) -> tuple[float, FloatArray]:
    """Of the best pair, and of each of `wholes` alone. `waiting_s` are the prefills that wait in the router."""
    latency, count = ranks.latency, int(np.count_nonzero(prefills))
    of_prefill = price_prefill(request, ranks, request.work_s, prefills, now_s)
    best = int(np.where(prefills, of_prefill.sum(axis=0), np.inf).argmin())
    work_s = request.work_s.item(best)
    wait_s = of_prefill.item(WAIT, best) + sum(other_s for other_s in waiting_s if other_s < work_s) / count
    others = (float(latency.prefilling_requests.dot(prefills)) + len(waiting_s)) / count
    prefill_s = wait_s + work_s * (1 + _HELD_UP_A_PREFILL * others) + latency.constants.item(LAG_S)
    of_decode = price_decode(request, ranks, latency.transfer_s(request.prompt_tokens, request.expected_tokens), now_s)
    decode_s = np.where(wholes, of_decode.sum(axis=0), np.inf)
    stall_s = split_kernels.price_stall(
        latency.table,
        of_decode[WAIT],
        request.work_s,
        ranks.active_requests,
        ranks.kv_usage,
        wait_s,
        latency.serial_share,
        min(latency.arrivals_per_s, float(ranks.active_requests.sum()) + 1),  # a first burst is no rate
        latency.token_s,
        latency.constants.item(OUTPUT_TOKENS),
    )
    return prefill_s + float(decode_s.min()), decode_s - of_decode[PREFILL] + request.work_s + stall_s
