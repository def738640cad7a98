"""JSON lines, written by a thread so that a slow reader of the log never holds up the event loop."""

import logging
import select
import threading
import time
from collections.abc import Mapping
from typing import BinaryIO

import orjson

_MAX_WAITING_BYTES = 8 * 2**20
_FLUSH_INTERVAL_S = 0.1
_CLOSE_TIMEOUT_S = 2.0
_MAX_TEXT_CHARS = 256


def clip(text: str) -> str:
    """A client's text, made fit to keep: short, and free of the lone surrogates that JSON cannot carry."""
    return text[:_MAX_TEXT_CHARS].encode(errors="replace").decode()


class LineWriter:
    """Writes one JSON object a line. Lines that the reader cannot keep up with are dropped and counted.

    `stream` is unbuffered, and need not block.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self.dropped = 0
        self._stream = stream
        self._waiting = bytearray()
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="adp-log", daemon=True)
        self._thread.start()

    def write(self, record: Mapping[str, object]) -> None:
        line = orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
        with self._lock:
            if len(self._waiting) < _MAX_WAITING_BYTES:
                self._waiting += line
            else:
                self.dropped += 1

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(_FLUSH_INTERVAL_S)
            with self._lock:
                unwritten, self._waiting = self._waiting, bytearray()
            try:
                while unwritten:
                    select.select([], [self._stream], [])
                    del unwritten[: self._stream.write(unwritten) or 0]
            except Exception:  # noqa: BLE001 - a closed pipe or a full disk must not end the thread, and cannot be logged
                with self._lock:
                    self.dropped += unwritten.count(b"\n")


class LineHandler(logging.Handler):
    """Sends the standard library's log records to a `LineWriter`."""

    def __init__(self, writer: LineWriter) -> None:
        super().__init__()
        self._writer = writer

    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record).encode(errors="replace").decode()
        self._writer.write({"time": round(time.time(), 3), "level": record.levelname.lower(), "message": message})
