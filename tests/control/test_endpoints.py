"""Endpoints that are added, replaced, drained and removed through the admin API."""

import asyncio

import pytest

from adp_router.control import keeper
from adp_router.proxy.worker import SetupError
from tests.support.processes import serving
from tests.support.routers import configuration, load, running, through
from tests.support.stubs import Stub
from tests.support.topologies import BASE, await_states, states
from tests.support.waiting import until

IN_TURN = {"model": BASE, "policy": "round-robin"}
TOKENS = {"tokens": {"admin": ["admin-token"], "read": ["read-token"], "peer": ["peer-token"]}}


@pytest.fixture
async def engines():
    async with Stub() as first, Stub() as second, Stub() as third:
        yield first, second, third


async def served_by(router, count=8):
    return {(await router.complete(f"prompt {number}")).rank for number in range(count)}


async def test_an_empty_router_refuses_until_it_is_filled_and_again_once_it_is_emptied(engines):
    async with running(pool=IN_TURN, wait=False) as router:
        assert (await router.complete("x")).error_code == "no_healthy_rank"
        assert (await router.admin("/readyz")).status == 503
        for route in ("/metrics", "/page/data", "/v1/ranks", "/v1/endpoints"):
            assert (await router.admin(route)).status == 200
        added = await router.put("a", engines[0].url, pool=BASE, ranks=2)
        assert (added.status, added.json["ranks"], added.json["origin"]) == (200, 2, "api")
        await await_states(router, "up", "up")
        assert await served_by(router) == {"a/0", "a/1"}
        assert (await router.admin("/readyz")).status == 200
        assert (await router.remove("a")).json["state"] == "removed"
        assert (await router.complete("x")).error_code == "no_healthy_rank"
        assert (await router.remove("a")).status == 404


@pytest.mark.parametrize("change", ["replace", "remove"])
async def test_requests_on_the_old_engine_go_on_to_their_end(engines, change):
    old, new, _ = engines
    async with running(old.url, pool=IN_TURN) as router:
        old.gate.clear()
        running_request = asyncio.create_task(router.complete("x"))
        await until(lambda: old.active)
        if change == "remove":
            assert (await router.remove("a")).json["active_requests"] == 1
        await router.put("a" if change == "replace" else "b", new.url)
        assert (await router.complete("y")).status == 200
        old.gate.set()
        assert (await running_request).status == 200
        assert (len(old.seen), len(new.seen)) == (1, 1)


async def test_setting_an_endpoint_again_keeps_what_is_known_of_it(engines):
    async with running(pool=IN_TURN, wait=False) as router:
        await router.put("a", engines[0].url)
        await router.complete("word " * 200)
        await router.put("a", engines[0].url, api_key="new-key")
        assert (await router.complete("word " * 200)).matched > 0
        assert engines[0].seen[-1].headers["authorization"] == "Bearer new-key"


@pytest.mark.slow
async def test_many_replicas_can_announce_themselves_at_once(engines, tmp_path):
    async with running(pool=IN_TURN, state={"folder": str(tmp_path)}, wait=False) as router:
        replies = await asyncio.gather(*(router.put(f"e{at}", engines[at % 3].url) for at in range(24)))
        assert {reply.status for reply in replies} == {200}
        assert len(await router.endpoints()) == 24


async def test_changes_and_drains_outlast_a_reload(engines):
    first, second, third = engines
    async with running(first.url, second.url, pool=IN_TURN) as router:
        await router.remove("a")
        await router.put("c", third.url, ranks=2)
        await router.admin("/v1/endpoints/b/drain", {})
        await router.admin("/v1/ranks/c/1/drain", {})
        await router.router.reload(load(configuration(first.url, second.url, pool={"model": BASE})))
        assert await router.endpoints("origin") == {"b": "file", "c": "api"}
        await await_states(router, "drained", "up", "drained")
        assert await served_by(router) == {"c/0"}


async def test_the_file_has_the_last_word_once_its_url_is_edited(engines):
    first, second, third = engines
    async with running(first.url, first.url, pool=IN_TURN) as router:
        await router.put("a", second.url)
        await router.remove("b")
        await router.router.reload(load(configuration(third.url, pool=IN_TURN)))
        assert await router.endpoints("url") == {"a": third.url}
        await router.router.reload(load(configuration(first.url, first.url, pool=IN_TURN)))
        assert await router.endpoints("url") == {"a": first.url, "b": first.url}


async def test_a_slip_in_the_pools_name_loses_no_endpoint(engines, caplog):
    async with running(pool=IN_TURN, wait=False) as router:
        await router.put("a", engines[0].url)
        await router.router.reload(load(configuration(pool={"model": "emulatde"})))
        assert await router.endpoints() == {}
        assert "kept aside" in caplog.text
        await router.router.reload(load(configuration(pool=IN_TURN)))
        assert (await router.complete("x")).rank == "a/0"


async def test_a_drain_covers_ranks_that_show_later_and_ends_with_another_server(engines):
    first, second, _ = engines
    async with running(first.url, pool=IN_TURN) as router:
        assert (await router.admin("/v1/endpoints/a/drain", {})).json["state"] == "drained"
        await router.put("a", first.url, ranks=3)
        assert await states(router) == ["drained"] * 3
        await router.admin("/v1/ranks/a/1/resume", {})
        await await_states(router, "drained", "up", "drained")
        await router.put("a", second.url, ranks=3)
        await await_states(router, "up", "up", "up")
        await router.put("a", first.url, ranks=3)
        await await_states(router, "up", "up", "up")


async def test_a_front_follows_the_changes_at_its_sidecar(engines):
    async with running(pool=IN_TURN, wait=False) as sidecar:
        async with running(through(sidecar), pool=IN_TURN, wait=False) as front:
            await sidecar.put("engine", engines[0].url, ranks=2)
            await await_states(front, "up", "up")
            assert await served_by(front) == {"a/0", "a/1"}
            await sidecar.admin("/v1/endpoints/engine/drain", {})
            await await_states(front, "drained", "drained", field="reason")


async def test_a_canary_joins_its_arm_and_can_be_taken_back(engines):
    pool = {"model": BASE, "arms": [{"name": "canary", "share": 0.5, "endpoints": []}]}
    async with running(engines[0].url, pool=pool) as router:
        assert await served_by(router) == {"a/0"}
        await router.put("c", engines[1].url, arm="canary")
        assert await router.endpoints("arm") == {"a": "control", "c": "canary"}
        await await_states(router, "up", "up")
        assert await served_by(router, 40) == {"a/0", "c/0"}
        assert (await router.put("d", engines[2].url, replica="c")).status == 409
        assert (await router.remove("c")).status == 200
        assert await served_by(router) == {"a/0"}


async def test_an_empty_pool_may_name_its_canary_beforehand(engines):
    pool = {"model": BASE, "arms": [{"name": "canary", "share": 0.5, "endpoints": ["c"]}]}
    async with running(pool=pool, wait=False) as router:
        await router.put("c", engines[0].url)
        await router.put("a", engines[1].url)
        assert await router.endpoints("arm") == {"c": "canary", "a": "control"}


@pytest.mark.parametrize(
    ("keys", "status", "words"),
    [
        ({"url": "https://127.0.0.1:1", "tls": {"ca": "ca.pem"}}, 422, "no file"),
        ({"url": "https://127.0.0.1:1", "tls": {"cert": "a.pem", "key": "b.pem"}}, 422, "no file"),
        ({"discover": {"selector": "a=b", "kubeconfig": "config"}}, 422, "only the configuration file"),
        ({"discover": None}, 422, "only the configuration file"),
        ({"api_key": "${ENGINE_KEY}"}, 422, "no variable"),
        ({"cache": {"token": "${ENGINE_KEY}"}}, 422, "no variable"),
        ({"url": "ftp://host"}, 422, "url: expected an HTTP URL"),
        ({"rank": 2}, 422, "did you mean ranks?"),
        ({"name": "other"}, 422, "the path gives the name"),
        ({"arm": "canary"}, 422, "no such arm"),
        ({"arm": ["canary"]}, 422, "no such arm"),
        ({"pool": 7}, 422, "pool"),
        ({"pool": "other"}, 404, BASE),
        ({"engine": "sglang", "role": "prefill"}, 409, "cannot transfer"),
    ],
)
async def test_a_bad_body_is_refused_and_changes_nothing(engines, keys, status, words):
    async with running(engines[0].url, pool=IN_TURN) as router:
        reply = await router.put("b", **{"url": engines[1].url} | keys)
        assert (reply.status, await router.endpoints()) == (status, {"a": "up"})
        assert words in reply.json["error"]["message"]


@pytest.mark.parametrize(("name", "body"), [("b", b"[]"), ("b", b"{"), ("b", b""), ("a b", {}), ("b/0", {}), ("", {})])
async def test_a_bad_name_or_no_object_is_refused(engines, name, body):
    async with running(pool=IN_TURN, wait=False) as router:
        sent = body if isinstance(body, bytes) else {"url": engines[0].url}
        assert (await router.admin(f"/v1/endpoints/{name}", sent, method="PUT")).status in (400, 422)
        assert await router.endpoints() == {}


async def test_a_reload_that_cannot_go_with_the_added_endpoints_is_refused(engines):
    async with running(pool=IN_TURN, wait=False) as router:
        await router.put("p", engines[0].url, role="prefill")
        with pytest.raises(SetupError, match="that the admin API has added"):
            await router.router.reload(load(configuration(pool=IN_TURN | {"transfer": {"protocol": "sglang"}})))
        assert list(await router.endpoints()) == ["p"]


async def test_what_is_discovered_can_be_drained_but_not_removed(engines):
    search = {"name": "e", "url": engines[0].url, "discover": {"source": "dns"}}
    async with running(search, pool=IN_TURN) as router:
        ((name, origin),) = (await router.endpoints("origin")).items()
        refused = [
            await router.remove(name),
            await router.put(name, engines[1].url),
            await router.put("e", engines[1].url),
        ]
        assert (origin, [reply.status for reply in refused]) == ("discovery", [409] * 3)
        await router.admin(f"/v1/endpoints/{name}/drain", {})
        await router.put("b", engines[1].url)
        assert (await router.endpoints())[name] == "drained"


async def test_with_several_pools_a_call_names_its_pool(engines):
    async with running(pools=[{"model": "one"}, {"model": "two"}], wait=False) as router:
        assert (await router.put("a", engines[0].url)).status == 422
        for pool, engine in zip(("one", "two"), engines, strict=False):
            await router.put("a", engine.url, pool=pool)
        assert (await router.remove("a")).status == 409
        assert (await router.remove("a?pool=one")).status == 200
        assert await router.endpoints("pool") == {"a": "two"}


async def test_the_number_of_endpoints_has_a_bound(engines, monkeypatch):
    monkeypatch.setattr(keeper, "MAX_CHANGES", 2)
    async with running(pool=IN_TURN, wait=False) as router:
        assert [(await router.put(name, engines[0].url)).status for name in "abca"] == [200, 200, 409, 200]
        await router.remove("b")
        assert (await router.put("c", engines[0].url)).status == 200


CHANGES = [
    ("PUT", "/v1/endpoints/b"),
    ("DELETE", "/v1/endpoints/a"),
    ("POST", "/v1/endpoints/a/drain"),
    ("POST", "/v1/broadcast"),
]


@pytest.mark.parametrize(("method", "route"), CHANGES)
async def test_only_an_admin_token_changes_the_fleet(engines, method, route):
    async with running({"url": engines[0].url, "api_key": "engine-key"}, pool=IN_TURN, admin=TOKENS) as router:
        for token, status in (("", 401), ("read-token", 403), ("peer-token", 403)):
            assert (await router.admin(route, {}, {"authorization": f"Bearer {token}"}, method)).status == status
        listed = await router.admin("/v1/endpoints", headers={"authorization": "Bearer read-token"})
        assert [one["state"] for one in listed.json["endpoints"]] == ["up"]
        assert b"engine-key" not in listed.body


@pytest.mark.parametrize(("method", "route"), CHANGES)
@pytest.mark.parametrize("headers", [{"sec-fetch-site": "cross-site"}, {"origin": "http://site.example:8081"}])
async def test_with_no_tokens_a_web_page_still_cannot(engines, method, route, headers):
    async with running(engines[0].url, pool=IN_TURN) as router:
        assert (await router.admin(route, {}, headers, method)).status == 403


@pytest.mark.slow
async def test_workers_follow_an_added_endpoint_and_its_engine(engines, tmp_path):
    async with serving(tmp_path, configuration(pool=IN_TURN, workers=2), wait=False) as router:
        await router.put("a", engines[0].url, engine="sglang")
        replies = await asyncio.gather(*(router.complete("x", model=f"{BASE}:tuned") for _ in range(8)))
        assert {reply.status for reply in replies} == {200}


async def test_an_earlier_canary_does_not_join_the_next_arm_of_that_name(engines):
    pool = {"model": BASE, "arms": [{"name": "canary", "share": 0.5, "endpoints": []}]}
    async with running(engines[0].url, pool=pool) as router:
        await router.put("c", engines[1].url, arm="canary")
        for later in (IN_TURN, pool):
            await router.router.reload(load(configuration(engines[0].url, pool=later)))
        assert await router.endpoints("arm") == {"a": "control", "c": "control"}


async def test_a_drain_ends_when_discovery_loses_its_endpoint(engines):
    async with running({"name": "e", "url": engines[0].url, "discover": {"source": "dns"}}, pool=IN_TURN) as router:
        (name,), (pool,) = await router.endpoints(), router.router.scheduler.pools
        await router.admin(f"/v1/endpoints/{name}/drain", {})
        (search,) = pool._discovery._searches.values()
        found = search.found
        search.take([])
        await until(lambda: not pool.fleet.drains)
        search.take(found)
        await await_states(router, "up")


async def test_an_engines_requests_still_count_after_its_keys_were_replaced(engines):
    async with running(engines[0].url, pool=IN_TURN) as router:
        engines[0].gate.clear()
        request = asyncio.create_task(router.complete("x"))
        await until(lambda: engines[0].active)
        assert (await router.put("a", engines[0].url, ranks=2)).json["active_requests"] == 1
        engines[0].gate.set()
        await request
