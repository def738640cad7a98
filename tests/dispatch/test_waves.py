"""Holding prefills on lockstep ranks until they can run side by side."""

import numpy as np
import pytest

from adp_policies.loads import REQUESTS
from adp_router.fleet.lockstep import Basis
from adp_router.fleet.matching import ProbeReport
from tests.support.dispatching import Bench

LOCKSTEP = {"ranks": 4, "lockstep": True}


def busy(*endpoints, decoding=30, **settings):
    """Ten requests a second have been arriving, and each rank decodes others' requests."""
    bench = Bench(*endpoints, **settings)
    for _ in range(20):
        bench.wait(0.1)
        bench.dispatcher.release(bench.send(8000), None, bench.now_s)
    bench.fleet.foreign[:, REQUESTS] = decoding
    return bench


def test_prefills_start_together_on_different_ranks_within_max_hold():
    bench, jobs = busy(LOCKSTEP), []
    for length in (8000, 6000, 12_000):
        jobs.append(bench.send(length))
        bench.wait(0.3)
    assert [job.lease for job in jobs] == [None] * 3
    bench.wait(5)
    assert len({job.lease.rank for job in jobs}) == 3
    assert len({job.lease.placed_s for job in jobs}) == 1
    said = jobs[0].lease.verdict.describe()
    assert said["held_for"] == "wave"
    assert 1.8 < said["held_s"] <= 2


@pytest.mark.parametrize(
    ("endpoint", "settings"),
    [
        (LOCKSTEP, {"decoding": 0}),
        (LOCKSTEP, {"policy": {"preset": "default", "max_hold": 0}}),
        (LOCKSTEP, {"policy": "lmetric"}),
        ({"ranks": 4}, {}),
        ({"ranks": 1, "lockstep": True}, {}),
        (LOCKSTEP | {"engine": "adp-router"}, {}),
    ],
    ids=["idle", "turned off", "another policy", "independent", "one rank", "a sidecar times it"],
)
def test_nothing_is_held(endpoint, settings):
    assert busy(endpoint, **settings).send(8000).lease.verdict.held_for is None


def test_nothing_is_held_when_no_partner_is_likely():
    bench = Bench(LOCKSTEP)
    bench.fleet.foreign[:, REQUESTS] = 2
    for _ in range(5):
        bench.wait(30)
        job = bench.decoding(8000)
        assert job.lease is not None


def test_a_request_joins_a_prefill_that_runs_anyway():
    bench = busy(LOCKSTEP)
    long = bench.send(40_000, max_hold_s=0)
    assert bench.send(8000).lease.rank is not long.lease.rank


def test_a_short_request_whose_time_is_up_leaves_a_long_one_waiting():
    bench = busy(LOCKSTEP)
    short, long = bench.send(2000, max_hold_s=0.5), bench.send(30_000)
    bench.wait(0.5)
    assert (short.lease is None, long.lease is None) == (False, True)


def test_a_hold_ends_when_the_ranks_fall_idle():
    bench = busy(LOCKSTEP)
    last, held = bench.decoding(10, max_hold_s=0), bench.send(8000)
    assert held.lease is None
    bench.fleet.foreign[:] = 0
    bench.finish(last)
    assert held.lease is not None


def test_a_held_request_that_is_cancelled_leaves_nothing_behind():
    bench = busy(LOCKSTEP)
    bench.dispatcher.release(job := bench.send(8000), None, bench.now_s)
    bench.wait(5)
    assert (job.lease, len(bench.dispatcher.waiting), bench.fleet.own.any()) == (None, 0, False)


@pytest.mark.parametrize("replica", [0, 1])
def test_a_front_prefers_the_lockstep_sidecar_that_is_prefilling_anyway(replica):
    sidecar = {"ranks": 4, "engine": "adp-router"}
    bench = busy(sidecar, sidecar)
    for endpoint in bench.fleet.endpoints:
        endpoint.lockstep_signs[Basis.SIDECAR] = True
    bench.fleet.refresh()
    endpoint = bench.fleet.endpoints[replica]
    bench.send(30_000, pin=endpoint.ranks[0])
    assert {bench.send(8000).lease.rank for _ in range(3)} == set(endpoint.ranks[1:])


def test_a_held_request_joins_the_wave_of_another_replica():
    bench = busy(LOCKSTEP, LOCKSTEP)
    chosen = bench.dispatcher.explain(bench.job(8000), bench.now_s).rank
    held, other = bench.send(8000), bench.fleet.endpoints[1 - chosen // 4]
    assert held.lease is None
    bench.send(30_000, pin=other.ranks[0], max_hold_s=0)
    assert held.lease.rank.endpoint is other


def test_a_sidecar_holds_for_the_fronts_rank_and_tells_other_fronts_of_it():
    bench = busy(LOCKSTEP)
    unmatched = np.zeros(4, np.int64)
    rank, report = bench.fleet.ranks[2], ProbeReport(bench.fleet.layout, unmatched, unmatched, None)
    job = bench.send(8000, pin=rank, strict=True, front="one", max_hold_s=0.7, report=report)
    assert bench.dispatcher.load_apart_from("one")[2].tolist() == [30, 0, 0, 0]
    assert bench.dispatcher.load_apart_from("two")[2].tolist() == [31, 8000, 8000, 8000]
    bench.wait(5)
    assert job.lease.rank is rank
    assert 0.6 < job.lease.verdict.held_s <= 0.7
