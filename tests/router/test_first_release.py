"""Release 0.1.0 as a front before today's sidecar, and as a sidecar behind today's front."""

import asyncio
import math
from contextlib import asynccontextmanager

import pytest

from adp_router.sim.emulator import Emulator
from tests.support.processes import serving
from tests.support.routers import configuration, ids, running, through
from tests.support.stubs import Stub, never
from tests.support.topologies import ADAPTER, BASE, FAILING_REPLIES, answering, await_states, engine, serve, states
from tests.support.waiting import until

SOON_FROZEN = {"timeout": "2s", "down_after": 1, "eject_after": 1000}
IN_TURN = {"model": BASE, "policy": "round-robin"}
TENANTS = {"secret": "a-long-secret", "keys": [{"name": "acme", "api_key": "acme-key"}]}


pytestmark = pytest.mark.slow


@pytest.fixture(params=["front", "sidecar"])
def pair(request, released, tmp_path):
    """Starts a front before a sidecar, of which the parameter names the old one."""

    @asynccontextmanager
    async def start(role, *endpoints, **settings):
        is_old = role == request.param
        data = configuration(*endpoints, **settings)
        async with serving(tmp_path, data, env=released) if is_old else running(*endpoints, **settings) as router:
            assert all(("reason" not in rank) == is_old for rank in (await router.ranks()).values())
            yield router

    @asynccontextmanager
    async def both(behind, beside=(), **settings):
        async with start("sidecar", *behind, pool={"model": BASE}, health=SOON_FROZEN) as sidecar:
            async with start("front", through(sidecar), *beside, health=SOON_FROZEN, **settings) as front:
                yield front, sidecar

    return both


async def test_later_turns_reach_the_rank_that_holds_them(pair):
    async with Emulator(ranks=4, speed=math.inf) as emulator:
        async with pair([{"url": emulator.url, "ranks": 4}], pool={"model": BASE}) as (front, _):
            first = [await front.complete(ids(200, chat)) for chat in range(6)]
            later = [await front.complete(ids(260, chat)) for chat in range(6)]
    assert [reply.rank for reply in later] == [reply.rank for reply in first]
    assert [reply.rank for reply in later] == [f"a/{reply.headers['x-emulated-rank']}" for reply in later]
    assert {(reply.matched, reply.cached) for reply in later} == {(192, 192)}


@pytest.mark.parametrize("pair", ["sidecar"], indirect=True)
async def test_an_idle_front_hears_of_the_load_on_an_old_sidecar(pair):
    async def reports(requests):
        return (await front.ranks())["a/0"]["other_requests"] == requests

    async with Stub() as stub, pair([stub.url]) as (front, sidecar):
        stub.gate.clear()
        reply = asyncio.create_task(sidecar.complete(ids(20), model=BASE))
        await until(lambda: reports(1))
        stub.gate.set()
        await reply
        await until(lambda: reports(0))


async def test_faults_behind_the_sidecar_cost_no_request(pair):
    async def all_are_served(count, **fields):
        return {(await front.complete("x", **fields)).status for _ in range(count)} == {200}

    async with engine() as a, engine(ADAPTER) as b, engine() as beside:
        async with pair([a.url, b.url], [beside.url], pool=IN_TURN) as (front, sidecar):
            assert await all_are_served(4, model=ADAPTER)
            assert (len(a.seen), len(b.seen)) == (0, 4)

            for fault in ("503", "429", "hangs up", "dies after its head"):
                a.reply, a.seen = FAILING_REPLIES[fault], []
                while not a.seen:
                    assert await all_are_served(1, stream=True), fault
                a.reply, a.seen = serve, []
                while not a.seen:
                    assert await all_are_served(1)

            await sidecar.admin("/v1/ranks/a/0/drain", {})
            assert await all_are_served(4)
            await await_states(front, "down", "up", "up")
            await sidecar.admin("/v1/ranks/a/0/resume", {})
            await until(front.is_healthy)

            a.reply = b.reply = never
            replies = asyncio.gather(*(front.complete("x") for _ in range(3)))
            await until(lambda: a.active and b.active)
            a.routes["/health"] = b.routes["/health"] = never
            assert [reply.rank for reply in await replies] == ["b/0"] * 3
            assert await states(front) == ["down", "down", "up"]


async def test_a_stored_response_is_found_among_the_sidecars_engines(pair):
    async with engine() as a, engine() as b, pair([a.url, b.url], pool=IN_TURN) as (front, _):
        a.reply = answering(404)
        body = {"model": BASE, "input": "x", "previous_response_id": "resp_1"}
        assert [(await front.post(body, "/v1/responses")).status for _ in range(4)] == [200] * 4


async def test_tenants_messages_do_not_reach_a_release_that_drops_the_salt(pair):
    async with engine() as old:
        old.routes["/version"] = {"version": "0.26.0"}
        async with pair([old.url], pool=IN_TURN, tenants=TENANTS) as (front, _):
            body, key = {"model": BASE, "messages": [], "max_tokens": 1}, {"x-api-key": "acme-key"}
            assert (await front.post(body, "/v1/messages", key)).status == 403
            assert (await front.post(body, headers=key)).status == 200
    assert [seen.path for seen in old.seen] == ["/v1/chat/completions"]


async def test_an_alias_works_at_whichever_router_knows_of_aliases(released, tmp_path):
    aliased = {"model": BASE, "aliases": ["prod"]}
    async with engine() as one:
        async with serving(tmp_path, configuration(one.url, pool={"model": BASE}), env=released) as sidecar:
            async with running(through(sidecar), pool=aliased) as front:
                assert (await front.complete("x", model="prod")).status == 200
        async with running(one.url, pool=aliased) as sidecar:
            async with serving(
                tmp_path, configuration(through(sidecar), pool={"model": "prod"}), env=released
            ) as front:
                assert (await front.complete("x", model="prod")).status == 200
    assert [seen.json["model"] for seen in one.seen] == [BASE, BASE]


async def test_a_route_that_only_the_old_router_lists_is_served(released, tmp_path):
    listing = {"pool": {"model": BASE}, "forward_routes": ["/tokenize"]}
    async with engine() as one:
        async with serving(tmp_path, configuration(one.url, **listing), env=released) as sidecar:
            async with running(through(sidecar), pool={"model": BASE}) as front:
                assert (await front.post({"model": BASE}, "/tokenize")).status == 200
                assert (await front.call("GET", f"{front.url}/v1/responses/resp_1")).error_code == "unknown_route"
                assert await front.is_healthy()
        async with running(one.url, pool={"model": BASE}) as sidecar:
            async with serving(tmp_path, configuration(through(sidecar), **listing), env=released) as front:
                assert (await front.post({"model": BASE}, "/tokenize")).status == 200
