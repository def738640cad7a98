"""The two ends of a `SchedulerLink` that crosses between processes.

What a client or an engine wrote crosses as JSON, since it may nest deeper than pickle can go.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import orjson

from adp_router.config.tenants import Allowance
from adp_router.messages.catalog import Catalog
from adp_router.messages.link import Vitals
from adp_router.messages.placement import Outcome, Placement, PlacementRequest
from adp_router.messages.record import RequestRecord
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

    async def place(self, key: int, ask: PlacementRequest) -> Placement:
        return cast(Placement, await self.channel.call("place", key, ask))

    def first_token(self, key: int) -> None:
        self.channel.send("first_token", key)

    def settle(self, key: int, outcome: Outcome) -> None:
        self.channel.send("settle", key, outcome)

    def finish(self, key: int, record: RequestRecord) -> None:
        self.channel.send("finish", key, record)

    def report(self, vitals: Vitals) -> None:
        self.channel.send("report", vitals)

    async def list_models(self, authorization: str | None) -> list[dict[str, Any]]:
        return list(orjson.loads(await self.channel.call("list_models", authorization)))

    async def tokenize(self, pool: str, api: Api, body: dict[str, Any]) -> Sequence[int]:
        return list(await self.channel.call("tokenize", pool, api, orjson.dumps(body)))


class WorkerSession:
    """The scheduler's end. It knows what its worker holds, to release a dead worker's leases and limits."""

    def __init__(self, scheduler: Scheduler, slot: int) -> None:
        self._scheduler = scheduler
        self._slot = slot
        self._admitted: set[int] = set()
        self._placed: set[int] = set()
        self.handlers: dict[str, Callable[..., Any]] = {
            "admit": self._admit,
            "place": self._place,
            "first_token": lambda key: scheduler.first_token(self._own(key)),
            "settle": self._settle,
            "finish": self._finish,
            "report": lambda vitals: scheduler.report(vitals, slot),
            "list_models": self._list_models,
            "tokenize": lambda pool, api, body: scheduler.tokenize(pool, api, orjson.loads(body)),
        }

    def release_all(self) -> None:
        while self._placed:
            self._scheduler.settle(self._own(self._placed.pop()), Outcome())
        while self._admitted:
            self._scheduler.tenant_limits.release(self._own(self._admitted.pop()))

    def _own(self, key: int) -> int:
        """Each worker counts its keys from 0."""
        return key * _SLOTS + self._slot

    async def _admit(self, key: int, tenant: str, allowance: Allowance) -> None:
        self._admitted.add(key)
        await self._scheduler.admit(self._own(key), tenant, allowance)

    async def _place(self, key: int, ask: PlacementRequest) -> Placement:
        self._placed.add(key)
        return await self._scheduler.place(self._own(key), ask)

    async def _list_models(self, authorization: str | None) -> bytes:
        return orjson.dumps(await self._scheduler.list_models(authorization))

    def _settle(self, key: int, outcome: Outcome) -> None:
        self._placed.discard(key)
        self._scheduler.settle(self._own(key), outcome)

    def _finish(self, key: int, record: RequestRecord) -> None:
        self._admitted.discard(key)
        self._scheduler.finish(self._own(key), record)
