"""Keeps a number of workers running on one listening socket, and replaces those that die or hang."""

import asyncio
import logging
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from adp_router.config.schema import Config
from adp_router.config.values import HostPort
from adp_router.proxy.worker import SetupError
from adp_router.scheduler.scheduler import Scheduler
from adp_router.telemetry.tasks import Tasks
from adp_router.workers.channel import Channel
from adp_router.workers.link import WorkerSession

_log = logging.getLogger(__name__)

_HUNG_AFTER_S = 30.0  # a worker reports every second
_RETRY_S = 1.0
_EXIT_WAIT_S = 3.0


class WorkerSupervisor:
    """As for an HTTP worker, `prepare` does all that can fail, and `apply` follows it. Hold `changing` around both."""

    def __init__(
        self,
        scheduler: Scheduler,
        listener: socket.socket,
        picker_address: HostPort | None,
        config: Config,
        peer_tokens: Sequence[str],
    ) -> None:
        self.changing = asyncio.Lock()
        self._scheduler = scheduler
        self._listener = listener
        self._picker_address = picker_address
        self._settings = self._prepared = config, peer_tokens
        self._channels: dict[int, Channel] = {}
        """Of the workers that serve."""
        self._tasks = Tasks()
        self._is_ending = False
        self._catalog_is_due = False
        scheduler.watchers.append(self._note_catalog)

    @property
    def is_serving(self) -> bool:
        return bool(self._channels)

    async def start(self) -> None:
        """Raises `SetupError`."""
        started = [asyncio.get_running_loop().create_future() for _ in range(self._settings[0].workers)]
        for slot, future in enumerate(started):
            self._tasks.start(self._keep(slot, future))
        for problem in await asyncio.gather(*started):
            if problem is not None:
                raise problem

    async def prepare(self, config: Config, peer_tokens: Sequence[str]) -> None:
        await self._call_all("prepare", config, peer_tokens)
        self._prepared = config, peer_tokens

    def apply(self) -> None:
        self._settings = self._prepared
        self._send_catalog()
        for channel in self._channels.values():
            channel.send("apply")

    async def drain(self) -> int:
        """Gives the number of requests that the deadline cuts off."""
        self._is_ending = True
        self._listener.close()
        try:
            return sum(await asyncio.wait_for(self._call_all("drain"), self._settings[0].timeouts.drain + _RETRY_S))
        except TimeoutError:
            _log.error("A worker does not answer, and is ended.")
            return 0

    async def close(self) -> None:
        self._is_ending = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._call_all("close"), _EXIT_WAIT_S)
        await self._tasks.close()

    async def _call_all(self, *message: Any) -> list[Any]:
        """A worker that dies meanwhile is passed over."""
        calls = [channel.call(*message) for channel in self._channels.values()]
        results = await asyncio.gather(*calls, return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException) and not isinstance(result, ConnectionError):
                raise result
        return [result for result in results if not isinstance(result, ConnectionError)]

    async def _keep(self, slot: int, started: asyncio.Future[SetupError | None]) -> None:
        while not self._is_ending:
            try:
                await self._run(slot, started)
            except Exception as error:  # noqa: BLE001 - whatever it was, the slot must not stay empty
                problem = error if isinstance(error, SetupError) else SetupError(f"A worker cannot start ({error!r}).")
                if not started.done():
                    started.set_result(problem)
                    return
                if not self._is_ending:
                    _log.error("Worker %d cannot be replaced yet: %s", slot, problem.message)
                await asyncio.sleep(_RETRY_S)
            else:
                _log.error("Worker %d has ended. Its requests are lost, and their leases released.", slot)

    async def _run(self, slot: int, started: asyncio.Future[SetupError | None]) -> None:
        """The life of one process."""
        session = WorkerSession(self._scheduler, slot)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            files = theirs.fileno(), self._listener.fileno()
            command = sys.executable, "-P", "-m", __package__, *map(str, files)
            process = await asyncio.create_subprocess_exec(*command, pass_fds=files)
            theirs.close()
            channel = await Channel(session.handlers).open(ours)
            try:
                await self._join(slot, channel)
                if not started.done():
                    started.set_result(None)
                await self._watch(channel)
            finally:
                self._channels.pop(slot, None)
                channel.close()
                with suppress(ProcessLookupError):
                    process.kill()
                await process.wait()
                session.release_all()

    async def _join(self, slot: int, channel: Channel) -> None:
        settings = None
        while True:  # no lock is held while the process starts, so the configuration may change under it
            async with self.changing:
                if settings is self._settings:
                    break
                settings = self._settings
            await channel.call("prepare", *settings)
        if self._is_ending:
            raise ConnectionError
        channel.send("take_catalog", self._scheduler.catalog)
        channel.send("apply")
        self._channels[slot] = channel
        await channel.call("serve", self._picker_address)

    async def _watch(self, channel: Channel) -> None:
        while channel.has_heard and not channel.closed.is_set():
            channel.has_heard = False
            with suppress(TimeoutError):
                await asyncio.wait_for(channel.closed.wait(), _HUNG_AFTER_S)

    def _note_catalog(self) -> None:
        if not self._catalog_is_due:
            self._catalog_is_due = True
            asyncio.get_running_loop().call_soon(self._send_catalog)

    def _send_catalog(self) -> None:
        self._catalog_is_due = False
        for channel in self._channels.values():
            channel.send("take_catalog", self._scheduler.catalog)
