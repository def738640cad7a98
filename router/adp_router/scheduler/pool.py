"""All that the scheduler keeps for one pool, and the background work that keeps it true."""

import asyncio
import logging
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from random import Random
from ssl import SSLContext
from typing import Any, NamedTuple

import aiohttp
import zmq.asyncio

from adp_router.cache.table import BlockTable
from adp_router.config.schema import Config, EndpointConfig, PoolConfig
from adp_router.config.tls import EndpointTls
from adp_router.discovery.searches import Discovery
from adp_router.dispatch.dispatcher import Dispatcher
from adp_router.engines.client import CallError, Client
from adp_router.engines.registry import ENGINES
from adp_router.fleet.feeds import Feeds
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.ranks import Endpoint, Rank
from adp_router.health.monitor import Monitor
from adp_router.health.outliers import Standing
from adp_router.messages.catalog import Listing
from adp_router.observe.audit import Audit
from adp_router.probe.prober import Prober
from adp_router.prompts.apis import Api
from adp_router.scheduler.queue import Queue
from adp_router.telemetry.metrics import Metrics
from adp_router.telemetry.tasks import Tasks

_log = logging.getLogger(__name__)

_TICK_S = 0.25
_REFRESH_S = 0.1
_FIRST_ANSWERS_S = 15.0
_FIRST_CHECKS_S = 1.0


class Shared(NamedTuple):
    """What the pools of one router have in common."""

    router_id: str
    table: BlockTable
    session: aiohttp.ClientSession
    zmq_context: zmq.asyncio.Context
    metrics: Metrics
    clock: Callable[[], float]


class Pool:
    """Call `configure` before `start`."""

    def __init__(self, config: PoolConfig, settings: Config, shared: Shared) -> None:
        self._shared = shared
        self._settings = settings
        self._tasks = Tasks()
        self._turns = count()
        self._has_started = False
        self._is_looking = any(entry.discover is not None for entry in config.endpoints)
        self._discovery = Discovery(self._set_endpoints)
        self._monitor_of: dict[Endpoint, Monitor] = {}
        self._watching: dict[Endpoint, list[asyncio.Task[None]]] = {}
        self._leaving: set[Endpoint] = set()
        """Removed, and still with requests."""
        self.fleet = fleet = Fleet(config, shared.table)
        self.dispatcher = Dispatcher(fleet, Random())
        self.prober = Prober(fleet, shared.session, shared.router_id, shared.metrics, shared.clock)
        self.queue = Queue(self.dispatcher, self.prober, settings.limits.queue, settings.timeouts.queue, shared.clock)
        self.audit = Audit(fleet, shared.metrics)
        self.standing = Standing(fleet, settings.health, shared.clock)
        folder = None if settings.snapshots is None else Path(settings.snapshots.folder)
        self.feeds = Feeds(fleet, shared.zmq_context, shared.metrics, folder)

    @property
    def monitors(self) -> list[Monitor]:
        return list(self._monitor_of.values())

    def configure(self, config: PoolConfig, settings: Config, contexts: Mapping[EndpointTls, SSLContext]) -> None:
        self._settings, self._contexts = settings, contexts
        self.fleet.config = config
        self.standing.config = settings.health
        self.queue.set_limits(settings.limits.queue, settings.timeouts.queue)
        self._discovery.configure(config.endpoints)
        self._set_endpoints()

    def vacate(self) -> None:
        """Requests that run go on to their end, and those that wait are refused."""
        self._discovery.configure(())
        self._set_endpoints()

    def start(self) -> None:
        if self._has_started:
            return
        self._has_started = True
        self.prober.start()
        self._discovery.start()
        if self._is_looking:
            self._tasks.start(self._await_first_look())
        self._tasks.keep(self.queue.run)
        self._tasks.keep(self._tick)
        self._tasks.keep(self._refresh_probes)
        if self._settings.snapshots is not None:
            self._tasks.keep(partial(self._save_snapshots, self._settings.snapshots.interval))
        self._watch_endpoints()

    async def close(self) -> None:
        await self._discovery.close()
        await self._tasks.close()
        await self.prober.close()
        await self.feeds.close()

    def listing(self) -> Listing:
        fleet = self.fleet
        healthy = {endpoint.config.url for endpoint in fleet.endpoints if endpoint.healthy}
        frozen_urls = _frozen_urls(fleet.endpoints) | (_frozen_urls(self._leaving) - healthy)
        is_ready = fleet.is_ready and not self._is_looking
        is_frozen = bool(frozen_urls) and healthy <= frozen_urls
        return Listing(fleet.config.model, fleet.config.dialect, fleet.adapters, is_ready, frozen_urls, is_frozen)

    def blame(self, rank: Rank) -> None:
        if self.standing.note_failure(rank):
            self._shared.metrics.ejections(self.fleet.name, rank.endpoint.name).inc()

    async def tokenize(self, api: Api, body: dict[str, Any]) -> Sequence[int]:
        healthy = [monitor for monitor in self.monitors if monitor.endpoint.healthy]
        if not healthy:
            raise CallError("no endpoint is healthy")
        return await healthy[next(self._turns) % len(healthy)].engine.tokenize(api, body)

    def _set_endpoints(self) -> None:
        fleet, health = self.fleet, self._settings.health
        known = {(_identity(endpoint.config), endpoint.incarnation): endpoint for endpoint in fleet.endpoints}
        earlier, self._monitor_of = self._monitor_of, {}
        for config, incarnation in self._discovery.endpoints():
            endpoint = known.get((_identity(config), incarnation))
            if endpoint is None:
                endpoint = fleet.new_endpoint(config)
                endpoint.incarnation, endpoint.joins_late = incarnation, fleet.is_ready and not self._is_looking
            endpoint.config = config
            endpoint.ssl = None if config.tls_in_use is None else self._contexts[config.tls_in_use]
            monitor = earlier.pop(endpoint) if endpoint in earlier else self._new_monitor(endpoint)
            self._monitor_of[endpoint] = monitor
            monitor.config = health
            monitor.engine.client.set_access(config.api_key, health.timeout, endpoint.ssl)
        self._leaving.update(earlier)
        fleet.set_endpoints(list(self._monitor_of))
        for endpoint, monitor in earlier.items():
            _log.info("Endpoint %s is removed.", endpoint.name)
            for task in self._watching.pop(endpoint, ()):
                task.cancel()
            self._tasks.start(self.feeds.follow(endpoint, monitor.engine.client, ()))
            self._tasks.start(self._watch_removed(monitor))
        if self._has_started:
            self._watch_endpoints()

    def _new_monitor(self, endpoint: Endpoint) -> Monitor:
        config, health = endpoint.config, self._settings.health
        engine = ENGINES[config.engine](Client(self._shared.session, config.url, config.api_key, health.timeout))
        return Monitor(self.fleet, endpoint, engine, self.feeds, health, self.prober.prepare)

    def _watch_endpoints(self) -> None:
        for endpoint, monitor in self._monitor_of.items():
            if endpoint not in self._watching:
                self._watching[endpoint] = [*map(self._tasks.keep, (monitor.watch_health, monitor.watch_load))]

    async def _watch_removed(self, monitor: Monitor) -> None:
        endpoint = monitor.endpoint

        def is_in_use() -> bool:
            return any(job.lease is not None and job.lease.rank.endpoint is endpoint for job in self.dispatcher.leased)

        try:
            await monitor.watch_leaving(is_in_use)
        finally:
            self._leaving.discard(endpoint)
        if endpoint.is_frozen:
            self.fleet.refresh()

    async def _await_first_look(self) -> None:
        """The pool is not ready before this, or its first requests would all go to the endpoint that answered first."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._discovery.await_first_answers(), _FIRST_ANSWERS_S)
        self._set_endpoints()
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_CHECKS_S):
                for monitor in self.monitors:
                    await monitor.has_checked.wait()
        self._is_looking = False
        self.fleet.refresh()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self.audit.tick(self._shared.clock())
            self.standing.tick()
            if (chunks := self.fleet.stores.chunks) is not None:
                chunks.directory.compact()

    async def _refresh_probes(self) -> None:
        """What a probe said may keep all requests back, and then none would bring the news that it no longer holds."""
        while True:
            await asyncio.sleep(_REFRESH_S)
            if self.dispatcher.lacks_room or self.prober.some_are_down:
                await self.prober.refresh(of_all=self.dispatcher.lacks_room)
                self.queue.wake()

    async def _save_snapshots(self, interval_s: float) -> None:
        while True:
            await asyncio.sleep(interval_s)
            await asyncio.shield(self.feeds.save())  # a write that has begun ends before the last one starts


def _frozen_urls(endpoints: Collection[Endpoint]) -> frozenset[str]:
    replicas = {endpoint.replica for endpoint in endpoints if endpoint.is_frozen}
    return frozenset(endpoint.config.url for endpoint in endpoints if endpoint.replica in replicas)


def _identity(config: EndpointConfig) -> Hashable:
    """While this stays the same, so do the endpoint's ranks and what is known of them."""
    cache = config.cache.model_copy(update={"token": None, "capacity_tokens": None})
    return config.name, config.url, config.engine, config.ranks, config.first_rank, cache.model_dump_json()
