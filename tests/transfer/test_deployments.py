"""Split pools behind sidecars, under several workers, and beside release 0.1.0."""

import asyncio

import psutil
import pytest

from tests.support.processes import serving
from tests.support.routers import configuration, running, through
from tests.support.split_engines import CACHED
from tests.support.split_pools import (
    answered,
    asking,
    await_active,
    each_protocol,
    last_line,
    once,
    ranks_of,
    servers,
    split,
)
from tests.support.stubs import never
from tests.support.topologies import answering
from tests.support.waiting import until

MODEL = {"model": "emulated"}
FORGED = {"kv_transfer_params": {"do_remote_prefill": True, "remote_request_id": "forged"}, "bootstrap_room": "forged"}


async def assert_pairs(router, sides):
    """Also after a failed transfer, and whatever the client says of transfers."""
    assert (await answered(router, **FORGED)).cached == CACHED
    await answered(router, stream=True)
    once(sides.decode, answering(500))
    await answered(router)
    assert sum(decode.fetched for decode in sides.decodes) == 3
    assert not [seen for server in sides.servers for seen in server.seen if b"forged" in seen.body]


@each_protocol
@pytest.mark.parametrize("sidecars", ["told", "declared", "shared"])
async def test_the_front_pairs_ranks_behind_sidecars(protocol, sidecars):
    async with split(protocol, ranks=1 if protocol == "trtllm" else 3, sidecars=sidecars) as (router, sides):
        await assert_pairs(router, sides)
        assert (await last_line(router, 3))["prefill_rank"].startswith("p0/")
        assert not [name for server in sides.servers for seen in server.seen for name in seen.headers if "adp" in name]


@each_protocol
async def test_a_front_with_no_word_of_roles_learns_them_and_the_protocol(protocol):
    async with (
        servers(protocol) as sides,
        running(*sides.endpoints(), pool=sides.pool()) as sidecar,
        running(through(sidecar), pool=MODEL) as front,
    ):
        assert [rank["role"] for rank in (await front.ranks()).values()] == ["prefill", "decode"]
        assert front.router.scheduler.catalog.pools["emulated"].protocol == protocol


@each_protocol
async def test_a_sidecar_charges_each_leg_only_while_it_runs(protocol):
    async with split(protocol, sidecars="shared") as (router, sides):
        sides.decode.decoding.clear()
        reply = asking(router, stream=True)
        await until(lambda: sides.decode.fetched)
        for one in (router, *router.sidecars):
            await await_active(one, 0, 1)
        sides.decode.decoding.set()
        assert ranks_of(await reply) == ("p0/0", "p0/1")


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["nixl", "sglang"])
async def test_todays_front_pairs_ranks_behind_sidecars_of_the_first_release(protocol, released, tmp_path):
    async with servers(protocol, ranks=2) as sides:
        first, second = (configuration(one, pool=MODEL) for one in sides.endpoints(with_roles=False))
        async with (
            serving(tmp_path / "p", first, env=released) as prefill,
            serving(tmp_path / "d", second, env=released) as decode,
        ):
            endpoints = through(prefill) | sides.role_of(sides.prefill), through(decode) | sides.role_of(sides.decode)
            async with running(*endpoints, pool=sides.pool()) as front:
                await assert_pairs(front, sides)
                await until(front.is_idle)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["nixl", "sglang"])
async def test_todays_sidecar_pairs_its_own_ranks_under_a_front_of_the_first_release(protocol, released, tmp_path):
    async with servers(protocol, ranks=2) as sides, running(*sides.endpoints(), pool=sides.pool()) as sidecar:
        data = configuration(through(sidecar), pool=MODEL | {"policy": "round-robin"})
        async with serving(tmp_path, data, env=released) as front:
            await assert_pairs(front, sides)
            assert len({(await answered(front)).rank for _ in range(4)}) == 4
            assert (sides.decode.fetched, sides.decode.computed) == (7, 0)
            await until(sidecar.is_idle)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["nixl", "sglang"])
async def test_workers_run_pairs_and_a_dead_one_leaves_no_lease(protocol, tmp_path):
    async with servers(protocol) as sides:
        async with serving(tmp_path, configuration(*sides.endpoints(), pool=sides.pool(), workers=2)) as router:
            await assert_pairs(router, sides)
            sides.decode.decoding.clear()
            decoding = asking(router, stream=True)
            await until(lambda: sides.decode.fetched == 4)
            once(sides.prefill, never)
            prefilling = asking(router)
            await until(lambda: sides.prefill.active)
            await await_active(router, 1, 2 if protocol == "sglang" else 1)

            for worker in psutil.Process(router.process.pid).children():
                worker.kill()
            lost = await asyncio.gather(decoding, prefilling, return_exceptions=True)
            assert all(isinstance(reply, Exception) for reply in lost)
            await until(sides.is_quiet)
            await until(router.is_idle)
            sides.decode.decoding.set()
            await answered(router, headers={"connection": "close"})
