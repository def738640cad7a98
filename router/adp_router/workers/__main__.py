"""One worker. It does as its scheduler says, and ends when the channel closes, so it ignores signals."""

import gc
import signal
import socket
import sys
import time
from collections.abc import Sequence

import uvloop

from adp_router.config.schema import Config
from adp_router.config.values import HostPort
from adp_router.messages.catalog import Catalog
from adp_router.proxy.worker import HttpWorker
from adp_router.workers.channel import Channel
from adp_router.workers.link import RemoteScheduler
from adp_router.workers.process import serving_process


class _Worker:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._scheduler = RemoteScheduler()
        self._http_worker: HttpWorker | None = None

    async def run(self, end: socket.socket) -> None:
        handlers = (self.prepare, self.apply, self.take_catalog, self.serve, self.drain, self.close)
        self._scheduler.channel = channel = Channel({handler.__name__: handler for handler in handlers})
        await channel.open(end)
        await channel.closed.wait()
        await self.close()

    async def prepare(self, config: Config, peer_tokens: Sequence[str]) -> None:
        self._http_worker = self._http_worker or HttpWorker(config, self._scheduler, time.monotonic)
        self._prepared = await self._http_worker.prepare(config, peer_tokens)

    def apply(self) -> None:
        assert self._http_worker is not None
        self._http_worker.apply(self._prepared)

    def take_catalog(self, catalog: Catalog) -> None:
        self._scheduler.catalog = catalog

    async def serve(self, picker_address: HostPort | None) -> None:
        assert self._http_worker is not None
        gc.freeze()
        await self._http_worker.serve(self._listener, picker_address)

    async def drain(self) -> int:
        assert self._http_worker is not None
        return await self._http_worker.drain()

    async def close(self) -> None:
        http_worker, self._http_worker = self._http_worker, None
        if http_worker is not None:
            await http_worker.close()


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    channel_end, public = (socket.socket(fileno=int(argument)) for argument in sys.argv[1:])
    with serving_process("error"):  # the scheduler gives the warnings, once
        uvloop.run(_Worker(public).run(channel_end))
