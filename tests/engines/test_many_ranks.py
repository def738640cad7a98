"""As many ranks with events as an endpoint may have."""

import resource
from contextlib import AsyncExitStack, asynccontextmanager

import numpy as np
import psutil
import pytest

from adp_router.cache.keys import Prompt, Scope
from adp_router.config.schema import MAX_RANKS
from adp_router.doctor.cache_observers import Subscription, await_matches, silent_replays
from adp_router.engines.addresses import EventSource
from adp_router.engines.zmq_replay import open_context
from tests.support.mirrors import outcomes, until_matches, until_ranks
from tests.support.processes import serving
from tests.support.publishers import Publisher, stored
from tests.support.routers import configuration, ids
from tests.support.stubs import Stub
from tests.support.waiting import PATIENCE_S, until

EARLY, LATE = ids(49), ids(49, start=2)

pytestmark = pytest.mark.skipif(
    0 < resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 12 * MAX_RANKS, reason="the limit on open files is too low"
)


@asynccontextmanager
async def replica(count):
    async with AsyncExitStack() as stack:
        context = stack.enter_context(open_context())
        yield [await stack.enter_async_context(Publisher(context=context)) for _ in range(count)]


def announcing(ranks):
    return {
        at: {"endpoint": rank.address.replace("127.0.0.1", "*"), "replay_endpoint": rank.replay_address}
        for at, rank in enumerate(ranks)
    }


@pytest.mark.slow
async def test_a_router_replays_and_follows_them_all(tmp_path):
    async with replica(MAX_RANKS) as ranks, Stub(routes={"/kv_event_sources": announcing(ranks)}) as engine:
        for rank in ranks:
            await rank.publish(stored(EARLY), lost=True)
        async with serving(tmp_path, configuration(engine.url, health={"interval": "1s"})) as router:
            await until_matches(router, EARLY, [48] * MAX_RANKS)
            await until_ranks(router, "connected", [True] * MAX_RANKS)
            for rank in ranks:  # a gap on every rank at once
                await rank.publish(stored(LATE), lost=True)
                await rank.publish()
            await until_matches(router, LATE, [48] * MAX_RANKS)
            assert await outcomes(router, "gap") == 0


async def test_doctor_subscribes_to_them_all():
    async with replica(MAX_RANKS) as ranks, AsyncExitStack() as stack:
        sources = [EventSource(rank.address, rank.replay_address, bind=False) for rank in ranks]
        assert await silent_replays(sources) == []
        subscription = Subscription("smol", sources, stack, eagle=False)
        for rank in ranks:
            await rank.subscribed()
            await rank.publish(stored(EARLY))
        prompt = Prompt.of(Scope("smol"), np.array(EARLY, np.uint32))
        assert await await_matches(subscription, prompt, MAX_RANKS - 1, PATIENCE_S) == [48] * MAX_RANKS


@pytest.mark.slow
async def test_ranks_beyond_the_limit_on_open_files_are_learned_until_it_is_raised(tmp_path):
    async with replica(64) as ranks, Stub() as engine, serving(tmp_path, configuration(engine.url)) as router:
        process = psutil.Process(router.process.pid)
        _, most = process.rlimit(psutil.RLIMIT_NOFILE)
        process.rlimit(psutil.RLIMIT_NOFILE, (process.num_fds() + 150, most))
        engine.routes["/kv_event_sources"] = announcing(ranks)
        await until(lambda: any("is learned" in line and "ulimit -n" in line for line in router.messages))
        assert (await router.complete(EARLY)).status == 200
        process.rlimit(psutil.RLIMIT_NOFILE, (most, most))
        await until_ranks(router, "connected", [True] * 64)
        assert not [line for line in router.messages if "task failed" in line]
