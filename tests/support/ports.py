import os
import random
import socket
from contextlib import suppress
from itertools import cycle, islice

_WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_OWN = range(21_000 + _WORKER, 32_000, _WORKERS)
"""Below the ports that the kernel gives out, so that no other socket takes one before the test binds it."""
_candidates = cycle(random.Random().sample(_OWN, len(_OWN)))


def free_ports(count):
    """For what cannot be told to take port 0."""
    ports = []
    for port in islice(_candidates, len(_OWN)):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise OSError(f"there are no {count} free ports")
