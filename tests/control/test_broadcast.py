"""One call to every engine of a pool, and what the router knows after it."""

import asyncio
import math
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from aiohttp import web

from adp_router.sim.emulator import Emulator
from tests.support.mirrors import matches, until_matches, until_ranks
from tests.support.processes import serving
from tests.support.routers import configuration, ids, running, through
from tests.support.stubs import Stub, never
from tests.support.topologies import ADAPTER, BASE, TOPOLOGIES, answering, deployed, engine
from tests.support.waiting import until

POOL = {"model": BASE}
TOKENS = {"tokens": {"admin": ["admin-token"], "peer": ["peer-token"]}}
PROMPT = ids(200)


def outcomes(reply):
    return [(result["via"] or result["endpoint"], result["ok"], result["status"]) for result in reply.json["results"]]


@pytest.mark.parametrize("topology", TOPOLOGIES)
async def test_each_engine_gets_the_call_once_and_each_result_is_told(topology):
    async with engine() as first, engine() as second, deployed(topology, [first, second]) as front:
        await front.admin("/v1/endpoints/b/drain", {})
        second.reply = "done"
        reply = await front.broadcast("/update_weights?step=7", {"from": "${HOME}"}, pool=BASE)
        assert (reply.status, outcomes(reply)) == (200, [("a", True, 200), ("b", True, 200)])
        assert [result["body"] for result in reply.json["results"]] == [{"choices": [{"text": "ok"}]}, "done"]
        for one in (first, second):
            assert [(seen.path, seen.json) for seen in one.seen] == [("/update_weights?step=7", {"from": "${HOME}"})]


async def test_endpoints_that_share_a_server_make_one_call_with_its_key():
    async with Stub() as one:
        halves = [{"url": one.url, "ranks": 2, "first_rank": first, "api_key": "engine-key"} for first in (0, 2)]
        async with running(*halves) as router:
            assert outcomes(await router.broadcast("/start_profile")) == [("a", True, 200)]
    assert [(seen.body, seen.headers["authorization"]) for seen in one.seen] == [(b"", "Bearer engine-key")]


async def test_the_calls_are_made_together_and_go_on_if_the_caller_hangs_up():
    async with Stub() as first, Stub() as second, running(first.url, second.url) as router:
        await router.complete(PROMPT)
        first.gate.clear()
        second.gate.clear()
        call = asyncio.create_task(router.broadcast("flush"))
        await until(lambda: first.active and second.active)
        call.cancel()
        await router.ranks()
        first.gate.set()
        second.gate.set()
        await until_matches(router, PROMPT, [0, 0])


@pytest.mark.parametrize("topology", TOPOLOGIES[:2])
@pytest.mark.parametrize(
    ("fault", "status"), [(answering(500), 500), ({"success": False}, 200), (never, None), (None, None)]
)
async def test_one_engine_that_fails_makes_the_whole_fail(topology, fault, status):
    async with engine() as first, engine() as second, deployed(topology, [first, second]) as front:
        first.reply, second.reply = "done", fault
        if fault is None:
            await second.close()
        reply = await front.broadcast("/reset_prefix_cache", timeout="2s" if fault is never else "30s")
        assert (reply.status, outcomes(reply)) == (502, [("a", True, 200), ("b", False, status)])
        assert reply.json["results"][1]["error"]


async def test_a_long_reply_is_cut():
    async with Stub("x" * 2**20) as one, running(one.url) as router:
        assert len((await router.broadcast("/dump")).json["results"][0]["body"]) == 64 * 1024


@pytest.mark.parametrize(
    "order",
    [{}, {"path": "flush"}, {"path": "@other/x"}, {"path": "/a b"}, {"path": "/a\n"}, {"action": "flsh"}, {"path": 1}]
    + [{"path": "/a", **more} for more in ({"action": "flush"}, {"timeout": 5}, {"bdy": {}})],
)
async def test_a_bad_order_reaches_no_engine(order):
    async with Stub() as one, running(one.url) as router:
        assert ((await router.admin("/v1/broadcast", order)).status, one.seen) == (422, [])


async def test_an_action_takes_each_engines_own_route():
    async with Stub() as vllm, Stub() as sglang, Stub() as other:
        endpoints = vllm.url, {"url": sglang.url, "engine": "sglang"}, {"url": other.url, "engine": "openai"}
        async with running(*endpoints) as router:
            statuses = [(await router.broadcast(action)).status for action in ("pause", "flush", "resume")]
    assert statuses == [200, 502, 200]
    assert [seen.path.partition("?")[0] for seen in vllm.seen] == ["/pause", "/reset_prefix_cache", "/resume"]
    assert [seen.path for seen in sglang.seen] == ["/pause_generation", "/flush_cache", "/continue_generation"]
    assert (sglang.seen[0].json, other.seen) == ({"mode": "retract"}, [])


@pytest.mark.parametrize(("token", "status"), [("peer-token", 502), ("admin-token", 200)])
async def test_a_peer_token_passes_on_only_the_known_calls(token, status):
    async with Stub() as one, running(one.url, admin=TOKENS) as sidecar:
        async with running(through(sidecar, token=token)) as front:
            assert [(await front.broadcast(what)).status for what in ("flush", "/reset_prefix_cache")] == [200, 200]
            reply = await front.broadcast("/collective_rpc")
    assert (reply.status, len(one.seen)) == (status, 2 + (status == 200))
    assert status == 200 or "cache.token" in reply.json["results"][0]["error"]


@pytest.mark.slow
async def test_a_sidecar_of_the_first_release_is_named_as_too_old(released, tmp_path):
    async with Stub() as one, serving(tmp_path, configuration(one.url), env=released) as sidecar:
        async with running(through(sidecar)) as front:
            reply = await front.broadcast("pause")
            assert (reply.status, (await front.complete("x")).status) == (502, 200)
    assert "upgrade it" in reply.json["results"][0]["error"]


@asynccontextmanager
async def caching(source, **settings):
    """Gives a router before one emulated engine, whose two ranks both hold the prompt."""
    async with AsyncExitStack() as stack:
        events = {} if source in ("learned", "probe") else {"events_port": 0, "replay_port": 0}
        emulator = await stack.enter_async_context(Emulator(ranks=2, speed=math.inf, **events))
        endpoint = {"url": emulator.url, "ranks": 2, "cache": {"source": source if not events else "events"}}
        router = await stack.enter_async_context(running(endpoint, pool=POOL, trust_client_pins=True, **settings))
        if events:
            await until_ranks(router, "connected", [True, True])
        if source in ("sidecar", "sidecar's probe"):
            outer = through(router) if source == "sidecar" else endpoint | {"cache": {"url": router.admin_url}}
            router = await stack.enter_async_context(running(outer, pool=POOL, trust_client_pins=True))
        for rank in "01":
            await router.complete(PROMPT, {"x-data-parallel-rank": rank, "x-data-parallel-strict": "true"})
        await until_matches(router, PROMPT, [192, 192], model=BASE)
        router.endpoint = endpoint
        yield router


@pytest.mark.parametrize("what", ["flush", "/reset_prefix_cache"])
@pytest.mark.parametrize("source", ["events", "learned", "probe", "sidecar", "sidecar's probe"])
async def test_after_a_flush_nothing_is_predicted_and_then_the_new_blocks_are(source, what):
    async with caching(source) as router:
        assert (await router.broadcast(what)).status == 200
        assert await matches(router, PROMPT, model=BASE) == [0, 0]
        cold = await router.complete(PROMPT)
        await until_matches(router, PROMPT, [192 * (cold.rank == f"a/{rank}") for rank in "01"], model=BASE)
        warm = await router.complete(PROMPT)
    assert [(reply.matched, reply.cached) for reply in (cold, warm)] == [(0, 0), (192, 192)]


async def test_a_router_that_starts_after_the_flush_predicts_nothing_from_before_it():
    async with caching("events") as router:
        await router.broadcast("flush")
        async with running(router.endpoint, pool=POOL) as later:
            await until_ranks(later, "connected", [True, True])
            assert await later.metric("adp_kv_events_total", outcome="replayed") >= 2
            assert await matches(later, PROMPT, model=BASE) == [0, 0]


async def test_the_snapshots_are_emptied_with_the_caches_also_in_a_pause(tmp_path):
    snapshots = {"folder": str(tmp_path), "interval": "1h"}
    async with caching("events", snapshots=snapshots) as router:
        await router.router.scheduler.pools[0].feeds.save()
        await router.broadcast("pause")
        await router.broadcast("flush")
        assert [path.read_bytes().partition(b"\n")[2] for path in tmp_path.iterdir()] == [b"", b""]


async def test_a_failed_flush_forgets_nothing():
    async with Stub(routes={"/reset_prefix_cache": {"success": False}}) as one, running(one.url) as router:
        await router.complete(PROMPT)
        assert (await router.broadcast("flush")).status == 502
        assert (await router.complete(PROMPT)).matched == 192


async def test_a_reply_from_before_the_flush_teaches_nothing():
    async with Stub(routes={"/reset_prefix_cache": ""}) as one, running(one.url) as router:
        one.gate.clear()
        request = asyncio.create_task(router.complete(PROMPT))
        await until(lambda: one.active)
        await router.broadcast("flush")
        one.gate.set()
        assert ((await request).status, (await router.complete(PROMPT)).matched) == (200, 0)


@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize("loads", ["load_adapter", "/v1/load_lora_adapter", "directly"])
async def test_an_adapter_works_as_soon_as_it_is_loaded(topology, loads):
    body = {"lora_name": ADAPTER, "lora_path": "/adapters/tuned"}
    async with Emulator(speed=math.inf, ranks=1) as first, Emulator(speed=math.inf, ranks=1) as second:
        async with deployed(topology, [first, second], health={"interval": "1h"}) as front:
            assert (await front.complete("x", model=ADAPTER)).status == 404
            if loads == "directly":
                await front.call("POST", f"{second.url}/v1/load_lora_adapter", body)
            else:
                assert (await front.broadcast(loads, body)).status == 200
            served = {(await front.complete("x", model=ADAPTER)).rank for _ in range(4)}
            assert served == ({"b/0"} if loads == "directly" else {"a/0", "b/0"})
            assert await front.metric("adp_retries_total") == 0
            await front.broadcast("unload_adapter", body)
            assert (await front.complete("x", model=ADAPTER)).status == 404


async def test_vllm_is_told_how_to_offer_a_route_that_it_lacks():
    async def lacking(request):
        return web.json_response({"detail": "Not Found"}, status=404)

    async with Stub(lacking) as one, running(one.url) as router:
        errors = [(await router.broadcast(action)).json["results"][0]["error"] for action in ("flush", "load_adapter")]
    assert "VLLM_SERVER_DEV_MODE=1" in errors[0]
    assert "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1" in errors[1]


async def test_a_flood_of_unknown_models_costs_the_engine_few_calls(monkeypatch):
    monkeypatch.setattr("adp_router.health.monitor._LOCKSTEP_TRIES", 0)  # that look at the models would be counted too
    calls = []

    async def listing(request):
        calls.append(request)
        return web.json_response({"data": []})

    async with Stub() as one, running(one.url, pool=POOL, health={"interval": "1h"}) as router:
        one.routes["/v1/models"] = listing
        await asyncio.gather(*(router.router.scheduler.find_adapters() for _ in range(100)))
        assert len(calls) == 1


@pytest.mark.slow
async def test_workers_know_an_adapter_that_was_loaded_on_the_engine_itself(tmp_path):
    async with Emulator(speed=math.inf) as emulator:
        data = configuration(emulator.url, pool=POOL, workers=2, health={"interval": "1h"})
        async with serving(tmp_path, data) as router:
            await router.call("POST", f"{emulator.url}/v1/load_lora_adapter", {"lora_name": ADAPTER})
            assert (await router.complete("x", model=ADAPTER)).status == 200


async def test_new_weights_end_what_was_learned():
    async with Stub() as one, running({"url": one.url, "engine": "sglang"}) as router:
        await router.complete(PROMPT)
        await router.broadcast("/update_weights_from_disk", {"model_path": "new"})
        assert (await router.complete(PROMPT)).matched == 0


async def test_a_sidecar_that_is_not_probed_is_still_reached():
    async with Stub() as one, running(one.url) as sidecar, running(through(sidecar, source="learned")) as front:
        assert outcomes(await front.broadcast("flush")) == [("a", True, 200)]


async def test_deep_nesting_is_refused_in_an_order_and_shown_as_text_in_a_reply():
    deep = "[" * 300 + "]" * 300
    async with Stub(deep) as one, running(one.url) as router:
        refused = await router.admin("/v1/broadcast", f'{{"action": "pause", "body": {deep}}}'.encode())
        assert (refused.status, await router.is_healthy()) == (400, True)
        assert (await router.broadcast("/dump")).json["results"][0]["body"] == deep
