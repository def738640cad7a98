"""A small threaded HTTP server for engines that have none to put the probe on."""

import ipaddress
import re
import socket
import socketserver
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self

from adp_router.embed.connection import Connection, Service, encode_reply, token_digest
from adp_router.embed.handler import ProbeHandler
from adp_router.embed.wire import MAX_BODY_BYTES, refusal

_STOP_POLL_S = 0.05


class ProbeServer:
    """Serves `POST /v1/probe` on daemon threads, from when it is built until it is closed.

    `port` may be 0 for any free one. `tokens` are bearer tokens, any one of which admits a request; they are required
    off loopback. `timeout_s` bounds each of: an idle connection, reading a request, and writing its reply.
    """

    def __init__(
        self,
        handler: ProbeHandler,
        *,
        port: int,
        host: str = "127.0.0.1",
        tokens: Iterable[str] = (),
        max_body_bytes: int = MAX_BODY_BYTES,
        max_connections: int = 64,
        timeout_s: float = 30.0,
    ) -> None:
        if not (max_body_bytes > 0 and max_connections > 0 and 0 < timeout_s <= threading.TIMEOUT_MAX):
            raise ValueError("max_body_bytes, max_connections and timeout_s must be positive and finite")
        if not 0 <= port <= 65535:
            raise ValueError("port must be from 0 to 65535")
        service = Service(handler, _digests(tokens), max_body_bytes, timeout_s)
        family, _, _, _, address = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)[0]
        if not service.token_digests and not ipaddress.ip_address(address[0]).is_loopback:
            raise ValueError("off loopback the probe needs tokens; pass tokens=[...], or listen on 127.0.0.1")
        self._listener = _Listener(family, address, service, max_connections)
        threading.Thread(
            target=self._listener.serve_forever, args=[_STOP_POLL_S], name="adp-probe", daemon=True
        ).start()

    @property
    def port(self) -> int:
        return int(self._listener.server_address[1])

    def close(self) -> None:
        """Stop listening, end every connection, and wait up to `timeout_s` for the probes that are running."""
        self._listener.shutdown()
        self._listener.server_close()
        self._listener.end_connections()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _digests(tokens: Iterable[str]) -> tuple[bytes, ...]:
    if isinstance(tokens, str):  # each of its characters would be a token
        raise TypeError("tokens must be a list of strings; write tokens=[token]")
    stripped = [token.strip() for token in tokens]  # a secret that was read from a file ends in a newline
    if not all(re.fullmatch(r"[!-~]+", token) for token in stripped):
        raise ValueError("a token is empty or cannot stand in a header; use printable ASCII with no spaces")
    return tuple(map(token_digest, stripped))


class _Listener(socketserver.TCPServer):
    """Gives each connection a thread, up to a limit."""

    allow_reuse_address = True
    request_queue_size = 128

    def __init__(self, family: socket.AddressFamily, address: Any, service: Service, max_connections: int) -> None:
        self.address_family = family
        self._service = service
        self._max_connections = max_connections
        self._threads: dict[socket.socket, threading.Thread] = {}
        super().__init__(address, socketserver.BaseRequestHandler)

    def process_request(self, request: Any, client_address: Any) -> None:
        # Only the accepting thread changes the map, so it needs no lock.
        self._threads = {connection: thread for connection, thread in self._threads.items() if thread.is_alive()}
        if len(self._threads) >= self._max_connections:
            with suppress(OSError):
                request.setblocking(False)
                request.send(encode_reply(refusal(503, "too many connections"), close=True))
            self.shutdown_request(request)
            return
        thread = threading.Thread(target=self._serve, args=[request, client_address], name="adp-probe", daemon=True)
        thread.start()
        self._threads[request] = thread

    def end_connections(self) -> None:
        for connection in self._threads:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        deadline_s = time.monotonic() + self._service.timeout_s
        for thread in self._threads.values():
            thread.join(max(deadline_s - time.monotonic(), 0))

    def _serve(self, connection: socket.socket, client_address: Any) -> None:
        try:
            with suppress(OSError):
                Connection(self._service, connection, client_address, self)
        finally:
            self.shutdown_request(connection)
