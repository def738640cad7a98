"""Routers that take turns at the same requests."""

import asyncio
import gc
import math
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, field, replace
from statistics import fmean, median

import numpy as np

from .calls import BenchError, Call, UnsupportedError
from .dynamo.frontend import Frontend
from .load import Client
from .processes import Router
from .ratios import ratio_cells
from .report import Cell, Options, Table
from .routers import DYNAMO, OURS, PICKERS, RUST_PEERS
from .stubs import Stubs
from .traffic import WORKLOADS, Request, Traffic, Workload, Writer

_SETTLE_S = 1.0  # a router is ready with its first endpoint, and the others follow
_HEATS = 4  # in a round: a shared machine changes speed within seconds, so only short runs compare
_LEAST_EXACT = 0.9
_MOST_UNINFORMED = 0.02
_FLEETS = ((8, 1), (1, 8), (32, 8))
_COLD_CHATS = 8
_EVENT_PAUSE_S = 0.001


@dataclass(eq=False)
class Runner:
    router: Router
    label: str
    cpu_us: list[float] = field(default_factory=list)
    gateway_cpu_us: list[float] = field(default_factory=list)
    times_s: list[float] = field(default_factory=list)
    when_warm: Counter[str] = field(default_factory=Counter)


class Contest:
    """A router that fails leaves the contest, and gets no figures."""

    def __init__(self, stack: AsyncExitStack, table: Table, options: Options) -> None:
        self.table = table
        self.runners: list[Runner] = []
        self._stack = stack
        self._options = options

    async def enter(self, name: str, stubs: Stubs, label: str) -> None:
        try:
            starting = (
                Frontend.start_with_worker(self._stack) if name == DYNAMO else Router.start(self._stack, name, stubs)
            )
            self.runners.append(Runner(await starting, label))
        except BenchError as error:
            self.table.failures.append(f"{label}: {error}")

    async def warm_up(self, traffic: Traffic) -> None:
        await asyncio.sleep(_SETTLE_S)
        requests = traffic.first_turns() + traffic.take(self._options.scaled(traffic.workload.requests) // 4)
        for runner in self.in_turn(0):
            with self.judging(runner):
                await runner.router.send(requests, self._options.clients)
                runner.when_warm = await runner.router.metrics()

    async def run(self, traffic: Traffic) -> None:
        workload, options = traffic.workload, self._options
        # With fewer streams in flight an event costs more, so all the clients should finish together.
        number = math.ceil(options.scaled(workload.requests) / _HEATS / options.clients) * options.clients
        units = number * (workload.events if workload.per_event else 1)
        await self.warm_up(traffic)
        for heat in range(options.rounds * _HEATS):
            together, one_by_one = traffic.take(number), traffic.take(1 if workload.per_event else number // 4 + 1)
            gc.collect()
            for runner in self.in_turn(heat):
                with self.judging(runner):
                    before_s, gateway_s = runner.router.cpu_s(), runner.router.gateway_cpu_s()
                    await runner.router.send(together, options.clients)
                    runner.cpu_us.append((runner.router.cpu_s() - before_s) / units * 1e6)
                    runner.gateway_cpu_us.append((runner.router.gateway_cpu_s() - gateway_s) / units * 1e6)
            for runner in self.in_turn(heat):
                if runner.label != DYNAMO:  # its worker is in the way too, and no direct connection passes through that
                    with self.judging(runner):
                        runner.times_s += await runner.router.send(one_by_one, 1, workload.per_event)
        for runner in self.in_turn(0):
            with self.judging(runner):
                await self.audit(runner)

    def in_turn(self, heat: int) -> list[Runner]:
        first = heat % max(len(self.runners), 1)
        return self.runners[first:] + self.runners[:first]

    @contextmanager
    def judging(self, runner: Runner) -> Iterator[None]:
        try:
            yield
        except BenchError as error:
            self.runners.remove(runner)
            if isinstance(error, UnsupportedError) and runner.label in (*RUST_PEERS, DYNAMO):
                self.table.notes.append(f"{runner.label} does not take these requests: {error}")
            else:
                self.table.failures.append(f"{runner.label}: {error}")

    async def audit(self, runner: Runner) -> None:
        """Ours serves a request even if it cannot read or probe it, and that would be cheaper."""
        if isinstance(runner.router, Frontend):
            self.table.notes.append(f"{runner.label}: {await runner.router.audit()}.")
            return
        metrics = await runner.router.metrics()
        if not metrics:
            return
        since = metrics - runner.when_warm
        requests, exact = since["adp_requests_total"], since["adp_predictions_total:exact"]
        fallbacks, unanswered = since["adp_fallbacks_total"], since["adp_probe_failures_total"]
        summary = f"{exact} of {requests} predictions exact, {fallbacks} fallbacks, {unanswered} probes unanswered"
        if PICKERS.get(runner.label) == "NONE":  # it sees no usage to set its predictions against
            exact, summary = requests, f"{requests} requests, {fallbacks} fallbacks, {unanswered} probes unanswered"
        uninformed = fallbacks + unanswered / len(runner.router.stubs.ports)
        if metrics["adp_audit_drift"] or exact < _LEAST_EXACT * requests or uninformed > _MOST_UNINFORMED * requests:
            raise BenchError(f"it did not route by its probes: {summary}")
        self.table.notes.append(f"{runner.label}: {summary}.")


@asynccontextmanager
async def contest_of_routers(title: str, options: Options) -> AsyncIterator[tuple[Contest, Runner]]:
    """Also gives the runner that has no router in its way."""
    async with AsyncExitStack() as stack:
        contest, stubs = Contest(stack, Table(title), options), await Stubs.start(stack)
        for name in options.routers:
            await contest.enter(name, stubs, name)
        direct = Runner(Router("direct", stubs, stubs.ports[0]), "direct")
        contest.runners.append(direct)
        yield contest, direct


async def compare(workload: Workload, writer: Writer, options: Options) -> Table:
    traffic = Traffic(writer, workload)
    async with contest_of_routers(workload.title, options) as (contest, direct):
        await contest.run(traffic)
        runners = [runner for runner in contest.runners if runner is not direct]
        ratios = ratio_cells(workload, {runner.label: runner.cpu_us for runner in runners})
        has_gateway = any(runner.router.gateway_pid for runner in runners)
        for runner in runners:
            contest.table.rows.append(
                {
                    "Router": runner.label,
                    "CPU µs": fmean(runner.cpu_us),
                    **({"Of it, Envoy's": fmean(runner.gateway_cpu_us) or None} if has_gateway else {}),
                    **ratios[runner.label],
                    **_latency_cells(runner.times_s, direct.times_s),
                    "Memory MB": runner.router.memory_mb(),
                    "Endpoints used": len({endpoint for endpoint, _ in runner.router.holdings}),
                }
            )
    contest.table.notes.insert(0, _size_of(traffic.take(1)[0]))
    return contest.table


async def ranks(writer: Writer, options: Options) -> Table:
    table = Table("From 8 to 256 ranks")
    for workload in (WORKLOADS["chat-1k"], WORKLOADS["chat-48k"]):
        async with AsyncExitStack() as stack:
            contest = Contest(stack, table, options)
            for endpoints, each in _FLEETS:
                stubs = await Stubs.start(stack, endpoints, each)
                await contest.enter(OURS, stubs, f"{workload.title}: {endpoints} x {each} ranks")
            await contest.run(Traffic(writer, workload))
            for runner in contest.runners:
                ratios = {
                    f"Ratio to {len(small.router.stubs.ports)} x {small.router.stubs.ranks}": (
                        float(np.median(np.divide(runner.cpu_us, small.cpu_us)))
                    )
                    for small in contest.runners[:-1]
                }
                table.rows.append({"Work and endpoints": runner.label, "CPU µs": fmean(runner.cpu_us), **ratios})
    return table


async def cold_chat(writer: Writer, options: Options) -> Table:
    cold = Traffic(writer, replace(WORKLOADS["chat-128k"], chats=None))
    streams = Traffic(writer, replace(WORKLOADS["event"], events=100_000, chats=None))
    title = "The longest delay of another stream's event while a cold 128k-token chat is routed"
    async with contest_of_routers(title, _without_dynamo(options)) as (contest, direct):
        await contest.warm_up(Traffic(writer, WORKLOADS["chat-1k"]))
        for attempt in range(options.rounds * _COLD_CHATS):
            (request,), (stream,) = cold.take(1), streams.take(1)
            gc.collect()
            for runner in contest.in_turn(attempt):
                with contest.judging(runner):
                    runner.times_s.append(await _longest_delay_s(runner.router, request, stream))
        for runner in contest.in_turn(0):
            with contest.judging(runner):
                await contest.audit(runner)
        for runner in contest.runners:
            cells = {"Median ms": median(runner.times_s) * 1000, "Worst ms": max(runner.times_s) * 1000}
            contest.table.rows.append({"Router": "none" if runner is direct else runner.label, **cells})
    contest.table.notes.insert(0, _size_of(request))
    return contest.table


async def _longest_delay_s(router: Router, request: Request, stream: Request) -> float:
    await router.send([], 1)  # the stubs now answer for this router
    call = Call(stream, _EVENT_PAUSE_S)
    with closing(await Client.connect(router.stubs, router.port)) as client:
        streaming = asyncio.create_task(client.send(call))
        try:
            while len(call.delays_s) < 5 and not streaming.done():  # noqa: ASYNC110
                await asyncio.sleep(_EVENT_PAUSE_S)
            before = len(call.delays_s)
            await router.send([request], 1)
        finally:
            call.end_soon()
            await streaming
    return max(call.delays_s[before:])


async def start_up(_writer: Writer, options: Options) -> Table:
    table = Table("A second start, and idle memory")
    for name in _without_dynamo(options).routers:
        starts = []
        try:
            for _ in range(1 + options.rounds):
                async with AsyncExitStack() as stack:
                    router = await Router.start(stack, name, await Stubs.start(stack))
                    await asyncio.sleep(_SETTLE_S)
                    starts.append((router.ready_s, router.memory_mb()))
        except BenchError as error:
            table.failures.append(f"{name}: {error}")
        else:
            ready_s, memory_mb = map(median, zip(*starts[1:], strict=True))
            table.rows.append({"Router": name, "Ready s": ready_s, "Idle memory MB": memory_mb})
    return table


def _without_dynamo(options: Options) -> Options:
    """For times on the clock, in which its worker would count as well."""
    return replace(options, routers=[name for name in options.routers if name != DYNAMO])


def _latency_cells(times_s: list[float], direct_times_s: list[float]) -> dict[str, Cell]:
    if not times_s:
        return {}
    p50, p99 = np.percentile(times_s, (50, 99)) - np.percentile(direct_times_s, (50, 99))
    return {"Added p50 ms": float(p50) * 1000, "Added p99 ms": float(p99) * 1000}


def _size_of(request: Request) -> str:
    return f"A request has {len(request.chat.opening) + len(request.ending):,} bytes, {request.prompt_tokens:,} tokens."
