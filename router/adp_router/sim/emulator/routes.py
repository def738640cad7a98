"""The emulator's HTTP routes."""

import asyncio
import base64
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from aiohttp import web

from adp_router.config.values import HostPort
from adp_router.sim.emulator.bodies import (
    MAX_MODEL_LEN,
    ChatBody,
    CompletionBody,
    Conversation,
    ProbeBody,
    ReadBody,
    Text,
    TokenizeBody,
    TransferParams,
)
from adp_router.sim.emulator.controls import Controls
from adp_router.sim.emulator.engine import Engine
from adp_router.sim.emulator.errors import ApiError, answer_errors, json_reply, parse
from adp_router.sim.emulator.events import Publisher
from adp_router.sim.emulator.metrics import metrics_page
from adp_router.sim.emulator.replies import DONE, Reply, event
from adp_router.sim.emulator.sequences import Generation, Namespace, block_hashes, windows
from adp_router.sim.emulator.transfers import READ_ROUTE, Connector

RANK_HEADER = "x-emulated-rank"
_EVENT_STREAM = {"content-type": "text/event-stream; charset=utf-8"}
_MAX_BODY_BYTES = 16 * 2**20
_INLINE_BODY_BYTES = 32 * 2**10
_TOKENS_PER_WRITE = 64
_DEFAULT_OUTPUT_TOKENS = 16

Result = TypeVar("Result")


async def _read(request: web.Request, reader: Callable[[bytes], Result]) -> Result:
    raw = await request.read()
    return reader(raw) if len(raw) <= _INLINE_BODY_BYTES else await asyncio.to_thread(reader, raw)


async def _server_info(connector: Connector, request: web.Request) -> web.Response:
    return json_reply({"vllm_config": {"kv_transfer_config": connector.config}, "vllm_env": {}, "system_env": {}})


async def _give_blocks(connector: Connector, request: web.Request) -> web.Response:
    return json_reply(connector.give(parse(ReadBody, await request.read())))


class Routes:
    def __init__(
        self,
        engine: Engine,
        publisher: Publisher | None,
        connector: Connector | None,
        model: str,
        adapters: list[str],
        only_rank: int | None,
    ) -> None:
        """With `only_rank`, that rank serves every request, and the metrics are its own."""
        self._only_rank = only_rank
        self._engine = engine
        self._spec = engine.replica.spec
        self._publisher = publisher
        self._connector = connector
        self._model = model
        self._adapters = adapters

    def application(self) -> web.Application:
        app = web.Application(middlewares=[answer_errors], client_max_size=_MAX_BODY_BYTES)
        app.router.add_post("/v1/chat/completions", partial(self._generate, ChatBody))
        app.router.add_post("/v1/completions", partial(self._generate, CompletionBody))
        app.router.add_post("/v1/probe", self._probe)
        app.router.add_post("/tokenize", self._tokenize)
        Controls(self._engine, self._adapters).add_to(app.router)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/kv_event_sources", self._event_sources)
        if self._connector is not None:
            app.router.add_get("/server_info", partial(_server_info, self._connector))
            app.router.add_post(READ_ROUTE, partial(_give_blocks, self._connector))
        return app

    async def _generate(self, shape: type[ChatBody | CompletionBody], request: web.Request) -> web.StreamResponse:
        body, generation = await _read(request, partial(self._prepare, shape))
        connector, params = self._connector, body.kv_transfer_params or TransferParams()
        where = HostPort(*request.get_extra_info("sockname", ("", 0))[:2])
        try:
            rank = self._rank(request)
            if connector is not None and params.do_remote_prefill:
                generation = self._transferred(generation, await connector.fetch(params, rank))
        except ApiError as error:
            if not body.stream:
                raise
            return web.Response(body=event(error.body) + DONE, headers=_EVENT_STREAM)
        reply = Reply(body, generation)
        await self._engine.await_release()
        with self._engine.running(generation, rank):
            if body.stream:
                stream = web.StreamResponse(headers={**_EVENT_STREAM, RANK_HEADER: str(rank)})
                with suppress(ConnectionError):
                    await stream.prepare(request)
                    sent = 0
                    while sent < generation.output_tokens:
                        end = min(await generation.made_more_than(sent), sent + _TOKENS_PER_WRITE)
                        await stream.write(reply.events(sent, end))
                        sent = end
                return stream
            await generation.made_more_than(generation.output_tokens - 1)
        whole = reply.whole()
        if connector is not None:
            whole["kv_transfer_params"] = connector.hold(generation, where) if params.do_remote_decode else None
        response = json_reply(whole)
        response.headers[RANK_HEADER] = str(rank)
        return response

    def _transferred(self, generation: Generation, digest: int) -> Generation:
        if digest != generation.digest:
            prompt = generation.tokens[: generation.prompt_tokens]
            generation = Generation.of(generation.namespace, prompt, generation.output_tokens, self._spec, digest)
        generation.is_transferred = True
        return generation

    def _prepare(
        self, shape: type[ChatBody | CompletionBody], raw: bytes
    ) -> tuple[ChatBody | CompletionBody, Generation]:
        body: ChatBody | CompletionBody = parse(shape, raw)
        namespace = Namespace(self._model, self._adapter(body.model), body.cache_salt)
        prompt = body.tokens()
        body.check(len(prompt))
        return body, Generation.of(namespace, prompt, body.token_limit or _DEFAULT_OUTPUT_TOKENS, self._spec)

    def _adapter(self, name: str | None) -> str | None:
        if not name or name == self._model:
            return None
        if name not in self._adapters:
            message = f"The model `{name}` does not exist. Valid aliases: {self._model}."
            raise ApiError(message, "model", 404, "NotFoundError")
        return name

    def _rank(self, request: web.Request) -> int:
        if self._only_rank is not None:
            return self._only_rank
        try:
            rank = int(request.headers.get("X-data-parallel-rank", ""))
        except ValueError:
            return self._engine.least_loaded()
        if not 0 <= rank < self._spec.ranks:
            raise ApiError(f"data_parallel_rank {rank} is out of range [0, {self._spec.ranks}).")
        return rank

    async def _probe(self, request: web.Request) -> web.Response:
        hashes, moving, tokens = await _read(request, self._probed_hashes)
        replica = self._engine.replica
        answers = []
        for rank, state in enumerate(self._engine.ranks):
            load = replica.load(rank)
            reusable = replica.reusable(rank, hashes, moving, tokens)._asdict() if self._spec.reuse else {}
            answers.append(
                {
                    "rank": rank,
                    "matched_tokens": replica.match(rank, hashes, len(hashes) * self._spec.block_size),
                    "active_requests": len(state.active),
                    "active_tokens": load.active_tokens,
                    "queued_prefill_tokens": load.queued_prefill_tokens,
                    "context_tokens": load.context_tokens,
                    "kv_usage": load.kv_usage,
                    **reusable,
                }
            )
        return json_reply({"ranks": answers})

    def _probed_hashes(self, raw: bytes) -> tuple[list[int], list[tuple[int, int]], int]:
        body = parse(ProbeBody, raw, 422)
        try:
            packed = base64.b64decode(body.tokens_b64, validate=True)
        except ValueError:
            packed = None
        if packed is None or len(packed) % 4:
            raise ApiError("tokens_b64 must be base64 of little-endian uint32 ids.", "tokens_b64", 422)
        namespace = Namespace(body.model, body.adapter, body.cache_salt)
        return block_hashes(namespace, packed, self._spec), windows(namespace, packed, self._spec), len(packed) // 4

    async def _tokenize(self, request: web.Request) -> web.Response:
        def tokenize(raw: bytes) -> list[int]:
            body = parse(TokenizeBody, raw)
            self._adapter(body.model)
            return parse(Text, raw).tokens() if body.messages is None else parse(Conversation, raw).tokens()

        tokens = await _read(request, tokenize)
        return json_reply({"count": len(tokens), "max_model_len": MAX_MODEL_LEN, "tokens": tokens, "token_strs": None})

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def _models(self, request: web.Request) -> web.Response:
        def card(name: str, parent: str | None) -> dict[str, Any]:
            head = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "vllm", "root": name}
            return {**head, "parent": parent, "max_model_len": None if parent else MAX_MODEL_LEN, "permission": []}

        cards = [card(self._model, None), *(card(name, self._model) for name in self._adapters)]
        return json_reply({"object": "list", "data": cards})

    async def _metrics(self, request: web.Request) -> web.Response:
        return web.Response(text=metrics_page(self._engine, self._connector, self._model, self._only_rank))

    async def _event_sources(self, request: web.Request) -> web.Response:
        publisher = self._publisher
        return json_reply({str(rank): publisher.source(rank) for rank in range(self._spec.ranks)} if publisher else {})
