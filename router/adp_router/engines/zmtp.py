"""A subscriber's side of ZMTP 3.0, ZeroMQ's wire protocol, with no I/O: bytes go in, and numbered batches come out.

libzmq hands over each message from a thread of its own, frame by frame, and that alone costs more than a block may.
Here one read brings all the messages that have come, and one call of a kernel finds them.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from adp_policies.compiled import kernel
from adp_router.engines.integers import BYTES, Bytes

MAX_BATCH_BYTES = 64 * 2**20
UNNUMBERED = -1

_MORE, _LONG, _COMMAND = 1, 2, 4
_MAX_FRAMES = 16  # in a message; the engines send three
_MAX_COMMAND_BYTES = 2**16
_BATCHES_AT_ONCE = 128
_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\x00")
_MECHANISM = slice(12, 32)
_READY, _PING, _PONG = b"\x05READY", b"\x04PING", b"\x04PONG"
_SOCKET_TYPE = b"\x0bSocket-Type"
_PUBLISHERS = (b"\x00\x00\x00\x03PUB", b"\x00\x00\x00\x04XPUB")
_SUBSCRIBE_TO_ALL = b"\x00\x01\x01"


class ProtocolError(Exception):
    """The peer is no publisher, or has sent too much at once."""


class Batches(NamedTuple):
    """With numbers that follow on from `seq`. A message that has no number comes alone, as `UNNUMBERED`."""

    seq: int
    payloads: list[bytes]


NO_BATCHES = Batches(UNNUMBERED, [])
"""Something was read, and there may be more."""


class Link(Enum):
    UP = auto()
    DOWN = auto()


@kernel(BYTES, types.int64)
def _frame(data: Bytes, at: int) -> tuple[int, int]:
    """Where its body starts and ends, or else where its header does. Either may be beyond the data."""
    start, size = at + (9 if at < len(data) and data[at] & _LONG else 2), 0
    if start <= len(data):
        for byte in range(at + 1, start):
            size = min(size << 8 | data[byte], MAX_BATCH_BYTES + 1)
    return start, start + size


@kernel(BYTES, types.int64)
def _scan(data: Bytes, at: int) -> tuple[int, NDArray[np.int64], int, int]:
    """The whole messages from `at` on, while their numbers follow on, and up to a command.

    Gives the first number, and where each payload starts and ends. With none, it also matters where the frame starts
    and ends at which it has stopped.
    """
    bounds = np.empty(2 * _BATCHES_AT_ONCE, np.int64)
    first, seq, count, frames, began, end = UNNUMBERED, UNNUMBERED, 0, 0, at, at
    while count < _BATCHES_AT_ONCE:
        start, end = _frame(data, at)
        if frames == _MAX_FRAMES or end - began > MAX_BATCH_BYTES:
            end = began + MAX_BATCH_BYTES + 1
            break
        if end > len(data) or data[at] & _COMMAND:
            break
        if data[at] & _MORE:
            seq, frames = UNNUMBERED, frames + 1
            if end - start == 8 and data[start] < 0x80:
                seq = 0
                for byte in range(start, end):
                    seq = seq << 8 | data[byte]
        else:
            if not count:
                first = seq
            elif first == UNNUMBERED or seq == UNNUMBERED or seq - first != count:
                break
            bounds[2 * count], bounds[2 * count + 1] = start, end
            seq, count, frames, began = UNNUMBERED, count + 1, 0, end
        at = end
    return first, bounds[: 2 * count], at, end


class Session:
    """One connection's. It subscribes to every topic."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        self.is_up = False
        self._send = send
        self._is_greeted = False
        self._data, self._at = b"", 0
        self._unfinished = bytearray()
        self._missing = len(_GREETING)
        """The bytes that have to come before there is more to read."""

    def greet(self) -> None:
        self._send(_GREETING)

    def feed(self, data: bytes) -> None:
        """Only once `read` has given None."""
        self._missing -= len(data)
        if self._missing > 0:
            self._unfinished += data
        else:
            self._data, self._at = b"".join((self._unfinished, data)) if self._unfinished else data, 0
            self._unfinished.clear()

    def read(self) -> Batches | Link | None:
        """None if it needs more data. A command gives no batches. Raises `ProtocolError`."""
        data, at = self._data, self._at
        if at == len(data):
            self._data, self._at = b"", 0
            return None
        if not self._is_greeted:
            return self._read_greeting()
        if data[at] & _COMMAND:
            return self._read_command()
        if not self.is_up:
            raise ProtocolError
        seq, found, stop, end = _scan(np.frombuffer(data, np.uint8), at)
        if bounds := found.tolist():
            self._at = bounds[-1]
            return Batches(seq, [data[start:until] for start, until in zip(bounds[::2], bounds[1::2], strict=True)])
        if end <= len(data) and data[stop] & _COMMAND and end - at <= _MAX_COMMAND_BYTES:
            # libzmq may send a heartbeat between the frames of a message. Put first, it is read like any other.
            self._data, self._at = b"".join((data[stop:end], data[at:stop], data[end:])), 0
            return self._read_command()
        self._wait_for(end, MAX_BATCH_BYTES)
        return None

    def _wait_for(self, end: int, most_bytes: int) -> None:
        if end - self._at > most_bytes or end <= len(self._data):
            raise ProtocolError
        self._unfinished += memoryview(self._data)[self._at :]
        self._missing = end - len(self._data)
        self._data, self._at = b"", 0

    def _read_greeting(self) -> Batches | Link | None:
        data = self._data
        if data[0] != 0xFF or not data[9] & 1 or data[10] < 3 or data[_MECHANISM] != _GREETING[_MECHANISM]:
            raise ProtocolError
        self._is_greeted, self._at = True, len(_GREETING)
        self._command(_READY + _SOCKET_TYPE + b"\x00\x00\x00\x03SUB")
        return self.read()

    def _read_command(self) -> Batches | Link | None:
        start, end = _frame(np.frombuffer(self._data, np.uint8), self._at)
        if end > len(self._data):
            self._wait_for(end, _MAX_COMMAND_BYTES)
            return None
        command, self._at = self._data[start:end], end
        if self.is_up:
            if command.startswith(_PING):
                self._command(_PONG + command[len(_PING) + 2 :][:16])  # its context, after its time to live
            return NO_BATCHES
        if not command.startswith(_READY) or not command.partition(_SOCKET_TYPE)[2].startswith(_PUBLISHERS):
            raise ProtocolError
        self._send(_SUBSCRIBE_TO_ALL)
        self.is_up = True
        return Link.UP

    def _command(self, body: bytes) -> None:
        self._send(bytes((_COMMAND, len(body))) + body)
