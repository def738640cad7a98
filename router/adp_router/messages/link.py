"""The scheduler as an HTTP worker knows it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from adp_router.config.tenants import Allowance
from adp_router.messages.catalog import Catalog
from adp_router.messages.placement import Placement, PlacementRequest, RankLease
from adp_router.messages.record import RequestRecord
from adp_router.messages.results import Outcome
from adp_router.prompts.apis import Api


class Vitals(NamedTuple):
    """How an HTTP worker is doing."""

    lag_s: float
    token_cache_bytes: int
    buffered_bytes: int


class SchedulerLink(Protocol):
    """All that a request handler may ask of the scheduler. Whatever is awaited may raise `RefusedError`.

    A request keeps one `key` from its first call until `finish`.
    """

    catalog: Catalog

    async def admit(self, key: int, tenant: str, allowance: Allowance) -> None:
        """Count a request against its tenant's limits, until `finish`."""

    async def place(self, key: int, request: PlacementRequest) -> Placement:
        """Begin an attempt. However this ends, `settle` must follow."""

    def prefilled(self, key: int, outcome: Outcome) -> None:
        """The prefill leg of a pair has answered, and a decode leg follows or is under way."""

    async def place_decode(self, key: int, *, transfers: bool) -> RankLease | None:
        """After `prefilled`, where the decode leg has no lease yet. None if no rank is left for it."""

    async def move(self, key: int, destination: str) -> RankLease | None:
        """A gateway has sent the request to this `ip:port` instead. None if that is not in the pool: the lease ends."""

    def first_token(self, key: int) -> None: ...

    def settle(self, key: int, outcome: Outcome) -> None: ...

    def finish(self, key: int, record: RequestRecord) -> None:
        """The request is over, after any number of attempts."""

    async def review(self, flowing: Sequence[int], movable: Sequence[int]) -> list[int]:
        """Tell which replies have flowed lately. Gives those of `movable` that should leave their ranks."""

    def report(self, vitals: Vitals) -> None: ...

    async def list_models(self, authorization: str | None) -> list[dict[str, Any]]: ...

    async def find_adapters(self) -> None:
        """Afterwards the catalog has those that the engines had loaded before."""

    async def cors_headers(self, origin: str) -> dict[str, str]:
        """Those that the engines would put on a reply to a page of this origin."""

    async def tokenize(self, pool: str, api: Api, body: dict[str, Any]) -> Sequence[int]:
        """Ask an engine of the pool. Raises `CallError`."""
