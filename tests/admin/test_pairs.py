"""What the operator is told of a request in a pool that splits prefill from decode."""

import asyncio
from math import inf

import numpy as np
import pytest
from aiohttp import web

from adp_router.observe import decisions
from tests.admin.test_explanations import by_id, completion
from tests.support.decisions import assert_decisions_stay_within, decision_of
from tests.support.pages import step
from tests.support.routers import ids
from tests.support.split_stubs import HANDED, NOTHING_HANDED, decode_reply, split_pool
from tests.support.stubs import usage
from tests.support.waiting import Clock, until


def exclusions(leg):
    return [rank["excluded"] for rank in leg["ranks"]]


@pytest.mark.parametrize("protocol", ["nixl", "sglang"])
async def test_a_pair_is_one_attempt_with_two_legs_and_explain_foretells_it(protocol):
    async with split_pool(protocol) as (router, _, _):
        await router.admin("/v1/ranks/b/1/drain", {})
        await router.complete(ids(65))
        foretold = (await router.admin("/v1/explain", completion(ids(65)))).json
        reply = await router.complete(ids(65))
        past = (await decision_of(router, reply)).json
    for decision in (foretold, past):
        prefill = decision["prefill"]
        assert (decision["leg"], decision["chosen"], decision["earlier_attempts"]) == ("decode", "b/0", [])
        assert (prefill["leg"], prefill["why"], decision["matched_tokens"]) == ("prefill", "best_match", 64)
        assert prefill["chosen"] == decision["prefill_rank"] == reply.headers["x-adp-prefill-rank"]
        assert exclusions(prefill) == [None, None, "role", "down"]
        assert exclusions(decision) == ["role", "role", None, "down"]
        rank, first_parts = by_id(decision)["b/0"], prefill["ranks"][0]["costs"].keys()
        assert rank["costs"].keys() - first_parts == {"transfer", "longer_steps"}
        assert first_parts - rank["costs"].keys() == {"prefill", "stall"}
        assert rank["total"] == pytest.approx(sum(rank["costs"].values()))


async def test_a_match_on_a_rank_of_the_other_role_outweighs_nothing():
    async with split_pool() as (router, _, _):
        cold = (await decision_of(router, await router.complete(ids(65)))).json
        await router.complete(ids(65, 2), n=2)
        known_to_decode = (await decision_of(router, await router.complete(ids(65, 2)))).json
    assert (cold["prefill"]["why"], cold["why"]) == ("no_match", "no_match")
    assert known_to_decode["prefill"]["why"] == router.lines[-1]["why"] == "no_match"


async def test_the_decision_the_log_and_the_metrics_agree_on_the_times():
    clock = Clock()

    async def prefill_slowly(request):
        clock.now_s += 2
        return web.json_response(HANDED)

    async def begin_slowly(request):
        clock.now_s += 1
        return await decode_reply(request)

    async with split_pool(clock=clock) as (router, prefill, decode):
        prefill.reply, decode.reply = prefill_slowly, begin_slowly
        outcome = (await decision_of(router, await router.complete(ids(65), stream=True))).json["outcome"]
        for name, seconds in {"prefill": 2, "handover": 0, "transfer": 1, "ttft": 3}.items():
            measured = await router.metric(f"adp_{name}_seconds_sum")
            assert [outcome[f"{name}_s"], router.lines[0][f"{name}_ms"] / 1000, measured] == pytest.approx(
                [seconds] * 3, abs=1e-4
            )
        assert await router.metric("adp_placements_total") == 1


@pytest.mark.parametrize(("failing", "first_leg"), [(0, "prefill"), (1, "decode")])
async def test_a_failed_attempt_keeps_the_legs_that_it_had(failing, first_leg):
    async with split_pool() as (router, *stubs):
        stub, usual = stubs[failing], stubs[failing].reply

        async def fail_once(request):
            stub.reply = usual
            return web.json_response({}, status=500)

        stub.reply = fail_once
        decision = (await decision_of(router, await router.complete(ids(65)))).json
    (earlier,) = decision["earlier_attempts"]
    assert (earlier["leg"], earlier["retry"], earlier["prefill"] is None) == (first_leg, None, first_leg == "prefill")
    assert (decision["leg"], decision["prefill"]["prefill"], decision["outcome"]["status"]) == ("decode", None, 200)
    assert decision["retry"] == decision["prefill"]["retry"] is not None


async def test_a_request_that_runs_whole_says_why():
    async def whole(**fields):
        decision = (await decision_of(router, await router.complete(ids(65), **fields))).json
        assert decision["leg"] == "whole"
        return decision["unpaired"], exclusions(decision)

    async def drain(name, verb="drain"):
        for rank in range(2):
            await router.admin(f"/v1/ranks/{name}/{rank}/{verb}", {})

    async with split_pool() as (router, _, _):
        assert await whole(n=2) == ("unsplittable", ["role", "role", None, None])
        await drain("a")
        assert await whole() == ("no_prefill", ["down", "down", None, None])
        await drain("a", "resume")
        await drain("b")
        assert await whole() == ("no_decode", [None, None, "down", "down"])


@pytest.mark.parametrize(("whole_s", "unpaired"), [(1.0, "cheaper"), (3.0, None)])
async def test_the_prices_of_both_ways_are_kept(monkeypatch, whole_s, unpaired):
    def price_ways(request, ranks, prefills, wholes, waiting_s, now_s):
        return 2.0, np.where(wholes, whole_s, inf)

    monkeypatch.setattr("adp_router.dispatch.pairs.price_ways", price_ways)
    async with split_pool(pool={"transfer": {"conditional": True}}) as (router, _, _):
        foretold = (await router.admin("/v1/explain", completion(ids(65)))).json
        past = (await decision_of(router, await router.complete(ids(65)))).json
    for decision in (foretold, past):
        assert decision["prices"] == {"paired_s": 2, "whole_s": whole_s}
        assert (decision["unpaired"], decision["prefill"] is None) == (unpaired, bool(unpaired))


async def test_explain_names_no_decode_rank_for_a_request_that_would_wait_for_its_prefill():
    async with split_pool(ranks=1, pool={"policy": {"preset": "default", "max_active": 1}}) as (router, prefill, _):
        prefill.gate.clear()
        reply = asyncio.create_task(router.complete(ids(65)))
        await until(lambda: prefill.active)
        full = (await router.admin("/v1/explain", completion(ids(65)))).json
        prefill.gate.set()
        await reply
    assert (full["leg"], full["chosen"], exclusions(full)) == ("prefill", None, ["max_active", "role"])


async def test_where_nothing_is_handed_over_the_hit_is_that_of_the_rank_that_prefills_again():
    async with split_pool(ranks=1) as (router, prefill, _):
        await router.complete(ids(65), n=2)
        prefill.reply = NOTHING_HANDED
        decision = (await decision_of(router, await router.complete(ids(65)))).json
    assert (decision["leg"], decision["unpaired"], decision["prefill_rank"]) == ("whole", "no_transfer", "a/0")
    assert decision["matched_tokens"] == router.lines[1]["matched_tokens"] == 64


async def test_a_reply_that_ends_in_its_prefill_has_one_leg():
    async with split_pool("trtllm", ranks=1) as (router, prefill, _):
        prefill.reply = {"choices": [{"text": "", "finish_reason": "stop"}], "usage": usage(65)}
        decision = (await decision_of(router, await router.complete(ids(65)))).json
    assert (decision["leg"], decision["prefill"]) == ("prefill", None)
    assert (decision["unpaired"], decision["prefill_rank"]) == ("ended_in_prefill", "a/0")
    assert (router.lines[0]["unpaired"], router.lines[0]["prefill_rank"]) == ("ended_in_prefill", "a/0")


async def test_the_shadow_is_asked_once_and_about_the_prefill_leg():
    async with split_pool(pool={"shadow": "round-robin"}) as (router, _, _):
        replies = [await router.complete(ids(65)) for _ in range(2)]
        both = [(await decision_of(router, reply)).json for reply in replies]
        foretold = (await router.admin("/v1/explain", completion(ids(65)))).json
        assert await router.metric("adp_shadow_placements_total") == 2
    assert [one["prefill"]["shadow"]["chosen"] for one in (*both, foretold)] == ["a/0", "a/1", "a/0"]
    assert [one["shadow"] for one in (*both, foretold)] == [None] * 3


@pytest.mark.parametrize("protocol", ["nixl", "sglang"])
async def test_a_pair_is_one_active_request_from_start_to_end(protocol):
    def active():
        step(router)
        return router.router.scheduler.telemetry.history.steps[-1]["active"]

    async def is_decoding():
        return await router.active() == [0, 1]

    async with split_pool(protocol, ranks=1) as (router, prefill, decode):
        prefill.gate.clear()
        decode.gate.clear()
        reply = asyncio.create_task(router.complete(ids(65)))
        await until(lambda: prefill.active)
        assert active() == 1
        prefill.gate.set()
        await until(is_decoding)
        assert active() == 1
        decode.gate.set()
        await reply
        await until(router.is_idle)
        assert active() == 0


async def test_a_decision_that_has_made_way_does_not_return_as_half_a_pair(monkeypatch):
    monkeypatch.setattr(decisions, "MAX_DECISIONS", 1)
    async with split_pool() as (router, prefill, _):
        prefill.gate.clear()
        first = asyncio.create_task(router.complete(ids(65)))
        await until(lambda: prefill.active)
        second = await router.complete(ids(65), n=2)
        prefill.gate.set()
        assert [(await decision_of(router, reply)).status for reply in (await first, second)] == [404, 200]


@pytest.mark.parametrize("ranks", [1, 64])
async def test_pairs_stay_within_the_memory_of_decisions(monkeypatch, ranks):
    monkeypatch.setattr(decisions, "MAX_BYTES", 200_000)
    async with split_pool(ranks=ranks) as (router, _, _):
        await assert_decisions_stay_within(router, 200_000)
