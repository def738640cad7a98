"""The asking end of a probe stream."""

import asyncio
from collections.abc import Callable
from ssl import SSLContext
from typing import cast
from urllib.parse import quote, urlsplit

import httptools

from adp_policies import IntArray
from adp_router.config.values import HostPort
from adp_router.engines.client import CallError
from adp_router.probe import frames

_MAX_HEAD_BYTES = 2**16
_MAX_UNSENT_BYTES = 4 * 2**20


class Stream(asyncio.Protocol):
    def __init__(
        self,
        on_hello: Callable[[frames.Hello], None],
        on_reply: Callable[[int, int, bytes], None],
        on_reuse: Callable[[int, IntArray], None] = lambda ticket, reuse: None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.hello: frames.Hello | None = None
        self.closed = asyncio.Event()
        self.is_backed_up = False
        self._on_hello = on_hello
        self._on_reply = on_reply
        self._on_reuse = on_reuse
        self._transport: asyncio.Transport | None = None
        self._greeted = asyncio.Event()
        self._problem = CallError("the probe stream was closed")
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(None)
        self._head_bytes = 0
        self._splitter = frames.Splitter()

    async def open(
        self, url: str, model: str | None, router_id: str, token: str | None, ssl: SSLContext | None
    ) -> None:
        """Returns once the hello has come. Raises `CallError`, with the status if the endpoint declined."""
        parts = urlsplit(url)
        query = "" if model is None else f"?model={quote(model, safe='')}"
        lines = [
            f"GET {parts.path}{frames.ROUTE}{query} HTTP/1.1",
            f"host: {parts.netloc}",
            "connection: upgrade",
            f"upgrade: {frames.PROTOCOL}",
            f"{frames.ROUTER_HEADER}: {router_id}",
            *([f"authorization: Bearer {token}"] if token else []),
        ]
        secure = parts.scheme == "https"
        try:
            transport, _ = await self._loop.create_connection(
                lambda: self,
                *HostPort.of_url(url),
                ssl=(ssl or True) if secure else None,
            )
        except OSError as error:
            raise CallError(f"{url} cannot be reached ({error})") from None
        if not transport.is_closing():
            transport.write("\r\n".join([*lines, "", ""]).encode())
        await self._greeted.wait()
        if self.hello is None:
            raise self._problem

    def send(self, data: bytes) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(data)

    def close(self) -> None:
        self.hello = None
        if self._transport is not None:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_MAX_UNSENT_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        self.hello = self._transport = None
        self._greeted.set()
        self.closed.set()

    def pause_writing(self) -> None:
        self.is_backed_up = True

    def resume_writing(self) -> None:
        self.is_backed_up = False

    def data_received(self, data: bytes) -> None:
        try:
            if self._parser is not None:
                data = self._read_head(self._parser, data)
            elif (reply := self._splitter.whole_reply(data)) is not None:
                self._on_reply(*reply)
                return
            for kind, payload in self._splitter.feed(data):
                if kind == frames.REPLY:
                    self._on_reply(*frames.read_reply(payload))
                elif kind == frames.REUSE:
                    self._on_reuse(*frames.read_reuse(payload))
                elif kind == frames.HELLO:
                    self.hello = frames.read_hello(payload)
                    self._on_hello(self.hello)
                    self._greeted.set()
        except (frames.FrameError, httptools.HttpParserError) as error:
            self._problem = CallError(f"the probe stream is not understood: {error}", 200)
            self.close()

    def _read_head(self, parser: httptools.HttpResponseParser, data: bytes) -> bytes:
        """Gives what follows the reply to the upgrade."""
        try:
            parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._parser = None
            return data[upgrade.args[0] :]
        self._head_bytes += len(data)
        status = parser.get_status_code()
        if status >= 200 or self._head_bytes > _MAX_HEAD_BYTES:
            self._problem = CallError(f"the probe stream was declined with {status}", status)
            self.close()
        return b""
