"""Places each request's attempts, and learns from how they end. HTTP workers know it as a `SchedulerLink`."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from adp_router.config.releases import ignores_pin
from adp_router.config.schema import Config
from adp_router.config.tenants import Allowance
from adp_router.dispatch.jobs import Job
from adp_router.engines.client import CallError
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.matching import ProbeReport
from adp_router.fleet.ranks import Rank
from adp_router.health.outliers import Failure
from adp_router.messages.errors import RefusedError
from adp_router.messages.link import Vitals
from adp_router.messages.placement import FrontChoice, Placement, PlacementRequest, RankLease
from adp_router.messages.record import RequestRecord
from adp_router.messages.results import RULES, Blame, Cost, Outcome, Result
from adp_router.observe.requests import RequestTelemetry
from adp_router.peer import legacy
from adp_router.prompts.apis import Api
from adp_router.scheduler.models import list_models
from adp_router.scheduler.pool import Pool
from adp_router.scheduler.pools import Contexts, Pools
from adp_router.scheduler.probed import ProbedPrompts
from adp_router.scheduler.targeting import as_cached, chosen_rank, pinned_rank, target
from adp_router.scheduler.tenant_limits import TenantLimits
from adp_router.scheduler.trials import Entry

_MAX_RESPONSE_IDS = 100_000
_PLACING_TRIES = 4
_CURED_BY_CHANGE = ("no_healthy_rank", "unknown_rank", "model_not_found")
_RECALLS_AT_A_TIME = 256
_ROUTES = frozenset(api.value for api in Api)


@dataclass(slots=True)
class _Attempts:
    """Of one request."""

    request: PlacementRequest
    pool: Pool
    job: Job | None = None
    """That of the attempt which is under way."""
    failures: tuple[Failure, ...] = ()
    has_failed_midway: bool = False
    why: str | None = None
    held_s: float | None = None
    cached_tokens: int | None = None
    entry: Entry | None = None
    """Set if its pool has arms."""

    def enter(self, pool: Pool, job: Job) -> None:
        """Its first pool, or one that a reload has put in that one's place. It leaves the old pool's experiment."""
        if self.entry is not None:
            self.entry.trial.finish(self.entry, None, self.pool.unix_s)
        self.pool = pool
        self.entry = None if pool.trial is None else pool.trial.enter(self.request, job, pool.unix_s)

    def convict(self) -> None:
        """The present attempt serves, so the request was not at fault in the earlier ones."""
        scope = self.request.prompt.scope
        self.pool.outliers.convict(self.failures, self.request.route, scope.adapter or scope.model)
        self.failures = ()


class Scheduler(Pools):
    def __init__(
        self, config: Config, contexts: Contexts, telemetry: RequestTelemetry, clock: Callable[[], float]
    ) -> None:
        super().__init__(config, contexts, telemetry, clock)
        self.probed_prompts = ProbedPrompts()
        self._clock = clock
        self._tenant_limits = TenantLimits()
        self._attempts: dict[int, _Attempts] = {}
        self._retries_left = float(config.retry.burst)
        self._rank_of_response: OrderedDict[str, Rank] = OrderedDict()

    async def admit(self, key: int, tenant: str, allowance: Allowance) -> None:
        self._tenant_limits.admit(key, tenant, allowance, self._clock())

    async def place(self, key: int, request: PlacementRequest) -> Placement:
        attempts = self._attempts.get(key)
        failures = () if attempts is None else attempts.failures
        if failures and RULES[failures[-1].result].blame is Blame.CLIENT:
            return Placement([], None)
        for tries_left in reversed(range(_PLACING_TRIES)):
            pool = self.pool_named.get(request.pool)
            layout = pool and pool.fleet.layout
            try:
                pool, job = self.prepare(request, failures)
                if attempts is None:
                    attempts = self._attempts[key] = _Attempts(request, pool)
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
                return Placement([self._grant(attempts, job)], job.fallback)
            except RefusedError as error:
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

    def first_token(self, key: int) -> None:
        attempts, now_s = self._attempts[key], self._clock()
        pool, job = attempts.pool, attempts.job
        assert job is not None
        assert job.lease is not None
        pool.dispatcher.first_token(job, now_s)
        if not job.is_forwarded:
            pool.silence.answered(job, job.lease, now_s)
            if pool.fleet.restricted:
                pool.outliers.began(job.lease.rank)
        if attempts.failures:
            attempts.convict()
        if self.config.record is None:  # a stream may last for minutes, and only the recorder needs other keys
            job.prompt.shed_tokens()
        pool.queue.wake()

    def settle(self, key: int, outcome: Outcome) -> None:
        attempts, now_s = self._attempts.get(key), self._clock()
        if attempts is None or attempts.job is None:
            return
        pool, job, lease, result = attempts.pool, attempts.job, attempts.job.lease, outcome.result
        attempts.job = None
        if lease is not None and result is Result.SERVED:
            if not job.is_forwarded:
                if lease.prefilling:
                    pool.silence.answered(job, lease, now_s)
                pool.outliers.served(lease.rank, now_s)
                if outcome.usage is not None:
                    outcome.usage = lease.rank.server.completed(outcome.usage, job.route)
            if attempts.failures:
                attempts.convict()
            self._learn(pool, job, outcome, now_s)
            attempts.cached_tokens = outcome.usage and outcome.usage.cached_tokens
            if attempts.entry is not None:
                attempts.entry.trial.served(attempts.entry, outcome)
        pool.dispatcher.release(job, outcome.usage, now_s)
        if lease is not None and result is not Result.SERVED:
            attempts.failures += (pool.note_failure(job, lease, result),)
            attempts.has_failed_midway = outcome.is_final
        pool.queue.wake()

    def finish(self, key: int, record: RequestRecord | None) -> None:
        """With no record, its worker has died."""
        self._tenant_limits.release(key)
        attempts = self._attempts.pop(key, None)
        if attempts is not None and attempts.failures:
            retry = self.config.retry
            had_no_retry = attempts.has_failed_midway or retry.attempts == 1 or not retry.burst
            attempts.pool.outliers.weigh(attempts.failures, had_no_retry=had_no_retry)
        if record is not None and attempts is not None and record.cached_tokens is None:
            record.cached_tokens = attempts.cached_tokens
        if attempts is not None and attempts.entry is not None:
            attempts.entry.trial.finish(attempts.entry, record, attempts.pool.unix_s)
        if record is not None:
            self.telemetry.finished(record, *((attempts.why, attempts.held_s) if attempts else (None, None)))

    async def review(self, flowing: Sequence[int], movable: Sequence[int]) -> list[int]:
        now_s = self._clock()
        for attempts in filter(None, map(self._attempts.get, flowing)):
            if attempts.job is not None and attempts.job.lease is not None:
                attempts.pool.silence.heard(attempts.job.lease.rank, now_s)
        known: dict[Hashable, bool] = {}
        keys = (
            key for key in movable if key in self._attempts and self._should_move(self._attempts[key], now_s, known)
        )
        return list(islice(keys, _RECALLS_AT_A_TIME))

    def report(self, vitals: Vitals, worker: int = 0) -> None:
        self.telemetry.worker_reported(worker, *vitals)

    async def list_models(self, authorization: str | None) -> list[dict[str, Any]]:
        return await list_models(self.pools, lambda name: self.catalog.resolve(name), authorization)

    async def tokenize(self, pool: str, api: Api, body: dict[str, Any]) -> Sequence[int]:
        if pool not in self.pool_named:
            raise CallError("the pool is gone")
        return await self.pool_named[pool].tokenize(api, body)

    def prepare(self, request: PlacementRequest, failures: Sequence[Failure] = ()) -> tuple[Pool, Job]:
        """The job for an attempt, which nothing holds yet."""
        pool = self.pool_named.get(request.pool)
        if pool is None:
            raise RefusedError(404, "model_not_found", "The model is no longer served here.")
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
        if request.choice is not None:
            self._follow_choice(pool.fleet, job, request.choice)
        elif request.pin is not None:
            job.pin, job.strict = pinned_rank(pool.fleet, request.pin), request.strict
        if failures:
            job.max_hold_s, job.retry = 0.0, RULES[failures[-1].result].label  # it has waited once
        home = None if request.previous_response is None else self._rank_of_response.get(request.previous_response)
        target(pool.fleet, pool.outliers, job, request, home, failures)
        return pool, job

    def _grant(self, attempts: _Attempts, job: Job) -> RankLease:
        pool, lease = attempts.pool, job.lease
        assert lease is not None
        rank, endpoint, matched = lease.rank, lease.rank.endpoint, lease.matched_tokens
        if ignores_pin(rank.server.engine, rank.server.version, job.route):
            siblings = [sibling for sibling in endpoint.ranks if sibling.server is rank.server]
            if len(siblings) > 1:
                job.is_pinned, matched = False, pool.dispatcher.surely_matched(job, siblings)
        if attempts.entry is not None:
            attempts.entry.trial.placed(attempts.entry, rank)
        opinion = None if pool.shadow is None else pool.shadow.claim(job, attempts.request.request_id)
        attempts.why = self.telemetry.placed(pool.fleet, pool.feeds, job, attempts.request, matched, opinion)
        attempts.held_s = held_s = lease.verdict.held_s
        del lease.verdict  # the telemetry keeps it within a budget, and a lease may last for minutes
        is_sidecar = endpoint.is_sidecar
        number = rank.number if is_sidecar else endpoint.first_rank + rank.number
        return RankLease(
            rank.id,
            pool.address_of(endpoint),
            number if is_sidecar or number or len(endpoint.ranks) > 1 else None,
            rank.remote_id,
            matched,
            job.ticket,
            held_s,
            max(pool.dispatcher.max_hold_s(job, lease.work_s) - (lease.placed_s - job.arrived_s), 0),
        )

    def _learn(self, pool: Pool, job: Job, outcome: Outcome, now_s: float) -> None:
        lease = job.lease
        assert lease is not None
        if outcome.usage is not None:
            pool.audit.record(job, lease, outcome.usage, now_s)
            self.telemetry.served(pool.fleet, job, outcome.usage)
        lease.placed_s += outcome.held_s  # the rank had it only from then on
        job.held_for = job.held_for or ("wave" if outcome.held_s else None)
        lease.was_paused = outcome.was_paused
        if outcome.response_id is not None:
            self._rank_of_response[outcome.response_id] = lease.rank
            if len(self._rank_of_response) > _MAX_RESPONSE_IDS:
                self._rank_of_response.popitem(last=False)

    def _pay_for_retry(self, attempts: _Attempts) -> bool:
        if RULES[attempts.failures[-1].result].cost is not Cost.ATTEMPT_AND_BUDGET:
            return True
        if self._retries_left < 1:
            self.telemetry.metrics.retries_denied(attempts.request.pool).inc()
            return False
        self._retries_left -= 1
        return True

    def _should_move(self, attempts: _Attempts, now_s: float, known: dict[Hashable, bool]) -> bool:
        """Only if its rank has stopped answering, and one that answers could take it. Like requests share `known`."""
        job, request = attempts.job, attempts.request
        if job is None or (lease := job.lease) is None:
            return False
        if request.choice is not None:
            return lease.rank.is_stalled and legacy.ends_stalled(request.choice, self.catalog)
        if not (lease.rank.is_stalled or attempts.pool.silence.gives_up_on(job, lease, now_s)):
            return False
        pin = request.pin if request.strict and request.previous_response is None else None
        kind = request.pool, request.prompt.scope.adapter, request.barred_engines, pin, attempts.failures
        if kind not in known:
            try:
                _, retry = self.prepare(request, (*attempts.failures, Failure(lease.rank, Result.RECALLED)))
                known[kind] = not all(rank.health.is_set_aside for rank in retry.ranks or ())
            except RefusedError:
                known[kind] = False
        return known[kind]

    def _follow_choice(self, fleet: Fleet, job: Job, choice: FrontChoice) -> None:
        job.pin, job.strict = chosen_rank(fleet, choice), True
        job.front, job.max_hold_s = choice.router, choice.max_hold_s
        if (probed := self.probed_prompts.take(choice.router, choice.ticket)) is not None:
            probed.length = job.prompt.length
            job.prompt = probed
        matched = np.zeros(len(fleet.ranks), np.int64)
        job.report = ProbeReport(fleet.layout, matched, np.zeros_like(matched), None)
        matched[job.pin.index] = choice.matched_tokens
