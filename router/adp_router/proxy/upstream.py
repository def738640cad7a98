"""Connections to one endpoint. There is no cap on their number, and idle ones retire before the engine drops them."""

import asyncio
import math
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from ssl import SSLContext
from typing import Protocol, cast
from urllib.parse import urlsplit

from adp_router.config.sections import TimeoutsConfig
from adp_router.config.values import HostPort
from adp_router.messages.placement import Address
from adp_router.telemetry.shortage import keep_files_in_reserve

_RECEIVE_BYTES = 48 * 1024  # bounds one read, all of which has to be held if the client has stopped reading
_MAX_PASSED = 32
_CHUNK_HEADS = {len(head := b"%x\r\n" % size) + size + 2: head for size in range(1, 1024)}
"""How a read of some length starts if it is one whole chunk."""


class Reader(Protocol):
    def feed(self, data: bytes) -> None: ...

    def feed_end(self, *, is_clean: bool) -> None: ...

    def take_passed(self) -> None: ...


class Connection(asyncio.Protocol):
    """Between two chunks of a steady stream, a read that is one small chunk goes to `pass_on` as it is.

    That is nearly every event. The reader sees what they hold later, some at a time, in `passed`.
    """

    __slots__ = ("idle_since_s", "pass_on", "passed", "reader", "transport")

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.reader: Reader | None = None
        self.pass_on: Callable[[bytes], None] | None = None
        self.passed: list[bytes] = []
        self.idle_since_s = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        with suppress(OSError):
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BYTES)

    def data_received(self, data: bytes) -> None:
        pass_on = self.pass_on
        if pass_on is not None and (head := _CHUNK_HEADS.get(len(data))) and data[: len(head)] == head:
            try:
                pass_on(data)
            except RuntimeError:  # the client has gone, which the reader is about to hear
                return
            passed = self.passed
            passed.append(data[len(head) : -2])
            if len(passed) == _MAX_PASSED and self.reader is not None:
                self.reader.take_passed()
        elif self.reader is not None:
            self.reader.feed(data)
        else:
            self.transport.abort()  # nothing was asked, so these bytes could only be taken for another's reply

    def connection_lost(self, exc: Exception | None) -> None:
        if self.reader is not None:
            self.reader.feed_end(is_clean=exc is None)


class Upstream:
    def __init__(
        self, address: Address, ssl: SSLContext | None, timeouts: TimeoutsConfig, clock: Callable[[], float]
    ) -> None:
        parts = urlsplit(address.url)
        self.path = parts.path.encode()
        self.host_line = b"host: %b\r\n" % parts.netloc.encode()
        self.used_s = clock()
        self._ssl = ssl if parts.scheme == "https" else None
        self._host, self._port = HostPort.of_url(address.url)
        self._timeouts = timeouts
        self._clock = clock
        self._idle: deque[Connection] = deque()
        self._is_closed = False

    def take(self) -> Connection | None:
        """The connection that was used last, if it is still good."""
        self.used_s = self._clock()
        oldest_s = self.used_s - self._timeouts.idle_connection
        while self._idle:
            connection = self._idle.pop()
            if connection.idle_since_s > oldest_s and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        return None

    async def connect(self) -> Connection:
        """Raises `OSError`, of which `TimeoutError` is one."""
        keep_files_in_reserve()
        async with asyncio.timeout(self._timeouts.connect):
            loop = asyncio.get_running_loop()
            _, connection = await loop.create_connection(Connection, self._host, self._port, ssl=self._ssl)
        return connection

    def give_back(self, connection: Connection) -> None:
        connection.idle_since_s = self.used_s = self._clock()
        self._idle.append(connection)
        if self._is_closed:
            self.close()

    def close(self) -> None:
        self._is_closed = True
        self.retire(math.inf)

    def retire(self, now_s: float) -> None:
        while self._idle and now_s - self._idle[0].idle_since_s >= self._timeouts.idle_connection:
            self._idle.popleft().transport.abort()
