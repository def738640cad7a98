"""Each built-in term against its formula."""

from collections import Counter
from random import Random

import numpy as np
import pytest

from adp_policies import Choice, Cost, Filter, Picker
from adp_policies.registry import find_term, term_names
from tests.support.views import make_ranks, make_request

LOAD = {
    "active_tokens": [3000, 1000, 0],
    "queued_prefill_tokens": [500, 0, 5000],
    "context_tokens": [4000, 9000, 7],
    "kv_usage": [0.9, 0.95, 0.0],
}
COSTS = {
    "prefill_seconds": [0.04, 0.008, 0.0],
    "queue_seconds": [0.02, 0.0, 0.2],
    "uncached_tokens": [1000, 200, 0],
    "load_share": [750, 250, 0],
    "active_requests": [2, 5, 1],
    "active_tokens": LOAD["active_tokens"],
    "context_tokens": LOAD["context_tokens"],
    "kv_usage": LOAD["kv_usage"],
    "queued_prefill_tokens": LOAD["queued_prefill_tokens"],
    "resident_tokens": [5000, 10_000, 1007],
    "uncached_share": [1, 0.2, 0],
    "prefill_times_batch": [4500, 1200, 10_000],
}


def make_choice(active=(2, 5, 1), eligible=(True, True, True), length=1000, load=LOAD, request_id=0, **fields):
    ranks = make_ranks(active, **load)
    request = make_request(length, np.minimum([0, 800, 1000], length), id=request_id)
    return Choice(
        request=request,
        ranks=ranks,
        eligible=np.array(eligible),
        held_tokens=request.expected_tokens,
        work_s=request.work_s,
        last_picked=np.array([2.0, 3.0, 1.0]),
        batch_load=ranks.load,
        **{"batch_size": 1, "cursor": 0, "now_s": 0.0, "rng": Random(0)} | fields,
    )


def cost(name, choice, **settings):
    return find_term(name, Cost)(**settings).cost(choice).tolist()


def pick(name, choice, costs, **settings):
    return find_term(name, Picker)(**settings).pick(choice, np.array(costs, float))


@pytest.mark.parametrize(("name", "expected"), COSTS.items())
def test_cost(name, expected):
    assert name in term_names(Cost)
    assert cost(name, make_choice()) == pytest.approx(expected)


def test_seconds_follow_the_prefill_rate():
    assert cost("prefill_seconds", make_choice(), tokens_per_s=100) == [10, 2, 0]
    assert cost("queue_seconds", make_choice(), tokens_per_s=100) == [5, 0, 50]


@pytest.mark.parametrize(
    ("prefilling", "eligible", "shares"),
    [
        ([5, 2, 0], [True, True, True], [1, 0.25, 0]),
        ([3, 7, 4], [True, True, True], [0, 1, 0.25]),
        ([1, 0, 2], [True, True, True], [0, 0, 1]),
        ([2, 9, 4], [True, False, True], [0, 1]),
        ([3, 3, 3], [True, True, True], [0, 0, 0]),
    ],
    ids=["scaled", "from the fewest", "a running prefill does not wait", "among the eligible", "all equal"],
)
def test_queue_share(prefilling, eligible, shares):
    choice = make_choice(eligible=eligible)
    for rank, count in enumerate(prefilling):
        for _ in range(count):
            choice.ranks.latency.start_prefill(rank, 1.0, 100, 0.0)
    assert np.array(cost("queue_share", choice))[eligible].tolist() == shares


def test_load_share_is_of_the_eligible_ranks_and_of_at_least_the_prompt():
    assert cost("load_share", make_choice(eligible=[False, True, True], length=500))[1:] == [500, 0]
    assert cost("load_share", make_choice(length=8000)) == [3000, 1000, 0]
    assert cost("load_share", make_choice(length=0, load={})) == [0, 0, 0]


@pytest.mark.parametrize(
    ("name", "settings", "choice", "allowed"),
    [
        ("kv_headroom", {}, {}, [1, 0, 1]),
        ("kv_headroom", {"max_usage": 0.5}, {}, [0, 0, 1]),
        ("fair_share", {}, {}, [1, 1, 1]),
        ("fair_share", {}, {"active": [2, 0, 0]}, [0, 1, 1]),
        ("fair_share", {}, {"active": [2, 0, 0], "batch_size": 2}, [1, 1, 1]),
        ("fair_share", {"multiplier": 1}, {"active": [9, 8, 0]}, [0, 1, 1]),
        ("fair_share", {}, {"active": [2, 0, 0], "load": {"available": [True, True, False]}}, [1, 1, 1]),
        ("load_bound", {}, {"active": [5, 0, 0]}, [1, 1, 1]),
        ("load_bound", {}, {"active": [6, 0, 0]}, [0, 1, 1]),
        ("load_bound", {}, {"active": [124, 100, 75]}, [1, 1, 1]),
        ("load_bound", {}, {"active": [125, 100, 74]}, [0, 1, 1]),
        ("load_bound", {}, {"active": [100, 100, 0], "eligible": [True, True, False]}, [1, 1, 1]),
        ("load_bound", {"factor": 1, "slack": 1}, {"active": [2, 1, 1]}, [0, 1, 1]),
    ],
)
def test_filter(name, settings, choice, allowed):
    assert find_term(name, Filter)(**settings).allow(make_choice(**choice)).tolist() == allowed


@pytest.mark.parametrize(
    ("ties", "cursor", "costs", "rank"),
    [
        (["rotation"], 0, [2, 1, 2], 1),
        ([], 2, [1, 1, 1], 0),
        (["rotation"], 1, [1, 2, 1], 2),
        (["rotation"], 2, [1, 1, 2], 0),
        (["active_requests"], 0, [1, 1, 1], 2),
        (["active_tokens", "active_requests"], 0, [1, 1, 2], 1),
        (["context_tokens", "active_tokens"], 0, [1, 1, 2], 0),
    ],
)
def test_lowest(ties, cursor, costs, rank):
    assert pick("lowest", make_choice(cursor=cursor), costs, ties=ties) == rank


def test_random_ties_reach_every_tied_rank_and_no_other():
    choice = make_choice()
    assert {pick("lowest", choice, [1, 2, 1], ties=["random"]) for _ in range(50)} == {0, 2}


def test_shuffled_ties_depend_on_the_request_id_alone():
    def picks(seed):
        choices = [make_choice(request_id=number, rng=Random(seed)) for number in range(20)]
        return [pick("lowest", choice, [1, 2, 1], ties=["shuffle"]) for choice in choices]

    assert picks(1) == picks(2)
    assert set(picks(1)) == {0, 2}


def test_softmax_odds_hold_however_large_the_costs():
    choice = make_choice(eligible=[True, True, False])
    picker, costs = find_term("softmax", Picker)(temperature=2), np.array([1e9, 1e9 + 2 * np.log(3), np.inf])
    counts = Counter(picker.pick(choice, costs) for _ in range(2000))
    assert set(counts) == {0, 1}
    assert counts[0] / 2000 == pytest.approx(0.75, abs=0.03)
