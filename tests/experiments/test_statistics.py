"""The report on made-up traffic, whose truth is known."""

import pickle
from collections import Counter
from math import exp
from random import Random

import numpy as np
import pytest

from adp_router.config.schema import PoolConfig
from adp_router.experiments.experiment import Experiment
from adp_router.experiments.intervals import critical_t
from adp_router.experiments.ledger import Observation
from adp_router.experiments.report import report

ENDPOINTS = [{"name": name, "url": "http://127.0.0.1:1"} for name in "ab"]
USUAL = Observation(True, True, 2.0, 1.0, 1000, 500, 11)


class Traffic:
    def __init__(self, share=0.5, ranks=(1, 1), seed=0, **slices):
        keys = {"arms": [{"name": "x", "share": share, "endpoints": ["b"]}]}
        if slices:
            keys = {"arms": [{"name": "x"}], "time_slices": slices}
        self.experiment = Experiment(PoolConfig.model_validate({"endpoints": ENDPOINTS, **keys}), 0)
        self.ranks = dict(zip(("control", "x"), ranks, strict=True))
        self.rng, self.now_s = Random(seed), 0.0

    def run(self, seconds, observe, conversation=None, per_s=4):
        """Each request is filed as it arrives."""
        for _ in range(seconds * per_s):
            self.now_s += 1 / per_s
            number = self.rng.getrandbits(64) if conversation is None else conversation()
            arm = self.experiment.design.arm_for(number, self.now_s)
            self.experiment.begin(self.now_s)
            self.experiment.end(arm, number, self.now_s, observe(arm, number), self.now_s)
        return self

    def report(self):
        return report(self.experiment, self.ranks, self.now_s)

    def figures(self, arm=1):
        return self.report()["arms"][arm]["figures"]

    def verdicts(self):
        return {name: figure["verdict"] for name, figure in self.figures().items()}

    def ever_differs(self, *arguments):
        return any({"better", "worse"} & {*self.run(60, *arguments).verdicts().values()} for _ in range(15))


def waiting(ttft_s):
    return USUAL._replace(ttft_s=ttft_s, duration_s=ttft_s + 1)


def test_one_who_looks_after_every_batch_is_misled_no_more_often_than_the_risk():
    samples, counts = np.random.default_rng(0).normal(size=(4000, 300)), np.arange(1, 301)
    means = samples.cumsum(axis=1) / counts
    variances = ((samples**2).cumsum(axis=1) - counts * means**2)[:, 1:] / counts[:-1]
    t = np.abs(means[:, 1:]) / np.sqrt(variances / counts[1:])
    assert (t > 1.96).any(axis=1).mean() > 0.4
    assert 0.02 < (t > [critical_t(count, count, 0.05) for count in counts[1:]]).any(axis=1).mean() <= 0.05


def test_the_figures_are_what_the_requests_had():
    figures = Traffic(0.2, (4, 1)).run(1200, lambda arm, _: USUAL).figures()
    values = {name: figure["value"] for name, figure in figures.items()}
    assert values.pop("throughput") == pytest.approx(4 * 11, rel=0.1)
    assert values == {"request_speed": 5.5, "ttft_s": 1, "token_s": 0.1, "hit_rate": 0.5, "failure_rate": 0}


def test_it_is_too_early_until_there_is_enough_time_and_enough_conversations():
    def slower(arm, _):
        return waiting(5 if arm == "x" else 1)

    traffic = Traffic()
    assert set(traffic.verdicts().values()) == {"too_early"}
    assert set(traffic.run(90, slower).verdicts().values()) == {"too_early"}
    assert traffic.run(60, slower).verdicts()["ttft_s"] == "worse"
    assert traffic.verdicts()["token_s"] == "too_early"
    assert traffic.run(900, slower).verdicts()["token_s"] == "no_difference"
    few = Traffic()
    assert set(few.run(900, slower, lambda: few.rng.randrange(12)).verdicts().values()) == {"too_early"}


@pytest.mark.slow
def test_long_conversations_that_differ_from_each_other_are_not_taken_for_a_difference():
    def differs(seed):
        traffic = Traffic(seed=seed)
        waits = {traffic.rng.getrandbits(64): traffic.rng.lognormvariate(0, 1) for _ in range(100)}
        names = list(waits)
        return traffic.ever_differs(lambda _, number: waiting(waits[number]), lambda: traffic.rng.choice(names))

    assert sum(map(differs, range(20))) <= 1


def test_queues_that_come_and_go_in_each_arm_are_not_taken_for_a_difference():
    def differs(seed):
        traffic = Traffic(seed=seed)
        queues = {arm: traffic.rng.gauss(0, 0.5) for arm in traffic.ranks}

        def observe(arm, _):  # a queue lasts for about half a minute, which is three periods
            queues[arm] = 0.983 * queues[arm] + traffic.rng.gauss(0, 0.09)
            return waiting(exp(queues[arm]))

        return traffic.ever_differs(observe)

    assert sum(map(differs, range(20))) <= 1


@pytest.mark.slow
def test_an_arm_that_chance_has_dealt_more_users_is_not_taken_for_slower():
    def differs(seed):
        traffic = Traffic(seed=seed)
        users = [traffic.rng.getrandbits(64) for _ in range(80)]
        dealt = Counter(traffic.experiment.design.arm_for(user, 0) for user in users)
        return traffic.ever_differs(lambda arm, _: waiting(dealt[arm] / 40), lambda: traffic.rng.choice(users))

    assert sum(map(differs, range(20))) <= 1


def test_a_small_difference_shows_through_a_swing_of_load_that_both_arms_meet():
    traffic = Traffic()
    traffic.run(1200, lambda arm, _: waiting(1 + traffic.now_s / 600 + 0.3 * (arm == "x")))
    low, high = traffic.figures()["ttft_s"]["difference_interval"]
    assert 0 < low < 0.3 < high


def test_an_arm_that_refuses_its_hard_requests_is_not_called_better():
    def observe(arm, number):
        if number % 5:
            return USUAL
        return Observation(False, True, 0.001) if arm == "x" else waiting(20)

    traffic = Traffic().run(1200, observe)
    assert (traffic.verdicts()["ttft_s"], traffic.verdicts()["failure_rate"]) == ("unfair", "worse")
    assert "better" not in traffic.verdicts().values()
    assert "Arm x fails more" in traffic.report()["notes"][0]


def test_an_arm_with_less_traffic_for_each_rank_is_not_called_better_but_may_be_worse():
    for ttft_s, verdict in ((0.5, "unfair"), (2, "worse")):
        traffic = Traffic(0.2).run(600, lambda arm, _, ttft_s=ttft_s: waiting(ttft_s if arm == "x" else 1))
        assert traffic.verdicts()["ttft_s"] == verdict
        assert "less traffic for each rank" in traffic.report()["notes"][0]


def test_the_start_of_a_slice_is_left_out():
    traffic = Traffic(length="10s", washout="4s")
    traffic.run(600, lambda *_: waiting(50 if traffic.now_s % 10 < 4 else 1))
    assert [traffic.figures(arm)["ttft_s"]["value"] for arm in (0, 1)] == [1, 1]


def test_a_reply_counts_towards_the_throughput_of_the_slices_in_which_it_was_made():
    traffic = Traffic(length="10s", washout="2s")
    experiment, traffic.now_s = traffic.experiment, 40
    first = experiment.design.arm_for(0, 25)
    experiment.begin(35)
    experiment.end(experiment.design.arm_for(0, 35), 0, 35, USUAL._replace(output_tokens=0), 37)
    experiment.begin(25)
    experiment.end(first, 0, 25, USUAL._replace(duration_s=9, output_tokens=80), 34)  # 10 a second from 26 s on
    throughputs = {arm["name"]: arm["figures"]["throughput"]["value"] for arm in traffic.report()["arms"]}
    assert throughputs.pop(first) == 40 / 8
    assert list(throughputs.values()) == [20 / 8]


def test_a_period_waits_for_its_slow_requests_but_not_for_ever():
    traffic = Traffic()
    traffic.experiment.begin(0)
    assert traffic.run(200, lambda *_: USUAL).report()["arms"][0]["requests"] == 0
    assert traffic.run(200, lambda *_: USUAL).report()["arms"][0]["requests"] > 700
    traffic.experiment.end("x", 0, 0, Observation(False, True, 400), 400)
    assert traffic.run(10, lambda *_: USUAL).figures()["failure_rate"]["value"] > 0


def test_memory_does_not_grow_and_nothing_is_lost():
    traffic = Traffic().run(100, lambda *_: USUAL, per_s=1)
    size = len(pickle.dumps(traffic.experiment))
    traffic.run(20_000, lambda *_: USUAL, per_s=1)
    assert len(pickle.dumps(traffic.experiment)) < size + 100
    ledger = traffic.experiment.ledger(traffic.now_s + 10)
    assert ledger.by_batch.sum(axis=1) == pytest.approx(ledger.by_group.sum(axis=1))
    assert sum(arm["requests"] for arm in traffic.report()["arms"]) == 20_100
