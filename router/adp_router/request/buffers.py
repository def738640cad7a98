"""The bound on the bytes of all the request bodies that are held, shared fairly among tenants."""

from collections import Counter
from collections.abc import Callable

from adp_router.messages.errors import RefusedError


class Buffers:
    def __init__(self, max_bytes: int = 0) -> None:
        self.max_bytes = max_bytes
        self.used_bytes = 0
        self.of_tenant: dict[str, dict[BodyReservation, None]] = {}
        """Oldest first."""
        self.tenant_bytes: Counter[str] = Counter()


class BodyReservation:
    """One body's part of the buffers. When they are full, the tenant most over its share loses its newest body."""

    __slots__ = ("_buffers", "_bytes", "_on_loss", "_share", "_tenant")

    def __init__(
        self,
        buffers: Buffers,
        tenant: str | None = None,
        share: float = 1.0,
        on_loss: Callable[[RefusedError], None] | None = None,
    ) -> None:
        self._buffers = buffers
        self._tenant = tenant
        self._share = share
        self._on_loss = on_loss
        self._bytes = 0

    def check(self, size: int) -> None:
        """Refuse a body that could not be taken. While it is only promised, it costs nobody else anything."""
        if self._buffers.used_bytes + size > self._buffers.max_bytes:
            self._find_loser(size)

    def take(self, size: int) -> None:
        buffers = self._buffers
        while buffers.used_bytes + size > buffers.max_bytes:
            loser = self._find_loser(size)
            on_loss = loser._on_loss
            loser.release()
            if on_loss is not None:
                on_loss(_full())
        buffers.used_bytes += size
        self._bytes += size
        if self._tenant is not None and size:
            buffers.tenant_bytes[self._tenant] += size
            buffers.of_tenant.setdefault(self._tenant, {})[self] = None

    def release(self) -> None:
        buffers, tenant, size = self._buffers, self._tenant, self._bytes
        buffers.used_bytes -= size
        self._bytes, self._on_loss = 0, None
        if tenant is not None and size:
            buffers.tenant_bytes[tenant] -= size
            del buffers.of_tenant[tenant][self]
            if not buffers.of_tenant[tenant]:
                del buffers.of_tenant[tenant], buffers.tenant_bytes[tenant]

    def _find_loser(self, size: int) -> "BodyReservation":
        newest = (next(reversed(bodies)) for bodies in self._buffers.of_tenant.values())
        loser = max(newest, key=BodyReservation._weight, default=None)
        if loser is None or loser._weight() <= self._weight(size):
            raise _full()
        return loser

    def _weight(self, more_bytes: int = 0) -> float:
        return (self._buffers.tenant_bytes[self._tenant or ""] + more_bytes) / self._share


def _full() -> RefusedError:
    return RefusedError(503, "buffers_full", "The router holds too many request bodies. Try again soon.")
