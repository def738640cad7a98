"""Adds up the bills of each tenant. A gateway may name any number of tenants, so only so many get series."""

from collections.abc import Collection
from itertools import islice, product

from adp_router.config.schema import Config
from adp_router.messages.bills import KINDS, Bill
from adp_router.telemetry.metrics import Metrics

MAX_UNLISTED = 256
OTHERS = "other tenants"
"""No tenant's name has a space."""
IDLE_PRUNINGS = 12
_MAX_AT_ZERO = 512
_BASES = ("reported", "estimated")


class Billing:
    def __init__(self, metrics: Metrics) -> None:
        self._tokens = metrics.tenant_tokens
        self._listed: set[str] = set()
        self._unlisted: dict[str, int] = {}
        """Those that have series, each with the prunings since its last bill."""

    def configure(self, config: Config) -> None:
        """Series start at 0 where they can be foreseen, as Prometheus sees no increase in a first sample."""
        names = [""] if config.tenants is None else [tenant.name for tenant in config.tenants.keys]
        self._listed = {"", *names}
        for tenant, pool in islice(product(names, config.pools), _MAX_AT_ZERO):
            for kind, basis in product(KINDS, _BASES):
                self._tokens(pool.name, tenant, kind, basis)

    def add(self, pool: str, tenant: str, bill: Bill) -> None:
        if tenant not in self._listed:
            if tenant in self._unlisted or len(self._unlisted) < MAX_UNLISTED:
                self._unlisted[tenant] = 0
            else:
                tenant = OTHERS
        self._tokens(pool, tenant, "prompt", _BASES["prompt" in bill.estimated]).value += bill.prompt
        self._tokens(pool, tenant, "cached", _BASES["cached" in bill.estimated]).value += bill.cached
        self._tokens(pool, tenant, "output", _BASES["output" in bill.estimated]).value += bill.output

    def prune(self) -> Collection[str]:
        """Those that have long been idle make room. Gives the names whose series stay."""
        self._unlisted = {name: idle + 1 for name, idle in self._unlisted.items() if idle < IDLE_PRUNINGS}
        return {OTHERS, *self._listed, *self._unlisted}
