"""LMCache's own clients against our listener. scripts/lmcache/install installs them."""

import asyncio
import json
import os
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from adp_router.cache.keys import Scope
from tests.lmcache.serving import coordinator
from tests.support.waiting import until

pytestmark = pytest.mark.lmcache

HOME = Path(os.environ.get("ADP_LMCACHE", "~/.cache/adp-lmcache")).expanduser()
CLIENTS = Path(__file__).with_name("clients.py")
SCRIPTS = Path(__file__).parents[2] / "scripts" / "lmcache"
FIRST, SECOND = list(range(256)), list(range(1000, 1256))
SWAPPED = [7, 7, 7, *SECOND, 7, *FIRST, 7]
NAMES = ["a1" * 32, "b2" * 32]
BOTH = [[NAMES[1], 256, 3], [NAMES[0], 0, 260]]


@asynccontextmanager
async def stock_clients(release):
    async with coordinator(256) as served:
        process = await asyncio.create_subprocess_exec(
            *(HOME / release / "bin" / "python", CLIENTS, served.url),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env={"PYTHONPATH": str(SCRIPTS)},
        )

        async def do(*action):
            process.stdin.write(json.dumps(action).encode() + b"\n")
            line = await asyncio.wait_for(process.stdout.readline(), 60)
            assert line, "the client has failed; see its standard error"
            return json.loads(line)

        try:
            yield served, do
        finally:
            if process.returncode is None:
                process.kill()
            await process.communicate()


async def test_the_older_client_publishes_matches_and_evicts():
    async with stock_clients("older") as (served, do):
        stored = {"model_scope": "m", "tokens": FIRST + SECOND, "object_keys": NAMES, "old_st_base": 0}
        await do("enqueue_register", [stored])
        await until(lambda: len(served.directory) == 2)
        assert (await do("match", "m", SWAPPED), await do("match", "other", SWAPPED)) == (BOTH, [])
        await do("enqueue_evict", NAMES[:1])
        await until(lambda: len(served.directory) == 1)
        assert await do("match", "m", SWAPPED) == BOTH[:1]


async def test_the_newer_server_reports_its_chunks_and_finds_them():
    async with stock_clients("newer") as (served, do):
        assert (await do("bind", 256), await do("bind", 128)) == (256, "status 409")
        await do("start_server", 1)
        await do("announce", "MP_TOKENS", NAMES, [FIRST, SECOND])
        for kind in ("L1_WRITE_FINISHED", "L1_KEYS_ACCESSED"):
            assert await do("announce", kind, NAMES) == 0
        assert await do("look_up", "m", "red", 2, SWAPPED) == BOTH
        assert await do("look_up", "m", "blue", 2, SWAPPED) == await do("look_up", "m", "red", 1, SWAPPED) == []
        assert served.covered(Scope("m", None, "red"), SWAPPED) == [512, 512, 0]

        await do("announce", "L2_KEYS_STORED", NAMES[1:])
        await do("announce", "L1_KEYS_EVICTED", NAMES[1:])
        assert await do("look_up", "m", "red", 2, SWAPPED) == BOTH
        await do("start_server", 2)
        assert await do("announce", "L2_KEYS_ACCESSED", NAMES[1:]) == 0
        assert await do("look_up", "m", "red", 2, SWAPPED) == BOTH[:1]
        await do("announce", "L2_KEYS_DELETED", NAMES[1:])
        assert len(served.directory) == 0


@pytest.mark.parametrize("release", ["older", "newer"])
async def test_a_server_registers_again_when_it_has_been_forgotten(release):
    async with stock_clients(release) as (_, do):
        calls = await do("stay_registered", release)
    assert calls[:5] == [["POST", 200], ["PUT", 200], ["PUT", 404], ["POST", 200], ["PUT", 200]]
    assert calls[-1] == ["DELETE", 204]
