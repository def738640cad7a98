"""The scheduler as an HTTP worker knows it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from adp_router.config.tenants import Allowance
from adp_router.messages.catalog import Catalog
from adp_router.messages.placement import Outcome, Placement, PlacementRequest
from adp_router.messages.record import RequestRecord
from adp_router.prompts.apis import Api


class Vitals(NamedTuple):
    """How an HTTP worker is doing."""

    lag_s: float
    token_cache_bytes: int
    buffered_bytes: int


class SchedulerLink(Protocol):
    """All that a request handler may ask of the scheduler. Whatever is awaited may raise `RefusedError`."""

    catalog: Catalog

    async def admit(self, key: int, tenant: str, allowance: Allowance) -> None:
        """Count a request against its tenant's limits, until `finish` with the same key."""

    async def place(self, key: int, ask: PlacementRequest) -> Placement:
        """Begin an attempt. However this ends, `settle` must follow with the same key."""

    def first_token(self, key: int) -> None: ...

    def settle(self, key: int, outcome: Outcome) -> None: ...

    def finish(self, key: int, record: RequestRecord) -> None:
        """The request is over, after any number of attempts."""

    def report(self, vitals: Vitals) -> None: ...

    async def list_models(self, authorization: str | None) -> list[dict[str, Any]]: ...

    async def tokenize(self, pool: str, api: Api, body: dict[str, Any]) -> Sequence[int]:
        """Ask an engine of the pool. Raises `CallError`."""
