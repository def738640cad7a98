"""Takes each stream of a gateway through the phases of a request."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from urllib.parse import unquote, urlsplit

import grpc

from adp_router.extproc import messages
from adp_router.extproc.closings import Closings
from adp_router.extproc.handover import Handover
from adp_router.extproc.inbound import Inbound
from adp_router.extproc.messages import BUFFERED, NONE
from adp_router.extproc.reply import pass_through
from adp_router.extproc.stream import Call, GatewayRepliedError, ProtocolError, Stream, before_pick
from adp_router.messages.errors import RefusedError
from adp_router.messages.placement import Gateway
from adp_router.messages.record import BY_GATEWAY
from adp_router.request import phases
from adp_router.request.context import RequestContext
from adp_router.request.reception import Reception
from adp_router.request.replies import refusal
from adp_router.request.tenants import Origin

_log = logging.getLogger(__name__)

_REVIEW_INTERVAL_S = 0.25


class _CutError(Exception):
    """The reply has begun, and cannot go on."""


class Picker:
    def __init__(self, reception: Reception, max_streams: int) -> None:
        self._reception = reception
        self._max_streams = max_streams
        self._streams = 0
        self._closings = Closings()
        self._handovers: dict[RequestContext, Handover] = {}
        self._warned_of: set[str] = set()
        """Fixed texts, so there are few."""

    async def process(self, _: AsyncIterator[bytes], call: Call) -> None:
        """Whatever the gateway does, only this stream ends."""
        stream = Stream(call, self._reception.intake.config.timeouts.client, self._reception.clock)
        self._streams += 1
        try:
            try:
                await self._process(stream, Origin(_address_of(call.peer()), is_ext_proc=True))
            except GatewayRepliedError as replied:
                await pass_through(stream, replied.head)
        except ProtocolError as error:
            self._warn(f"A gateway does not keep to ext_proc: {error}.")
            _fail(call, grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except TimeoutError:
            _fail(call, grpc.StatusCode.DEADLINE_EXCEEDED, "the next message has not come")
        except _CutError as error:
            _fail(call, grpc.StatusCode.ABORTED, str(error))
        except ConnectionError:  # a stream that ended well would let the request go on as it came
            _fail(call, grpc.StatusCode.UNAVAILABLE, "the request was broken off")
        finally:
            self._streams -= 1
        if stream.is_stuck:
            _fail(call, grpc.StatusCode.ABORTED, "an answer was not taken")

    async def keep_reviewing(self) -> None:
        """Tell the scheduler which ranks are alive. No request can be taken back from a gateway."""
        while True:
            await asyncio.sleep(_REVIEW_INTERVAL_S)
            flowing = []
            for context, handover in self._handovers.items():
                if handover.reply is not None and handover.reply.has_flowed:
                    handover.reply.has_flowed = False
                    flowing.append(context.key)
            if flowing:
                await self._reception.scheduler.review(flowing, ())

    async def _process(self, stream: Stream, origin: Origin) -> None:
        reception = self._reception
        kind, first = await stream.read(stream.client_timeout_s)
        if kind != "request_headers":
            raise before_pick(kind, first)
        inbound = Inbound(stream, first)
        try:
            inbound.check()
        except RefusedError as error:
            if error.status == 500:
                self._warn(error.message)
            await stream.write(messages.immediate(refusal(error, None, for_any_api=True)))
            return
        if (context := reception.open(inbound.method, inbound.target, inbound.headers)) is None:
            reply = await reception.answer(inbound.method, inbound.target, inbound.headers, origin)
            await stream.write(messages.immediate(reply))
            return
        mode = inbound.modes.response
        context.origin = origin
        context.gateway = Gateway(messages.subset_of(first), mode != NONE, mode not in (NONE, BUFFERED))
        await self._serve(stream, context, Handover(stream, inbound, context, reception, self._closings))

    async def _serve(self, stream: Stream, context: RequestContext, handover: Handover) -> None:
        reception = self._reception
        self._handovers[context] = handover
        try:
            if self._streams > self._max_streams:
                raise RefusedError(503, "router_overloaded", "The router follows too many requests. Try again soon.")
            await phases.serve(context, handover, reception.intake, reception.scheduler, reception.clock)
        except ProtocolError:
            context.record.error = "gateway_error"
            raise
        except GatewayRepliedError as replied:
            record, headers = context.record, messages.headers_of(replied.head.response_headers.headers)
            record.status, record.ended_by = messages.status_of(headers), BY_GATEWAY
            raise
        except ConnectionError:
            raise
        except Exception as error:  # noqa: BLE001 - the client still gets an answer
            await self._refuse(stream, context, handover, error)
        finally:
            del self._handovers[context]
            reception.close(context, 0 if handover.reply is None else handover.reply.reply.status)

    async def _refuse(self, stream: Stream, context: RequestContext, handover: Handover, error: Exception) -> None:
        assert context.gateway is not None
        if handover.reply is not None and not context.gateway.shows_body and isinstance(error, RefusedError):
            return  # the reply does not need the router
        ended_by, reply = context.record.ended_by, await self._reception.refuse(context, error)
        if handover.reply is not None and handover.reply.is_passing:
            context.record.ended_by = "timeout" if ended_by == "timeout" else "router"
            raise _CutError(context.record.error)
        if not stream.is_stuck:
            await stream.write(messages.immediate(reply))

    def _warn(self, text: str) -> None:
        if text not in self._warned_of:
            self._warned_of.add(text)
            _log.warning("%s", text)


def _fail(call: Call, code: grpc.StatusCode, details: str) -> None:
    call.set_code(code)
    call.set_details(details)


def _address_of(peer: str) -> str | None:
    """Of a peer such as ipv4:10.0.0.1:41000."""
    with suppress(ValueError):
        return urlsplit("//" + unquote(peer.partition(":")[2])).hostname
    return None
