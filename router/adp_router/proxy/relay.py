"""What all deliveries of one HTTP worker share: the connections to endpoints, and the watch on time."""

import asyncio
from collections.abc import Callable, Mapping
from ssl import SSLContext

from adp_router.config.schema import Config
from adp_router.config.tls import EndpointTls
from adp_router.messages.link import SchedulerLink
from adp_router.messages.placement import Address
from adp_router.proxy.exchange import Exchange
from adp_router.proxy.upstream import Upstream
from adp_router.request.context import RequestContext

_SWEEP_INTERVAL_S = 0.1
_REVIEW_INTERVAL_S = 0.25
_FORGET_AFTER_S = 60.0


class Relay:
    """Call `configure` before anything else."""

    def __init__(self, scheduler: SchedulerLink, clock: Callable[[], float]) -> None:
        self.scheduler = scheduler
        self.keeps_clients = True
        self.exchanges: dict[Exchange, RequestContext] = {}
        self._clock = clock
        self._upstreams: dict[Address, Upstream] = {}

    def configure(self, config: Config, contexts: Mapping[EndpointTls, SSLContext]) -> None:
        self.timeouts, self.max_body, self._contexts = config.timeouts, config.limits.body, contexts
        self.close()

    def upstream(self, address: Address) -> Upstream:
        """Raises `OSError` if the address is from another configuration, whose certificates are not at hand."""
        upstream = self._upstreams.get(address)
        if upstream is None:
            if address.tls is not None and address.tls not in self._contexts:
                raise OSError("the endpoint's certificates are not loaded")
            ssl = None if address.tls is None else self._contexts[address.tls]
            upstream = self._upstreams[address] = Upstream(address, ssl, self.timeouts, self._clock)
        return upstream

    async def keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_INTERVAL_S)
            self.sweep(self._clock())

    async def keep_reviewing(self) -> None:
        while True:
            await asyncio.sleep(_REVIEW_INTERVAL_S)
            if self.exchanges:
                await self.review()

    def sweep(self, now_s: float) -> None:
        for exchange in self.exchanges:
            exchange.check_time(now_s, self.timeouts)
        for address, upstream in list(self._upstreams.items()):
            upstream.retire(now_s)
            if now_s - upstream.used_s > _FORGET_AFTER_S + self.timeouts.idle_connection:
                self._upstreams.pop(address).close()

    async def review(self) -> None:
        """Tell the scheduler which ranks are alive, and take back the requests that it wants to move."""
        flowing, movable = [], {}
        for exchange, context in self.exchanges.items():
            if exchange.has_flowed:
                exchange.has_flowed = False
                flowing.append(context.key)
            if context.body is not None and context.api is not None:
                movable[context.key] = context, exchange
        for key in await self.scheduler.review(flowing, list(movable)):
            context, exchange = movable[key]
            if context.body is not None:
                exchange.end("recall")

    def close(self) -> None:
        """Exchanges go on, and their connections close after them."""
        for upstream in self._upstreams.values():
            upstream.close()
        self._upstreams.clear()
