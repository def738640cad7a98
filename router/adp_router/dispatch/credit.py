"""What reuse beyond the prefix is worth to a policy, and what a lease must remember of it.

    credit = cpu_tokens * (1 - prefill rate / tiers.cpu_tokens_per_s)
           + disk_tokens * (1 - prefill rate / tiers.disk_tokens_per_s)
           + max(layer_tokens, 0.85 * moved_tokens)
           + 0.5 * (branch_tokens - the best match of any rank)

No term is below 0. Engines count loaded tokens as cached, so where a rank can load, the audit checks only that the
match was there, and the prefill teaches no speed.
"""

import numpy as np

from adp_policies import IntArray, Request
from adp_policies.latency import LatencyModel
from adp_router.dispatch.jobs import Job, Lease
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.reusing import BRANCH, CPU, DISK, LAYERS, MOVED, REUSE_NAMES
from adp_router.reuse.hybrid import Resume

_BLEND_SAVES = 0.85  # a blending engine computes the rest again, to mend the seams
_BRANCH_SHARE = 0.5


def credit(request: Request, reuse: IntArray, fleet: Fleet, latency: LatencyModel) -> None:
    """Add to the request's expected tokens the prefill that each rank would save, less what loading costs it."""
    length, expected, tiers = request.prompt_tokens, request.expected_tokens, fleet.config.tiers
    token_s = request.work_s / np.maximum(length - expected, 1)
    saved = np.maximum(reuse[LAYERS], reuse[MOVED] * _BLEND_SAVES)  # the two may cover the same tokens
    for tier, tokens_per_s in ((CPU, tiers.cpu_tokens_per_s), (DISK, tiers.disk_tokens_per_s)):
        saved += reuse[tier] * (1 - 1 / np.maximum(token_s * tokens_per_s, 1))
    # A request that branches leaves a state there for later ones. That is a gain only beyond the best state so far.
    saved += np.maximum(reuse[BRANCH] - request.matched_tokens[fleet.available].max(initial=0), 0) * _BRANCH_SHARE
    # What is pending follows the match too, so only the larger of the two counts.
    credited = np.maximum(np.minimum(request.matched_tokens + saved.astype(np.int64), length - 1) - expected, 0)
    request.reuse = {**dict(zip(REUSE_NAMES, reuse, strict=True)), "credited_tokens": credited}
    request.expected_tokens = expected + credited
    request.work_s = latency.work_s(length, request.expected_tokens)


def claim(fleet: Fleet, job: Job, lease: Lease, reuse: IntArray) -> None:
    """Call this before the lease is charged."""
    rank, credits = lease.rank, lease.verdict.request.reuse
    assert credits is not None
    left = max(lease.uncached_tokens - credits["credited_tokens"].item(rank.index), 1)
    if reuse.item(BRANCH, rank.index):  # the credit was for later requests, and this one computes it all
        lease.work_s *= lease.uncached_tokens / left
    else:
        lease.uncached_tokens = left
    lease.may_load = bool(reuse[CPU:, rank.index].any())
    if fleet.reuse is not None:
        lease.may_load |= fleet.reuse.can_load(rank)
        if reuse.item(LAYERS, rank.index):
            fleet.reuse.use_checkpoint(rank, job.prompt)
        if fleet.reuse.predicted_states(rank) is not None:
            lease.resume = Resume(lease.matched_tokens, reuse.item(BRANCH, rank.index))


def predict_states(fleet: Fleet, job: Job, lease: Lease, cached_tokens: int | None = None) -> None:
    """Note the states that the prefill has saved. With the engine's count, put right what was taken to be there."""
    states = None if fleet.reuse is None else fleet.reuse.predicted_states(lease.rank)
    if states is None or lease.resume is None or not job.is_pinned:
        return
    prompt = job.prompt
    keys = fleet.keys_of(prompt)
    if cached_tokens is None:
        states.learn(keys, fleet.match_block_size, lease.resume, prompt.length)
    else:
        states.correct(keys, fleet.match_block_size, lease.resume, prompt.length, cached_tokens)
