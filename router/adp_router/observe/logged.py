"""The last warnings and errors of the router's log, so that none is seen only by those who read the log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

_KEPT = 20
_MAX_CHARS = 500


class Logged(NamedTuple):
    message: str
    time: float
    """When it was last logged, in Unix seconds."""
    repeats: int


class LoggedProblems(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._kept: dict[str, Logged] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        logger = logging.getLogger("adp_router")
        logger.addHandler(self)
        try:
            yield
        finally:
            logger.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        """A traceback is left out, as it may quote a request."""
        message = record.getMessage()[:_MAX_CHARS].encode(errors="replace").decode()
        earlier = self._kept.pop(message, None)
        self._kept[message] = Logged(message, round(record.created, 3), earlier.repeats + 1 if earlier else 0)
        if len(self._kept) > _KEPT:
            del self._kept[next(iter(self._kept))]

    def newest_first(self) -> list[Logged]:
        assert self.lock is not None
        with self.lock:  # threads log too
            return list(reversed(self._kept.values()))
