"""How the arms of an experiment wait: in queues of their own, or in one if they take turns on the same ranks."""

import pytest

from adp_router.config.schema import PoolConfig
from tests.dispatch.test_waiting import ONE_AT_A_TIME
from tests.support.dispatching import Bench

ON_B = {"name": "trial", "share": 0.5, "endpoints": ["b"]}


def reload(bench, **keys):
    endpoints = [{"name": one.name, "url": one.config.url} for one in bench.fleet.endpoints]
    bench.fleet.config = PoolConfig.model_validate({"endpoints": endpoints, **keys})
    bench.fleet.refresh()
    return bench


@pytest.mark.parametrize("policy", ["default", ONE_AT_A_TIME], ids=["backlog", "max_active"])
@pytest.mark.parametrize(("loaded", "idle"), [("control", "trial"), ("trial", "control")])
def test_one_arms_overload_does_not_hold_the_others_requests(policy, loaded, idle):
    bench = reload(Bench({}, {}), policy=policy, arms=[ON_B])
    for _ in range(16):
        bench.dispatcher._forecast._waited_share.add(1)
    first, *others = (bench.send(100_000, arm=loaded, priority=1) for _ in range(4))
    assert bench.send(100, arm=idle).lease.rank is not first.lease.rank
    assert list(bench.dispatcher.waiting) == others


def test_another_arms_free_places_admit_nobody():
    bench = reload(Bench({"ranks": 8}, {}), policy=ONE_AT_A_TIME, arms=[ON_B])
    first, second, *_ = (bench.send(100, arm="trial") for _ in range(10))
    assert bench.dispatcher.admit(bench.now_s) == []
    bench.dispatcher.release(first, None, bench.now_s)
    assert bench.dispatcher.admit(bench.now_s) == [second]


def test_a_strict_pin_on_another_arms_rank_waits_for_that_rank():
    bench = reload(Bench({}, {}), policy=ONE_AT_A_TIME, arms=[ON_B])
    first, second = (bench.send(100, pin=bench.fleet.ranks[1], strict=True) for _ in range(2))
    bench.finish(passing := bench.send(100))
    assert (bool(first.lease), second.lease, bool(passing.lease)) == (True, None, True)
    bench.finish(first)
    assert second.lease.rank is first.lease.rank


def test_an_earlier_slices_max_active_does_not_starve_its_jobs():
    trial = {"name": "trial", "policy": "round-robin"}
    bench = reload(Bench({}), policy=ONE_AT_A_TIME, arms=[trial], time_slices={"length": "1m"})
    *_, left_over = (bench.send(100) for _ in range(3))
    assert left_over.lease is None
    assert bench.send(100, arm="trial").lease is not None
    assert left_over.lease is not None


def test_a_retry_from_an_earlier_slice_does_not_lift_the_present_max_active():
    trial = {"name": "trial", "policy": "round-robin"}
    bench = reload(Bench({}), policy=ONE_AT_A_TIME, arms=[trial], time_slices={"length": "1m"})
    _, *queued = (bench.send(100) for _ in range(3))
    bench.send(100, arm="trial", retry="error")
    assert not any(job.lease for job in queued)
