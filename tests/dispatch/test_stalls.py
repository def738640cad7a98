"""Lockstep is learned from traffic alone, on simulated ranks that tell nothing."""

import pytest

from adp_router.fleet.lockstep import Basis, Lockstep
from adp_router.messages.results import Usage
from adp_router.sim.model import FleetSpec
from adp_router.sim.simulator.inputs import load_policy
from adp_router.sim.simulator.run import Simulation
from adp_router.sim.simulator.traffic import retime
from adp_router.sim.simulator.workloads import generate
from tests.support.dispatching import Bench

FLEETS = {
    "two ranks": {"ranks": 2},
    "eight ranks": {"ranks": 8},
    "two replicas": {"ranks": 4, "replicas": 2},
    "a slow rank": {"ranks": 4, "speeds": (0.5, 1, 1, 0.7)},
    "small chunks": {"ranks": 4, "step_tokens": 512},
    "steps that grow with the load": {"ranks": 4, "costs": {"decode_request": "1ms"}},
}


def conclusions(spec, workload, streams):
    """All that were ever drawn from 200 requests, and the fleet after them."""
    arrivals = retime(generate(workload, 200, 512, 7), spec.ranks * spec.replicas / 10, 0, 0)
    simulation = Simulation(spec, load_policy("default"), [one._replace(streams=streams) for one in arrivals], 0)
    fleet, drawn = simulation._fleet, set()
    for endpoint in fleet.endpoints:
        endpoint.config = endpoint.config.model_copy(update={"lockstep": None})
    fleet.watchers.append(lambda: drawn.update(fleet.lockstep.values()))
    fleet.refresh()
    simulation.run()
    return drawn, simulation


@pytest.mark.parametrize("lockstep", [True, False])
@pytest.mark.parametrize(("workload", "streams"), [("agents", True), ("chat", False)])
@pytest.mark.parametrize("fleet", FLEETS)
def test_200_requests_tell_and_never_mislead(fleet, workload, streams, lockstep):
    drawn, simulation = conclusions(FleetSpec.model_validate(FLEETS[fleet] | {"lockstep": lockstep}), workload, streams)
    assert drawn == {Lockstep(), Lockstep(lockstep, Basis.TRAFFIC)}
    assert set(simulation._fleet.lockstep.values()) == {Lockstep(lockstep, Basis.TRAFFIC)}
    assert bool(simulation._dispatcher.latency.timed_groups) == lockstep


def test_requests_that_never_meet_tell_nothing_and_leave_nothing():
    bench = Bench({"ranks": 2})
    for number in range(200):
        job = bench.send(3000)
        bench.wait(0.2)
        if number % 5:
            bench.dispatcher.first_token(job, bench.now_s)
            bench.wait(1 + number % 3)
        bench.dispatcher.release(job, Usage(3000, 0, 50) if number % 5 else None, bench.now_s)
    assert bench.fleet.lockstep == {"a": Lockstep()}
    (watch,) = set(bench.dispatcher._forecast._watches.values())
    assert (watch._marks, watch._running, watch._of_all.running) == ({}, set(), 0)
