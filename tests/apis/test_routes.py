"""Which of an engine's routes clients reach with no configuration."""

import asyncio
import json

import pytest

from adp_router.request.routes import ADMINISTERING, Routes
from tests.support.routers import CHAT, running
from tests.support.servers import ACME, TENANTS, Server, fronting, pools_of
from tests.support.stubs import Stub, never
from tests.support.topologies import answering
from tests.support.waiting import until
from tests.support.wire import exchange, post_head

COUNT = "/v1/messages/count_tokens"
UNCACHED = [COUNT, "/v1/responses/input_tokens", "/tokenize", "/detokenize", "/v1/tokenize"]
SALTED = ["/v1/responses/compact", "/pooling", "/classify", "/score", "/v1/score", "/rerank", "/v2/rerank"]
SHARED = ["/generate", "/encode", "/v1/audio/transcriptions", "/v1/chat/completions/batch", "/invocations"]


@pytest.mark.parametrize("way", ["direct", "sidecar", "stranger"])
async def test_a_route_reaches_the_pool_of_its_model_byte_for_byte(servers, way):
    routes, body = UNCACHED + SALTED + SHARED, b'{"model":  "two"}'
    async with fronting(pools_of(*servers), way) as router:
        assert [(await router.post(body, f"{route}?beta=true")).json for route in routes] == [{"served_by": "c"}] * len(
            routes
        )
        assert (await router.call("GET", f"{router.url}/version")).json == {"version": "0.32.0"}
        assert await router.is_idle()
    assert [(seen.path, seen.body) for seen in servers[2].seen] == [(f"{route}?beta=true", body) for route in routes]


async def test_a_tenant_reaches_only_routes_on_which_it_stays_apart():
    async with Server() as engine, running(engine.url, tenants=TENANTS) as router:
        for route in UNCACHED + SALTED:
            assert (await router.post({"model": "one"}, route)).status == 401
            assert (await router.post({"model": "one", "priority": -9}, route, ACME)).status == 200
            assert set(engine.seen.pop().json) == {"model", *["cache_salt"] * (route in SALTED)}
        for route in SHARED:
            assert (await router.post({"model": "one"}, route, ACME)).error_code == "isolation_unavailable"
        named = {"content": [{"type": "image_url", "uuid": "theirs"}]}
        for body in ({"query": named}, {"documents": ["x", named]}):
            assert (await router.post(body, "/rerank", ACME)).error_code == "cannot_isolate"
    assert not engine.seen


@pytest.mark.parametrize(
    ("engine", "version", "lifted", "status"),
    [
        ("vllm", "0.31.0", {}, 403),
        ("sglang", "0.32.0", {}, 403),
        ("openai", "0.32.0", {}, 403),
        ("sglang", "0.32.0", {"allow_unsalted": ["sglang"]}, 200),
    ],
)
async def test_a_tenant_scores_only_on_an_engine_that_takes_the_salt(engine, version, lifted, status):
    async with Server(version=version) as server:
        async with running({"url": server.url, "engine": engine}, tenants=TENANTS | lifted) as router:
            assert (await router.post({"query": "x"}, "/v1/rerank", ACME)).status == status
            assert (await router.post({"prompt": "x"}, "/tokenize", ACME)).status == 200


@pytest.mark.parametrize("settings", [{}, {"tenants": TENANTS}], ids=["anonymous", "tenant"])
async def test_no_client_administers_an_engine(settings):
    async with Server() as engine, running(engine.url, **settings) as router:
        for route in ADMINISTERING:
            for method in ("GET", "POST"):
                reply = await router.call(method, router.url + route, {}, ACME)
                assert (reply.status, "/v1/broadcast" in reply.json["error"]["message"]) == (404, True)
    assert not engine.seen


async def test_an_administering_route_that_is_listed_works_with_a_warning(caplog):
    async with Server() as engine, running(engine.url, forward_routes=["/reset_prefix_cache", "/tokenize"]) as router:
        assert (await router.post({}, "/reset_prefix_cache")).status == 200
    (warning,) = (message for message in caplog.messages if "/v1/broadcast" in message)
    assert "/reset_prefix_cache" in warning


def test_listing_a_route_of_the_routers_own_changes_nothing():
    assert Routes([CHAT, "/health", "/v1/models"]).exact == Routes([]).exact


async def test_tokens_are_counted_while_every_rank_is_full_and_charge_no_load():
    pool = {"policy": {"preset": "least-load", "max_active": 1}}
    async with Stub(never, {"/tokenize": {"count": 1}}) as engine, running(engine.url, pool=pool) as router:
        replies = [asyncio.create_task(router.complete("x")) for _ in range(2)]
        await until(lambda: router.metric("adp_waiting_requests"))
        reply = await router.post({"prompt": "x"}, "/tokenize")
        assert (reply.json, reply.rank, await router.active()) == ({"count": 1}, "a/0", [1])
        for waiting in replies:
            waiting.cancel()
        await until(router.is_idle)


@pytest.mark.parametrize("route", ["/tokenize", "/rerank"])
async def test_a_failure_is_retried_and_a_bad_request_is_not(route):
    async with Stub(answering(503)) as a, Stub() as b, running(a.url, b.url) as router:
        assert {(await router.post({}, route)).status for _ in range(8)} == {200}
        a.reply = b.reply = answering(400)
        a.seen, b.seen = [], []
        assert (await router.post({}, route)).status == 400
    assert len(a.seen + b.seen) == 1


@pytest.mark.parametrize("settings", [{}, {"tenants": TENANTS}], ids=["anonymous", "tenant"])
async def test_a_pool_with_no_endpoint_gives_a_clear_error(settings):
    async with Server() as engine, running(engine.url, pool={"model": "one"}, **settings) as router:
        stored = (await router.post({"input": "x"}, "/v1/responses", ACME)).json["id"]
        router.router.scheduler.pools[0].vacate()
        replies = [await router.post({}, route, ACME) for route in ("/tokenize", "/rerank")]
        replies += [
            await router.call("GET", router.url + path, None, ACME) for path in ("/version", f"/v1/responses/{stored}")
        ]
        assert [reply.error_code for reply in replies] == ["no_healthy_rank"] * 4
        assert (await router.post({}, COUNT, ACME)).json["error"]["type"] == "overloaded_error"
        assert (await router.call("GET", f"{router.url}/v1/models/one", None, ACME)).json["id"] == "one"


async def test_a_model_is_described_by_its_name():
    async with Server(model="org/one") as engine, running(engine.url) as router:
        for name in ("org/one", "org%2Fone"):
            request = f"GET /v1/models/{name} HTTP/1.0\r\n\r\n".encode()
            assert json.loads((await exchange(router.url, request)).partition(b"\r\n\r\n")[2])["max_model_len"] == 8
        assert (await router.call("GET", f"{router.url}/v1/models/lost")).error_code == "model_not_found"
        head = await router.call("HEAD", f"{router.url}/v1/models")
    assert (head.status, head.body) == (200, b"")


async def test_http_is_spoken_as_its_standard_asks():
    async with Server() as engine, running(engine.url) as router:
        for method, path, allowed in (
            ("GET", CHAT, "POST"),
            ("OPTIONS", CHAT, "POST"),
            ("PUT", "/health", "GET, HEAD"),
        ):
            reply = await router.call(method, router.url + path)
            assert (reply.status, reply.headers["allow"]) == (405, allowed)
        whole_url = await exchange(router.url, post_head(2, path=f"{router.url}/v1/completions?a=b") + b"{}")
        compressed = await exchange(router.url, post_head(2, "content-encoding: br") + b"{}")
    assert (whole_url[9:12], compressed[9:12]) == (b"200", b"415")
    assert [seen.path for seen in engine.seen] == ["/v1/completions?a=b"]


@pytest.mark.parametrize("way", ["direct", "sidecar"])
async def test_replies_of_messages_name_the_request_as_its_sdk_expects(servers, way):
    async with fronting(pools_of(*servers), way) as router:
        for route in ("/v1/messages", COUNT):
            for model in ("one", "lost"):
                reply = await router.post({"model": model, "messages": []}, route)
                assert reply.headers.getall("request-id") == [reply.headers["x-request-id"]]
            assert (reply.json["type"], reply.json["error"]["type"]) == ("error", "not_found_error")
