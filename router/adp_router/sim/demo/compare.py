"""Runs the demo and prints its results."""

import asyncio
import math
import tempfile
from contextlib import AsyncExitStack
from functools import partial
from itertools import count
from pathlib import Path
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from adp_router.sim.demo.deployment import MODEL, RANKS, deployment, late_probes
from adp_router.sim.demo.traffic import TENANTS, TURNS, Answer, make_chats, send_chats

_POLICIES = ("round-robin", "default")
_KEPT_CHATS = 12
_CLOSING = """\
The router is real. The ranks are emulated: real prefix caches, modelled timing.
Hit rate: the share of prompt tokens that the ranks served from their caches.
TTFT: the time to the first token. Other work on this machine distorts it.
Exact predictions: the router's x-adp-matched-tokens equalled cached_tokens.

To route to real ranks (after scripts/demo, first run `. .venv/bin/activate`):
  adp-router init http://127.0.0.1:8000 > router.yaml
  adp-router doctor -c router.yaml
  adp-router serve -c router.yaml"""
_BUSY = """\
This machine was too busy for a fair comparison. The ranks were late to say what
they had cached {counts}.
The router then predicts no hit, and the times mostly show the wait for a CPU.
Run the demo again when the machine is idle.
"""
_KEPT = """
The router goes on, under light traffic, until Ctrl-C.
  Status page:    {admin_url}/
  Requests:       {url}/v1, for the model `emulated`
  Configuration:  {path}, which is reloaded when you edit it"""


async def compare_policies(chat_count: int, *, keep: bool = False) -> None:
    """Raises `DemoError` if a process does not start or a request fails."""
    console = Console(highlight=False)
    console.print(f"{chat_count} chats of {TURNS} turns from {TENANTS} tenants, on {RANKS} emulated ranks.")
    console.print("Each policy gets the same chats and cold caches. A first start compiles kernels.")
    chats = await asyncio.to_thread(make_chats, chat_count)
    results, late = {}, {}
    columns = (TextColumn("{task.description:22}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="adp-demo-")))
        running = await stack.enter_async_context(AsyncExitStack())
        with Progress(*columns, console=console) as progress:
            for policy in _POLICIES:
                await running.aclose()
                bar = progress.add_task(f"{policy}: starting", total=chat_count * TURNS)
                url, admin_url = await running.enter_async_context(deployment(policy, folder))
                progress.reset(bar, description=policy)  # the first start is slower, through no fault of its policy
                results[policy] = await send_chats(url, MODEL, chats, partial(progress.advance, bar))
                late[policy] = await late_probes(admin_url)
        console.print(results_table(dict(reversed(results.items()))))
        if warning := busy_warning(late):
            console.print(warning, style="yellow", soft_wrap=True)
        console.print(_CLOSING, soft_wrap=True)
        if keep:
            console.print(_KEPT.format(url=url, admin_url=admin_url, path=folder / "router.yaml"), soft_wrap=True)
            await _keep_chatting(url)


async def _keep_chatting(url: str) -> None:
    """So that the page has something to show."""
    for seed in count(1000):
        await send_chats(url, MODEL, await asyncio.to_thread(make_chats, _KEPT_CHATS, seed), lambda: None)


def busy_warning(late: dict[str, int]) -> str | None:
    """From the number of late probes under each policy."""
    counts = " and ".join(f"{number} time(s) under {policy}" for policy, number in late.items() if number)
    return _BUSY.format(counts=counts) if counts else None


def results_table(results: dict[str, list[Answer]]) -> Table:
    table = Table("Policy")
    for heading in ("Hit rate", "TTFT mean", "TTFT p99", "Exact predictions"):
        table.add_column(heading, justify="right")
    for policy, answers in results.items():
        ttfts = sorted(answer.ttft_s for answer in answers)
        hit_rate = sum(answer.cached_tokens for answer in answers) / sum(answer.prompt_tokens for answer in answers)
        exact = sum(answer.predicted_tokens == answer.cached_tokens for answer in answers)
        p99 = ttfts[math.ceil(0.99 * len(ttfts)) - 1]
        times = (f"{seconds * 1000:.0f} ms" for seconds in (fmean(ttfts), p99))
        table.add_row(policy, f"{hit_rate:.1%}", *times, f"{exact} of {len(answers)}")
    return table
