"""Reads a multipart form's field names, and the model that it names. Its other parts are passed over."""

import asyncio
import logging
from dataclasses import dataclass, field

from python_multipart import MultipartParser
from python_multipart.multipart import parse_options_header

from adp_router.request.headers import RawHeaders, values_of

logging.getLogger("python_multipart.multipart").disabled = True  # it would log each malformed form, with its bytes

_SLICE_BYTES = 16 * 1024  # what is parsed in one turn of the event loop
_MAX_PARTS = 1024
_MAX_MODEL_BYTES = 4096


@dataclass(slots=True)
class Form:
    content_type: bytes
    names: list[str] = field(default_factory=list)
    model: bytes = b""
    """Of the last part with that name, which is the one that engines take."""
    model_at: int = 0

    def renamed(self, body: bytes, model: str) -> bytes:
        view = memoryview(body)
        return b"".join((view[: self.model_at], model.encode(), view[self.model_at + len(self.model) :]))


def form_type(headers: RawHeaders, body: bytes) -> bytes | None:
    """The content type, if the request is a form. What starts like one is no JSON to any engine."""
    kind = next(iter(values_of(headers, b"content-type")), b"")
    return kind if kind.lower().startswith(b"multipart/form-data") and body.startswith((b"--", b"\r\n--")) else None


async def read_form(content_type: bytes, body: bytes) -> Form:
    """Raises `ValueError` for one that is malformed or beyond the bounds."""
    reader = _Reader(content_type)
    for at in range(0, len(body), _SLICE_BYTES):
        if at:
            await asyncio.sleep(0)
        reader.feed(body[at : at + _SLICE_BYTES], at)
    if not reader.is_whole:
        raise ValueError("it has no closing boundary")
    return reader.form


class _Reader:
    def __init__(self, content_type: bytes) -> None:
        self.form = Form(content_type)
        self.is_whole = False
        self._offset = 0
        self._header = self._value = b""
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise ValueError("its content type names no boundary")
        self._parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._begin_part,
                "on_header_field": self._take_header,
                "on_header_value": self._take_value,
                "on_header_end": self._end_header,
                "on_part_data": self._take_data,
                "on_end": self._end,
            },
        )

    def feed(self, piece: bytes, offset: int) -> None:
        self._offset = offset
        self._parser.write(piece)

    def _begin_part(self) -> None:
        if len(self.form.names) == _MAX_PARTS:
            raise ValueError(f"it has more than {_MAX_PARTS} parts")
        self.form.names.append("")

    def _take_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _take_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self.form.names[-1] = name = parse_options_header(self._value)[1].get(b"name", b"").decode(errors="replace")
            if name == "model":
                self.form.model = b""
        self._header = self._value = b""

    def _take_data(self, data: bytes, start: int, end: int) -> None:
        form = self.form
        if form.names[-1] == "model":
            if not form.model:
                form.model_at = self._offset + start
            form.model += data[start:end]
            if len(form.model) > _MAX_MODEL_BYTES:
                raise ValueError(f"its model is longer than {_MAX_MODEL_BYTES} bytes")

    def _end(self) -> None:
        self.is_whole = True
