"""Says in the log and on the page when a route's prompts are not read as the engine reads them."""

import logging
import time
from collections.abc import Callable, Collection

from adp_router.messages.record import RequestRecord

_log = logging.getLogger(__name__)

_LASTS_S = 600.0
_BY_BYTES = "so they match only what this router sent"
_BY_LOAD = "so they are placed by load"
_PROBLEMS = {
    "unknown_ids": f"have tokens that the router cannot know, {_BY_BYTES}",
    "tokenize_failed": f"are not tokenized by the engine, {_BY_BYTES}; run adp-router doctor",
    "no_template": f"have no chat template, {_BY_BYTES}; give the pool one, or set tokenizer: engine",
    "tokenize_timeout": "are not tokenized in time; raise timeouts.tokenize",
    "tokenize_busy": f"find the tokenizer busy, {_BY_LOAD}; add workers",
    "policy_error": f"make the policy fail, {_BY_LOAD}; the router's log has the error",
    "unreadable": f"are served by the engine though the router cannot read them, {_BY_LOAD}; run adp-router doctor",
}


class Fallbacks:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._warned_s: dict[tuple[str, str, str], float] = {}

    def note(self, record: RequestRecord) -> None:
        """A request that the engine refused too was the client's mistake."""
        if record.status != 200 or record.fallback not in _PROBLEMS:
            return
        key, now_s = (record.pool, record.route, record.fallback), self._clock()
        if key not in self._warned_s or now_s - self._warned_s[key] >= _LASTS_S:
            self._warned_s[key] = now_s
            _log.warning("%s", _warning(*key))

    def warnings(self) -> list[str]:
        since_s = self._clock() - _LASTS_S
        return [_warning(*key) for key, warned_s in self._warned_s.items() if warned_s > since_s]

    def keep_only(self, pools: Collection[str]) -> None:
        self._warned_s = {key: warned_s for key, warned_s in self._warned_s.items() if key[0] in pools}


def _warning(pool: str, route: str, fallback: str) -> str:
    return f"Prompts of pool {pool} on {route} {_PROBLEMS[fallback]} ({fallback})."
