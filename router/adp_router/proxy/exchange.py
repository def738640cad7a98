"""One reply on its way from an engine to a client.

The reply is written to the client's transport from the upstream connection's `data_received`, so no task wakes for a
stream's event. The request's task wakes only when the reply has ended, or when the client has fallen behind.
"""

import asyncio
from collections.abc import Callable

import httptools
from aiohttp import HttpVersion11, web
from msgspec import Struct

from adp_router.config.sections import TimeoutsConfig
from adp_router.proxy.upstream import Connection
from adp_router.request.headers import HOP_BY_HOP, OURS, REQUEST_ID, named_by_connection
from adp_router.request.rewriting import Rewriter, StreamForm
from adp_router.request.usage import TAIL_BYTES, UsageScanner

_DROPPED = HOP_BY_HOP | {REQUEST_ID}
_LENGTH = frozenset({b"content-length"})
_MAX_HEAD_BYTES = 256 * 1024
_MAX_HELD_BYTES = 64 * 1024
_OPENING_BYTES = 2048
_HOLD_HEAD_S = 1.0  # engines open a stream before its prefill, and until the client knows, it can still be moved


class Plan(Struct):
    """How to pass a reply on."""

    added_headers: bytes
    on_reply: Callable[[int], None]
    """Called with the status when the client is sent its first byte."""
    on_first_token: Callable[[], None]
    form: StreamForm
    held_statuses: frozenset[int]
    """A reply with one of these is kept from the client, because another rank may do better."""
    rewriter: Rewriter | None
    keep_alive: bool


class Exchange:
    """`ended_by` says how it ended: complete, client, client_timeout, upstream or timeout."""

    __slots__ = (
        "_awaits_first_token", "_connection", "_ends_at_close", "_has_last_event", "_has_moved", "_head_bytes",
        "_is_chunked", "_is_in_chunk", "_is_paused", "_is_steady", "_is_stream", "_is_whole", "_keeps_upstream",
        "_lines", "_moved_s", "_parser", "_passed_at_check", "_pieces", "_plan", "_protocol", "_reason", "_request",
        "_rewriter", "_takes_more", "_unsent", "_values", "_woken", "ended_by", "has_heard", "has_replied",
        "keeps_client", "on_body", "opening", "status", "usage",
    )  # fmt: skip

    def __init__(self, request: web.BaseRequest, connection: Connection, plan: Plan, now_s: float) -> None:
        self.ended_by: str | None = None
        self.status = 0
        """0 until the reply's head has come."""
        self.has_heard = False
        self.has_replied = False
        """The client has been sent something."""
        self.keeps_client = plan.keep_alive
        self.opening = b""
        self.usage = UsageScanner()
        self._request = request
        self._protocol = request.protocol
        self._connection = connection
        self._plan = plan
        self._parser: httptools.HttpResponseParser | None = None
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._reason = b""
        self._lines: list[bytes] = []
        """The headers that are passed on."""
        self._values: dict[bytes, bytes] = {}
        self._head_bytes = 0
        self._unsent = b""
        self._is_steady = False
        """All that is left to do is to send each piece as a chunk."""
        self._takes_more = False
        """The client has not been promised a length."""
        self._is_chunked = False
        self._is_stream = False
        self._ends_at_close = False
        self._has_last_event = False
        self._is_whole = False
        self._keeps_upstream = False
        self._awaits_first_token = False
        self._rewriter: Rewriter | None = None
        self._is_paused = False
        self._is_in_chunk = True
        self._passed_at_check = 0
        self._has_moved = False
        self._moved_s = now_s
        self._woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def send(self, head: bytes, body: bytes) -> None:
        """`run` must follow at once."""
        transport = self._connection.transport
        self._parser = httptools.HttpResponseParser(self)
        self._connection.reader = self
        if transport.is_closing():
            self._end("upstream")
        else:
            transport.writelines((head, body) if body else (head,))

    async def run(self) -> bool:
        """Pass on the reply. True if the upstream connection can serve another."""
        transport = self._connection.transport
        try:
            while self.ended_by is None:
                await self._woken
                if self._is_paused:
                    await self._wait_for_client()
        finally:
            self._end("client")
            self.take_passed()
            self._connection.reader = self._parser = None
            if self.ended_by == "client":  # SDKs hang up at a stream's last event, ahead of its last chunk
                self.ended_by = "complete" if self._is_stream and self._ends_with_last_event() else "client"
                self.keeps_client = False
            reusable = self._keeps_upstream and not transport.is_closing() and not transport.get_write_buffer_size()
            if not reusable:
                transport.abort()  # which is also how an engine learns that it can stop
        return reusable

    def feed(self, data: bytes) -> None:
        self._has_moved, self._connection.pass_on = True, None
        if self._connection.passed:
            self.take_passed()
        try:
            self._parser.feed_data(data)  # type: ignore[union-attr]
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._keeps_upstream = False
            self._send_rest()
            self._break_off("upstream")
            return
        pieces = self._pieces
        if not self._is_steady:
            self.has_heard = True
            self._head_bytes += 0 if self.status else len(data)
            self._send_rest()
        elif pieces:
            body = b"".join(pieces)
            pieces.clear()
            self.usage.add(body)
            self._write(b"%x\r\n%b\r\n" % (len(body), body))
        if (
            self._is_steady
            and not self._is_in_chunk
            and data.endswith(b"\r\n")
            and self._protocol.transport is not None
        ):
            self._connection.pass_on = self._protocol.transport.write

    def take_passed(self) -> None:
        if passed := self._connection.passed:
            self.usage.add(b"".join([chunk[chunk.index(b"\n") + 1 : -2] for chunk in passed]))
            passed.clear()
            self._has_moved = True
            self._mind_client()

    def feed_end(self, *, is_clean: bool) -> None:
        # Where only the close ends a reply, only a stream's last event tells it from one that was cut.
        if self._ends_at_close and is_clean and (not self._is_stream or self._has_last_event):
            self._is_whole = True
            self._send_rest()
        self._keeps_upstream = False
        self._break_off("upstream")

    def give_up(self) -> None:
        self._break_off("timeout")

    def send_held(self) -> None:
        unsent, self._unsent, self.has_replied = self._unsent, b"", True
        self._plan.on_reply(self.status)
        self._write(unsent)

    def check_time(self, now_s: float, timeouts: TimeoutsConfig) -> None:
        """Called now and then, so that an event costs neither a timer nor a look at the clock."""
        passed = len(self._connection.passed)
        if self._has_moved or passed != self._passed_at_check:
            self._has_moved, self._passed_at_check, self._moved_s = False, passed, now_s
        elif self._is_paused:
            if now_s - self._moved_s >= timeouts.client:
                self.ended_by = "client_timeout"
                if self._protocol.transport is not None:
                    self._protocol.transport.abort()
        elif now_s - self._moved_s >= (timeouts.silence if self.has_begun else timeouts.first_byte):
            self.give_up()
        elif self._is_bare_head and now_s - self._moved_s >= _HOLD_HEAD_S and self.ended_by is None:
            self.send_held()

    # The parser's callbacks.

    def on_message_begin(self) -> None:
        if self._is_whole:
            raise ValueError("a second reply to one request")
        self._reason, self._lines, self._values = b"", [], {}

    def on_status(self, reason: bytes) -> None:
        self._reason += reason

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # else it is a trailer
            self._values[key := name.lower()] = value
            if key not in _DROPPED and not key.startswith(OURS):
                self._lines.append(b"%b: %b\r\n" % (name, value))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        status = self._parser.get_status_code()
        if status >= 200:
            self.status = status
            self._unsent = self._client_head()

    def on_chunk_header(self) -> None:
        self._is_in_chunk = True

    def on_chunk_complete(self) -> None:
        self._is_in_chunk = False

    def on_message_complete(self) -> None:
        if self.status:
            assert self._parser is not None
            self._is_whole, self._is_steady = True, False
            self._keeps_upstream = self._parser.should_keep_alive()

    @property
    def _is_bare_head(self) -> bool:
        return self._awaits_first_token and not self.has_replied and not self.opening

    @property
    def has_begun(self) -> bool:
        return bool(self.opening) and not self._awaits_first_token

    def _ends_with_last_event(self) -> bool:
        tail, marks = self.usage.tail, self._plan.form.end_marks
        is_at_end = self.status == 200 and tail.endswith(b"\n\n")
        return is_at_end and any(mark and mark in tail[tail.rfind(b"\n\n", 0, -2) + 1 :] for mark in marks)

    def _client_head(self) -> bytes:
        values = self._values
        has_length = b"content-length" in values
        self._ends_at_close = not has_length and b"chunked" not in values.get(b"transfer-encoding", b"").lower()
        self._is_stream = values.get(b"content-type", b"").lower().startswith(b"text/event-stream")
        self._awaits_first_token = self._is_stream and self.status == 200
        dropped = named_by_connection(values[b"connection"]) - _LENGTH if b"connection" in values else None
        if self.status == 200 and self._plan.rewriter is not None:
            self._rewriter, has_length, dropped = self._plan.rewriter, False, _LENGTH.union(dropped or ())
        lines = self._lines
        if dropped:
            lines = [line for line in lines if line.partition(b":")[0].lower() not in dropped]
        is_modern = self._request.version >= HttpVersion11
        self._takes_more = not has_length and self.status not in (204, 304)
        self._is_chunked = self._takes_more and is_modern
        self.keeps_client &= is_modern and self._request.keep_alive
        return b"HTTP/1.1 %d %b\r\n%b%b%b%b\r\n" % (
            self.status,
            self._reason,
            b"".join(lines),
            self._plan.added_headers,
            b"transfer-encoding: chunked\r\n" if self._is_chunked else b"",
            b"" if self.keeps_client else b"connection: close\r\n",
        )

    def _send_rest(self) -> None:
        """All that `feed` does not do itself: the head, the first token, other framings and the end."""
        if self.ended_by is not None:
            return
        if self._head_bytes > _MAX_HEAD_BYTES and not self.status:
            self._end("upstream")
        if self.ended_by is not None or not self.status:
            return
        body = b"".join(self._pieces)
        self._pieces.clear()
        self.usage.tail += body
        is_first_token = self._awaits_first_token and bool(body) and self._plan.form.first_token_mark in self.usage.tail
        if self._ends_at_close and not self._has_last_event:
            self._has_last_event = any(mark in self.usage.tail for mark in self._plan.form.end_marks)
        if len(self.usage.tail) > TAIL_BYTES:
            self.usage.trim()
        self.opening += body[: _OPENING_BYTES - len(self.opening)]
        if self._rewriter is not None:
            body = self._rewriter.feed(body) + (self._rewriter.rest() if self._is_whole else b"")
        if self._is_chunked:
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + (b"0\r\n\r\n" if self._is_whole else b"")
        if not self.has_replied:
            self._unsent += body
            is_held = self.status in self._plan.held_statuses or (self._is_bare_head and not self._is_whole)
            if not is_held or len(self._unsent) > _MAX_HELD_BYTES:
                self.send_held()
        elif body:
            self._write(body)
        if is_first_token:
            self._awaits_first_token = False
            self._plan.on_first_token()
        if self._is_whole:
            self._end("complete")
        else:
            is_plain = self._is_chunked and self.has_replied and self._rewriter is None and not self._ends_at_close
            self._is_steady = is_plain and self.has_begun and not self.ended_by

    def _break_off(self, by: str) -> None:
        """End a reply that is not whole. A stream says so, as a client may overlook a broken connection."""
        self.take_passed()
        is_told = self.usage.tail.endswith(self._plan.form.cut_event)  # by a sidecar
        if self.ended_by is None and self.has_replied and self._is_stream and self._takes_more and not is_told:
            is_between_events = self._rewriter is not None or not self.opening or self.usage.tail.endswith(b"\n\n")
            event = (b"" if is_between_events else b"\n\n") + self._plan.form.cut_event
            self._write(b"%x\r\n%b\r\n" % (len(event), event) if self._is_chunked else event)
        self._end(by)

    def _write(self, data: bytes) -> None:
        try:
            self._protocol.transport.write(data)  # type: ignore[union-attr]
        except (AttributeError, RuntimeError):  # it has gone, or is closed
            self._end("client")
        self._mind_client()

    def _mind_client(self) -> None:
        if self._protocol.writing_paused and not self._is_paused and self.ended_by is None:
            self._is_paused = True
            if not self._connection.transport.is_closing():
                self._connection.transport.pause_reading()
            self._wake()

    async def _wait_for_client(self) -> None:
        try:
            await self._request.writer.drain()
        except ConnectionError:
            self._end("client")
        self._is_paused, self._has_moved = False, True
        self._woken = asyncio.get_running_loop().create_future()
        if not self._connection.transport.is_closing():
            self._connection.transport.resume_reading()

    def _end(self, by: str) -> None:
        self._is_steady, self._connection.pass_on = False, None
        if self.ended_by is None:
            self.ended_by = by
            self._wake()

    def _wake(self) -> None:
        if not self._woken.done():
            self._woken.set_result(None)
