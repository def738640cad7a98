"""One worker. It does as its owner says, and ends when the channel closes, so it ignores signals."""

import gc
import signal
import socket
import sys
import time
from collections.abc import Sequence

import uvloop

from adp_router.config.schema import Config
from adp_router.owner.catalog import Catalog
from adp_router.proxy.frontend import Frontend
from adp_router.workers.channel import Channel
from adp_router.workers.link import RemoteOwner
from adp_router.workers.process import serving_process


class _Worker:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._owner = RemoteOwner()
        self._frontend: Frontend | None = None

    async def run(self, end: socket.socket) -> None:
        handlers = (self.prepare, self.apply, self.take_catalog, self.serve, self.drain, self.close)
        self._owner.channel = channel = Channel({handler.__name__: handler for handler in handlers})
        await channel.open(end)
        await channel.closed.wait()
        await self.close()

    async def prepare(self, config: Config, peer_tokens: Sequence[str]) -> None:
        self._frontend = self._frontend or Frontend(config, self._owner, time.monotonic)
        self._prepared = await self._frontend.prepare(config, peer_tokens)

    def apply(self) -> None:
        assert self._frontend is not None
        self._frontend.apply(self._prepared)

    def take_catalog(self, catalog: Catalog) -> None:
        self._owner.catalog = catalog

    async def serve(self) -> None:
        assert self._frontend is not None
        gc.freeze()
        await self._frontend.serve(self._listener)

    async def drain(self) -> int:
        assert self._frontend is not None
        return await self._frontend.drain()

    async def close(self) -> None:
        frontend, self._frontend = self._frontend, None
        if frontend is not None:
            await frontend.close()


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    channel_end, public = (socket.socket(fileno=int(argument)) for argument in sys.argv[1:])
    with serving_process("error"):  # the owner gives the warnings, once
        uvloop.run(_Worker(public).run(channel_end))
