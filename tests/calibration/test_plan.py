"""Calibration finds the constants of a model that it sees only through requests."""

import pytest

from adp_router.calibration.plan import least_requests
from adp_router.calibration.streams import Sender
from adp_router.calibration.target import CalibrationError, Call
from adp_router.fleet.lockstep import Basis
from adp_router.sim.model import FleetSpec
from tests.calibration.modelled import Modelled, calibrated

COSTS = {
    "step": "20ms",
    "decode_request": "300us",
    "decode_context_token": "80ns",
    "prefill_token": "90us",
    "prefill_context_token": "4ns",
}


def fleet(**keys):
    return FleetSpec.model_validate({"ranks": 2, "block_size": 16, "cache_blocks": 8000, "costs": COSTS} | keys)


def costs(spec):
    return {name: getattr(spec.costs, name) for name in COSTS}


@pytest.mark.parametrize(
    "spec",
    [
        fleet(ranks=1, step_tokens=2048),
        fleet(ranks=4, step_tokens=1024, max_running=10),
        fleet(lockstep=True, step_tokens=4096),
        fleet(lockstep=True, expert_share=0.7, step_tokens=2048, max_running=24),
        fleet(ranks=16, lockstep=True, expert_share=0.3, step_tokens=4096),
        fleet(ranks=8, lockstep=True, expert_share=0.5, step_tokens=1024, admission={"request": "8ms", "token": "2us"}),
    ],
    ids=["one rank", "independent", "full overlap", "experts", "wide", "slow admission"],
)
async def test_it_recovers_the_constants(spec):
    found, file = await calibrated(Modelled(spec))
    exact = ("ranks", "lockstep", "block_size", "cache_blocks", "step_tokens", "max_running")
    assert [getattr(found, key) for key in exact] == [getattr(spec, key) for key in exact]
    assert costs(found) == pytest.approx(costs(spec), rel=0.03)
    assert found.expert_share == pytest.approx(spec.expert_share, abs=0.02)
    assert found.admission.request == pytest.approx(spec.admission.request, abs=1.5e-3)
    assert found.admission.token == pytest.approx(spec.admission.token, abs=0.5e-6)
    assert file.warnings == []


async def test_it_finds_what_a_prompt_costs_even_if_it_is_cached():
    spec = fleet(lockstep=True, step_tokens=4096, costs=COSTS | {"prompt": "6ms", "prompt_token": "5us"})
    found, _ = await calibrated(Modelled(spec))
    assert costs(found) == pytest.approx(costs(spec), rel=0.05)
    assert (found.costs.prompt, found.costs.prompt_token) == pytest.approx((6e-3, 5e-6), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
async def test_stalls_of_the_machine_do_not_move_the_main_costs(seed):
    spec = fleet(lockstep=True, expert_share=0.5, step_tokens=2048)
    found, _ = await calibrated(Modelled(spec, stall_s=0.05, seed=seed))
    assert (found.lockstep, found.step_tokens, found.max_running) == (True, 2048, None)
    assert (found.costs.step, found.costs.prefill_token) == pytest.approx((20e-3, 90e-6), rel=0.1)
    assert found.expert_share == pytest.approx(0.5, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
async def test_a_drift_in_the_machines_speed_does_not_move_the_experts_share(seed):
    spec = fleet(lockstep=True, expert_share=0.7, step_tokens=2048, max_running=16)
    found, _ = await calibrated(Modelled(spec, context_tokens=4096, drift=0.15, stall_s=0.05, seed=seed))
    assert found.expert_share == pytest.approx(0.7, abs=0.1)


@pytest.mark.parametrize(
    ("budget", "drift", "advice"), [(600, 0.5, "95% interval"), (least_requests(2), 0, "raise --requests")]
)
async def test_an_unsure_share_is_warned_of(budget, drift, advice):
    target = Modelled(fleet(lockstep=True, expert_share=0.7, step_tokens=2048), drift=drift)
    _, file = await calibrated(target, budget)
    assert any("expert_share is unsure" in warning and advice in warning for warning in file.warnings)
    assert len(target.calls) <= budget


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 32])
@pytest.mark.parametrize("spare", [0, 1, 100])
async def test_it_ends_within_any_budget_that_it_accepts(ranks, spare):
    target = Modelled(spec := fleet(ranks=ranks, lockstep=ranks > 1))
    found, file = await calibrated(target, budget := least_requests(ranks) + spare)
    assert len(target.calls) <= budget
    assert f"with {len(target.calls)} requests" in file.text
    assert costs(found) == pytest.approx(costs(spec), rel=0.05)


async def test_too_small_a_budget_is_refused_before_any_request():
    target = Modelled(fleet())
    with pytest.raises(CalibrationError, match=f"budget of {least_requests(2)}"):
        await calibrated(target, least_requests(2) - 1)
    assert target.calls == []


async def test_no_request_passes_the_budget():
    sender = Sender(Modelled(fleet()), 1)
    async with sender.trial():
        sender.start(Call(0, "one"))
        with pytest.raises(CalibrationError, match="spent"):
            sender.start(Call(0, "two"))


@pytest.mark.parametrize(("context_tokens", "tells"), [(512, True), (2048, True), (600, False), (3000, False)])
async def test_it_keeps_to_the_context_and_finds_one_that_is_not_told_by_one_refusal(context_tokens, tells):
    target = Modelled(spec := fleet(), context_tokens=context_tokens, tells=tells)
    found, _ = await calibrated(target, 300)
    assert target.refused == (not tells)
    assert found.costs.prefill_token == pytest.approx(spec.costs.prefill_token, rel=0.05)


async def test_a_small_cache_is_not_taken_for_a_limit_on_slots():
    found, _ = await calibrated(Modelled(spec := fleet(cache_blocks=150, pin_running=True)))
    assert found.max_running is None
    assert costs(found) == pytest.approx(costs(spec), rel=0.05)


async def test_a_cache_too_small_for_the_trials_is_refused():
    with pytest.raises(CalibrationError, match="too small"):
        await calibrated(Modelled(fleet(cache_blocks=20)))


async def test_a_server_of_one_slot_that_tells_nothing_is_timed_and_the_rest_is_marked_as_assumed():
    target = Modelled(spec := fleet(ranks=1, max_running=1), tells=False, reports_reuse=False, context_tokens=4096)
    found, file = await calibrated(target)
    assert found.max_running == 1
    assert found.costs.prefill_token == pytest.approx(spec.costs.prefill_token, rel=0.05)
    assumed = {line.partition(":")[0] for line in file.text.splitlines() if " # assumed" in line}
    assert assumed == {"block_size", "cache_blocks", "pin_running", "step_tokens"}
    assert file.warnings == ["the engine does not tell the size of its cache; set cache_blocks"]


async def test_a_machine_that_is_far_from_steady_is_warned_of():
    _, file = await calibrated(Modelled(fleet(), stall_s=2.0), 300)
    assert any("repeats of the same step differed" in warning for warning in file.warnings)


async def test_other_traffic_is_warned_of_in_the_file():
    _, file = await calibrated(Modelled(fleet(), others=3), 300)
    assert "# Warning: the engine served 3 other request(s)" in file.text


async def test_what_the_configuration_says_of_lockstep_holds_and_a_contradiction_is_warned_of():
    target = Modelled(fleet(lockstep=True))
    target.told = target.told._replace(lockstep=(Basis.CONFIGURATION, False))
    found, file = await calibrated(target, 300)
    assert (found.lockstep, file.warnings) == (False, ["lockstep is false, but a prefill stalled another rank"])
