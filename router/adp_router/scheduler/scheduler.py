"""Takes each request through its attempts. HTTP workers know it as a `SchedulerLink`."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from adp_router.config.schema import Config
from adp_router.config.tenants import Allowance
from adp_router.dispatch.jobs import Job
from adp_router.dispatch.pairs import decode_leg
from adp_router.engines.client import CallError
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.matching import ProbeReport
from adp_router.health.outliers import Failure
from adp_router.messages.errors import RefusedError
from adp_router.messages.link import Vitals
from adp_router.messages.placement import ANY_POOL, FrontChoice, Placement, PlacementRequest, RankLease
from adp_router.messages.record import RequestRecord
from adp_router.messages.results import RULES, Blame, Cost, Outcome
from adp_router.observe.requests import RequestTelemetry
from adp_router.prompts.apis import Api
from adp_router.scheduler.adapter_search import AdapterSearch
from adp_router.scheduler.attempts import Attempts
from adp_router.scheduler.endings import Endings
from adp_router.scheduler.errands import Errand
from adp_router.scheduler.grants import grant_decode, grant_moved, placement_of
from adp_router.scheduler.models import list_models
from adp_router.scheduler.origins import Origins
from adp_router.scheduler.pool import Pool
from adp_router.scheduler.pools import Contexts, Pools
from adp_router.scheduler.probed import ProbedPrompts
from adp_router.scheduler.recalls import Recalls
from adp_router.scheduler.targeting import allow_pair, as_cached, chosen_rank, pinned_rank, target
from adp_router.scheduler.tenant_limits import TenantLimits

_PLACING_TRIES = 4
_CURED_BY_CHANGE = ("no_healthy_rank", "unknown_rank", "model_not_found")
_RECALLS_AT_A_TIME = 256
_ROUTES = frozenset(api.value for api in Api)


class Scheduler(Pools):
    def __init__(
        self, config: Config, contexts: Contexts, telemetry: RequestTelemetry, clock: Callable[[], float]
    ) -> None:
        super().__init__(config, contexts, telemetry, clock)
        self.probed_prompts = ProbedPrompts()
        self._clock = clock
        self._tenant_limits = TenantLimits()
        self._attempts: dict[int, Attempts] = {}
        self._retries_left = float(config.retry.burst)
        self._endings = Endings(telemetry)
        self._errands: dict[int, Errand] = {}
        self._adapter_search = AdapterSearch(self._tasks, lambda: self.pools)
        self._origins = Origins(self._tasks, clock)

    async def admit(self, key: int, tenant: str, allowance: Allowance) -> None:
        self._tenant_limits.admit(key, tenant, allowance, self._clock())

    async def place(self, key: int, request: PlacementRequest) -> Placement:
        if request.is_errand:
            return await self._place_errand(key, request)
        attempts = self._attempts.get(key)
        if attempts is None and request.pool in self.pool_named:
            self.pool_named[request.pool].dispatcher.demand.arrived(self._clock())
        failures = () if attempts is None else attempts.failures
        if failures and RULES[failures[-1].result].blame is Blame.CLIENT:
            return Placement([], None)
        for tries_left in reversed(range(_PLACING_TRIES)):
            pool = self.pool_named.get(request.pool)
            layout = pool and pool.fleet.layout
            try:
                pool, job = self.prepare(request, failures, attempts.failed_transfers if attempts else 0)
                if attempts is None:
                    attempts = self._attempts[key] = Attempts(request, pool)
                    attempts.enter(pool, job)
                    self._retries_left = min(self._retries_left + self.config.retry.budget, self.config.retry.burst)
                elif attempts.job is None and failures and not self._pay_for_retry(attempts):
                    break
                if pool is not attempts.pool:
                    attempts.enter(pool, job)
                attempts.job = job
                if attempts.entry is not None:
                    job.arm = attempts.entry.arm
                await pool.queue.lease(job)
                return placement_of(attempts, job, self.telemetry, self._clock())
            except RefusedError as error:
                if (
                    error.code == "no_healthy_rank"
                    and tries_left
                    and pool
                    and await pool.is_paused_for(request, failures)
                ):
                    await pool.paused.wait(request, self.config.limits.queue, self.config.timeouts.queue)
                    failures = () if attempts is None else attempts.forgive_pause()
                    continue
                has_changed = pool is not None and pool.fleet.layout != layout
                if (
                    error.code not in _CURED_BY_CHANGE
                    or not tries_left
                    or (self._first_checks.done() and not has_changed)
                ):
                    raise
            # Ranks have come or gone meanwhile, or a reload's endpoints are down only until their first check.
            await asyncio.wait([self._first_checks])
            model = self.catalog.resolve(request.prompt.scope.model or None)
            if model is not None and request.pool not in self.pool_named:
                request.pool = model.pool
        return Placement([], None)

    def prefilled(self, key: int, outcome: Outcome) -> None:
        attempts = self._attempts[key]
        assert outcome.usage is not None
        self._endings.prefilled(attempts, outcome.usage, self._clock())
        attempts.pool.queue.wake()

    async def place_decode(self, key: int, *, transfers: bool) -> RankLease | None:
        """The prefill leg keeps the decode leg's room until then."""
        attempts = self._attempts[key]
        pool, prefill = attempts.pool, attempts.prefill
        assert prefill is not None
        job = decode_leg(prefill, streams=attempts.request.streams, transfers=transfers)
        await pool.queue.refresh(job)
        lease = grant_decode(attempts, job, self.telemetry, self._clock())
        pool.dispatcher.release(prefill, attempts.prefill_usage, self._clock())
        pool.queue.wake()
        return lease

    async def move(self, key: int, destination: str) -> RankLease | None:
        attempts = self._attempts[key]
        lease = grant_moved(attempts, destination, self._clock())
        attempts.pool.queue.wake()
        return lease

    def first_token(self, key: int) -> None:
        attempts = self._attempts[key]
        if attempts.job is None:  # a gateway has sent it out of the pool
            return
        self._endings.first_token(attempts, attempts.job, self._clock())
        if self.config.record is None:  # a stream may last for minutes, and only the recorder needs other keys
            attempts.job.prompt.shed_tokens()
        attempts.pool.queue.wake()

    def settle(self, key: int, outcome: Outcome) -> None:
        attempts = self._attempts.get(key)
        if attempts is not None and attempts.job is not None:
            if outcome.unseen_for_s is None:
                self._endings.settle(attempts, attempts.job, outcome, self._clock())
            else:
                on_end = self._tenant_limits.prolong(key)
                self._endings.settle_unseen(attempts, attempts.job, outcome, on_end, self._clock())
            attempts.pool.queue.wake()
        elif (errand := self._errands.get(key)) is not None:
            errand.settle(outcome.result)

    def finish(self, key: int, record: RequestRecord | None) -> None:
        """With no record, its worker has died."""
        self._tenant_limits.release(key)
        if (attempts := self._attempts.pop(key, None)) is None:
            self._errands.pop(key, None)
        if attempts is not None and attempts.failures:
            retry = self.config.retry
            had_no_retry = attempts.has_failed_midway or retry.attempts == 1 or not retry.burst
            had_no_retry |= attempts.request.gateway is not None
            attempts.pool.outliers.weigh(attempts.failures, had_no_retry=had_no_retry)
        if record is not None and attempts is not None and record.cached_tokens is None:
            record.cached_tokens = attempts.cached_tokens
        if attempts is not None and attempts.entry is not None:
            attempts.entry.trial.finish(attempts.entry, record, attempts.pool.unix_s)
        if record is not None:
            why, held_s = (None, None) if attempts is None else (attempts.why, attempts.held_s)
            self.telemetry.finished(record, why, held_s)

    async def review(self, flowing: Sequence[int], movable: Sequence[int]) -> list[int]:
        now_s = self._clock()
        for attempts in filter(None, map(self._attempts.get, flowing)):
            if attempts.job is not None and attempts.job.lease is not None:
                attempts.pool.silence.heard(attempts.job.lease.rank, now_s)
        recalls = Recalls(self.prepare, self.catalog, now_s)
        keys = (key for key in movable if key in self._attempts and recalls.should_move(self._attempts[key]))
        return list(islice(keys, _RECALLS_AT_A_TIME))

    def report(self, vitals: Vitals, worker: int = 0) -> None:
        self.telemetry.worker_reported(worker, *vitals)

    async def list_models(self, authorization: str | None) -> list[dict[str, Any]]:
        return await list_models(self.pools, lambda name: self.catalog.resolve(name), authorization)

    async def find_adapters(self) -> None:
        await self._adapter_search.run()

    async def cors_headers(self, origin: str) -> dict[str, str]:
        return await self._origins.headers(origin, self.pools)

    async def tokenize(self, pool: str, api: Api, body: dict[str, Any]) -> Sequence[int]:
        if pool not in self.pool_named:
            raise CallError("the pool is gone")
        return await self.pool_named[pool].tokenize(api, body)

    def prepare(
        self, request: PlacementRequest, failures: Sequence[Failure] = (), failed_transfers: int = 0
    ) -> tuple[Pool, Job]:
        """The job for an attempt, which nothing holds yet."""
        pool = self._pool_of(request)
        job = Job(
            prompt=as_cached(pool.fleet, request.prompt, request.route),
            arrived_s=self._clock(),
            conversation=request.conversation,
            streams=request.streams,
            max_output_tokens=request.max_output_tokens,
            route=request.route,
            trust=pool.audit.trust_in(request.route),
            is_forwarded=request.route not in _ROUTES,
            tenant=request.tenant,
            priority=request.priority,
            share=request.share,
        )
        if request.gateway is not None and not request.gateway.shows_tokens:
            job.streams = job.is_seen = False
        if request.choice is not None:
            self._follow_choice(pool.fleet, job, request.choice)
        elif request.pin is not None:
            job.pin, job.strict = pinned_rank(pool.fleet, request.pin), request.strict
        if request.leg is not None:
            job.leg = request.leg
        elif pool.fleet.split is not None:
            allow_pair(pool.fleet, pool.fleet.split, job, request, failed_transfers)
        if failures:
            job.max_hold_s, job.retry = 0.0, RULES[failures[-1].result].label  # it has waited once
        previous = request.previous_response
        home = None if previous is None else self._endings.rank_of_response.get(previous)
        target(pool.fleet, pool.outliers, job, request, home, failures)
        return pool, job

    def _pool_of(self, request: PlacementRequest) -> Pool:
        if (pool := self.pool_named.get(request.pool)) is None:
            raise RefusedError(404, "model_not_found", "The model is no longer served here.")
        return pool

    async def _place_errand(self, key: int, request: PlacementRequest) -> Placement:
        if key not in self._errands:
            if not self._first_checks.done():  # a server that is not yet known to be up may store the response
                await asyncio.wait([self._first_checks])
            pools = self.pools if request.pool == ANY_POOL else [self._pool_of(request)]
            self._errands[key] = Errand(request, pools, self._endings)
        return self._errands[key].place()

    def _pay_for_retry(self, attempts: Attempts) -> bool:
        if RULES[attempts.failures[-1].result].cost is not Cost.ATTEMPT_AND_BUDGET:
            return True
        if self._retries_left < 1:
            self.telemetry.metrics.retries_denied(attempts.request.pool).inc()
            return False
        self._retries_left -= 1
        return True

    def _follow_choice(self, fleet: Fleet, job: Job, choice: FrontChoice) -> None:
        job.pin, job.strict = chosen_rank(fleet, choice), True
        job.front, job.max_hold_s = choice.router, choice.max_hold_s
        if (probed := self.probed_prompts.take(choice.router, choice.ticket)) is not None:
            probed.length = job.prompt.length
            job.prompt = probed
        matched = np.zeros(len(fleet.ranks), np.int64)
        job.report = ProbeReport(fleet.layout, matched, matched.copy(), None)
        matched[job.pin.index] = choice.matched_tokens
