"""A publisher's side of ZMTP by the byte, for what libzmq would not send, or not in one piece."""

import asyncio
import socket

from tests.support.waiting import PATIENCE_S

GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x01NULL").ljust(64, b"\x00")
SUBSCRIPTION = b"\x00\x01\x01"


def frame(flags, body):
    return (bytes([flags, len(body)]) if len(body) < 256 else bytes([flags | 2]) + len(body).to_bytes(8)) + body


def message(*bodies):
    return b"".join(frame(1, body) for body in bodies[:-1]) + frame(0, bodies[-1])


def ready(kind=b"PUB"):
    return frame(4, b"\x05READY\x0bSocket-Type" + len(kind).to_bytes(4) + kind)


class RawPublisher:
    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.connection = None

    async def accept(self):
        if self.connection is not None:
            self.connection.close()
        async with asyncio.timeout(PATIENCE_S):
            self.connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def subscribed(self):
        await self.accept()
        await self.send(GREETING + ready())
        heard = b""
        async with asyncio.timeout(PATIENCE_S):
            while not heard.endswith(SUBSCRIPTION):
                heard += await asyncio.get_running_loop().sock_recv(self.connection, 1000)

    async def send(self, data):
        await asyncio.get_running_loop().sock_sendall(self.connection, data)

    def close(self):
        self._listener.close()
        if self.connection is not None:
            self.connection.close()
