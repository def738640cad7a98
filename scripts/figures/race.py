"""Races this router against vllm-router and vLLM's own balancer, on two real lockstep ranks of vLLM on the CPU.

    python -m scripts.figures.race [--heats N] [--seconds S]

It calibrates the engine first, and prints what the simulator predicts beside what was measured. It needs
`scripts/engines/install vllm`, and moves itself into `scripts/engines/isolated`.

Each rank is pinned to a core, with 16 slots and 65,536 tokens of cache. The API server, the router and the users
share those cores, so the machine must be quiet: the script prints how many cores other programs took. vllm-router
runs `cache_aware` with the quickest of eight settings on emulated ranks, which were all within 2%.

24 users each hold one session at a time, and send a turn to `/v1/completions` about 0.5 s after the last reply. A
session has 4 to 12 turns: a shared system prompt of 512 tokens, a task of about 500, and about 150 more a turn.
Replies have about 32 tokens.

In a *heat*, one contender starts afresh, and serves for 10 s that do not count and then for the measured time. The
order rotates. Each round has the same lengths and pauses in new words, so nobody inherits a cache. The hit rate is
from the engine's usage, and one failed request ends the run. Intervals are Student's over the heats, and a ratio is
the geometric mean over the rounds. Nothing from the heats goes into the calibrated fleet.
"""

import argparse
import asyncio
import os
import re
import subprocess
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import fmean

import aiohttp
import psutil
import uvloop

from adp_policies.spec import PolicySpec
from adp_router.sim.model import FleetSpec
from adp_router.sim.simulator.inputs import load_fleet
from scripts.benchmarks import heats
from scripts.benchmarks.calls import BenchError
from scripts.benchmarks.isolation import isolate
from scripts.benchmarks.ports import HOST
from scripts.benchmarks.prediction import predict
from scripts.benchmarks.processes import OtherPrograms, launch, scrape
from scripts.benchmarks.routers import Program, rust_peer, serve, tool
from scripts.benchmarks.sessions import Shape, sessions
from scripts.benchmarks.users import Figures, Load, run_heat
from tests.engines_real.processes import COMMAND, ENGINES
from tests.engines_real.setups import MODEL, Setup

RANKS = 2
SETUP = Setup("vllm", "moe", ["--max-model-len", "4096"], is_lockstep=True)
SHAPE = Shape(
    system_tokens=512, task_tokens=500, result_tokens=150, reply_tokens=32, turns=8, pause_s=0.5, context_tokens=4000
)
USERS = 24
WARM_UP_S = 10.0
POLICIES = {"default": {"preset": "default"}, "default, no waves": {"preset": "default", "waves": False}}
PEER, BALANCER = "vllm-router", "vLLM's balancer"
PEER_FLAGS = "--cache-threshold 0.5"
CORES = sorted(os.sched_getaffinity(0))
_CONNECT_POLLS, _CONNECT_POLL_S = 600, 0.1


def pin_ranks() -> None:
    """Each rank's engine core and worker get one core. The API server, the routers and the users go where they can."""
    pinned = set()
    for process in psutil.Process().children(recursive=True):
        if named := re.search(r"EngineCore_DP(\d+)", " ".join(process.cmdline())):
            pinned.add(rank := int(named[1]))
            for member in (process, *process.children(recursive=True)):
                for thread in member.threads():
                    os.sched_setaffinity(thread.id, {CORES[rank]})
    if len(pinned) != RANKS:
        raise BenchError(f"found the processes of {len(pinned)} ranks, not of {RANKS}")


def calibrate(url: str, folder: Path) -> FleetSpec:
    path, others = os.fspath(folder / "fleet.yaml"), OtherPrograms()
    if subprocess.run([*COMMAND, "calibrate", path, "--endpoint", url], check=False).returncode:
        raise BenchError("the engine could not be calibrated")
    print(f"During calibration, {others}.")
    return load_fleet(path)


async def until_connected(admin_url: str) -> None:
    for _ in range(_CONNECT_POLLS):
        async with aiohttp.request("GET", f"{admin_url}/v1/ranks") as reply:
            ranks = (await reply.json())["ranks"]
        if len(ranks) == RANKS and all(rank["connected"] and rank["lockstep"] for rank in ranks):
            return
        await asyncio.sleep(_CONNECT_POLL_S)
    raise BenchError("the router did not get the ranks' KV events, or did not find that they are in lockstep")


def program(name: str, url: str, folder: Path, peer_flags: str) -> Program:
    if name == PEER:
        return rust_peer(PEER, [url], ["--intra-node-data-parallel-size", str(RANKS), *peer_flags.split()])
    tokenizer = os.fspath(ENGINES / "models" / f"tiny-{SETUP.model}")
    return serve(folder, [{"url": url}], tokenizer, model=MODEL, policy=POLICIES[name])


async def heat(name: str, seed: int, url: str, load: Load, folder: Path, peer_flags: str) -> Figures:
    """Each heat has a router of its own, so that no idle one takes the ranks' time."""
    admin_url, held = None, ""
    async with AsyncExitStack() as stack:
        if name != BALANCER:
            await launch(stack, router := program(name, url, folder, peer_flags), folder, set(CORES))
            url, admin_url = f"http://{HOST}:{router.port}", router.admin_url
        if admin_url:
            await until_connected(admin_url)
        others = OtherPrograms()
        found = await run_heat(url, load, sessions(SHAPE, USERS, seed, name))
        if admin_url:
            values = {sample.name: sample.value for sample in await scrape(admin_url)}
            held = f", mean hold {values['adp_hold_seconds_sum'] / values['adp_hold_seconds_count']:.3f} s"
        print(f"heat {seed + 1}, {name}: {heats.heat_text(found)}{held}; {others}")
    return found


def print_predictions(fleet: FleetSpec, load: Load, results: dict[str, list[Figures]]) -> None:
    print("\n| | Simulated tokens/s | Measured | Error | Simulated hit rate | Simulated mean TTFT, s |")
    print("| --- " * 6 + "|")
    for name, policy in POLICIES.items():
        spec = PolicySpec.model_validate(policy)
        simulated = [predict(fleet, spec, load, SHAPE, seed) for seed in range(len(results[name]))]
        tokens, hit_rate, ttft_s, _ = map(fmean, zip(*simulated, strict=True))
        real = fmean(one.output_tokens_per_s for one in results[name])
        print(f"| {name} | {tokens:.0f} | {real:.0f} | {tokens / real - 1:+.0%} | {hit_rate:.3f} | {ttft_s:.2f} |")


def race(options: argparse.Namespace, folder: Path) -> None:
    load = Load(MODEL, USERS, WARM_UP_S, options.seconds, is_chat=False)
    results = {name: list[Figures]() for name in (*POLICIES, PEER, BALANCER)}
    print(f"Starting vLLM. The load average is {os.getloadavg()[0]:.2f}, on {len(CORES)} cores.")
    with SETUP.process(folder) as engine:
        pin_ranks()
        fleet = calibrate(engine.url, folder)
        for seed, name in heats.turns(list(results), options.heats):
            results[name].append(uvloop.run(heat(name, seed, engine.url, load, folder, options.peer_flags)))
    print(f"\nReal vLLM, {USERS} users, {options.heats} heats of {options.seconds:g} s, with 95% intervals:\n")
    print(heats.table(results, [PEER, BALANCER, "default, no waves"]))
    print_predictions(fleet, load, results)


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.figures.race", description=__doc__.partition("\n")[0])
    parser.add_argument("--heats", type=int, default=8, help="for each contender; default: %(default)s")
    parser.add_argument("--seconds", type=float, default=30, help=f"measured in a heat, after {WARM_UP_S:.0f} more")
    parser.add_argument("--peer-flags", default=PEER_FLAGS, help="for vllm-router; default: %(default)s")
    options = parser.parse_args()
    if not (1 <= options.heats <= 100 and 1 <= options.seconds <= 600):
        parser.error("use 1 to 100 heats, and 1 to 600 seconds")
    if len(CORES) < RANKS:
        parser.error("two cores are needed, one for each rank")
    if not (ENGINES / "models" / f"tiny-{SETUP.model}").exists():
        parser.error(f"vLLM and its models are not in {ENGINES}; run scripts/engines/install vllm, or set ADP_ENGINES")
    sys.stdout.reconfigure(line_buffering=True)
    try:
        tool(PEER)  # while there is a network
        isolate()
        with tempfile.TemporaryDirectory(prefix="adp-race-") as folder:
            race(options, Path(folder))
    except BenchError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
