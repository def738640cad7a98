"""The default policy's choices, and what it says of them."""

import json
from collections import Counter

import pytest

from adp_policies.loads import QUEUED, REQUESTS
from adp_policies.spec import PolicySpec
from adp_router.fleet.health import Outage
from adp_router.messages.results import Usage
from tests.support.dispatching import Bench

SYSTEM = (1, 2000)


def test_a_popular_prefix_spreads_to_every_rank():
    bench = Bench({"ranks": 4})
    bench.decoding(SYSTEM, 200)
    shares = Counter(bench.decoding(SYSTEM, 200).lease.rank for _ in range(200))
    assert len(shares) == 4
    assert max(shares.values()) <= 1.5 * 50


def test_a_conversation_stays_on_a_rank_that_a_popular_prefix_would_leave():
    bench = Bench({"ranks": 2})
    turns = [SYSTEM]
    home = bench.decoding(*turns).lease.rank
    for turn in range(5):
        turns.append((2 + turn, 100))
        assert bench.decoding(*turns).lease.rank is home
    other = Bench({"ranks": 2})
    assert len({other.decoding(SYSTEM, 100).lease.rank for _ in range(6)}) == 2


def test_a_burst_with_one_cold_prefix_prefills_it_once():
    bench = Bench({"ranks": 4})
    assert len({bench.send((1, 8000), 50).lease.rank for _ in range(8)}) == 1


def test_a_burst_of_agents_with_tasks_of_their_own_does_not_queue_on_one_rank():
    bench = Bench({"ranks": 8})
    shares = Counter(bench.send((1, 12_000), 2000).lease.rank for _ in range(8))
    assert max(shares.values()) <= 4


def test_a_rank_short_of_memory_is_passed_over():
    bench = Bench({"ranks": 2})
    bench.finish(first := bench.send(SYSTEM))
    bench.fleet.kv_usage[first.lease.rank.index] = 0.98
    assert bench.send(SYSTEM, 100).lease.rank is not first.lease.rank


def test_routers_break_ties_in_orders_of_their_own_and_each_takes_every_rank_in_turn():
    orders = set()
    for seed in range(4):
        bench = Bench({"ranks": 8}, seed=seed)
        order = []
        for _ in range(8):
            job = bench.send(100)
            bench.dispatcher.release(job, None, 0.0)
            order.append(job.lease.rank.index)
        assert sorted(order) == list(range(8))
        orders.add(tuple(order))
    assert len(orders) == 4


def test_a_request_that_does_not_stream_stops_counting_as_queued_prefill():
    bench = Bench({"ranks": 1})
    silent, streamed = bench.send((1, 10_000), streams=False), bench.send(300)
    assert bench.fleet.own[0, QUEUED] == 10_300
    bench.wait(5)
    assert bench.fleet.own[0, [REQUESTS, QUEUED]].tolist() == [2, 300]
    assert bench.send((1, 10_000), 10).lease.expected_tokens > 9900
    bench.finish(silent)
    bench.finish(streamed)
    assert bench.fleet.own[0, REQUESTS] == 1


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("token_s", [4e-6, 5e-3])
def test_the_speed_of_prefill_is_learned_however_wrong_the_prior(token_s, streams):
    bench = Bench({"ranks": 2})
    for number in range(60):
        job = bench.send(length := 2000 + 3000 * (number % 7), streams=streams)
        bench.wait(length * token_s)
        if streams:
            bench.dispatcher.first_token(job, bench.now_s)
        bench.finish(job, Usage(length, 0, 1))
    assert bench.send(10_000).lease.work_s == pytest.approx(10_000 * token_s, rel=0.3)


def test_a_model_with_costly_attention_makes_no_rank_look_slow():
    bench, lengths = Bench({"ranks": 2}), (1000, 60_000, 3000, 8000, 100_000)

    def seconds(length):
        return length * (60e-6 + 13e-9 * length / 2)

    for length in lengths * 60:
        job = bench.send(length)
        bench.wait(seconds(length))
        bench.dispatcher.first_token(job, bench.now_s)
        bench.finish(job, Usage(length, 0, 1))
    for length in lengths:
        assert bench.dispatcher.explain(bench.job(length), bench.now_s).request.work_s == pytest.approx(
            seconds(length), rel=0.1
        )


def test_an_explanation_adds_up_and_changes_nothing():
    bench, twin = (Bench({"ranks": 3}, {"ranks": 1}) for _ in range(2))
    for one in (bench, twin):
        one.fleet.endpoints[1].outage = Outage.UNREACHABLE
        one.fleet.refresh()
        home = one.decoding(SYSTEM).lease.rank
    said = bench.dispatcher.explain(bench.job(SYSTEM, (2, 100)), 0.0).describe()
    assert json.loads(json.dumps(said, allow_nan=False)) == said
    assert (said["chosen"], said["decided_by"]) == (home.id, "cost")
    assert said["runner_up"] not in (None, home.id, "b/0")
    assert [rank["excluded"] for rank in said["ranks"]] == [None, None, None, "down"]
    for rank in said["ranks"][:3]:
        assert sum(rank["costs"].values()) == pytest.approx(rank["total"])
    placed = [[one.send(*parts).lease.verdict for parts in ([SYSTEM, (2, 100)], [(3, 50)])] for one in (bench, twin)]
    assert placed[0][0].describe() == said
    assert [verdict.describe() for verdict in placed[0]] == [verdict.describe() for verdict in placed[1]]


def test_each_verdict_of_a_batch_shows_the_load_that_it_saw():
    bench = Bench({"ranks": 2}, policy={"preset": "least-load", "max_active": 1})
    jobs = [bench.job(100), bench.job(100)]
    for job in jobs:
        bench.dispatcher.enqueue(job)
    bench.dispatcher.bind(jobs, 0.0)
    first, second = (job.lease.verdict.describe()["ranks"] for job in jobs)
    assert [(rank["active_requests"], rank["costs"]["active_requests"]) for rank in first] == [(0, 0), (0, 0)]
    assert [(rank["active_requests"], rank["excluded"]) for rank in second] == [(1, "max_active"), (0, None)]


def test_leases_and_speeds_outlast_a_new_policy_and_new_ranks():
    bench = Bench({"ranks": 2})
    job = bench.send(1000)
    bench.wait(3)
    bench.dispatcher.first_token(job, 3.0)
    bench.finish(job)
    constants, running = bench.dispatcher.latency.constants.tolist(), bench.send(1000, streams=False)
    bench.fleet.config = bench.fleet.config.model_copy(update={"policy": PolicySpec(preset="dynamo")})
    bench.fleet.resize(bench.fleet.endpoints[0], 3)
    assert bench.dispatcher.latency.constants.tolist() == constants
    assert "resident_tokens" in bench.dispatcher.explain(bench.job(10), 3.0).describe()["ranks"][2]["costs"]
    bench.finish(running)
    assert not bench.fleet.own.any()
    assert not bench.dispatcher.latency.prefilling_requests.any()
