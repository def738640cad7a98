"""The signal to autoscale on: on simulated ranks, with the time in the test's hands, and from a router."""

import asyncio
import math

import pytest

from adp_router.dispatch.demand import WINDOW_S
from adp_router.dispatch.slots import Slots
from adp_router.fleet import drains
from adp_router.messages.results import Usage
from adp_router.sim.emulator import Emulator
from scripts.figures.demand import RANKS, SETUPS, TARGET, measure, replicas_for
from tests.support.dispatching import Bench
from tests.support.routers import ids, running
from tests.support.split_pools import await_active
from tests.support.split_stubs import split_pool
from tests.support.stubs import Stub, never
from tests.support.waiting import Clock, until

SECONDS = 120


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rates"), [("Chat", (4, 16, 32)), ("Chat, 8 batch slots", (2, 5.5, 10))])
def test_it_rises_with_the_load_and_passes_the_target_before_latency_collapses(name, rates):
    light, past, overloaded = (measure(SETUPS[name], per_s, seconds=SECONDS) for per_s in rates)
    assert light.ranks["both"] < TARGET * RANKS < past.ranks["both"] < RANKS < overloaded.ranks["both"]
    assert past.ttft_p99_s < overloaded.ttft_p99_s / 4


@pytest.mark.slow
def test_it_hardly_depends_on_the_replicas_so_one_step_finds_their_number():
    few, many = (measure(SETUPS["Chat"], 16, replicas, SECONDS) for replicas in (1, 4))
    assert few.ranks["both"] == pytest.approx(many.ranks["both"], rel=0.2)
    assert replicas_for(few) == replicas_for(many) == 2


class Traffic(Bench):
    """Each request of `serve` is alone on its rank for `stay_s`."""

    def __init__(self, **pool):
        super().__init__({}, **pool)
        self.fleet.clock = lambda: self.now_s

    def arrive(self):
        self.dispatcher.demand.arrived(self.now_s)
        return self.decoding(16)

    def serve(self, count, stay_s=0.5):
        for _ in range(count):
            job = self.arrive()
            self.wait(stay_s)
            self.finish(job, Usage(output_tokens=1))
            self.wait(1 - stay_s)

    def demand(self):
        return self.dispatcher.demanded_ranks(self.now_s - 0.01)["both"]


def test_a_request_counts_for_its_share_of_the_places_and_for_a_minute():
    traffic = Traffic(policy={"preset": "least-load", "max_active": 2})
    traffic.serve(2 * WINDOW_S)
    assert traffic.demand() == pytest.approx(0.5 / 2)
    traffic.wait(WINDOW_S)
    assert traffic.demand() == 0


def test_a_learned_limit_counts_after_it_has_lapsed_until_more_run_at_once(monkeypatch):
    traffic = Traffic()
    with monkeypatch.context() as overloaded:
        overloaded.setattr(Slots, "limit", lambda *_: 2)
        traffic.serve(1)
    traffic.serve(WINDOW_S)
    assert traffic.demand() == pytest.approx(0.5 / 2)
    for job in [traffic.arrive() for _ in range(8)]:
        traffic.finish(job, Usage(output_tokens=1))
    traffic.serve(30 * WINDOW_S)
    assert traffic.demand() == pytest.approx(0.5 / 8, rel=0.01)


def test_memory_counts_for_this_routers_share_of_it():
    alone, beside_others = Traffic(), Traffic()
    beside_others.fleet.foreign[0, 0] = 3
    for traffic in (alone, beside_others):
        traffic.fleet.kv_usage[0] = 0.85
        traffic.serve(WINDOW_S)
    assert (alone.demand(), beside_others.demand()) == pytest.approx((0.5, 0.5 / 4))


@pytest.mark.parametrize("by", ["pause", "drain"])
def test_those_that_wait_count_but_not_in_a_pause_nor_those_that_sat_it_out(by):
    traffic = Traffic(policy={"preset": "least-load", "max_active": 1})
    traffic.serve(WINDOW_S)
    running_through, *waiting = (traffic.send(16) for _ in range(31))
    assert traffic.demand() == pytest.approx(0.5 * (1 + 30 / WINDOW_S))
    drained = drains.changed({}, traffic.fleet.endpoints[0], None, is_drained=by == "drain")
    traffic.fleet.set_service(drained, is_paused=by == "pause")
    assert traffic.demand() == pytest.approx(0.5)
    for job in waiting:
        traffic.dispatcher.release(job, None, traffic.now_s)
    traffic.wait(600)
    traffic.fleet.set_service({}, is_paused=False)
    traffic.finish(running_through)
    traffic.serve(WINDOW_S)
    assert traffic.demand() == pytest.approx(0.5)


async def test_refused_requests_keep_up_the_demand_of_a_pool_that_has_lost_its_ranks():
    async with Emulator(ranks=2, speed=math.inf) as engine, running(engine.url, clock=Clock()) as router:
        for _ in range(4):
            await router.complete(ids(100), max_tokens=8)
        await until(router.is_idle)
        served = await router.metric("adp_demand_ranks", role="both")
        router.router.scheduler.pools[0].vacate()
        assert [(await router.complete(ids(100))).status for _ in range(4)] == [503] * 4
        assert await router.metric("adp_demand_ranks", role="both") == pytest.approx(2 * served)
    assert 0 < served < 1


async def test_a_pool_that_has_never_served_asks_for_one_rank_once_it_is_called():
    tenants = {"secret": "s" * 32, "keys": [{"name": "acme", "api_key": "key"}]}
    async with Stub(routes={"/health": never}) as engine, running(engine.url, tenants=tenants, wait=False) as router:
        assert await router.metric("adp_demand_ranks") == 0
        assert (await router.complete("rivers", {"x-api-key": "key"})).status == 503
        assert await router.metric("adp_demand_ranks") == 1


async def test_each_role_has_its_demand_and_legs_that_run_together_are_one_request():
    async with split_pool("sglang") as (router, prefill, decode):
        prefill.gate.clear()
        decode.gate.clear()
        asking = asyncio.create_task(router.complete(ids(65)))
        await until(lambda: prefill.seen and decode.seen)
        assert (await router.metric("adp_rank_active_requests"), await router.metric("adp_active_requests")) == (2, 1)
        prefill.gate.set()
        decode.gate.set()
        await asking
        await await_active(router, 0, 0, 0, 0)
        for role in ("prefill", "decode"):
            assert 0 < await router.metric("adp_demand_ranks", role=role) < 1
