"""The addresses of a DNS name, such as that of a headless Service."""

import asyncio
import socket
from collections.abc import Callable, Sequence

from adp_router.discovery.found import DiscoveryError, Found


async def resolve(host: str) -> list[str]:
    answers = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(answer[4][0]) for answer in answers]


class DnsName:
    def __init__(self, host: str, interval_s: float) -> None:
        self._host = host
        self._interval_s = interval_s

    async def look(self) -> Sequence[Found]:
        try:
            addresses = set(await resolve(self._host))
        except (OSError, UnicodeError) as error:
            # Also when there is no such name, which a resolver that is cut off may say too.
            fix = "check the URL's host, and that something is ready behind it"
            raise DiscoveryError(f"{self._host} cannot be resolved ({error}); {fix}") from None
        # A machine with an address of each family would count twice.
        addresses = {address for address in addresses if ":" not in address} or addresses
        return [Found(address, address) for address in sorted(addresses)]

    async def follow(self, report: Callable[[Sequence[Found]], None]) -> None:
        while True:
            report(await self.look())
            await asyncio.sleep(self._interval_s)
