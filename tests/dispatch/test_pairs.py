"""The choice of ranks in a split pool, and the order of its queue."""

import pytest

from adp_policies.legs import Leg
from adp_router.dispatch.pairs import decode_leg
from adp_router.fleet.health import Outage
from adp_router.messages.results import Usage
from tests.support.dispatching import Bench

PREFILL = {"role": "prefill", "ranks": 2, "lockstep": True}
DECODE = {"role": "decode", "ranks": 2, "lockstep": True}


class SplitBench(Bench):
    def __init__(self, *endpoints, conditional=False, policy="default", protocol="nixl", **pool):
        transfer = {"conditional": conditional, "protocol": protocol}
        super().__init__(*({"engine": "openai", **one} for one in endpoints), policy=policy, transfer=transfer, **pool)

    def job(self, *parts, **fields):
        return super().job(*parts, **{"may_pair": "pin" not in fields, **fields})

    def hand_over(self, prefill):
        decode = decode_leg(prefill, streams=True)
        self.dispatcher.prefilled(prefill, None, self.now_s)
        assert self.dispatcher.place_decode(prefill, decode, self.now_s)
        self.finish(prefill)
        self.dispatcher.first_token(decode, self.now_s)
        return decode

    def paired(self, *parts, **fields):
        return self.hand_over(self.send(*parts, **fields))

    def load(self, rank, *parts):
        """A stream on a decode rank."""
        return self.decoding(*parts, pin=self.fleet.ranks[self.fleet.ids.index(rank)], strict=True, max_hold_s=0)

    def learn_that_backlogs_are_real(self):
        for _ in range(12):
            jobs = [self.send(20_000) for _ in range(2 * int(self.fleet.split.prefills.sum()))]
            for job in jobs:
                self.wait(job.lease.work_s)
                self.finish(self.hand_over(job))


def rank_of(job):
    return job.lease and job.lease.rank.id


def test_each_leg_is_charged_only_while_it_runs():
    bench = SplitBench(PREFILL, DECODE)
    prefill = bench.send(4000)
    assert (prefill.leg, bench.fleet.own[:2, 0].sum(), bench.fleet.own[2:].sum()) == (Leg.PREFILL, 1, 0)
    decode = bench.hand_over(prefill)
    assert (decode.leg, bench.fleet.own[:2].sum(), bench.fleet.own[2:, 0].sum()) == (Leg.DECODE, 0, 1)
    bench.finish(decode)
    assert not bench.fleet.own.any()


def test_a_later_turn_returns_to_its_prefill_rank_unless_a_giant_has_taken_it():
    bench = SplitBench(PREFILL, DECODE)
    first = bench.send((1, 4000))
    bench.finish(bench.hand_over(first))
    second = bench.send((1, 4000), 500)
    assert rank_of(second) == rank_of(first)
    bench.finish(bench.hand_over(second))
    bench.send(200_000, pin=first.lease.rank, strict=True, may_pair=True)
    assert rank_of(bench.send((1, 4000), 600)) != rank_of(first)


def test_a_prefill_rank_that_is_long_overdue_does_not_look_idle():
    bench = SplitBench(PREFILL, DECODE)
    stuck = bench.send((1, 4000))
    bench.wait(60)
    assert rank_of(bench.send((1, 4000), 100)) != rank_of(stuck)


def test_a_short_prompt_avoids_the_replica_whose_steps_a_long_context_draws_out():
    bench = SplitBench(PREFILL, PREFILL, DECODE)
    bench.send(300_000, pin=bench.fleet.ranks[0], strict=True, may_pair=True)
    assert {rank_of(bench.send(1000))[0] for _ in range(4)} == {"b"}


def test_decode_ranks_are_levelled_by_tokens_and_by_requests():
    bench = SplitBench(PREFILL, DECODE)
    bench.load("b/0", 100_000)
    for _ in range(4):
        bench.load("b/1", 1000)
    assert rank_of(bench.paired(1000)) == "b/1"
    for _ in range(40):
        bench.load("b/1", 100)
    assert rank_of(bench.paired(1000)) == "b/0"


def test_what_a_decode_rank_has_generated_counts_as_its_context():
    bench = SplitBench(PREFILL, DECODE)
    bench.load("b/0", 1000)
    bench.wait(200)
    bench.load("b/1", 5000)
    assert rank_of(bench.paired(1000)) == "b/1"


def test_a_prompt_goes_to_the_decode_rank_whose_memory_has_room_for_it():
    small, large = ({"role": "decode", "cache": {"capacity_tokens": size}} for size in (50_000, 10**6))
    bench = SplitBench(PREFILL, small, large)
    bench.load("c/0", 30_000)
    assert [rank_of(bench.paired(length)) for length in (60_000, 1000)] == ["c/0", "b/0"]


def test_the_prefill_leg_is_skipped_by_the_price_of_the_stall_and_not_by_a_length():
    bench = SplitBench(PREFILL, DECODE, conditional=True)
    assert bench.send(30_000).leg is Leg.PREFILL
    warm = bench.load("b/1", (1, 20_000))
    turn = bench.send((1, 20_000), 600)
    assert (turn.leg, turn.unpaired, rank_of(turn)) == (Leg.WHOLE, "cheaper", rank_of(warm))

    legs = []
    for streams in (0, 200):
        bench = SplitBench(PREFILL, DECODE, conditional=True)
        for at in range(streams):
            bench.load(f"b/{at % 2}", 100)
        legs.append(bench.send(300).leg)
    assert legs == [Leg.WHOLE, Leg.PREFILL]


@pytest.mark.parametrize("settings", [{"conditional": False}, {"conditional": True, "protocol": "sglang"}])
def test_no_leg_is_skipped_where_that_is_forbidden_or_impossible(settings):
    assert SplitBench(PREFILL, DECODE, **settings).send(3).leg is Leg.PREFILL


def test_a_request_waits_before_its_prefill_for_a_decode_slot():
    bench = SplitBench(PREFILL, DECODE, policy={"preset": "default", "decode": {"preset": "default", "max_active": 1}})
    first, second, third = (bench.send(1000) for _ in range(3))
    assert [job.lease is not None for job in (first, second, third)] == [True, True, False]
    decodes = [bench.hand_over(job) for job in (first, second)]
    assert ({*map(rank_of, decodes)}, third.lease) == ({"b/0", "b/1"}, None)
    bench.finish(decodes[0])
    assert rank_of(bench.hand_over(third)) == rank_of(decodes[0])


@pytest.mark.parametrize("cache", [{}, {"capacity_tokens": 100_000}])
def test_a_request_waits_before_its_prefill_for_decode_memory(cache):
    bench = SplitBench(PREFILL, DECODE | {"cache": cache})
    running = bench.paired(1000)
    bench.fleet.kv_usage[2:] = 0.99
    job = bench.send(1000)
    assert job.lease is None
    bench.finish(running)  # others' requests fill the memory, but must not shut this router out
    assert job.leg is Leg.PREFILL
    assert job.lease is not None


def test_behind_a_backlog_short_prompts_go_first_but_a_long_one_is_not_passed_for_ever():
    bench = SplitBench({"role": "prefill"}, DECODE)
    bench.learn_that_backlogs_are_real()
    running, long = bench.send(60_000), bench.send(30_000)
    short = bench.send(14_000)
    assert (running.lease is not None, long.lease, short.lease) == (True, None, None)
    bench.hand_over(running)
    assert (long.lease, short.lease is not None) == (None, True)
    for _ in range(100):
        following = bench.send(14_000)
        bench.now_s += 0.5
        bench.hand_over(short)
        if long.lease is not None:
            break
        short = following
    assert long.lease is not None


def test_a_rank_is_given_its_next_prefill_before_the_present_one_ends():
    bench = SplitBench({"role": "prefill"}, DECODE)
    bench.learn_that_backlogs_are_real()
    running, following = bench.send(60_000), bench.send(30_000)
    bench.wait(running.lease.work_s / 2)
    assert following.lease is None
    bench.wait(running.lease.work_s / 2)
    assert following.lease is not None


def test_a_turn_that_needs_no_prefill_rank_passes_the_queue():
    bench = SplitBench({"role": "prefill"}, DECODE, conditional=True)
    bench.fleet.split = bench.fleet.split._replace(
        config=bench.fleet.split.config.model_copy(update={"conditional": False})
    )
    bench.learn_that_backlogs_are_real()
    bench.fleet.refresh()
    bench.load("b/0", (1, 20_000))
    for at in range(100):
        bench.load(f"b/{at % 2}", 100)
    bench.send(60_000)
    waiting, turn = bench.send(60_000), bench.send((1, 20_000), 100)
    assert (waiting.lease, turn.unpaired, rank_of(turn)) == (None, "cheaper", "b/0")


def test_decode_legs_follow_the_policys_own_rule_for_them():
    bench = SplitBench(PREFILL, DECODE, policy={"preset": "default", "decode": "round-robin"})
    bench.load("b/0", 500_000)
    assert sorted(rank_of(bench.paired(100)) for _ in range(4)) == ["b/0", "b/0", "b/1", "b/1"]


def test_one_token_replies_of_prefill_legs_are_not_learned_as_the_length_of_a_reply():
    bench = SplitBench(PREFILL, DECODE)
    usual = bench.dispatcher.latency.constants[-1]
    for _ in range(20):
        bench.finish(bench.send(1000), Usage(1000, 0, 1))
    assert bench.dispatcher.latency.constants[-1] == usual


def test_a_session_keeps_its_seat_from_its_prefill_to_its_last_token():
    bench = SplitBench(PREFILL, DECODE, policy="throughput")
    [working_set] = bench.dispatcher.waiting.working_sets.values()
    decode = bench.paired(5000, conversation=1)
    bench.wait(60)
    bench.send(100)
    assert (decode in working_set, working_set.seated_tokens) == (True, 5100)


def test_an_engine_that_tells_of_no_connector_takes_only_whole_requests():
    bench = SplitBench(PREFILL, {}, {})
    bench.fleet.endpoints[1].server.role = "both"
    bench.fleet.refresh()
    assert {rank_of(bench.paired(100)) for _ in range(4)} == {"c/0"}


def active(bench):
    return bench.fleet.own[:, 0].tolist()


@pytest.mark.parametrize(
    "policy",
    [
        {"preset": "dynamo", "max_active": 2},
        {"preset": "default", "max_active": 2, "decode": "least-load"},
        {"preset": "default", "decode": {"max_active": 2}},
        {"preset": "default", "decode": {"preset": "llm-d", "max_active": 2}},
        {"preset": "throughput", "decode": {"max_active": 2}},
    ],
)
@pytest.mark.parametrize("way", ["paired", "cheaper", "no_prefill"])
def test_max_active_holds_on_decode_ranks_however_requests_come_to_them(policy, way):
    bench = SplitBench(PREFILL, DECODE, policy=policy, conditional=way == "cheaper")
    if way == "no_prefill":
        bench.fleet.endpoints[0].outage = Outage.UNREACHABLE
        bench.fleet.refresh()
    jobs = [bench.job(5) for _ in range(12)]
    for job in jobs:
        bench.dispatcher.enqueue(job)
    bench.wait(0)
    bench.finish(bench.send(5))  # so that all are placed in one batch
    for job in jobs:
        if job.lease is not None and job.leg is Leg.PREFILL:
            bench.hand_over(job)
    assert active(bench) == [0, 0, 2, 2]


def test_a_decode_section_with_no_preset_keeps_the_policys_costs():
    bench = SplitBench(PREFILL, DECODE, policy={"preset": "default", "decode": {"max_active": 32}})
    bench.load("b/0", 500_000)
    assert {rank_of(bench.paired(100)) for _ in range(4)} == {"b/1"}


def test_each_role_has_its_own_cap_and_embeddings_need_no_decode_rank():
    bench = SplitBench(PREFILL, DECODE, policy={"preset": "default", "max_active": 1, "decode": {"max_active": 3}})
    for at in range(6):
        bench.load(f"b/{at % 2}", 100)
    for _ in range(4):
        bench.send(100, route="/v1/embeddings", may_pair=False)
    assert active(bench) == [1, 1, 3, 3]


def test_a_request_that_is_pinned_to_a_full_rank_is_passed():
    bench = SplitBench(PREFILL, DECODE, policy={"preset": "default", "max_active": 1})
    running = bench.load("b/0", 100)
    pinned, free = bench.send(100, pin=running.lease.rank, strict=True, may_pair=True), bench.send(100)
    assert (pinned.lease, free.lease is not None) == (None, True)


def test_a_long_prompt_is_not_starved_by_short_ones_that_skip_its_prefill_rank():
    bench = SplitBench(PREFILL, DECODE, conditional=True, policy={"preset": "default", "max_active": 1})
    running = [bench.send(5) for _ in range(2)]
    long = bench.send(20_000)
    later = [bench.send(5) for _ in range(3)]
    bench.finish(running[0])
    assert (running[0].unpaired, long.lease is not None, [job.lease for job in later]) == ("cheaper", True, [None] * 3)


def test_shortest_first_leaves_each_tenant_its_share():
    bench = SplitBench({"role": "prefill"}, DECODE)
    bench.learn_that_backlogs_are_real()
    flood = [bench.send(40_000 - 100 * at, tenant="loud") for at in range(40)]
    for turn in range(15):
        if turn == 10:
            quiet = bench.send(50_000, tenant="quiet")
        [running] = [job for job in bench.dispatcher.leased if job.leg is Leg.PREFILL]
        bench.finish(bench.hand_over(running))
    assert quiet.lease is not None
    assert sum(job.lease is not None for job in flood) < 17


def test_one_arms_prefills_take_no_room_of_anothers_decode_ranks():
    arms = [{"name": "canary", "share": 0.5, "endpoints": ["c", "d"]}]
    bench = SplitBench(PREFILL, DECODE, PREFILL, DECODE, policy={"preset": "default", "max_active": 2}, arms=arms)
    control = [bench.send(100) for _ in range(5)]
    canary = bench.send(100, arm="canary")
    assert ([job.lease is None for job in control].count(True), rank_of(canary)[0]) == (1, "c")


def test_a_skipped_prefill_leg_obeys_the_filters_for_decode_ranks():
    policy = {"preset": "default", "decode": {"filters": {"kv_headroom": {"max_usage": 0.3}}}}
    bench = SplitBench(PREFILL, DECODE, conditional=True, policy=policy)
    bench.finish(bench.load("b/0", (1, 400)))
    bench.fleet.kv_usage[2] = 0.5
    assert rank_of(bench.send((1, 400), 5)) == "b/1"


def test_a_fair_share_is_one_among_the_ranks_of_a_role():
    bench = SplitBench(PREFILL | {"ranks": 4}, DECODE, policy="trtllm")
    for at in range(40):
        bench.load(f"b/{at % 2}", 100)
    for _ in range(12):
        bench.send((1, 20_000), 10)
    assert max(active(bench)[:4]) <= 2 * 12 / 4


def test_a_decode_leg_that_does_not_stream_waits_for_its_prefill_until_that_answers():
    bench = SplitBench(PREFILL, DECODE, protocol="sglang")
    prefill = bench.send(1000)
    bench.dispatcher.place_decode(prefill, decode := decode_leg(prefill, streams=False), bench.now_s)
    bench.wait(5)
    assert decode.lease.awaits_prefill
    bench.dispatcher.prefilled(prefill, decode, bench.now_s)
    assert not decode.lease.awaits_prefill


def test_requests_of_a_pool_that_ceases_to_be_split_run_whole():
    bench = SplitBench({"role": "prefill"}, DECODE)
    bench.learn_that_backlogs_are_real()
    running, waiting = bench.send(60_000), bench.send(30_000)
    assert (waiting.leg, waiting.lease) == (Leg.PREFILL, None)
    for endpoint in bench.fleet.endpoints:
        endpoint.config = endpoint.config.model_copy(update={"role": None})
    endpoints = [endpoint.config for endpoint in bench.fleet.endpoints]
    bench.fleet.config = bench.fleet.config.model_copy(update={"transfer": None, "endpoints": endpoints})
    bench.fleet.refresh()
    assert not bench.dispatcher.place_decode(running, decode_leg(running, streams=True), bench.now_s)
    bench.finish(running)
    assert (waiting.leg, waiting.lease is not None) == (Leg.WHOLE, True)
