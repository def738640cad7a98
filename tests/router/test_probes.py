"""Asking probe endpoints, and being one."""

import asyncio
import json
import math
from base64 import b64decode, b64encode
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import numpy as np
import pytest
from aiohttp import web

from adp_router.cache.keys import Prompt, Scope
from adp_router.sim.emulator import Emulator
from tests.support.routers import ids, running, through
from tests.support.stubs import Stub
from tests.support.waiting import until

TOKENS = {"peer": ["peer-old", "peer-new"], "read": ["reader"], "admin": ["root"]}


def query(tokens, **scope):
    return {"model": "emulated", "tokens_b64": b64encode(np.array(tokens, "<u4").tobytes()).decode(), **scope}


def probing(stub):
    return {"url": stub.url, "cache": {"source": "probe"}}


def holding(tokens):
    return {"/v1/probe": {"ranks": [{"rank": 0, "matched_tokens": tokens, "later": [1]}]}}


@asynccontextmanager
async def sidecar_of(engine, **settings):
    async with running({"url": engine.url, "ranks": 2}, **settings) as sidecar:
        yield sidecar


async def test_all_endpoints_are_asked_at_once_for_the_prompt_less_its_last_token():
    asked, all_asked = [], asyncio.Barrier(3)

    def probe(tokens):
        async def answer(request):
            asked.append(json.loads(request["body"]))
            await all_asked.wait()
            return web.json_response(holding(tokens)["/v1/probe"])

        return {"/v1/probe": answer}

    async with Stub(routes=probe(0)) as a, Stub(routes=probe(4000)) as b, Stub(routes=probe(16)) as c:
        async with running(*map(probing, (a, b, c)), pool={"model": "emulated", "adapters": ["tuned"]}) as router:
            reply = await router.complete(ids(5000), model="tuned", cache_salt="red")
    assert (reply.rank, reply.matched) == ("b/0", 4000)
    assert asked == [query(ids(5000)[:-1], adapter="tuned", cache_salt="red")] * 3


@pytest.mark.parametrize(
    ("fault", "reason"), [("slow", "timeout"), (500, "bad_reply"), (401, "refused"), ("junk", "bad_reply")]
)
async def test_a_rank_whose_probe_fails_still_gets_its_share(fault, reason, caplog):
    async def probe(request):
        if fault == "slow":
            await asyncio.Event().wait()
        return web.json_response({"ranks": 3}, status=200 if fault == "junk" else fault)

    async with Stub(routes={"/v1/probe": probe}) as a, Stub(routes=holding(2000)) as b:
        async with running(
            probing(a), probing(b), pool={"probe_timeout": "25ms" if fault == "slow" else "10s"}
        ) as router:
            replies = [await router.complete(ids(3000, number)) for number in range(20)]
            assert await router.metric("adp_probe_failures_total", endpoint="a", reason=reason) >= 8
    assert Counter(reply.rank for reply in replies)["a/0"] >= 7
    assert {reply.matched for reply in replies if reply.rank == "a/0"} == {0}
    assert ("is refused" in caplog.text) == (fault == 401)


@pytest.mark.parametrize("policy", [{"max_active": 1}, {"preset": "trtllm", "max_active": 1}])
@pytest.mark.parametrize("then", ["idle", "broken"])
async def test_a_request_that_waits_on_reported_load_leaves_with_no_other_arrival(policy, then):
    busy = {"ranks": [{"rank": 0, "matched_tokens": 0, "active_requests": 1}]}
    async with Stub(routes={"/v1/probe": busy}) as engine, running(probing(engine), pool={"policy": policy}) as router:
        reply = asyncio.create_task(router.complete(ids(100)))
        await until(lambda: router.metric("adp_waiting_requests"))
        engine.routes["/v1/probe"] = {"ranks": [busy["ranks"][0] | {"active_requests": 0}] if then == "idle" else 3}
        assert (await reply).status == 200


async def test_a_probe_cannot_claim_more_than_the_prompt():
    async with Stub(routes=holding(10**12)) as engine, running(probing(engine)) as router:
        assert (await router.complete(ids(100))).matched == 99


async def test_the_json_probe_of_a_sidecar_is_scoped_and_changes_nothing():
    async with Stub() as engine, sidecar_of(engine) as sidecar:
        warm = int((await sidecar.complete(ids(129), cache_salt="red")).rank[2:])
        before = await sidecar.ranks()
        for scope, tokens in (
            ({"cache_salt": "red", "adapter": None}, 128),
            ({}, 0),
            ({"cache_salt": "red", "adapter": "x"}, 0),
        ):
            ranks = (await sidecar.admin("/v1/probe", query(ids(200), **scope))).json["ranks"]
            assert [rank["rank"] for rank in ranks] == [0, 1]
            assert (ranks[warm]["matched_tokens"], ranks[1 - warm]["matched_tokens"]) == (tokens, 0)
        assert await sidecar.ranks() == before


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        b"[]",
        {"model": "m"},
        {"model": "m", "tokens_b64": "AQ=="},
        {"model": "m", "tokens_b64": "*"},
        query([1], cache_salt=5),
    ],
)
async def test_a_malformed_probe_gets_422(body):
    async with Stub() as engine, sidecar_of(engine) as sidecar:
        assert (await sidecar.admin("/v1/probe", body)).status == 422


async def test_each_kind_of_token_opens_only_its_own_routes():
    routes = {
        "/healthz": None,
        "/metrics": None,
        "/v1/ranks": None,
        "/v1/probe": query([1]),
        "/v1/ranks/a/0/resume": {},
    }
    expected = {
        "": [200, 401, 401, 401, 401],
        "wrong": [200, 401, 401, 401, 401],
        "peer-old": [200, 403, 403, 200, 403],
        "peer-new": [200, 403, 403, 200, 403],
        "reader": [200, 200, 200, 403, 403],
        "root": [200] * 5,
    }
    async with Stub() as engine, sidecar_of(engine, admin={"tokens": TOKENS}) as sidecar:
        for token, statuses in expected.items():
            headers = {"authorization": f"Bearer {token}"}
            assert [(await sidecar.admin(*call, headers)).status for call in routes.items()] == statuses


async def test_a_sidecar_follows_a_peers_choice_and_strips_anyone_elses():
    choice = {
        "x-adp-rank": "1",
        "x-adp-request-id": "front-id",
        "x-adp-prompt-tokens": "9",
        "x-adp-matched-tokens": "7",
    }
    async with (
        Stub() as engine,
        sidecar_of(engine, admin={"tokens": TOKENS}, pool={"policy": "round-robin"}) as sidecar,
    ):
        obeyed = [await sidecar.post(b"unread", headers=choice | {"x-adp-peer-token": "peer-new"}) for _ in range(2)]
        ignored = [await sidecar.complete("x", choice | {"x-adp-peer-token": "reader"}) for _ in range(2)]
    assert {(reply.rank, reply.matched, reply.headers["x-request-id"]) for reply in obeyed} == {("a/1", 7, "front-id")}
    assert {(reply.rank, reply.matched) for reply in ignored} == {("a/0", 0), ("a/1", 0)}
    assert not any(name.startswith("x-adp") for seen in engine.seen for name in seen.headers)


async def test_a_front_uses_the_stream_and_counts_each_request_once():
    async with Stub() as engine, sidecar_of(engine, admin={"tokens": TOKENS}) as sidecar:
        async with (
            running(through(sidecar, token="peer-old")) as one,
            running(through(sidecar, token="peer-new")) as other,
        ):
            assert [rank["connected"] for rank in (await one.ranks()).values()] == [True, True]
            engine.gate.clear()
            replies = []
            for number, front in enumerate([one, one, other, other, one]):
                replies.append(asyncio.create_task(front.complete(ids(100, number))))
                await until(lambda: engine.active == len(replies))
            ranks = (await one.ranks()).values()
            assert [sum(rank[key] for rank in ranks) for key in ("active_requests", "other_requests")] == [3, 2]
            assert sorted(await sidecar.active()) == [2, 3]
            engine.gate.set()
            replies = await asyncio.gather(*replies)
        assert {reply.headers["x-request-id"] for reply in replies} <= {line["request_id"] for line in sidecar.lines}


async def test_a_front_with_a_wrong_token_says_so_and_still_serves(caplog):
    async with Stub() as engine, sidecar_of(engine, admin={"tokens": TOKENS}) as sidecar:
        async with running(through(sidecar, token="reader")) as front:
            assert (await front.complete(ids(100))).status == 200
            assert await front.metric("adp_probe_failures_total", reason="refused") == 1
    assert "set cache.token to a peer token" in caplog.text


async def test_a_new_front_finds_what_another_warmed_and_avoids_a_drained_rank():
    async with Emulator(ranks=4, speed=math.inf) as engine, running(engine.url) as sidecar:
        async with running(through(sidecar)) as front:
            homes = [(await front.complete(ids(500, number))).rank for number in range(10)]
        async with running(through(sidecar)) as front:
            again = [await front.complete(ids(500, number)) for number in range(10)]
            assert [(reply.rank, reply.matched, reply.cached) for reply in again] == [
                (home, 496, 496) for home in homes
            ]
            await sidecar.admin(f"/v1/ranks/{homes[0]}/drain", {})
            moved = await front.complete(ids(500, 0))
            assert (moved.status, moved.cached) == (200, 0)


async def test_only_the_front_retries():
    async def fail(request):
        return web.Response(status=503)

    async with Stub(fail) as engine, sidecar_of(engine) as sidecar, running(through(sidecar)) as front:
        assert (await front.complete("x")).status == 503
    assert sorted(seen.pin for seen in engine.seen) == ["0", "1"]


async def test_probes_that_leave_together_each_get_their_own_answer():
    async with Stub() as engine, sidecar_of(engine) as one, sidecar_of(engine) as other:
        async with running(through(one), through(other)) as front:
            prompts = [ids(17 + 16 * number, number) for number in range(100)]
            homes = [(await front.complete(prompt)).rank for prompt in prompts]
            pool = front.router.scheduler.pools[0]
            asked = [Prompt.of(Scope("emulated"), np.array(prompt, np.uint32)) for prompt in prompts]
            answers = await asyncio.gather(*map(pool.prober.probe, asked))
    for prompt, home, (_, report) in zip(prompts, homes, answers, strict=True):
        assert report.matched.tolist() == [(len(prompt) - 1) * (rank == home) for rank in pool.fleet.ids]


async def test_a_large_pool_probes_a_shortlist_on_which_every_front_finds_a_chat_again():
    probes = []

    def cache():
        held = []

        async def probe(request):
            tokens = np.frombuffer(b64decode(json.loads(request["body"])["tokens_b64"]), "<u4").tolist()
            probes.append(None)
            matched = max((len(old) for old in held if tokens[: len(old)] == old), default=0)
            return web.json_response(holding(matched)["/v1/probe"])

        async def serve(request):
            held.append(json.loads(request["body"])["prompt"])
            return web.Response()

        return Stub(serve, {"/v1/probe": probe})

    async with AsyncExitStack() as stack:
        endpoints = [probing(await stack.enter_async_context(cache())) for _ in range(16)]
        fronts = [await stack.enter_async_context(running(*endpoints, pool={"max_probes": 7})) for _ in range(2)]
        homes = [(await fronts[0].complete(ids(600, number))).rank for number in range(24)]
        later = [await fronts[1].complete(ids(2500, number)) for number in range(24)]
    assert [(reply.rank, reply.matched) for reply in later] == [(home, 600) for home in homes]
    assert len(set(homes)) > 8
    assert len(probes) <= 7 * 48


@pytest.mark.slow
async def test_a_prefix_that_all_share_is_not_confined_to_its_shortlist():
    async with Stub(routes=holding(0)) as engine:
        endpoints = [{"url": engine.url, "cache": {"source": "probe", "token": f"t{at}"}} for at in range(16)]
        async with running(*endpoints, pool={"max_probes": 7}) as router:
            engine.gate.clear()
            replies = []
            for number in range(160):
                replies.append(asyncio.create_task(router.complete(ids(600) + ids(20, number))))
                await until(lambda: engine.active == len(replies))
            assert max(await router.active()) <= 15
            engine.gate.set()
            await asyncio.gather(*replies)
