"""What is known of a rank's reuse lasts as long as it is true, and counts only where it can be used."""

import pytest

from tests.reuse.test_routing import (
    LAYERS,
    PROMPT,
    SWAPPED,
    attention,
    checkpoint,
    chunks,
    mirrored,
    offloaded,
    seen,
    shows,
    states,
)
from tests.support.publishers import Publisher, removed
from tests.support.routers import configuration, ids, load, running
from tests.support.stubs import Stub
from tests.support.waiting import until

CLEARED = {"type": "AllBlocksCleared"}
RULE = {"states": {"align_tokens": 16}}


async def publish_both(router, rank):
    assert (await router.admin("/v1/chunks", chunks(rank))).status == 200
    assert (await router.admin("/v1/layers", checkpoint(rank, 8))).status == 200


async def published(router):
    return [await router.metric("adp_published_entries", kind=kind) for kind in ("layers", "chunks")]


async def test_a_reload_that_turns_a_kind_off_drops_what_was_published_and_closes_its_routes():
    async with Stub() as engine, running({"url": engine.url, "blend": True}, pool=LAYERS) as router:
        await publish_both(router, "a/0")
        await router.router.reload(load(configuration(engine.url, pool=LAYERS)))
        assert await published(router) == [1, 0]
        await router.router.reload(load(configuration(engine.url, pool={"model": "emulated"})))
        assert await published(router) == [0, 0]
        for route in ("/v1/layers/lookup", "/v1/chunks"):
            assert (await router.admin(route, {})).error_code == "not_configured"


async def test_a_rank_that_was_never_up_leaves_nothing_to_the_next_of_its_name():
    async with Stub() as engine, Stub() as starting:
        del starting.routes["/health"]
        async with running({"url": starting.url, "blend": True}, pool=LAYERS, wait=False) as router:
            await publish_both(router, "a/0")
            await router.router.reload(load(configuration({"url": engine.url, "blend": True}, pool=LAYERS)))
            await until(router.is_healthy)
            assert await seen(router, "moved_tokens", SWAPPED) == await seen(router, "layer_tokens") == [0]


async def test_the_pool_for_any_model_and_a_named_one_keep_their_checkpoints_apart():
    def pools(*entries):
        return [{**model, "layers": {"total": 32}, "endpoints": [{"name": "a", "url": url}]} for model, url in entries]

    async with Stub() as engine, Stub() as other:
        named, rest = ({"model": "emulated"}, engine.url), ({}, other.url)
        async with running(pools=pools(rest)) as router:
            await router.admin("/v1/layers", checkpoint("a/0", 4))
            await router.router.reload(load(configuration(pools=pools(named, rest))))
            await until(lambda: all(pool.fleet.is_ready for pool in router.router.scheduler.pools))
            assert await seen(router, "layer_tokens") == [0]
            await router.admin("/v1/layers", checkpoint("a/0", 8))
            await router.router.reload(load(configuration(pools=pools(named))))
            assert await seen(router, "layer_tokens") == [2000]
            assert await published(router) == [1, 0]


async def test_predicted_states_go_with_a_rank_that_goes_down():
    async with Stub() as engine:
        endpoint = {"url": engine.url, "cache": {"source": "learned", **RULE}}
        async with running(endpoint, pool={"model": "emulated"}) as router:
            await router.complete(PROMPT[:513])
            await shows(router, "matched_tokens", [512])
            await engine.close()
            await until(lambda: not router.router.scheduler.pools[0].fleet.is_ready)
            await engine.start()
            await until(router.is_healthy)
            await router.complete(PROMPT[:1025])
            await shows(router, "matched_tokens", [1024])
            assert await seen(router, "matched_tokens", [*PROMPT[:800], *ids(20, 2)]) == [0]


async def test_a_rank_with_predicted_states_loses_them_with_its_cache_and_gets_no_credit_for_tiers():
    held = PROMPT[:512]
    async with Stub() as engine, Publisher() as events:
        async with running({"url": engine.url, "cache": events.cache | RULE}, pool={"model": "emulated"}) as router:
            await events.subscribed()
            await events.publish(attention(held))
            await shows(router, "branch_tokens", [512])
            await router.complete(PROMPT[:513])
            await shows(router, "matched_tokens", [512])
            await events.publish(CLEARED, attention(PROMPT[:1024]), offloaded(PROMPT[:1024], "CPU"))
            await shows(router, "branch_tokens", [1024])
            assert await seen(router, "cpu_tokens") == [0]
            assert await seen(router, "matched_tokens") == [0]


async def test_a_hybrid_rank_gets_no_credit_for_tiers_after_its_cache_is_emptied():
    held = PROMPT[:64]
    async with mirrored() as (router, a, b):
        await a.publish(attention(held), states(64), offloaded(held, "CPU"))
        await b.publish(attention(held), offloaded(held, "CPU"), removed(held, group_idx=0))
        await shows(router, "matched_tokens", [64, 0])
        await a.publish(CLEARED)
        await shows(router, "matched_tokens", [0, 0])
        await until(lambda: router.metric("adp_kv_events_total", rank="b/0"))
        assert await seen(router, "cpu_tokens") == [0, 64]


@pytest.mark.parametrize("calls", [["flush"], ["pause", "resume"]])
async def test_tiers_go_with_a_flush_or_a_pause_and_do_not_return_with_a_replay(calls):
    held = PROMPT[:64]
    async with Stub() as engine, Publisher() as events:
        endpoint, pool = {"url": engine.url, "cache": events.cache}, {"model": "emulated"}
        async with running(endpoint, pool=pool) as router:
            await events.subscribed()
            await events.publish(attention(held), offloaded(held, "CPU"), removed(held))
            await shows(router, "cpu_tokens", [64])
            for call in calls:
                await router.broadcast(call)
            assert await seen(router, "cpu_tokens") == [0]
            await events.publish(CLEARED, attention(PROMPT[:32]))
        async with running(endpoint, pool=pool) as router:
            await shows(router, "matched_tokens", [32])
            assert await seen(router, "cpu_tokens") == [0]
