"""Replays of an engine's events. The socket is read directly, as pyzmq's asyncio ones make a future of each poll.

ZMQ bounds its queues in messages, whatever their size. So it is allowed only a few, and a backlog waits in the
kernel's buffers, which are bounded in bytes, and then at the engine.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

import zmq
import zmq.asyncio

from adp_router.engines.zmtp import MAX_BATCH_BYTES
from adp_router.telemetry.shortage import raise_file_limit

MAX_QUEUED_BATCHES = 8
FILES_FIX = "raise the limit on open files with ulimit -n, to eight for each rank and more for requests"
END = 2**64 - 1
_REPLAY_TIMEOUT_S = 2.0
_REPLAY_PAUSE_S = 0.2  # once a replay has brought something new, asking again is quicker than waiting
_NOBLOCK = int(zmq.NOBLOCK)

Context = zmq.Context[Any]
Socket = zmq.Socket[bytes]


def open_context() -> zmq.asyncio.Context:
    """With room for every rank. A rank takes a socket while it replays, and by default a context has 1,023."""
    raise_file_limit()
    context = zmq.asyncio.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))
    return context


def open_socket(context: Context, kind: int, address: str) -> Socket:
    socket: Socket = context.socket(kind, socket_class=zmq.Socket)
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.RCVHWM, MAX_QUEUED_BATCHES)
    socket.setsockopt(zmq.MAXMSGSIZE, MAX_BATCH_BYTES)
    socket.setsockopt(zmq.IPV6, int("[" in address))
    return socket


def receive(socket: Socket) -> list[bytes] | None:
    """The frames of the next message, if one is waiting."""
    try:
        frame = socket.recv(_NOBLOCK, False)
    except zmq.Again:
        return None
    frames = [frame.bytes]
    while frame.more:
        frame = socket.recv(_NOBLOCK, False)
        frames.append(frame.bytes)
    return frames


@contextmanager
def watching(*sockets: Socket) -> Iterator[asyncio.Event]:
    """Sets the event when a message may have come. Clear it only once `receive` has found every socket empty."""
    loop, has_news = asyncio.get_running_loop(), asyncio.Event()

    def look(socket: Socket) -> None:
        socket.get(zmq.EVENTS)  # quiets the descriptor, which would wake the loop until the socket is next read
        has_news.set()

    descriptors = {socket.fileno(): socket for socket in sockets}
    for descriptor, socket in descriptors.items():
        loop.add_reader(descriptor, look, socket)
    try:
        yield has_news
    finally:
        for descriptor in descriptors:
            loop.remove_reader(descriptor)


async def replay(context: Context, address: str, first_seq: int) -> AsyncGenerator[tuple[int, bytes], None]:
    """The batches that the engine has kept, and then its end marker. Stops short if the engine falls silent."""
    with open_socket(context, zmq.DEALER, address) as socket, watching(socket) as has_news:
        socket.connect(address)
        socket.send_multipart([b"", first_seq.to_bytes(8, "big")], zmq.NOBLOCK)
        seq, count = first_seq, 0
        while seq != END:
            timeout_s = _REPLAY_TIMEOUT_S if count < 2 else _REPLAY_PAUSE_S  # the first may be one that we have
            if (frames := receive(socket) or await _await_message(socket, has_news, timeout_s)) is None:
                return
            count += 1
            *_, number, payload = [b"", *frames]  # some releases send no topic
            if len(number) != 8:
                return
            seq = int.from_bytes(number, "big")
            yield seq, payload


async def _await_message(socket: Socket, has_news: asyncio.Event, timeout_s: float) -> list[bytes] | None:
    try:
        async with asyncio.timeout(timeout_s):
            while (frames := receive(socket)) is None:
                has_news.clear()
                await has_news.wait()
    except TimeoutError:
        return receive(socket)  # it may be the loop that was late
    return frames
