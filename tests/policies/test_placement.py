"""Whole policies: the presets, pins and conversations, and what holds for all of them."""

from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adp_policies.policy import Policy
from adp_policies.spec import PolicySpec, preset_names
from tests.support.views import make_policy, make_ranks, make_request, place

SPECS = [PolicySpec.model_validate(name) for name in preset_names()] + [
    PolicySpec.model_validate({"preset": "trtllm", "warm_up": True}),
    PolicySpec.model_validate({"preset": "default", "filters": {"kv_headroom": {}}, "picker": "softmax"}),
    PolicySpec.model_validate({"preset": "conversation", "conversations": {"hold_above_tokens": 0}}),
]


def route(policy, ranks, request, now_s=0.0):
    """The request's rank, or None if it waits."""
    admitted = policy.admit([request], ranks, now_s)
    return place(policy, admitted, ranks, now_s, Random(0))[0] if admitted else None


def cold(rank_count, **fields):
    return make_request(100, [0] * rank_count, **fields)


def test_round_robin_ignores_cache_and_load_and_skips_a_rank_that_is_down():
    policy, ranks = make_policy(preset="round-robin"), make_ranks([50, 0, 0, 0], available=[True, True, False, True])
    assert [route(policy, ranks, make_request(100, [0, 96, 0, 0])) for _ in range(6)] == [0, 1, 3, 0, 1, 3]


def test_least_load_counts_requests_and_then_tokens():
    policy, ranks = make_policy(preset="least-load"), make_ranks([2, 1, 1], active_tokens=[0, 900, 500])
    assert [route(policy, ranks, make_request(100, [96, 0, 0])) for _ in range(3)] == [2, 1, 0]


@pytest.mark.parametrize(("queued_tokens", "rank"), [(0, 1), (10_000, 1), (30_000, 0)])
def test_default_follows_the_cache_until_the_queue_costs_more(queued_tokens, rank):
    ranks = make_ranks([0, 2], queued_prefill_tokens=[0, queued_tokens])
    assert route(make_policy(preset="default"), ranks, make_request(2200, [0, 2000])) == rank


@pytest.mark.parametrize("preset", ["default", "least-load", "trtllm", "trtllm-balanced"])
def test_a_new_prompt_goes_to_the_idle_rank(preset):
    ranks = make_ranks([50, 0], active_tokens=[5000, 0], context_tokens=[5000, 0])
    assert route(make_policy(preset=preset), ranks, cold(2)) == 1


def test_the_cap_counts_running_streams_and_not_arrivals():
    policy, ranks = make_policy(preset="default", max_active=4), make_ranks([0])
    waiting, starts = [], []
    for second in range(130):
        ranks.active_requests[0] -= starts.count(second - 60)
        waiting.append(cold(1, id=second))
        admitted = policy.admit(waiting, ranks, second)
        assert [request.id for request in admitted] == [request.id for request in waiting[: len(admitted)]]
        assert place(policy, admitted, ranks, second, Random(0)) == [0] * len(admitted)
        starts += [second] * len(admitted)
        del waiting[: len(admitted)]
    assert starts == [0, 1, 2, 3, 60, 61, 62, 63, 120, 121, 122, 123]


def test_a_filter_that_leaves_no_rank_is_skipped():
    policy = make_policy(preset="least-load", filters="kv_headroom")
    assert route(policy, make_ranks([3, 1], kv_usage=[0.5, 0.99]), cold(2)) == 0
    assert route(policy, make_ranks([3, 1], kv_usage=[0.99, 0.99]), cold(2)) == 1


@pytest.mark.parametrize("strict", [False, True])
def test_a_pin_outranks_cache_load_and_filters(strict):
    request = make_request(100, [96, 0], pin=1, strict=strict)
    assert route(make_policy(preset="default"), make_ranks([0, 99]), request) == 1


@pytest.mark.parametrize(("strict", "rank"), [(False, 0), (True, None)])
@pytest.mark.parametrize(("max_active", "is_up"), [(2, True), (9, False)])
def test_only_a_strict_pin_waits_for_a_rank_that_is_full_or_down(strict, rank, max_active, is_up):
    policy, ranks = make_policy(preset="default", max_active=max_active), make_ranks([0, 2], available=[True, is_up])
    assert route(policy, ranks, cold(2, pin=1, strict=strict)) == rank


def test_a_request_waits_when_no_rank_that_it_may_use_is_up():
    request = cold(2, pin=1, strict=True, allowed=np.array([False, True]))
    assert route(make_policy(preset="default"), make_ranks([0, 0], available=[True, False]), request) is None


def test_a_conversations_home_outranks_a_pin_unless_the_request_may_not_use_it():
    policy, ranks = make_policy(preset="conversation"), make_ranks([0, 0])
    turns = [{"pin": 1}, {"pin": 0}, {"pin": 0, "strict": True, "allowed": np.array([True, False])}, {}]
    assert [route(policy, ranks, cold(2, conversation="c", **turn)) for turn in turns] == [1, 1, 0, 1]


def test_a_conversation_moves_for_good_when_its_home_is_down():
    policy = make_policy(preset="conversation")
    turns = [make_ranks([0, 0], available=[is_up, True]) for is_up in (True, True, False, True)]
    assert [route(policy, ranks, cold(2, conversation="c")) for ranks in turns] == [0, 0, 1, 1]


def test_the_least_recent_conversation_is_forgotten():
    policy = make_policy(preset="conversation", conversations={"max_sessions": 2})
    assert [route(policy, make_ranks([0] * 8), cold(8, conversation=name)) for name in "abacab"] == [0, 1, 0, 2, 0, 3]


@pytest.mark.parametrize(("threshold", "waited_s", "rank"), [(100, 59, None), (100, 60, 1), (101, 0, 1), (None, 0, 1)])
def test_a_long_conversation_waits_a_while_for_its_full_home(threshold, waited_s, rank):
    policy = make_policy(preset="conversation", max_active=1, conversations={"hold_above_tokens": threshold})
    ranks = make_ranks([0, 0])
    assert route(policy, ranks, cold(2, conversation="c")) == 0
    assert route(policy, ranks, cold(2, conversation="c"), waited_s) == rank


@st.composite
def situations(draw):
    count = draw(st.integers(1, 4))

    def column(values):
        return st.lists(values, min_size=count, max_size=count)

    requests = st.builds(
        lambda length, matched, **fields: make_request(length, np.minimum(matched, length), **fields),
        st.integers(0, 3000),
        column(st.integers(0, 3000)),
        pin=st.none() | st.integers(0, count - 1),
        strict=st.booleans(),
        conversation=st.sampled_from([None, "a", "b"]),
        allowed=st.none() | column(st.booleans()).map(np.array),
    )
    ranks = st.builds(
        make_ranks, column(st.integers(0, 4)), available=column(st.booleans()), kv_usage=column(st.floats(0, 1))
    )
    return draw(st.lists(st.tuples(ranks, st.lists(requests, max_size=5)), min_size=1, max_size=3))


@settings(max_examples=200, deadline=None)
@given(st.sampled_from(SPECS), st.none() | st.integers(1, 4), situations())
def test_what_holds_for_every_policy(spec, max_active, steps):
    policy = Policy(spec.model_copy(update={"max_active": max_active}))
    for ranks, queue in steps:
        active = ranks.active_requests.copy()
        batch = policy.admit(queue, ranks, 0.0)
        placed = place(policy, batch, ranks, 0.0, Random(0))
        for request, rank in zip(batch, placed, strict=True):
            usable = ranks.available if request.allowed is None else ranks.available & request.allowed
            if rank is not None:
                assert usable[rank]
                active[rank] += 1
                assert active[rank] <= (max_active or np.inf)
            elif not request.strict:
                assert (ranks.active_requests[usable] >= (max_active or np.inf)).all(), "it waits beside a free rank"
        assert ranks.active_requests.tolist() == active.tolist()
