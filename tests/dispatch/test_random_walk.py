"""Whatever happens in whatever order, every job leaves in time and nothing of it stays behind."""

from math import inf
from random import Random

import pytest

from adp_policies.loads import REQUESTS
from adp_router.config.arms import CONTROL
from adp_router.dispatch.eligibility import arm_of
from adp_router.fleet.health import Outage
from adp_router.fleet.ranks import GONE
from adp_router.messages.results import Usage
from tests.dispatch.test_arms import ON_B, reload
from tests.support.dispatching import Bench

MAX_WAIT_S = 20.0
ENDPOINTS = [{"ranks": 2, "lockstep": True}, {"ranks": 2}]
SEATED = {"preset": "throughput", "working_set": {"max_wait": f"{MAX_WAIT_S}s"}}
POLICIES = ["default", SEATED, SEATED, SEATED | {"max_active": 2}, {"preset": "least-load", "max_active": 1}]


class Walk(Bench):
    def __init__(self, seed):
        super().__init__(*ENDPOINTS, seed=seed)
        self.fleet.clock = lambda: self.now_s
        self.rng, self.open, self.parked_s, self.histories = Random(seed), [], {}, {}
        for _ in range(16):
            self.dispatcher._forecast._waited_share.add(seed % 2)  # so that backlogs count
        self.reload()

    def arrive(self):
        rng, ranks = self.rng, self.fleet.ranks
        session = rng.randrange(12)
        self.histories[session] = length = self.histories.get(session, 8000) + 200
        special = rng.choice(
            [{}] * 8
            + [{"retry": "error"}, {"ranks": frozenset(rng.sample(ranks, 1))}]
            + [{"pin": rng.choice(ranks), "strict": True, "front": front} for front in (None, "front")]
        )
        job = self.job(
            rng.choice([(session, length), length, 300]),
            conversation=rng.choice([session, None]),
            arm=rng.choice([CONTROL, "trial"]),
            streams=rng.random() < 0.7,
            priority=rng.randrange(2),
            tenant=rng.randrange(3),
            **special,
        )
        self.open.append(job)
        if self.dispatcher.can_serve(job) and not self.dispatcher.place_at_once(job, self.now_s):
            self.dispatcher.enqueue(job)

    def prefill(self):
        for job in self._one_of([job for job in self.open if job.lease]):
            self.dispatcher.first_token(job, self.now_s)

    def serve(self):
        for job in self._one_of([job for job in self.open if job.lease]):
            self._end(job, Usage(job.prompt.length, self.rng.choice([0, job.lease.expected_tokens]), 50))

    def cancel(self):
        for job in self._one_of(self.open):
            self._end(job, None)

    def pause(self):
        self.wait(self.rng.choice([0.01, 0.1, 0.5, 5]))

    def reload(self):
        policy, arm = self.rng.choice(POLICIES), {"name": "trial", "policy": self.rng.choice(POLICIES)}
        arms = [{}, {"arms": [arm], "time_slices": {"length": "1m"}}, {"arms": [arm | ON_B]}]
        reload(self, policy=policy, **self.rng.choice(arms))
        for working_set in self.dispatcher.waiting.working_sets.values():
            working_set.budget_tokens, working_set._excess = 10_000, 1.0

    def resize(self):
        self.fleet.resize(self.rng.choice(self.fleet.endpoints), self.rng.randint(1, 3), self.rng.randint(0, 3))

    def surge(self):
        """Others' requests decode and ours come fast, so that waves pay."""
        self.fleet.foreign[:, REQUESTS] = 200
        for _ in range(4):
            self.step(self.arrive)
        self.fleet.foreign[:, REQUESTS] = 0

    def fail_or_recover(self):
        for endpoint in self.fleet.endpoints:
            endpoint.outage = Outage.UNREACHABLE if self.rng.random() < 0.2 else None
        self.fleet.refresh_health()

    def step(self, move):
        move()
        for job in [job for job in self.open if not (job.lease or self.dispatcher.can_serve(job))]:
            self._end(job, None)
        self._place()
        self._check()

    def _one_of(self, jobs):
        return self.rng.sample(jobs, min(len(jobs), 1))

    def _end(self, job, usage):
        self.open.remove(job)
        self.dispatcher.release(job, usage, self.now_s)

    def _check(self):
        waiting, leased = self.dispatcher.waiting, self.dispatcher.leased
        assert len(waiting) + len(leased) == len(self.open)
        assert set(waiting) | leased == set(self.open)
        assert self.fleet.own[:, REQUESTS].sum() == sum(job.lease.rank.index != GONE for job in leased)
        assert all(self.now_s <= job.arrived_s + arm_of(self.fleet, job).policy.max_hold for job in waiting.holds)
        for working_set in waiting.working_sets.values():
            assert working_set.seated_tokens == sum(working_set._seats.values())
            for job in working_set.waiting:
                assert self.now_s < self.parked_s.setdefault(job, self.now_s) + MAX_WAIT_S
                assert working_set._session_of[job] not in working_set._seats


@pytest.mark.parametrize("seed", range(6))
def test_every_job_leaves_and_nothing_stays_behind(seed):
    walk = Walk(seed)
    moves = {walk.arrive: 30, walk.prefill: 15, walk.serve: 18, walk.cancel: 4, walk.pause: 20}
    moves |= {walk.surge: 2, walk.reload: 2, walk.resize: 1, walk.fail_or_recover: 1}
    for move in walk.rng.choices(list(moves), list(moves.values()), k=300):
        walk.step(move)
    while walk.open:
        assert walk.dispatcher.leased, "jobs wait while every rank is idle"
        walk.step(walk.serve)
    walk.wait(10_000)

    dispatcher, waiting = walk.dispatcher, walk.dispatcher.waiting
    assert dispatcher.due_s == inf
    assert not any([waiting.holds, waiting._unqueued, *waiting._queues.values(), dispatcher._leases.load_of_front])
    assert not walk.fleet.own.any()
    assert not dispatcher.latency.prefilling_requests.any()
    assert not any(batch.unstarted for batch in dispatcher._forecast.slots._batches.values())
    assert not dispatcher._forecast._overlap._waves
    for one in waiting.working_sets.values():
        one.due(walk.now_s)
        assert not any([one.seated_tokens, one._seats, one._silent, one._session_of, one._since_s, one._turns_of])
