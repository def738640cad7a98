import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.stubs import Stub


@pytest.fixture(autouse=True)
async def _threads_for_streams():
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(32))


@pytest.fixture
async def engine():
    async with Stub(routes={"/version": {"version": "0.32.0"}, "/v1/models": {"data": [{"id": "emulated"}]}}) as engine:
        yield engine


@pytest.fixture
async def other():
    async with Stub() as other:
        yield other
