"""Servers that fail at any point, clients that leave, and reloads, all at once."""

import asyncio
import json
from random import Random

import aiohttp
import pytest

from tests.support.routers import configuration, load
from tests.support.split_engines import answer_to
from tests.support.split_pools import answered, each_protocol, split, text_of
from tests.support.topologies import FAILING_REPLIES, hang_up
from tests.support.waiting import until

FAULTS = [reply for name, reply in FAILING_REPLIES.items() if not name.startswith("silent")]
SETTINGS = {"retry": {"burst": 10_000}, "health": {"eject_for": "50ms", "slow_start": "0s"}}
CAPPED = {"preset": "least-load", "max_active": 2}


async def dawdle(rng, most=20):
    for _ in range(rng.randrange(most)):
        await asyncio.sleep(0)


def unreliable(server, rng):
    async def reply(request):
        await dawdle(rng)
        if (luck := rng.random()) < 0.15:
            return await rng.choice(FAULTS)(request)
        response = await server.serve(request)
        await dawdle(rng)
        return await hang_up(request) if luck < 0.2 else response

    return reply


async def ask(router, rng, prompt):
    """Gives whether it was answered in full."""
    reply = asyncio.create_task(router.complete(prompt, stream=rng.random() < 0.5, n=rng.choice([1] * 9 + [2])))
    if rng.random() < 0.25:
        await dawdle(rng, 60)
        reply.cancel()
    [reply] = await asyncio.gather(reply, return_exceptions=True)
    if isinstance(reply, asyncio.CancelledError | aiohttp.ClientPayloadError):
        return False
    if isinstance(reply, Exception):
        raise reply
    if reply.status != 200:
        assert b"internal_error" not in reply.body
        return False
    if b'data: {"error"' in reply.body:
        return False
    assert text_of(reply) == answer_to(prompt)
    return True


@each_protocol
@pytest.mark.parametrize(
    ("sidecars", "policy"),
    [
        (None, "default"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(None, "throughput"), (None, CAPPED), ("shared", "default")]
        ),
    ],
    ids=json.dumps,
)
async def test_no_answer_is_wrong_and_nothing_is_left(protocol, sidecars, policy):
    rng, pool = Random(1), {"policy": policy, "transfer": {"conditional": policy == "throughput"}}
    async with split(protocol, 2, 2, both=1, sidecars=sidecars, pool=pool, **SETTINGS) as (router, sides):
        for server in sides.servers:
            server.reply = unreliable(server, rng)
        sides.prefills[1].stops_at_once = True

        async def keep_asking(client):
            return sum([await ask(router, rng, f"turn {turn} of {client}") for turn in range(25)])

        async def reload(endpoints):
            owner = next(iter(router.sidecars), router)
            await owner.router.reload(load(configuration(*endpoints, pool=sides.pool(**pool), **SETTINGS)))

        clients = asyncio.gather(*map(keep_asking, range(12)))
        for turn in range(1, 5):
            await until(lambda turn=turn: len(router.lines) >= 40 * turn or clients.done())
            await reload(rng.sample(sides.endpoints(), 4) if turn % 2 else sides.endpoints())
        assert sum(await clients) > 0
        assert pool["transfer"]["conditional"] or sum(decode.fetched for decode in sides.decodes) > 0

        for server in sides.servers:
            server.reply = server.serve
        await until(router.is_healthy)
        await asyncio.gather(*(answered(router) for _ in range(12)))
