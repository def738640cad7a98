"""JSON lines, written by a thread so that a slow reader of the log never holds up the event loop."""

import logging
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import BinaryIO

import orjson

_MAX_WAITING_LINES = 20_000
_FLUSH_INTERVAL_S = 0.1
_CLOSE_TIMEOUT_S = 2.0
_MAX_TEXT_CHARS = 256


def clip(text: str) -> str:
    """A client's text, made fit to keep: short, and free of the lone surrogates that JSON cannot carry."""
    return text[:_MAX_TEXT_CHARS].encode(errors="replace").decode()


class LineWriter:
    """Writes one JSON object a line. Lines that the reader cannot keep up with are dropped and counted."""

    def __init__(self, stream: BinaryIO) -> None:
        self.dropped = 0
        self._stream = stream
        self._lines: deque[bytes] = deque()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="adp-log", daemon=True)
        self._thread.start()

    def write(self, record: Mapping[str, object]) -> None:
        if len(self._lines) < _MAX_WAITING_LINES:
            self._lines.append(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))
        else:
            self.dropped += 1

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(_FLUSH_INTERVAL_S)
            unwritten = memoryview(b"".join([self._lines.popleft() for _ in range(len(self._lines))]))
            with suppress(OSError):  # a closed pipe must not end the router
                while unwritten:
                    unwritten = unwritten[self._stream.write(unwritten) :]


class LineHandler(logging.Handler):
    """Sends the standard library's log records to a `LineWriter`."""

    def __init__(self, writer: LineWriter) -> None:
        super().__init__()
        self._writer = writer

    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record).encode(errors="replace").decode()
        self._writer.write({"time": round(time.time(), 3), "level": record.levelname.lower(), "message": message})
