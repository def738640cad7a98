"""Finds the engine's token counts in a reply without parsing its events."""

import re

from adp_router.messages.results import Usage
from adp_router.request.nesting import Nesting
from adp_router.transfer.usage import USAGE_OBJECT

TAIL_BYTES = 6 * 1024
_AROUND_BYTES = 1024

# A key in a model's own text has its quotes escaped, so these match only real keys.
_USAGE = b'"usage":'
_EVENT = b"\ndata:"
_COUNT = re.compile(
    rb'"((?:prompt|input|cached|cache_read_input|cache_creation_input|completion|output)_tokens)"\s*:\s*(\d{1,9})\b'
)
_RESPONSE_ID = re.compile(rb'"id"\s*:\s*"([\w.:-]{1,200})"')


class UsageScanner:
    """Keeps the end of a body as `tail`."""

    __slots__ = ("_counts", "_events", "_is_stream", "_nesting", "_read", "tail")

    def __init__(self, *, is_stream: bool = True, echoes: bool = False) -> None:
        """A reply that `echoes` holds the client's own JSON, such as its tools, before its usage or after it."""
        self.tail = bytearray()
        self._is_stream = is_stream
        self._counts: dict[bytes, bytes] = {}
        self._nesting = Nesting(restarts=is_stream) if echoes else None
        self._read = 0
        """How much of the tail the nesting has had."""
        self._events = 0

    def add(self, data: bytes) -> None:
        self.tail += data
        if len(self.tail) > TAIL_BYTES:
            self.trim()

    def trim(self) -> None:
        self._scan(len(self.tail) - _AROUND_BYTES)
        cut = len(self.tail) - _AROUND_BYTES - len(_USAGE)
        self._events = self._events_before(cut + len(_EVENT) - 1)
        if self._nesting is not None:
            self._nesting.feed(bytes(self.tail[self._read : cut]))
            self._read = max(self._read - cut, 0)
        del self.tail[:cut]

    def result(self) -> Usage:
        self._scan(len(self.tail))
        if self._counts:
            return _usage_of(self._counts)
        return Usage(events=self._events_before(len(self.tail)) or None)

    def _events_before(self, end: int) -> int:
        return self._events + self.tail.count(_EVENT, 0, end)

    def _scan(self, end: int) -> None:
        """Read the last usage that starts before `end`, and for a stream of Messages also the one before it.

        In a whole reply of Messages, an earlier one is part of a tool's input.
        """
        if self._nesting is not None:
            self._scan_outermost(self._nesting, end)
            return
        if (end := self.tail.rfind(_USAGE, 0, end)) < 0:
            return
        found = dict(_COUNT.findall(self.tail, end, end + _AROUND_BYTES))
        is_all = b"prompt_tokens" in found or (found and not self._is_stream)
        if not is_all and (end := self.tail.rfind(_USAGE, 0, end)) >= 0:
            found = dict(_COUNT.findall(self.tail, end, end + _AROUND_BYTES)) | found
        self._counts = found if found and not self._is_stream else self._counts | found

    def _scan_outermost(self, nesting: Nesting, end: int) -> None:
        """The engine's usage is a key of the response, which an event holds. Any that lies deeper is the client's."""
        at = self._read - 1
        while (at := self.tail.find(_USAGE, at + 1, max(end, 0))) >= 0:
            nesting.feed(bytes(self.tail[self._read : at]))
            self._read = at
            if nesting.depth <= 1 + self._is_stream and (found := USAGE_OBJECT.match(self.tail, at)):
                self._counts = dict(_COUNT.findall(bytes(found[0])))


def _usage_of(found: dict[bytes, bytes]) -> Usage:
    counts = {name: int(digits) for name, digits in found.items()}
    read = counts.get(b"cache_read_input_tokens")
    output = counts.get(b"completion_tokens", counts.get(b"output_tokens"))
    if read is not None and b"input_tokens" in counts:  # Messages leaves the cached tokens out of its input
        return Usage(counts[b"input_tokens"] + read + counts.get(b"cache_creation_input_tokens", 0), read, output)
    return Usage(counts.get(b"prompt_tokens", counts.get(b"input_tokens")), counts.get(b"cached_tokens"), output)


def response_id(opening: bytes) -> str | None:
    found = _RESPONSE_ID.search(opening)
    return found[1].decode() if found else None
