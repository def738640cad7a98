"""A stored response is found wherever it is, and only by the tenant that made it."""

import json

import pytest

from adp_router.request.responses import StoredSealer
from adp_router.request.tenants import Tenant
from tests.support.processes import serving
from tests.support.routers import configuration, running
from tests.support.servers import ACME, RESPONSES, TENANTS, ZETA, fronting, pools_of
from tests.support.stubs import never
from tests.support.topologies import answering, await_states
from tests.support.waiting import until
from tests.support.wire import exchange

CALLS = [("GET", ""), ("GET", "?stream=true"), ("GET", "/input_items"), ("POST", "/cancel"), ("DELETE", "")]


async def start(router, model="one", **fields):
    return (await router.post({"model": model, "input": "x", "background": True, **fields}, RESPONSES, ACME)).json["id"]


async def ask(router, name, method="GET", ending="", key=ACME):
    return await router.call(method, f"{router.url}{RESPONSES}/{name}{ending}", None, key)


@pytest.mark.parametrize("settings", [{}, {"tenants": TENANTS}], ids=["anonymous", "tenant"])
@pytest.mark.parametrize("way", ["direct", "sidecar", "stranger"])
async def test_routers_that_never_saw_a_response_reach_it(servers, way, settings):
    async with fronting(pools_of(*servers), way, **settings) as earlier:
        names = [await start(earlier, model) for model in ("one", "one", "two")]
    assert [len(server.stored) for server in servers] == [1, 1, 1]
    async with fronting(pools_of(*servers), way, **settings) as router:
        for name in names:
            fetched, resumed, items, cancelled, deleted = [await ask(router, name, *call) for call in CALLS]
            assert fetched.json["id"] == cancelled.json["id"] == deleted.json["id"] == name
            assert (resumed.body.count(f'"{name}"'.encode()), items.json) == (2, {"data": "x"})
            assert (fetched.json["status"], cancelled.json["status"]) == ("queued", "cancelled")
            assert (await ask(router, name)).error_code == "not_here"
        assert await router.is_idle()
        assert await router.is_healthy()


@pytest.mark.slow
async def test_any_worker_reaches_it(servers, tmp_path):
    async with serving(tmp_path, configuration(pools=pools_of(*servers), workers=2, tenants=TENANTS)) as router:
        for model in ("one", "two") * 3:
            name, key = await start(router, model), ACME | {"connection": "close", "origin": servers[0].origin}
            assert [(await ask(router, name, *call, key)).status for call in CALLS] == [200] * len(CALLS)
        refused = await ask(router, "resp_lost", key=key)
    assert (refused.status, refused.headers["access-control-allow-origin"]) == (404, servers[0].origin)


async def test_a_server_is_searched_for_once_and_its_answer_stands(servers):
    servers[2].stored["resp_c0"] = {"id": "resp_c0", "status": "cancelled"}
    async with running(pools=pools_of(*servers)) as router:
        assert (await ask(router, "resp_c0", "POST", "/cancel")).error_code == "too_late"
        assert (await ask(router, "resp_c0")).rank == "c/0"
        assert (await ask(router, "resp_c0", "POST", "/cancel")).error_code == "too_late"
    assert [len(server.seen) for server in servers] == [2, 2, 3]


async def test_the_search_goes_past_servers_that_store_none(servers):
    a, b, c = servers
    a.routes[f"{RESPONSES}/resp_c0"], b.routes[f"{RESPONSES}/resp_c0"] = answering(400), answering(500)
    c.stored["resp_c0"] = {"id": "resp_c0"}
    async with running(pools=pools_of(*servers), retry={"attempts": 1}) as router:
        assert (await ask(router, "resp_c0")).status == 200


@pytest.mark.parametrize("way", ["direct", "sidecar"])
async def test_a_drained_server_is_still_asked_and_one_that_is_down_is_no_404(servers, way):
    async with fronting(pools_of(*servers), way) as router:
        reply = await router.post({"model": "two", "input": "x"}, RESPONSES)
        await router.admin(f"/v1/ranks/{reply.rank}/drain", {})
        await await_states(router, "up", "up", "drained")
        assert (await ask(router, reply.json["id"])).status == 200
        await router.admin(f"/v1/ranks/{reply.rank}/resume", {})
        await servers[2].close()
        await await_states(router, "up", "up", "down")
        assert (await ask(router, reply.json["id"])).error_code == "no_healthy_rank"


async def test_another_tenant_reaches_no_engine(servers):
    async with running(pools=pools_of(*servers), tenants=TENANTS) as router:
        name = await start(router)
        for call in CALLS:
            assert (await ask(router, name, *call, {})).status == 401
            for guess, key in ((name, ZETA), (name.rpartition("_")[0], ACME)):
                assert (await ask(router, guess, *call, key)).status == 404
        for route in ("input_tokens", "compact"):
            body = {"model": "one", "previous_response_id": name}
            assert (await router.post(body, f"{RESPONSES}/{route}", ZETA)).status == 404
        assert sum(len(server.seen) for server in servers) == 1
        counted = await router.post(body, f"{RESPONSES}/input_tokens", ACME)
    (home,) = (server for server in servers if server.stored)
    assert (counted.json["served_by"], home.seen[-1].json["previous_response_id"]) == (home.name, *home.stored)


async def test_a_tenant_walks_its_chain_and_gets_no_other_id_sealed(servers):
    theirs = {"id": "resp_theirs", "previous_response_id": "resp_theirs"}
    async with running(servers[0].url, tenants=TENANTS) as router:
        first = await start(router)
        second = await start(router, previous_response_id=first, metadata=theirs, input=[theirs])
        fetched = (await ask(router, second)).json
        assert (fetched["previous_response_id"], fetched["metadata"]) == (first, theirs)
        assert (await ask(router, second, ending="/input_items")).json == {"data": [theirs]}
        resumed = await ask(router, second, ending="?stream=true&other=1&starting_after=0")
    item, last = (json.loads(event.removeprefix(b"data:")) for event in resumed.body.split(b"\n\n")[:-1])
    assert (item["item"]["id"], last["response"]) == ("msg_1", fetched)
    assert servers[0].seen[-1].path == f"{RESPONSES}/resp_a1?stream=true&starting_after=0"


async def test_fetching_counts_no_tokens_and_logs_no_id(servers):
    async with running(servers[0].url) as router:
        name = await start(router)
        for call in CALLS[:2]:
            await ask(router, name, *call)
    facts = [(line["route"], line["output_tokens"], line["ttft_ms"], line["status"]) for line in router.lines[1:]]
    assert facts == [("/v1/responses/{id}", None, None, 200)] * 2


@pytest.mark.parametrize("name", ["..", "%2e%2e", "a%2f..%2f..%2f..%2fsleep", "a/b", "a" * 300, ""], ids=len)
async def test_an_id_cannot_make_another_path(servers, name):
    async with running(servers[0].url) as router:
        answer = await exchange(router.url, f"POST {RESPONSES}/{name}/cancel HTTP/1.0\r\n\r\n".encode())
    assert (answer[9:12], servers[0].seen) == (b"404", [])


@pytest.mark.parametrize("form", [b"%b", b'event: x\ndata: {"response": %b}\n\n'], ids=["whole", "stream"])
def test_ids_are_sealed_wherever_the_reply_is_cut(form):
    tenant, text = Tenant("acme", None, frozenset(), (b"secret",)), b'{"id": "%b", "previous_response_id": "%b"}'
    reply, wanted = form % (text % (b"b", b"a")), form % (text % (b"b_sealed", tenant.seal("a").encode()))
    for cut in range(len(reply) + 1):
        sealer = StoredSealer(tenant, "b", "b_sealed")
        assert sealer.feed(reply[:cut]) + sealer.feed(reply[cut:]) + sealer.rest() == wanted


def test_a_long_response_is_not_held_whole():
    sealer = StoredSealer(Tenant("acme", None, frozenset(), (b"secret",)), "b", "b_sealed")
    assert sealer.feed(b'{"id": "b", "text": "' + b"x" * 5 * 2**20).startswith(b'{"id": "b_sealed"')
    assert len(sealer.rest()) < 1024


async def test_a_search_passes_a_stuck_server(servers, monkeypatch):
    monkeypatch.setattr("adp_router.proxy.delivery._STORED_ANSWER_S", 2.0)
    stuck, home, _ = servers
    stuck.routes[f"{RESPONSES}/resp_1"], home.stored["resp_1"] = never, {"id": "resp_1"}
    async with fronting(pools_of(stuck, home)) as router:
        await router.admin(f"/v1/endpoints/{home.name}/drain", {})  # so that it is asked last
        assert (await ask(router, "resp_1")).status == 200


async def test_a_search_is_no_retry_on_the_page_and_has_no_decision(servers):
    async with fronting(pools_of(*servers)) as router:
        servers[2].stored["resp_1"] = {"id": "resp_1"}
        reply = await ask(router, "resp_1")
        assert (await until(lambda: router.lines))[0]["attempts"] == 3
        assert (await router.admin("/page/data")).json["warnings"] == []
        assert (await router.admin(f"/v1/decisions/{reply.headers['x-request-id']}")).error_code == "unknown_decision"
