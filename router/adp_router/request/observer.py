"""Follows a reply's body without parsing its events: its first token, its errors, its end and its usage."""

import re

from adp_router.messages.bills import Delivered
from adp_router.messages.results import Usage
from adp_router.prompts.apis import Api
from adp_router.request.rewriting import STREAM_FORMS, StreamForm
from adp_router.request.usage import TAIL_BYTES, UsageScanner

_OPENING_BYTES = 2048
_RESPONSES = STREAM_FORMS[Api.RESPONSES]
# A model's own text has its line ends escaped, so each of these starts a line of the stream itself.
_ERROR_EVENT = re.compile(
    rb'\n(?:event: ?(?:error|response\.failed)\r?\n|error: ?\{|data: ?\{\s*"(?:error"\s*:\s*[{"]'
    rb'|(?:object|type)"\s*:\s*"(?:error|response\.failed)"))'
)


class ReplyObserver(UsageScanner):
    """Give it each piece by `observe`, or by the cheaper `add` once the reply has begun."""

    __slots__ = ("_first_output", "_form", "has_begun", "has_error", "opening")

    def __init__(self, form: StreamForm, *, is_stream: bool) -> None:
        super().__init__(is_stream=is_stream, echoes=form is _RESPONSES)
        self.opening = b""
        self.has_begun = False
        """A stream has had its first token, or any other reply its first byte."""
        self.has_error = False
        self._first_output = 0
        """The count of events, up to and with the first that carried output."""
        self._form = form

    def observe(self, data: bytes) -> None:
        self.opening += data[: _OPENING_BYTES - len(self.opening)]
        self.tail += data
        if not self._is_stream:
            self.has_begun = True
        elif not self.has_begun:
            lines = b"\n" + self.tail
            self._find_error(lines)
            if not self.has_error and (output := self._form.output.search(lines)):
                self.has_begun, self._first_output = True, self._events_up_to(output)
        if len(self.tail) > TAIL_BYTES:
            self.trim()

    def delivered(self, whole: Usage | None) -> Delivered:
        """Of a reply that has begun. `whole` is its usage, if it came to its end."""
        prompt, cached, output, _ = whole or self.result()
        if whole is None:  # a stream may open with a usage that counts no output yet, as Messages does
            is_stale = b'"message_start"' in self.opening and b'"message_delta"' not in self.tail
            output = None if is_stale else output or None
        events = 0
        if output is None and self._is_stream:
            later = self._events_before(len(self.tail)) - self._first_output
            events = 1 + max(later - self.has_last_event() - self.has_error, 0)
        return Delivered(prompt or None, cached if prompt else None, output, events)

    def finds_error(self) -> bool:
        self._find_error(self.tail)
        return self.has_error

    def has_last_event(self) -> bool:
        return any(mark in self.tail for mark in self._form.end_marks)

    def ends_with_last_event(self) -> bool:
        last = self.tail[self.tail.rfind(b"\n\n", 0, -2) + 1 :]
        return self.tail.endswith(b"\n\n") and any(mark and mark in last for mark in self._form.end_marks)

    def _events_up_to(self, output: re.Match[bytes]) -> int:
        """An event is counted by its data line, which follows its name and may not have come yet."""
        return self._events_before(output.end() - 1) + output[0].startswith(b"\nevent")

    def _scan(self, end: int) -> None:
        super()._scan(end)
        if self._is_stream:
            self._find_error(self.tail)

    def _find_error(self, events: bytes | bytearray) -> None:
        may_have = events.rfind(b"error") >= 0 or events.rfind(b".failed") >= 0  # twice as fast as `in`
        if may_have and _ERROR_EVENT.search(events):
            self.has_error = True
