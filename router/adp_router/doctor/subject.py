"""The endpoint under examination, and the small requests that it is sent."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field
from random import Random
from typing import Any

import numpy as np
import orjson

from adp_policies.legs import Leg
from adp_router.cache.keys import Prompt, Scope
from adp_router.config.schema import EndpointConfig, PoolConfig
from adp_router.doctor.peering import Peering
from adp_router.doctor.replies import Served, served_of
from adp_router.engines.base import Engine, Facts
from adp_router.engines.client import JSON, CallError, pinned_to
from adp_router.prompts.apis import Api

ASSUMED_BLOCK_SIZE = 64

_WORDS = ("time", "year", "way", "day", "man", "life", "hand", "part", "week", "work", "home", "water")
_PLAIN_IDS = range(40, 240)  # within every vocabulary
_MIN_TRIAL_TOKENS = 96


Detour = Callable[[Api, dict[str, Any], dict[str, str]], Awaitable[Any]]
"""Takes a request's API, body and headers, and gives the reply. Raises `CallError`."""


@dataclass
class Subject:
    pool: PoolConfig
    config: EndpointConfig
    engine: Engine
    model: str
    facts: Facts
    peering: Peering
    ranks: int
    block_size: int | None
    takes_chats: bool = True
    is_split: bool = False
    """Whether its pool splits prefill from decode."""
    detours: dict[int, Detour] = field(default_factory=dict)
    """For the ranks that cannot serve a request alone."""

    async def send(self, body: dict[str, Any], rank: int = 0) -> Served:
        """Have one token generated. Raises `CallError`."""
        return served_of(await self.post(api_of(body), {"max_tokens": 1, **body}, rank))

    async def post(self, api: Api, body: dict[str, Any], rank: int = 0, headers: dict[str, str] | None = None) -> Any:
        """Raises `CallError`."""
        if rank in self.detours:
            return await self.detours[rank](api, body, headers or {})
        return await self.post_leg(api, body, rank, headers or {}, Leg.WHOLE)

    async def post_leg(self, api: Api, body: dict[str, Any], rank: int, headers: dict[str, str], leg: Leg) -> Any:
        """Raises `CallError`."""
        pin = await self._pin(body, rank, leg)
        return await self.engine.client.post_json(api.value, {"model": self.model, **body}, pin | headers)

    async def stream(self, body: dict[str, Any]) -> AsyncGenerator[bytes, None]:
        """A completion on the first rank, piece by piece. Raises `CallError`."""
        data, pin = orjson.dumps({"model": self.model, **body}), await self._pin(body, 0, Leg.WHOLE)
        async with self.engine.client.open("POST", Api.COMPLETIONS.value, data, JSON | pin) as response:
            async for piece in response.content.iter_any():
                yield piece

    async def takes(self, api: Api, body: dict[str, Any]) -> bool:
        """Whether it serves the request with no pin."""
        if self.detours:
            return False
        try:
            await self.engine.client.post_json(api.value, {"model": self.model, **body})
        except CallError:
            return False
        return True

    def new_ids(self, tokens: int | None = None) -> dict[str, Any]:
        return {"prompt": Random().choices(_PLAIN_IDS, k=tokens or self._trial_tokens)}

    def new_words(self) -> str:
        return " ".join(Random().choices(_WORDS, k=self._trial_tokens))

    def new_text(self) -> dict[str, Any]:
        """A chat where the model takes one."""
        text = self.new_words()
        return {"messages": [{"role": "user", "content": text}]} if self.takes_chats else {"prompt": text}

    async def greet(self) -> None:
        """Find out whether the model has a chat template. Raises `CallError`."""
        try:
            await self.send({"messages": [{"role": "user", "content": "Hello"}]})
        except CallError as error:
            if error.status not in (400, 404):
                raise
            self.takes_chats = False

    def prompt_of(self, body: dict[str, Any]) -> Prompt:
        """For a body from `new_ids`."""
        return Prompt.of(Scope(self.model, None, body.get("cache_salt")), np.array(body["prompt"], np.uint32))

    @property
    def _trial_tokens(self) -> int:
        """An odd number of blocks and a half, of which a larger or a smaller block size would reuse another part."""
        size = self.block_size or ASSUMED_BLOCK_SIZE
        return (max(_MIN_TRIAL_TOKENS // size, 3) | 1) * size + size // 2 + 1

    async def _pin(self, body: dict[str, Any], rank: int, leg: Leg) -> dict[str, str]:
        is_sidecar = self.config.engine == "adp-router"
        number = rank if is_sidecar else (self.config.first_rank or 0) + rank  # a sidecar counts positions from 0
        headers = pinned_to(number, self.ranks)
        if is_sidecar:
            prompt = self.prompt_of(body) if isinstance(body.get("prompt"), list) else None
            headers |= await self.peering.headers(self.model, number, prompt, leg if self.is_split else None)
        return headers


def api_of(body: dict[str, Any]) -> Api:
    return Api.CHAT if "messages" in body else Api.COMPLETIONS
