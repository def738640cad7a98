"""A server in front of an engine that gives it faults."""

import json
from contextlib import asynccontextmanager

from aiohttp import web

from tests.support.routers import open_session
from tests.support.stubs import Stub

_RELAYED = ("/v1/models", "/metrics", "/kv_event_sources", "/tokenize", "/v1/probe")


@asynccontextmanager
async def hop(url, *, pin=lambda given: given, body=lambda body: body, reply=lambda reply: reply, hidden=()):
    """`pin`, `body` and `reply` change what passes. `hidden` routes give 404."""

    async def relay(request):
        if request.path in hidden:
            return web.Response(status=404)
        rank = pin(request.headers.get("x-data-parallel-rank"))
        sent = body(json.loads(request["body"])) if request["body"] else None
        headers = {} if rank is None else {"x-data-parallel-rank": str(rank)}
        async with session.request(request.method, url + request.path, json=sent, headers=headers) as answer:
            if answer.content_type != "application/json":
                return web.Response(status=answer.status, text=await answer.text())
            return web.json_response(reply(await answer.json()), status=answer.status)

    async with open_session() as session, Stub(relay, dict.fromkeys(_RELAYED, relay)) as stub:
        yield stub


def without(key):
    return lambda value: {name: item for name, item in value.items() if name != key}


def in_blocks_of(size):
    """Changes a reply as if the engine reused only such blocks."""

    def change(reply):
        if details := reply.get("usage", {}).get("prompt_tokens_details"):
            details["cached_tokens"] -= details["cached_tokens"] % size
        return reply

    return change
