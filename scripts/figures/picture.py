"""Takes docs/status.png: the status page of a router in front of emulated ranks, after a minute of made-up chats.

Run it from the checkout, in the development environment: python -m scripts.figures.picture
"""

import asyncio
import random
from contextlib import AsyncExitStack
from io import BytesIO
from pathlib import Path

import uvloop
from PIL import Image
from playwright.async_api import Page

from adp_router.sim.emulator import Emulator
from tests.support.browsers import chromium
from tests.support.routers import Client, running

_REPLICAS, _RANKS, _USERS = 3, 4, 40
_TRAFFIC_S = 60


async def chat(router: Client, rng: random.Random) -> None:
    """Conversations of a few turns, each on one of a few system prompts."""

    def words(source: random.Random, count: int) -> list[int]:
        return source.choices(range(1, 250), k=count)

    while True:
        prompt = words(random.Random(rng.randrange(6)), 600) if rng.random() < 0.7 else []
        for _ in range(rng.randint(2, 8)):
            await asyncio.sleep(rng.expovariate(1.2))
            prompt += words(rng, rng.randint(200, 900))
            usage = {"include_usage": True}
            await router.complete(prompt, max_tokens=rng.randint(40, 200), stream=True, stream_options=usage)


async def busy_page(stack: AsyncExitStack, traffic_s: float) -> Page:
    enter, endpoints = stack.enter_async_context, []
    for number in range(_REPLICAS):
        engine = await enter(Emulator(ranks=_RANKS, cache_blocks=4096, lockstep=True, events_port=0, replay_port=0))
        cache = {"address": engine.events_address, "replay": engine.replay_address}
        endpoints.append({"name": f"replica-{number}", "url": engine.url, "lockstep": True, "cache": cache})
    pool = {"model": "emulated", "tokenizer": "engine"}
    router = await enter(running(*endpoints, pool=pool, health={"load_interval": "1s"}))
    browser = await enter(chromium())
    for user in range(_USERS):
        stack.callback(asyncio.create_task(chat(router, random.Random(user))).cancel)
    await asyncio.sleep(traffic_s)
    page = await browser.new_page(viewport={"width": 1280, "height": 800}, color_scheme="dark")
    await page.goto(router.admin_url)
    await page.wait_for_selector("#decisions tbody")
    return page


async def main() -> None:
    async with AsyncExitStack() as stack:
        page = await busy_page(stack, _TRAFFIC_S)
        picture = Image.open(BytesIO(await page.screenshot(full_page=True))).convert("RGB")
    few_colours = picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=4, dither=Image.Dither.NONE)
    few_colours.save(Path(__file__).parents[2] / "docs/status.png", optimize=True)


if __name__ == "__main__":
    uvloop.run(main())
