"""An engine's reply, as much of it as the gateway shows to the picker."""

from msgspec import Struct
from msgspec.structs import replace

from adp_router.extproc import messages
from adp_router.extproc.inbound import without_trailers
from adp_router.extproc.messages import BUFFERED, DUPLEX, NONE, Message
from adp_router.extproc.stream import ProtocolError, Stream, out_of_turn
from adp_router.messages.link import SchedulerLink
from adp_router.messages.placement import RankLease
from adp_router.peer.headers import OURS
from adp_router.request import outbound
from adp_router.request.context import RequestContext
from adp_router.request.headers import OURS_IN_REPLIES
from adp_router.request.observer import ReplyObserver
from adp_router.request.outcomes import is_event_stream, note_first_token
from adp_router.request.rewriting import STREAM_FORMS, Rewriter

_PAUSE_S = 0.1  # an answer that takes this long to go out has waited for the client


class _Head(Struct):
    status: int = 0
    headers: dict[bytes, bytes] = {}


class Reply:
    """Answers each message of it. `ended_by` is set once it is whole."""

    observer: ReplyObserver
    """From its head on."""

    def __init__(
        self, stream: Stream, mode: int, context: RequestContext, lease: RankLease, scheduler: SchedulerLink
    ) -> None:
        self.reply = _Head()
        self.lease = lease
        self.ended_by: str | None = None
        self.is_stream = self.is_passing = self.was_paused = self.has_flowed = False
        self._stream = stream
        self._mode = mode
        self._context = context
        self._scheduler = scheduler
        self._rewriter: Rewriter | None = None

    @property
    def has_begun(self) -> bool:
        return self.is_passing and self.observer.has_begun

    async def take(self, kind: str, message: Message) -> None:
        """Raises `ProtocolError` and `ConnectionError`."""
        if kind in ("response_body", "response_trailers") and self._mode != NONE and not self.is_passing:
            raise ProtocolError("a reply has come without its headers; set response_header_mode to SEND")
        if kind == "response_body" and self._mode != NONE:
            await self._take_body(message.response_body.body, is_last=message.response_body.end_of_stream)
        elif kind == "response_headers" and not self.is_passing:
            await self._take_head(message)
        elif kind == "response_trailers":
            if self._rewriter is not None and self._mode == DUPLEX:
                await self._pass_on(self._rewriter.rest(), is_last=False)
            self.ended_by = "complete"
            await self._stream.write(messages.answer(kind))
        elif kind == "request_trailers":
            await self._stream.write(without_trailers(message))
        else:
            raise out_of_turn(kind)

    async def _take_head(self, message: Message) -> None:
        had = messages.headers_of(message.response_headers.headers)
        if not (status := messages.status_of(had)):
            raise ProtocolError("a reply has no valid :status")
        self._begin(_Head(status, dict(had)))
        await self._follow_gateway(messages.served_by(message))
        response = messages.answer("response_headers")
        mutation = response.response_headers.response.header_mutation
        messages.change_headers(mutation, had, outbound.for_client(self._context, self.lease), self._goes)
        # Where no body will be shown, a reply that does not stream has cost the engine all that it will.
        goes_on = self._mode != NONE or self.is_stream or (self._context.wanted.streams and self.reply.status == 200)
        if message.response_headers.end_of_stream or not goes_on:
            self.ended_by = "complete"
        await self._stream.write(response)

    def _begin(self, head: _Head) -> None:
        context = self._context
        self.reply, self.is_stream, self.is_passing = head, is_event_stream(head), True
        self.observer = ReplyObserver(STREAM_FORMS[context.route.family], is_stream=self.is_stream)
        self._rewriter = context.rewriter() if head.status == 200 and self._mode != NONE else None

    def _goes(self, name: bytes) -> bool:
        is_outdated = name == b"content-length" and self._rewriter is not None
        return is_outdated or name in OURS_IN_REPLIES or name.startswith(OURS)

    async def _follow_gateway(self, served: str | None) -> None:
        context = self._context
        if served is None or served == str(self.lease.address.destination) or context.wanted.is_errand:
            return
        moved = await self._scheduler.move(context.key, served)
        self.lease = moved or replace(self.lease, rank_id="", matched_tokens=0)
        context.record.rank, context.record.matched_tokens = self.lease.rank_id, self.lease.matched_tokens

    async def _take_body(self, body: bytes, *, is_last: bool) -> None:
        observer, had_begun, context = self.observer, self.observer.has_begun, self._context
        if body:
            observer.observe(body)
            self.has_flowed = observer.has_begun
        if self.is_stream and observer.has_begun and not had_begun and self._mode != BUFFERED:
            note_first_token(context, self._scheduler, self._stream.clock())
        if is_last:
            self.ended_by = "complete"
        if self._rewriter is not None:
            body = self._rewriter.feed(body) + (self._rewriter.rest() if is_last or self._mode == BUFFERED else b"")
        await self._pass_on(body, is_last=is_last)

    async def _pass_on(self, body: bytes, *, is_last: bool) -> None:
        stream = self._stream
        if self._mode == DUPLEX:
            for chunk in messages.chunks("response_body", body, is_last=is_last):
                await stream.write(chunk)
                self.was_paused |= stream.clock() - stream.wrote_s > _PAUSE_S
            return
        response = messages.answer("response_body")
        if self._rewriter is not None:
            response.response_body.response.body_mutation.body = body
        await stream.write(response)


async def pass_through(stream: Stream, head: Message) -> None:
    """A reply of the gateway's own, unchanged."""
    await stream.write(messages.answer("response_headers"))
    is_whole = head.response_headers.end_of_stream or stream.modes.response != DUPLEX  # or else the gateway has a copy
    while not is_whole:
        kind, message = await stream.read(stream.client_timeout_s)
        is_whole = kind == "response_trailers" or message.response_body.end_of_stream
        if kind == "response_body":
            for chunk in messages.chunks(kind, message.response_body.body, is_last=is_whole):
                await stream.write(chunk)
        elif kind == "response_trailers":
            await stream.write(messages.answer(kind))
        else:
            raise out_of_turn(kind)
