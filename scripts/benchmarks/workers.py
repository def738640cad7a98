"""What the one scheduler costs for each request, which bounds how far workers can scale."""

from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median

import orjson

from .compare import Contest, Runner
from .processes import Router, process_cpu_s
from .ratios import by_heats
from .report import Cell, Options, Table
from .routers import OURS, ROUTERS, Program
from .stubs import Stubs
from .traffic import WORKLOADS, Traffic, Writer


def _with_two_workers(stubs: Stubs, folder: Path) -> list[Program]:
    (program,) = ROUTERS[OURS](stubs, folder)
    path = Path(program.command[-1])
    path.write_bytes(orjson.dumps(orjson.loads(path.read_bytes()) | {"workers": 2}))
    return [program]


async def scheduler_cost(writer: Writer, options: Options) -> Table:
    table = Table("Two workers and their scheduler, all on one core")
    for workload in (WORKLOADS["chat-1k"], WORKLOADS["turn"]):
        async with AsyncExitStack() as stack:
            contest, traffic = Contest(stack, table, options), Traffic(writer, workload)
            router = await Router.start(stack, OURS, await Stubs.start(stack), _with_two_workers)
            contest.runners.append(runner := Runner(router, workload.title))
            await contest.warm_up(traffic)
            scheduler_us = []
            for _ in range(options.rounds):
                requests = traffic.take(options.scaled(workload.requests))
                all_s, scheduler_s = router.cpu_s(), process_cpu_s(router.pids[0])
                await router.send(requests, options.clients)
                runner.cpu_us.append((router.cpu_s() - all_s) / len(requests) * 1e6)
                scheduler_us.append((process_cpu_s(router.pids[0]) - scheduler_s) / len(requests) * 1e6)
            await contest.audit(runner)
            share, quartiles = by_heats([100 * one for one in scheduler_us], runner.cpu_us)
            cells: dict[str, Cell] = {
                "CPU µs": median(runner.cpu_us),
                "Of the scheduler": median(scheduler_us),
                "Share %": share,
                "Quartiles": quartiles,
                "Target %": workload.most_scheduler_share and 100 * workload.most_scheduler_share,
                "Memory MB": router.memory_mb(),
            }
            table.rows.append({"Work": workload.title, **cells})
    return table
