"""Discovery in a router with several workers."""

import pytest

from tests.support.apiserver import pod
from tests.support.discovering import A, B, settles_on, template
from tests.support.processes import serving
from tests.support.routers import configuration, ids
from tests.support.waiting import until


@pytest.mark.slow
async def test_workers_relay_to_what_the_scheduler_finds(api, engines, tmp_path):
    api.put(pod("a", A))
    async with serving(tmp_path, configuration(template(engines, api.discover()), workers=2)) as client:
        await until(lambda: api.watches)
        api.put(pod("b", B))
        api.delete("a")
        await settles_on(client, "b")
        assert (await client.complete(ids(64))).rank == "e.b/0"
        client.process.terminate()
        assert await client.process.wait() == 0
