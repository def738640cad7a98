"""The three TensorRT-LLM presets against routing cases written from its routers' behaviour."""

import json
from random import Random

import numpy as np
import pytest

from tests.support.paths import DATA
from tests.support.views import make_policy, make_ranks, make_request, place

CASES = json.loads((DATA / "trtllm-router-cases.json").read_text())["cases"]
PRESETS = {"kv_aware": "trtllm", "default": "trtllm-balanced", "conversation": "conversation"}
PLACEMENTS = {
    "round_robin": {},
    "least_queued": {"costs": {"active_requests": {}}, "picker": {"lowest": {"ties": []}}},
    "least_tokens": {"costs": {"context_tokens": {}}, "picker": {"lowest": {"ties": ["active_requests", "rotation"]}}},
}
KNOBS = {
    "load_balance_weight": lambda value: {"costs": {"load_share": {"weight": value}}},
    "match_rate_threshold": lambda value: {"match_gate": value},
    "fair_share_multiplier": lambda value: {"filters": {"fair_share": {"multiplier": value}}},
    "cold_start_warmup": lambda value: {"warm_up": value},
    "new_conv_placement": PLACEMENTS.get,
}


def to_request(written, rank_count):
    first, length = written.get("first_token", 0), written["prompt_len"]
    return make_request(
        length,
        written.get("match", [0] * rank_count),
        id=written["id"],
        tokens=np.arange(first, first + min(length, 64), dtype=np.uint32),
        pin=written.get("pin"),
        strict=written.get("strict", False),
        conversation=written.get("conversation"),
    )


def test_no_case_is_missing():
    assert len(CASES) == 63


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case):
    settings = {"preset": PRESETS[case["router"]]}
    for knob, value in case["config"].items():
        settings |= KNOBS[knob](value)
    policy = make_policy(**settings)
    for step in case["steps"]:
        policy.spec = policy.spec.model_copy(update={"max_active": step["max_active"]})
        tokens = "active_tokens" if case["router"] == "kv_aware" else "context_tokens"
        ranks = make_ranks(step["active_requests"], **{tokens: step["active_tokens"]})
        requests = [to_request(written, len(ranks.ids)) for written in step["requests"]]

        batch = policy.admit(requests, ranks, 0.0) if step.get("admission") else requests
        chosen = dict(zip((request.id for request in batch), place(policy, batch, ranks, 0.0, Random(0)), strict=True))

        expect = step["expect"]
        assert [chosen.get(request.id) for request in requests] == expect["ranks"]
        assert (ranks.active_requests - step["active_requests"]).tolist() == expect["per_rank"]
        cap = policy.spec.filters["fair_share"].cap(ranks.active_requests, arriving=0)
        assert min(cap, step["max_active"]) == expect["cap"]
        if "unwarmed_after" in expect:
            assert [at for at, name in enumerate(ranks.ids) if name not in policy.warmed] == expect["unwarmed_after"]
