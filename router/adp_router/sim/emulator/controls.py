"""The emulator's routes that administer it. They are vLLM's, but no running request is ever aborted or preempted."""

import asyncio
from typing import Literal

from aiohttp import web
from pydantic import BaseModel, Field

from adp_router.sim.emulator.engine import Engine
from adp_router.sim.emulator.errors import ApiError, json_reply, parse

_IDLE_POLL_S = 0.005
_MAX_ADAPTERS = 4096
_PAUSE = object()


class _Adapter(BaseModel):
    lora_name: str = Field(min_length=1)


class _Rpc(BaseModel):
    method: Literal["reload_weights"]


class Controls:
    def __init__(self, engine: Engine, adapters: list[str]) -> None:
        self._engine = engine
        self._adapters = adapters

    def add_to(self, router: web.UrlDispatcher) -> None:
        router.add_post("/reset_prefix_cache", self._reset)
        router.add_post("/pause", self._pause)
        router.add_post("/resume", self._resume)
        router.add_post("/collective_rpc", self._call_workers)
        router.add_get("/is_sleeping", self._is_sleeping)
        router.add_post("/v1/load_lora_adapter", self._load)
        router.add_post("/v1/unload_lora_adapter", self._unload)

    async def _reset(self, request: web.Request) -> web.Response:
        if request.query.get("reset_running_requests") != "true":
            return json_reply({"success": self._empty_caches()})
        self._engine.hold(hold := object())
        try:
            return json_reply({"success": await self._empty_once_idle()})
        finally:
            self._engine.release(hold)

    async def _pause(self, request: web.Request) -> web.Response:
        self._engine.hold(_PAUSE)
        await self._empty_once_idle()
        return json_reply({"status": "paused"})

    async def _resume(self, request: web.Request) -> web.Response:
        self._engine.release(_PAUSE)
        return json_reply({"status": "resumed"})

    async def _call_workers(self, request: web.Request) -> web.Response:
        """There are no weights to read, so this only checks the call."""
        parse(_Rpc, await request.read())
        return web.Response()

    async def _is_sleeping(self, request: web.Request) -> web.Response:
        return json_reply({"is_sleeping": _PAUSE in self._engine.holds})

    async def _load(self, request: web.Request) -> web.Response:
        name = parse(_Adapter, await request.read()).lora_name
        if name in self._adapters or len(self._adapters) >= _MAX_ADAPTERS:
            raise ApiError("This adapter is loaded already, or too many are.", "lora_name")
        self._adapters.append(name)
        return web.Response(text="loaded")

    async def _unload(self, request: web.Request) -> web.Response:
        name = parse(_Adapter, await request.read()).lora_name
        if name not in self._adapters:
            raise ApiError("This adapter is not loaded.", "lora_name", 404, "NotFoundError")
        self._adapters.remove(name)
        return web.Response(text="unloaded")

    async def _empty_once_idle(self) -> bool:
        while any(state.active for state in self._engine.ranks):  # noqa: ASYNC110
            await asyncio.sleep(_IDLE_POLL_S)
        return self._empty_caches()

    def _empty_caches(self) -> bool:
        emptied = [self._engine.replica.reset_cache(rank) for rank in range(len(self._engine.ranks))]
        return all(emptied)
