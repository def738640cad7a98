"""Overload of batch slots and of KV memory closes the router's queue, with no `max_active`."""

import asyncio
from itertools import count

import numpy as np
import pytest

from adp_policies.loads import REQUESTS
from adp_router.dispatch.plateau import Plateau
from adp_router.fleet.arms import Arm
from adp_router.sim.model import FleetSpec
from adp_router.sim.simulator.inputs import load_policy
from adp_router.sim.simulator.outcomes import Slo
from adp_router.sim.simulator.run import Simulation
from adp_router.sim.simulator.traffic import Arrival, retime
from adp_router.sim.simulator.workloads import generate
from tests.support.dispatching import Bench
from tests.support.routers import ids, running
from tests.support.stubs import SSE, RawStub
from tests.support.waiting import until

QUICK_PREFILL = {"ranks": 2, "costs": {"prefill_token": "4us"}}


def overloaded(streams, policy="default", **fleet):
    """Twelve requests a second, of which 16 slots finish about four."""
    arrivals = [one._replace(streams=streams) for one in retime(generate("tenants", 700, 512, 0), 3, 0, 0)]
    return Simulation(FleetSpec.model_validate(QUICK_PREFILL | fleet), load_policy(policy), arrivals, 0)


@pytest.mark.slow
@pytest.mark.parametrize("streams", [True, False], ids=["streams", "whole replies"])
@pytest.mark.parametrize(
    "limit",
    [{"max_running": 8}, {"max_running": 8, "lockstep": True}, {"pin_running": True, "cache_blocks": 80}],
    ids=["slots", "lockstep slots", "memory"],
)
def test_the_excess_waits_in_the_router_and_no_throughput_is_lost(streams, limit):
    simulation = overloaded(streams, **limit)
    simulation.run_until(55)
    in_engine = sum(simulation.replicas[0].load(rank).waiting for rank in range(2))
    assert len(simulation._dispatcher.waiting) > 250
    assert in_engine < (16 if streams else 80)
    ours, unqueued = (run.run().figures(Slo()) for run in (simulation, overloaded(streams, "lmetric", **limit)))
    assert ours["latency_mean_s"] < 1.03 * unqueued["latency_mean_s"]


@pytest.mark.parametrize("streams", [True, False], ids=["streams", "whole replies"])
def test_a_large_batch_that_is_only_slower_is_not_queued(streams):
    assert overloaded(streams).run().figures(Slo())["held_max_s"] < 0.01


def limit_of(bench):
    return bench.dispatcher.learned_limit(bench.fleet.ranks[0], bench.now_s)


def full_rank(slots=4):
    """Each of a line of streams has got its first token just as another ended. Gives those that run, oldest first."""
    bench = Bench({})
    jobs = [bench.send(100) for _ in range(slots + 8)]
    for at, job in enumerate(jobs):
        if at >= slots:
            bench.wait(1)
            bench.finish(jobs[at - slots])
        bench.dispatcher.first_token(job, bench.now_s)
    return bench, jobs[-slots:]


def test_a_free_slot_goes_to_the_higher_priority():
    bench, (oldest, *_) = full_rank()
    assert all(bench.send(100).lease for _ in range(2))  # the engine keeps a short queue of its own
    low, high = bench.send(100), bench.send(100, priority=1)
    assert (low.lease, high.lease) == (None, None)
    bench.finish(oldest)
    assert (low.lease, bool(high.lease)) == (None, True)


def test_a_limit_that_is_no_longer_true_gives_way():
    bench, _ = full_rank()
    jobs = [bench.send(100) for _ in range(50)]
    for job in jobs:
        assert job.lease is not None
        bench.dispatcher.first_token(job, bench.now_s)
        bench._place()
    assert limit_of(bench) == np.inf


def test_a_limit_lapses_when_nothing_bears_it_out():
    bench, _ = full_rank()
    jobs = [bench.send(100, streams=False) for _ in range(20)]
    assert jobs[-1].lease is None
    bench.wait(60)
    assert (limit_of(bench), jobs[-1].lease.placed_s < 30) == (np.inf, True)


def test_others_cannot_take_all_places():
    bench, running_jobs = full_rank()
    for job in running_jobs:
        bench.finish(job)
    bench.fleet.foreign[0, REQUESTS] = 50
    assert [bool(bench.send(100).lease) for _ in range(4)] == [True, True, True, False]


def test_the_queue_does_not_pour_into_a_new_rank():
    bench, _ = full_rank()
    for _ in range(100):
        bench.send(100)
    added = bench.fleet.new_endpoint(bench.fleet.endpoints[0].config.model_copy(update={"name": "b"}))
    added.outage = None
    bench.fleet.set_endpoints([*bench.fleet.endpoints, added])
    bench._place()
    assert len(bench.dispatcher.waiting) > 80


@pytest.mark.parametrize("streams", [True, False], ids=["streams", "whole replies"])
@pytest.mark.parametrize("quiet_s", [0, 600])
def test_a_burst_of_prefill_leaves_no_limit_for_later_chats(streams, quiet_s):
    def requests(count, start_s, per_s, prompt_tokens, output_tokens, streams):
        keys = np.zeros(0, np.uint64)
        return [Arrival(start_s + at / per_s, prompt_tokens, output_tokens, keys, streams) for at in range(count)]

    arrivals = requests(100, 0, 40, 2000, 1, False) + requests(1200, 5 + quiet_s, 12, 600, 250, streams)
    outcome = Simulation(FleetSpec(ranks=2), load_policy("default"), arrivals, 0).run()
    assert outcome.ttft_s[-300:].mean() < 0.5


def test_the_jobs_of_an_earlier_time_slice_are_not_starved():
    bench, _ = full_rank()
    left_over = [bench.send(100) for _ in range(5)][-1]
    bench.fleet.arms["trial"] = Arm(load_policy("round-robin"), None)
    bench.dispatcher._follow_fleet()
    assert left_over.lease is None
    newcomer = bench.send(100, arm="trial")
    assert left_over.lease.place < newcomer.lease.place


def test_a_sidecars_hold_is_not_taken_for_a_wait_for_a_slot():
    for engine, is_limited in (("vllm", True), ("adp-router", False)):
        bench = Bench({"ranks": 2, "lockstep": True, "engine": engine})
        pinned = {"pin": bench.fleet.ranks[0], "strict": True}
        job = bench.decoding(100, **pinned)
        for _ in range(10):
            earlier, job = job, bench.send(100, **pinned)
            bench.wait(1.5)
            bench.finish(earlier)
            bench.dispatcher.first_token(job, bench.now_s)
        assert (limit_of(bench) < np.inf) == is_limited


def test_a_policy_without_a_queue_has_no_limit():
    simulation = overloaded(True, "lmetric", max_running=8)
    assert simulation.run().figures(Slo())["held_max_s"] == 0


def test_a_plateau_that_has_gone_is_in_time_forgotten():
    plateau, times_s = Plateau(), count(step=0.125)
    for place in [*range(1, 41)] * 4:
        plateau.add(place, 1.0, max(place / 8, 1), next(times_s))
    assert 8 <= plateau.limit <= 16
    for _ in range(1000):
        plateau.add(min(plateau.limit, 200), 1.0, 1.0, next(times_s))
    assert plateau.limit >= 200


async def test_a_live_router_sheds_what_its_engine_has_no_slots_for():
    now_s, slots, endings = 0.0, asyncio.Semaphore(2), asyncio.Queue()

    async def reply(writer):
        async with slots:
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: %s\r\n\r\n" % SSE["content-type"].encode())
            writer.write(b'data: {"choices": [{"text": "a"}]}\n\n')
            await endings.get()
            writer.write(b"data: [DONE]\n\n")
            await until(lambda: not writer.transport.get_write_buffer_size())
            writer.close()
            await until(lambda: len(dispatcher.leased) <= 10 - ended)

    async with RawStub(reply) as engine, running(engine.url, clock=lambda: now_s, limits={"queue": 2}) as router:
        dispatcher, ended = router.router.scheduler.pools[0].dispatcher, 0

        def send(start):
            return asyncio.create_task(router.complete(ids(40, start), stream=True))

        def decoding():
            return sum(job.lease.saw_first_token for job in dispatcher.leased)

        calls = [send(start) for start in range(10)]
        await until(lambda: len(engine.requests) == 10 and decoding() == 2)
        for _ in range(7):
            now_s, ended = now_s + 1, ended + 1
            endings.put_nowait(None)
            await until(lambda: len(dispatcher.leased) == 10 - ended and decoding() == 2)  # noqa: B023
        assert (await router.ranks())["a/0"]["learned_limit"] == 4
        extra = [send(start) for start in range(10, 14)]
        (refused,), _ = await asyncio.wait(extra, return_when=asyncio.FIRST_COMPLETED)
        assert refused.result().error_code == "queue_full"
        await until(lambda: len(engine.requests) == 11)
        ended = -10
        for _ in range(6):
            endings.put_nowait(None)
        assert sorted(reply.status for reply in await asyncio.gather(*calls, *extra)) == [200] * 13 + [429]
