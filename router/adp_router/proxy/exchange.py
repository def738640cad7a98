"""One attempt's reply on its way from an endpoint to the client.

The reply is written to the client's transport from the upstream connection's `data_received`, so no task wakes for a
stream's event. The request's task wakes only when the reply has ended, or when the client has fallen behind.
"""

import asyncio
from collections.abc import Callable
from math import inf

import httptools
from msgspec import Struct

from adp_router.config.sections import TimeoutsConfig
from adp_router.proxy.client_stream import ClientStream
from adp_router.proxy.reply_parser import ReplyParser
from adp_router.proxy.upstream import Connection
from adp_router.request.observer import ReplyObserver
from adp_router.request.outcomes import is_event_stream
from adp_router.request.rewriting import Rewriter, StreamForm

_MAX_HEAD_BYTES = 256 * 1024
_MAX_HELD_BYTES = 64 * 1024
_MAX_COPIED_BYTES = 16 * 1024  # up to here, joining a head and its body costs less than a gathered write
_HOLD_S = 1.0  # engines open a stream before its prefill, and may yet fail it


class Plan(Struct):
    """How to pass a reply on."""

    added_headers: bytes
    on_first_token: Callable[[], None]
    form: StreamForm
    rewriter: Rewriter | None
    keep_alive: bool
    max_withheld_bytes: int = 0
    """If set, the reply is the router's own to read. The client gets it only by `release`."""
    head_by_s: float = inf


class Exchange:
    """Holds a reply back until it has begun well. One that fails is the client's only if no other does better.

    `ended_by` says how it ended: complete, client, client_timeout, upstream, timeout or recall.
    """

    __slots__ = (
        "_connection", "_ends_at_close", "_has_last_event", "_has_moved", "_held", "_held_since_s", "_is_paused",
        "_is_steady", "_moved_s", "_passed_at_check", "_plan", "_rewriter", "_woken", "client", "ended_by",
        "has_flowed", "heard_bytes", "is_passing", "is_stream", "observer", "reply", "was_paused",
    )  # fmt: skip

    observer: ReplyObserver
    """From the reply's head on."""

    def __init__(self, client: ClientStream, connection: Connection, plan: Plan, now_s: float) -> None:
        self.client = client
        self.reply = ReplyParser()
        self.ended_by: str | None = None
        self.heard_bytes = 0
        """Before the reply's head was whole."""
        self.is_stream = self.is_passing = self.was_paused = self.has_flowed = False
        self._connection = connection
        self._plan = plan
        self._held = b""
        self._held_since_s = inf
        self._rewriter: Rewriter | None = None
        self._is_steady = False
        """All that is left to do is to send each piece as a chunk."""
        self._ends_at_close = self._has_last_event = self._is_paused = self._has_moved = False
        self._passed_at_check = 0
        self._moved_s = now_s
        self._woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def has_begun(self) -> bool:
        return bool(self.reply.status) and self.observer.has_begun

    @property
    def withheld(self) -> bytes:
        return self._held

    def answer_with(self, body: bytes, *, is_stream: bool) -> None:
        """In place of a whole reply that was withheld."""
        kind = b"text/event-stream" if is_stream else b"application/json"
        self.reply.headers, self.reply.lines = {}, [b"content-type: %b\r\n" % kind]
        self._held, self.is_stream = body, is_stream
        self.release()

    def send(self, head: bytes, body: bytes) -> None:
        """`run` must follow at once."""
        transport = self._connection.transport
        self._connection.reader = self
        if transport.is_closing():
            self.end("upstream")
        elif len(body) < _MAX_COPIED_BYTES:
            transport.write(head + body)
        else:
            transport.writelines((head, body))

    async def run(self) -> bool:
        """Pass on the reply. True if the upstream connection can serve another."""
        connection, transport = self._connection, self._connection.transport
        try:
            while self.ended_by is None:
                await self._woken
                if self._is_paused:
                    await self._wait_for_client()
        finally:
            if self.ended_by is None:
                self.end("client")
            connection.reader = connection.pass_on = None
            del self.reply.parser
            if (
                self.ended_by == "client"
                and self.is_stream
                and self.is_passing
                and self.observer.ends_with_last_event()
            ):
                self.ended_by = "complete"  # SDKs hang up at a stream's last event, ahead of its last chunk
            reusable = self.reply.keeps_connection and not (transport.is_closing() or transport.get_write_buffer_size())
            if not reusable:
                transport.abort()  # which is also how an engine learns that it can stop
        return reusable

    def feed(self, data: bytes) -> None:
        reply, connection = self.reply, self._connection
        self._has_moved, connection.pass_on = True, None
        if connection.passed:
            self.take_passed()
        had_head, is_valid = reply.status, True
        try:
            reply.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            is_valid = reply.keeps_connection = False
        if not had_head:
            self.heard_bytes += len(data)
            is_valid &= bool(reply.status) or self.heard_bytes <= _MAX_HEAD_BYTES
            if reply.status:
                self._take_head()
        if self._is_steady and not reply.is_whole:
            if body := b"".join(reply.pieces):
                reply.pieces.clear()
                self.observer.add(body)
                self.client.write(b"", body)
                self._mind_client()
        elif reply.status and self.ended_by is None:
            self._take_body()
        if not is_valid:
            self.end("upstream")
        elif self._is_steady and not reply.is_in_chunk and data.endswith(b"\r\n") and self.client.protocol.transport:
            connection.pass_on = self.client.protocol.transport.write

    def take_passed(self) -> None:
        passed = self._connection.passed
        self.observer.add(b"".join(passed))
        passed.clear()
        self._has_moved = True
        self._mind_client()

    def feed_end(self, *, is_clean: bool) -> None:
        # Where only the close ends a reply, only a stream's last event tells it from one that was cut.
        if self._ends_at_close and is_clean and (not self.is_stream or self._has_last_event) and not self.ended_by:
            self.reply.is_whole = True
            self._take_body()
        self.reply.keeps_connection = False
        self.end("upstream")

    def check_time(self, now_s: float, timeouts: TimeoutsConfig) -> None:
        """Called now and then, so that an event costs neither a timer nor a look at the clock."""
        passed, has_begun = len(self._connection.passed), self.has_begun
        if self._has_moved or passed != self._passed_at_check:
            self._has_moved, self._passed_at_check, self._moved_s, self.has_flowed = False, passed, now_s, has_begun
        elif self._is_paused:
            if now_s - self._moved_s >= timeouts.client:
                self.ended_by = "client_timeout"
                if self.client.protocol.transport is not None:
                    self.client.protocol.transport.abort()
        elif now_s - self._moved_s >= (timeouts.silence if has_begun else timeouts.first_byte):
            self.end("timeout")
        if now_s >= self._plan.head_by_s and not self.reply.status:
            self.end("timeout")
        if self.is_stream and not self.is_passing and self.ended_by is None:
            self._held_since_s = min(self._held_since_s, now_s)
            if now_s - self._held_since_s >= _HOLD_S and self.observer.has_error:
                self.end("upstream")
            elif now_s - self._held_since_s >= _HOLD_S:
                self.release()

    def release(self) -> None:
        """Send the client what was held, and from now on the rest as it comes."""
        client, head = self.client, b""
        if not client.status:
            keeps_length = self._rewriter is None and not self.is_stream
            head = client.head(
                self.reply, self._plan.added_headers, keeps_length=keeps_length, may_keep_alive=self._plan.keep_alive
            )
        held, self._held, self.is_passing = self._held, b"", True
        client.write(head, held, is_last=self.reply.is_whole)

    def fits_client(self) -> bool:
        """After one attempt's head, only another stream can follow."""
        return self.is_passing or self.is_stream or not self.client.status

    def tell_of_cut(self) -> None:
        tail, event = self.observer.tail, self._plan.form.cut_event
        if self.is_stream and not tail.endswith(event):  # else a sidecar has
            is_between_events = self._rewriter is not None or not tail or tail.endswith(b"\n\n")
            self.client.cut(event if is_between_events else b"\n\n" + event)

    def end(self, by: str) -> None:
        self._is_steady, self._connection.pass_on = False, None
        if self.ended_by is None:
            self.ended_by = by
            if self._connection.passed:
                self.take_passed()
            if not self._woken.done():
                self._woken.set_result(None)

    def _take_head(self) -> None:
        headers, is_ok = self.reply.headers, self.reply.status == 200
        is_chunked = b"chunked" in headers.get(b"transfer-encoding", b"").lower()
        self._ends_at_close = not is_chunked and b"content-length" not in headers
        self.is_stream = is_event_stream(self.reply) and not self._plan.max_withheld_bytes
        self._rewriter = self._plan.rewriter if is_ok else None
        self.observer = ReplyObserver(self._plan.form, is_stream=self.is_stream)

    def _take_body(self) -> None:
        """All that `feed` does not do itself: the hold, the first token, other framings and the end."""
        reply, observer, had_begun = self.reply, self.observer, self.observer.has_begun
        body = b"".join(reply.pieces)
        reply.pieces.clear()
        if body:
            observer.observe(body)
        if self._ends_at_close and not self._has_last_event:
            self._has_last_event = observer.has_last_event()
        if self._rewriter is not None:
            body = self._rewriter.feed(body) + (self._rewriter.rest() if reply.is_whole else b"")
        self._held += body
        if most := self._plan.max_withheld_bytes:
            if reply.is_whole or len(self._held) > most:
                self.end("complete" if reply.is_whole else "upstream")
            return
        if observer.has_error and not self.client.is_committed:
            self.is_passing = False
        is_good = reply.status < 300 and not observer.has_error
        is_due = self.is_passing or len(self._held) > _MAX_HELD_BYTES
        if is_due or (is_good and (observer.has_begun or reply.is_whole)):
            if self.client.status and not self.fits_client():
                self.end("upstream")
                return
            self.release()
            self._mind_client()
        if self.is_stream and observer.has_begun and not had_begun:
            self._plan.on_first_token()
        if reply.is_whole:
            self.end("complete")
        elif self.is_passing and observer.has_begun and not self.ended_by:
            self._is_steady = self.client.is_chunked and self._rewriter is None and not self._ends_at_close

    def _mind_client(self) -> None:
        if self.client.has_left:
            self.end("client")
        elif self.client.protocol.writing_paused and not self._is_paused and self.ended_by is None:
            self._is_paused = self.was_paused = True
            if not self._connection.transport.is_closing():
                self._connection.transport.pause_reading()
            if not self._woken.done():
                self._woken.set_result(None)

    async def _wait_for_client(self) -> None:
        try:
            await self.client.request.writer.drain()
        except ConnectionError:
            self.end("client")
        self._is_paused, self._has_moved = False, True
        self._woken = asyncio.get_running_loop().create_future()
        if not self._connection.transport.is_closing():
            self._connection.transport.resume_reading()
