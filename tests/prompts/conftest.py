import pytest

from adp_router.prompts.threads import Threads


@pytest.fixture(scope="session")
def threads():
    pool = Threads(60.0)
    yield pool
    pool.close()
