"""What is learned of a cache that reports nothing but `cached_tokens`."""

import asyncio
import math

from aiohttp import web

from adp_router.sim.emulator import Emulator
from tests.support.routers import ids, running
from tests.support.stubs import Stub, usage
from tests.support.waiting import until

LENGTH, WHOLE = 113, 112


async def test_a_prompt_that_still_runs_is_not_forgotten_for_newer_ones():
    async def stream(request):
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await reply.prepare(request)
        await reply.write(b'data: {"choices": [{"text": "a"}]}\n\n')
        if b'"user"' in request["body"]:
            await may_end.wait()
        await reply.write(b"data: [DONE]\n\n")
        return reply

    async def held_after_others(router, first):
        for number in range(first, first + 4):
            await router.complete(ids(LENGTH, number), stream=True)
        return (await router.admin("/v1/explain", {"model": "emulated", "prompt": ids(LENGTH)})).json["matched_tokens"]

    may_end = asyncio.Event()
    async with Stub(routes={"/v1/completions": stream}) as engine:
        async with running({"url": engine.url, "cache": {"capacity_tokens": 3 * WHOLE}}) as router:
            long = asyncio.create_task(router.complete(ids(LENGTH), stream=True, user="slow"))
            await until(lambda: router.metric("adp_rank_known_blocks"))
            assert await held_after_others(router, 2) == WHOLE
            may_end.set()
            await long
            assert await held_after_others(router, 10) == 0


async def test_misses_teach_the_capacity():
    """The cache holds 20 prompts, less one system prompt. Each round has 5 new ones, a recent one and an old one."""

    def prompt(number):
        return ids(16) + ids(LENGTH - 16, number)

    old, recent = [], []
    async with (
        Emulator(ranks=1, cache_blocks=121, speed=math.inf) as engine,
        running({"url": engine.url, "engine": "openai"}) as router,
    ):
        for end in range(5, 155, 5):
            for number in range(end - 5, end):
                await router.complete(prompt(number))
            recent.append(await router.complete(prompt(end - 3)))
            if end >= 60:
                old.append(await router.complete(prompt(end - 60)))
    assert {reply.cached for reply in old} == {16}
    assert old[0].matched == WHOLE
    assert sum(reply.matched == 16 for reply in old) >= 0.6 * len(old)
    assert {(reply.matched, reply.cached) for reply in recent} == {(WHOLE, WHOLE)}


async def test_a_lost_head_shows_that_all_before_it_is_lost():
    async with Stub({"usage": usage(LENGTH, 0)}) as stub, running(stub.url) as router:
        for number in (0, 1, 2, 1):
            await router.complete(ids(LENGTH, number))
        stub.reply = {"usage": usage(LENGTH, WHOLE)}
        assert [(await router.complete(ids(LENGTH, number))).matched for number in (0, 1, 2)] == [0, WHOLE, WHOLE]


async def test_overwritten_tails_do_not_make_the_router_forget_other_chats():
    """llama.cpp keeps the shared start of a short prompt, and drops the rest for a similar one."""
    prompts = [ids(48) + ids(LENGTH - 48, number) for number in range(12)]
    async with Stub({"usage": usage(LENGTH, 48)}) as stub, running(stub.url) as router:
        for prompt in prompts + prompts[-4:]:
            await router.complete(prompt)
        stub.reply = {"usage": usage(LENGTH, WHOLE)}
        assert {(await router.complete(prompt)).matched for prompt in prompts} == {WHOLE}
