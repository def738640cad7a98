import pytest

from tests.support.servers import Server


@pytest.fixture
async def servers():
    """Two of the model `one`, and a third of `two`."""
    async with Server("a") as a, Server("b") as b, Server("c", "two") as c:
        yield a, b, c
