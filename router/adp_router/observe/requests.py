"""What is kept of requests for the operator: metrics, decisions, the log line, and the recording."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

from adp_policies.legs import Leg
from adp_router.dispatch.dispatcher import Dispatcher
from adp_router.dispatch.jobs import Job
from adp_router.experiments.shadow import Opinion
from adp_router.fleet.feeds import Feeds
from adp_router.fleet.fleet import Fleet
from adp_router.messages.placement import PlacementRequest
from adp_router.messages.record import BY_DEADLINE, RequestRecord
from adp_router.messages.results import Usage
from adp_router.observe.billing import Billing
from adp_router.observe.decisions import Decisions, reason_for
from adp_router.observe.fallbacks import Fallbacks
from adp_router.observe.history import STEP_S, History
from adp_router.observe.logged import LoggedProblems
from adp_router.observe.recording import Recorder
from adp_router.telemetry.lag import watch_lag
from adp_router.telemetry.logs import LineWriter
from adp_router.telemetry.metrics import Metrics
from adp_router.telemetry.tasks import Tasks

_STEPS_BETWEEN_PRUNINGS = 300


class WorkerMemory(NamedTuple):
    token_cache_bytes: int
    buffered_bytes: int


class RequestTelemetry:
    def __init__(self, metrics: Metrics, request_log: LineWriter | None, recorder: Recorder | None) -> None:
        self.metrics = metrics
        self.request_log = request_log
        self.logs_requests = True
        self.last_reload_was_refused = False
        self.billing = Billing(metrics)
        self.decisions = Decisions()
        self.history = History()
        self.fallbacks = Fallbacks()
        self.logged = LoggedProblems()
        self.workers: dict[int, WorkerMemory] = {}
        self._recorder = recorder

    def start(self, tasks: Tasks, pools: Callable[[], Sequence[Dispatcher]]) -> None:
        tasks.keep(partial(watch_lag, self.metrics.loop_lag("owner").observe))
        tasks.keep(partial(self._keep_books, pools))

    def worker_reported(self, number: int, lag_s: float, token_cache_bytes: int, buffered_bytes: int) -> None:
        self.metrics.loop_lag(f"worker-{number}").observe(lag_s)
        self.workers[number] = WorkerMemory(token_cache_bytes, buffered_bytes)

    def reloaded(self, *, was_refused: bool) -> None:
        self.metrics.reloads("refused" if was_refused else "applied").inc()
        self.last_reload_was_refused = was_refused

    def prune(self, pools: Sequence[Dispatcher]) -> None:
        """Drop the series of what is gone, as endpoints may come and go for ever."""
        fleets = [pool.fleet for pool in pools]
        self.fallbacks.keep_only({fleet.name for fleet in fleets})
        self.metrics.keep_only(
            pool={fleet.name for fleet in fleets},
            endpoint={endpoint.name for fleet in fleets for endpoint in fleet.endpoints},
            arm={arm for fleet in fleets for arm in fleet.arms},
            rank={rank for fleet in fleets for rank in fleet.ids},
            tenant=self.billing.prune(),
        )

    def placed(
        self,
        fleet: Fleet,
        feeds: Feeds,
        job: Job,
        request: PlacementRequest,
        matched_tokens: int,
        shadow: Opinion | None,
    ) -> str | None:
        """Gives why the job goes to its rank, for the log line."""
        assert job.lease is not None
        metrics, name, rank = self.metrics, fleet.name, job.lease.rank.id
        why = reason_for(fleet, job.lease.verdict, job)
        if not job.follows_prefill:
            if job.leg is not Leg.DECODE:
                metrics.prompt_tokens(name, rank).value += job.prompt.length
                metrics.matched_tokens(name, rank).value += matched_tokens
            if job.retry is not None:
                metrics.retries(name, job.retry).inc()
            if job.ticket and job.held_for is None:  # one that waited may have been probed again
                metrics.probe(name).observe(job.probed_s - job.arrived_s)
            metrics.hold(name).observe(job.lease.verdict.held_s)
            metrics.placements(name, why).value += 1
        if shadow is not None:
            metrics.shadow_placements(name, shadow.outcome).inc()
        self.decisions.placed(fleet, feeds, job, request, matched_tokens, why, shadow)
        return why

    def served(self, fleet: Fleet, job: Job, usage: Usage) -> None:
        assert job.lease is not None
        self.history.served(job, usage)
        if usage.cached_tokens is not None:
            name, rank, reported = fleet.name, job.lease.rank.id, usage.prompt_tokens or job.prompt.length
            self.metrics.reported_tokens(name, rank).value += reported
            self.metrics.cached_tokens(name, rank).value += usage.cached_tokens

    def record(self, job: Job, usage: Usage) -> None:
        if self._recorder is not None:
            self._recorder.record(job, usage)

    def finished(self, record: RequestRecord, why: str | None, held_s: float | None) -> None:
        metrics, pool = self.metrics, record.pool
        metrics.requests(pool, record.rank, record.status, record.ended_by).value += 1
        if record.fallback is not None:
            metrics.fallbacks(pool, record.fallback).inc()
            self.fallbacks.note(record)
        if record.stale_connections:
            metrics.retries(pool, "stale_connection").inc(record.stale_connections)
        if record.placement_s is not None:
            metrics.placement(pool).observe(record.placement_s)
        if record.placement_s is not None and record.ended_by != BY_DEADLINE:
            metrics.duration(pool).observe(record.duration_s)
        if record.ttft_s is not None:
            metrics.ttft(pool).observe(record.ttft_s)
            if record.output_tokens is not None and record.output_tokens > 1:
                decode_s = record.duration_s - record.ttft_s
                metrics.time_between_tokens(pool).observe(decode_s / (record.output_tokens - 1))
        if record.prefill_rank or record.unpaired:
            metrics.pairs(pool, record.unpaired or "paired").value += 1
            for histogram, seconds in (
                (metrics.prefill, record.prefill_s),
                (metrics.handover, record.handover_s),
                (metrics.transfer, record.transfer_s),
            ):
                if seconds is not None:
                    histogram(pool).observe(seconds)
        if (bill := record.bill()) is not None:
            self.billing.add(pool, record.tenant or "", bill)
        self.history.finished(record)
        self.decisions.finished(record)
        if self.request_log is not None and self.logs_requests:
            self.request_log.write(record.line(why, held_s, bill))

    async def _keep_books(self, pools: Callable[[], Sequence[Dispatcher]]) -> None:
        for steps in count(1):
            await asyncio.sleep(STEP_S)
            self.history.step(pools())
            if steps % _STEPS_BETWEEN_PRUNINGS == 0:
                self.prune(pools())
