"""How soon a live router learns lockstep from traffic, on emulated ranks that tell nothing of it.

python -m scripts.figures.lockstep

Three users for each rank send 200 new prompts of 100 to 4,000 tokens, and wait for each reply. There are three seeds.
"""

import asyncio
from itertools import product
from random import Random

import uvloop

from adp_router.sim.emulator import Emulator
from tests.support.routers import Client, running

REQUESTS = 200
USERS_A_RANK = 3
SEEDS = 3


async def trial(ranks: int, *, lockstep: bool, streams: bool, seed: int) -> str:
    rng, sent, changes = Random(seed), 0, [(0, "none")]

    async def use(router: Client) -> None:
        nonlocal sent
        while sent < REQUESTS:
            sent += 1
            prompt = rng.choices(range(1, 250), k=rng.choice([100, 500, 2000, 4000]))
            await router.complete(prompt, max_tokens=rng.randint(10, 80), stream=streams)
            rank = (await router.ranks())["a/0"]
            found = str(rank["lockstep"]).lower() if rank["lockstep_source"] == "traffic" else "none"
            if found != changes[-1][1]:
                changes.append((sent, found))

    async with Emulator(ranks=ranks, lockstep=lockstep) as engine, running(engine.url) as router:
        await asyncio.gather(*(use(router) for _ in range(USERS_A_RANK * ranks)))
    return ", ".join(f"{found} at request {number}" for number, found in changes[1:]) or "nothing"


async def main() -> None:
    for ranks, lockstep, streams in product((2, 8), (True, False), (True, False)):
        for seed in range(SEEDS):
            found = await trial(ranks, lockstep=lockstep, streams=streams, seed=seed)
            print(f"{ranks=} {lockstep=} {streams=} {seed=}: {found}", flush=True)


if __name__ == "__main__":
    uvloop.run(main())
