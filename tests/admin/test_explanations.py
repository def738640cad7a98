"""`/v1/explain` and `/v1/decisions` say why, change nothing, and give nothing away."""

import asyncio
import gc
import math
import weakref

import pytest
from aiohttp import web

from adp_router.observe import decisions, expired
from adp_router.observe.requests import RequestTelemetry
from adp_router.sim.emulator import Emulator
from tests.support.decisions import assert_decisions_stay_within, decision_of
from tests.support.processes import serving
from tests.support.routers import configuration, ids, running, through
from tests.support.stubs import Stub
from tests.support.waiting import Clock, until

TENANTS = {
    "secret": "s" * 32,
    "keys": [{"name": "acme", "api_key": "acme-key"}, {"name": "other", "api_key": "other-key"}],
    "gateway": {"tokens": ["gateway-key"]},
}
TOKENS = {"tokens": {"peer": ["peer"], "read": ["reader"], "admin": ["keeper"]}}


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def completion(prompt, **fields):
    return {"model": "emulated", "prompt": prompt, **fields}


def by_id(explanation):
    return {rank["id"]: rank for rank in explanation["ranks"]}


async def test_a_past_request_shows_each_ranks_terms_and_exclusions_but_no_prompt_or_salt():
    text, salt = "the quick brown confidential fox " * 20, "a-very-secret-salt"
    async with Stub() as stub, running({"url": stub.url, "ranks": 3}) as router:
        await router.admin("/v1/ranks/a/2/drain", {})
        first = await router.complete(text, cache_salt=salt)
        second = await router.complete(text, bearer("a-secret-key"), cache_salt=salt)
        answer = await decision_of(router, second)
        others = [await router.admin(route) for route in ("/v1/decisions", "/page/data", "/metrics")]
        others.append(await router.admin("/v1/explain", completion(text, cache_salt=salt)))
    decision, cold = answer.json, "a/1" if first.rank == "a/0" else "a/0"
    ranks = by_id(decision)
    assert (decision["chosen"], decision["runner_up"], decision["why"]) == (first.rank, cold, "best_match")
    assert (ranks[first.rank]["matched_tokens"], ranks[cold]["matched_tokens"]) == (second.matched, 0)
    assert ranks[cold]["total"] == pytest.approx(sum(ranks[cold]["costs"].values()))
    assert ranks[cold]["total"] > ranks[first.rank]["total"]
    assert [rank["excluded"] for rank in ranks.values()] == [None, None, "down"]
    assert [rank["outage"] for rank in ranks.values()] == [None, None, "drained"]
    assert (decision["outcome"]["status"], decision["outcome"]["ended_by"]) == (200, "complete")
    assert [line["why"] for line in router.lines] == ["no_match", "best_match"]
    for body in (answer.body, *(other.body for other in others), repr(router.lines).encode()):
        assert not any(secret in body for secret in (b"confidential", b"secret"))


async def test_a_match_that_is_passed_over_is_called_outweighed():
    async with Stub() as stub, running({"url": stub.url, "ranks": 2}, pool={"policy": "round-robin"}) as router:
        await router.complete(ids(65))
        assert (await decision_of(router, await router.complete(ids(65)))).json["why"] == "outweighed"
        assert await router.metric("adp_placements_total", why="outweighed") == 1


async def test_every_attempt_is_kept():
    async def fail_once(request):
        return web.json_response({}, status=503 if len(stub.seen) == 1 else 200)

    async with Stub(fail_once) as stub, running(stub.url, stub.url) as router:
        reply = await router.complete(ids(65))
        decision = (await decision_of(router, reply)).json
    (earlier,) = decision["earlier_attempts"]
    assert (decision["chosen"], decision["retry"], earlier["retry"]) == (reply.rank, "error", None)
    assert by_id(decision)[earlier["chosen"]]["excluded"] == "not_allowed"


async def test_a_sidecar_keeps_its_decision_under_the_fronts_id():
    async with Stub() as stub, running({"url": stub.url, "ranks": 2}) as sidecar:
        endpoint = through(sidecar)
        async with running(endpoint) as front:
            reply = await front.complete(ids(65))
            decisions = [(await decision_of(router, reply)).json for router in (front, sidecar)]
    assert [(one["chosen"], one["why"]) for one in decisions] == [(reply.rank, "no_match"), (reply.rank, "front")]


async def test_a_decision_keeps_the_ranks_that_it_saw_when_others_come_at_that_moment(monkeypatch):
    placed = RequestTelemetry.placed

    def grow_first(telemetry, fleet, *rest):
        fleet.resize(fleet.endpoints[0], 3)
        placed(telemetry, fleet, *rest)

    monkeypatch.setattr(RequestTelemetry, "placed", grow_first)
    async with Stub() as stub, running(stub.url, stub.url) as router:
        decision = (await decision_of(router, await router.complete(ids(65)))).json
    assert {name: rank["inputs"]["cache"]["source"] for name, rank in by_id(decision).items()} == {
        "a/0": "learned",
        "b/0": "learned",
    }


@pytest.mark.slow
async def test_what_workers_serve_is_explained_and_measured(tmp_path):
    async with Stub() as stub, serving(tmp_path, configuration(stub.url, workers=2)) as router:
        assert (await decision_of(router, await router.complete(ids(65)))).json["outcome"]["status"] == 200
        assert (await router.admin("/v1/explain", completion(ids(65)))).json["matched_tokens"] == 64
        await until(lambda: router.metric("adp_loop_lag_seconds_count", process="worker-1"))


async def test_a_hold_is_measured_and_a_refusal_is_kept():
    clock, settings = Clock(), {"pool": {"policy": {"preset": "default", "max_active": 1}}, "limits": {"queue": 1}}
    async with Stub() as stub, running(stub.url, clock=clock, **settings) as router:
        stub.gate.clear()
        first = asyncio.create_task(router.complete(ids(20)))
        await until(lambda: stub.active)
        second = asyncio.create_task(router.complete(ids(20, 2)))
        await until(lambda: router.metric("adp_waiting_requests"))
        refused = (await decision_of(router, await router.complete(ids(20, 3)))).json
        listed = (await router.admin("/v1/decisions")).json["decisions"]
        full = (await router.admin("/v1/explain", completion(ids(20)))).json
        clock.now_s += 3
        stub.gate.set()
        await first
        held = (await decision_of(router, await second)).json
        assert (held["held_s"], held["held_for"]) == (3, "room")
        assert await router.metric("adp_hold_seconds_sum") == 3
    assert (refused["chosen"], refused["ranks"], refused["outcome"]["error"]) == (None, [], "queue_full")
    assert [(one["chosen"], one["outcome"] is None) for one in listed] == [(None, False), ("a/0", True)]
    assert (full["chosen"], full["ranks"][0]["excluded"]) == (None, "max_active")
    assert [line["held_ms"] for line in router.lines] == [None, 0, 3000]


async def test_each_input_has_its_source_and_age():
    async def refuse(request):
        return web.Response(status=500)

    async with Emulator(ranks=1, speed=math.inf, events_port=0) as engine, Stub(routes={"/v1/probe": refuse}) as stub:
        probed, mirrored = {"source": "probe"}, {"address": engine.events_address}
        endpoints = [{"url": engine.url, "cache": cache} for cache in (probed, mirrored)]
        async with running(*endpoints, stub.url, {"url": stub.url, "cache": probed}, trust_client_pins=True) as router:
            await until(lambda: all(engine.subscribers))
            await router.complete(ids(65), {"x-data-parallel-rank": "b/0"})
            await until(lambda: router.metric("adp_kv_events_total", outcome="applied"))
            await asyncio.sleep(decisions.INPUTS_LAST_S * 1.1)
            ranks = by_id((await decision_of(router, await router.complete(ids(65)))).json)
            assert await router.metric("adp_probe_seconds_count") == 2
    inputs = [(rank["inputs"]["cache"], rank["inputs"]["load"]) for rank in ranks.values()]
    assert [(cache["source"], load["source"]) for cache, load in inputs] == [
        ("probe", "probe"),
        ("events", "scraped"),
        ("learned", "leases"),
        ("probe", "leases"),
    ]
    assert all(one["age_s"] >= 0 for one in (*inputs[0], *inputs[1]))
    assert inputs[3][0] == {"source": "probe", "age_s": None, "doubt": "no_answer"}


@pytest.mark.parametrize("source", ["probe", "learned"])
async def test_explain_foretells_the_choice_and_changes_nothing(source):
    async with Emulator(ranks=4, speed=math.inf) as engine:
        async with running({"url": engine.url, "cache": {"source": source}}) as router:
            warm = await router.complete(ids(65))
            await until(lambda: router.lines)
            answers = [(await router.admin("/v1/explain", completion(ids(65, start)))).json for start in (1, 2, 2, 2)]
            assert [(one["chosen"], one["matched_tokens"]) for one in answers[:1]] == [(warm.rank, 64)]
            assert await router.is_idle()
            assert len((await router.admin("/v1/decisions")).json["decisions"]) == len(router.lines) == 1
            cold = await router.complete(ids(65, 2))
    assert {(one["chosen"], one["matched_tokens"]) for one in answers[1:]} == {(cold.rank, 0)}
    assert (cold.matched, cold.cached) == (0, 0)


@pytest.mark.parametrize("sent_as", [bearer("acme-key"), bearer("gateway-key") | {"x-tenant": "acme"}])
async def test_explain_salts_as_the_real_path_does(sent_as):
    async with Emulator(ranks=2, speed=math.inf) as engine:
        async with running({"url": engine.url, "cache": {"source": "probe"}}, tenants=TENANTS, admin=TOKENS) as router:
            await router.complete(ids(65), sent_as, cache_salt="red")

            async def matched(query="", headers=None, salt="red"):
                body, headers = completion(ids(65), cache_salt=salt), bearer("keeper") | (headers or {})
                reply = await router.admin(f"/v1/explain{query}", body, headers)
                return reply.json["matched_tokens"] if reply.status == 200 else reply.error_code

            assert await matched("?tenant=acme") == await matched(headers={"x-api-key": "acme-key"}) == 64
            assert await matched(headers={"x-tenant": "acme"}) == 64
            assert await matched(headers={"x-api-key": "other-key", "x-tenant": "acme"}) == 0
            assert await matched("?tenant=other") == await matched("?tenant=acme", salt="blue") == await matched() == 0
            assert await matched(headers={"x-api-key": "wrong"}) == "invalid_api_key"


@pytest.mark.parametrize(
    ("route", "body", "status", "code"),
    [
        ("/v1/explain", b"{", 400, "invalid_json"),
        ("/v1/explain", [], 400, "no_prompt"),
        ("/v1/explain", {"model": "other", "prompt": "x"}, 404, "model_not_found"),
        ("/v1/explain?route=/v1/nothing", {"prompt": "x"}, 400, "unknown_route"),
        ("/v1/explain?tenant=acme", {"prompt": "x"}, 400, "unknown_tenant"),
        ("/v1/decisions/none", None, 404, "unknown_decision"),
        ("/v1/decisions?limit=0", None, 400, "invalid_limit"),
        ("/v1/decisions?limit=²", None, 400, "invalid_limit"),
    ],
)
async def test_bad_input_gets_an_error(route, body, status, code):
    async with Stub() as stub, running(stub.url, pool={"model": "emulated"}) as router:
        reply = await router.admin(route, body)
    assert (reply.status, reply.error_code) == (status, code)


async def test_each_route_takes_its_kind_of_token():
    routes = {
        "/": None,
        "/page/data": None,
        "/v1/decisions": None,
        "/v1/decisions/x": None,
        "/v1/explain": {"input": ""},
    }
    async with Stub() as stub, running(stub.url, admin=TOKENS) as router:

        async def statuses(token):
            return [(await router.admin(route, body, bearer(token))).status for route, body in routes.items()]

        assert await statuses("wrong") == [200, 401, 401, 401, 401]
        assert await statuses("peer") == [200, 403, 403, 403, 403]
        assert await statuses("reader") == [200, 200, 200, 404, 403]
        assert await statuses("keeper") == [200, 200, 200, 404, 200]


async def test_a_decision_does_not_hold_the_prompt(monkeypatch):
    placed, buffers = RequestTelemetry.placed, []

    def watch(telemetry, fleet, feeds, job, *rest):
        tokens = job.prompt.tokens
        buffers.append(weakref.ref(tokens if tokens.base is None else tokens.base))
        placed(telemetry, fleet, feeds, job, *rest)

    monkeypatch.setattr(RequestTelemetry, "placed", watch)
    async with Stub() as stub, running(stub.url) as router:
        assert (await decision_of(router, await router.complete(ids(500)))).status == 200
        gc.collect()
        assert [buffer() for buffer in buffers] == [None]


@pytest.mark.parametrize("ranks", [1, 256])
async def test_decisions_stay_within_their_memory(monkeypatch, ranks):
    monkeypatch.setattr(decisions, "MAX_BYTES", 150_000)
    async with Stub() as stub, running({"url": stub.url, "ranks": ranks}) as router:
        await assert_decisions_stay_within(router, 150_000, {"x-request-id": "é" * 300})


async def test_a_request_that_outlives_its_decision_still_logs_why(monkeypatch):
    monkeypatch.setattr(decisions, "MAX_DECISIONS", 2)
    async with Stub() as stub, running(stub.url) as router:
        stub.gate.clear()
        replies = asyncio.gather(*(router.complete(ids(65, start)) for start in range(5)))
        await until(lambda: stub.active == 5)
        stub.gate.set()
        await replies
        await until(lambda: len(router.lines) == 5)
        assert len((await router.admin("/v1/decisions")).json["decisions"]) == 2
    assert {line["why"] for line in router.lines} == {"no_match"}


async def test_an_id_that_has_expired_is_called_that_until_it_too_makes_way(monkeypatch):
    async def codes(*names):
        replies = [await router.admin(f"/v1/decisions/{name}") for name in names]
        return [reply.error_code if reply.status == 404 else reply.json["request_id"] for reply in replies]

    monkeypatch.setattr(decisions, "MAX_DECISIONS", 1)
    monkeypatch.setattr(expired, "MAX_EXPIRED", 2)
    async with Stub() as stub, running(stub.url) as router:
        stub.gate.clear()
        outliving = asyncio.create_task(router.complete(ids(20), {"x-request-id": "first"}))
        await until(lambda: stub.active)
        later = asyncio.create_task(router.complete(ids(20), {"x-request-id": "second"}))
        await until(lambda: stub.active == 2)
        stub.gate.set()
        first, second = [(await reply).headers["x-request-id"] for reply in (outliving, later)]
        await until(lambda: len(router.lines) == 2)
        assert await codes(second[:8], "second", second[:7]) == [second, second, "unknown_decision"]
        assert await codes(first, first[:8], "first", first[:7]) == ["expired_decision"] * 3 + ["unknown_decision"]
        for _ in range(2):
            await decision_of(router, await router.complete(ids(20)))
        assert await codes(first, second) == ["unknown_decision", "expired_decision"]


@pytest.mark.parametrize(
    ("policy", "length", "picked_by", "words", "unit", "has_runner_up"),
    [
        ("round-robin", 65, "rotation", "next in turn", None, False),
        ("least-load", 65, "tie", "2 ranks had the lowest cost, and it was next in turn", "requests", False),
        ("threshold", 65, "longest_match", "longest match", "requests", False),
        ("threshold", 650, "short_match", "No match covered", "requests", True),
        (
            {"preset": "threshold", "picker": {"threshold": {"max_spread": 0}}},
            65,
            "imbalance",
            "balance",
            "requests",
            True,
        ),
        ("trtllm", 65, "lowest_cost", "lowest cost", "tokens", True),
        ("llm-d", 65, "lowest_cost", "lowest cost", "points", True),
        ({"preset": "default", "picker": {"softmax": {}}}, 65, "softmax", "at random", "seconds", False),
        ({"preset": "default", "max_active": 1}, 65, "only_rank", "No other rank", "seconds", False),
    ],
)
async def test_the_picker_gives_its_own_reason(policy, length, picked_by, words, unit, has_runner_up):
    async with Stub() as stub, running({"url": stub.url, "ranks": 2}, pool={"policy": policy}) as router:
        await decision_of(router, await router.complete(ids(65)))
        stub.gate.clear()
        busy = picked_by in ("short_match", "imbalance", "only_rank")
        replies = asyncio.gather(*(router.complete(ids(20, 2)) for _ in range(busy)))
        await until(lambda: stub.active == busy)
        said = (await router.admin("/v1/explain", completion(ids(length)))).json
        stub.gate.set()
        await replies
    assert (said["picked_by"], said["cost_unit"], said["runner_up"] is not None) == (picked_by, unit, has_runner_up)
    assert words in said["picker_reason"]
