"""Requests that the emulator's tests share."""

import base64
import struct


async def post(client, path, body, rank=None, status=200):
    headers = {} if rank is None else {"X-data-parallel-rank": str(rank)}
    async with client.post(path, json=body, headers=headers) as response:
        assert response.status == status, await response.text()
        return await response.json()


async def cached_tokens(client, prompt, rank=0, **fields):
    reply = await post(client, "/v1/completions", {"prompt": list(prompt), "max_tokens": 1, **fields}, rank)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def probe(client, tokens, **fields):
    packed = base64.b64encode(struct.pack(f"<{len(tokens)}I", *tokens)).decode()
    return (await post(client, "/v1/probe", {"model": "emulated", "tokens_b64": packed, **fields}))["ranks"]


async def matches(client, tokens, **fields):
    return [rank["matched_tokens"] for rank in await probe(client, tokens, **fields)]
