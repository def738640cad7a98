"""How each engine is asked for the token ids of a request."""

from collections.abc import Sequence
from typing import Any

import msgspec

from adp_router.engines.client import CallError, Client
from adp_router.engines.shapes import Count, shaped
from adp_router.prompts.apis import Api


class _Rendered(msgspec.Struct):
    token_ids: list[Count]


class _Applied(msgspec.Struct):
    prompt: str


class _Tokenized(msgspec.Struct):
    tokens: list[Count]


class Tokenizing:
    """That of a server with no route for it."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def follow(self, version: str | None) -> None:
        """The engine has been asked about itself again, and may be another one now."""

    async def ids(self, api: Api, body: dict[str, Any]) -> Sequence[int]:
        raise CallError("this kind of engine has no route that tokenizes", 404)


class VllmTokenizing(Tokenizing):
    _can_render = True

    def follow(self, version: str | None) -> None:
        self._can_render = True

    async def ids(self, api: Api, body: dict[str, Any]) -> Sequence[int]:
        """By the render route where it is switched on: `/tokenize` drops reasoning, and knows only two APIs."""
        if self._can_render and api is not Api.EMBEDDINGS:
            try:
                rendered = await self._client.pass_on(f"{api.value}/render", body)
                return shaped(rendered[0] if isinstance(rendered, list) and rendered else rendered, _Rendered).token_ids
            except CallError as error:
                if error.status not in (403, 404, 405):  # 403 without --enable-scale-out
                    raise
        if api not in (Api.CHAT, Api.COMPLETIONS):
            raise CallError("only the render routes tokenize this API", 404)
        tokens = shaped(await self._client.pass_on("/tokenize", body), _Tokenized).tokens
        self._can_render = False  # the refusal was about the route, not about the request's model
        return tokens


class SglangTokenizing(Tokenizing):
    async def ids(self, api: Api, body: dict[str, Any]) -> Sequence[int]:
        if api not in (Api.CHAT, Api.COMPLETIONS):
            return await super().ids(api, body)
        return shaped(await self._client.pass_on("/tokenize", body), _Tokenized).tokens


class LlamaCppTokenizing(Tokenizing):
    async def ids(self, api: Api, body: dict[str, Any]) -> Sequence[int]:
        if api is Api.CHAT:
            text = shaped(await self._client.pass_on("/apply-template", body), _Applied).prompt
        elif api is Api.COMPLETIONS:
            text = shaped(body.get("prompt"), str)
        else:
            return await super().ids(api, body)
        reply = await self._client.pass_on("/tokenize", {"content": text, "add_special": True})
        return shaped(reply, _Tokenized).tokens
