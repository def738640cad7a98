"""A running router: its processes on their one core, and what they cost."""

import asyncio
import os
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from .calls import BenchError
from .load import send_all
from .ports import HOST
from .routers import ROUTERS, WITH_SIDECAR, Program
from .stubs import Holdings, Stubs
from .traffic import Request

_CORES = sorted(os.sched_getaffinity(0))
LOAD_CORE, ROUTER_CORE = _CORES[0], _CORES[-1]

_START_TIMEOUT_S = 120.0
_STOP_TIMEOUT_S = 2.0


class Router:
    def __init__(self, name: str, stubs: Stubs, port: int) -> None:
        """With no programs, it stands for a direct connection to the stub at `port`."""
        self.name = name
        self.stubs = stubs
        self.port = port
        self.ready_s = 0.0
        self.holdings: Holdings = {}
        self.pids: list[int] = []
        self.gateway_pid: int | None = None
        self._admin_url: str | None = None

    @classmethod
    async def start(
        cls, stack: AsyncExitStack, name: str, stubs: Stubs, plan: Callable[[Stubs, Path], list[Program]] | None = None
    ) -> "Router":
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="adp-bench-")))
        programs = (plan or ROUTERS[name])(stubs, folder)
        router = cls(name, stubs, programs[-1].port)
        router._admin_url = programs[-1].admin_url
        began_s = time.perf_counter()
        for program in programs:
            router.pids.append(await launch(stack, program, folder, {ROUTER_CORE}))
            router.gateway_pid = router.pids[-1] if program.is_gateway else None
        router.ready_s = time.perf_counter() - began_s
        for member in router._processes():
            for listener in member.net_connections("tcp"):
                if listener.status == psutil.CONN_LISTEN and listener.laddr.ip.removeprefix("::ffff:") != HOST:
                    raise BenchError(f"it listens on {listener.laddr.ip}, not on {HOST} alone")
        return router

    async def send(self, requests: Iterable[Request], clients: int, per_event: bool = False) -> list[float]:
        self.stubs.holdings, self.stubs.publishes = self.holdings, self.name == WITH_SIDECAR
        return await send_all(self.stubs, self.port, requests, clients, per_event)

    def cpu_s(self) -> float:
        return sum(process_cpu_s(process.pid) for process in self._processes())

    def gateway_cpu_s(self) -> float:
        """A part of `cpu_s`."""
        return 0.0 if self.gateway_pid is None else process_cpu_s(self.gateway_pid)

    def memory_mb(self) -> float:
        return sum(process.memory_info().rss for process in self._processes()) / 1e6

    async def metrics(self) -> Counter[str]:
        """Ours, summed by name, and also as `name:outcome`. Nothing for a peer."""
        sums: Counter[str] = Counter()
        if self._admin_url is not None:
            for sample in await scrape(self._admin_url):
                sums[sample.name] += int(sample.value)
                sums[f"{sample.name}:{sample.labels.get('outcome')}"] += int(sample.value)
        return sums

    def _processes(self) -> list[psutil.Process]:
        return [one for parent in map(psutil.Process, self.pids) for one in (parent, *parent.children(recursive=True))]


async def scrape(admin_url: str) -> list[Sample]:
    async with aiohttp.request("GET", f"{admin_url}/metrics") as reply:
        return [sample for family in text_string_to_metric_families(await reply.text()) for sample in family.samples]


class OtherPrograms:
    """The CPU time that the machine gives to anything but this process and its children, from now on."""

    def __init__(self) -> None:
        self._began_s, self._before_s = time.monotonic(), self._cpu_s()

    def __str__(self) -> str:
        cores = max(self._cpu_s() - self._before_s, 0) / (time.monotonic() - self._began_s)
        return f"other programs took {cores:.2f} cores"

    @staticmethod
    def _cpu_s() -> float:
        machine, this = psutil.cpu_times(), psutil.Process()
        family = [member.cpu_times() for member in (this, *this.children(recursive=True))]
        ours_s = sum(one.user + one.system + one.children_user + one.children_system for one in family)
        return machine.user + machine.nice + machine.system + machine.steal - ours_s


def process_cpu_s(pid: int) -> float:
    """The id is what clock_getcpuclockid gives. It counts nanoseconds, and threads that have ended."""
    return time.clock_gettime(~pid << 3 | 2)


async def launch(stack: AsyncExitStack, program: Program, folder: Path, cores: set[int]) -> int:
    """Start a program, and give its process id once it is ready."""
    log = folder / f"{program.port}.log"
    process = spawn(stack, program.command, log, cores)
    await _until_ready(process, program.ready_url, log)
    return process.pid


def spawn(stack: AsyncExitStack, command: list[str], log: Path, cores: set[int]) -> subprocess.Popen[bytes]:
    """The child ends with the stack. It inherits its cores, so that its runtime sizes its thread pools for them."""
    env = os.environ | {"NO_PROXY": HOST, "no_proxy": HOST}
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        with log.open("wb") as output:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env, process_group=0
            )
    finally:
        os.sched_setaffinity(0, before)
    stack.push_async_callback(_stop, process)
    return process


async def _until_ready(process: subprocess.Popen[bytes], url: str, log: Path) -> None:
    deadline_s = time.monotonic() + _START_TIMEOUT_S
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(5)) as session:
        while process.poll() is None and time.monotonic() < deadline_s:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with session.get(url) as reply:
                    if reply.status == 200:
                        return
            await asyncio.sleep(0.02)
    raise BenchError(f"it did not start: {(await asyncio.to_thread(log.read_text))[-600:]}")


async def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(process.wait, _STOP_TIMEOUT_S)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
