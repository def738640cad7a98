"""Holds follow what prefills really overlap, and stay within the objectives."""

from functools import cache

import numpy as np
import pytest

from adp_policies.spec import PolicySpec
from adp_router.sim.model import FleetSpec
from adp_router.sim.simulator.outcomes import Slo
from adp_router.sim.simulator.run import Simulation
from adp_router.sim.simulator.workloads import generate

ARRIVALS = generate("agents", 1500, 512, 3, for_users=True)
IN_TURN = {"expert_share": 1, "costs": {"prefill_token": "160us", "prefill_context_token": "0ns"}}
"""A prefill takes as long as on the reference fleet, and two take twice that."""


def simulation(policy="default", **fleet):
    spec = FleetSpec.model_validate({"ranks": 4, "lockstep": True, **fleet})
    return Simulation(spec, PolicySpec.model_validate(policy), ARRIVALS, 0, users=48)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fleet", "least", "most"),
    [
        ({}, 0.0, 0.1),
        ({"admission": {"request": "5ms", "token": "2us"}}, 0.0, 0.3),
        (IN_TURN | {"expert_share": 0.6}, 0.12, 0.45),
        (IN_TURN, 0.8, 1.0),
    ],
    ids=["0", "0 behind a slow API server", "0.27", "1"],
)
def test_the_share_that_does_not_overlap_is_learned(fleet, least, most):
    run, shares = simulation(**fleet), []
    for time_s in range(40, 160, 10):
        run.run_until(time_s)
        shares.append(run._dispatcher.latency.serial_share)
    assert least <= np.mean(shares) <= most


@pytest.mark.slow
def test_little_is_held_where_prefills_do_not_overlap():
    apart, together = (simulation(**fleet).run().figures(Slo()) for fleet in (IN_TURN, {}))
    assert apart["held_mean_s"] < together["held_mean_s"] / 3


@cache
def later_turns(**objectives):
    outcome = simulation({"preset": "default", "objectives": objectives}).run()
    is_later = (outcome.arrived_s > 60) & (outcome.prompt_tokens - outcome.cached_tokens < 4000)
    held_s = outcome.placed_s - outcome.arrived_s
    return outcome.ttft_s[is_later], outcome.token_s[is_later], held_s[is_later]


@pytest.mark.slow
def test_holds_stay_within_the_objective_for_the_first_token():
    (free_s, _, _), (ttft_s, _, held_s) = later_turns(), later_turns(ttft="1s")
    assert np.mean(free_s > 1) > 0.25
    assert np.mean(ttft_s > 1) < 0.08
    assert 0.1 < held_s.max() < 1


def test_requests_are_held_only_as_far_as_the_objective_for_a_token_needs():
    (_, _, free_s), (_, _, easy_s), (_, _, hard_s) = (later_turns(), later_turns(token="1s"), later_turns(token="5ms"))
    assert easy_s.max() == 0
    assert hard_s.mean() == pytest.approx(free_s.mean(), rel=0.2)
