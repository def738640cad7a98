"""The peers' presets choose as their own rules do."""

import pytest

from adp_policies.loads import REQUESTS
from tests.support.dispatching import Bench


def warmed(policy, tokens):
    bench = Bench({"ranks": 2}, policy=policy)
    bench.finish(bench.send((1, tokens + 1), pin=bench.fleet.ranks[0]))
    return bench


@pytest.mark.parametrize(
    ("held", "load", "rank"),
    [(320, (9, 0), 0), (288, (9, 0), 1), (960, (64, 0), 0), (960, (65, 0), 1), (960, (300, 200), 0)],
)
def test_threshold_follows_a_long_match_unless_the_ranks_are_far_apart(held, load, rank):
    bench = warmed("threshold", held)
    bench.fleet.foreign[:, REQUESTS] = load
    assert bench.send((1, held), 1000 - held).lease.rank.index == rank


def test_dynamo_counts_shared_blocks_once():
    bench = Bench({"ranks": 2}, policy="dynamo")
    jobs = [bench.decoding((1, 1600), 100, pin=bench.fleet.ranks[0]) for _ in range(3)]
    costs = [rank["costs"] for rank in bench.dispatcher.explain(bench.job((1, 1600), 50), 0.0).describe()["ranks"]]
    assert [(cost["uncached_tokens"], cost["resident_tokens"]) for cost in costs] == [(50, 1950), (1650, 1650)]
    for job in jobs:
        bench.finish(job)
    assert bench.send((1, 1600), 50).lease.verdict.total.tolist() == [1700, 3300]


@pytest.mark.parametrize(("held", "rank"), [(640, 1), (704, 0)])
def test_llm_d_weighs_one_waiting_request_as_two_thirds_of_the_prompt(held, rank):
    bench = warmed("llm-d", held)
    for _ in range(2):
        bench.send(10, pin=bench.fleet.ranks[0])
    assert bench.send((1, held), 1000 - held).lease.rank.index == rank


@pytest.mark.parametrize(("running", "rank"), [(3, 0), (5, 1)])
def test_lmetric_multiplies_the_prefill_by_the_batch(running, rank):
    bench = warmed("lmetric", 800)
    bench.fleet.foreign[0, REQUESTS] = running
    assert bench.send((1, 800), 200).lease.rank.index == rank
