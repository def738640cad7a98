"""A router before prefill and decode servers, directly or through sidecars."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from tests.support.routers import COMPLETIONS, running, through
from tests.support.split_engines import SERVERS, Network, answer_to
from tests.support.split_replies import RESPONSES
from tests.support.waiting import until

PROTOCOLS = list(SERVERS)
IN_TURN = ["nixl", "mooncake", "trtllm"]
"""Their decode leg follows the prefill's reply, and their ranks can serve a request alone."""
SOON_FROZEN = {"timeout": "2s", "down_after": 1}

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
in_turn = pytest.mark.parametrize("protocol", IN_TURN)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


class Sides:
    """The servers p0, p1, d0, b0 and so on."""

    def __init__(self, protocol, prefills, decodes, both, ranks):
        self.protocol, self.network = protocol, Network()
        self.prefills, self.decodes, self.both = (
            [SERVERS[protocol](self.network, role, ranks) for _ in range(count)]
            for role, count in (("prefill", prefills), ("decode", decodes), ("both", both))
        )
        self.named = {
            f"{server.role[0]}{at}": server
            for side in (self.prefills, self.decodes, self.both)
            for at, server in enumerate(side)
        }
        self.servers = list(self.named.values())
        self.prefill, self.decode = self.prefills[0], self.decodes[0]

    def endpoints(self, *, with_roles=True):
        return [
            {"name": name, "url": server.url, "engine": server.engine, "ranks": server.ranks}
            | (self.role_of(server) if with_roles else {})
            for name, server in self.named.items()
        ]

    def role_of(self, server):
        return {"role": server.role} | ({"bootstrap_port": server.port} if server.role == "prefill" else {})

    def pool(self, **keys):
        transfer = {"protocol": self.protocol, "conditional": False} | keys.pop("transfer", {})
        return {"model": "emulated", "transfer": transfer, **keys}

    def is_quiet(self):
        return not any(server.active for server in self.servers)


@asynccontextmanager
async def servers(protocol, prefills=1, decodes=1, both=0, ranks=1):
    sides = Sides(protocol, prefills, decodes, both, ranks)
    async with AsyncExitStack() as stack:
        for server in sides.servers:
            await stack.enter_async_context(server)
        yield sides
    assert set(sides.network.named.values()) <= {1}, "a transfer's name was used twice"


@asynccontextmanager
async def split(protocol, prefills=1, decodes=1, both=0, ranks=1, *, sidecars=None, pool=None, **top):
    """Gives the front and the `Sides`. At the end, no server may be at work and no router may hold anything.

    `sidecars`: one for each server, with roles `told` by them or `declared` at the front; or one that is `shared`.
    """
    common = {key: top[key] for key in ("clock", "health") if key in top}
    async with servers(protocol, prefills, decodes, both, ranks) as sides, AsyncExitStack() as stack:
        endpoints, behind = sides.endpoints(with_roles=sidecars != "declared"), []
        if sidecars is not None:
            groups = [endpoints] if sidecars == "shared" else [[endpoint] for endpoint in endpoints]
            own = {"model": "emulated"} if sidecars == "declared" else sides.pool()
            behind = [await stack.enter_async_context(running(*group, pool=own, **common)) for group in groups]
            endpoints = [
                through(sidecar) | {"name": name} | (sides.role_of(server) if sidecars == "declared" else {})
                for sidecar, (name, server) in zip(behind, sides.named.items(), strict=False)
            ]
        front = await stack.enter_async_context(running(*endpoints, pool=sides.pool(**pool or {}), **top))
        front.sidecars = behind
        yield front, sides
        await until(sides.is_quiet)
        for router in (front, *behind):
            await until(router.is_idle)
            await until(lambda router=router: holds_nothing(router.router))


def holds_nothing(router):
    scheduler = router.scheduler
    is_leased = any(pool.dispatcher.leased or pool.dispatcher.waiting for pool in scheduler.pools)
    return not (is_leased or scheduler._attempts or router.http_worker.relay.exchanges)


def text_of(reply):
    """Of a completion, streamed or not."""
    if reply.headers["content-type"].startswith("application/json"):
        return reply.json["choices"][0]["text"] if reply.status == 200 else reply.body
    events = [json.loads(line[6:]) for line in reply.body.splitlines() if line.startswith(b"data: {")]
    return "".join(choice["text"] for event in events for choice in event.get("choices", ()))


def body_for(route, **fields):
    given = {COMPLETIONS: {"prompt": "rivers"}, RESPONSES: {"input": "rivers"}}
    return {"model": "emulated", **given.get(route, {"messages": [{"role": "user", "content": "rivers"}]}), **fields}


async def answered(router, prompt="rivers", **fields):
    """The reply, which has to be right."""
    reply = await router.complete(prompt, **{"max_tokens": 8} | fields)
    assert (reply.status, text_of(reply)) == (200, answer_to(prompt))
    return reply


def asking(router, prompt="rivers", **fields):
    return asyncio.create_task(answered(router, prompt, **fields))


def ranks_of(reply):
    return reply.headers.get("x-adp-prefill-rank"), reply.rank


async def await_active(router, *wanted):
    async def holds():
        return await router.active() == list(wanted)

    await until(holds)


async def last_line(router, count=1):
    await until(lambda: len(router.lines) >= count)
    return router.lines[-1]


def once(server, reply):
    """The server's next request gets this reply."""

    async def first(request):
        server.reply = server.serve
        return await reply(request)

    server.reply = first
