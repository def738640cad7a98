"""Turns that wait for the reply before them: the schedule, its figures, and the flags that ask for it."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

from adp_router.cache.keys import NO_KEYS
from adp_router.sim.model import FleetSpec
from adp_router.sim.simulator.inputs import load_policy
from adp_router.sim.simulator.outcomes import Outcomes, Slo
from adp_router.sim.simulator.run import Simulation
from adp_router.sim.simulator.schedule import Schedule
from adp_router.sim.simulator.traffic import Arrival, retime
from adp_router.sim.simulator.workloads import generate
from tests.sim.test_simulator import CLEAN, simulate


def turn(time_s, session, pause_s=0.0):
    return Arrival(time_s, 100, 10, NO_KEYS, session=session, pause_s=pause_s)


TURNS = [turn(0, 7), turn(1, 8), turn(2, 7, 5), turn(3, None, 0.5), turn(4, 7, 1), turn(5, None)]


def play(schedule, reply_s=10):
    """When each of the turns arrives, if every reply takes that long."""
    times_s, answers = {}, []
    while answers or schedule.next_s < math.inf:
        if answers and answers[0][0] <= schedule.next_s:
            now_s, at = answers.pop(0)
            schedule.answered(at, now_s)
        else:
            now_s, at = schedule.next_s, schedule.pop()
            times_s[at] = now_s
            answers.append((now_s + reply_s, at))
    return [times_s[at] for at in range(len(TURNS))]


@pytest.mark.parametrize(
    ("options", "times_s", "full_until_s"),
    [
        ({}, [0, 1, 2, 3, 4, 5], math.inf),
        ({"closed_loop": True}, [0, 1, 15, 3, 26, 5], math.inf),
        ({"users": 1}, [0, 36, 15, 46.5, 26, 56.5], 66.5),
        ({"users": 2}, [0, 0.1, 15, 10.6, 26, 20.6], 30.6),
        ({"users": 9}, [0, 0.1, 15, 0.2, 26, 0.3], 10.1),
    ],
    ids=["open", "closed", "one user", "two users", "more users than sessions"],
)
def test_when_each_turn_arrives(options, times_s, full_until_s):
    schedule = Schedule(TURNS, **options)
    assert play(schedule) == pytest.approx(times_s)
    assert schedule.full_until_s == pytest.approx(full_until_s)


def test_jitter_keeps_a_sessions_turns_in_order_and_the_rate_leaves_its_pauses():
    turns = [turn(at / 100, 0, at) for at in range(20)]
    assert [one.pause_s for one in retime(turns, 2, 3, 0, by_session=True)] == list(range(20))
    assert [one.pause_s for one in retime(turns, 2, 3, 0)] != list(range(20))


def test_the_figures_of_sessions():
    outcome = Outcomes.empty(TURNS[:4], 1)
    outcome.placed_s[:], outcome.finished_s[:] = [0.5, 3, 9, 3.5], [1.5, 6, 10, 4]
    outcome.first_token_s[:] = outcome.finished_s
    figures = outcome.figures(Slo())
    assert figures["session_mean_s"] == pytest.approx((10 + 5 + 1) / 3)
    assert (figures["session_wait_mean_s"], figures["session_wait_max_s"], figures["held_max_s"]) == (1, 2, 7)


def test_throughput_and_attainment_leave_out_the_time_with_users_idle():
    """Ten tokens end every second for 50 s, and late. Then they end every 10 s, and in time."""
    ends_s = np.array([*range(1, 51), *range(60, 560, 10)], float)
    outcome = Outcomes.empty([turn(end_s - (9 if end_s <= 50 else 1), None) for end_s in ends_s], 1)
    outcome.first_token_s[:] = outcome.finished_s[:] = ends_s
    full = replace(outcome, full_until_s=50)
    assert (outcome.attainment(Slo()), full.attainment(Slo())) == (0.5, 0)
    assert outcome.output_tokens_per_s < 2
    assert full.output_tokens_per_s == pytest.approx(10, rel=0.03)
    assert full.output_rates(4).mean() == pytest.approx(full.output_tokens_per_s)


def test_users_obey_littles_law():
    arrivals = generate("tenants", 400, 512, 0, for_users=True)
    outcome = Simulation(FleetSpec(), load_policy("lmetric"), arrivals, 0, users=8).run()
    active = (
        (outcome.arrived_s[:, None] >= outcome.arrived_s) & (outcome.arrived_s[:, None] < outcome.finished_s)
    ).sum(1)
    assert active.max() == 8
    by_law = 8 * outcome.output_tokens.mean() / outcome.latency_s.mean()
    assert outcome.output_tokens_per_s == pytest.approx(by_law, rel=0.1)


@pytest.mark.parametrize("is_named", [True, False])
def test_a_policy_is_told_only_of_the_sessions_that_named_themselves(is_named):
    turns = [turn(at, 0)._replace(names_session=is_named) for at in range(6)]
    outcome = Simulation(FleetSpec(), load_policy("conversation"), turns, 0, closed_loop=True).run()
    assert (len(set(outcome.rank)) == 1) == is_named


@pytest.fixture
def sessions(tmp_path):
    lines = [json.loads(text) | {"session_id": "a", "delay": 60_000} for text in CLEAN.splitlines()]
    (path := tmp_path / "sessions.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return path


@pytest.mark.parametrize("option", ["--closed-loop", "--users=1", "--rate=1"])
def test_a_trace_waits_for_replies_only_when_asked(sessions, option):
    result = simulate("--trace", sessions, "--policy=default", "--policy=lmetric", "--json", option)
    figures, _ = json.loads(result.stdout)["results"]
    is_open = option == "--rate=1"
    expected_s = 9 + 0.036 if is_open else 60 + 2 * figures["latency_mean_s"]
    assert figures["session_mean_s"] == pytest.approx(expected_s, abs=0.001)
    assert figures["output_tokens_per_s"] == pytest.approx(6 / expected_s, rel=0.001)
    assert ("With --closed-loop" in result.stderr) == is_open


@pytest.mark.slow
def test_users_get_enough_requests_for_a_steady_state_unless_told_otherwise():
    options = "--workload=chat", "--users=64", "--policy=round-robin"
    whole, short = simulate(*options, "--json"), simulate(*options, "--requests=400")
    (figures,) = json.loads(whole.stdout)["results"]
    assert (figures["steady"], whole.stderr, figures["requests"] > 1000) == (True, "", True)
    assert "400 requests reach no steady state" in short.stderr
    assert all(heading in short.stdout for heading in ("tokens/s", "Session time", "New session's wait"))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--workload=chat --users=4 --rate=1", "--rate means nothing with --users"),
        ("--workload=chat --users=4 --jitter=3s", "--jitter means nothing with --users"),
        ("--workload=chat --closed-loop", "give --users N"),
        ("--workload=chat --users=0", "--users"),
        ("--workload=agents --users=50 --requests=100", "sessions for 50 users. Raise --requests"),
        ("--trace=plain.jsonl --users=3", "only 2 sessions for 3 users. Use a longer trace"),
        ("--trace=plain.jsonl --closed-loop", "session_id"),
        ("--workload=caht", "did you mean chat?"),
    ],
)
def test_what_means_nothing_is_refused(tmp_path, monkeypatch, options, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plain.jsonl").write_text(CLEAN)
    result = simulate(*options.split())
    assert (result.exit_code, said in result.stderr) == (2, True)
