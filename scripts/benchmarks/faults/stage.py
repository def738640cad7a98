"""What every trial needs: our commands as processes that can be killed and started again."""

import asyncio
import signal
import sys
from collections import Counter
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import orjson
import psutil
from prometheus_client.parser import text_string_to_metric_families

from adp_policies.loads import LOAD_NAMES

from ..ports import HOST, free_ports

Findings = list[tuple[str, bool]]
"""Lines of a report, each with whether it is as it should be."""

_START_TIMEOUT_S = 120


@dataclass
class Stage:
    stack: AsyncExitStack
    folder: Path
    session: aiohttp.ClientSession
    scale: float
    seed: int


class Command:
    def __init__(self, stage: Stage, name: str, arguments: list[str], ready_url: str) -> None:
        self.output, self.messages = stage.folder / f"{name}.out", stage.folder / f"{name}.err"
        self._session = stage.session
        self._arguments = arguments
        self._ready_url = ready_url
        self._process: asyncio.subprocess.Process | None = None
        stage.stack.push_async_callback(self.kill)

    async def start(self) -> None:
        with self.output.open("ab") as output, self.messages.open("ab") as messages:
            command = sys.executable, "-P", "-m", "adp_router", *self._arguments
            self._process = await asyncio.create_subprocess_exec(*command, stdout=output, stderr=messages)
        await self.until_ready()

    async def until_ready(self) -> None:
        async with asyncio.timeout(_START_TIMEOUT_S):
            while self._process is not None and self._process.returncode is None:
                with suppress(aiohttp.ClientError):
                    async with self._session.get(self._ready_url) as reply:
                        if reply.status == 200:
                            return
                await asyncio.sleep(0.05)
        raise RuntimeError(f"adp-router {self._arguments[0]} ended: {self.messages.read_text()[-600:]}")

    async def kill(self, number: int = signal.SIGKILL) -> None:
        if self._process is not None and self._process.returncode is None:
            self._process.send_signal(number)
            await self._process.wait()

    @property
    def process(self) -> psutil.Process:
        assert self._process is not None
        return psutil.Process(self._process.pid)


class Router(Command):
    def __init__(self, stage: Stage, name: str, config: dict[str, Any]) -> None:
        self.port, self.admin_port = free_ports(2)
        self.url, self.admin_url = f"http://{HOST}:{self.port}", f"http://{HOST}:{self.admin_port}"
        self.path = stage.folder / f"{name}.yaml"
        self.write(config)
        super().__init__(stage, name, ["serve", "-c", str(self.path)], f"{self.admin_url}/readyz")

    def write(self, config: dict[str, Any]) -> None:
        addresses = {"listen": f"{HOST}:{self.port}", "admin": {"listen": f"{HOST}:{self.admin_port}"}}
        self.path.write_bytes(orjson.dumps(config | addresses))

    def memory_mb(self) -> float:
        return self.process.memory_info().rss / 1e6

    async def ranks(self) -> list[dict[str, Any]]:
        async with self._session.get(f"{self.admin_url}/v1/ranks") as reply:
            return list((await reply.json())["ranks"])

    async def leftover_load(self) -> int:
        return sum(rank[name] for rank in await self.ranks() for name in LOAD_NAMES)

    async def counts(self, metric: str, label: str) -> Counter[str]:
        sums: Counter[str] = Counter()
        async with self._session.get(f"{self.admin_url}/metrics") as reply:
            for family in text_string_to_metric_families(await reply.text()):
                for sample in family.samples:
                    if sample.name == metric:
                        sums[sample.labels[label]] += int(sample.value)
        return sums


def listed(counts: Counter[Any]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in counts.most_common()) or "none"
