"""Deciding changes nothing, and committing a decision does what placing does."""

import pickle
from copy import copy, deepcopy
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adp_policies import Cost
from adp_policies.policy import Policy
from tests.policies.test_placement import SPECS, cold, situations
from tests.support.views import make_policy, make_ranks


def state(policy, ranks, batch):
    return pickle.dumps((vars(policy), ranks, batch))


def said(verdicts):
    return [verdict.describe() for verdict in verdicts]


@pytest.mark.slow
@settings(max_examples=200, deadline=None)
@given(st.sampled_from(SPECS), st.none() | st.integers(1, 4), situations())
def test_deciding_leaves_no_trace_and_with_a_commit_equals_placing(spec, max_active, steps):
    stepwise, placing = (Policy(spec.model_copy(update={"max_active": max_active})) for _ in range(2))
    rng, twin_rng = Random(0), Random(0)
    for ranks, batch in steps:
        before = state(stepwise, ranks, batch)
        stepwise.decide(batch[::-1], ranks, 0.0, Random(1))
        decision = stepwise.decide(batch, ranks, 0.0, rng)
        assert state(stepwise, ranks, batch) == before
        load = pickle.dumps(ranks)
        stepwise.commit(decision)
        assert pickle.dumps(ranks) == load
        assert said(decision.verdicts) == said(placing.place(batch, deepcopy(ranks), 0.0, twin_rng))


@settings(max_examples=100, deadline=None)
@given(st.sampled_from(SPECS), situations())
def test_a_preview_foretells_the_placement_and_draws_nothing(spec, steps):
    policy, rng = Policy(spec), Random(0)
    for ranks, batch in steps:
        for request in batch:
            before = state(policy, ranks, request), copy(rng).random()
            foretold = policy.preview(request, ranks, 0.0, rng)
            assert (state(policy, ranks, request), copy(rng).random()) == before
            assert said([foretold]) == said(policy.place([request], ranks, 0.0, rng))


def test_a_batch_sees_its_own_warming_rotation_and_homes_before_any_commit():
    policy = make_policy(preset="conversation", warm_up=True, filters={"fair_share": False})
    batch = [cold(2, conversation=name) for name in (None, "a", "b", "c", "b", "a")]
    verdicts = policy.decide(batch, make_ranks([0, 0]), 0.0, Random(0)).verdicts
    assert [verdict.rank for verdict in verdicts] == [0, 1, 0, 1, 0, 1]
    assert [verdict.decided_by for verdict in verdicts] == ["warm_up"] * 2 + ["cost"] * 2 + ["conversation"] * 2


def test_a_commit_forgets_the_least_recent_conversations_of_a_batch():
    policy, ranks = make_policy(preset="conversation", conversations={"max_sessions": 2}), make_ranks([0] * 8)
    policy.place([cold(8, conversation=name) for name in "abcad"], ranks, 0.0, Random(0))
    verdicts = {name: policy.preview(cold(8, conversation=name), ranks, 0.0, Random(0)) for name in "abcd"}
    assert [name for name, verdict in verdicts.items() if verdict.decided_by == "conversation"] == ["a", "d"]


class FailsLate(Cost):
    def cost(self, choice):
        return np.full(2, np.nan if choice.request.id else 0.0)


def test_a_term_that_fails_within_a_batch_leaves_nothing_of_it():
    policy = Policy(make_policy(preset="conversation").spec.model_copy(update={"costs": {"late": FailsLate()}}))
    ranks, batch = make_ranks([0, 0]), [cold(2, id=number, conversation=number) for number in range(2)]
    with pytest.raises(ValueError, match="not finite"):
        policy.place(batch, ranks, 0.0, Random(0))
    assert not ranks.active_requests.any()
    verdict = policy.preview(batch[0], ranks, 0.0, Random(0))
    assert (verdict.rank, verdict.decided_by) == (0, "cost")


def test_a_decision_is_committed_once_by_its_own_policy_and_before_any_other():
    policy, shadow = (make_policy(preset="round-robin") for _ in range(2))
    first, second = (policy.decide([cold(2)], make_ranks([0, 0]), 0.0, Random(0)) for _ in range(2))
    policy.commit(first)
    for taker, decision in ((policy, first), (policy, second), (shadow, second)):
        with pytest.raises(ValueError, match="decide again"):
            taker.commit(decision)
