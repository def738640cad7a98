"""Where the router finds the event sockets that an engine announces.

The host is that of the endpoint's URL, unless a rank has bound its node's own address on a private network. So an
endpoint cannot send the router to a name, to the internet, to a link-local service, or to the router's own loopback.

vLLM does not say whether it has bound an address or connects to it, so that is judged by the hosts and ports. This
fails for a single rank on `tcp://*:0` whose node's address is 127.0.0.1. Such a rank needs a fixed port.
"""

import ipaddress
import re
from typing import NamedTuple
from urllib.parse import urlsplit

from adp_router.config.values import HostPort, parse_host_port

_TCP_ADDRESS = re.compile(r"tcp://\[?(.*?)\]?:(\d{1,5})\*?")
_ANY_HOST = ("*", "0.0.0.0", "::", "")
_MAX_PORT = 65535
_PRIVATE = tuple(
    map(ipaddress.ip_network, ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"))
)


class EventSource(NamedTuple):
    address: str
    replay: str | None
    bind: bool
    """The engine connects, so the subscriber has to listen."""
    node: int = 0
    nodes: int = 1
    """If the engine tells: the rank is on that one of so many nodes, whose hosts it does not name."""

    def on(self, host: str) -> "EventSource":
        """The same ports on another host."""
        replay = self.replay and tcp_address(host, host_and_port(self.replay).port)
        return self._replace(address=tcp_address(host, host_and_port(self.address).port), replay=replay)


def host_and_port(address: str) -> HostPort:
    return parse_host_port(address.removeprefix("tcp://"))


def tcp_address(host: str, port: int) -> str:
    return f"tcp://{HostPort('127.0.0.1' if host == 'localhost' else host, port)}"


def event_source(url: str, events: str, replay: str | None, *, engine_binds: bool) -> EventSource | None:
    """From the addresses as the engine at `url` has them. None if the events cannot be had from here."""
    host = urlsplit(url).hostname or ""
    address = _seen_from_here(events, host)
    if address is None or not (engine_binds or HostPort(host, 0).is_loopback):
        return None
    return EventSource(address, _seen_from_here(replay or "", host), bind=not engine_binds)


def announced_at(address: str) -> HostPort | None:
    found = _TCP_ADDRESS.fullmatch(address)
    return HostPort(found[1], int(found[2])) if found and 0 < int(found[2]) <= _MAX_PORT else None


def bound_source(url: str, events: HostPort, replay: str | None) -> EventSource | None:
    """Of a rank that has bound the address `events` of its own node."""
    host = urlsplit(url).hostname or ""
    if events.is_loopback and not HostPort(host, 0).is_loopback:
        return None
    if _is_private(events.host):
        host = events.host
    replay_at = announced_at(replay or "")
    if replay_at is not None and replay_at.is_loopback and not HostPort(host, 0).is_loopback:
        replay_at = None
    return EventSource(tcp_address(host, events.port), replay_at and tcp_address(host, replay_at.port), bind=False)


def is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return "%" not in host


def _is_private(host: str) -> bool:
    return is_ip_address(host) and any(ipaddress.ip_address(host) in network for network in _PRIVATE)


def _seen_from_here(address: str, host: str) -> str | None:
    found = announced_at(address)
    if found is None or (found.host not in _ANY_HOST and found.is_loopback != HostPort(host, 0).is_loopback):
        return None
    return tcp_address(host, found.port)
