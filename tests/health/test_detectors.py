"""Failures and silence, judged against a rank's peers. The time is in the tests' hands."""

from collections import Counter
from random import Random

import pytest

from adp_router.config.sections import HealthConfig
from adp_router.health.outliers import OutlierDetector
from adp_router.health.silence import SilenceDetector
from adp_router.messages.results import Result
from tests.support.dispatching import Bench


class Watched(Bench):
    def __init__(self, *endpoints, policy="default", **health):
        super().__init__(*endpoints, policy=policy)
        self.fleet.clock = lambda: self.now_s
        self.outliers = OutlierDetector(self.fleet, HealthConfig(**health), lambda endpoint: None)
        self.silence = SilenceDetector(self.fleet, self.outliers)

    @property
    def states(self):
        return [rank.health.state for rank in self.fleet.ranks]

    def fail(self, index, result=Result.UNAVAILABLE, *, is_served_elsewhere=True):
        failure = self.outliers.failed(self.fleet.ranks[index], result, is_for_adapter=False)
        if is_served_elsewhere:
            self.outliers.convict([failure], "/", "m")
        return failure

    def serve(self, index):
        self.outliers.served(self.fleet.ranks[index], self.now_s)

    def on(self, index, tokens=100, **fields):
        return self.send(tokens, pin=self.fleet.ranks[index], strict=True, **fields)

    def while_a_peer_answers(self, seconds, **fields):
        """The last rank answers a request in each half second."""
        for _ in range(2 * seconds):
            job = self.on(-1, **fields)
            self.wait(0.5)
            self.silence.answered(job, job.lease, self.now_s)
            self.finish(job)
            self.outliers.tick()
            self.silence.tick(self.dispatcher.leased)


@pytest.mark.parametrize("policy", ["default", "least-load", "dynamo", "lmetric", "trtllm"])
def test_one_failure_raises_a_ranks_cost_at_once_and_for_a_moment(policy):
    def chosen():
        jobs = []
        for _ in range(8):
            jobs.append(bench.send(100))
            bench.finish(jobs[-1])
            bench.wait(0.1)
        return {job.lease.rank.index for job in jobs}

    bench = Watched({}, {}, policy=policy)
    chosen()
    bench.fail(0)
    assert (chosen(), bench.states) == ({1}, ["serving", "serving"])
    bench.wait(1)
    bench.outliers.tick()
    assert bench.fleet.penalty is None


def test_the_raised_cost_takes_none_of_a_ranks_places():
    bench = Watched({}, policy={"max_active": 2})
    for _ in range(4):
        bench.fail(0)
    assert [bench.send(100).lease is not None for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize("max_ejected", [0, 0.3])
def test_the_cap_forces_no_traffic_onto_ranks_that_fail(max_ejected):
    bench = Watched({}, {}, {}, {}, max_ejected=max_ejected)
    for index in [0, 1, 2] * 5:
        bench.fail(index)
    assert bench.states == ["ejected" if max_ejected else "avoided", "avoided", "avoided", "serving"]
    assert {bench.decoding(100).lease.rank.index for _ in range(50)} == {3}
    assert bench.on(1).lease is not None, "an avoided rank still takes what only it can"


def test_an_endpoint_goes_as_a_whole_once_each_of_its_ranks_has_failed():
    bench = Watched({"ranks": 8}, {"ranks": 8})
    for index in range(7):
        bench.fail(index)
    assert set(bench.states) == {"serving"}
    bench.fail(7)
    assert bench.states == ["ejected"] * 8 + ["serving"] * 8


def test_an_endpoint_on_trial_gets_one_request_and_returns_whole_when_that_is_served():
    bench = Watched({"ranks": 4}, {})
    for index in [0, 1, 2, 3, 0]:
        bench.fail(index)
    for _ in range(9):
        bench.decoding(100)
    bench.wait(10)
    bench.outliers.tick()
    (tried,) = (job.lease.rank.index for job in [bench.decoding(100) for _ in range(9)] if job.lease.rank.index < 4)
    bench.serve(tried)
    assert bench.states == ["warming"] * 4 + ["serving"]


@pytest.mark.parametrize(("rates", "ejected"), [((0.6, 0, 0, 0), [0]), ((0.05, 0, 0, 0), []), ((0.5,) * 4, [])])
def test_a_share_of_failures_is_judged_against_that_of_the_peers(rates, ejected):
    bench, rng = Watched({}, {}, {}, {}), Random(1)
    for _ in range(500):
        for index, rate in enumerate(rates):
            bench.fail(index) if rng.random() < rate else bench.serve(index)
    assert [index for index, state in enumerate(bench.states) if state != "serving"] == ejected


def test_failures_with_no_proof_eject_nobody_and_leave_half_of_the_ranks_in_service():
    bench = Watched({"ranks": 4}, {"ranks": 4})
    for index in range(8):
        for _ in range(30):
            bench.outliers.weigh([bench.fail(index, Result.ERROR, is_served_elsewhere=False)], had_no_retry=True)
    assert Counter(bench.states) == {"avoided": 4, "serving": 4}


def test_a_rank_is_avoided_while_its_failures_are_retried_and_cleared_if_they_fail_there_too():
    bench = Watched({}, {}, {})
    failures = [bench.fail(0, Result.ERROR, is_served_elsewhere=False) for _ in range(5)]
    assert bench.states[0] == "avoided"
    for failure in failures:
        bench.outliers.weigh([failure, bench.fail(1, Result.ERROR, is_served_elsewhere=False)], had_no_retry=False)
    assert (bench.states, bench.fleet.penalty) == (["serving"] * 3, None)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("clients_leave", [False, True])
def test_a_rank_that_is_silent_while_its_peer_answers_is_set_aside_until_it_shows_life(streams, clients_leave):
    bench = Watched({}, {})
    for _ in range(2):
        jobs = [bench.on(0, streams=streams) for _ in range(5)]
        assert bench.states[0] == "serving"
        bench.while_a_peer_answers(2, streams=streams)
        for job in jobs if clients_leave else ():
            bench.silence.abandoned(job, job.lease, bench.now_s)
            bench.finish(job)
    bench.while_a_peer_answers(1, streams=streams)
    is_proven = streams or clients_leave
    assert (bench.states[0], bench.fleet.ranks[0].health.reason) == ("ejected" if is_proven else "avoided", "silent")
    bench.silence.heard(bench.fleet.ranks[0], bench.now_s)
    assert bench.states[0] == ("warming" if is_proven else "serving")


def test_one_stream_is_enough_if_it_waits_for_long():
    bench = Watched({}, {})
    job = bench.on(0)
    bench.while_a_peer_answers(14)
    assert not bench.silence.gives_up_on(job, job.lease, bench.now_s)
    bench.while_a_peer_answers(3)
    assert bench.silence.gives_up_on(job, job.lease, bench.now_s)


@pytest.mark.parametrize("prefills_on", [0, 1], ids=["the rank", "its sibling"])
def test_a_long_prefill_is_not_silence(prefills_on):
    bench = Watched({"ranks": 2}, {})
    bench.on(prefills_on, 100_000)
    for _ in range(10):
        bench.on(0)
    bench.while_a_peer_answers(90)
    assert set(bench.states) == {"serving"}


@pytest.mark.parametrize("shown_by", ["max_tokens", "kv_usage"])
def test_long_replies_that_do_not_stream_are_not_silence(shown_by):
    bench = Watched({}, {})
    for _ in range(10):
        bench.on(0, streams=False, max_output_tokens=8000 if shown_by == "max_tokens" else 50)
    for _ in range(60):
        bench.fleet.kv_usage[0] += 0.001 * (shown_by == "kv_usage")
        bench.while_a_peer_answers(1, streams=False, max_output_tokens=50)
        assert set(bench.states) == {"serving"}


def test_ranks_are_not_silent_when_no_peer_answers_either():
    bench = Watched({}, {})
    bench.while_a_peer_answers(1)
    for index in [0, 1] * 10:
        bench.on(index)
    bench.wait(600)
    bench.silence.tick(bench.dispatcher.leased)
    assert set(bench.states) == {"serving"}


def test_clients_that_leave_early_do_not_make_a_rank_silent():
    bench = Watched({}, {})
    for _ in range(20):
        bench.while_a_peer_answers(1)
        job = bench.on(0)
        bench.wait(0.9)
        bench.silence.abandoned(job, job.lease, bench.now_s)
        bench.finish(job)
    assert set(bench.states) == {"serving"}


def test_one_late_request_ends_the_trial_of_a_silent_rank():
    bench = Watched({}, {})
    bench.outliers.set_aside(bench.fleet.ranks[:1], "silent", is_proven=True)
    bench.while_a_peer_answers(10)
    assert bench.states[0] == "trial"
    bench.on(0)
    bench.while_a_peer_answers(2)
    assert bench.states[0] == "ejected"


@pytest.mark.parametrize("kv_usage", [0, 0.5])
def test_replies_that_do_not_stream_are_taken_back_only_when_they_cannot_be_under_way(kv_usage):
    bench = Watched({}, {})
    bench.fleet.kv_usage[0] = kv_usage
    job, *_ = [bench.on(0, streams=False, max_output_tokens=500) for _ in range(5)]
    bench.while_a_peer_answers(9, streams=False, max_output_tokens=500)
    assert bench.states[0] == ("ejected" if kv_usage else "avoided")
    assert [bench.silence.gives_up_on(job, job.lease, now_s) for now_s in (9, 13, 101)] == [False, bool(kv_usage), True]
