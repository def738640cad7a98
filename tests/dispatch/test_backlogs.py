"""Which backlogs close the router's queue: overload does, and long prefills on a few ranks do not."""

import numpy as np
import pytest

from adp_policies.latency import LatencyModel
from adp_policies.loads import QUEUED
from adp_policies.spec import PolicySpec
from adp_router.fleet.health import Outage
from adp_router.sim.model import FleetSpec
from adp_router.sim.simulator.run import Simulation
from adp_router.sim.simulator.traffic import Arrival
from tests.support.dispatching import Bench

HUGE = 500_000
"""Two minutes of prefill, at the speed that a new router assumes."""
LIMIT_S = 2.0

pytestmark = pytest.mark.parametrize("lockstep", [False, True], ids=["independent", "lockstep"])


def pool(lockstep, replicas, ranks):
    """Idle ranks whose earlier requests waited as predicted, so that backlogs count."""
    bench = Bench(*[{"ranks": ranks, "lockstep": lockstep}] * replicas, policy={"preset": "default", "max_hold": 0})
    for job in [pinned(bench, 0, 20_000) for _ in range(30)]:
        bench.now_s = job.lease.ahead_s + job.lease.work_s
        bench.dispatcher.first_token(job, bench.now_s)
        bench.finish(job)
    assert bench.dispatcher._forecast.has_seen_backlogs
    return bench


def pinned(bench, rank, length):
    return bench.send(length, pin=bench.fleet.ranks[rank], strict=True)


def goes_at_once(bench):
    lease = bench.send(500).lease
    return lease is not None and lease.ahead_s < LIMIT_S


@pytest.mark.parametrize(("replicas", "ranks", "huge"), [(1, 2, 1), (1, 4, 3), (2, 8, 2), (2, 8, 8), (2, 8, 15)])
def test_huge_prompts_do_not_keep_requests_from_an_idle_rank(lockstep, replicas, ranks, huge):
    bench = pool(lockstep, replicas, ranks)
    assert all(bench.send(HUGE).lease for _ in range(huge))
    assert goes_at_once(bench)


def test_short_requests_before_and_behind_a_huge_prompt_make_no_line(lockstep):
    bench = pool(lockstep, 1, 2)
    first, *others = (pinned(bench, 0, length) for length in (500, HUGE, 500, 500))
    assert all(job.lease for job in others)
    assert goes_at_once(bench)
    bench.dispatcher.first_token(first, bench.now_s)
    assert goes_at_once(bench)


def test_long_lines_on_a_few_ranks_do_not_stop_the_others(lockstep):
    bench = pool(lockstep, 2, 4)
    assert all(pinned(bench, rank, HUGE).lease for rank in (0, 4) * 3)
    assert goes_at_once(bench)


def test_another_routers_huge_prompt_does_not_stop_this_one(lockstep):
    bench = pool(lockstep, 1, 2)
    bench.fleet.foreign[0, QUEUED] = HUGE
    assert goes_at_once(bench)
    bench.fleet.foreign[1, QUEUED] = HUGE
    assert bench.send(500).lease is None


def test_a_huge_prompt_on_every_rank_closes_the_queue(lockstep):
    bench = pool(lockstep, 2, 2)
    jobs = [bench.send(HUGE) for _ in range(4)]
    low, high = bench.send(HUGE), bench.send(HUGE, priority=1)
    assert (low.lease, high.lease) == (None, None)
    bench.finish(jobs[2])
    assert (low.lease, high.lease.rank) == (None, jobs[2].lease.rank)


@pytest.mark.parametrize("used", [3, 7])
def test_overload_queues_and_keeps_priorities_though_some_ranks_get_nothing(lockstep, used):
    bench = pool(lockstep, 2, 4)
    flood = [pinned(bench, number % used, 20_000) for number in range(150)]
    waiting = [job for job in flood if job.lease is None]
    assert len(waiting) > 75
    urgent = bench.send(500, priority=1)
    assert urgent.lease is None
    bench.wait(600)
    assert urgent.lease.placed_s <= min(job.lease.placed_s for job in waiting) < bench.now_s


def test_a_huge_prompt_that_has_ended_hides_no_later_line(lockstep):
    bench = pool(lockstep, 1, 2)
    huge, _ = pinned(bench, 0, HUGE), pinned(bench, 0, 500)
    bench.finish(huge)
    assert sum(pinned(bench, 0, 20_000).lease is not None for _ in range(40)) < 20


def test_ranks_that_are_down_do_not_make_lines_look_rare(lockstep):
    bench = pool(lockstep, 4, 2)
    for endpoint in bench.fleet.endpoints[1:]:
        endpoint.outage = Outage.UNREACHABLE
    bench.fleet.refresh()
    assert sum(pinned(bench, 0, 20_000).lease is not None for _ in range(40)) < 20


def test_the_queue_opens_when_lines_become_rare_and_says_so_beforehand(lockstep):
    latency, queued, up = LatencyModel(4), np.zeros(4, np.int64), np.ones(4, bool)
    latency.set_groups([0 if lockstep else -1] * 4, ())
    for rank, work_s in ((0, 500.0), (0, 500.0), (1, 5.0), (1, 5.0)):
        latency.start_prefill(rank, work_s, 0, 0.0)
    assert latency.room(queued, up, LIMIT_S, 0.0) == (0, 10 - LIMIT_S)
    assert latency.room(queued, up, LIMIT_S, 8.001)[0] == 3


def simulate(lockstep, lengths_at):
    """Prompts that share nothing, on two replicas of four modelled ranks."""
    arrivals = [
        Arrival(time_s, length, 2, np.arange(length // 512, dtype=np.uint64) + np.uint64((number + 1) << 32))
        for number, (time_s, length) in enumerate(sorted(lengths_at))
    ]
    fleet = FleetSpec(replicas=2, ranks=4, lockstep=lockstep)
    outcomes = Simulation(fleet, PolicySpec.model_validate("default"), arrivals, 0).run()
    return outcomes.placed_s - outcomes.arrived_s


BURST = [(0.0, 20_000)] * 64


def test_steady_traffic_flows_past_huge_prompts_in_the_simulator(lockstep):
    held_s = simulate(lockstep, BURST + [(60.0, HUGE)] * 2 + [(61.0 + second, 1000) for second in range(60)])
    assert held_s.max() <= PolicySpec().max_hold


def test_overload_waits_in_the_router_in_the_simulator(lockstep):
    held_s = simulate(lockstep, BURST + [(60 + number / 40, 20_000) for number in range(200)])
    assert held_s[-1] > 5 * PolicySpec().max_hold
