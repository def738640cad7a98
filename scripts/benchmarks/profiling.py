"""Where our router's time goes under one workload, sampled by py-spy."""

import asyncio
import tempfile
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

from .calls import BenchError
from .compare import Contest
from .report import Options, Table
from .routers import OURS, WITH_SIDECAR, tool
from .stubs import Stubs
from .traffic import Traffic, Workload, Writer

_SECONDS = 16
_SAMPLES_A_SECOND = 500
_ROWS = 40


async def profile(workload: Workload, writer: Writer, options: Options) -> Table:
    name = WITH_SIDECAR if options.routers == [WITH_SIDECAR] else OURS
    table = Table(f"Profile of {'the sidecar' if name == WITH_SIDECAR else name}: {workload.title}")
    traffic, py_spy = Traffic(writer, workload), tool("py-spy")
    stacks = Path(tempfile.mkdtemp(prefix="adp-profile-")) / "stacks.txt"
    async with AsyncExitStack() as stack:
        contest = Contest(stack, table, options)
        await contest.enter(name, await Stubs.start(stack), name)
        await contest.warm_up(traffic)
        if not contest.runners:
            return table
        router = contest.runners[0].router
        sampler = await asyncio.create_subprocess_exec(
            *(py_spy, "record", "--pid", str(router.pids[0]), "--nonblocking", "--function", "--format", "raw"),
            *("--rate", str(_SAMPLES_A_SECOND), "--duration", str(options.scaled(_SECONDS)), "--output", stacks),
            stdout=asyncio.subprocess.DEVNULL,
        )
        while sampler.returncode is None:
            await router.send(traffic.take(max(workload.requests // 4, options.clients)), options.clients)
    if sampler.returncode:
        raise BenchError("py-spy failed; it needs the right to trace another process")
    _summarise(stacks, table)
    return table


def _summarise(stacks: Path, table: Table) -> None:
    own: Counter[str] = Counter()
    within: Counter[str] = Counter()
    for line in stacks.read_text().splitlines():
        stack, _, samples = line.rpartition(" ")
        functions = stack.split(";")
        own[functions[-1]] += int(samples)
        within.update(dict.fromkeys(functions, int(samples)))
    percent = 100 / max(own.total(), 1)
    for function, number in own.most_common(_ROWS):
        cells = {"Own %": number * percent, "With callees %": within[function] * percent}
        table.rows.append({"Function": f"`{function or 'no Python frame'}`", **cells})
    table.notes.append(f"{own.total():,} samples. The folded stacks are in {stacks}.")
