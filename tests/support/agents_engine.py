"""Messages and Responses in front of emulated ranks, with the faults that a test asks for."""

import json
from contextlib import asynccontextmanager

from aiohttp import web

from adp_router.prompts.apis import Api
from tests.support.hops import hop
from tests.support.routers import CHAT, open_session

MESSAGES, RESPONSES = Api.MESSAGES.value, Api.RESPONSES.value


@asynccontextmanager
async def agents_engine(url, change=lambda text: text, unpinned=(), version=None):
    """It takes only messages of plain text, which `change` alters. On `unpinned` routes, rank 0 serves all."""

    async def serve(request):
        body = json.loads(request["body"])
        given = body.get("messages") or body["input"]
        if "tools" in body:
            return web.Response(status=400)
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        messages = [message | {"content": change(message["content"])} for message in messages]
        chat = {"model": body["model"], "messages": messages, "max_tokens": 1, "cache_salt": body.get("cache_salt")}
        rank = "0" if request.path in unpinned else request.headers.get("x-data-parallel-rank", "0")
        async with session.post(url + CHAT, json=chat, headers={"x-data-parallel-rank": rank}) as reply:
            counts = (await reply.json())["usage"]
        tokens, details = counts["prompt_tokens"], counts["prompt_tokens_details"]
        usage = {"input_tokens": tokens, "input_tokens_details": details}
        if request.path == MESSAGES:
            cached = details["cached_tokens"]
            usage = {"input_tokens": tokens - cached, "cache_read_input_tokens": cached}
        return web.json_response({"usage": usage})

    async with open_session() as session, hop(url) as engine:
        engine.routes |= {MESSAGES: serve, RESPONSES: serve} | ({"/version": {"version": version}} if version else {})
        yield engine
