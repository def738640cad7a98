"""The router's own lack of files, ports or memory, which says nothing of the engine that it was about to call."""

import errno
import logging
import os
import resource
import time
from contextlib import suppress

_log = logging.getLogger(__name__)

_SHORTAGES = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM})
_SHARE_FOR_REQUESTS = 0.9
_LOG_INTERVAL_S = 10.0
_quiet_until_s = 0.0


def raise_file_limit() -> None:
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most if most > 0 else 2**16, most))


def keep_files_in_reserve(share: float = _SHARE_FOR_REQUESTS) -> None:
    """Raises `OSError` near the limit. The last files are for health checks, and for telling clients 503."""
    lowest_free = os.open(os.devnull, os.O_RDONLY)
    os.close(lowest_free)
    if 0 < _file_limit() * share <= lowest_free:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))


def is_shortage(error: BaseException) -> bool:
    """Logs it too, though not more than once in a while."""
    global _quiet_until_s
    if not isinstance(error, OSError) or error.errno not in _SHORTAGES:
        return False
    if time.monotonic() >= _quiet_until_s:
        _quiet_until_s = time.monotonic() + _LOG_INTERVAL_S
        message = "The router cannot open a connection (%s). Its limit on open files is %d, and a request takes two."
        _log.error(f"{message} Raise it with ulimit -n.", os.strerror(error.errno), _file_limit())
    return True


def _file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
