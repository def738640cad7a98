"""A few runs of `scripts.figures.experiments`, which makes twenty of each."""

import pytest

from scripts.figures.experiments import Setup, SimulatedExperiment, differences

SETUPS = pytest.mark.parametrize("setup", [Setup(2), Setup(1, slice_s=10)], ids=["arms", "time slices"])


@pytest.mark.slow
@SETUPS
@pytest.mark.parametrize("seed", range(2))
def test_equal_policies_never_differ(setup, seed):
    looks = SimulatedExperiment(setup, "default", 5, seed).looks()
    assert not any(map(differences, looks))
    assert all(figure["difference_interval"] for figure in looks[-1].values())


@pytest.mark.slow
@SETUPS
def test_round_robin_is_found_out(setup):
    looks = SimulatedExperiment(setup, "round-robin", 6, 0).looks()
    assert "hit_rate worse" in differences(looks[-1])
    assert {figure["verdict"] for figure in looks[0].values()} == {"too_early"}
