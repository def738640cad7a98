"""Driving what the status page shows: the history's steps, and an engine whose times a test sets."""

import json

from aiohttp import web

from tests.support.stubs import SSE, usage
from tests.support.waiting import until


def step(router, count=1):
    """What the router does once a second, unless the fixture `by_hand` has stopped that."""
    scheduler = router.router.scheduler
    for _ in range(count):
        scheduler.telemetry.history.step([pool.dispatcher for pool in scheduler.pools])


async def step_after(router, requests, count=1):
    await until(lambda: len(router.lines) == requests)
    step(router, count)


async def page_data(router):
    return (await router.admin("/page/data")).json


def taking(clock, seconds_of, cached_tokens=lambda: 0):
    """A stub's reply: a stream whose first token takes `seconds_of(rank)` on the router's clock."""

    async def reply(request):
        clock.now_s += seconds_of(int(request.headers.get("x-data-parallel-rank", 0)))
        counts = usage(len(json.loads(request["body"])["prompt"]), cached_tokens())
        events = {"choices": [{"text": "ok"}]}, {"choices": [], "usage": counts}
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        return web.Response(text=text + "data: [DONE]\n\n", headers=SSE)

    return reply
