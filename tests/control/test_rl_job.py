"""A reinforcement-learning job, played under load against a router process and emulated replicas."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from itertools import count
from typing import NamedTuple

import aiohttp
import pytest

from adp_router.sim.emulator import Emulator
from tests.support.mirrors import matches
from tests.support.ports import free_ports
from tests.support.processes import serving
from tests.support.routers import Client, configuration, ids, open_session
from tests.support.topologies import BASE
from tests.support.waiting import until

ACTORS = 8
OLD_PROMPTS = [ids(300, start) for start in range(100, 112)]
"""Cached before the flush, and not sent again until the end."""


class Sent(NamedTuple):
    actor: int
    began_in: str
    ended_in: str
    reply: object
    """None if the router could not be reached."""


class Rollouts:
    """Actors that each send one prompt again and again, and note the job's step."""

    def __init__(self, client):
        self.step, self.sent, self._client = "filled", [], client
        self._may_send, self._unanswered = asyncio.Event(), 0
        self._may_send.set()

    @asynccontextmanager
    async def running(self):
        tasks = [asyncio.create_task(self._act(actor)) for actor in range(ACTORS)]
        try:
            yield
            self.step = "done"
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def each_is_served(self, step):
        self.step = step
        await until(lambda: len({sent.actor for sent in self.sent if sent.began_in == step}) == ACTORS)

    @asynccontextmanager
    async def none_in_transit(self, replicas):
        """Every request that is out runs on a replica, and no other is sent."""
        self._may_send.clear()
        await until(lambda: self._unanswered == sum(len(rank.active) for one in replicas for rank in one._engine.ranks))
        yield
        self._may_send.set()

    async def _act(self, actor):
        for turn in count():
            await self._may_send.wait()
            if (step := self.step) == "done":
                return
            self._unanswered += 1
            try:
                reply = await self._client.complete(ids(300, actor + 1), max_tokens=8, stream=bool(turn % 2))
            except aiohttp.ClientError:
                reply = None
            self._unanswered -= 1
            self.sent.append(Sent(actor, step, self.step, reply))
            if reply is None or reply.status != 200:
                await asyncio.sleep(0.05)


async def await_mirrors(router):
    async def all_are_followed():
        ranks = (await router.ranks()).values()
        return len(ranks) == 6 and all(rank["healthy"] and rank["connected"] for rank in ranks)

    await until(all_are_followed)


async def old_matches(router):
    return [max(await matches(router, prompt, model=BASE)) for prompt in OLD_PROMPTS]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("calls", "workers"), [(("pause", "flush", "resume"), 1), (("/pause", "/reset_prefix_cache", "/resume"), 2)]
)
async def test_no_request_is_lost_but_to_the_restart_and_no_old_hit_is_predicted(tmp_path, calls, workers):
    pause, flush, resume = calls
    public, admin = (f"127.0.0.1:{port}" for port in free_ports(2))
    kept = {"state": {"folder": "state"}} | (
        {"snapshots": {"folder": "mirrors", "interval": "50ms"}} if workers == 1 else {}
    )
    data = configuration(pool={"model": BASE}, listen=public, admin={"listen": admin}, workers=workers, **kept)
    async with AsyncExitStack() as stack:
        *replicas, spare = [
            await stack.enter_async_context(Emulator(ranks=2, speed=5, events_port=0, replay_port=0)) for _ in range(4)
        ]
        rollouts = Rollouts(Client(f"http://{public}", None, await stack.enter_async_context(open_session())))
        router = await stack.enter_async_context(serving(tmp_path, data, wait=False))
        assert (await router.put("a", replicas[0].url, pool=BASE)).status == 200
        await until(router.is_healthy)
        async with rollouts.running():
            for name, replica in zip("bc", replicas[1:], strict=True):
                assert (await router.put(name, replica.url, pool=BASE)).status == 200
            await await_mirrors(router)
            await asyncio.gather(*map(router.complete, OLD_PROMPTS))

            async def all_are_cached():
                return min(await old_matches(router)) == 288

            await until(all_are_cached)
            await rollouts.each_is_served("training")

            async def all_wait():
                return await router.metric("adp_waiting_requests") == ACTORS

            # A path pauses the engines at once, so a request in transit would wait there and not in the router.
            async with nullcontext() if pause == "pause" else rollouts.none_in_transit(replicas):
                assert (await router.broadcast(pause, pool=BASE)).status == 200
            await until(all_wait)
            assert (await router.broadcast(flush, pool=BASE)).status == 200
            assert max(await old_matches(router)) == 0
            rollouts.step = "resumed"
            assert (await router.broadcast(resume, pool=BASE)).status == 200
            await rollouts.each_is_served("resumed")

            assert (await router.put("b", spare.url, pool=BASE)).status == 200
            await rollouts.each_is_served("replaced")
            await replicas[1].close()
            await rollouts.each_is_served("old one stopped")

            rollouts.step = "restarting"
            router.process.kill()
            await router.process.wait()
            await until(lambda: any(sent.reply is None for sent in rollouts.sent))
            router = await stack.enter_async_context(serving(tmp_path, data))
            await await_mirrors(router)
            await rollouts.each_is_served("restarted")
        assert await router.endpoints("url") == {"a": replicas[0].url, "b": spare.url, "c": replicas[2].url}
        assert max(await old_matches(router)) == 0
        assert {
            (reply.matched, reply.cached) for reply in await asyncio.gather(*map(router.complete, OLD_PROMPTS))
        } == {(0, 0)}
        await until(router.is_idle)

    lost = [sent for sent in rollouts.sent if sent.reply is None or sent.reply.status != 200]
    assert [sent for sent in lost if "restarting" not in (sent.began_in, sent.ended_in)] == []
    held = [sent for sent in rollouts.sent if (sent.began_in, sent.ended_in) == ("training", "resumed")]
    assert [sent.reply.matched for sent in held] == [0] * ACTORS
    assert any(sent.reply.matched for sent in rollouts.sent if sent.began_in == "replaced")
