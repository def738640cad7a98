"""The answering end of a probe stream."""

import asyncio
from collections.abc import Callable

from adp_policies import IntArray
from adp_router.cache.keys import Prompt
from adp_router.probe import frames


class ServedStream(asyncio.Protocol):
    """Takes over a connection from the HTTP server, which still hears of its end."""

    def __init__(self, transport: asyncio.Transport, answer: Callable[[int, Prompt], bytes]) -> None:
        self._transport = transport
        self._http = transport.get_protocol()
        self._answer = answer
        self._splitter = frames.Splitter()
        self._hello: frames.Hello | None = None
        transport.set_protocol(self)
        transport.write(
            b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: %b\r\n\r\n" % frames.PROTOCOL.encode()
        )

    def greet(self, hello: frames.Hello) -> None:
        """Send the hello, unless it is the one that was sent last."""
        if hello != self._hello and not self._transport.is_closing():
            self._hello = hello
            self._transport.write(frames.write_hello(hello))

    def report_reuse(self, ticket: int, reuse: IntArray) -> None:
        """Call this while the query is being answered."""
        if not self._transport.is_closing():
            self._transport.write(frames.write_reuse(ticket, reuse))

    def close(self) -> None:
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        model = (self._hello and self._hello.model) or ""
        runs: list[tuple[int, list[bytes]]] = []
        """Answers to consecutive tickets, each run with its first ticket."""
        try:
            for kind, payload in self._splitter.feed(data):
                if kind in (frames.KEYS, frames.TOKENS, frames.KEY_SETS):
                    ticket, prompt = frames.read_query(kind, payload, model)
                    if not (runs and ticket - runs[-1][0] == len(runs[-1][1]) < frames.MAX_REPLY_QUERIES):
                        runs.append((ticket, []))
                    runs[-1][1].append(self._answer(ticket, prompt))
        except frames.FrameError:
            self.close()
        if runs and not self._transport.is_closing():
            self._transport.writelines([frames.write_reply(*run) for run in runs])

    def pause_writing(self) -> None:
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._http.connection_lost(exc)
