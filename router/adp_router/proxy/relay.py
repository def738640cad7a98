"""The connections to endpoints, and the exchanges that are under way on them."""

import asyncio
from collections.abc import Callable, Mapping
from ssl import SSLContext

from adp_router.config.sections import TimeoutsConfig
from adp_router.config.tls import EndpointTls
from adp_router.messages.link import SchedulerLink
from adp_router.messages.placement import Address, Placement, PlacementRequest
from adp_router.proxy.exchange import Exchange
from adp_router.proxy.upstream import Upstream

_SWEEP_INTERVAL_S = 0.1
_FORGET_AFTER_S = 60.0


class Relay:
    """Call `configure` before anything else."""

    def __init__(self, scheduler: SchedulerLink, clock: Callable[[], float]) -> None:
        self.keeps_clients = True
        self.exchanges: dict[Exchange, tuple[PlacementRequest, Placement]] = {}
        self._scheduler = scheduler
        self._clock = clock
        self._upstreams: dict[Address, Upstream] = {}
        self._contexts: Mapping[EndpointTls, SSLContext] = {}

    def configure(self, timeouts: TimeoutsConfig, contexts: Mapping[EndpointTls, SSLContext]) -> None:
        self._timeouts, self._contexts = timeouts, contexts
        self.close()

    def upstream(self, address: Address) -> Upstream:
        """Raises `OSError` if the address is from another configuration, whose certificates are not at hand."""
        upstream = self._upstreams.get(address)
        if upstream is None:
            if address.tls is not None and address.tls not in self._contexts:
                raise OSError("the endpoint's certificates are not loaded")
            ssl = None if address.tls is None else self._contexts[address.tls]
            upstream = self._upstreams[address] = Upstream(address, ssl, self._timeouts, self._clock)
        return upstream

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_INTERVAL_S)
            self.sweep(self._clock())

    def sweep(self, now_s: float) -> None:
        for exchange in self.exchanges:
            exchange.check_time(now_s, self._timeouts)
        self._leave_frozen_ranks()
        for address, upstream in list(self._upstreams.items()):
            upstream.retire(now_s)
            if now_s - upstream.used_s > _FORGET_AFTER_S + self._timeouts.idle_connection:
                self._upstreams.pop(address).close()

    def close(self) -> None:
        """Exchanges go on, and their connections close after them."""
        for upstream in self._upstreams.values():
            upstream.close()
        self._upstreams.clear()

    def _leave_frozen_ranks(self) -> None:
        """Give up on a reply that has not begun, where its replica has stopped answering and another could serve."""
        for pool, listing in self._scheduler.catalog.pools.items():
            for exchange, (ask, grant) in self.exchanges.items() if listing.frozen_urls and listing.is_ready else ():
                if ask.pool == pool and grant.address.url in listing.frozen_urls and not exchange.has_begun:
                    exchange.give_up()
