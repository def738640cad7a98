"""llama.cpp's server. It reports nothing of its cache, and it accepts `cache_salt` without keeping salts apart."""

from adp_router.engines.base import Engine, Load
from adp_router.engines.prometheus import samples
from adp_router.engines.tokenizing import LlamaCppTokenizing


class LlamaCpp(Engine):
    _tokenizing_kind = LlamaCppTokenizing

    async def loads(self) -> dict[int, Load]:
        page = await self.client.get("/metrics")
        names = ("llamacpp:requests_processing", "llamacpp:requests_deferred")
        return {0: Load(int(sum(sample.value for name in names for sample in samples(page, name))))}
