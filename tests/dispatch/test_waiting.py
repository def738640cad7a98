"""Who leaves the router's queue first, and who is refused when it is full."""

import asyncio
import math
from collections import Counter
from types import SimpleNamespace

import pytest

from adp_policies.kernels import PREFILL_SLOWNESS
from adp_router.messages.errors import RefusedError
from adp_router.scheduler.queue import Queue
from tests.dispatch.test_waves import LOCKSTEP, busy
from tests.support.dispatching import Bench
from tests.support.waiting import until

ONE_AT_A_TIME = {"preset": "least-load", "max_active": 1}


def serve(bench, count, after_each=lambda: None):
    served = []
    for _ in range(count):
        (running,) = bench.dispatcher.leased
        bench.wait(1)
        after_each()
        bench.finish(running)
        served += bench.dispatcher.leased
    return served


def after_a_backlog(*, was_real):
    """Two ranks that have served a burst, with the waits that were predicted or with none."""
    bench = Bench({"ranks": 2})
    jobs = [bench.send(20_000) for _ in range(40)]
    assert all(job.lease for job in jobs), "a guess keeps nobody waiting"
    for job in jobs:
        bench.now_s = job.lease.ahead_s + job.lease.work_s if was_real else 0.0
        bench.dispatcher.first_token(job, bench.now_s)
        bench.finish(job)
    return bench


def test_engines_that_take_a_burst_side_by_side_are_never_queued_for():
    bench = after_a_backlog(was_real=False)
    assert all(bench.send(200_000).lease for _ in range(40))


def test_one_rank_with_no_backlog_does_not_let_the_others_fill_without_end():
    bench = after_a_backlog(was_real=True)
    jobs = [bench.send(100_000, pin=bench.fleet.ranks[0], strict=True) for _ in range(40)]
    assert 1 < sum(job.lease is not None for job in jobs) < 10


def test_under_overload_a_request_is_bound_to_whichever_rank_frees_first():
    bench = after_a_backlog(was_real=True)
    first, second, third, fourth = (bench.send(length) for length in (60_000, 90_000, 50_000, 500))
    assert (third.lease, fourth.lease) == (None, None)
    bench.dispatcher.first_token(second, bench.now_s)
    bench.finish(second)
    assert third.lease.rank is second.lease.rank is not first.lease.rank
    assert fourth.lease is None
    bench.wait(60)
    assert fourth.lease is not None, "with no first token, the estimate must run out"


def test_requests_that_wait_for_one_full_rank_are_passed_however_many_they_are():
    bench = Bench({"ranks": 2}, policy={"preset": "default", "max_active": 1})
    for _ in range(5):
        bench.send(100, pin=bench.fleet.ranks[0], strict=True)
    assert bench.send(100).lease.rank.index == 1


def test_a_request_whose_ranks_are_all_full_is_passed():
    bench = Bench({"ranks": 2}, policy=ONE_AT_A_TIME)
    for _ in range(3):
        bench.send(100, ranks=frozenset(bench.fleet.ranks[:1]))
    assert bench.send(100).lease.rank.index == 1


def test_tenants_share_the_places_by_weight_whoever_came_first():
    bench = Bench({"ranks": 1}, policy=ONE_AT_A_TIME)
    for tenant, share in (("flood", 1), ("light", 1), ("heavy", 2)):
        for _ in range(40):
            bench.send(100, tenant=tenant, share=share)
    served = Counter(job.tenant for job in serve(bench, 40))
    assert served == pytest.approx({"flood": 10, "light": 10, "heavy": 20}, abs=1)


def test_a_higher_priority_goes_first_but_a_lower_one_does_not_starve():
    bench = Bench({"ranks": 1}, policy=ONE_AT_A_TIME)
    for _ in range(30):
        bench.send(100)
    served = [job.priority for job in serve(bench, 24, lambda: bench.send(100, priority=100))]
    assert served[:4] == [100] * 4
    assert served[4:].count(0) == 5


def queue_of(bench, max_waiting):
    prober = SimpleNamespace(targets=[])
    return Queue(bench.dispatcher, prober, max_waiting, 120.0, lambda: bench.now_s)


async def test_one_tenant_cannot_fill_the_queue_against_another():
    bench = Bench({"ranks": 1}, policy=ONE_AT_A_TIME)
    queue = queue_of(bench, 4)
    tenants = ["flood"] * 6 + ["quiet"] * 3
    calls = [asyncio.create_task(queue.lease(bench.job(100, tenant=tenant))) for tenant in tenants]
    await asyncio.wait([calls[at] for at in (0, 3, 4, 5, 8)])
    assert [job.tenant for job in bench.dispatcher.waiting] == ["flood", "flood", "quiet", "quiet"]
    for call in calls:
        call.cancel()
    ended = await asyncio.gather(*calls, return_exceptions=True)
    assert [end.status for end in ended if isinstance(end, RefusedError)] == [429] * 4
    assert not bench.dispatcher.waiting


async def test_a_full_queue_lets_a_request_go_rather_than_refuse_it_for_a_wave():
    bench = busy(LOCKSTEP)
    await queue_of(bench, 0).lease(job := bench.job(8000))
    assert job.lease is not None


@pytest.mark.parametrize("while_probing", [True, False], ids=["during its probe", "as its time is up"])
async def test_a_request_is_refused_when_the_last_endpoint_is_removed(while_probing):
    async def probe(*_):
        if bench.dispatcher.waiting:
            bench.fleet.set_endpoints([])
        return 0, None

    bench = busy(LOCKSTEP)
    queue = Queue(bench.dispatcher, SimpleNamespace(targets=[1], probe=probe), 8, 120.0, lambda: bench.now_s)
    call = asyncio.create_task(queue.lease(bench.job(8000)))
    await until(lambda: bench.dispatcher.waiting.holds)
    bench.now_s += 10 if while_probing else 200
    if not while_probing:
        bench.fleet.set_endpoints([])
    await queue._place_waiting()
    with pytest.raises(RefusedError, match="healthy"):
        await call


def test_a_rank_that_is_somewhat_slow_still_takes_its_part_of_a_burst():
    bench = Bench({"ranks": 2})
    bench.dispatcher.latency.table[PREFILL_SLOWNESS, 0] = 1.7
    jobs = [bench.job(20_000) for _ in range(8)]
    for job in jobs:
        bench.dispatcher.enqueue(job)
    bench.dispatcher._forecast._speeds.errors[PREFILL_SLOWNESS, 0] = math.log(1.7)
    bench.dispatcher.bind(jobs, 0.0)
    assert 2 <= sum(job.lease.rank.index == 0 for job in jobs) <= 3
