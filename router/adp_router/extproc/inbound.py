"""A request on its way through the picker: taken from the gateway, and given back with its destination."""

import asyncio
import zlib

from adp_router.extproc import messages
from adp_router.extproc.messages import BUFFERED, DESTINATION, DUPLEX, NONE, STREAMED, Message
from adp_router.extproc.stream import Stream, before_pick
from adp_router.messages.errors import RefusedError
from adp_router.request import refusals
from adp_router.request.buffers import BodyReservation
from adp_router.request.headers import text_of

_OF_THE_GATEWAY = (b":", b"x-envoy-", b"x-gateway-")
"""No engine reads these headers, and the gateway may route by them."""
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Inbound:
    def __init__(self, stream: Stream, first: Message) -> None:
        self.modes = stream.modes
        sent = messages.headers_of(first.request_headers.headers)
        self._had = [header for header in sent if header[0] != DESTINATION.encode()]  # which is always overwritten
        self.headers = [header for header in self._had if header[0][:1] != b":"]
        self.method, self.target = text_of(self._had, b":method") or "", text_of(self._had, b":path") or ""
        self.has_body = not first.request_headers.end_of_stream
        self.is_received = not self.has_body
        self._stream = stream
        self._unchanged: bytes | None = None
        """The body, while the gateway holds the same."""
        self._trailers: Message | None = None

    def check(self) -> None:
        """Raises `RefusedError`."""
        messages.check_head(self._had)
        if self.has_body and self.modes.request not in (DUPLEX, BUFFERED):
            raise _misconfigured("request_body_mode to FULL_DUPLEX_STREAMED or BUFFERED")
        if self.modes.response not in (DUPLEX, STREAMED, BUFFERED, NONE):
            raise _misconfigured("response_body_mode to FULL_DUPLEX_STREAMED, STREAMED or NONE")

    async def receive(self, max_bytes: int, reservation: BodyReservation) -> bytes:
        """Decoded, if it came compressed. Raises `RefusedError`."""
        if self.is_received:
            return b""
        length = text_of(self.headers, b"content-length") or ""
        if length.isascii() and length.isdecimal():
            if len(length) > 20 or int(length) > max_bytes:
                raise refusals.too_large(max_bytes)
            reservation.check(int(length))
        encoding = (text_of(self.headers, b"content-encoding") or "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise refusals.unknown_encoding()
        if self.modes.request == BUFFERED:  # the gateway sends the body only after this
            response = messages.answer("request_headers")
            response.request_headers.response.header_mutation.remove_headers.append(DESTINATION)
            await self._stream.write(response)
        try:
            body = await self._collect(max_bytes, reservation)
        except TimeoutError:
            raise refusals.stalled_body() from None
        if encoding == "identity":
            self._unchanged = body
            return body
        decoded = await asyncio.to_thread(_decode, body, max_bytes)
        reservation.take(max(len(decoded) - len(body), 0))
        return decoded

    async def hand_over(self, destination: str, target: bytes, lines: bytes, body: bytes) -> None:
        """`lines` are all the headers that the engine is to get."""
        is_buffered = self.has_body and self.modes.request == BUFFERED
        kind = "request_body" if is_buffered else "request_headers"
        lines += b":path: %b\r\n%b: %b\r\n" % (target, DESTINATION.encode(), destination.encode())
        if self.has_body:
            lines += b"content-length: %d\r\n" % len(body)
        response = messages.answer(kind)
        common = getattr(response, kind).response
        common.clear_route_cache = True
        messages.change_headers(common.header_mutation, self._had, lines, _goes)
        messages.name_destination(response, destination)
        if is_buffered and body is not self._unchanged:
            common.body_mutation.body = body
        self._unchanged = None
        await self._stream.write(response)
        if self.has_body and not is_buffered:
            for chunk in messages.chunks("request_body", body, is_last=self._trailers is None):
                await self._stream.write(chunk)
        if self._trailers is not None:
            await self._stream.write(without_trailers(self._trailers))

    async def _collect(self, max_bytes: int, reservation: BodyReservation) -> bytes:
        body = bytearray()
        while not self.is_received:
            kind, message = await self._stream.read(self._stream.client_timeout_s)
            if kind == "request_trailers" and self.modes.request == DUPLEX:
                self._trailers, self.is_received = message, True
            elif kind == "request_body":
                piece = message.request_body.body
                if len(body) + len(piece) > max_bytes:
                    raise refusals.too_large(max_bytes)
                reservation.take(len(piece))
                body += piece
                self.is_received = message.request_body.end_of_stream or self.modes.request == BUFFERED
            else:
                raise before_pick(kind, message)
        return bytes(body)


def without_trailers(message: Message) -> Message:
    """The answer to a request's trailers. The proxy passes none on either."""
    response = messages.answer("request_trailers")
    response.request_trailers.header_mutation.remove_headers.extend(
        one.key for one in message.request_trailers.trailers.headers
    )
    return response


def _goes(name: bytes) -> bool:
    return not name.startswith(_OF_THE_GATEWAY) and name not in (b"host", b"content-length")


def _decode(body: bytes, max_bytes: int) -> bytes:
    decoder = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        decoded = decoder.decompress(body, max_bytes + 1)
    except zlib.error:
        raise refusals.invalid_body() from None
    if len(decoded) > max_bytes:
        raise refusals.too_large(max_bytes)
    if not decoder.eof or decoder.unused_data:
        raise refusals.invalid_body()
    return decoded


def _misconfigured(setting: str) -> RefusedError:
    return RefusedError(500, "gateway_misconfigured", f"The gateway's ext_proc filter has to set {setting}.")
