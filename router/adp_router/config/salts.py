"""Which engines keep the caches of different salts apart, by route and by release."""

from collections.abc import Collection
from functools import lru_cache

from adp_router.config.releases import is_older, release_of

UNSALTED_ENGINES: dict[str, tuple[str, ...]] = {
    "llamacpp": ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"),
    "trtllm": ("/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"),
    "sglang": ("/v1/embeddings",),
}
"""The routes on which no release of an engine is known to do so."""
SALTED_SINCE: dict[str, dict[str, str]] = {"vllm": {"/v1/messages": "0.27.0"}, "sglang": {"/v1/messages": "1.0.1"}}
"""The first release that is known to do so on a route. Earlier ones drop the salt there without a word."""


@lru_cache(256)
def drops_salt(engine: str, version: str | None, route: str) -> bool:
    """Whether this release is known to cache a salted request as one with no salt."""
    return is_older(version, SALTED_SINCE.get(engine, {}).get(route, "0"))


def bars_on(route: str, allowed: Collection[str] = ()) -> frozenset[str]:
    """What may not serve a tenant on a route: all of an engine (`llamacpp`), or its old releases (`vllm<0.27.0`)."""
    bars = {engine for engine, routes in UNSALTED_ENGINES.items() if route in routes}
    bars |= {f"{engine}<{since[route]}" for engine, since in SALTED_SINCE.items() if route in since}
    return still_barred(bars, allowed)


def still_barred(bars: Collection[str], allowed: Collection[str]) -> frozenset[str]:
    return frozenset(bar for bar in bars if bar.partition("<")[0] not in allowed)


def is_barred(engine: str, version: str | None, bars: Collection[str]) -> bool:
    split = (bar.partition("<") for bar in bars)
    return any(name == engine and (not since or release_of(version) < release_of(since)) for name, _, since in split)
