"""The live router against SMG on emulated lockstep ranks, with and without busy processes on the routers' core.

    python -m scripts.figures.busy [--busy N ...] [--source probe|events] [--heats N] [--seconds S]

The ranks and the users are in this process, on a core of their own.

96 users hold chats of about ten turns and 9,000 tokens on 8 ranks. SMG runs `cache_aware` with a URL for each rank,
and the quickest of six settings that were tried.

A heat measures the router only if the ranks' core was far from full and their timers ran well within `probe_timeout`.
Each heat prints both. The emulator answers JSON probes in turn, so a burst can pass the deadline by itself. `--source
events` needs no probes, and is the control.
"""

import argparse
import asyncio
import gc
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from pathlib import Path

import numpy as np
import uvloop

from adp_router.config.document import ConfigError
from adp_router.sim.emulator import Emulator
from adp_router.sim.model import FleetSpec
from adp_router.sim.simulator.inputs import load_fleet
from adp_router.sim.tokenizer import write_tokenizer
from scripts.benchmarks import heats
from scripts.benchmarks.calls import BenchError
from scripts.benchmarks.ports import HOST
from scripts.benchmarks.processes import LOAD_CORE, ROUTER_CORE, OtherPrograms, launch, scrape, spawn
from scripts.benchmarks.routers import OURS, Program, rust_peer, serve, tool
from scripts.benchmarks.sessions import Shape, sessions
from scripts.benchmarks.users import Figures, Load, run_heat

SMG = "smg"
FLEET = FleetSpec(ranks=8, lockstep=True, block_size=64, cache_blocks=4096)
SHAPE = Shape(
    system_tokens=4000,
    task_tokens=1500,
    result_tokens=500,
    reply_tokens=80,
    turns=10,
    pause_s=0.5,
    context_tokens=32_000,
)
USERS = 96
WARM_UP_S = 15.0
SMG_FLAGS = "--cache-threshold 0.7"
_TICK_S = 0.01
_COUNTERS = ("adp_probe_failures_total", "adp_fallbacks_total", "adp_predictions_total")


def program(name: str, engine: Emulator, folder: Path, options: argparse.Namespace) -> Program:
    if name == SMG:  # it cannot pin vLLM's ranks by a header, so it gets a URL for each
        return rust_peer(SMG, engine.rank_urls, ["--backend", "vllm", *options.smg_flags.split()])
    events = {"address": engine.events_address, "replay": engine.replay_address} if engine.events_address else {}
    cache = {"source": options.source, **events}
    endpoint = {"url": engine.url, "ranks": engine.spec.ranks, "lockstep": engine.spec.lockstep, "cache": cache}
    return serve(folder, [endpoint], os.fspath(folder / "tokenizer"), model=engine.model)


async def counters(admin_url: str) -> str:
    sums: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, labels, value, *_ in await scrape(admin_url):
        if name in _COUNTERS and value:
            sums[name][labels.get("reason") or labels["outcome"]] += int(value)
    return "; ".join(f"{name[4:-6].replace('_', ' ')} {dict(sums[name]) or 0}" for name in _COUNTERS)


async def watch_lag(lags_s: list[float]) -> None:
    while True:
        due_s = time.perf_counter() + _TICK_S
        await asyncio.sleep(_TICK_S)
        lags_s.append(time.perf_counter() - due_s)


async def heat(name: str, busy: int, seed: int, folder: Path, options: argparse.Namespace) -> Figures:
    ports = {"events_port": 0, "replay_port": 0} if options.source == "events" and name == OURS else {}
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(Emulator(fleet=options.fleet, rank_ports=True, **ports))
        router = program(name, engine, folder, options)
        await launch(stack, router, folder, {ROUTER_CORE})
        for _ in range(busy):
            spawn(stack, [sys.executable, "-c", "while True: pass"], folder / "busy.log", {ROUTER_CORE})
        lags_s: list[float] = []
        stack.callback(asyncio.create_task(watch_lag(lags_s)).cancel)
        gc.collect()
        began_s, cpu_s, others = time.perf_counter(), time.process_time(), OtherPrograms()
        load = Load(engine.model, USERS, WARM_UP_S, options.seconds, is_chat=True)
        found = await run_heat(f"http://{HOST}:{router.port}", load, sessions(SHAPE, USERS, seed, name))
        share = (time.process_time() - cpu_s) / (time.perf_counter() - began_s)
        print(f"heat {seed + 1}, {name}, {busy} busy: {heats.heat_text(found)}")
        late_ms = np.quantile(lags_s, 0.99) * 1e3
        print(f"    ranks and users: {share:.0%} of their core, timers {late_ms:.0f} ms late (p99); {others}")
        if router.admin_url:
            print(f"    {await counters(router.admin_url)}")
    return found


async def compare(options: argparse.Namespace) -> None:
    names = [options.only] if options.only else [OURS, SMG]
    if SMG in names:
        tool(SMG)
    os.sched_setaffinity(0, {LOAD_CORE})
    gc.disable()  # a collection would stall the ranks; one runs before each heat
    results = {busy: {name: list[Figures]() for name in names} for busy in options.busy or (0, 6)}
    with tempfile.TemporaryDirectory(prefix="adp-busy-") as folder:
        write_tokenizer(Path(folder, "tokenizer"))
        for seed, name in heats.turns(names, options.heats):
            for busy, found in results.items():
                found[name].append(await heat(name, busy, seed, Path(folder), options))
    for busy, found in results.items():
        print(f"\nEmulated ranks, {USERS} users, {busy} busy processes on the router's core:\n")
        print(heats.table(found, names[1:]))


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.figures.busy", description=__doc__.partition("\n")[0])
    parser.add_argument("--busy", type=int, action="append", help="busy processes; may be repeated; default: 0 and 6")
    parser.add_argument("--source", choices=("probe", "events"), default="probe", help="how we know the caches")
    parser.add_argument("--heats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=40, help=f"measured in a heat, after {WARM_UP_S:.0f} more")
    parser.add_argument("--only", choices=(OURS, SMG))
    parser.add_argument("--fleet", help="the ranks to emulate, as for `adp-router emulate`")
    parser.add_argument("--smg-flags", default=SMG_FLAGS, help="default: %(default)s")
    options = parser.parse_args()
    if not (
        1 <= options.heats <= 100 and 1 <= options.seconds <= 600 and all(0 <= n <= 64 for n in options.busy or ())
    ):
        parser.error("use 1 to 100 heats, 1 to 600 seconds, and 0 to 64 busy processes")
    if LOAD_CORE == ROUTER_CORE:
        parser.error("two cores are needed: one for the router, and one for the ranks and the users")
    sys.stdout.reconfigure(line_buffering=True)
    try:
        options.fleet = load_fleet(options.fleet) if options.fleet else FLEET
        uvloop.run(compare(options))
    except (BenchError, ConfigError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
