import math
import random

import pytest
from pydantic import ValidationError

from adp_router.sim.model import FLEETS, Evicted, FleetSpec, Job, Load, Replica, Stored
from tests.sim.plain_replica import Request, run_plainly
from tests.support.slow import slow_but


def replica_of(**spec):
    return Replica(FleetSpec.model_validate({"ranks": 1, "block_size": 10, **spec}))


def job_of(name, prompt_tokens, output_tokens=1):
    return Job([hash((name, block)) for block in range(prompt_tokens // 10)], prompt_tokens, output_tokens)


def drain(replica):
    reports = []
    while replica.next_event_time < math.inf:
        reports += replica.advance(replica.next_event_time)
    return reports


def run(replica, *jobs):
    for job in jobs:
        replica.submit(job, 0, replica.now)
    return drain(replica)


def random_case(seed):
    rng = random.Random(seed)
    spec = {
        "ranks": 3,
        "lockstep": rng.random() < 0.6,
        "speeds": rng.choice([[1], [1, 0.7, 1.3]]),
        "block_size": 4,
        "cache_blocks": rng.choice([12, 40, 400]),
        "step_tokens": rng.choice([3, 20, 200]),
        "max_running": rng.choice([None, None, 3]),
        "costs": {
            "decode_context_token": "200us",
            "prefill_token": "1ms",
            "prefill_context_token": "5us",
            "prompt": "2ms",
            "prompt_token": "30us",
        },
        "admission": rng.choice([None, {"request": "9ms", "token": "100us"}]),
        "pin_running": rng.random() < 0.5,
        "align_steps": rng.choice([0, 7]),
        "expert_share": rng.choice([0, 0.6, 1]),
    }
    requests, now = [], 0.0
    for _ in range(30):
        now += rng.choice([0, rng.expovariate(3)])
        prompt, output = rng.randint(1, 60), rng.randint(1, 50)
        path = rng.choices("ab", weights=[5, 1], k=(prompt + rng.choice([0, output])) // 4)
        keys = [int("1" + "".join(path[: at + 1]), 16) for at in range(len(path))]
        requests.append(Request(now, rng.randrange(3), keys, prompt, output))
    return FleetSpec.model_validate(spec), requests


@pytest.mark.parametrize("seed", slow_but(range(20), range(100)))
def test_skipping_and_stepping_agree_with_a_plain_model(seed):
    spec, requests = random_case(seed)
    run_plainly(spec, requests)
    loads = []
    for every_step in (False, True):
        replica = Replica(spec, every_step=every_step)
        jobs = [Job(request.keys, request.prompt, request.output) for request in requests]
        loads.append([])
        for request, job in zip(requests, jobs, strict=True):
            if request.arrival > replica.now:
                replica.advance(request.arrival - 1e-9)
            loads[-1].append((replica.match(0, job.keys, job.prompt_tokens), replica.load(0)))
            replica.submit(job, request.rank, request.arrival)
        drain(replica)
        for request, job in zip(requests, jobs, strict=True):
            expected = request.cached, request.preemptions, request.first_token_at, request.finished_at
            assert (job.cached_tokens, job.preemptions, job.first_token_at, job.finished_at) == pytest.approx(expected)
    assert loads[0] == loads[1]


@pytest.mark.parametrize("seed", range(60))
def test_aborts_leave_nothing_behind_and_the_changes_describe_a_bounded_cache(seed):
    spec, requests = random_case(seed)
    rng, replica = random.Random(seed), Replica(spec)
    jobs, aborted, reports = [], set(), []
    for request in requests:
        jobs.append(Job(request.keys, request.prompt, request.output))
        replica.submit(jobs[-1], request.rank, request.arrival)
        reports += replica.advance(request.arrival)
        if rng.random() < 0.5:
            aborted.add(victim := rng.choice(jobs[-5:]))
            replica.abort(victim)
    reports += drain(replica)
    assert all(job.finished_at or job in aborted for job in jobs)
    assert [replica.load(rank) for rank in range(3)] == [Load(0, 0, 0, 0, 0, 0.0)] * 3

    caches = [set(), set(), set()]
    for report in reports:
        for change in report.changes:
            if isinstance(change, Stored):
                caches[report.rank].update(change.job.keys[change.first : change.end])
            else:
                caches[report.rank].difference_update(change.keys)
        assert len(caches[report.rank]) <= spec.cache_blocks
    for job in jobs:
        assert replica.match(job.rank, job.keys, 1000) == 4 * len(caches[job.rank].intersection(job.keys))


def test_the_reference_fleet_follows_the_step_formula():
    job = Job([], 10_000, 3)
    run(Replica(FLEETS["reference"]), job)
    prefill = 2 * 12e-3 + 8192 * (40e-6 + 1e-9 * 4096) + 1808 * (40e-6 + 1e-9 * (8192 + 904))
    decode = 2 * (12e-3 + 0.1e-3) + 30e-9 * (10_001 + 10_002)
    assert (job.first_token_at, job.finished_at) == pytest.approx((prefill, prefill + decode))


def test_a_long_decode_is_one_event():
    replica, job = replica_of(), job_of(1, 10, 10**9)
    replica.submit(job, 0, 0.0)
    replica.advance(1.0)
    assert replica.generated(job) == 82
    assert [report.finished for report in replica.advance(replica.next_event_time)] == [[job]]


def test_the_last_prompt_token_is_always_computed():
    first, again, longer = job_of(1, 40), job_of(1, 40), job_of(1, 41)
    run(replica_of(), first, again, longer)
    assert [job.cached_tokens for job in (first, again, longer)] == [0, 30, 40]


def test_the_least_recently_used_prefix_erodes_from_its_tail():
    replica, used, unused = replica_of(cache_blocks=6), job_of(1, 31), job_of(2, 31)
    for job in (used, unused, job_of(1, 31)):
        run(replica, job)
    (report,) = run(replica, job_of(3, 21))
    assert report.changes[0] == Evicted([unused.keys[2], unused.keys[1]])
    assert [replica.match(0, job.keys, 30) for job in (used, unused)] == [30, 10]


def test_blocks_are_stored_as_the_prefill_proceeds():
    job = job_of(1, 55)
    reports = run(replica_of(step_tokens=25), job)
    assert [report.changes for report in reports] == [[Stored(job, 0, 2)], [Stored(job, 2, 5)], []]
    assert [report.first_tokens for report in reports] == [[], [], [job]]


def decode_beside_prefills(*arrivals, **spec):
    replica, decoding = replica_of(ranks=3, **spec), job_of(0, 10, 100)
    replica.submit(decoding, 0, 0.0)
    for rank, arrival in enumerate(arrivals):
        replica.submit(job_of(rank + 1, 8000), 2 - rank, arrival)
    drain(replica)
    return decoding.finished_at


def test_in_lockstep_a_prefill_stalls_every_rank_and_two_side_by_side_cost_one():
    alone, one = decode_beside_prefills(), decode_beside_prefills(0.1, lockstep=True)
    assert decode_beside_prefills(0.1) == alone
    assert one == pytest.approx(alone + 0.352, abs=1e-3)
    assert decode_beside_prefills(0.1, 0.1, lockstep=True) == one
    assert decode_beside_prefills(0.1, 0.2, lockstep=True) == pytest.approx(one + 0.352, abs=1e-3)
    assert decode_beside_prefills(0.1, 0.2, lockstep=True, align_steps=20) == pytest.approx(one)


@pytest.mark.parametrize(("keys", "ratio"), [({}, 1), ({"expert_share": 0.62}, 1.45), ({"expert_share": 1}, 2)])
def test_the_experts_share_sets_the_cost_of_a_second_prefill_and_is_nothing_unless_given(keys, ratio):
    def time_of(prefills):
        replica = replica_of(ranks=2, lockstep=True, costs={"step": "1ns", "prefill_context_token": "0ns"}, **keys)
        for rank in range(prefills):
            replica.submit(job_of(rank, 4000), rank, 0.0)
        return drain(replica)[-1].time

    assert time_of(2) == pytest.approx(4000 * 40e-6)
    assert time_of(2) / time_of(1) == pytest.approx(ratio, abs=0.005)


def test_independent_ranks_share_no_experts():
    assert decode_beside_prefills(0.1, expert_share=1) == pytest.approx(decode_beside_prefills())


def test_a_job_waits_for_a_batch_slot():
    replica, jobs = replica_of(max_running=2), [job_of(name, 10, 20 + 100 * name) for name in range(3)]
    for job in jobs:
        replica.submit(job, 0, 0.0)
    replica.advance(0.1)
    assert replica.load(0)[:2] == (2, 1)
    drain(replica)
    assert jobs[1].first_token_at < jobs[0].finished_at < jobs[2].first_token_at < jobs[1].finished_at


def test_admission_is_serial():
    replica, jobs = replica_of(ranks=3, admission={"request": "1s"}), [job_of(1, 10) for _ in range(3)]
    for rank, job in enumerate(jobs):
        replica.submit(job, rank, 0.0)
    drain(replica)
    assert [int(job.first_token_at) for job in jobs] == [1, 2, 3]


def test_out_of_memory_the_newest_job_is_preempted_and_the_next_waits():
    replica = replica_of(cache_blocks=10, pin_running=True)
    older, newer, waiting = job_of(1, 30, 60), job_of(2, 30, 60), job_of(3, 90)
    reports = run(replica, older, newer, waiting)
    assert (older.preemptions, newer.preemptions, replica.preemptions(0)) == (0, 1, 1)
    assert older.finished_at < newer.finished_at < waiting.first_token_at
    assert [job for report in reports for job in report.first_tokens] == [older, newer, waiting]


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ({"rank": 2}, "did you mean ranks"),
        ({"costs": {"step": 12}}, "a number with a unit"),
        ({"ranks": 1, "speeds": [1, 2]}, "more speeds than ranks"),
    ],
)
def test_a_wrong_fleet_gets_advice(spec, advice):
    with pytest.raises(ValidationError, match=advice):
        FleetSpec.model_validate(spec)
