"""Places each request's attempts, and learns from how they end. HTTP workers know it as a `SchedulerLink`."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from adp_policies.legs import Leg
from adp_router.config.releases import ignores_pin
from adp_router.config.schema import Config
from adp_router.config.tenants import Allowance
from adp_router.dispatch.jobs import Job
from adp_router.dispatch.pairs import decode_leg
from adp_router.engines.client import CallError
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.matching import ProbeReport
from adp_router.fleet.ranks import Rank
from adp_router.health.outliers import Failure
from adp_router.messages.errors import RefusedError
from adp_router.messages.link import Vitals
from adp_router.messages.placement import FrontChoice, Placement, PlacementRequest, RankLease
from adp_router.messages.record import RequestRecord
from adp_router.messages.results import RULES, Blame, Cost, Outcome, Result, Usage
from adp_router.observe.requests import RequestTelemetry
from adp_router.peer import legacy
from adp_router.prompts.apis import Api
from adp_router.scheduler.attempts import Attempts
from adp_router.scheduler.models import list_models
from adp_router.scheduler.pool import Pool
from adp_router.scheduler.pools import Contexts, Pools
from adp_router.scheduler.probed import ProbedPrompts
from adp_router.scheduler.targeting import allow_pair, as_cached, chosen_rank, pairing_of, pinned_rank, target
from adp_router.scheduler.tenant_limits import TenantLimits

_MAX_RESPONSE_IDS = 100_000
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
                return self._placement(attempts, job)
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

    def prefilled(self, key: int, outcome: Outcome) -> None:
        attempts = self._attempts[key]
        assert outcome.usage is not None
        self._end_prefill(attempts, outcome.usage)
        attempts.pool.queue.wake()

    async def place_decode(self, key: int, *, transfers: bool) -> RankLease | None:
        """The prefill leg keeps the decode leg's room until then."""
        attempts = self._attempts[key]
        pool, prefill = attempts.pool, attempts.prefill
        assert prefill is not None
        job = decode_leg(prefill, streams=attempts.request.streams, transfers=transfers)
        await pool.queue.refresh(job)
        lease = self._place_decode(attempts, job)
        pool.dispatcher.release(prefill, attempts.prefill_usage, self._clock())
        pool.queue.wake()
        return lease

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
        if attempts.prefill is not None:
            self._credit_prefill(attempts, now_s)
        if attempts.failures:
            attempts.convict()
        if self.config.record is None:  # a stream may last for minutes, and only the recorder needs other keys
            job.prompt.shed_tokens()
        pool.queue.wake()

    def settle(self, key: int, outcome: Outcome) -> None:
        attempts, now_s = self._attempts.get(key), self._clock()
        if attempts is None or attempts.job is None:
            return
        pool, job, last, prefill = attempts.pool, attempts.ended_by(outcome), attempts.job, attempts.prefill
        if job.lease is not None and outcome.result is Result.SERVED:
            self._note_served(attempts, job, outcome, now_s)
        is_unproven = job.lease is not None and not job.lease.saw_first_token and not outcome.is_final
        pool.dispatcher.release(last, outcome.usage, now_s)
        if prefill is not None and prefill is not last and attempts.prefill_usage is None:
            pool.dispatcher.release(prefill, None, now_s)
        if job.lease is not None and outcome.result is not Result.SERVED:
            is_paired = prefill is not None and last.leg is Leg.DECODE
            if (
                is_paired
                and outcome.result in (Result.ERROR, Result.TRANSFER_FAILED)
                and (is_unproven or job is prefill)
            ):
                attempts.failed_transfers += 1
                self._note_failures(attempts, (prefill, last), Result.TRANSFER_FAILED)
            elif job is not prefill or attempts.prefill_usage is None:  # or it only lacked a decode rank
                attempts.failed_transfers += outcome.result is Result.TRANSFER_FAILED
                self._note_failures(attempts, (job,), outcome.result)
            attempts.has_failed_midway = outcome.is_final
        attempts.job = attempts.prefill = attempts.prefill_usage = None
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

    def prepare(
        self, request: PlacementRequest, failures: Sequence[Failure] = (), failed_transfers: int = 0
    ) -> tuple[Pool, Job]:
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
        if request.leg is not None:
            job.leg = request.leg
        elif pool.fleet.split is not None:
            allow_pair(pool.fleet, pool.fleet.split, job, request, failed_transfers)
        if failures:
            job.max_hold_s, job.retry = 0.0, RULES[failures[-1].result].label  # it has waited once
        home = None if request.previous_response is None else self._rank_of_response.get(request.previous_response)
        target(pool.fleet, pool.outliers, job, request, home, failures)
        return pool, job

    def _placement(self, attempts: Attempts, job: Job) -> Placement:
        leases, split = [self._grant(attempts, job)], attempts.pool.fleet.split
        if job.leg is not Leg.PREFILL or not job.may_pair:
            return Placement(leases, job.fallback, None, job.unpaired)
        assert job.lease is not None
        attempts.prefill = job
        if split is not None and not split.protocol.is_concurrent:
            return Placement(leases, job.fallback, pairing_of(split, job.lease.rank))
        decode = split and self._place_decode(attempts, decode_leg(job, streams=attempts.request.streams))
        if split is None or decode is None:  # the ranks have changed since it got its lease
            attempts.prefill = None
            attempts.pool.dispatcher.release(job, None, self._clock())
            raise RefusedError(503, "no_healthy_rank", "No rank that could decode the request is healthy.")
        return Placement([*leases, decode], job.fallback, pairing_of(split, job.lease.rank))

    def _place_decode(self, attempts: Attempts, job: Job) -> RankLease | None:
        assert attempts.prefill is not None
        if not attempts.pool.dispatcher.place_decode(attempts.prefill, job, self._clock()):
            return None
        attempts.job = job
        return self._grant(attempts, job)

    def _end_prefill(self, attempts: Attempts, usage: Usage) -> None:
        pool, job, now_s = attempts.pool, attempts.prefill, self._clock()
        assert job is not None
        assert job.lease is not None
        decode = None if attempts.job is job else attempts.job
        pool.silence.answered(job, job.lease, now_s)
        pool.dispatcher.prefilled(job, decode, now_s)
        attempts.prefill_usage = usage = job.lease.rank.server.completed(usage, job.route)
        self._audit(attempts, job, usage, now_s)
        if decode is not None:
            pool.dispatcher.release(job, usage, now_s)

    def _credit_prefill(self, attempts: Attempts, now_s: float) -> None:
        """A prefill rank has served only when its decode rank begins, as its transfers may all fail."""
        assert attempts.prefill is not None
        assert attempts.prefill.lease is not None
        attempts.pool.outliers.served(attempts.prefill.lease.rank, now_s)

    def _note_served(self, attempts: Attempts, job: Job, outcome: Outcome, now_s: float) -> None:
        pool, lease = attempts.pool, job.lease
        assert lease is not None
        if job.follows_prefill:
            if attempts.prefill_usage is None and outcome.usage is not None:  # this reply has overtaken the other
                self._end_prefill(attempts, outcome.usage)
            if not lease.saw_first_token:
                self._credit_prefill(attempts, now_s)
        if not job.is_forwarded:
            if lease.prefilling:
                pool.silence.answered(job, lease, now_s)
            pool.outliers.served(lease.rank, now_s)
            if outcome.usage is not None:
                outcome.usage = lease.rank.server.completed(outcome.usage, job.route)
        if attempts.failures:
            attempts.convict()
        if outcome.usage is not None:
            if job.leg is not Leg.DECODE and not job.follows_prefill:
                self._audit(attempts, job, outcome.usage, now_s)
            self.telemetry.record(job, outcome.usage)
        lease.placed_s += outcome.held_s  # the rank had it only from then on
        job.held_for = job.held_for or ("wave" if outcome.held_s else None)
        lease.was_paused = outcome.was_paused
        if outcome.response_id is not None:
            self._rank_of_response[outcome.response_id] = lease.rank
            if len(self._rank_of_response) > _MAX_RESPONSE_IDS:
                self._rank_of_response.popitem(last=False)
        if attempts.entry is not None:
            attempts.entry.trial.served(attempts.entry, outcome)

    def _note_failures(self, attempts: Attempts, jobs: Iterable[Job | None], result: Result) -> None:
        for job in jobs:
            if job is not None and job.lease is not None:
                attempts.failures += (attempts.pool.note_failure(job, job.lease, result),)

    def _audit(self, attempts: Attempts, job: Job, usage: Usage, now_s: float) -> None:
        assert job.lease is not None
        attempts.pool.audit.record(job, job.lease, usage, now_s)
        attempts.cached_tokens = usage.cached_tokens
        self.telemetry.served(attempts.pool.fleet, job, usage)

    def _grant(self, attempts: Attempts, job: Job) -> RankLease:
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
        why = self.telemetry.placed(pool.fleet, pool.feeds, job, attempts.request, matched, opinion)
        if not job.follows_prefill:
            attempts.why, attempts.held_s = why, lease.verdict.held_s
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
            attempts.held_s or 0.0,
            max(pool.dispatcher.max_hold_s(job, lease.work_s) - (lease.placed_s - job.arrived_s), 0),
            attempts.request.leg if pool.fleet.split is None else job.leg,
        )

    def _pay_for_retry(self, attempts: Attempts) -> bool:
        if RULES[attempts.failures[-1].result].cost is not Cost.ATTEMPT_AND_BUDGET:
            return True
        if self._retries_left < 1:
            self.telemetry.metrics.retries_denied(attempts.request.pool).inc()
            return False
        self._retries_left -= 1
        return True

    def _should_move(self, attempts: Attempts, now_s: float, known: dict[Hashable, bool]) -> bool:
        """Only if its rank has stopped answering, and one that answers could take it. Like requests share `known`."""
        return any(self._should_leave(attempts, job, now_s, known) for job in attempts.running())

    def _should_leave(self, attempts: Attempts, job: Job, now_s: float, known: dict[Hashable, bool]) -> bool:
        request, lease = attempts.request, job.lease
        assert lease is not None
        if job.leg is Leg.DECODE and lease.rank.is_stalled:  # it would wake to fetch blocks that are another's by then
            return True
        if request.choice is not None:
            return lease.rank.is_stalled and legacy.ends_stalled(request.choice, self.catalog)
        if not (lease.rank.is_stalled or attempts.pool.silence.gives_up_on(job, lease, now_s)):
            return False
        pin = request.pin if request.strict and request.previous_response is None else None
        kind = (
            request.pool,
            request.prompt.scope.adapter,
            request.barred_engines,
            pin,
            attempts.failures,
            job.leg,
            request.obstacle,
        )
        if kind not in known:
            try:
                _, retry = self.prepare(request, (*attempts.failures, Failure(lease.rank, Result.RECALLED)))
                is_better = not all(rank.health.is_set_aside for rank in retry.ranks or ())
                known[kind] = is_better and attempts.pool.dispatcher.can_serve(retry)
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
