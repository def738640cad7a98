"""A web page may do through the router what the engines let it do."""

import asyncio

import pytest

from tests.support.routers import CHAT, running
from tests.support.servers import ACME, PAGE, TENANTS, Server, fronting, pools_of
from tests.support.topologies import await_states
from tests.support.waiting import Clock, until

ALLOWED = "access-control-allow-origin"
OTHER = "https://other.example"


async def preflight(router, path=CHAT, origin=PAGE, **more):
    asked = {"origin": origin, "access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    return await router.call("OPTIONS", router.url + path, more.pop("body", None), asked | more)


async def granted(router, origin=PAGE, path="/v1/models"):
    return (await router.call("GET", router.url + path, None, {"origin": origin})).headers.get(ALLOWED)


@pytest.mark.parametrize("settings", [{}, {"tenants": TENANTS}], ids=["anonymous", "tenant"])
@pytest.mark.parametrize("way", ["direct", "sidecar", "stranger"])
async def test_the_engines_decide_for_preflights_their_replies_and_the_routers_own(servers, way, settings):
    async with fronting(pools_of(*servers), way, **settings) as router:
        for path in (CHAT, "/v1/models", "/v1/responses/resp_1/cancel", "/tokenize"):
            reply = await preflight(router, path)
            assert (reply.status, reply.headers[ALLOWED]) == (200, PAGE)
            assert reply.headers["access-control-allow-headers"] == "x-api-key"
        assert (await preflight(router, origin=OTHER)).status == 400
        for origin, wanted in ((PAGE, [PAGE]), (OTHER, [])):
            page = {"origin": origin}
            replies = [await router.complete("x", page | ACME, model=model) for model in ("one", "lost")]
            replies += [
                await router.call("GET", router.url + path, None, page) for path in ("/v1/models", "/health", "/x")
            ]
            assert [reply.headers.getall(ALLOWED, []) for reply in replies] == [wanted] * 5
            assert {"access-control-allow-credentials" in reply.headers for reply in replies} == {bool(wanted)}
            assert replies[1].headers["vary"] == "Origin"


async def test_a_preflight_with_no_key_takes_nothing_else_to_an_engine():
    async with Server() as engine, running(engine.url, tenants=TENANTS) as router:
        assert (await preflight(router, f"{CHAT}?a=b", body={"prompt": "x"}, cookie="c")).status == 200
        (seen,) = engine.seen
        assert (await preflight(router, "/reset_prefix_cache")).status == 404
    assert (seen.path, seen.body, "cookie" in seen.headers) == (CHAT, b"", False)
    assert "/reset_prefix_cache" not in [seen.path for seen in engine.seen]


async def test_a_page_that_one_pool_allows_may_call(servers):
    servers[2].origin = OTHER
    async with running(pools=pools_of(*servers)) as router:
        assert (await preflight(router, origin=OTHER)).status == 200
        assert len(servers[0].seen + servers[1].seen) == 1
        assert await granted(router, OTHER) == OTHER


async def test_a_verdict_is_kept_for_a_minute_and_for_as_long_as_no_engine_answers():
    clock = Clock()
    async with Server() as engine, running(engine.url, clock=clock) as router:
        assert await granted(router) == PAGE
        engine.origin = OTHER
        assert (await granted(router), len(engine.seen)) == (PAGE, 1)
        clock.now_s += 61
        assert (await granted(router), await granted(router, OTHER)) == (PAGE, OTHER)  # the old one, while it asks

        async def is_renewed():
            return await granted(router) is None

        await until(is_renewed)
        await engine.close()
        await await_states(router, "down")
        clock.now_s += 61
        reply = await router.complete("x", {"origin": OTHER})
    assert (reply.status, reply.headers[ALLOWED]) == (503, OTHER)


async def test_only_so_many_origins_are_kept_and_an_odd_one_is_not_asked_about():
    async with Server() as engine, running(engine.url) as router:
        assert [await granted(router, origin, "/x") for origin in ("é", "x" * 1000)] == [None, None]
        assert not engine.seen
        for origin in (PAGE, *(f"https://{number}.example" for number in range(256)), PAGE):
            await granted(router, origin, "/x")
    assert [seen.headers["origin"] for seen in engine.seen].count(PAGE) == 2


async def test_many_new_origins_at_once_cost_the_engines_few_calls():
    async with Server() as engine, running(engine.url) as router:
        await asyncio.gather(*(router.router.scheduler.cors_headers(f"https://{at}.example") for at in range(100)))
    assert len(engine.seen) == 8
