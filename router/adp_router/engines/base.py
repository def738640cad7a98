"""What the router needs of an engine. This class is the plain OpenAI-style server; others add what they can tell."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from adp_router.engines.addresses import EventSource
from adp_router.engines.client import CallError, Client, as_peer
from adp_router.engines.parts import Part
from adp_router.engines.shapes import shaped
from adp_router.engines.tokenizing import Tokenizing
from adp_router.prompts.apis import Api

_MAX_ADAPTERS = 4096
_NOT_NOW = (408, 429, 500, 502, 503, 504)


class Facts(NamedTuple):
    """What an endpoint tells of itself. None, or empty, where it does not."""

    ranks: int | None = None
    block_size: int | None = None
    capacity_tokens: int | None = None
    event_sources: Sequence[EventSource] = ()
    """One for each rank."""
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
    root: object = None


class _Models(msgspec.Struct):
    data: list[_Model]


class Engine:
    """Every method may raise `CallError`."""

    _tokenizing_kind = Tokenizing
    will_tell_part = False
    """It is known to have the route, so a late answer is worth waiting for."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.tokenizing = self._tokenizing_kind(client)
        self._part: Part | None = None

    async def check_health(self, headers: dict[str, str] | None = None) -> bytes:
        return await self.client.get("/health", headers)

    async def is_asleep(self) -> bool:
        """Whether it has set its model aside, and keeps requests waiting though it is healthy."""
        return False

    async def discover(self) -> Facts:
        return Facts()

    async def part(self) -> Part:
        """Its part in a split pool. The answer is kept until `discover` or `forget_part` gives cause to doubt it."""
        if self._part is None:
            self._part = await self._read_part()
        return self._part

    def forget_part(self) -> None:
        self._part = None

    async def is_lockstep(self) -> bool | None:
        """Whether its ranks step together. None if it does not tell."""
        return None

    async def model_source(self) -> str | None:
        """The folder or the name on the hub that its weights came from."""
        models = shaped(await self.client.get_json("/v1/models"), _Models).data
        root = next((model.root for model in models if model.parent in (None, "", model.id)), None)
        return root if isinstance(root, str) else None

    async def adapters(self, peer_token: str | None = None) -> dict[str, str]:
        """Each adapter's name, with its base model's."""
        models = shaped(await self.client.get_json("/v1/models", as_peer(peer_token)), _Models).data[:_MAX_ADAPTERS]
        return {model.id: model.parent for model in models if model.parent and model.parent != model.id}

    async def loads(self) -> dict[int, Load] | None:
        """By the engine's own rank numbers. None if this kind of engine reports none."""
        return None

    async def tokenize(self, api: Api, body: dict[str, Any]) -> Sequence[int]:
        """The token ids that the engine would make of a request."""
        return await self.tokenizing.ids(api, body)

    async def _read_part(self) -> Part:
        return Part()

    async def _get_if_served(self, route: str) -> Any:
        """None if it lacks the route. One that is down or busy has not said so."""
        try:
            return await self.client.get_json(route)
        except CallError as error:
            if error.status is None or error.status in _NOT_NOW:
                raise
            return None
