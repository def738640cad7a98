"""The state machine of a rank's health, and the table of results."""

from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adp_router.fleet.health import Event, Health, Outage, State
from adp_router.messages.results import RULES, Result, may_retry, result_of_failure
from tests.support.dispatching import Bench


def test_a_rank_goes_round_through_ejection_and_slow_start():
    health, seen = Health(0.0), []
    events = [(Event.FOUND_AT_START, None), (Event.EJECT, "error"), (Event.EXPIRE, None), (Event.CLEAR, None)]
    for now_s, (event, reason) in enumerate([*events, (Event.EXPIRE, None)], 1):
        assert health.take(event, now_s, reason, for_s=10)
        seen.append((health.state, health.reason, health.since_s, health.until_s))
    assert seen == [
        (State.SERVING, None, 1, inf),
        (State.EJECTED, "error", 2, 12),
        (State.TRIAL, "error", 3, inf),
        (State.WARMING, "slow_start", 4, 14),
        (State.SERVING, None, 5, inf),
    ]


def test_a_new_reason_does_not_move_the_time_since_which_a_rank_is_down():
    health = Health(0.0, State.SERVING, None)
    health.take(Event.LOST, 5, Outage.UNHEALTHY)
    assert health.take(Event.LOST, 9, Outage.FROZEN)
    assert (health.reason, health.since_s) == ("frozen", 5)


@given(st.lists(st.sampled_from(Event)))
def test_only_a_resume_ends_a_drain_and_only_full_service_has_no_reason(events):
    health = Health(0.0)
    for event in events:
        was_drained = health.state is State.DRAINED
        health.take(event, 1.0, "why")
        assert (health.state is State.DRAINED) == (event is Event.DRAIN or (was_drained and event is not Event.RESUME))
        assert (health.reason is None) == (health.state is State.SERVING)


@pytest.mark.parametrize(("outage", "of_sibling"), [("unreachable", "sibling_down"), ("frozen", "sibling_frozen")])
def test_an_endpoint_takes_its_replica_down_and_each_rank_says_why(outage, of_sibling):
    fleet = Bench({"replica": "r"}, {"replica": "r"}, {}).fleet
    fleet.endpoints[0].outage = Outage(outage)
    fleet.refresh_health()
    assert [rank.health.reason for rank in fleet.ranks] == [outage, of_sibling, None]


def test_every_result_has_a_rule_and_every_status_a_result():
    assert RULES.keys() == set(Result)
    assert {result_of_failure(status, follows_response=False) for status in range(300, 600)} == {
        *(Result.REJECTED, Result.DENIED, Result.NOT_FOUND, Result.OVERLOADED, Result.ERROR, Result.UNAVAILABLE)
    }


@pytest.mark.parametrize("result", Result)
def test_a_request_that_is_not_repeatable_is_sent_again_only_if_no_engine_had_it(result):
    assert may_retry([result], 3, is_repeatable=False) == (result in (Result.UNREACHABLE, Result.REFUSED))


def test_only_attempts_that_an_engine_answered_are_counted_and_refusals_have_a_bound_of_their_own():
    assert may_retry([Result.UNREACHABLE] * 20 + [Result.ERROR], 2, is_repeatable=True)
    assert not may_retry([Result.ERROR, Result.UNREACHABLE, Result.DENIED], 2, is_repeatable=True)
    assert [may_retry([Result.REFUSED] * count, 1, is_repeatable=True) for count in (7, 8)] == [True, False]
