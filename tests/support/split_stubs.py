"""A router in front of a stub prefill server, `a`, and a stub decode server, `b`, which always pairs if it can."""

import json
from contextlib import asynccontextmanager

from aiohttp import web

from tests.support.routers import running
from tests.support.stubs import SSE, Stub, usage

NOTHING_HANDED = {"choices": [{"finish_reason": "length"}], "usage": usage(65)}
HANDED = NOTHING_HANDED | {"kv_transfer_params": {"do_remote_prefill": True, "remote_block_ids": [[1]]}}


async def decode_reply(request):
    reply = {"choices": [{"text": "ok"}]}
    if json.loads(request["body"]).get("stream"):
        return web.Response(text=f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n", headers=SSE)
    return web.json_response(reply)


@asynccontextmanager
async def split_pool(protocol="nixl", ranks=2, pool=None, **top):
    async with Stub(HANDED) as prefill, Stub(decode_reply) as decode:
        shared = {"engine": "vllm" if protocol == "nixl" else protocol, "ranks": ranks}
        endpoints = {"url": prefill.url, "role": "prefill", **shared}, {"url": decode.url, "role": "decode", **shared}
        pool = {"transfer": {"protocol": protocol, "conditional": False}, **(pool or {})}
        async with running(*endpoints, pool=pool, **top) as router:
            yield router, prefill, decode
