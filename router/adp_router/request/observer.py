"""Follows a reply's body without parsing its events: its first token, its errors, its end and its usage."""

import re

from adp_router.request.rewriting import StreamForm
from adp_router.request.usage import TAIL_BYTES, UsageScanner

_OPENING_BYTES = 2048
# A model's own text has its line ends escaped, so each of these starts a line of the stream itself.
_ERROR_EVENT = re.compile(
    rb'\n(?:event: ?(?:error|response\.failed)\r?\n|error: ?\{|data: ?\{\s*"(?:error"\s*:\s*[{"]'
    rb'|(?:object|type)"\s*:\s*"(?:error|response\.failed)"))'
)


class ReplyObserver(UsageScanner):
    """Give it each piece by `observe`, or by the cheaper `add` once the reply has begun."""

    __slots__ = ("_form", "_is_stream", "has_begun", "has_error", "opening")

    def __init__(self, form: StreamForm, *, is_stream: bool) -> None:
        self.tail, self._counts, self._events = bytearray(), {}, 0
        self.opening = b""
        self.has_begun = False
        """A stream has had its first token, or any other reply its first byte."""
        self.has_error = False
        self._form = form
        self._is_stream = is_stream

    def observe(self, data: bytes) -> None:
        self.opening += data[: _OPENING_BYTES - len(self.opening)]
        self.tail += data
        if not self._is_stream:
            self.has_begun = True
        elif not self.has_begun:
            lines = b"\n" + self.tail
            self._find_error(lines)
            self.has_begun = not self.has_error and self._form.output.search(lines) is not None
        if len(self.tail) > TAIL_BYTES:
            self.trim()

    def finds_error(self) -> bool:
        self._find_error(self.tail)
        return self.has_error

    def has_last_event(self) -> bool:
        return any(mark in self.tail for mark in self._form.end_marks)

    def ends_with_last_event(self) -> bool:
        last = self.tail[self.tail.rfind(b"\n\n", 0, -2) + 1 :]
        return self.tail.endswith(b"\n\n") and any(mark and mark in last for mark in self._form.end_marks)

    def _scan(self, end: int) -> None:
        super()._scan(end)
        if self._is_stream:
            self._find_error(self.tail)

    def _find_error(self, events: bytes | bytearray) -> None:
        if (b"error" in events or b".failed" in events) and _ERROR_EVENT.search(events):
            self.has_error = True
