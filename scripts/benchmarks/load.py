"""The clients. They are as light as can be, because they share a core with the stubs."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import cast

import httptools

from .calls import BenchError, Call
from .ports import HOST
from .stubs import Stubs
from .traffic import Request

_TIMEOUT_S = 60.0
_HEAD = b"POST %b HTTP/1.1\r\nhost: %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"


class Client(asyncio.Protocol):
    """One connection, kept alive."""

    def __init__(self, stubs: Stubs) -> None:
        self._stubs = stubs
        self._parser = httptools.HttpResponseParser(self)
        self._ended: asyncio.Future[float | None] = asyncio.Future()

    @classmethod
    async def connect(cls, stubs: Stubs, port: int) -> "Client":
        try:
            return (await asyncio.get_running_loop().create_connection(lambda: cls(stubs), HOST, port))[1]
        except OSError as error:
            raise BenchError(f"cannot connect: {error}") from None

    async def send(self, call: Call) -> float:
        """The seconds that the call took. Raises `BenchError` unless it was right and complete."""
        if self._transport.is_closing():
            raise BenchError("the router closed a connection")
        request = call.request
        head = _HEAD % (request.path, HOST.encode(), len(request.chat.opening) + len(request.ending))
        self._call = self._stubs.calls[request.serial] = call
        self._ended = asyncio.Future()
        timer = asyncio.get_running_loop().call_later(_TIMEOUT_S, self._end, None)
        began_s = time.perf_counter()
        self._transport.writelines([head, request.chat.opening, request.ending])
        try:
            ended_s = await self._ended
        finally:
            timer.cancel()
            del self._stubs.calls[request.serial]
        if ended_s is None:
            raise BenchError("a reply was cut short, or stopped coming")
        call.verify(self._parser.get_status_code())
        return ended_s - began_s

    def close(self) -> None:
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(None)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, data: bytes) -> None:
        self._call.receive(data)

    def on_message_complete(self) -> None:
        self._end(time.perf_counter())

    def _end(self, at_s: float | None) -> None:
        if not self._ended.done():
            self._ended.set_result(at_s)


async def send_all(
    stubs: Stubs,
    port: int,
    requests: Iterable[Request],
    clients: int,
    per_event: bool = False,
    call_for: Callable[[Request], Call] = Call,
) -> list[float]:
    """The seconds that each request took, or each event."""
    times_s: list[float] = []

    async def work(queue: Iterator[Request]) -> None:
        with closing(await Client.connect(stubs, port)) as client:
            for call in map(call_for, queue):
                took_s = await client.send(call)
                times_s.extend(call.delays_s[1:] if per_event else [took_s])

    queue = iter(requests)
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(clients):
                group.create_task(work(queue))
    except* BenchError as errors:
        raise errors.exceptions[0] from None
    return times_s
