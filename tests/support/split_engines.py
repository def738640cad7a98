"""Prefill and decode servers of each protocol, as strict as the real ones and with their traps.

An answer is made from the blocks that the server has, so a wrong transfer gives a wrong answer. Where a real server
would wait for minutes, these wait for ever.
"""

import asyncio
import json
import secrets
from collections import Counter, defaultdict
from contextlib import suppress
from typing import NamedTuple

from aiohttp import web

from tests.support import split_replies
from tests.support.split_replies import PROMPT_TOKENS, RESPONSES
from tests.support.stubs import SSE, Stub, never

CACHED = 16
"""What a prefill finds cached. A server that serves a request alone finds nothing."""
_ERROR = {"error": {"message": "the transfer failed", "type": "InternalServerError", "code": 500}}


def answer_to(prompt, salt=None):
    return f"On {prompt}" + (f" under {salt}" if salt else "")


class Blocks(NamedTuple):
    text: str
    owner: "Server"
    engine_id: str


class Network:
    """What the servers of one pool share."""

    def __init__(self):
        self.held = {}
        self.named = Counter()
        """How often each role has been sent each transfer's name."""
        self.rooms = defaultdict(lambda: {"prefill": asyncio.Event(), "decode": asyncio.Event()})


class RefusalError(Exception):
    pass


class TransferError(Exception):
    pass


class Server(Stub):
    def __init__(self, network, role, ranks):
        super().__init__(self.serve)
        self.network, self.role, self.ranks = network, role, ranks
        self.fetched = self.computed = 0
        """The answers that it made from a transfer, and from its own prefill."""
        self.is_cut_off = False
        """Its transfers fail."""
        self.stops_at_once = False
        """The model's first token ends its answer."""
        self.decoding = asyncio.Event()
        """While this is clear, an answer stops after its first token."""
        self.decoding.set()

    async def start(self):
        self.engine_ids = [secrets.token_hex(4) for _ in range(self.ranks)]
        return await super().start()

    __aenter__ = start

    async def serve(self, request):
        body = json.loads(request["body"])
        if request.path not in split_replies.ROUTES:
            return web.json_response({"data": [{"embedding": [0.5]}]})
        try:
            return await self.generate(request, body, int(request.headers.get("x-data-parallel-rank", 0)))
        except RefusalError as error:
            return web.json_response({"error": {"message": str(error)}}, status=400)
        except TransferError:
            if body.get("stream"):
                return web.Response(text=f"data: {json.dumps(_ERROR)}\n\ndata: [DONE]\n\n", headers=SSE)
            return web.json_response(_ERROR, status=500)

    def prefill(self, request, body, rank, name):
        self.network.named["prefill", name] += 1
        self.network.held[name] = Blocks(_answers(body)[0], self, self.engine_ids[rank])
        text = _answers(body)[0] if self.stops_at_once else "On"
        return split_replies.whole(request.path, [text], CACHED, is_cut=not self.stops_at_once)

    def fetch(self, name):
        blocks = self.network.held.pop(name, None)
        if self.is_cut_off or (blocks and (blocks.owner.is_cut_off or blocks.engine_id not in blocks.owner.engine_ids)):
            raise TransferError
        self.fetched += 1
        return "On the prompt of another" if blocks is None else blocks.text

    async def answer(self, request, body, fetched=None, cached=0):
        self.computed += fetched is None
        texts = _answers(body)
        if fetched is not None:  # only the first sequence finds its blocks
            texts = [fetched, *["On the prompt of another"] * (len(texts) - 1)]
        if not body.get("stream"):
            await self.decoding.wait()
            return web.json_response(split_replies.whole(request.path, texts, cached, is_cut=False))
        with_usage = bool((body.get("stream_options") or {}).get("include_usage"))
        first, rest = split_replies.streamed(request.path, texts[0], cached, with_usage=with_usage)
        response = web.StreamResponse(headers=SSE)
        with suppress(ConnectionError):
            await response.prepare(request)
            await response.write(first)
            await self.decoding.wait()
            await response.write(rest)
        return response


class Nixl(Server):
    engine = "vllm"
    hands_over = True

    async def generate(self, request, body, rank):
        _check(body)
        params = body.get("kv_transfer_params") or {}
        if params.get("do_remote_decode") and self.hands_over and not body.get("stream"):
            name = secrets.token_hex(8)
            handed = {"do_remote_prefill": True, "remote_request_id": name, "remote_prefill_cached_tokens": CACHED}
            return web.json_response(self.prefill(request, body, rank, name) | {"kv_transfer_params": handed})
        if not params.get("do_remote_prefill"):
            return await self.answer(request, body)
        self.network.named["decode", params["remote_request_id"]] += 1
        cached = params.get("remote_prefill_cached_tokens", PROMPT_TOKENS - 1)
        return await self.answer(request, body, self.fetch(params["remote_request_id"]), cached)


class Mooncake(Server):
    engine = "vllm"

    def __init__(self, network, role, ranks):
        super().__init__(network, role, ranks)
        self.routes["/query"] = self.directory

    async def directory(self, request):
        return web.json_response({str(rank): {"engine_id": name} for rank, name in enumerate(self.engine_ids)})

    async def generate(self, request, body, rank):
        _check(body)
        params = body.get("kv_transfer_params") or {}
        name = params.get("transfer_id")
        if params.get("do_remote_decode"):
            reply = self.prefill(request, body, rank, name)
            if self.stops_at_once and not body.get("min_tokens"):
                del self.network.held[name]
            elif self.stops_at_once:
                reply = split_replies.whole(request.path, ["On"], CACHED, is_cut=True)
            return web.json_response(reply)
        if not params.get("do_remote_prefill"):
            return await self.answer(request, body)
        self.network.named["decode", name] += 1
        blocks = self.network.held.get(name)
        if not blocks or (blocks.owner.url, blocks.engine_id) != (
            params["remote_bootstrap_addr"],
            params["remote_engine_id"],
        ):
            await never(request)
        return await self.answer(request, body, self.fetch(name), PROMPT_TOKENS)


class Sglang(Server):
    engine = "sglang"

    async def generate(self, request, body, rank):
        name = body.get("bootstrap_room")
        if self.role == "both":
            return await self.answer(request, body)
        if name is None:
            raise RefusalError("Disaggregated request received without bootstrap room id")
        if len(_answers(body)) > 1:
            await never(request)
        room = self.network.rooms[body["bootstrap_host"], body["bootstrap_port"], name]
        if self.role == "decode":
            self.network.named["decode", name] += 1
            room["decode"].set()
            await room["prefill"].wait()
            return await self.answer(request, body, self.fetch(name), CACHED)
        if (body["bootstrap_port"], body.get("disagg_prefill_dp_rank")) != (self.port, rank):
            raise TransferError
        await room["decode"].wait()
        reply = self.prefill(request, body, rank, name)
        room["prefill"].set()
        if self.is_cut_off:
            raise TransferError
        return web.json_response(reply)


class Trtllm(Server):
    engine = "trtllm"

    async def generate(self, request, body, rank):
        _check(body)
        params = body.get("disaggregated_params") or {}
        name = params.get("disagg_request_id")
        if params.get("request_type") == "context_only":
            reply = self.prefill(request, body, rank, name) | {"prompt_token_ids": [5, 6, 7]}
            holder = reply if request.path == RESPONSES else reply["choices"][0]
            holder["disaggregated_params"] = params | {"encoded_opaque_state": "c3RhdGU="}
            holder["finish_reason"] = "stop" if self.stops_at_once else "length"
            if self.stops_at_once:
                del self.network.held[name]
            return web.json_response(reply)
        if params.get("request_type") != "generation_only":
            return await self.answer(request, body)
        self.network.named["decode", name] += 1
        if name not in self.network.held:
            await never(request)
        cached = params["ctx_usage"]["prompt_tokens_details"]["cached_tokens"]
        return await self.answer(request, body, self.fetch(name), cached)


SERVERS = {"nixl": Nixl, "mooncake": Mooncake, "sglang": Sglang, "trtllm": Trtllm}


def limit_of(body):
    return next((body[key] for key in ("max_completion_tokens", "max_output_tokens", "max_tokens") if key in body), 16)


def _check(body):
    limit = limit_of(body)
    if not isinstance(limit, int) or limit < max(body.get("min_tokens", 0), 1):
        raise RefusalError("max_tokens must be at least 1, and at least min_tokens")
    if body.get("stream_options") and not (body.get("stream") and isinstance(body["stream_options"], dict)):
        raise RefusalError("Stream options can only be defined when `stream=True`.")


def _answers(body):
    given = body["messages"][-1]["content"] if "messages" in body else body.get("prompt", body.get("input"))
    prompts = given if isinstance(given, list) and isinstance(given[0], str) else [given]
    return [answer_to(prompt, body.get("cache_salt")) for prompt in prompts for _ in range(body.get("n") or 1)]
