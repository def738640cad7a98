"""Modelled ranks with each kind of reuse, and what a policy gains by seeing it."""

import math
from random import Random

import pytest

from adp_router.sim.model import Beside, Evicted, FleetSpec, Job, Replica, Stored
from adp_router.sim.simulator.inputs import load_fleet, load_policy
from adp_router.sim.simulator.outcomes import Slo
from adp_router.sim.simulator.run import Simulation
from adp_router.sim.simulator.traffic import retime
from adp_router.sim.simulator.workloads import generate
from tests.reuse.common import path_keys
from tests.support.paths import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "workload"), [("hybrid", "edits"), ("tiers", "llm-d"), ("layers", "llm-d"), ("chunks", "rag")]
)
def test_a_policy_that_sees_the_reuse_gets_more_of_it_sooner(kind, workload):
    fleet = load_fleet(str(ROOT / "configs" / "fleets" / f"{kind}.yaml"))
    arrivals = retime(generate(workload, 600, fleet.block_size, 0), 2, 0, 0)
    blind, seeing = (
        Simulation(fleet, load_policy("default"), arrivals, 0, sees_reuse=sees).run().figures(Slo())
        for sees in (False, True)
    )
    assert seeing["hit_rate"] > blind["hit_rate"]
    assert seeing["ttft_mean_s"] < blind["ttft_mean_s"]


@pytest.mark.parametrize("pin_running", [False, True])
@pytest.mark.parametrize("reuse", [{"states": 3}, {"cpu_blocks": 8, "disk_blocks": 12}])
def test_the_changes_that_a_rank_reports_add_up_to_what_it_holds(reuse, pin_running):
    sizes = {"ranks": 1, "block_size": 4, "cache_blocks": 10, "step_tokens": 10}
    replica, rng = Replica(FleetSpec.model_validate({**sizes, "reuse": reuse, "pin_running": pin_running})), Random(0)
    held = {"gpu": set(), "states": set(), "cpu": set(), "disk": set()}

    def hear(change):
        if isinstance(change, Stored):
            change = Beside("gpu", change.job.keys[change.first : change.end], [])
        elif isinstance(change, Evicted):
            change = Beside("gpu", [], change.keys)
        assert held[change.store].isdisjoint(change.added)
        held[change.store].update(change.added)
        assert held[change.store].issuperset(change.removed)
        held[change.store].difference_update(change.removed)

    def some_keys():
        return path_keys([rng.randint(1, 2) for _ in range(7)])

    for _ in range(100):
        jobs = [Job(some_keys(), rng.randint(1, 20), rng.randint(1, 8)) for _ in range(rng.randint(1, 4))]
        for job in jobs:
            replica.submit(job, 0, replica.now)
        while (due := replica.next_event_time) < math.inf:
            for change in [change for report in replica.advance(due) for change in report.changes]:
                hear(change)
            if rng.random() < 0.03:
                replica.abort(rng.choice(jobs))
        keys = some_keys()
        on_gpu = next((at for at, key in enumerate(keys) if key not in held["gpu"]), 7)
        ends = [end for end in range(1, on_gpu + 1) if "states" not in reuse or keys[end - 1] in held["states"]]
        assert replica.match(0, keys, 28) == 4 * max(ends, default=0)
        anywhere = next((at for at, key in enumerate(keys) if key not in held["gpu"] | held["cpu"] | held["disk"]), 7)
        found = replica.reusable(0, keys, (), 28)
        assert found.cpu_tokens + found.disk_tokens == 4 * (anywhere - on_gpu)
