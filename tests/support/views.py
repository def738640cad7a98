"""Short ways to build what a policy sees."""

import numpy as np

from adp_policies import Ranks, Request
from adp_policies.latency import LatencyModel
from adp_policies.loads import LOAD_NAMES
from adp_policies.policy import Policy, charge
from adp_policies.spec import PolicySpec


def make_policy(**settings):
    return Policy(PolicySpec.model_validate(settings))


def place(policy, batch, ranks, now_s, rng):
    """Each request's rank. The load in `ranks` follows, also for a batch of one."""
    verdicts = policy.place(batch, ranks, now_s, rng)
    if len(batch) == 1 and verdicts[0].rank is not None:
        count_tokens = policy.spec.count_pinned_tokens or verdicts[0].decided_by not in ("pin", "warm_up")
        charge(verdicts[0], verdicts[0].rank, now_s, count_tokens=count_tokens)
    return [verdict.rank for verdict in verdicts]


def make_ranks(active_requests, **columns):
    count = len(active_requests)
    columns["active_requests"] = active_requests
    return Ranks(
        ids=[f"a/{rank}" for rank in range(count)],
        available=np.array(columns.get("available", [True] * count)),
        load=np.array([columns.get(name, [0] * count) for name in LOAD_NAMES], np.int64).T.copy(),
        kv_usage=np.array(columns.get("kv_usage", [0.0] * count)),
        latency=LatencyModel(count),
    )


def make_request(prompt_tokens, matched, **fields):
    matched = np.array(matched, np.int64)
    fields = {"id": 0, "work_s": LatencyModel(len(matched)).work_s(prompt_tokens, matched)} | fields
    return Request(prompt_tokens=prompt_tokens, matched_tokens=matched, expected_tokens=matched, **fields)
