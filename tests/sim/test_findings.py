"""The winner and how sure that is, capacity in a steady state, and the ranks needed."""

import json
import re
from base64 import b64decode
from types import SimpleNamespace

import numpy as np
import pytest

from adp_router.cache.keys import NO_KEYS
from adp_router.sim.simulator import inputs
from adp_router.sim.simulator.capacity import find_last
from adp_router.sim.simulator.findings import Findings
from adp_router.sim.simulator.outcomes import Outcomes, Slo
from adp_router.sim.simulator.study import Result
from adp_router.sim.simulator.traffic import Arrival
from adp_router.sim.simulator.verdict import LATENCY, THROUGHPUT, judge
from tests.sim.test_simulator import CLEAN, simulate


def result(name, figure, rng, slowness, requests=400):
    """Made-up latencies, or made-up gaps between replies, whose mean is `slowness`."""
    outcome = Outcomes.empty([Arrival(0, 100, 10, NO_KEYS)] * requests, 1)
    times_s = rng.exponential(slowness, requests)
    outcome.finished_s[:] = times_s if figure == LATENCY else times_s.cumsum()
    return Result(name, outcome, outcome.figures(Slo()), {}, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("figure", "ratio"), [(LATENCY, 2 / 3), (THROUGHPUT, 3 / 2)])
def test_the_interval_covers_the_true_ratio_and_rarely_tells_equals_apart(figure, ratio):
    rng = np.random.default_rng(0)
    equal, unequal = (
        [judge([result("slow", figure, rng, slowness), result("fast", figure, rng, 1)], figure) for _ in range(200)]
        for slowness in (1, 1.5)
    )
    assert sum(verdict.is_clear for verdict in equal) <= 18
    assert sum(verdict.is_clear and verdict.best == "fast" for verdict in unequal) >= 185
    assert 180 <= sum(verdict.interval[0] <= ratio <= verdict.interval[1] for verdict in unequal) < 200


def test_one_policy_has_no_verdict_and_a_few_requests_no_interval():
    results = [
        result(name, LATENCY, np.random.default_rng(0), slowness, 199) for name, slowness in (("a", 9), ("b", 1))
    ]
    verdict = judge(results, LATENCY)
    assert (verdict.best, verdict.interval, verdict.is_clear, judge(results[:1], LATENCY)) == ("b", None, False, None)


def test_equal_means_are_a_tie_only_if_the_parts_of_the_runs_agree_too():
    one, other = (result(name, LATENCY, np.random.default_rng(0), 1) for name in "ab")

    def headline():
        return Findings(SimpleNamespace(has_users=False), [one, other]).headline

    assert headline() == "A tie: a has the same mean latency as b, all through the run."
    other.outcome.finished_s[:] = one.outcome.finished_s[::-1]
    assert re.fullmatch(r"Too close to tell: a has 1\.000x .* More requests narrow that\.", headline())


@pytest.mark.parametrize("start", [1, 8, 40])
def test_the_search_in_whole_numbers_finds_every_boundary(start):
    assert [find_last(last.__ge__, start, 40) for last in range(43)] == [*range(41), 40, 40]
    assert 970 <= find_last((1000).__ge__, start, 5000, 1.03) <= 1000


def said(*options):
    return " ".join(simulate(*options).stdout.split())


def test_the_table_opens_with_the_winner_or_says_that_there_is_none(tmp_path):
    options = "--workload=agents", "--requests=300", "--policy=round-robin"
    assert re.match(
        r"lmetric wins, with 0\.\d+x the mean latency of round-robin.*95%", said(*options, "--policy=lmetric")
    )
    (twin := tmp_path / "twin.yaml").write_text("preset: round-robin")
    assert said(*options, "--policy", twin).startswith("A tie: round-robin has the same mean latency as")
    assert said(*options, "--policy", twin, "--requests=50").startswith("Too few requests to tell")


def test_with_users_the_most_tokens_win_and_the_json_keeps_its_order():
    options = "--workload=agents", "--users=8", "--requests=600", "--policy=round-robin", "--policy=lmetric", "--json"
    printed = json.loads(simulate(*options).stdout)
    verdict, (slow, fast) = printed["verdict"], (figures[THROUGHPUT] for figures in printed["results"])
    assert (verdict["figure"], verdict["best"], verdict["runner_up"]) == (THROUGHPUT, "lmetric", "round-robin")
    assert verdict["interval"][0] < verdict["ratio"] == fast / slow < verdict["interval"][1]


@pytest.fixture
def measure(tmp_path):
    (fleet := tmp_path / "fleet.yaml").write_text("{ranks: 2, max_running: 8}")

    def measure(*options):
        run = simulate("--workload=tenants", "--fleet", fleet, "--policy=round-robin", "--json", *options)
        return json.loads(run.stdout)["results"][0] | {"warning": run.stderr}

    return measure


@pytest.mark.slow
def test_capacity_holds_in_a_longer_run_and_a_short_run_is_warned_of(measure, monkeypatch):
    monkeypatch.setattr(inputs, "_REQUESTS", 100)  # so that the search has to lengthen its runs
    steady, short = measure("--capacity"), measure("--capacity", "--requests=100")
    assert (steady["steady"], steady["warning"], short["steady"]) == (True, "", False)
    assert "100 requests reach no steady state, so capacity may be far too high" in short["warning"]
    assert short["capacity"] > 1.2 * steady["capacity"]
    below, above = (measure("--requests=2000", f"--rate={steady['capacity'] * factor}") for factor in (0.88, 1.12))
    assert below["slo_attainment"] > 0.9 > above["slo_attainment"]


@pytest.mark.slow
@pytest.mark.parametrize("load", ["--rate=2", "--users=40"])
def test_the_ranks_needed_meet_the_slo_and_one_fewer_does_not(measure, load):
    options = load, "--requests=400", "--slo-ttft=2s"
    needed = measure("--capacity", *options)["ranks_needed"]
    fewer, enough = (measure(f"--ranks={ranks}", *options)["slo_attainment"] for ranks in (needed - 1, needed))
    assert fewer < 0.9 <= enough


def test_in_lockstep_fewer_ranks_may_meet_the_slo_that_more_miss(measure, tmp_path):
    (fleet := tmp_path / "uneven.yaml").write_text("{ranks: 4, lockstep: true, speeds: [1, 1, 1, 0.1]}")
    figures = measure("--fleet", fleet, "--capacity", "--requests=30")
    assert (figures["slo_attainment"], figures["ranks_needed"]) == (0, 1)


@pytest.mark.slow
def test_with_users_capacity_is_the_most_users_within_the_slo(measure):
    options = "--requests=400", "--slo-ttft=1s"
    figures = measure("--capacity", "--users=4", *options)
    most = figures["capacity"]
    assert figures["capacity_bounds"] == [most, most + 1]
    within, beyond = (measure(f"--users={users}", *options)["slo_attainment"] for users in (most, most + 1))
    assert beyond < 0.9 <= within


@pytest.mark.parametrize(
    ("slo", "cells", "bounds"),
    [("5s", "default 1 over 1,024x", [1024, None]), ("1ms", "over 64 under", [None, 2**-10])],
)
def test_a_capacity_that_is_not_found_says_on_which_side(tmp_path, slo, cells, bounds):
    (trace := tmp_path / "trace.jsonl").write_text(CLEAN)
    options = "--trace", trace, "--policy=default", "--capacity", f"--slo-ttft={slo}"
    (figures,) = json.loads(simulate(*options, "--json").stdout)["results"]
    assert (figures["capacity"], figures["capacity_bounds"]) == (None, bounds)
    assert cells in said(*options)


def test_the_report_opens_with_the_verdict_and_tells_like_named_policies_apart(tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text(CLEAN)
    names = [f"{folder}/the-policy-that-we-run.yaml" for folder in ("old", "new")]
    for name in names:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("preset: lmetric")
    page = tmp_path / "report.html"
    simulate("--trace", trace, "--ranks=64", *(f"--policy={tmp_path / name}" for name in names), "--report", page)
    html = page.read_text()
    assert re.search(rf"<h1>Too few requests to tell: {names[0]} has 1.000x the mean latency of {names[1]}", html)
    assert html.index("no steady state") < html.index("<th>Ranks needed") < html.index("<img")
    plots = [b64decode(image).decode() for image in re.findall(r'base64,([^"]+)"', html)]
    assert [("old/the" in plot, "new/the" in plot) for plot in plots] == [(True, True)] * 4
