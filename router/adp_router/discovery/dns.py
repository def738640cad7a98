"""The addresses of a DNS name, such as that of a headless Service."""

import asyncio
from collections.abc import Callable, Sequence

from adp_router.discovery.found import DiscoveryError, Found
from adp_router.engines.nodes import one_family, resolve


class DnsName:
    def __init__(self, host: str, interval_s: float) -> None:
        self._host = host
        self._interval_s = interval_s

    async def look(self) -> Sequence[Found]:
        try:
            addresses = one_family(await resolve(self._host))
        except (OSError, UnicodeError) as error:
            # Also when there is no such name, which a resolver that is cut off may say too.
            fix = "check the URL's host, and that something is ready behind it"
            raise DiscoveryError(f"{self._host} cannot be resolved ({error}); {fix}") from None
        return [Found(address, address) for address in addresses]

    async def follow(self, report: Callable[[Sequence[Found]], None]) -> None:
        while True:
            report(await self.look())
            await asyncio.sleep(self._interval_s)
