"""A small layout of `scripts.figures.splits`."""

import pytest

from adp_router.sim.simulator.capacity import ATTAINMENT
from scripts.figures import splits
from scripts.figures.runs import Case
from scripts.figures.splits import Bench, Layout, Rules

LAYOUT = Layout("Small", Case("chat", "realistic", True, requests=120), (1, 1), 1, 2.0, ttft_s=2.0)
PEERS, OURS = Rules("lmetric", "dynamo"), Rules("default", "default")


def test_only_the_peers_runs_are_kept_in_the_file(tmp_path, monkeypatch):
    bench = Bench(LAYOUT, cache := tmp_path / "cache")
    figures = bench.run(PEERS, 1.0)
    assert bench.run(OURS, 1.0) != figures
    assert len(cache.read_text().splitlines()) == 1
    monkeypatch.delattr(splits, "Simulation")
    assert Bench(LAYOUT, cache).run(PEERS, 1.0) == figures


def test_a_peers_threshold_changes_its_run():
    bench = Bench(LAYOUT, None)
    assert bench.run(PEERS._replace(skip="dynamo"), 1.0) != bench.run(PEERS._replace(skip="llm-d"), 1.0)


@pytest.mark.slow
def test_the_best_rules_meet_the_objective_at_their_rate_and_no_others_go_higher():
    bench, candidates = Bench(LAYOUT, None), [PEERS, Rules("llm-d", "least-load")]
    rate, rules = bench.best(candidates)
    assert bench.run(rules, rate)["slo_attainment"] >= ATTAINMENT
    assert all(bench.run(one, 2 * rate)["slo_attainment"] < ATTAINMENT for one in candidates)
