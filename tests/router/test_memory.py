"""Nothing is kept for a request, a prompt or a salt beyond the budgets."""

import gc
import sys

from tests.support.routers import running
from tests.support.stubs import Stub


async def test_unique_prompts_with_unique_salts_leave_nothing_beyond_the_budgets(emulated_tokenizer, monkeypatch):
    monkeypatch.setattr("adp_router.observe.decisions.MAX_DECISIONS", 16)
    monkeypatch.setattr("adp_router.observe.expired.MAX_EXPIRED", 16)
    settings = {
        "pool": {"tokenizer": emulated_tokenizer},
        "limits": {"mirror_memory": "64KiB", "token_cache": "64KiB"},
        "log": {"requests": False},
        "health": {"interval": "1h", "load_interval": "1h"},
    }
    async with Stub() as engine, running({"url": engine.url, "ranks": 64}, **settings) as router:

        async def blocks_after(numbers):
            for number in numbers:
                await router.complete(f"{number} is another prompt. " * 20, cache_salt=f"salt-{number}")
            engine.seen.clear()
            gc.collect()
            return sys.getallocatedblocks()

        before, after = await blocks_after(range(400)), await blocks_after(range(400, 1400))
        assert after - before < 500, "less than one object for each two requests"
        assert 0 < await router.metric("adp_mirror_bytes") <= 64 * 1024
        assert await router.metric("adp_mirror_evicted_blocks_total") > 0
        assert 0 < router.router.http_worker.token_cache.used_bytes <= 64 * 1024
