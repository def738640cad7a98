"""A router that follows pods through a mock API server."""

import asyncio
import json
import ssl

import pytest
import trustme
from aiohttp import web

from adp_router.discovery import watch
from tests.support.apiserver import ApiServer, pod
from tests.support.discovering import A, B, C, settles_on, template
from tests.support.routers import configuration, ids, load, running, through
from tests.support.waiting import until

EXPIRED = json.dumps({"type": "ERROR", "object": {"status": "Failure", "code": 410}}).encode() + b"\n"


async def test_ready_pods_are_routed_to_and_others_are_not(api, engines):
    api.page_size = 2
    api.put(pod("starting", B, ready=False), pod("unplaced", None), pod("done", B, phase="Succeeded"), pod("a", A))
    async with running(template(engines, api.discover())) as client:
        await settles_on(client, "a")
        assert (await client.complete(ids(64))).rank == "e.a/0"
        api.put(pod("starting", B), pod("a", A, ready=False))
        await settles_on(client, "starting")
        assert (await client.complete(ids(64))).rank == "e.starting/0"
    assert [len(engine.seen) for engine in engines] == [1, 1, 0]
    assert {query["labelSelector"] for query in api.queries} == {"app=engine"}


async def test_a_terminating_pod_finishes_its_requests_and_gets_no_more(api, engines):
    api.put(pod("a", A))
    engines[0].gate.clear()
    async with running(template(engines, api.discover())) as client:
        request = asyncio.create_task(client.complete(ids(64)))
        await until(lambda: engines[0].active)
        api.put(pod("a", A, deletionTimestamp="2026-01-01T00:00:00Z"), pod("b", B))
        await settles_on(client, "b")
        assert (await client.complete(ids(64))).rank == "e.b/0"
        engines[0].gate.set()
        assert (await request).status == 200
        await until(client.is_idle)


@pytest.mark.parametrize("ending", ["drop", EXPIRED, b"<html>\n", b"x" * 2**23], ids=["drop", "410", "junk", "long"])
async def test_a_deletion_that_the_watch_missed_is_found_by_listing_again(api, engines, ending):
    api.put(pod("a", A), pod("b", B))
    async with running(template(engines, api.discover())) as client:
        await until(lambda: api.watches)
        del api.pods["b"]
        api.send(ending)
        await settles_on(client, "a")
        assert api.lists == 2


async def test_a_watch_that_cannot_be_resumed_leads_to_a_new_list(api, engines):
    api.put(pod("a", A), pod("b", B))
    async with running(template(engines, api.discover())) as client:
        await until(lambda: api.watches)
        api.send("end")
        api.delete("b")
        await settles_on(client, "a")


async def test_a_watch_resumes_from_its_bookmark_with_the_newest_token(api, engines):
    api.put(pod("a", A))
    async with running(template(engines, api.discover())):
        await until(lambda: api.watches)
        version = api.announce("BOOKMARK", {"metadata": {}})
        api.token = "second-token"
        api.discover()
        api.send("end")
        await until(lambda: len(api.queries) == 3 and api.watches)
    assert (api.lists, api.queries[-1]["resourceVersion"]) == (1, version)


async def test_a_silent_watch_is_given_up(api, engines, monkeypatch):
    monkeypatch.setattr(watch, "_WATCH_S", 0)
    monkeypatch.setattr(watch, "_WATCH_GRACE_S", 0.1)
    api.put(pod("a", A), pod("b", B))
    async with running(template(engines, api.discover())) as client:
        del api.pods["b"]
        await settles_on(client, "a")


async def test_without_the_api_server_endpoints_stay_and_a_dead_one_is_still_dropped(api, engines, caplog):
    api.put(pod("a", A), pod("b", B))
    async with running(template(engines, api.discover())) as client:
        await api.close()
        await until(lambda: "2 known endpoint(s) stay" in caplog.text)
        await engines[1].close()
        assert {(await client.complete(ids(64, start))).rank for start in range(8)} == {"e.a/0"}

        async def is_down():
            return not (await client.ranks())["e.b/0"]["healthy"]

        await until(is_down)
        api.delete("b")
        await api.start()
        await settles_on(client, "a")


@pytest.mark.parametrize(
    ("status", "body", "advice"),
    [(403, "", "list and watch"), (500, "", "its health"), (200, "{}", "not about pods"), (200, "", "not about pods")],
)
async def test_a_list_that_fails_half_way_changes_nothing(api, engines, caplog, status, body, advice):
    api.page_size = 1
    api.put(pod("a", A), pod("b", B))
    async with running(template(engines, api.discover())) as client:
        await until(lambda: api.watches)
        api.fault = lambda query: web.Response(status=status, text=body) if "continue" in query else None
        api.send(EXPIRED)
        await until(lambda: api.lists > 4)
        assert list(await client.ranks()) == ["e.a/0", "e.b/0"]
    assert caplog.text.count(advice) == 1


@pytest.mark.parametrize("change", ["replaced", "restarted", "relabelled"])
async def test_what_was_learned_of_a_pod_lasts_as_long_as_its_process(api, engines, change):
    api.put(first := pod("a", A))
    async with running(template(engines, api.discover())) as client:
        await client.complete(ids(256))
        assert (await client.complete(ids(256))).matched
        same_pod = {} if change == "replaced" else {"uid": first["metadata"]["uid"]}
        api.put(pod("a", A, restarts=int(change == "restarted"), labels={"x": "y"}, **same_pod), pod("b", B))
        await settles_on(client, "a", "b")
        assert bool((await client.ranks())["e.a/0"]["known_blocks"]) == (change == "relabelled")


async def test_the_pods_of_a_replica_come_and_go_together_and_are_pinned_by_their_index(api, engines):
    def member(name, address, replica, index, **keys):
        return pod(name, address, labels={"group": replica, "index": index}, **keys)

    api.put(member("a0", A, "a", "0"), member("a1", B, "a", "1", ready=False), member("b0", C, "b", "0"))
    discover = api.discover(replica_label="group", index_label="index")
    async with running(template(engines, discover, ranks=2), trust_client_pins=True) as client:
        await settles_on(client, "b0")
        api.put(member("a1", B, "a", "1"))
        await settles_on(client, "a0", "a1", "b0")
        assert [rank["replica"] for rank in (await client.ranks()).values()] == ["e.a"] * 4 + ["e.b"] * 2
        assert (await client.complete(ids(64), headers={"x-data-parallel-rank": "3"})).rank == "e.a1/1"
    assert engines[1].seen[0].pin == "3"


async def test_a_terminating_pod_takes_its_replica_with_it(api, engines):
    ours, other = {"group": "a"}, {"group": "b"}
    api.put(pod("a0", A, labels=ours), pod("a1", B, labels=ours), pod("b0", C, labels=other))
    async with running(template(engines, api.discover(replica_label="group"))) as client:
        await settles_on(client, "a0", "a1", "b0")
        api.put(pod("a1", B, labels=ours, deletionTimestamp="2026-01-01T00:00:00Z"))
        await settles_on(client, "b0")


async def test_beyond_the_limit_those_in_use_stay(api, engines, caplog):
    api.put(pod("b", B), pod("c", C))
    async with running(template(engines, api.discover(max_endpoints=2))) as client:
        api.put(pod("a", A))
        await until(lambda: "raise discover.max_endpoints" in caplog.text)
        await settles_on(client, "b", "c")
        api.delete("c")
        await settles_on(client, "a", "b")


async def test_a_pool_with_no_ranks_answers_on_every_route(api, engines):
    async with running(template(engines, api.discover(), cache={"source": "probe"}), wait=False) as client:
        for _ in range(2):
            await until(lambda: api.watches)
            assert (await client.complete(ids(64))).error_code == "no_healthy_rank"
            assert (await client.post({"messages": [{"role": "user", "content": "hi"}]})).status == 503
            assert (await client.call("GET", client.url + "/v1/models")).json["data"] == []
            assert (await client.admin("/v1/probe", {"model": "m", "tokens_b64": "AQAAAA=="})).json == {"ranks": []}
            statuses = [(await client.admin(route)).status for route in ("/healthz", "/readyz", "/metrics")]
            assert statuses == [200, 503, 200]
            api.put(pod("a", A))
            await settles_on(client, "a")
            assert (await client.complete(ids(64))).status == 200
            await until(lambda: client.router.scheduler.catalog.is_ready)
            api.delete("a")
            await settles_on(client)


async def test_a_sidecar_with_no_ranks_is_used_once_it_has_some(api, engines):
    async with running(template(engines, api.discover(), ranks=2), wait=False) as sidecar:
        endpoint = through(sidecar)
        async with running(endpoint, wait=False) as front:
            assert (await front.complete(ids(64))).status == 503
            for _ in range(2):
                api.put(pod("a", A))
                await until(lambda: front.router.scheduler.pools[0].prober.targets[0].hello)
                await until(front.is_healthy)
                assert (await front.complete(ids(64))).status == 200
                assert list(await front.ranks()) == ["a/0", "a/1"]
                api.delete("a")
                await settles_on(sidecar)
                assert (await front.complete(ids(64))).status == 503
                await until(lambda: not front.router.scheduler.catalog.is_ready)


@pytest.mark.parametrize("selector", ["app=engine", "app=other"])
async def test_a_reload_keeps_what_was_found_even_with_the_api_server_down(api, engines, selector):
    api.put(pod("a", A))
    async with running(template(engines, api.discover())) as client:
        await client.complete(ids(256))
        await api.close()
        changed = template(engines, api.discover(selector=selector), api_key="new-key")
        await client.router.reload(load(configuration(changed)))
        assert (await client.complete(ids(256))).matched
        assert engines[0].seen[-1].headers["authorization"] == "Bearer new-key"
        api.put(pod("b", B))
        await api.start()
        await settles_on(client, "a", "b")
        assert api.queries[-1]["labelSelector"] == selector


async def test_a_reload_without_the_template_ends_its_watch(api, engines):
    api.put(pod("b", B))
    async with running(template(engines, api.discover())) as client:
        await until(lambda: api.watches)
        await client.router.reload(load(configuration(engines[0].url)))
        await until(lambda: not api.watches)
        assert list(await client.ranks()) == ["a/0"]


async def test_an_endpoint_that_is_written_out_is_not_found_again(api, engines):
    api.put(pod("first", A), pod("second", B))
    async with running(engines[0].url, template(engines, api.discover())) as client:
        await settles_on(client, "a", "second")


async def test_a_pod_uses_its_service_account_as_it_rotates(engines, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(A).configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    (tmp_path / "namespace").write_text("llm")
    async with ApiServer(tmp_path, context) as api:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", A)
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api.port))
        (tmp_path / "token").write_text(api.token)
        api.put(pod("a", A))
        async with running(template(engines, {"selector": "app=engine"})) as client:
            await until(lambda: api.watches)
            api.token = "second-token"
            (tmp_path / "token").write_text(api.token)
            api.send("end")
            api.put(pod("b", B))
            await settles_on(client, "a", "b")


async def test_outside_a_pod_the_log_asks_for_a_kubeconfig(engines, caplog):
    async with running(template(engines, {"selector": "app=engine"}), wait=False):
        await until(lambda: "set discover.kubeconfig" in caplog.text)


async def test_a_broken_kubeconfig_is_not_quoted(engines, tmp_path, caplog):
    (path := tmp_path / "kubeconfig").write_text("users: [{name: a, user: {token: hunter2}")
    async with running(template(engines, {"selector": "app=engine", "kubeconfig": str(path)}), wait=False):
        await until(lambda: "the kubeconfig cannot be used" in caplog.text)
    assert "hunter2" not in caplog.text
