"""Fronts share nothing, and still agree on where prompts are and on which ranks are busy."""

import asyncio
import math
from collections import Counter
from contextlib import AsyncExitStack

import pytest

from adp_router.sim.emulator import Emulator
from tests.support.processes import serving
from tests.support.routers import configuration, ids, running, through
from tests.support.stubs import Stub
from tests.support.waiting import until

RANKS, BUSY, REQUESTS = 8, 6, 64


async def loads_after_a_burst(fronts, *, behind_a_sidecar):
    """The engine's metrics never get past the moment when rank 0 was idle and the others were busy."""
    before = [0] + [BUSY] * (RANKS - 1)
    metrics = "".join(f'vllm:num_requests_running{{engine="{rank}"}} {load}\n' for rank, load in enumerate(before))
    async with Stub(routes={"/metrics": metrics}) as engine, AsyncExitStack() as stack:
        endpoint = {"url": engine.url, "ranks": RANKS}
        settings = {"health": {"load_interval": "1h"}}
        if behind_a_sidecar:
            endpoint = through(await stack.enter_async_context(running(endpoint, **settings)))
        routers = [await stack.enter_async_context(running(endpoint, **settings)) for _ in range(fronts)]
        engine.gate.clear()
        requests = []
        for at in range(REQUESTS):
            requests.append(asyncio.create_task(routers[at % fronts].complete(ids(32, at))))
            await until(lambda: engine.active == len(requests))
        engine.gate.set()
        assert {reply.status for reply in await asyncio.gather(*requests)} == {200}
    placed = Counter(int(seen.pin) for seen in engine.seen)
    return [load + placed[rank] for rank, load in enumerate(before)]


async def test_four_fronts_do_not_herd_on_the_rank_that_stale_metrics_call_idle():
    one, four = [await loads_after_a_burst(fronts, behind_a_sidecar=True) for fronts in (1, 4)]
    assert max(four) - min(four) <= max(one) - min(one) + 1 <= 3


async def test_with_metrics_alone_each_front_fills_a_gap_once_and_no_more():
    loads = await loads_after_a_burst(4, behind_a_sidecar=False)
    assert max(loads) - min(loads) <= (4 - 1) * BUSY + 4


@pytest.mark.slow
async def test_a_second_front_process_finds_what_the_first_one_warmed(tmp_path):
    prompts = [ids(513, start) for start in range(10)]
    async with Emulator(ranks=4, speed=math.inf, events_port=0, replay_port=0) as engine:
        cache = {"address": engine.events_address, "replay": engine.replay_address}
        async with serving(tmp_path / "sidecar", configuration({"url": engine.url, "cache": cache})) as sidecar:
            await until(lambda: all(engine.subscribers))
            async with serving(tmp_path / "first", configuration(through(sidecar))) as first:
                cold = await asyncio.gather(*(first.complete(prompt, max_tokens=100) for prompt in prompts))
            async with serving(tmp_path / "second", configuration(through(sidecar))) as second:
                warm = [await second.complete(prompt) for prompt in reversed(prompts)][::-1]
    assert len({reply.rank for reply in cold}) > 1
    assert [(reply.rank, reply.matched, reply.cached) for reply in warm] == [(reply.rank, 512, 512) for reply in cold]
