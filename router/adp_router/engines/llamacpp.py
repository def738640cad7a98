"""llama.cpp's server. It reports nothing of its cache, and it accepts `cache_salt` without keeping salts apart."""

from collections.abc import Sequence
from typing import Any

import msgspec

from adp_router.engines.base import Count, Engine, Load, shaped
from adp_router.engines.prometheus import samples
from adp_router.prompts.apis import Api


class _Rendered(msgspec.Struct):
    prompt: str


class _Tokenized(msgspec.Struct):
    tokens: list[Count]


class LlamaCpp(Engine):
    async def loads(self) -> dict[int, Load]:
        page = await self.client.get("/metrics")
        names = ("llamacpp:requests_processing", "llamacpp:requests_deferred")
        return {0: Load(int(sum(sample.value for name in names for sample in samples(page, name))))}

    async def tokenize(self, api: Api, body: dict[str, Any]) -> Sequence[int]:
        if api is Api.CHAT:
            text = shaped(await self.client.pass_on("/apply-template", body), _Rendered).prompt
        elif api is Api.COMPLETIONS:
            text = shaped(body.get("prompt"), str)
        else:
            return await super().tokenize(api, body)
        reply = await self.client.pass_on("/tokenize", {"content": text, "add_special": True})
        return shaped(reply, _Tokenized).tokens
