"""All that the scheduler keeps for one pool, and the background work that keeps it true."""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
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
from adp_router.dispatch.jobs import Job, Lease
from adp_router.engines.client import CallError, Client
from adp_router.engines.registry import ENGINES
from adp_router.experiments.shadow import Shadow
from adp_router.fleet.destinations import destination_in, follow_name
from adp_router.fleet.drains import Drains
from adp_router.fleet.feeds import Feeds
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.health import Outage, State
from adp_router.fleet.ranks import Endpoint
from adp_router.health.monitor import Monitor
from adp_router.health.outliers import Failure, OutlierDetector
from adp_router.health.silence import SilenceDetector
from adp_router.health.transfers import TransferRuns
from adp_router.messages.catalog import Listing
from adp_router.messages.placement import Address, PlacementRequest
from adp_router.messages.results import Result
from adp_router.messages.table import RankTable
from adp_router.observe.audit import Audit
from adp_router.peer import table
from adp_router.probe.prober import Prober
from adp_router.prompts.apis import Api
from adp_router.scheduler.pausing import PauseQueue
from adp_router.scheduler.queue import Queue
from adp_router.scheduler.trials import Trial, terms_of
from adp_router.scheduler.unseen import UnseenLeases
from adp_router.telemetry.metrics import Metrics
from adp_router.telemetry.tasks import Tasks

_log = logging.getLogger(__name__)

_TICK_S = 0.25
_REFRESH_S = 0.1
_FIRST_ANSWERS_S = 15.0
FIRST_CHECKS_S = 1.0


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
        self.unix_offset_s = time.time() - shared.clock()
        self._tasks = Tasks()
        self._turns = count()
        self._has_started = False
        self._is_looking = any(entry.discover is not None for entry in config.endpoints)
        self._discovery = Discovery(self._set_endpoints)
        self._monitor_of: dict[Endpoint, Monitor] = {}
        self._watching: dict[Endpoint, list[asyncio.Task[None]]] = {}
        self._table: RankTable | None = None
        self._addresses: dict[Endpoint, Address] = {}
        self.fleet = fleet = Fleet(config, shared.table, shared.clock)
        fleet.may_pair = settings.extproc is None
        fleet.watchers.append(self._addresses.clear)
        self.dispatcher = Dispatcher(fleet, Random())
        self.prober = Prober(fleet, shared.session, shared.router_id, shared.metrics, shared.clock)
        self.queue = Queue(self.dispatcher, self.prober, settings.limits.queue, settings.timeouts.queue, shared.clock)
        self.paused = PauseQueue(fleet, self.dispatcher.paused)
        self.unseen = UnseenLeases(self.dispatcher)
        self.audit = Audit(fleet, shared.metrics)
        self.outliers = OutlierDetector(fleet, settings.health, self._count_ejection)
        self.silence = SilenceDetector(fleet, self.outliers)
        self.transfers = TransferRuns(fleet)
        folder = None if settings.snapshots is None else Path(settings.snapshots.folder)
        self.feeds = Feeds(fleet, shared.zmq_context, shared.metrics, folder)
        self.trial: Trial | None = None
        self.shadow: Shadow | None = None

    @property
    def unix_s(self) -> float:
        return self.unix_offset_s + self._shared.clock()

    @property
    def monitors(self) -> list[Monitor]:
        return list(self._monitor_of.values())

    @property
    def answering(self) -> list[Monitor]:
        """Those that can be asked for their models or for tokens. A paused engine still has its HTTP server."""
        resting = (Outage.ASLEEP, Outage.FROZEN) if self.fleet.is_paused else (Outage.ASLEEP,)
        healthy = [monitor for monitor in self.monitors if monitor.endpoint.healthy]
        return healthy or [monitor for monitor in self.monitors if monitor.endpoint.outage in resting]

    def configure(self, config: PoolConfig, settings: Config, contexts: Mapping[EndpointTls, SSLContext]) -> None:
        self._settings, self._contexts = settings, contexts
        has_new_terms = terms_of(config) != terms_of(self.fleet.config)
        self.fleet.config, self.fleet.slow_start_s = config, settings.health.slow_start
        self.outliers.config = settings.health
        self.queue.set_limits(settings.limits.queue, settings.timeouts.queue)
        self._discovery.configure(config.endpoints)
        self._set_endpoints()
        self._set_experiments(config, has_new_terms=has_new_terms)

    def vacate(self) -> None:
        """Requests that run go on to their end, and those that wait are refused."""
        self.fleet.is_paused = False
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
        self.unseen.close(self._shared.clock())
        await self.prober.close()
        await self.feeds.close()

    def listing(self) -> Listing:
        fleet = self.fleet
        self._table = table.write(fleet, self._shared.router_id, self._table)
        is_paused = fleet.is_paused or (
            fleet.is_resting and any(rank.health.state is State.PAUSED for rank in fleet.ranks)
        )
        is_ready = (fleet.is_ready or is_paused) and not self._is_looking  # its requests wait, so they should come
        stalled = [rank.is_stalled for rank in fleet.ranks if rank.outage is None or rank.is_stalled]
        is_frozen = bool(stalled) and all(stalled)
        config, protocol = fleet.config, fleet.split and fleet.split.name
        return Listing(
            config.model, config.dialect, fleet.adapters, is_ready, is_frozen, self._table, protocol, config.aliases
        )

    def address_of(self, endpoint: Endpoint) -> Address:
        address = self._addresses.get(endpoint)
        if (
            address is None
            or address.peer_token != endpoint.peer_token
            or address.destination is not endpoint.destination
        ):
            config = endpoint.config
            address = Address(
                config.url,
                config.api_key,
                config.tls_in_use,
                endpoint.is_sidecar,
                endpoint.peer_token,
                endpoint.destination,
            )
            self._addresses[endpoint] = address
        return address

    def present_drains(self) -> Drains:
        """Less those of endpoints that have gone, once it is known which have."""
        if not (drains := self.fleet.drains) or self._is_looking:
            return drains
        return {one.name: drain for one in self.fleet.endpoints if (drain := drains.get(one.name)) and drain.is_of(one)}

    async def list_adapters(self) -> None:
        """Ask the endpoints now. A server that lacked an adapter may have it by now."""
        await asyncio.gather(*(monitor.list_adapters() for monitor in self.monitors))
        self.outliers.missing.clear()

    async def is_paused_for(self, request: PlacementRequest, failures: Sequence[Failure]) -> bool:
        """For one that has found no rank. The sidecars that have refused it may have been paused a moment ago."""
        refusing = {failure.rank.endpoint for failure in failures if failure.result is Result.REFUSED}
        if refusing and not self.fleet.is_resting:
            await asyncio.gather(*(one.read_table() for one in self.monitors if one.endpoint in refusing))
        return self.paused.takes(request)

    def note_failure(self, job: Job, lease: Lease, result: Result) -> Failure:
        """A front judges the ranks that it chooses, so its sidecar does not."""
        if job.front is not None or (job.is_forwarded and result not in (Result.UNREACHABLE, Result.REFUSED)):
            return Failure(lease.rank, result)
        if result is Result.CLIENT_LEFT and not lease.saw_first_token:
            self.silence.abandoned(job, lease, self._shared.clock())
        elif result is Result.REFUSED and (monitor := self._monitor_of.get(lease.rank.endpoint)):
            monitor.doubt_table()
        return self.outliers.failed(lease.rank, result, is_for_adapter=job.prompt.scope.adapter is not None)

    def review_health(self) -> None:
        self.outliers.tick()
        self.transfers.tick()
        own = (job for job in self.dispatcher.leased if job.front is None)
        self.silence.tick(job for job in own if job.is_seen and not job.is_forwarded)

    async def tokenize(self, api: Api, body: dict[str, Any]) -> Sequence[int]:
        if not (answering := self.answering):
            raise CallError("no endpoint is healthy")
        return await answering[next(self._turns) % len(answering)].engine.tokenize(api, body)

    def _set_experiments(self, config: PoolConfig, *, has_new_terms: bool) -> None:
        if not config.arms:
            self.trial = None
        elif self.trial is None:
            self.trial = Trial(self.fleet, self._shared.metrics, self.unix_s)
        elif has_new_terms:
            self.trial.restart(self.unix_s)
        if has_new_terms or config.shadow != (self.shadow and self.shadow.spec):
            self.shadow = None if config.shadow is None else Shadow(config.name, config.shadow, self.unix_s)
            self.dispatcher.set_onlooker(self.shadow)

    def _set_endpoints(self) -> None:
        fleet, health = self.fleet, self._settings.health
        known = {(_identity(endpoint.config), endpoint.incarnation): endpoint for endpoint in fleet.endpoints}
        earlier, self._monitor_of = self._monitor_of, {}
        for config, incarnation in self._discovery.endpoints():
            endpoint = known.get((_identity(config), incarnation))
            if endpoint is None:
                endpoint = fleet.new_endpoint(config)
                endpoint.incarnation, endpoint.destination = incarnation, destination_in(config.url)
                endpoint.outage = Outage.ADDED if fleet.is_ready and not self._is_looking else Outage.STARTING
            endpoint.config = config
            endpoint.ssl = None if config.tls_in_use is None else self._contexts[config.tls_in_use]
            monitor = earlier.pop(endpoint) if endpoint in earlier else self._new_monitor(endpoint)
            self._monitor_of[endpoint] = monitor
            monitor.config = health
            monitor.engine.client.set_access(config.api_key, health.timeout, endpoint.ssl)
        fleet.set_endpoints(list(self._monitor_of))
        for endpoint, monitor in earlier.items():
            _log.info("Endpoint %s is removed.", endpoint.name)
            for task in self._watching.pop(endpoint, ()):
                task.cancel()
            self._tasks.keep(partial(self.feeds.follow, endpoint, monitor.engine.client, ()))
            self._tasks.keep(partial(monitor.watch_leaving, partial(self._is_in_use, endpoint)))
        if self._has_started:
            self._watch_endpoints()

    def _new_monitor(self, endpoint: Endpoint) -> Monitor:
        config, health = endpoint.config, self._settings.health
        engine = ENGINES[config.engine](Client(self._shared.session, config.url, config.api_key, health.timeout))
        return Monitor(self.fleet, endpoint, engine, self.feeds, health, self.prober.prepare)

    def _watch_endpoints(self) -> None:
        for endpoint, monitor in self._monitor_of.items():
            if endpoint not in self._watching:
                loops = (
                    monitor.watch_health,
                    monitor.watch_load,
                    monitor.watch_table if endpoint.is_sidecar else monitor.watch_lockstep,
                )
                is_to_look_up = self._settings.extproc is not None and endpoint.destination is None
                look_ups = [partial(follow_name, endpoint)] if is_to_look_up else []
                self._watching[endpoint] = [*map(self._tasks.keep, look_ups), *map(self._tasks.keep, loops)]

    def _is_in_use(self, endpoint: Endpoint) -> bool:
        return any(job.lease is not None and job.lease.rank.endpoint is endpoint for job in self.dispatcher.leased)

    def _count_ejection(self, endpoint: Endpoint) -> None:
        self._shared.metrics.ejections(self.fleet.name, endpoint.name).inc()

    async def _await_first_look(self) -> None:
        """The pool is not ready before this, or its first requests would all go to the endpoint that answered first."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._discovery.await_first_answers(), _FIRST_ANSWERS_S)
        self._set_endpoints()
        with suppress(TimeoutError):
            async with asyncio.timeout(FIRST_CHECKS_S):
                for monitor in self.monitors:
                    await monitor.has_checked.wait()
        self._is_looking = False
        self.fleet.refresh_health()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self.audit.tick(self._shared.clock())
            self.review_health()
            if self.unseen.end_due(self._shared.clock()):
                self.queue.wake()
            if (chunks := self.fleet.stores.chunks) is not None:
                chunks.directory.compact()

    async def _refresh_probes(self) -> None:
        """What a probe said may keep all requests back, and then none would bring the news that it no longer holds."""
        while True:
            await asyncio.sleep(_REFRESH_S)
            if self.dispatcher.waiting.lacks_room or self.prober.some_are_down:
                await self.prober.refresh(of_all=self.dispatcher.waiting.lacks_room)
                self.queue.wake()

    async def _save_snapshots(self, interval_s: float) -> None:
        while True:
            await asyncio.sleep(interval_s)
            await asyncio.shield(self.feeds.save())  # a write that has begun ends before the last one starts


def _identity(config: EndpointConfig) -> Hashable:
    """While this stays the same, so do the endpoint's ranks and what is known of them."""
    cache = config.cache.model_copy(update={"token": None, "capacity_tokens": None})
    return config.name, config.url, config.engine, config.ranks, config.first_rank, cache.model_dump_json()
