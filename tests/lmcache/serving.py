from contextlib import asynccontextmanager
from types import SimpleNamespace

import numpy as np
from aiohttp.test_utils import RawTestServer

from adp_router.lmcache.listener import LmcacheListener
from adp_router.reuse.chunks import ChunkDirectory
from tests.support.arrays import u32

RANKS = ("a/0", "a/1", "b/0")


@asynccontextmanager
async def coordinator(chunk_tokens):
    """The listener on loopback. An instance serves the ranks of the endpoint with its name."""
    served = SimpleNamespace(directory=ChunkDirectory(2**22, chunk_tokens), now_s=0.0)
    served.listener = LmcacheListener(
        served.directory, lambda name: [rank for rank in RANKS if rank.startswith(f"{name}/")], lambda: served.now_s
    )
    served.covered = lambda scope, tokens: served.directory.covered_tokens(
        served.directory.search(scope, u32(tokens)), RANKS, np.zeros(len(RANKS), np.int64)
    ).tolist()
    async with RawTestServer(served.listener.handle, host="127.0.0.1") as server:
        served.url = f"http://127.0.0.1:{server.port}"
        yield served
