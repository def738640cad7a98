"""The two ends of a `SchedulerLink` that crosses between processes.

What a client or an engine wrote crosses as JSON, since it may nest deeper than pickle can go.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any, cast

import orjson

from adp_router.config.tenants import Allowance
from adp_router.messages.catalog import Catalog
from adp_router.messages.link import Vitals
from adp_router.messages.placement import Placement, PlacementRequest, RankLease
from adp_router.messages.record import RequestRecord
from adp_router.messages.results import Outcome
from adp_router.prompts.apis import Api
from adp_router.scheduler.scheduler import Scheduler
from adp_router.workers.channel import Channel

_SLOTS = 256


class RemoteScheduler:
    """The worker's end."""

    channel: Channel
    catalog: Catalog

    async def admit(self, key: int, tenant: str, allowance: Allowance) -> None:
        await self.channel.call("admit", key, tenant, allowance)

    async def place(self, key: int, request: PlacementRequest) -> Placement:
        return cast(Placement, await self.channel.call("place", key, request))

    def prefilled(self, key: int, outcome: Outcome) -> None:
        self.channel.send("prefilled", key, outcome)

    async def place_decode(self, key: int, *, transfers: bool) -> RankLease | None:
        return cast(RankLease | None, await self.channel.call("place_decode", key, transfers))

    async def move(self, key: int, destination: str) -> RankLease | None:
        return cast(RankLease | None, await self.channel.call("move", key, destination))

    def first_token(self, key: int) -> None:
        self.channel.send("first_token", key)

    def settle(self, key: int, outcome: Outcome) -> None:
        self.channel.send("settle", key, outcome)

    def finish(self, key: int, record: RequestRecord) -> None:
        self.channel.send("finish", key, record)

    async def review(self, flowing: Sequence[int], movable: Sequence[int]) -> list[int]:
        return list(await self.channel.call("review", flowing, movable))

    def report(self, vitals: Vitals) -> None:
        self.channel.send("report", vitals)

    async def list_models(self, authorization: str | None) -> list[dict[str, Any]]:
        return list(orjson.loads(await self.channel.call("list_models", authorization)))

    async def find_adapters(self) -> None:
        await self.channel.call("find_adapters")

    async def cors_headers(self, origin: str) -> dict[str, str]:
        return dict(await self.channel.call("cors_headers", origin))

    async def tokenize(self, pool: str, api: Api, body: dict[str, Any]) -> Sequence[int]:
        return list(await self.channel.call("tokenize", pool, api, json.dumps(body)))


class WorkerSession:
    """The scheduler's end. It knows what its worker holds, to release a dead worker's leases and limits."""

    def __init__(self, scheduler: Scheduler, slot: int) -> None:
        self._scheduler = scheduler
        self._slot = slot
        self._open: set[int] = set()
        self.handlers: dict[str, Callable[..., Any]] = {
            "admit": self._admit,
            "place": self._place,
            "prefilled": lambda key, outcome: scheduler.prefilled(self._own(key), outcome),
            "place_decode": lambda key, transfers: scheduler.place_decode(self._own(key), transfers=transfers),
            "move": lambda key, destination: scheduler.move(self._own(key), destination),
            "first_token": lambda key: scheduler.first_token(self._own(key)),
            "settle": lambda key, outcome: scheduler.settle(self._own(key), outcome),
            "review": self._review,
            "finish": self._finish,
            "report": lambda vitals: scheduler.report(vitals, slot),
            "list_models": self._list_models,
            "find_adapters": scheduler.find_adapters,
            "cors_headers": scheduler.cors_headers,
            "tokenize": lambda pool, api, body: scheduler.tokenize(pool, api, json.loads(body)),
        }

    def release_all(self) -> None:
        for key in map(self._own, self._open):
            self._scheduler.settle(key, Outcome())
            self._scheduler.finish(key, None)
        self._open.clear()

    def _own(self, key: int) -> int:
        """Each worker counts its keys from 0."""
        return key * _SLOTS + self._slot

    async def _admit(self, key: int, tenant: str, allowance: Allowance) -> None:
        self._open.add(key)
        await self._scheduler.admit(self._own(key), tenant, allowance)

    async def _place(self, key: int, request: PlacementRequest) -> Placement:
        self._open.add(key)
        return await self._scheduler.place(self._own(key), request)

    async def _list_models(self, authorization: str | None) -> bytes:
        return orjson.dumps(await self._scheduler.list_models(authorization))

    async def _review(self, flowing: Sequence[int], movable: Sequence[int]) -> list[int]:
        recalled = await self._scheduler.review([*map(self._own, flowing)], [*map(self._own, movable)])
        return [key // _SLOTS for key in recalled]

    def _finish(self, key: int, record: RequestRecord) -> None:
        self._open.discard(key)
        self._scheduler.finish(self._own(key), record)
