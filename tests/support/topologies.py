"""The same engines behind each arrangement of routers, and the ways in which an engine can fail."""

import json
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web

from tests.support.routers import running, through
from tests.support.stubs import SSE, Stub, never
from tests.support.waiting import until

TOPOLOGIES = ["direct", "sidecar by stream", "sidecar by JSON", "two pools"]
BASE, ADAPTER = "emulated", "tuned"
TOKEN_EVENT = b'data: {"choices": [{"text": "ok"}]}\n\n'
ERROR_EVENT = b'data: {"error": {"message": "the engine is dead", "code": 500}}\n\n'
DONE = b"data: [DONE]\n\n"


def listing(*adapters):
    return {"data": [{"id": BASE}, *({"id": name, "parent": BASE} for name in adapters)]}


async def serve(request):
    if json.loads(request["body"]).get("stream"):
        return web.Response(body=TOKEN_EVENT + DONE, headers=SSE)
    return web.json_response({"choices": [{"text": "ok"}]})


def answering(status):
    async def reply(request):
        return web.json_response({"status": status}, status=status)

    return reply


def streaming(*events, then=None):
    """Each event is a write of its own."""

    async def reply(request):
        response = web.StreamResponse(headers=SSE)
        await response.prepare(request)
        for event in events:
            await response.write(event)
        if then is not None:
            await then(request)
        return response

    return reply


async def hang_up(request):
    request.transport.abort()
    return web.Response()


async def hang_up_after_head(request):
    await web.StreamResponse(headers={"content-type": "application/json"}).prepare(request)
    return await hang_up(request)


FAILING_REPLIES = {
    **{str(status): answering(status) for status in (400, 401, 403, 404, 429, 500, 502, 503, 504)},
    "hangs up": hang_up,
    "error event": streaming(ERROR_EVENT, DONE),
    "dies after its head": streaming(then=hang_up),
    "dies after a head of JSON": hang_up_after_head,
    "silent": never,
    "silent after its head": streaming(then=never),
}


def engine(*adapters):
    probe = {"ranks": [{"rank": 0, "matched_tokens": 0}]}
    return Stub(serve, {"/v1/models": listing(*adapters), "/v1/probe": probe})


@asynccontextmanager
async def deployed(topology, engines, *, policy="round-robin", **settings):
    """Gives the front, whose ranks a/0, b/0 and so on are the engines. `.sidecars` has one for each, or none."""
    common = {key: settings[key] for key in ("clock", "health") if key in settings}
    async with AsyncExitStack() as stack:
        sidecars = []
        for one in () if topology == "direct" else engines:
            endpoint = {"name": "engine", "url": one.url}
            if topology == "sidecar by JSON":  # a sidecar that probes its engine offers no stream
                endpoint["cache"] = {"source": "probe", "url": one.url}
            pools = [{"model": BASE, "probe_timeout": "10s", "endpoints": [endpoint]}]
            if topology == "two pools":
                other = await stack.enter_async_context(Stub())
                pools.insert(0, {"model": "other", "endpoints": [{"name": "other", "url": other.url, "ranks": 3}]})
            sidecars.append(await stack.enter_async_context(running(pools=pools, **common)))
        endpoints = [through(sidecar) for sidecar in sidecars] or [one.url for one in engines]
        front = await stack.enter_async_context(running(*endpoints, pool={"model": BASE, "policy": policy}, **settings))
        front.sidecars = sidecars
        yield front


async def states(router, field="state"):
    return [rank[field] for rank in (await router.ranks()).values()]


async def await_states(router, *wanted, field="state"):
    async def holds():
        return await states(router, field) == list(wanted)

    await until(holds)
