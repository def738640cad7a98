"""With `request_usage`, asks an engine for a stream's usage and keeps that from a client that did not ask."""

import re

from adp_router.messages.errors import RefusedError
from adp_router.request.bodies import parse, raw_fields
from adp_router.request.members import join_members

_MAX_EVENT_BYTES = 2**20
_USAGE_EVENT = re.compile(rb'^data: ?\{[^\n]*"choices": ?\[\][^\n]*\n\r?\n', re.MULTILINE)


def ask_for_usage(body: bytes) -> bytes | None:
    """The body with `stream_options.include_usage` set. None unless it asks for a stream with no usage."""
    fields = raw_fields(body) or {}
    try:
        options = parse(bytes(fields["stream_options"])) if "stream_options" in fields else None
    except RefusedError:
        return None
    if bytes(fields.get("stream", b"")) != b"true" or not isinstance(options, dict | None):
        return None
    if options and options.get("include_usage"):
        return None
    if "stream_options" not in fields and b"\0" not in body[:4]:  # UTF-16 and UTF-32 have a zero there
        return body.replace(b"{", b'{"stream_options":{"include_usage":true},', 1)
    wanted = (options or {}) | {"include_usage": True}
    wanted.pop("continuous_usage_stats", None)  # it had no effect before, and would put usage in every event
    return join_members(fields | {"stream_options": wanted})


class UsageRemover:
    """Takes the event that carries only usage out of a stream whose client did not ask for it."""

    def __init__(self) -> None:
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """Gives whole events only, as a part of one could be the start of that event."""
        data = self._held + data
        end = len(data)
        if not data.endswith(b"\n\n") and end < _MAX_EVENT_BYTES:
            end = max(data.rfind(blank) + len(blank) if blank in data else 0 for blank in (b"\n\n", b"\n\r\n"))
        whole, self._held = data[:end], data[end:]
        if b"[]" not in whole:
            return whole
        return _USAGE_EVENT.sub(lambda event: b"" if b'"prompt_tokens"' in event[0] else event[0], whole)

    def rest(self) -> bytes:
        return self._held
