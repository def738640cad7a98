"""What tests of discovery have in common."""

import os
from contextlib import AsyncExitStack, asynccontextmanager

from tests.support.stubs import Stub
from tests.support.waiting import until

A, B, C = "127.0.0.1", "127.0.0.2", "127.0.0.3"


def leave_any_cluster(monkeypatch):
    for name in [name for name in os.environ if name.startswith("KUBE")]:
        monkeypatch.delenv(name)


@asynccontextmanager
async def engines_on_one_port(**options):
    """Stubs at A, B and C, as pods have one port and an address each."""
    async with AsyncExitStack() as stack:
        stubs = []
        for address in (A, B, C):
            stub = Stub(address=address, port=stubs[0].port if stubs else 0, **options)
            stubs.append(await stack.enter_async_context(stub))
        yield stubs


def template(engines, discover, **keys):
    return {"name": "e", "url": f"http://pod:{engines[0].port}", "engine": "openai", "discover": discover, **keys}


async def settles_on(client, *names):
    """Wait until just these endpoints of the template are there, and healthy."""

    async def has_them():
        ranks = await client.ranks()
        found = {rank.removeprefix("e.").rpartition("/")[0] for rank in ranks}
        return found == set(names) and all(rank["healthy"] for rank in ranks.values())

    await until(has_them)
