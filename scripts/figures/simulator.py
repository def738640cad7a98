"""Sends one workload through a live router and through the simulator, and compares what they measure.

It exits with 1 if the hit rates differ by more than 2 points (3 on vLLM), or on emulated ranks the TTFTs by 15%.

One live run is set against the mean of five simulated ones. For `--vllm`, start a fresh engine with a small cache:

    PORT=19200 scripts/engines/vllm --num-gpu-blocks-override 32 --max-model-len 992
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

import aiohttp
import numpy as np
import orjson

from adp_router.sim.demo.deployment import command, wait_until_ready
from adp_router.sim.model import FleetSpec
from adp_router.sim.simulator.inputs import load_policy
from adp_router.sim.simulator.outcomes import Slo
from adp_router.sim.simulator.run import Simulation
from adp_router.sim.simulator.traffic import Arrival, retime
from adp_router.sim.simulator.workloads import generate

SEEDS = range(5)
VLLM_SHRINK = 32
VLLM = {
    "ranks": 2,
    "block_size": 32,
    "cache_blocks": 31,  # vLLM keeps one of its 32 for itself
    "pin_running": True,
    "costs": {"step": "100ms", "prefill_token": "7ms"},
}


def with_unknown_replies(arrivals: list[Arrival], block_size: int) -> list[Arrival]:
    """A live reply is not the one that the generator made up, so its blocks take room and are never hit."""
    rng = np.random.default_rng(0)
    for arrival in arrivals:
        reply = arrival.keys[arrival.prompt_tokens // block_size :]
        reply[:] = rng.integers(2**63, size=len(reply))
    return arrivals


def body(arrival: Arrival, block_size: int, model: str) -> bytes:
    """Token ids whose blocks are equal where the keys are."""
    rng = np.random.default_rng(round(arrival.time_s * 1e6))
    tokens = rng.integers(100, 228, arrival.prompt_tokens)
    keys = arrival.keys[: arrival.prompt_tokens // block_size]
    tokens[: len(keys) * block_size] = 100 + np.tile(keys.view(np.uint8).reshape(-1, 8) // 2, block_size // 8).ravel()
    options = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    return orjson.dumps({"model": model, "prompt": tokens.tolist(), "max_tokens": arrival.output_tokens, **options})


async def send(client: aiohttp.ClientSession, data: bytes, due_s: float) -> tuple[float, float, int]:
    await asyncio.sleep(due_s - time.monotonic())
    start_s = time.monotonic()
    async with client.post("/v1/completions", data=data, headers={"content-type": "application/json"}) as response:
        response.raise_for_status()
        text = await response.content.readany()
        ttft_s = time.monotonic() - start_s
        text += await response.content.read()
    usage = json.loads(text.split(b"data: ")[-2])["usage"]
    return ttft_s, time.monotonic() - start_s, (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)


async def live(arrivals: list[Arrival], fleet: FleetSpec, policy: str, vllm_url: str | None) -> dict[str, float]:
    model = "smol" if vllm_url else "emulated"
    bodies = [body(arrival, fleet.block_size, model) for arrival in arrivals]
    endpoint: dict[str, Any] = {"url": vllm_url, "ranks": fleet.ranks, "lockstep": fleet.lockstep}
    async with AsyncExitStack() as stack:
        if vllm_url:
            endpoint["cache"] = {"address": f"tcp://127.0.0.1:{int(vllm_url.rpartition(':')[2]) + 10}", "bind": True}
        else:
            options = ["--listen=127.0.0.1:0", f"--ranks={fleet.ranks}", f"--cache-blocks={fleet.cache_blocks}"]
            (url,) = await stack.enter_async_context(command("emulate", *options, *["--lockstep"] * fleet.lockstep))
            endpoint |= {"url": url, "cache": {"source": "probe"}}
        pool = {"model": model, "policy": policy, "probe_timeout": "100ms", "endpoints": [endpoint]}
        config = {"listen": "127.0.0.1:0", "admin": {"listen": "127.0.0.1:0"}, "log": {"requests": False}}
        path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "router.yaml"
        await asyncio.to_thread(path.write_text, json.dumps({**config, "pools": [pool]}))
        url, admin_url = await stack.enter_async_context(command("serve", "-c", str(path)))
        await wait_until_ready(admin_url)
        client = await stack.enter_async_context(aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)))
        start_s = time.monotonic() + 1
        calls = (send(client, data, start_s + arrival.time_s) for data, arrival in zip(bodies, arrivals, strict=True))
        ttft_s, latency_s, cached = zip(*await asyncio.gather(*calls), strict=True)
    hit_rate = sum(cached) / sum(arrival.prompt_tokens for arrival in arrivals)
    return {"hit_rate": hit_rate, "ttft_mean_s": fmean(ttft_s), "latency_mean_s": fmean(latency_s)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lockstep", action="store_true", help="of the emulated ranks")
    parser.add_argument("--vllm", metavar="URL", help="a fresh vLLM, started as said above")
    parser.add_argument("--policy", default="default")
    options = parser.parse_args()
    if options.vllm:
        fleet = FleetSpec.model_validate(VLLM)
        arrivals = [
            Arrival(arrival.time_s, arrival.prompt_tokens // VLLM_SHRINK, 1, arrival.keys)
            for arrival in retime(generate("tenants", 100, fleet.block_size * VLLM_SHRINK, 0), 0.2, 0, 0)
        ]
    else:
        fleet = FleetSpec(block_size=16, cache_blocks=8192, lockstep=options.lockstep)
        arrivals = retime(generate("chat", 500, fleet.block_size, 0), 2, 0, 0)
    arrivals = with_unknown_replies(arrivals, fleet.block_size)
    measured = asyncio.run(live(arrivals, fleet, options.policy, options.vllm))
    runs = [Simulation(fleet, load_policy(options.policy), arrivals, seed).run().figures(Slo()) for seed in SEEDS]
    simulated = {figure: fmean(run[figure] for run in runs) for figure in (*measured, "held_mean_s")}
    for name, figures in (("live", measured), ("simulated", simulated)):
        print(f"{name:10}", *(f"{figure} {value:.3f} " for figure, value in figures.items()))
    hit_gap = abs(measured["hit_rate"] - simulated["hit_rate"])
    ttft_gap = abs(simulated["ttft_mean_s"] / measured["ttft_mean_s"] - 1)
    return int(hit_gap > 0.03 if options.vllm else hit_gap > 0.02 or ttft_gap > 0.15)


if __name__ == "__main__":
    sys.exit(main())
