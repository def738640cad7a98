"""Where the router finds the event sockets that an engine announces.

Only ports are taken from the announcement, and the host is that of the endpoint's URL: an endpoint cannot send the
router to another host.
"""

import re
from typing import NamedTuple
from urllib.parse import urlsplit

from adp_router.config.values import HostPort

_TCP_ADDRESS = re.compile(r"tcp://\[?(.*?)\]?:(\d{1,5})\*?")
_ANY_HOST = ("*", "0.0.0.0", "::", "")
_MAX_PORT = 65535


class EventSource(NamedTuple):
    address: str
    replay: str | None
    bind: bool
    """The engine connects, so the subscriber has to listen."""


def tcp_address(host: str, port: int) -> str:
    return f"tcp://{HostPort('127.0.0.1' if host == 'localhost' else host, port)}"


def event_source(url: str, events: str, replay: str | None, *, engine_binds: bool) -> EventSource | None:
    """From the addresses as the engine at `url` has them. None if the events cannot be had from here."""
    host = urlsplit(url).hostname or ""
    address = _seen_from_here(events, host)
    if address is None or not (engine_binds or HostPort(host, 0).is_loopback):
        return None
    return EventSource(address, _seen_from_here(replay or "", host), bind=not engine_binds)


def _seen_from_here(address: str, host: str) -> str | None:
    found = _TCP_ADDRESS.fullmatch(address)
    if found is None or not 0 < int(found[2]) <= _MAX_PORT:
        return None
    if found[1] not in _ANY_HOST and HostPort(found[1], 0).is_loopback != HostPort(host, 0).is_loopback:
        return None
    return tcp_address(host, int(found[2]))
