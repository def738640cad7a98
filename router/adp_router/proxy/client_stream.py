"""The client's side of a reply. It outlives the attempts, of which another can follow until some of a body is out."""

from collections.abc import Callable

from aiohttp import HttpVersion11, web

from adp_router.proxy.reply_parser import ReplyParser
from adp_router.request.headers import named_by_connection

_LENGTH = frozenset({b"content-length"})


class ClientStream:
    __slots__ = (
        "_on_commit", "_takes_more", "has_left", "is_chunked", "is_committed", "is_ended", "keeps_alive", "protocol",
        "request", "status",
    )  # fmt: skip

    def __init__(self, request: web.BaseRequest, on_commit: Callable[[], None]) -> None:
        self.request = request
        self.protocol = request.protocol
        self.status = 0
        """0 until a head has been sent."""
        self.is_committed = False
        """It has carried some of one attempt's body, so no other can follow."""
        self.is_ended = self.has_left = self.is_chunked = self.keeps_alive = False
        self._takes_more = False
        """The client has not been promised a length."""
        self._on_commit = on_commit

    def head(self, reply: ReplyParser, added: bytes, *, keeps_length: bool, may_keep_alive: bool) -> bytes:
        """It has to be written next."""
        headers, lines, request = reply.headers, reply.lines, self.request
        dropped = named_by_connection(headers[b"connection"]) - _LENGTH if b"connection" in headers else None
        if not keeps_length:
            dropped = _LENGTH.union(dropped or ())
        if dropped:
            lines = [line for line in lines if line.partition(b":")[0].lower() not in dropped]
        is_modern = request.version >= HttpVersion11
        self.status = reply.status
        self._takes_more = not (keeps_length and b"content-length" in headers) and reply.status not in (204, 304)
        self.is_chunked = self._takes_more and is_modern
        self.keeps_alive = may_keep_alive and is_modern and request.keep_alive
        return b"HTTP/1.1 %d %b\r\n%b%b%b%b\r\n" % (
            reply.status,
            reply.reason,
            b"".join(lines),
            added,
            b"transfer-encoding: chunked\r\n" if self.is_chunked else b"",
            b"" if self.keeps_alive else b"connection: close\r\n",
        )

    def write(self, head: bytes, body: bytes, *, is_last: bool = False) -> None:
        if (body or is_last) and not self.is_committed:
            self.is_committed = True
            self._on_commit()
        if self.is_chunked:
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + (b"0\r\n\r\n" if is_last else b"")
        self.is_ended = is_last
        try:
            if head or body:
                self.protocol.transport.write(head + body)  # type: ignore[union-attr]
        except (AttributeError, RuntimeError):  # it has gone, or is closed
            self.has_left = True

    def cut(self, event: bytes) -> None:
        """A stream says that it is not whole, as a client may overlook a broken connection."""
        if self._takes_more:
            self.write(b"", event)
