import math
from contextlib import AsyncExitStack

import aiohttp
import pytest

from adp_router.sim.emulator import Emulator


@pytest.fixture
async def emulated():
    """Starts an emulator, by default one that never waits, and gives it with a client for it."""
    async with AsyncExitStack() as stack:

        async def start(**options):
            emulator = await stack.enter_async_context(Emulator(**{"speed": math.inf, **options}))
            return emulator, await stack.enter_async_context(aiohttp.ClientSession(emulator.url))

        yield start
