"""The gRPC call that a gateway opens for one HTTP request."""

import asyncio
from collections.abc import Callable
from math import inf

import grpc
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingRequest
from google.protobuf.message import DecodeError

from adp_router.extproc.messages import DUPLEX, Message, Modes

Call = grpc.aio.ServicerContext[bytes, bytes]


class ProtocolError(Exception):
    """The gateway has broken the protocol. The text is the router's own, and is meant for the operator."""


class GatewayRepliedError(Exception):
    """The gateway answers the request itself, as when another of its filters has refused it, and shows that reply."""

    def __init__(self, head: Message) -> None:
        self.head = head


class Stream:
    def __init__(self, call: Call, client_timeout_s: float, clock: Callable[[], float]) -> None:
        self.client_timeout_s = client_timeout_s
        self.clock = clock
        self.wrote_s = -inf
        """When the last answer began to go out."""
        self.modes = Modes(DUPLEX, DUPLEX)
        """Until it tells otherwise, the gateway is taken to do as the picker protocol requires."""
        self.is_stuck = False
        """An answer was given up halfway, so no other can follow."""
        self._call = call

    async def read(self, timeout_s: float) -> tuple[str, Message]:
        """A message and its kind. Raises `TimeoutError`, `ConnectionError` at the stream's end, and `ProtocolError`."""
        async with asyncio.timeout(timeout_s):
            data = await self._call.read()
        if not isinstance(data, bytes):
            raise ConnectionResetError
        try:
            message = ProcessingRequest.FromString(data)
        except DecodeError:
            raise ProtocolError("a message is not a ProcessingRequest") from None
        if message.observability_mode:
            raise ProtocolError("in observability_mode it would ignore the pick; turn that off")
        if self.wrote_s == -inf and message.HasField("protocol_config"):
            self.modes = Modes(message.protocol_config.request_body_mode, message.protocol_config.response_body_mode)
        if (kind := message.WhichOneof("request")) is None:
            raise ProtocolError("a message holds neither headers, a body nor trailers")
        return kind, message

    async def write(self, response: Message) -> None:
        """Raises `ConnectionError`, which is `ConnectionAbortedError` if the gateway does not take it in time."""
        self.wrote_s, self.is_stuck = self.clock(), True
        try:
            async with asyncio.timeout(self.client_timeout_s):
                await self._call.write(response.SerializeToString())
        except TimeoutError:
            raise ConnectionAbortedError from None
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            raise ConnectionResetError from None
        self.is_stuck = False


def before_pick(kind: str, message: Message) -> Exception:
    """What it means that this has come in place of the request."""
    return GatewayRepliedError(message) if kind == "response_headers" else out_of_turn(kind)


def out_of_turn(kind: str) -> ProtocolError:
    return ProtocolError(f"{kind} has come out of turn; send request_headers first, and each part once")
