"""Measures several fronts against one, and what a front's restart costs. docs/results.md has the figures.

    python -m scripts.figures.fronts [--shape sidecars|probes|direct] [--seeds N] [--seconds S]

Routers are processes of their own, on loopback. The ranks are emulated, in this process.

They are two replicas of four independent ranks. 80 chats of 5 streamed turns start within 20 s, and each turn goes to
a random front. The *spread* is the standard deviation of active requests over the ranks, averaged over time. A front
is replaced as in a rolling update.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
from contextlib import AsyncExitStack
from itertools import count
from pathlib import Path
from random import Random

import uvloop

from adp_router.sim.emulator import Emulator
from tests.support.processes import serving
from tests.support.routers import COMPLETIONS, Client, configuration
from tests.support.waiting import until

REPLICAS, RANKS, CACHE_BLOCKS = 2, 4, 2048
CHATS_A_SECOND, TURNS, SYSTEM_PROMPTS = 4, 5, 8
WARM_UP_S, SAMPLE_S = 5, 0.1
SETTINGS = {
    "health": {"interval": "2s", "load_interval": "2s"},
    "log": {"requests": False},
    "pool": {"model": "emulated", "probe_timeout": "250ms"},  # all processes may share a core
}
RUNS = {"1 front": (1, False), "4 fronts": (4, False), "4, one replaced": (4, True), "1, replaced": (1, True)}


class Run:
    def __init__(self, stack: AsyncExitStack, seed: int, seconds: float) -> None:
        self.prompt_tokens = self.cached_tokens = self.requests = 0
        self.loads: list[list[int]] = []
        self._stack = stack
        self._seed = seed
        self._seconds = seconds
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._numbers = count()
        self._engines: list[Emulator] = []
        self._endpoints: list[dict[str, object]] = []
        self._fronts: list[Client] = []

    async def deploy(self, shape: str, fronts: int) -> None:
        for _ in range(REPLICAS):
            self._endpoints.append(await self._start_replica(shape))
        self._fronts = [await self._start_router(*self._endpoints) for _ in range(fronts)]

    async def play(self, replaces_a_front: bool) -> None:
        random = Random(self._seed)
        systems = [_tokens(random, 512) for _ in range(SYSTEM_PROMPTS)]
        async with asyncio.TaskGroup() as group:
            for _ in range(round(CHATS_A_SECOND * self._seconds)):
                group.create_task(self._chat(random.choice(systems), Random(random.random())))
            group.create_task(self._sample_loads())
            if replaces_a_front:
                group.create_task(self._replace_a_front())

    async def _start_router(self, *endpoints: dict[str, object]) -> Client:
        folder = self._folder / str(next(self._numbers))
        return await self._stack.enter_async_context(serving(folder, configuration(*endpoints, **SETTINGS)))

    async def _start_replica(self, shape: str) -> dict[str, object]:
        engine = Emulator(ranks=RANKS, cache_blocks=CACHE_BLOCKS, events_port=0, replay_port=0)
        self._engines.append(await self._stack.enter_async_context(engine))
        cache = {"address": engine.events_address, "replay": engine.replay_address}
        mirrored = {"url": engine.url, "ranks": RANKS, "cache": cache}
        if shape == "direct":
            return mirrored
        sidecar = await self._start_router(mirrored)
        await until(lambda: all(engine.subscribers))
        target = {"url": sidecar.url, "engine": "adp-router"} if shape == "sidecars" else {"url": engine.url}
        return {**target, "cache": {"url": sidecar.admin_url}}

    async def _chat(self, system: list[int], random: Random) -> None:
        await asyncio.sleep(random.uniform(0, self._seconds))
        prompt = system + _tokens(random, random.randint(200, 3000))
        for _ in range(TURNS):
            front = self._fronts[int(random.random() * len(self._fronts))]
            await self._ask(front, prompt, random.randint(40, 200))
            prompt = prompt + _tokens(random, random.randint(50, 400))
            await asyncio.sleep(random.uniform(0.2, 1))

    async def _ask(self, front: Client, prompt: list[int], reply_tokens: int) -> None:
        body = {"model": "emulated", "prompt": prompt, "max_tokens": reply_tokens}
        reply = await front.post({**body, "stream": True, "stream_options": {"include_usage": True}}, COMPLETIONS)
        if reply.status != 200:
            raise RuntimeError(f"A request failed: {reply.body!r}")
        usage = json.loads(reply.body.split(b"data: ")[-2])["usage"]
        self.requests += 1
        self.prompt_tokens += usage["prompt_tokens"]
        self.cached_tokens += usage["prompt_tokens_details"]["cached_tokens"]

    async def _sample_loads(self) -> None:
        await asyncio.sleep(WARM_UP_S)
        for _ in range(round((self._seconds - WARM_UP_S) / SAMPLE_S)):
            self.loads.append([active for engine in self._engines for active in engine.active_requests])
            await asyncio.sleep(SAMPLE_S)

    async def _replace_a_front(self) -> None:
        """As in a rolling update: the new one starts, takes the old one's traffic, and the old one drains."""
        await asyncio.sleep(self._seconds / 3)
        old, self._fronts[0] = self._fronts[0], await self._start_router(*self._endpoints)
        await asyncio.sleep(1)
        old.process.terminate()


def _tokens(random: Random, length: int) -> list[int]:
    return random.choices(range(1, 250), k=length)


async def main(shape: str, seeds: int, seconds: float) -> None:
    print(f"{'':18}{'seed':>5}{'requests':>10}{'hit rate':>10}{'mean load':>11}{'spread':>8}")
    for seed in range(seeds):
        for name, (fronts, replaces_a_front) in RUNS.items():
            async with AsyncExitStack() as stack:
                run = Run(stack, seed, seconds)
                await run.deploy(shape, fronts)
                await run.play(replaces_a_front)
            hit_rate = run.cached_tokens / run.prompt_tokens
            mean, spread = (statistics.mean(map(of, run.loads)) for of in (statistics.mean, statistics.pstdev))
            print(f"{name:18}{seed:5}{run.requests:10}{hit_rate:10.1%}{mean:11.2f}{spread:8.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=("sidecars", "probes", "direct"), default="sidecars")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=20, help="for how long new chats arrive")
    options = parser.parse_args()
    if options.seconds <= WARM_UP_S + 1:
        parser.error(f"--seconds must be more than {WARM_UP_S + 1}")
    uvloop.run(main(options.shape, options.seeds, options.seconds))
