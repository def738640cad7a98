"""Emulated ranks and a router in front of them, each a process of its own."""

import asyncio
import json
import re
import sys
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from adp_router.sim.demo.traffic import DemoError

MODEL = "emulated"
RANKS = 8
_START_TIMEOUT_S = 120
_STOP_TIMEOUT_S = 3
_POLL_S = 0.05
_KEPT_LINES = 10
_URL = re.compile(r"http://[\w.]+:\d+")


@asynccontextmanager
async def deployment(policy: str, folder: Path) -> AsyncIterator[tuple[str, str]]:
    """Gives the router's public and admin URL once it is ready. The caches are cold."""
    tokenizer = str(folder / "tokenizer")
    options = ("--listen=127.0.0.1:0", f"--ranks={RANKS}", f"--model={MODEL}", f"--tokenizer-dir={tokenizer}")
    async with command("emulate", *options) as (ranks_url,):
        pool = {
            "model": MODEL,
            "tokenizer": "./tokenizer",
            "policy": policy,
            "probe_timeout": "250ms",  # the client, the router and the ranks may share one busy core
            "endpoints": [{"name": MODEL, "url": ranks_url, "ranks": RANKS, "cache": {"source": "probe"}}],
        }
        config = {"listen": "127.0.0.1:0", "admin": {"listen": "127.0.0.1:0"}, "log": {"requests": False}}
        path = folder / "router.yaml"
        await asyncio.to_thread(path.write_text, json.dumps({**config, "pools": [pool]}, indent=2))
        async with command("serve", "-c", str(path)) as (url, admin_url):
            await wait_until_ready(admin_url)
            yield url, admin_url


@asynccontextmanager
async def command(name: str, *arguments: str) -> AsyncIterator[list[str]]:
    """Runs one of our commands, and gives the URLs that it says it listens on."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "adp_router", name, *arguments),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
    )
    assert process.stderr is not None
    said: deque[str] = deque(maxlen=_KEPT_LINES)
    urls: asyncio.Queue[list[str]] = asyncio.Queue(1)
    reader = asyncio.create_task(_read_log(process.stderr, said, urls))
    try:
        found = []
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_TIMEOUT_S):
                found = await urls.get()
        if not found:
            raise DemoError("it did not start")
        yield found
    except DemoError as error:
        raise DemoError(f"{error}\nadp-router {name} said:\n" + "\n".join(f"  {line}" for line in said)) from None
    finally:
        await _stop(process)
        await reader


async def _read_log(log: asyncio.StreamReader, said: deque[str], urls: asyncio.Queue[list[str]]) -> None:
    """Gives the URLs once, or none if the process ends without listening."""
    listening = False
    while True:
        try:
            line = (await log.readline()).decode(errors="replace")
        except ValueError:  # longer than the reader's buffer
            continue
        if not listening and (not line or "listening on http" in line):
            listening = True
            urls.put_nowait(_URL.findall(line))
        if not line:
            return
        said.append(line.rstrip())


async def _stop(process: asyncio.subprocess.Process) -> None:
    try:
        with suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            await asyncio.wait_for(process.wait(), _STOP_TIMEOUT_S)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def wait_until_ready(admin_url: str) -> None:
    try:
        async with asyncio.timeout(_START_TIMEOUT_S), aiohttp.ClientSession(admin_url) as client:
            while True:
                async with client.get("/readyz") as response:
                    if response.status == 200:
                        return
                await asyncio.sleep(_POLL_S)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise DemoError(f"the router did not become ready: {str(error) or 'it timed out'}") from None


async def late_probes(admin_url: str) -> int:
    """How many probes have outlasted `probe_timeout`. On loopback, only a lack of CPU makes them."""
    try:
        async with aiohttp.ClientSession(admin_url, raise_for_status=True) as client, client.get("/metrics") as reply:
            families = text_string_to_metric_families(await reply.text())
    except (aiohttp.ClientError, TimeoutError) as error:
        raise DemoError(f"the router gave no metrics: {str(error) or 'it timed out'}") from None
    failures = (one for family in families for one in family.samples if one.name == "adp_probe_failures_total")
    return int(sum(one.value for one in failures if one.labels["reason"] == "timeout"))
