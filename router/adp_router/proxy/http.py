"""An HTTP server on one address, as each of the router's listeners needs it."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from ssl import SSLContext, SSLObject, SSLSocket
from typing import Any

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError
from aiohttp.http_exceptions import ContentEncodingError
from aiohttp.web_protocol import RequestHandler

from adp_router.config.values import HostPort
from adp_router.proxy.replies import response_of
from adp_router.request import refusals
from adp_router.request.buffers import BodyReservation
from adp_router.request.headers import MAX_HEADER_BYTES, MAX_HEADERS
from adp_router.request.replies import refusal

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_log = logging.getLogger(__name__)
_silent_log = logging.getLogger("adp_router.http")
_silent_log.disabled = True  # aiohttp would log each malformed request with a traceback, and with the client's bytes

_BACKLOG = 4096
_KEEP_ALIVE_S = 620  # longer than load balancers keep theirs, so that it is they who close
_READ_AHEAD_BYTES = 256 * 1024
_UNSENT_BYTES = 128 * 1024
_HELD_BYTES = 16 * 1024
_FLUSH_S = 2.0


def bind(address: HostPort) -> socket.socket:
    """Blocks to look up a name, and raises `OSError`."""
    family, *_, found = min(socket.getaddrinfo(*address, type=socket.SOCK_STREAM))  # IPv4, if the name has both
    both = family == socket.AF_INET6 and address.host == "::"
    return socket.create_server(found, family=family, backlog=_BACKLOG, dualstack_ipv6=both)


async def read_body(
    request: web.BaseRequest, max_bytes: int, timeout_s: float, reservation: BodyReservation | None = None
) -> bytes:
    """Decoded, if it came compressed. The client may pause for `timeout_s` at a time."""
    content = request.content
    if not (is_whole := content.is_eof()):
        length = request.content_length or 0
        if length > max_bytes:
            raise refusals.too_large(max_bytes)
        if reservation is not None:
            reservation.check(length)
    pieces, size = [], 0
    try:
        if not is_whole and request.version >= HttpVersion11 and "expect" in request.headers:
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        while not content.at_eof():
            piece = content.read_nowait()
            if not piece and not content.at_eof():
                async with asyncio.timeout(timeout_s):
                    piece = await content.readany()
            size += len(piece)
            if size > max_bytes:
                raise refusals.too_large(max_bytes)
            if reservation is not None:
                reservation.take(len(piece))
            pieces.append(piece)
    except TimeoutError:
        raise refusals.stalled_body() from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise refusals.invalid_body() from None
    return b"".join(pieces)


class _Connection(RequestHandler):
    __slots__ = ()

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """aiohttp's own answer is plain text, and quotes the request."""
        super().handle_error(request, status, exc, message)
        error = refusals.invalid_head()
        if isinstance(exc, ContentEncodingError):
            error = refusals.unknown_encoding()
        elif status != 400:
            _log.error("A request failed in the router.", exc_info=exc)
            error = refusals.internal_error()
        reply = response_of(refusal(error, None, for_any_api=True))
        reply.force_close()
        return reply


class HttpServer(web.Server):
    """Gives a new connection `client_timeout_s` to send its first request's head."""

    def __init__(self, handler: Handler, client_timeout_s: float, ssl: SSLContext | None) -> None:
        super().__init__(
            handler,
            handler_cancellation=True,
            access_log=None,
            logger=_silent_log,
            keepalive_timeout=_KEEP_ALIVE_S,
            max_field_size=MAX_HEADER_BYTES,
            max_headers=MAX_HEADERS,
            read_bufsize=_READ_AHEAD_BYTES,
        )
        self.client_timeout_s = client_timeout_s
        self.ssl = ssl
        """May be replaced, to rotate the certificate."""
        self._mute: dict[RequestHandler, asyncio.TimerHandle] = {}
        self._build_request = self.request_factory
        self.request_factory = self._note_request

    def __call__(self) -> RequestHandler:
        return _Connection(self, loop=self._loop, **self._kwargs)

    async def start(self, listener: socket.socket) -> None:
        """Takes the socket over."""
        if self.ssl is not None:
            self.ssl.sni_callback = self._use_latest_certificate
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # or closing would wait for ever on a client that never reads
            timeout_ms = min(int(2 * self.client_timeout_s * 1000) + 1000, 2**31 - 1)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
        if hasattr(socket, "TCP_NOTSENT_LOWAT"):  # or the kernel would hold megabytes for each such client
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(
            self, sock=socket.socket(fileno=listener.detach()), backlog=_BACKLOG, ssl=self.ssl
        )

    def stop_accepting(self) -> None:
        self._server.close()

    async def close(self) -> None:
        """Closing a connection sends what is left of its reply, and then cancels its handler."""
        self._server.close()
        transports = [connection.transport for connection in self.connections if connection.transport is not None]
        for transport in transports:
            transport.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_S):
                while self.connections:  # noqa: ASYNC110 - aiohttp has no event for this
                    await asyncio.sleep(0.005)
        for transport in transports:
            transport.abort()
        await self.shutdown(_FLUSH_S)

    def connection_made(self, handler: RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        transport.set_write_buffer_limits(_HELD_BYTES)
        self._mute[handler] = asyncio.get_running_loop().call_later(self.client_timeout_s, transport.abort)

    def connection_lost(self, handler: RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        if (timer := self._mute.pop(handler, None)) is not None:
            timer.cancel()

    def _note_request(self, message: Any, payload: Any, handler: RequestHandler, *rest: Any) -> web.BaseRequest:
        if self._mute and (timer := self._mute.pop(handler, None)) is not None:
            timer.cancel()
        return self._build_request(message, payload, handler, *rest)

    def _use_latest_certificate(self, connection: SSLObject | SSLSocket, *_: object) -> None:
        if self.ssl is not None:
            connection.context = self.ssl
