"""What a process needs to serve well, whether it is the scheduler or a worker."""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TextIO

from adp_router.telemetry.logs import LineHandler, LineWriter
from adp_router.telemetry.shortage import raise_file_limit

_SWITCH_INTERVAL_S = 0.001  # a thread that renders a long prompt gives way to the loop this often
_GC_THRESHOLDS = (20_000, 20, 50)


@contextmanager
def lines_to(stream: TextIO) -> Iterator[LineWriter]:
    with open(stream.fileno(), "wb", buffering=0, closefd=False) as raw, closing(LineWriter(raw)) as writer:
        yield writer


@contextmanager
def serving_process(log_level: str) -> Iterator[None]:
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    gc.set_threshold(*_GC_THRESHOLDS)
    raise_file_limit()  # each open stream takes two sockets
    with lines_to(sys.stderr) as messages:
        logging.basicConfig(handlers=[LineHandler(messages)], format="%(message)s", level=logging.WARNING)
        logging.getLogger("adp_router").setLevel(log_level.upper())
        yield
