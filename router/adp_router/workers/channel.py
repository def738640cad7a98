"""Messages between the scheduler and one worker, in order, with all those of one turn of the loop in one write.

Both ends are our own processes, on a socket pair that has no address. That is what makes pickle safe here.
"""

import asyncio
import logging
import pickle
import socket
import struct
from collections.abc import Callable, Mapping
from typing import Any, Self, cast

from adp_router.engines.client import CallError
from adp_router.messages.errors import RefusedError
from adp_router.proxy.worker import SetupError

_log = logging.getLogger(__name__)

_LENGTH = struct.Struct("<Q")
_MAX_UNSENT_BYTES = 512 * 2**20


class Channel(asyncio.Protocol):
    """`handlers` take the other end's messages by name. Those that it calls are coroutine functions."""

    def __init__(self, handlers: Mapping[str, Callable[..., Any]]) -> None:
        self.closed = asyncio.Event()
        self.has_heard = False
        self._loop = asyncio.get_running_loop()
        self._handlers = dict(handlers)
        self._handlers.update(call=self._begin, reply=self._take_reply, cancel=self._cancel)
        self._unsent: list[tuple[Any, ...]] = []
        self._unread = bytearray()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._last_call = 0
        self._serving: dict[int, asyncio.Task[None]] = {}

    async def open(self, end: socket.socket) -> Self:
        await self._loop.connect_accepted_socket(lambda: self, end)
        return self

    def close(self) -> None:
        """After what has been sent."""
        self._flush()
        self._transport.close()

    def send(self, *message: Any) -> None:
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(message)

    async def call(self, *message: Any) -> Any:
        """Raises what the handler raised, or `ConnectionError`. If this is cancelled, so is the handler."""
        if self.closed.is_set():
            raise ConnectionError
        self._last_call = number = self._last_call + 1
        self._calls[number] = future = self._loop.create_future()
        self.send("call", number, *message)
        try:
            return await future
        finally:
            if self._calls.pop(number, None) is not None:
                self.send("cancel", number)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_MAX_UNSENT_BYTES)

    def pause_writing(self) -> None:
        self._transport.abort()  # the other end has long stopped reading

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        for number in list(self._serving):
            self._cancel(number)
        for number in list(self._calls):
            self._take_reply(number, None, ConnectionError())

    def data_received(self, data: bytes) -> None:
        unread, self.has_heard = self._unread, True
        unread += data
        while len(unread) >= _LENGTH.size and len(unread) >= (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]):
            batch = pickle.loads(unread[_LENGTH.size : end])
            del unread[:end]
            for name, *arguments in batch:
                self._handlers[name](*arguments)

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and not self._transport.is_closing():
            try:
                data = pickle.dumps(unsent, pickle.HIGHEST_PROTOCOL)
            except BaseException:
                self._transport.abort()  # a lost message would leak its lease; a replaced worker leaks none
                raise
            self._transport.writelines((_LENGTH.pack(len(data)), data))

    def _begin(self, number: int, name: str, *arguments: Any) -> None:
        self._serving[number] = self._loop.create_task(self._serve(number, name, arguments))

    async def _serve(self, number: int, name: str, arguments: tuple[Any, ...]) -> None:
        try:
            self.send("reply", number, await self._handlers[name](*arguments), None)
        except (RefusedError, CallError, SetupError) as error:
            self.send("reply", number, None, error)
        except Exception:  # noqa: BLE001 - the caller must not wait for ever
            _log.exception("A call of %s failed in the router.", name)
            self.send("reply", number, None, RuntimeError(f"{name} failed in another process"))
        finally:
            self._serving.pop(number, None)

    def _take_reply(self, number: int, value: Any, error: Exception | None) -> None:
        future = self._calls.pop(number, None)
        if future is None or future.done():
            return
        if error is None:
            future.set_result(value)
        else:
            future.set_exception(error)

    def _cancel(self, number: int) -> None:
        if (task := self._serving.pop(number, None)) is not None:
            task.cancel()
