"""The addresses of a replica's nodes, from their names.

ZMQ could resolve a name itself, but would hold up the events of every rank meanwhile, and would not look again while
its connection to a node that has gone seems open.
"""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Iterable
from contextlib import suppress

from adp_router.engines.addresses import EventSource, host_and_port
from adp_router.telemetry.tasks import Tasks

_log = logging.getLogger(__name__)

_WAIT_S = 0.5


async def resolve(host: str) -> list[str]:
    answers = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(answer[4][0]) for answer in answers]


def one_family(addresses: list[str]) -> list[str]:
    """A machine with an address of each family would count twice."""
    return sorted({address for address in addresses if ":" not in address} or set(addresses))


class Nodes:
    def __init__(self, hosts: Iterable[str], tasks: Tasks) -> None:
        self._address_of: dict[str, str] = {}
        """The last that was known of each, which outlasts a failure."""
        self._tasks = tasks
        self._lookups: dict[str, asyncio.Task[None]] = {}
        self._unknown: set[str] = set()
        self._names = {"127.0.0.1" if host == "localhost" else host for host in hosts}
        for host in list(self._names):
            with suppress(ValueError):
                self._address_of[host] = str(ipaddress.ip_address(host))
                self._names.remove(host)

    def locate(self, source: EventSource) -> EventSource | None:
        """With its node's address for its name. None while that is unknown."""
        if source.bind:
            return source
        address = self._address_of.get(host_and_port(source.address).host)
        return None if address is None else source.on(address)

    async def look_again(self) -> None:
        """A slow answer is not waited for, and counts from the next call on."""
        for name in self._names:
            if name not in self._lookups or self._lookups[name].done():
                self._lookups[name] = self._tasks.start(self._look_up(name))
        if self._lookups:
            await asyncio.wait(self._lookups.values(), timeout=_WAIT_S)

    async def _look_up(self, name: str) -> None:
        try:
            addresses = one_family(await resolve(name))
        except (OSError, UnicodeError) as error:
            if name not in self._unknown:
                _log.warning("The node %s cannot be resolved (%s); check cache.nodes.", name, error)
            self._unknown.add(name)
            return
        self._unknown.discard(name)
        if self._address_of.get(name) not in addresses:
            self._address_of[name] = addresses[0]
