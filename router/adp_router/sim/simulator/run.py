"""One run: the router's `Dispatcher` between a list of arrivals and modelled replicas.

The dispatcher is told what a live router with probes would be told, and nothing else.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random

import numpy as np

from adp_policies import IntArray
from adp_policies.legs import Leg
from adp_policies.spec import PolicySpec
from adp_router.cache.keys import Prompt
from adp_router.cache.table import BYTES_PER_BLOCK, BlockTable
from adp_router.config.schema import PoolConfig
from adp_router.config.transfer import PROTOCOLS
from adp_router.dispatch.dispatcher import Dispatcher
from adp_router.dispatch.jobs import Job
from adp_router.dispatch.pairs import decode_leg
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.matching import ProbeReport
from adp_router.fleet.reusing import BRANCH
from adp_router.messages.results import Usage
from adp_router.sim import model
from adp_router.sim.simulator.outcomes import Outcomes
from adp_router.sim.simulator.schedule import Schedule
from adp_router.sim.simulator.traffic import Arrival

_MODEL = "simulated"
_MAX_TABLE_BLOCKS = 2**22
_REPORT_EVERY = 256

Progress = Callable[[int], None]
"""Hears how many requests have arrived."""


class Simulation:
    def __init__(
        self,
        fleet: model.FleetSpec,
        policy: PolicySpec,
        arrivals: Sequence[Arrival],
        seed: int,
        *,
        closed_loop: bool = False,
        users: int | None = None,
        names_sessions: bool = True,
        sees_reuse: bool = True,
    ) -> None:
        """`Schedule` explains `closed_loop` and `users`. Without `names_sessions`, no request has a session header.

        Without `sees_reuse`, the probes report only the attention blocks on the GPU.
        """
        self._names_sessions, self._sees_reuse = names_sessions, sees_reuse
        self._schedule = Schedule(arrivals, closed_loop=closed_loop, users=users)
        self.replicas = [model.Replica(spec) for _, spec in fleet.members()]
        self._spec = fleet
        self._arrivals = arrivals
        blocks = min(2 * sum(len(arrival.keys) for arrival in arrivals) + 1, _MAX_TABLE_BLOCKS)
        self._fleet = _fleet(fleet, policy, BlockTable(blocks * BYTES_PER_BLOCK))
        self._dispatcher = Dispatcher(self._fleet, Random(seed))
        self._places = [(replica, rank) for replica in self.replicas for rank in range(replica.spec.ranks)]
        self._work: dict[Job, model.Job] = {}
        """Of the jobs that wait in the router."""
        self._jobs: dict[model.Job, Job] = {}
        self._outcome = Outcomes.empty(arrivals, len(self._places))
        self._place_of: dict[Job, int] = {}
        """In `arrivals`."""
        self._decode_of: dict[Job, Job] = {}
        """Where both legs are placed at once."""
        self._arrived = 0
        self._nothing_pending = np.zeros(len(self._places), np.int64)

    def run(self, on_progress: Progress = lambda arrived: None) -> Outcomes:
        self.run_until(math.inf, on_progress)
        return replace(self._outcome, full_until_s=self._schedule.full_until_s)

    def run_until(self, end_s: float, on_progress: Progress = lambda arrived: None) -> None:
        dispatcher = self._dispatcher
        while True:
            arrival_s = self._schedule.next_s
            now_s = min(arrival_s, dispatcher.due_s, *[replica.next_event_time for replica in self.replicas])
            if now_s > end_s or now_s == math.inf:
                return
            is_stirred = False
            for report in [report for replica in self.replicas for report in replica.advance(now_s)]:
                is_stirred |= self._hear(report)
            if now_s == arrival_s:
                self._arrive(self._schedule.pop(), now_s, on_progress)
            elif not (is_stirred and self._work) and now_s < dispatcher.due_s:
                continue
            self._place(now_s)
            while dispatcher.due_s <= now_s:
                self._place(now_s)

    def _arrive(self, at: int, now_s: float, on_progress: Progress) -> None:
        arrival, size = self._arrivals[at], self._spec.block_size
        prompt = Prompt.from_keys(_MODEL, arrival.keys[: (arrival.prompt_tokens - 1) // size], size)
        prompt.length = arrival.prompt_tokens
        conversation = arrival.session if self._names_sessions and arrival.names_session else None
        job = Job(prompt=prompt, arrived_s=now_s, streams=arrival.streams, conversation=conversation)
        job.may_pair = self._fleet.split is not None
        self._place_of[job], self._outcome.arrived_s[at] = at, now_s
        self._work[job] = model.Job(arrival.keys.tolist(), arrival.prompt_tokens, arrival.output_tokens)
        if self._spec.reuse is not None:
            self._work[job].windows = [(at * size, content) for at, content in enumerate(arrival.contents)]
        self._dispatcher.enqueue(job)
        self._arrived += 1
        if not self._arrived % _REPORT_EVERY or self._arrived == len(self._arrivals):
            on_progress(self._arrived)

    def _place(self, now_s: float) -> None:
        if self._spec.prefill is not None and self._work:
            self._read_kv_usage()
        admitted = self._dispatcher.admit(now_s)
        if not admitted:
            return
        self._probe({job: self._work[job] for job in admitted})
        for job in self._dispatcher.bind(admitted, now_s):
            work = self._work.pop(job)
            if job.leg is Leg.PREFILL:
                work.output_tokens = 1
                if PROTOCOLS[self._spec.transfer.protocol].is_concurrent:
                    self._decode_of[job] = self._place_decode(job, work, now_s)
            self._submit(job, work, now_s)

    def _read_kv_usage(self) -> None:
        self._fleet.kv_usage[:] = [replica.kv_usage(rank) for replica, rank in self._places]

    def _probe(self, jobs: dict[Job, model.Job]) -> None:
        self._read_kv_usage()
        for job, work in jobs.items():
            matched = np.array(
                [replica.match(rank, work.keys, job.prompt.length - 1) for replica, rank in self._places]
            )
            reuse = None if self._spec.reuse is None else self._reuse(work)
            if reuse is not None and not self._sees_reuse:
                matched, reuse = np.maximum(matched, reuse[BRANCH]), None
            if (shortlist := self._dispatcher.shortlist(job)) is not None:
                matched *= shortlist
            job.report = ProbeReport(self._fleet.layout, matched, self._nothing_pending, None, reuse)

    def _submit(self, job: Job, work: model.Job, now_s: float) -> None:
        assert job.lease is not None
        self._jobs[work] = job
        replica, rank = self._places[job.lease.rank.index]
        replica.submit(work, rank, now_s)

    def _place_decode(self, prefill: Job, work: model.Job, now_s: float) -> Job:
        job = decode_leg(prefill, streams=self._arrivals[self._place_of[prefill]].streams)
        self._probe({job: work})
        self._dispatcher.place_decode(prefill, job, now_s)
        return job

    def _hand_over(self, prefill: Job, done: model.Job, now_s: float) -> None:
        assert prefill.lease is not None
        job = self._decode_of.pop(prefill, None) or self._place_decode(prefill, done, now_s)
        self._dispatcher.prefilled(prefill, job, now_s)
        self._dispatcher.release(prefill, Usage(done.prompt_tokens, done.cached_tokens, 1), now_s)
        self._place_of[job] = at = self._place_of.pop(prefill)
        self._outcome.note_prefill(at, prefill.lease.rank.index, prefill.lease.placed_s, done)
        work = model.Job(done.keys, done.prompt_tokens, self._arrivals[at].output_tokens, is_transferred=True)
        self._submit(job, work, now_s)

    def _reuse(self, work: model.Job) -> IntArray:
        tokens = work.prompt_tokens - 1
        return np.array([replica.reusable(rank, work.keys, work.windows, tokens) for replica, rank in self._places]).T

    def _hear(self, report: model.StepReport) -> bool:
        """Pass on what a client would see, and say whether there was any."""
        streamed = [job for work in report.first_tokens if (job := self._jobs[work]).streams]
        for job in streamed:
            self._dispatcher.first_token(job, report.time)
        for work in report.finished:
            job = self._jobs.pop(work)
            if job.leg is Leg.PREFILL:
                self._hand_over(job, work, report.time)
                continue
            assert job.lease is not None
            at = self._place_of.pop(job)
            self._schedule.answered(at, report.time)
            self._outcome.note(at, job.lease.rank.index, job.lease.placed_s, work)
            usage = Usage(work.prompt_tokens, work.cached_tokens, work.output_tokens)
            self._dispatcher.release(job, usage, report.time)
        return bool(streamed or report.finished)


def _fleet(spec: model.FleetSpec, policy: PolicySpec, table: BlockTable) -> Fleet:
    shared = {"engine": "openai", "lockstep": spec.lockstep, "cache": {"source": "probe"}}
    endpoints = [
        {"url": f"http://replica-{number}.invalid", "role": role, "ranks": replica.ranks, **shared}
        for number, (role, replica) in enumerate(spec.members())
    ]
    pool = {"model": _MODEL, "endpoints": endpoints, "policy": policy, "max_probes": spec.max_probes}
    if spec.prefill is not None:
        pool["transfer"] = {"protocol": spec.transfer.protocol, "conditional": spec.transfer.conditional}
    fleet = Fleet(PoolConfig.model_validate(pool), table)
    for endpoint in fleet.endpoints:
        endpoint.outage, endpoint.block_size = None, spec.block_size
        endpoint.capacity_tokens = spec.cache_blocks * spec.block_size
    fleet.refresh()
    return fleet
