"""Keeps the roster, and brings the router in line with it: one change at a time, whole or not at all."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from adp_router.config.schema import Config
from adp_router.control.roster import Change, Roster
from adp_router.control.state import StateFolder
from adp_router.fleet import drains
from adp_router.fleet.ranks import Endpoint
from adp_router.messages.errors import RefusedError
from adp_router.scheduler.pool import Pool
from adp_router.scheduler.scheduler import Scheduler
from adp_router.telemetry.tasks import Tasks

_log = logging.getLogger(__name__)

MAX_CHANGES = 1024
"""In one pool."""

TakingOn = Callable[[Config], AbstractAsyncContextManager[None]]
"""Entering does all that can fail. Leaving without an error applies the configuration."""


class Keeper:
    """A change may raise `ConflictError`, `StateError` or `SetupError`. Once begun, it cannot be cancelled."""

    def __init__(
        self, scheduler: Scheduler, written: Config, roster: Roster, folder: StateFolder | None, taking_on: TakingOn
    ) -> None:
        self.written = written
        """The configuration as its file has it."""
        self.roster = roster
        self._scheduler = scheduler
        self._folder = folder
        self._taking_on = taking_on
        self._lock = asyncio.Lock()
        self._is_open = asyncio.Event()
        self._change: asyncio.Future[None] | None = None
        self._tasks = Tasks()
        self._has_stale_drains = asyncio.Event()
        scheduler.watchers.append(self._notice_stale_drains)
        self._set_service()
        self._warn_of_lost_pools()

    def start(self) -> None:
        """Changes wait for this, as the admin listener is up before the workers are."""
        self._is_open.set()
        self._tasks.keep(self._drop_stale_drains)

    async def close(self) -> None:
        self._is_open.clear()
        await self._tasks.close()
        async with self._lock:
            pass

    async def reload(self, written: Config) -> None:
        await self._in_turn(lambda: self._configure(written, self.roster))
        self._warn_of_lost_pools()

    async def put(self, pool: str, name: str, keys: dict[str, Any] | None, arm: str | None = None) -> None:
        """With no keys, the endpoint is removed."""

        async def change() -> None:
            entries = (entry for one in self.written.pools if one.name == pool for entry in one.endpoints)
            written = next((entry for entry in entries if entry.name == name), None)
            if written is not None and written.discover is not None:
                raise RefusedError(409, "discovered", "This is the name of a search. Only the file can change it.")
            changes = self.roster.of(pool).changes | {
                name: Change(keys=keys, arm=arm, replaces=written and written.url)
            }
            if keys is not None and len(changes) > MAX_CHANGES:
                raise RefusedError(409, "too_many_endpoints", f"A pool takes {MAX_CHANGES} endpoints by this route.")
            await self._configure(self.written, self.roster.with_pool(pool, changes=changes))

        await self._in_turn(change)

    async def drain(self, pool: Pool, endpoint: Endpoint, number: int | None, *, is_drained: bool) -> None:
        """One of its ranks, or all."""

        async def change() -> None:
            if len(endpoint.ranks) <= (number or 0):
                raise RefusedError(404, "unknown_rank", "It has gone meanwhile.")
            wanted = drains.changed(pool.present_drains(), endpoint, number, is_drained=is_drained)
            await self._keep(self.roster.with_pool(pool.fleet.name, drains=wanted))
            self._set_service()

        await self._in_turn(change)

    async def pause(self, pool: Pool, *, is_paused: bool) -> None:
        async def change() -> None:
            await self._keep(self.roster.with_pool(pool.fleet.name, is_paused=is_paused))
            self._set_service()

        await self._in_turn(change)

    def _notice_stale_drains(self) -> None:
        if any(pool.present_drains() != pool.fleet.drains for pool in self._scheduler.pools):
            self._has_stale_drains.set()

    async def _drop_stale_drains(self) -> None:
        """Or the next machine to get that name and address would be drained."""

        async def change() -> None:
            roster = self.roster
            for pool in self._scheduler.pools:
                roster = roster.with_pool(pool.fleet.name, drains=pool.present_drains())
            await self._keep(roster)
            self._set_service()

        while True:
            await self._has_stale_drains.wait()
            self._has_stale_drains.clear()
            await self._in_turn(change)

    async def _in_turn(self, change: Callable[[], Awaitable[None]]) -> None:
        await self._is_open.wait()
        await self._lock.acquire()
        self._change = asyncio.ensure_future(change())
        self._change.add_done_callback(lambda _: self._lock.release())
        await asyncio.shield(self._change)

    async def _configure(self, written: Config, roster: Roster) -> None:
        roster, config = await asyncio.to_thread(roster.laid_over, written)
        async with self._taking_on(config):
            await self._keep(roster)
            self.written = written
        self._set_service()

    async def _keep(self, roster: Roster) -> None:
        if self._folder is not None and roster != self.roster:
            await asyncio.to_thread(self._folder.write, roster)
        self.roster = roster

    def _set_service(self) -> None:
        for pool in self._scheduler.pools:
            own = self.roster.of(pool.fleet.name)
            pool.fleet.set_service(own.drains, is_paused=own.is_paused)

    def _warn_of_lost_pools(self) -> None:
        for name in self.roster.pools.keys() - self._scheduler.pool_named.keys():
            _log.warning("There is no pool %s, so what the admin API has changed in it is kept aside.", name)
