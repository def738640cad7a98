"""The connection to a rank's publisher, made again whenever it ends, or the socket that the publisher connects to.

Nothing is read until the last read has been taken in. A backlog waits in the kernel's buffers, and then at the engine.
"""

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import zmq

from adp_router.engines.addresses import host_and_port, is_ip_address
from adp_router.engines.zmq_replay import Context
from adp_router.engines.zmtp import NO_BATCHES, Batches, Link, ProtocolError, Session

READ_BYTES = 2**16
_MAX_PEERS = 16
_HANDSHAKE_TIMEOUT_S = 30.0
_RETRY_S = 0.1
_RETRIES_APART_S = 0.002
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
"""A subscriber never sends, so nothing but keepalive shows that a node has died."""
_RESOLVER = ThreadPoolExecutor(1, "adp-event-hosts")
"""The loop's own threads look up the hosts of requests, which must not wait behind every rank of an unknown host."""
_last_retry_s = 0.0


@dataclass(slots=True, eq=False)
class _Peer:
    connection: socket.socket
    session: Session
    deadline: asyncio.TimerHandle | None = None
    has_data: bool = False
    is_watched: bool = False


class Subscriber:
    def __init__(self, address: str, context: Context, *, bind: bool) -> None:
        """Raises `OSError` or `zmq.ZMQError` if the address cannot be used."""
        self._loop = asyncio.get_running_loop()
        self._host, self._port = host_and_port(address)
        self._family = socket.AF_INET6 if "[" in address else socket.AF_INET
        self._peers: list[_Peer] = []
        self._news: asyncio.Future[None] | None = None
        self._listener = self._listen(context) if bind else None
        self._retry: asyncio.TimerHandle | None = None
        self._dialling: asyncio.Task[None] | None = None
        self._spare: socket.socket | None = None
        """For the next attempt. A rank always holds one file, so that the limit on them counts it."""
        if self._listener is not None:
            self._loop.add_reader(self._listener.fileno(), self._accept, self._listener)
        else:
            self._spare = socket.socket(self._family)
            self._dial()

    def close(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
        if self._dialling is not None:
            self._dialling.cancel()
            self._dialling = None
        for peer in self._peers[:]:
            self._release(peer)
        if self._listener is not None:
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()
            self._listener = None
        if self._spare is not None:
            self._spare.close()

    def receive(self) -> Batches | Link | None:
        """What has come next. A peer that never proves to be a publisher, such as a TCP health check, gives nothing."""
        for peer in self._peers:
            try:
                if (news := peer.session.read()) is None and peer.has_data:
                    news = self._read(peer)
            except (OSError, ProtocolError):
                self._drop(peer)
                return Link.DOWN if peer.session.is_up else self.receive()
            if news is not None:
                return news
        return None

    def wait(self) -> asyncio.Future[None]:
        """Until something may have come. Only once `receive` has given None."""
        self._news = self._loop.create_future()
        return self._news

    def _read(self, peer: _Peer) -> Batches | Link | None:
        """It is called until nothing is left: uvloop tells only once of a reset, which may lie behind data."""
        if not peer.is_watched:
            self._watch(peer)
        try:
            data = peer.connection.recv(READ_BYTES)
        except BlockingIOError:
            peer.has_data = False
            return None
        if not data:
            raise ConnectionResetError
        peer.session.feed(data)
        return peer.session.read() or NO_BATCHES

    def _watch(self, peer: _Peer) -> None:
        peer.is_watched = True
        self._loop.add_reader(peer.connection.fileno(), self._notice, peer)

    def _notice(self, peer: _Peer) -> None:
        if peer.has_data:  # the feed is busy, and the loop would not rest
            peer.is_watched = False
            self._loop.remove_reader(peer.connection.fileno())
        peer.has_data = True
        if self._news is not None and not self._news.done():
            self._news.set_result(None)

    def _add(self, connection: socket.socket) -> None:
        peer = _Peer(connection, Session(connection.sendall))
        self._peers.append(peer)
        try:
            connection.setblocking(False)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _TCP_OPTIONS.items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
            peer.session.greet()
        except OSError:
            self._drop(peer)
            return
        peer.deadline = self._loop.call_later(_HANDSHAKE_TIMEOUT_S, self._drop_if_stranger, peer)
        self._watch(peer)

    def _drop_if_stranger(self, peer: _Peer) -> None:
        if not peer.session.is_up:
            self._drop(peer)

    def _drop(self, peer: _Peer) -> None:
        self._release(peer)
        if self._listener is None:
            self._dial_later()

    def _release(self, peer: _Peer) -> None:
        self._peers.remove(peer)
        if peer.deadline is not None:
            peer.deadline.cancel()
        self._loop.remove_reader(peer.connection.fileno())
        peer.connection.close()

    def _dial_later(self) -> None:
        """All ranks take turns, as a thousand may have lost their engine at once."""
        global _last_retry_s
        with suppress(OSError):
            self._spare = socket.socket(self._family)
        now_s = time.monotonic()
        _last_retry_s = max(now_s + _RETRY_S, _last_retry_s + _RETRIES_APART_S)
        self._retry = self._loop.call_later(_last_retry_s - now_s, self._dial)

    def _dial(self) -> None:
        connection, self._spare = self._spare, None
        if connection is None:
            self._dial_later()
            return

        def settle(task: asyncio.Task[None]) -> None:
            has_failed = task.cancelled() or task.exception() is not None
            if task is self._dialling and not has_failed:
                self._add(connection)
                return
            connection.close()
            if task is self._dialling and not task.cancelled():
                self._dial_later()

        connection.setblocking(False)
        self._dialling = self._loop.create_task(self._connect(connection))
        self._dialling.add_done_callback(settle)

    async def _connect(self, connection: socket.socket) -> None:
        host = self._host
        if not is_ip_address(host):
            found = await self._loop.run_in_executor(_RESOLVER, socket.getaddrinfo, host, None, self._family)
            host = str(found[0][4][0])
        await self._loop.sock_connect(connection, (host, self._port))

    def _listen(self, context: Context) -> socket.socket:
        host = "" if self._host == "*" else self._host
        if host and not is_ip_address(host):  # ZMQ takes it for the name of an interface
            with context.socket(zmq.SUB, socket_class=zmq.Socket) as asked:
                asked.bind(f"tcp://{host}:*")
                host = host_and_port(asked.get_string(zmq.LAST_ENDPOINT)).host
        both = self._family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        listener = socket.create_server((host, self._port), family=self._family, dualstack_ipv6=both)
        listener.setblocking(False)
        return listener

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # such as for lack of files
            self._loop.remove_reader(listener.fileno())
            self._retry = self._loop.call_later(
                _RETRY_S, self._loop.add_reader, listener.fileno(), self._accept, listener
            )
            return
        strangers = [peer for peer in self._peers if not peer.session.is_up]
        if strangers and len(self._peers) == _MAX_PEERS:
            self._release(strangers[0])
        if len(self._peers) < _MAX_PEERS:
            self._add(connection)
        else:
            connection.close()
