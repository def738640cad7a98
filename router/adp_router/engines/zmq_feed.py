"""Follows the numbered event batches that a vLLM or SGLang rank publishes over ZMQ.

The stream has no heartbeat and does not name its process. So each time the connection comes up, the feed asks the
replay socket for the last batch that it saw: the same bytes prove the same engine, and bring what was missed.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import NamedTuple
from uuid import uuid4

import zmq
from xxhash import xxh3_64_intdigest
from zmq.utils.monitor import parse_monitor_message

from adp_router.engines.base import EventSource
from adp_router.engines.events import Decoder
from adp_router.engines.feed import Feed, Sink
from adp_router.engines.zmq_inbox import MAX_QUEUED_BATCHES, Context, open_socket, receive, watching

_END = 2**64 - 1
_REPLAY_TIMEOUT_S = 2.0
_JOIN_DELAY_S = 0.05  # for the subscription to reach the publisher, so that no batch falls between replay and stream
_TURN_S = 0.001
_CONNECTION_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_DISCONNECTED
)


class Position(NamedTuple):
    """The last batch that the mirror has taken in."""

    seq: int
    digest: int


class ZmqFeed(Feed):
    def __init__(self, sink: Sink, source: EventSource, context: Context) -> None:
        """Raises `zmq.ZMQError` if the address cannot be used."""
        super().__init__(sink)
        self.source = source
        self.position: Position | None = None
        self.decoder = Decoder()
        self.is_amid_batch = False
        """The mirror holds only part of the batch at `position`."""
        self._may_take = asyncio.Event()
        self._may_take.set()
        self._turn_ends_s = 0.0
        self._context = context
        self._replayed: dict[int, int] = {}
        """Digests of replayed batches, which the stream may bring again."""
        self._strangers = 0
        """Connections that failed their handshake, such as a TCP health check's. Their end is not the engine's."""
        self._socket = open_socket(context, zmq.SUB, source.address)
        monitor_address = f"inproc://{uuid4()}"
        self._socket.monitor(monitor_address, _CONNECTION_EVENTS)
        self._monitor = open_socket(context, zmq.PAIR, monitor_address)
        self._monitor.connect(monitor_address)
        self._socket.subscribe(b"")
        try:
            (self._socket.bind if source.bind else self._socket.connect)(source.address)
        except zmq.ZMQError:
            self.close()
            raise

    def close(self) -> None:
        if not self._socket.closed:
            self._socket.disable_monitor()
            self._monitor.close()
            self._socket.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No further batch reaches the mirror meanwhile. It may still be emptied."""
        self._may_take.clear()
        try:
            yield
        finally:
            self._may_take.set()

    async def run(self) -> None:
        """Must have ended before `close`."""
        with watching(self._socket, self._monitor) as has_news:
            while True:
                if (frames := receive(self._socket)) is not None:
                    await self._take_live(frames)
                elif (frames := receive(self._monitor)) is not None:
                    await self._take_socket_event(parse_monitor_message(frames)["event"])
                else:
                    has_news.clear()
                    await has_news.wait()
                    self._turn_ends_s = time.monotonic() + _TURN_S
                await self._give_way()

    async def _give_way(self) -> None:
        if time.monotonic() > self._turn_ends_s:
            await asyncio.sleep(0)
            self._turn_ends_s = time.monotonic() + _TURN_S

    async def _take_socket_event(self, event: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            await self._follow_connection(is_up=True)
        elif event != zmq.EVENT_DISCONNECTED:
            self._strangers += 1
        elif self._strangers:
            self._strangers -= 1
        elif self.is_connected:
            await self._follow_connection(is_up=False)

    async def _follow_connection(self, *, is_up: bool) -> None:
        if is_up and self.source.replay is not None:
            await asyncio.sleep(_JOIN_DELAY_S)
            await self._catch_up()
        elif not is_up and self.source.replay is None:  # most likely a restart, which nothing else would show
            self.position = None
            self.lose()
        self.is_connected = is_up

    async def _take_live(self, frames: list[bytes]) -> None:
        if len(frames) < 2 or len(frames[-2]) != 8 or frames[-2][0] & 0x80:
            self.apply([None])
            return
        seq, payload = int.from_bytes(frames[-2], "big"), frames[-1]
        digest = xxh3_64_intdigest(payload)
        if self._replayed.pop(seq, None) == digest or self.position == (seq, digest):
            return
        if self.position is not None and seq <= self.position.seq:
            self._start_again()
        if seq != self._next_seq and self.source.replay is not None:
            await self._catch_up()
            if self._replayed.pop(seq, None) == digest or seq < self._next_seq:
                return
        await self._take(seq, payload, digest)

    @property
    def _next_seq(self) -> int:
        return 0 if self.position is None else self.position.seq + 1

    async def _take(self, seq: int, payload: bytes, digest: int) -> None:
        while not self._may_take.is_set():
            await self._may_take.wait()
        if seq != self._next_seq:
            self.lose()
        elif seq == 0:
            self._vouch()
        self.position = Position(seq, digest)
        self.is_amid_batch, events = True, self.decoder.decode(payload)
        while not self.apply(events, self._turn_ends_s):
            await self._give_way()
        self.is_amid_batch = False

    def _start_again(self) -> None:
        self.position = None
        self.decoder = Decoder()
        self._replayed.clear()
        self.restart()

    def _vouch(self) -> None:
        """The mirror has followed this engine from its start."""
        if self.sink.mirror.partial:
            self._forget(partial=False)

    async def _catch_up(self) -> None:
        if not await self._replay():
            self._start_again()
            await self._replay()

    async def _replay(self) -> bool:
        """Take all that the engine has kept from our last batch on. False if that batch shows another engine."""
        assert self.source.replay is not None
        unproven = self.position
        async with aclosing(replay(self._context, self.source.replay, unproven.seq if unproven else 0)) as batches:
            async for seq, payload in batches:
                digest = xxh3_64_intdigest(payload)
                if unproven is not None and (seq == _END or (seq == unproven.seq and digest != unproven.digest)):
                    return False
                unproven = None
                if seq == _END:
                    if self.position is None:
                        self._vouch()
                elif seq >= self._next_seq:
                    await self._take(seq, payload, digest)
                    self._remember(seq, digest)
                    self.sink.on_outcome("replayed", 1)
                await self._give_way()
        return True

    def _remember(self, seq: int, digest: int) -> None:
        if len(self._replayed) >= MAX_QUEUED_BATCHES:
            del self._replayed[next(iter(self._replayed))]
        self._replayed[seq] = digest


async def replay(context: Context, address: str, first_seq: int) -> AsyncGenerator[tuple[int, bytes], None]:
    """The batches that the engine has kept, and then its end marker. Stops short if the engine falls silent."""
    with open_socket(context, zmq.DEALER, address) as socket, watching(socket) as has_news:
        socket.connect(address)
        socket.send_multipart([b"", first_seq.to_bytes(8, "big")], zmq.NOBLOCK)
        seq = first_seq
        while seq != _END:
            try:
                async with asyncio.timeout(_REPLAY_TIMEOUT_S):
                    while (frames := receive(socket)) is None:
                        has_news.clear()
                        await has_news.wait()
            except TimeoutError:
                return
            *_, number, payload = [b"", *frames]  # some releases send no topic
            if len(number) != 8:
                return
            seq = int.from_bytes(number, "big")
            yield seq, payload
