"""Requests find the rank that holds their prompt, by each source of knowledge, and only in their own scope."""

import math
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from adp_router.sim.emulator import Emulator
from tests.support.routers import ids, running
from tests.support.slow import slow_but
from tests.support.waiting import until

SOURCES = ["probe", "events", "announced", "learned", "sidecar", "sidecar_for_probes"]


@asynccontextmanager
async def deployed(source, tokenizer):
    pool = {"model": "emulated", "tokenizer": tokenizer}
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        engine = await enter(Emulator(ranks=4, adapters=["tuned"], speed=math.inf, events_port=0, replay_port=0))
        mirrored = {"address": engine.events_address, "replay": engine.replay_address}
        endpoint = {"url": engine.url, "cache": mirrored if source == "events" else {"source": source}}
        if source == "announced":
            del endpoint["cache"]
        if source.startswith("sidecar"):
            sidecar = await enter(running({"url": engine.url, "cache": mirrored}, pool={"model": "emulated"}))
            endpoint["cache"] = {"url": sidecar.admin_url}
        if source == "sidecar":
            endpoint |= {"url": sidecar.url, "engine": "adp-router"}
        router = await enter(running(endpoint, pool=pool))
        if source not in ("probe", "learned"):
            await until(lambda: all(engine.subscribers))

        async def send(body):
            """Returns when the events of the request have been applied."""
            mirror = {"events": router, "announced": router}.get(
                source, sidecar if source.startswith("sidecar") else None
            )
            before = mirror and await mirror.metric("adp_kv_events_total", outcome="applied")
            reply = await router.post({"model": "emulated", "max_tokens": 1, **body})
            assert reply.status == 200, reply.body

            async def is_applied():
                return await mirror.metric("adp_kv_events_total", outcome="applied") > before

            if mirror and reply.json["usage"]["prompt_tokens"] - reply.cached > 16:
                await until(is_applied)
            return reply

        yield send


@pytest.fixture(params=SOURCES)
async def send(request, emulated_tokenizer):
    async with deployed(request.param, emulated_tokenizer) as send:
        yield send


async def test_only_the_same_salt_predicts_a_hit(send):
    warm = await send({"prompt": ids(200), "cache_salt": "red"})
    replies = [await send({"prompt": ids(200), "cache_salt": salt}) for salt in ("blue", None, "red")]
    assert [reply.matched for reply in replies] == [reply.cached for reply in replies] == [0, 0, 192]
    assert replies[-1].rank == warm.rank


async def test_an_adapter_and_a_salt_are_told_apart(send):
    """Events carry both as bare strings."""
    await send({"prompt": ids(100), "model": "tuned", "cache_salt": "red"})
    others = [{"cache_salt": "red"}, {"cache_salt": "tuned"}, {"model": "tuned"}, {}]
    assert [(await send({"prompt": ids(100), **scope})).matched for scope in others] == [0, 0, 0, 0]
    again = await send({"prompt": ids(100), "model": "tuned", "cache_salt": "red"})
    assert again.matched == again.cached == 96


@pytest.mark.parametrize("send", slow_but(["probe", "events", "learned"], SOURCES), indirect=True)
async def test_chats_with_one_system_message_each_follow_their_own_history(send):
    chats = [[{"role": "system", "content": "Answer in few words. " * 10}] for _ in range(16)]
    homes = {}
    for turn in range(5):
        for number, chat in enumerate(chats):
            chat.append({"role": "user", "content": f"s{number} asks, in turn {turn}: " + f"what of {number}? " * 30})
            reply = await send({"messages": chat})
            chat.append({"role": "assistant", "content": "Nothing."})
            assert homes.setdefault(number, reply.rank) == reply.rank
            assert reply.matched == reply.cached
            assert turn == 0 or reply.cached > reply.json["usage"]["prompt_tokens"] * turn / (turn + 2)
