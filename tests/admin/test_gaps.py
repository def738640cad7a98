"""What the router does not know is shown as such: ranks that no probe asked, a refusal, a pool with no ranks."""

from aiohttp import web

from adp_router.discovery import dns
from tests.support.routers import ids, running
from tests.support.stubs import Stub
from tests.support.waiting import until

NOT_ASKED = {"source": "probe", "age_s": None, "doubt": "not_asked"}


def probed(stub, token):
    return {"url": stub.url, "cache": {"source": "probe", "token": token}}


async def decision_of(router, reply):
    await until(lambda: any(line["request_id"] == reply.headers["x-request-id"] for line in router.lines))
    return (await router.admin(f"/v1/decisions/{reply.headers['x-request-id']}")).json


def caches(decision):
    return {rank["id"]: rank["inputs"]["cache"] for rank in decision["ranks"]}


async def test_only_the_ranks_on_the_shortlist_are_said_to_be_probed():
    asked = set()

    async def probe(request):
        asked.add(request.headers["authorization"].removeprefix("Bearer "))
        return web.json_response({"ranks": [{"rank": 0, "matched_tokens": 0}]})

    async with Stub(routes={"/v1/probe": probe}) as stub:
        async with running(*(probed(stub, f"{name}/0") for name in "abcdefghij"), pool={"max_probes": 7}) as router:

            async def foretold():
                return (await router.admin("/v1/explain", {"prompt": ids(600)})).json

            async def past():
                return await decision_of(router, await router.complete(ids(600)))

            for explanation in (foretold, past):
                asked.clear()
                inputs = caches(await explanation())
                assert 0 < len(asked) < len(inputs)
                assert {name for name, cache in inputs.items() if cache["age_s"] is not None} == asked
                assert all(inputs[name] == NOT_ASKED for name in inputs.keys() - asked)


async def test_an_endpoint_that_is_down_is_not_said_to_be_probed():
    routes = {"/v1/probe": {"ranks": [{"rank": 0, "matched_tokens": 0}]}}
    async with Stub(routes=routes) as up, Stub(routes=routes) as down:
        async with running(probed(up, "t"), probed(down, "t")) as router:
            await down.close()
            await until(lambda: not router.router.scheduler.pools[0].fleet.endpoints[1].healthy)
            inputs = caches(await decision_of(router, await router.complete(ids(65))))
    assert (inputs["a/0"]["doubt"], inputs["b/0"]) == (None, NOT_ASKED)


async def test_a_refused_request_has_every_field_of_a_placed_one():
    async with Stub() as stub, running(stub.url) as router:
        placed = await decision_of(router, await router.complete(ids(65)))
        await router.admin("/v1/ranks/a/0/drain", {})
        refused = await decision_of(router, await router.complete(ids(65)))
    assert (refused["chosen"], refused["outcome"]["status"]) == (None, 503)
    assert refused.keys() == placed.keys()


async def test_the_page_warns_of_a_pool_in_which_nothing_is_found(monkeypatch):
    async def nothing(host):
        return []

    monkeypatch.setattr(dns, "resolve", nothing)
    async with running({"url": "http://localhost:1", "discover": {"source": "dns"}}, wait=False) as router:
        (warning,) = (await router.admin("/page/data")).json["warnings"]
    assert "has no ranks" in warning
