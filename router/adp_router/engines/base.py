"""What the router needs of an engine. This class is the plain OpenAI-style server; others add what they can tell."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from adp_router.config.schema import MAX_RANKS
from adp_router.engines.client import CallError, Client, as_peer
from adp_router.prompts.apis import Api

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Positive = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
RankCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]
Shape = TypeVar("Shape")

_MAX_ADAPTERS = 4096


class EventSource(NamedTuple):
    address: str
    replay: str | None
    bind: bool
    """The engine connects, so the subscriber has to listen."""


class Facts(NamedTuple):
    """What an endpoint tells of itself. None, or empty, where it does not."""

    ranks: int | None = None
    block_size: int | None = None
    capacity_tokens: int | None = None
    event_sources: Sequence[EventSource] = ()
    """One for each rank."""
    pins_responses: bool | None = None
    version: str | None = None


class Load(NamedTuple):
    """One rank's load by the engine's own count, which includes traffic that bypasses the router."""

    active_requests: int
    queued_prefill_tokens: int = 0
    context_tokens: int = 0
    kv_usage: float = 0.0


class _Model(msgspec.Struct):
    id: str
    parent: str | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


def shaped(value: object, shape: type[Shape]) -> Shape:
    """Check an endpoint's JSON before anything relies on it."""
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        raise CallError(f"the reply has an unexpected shape: {error}", 200) from None


class Engine:
    """Every method may raise `CallError`."""

    def __init__(self, client: Client) -> None:
        self.client = client

    async def check_health(self, headers: dict[str, str] | None = None) -> bytes:
        return await self.client.get("/health", headers)

    async def is_asleep(self) -> bool:
        """Whether it has set its model aside, and keeps requests waiting though it is healthy."""
        return False

    async def discover(self) -> Facts:
        return Facts()

    async def adapters(self, peer_token: str | None = None) -> dict[str, str]:
        """Each adapter's name, with its base model's."""
        models = shaped(await self.client.get_json("/v1/models", as_peer(peer_token)), _Models).data[:_MAX_ADAPTERS]
        return {model.id: model.parent for model in models if model.parent and model.parent != model.id}

    async def loads(self) -> dict[int, Load] | None:
        """By the engine's own rank numbers. None if this kind of engine reports none."""
        return None

    async def tokenize(self, api: Api, body: dict[str, Any]) -> Sequence[int]:
        """The token ids that the engine would make of a request."""
        raise CallError("this kind of engine has no route that tokenizes", 404)
