"""The one holder of all that decisions depend on. Request handlers know it as a `SchedulerLink`."""

import asyncio
import secrets
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from ssl import SSLContext
from typing import Any

import numpy as np
import zmq.asyncio

from adp_router.cache.table import BlockTable
from adp_router.config.schema import Config
from adp_router.config.tenants import Allowance
from adp_router.config.tls import EndpointTls
from adp_router.dispatch.jobs import Job
from adp_router.engines.client import CallError, open_session
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.matching import ProbeReport
from adp_router.fleet.ranks import Endpoint, Rank
from adp_router.messages.catalog import Catalog
from adp_router.messages.errors import RefusedError
from adp_router.messages.link import Vitals
from adp_router.messages.placement import Address, FrontChoice, Outcome, Placement, PlacementRequest
from adp_router.messages.record import RequestRecord
from adp_router.observe.requests import RequestTelemetry
from adp_router.prompts.apis import Api
from adp_router.scheduler.models import list_models
from adp_router.scheduler.pool import Pool, Shared
from adp_router.scheduler.probed import ProbedPrompts
from adp_router.scheduler.targeting import find_rank, target
from adp_router.scheduler.tenant_limits import TenantLimits
from adp_router.telemetry.tasks import Tasks

Contexts = Mapping[EndpointTls, SSLContext]

_MAX_RESPONSE_IDS = 100_000
_FIRST_CHECKS_S = 1.0
_RELOAD_CHECKS_S = 3.0
_CURED_BY_CHECKS = ("no_healthy_rank", "unknown_rank", "model_not_found")
_FREE_RETRIES = ("connect", "response_elsewhere")  # no engine has worked on the request


class Scheduler:
    def __init__(
        self, config: Config, contexts: Contexts, telemetry: RequestTelemetry, clock: Callable[[], float]
    ) -> None:
        self.router_id = secrets.token_hex(8)
        self.table = BlockTable(config.limits.mirror_memory)
        self.probed_prompts = ProbedPrompts()
        self.telemetry = telemetry
        self.pools: list[Pool] = []
        self.pool_named: dict[str, Pool] = {}
        self.catalog = Catalog(self.router_id, {}, is_ready=False)
        self.watchers: list[Callable[[], None]] = []
        """Called after each change of a pool, when the catalog is up to date."""
        session = open_session(config.timeouts.idle_connection)
        self._shared = Shared(self.router_id, self.table, session, zmq.asyncio.Context(), telemetry.metrics, clock)
        self._clock = clock
        self._tasks = Tasks()
        self._leaving: set[Pool] = set()
        self._has_started = self._has_looked = False
        self._addresses: dict[Endpoint, Address] = {}
        self._jobs: dict[int, tuple[Pool, Job]] = {}
        self.tenant_limits = TenantLimits()
        self._retries_left = float(config.retry.burst)
        self._rank_of_response: OrderedDict[str, Rank] = OrderedDict()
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
                pool.dispatcher.resting = pool.standing.full_while_warming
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
        self._first_checks = self._tasks.start(self._await_first_checks(_FIRST_CHECKS_S))
        self._tasks.start(self.telemetry.run(lambda: [pool.dispatcher for pool in self.pools]))

    async def close(self) -> None:
        await self._tasks.close()
        for pool in (*self.pools, *self._leaving):
            await pool.close()
        await self._shared.session.close()
        self._shared.zmq_context.destroy(linger=0)

    async def admit(self, key: int, tenant: str, allowance: Allowance) -> None:
        self.tenant_limits.admit(key, tenant, allowance, self._clock())

    async def place(self, key: int, ask: PlacementRequest) -> Placement:
        while True:
            try:
                pool, job = self.prepare(ask)
                if key not in self._jobs:
                    self._draw_on_budget(ask)
                self._jobs[key] = pool, job
                await pool.queue.lease(job)
                break
            except RefusedError as error:
                if self._first_checks.done() or error.code not in _CURED_BY_CHECKS:
                    raise
            # A new configuration has replaced endpoints, which are down only until their first check.
            await asyncio.wait([self._first_checks])
            if ask.pool not in self.pool_named and (model := self.catalog.resolve(ask.prompt.scope.model or None)):
                ask.pool = model.pool
        lease = job.lease
        assert lease is not None
        rank, endpoint, matched = lease.rank, lease.rank.endpoint, lease.matched_tokens
        if ask.is_response and len(endpoint.ranks) > 1 and not endpoint.pins_responses:
            job.is_pinned = False
            if endpoint.pins_responses is False:
                matched = pool.dispatcher.surely_matched(job)
        self.telemetry.placed(pool.fleet, pool.feeds, job, ask, matched)
        del lease.verdict  # the telemetry keeps it within a budget, and a lease may last for minutes
        is_sidecar = endpoint.config.engine == "adp-router"
        needs_pin = is_sidecar or endpoint.first_rank or rank.number or len(endpoint.ranks) > 1
        return Placement(
            rank.id,
            self._address_of(endpoint),
            endpoint.first_rank + rank.number if needs_pin else None,
            matched,
            job.fallback,
            is_sidecar,
            endpoint.peer_token,
            job.ticket,
            max(pool.fleet.config.policy.max_hold - (lease.placed_s - job.arrived_s), 0),
        )

    def first_token(self, key: int) -> None:
        pool, job = self._jobs[key]
        pool.dispatcher.first_token(job, self._clock())
        if self.config.record is None:  # a stream may last for minutes, and only the recorder needs other keys
            job.prompt.shed_tokens()
        pool.queue.wake()

    def settle(self, key: int, outcome: Outcome) -> None:
        pool, job = self._jobs.pop(key, (None, None))
        if pool is None or job is None:
            return
        lease, usage, now_s = job.lease, outcome.usage, self._clock()
        if lease is not None and usage is not None:
            pool.standing.note_success(lease.rank)
            pool.audit.record(job, lease, usage, now_s)
            self.telemetry.served(pool.fleet, job, usage)
            if outcome.response_id is not None:
                self._rank_of_response[outcome.response_id] = lease.rank
                if len(self._rank_of_response) > _MAX_RESPONSE_IDS:
                    self._rank_of_response.popitem(last=False)
        pool.dispatcher.release(job, usage, now_s)
        if lease is not None and outcome.is_fault:
            pool.blame(lease.rank)
        pool.queue.wake()

    def finish(self, key: int, record: RequestRecord) -> None:
        self.tenant_limits.release(key)
        self.telemetry.finished(record)
        erred = record.erred_ranks
        # Only another rank's success shows that a 500 was not the request's own fault, if there can be another.
        if (
            erred
            and (record.status == 200 or self.config.retry.attempts == 1)
            and (pool := self.pool_named.get(record.pool))
        ):
            for rank in [rank for rank in pool.fleet.ranks if rank.id in erred]:
                pool.blame(rank)

    def report(self, vitals: Vitals, worker: int = 0) -> None:
        self.telemetry.worker_reported(worker, *vitals)

    async def list_models(self, authorization: str | None) -> list[dict[str, Any]]:
        return await list_models(self.pools, lambda name: self.catalog.resolve(name), authorization)

    async def tokenize(self, pool: str, api: Api, body: dict[str, Any]) -> Sequence[int]:
        if pool not in self.pool_named:
            raise CallError("the pool is gone")
        return await self.pool_named[pool].tokenize(api, body)

    def prepare(self, ask: PlacementRequest) -> tuple[Pool, Job]:
        """The job for a request, which nothing holds yet."""
        pool = self.pool_named.get(ask.pool)
        if pool is None:
            raise RefusedError(404, "model_not_found", "The model is no longer served here.")
        job = Job(
            prompt=ask.prompt,
            arrived_s=self._clock(),
            conversation=ask.conversation,
            streams=ask.streams,
            tenant=ask.tenant,
            priority=ask.priority,
            share=ask.share,
        )
        if ask.choice is not None:
            self._follow_choice(pool.fleet, job, ask.choice)
        elif ask.pin is not None:
            job.pin, job.strict = find_rank(pool.fleet, ask.pin), ask.strict
        if ask.tried:
            job.max_hold_s = 0.0  # it has waited once
        home = None if ask.previous_response is None else self._rank_of_response.get(ask.previous_response)
        target(pool.fleet, job, ask, home)
        return pool, job

    def _address_of(self, endpoint: Endpoint) -> Address:
        address = self._addresses.get(endpoint)
        if address is None:
            config = endpoint.config
            address = self._addresses[endpoint] = Address(config.url, config.api_key, config.tls_in_use)
        return address

    def _draw_on_budget(self, ask: PlacementRequest) -> None:
        settings = self.config.retry
        if ask.retry is None:
            self._retries_left = min(self._retries_left + settings.budget, settings.burst)
        elif ask.retry not in _FREE_RETRIES:
            if self._retries_left < 1:
                self.telemetry.metrics.retries_denied(ask.pool).inc()
                raise RefusedError(503, "retry_budget", "Too many requests are being retried.")
            self._retries_left -= 1

    def _follow_choice(self, fleet: Fleet, job: Job, choice: FrontChoice) -> None:
        if choice.rank >= len(fleet.ranks):  # the front knew this router before a restart, and will go elsewhere
            raise RefusedError(503, "no_healthy_rank", "The chosen rank is not here.")
        job.pin, job.strict = fleet.ranks[choice.rank], True
        job.front, job.max_hold_s = choice.router, choice.max_hold_s
        if (probed := self.probed_prompts.take(choice.router, choice.ticket)) is not None:
            probed.length = job.prompt.length
            job.prompt = probed
        matched = np.zeros(len(fleet.ranks), np.int64)
        job.report = ProbeReport(fleet.layout, matched, np.zeros_like(matched), None)
        matched[choice.rank] = choice.matched_tokens

    def _publish(self) -> None:
        self._addresses.clear()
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

    async def _retire(self, pool: Pool) -> None:
        while pool.dispatcher.waiting:  # noqa: ASYNC110 - its queue refuses them within a turn or two
            await asyncio.sleep(0.01)
        await pool.close()
        self._leaving.remove(pool)
