"""An engine's release, and what it does with the pin and the count of cached tokens on each route."""

import re
from functools import lru_cache

Release = tuple[int, int, int]

_PINS_SINCE: dict[tuple[str, str], str | None] = {
    ("vllm", "/v1/responses"): "0.35.0",
    ("vllm", "/v1/embeddings"): None,
    ("sglang", "/v1/responses"): "0.5.23",
    ("sglang", "/v1/embeddings"): None,
}
"""Where the pin is not always obeyed: the first release that is known to obey it, if there is one."""
_OMITS_ZERO_SINCE = {
    ("sglang", "/v1/chat/completions"): "0",
    ("sglang", "/v1/completions"): "0",
    ("sglang", "/v1/messages"): "0.5.18",
}
"""The first release that is known to count cached tokens there, though it may leave out a count of 0."""

_RELEASE = re.compile(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?")


def release_of(version: str | None) -> Release:
    """A version that is missing or unreadable counts as older than any."""
    found = _RELEASE.match(version or "")
    return (int(found[1]), int(found[2]), int(found[3] or 0)) if found else (0, 0, 0)


@lru_cache(256)
def ignores_pin(engine: str, version: str | None, route: str) -> bool:
    """A release that is not told is taken to be new. The audit notices if that is wrong."""
    since = _PINS_SINCE.get((engine, route), "0")
    return since is None or is_older(version, since)


def omits_zero(engine: str, version: str | None, route: str) -> bool:
    """Whether no count of cached tokens on this route means 0, given that the server has shown one on another."""
    since = _OMITS_ZERO_SINCE.get((engine, route))
    return since is not None and not is_older(version, since)


def is_older(version: str | None, release: str) -> bool:
    """A build from source without its tags calls itself 0.0 or 0.1."""
    return (0, 2, 0) <= release_of(version) < release_of(release)
