"""Follows the numbered event batches that a vLLM or SGLang rank publishes over ZMQ.

The stream has no heartbeat and does not name its process. So each time the connection comes up, the feed asks the
replay socket for the last batch that it saw: the same bytes prove the same engine, and bring what was missed.

An engine sends a whole replay at once, and silently drops what its socket cannot queue. So a long replay may have holes
or lack its end, and the feed asks again from where it stands.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from enum import Enum, auto
from itertools import chain, islice
from typing import NamedTuple

import zmq
from xxhash import xxh3_64_intdigest

from adp_router.engines.addresses import EventSource
from adp_router.engines.events import Decoder
from adp_router.engines.feed import Feed, Sink
from adp_router.engines.zmq_replay import END, Context, replay
from adp_router.engines.zmq_subscriber import Subscriber
from adp_router.engines.zmtp import UNNUMBERED, Batches, Link
from adp_router.telemetry.shortage import is_shortage

_SURE_BATCHES = 500  # a socket queues 1,000 messages by default, so none of a shorter replay is dropped
_MAX_REPLAYS = 256  # for one catching up
_MAX_DIGESTS = 20_000
_JOIN_DELAY_S = 0.05  # for the subscription to reach the publisher, so that no batch falls between replay and stream
_TURN_S = 0.001


class Position(NamedTuple):
    """The last batch that the mirror has taken in."""

    seq: int
    digest: int


class _Replayed(Enum):
    ALL = auto()
    SOME = auto()
    NOTHING = auto()
    ANOTHER_ENGINE = auto()


class ZmqFeed(Feed):
    def __init__(self, sink: Sink, source: EventSource, context: Context) -> None:
        """Raises `zmq.ZMQError` if the address cannot be used."""
        super().__init__(sink)
        self.source = source
        self.position: Position | None = None
        self.decoder = Decoder()
        self.is_amid_batch = False
        """The mirror holds only part of the batches up to `position`."""
        self._may_take = asyncio.Event()
        self._may_take.set()
        self._turn_ends_s = 0.0
        self._context = context
        self._replayed: dict[int, int] = {}
        """Digests of replayed batches, which the stream may bring again."""
        self._passed_over = range(0)
        """Batches that were too old for a replay. A backlog in the stream may still bring them, which is no restart."""
        self._left_over: list[Batches] = []
        try:
            self._subscriber = Subscriber(source.address, context, bind=source.bind)
        except OSError as error:
            raise zmq.ZMQError(error.errno) from error

    def close(self) -> None:
        self._subscriber.close()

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
        while True:
            news = self._left_over.pop(0) if self._left_over else self._subscriber.receive()
            if news is None:
                await self._subscriber.wait()
                self._turn_ends_s = time.monotonic() + _TURN_S
                continue
            if isinstance(news, Batches):
                await self._take_live(*news)
            elif news is Link.UP or self.is_connected:
                await self._follow_connection(is_up=news is Link.UP)
            await self._give_way()

    async def _give_way(self) -> None:
        if time.monotonic() > self._turn_ends_s:
            await asyncio.sleep(0)
            self._turn_ends_s = time.monotonic() + _TURN_S

    async def _follow_connection(self, *, is_up: bool) -> None:
        self._passed_over = range(0)
        try:
            if is_up and self.source.replay is not None:
                await asyncio.sleep(_JOIN_DELAY_S)
                await self._catch_up()
            elif not is_up and self.source.replay is None:  # most likely a restart, which nothing else would show
                self.position = None
                self.lose()
        finally:  # the event does not come again for a feed that is restarted
            self.is_connected = is_up

    async def _take_live(self, first_seq: int, payloads: list[bytes]) -> None:
        """From where the batches simply follow on, they are taken together."""
        for at, payload in enumerate(payloads):
            seq = first_seq + at
            follows_on = seq == self._next_seq and not self._replayed
            try:
                if follows_on:
                    await self._take(seq, payloads[at:])
                    return
                if seq == UNNUMBERED:
                    self.apply([None])
                else:
                    await self._take_out_of_turn(seq, payload)
            except Exception:  # the mirror will be emptied. Any batch may be to blame, so the rest come again, alone
                if follows_on:
                    self.position = Position(seq, xxh3_64_intdigest(payload))
                self._left_over += [Batches(later, [one]) for later, one in enumerate(payloads[at + 1 :], seq + 1)]
                raise
            await self._give_way()

    async def _take_out_of_turn(self, seq: int, payload: bytes) -> None:
        if seq in self._passed_over:
            return
        self._passed_over = range(0)
        digest = xxh3_64_intdigest(payload)
        if self._replayed.pop(seq, None) == digest or self.position == (seq, digest):
            return
        if self.position is not None and seq <= self.position.seq:
            self._start_again()
        if seq != self._next_seq and self.source.replay is not None:
            await self._catch_up()
            if self._replayed.pop(seq, None) == digest or seq < self._next_seq:
                return
        if self._replayed:  # the stream has passed them all
            self._replayed.clear()
        await self._take(seq, [payload])

    @property
    def _next_seq(self) -> int:
        return 0 if self.position is None else self.position.seq + 1

    async def _take(self, seq: int, payloads: list[bytes]) -> None:
        """The batches from `seq` on."""
        while not self._may_take.is_set():
            await self._may_take.wait()
        if seq != self._next_seq:
            self.lose()
        elif seq == 0:
            self._vouch()
        self.position = Position(seq + len(payloads) - 1, xxh3_64_intdigest(payloads[-1]))
        self.is_amid_batch = True  # it stays so after a failure, when nothing is worth a snapshot
        events = rest = self.decoder.decode(*payloads)
        while not self.apply(events, self._turn_ends_s) and (ahead := list(islice(rest, 1))):
            await self._give_way()
            events = chain(ahead, rest)
        self.is_amid_batch = False

    def _start_again(self) -> None:
        self.position = None
        self.decoder = Decoder()
        self._replayed.clear()
        self._passed_over = range(0)
        self.restart()

    def _vouch(self) -> None:
        """The mirror has followed this engine from its start."""
        if self.sink.mirror.partial:
            self._forget(partial=False)

    async def _catch_up(self) -> None:
        for _ in range(_MAX_REPLAYS):
            self.is_replaying = True
            try:
                replayed = await self._replay()
            except zmq.ZMQError as error:
                if not is_shortage(OSError(error.errno, error.strerror)):
                    raise
                break
            finally:
                self.is_replaying = False
            match replayed:
                case _Replayed.ALL:
                    return
                case _Replayed.ANOTHER_ENGINE:
                    self._start_again()
                case _Replayed.NOTHING:
                    break
        self.lose()

    async def _replay(self) -> _Replayed:
        """Take what the engine has kept from our last batch on, up to the first hole."""
        assert self.source.replay is not None
        unproven, taken = self.position, 0
        async with aclosing(replay(self._context, self.source.replay, unproven.seq if unproven else 0)) as batches:
            async for seq, payload in batches:
                digest = xxh3_64_intdigest(payload)
                if unproven is not None and (seq == END or (seq == unproven.seq and digest != unproven.digest)):
                    return _Replayed.ANOTHER_ENGINE
                unproven = None
                if seq == END:
                    if self.position is None:
                        self._vouch()
                    return _Replayed.ALL if taken < _SURE_BATCHES else _Replayed.SOME
                if taken and seq > self._next_seq:  # a hole that is still there the next time is a gap
                    break
                if seq > self._next_seq:
                    self._passed_over = range(seq)
                if seq >= self._next_seq:
                    await self._take(seq, [payload])
                    self._remember(seq, digest)
                    self.sink.on_outcome("replayed", 1)
                    taken += 1
                await self._give_way()
        return _Replayed.SOME if taken else _Replayed.NOTHING

    def _remember(self, seq: int, digest: int) -> None:
        if len(self._replayed) >= _MAX_DIGESTS:
            del self._replayed[next(iter(self._replayed))]
        self._replayed[seq] = digest
