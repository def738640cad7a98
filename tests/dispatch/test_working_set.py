"""The `throughput` preset: sessions are admitted while their prompts fit in the caches."""

import asyncio
from functools import cache

import numpy as np
import pytest

from adp_router.config.arms import CONTROL
from adp_router.config.schema import PoolConfig
from adp_router.dispatch import sessions as sessions_module
from adp_router.dispatch.sessions import Sessions
from adp_router.fleet.fleet import Fleet
from adp_router.sim.model import FleetSpec
from adp_router.sim.simulator import run
from adp_router.sim.simulator.inputs import load_policy
from adp_router.sim.simulator.outcomes import Slo
from adp_router.sim.simulator.run import Simulation
from adp_router.sim.simulator.workloads import generate
from tests.dispatch.test_arms import reload
from tests.dispatch.test_waiting import queue_of
from tests.dispatch.test_waves import LOCKSTEP, busy
from tests.support.dispatching import Bench, prompt
from tests.support.routers import ids, running
from tests.support.stubs import Stub
from tests.support.waiting import until


@cache
def simulated(workload, users, policy, *, cache_blocks=600, names_sessions=False):
    arrivals, fleet = generate(workload, 4000, 512, 2, for_users=True), FleetSpec(ranks=2, cache_blocks=cache_blocks)
    simulation = Simulation(fleet, load_policy(policy), arrivals, 0, users=users, names_sessions=names_sessions)
    return simulation.run().figures(Slo())


@pytest.mark.slow
@pytest.mark.parametrize("names_sessions", [True, False], ids=["by header", "by prefix"])
def test_agents_that_outgrow_the_caches_get_more_done(names_sessions):
    ours, thrashing = (
        simulated("agents", 64, "throughput", names_sessions=names_sessions),
        simulated("agents", 64, "default"),
    )
    assert ours["output_tokens_per_s"] > 1.3 * thrashing["output_tokens_per_s"]
    assert ours["session_mean_s"] < thrashing["session_mean_s"]
    assert ours["session_wait_max_s"] <= 300


@pytest.mark.slow
def test_evictions_that_no_probe_shows_are_seen_in_the_engines_counts(monkeypatch):
    def with_no_reports(spec, policy, table):
        pool = {"model": run._MODEL, "policy": policy, "endpoints": [{"url": "http://h:1", "ranks": spec.ranks}]}
        fleet = Fleet(PoolConfig.model_validate(pool), table)
        fleet.endpoints[0].outage, fleet.endpoints[0].block_size = None, spec.block_size
        fleet.refresh()
        return fleet

    monkeypatch.setattr(run, "_fleet", with_no_reports)
    monkeypatch.setattr(run, "ProbeReport", lambda *_: None)
    arrivals, spec = (
        generate("agents", 3000, 512, 2, for_users=True),
        FleetSpec(ranks=2, cache_blocks=540, pin_running=True),
    )
    ours, default = (
        Simulation(spec, load_policy(one), arrivals, 0, users=64).run() for one in ("throughput", "default")
    )
    assert ours.output_tokens_per_s > 1.3 * default.output_tokens_per_s


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "users", "cache_blocks"), [("agents", 64, 4000), ("chat", 150, 600), ("rag", 16, 100)]
)
def test_nobody_waits_where_it_would_not_pay(workload, users, cache_blocks):
    ours, default = (
        simulated(workload, users, policy, cache_blocks=cache_blocks) for policy in ("throughput", "default")
    )
    assert ours == default


def take(sessions, *parts, name=None):
    text = prompt(*parts)
    return sessions.take_turn(name, text.keys(16, "m"), 16, text.length)


SYSTEM = (1, 1000)


def test_a_prefix_tells_sessions_apart_that_share_a_system_prompt():
    sessions = Sessions()
    (first, _), (second, repeated) = take(sessions, SYSTEM, (2, 100)), take(sessions, SYSTEM, (3, 200))
    assert (second is first, repeated) == (False, 0)
    assert take(sessions, SYSTEM, (2, 95), (4, 300)) == (first, 1072)  # the template has changed the last few tokens


def test_samples_of_one_prompt_are_a_session_each():
    sessions = Sessions()
    firsts = {take(sessions, SYSTEM)[0] for _ in range(3)}
    assert {take(sessions, SYSTEM, (reply, 100))[0] for reply in (2, 3, 4)} == firsts
    assert len(firsts) == 3


def test_a_header_holds_a_session_together_over_an_aside_and_a_compaction():
    sessions = Sessions()
    session, _ = take(sessions, SYSTEM, name="s")
    assert take(sessions, (9, 100), name="s") == (session, 0)
    assert take(sessions, SYSTEM, (2, 100), name="s") == (session, 976)
    assert take(sessions, (8, 600), name="s") == (session, 0)
    assert take(sessions, (8, 700), name="s") == (session, 576)


def test_the_sessions_that_are_remembered_have_a_bound(monkeypatch):
    monkeypatch.setattr(sessions_module, "_MAX_SESSIONS", 4)
    sessions = Sessions()
    for number in range(20):
        take(sessions, (number, 100), name=number if number % 2 else None)
    assert (len(sessions._recent), len(sessions._named), len(sessions._by_tail)) == (4, 2, 2)


def full(policy="throughput"):
    """One session runs, and leaves no room for another."""
    bench = Bench({}, policy=policy)
    job = bench.decoding((1, 1000))
    bench.dispatcher.waiting.working_sets[CONTROL].budget_tokens = -np.inf
    bench.dispatcher.waiting.working_sets[CONTROL]._adjust = lambda *_: None
    return bench, job


def test_a_running_session_goes_on_while_a_new_one_waits_for_at_most_max_wait():
    bench, first = full({"preset": "throughput", "working_set": {"max_wait": "40s"}})
    bench.decoding(500, pin=bench.fleet.ranks[0], strict=True)
    bench.dispatcher.waiting.end_hold(bench.send((2, 1000)), bench.now_s)
    bench._place()
    newcomer = bench.send(1000)
    bench.finish(first)
    assert (bool(bench.send((1, 1500)).lease), newcomer.lease) == (True, None)
    bench.wait(100)
    said = newcomer.lease.verdict.describe()
    assert (said["held_for"], said["held_s"]) == ("cache", 40)


def test_seats_go_by_priority_and_then_in_order_and_no_rank_stands_idle():
    bench, first = full()
    early, late, urgent = bench.send(1000), bench.send(1000), bench.send(1000, priority=1)
    order = []
    for _ in range(3):
        bench.finish(first)
        (first,) = bench.dispatcher.leased
        order.append(first)
    assert order == [urgent, early, late]


def test_a_wait_ends_at_max_wait_however_many_of_a_higher_priority_come():
    bench, running = full({"preset": "throughput", "working_set": {"max_wait": "4s"}})
    low = bench.send(1000)
    for _ in range(3):
        urgent = [bench.send(1000, priority=1) for _ in range(2)]
        bench.wait(1)
        bench.finish(running)
        (running,) = bench.dispatcher.leased
    assert low.lease is None
    bench.wait(1.5)
    assert (low.lease.placed_s, urgent[-1].lease) == (4, None)


def test_the_room_of_a_request_that_turns_out_to_lack_a_seat_goes_to_the_next():
    bench, first = full({"preset": "throughput", "max_active": 2})
    second = bench.send(500, retry="error")
    newcomer, behind = bench.send(1000), bench.send(500, retry="error")
    bench.finish(second)
    assert (newcomer.held_for, bench.dispatcher.leased) == ("cache", {first, behind})


def test_a_sessions_requests_get_its_seat_together():
    bench, first = full()
    one, other, sibling = (bench.send(1000, conversation=name) for name in "aba")
    bench.finish(first)
    assert (bench.dispatcher.leased, other.lease) == ({one, sibling}, None)


@pytest.mark.parametrize("fields", [{"route": "/v1/embeddings"}, {"is_forwarded": True}, {"retry": "error"}], ids=str)
def test_what_starts_no_session_does_not_wait(fields):
    assert full()[0].send(1000, **fields).lease is not None


def test_a_session_that_ran_through_another_router_goes_on():
    bench, _ = full()
    bench.finish(bench.decoding((5, 9000), pin=bench.fleet.ranks[0], strict=True))
    assert bench.send((5, 9500)).lease is not None


def test_ranks_that_are_added_do_not_stand_idle_while_sessions_wait():
    bench, _ = full()
    jobs = [bench.send(1000) for _ in range(3)]
    bench.fleet.resize(bench.fleet.endpoints[0], 3)
    bench._place()
    assert [bool(job.lease) for job in jobs] == [True, True, False]


def test_a_flush_of_the_caches_is_not_taken_for_thrashing():
    arrivals, fleet = generate("agents", 3000, 512, 2, for_users=True), FleetSpec(ranks=2, cache_blocks=8000)
    simulation = Simulation(fleet, load_policy("throughput"), arrivals, 0, users=64)
    simulation.run_until(150)
    for rank in simulation.replicas[0]._ranks:
        rank.cache.shrink(0)
    assert simulation.run().figures(Slo())["held_max_s"] < 30


def test_a_session_that_is_let_in_is_not_held_for_a_wave():
    bench = busy(LOCKSTEP, policy="throughput")
    assert bench.send(8000).held_for == "wave"
    working_set = bench.dispatcher.waiting.working_sets[CONTROL]
    working_set._has_room = lambda session: False
    job = bench.send(8000)
    assert bench.dispatcher.waiting.end_hold(job, bench.now_s)
    assert bench.dispatcher.bind([job], bench.now_s) == [job]


def test_a_client_that_leaves_while_it_waits_leaves_nothing_behind():
    bench, first = full()
    bench.finish(bench.send(1000))
    bench.finish(first)
    working_set = bench.dispatcher.waiting.working_sets[CONTROL]
    working_set.due(bench.now_s + 10)
    assert (len(bench.dispatcher.waiting), working_set.seated_tokens, working_set._session_of) == (0, 0, {})


def test_a_reload_to_another_policy_lets_the_sessions_in():
    bench, _ = full()
    waiting = bench.send(1000)
    bench.fleet.config = PoolConfig.model_validate({"endpoints": [{"url": "http://h:1"}]})
    bench.fleet.refresh()
    bench._place()
    assert waiting.lease is not None


def test_a_session_whose_arm_is_removed_does_not_wait_a_second_time():
    bench, _ = full()
    reload(bench, policy="throughput", arms=[{"name": "trial"}], time_slices={"length": "1m"})
    bench.dispatcher.waiting.working_sets["trial"]._has_room = lambda session: False
    job = bench.send(1000, arm="trial")
    assert job.lease is None
    reload(bench, policy="throughput")._place()
    assert job.lease is not None


async def test_a_full_queue_at_max_active_refuses_the_newest_and_not_who_waited_for_a_seat():
    bench, _ = full({"preset": "throughput", "max_active": 2})
    queue = queue_of(bench, 1)
    oldest = asyncio.create_task(queue.lease(bench.job(1000)))
    await until(lambda: bench.dispatcher.waiting)
    last_place = bench.send(500, retry="error")
    newest = asyncio.create_task(queue.lease(bench.job(1000)))
    assert (await asyncio.wait([oldest, newest], return_when=asyncio.FIRST_COMPLETED))[0] == {newest}
    assert newest.exception().status == 429
    bench.dispatcher.release(last_place, None, bench.now_s)
    await queue._place_waiting()
    await oldest


async def test_a_wait_for_a_seat_outlasts_the_queues_timeout_and_ends_in_no_refusal():
    now_s, settings = 0.0, {"pool": {"policy": "throughput"}, "limits": {"queue": 2}, "timeouts": {"queue": "10s"}}
    async with Stub() as engine, running(engine.url, clock=lambda: now_s, **settings) as router:
        pool = router.router.scheduler.pools[0]
        working_set = pool.dispatcher.waiting.working_sets[CONTROL]
        working_set.budget_tokens, working_set._adjust = 0, lambda *_: None
        engine.gate.clear()
        calls = []
        for start in range(4):
            calls.append(asyncio.create_task(router.complete(ids(100, start))))
            await until(lambda: engine.active + len(pool.dispatcher.waiting) == len(calls))
        assert [seen.json["prompt"] for seen in engine.seen] == [ids(100, 0), ids(100, 1)]  # the full queue's oldest
        now_s += 20
        await pool.queue._place_waiting()
        assert await router.metric("adp_waiting_requests") == 2
        assert await router.metric("adp_working_set_tokens", arm="control") == 200
        now_s += 300
        await until(lambda: engine.active == 4)
        engine.gate.set()
        assert [reply.status for reply in await asyncio.gather(*calls)] == [200] * 4
