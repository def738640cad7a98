"""Requests wait while a pool is paused, however it was paused."""

import asyncio
import math

import pytest

from adp_router.sim.emulator import Emulator
from tests.support.routers import configuration, ids, load, running, through
from tests.support.stubs import never
from tests.support.topologies import (
    ADAPTER,
    BASE,
    TOPOLOGIES,
    answering,
    await_states,
    deployed,
    engine,
    listing,
    states,
)
from tests.support.waiting import until

TENANTS = {"secret": "a-long-secret", "keys": [{"name": name, "api_key": f"{name}-key"} for name in ("bulk", "small")]}


def pausable():
    """It pauses as vLLM does, and notes each call in `.calls`."""
    one = engine()
    one.calls = []

    def setting(is_sleeping):
        async def route(request):
            one.calls.append(request.path)
            one.routes["/is_sleeping"] = {"is_sleeping": is_sleeping or "tags" in request.query}
            return await answering(200)(request)

        return route

    one.routes |= {"/is_sleeping": {"is_sleeping": False}}
    one.routes |= dict.fromkeys(("/pause", "/sleep"), setting(True)) | dict.fromkeys(
        ("/resume", "/wake_up"), setting(False)
    )
    return one


async def waiting(router, count, **fields):
    """Sends requests, and gives their tasks once the router holds them."""
    before = await router.metric("adp_waiting_requests")
    tasks = [asyncio.create_task(router.complete(f"prompt {number}", **fields)) for number in range(count)]

    async def all_wait():
        assert not any(task.done() for task in tasks), [task.result() for task in tasks if task.done()]
        return await router.metric("adp_waiting_requests") == before + count

    await until(all_wait)
    return tasks


async def statuses(tasks):
    return [reply.status for reply in await asyncio.gather(*tasks)]


@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize(
    ("pause", "resume"), [("pause", "resume"), ("/pause?mode=keep", "/resume"), ("/sleep", "/wake_up")]
)
async def test_requests_wait_from_the_pause_to_the_resume(topology, pause, resume):
    async with pausable() as first, pausable() as second, deployed(topology, [first, second]) as front:
        assert (await front.broadcast(pause)).json["paused"]
        tasks = await waiting(front, 6)
        await until(
            lambda: (
                not any(
                    one.healthy
                    for router in front.sidecars or [front]
                    for one in router.router.scheduler.pool_named[BASE].fleet.endpoints
                )
            )
        )
        assert await states(front) == ["paused", "paused"]
        assert [
            (await front.call("GET", url)).status for url in (f"{front.admin_url}/readyz", f"{front.url}/health")
        ] == [200, 200]
        assert first.seen == second.seen == []
        assert not (await front.broadcast(resume)).json["paused"]
        assert await statuses(tasks) == [200] * 6
        assert await states(front, "substate") == ["serving", "serving"]
        assert (len(first.seen), len(second.seen)) == (3, 3)


async def test_a_request_that_a_path_leaves_in_the_paused_engine_is_served_after_the_resume():
    async with pausable() as one, running(one.url) as router:
        one.gate.clear()
        first = asyncio.create_task(router.complete("x"))
        await until(lambda: one.active)
        assert (await router.broadcast("/pause?mode=keep")).json["paused"]
        tasks = await waiting(router, 1)
        assert await router.active() == [1]
        await router.broadcast("/resume")
        one.gate.set()
        assert (await statuses([first, *tasks]), len(one.seen), one.cancelled) == ([200, 200], 2, 0)


async def test_the_action_lets_running_requests_end_before_it_pauses_the_engines():
    async with pausable() as one, running(one.url) as router:
        one.gate.clear()
        first = asyncio.create_task(router.complete("x"))
        await until(lambda: one.active)
        pause = asyncio.create_task(router.broadcast("pause"))
        await await_states(router, "paused")
        tasks = await waiting(router, 1)
        assert one.calls == []
        one.gate.set()
        assert (await statuses([first, pause]), one.calls) == ([200, 200], ["/pause"])
        await router.broadcast("resume")
        assert await statuses(tasks) == [200]


@pytest.mark.parametrize("topology", TOPOLOGIES[:3])
async def test_requests_also_wait_for_engines_that_were_paused_directly(topology):
    async with pausable() as one, deployed(topology, [one]) as front:
        await front.call("POST", f"{one.url}/pause")
        await await_states(front, "asleep", field="reason")
        tasks = await waiting(front, 2)
        await front.call("POST", f"{one.url}/resume")
        assert await statuses(tasks) == [200, 200]


async def test_another_front_follows_the_pause_and_one_paused_sidecar_is_passed_over():
    async with pausable() as first, pausable() as second, deployed(TOPOLOGIES[1], [first, second]) as front:
        async with running(*map(through, front.sidecars), pool={"model": BASE}) as other:
            await front.sidecars[0].broadcast("pause")
            await await_states(other, "paused", "up")
            assert {(await other.complete(f"prompt {number}")).rank for number in range(4)} == {"b/0"}
            await front.broadcast("pause")
            await await_states(other, "paused", "paused")
            tasks = await waiting(other, 2)
            assert (await other.admin("/readyz")).status == 200
            await front.broadcast("resume")
            assert await statuses(tasks) == [200, 200]


async def test_an_engine_whose_health_check_hangs_in_the_pause_serves_at_once_after_it():
    async with engine() as one:
        health = {"timeout": "2s", "down_after": 1, "up_after": 1000}
        async with running({"url": one.url, "engine": "sglang"}, health=health) as router:
            await router.broadcast("pause")
            one.routes["/health"] = never
            await until(lambda: not router.router.scheduler.pools[0].fleet.endpoints[0].healthy)
            tasks = await waiting(router, 1)
            assert await states(router) == ["paused"]
            one.routes["/health"] = ""
            await router.broadcast("resume")
            assert await statuses(tasks) == [200]


async def test_a_wake_in_steps_ends_the_pause_with_the_last():
    async with pausable() as one, running(one.url) as router:
        paths = "/sleep?level=2", "/wake_up?tags=weights", "/wake_up"
        assert [(await router.broadcast(path)).json["paused"] for path in paths] == [True, True, False]


async def test_waiting_requests_go_to_the_endpoints_that_are_there_at_the_resume():
    async with pausable() as old, pausable() as dead, pausable() as new, running(old.url, dead.url) as router:
        await router.broadcast("pause")
        tasks = await waiting(router, 3)
        await dead.close()
        await await_states(router, "paused", "unreachable", field="reason")
        await router.put("a", new.url)
        assert (await router.broadcast("resume")).status == 502
        assert (await statuses(tasks), len(new.seen), old.seen) == ([200] * 3, 3, [])


async def test_a_pause_that_every_engine_refuses_holds_nothing_back():
    async with engine() as one, running(one.url) as router:
        one.routes["/pause"] = answering(404)
        reply = await router.broadcast("pause")
        assert (reply.status, reply.json["paused"], (await router.complete("x")).status) == (502, False, 200)


async def test_the_wait_has_the_queues_bound_in_time():
    async with pausable() as one, running(one.url, timeouts={"queue": "50ms"}) as router:
        await router.broadcast("pause")
        assert (await router.complete("x")).error_code == "queue_timeout"
        assert await router.is_idle()


async def test_a_full_queue_refuses_the_tenant_that_fills_it():
    async with pausable() as one, running(one.url, limits={"queue": 3}, tenants=TENANTS) as router:
        await router.broadcast("pause")
        bulk = await waiting(router, 3, headers={"authorization": "Bearer bulk-key"})
        small = asyncio.create_task(router.complete("x", {"authorization": "Bearer small-key"}))
        await asyncio.wait(bulk, return_when=asyncio.FIRST_COMPLETED)
        await router.broadcast("resume")
        assert (sorted(await statuses(bulk)), (await small).status) == ([200, 200, 429], 200)


async def test_a_client_that_leaves_and_a_pool_that_goes_end_the_wait():
    async with pausable() as one, running(one.url, pool={"model": BASE}) as router:
        await router.broadcast("pause")
        (left,) = await waiting(router, 1)
        left.cancel()
        await until(router.is_idle)
        tasks = await waiting(router, 1)
        await router.router.reload(load(configuration(one.url, pool={"model": "other"})))
        assert await statuses(tasks) == [404]


@pytest.mark.parametrize("topology", TOPOLOGIES[1:3])
async def test_a_front_that_has_not_heard_of_a_pause_takes_another_sidecar_or_waits(topology):
    async with pausable() as first, pausable() as second:
        async with deployed(topology, [first, second], health={"interval": "1h"}) as front:
            await front.sidecars[0].broadcast("pause")
            replies = await asyncio.gather(*(front.complete(f"prompt {number}") for number in range(4)))
            assert {reply.rank for reply in replies} == {"b/0"}
            await front.sidecars[1].broadcast("pause")
            tasks = await waiting(front, 2)
            await front.broadcast("resume")
            assert await statuses(tasks) == [200, 200]


async def test_a_pair_in_its_prefill_leg_runs_to_its_end_before_the_pause():
    async with Emulator(role="prefill", ranks=1, speed=math.inf) as prefill:
        async with Emulator(role="decode", ranks=1, speed=math.inf) as decode:
            endpoints = {"url": prefill.url, "role": "prefill"}, {"url": decode.url, "role": "decode"}
            async with running(*endpoints, pool={"transfer": {"conditional": False}}, retry={"attempts": 1}) as router:
                prefill._engine.hold("slow")
                first = asyncio.create_task(router.complete(ids(200), max_tokens=4))
                await until(lambda: router.metric("adp_active_requests"))
                pause = asyncio.create_task(router.broadcast("pause"))
                await await_states(router, "paused", "up")
                tasks = await waiting(router, 1)
                prefill._engine.release("slow")
                assert await statuses([first, pause]) == [200, 200]
                assert await states(router) == ["paused", "paused"]
                await router.broadcast("resume")
                assert await statuses(tasks) == [200]


async def test_a_router_that_starts_in_a_pause_knows_the_models_of_the_sleeping_engines(tmp_path):
    async with pausable() as one:
        one.routes["/v1/models"] = listing(ADAPTER)
        settings = {"pool": {"model": BASE}, "state": {"folder": str(tmp_path)}}
        async with running(one.url, **settings) as router:
            await router.broadcast("pause")
        async with running(one.url, **settings, wait=False) as router:
            await await_states(router, "paused")
            tasks = await waiting(router, 1, model=ADAPTER)
            await router.broadcast("resume")
            assert await statuses(tasks) == [200]
