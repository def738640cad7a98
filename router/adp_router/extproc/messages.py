"""Reads and writes the messages of ext_proc, and what the picker protocol puts in them. No I/O."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from envoy.config.core.v3.base_pb2 import HeaderValueOption
from envoy.extensions.filters.http.ext_proc.v3.processing_mode_pb2 import ProcessingMode
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingResponse

from adp_router.request.headers import MAX_HEADER_BYTES, MAX_HEADERS, RawHeaders
from adp_router.request.refusals import invalid_head
from adp_router.request.replies import OwnReply

Message = Any
"""The generated classes have no types."""

NONE, STREAMED, BUFFERED = ProcessingMode.NONE, ProcessingMode.STREAMED, ProcessingMode.BUFFERED
DUPLEX = ProcessingMode.FULL_DUPLEX_STREAMED
DESTINATION = "x-gateway-destination-endpoint"

_BALANCER, _HINTS = "envoy.lb", "envoy.lb.subset_hint"
_CHUNK_BYTES = 62_000  # Envoy asks for 64 KB at most, with the message around it
_NAME = re.compile(rb":?[\w!#$%&'*+.^`|~-]+")
_LINE_END = re.compile(rb"[\0\r\n]")


class Modes(NamedTuple):
    """How the gateway sends each body."""

    request: int
    response: int


def headers_of(header_map: Message) -> list[tuple[bytes, bytes]]:
    """With names in lower case."""
    return [(one.key.encode().lower(), one.raw_value or one.value.encode()) for one in header_map.headers]


def check_head(headers: RawHeaders) -> None:
    """By the rules of the proxy's HTTP parser. Raises `RefusedError`."""
    if sum(name[:1] != b":" for name, _ in headers) > MAX_HEADERS:
        raise invalid_head()
    for name, value in headers:
        if len(name) + len(value) > MAX_HEADER_BYTES or not _NAME.fullmatch(name) or _LINE_END.search(value):
            raise invalid_head()


def status_of(headers: RawHeaders) -> int:
    """0 unless the reply has a final one."""
    status = dict(headers).get(b":status", b"")
    return int(status) if len(status) == 3 and status.isdigit() and b"200" <= status < b"600" else 0


def subset_of(first: Message) -> frozenset[str] | None:
    """A hint that cannot be read allows nothing."""
    if (hint := _metadata(first, _HINTS, f"{DESTINATION}-subset")) is None:
        return None
    values = hint.list_value.values if hint.HasField("list_value") else [hint]
    return frozenset(entry.strip() for value in values for entry in value.string_value.split(","))


def served_by(message: Message) -> str | None:
    served = _metadata(message, _BALANCER, f"{DESTINATION}-served")
    return (served is not None and served.string_value.strip()) or None


def answer(kind: str) -> Message:
    """To a message of this kind. As it is, it changes nothing."""
    response = ProcessingResponse()
    getattr(response, kind).SetInParent()
    return response


def chunks(kind: str, body: bytes, *, is_last: bool) -> Iterator[Message]:
    """In full duplex, what the gateway is to pass on. It has kept no copy."""
    for at in range(0, max(len(body), is_last), _CHUNK_BYTES):
        response = ProcessingResponse()
        chunk = getattr(response, kind).response.body_mutation.streamed_response
        chunk.body, chunk.end_of_stream = body[at : at + _CHUNK_BYTES], is_last and at + _CHUNK_BYTES >= len(body)
        yield response


def change_headers(mutation: Message, had: RawHeaders, lines: bytes, goes: Callable[[bytes], bool]) -> None:
    """Make the headers say what these HTTP/1 lines say. Of those that the lines lack, remove each that `goes`."""
    before: dict[bytes, list[bytes]] = {}
    after: dict[bytes, list[bytes]] = {}
    for name, value in had:
        before.setdefault(name, []).append(value)
    for line in lines.split(b"\r\n")[:-1]:
        name, _, value = line.partition(b": ")
        after.setdefault(name.lower(), []).append(value)
    mutation.remove_headers.extend(name for name in before if name not in after and goes(name))
    for name, values in after.items():
        if values != before.get(name):
            _set_header(mutation, name, b", ".join(values))


def name_destination(response: Message, destination: str) -> None:
    response.dynamic_metadata.get_or_create_struct(_BALANCER)[DESTINATION] = destination


def immediate(reply: OwnReply) -> Message:
    response = ProcessingResponse()
    own = response.immediate_response
    own.status.code, own.body = reply.status, reply.json or b""
    kind = {} if reply.json is None else {"content-type": "application/json"}
    for name, value in (reply.headers | kind).items():
        _set_header(own.headers, name.lower().encode(), value.encode(errors="surrogateescape"))
    return response


def _set_header(mutation: Message, name: bytes, value: bytes) -> None:
    option = mutation.set_headers.add(append_action=HeaderValueOption.OVERWRITE_IF_EXISTS_OR_ADD)
    option.header.key, option.header.raw_value = name, value


def _metadata(message: Message, namespace: str, key: str) -> Message | None:
    found = message.metadata_context.filter_metadata.get(namespace)
    return None if found is None else found.fields.get(key)
