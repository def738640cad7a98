"""Ports for routers that cannot be told to take port 0, or that must come back on the same one."""

import random
import socket
from contextlib import suppress

HOST = "127.0.0.1"

_PORTS = range(12_000, 19_000)
"""Below those that the kernel gives out, so that none of the load's own connections takes one before it is bound."""
_untried = iter(random.sample(_PORTS, len(_PORTS)))


def free_ports(number: int) -> list[int]:
    ports = []
    for port in _untried:
        with suppress(OSError), socket.create_server((HOST, port)):
            ports.append(port)
        if len(ports) == number:
            return ports
    raise OSError(f"there are no {number} free ports")
