"""One keep-alive HTTP connection of the probe server."""

import hmac
import io
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from adp_router.embed.wire import PATH, Reply, refusal


@dataclass(frozen=True, slots=True)
class Service:
    """What every connection of one server shares."""

    handler: Callable[[bytes], Reply]
    token_digests: tuple[bytes, ...]
    max_body_bytes: int
    timeout_s: float


def token_digest(token: str) -> bytes:
    """Tokens are compared by digest, so that the time taken does not tell even their length."""
    return sha256(token.encode()).digest()


def encode_reply(reply: Reply, *, close: bool) -> bytes:
    status, body = reply
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", "Content-Type: application/json"]
    lines += [f"Content-Length: {len(body)}", f"Connection: {'close' if close else 'keep-alive'}"]
    lines += {401: ["WWW-Authenticate: Bearer"], 405: ["Allow: POST"]}.get(status, [])
    return "\r\n".join([*lines, "", ""]).encode() + body


class _Reader(io.RawIOBase):
    """Reads against one deadline. A timeout for each read would let a client that drips bytes stay for ever."""

    def __init__(self, connection: socket.socket) -> None:
        self.deadline_s = 0.0
        self._connection = connection

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        left_s = self.deadline_s - time.monotonic()
        if left_s <= 0:
            raise TimeoutError
        self._connection.settimeout(left_s)
        return self._connection.recv_into(buffer)


class Connection(BaseHTTPRequestHandler):
    """Building one serves the socket until it ends. A client that leaves or stalls may raise `OSError`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, service: Service, *args: Any) -> None:
        self._service = service
        super().__init__(*args)

    def setup(self) -> None:
        super().setup()
        self.rfile.close()
        self._reader = _Reader(self.connection)
        self.rfile = self._buffer = io.BufferedReader(self._reader)

    def handle_one_request(self) -> None:
        self._reader.deadline_s = time.monotonic() + self._service.timeout_s
        self._buffer.peek(1)  # idle time does not count against the request that ends it
        self._reader.deadline_s = time.monotonic() + self._service.timeout_s
        super().handle_one_request()

    def do_POST(self) -> None:
        lengths = self.headers.get_all("Content-Length", [])
        length = lengths[0].strip() if len(lengths) == 1 and "Transfer-Encoding" not in self.headers else ""
        if self.path.partition("?")[0] != PATH:
            self._refuse(404, f"only POST {PATH} is served")
        elif self.command != "POST":
            self._refuse(405, f"only POST {PATH} is served")
        elif not self._is_authorised():
            self._refuse(401, "a valid bearer token is required")
        elif not (length.isascii() and length.isdigit()):
            self._refuse(411, "one Content-Length is required")
        elif len(length) > 18 or int(length) > self._service.max_body_bytes:
            self._refuse(413, f"the body is over {self._service.max_body_bytes} bytes")
        elif len(body := self.rfile.read(int(length))) < int(length):
            self.close_connection = True
        else:
            self._send(self._service.handler(body))

    def do_GET(self) -> None:
        self.do_POST()

    def log_message(self, format: str, *args: Any) -> None:
        """The base class would write to the engine's stderr."""

    def _is_authorised(self) -> bool:
        if not self._service.token_digests:
            return True
        scheme, _, token = self.headers.get("Authorization", "").partition(" ")
        offered = token_digest(token.strip())
        hits = sum(hmac.compare_digest(offered, digest) for digest in self._service.token_digests)
        return scheme.lower() == "bearer" and hits > 0

    def _send(self, reply: Reply) -> None:
        self.connection.settimeout(self._service.timeout_s)
        self.connection.sendall(encode_reply(reply, close=self.close_connection))

    def _refuse(self, status: int, message: str) -> None:
        self.close_connection = True
        self._send(refusal(status, message))
        # Closing with a body unread would reset the connection, and the client might never see why it was refused.
        self.connection.shutdown(socket.SHUT_WR)
        while self._buffer.read1(2**16):
            pass
