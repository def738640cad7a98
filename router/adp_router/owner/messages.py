"""What request handlers and the owner say to each other: plain values, which can cross between processes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from adp_router.cache.keys import Prompt
from adp_router.config.tenants import Allowance
from adp_router.config.tls import EndpointTls
from adp_router.dispatch.jobs import Usage
from adp_router.owner.catalog import Catalog
from adp_router.owner.request_record import RequestRecord
from adp_router.prompts.apis import Api


class FrontChoice(Struct):
    """What a front router has decided, and tells its sidecar."""

    router: str
    rank: int
    ticket: int
    matched_tokens: int
    max_hold_s: float


class Ask(Struct):
    pool: str
    prompt: Prompt
    request_id: str = ""
    streams: bool = False
    tenant: str | None = None
    priority: int = 0
    share: float = 1.0
    barred_engines: frozenset[str] = frozenset()
    """Those that would not keep the request's salt apart."""
    pin: str | None = None
    """A rank's id, or its number in the pool."""
    strict: bool = False
    conversation: int | None = None
    is_response: bool = False
    """It is for /v1/responses."""
    previous_response: str | None = None
    choice: FrontChoice | None = None
    tried: tuple[str, ...] = ()
    """The ranks of earlier attempts."""
    retry: str | None = None
    """What went wrong in the last of them: connect, reset, timeout, overloaded, error or response_elsewhere."""


class Address(Struct, frozen=True, cache_hash=True):
    """How to reach an endpoint."""

    url: str
    api_key: str | None
    tls: EndpointTls | None


class Grant(Struct):
    rank_id: str
    address: Address
    pin: int | None
    """The number by which the endpoint knows the rank, if it has several or is a sidecar."""
    matched_tokens: int
    fallback: str | None
    is_sidecar: bool
    peer_token: str | None
    """Set for a sidecar that honours our choice."""
    ticket: int
    max_hold_s: float


class Outcome(Struct):
    """How an attempt ended. With nothing set it says nothing of the rank, as when the client left or was wrong."""

    usage: Usage | None = None
    """Set if the rank served the request."""
    response_id: str | None = None
    is_fault: bool = False


class Vitals(NamedTuple):
    """How a frontend is doing."""

    lag_s: float
    token_cache_bytes: int
    buffered_bytes: int


class RefusedError(Exception):
    """The router answers a request itself. `code` is for programs, and the text for people."""

    def __init__(self, status: int, code: str, message: str, retry_after_s: int = 1) -> None:
        super().__init__(status, code, message, retry_after_s)
        self.status = status
        self.code = code
        self.message = message
        self.retry_after_s = retry_after_s


class OwnerLink(Protocol):
    """All that a request handler may ask of the owner. Whatever is awaited may raise `RefusedError`."""

    catalog: Catalog

    async def admit(self, key: int, tenant: str, allowance: Allowance) -> None:
        """Count a request against its tenant's limits, until `finish` with the same key."""

    async def place(self, key: int, ask: Ask) -> Grant:
        """Begin an attempt. However this ends, `settle` must follow with the same key."""

    def first_token(self, key: int) -> None: ...

    def settle(self, key: int, outcome: Outcome) -> None: ...

    def finish(self, key: int, record: RequestRecord) -> None:
        """The request is over, after any number of attempts."""

    def report(self, vitals: Vitals) -> None: ...

    async def list_models(self, authorization: str | None) -> list[dict[str, Any]]: ...

    async def tokenize(self, pool: str, api: Api, body: dict[str, Any]) -> Sequence[int]:
        """Ask an engine of the pool. Raises `CallError`."""
