"""Clients may call a model by an alias, and engines are sent its real name."""

import math

import pytest

from adp_router.prompts.apis import Api
from adp_router.sim.emulator import Emulator
from tests.support.routers import ids, running, through
from tests.support.servers import ACME, TENANTS, ZETA, Server, fronting, pools_of
from tests.support.waiting import until

ALIASED = {"model": "emulated", "aliases": ["prod"]}


async def listed(router, key=None):
    return {
        model["id"]: model for model in (await router.call("GET", f"{router.url}/v1/models", None, key)).json["data"]
    }


@pytest.mark.parametrize("way", ["direct", "sidecar", "stranger"])
async def test_every_route_takes_an_alias_and_other_values_keep_their_bytes(servers, way):
    a, _, c = servers
    routes = [*(api.value for api in Api), "/tokenize", "/v1/messages/count_tokens", "/rerank", "/own"]
    async with fronting(pools_of(c, a, aliases=["prod"]), way, forward_routes=["/own"]) as router:
        routes = routes if way == "direct" else routes[:-1]
        for route in routes:
            assert (await router.post(b'{"x":1.0e0,"model":"prod","input":"prod \\ud83d"}', route)).status == 200
    assert [seen.body for seen in c.seen] == [b'{"x":1.0e0,"model":"two","input":"prod \\ud83d"}'] * len(routes)


@pytest.mark.parametrize("tokenizer", ["engine", None])
async def test_an_alias_shares_the_cache_of_its_model(tokenizer):
    chat = {"messages": [{"role": "user", "content": "Tell me of the rivers. " * 40}], "max_tokens": 1}
    async with Emulator(ranks=4, speed=math.inf) as engine:
        async with running({"url": engine.url, "ranks": 4}, pool=ALIASED | {"tokenizer": tokenizer}) as router:
            first, second = [await router.post(chat | {"model": model}) for model in ("emulated", "prod")]
    assert (second.rank, second.matched > 0, second.cached > 0) == (first.rank, True, True)
    assert [line["fallback"] for line in router.lines] == [None, None]


async def test_a_sidecars_alias_serves_a_front_that_knows_only_that_name():
    async with Emulator(ranks=4, speed=math.inf) as engine:
        async with running({"url": engine.url, "ranks": 4}, pool=ALIASED) as sidecar:
            async with running(through(sidecar), pool={"model": "prod"}) as front:
                first, second = [await front.complete(ids(200), model="prod") for _ in range(2)]
                assert list(await listed(front)) == ["prod"]
    assert (second.rank, second.matched, second.cached) == (first.rank, 192, 192)


async def test_an_alias_names_the_base_of_an_adapter_as_sglang_does():
    keys = [TENANTS["keys"][0] | {"adapters": ["tuned"]}, TENANTS["keys"][1]]
    async with Server() as engine:
        pools = pools_of(engine, aliases=["prod:v1"], dialect="sglang")
        async with running(pools=pools, tenants=TENANTS | {"keys": keys}) as router:
            names = ("one:tuned", "prod:v1:tuned", "prod:v1")
            replies = [await router.complete(ids(200), ACME, model=name) for name in names]
            assert (await router.complete("x", ZETA, model="prod:v1:tuned")).error_code == "model_not_found"
    assert [seen.json["model"] for seen in engine.seen] == ["one:tuned", "one:tuned", "one"]
    assert [reply.matched > 0 for reply in replies] == [False, True, False]


async def test_an_alias_is_listed_and_as_private_as_its_model(servers):
    keys = [TENANTS["keys"][0] | {"adapters": ["one"]}, TENANTS["keys"][1]]
    async with running(pools=pools_of(*servers, aliases=["prod"]), tenants=TENANTS | {"keys": keys}) as router:
        models = await listed(router, ACME)
        assert (list(models), models["prod"]["max_model_len"]) == (["one", "two", "prod"], 8)
        assert list(await listed(router, ZETA)) == ["two"]
        for key, status in ((ACME, 200), (ZETA, 404)):
            assert (await router.call("GET", f"{router.url}/v1/models/prod", None, key)).status == status
            assert (await router.complete("x", key, model="prod")).status == status


async def test_an_alias_wins_over_an_adapter_that_an_engine_lists(servers):
    a, _, c = servers
    a.routes["/v1/models"]["data"].append({"id": "prod", "parent": "one"})
    first, second = pools_of(a, c)
    async with running(pools=[first, second | {"aliases": ["prod"]}]) as router:
        await until(lambda: "prod" in router.router.scheduler.catalog.pools["one"].adapters)
        assert (await router.complete("x", model="prod")).rank == "c/0"
        assert (await listed(router))["prod"]["parent"] is None
