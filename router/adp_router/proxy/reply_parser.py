"""Parses an endpoint's HTTP reply. No I/O."""

import httptools

from adp_router.peer.headers import OURS
from adp_router.request.headers import HOP_BY_HOP, OURS_IN_REPLIES

_DROPPED = HOP_BY_HOP | OURS_IN_REPLIES


class ReplyParser:
    """Its methods are the callbacks of `httptools`, which takes the bytes by `parser.feed_data`."""

    __slots__ = (
        "headers", "is_in_chunk", "is_whole", "keeps_connection", "lines", "on_body", "parser", "pieces", "reason",
        "status",
    )  # fmt: skip

    def __init__(self) -> None:
        self.status = 0
        """0 until the head has come."""
        self.reason = b""
        self.headers: dict[bytes, bytes] = {}
        self.lines: list[bytes] = []
        """The headers that are passed on."""
        self.pieces: list[bytes] = []
        """Of the body, for the caller to take away."""
        self.is_in_chunk = True
        self.is_whole = self.keeps_connection = False
        self.on_body = self.pieces.append
        self.parser = httptools.HttpResponseParser(self)
        """It refers back to this, so delete it when the reply is over."""

    def on_status(self, reason: bytes) -> None:
        if self.is_whole:
            raise ValueError("a second reply to one request")
        self.reason += reason

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # else it is a trailer
            self.headers[key := name.lower()] = value
            if key not in _DROPPED and not key.startswith(OURS):
                self.lines.append(b"%b: %b\r\n" % (name, value))

    def on_headers_complete(self) -> None:
        if self.is_whole:
            raise ValueError("a second reply to one request")
        if (status := self.parser.get_status_code()) >= 200:
            self.status = status
        else:
            self.reason, self.lines, self.headers = b"", [], {}

    def on_chunk_header(self) -> None:
        self.is_in_chunk = True

    def on_chunk_complete(self) -> None:
        self.is_in_chunk = False

    def on_message_complete(self) -> None:
        if self.status:
            self.is_whole, self.keeps_connection = True, self.parser.should_keep_alive()
