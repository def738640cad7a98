"""Experiments in a running router, before emulated ranks and stubs."""

import asyncio
import json
import math
from collections import Counter
from itertools import count

import pytest
from aiohttp import web
from typer.testing import CliRunner

from adp_router.cli.main import app
from adp_router.sim.emulator import Emulator
from tests.support.experimenting import CANARY, against_round_robin, converse, reported
from tests.support.processes import serving
from tests.support.routers import configuration, ids, load, running, through
from tests.support.stubs import Stub
from tests.support.topologies import answering, await_states
from tests.support.waiting import Clock, until

HALF = {"arms": [CANARY]}
ALL = {"arms": [{**CANARY, "share": 1}]}


def chat(*texts):
    turns = ({"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts))
    return {
        "model": "emulated",
        "max_tokens": 1,
        "messages": [{"role": "system", "content": "Be kind. " * 300}, *turns],
    }


async def command(router, *arguments, token=""):
    arguments = [*arguments, "--admin", router.admin_url]
    return await asyncio.to_thread(CliRunner().invoke, app, arguments, None, {"ADP_TOKEN": token})


async def test_round_robin_is_found_out_and_all_that_reports_names_the_arm():
    async with against_round_robin() as router:
        control, canary = (await reported(router))["arms"]
        hit_rate = canary["figures"]["hit_rate"]
        assert (hit_rate["verdict"], control["figures"]["hit_rate"]["verdict"]) == ("worse", None)
        assert {(line["arm"], line["rank"][0]) for line in router.lines} == {("control", "a"), ("canary", "b")}
        lines = [line for line in router.lines if line["arm"] == "canary"]
        cached, prompts = (sum(line[key] for line in lines) for key in ("cached_tokens", "prompt_tokens"))
        assert (canary["requests"], hit_rate["value"]) == (len(lines), cached / prompts)
        assert await router.metric("adp_arm_requests_total", arm="canary", outcome="served") == len(lines)
        assert await router.metric("adp_arm_cached_tokens_total", arm="canary") == cached
        assert await router.metric("adp_arm_ttft_seconds_count", arm="canary") == len(lines)
        assert "arm            canary" in (await command(router, "explain", lines[-1]["request_id"])).stdout
        (row,) = (row for row in (await command(router, "experiment")).stdout.splitlines() if "worse" in row)
        assert row.startswith("hit rate, %")
        assert f"{100 * hit_rate['difference']:+.1f}" in row.split()
        printed = json.loads((await command(router, "experiment", "--json")).stdout)
        assert printed == (await router.admin("/v1/experiments")).json


async def test_two_fronts_keep_a_chat_in_one_arm_and_explain_foretells_it():
    async with (
        Stub() as a,
        Stub() as b,
        running(a.url, b.url, pool=HALF) as one,
        running(a.url, b.url, pool=HALF) as other,
    ):
        ranks = []
        for at in range(30):
            foretold = (await one.admin("/v1/explain", chat(f"Question {at}"))).json
            first, second = await one.post(chat(f"Question {at}")), await other.post(chat(f"Question {at}", "a", "b"))
            assert foretold["chosen"] == first.rank == second.rank
            assert foretold["arm"] == {"a/0": "control", "b/0": "canary"}[first.rank]
            session = {"x-session-id": str(at)}
            assert (await one.post(chat("one"), headers=session)).rank == (await other.complete("two", session)).rank
            raw = ids(500) + ids(20, at)
            ranks += [(first.rank, (await one.complete(raw)).rank)]
            assert (await one.complete(raw + ids(70))).rank == ranks[-1][1]
        assert len(set(ranks)) == 4


async def test_an_arm_that_fails_or_is_down_falls_back_and_is_blamed():
    clock = Clock()
    async with Stub() as a, Stub(answering(500)) as b, running(a.url, b.url, pool=HALF, clock=clock) as router:
        replies = [await router.complete(ids(20, at)) for at in range(20)]
        await b.close()
        await await_states(router, True, False, field="healthy")
        replies += [await router.complete(ids(20, at)) for at in range(20)]
        assert {(reply.status, reply.rank) for reply in replies} == {(200, "a/0")}
        await until(lambda: len(router.lines) == 40)
        assert {line["arm"] for line in router.lines if line["attempts"] == 2} == {"canary"}
        clock.now_s += 20
        control, canary = (await reported(router))["arms"]
        assert [arm["figures"]["failure_rate"]["value"] for arm in (control, canary)] == [0, 1]
        assert await router.metric("adp_arm_requests_total", outcome="diverted") == canary["requests"] > 0


async def test_a_refused_request_counts_against_its_arm():
    pool, clock = {"arms": [{**CANARY, "share": 1, "policy": {"preset": "default", "max_active": 1}}]}, Clock()
    async with Stub() as a, Stub() as b, running(a.url, b.url, pool=pool, clock=clock, limits={"queue": 1}) as router:
        b.gate.clear()
        replies = asyncio.gather(*(router.complete(ids(20, at)) for at in range(4)))
        await until(lambda: len(router.lines) == 2)
        assert [(line["arm"], line["error"]) for line in router.lines] == [("canary", "queue_full")] * 2
        b.gate.set()
        await replies
        await until(lambda: len(router.lines) == 4)
        clock.now_s += 20
        assert (await reported(router))["arms"][1]["figures"]["failure_rate"]["value"] == 0.5


async def test_pins_and_a_front_outrank_the_arm_and_are_not_measured():
    clock = Clock()
    async with Stub() as a, Stub() as b, running(a.url, b.url, pool=ALL, clock=clock, trust_client_pins=True) as router:
        assert (await router.complete("x", {"x-data-parallel-rank": "a/0"})).rank == "a/0"
        async with running(through(router), pool={"policy": "round-robin"}) as front:
            await await_states(front, "up", "up")
            assert {(await front.complete("x")).rank for _ in range(2)} == {"a/0", "a/1"}
        await until(lambda: sum(bool(line["rank"]) for line in router.lines) == 3)
        served = Counter((line["arm"], line["rank"]) for line in router.lines if line["rank"])
        assert served == {("control", "a/0"): 2, ("canary", "b/0"): 1}
        clock.now_s += 20
        assert [arm["requests"] for arm in (await reported(router))["arms"]] == [0, 0]


async def test_a_response_is_followed_up_where_it_is_stored_whatever_the_shares_become():
    numbers, clock = count(), Clock()

    async def respond(request):
        return web.json_response({"id": f"resp_{next(numbers)}", "object": "response"})

    async with Stub(respond) as a, Stub(respond) as b, running(a.url, b.url, pool=HALF, clock=clock) as router:

        async def follow(reply):
            return await router.post({"input": "more", "previous_response_id": reply.json["id"]}, "/v1/responses")

        first = [await router.post({"input": f"Question {at}"}, "/v1/responses") for at in range(12)]
        assert [(await follow(reply)).rank for reply in first] == [reply.rank for reply in first]
        await until(lambda: len(router.lines) == 24)
        clock.now_s += 20
        assert sum(arm["requests"] for arm in (await reported(router))["arms"]) == 24
        await router.router.reload(load(configuration(a.url, b.url, pool=ALL)))
        assert (await follow(next(reply for reply in first if reply.rank == "a/0"))).rank == "a/0"


async def test_only_a_changed_experiment_starts_anew_and_a_removed_one_leaves_nothing():
    clock = Clock()
    async with Stub() as a, Stub() as b, running(a.url, b.url, pool=ALL, clock=clock) as router:

        async def requests_after(**pool):
            await router.router.reload(load(configuration(a.url, b.url, pool=pool)))
            b.gate.set()
            await until(router.is_idle)
            clock.now_s += 20
            return [arm["requests"] for arm in (await reported(router))["arms"]]

        await router.complete("x")
        assert await requests_after(**ALL, request_usage=True) == [0, 1]
        b.gate.clear()
        under_way = asyncio.create_task(router.complete("x"))
        await until(lambda: b.active)
        assert await requests_after(**HALF) == [0, 0]
        assert (await under_way).status == 200
        await router.router.reload(load(configuration(a.url, b.url)))
        reply = await router.complete("x")
        assert (await router.admin(f"/v1/decisions/{reply.headers['x-request-id']}")).json["arm"] is None
        assert (await router.admin("/v1/experiments")).json == {"experiments": [], "shadows": []}
        assert "No pool has arms" in (await command(router, "experiment")).stdout
        scheduler = router.router.scheduler
        scheduler.telemetry.prune([pool.dispatcher for pool in scheduler.pools])
        assert b"canary" not in (await router.admin("/metrics")).body


@pytest.mark.parametrize(("arms", "arm"), [({}, None), ({"arms": [{**CANARY, "name": "new", "share": 1}]}, "new")])
async def test_a_request_that_waits_while_its_pool_is_replaced_joins_the_new_pools_experiment(arms, arm):
    pool = {"model": "emulated", "arms": [{**CANARY, "share": 1, "policy": {"preset": "default", "max_active": 1}}]}
    async with Stub() as a, Stub() as b, running(a.url, b.url, pool=pool) as router:
        b.gate.clear()
        replies = asyncio.gather(*(router.complete(ids(20, at)) for at in range(2)))
        await until(lambda: router.metric("adp_waiting_requests"))
        await router.router.reload(load(configuration(a.url, b.url, pool=arms)))
        b.gate.set()
        assert [reply.status for reply in await replies] == [200, 200]
        await until(lambda: len(router.lines) == 2)
        assert {(line["pool"], line["arm"]) for line in router.lines} == {("emulated", "canary"), ("emulated", arm)}


@pytest.mark.parametrize("split", [{"share": 1, "endpoints": ["b"]}, {}], ids=["endpoints", "time slices"])
async def test_an_arm_with_no_waves_is_warned_of_until_its_sidecars_may_not_hold_for_them(split):
    def pool(**keys):
        arms = {"arms": [{"name": "x", **split, "policy": {"preset": "default", "waves": False, **keys}}]}
        return arms if split else {**arms, "time_slices": {"length": "10s"}}

    async with Stub() as stub, running(stub.url) as a, running(stub.url) as b:
        async with running(through(a), through(b), pool=pool()) as front:

            async def notes_after(*endpoints, **keys):
                await front.router.reload(load(configuration(*endpoints, pool=pool(**keys))))
                return [note for note in (await reported(front))["notes"] if "waves" in note]

            (note,) = await notes_after(through(a), through(b))
            assert note.startswith("Arm x has no waves")
            assert await notes_after(through(a), through(b), max_hold=0) == []
            assert await notes_after(through(a), stub.url) == ([] if split else [note])


async def test_policies_take_turns_on_one_replica():
    clock = Clock()
    pool = {"arms": [{"name": "turns", "policy": "round-robin"}], "time_slices": {"length": "10s"}}
    async with Emulator(ranks=4, speed=math.inf) as engine:
        async with running({"url": engine.url, "cache": {"source": "probe"}}, pool=pool, clock=clock) as router:
            clock.now_s += 25 - router.router.scheduler.pools[0].unix_s % 20
            for at in range(32):
                await converse(router, at)
                await until(lambda at=at: len(router.lines) == 3 * (at + 1))
                assert len({line["arm"] for line in router.lines[-3:]}) == 1
                clock.now_s += 10
            found = await reported(router)
            assert (found["split"], [arm["requests"] for arm in found["arms"]]) == ("time", [48, 48])
            assert found["arms"][1]["figures"]["hit_rate"]["verdict"] == "worse"


async def test_a_shadow_shows_in_decisions_explain_metrics_and_the_command():
    pool, tokens = {"shadow": "round-robin"}, {"read": ["reader"], "admin": ["keeper"]}
    async with Stub() as stub, running({"url": stub.url, "ranks": 2}, pool=pool, admin={"tokens": tokens}) as router:
        replies = [await router.complete(ids(65)) for _ in range(5)]
        assert len({reply.rank for reply in replies}) == 1
        for _ in range(2):
            explained = (await router.admin("/v1/explain", {"model": "emulated", "prompt": ids(65)})).json
            assert explained["shadow"]["chosen"] == "a/1"
        (shadow,) = (await router.admin("/v1/experiments")).json["shadows"]
        assert (shadow["placements"], shadow["different"]) == (5, 2 if replies[0].rank == "a/0" else 3)
        assert await router.metric("adp_shadow_placements_total", outcome="different") == shadow["different"]
        example = shadow["examples"][0]
        assert example["shadow"]["change"]["matched_tokens"] == -64
        assert (await router.admin(f"/v1/decisions/{example['request_id']}")).json["shadow"] == example["shadow"]
        opinion = f"the shadow would take {example['shadow']['chosen']}: -64 matched tokens"
        assert opinion in (await command(router, "explain", example["request_id"], token="reader")).stdout
        assert opinion in (await command(router, "experiment", token="reader")).stdout
        assert (await command(router, "experiment")).exit_code == 1
        await router.router.reload(load(configuration({"url": stub.url, "ranks": 2}, admin={"tokens": tokens})))
        reply = await router.complete(ids(65))
        assert (await router.admin(f"/v1/decisions/{reply.headers['x-request-id']}")).json["shadow"] is None


@pytest.mark.slow
async def test_several_workers_run_one_experiment(tmp_path):
    async with Stub() as a, Stub() as b:
        data = configuration(a.url, b.url, pool={**HALF, "shadow": "lmetric"}, workers=2)
        async with serving(tmp_path, data) as router:
            for at in range(20):
                turns = chat(f"Question {at}"), chat(f"Question {at}", "a", "b")
                assert len({(await router.post(turn, headers={"connection": "close"})).rank for turn in turns}) == 1
            await until(lambda: len(router.lines) == 40)
            assert {(line["arm"], line["rank"]) for line in router.lines} == {("control", "a/0"), ("canary", "b/0")}
            assert await router.metric("adp_arm_requests_total", outcome="served") == 40
            assert (await router.admin("/v1/experiments")).json["shadows"][0]["placements"] == 40
