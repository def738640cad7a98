"""Whatever happens to a split pool, no request is left waiting and no charge is left behind."""

from random import Random

import pytest

from adp_policies.kernels import DECODING, HEAD_TOKENS, PREFILLING
from adp_policies.legs import Leg
from adp_router.config.schema import EndpointConfig
from adp_router.dispatch.pairs import decode_leg
from adp_router.fleet.health import Outage
from adp_router.messages.results import Usage
from tests.support.dispatching import Bench
from tests.support.slow import slow_but

ROLES = ("prefill", "decode", "prefill", "decode", "both")
POLICIES = (
    *("default", "throughput", "dynamo", "trtllm", "conversation"),
    {"preset": "default", "max_active": 2},
    {"preset": "throughput", "max_active": 3, "decode": {"preset": "conversation", "max_active": 2}},
    {"preset": "trtllm", "warm_up": True, "max_active": 1},
)
KINDS = (*[{"may_pair": True}] * 5, {"unpaired": "unsplittable"}, {"route": "/v1/embeddings"}, {"is_forwarded": True})


class Walk:
    def __init__(self, seed):
        self.rng = rng = Random(seed)
        arms = rng.choice(([], [{"name": "x", "share": 0.5, "endpoints": ["a", "b"], "policy": rng.choice(POLICIES)}]))
        transfer = {"protocol": rng.choice(("nixl", "nixl", "sglang")), "conditional": rng.random() < 0.5}
        endpoints = [self.endpoint() for _ in range(rng.choice((3, 4, 9)))]
        self.bench = Bench(*endpoints, policy=rng.choice(POLICIES), transfer=transfer, max_probes=7, arms=arms)
        self.fleet, self.dispatcher, self.jobs = self.bench.fleet, self.bench.dispatcher, []
        self.dispatcher._forecast._waited_share.value = seed % 2  # backlogs have proven real

    def endpoint(self):
        rng = self.rng
        keys = {"role": rng.choice(ROLES), "ranks": rng.randint(1, 3), "lockstep": rng.random() < 0.5}
        return keys | {"engine": "openai", "cache": rng.choice(({}, {"capacity_tokens": 60_000}))}

    def arrive(self):
        rng = self.rng
        fields = rng.choice(KINDS) | {"priority": rng.randrange(2), "tenant": rng.choice("ab"), "arm": rng.choice("xy")}
        if rng.random() < 0.15:
            fields |= {"pin": rng.choice(self.fleet.ranks), "strict": rng.random() < 0.5}
        job = self.bench.job((rng.randrange(3), 2000), rng.choice((0, 20_000)), streams=rng.random() < 0.7, **fields)
        if self.dispatcher.can_serve(job):
            self.jobs.append(job)
            if not self.dispatcher.place_at_once(job, self.bench.now_s):
                self.dispatcher.enqueue(job)

    def advance(self):
        if not (leased := [job for job in self.jobs if job.lease]):
            return
        job, now_s = self.rng.choice(leased), self.bench.now_s
        if job.leg is Leg.PREFILL:
            self.dispatcher.prefilled(job, None, now_s)
            if self.dispatcher.place_decode(job, decode := decode_leg(job, streams=self.rng.random() < 0.7), now_s):
                self.jobs.append(decode)
        elif job.streams:
            self.dispatcher.first_token(job, now_s)
        self.end(job, Usage(job.prompt.length, 0, 50))

    def leave(self):
        if self.jobs:
            self.end(self.rng.choice(self.jobs))

    def change_fleet(self):
        rng, fleet = self.rng, self.fleet
        endpoint, change = rng.choice(fleet.endpoints), rng.randrange(4)
        if change == 0:
            endpoint.outage = None if endpoint.outage else Outage.UNREACHABLE
        elif change == 1:
            endpoint.config = endpoint.config.model_copy(update={"role": rng.choice(ROLES)})
        elif change == 2:
            new = fleet.new_endpoint(EndpointConfig(url=f"http://new:{fleet.layout}", **self.endpoint()))
            new.outage = None
            fleet.set_endpoints([new if one is endpoint else one for one in fleet.endpoints])
        fleet.refresh()
        fleet.kv_usage[:] = [rng.choice((0, 0.5, 1)) for _ in fleet.ranks]

    def end(self, job, usage=None):
        self.jobs.remove(job)
        self.dispatcher.release(job, usage, self.bench.now_s)

    def place(self, after_s):
        self.bench.now_s += after_s
        for job in [job for job in self.jobs if job.lease is None and not self.dispatcher.can_serve(job)]:
            self.end(job)
        for _ in range(600):
            if admitted := self.dispatcher.admit(self.bench.now_s):
                self.dispatcher.bind(admitted, self.bench.now_s)
            if self.dispatcher.due_s > self.bench.now_s:
                return
        pytest.fail("the queue never comes to rest")


@pytest.mark.parametrize("seed", slow_but(range(8), range(40)))
def test_every_request_ends_and_leaves_nothing(seed):
    walk = Walk(seed)
    for step in walk.rng.choices((walk.arrive, walk.advance, walk.leave, walk.change_fleet), (45, 40, 3, 12), k=200):
        step()
        walk.place(walk.rng.choice((0, 0.001, 0.05, 1)))
        assert (walk.fleet.own >= 0).all()
        assert not any(job.fallback for job in walk.jobs)
    for _ in range(2000):
        if walk.jobs:
            walk.advance()
            walk.place(1)
    queue = walk.dispatcher.waiting.pairs
    assert (walk.jobs, queue._owed, queue._deferred, queue._on_trial) == ([], {}, {}, set())
    assert not walk.fleet.own.any()
    assert not walk.dispatcher.latency.table[[DECODING, PREFILLING, HEAD_TOKENS]].any()
