"""Each tenant's limits on concurrency and rate."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial
from math import ceil

from adp_router.config.tenants import Allowance
from adp_router.messages.errors import RefusedError

_MAX_BUCKETS = 100_000  # a gateway may name any number of tenants; the longest idle one is given a full bucket


class TenantLimits:
    def __init__(self) -> None:
        self._tenant_of: dict[int, str] = {}
        self._active: Counter[str] = Counter()
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()
        """The requests that a tenant had left, and when."""

    def admit(self, key: int, tenant: str, allowance: Allowance, now_s: float) -> None:
        """Raises `RefusedError`. A refused request uses up nothing."""
        most = allowance.max_concurrent
        if most is not None and self._active[tenant] >= most:
            raise RefusedError(429, "concurrency_limit", f"You may have {most} request(s) at a time.")
        if (rate := allowance.max_rate) is not None:
            burst = allowance.burst or ceil(rate)
            left, then_s = self._buckets.pop(tenant, (burst, now_s))
            left = min(left + (now_s - then_s) * rate, burst)
            self._buckets[tenant] = left - (left >= 1), now_s
            if len(self._buckets) > _MAX_BUCKETS:
                self._buckets.popitem(last=False)
            if left < 1:
                raise RefusedError(429, "rate_limit", "You are over your rate of requests.", ceil((1 - left) / rate))
        self._tenant_of[key] = tenant
        self._active[tenant] += 1

    def release(self, key: int) -> None:
        if (tenant := self._tenant_of.pop(key, None)) is not None:
            self._count_out(tenant)

    def prolong(self, key: int) -> Callable[[], None] | None:
        """The request counts until what this gives is called, and no longer until `release`."""
        tenant = self._tenant_of.pop(key, None)
        return None if tenant is None else partial(self._count_out, tenant)

    def _count_out(self, tenant: str) -> None:
        self._active[tenant] -= 1
        if not self._active[tenant]:
            del self._active[tenant]
