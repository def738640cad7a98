"""The pools of the present configuration, and the catalog of them that HTTP workers read."""

import asyncio
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from ssl import SSLContext

from adp_router.cache.table import BlockTable
from adp_router.config.schema import Config
from adp_router.config.tls import EndpointTls
from adp_router.engines.client import open_session
from adp_router.engines.zmq_replay import open_context
from adp_router.fleet.budget import BudgetWatch
from adp_router.messages.catalog import Catalog
from adp_router.observe.requests import RequestTelemetry
from adp_router.scheduler.pool import FIRST_CHECKS_S, Pool, Shared
from adp_router.telemetry.tasks import Tasks

Contexts = Mapping[EndpointTls, SSLContext]

_RELOAD_CHECKS_S = 3.0
_BUDGET_INTERVAL_S = 0.25


class Pools:
    def __init__(
        self, config: Config, contexts: Contexts, telemetry: RequestTelemetry, clock: Callable[[], float]
    ) -> None:
        self.router_id = secrets.token_hex(8)
        self.table = BlockTable(config.limits.mirror_memory, commit_buckets=True)
        self.telemetry = telemetry
        self.pools: list[Pool] = []
        self.pool_named: dict[str, Pool] = {}
        self.catalog = Catalog(self.router_id, {}, is_ready=False)
        self.watchers: list[Callable[[], None]] = []
        """Called after each change of a pool, when the catalog is up to date."""
        session = open_session(config.timeouts.idle_connection)
        self._shared = Shared(self.router_id, self.table, session, open_context(), telemetry.metrics, clock)
        self._tasks = Tasks()
        self._leaving: set[Pool] = set()
        self._has_started = self._has_looked = False
        self.configure(config, contexts)

    def configure(self, config: Config, contexts: Contexts) -> None:
        """Take on a configuration in one step. Pools and endpoints that stay keep their leases and mirrors."""
        self.config = config
        earlier, self.pool_named = self.pool_named, {}
        for settings in config.pools:
            pool = earlier.pop(settings.name, None)
            if pool is None:
                pool = Pool(settings, config, self._shared)
                pool.fleet.watchers.append(self._publish)
            self.pool_named[settings.name] = pool
        self.pools = list(self.pool_named.values())
        for pool, settings in zip(self.pools, config.pools, strict=True):
            pool.configure(settings, config, contexts)
            if self._has_started:
                pool.start()
        for pool in earlier.values():
            pool.vacate()
            self._leaving.add(pool)
            self._tasks.start(self._retire(pool))
        if self._has_started:
            self._first_checks = self._tasks.start(self._await_first_checks(_RELOAD_CHECKS_S))

    def start(self) -> None:
        self._has_started = True
        for pool in self.pools:
            pool.start()
        self._first_checks = self._tasks.start(self._await_first_checks(FIRST_CHECKS_S))
        self._tasks.keep(self._watch_budget)
        self.telemetry.start(self._tasks, lambda: [pool.dispatcher for pool in self.pools])

    async def close(self) -> None:
        await self._tasks.close()
        for pool in (*self.pools, *self._leaving):
            await pool.close()
        await self._shared.session.close()
        self._shared.zmq_context.destroy(linger=0)

    def _publish(self) -> None:
        listings = {name: pool.listing() for name, pool in self.pool_named.items()}
        is_ready = self._has_looked and any(listing.is_ready for listing in listings.values())
        self.catalog = Catalog(self.router_id, listings, is_ready)
        for watcher in self.watchers:
            watcher()

    async def _await_first_checks(self, timeout_s: float) -> None:
        """So that the first requests do not all go to the endpoint that answered first."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                for monitor in [monitor for pool in self.pools for monitor in pool.monitors]:
                    await monitor.has_checked.wait()
        self._has_looked = True
        self._publish()

    async def _watch_budget(self) -> None:
        watch = BudgetWatch(self.table)
        while True:
            await asyncio.sleep(_BUDGET_INTERVAL_S)
            watch.look([pool.fleet for pool in self.pools])

    async def _retire(self, pool: Pool) -> None:
        while pool.dispatcher.waiting:  # noqa: ASYNC110 - its queue refuses them within a turn or two
            await asyncio.sleep(0.01)
        await pool.close()
        self._leaving.remove(pool)
