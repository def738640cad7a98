"""How far the predictions for one route are trusted. Each API has its own way to tokens, and so its own to go wrong.

Only requests with a predicted or a real hit are judged, and none on a learned or partial rank. A prediction is wrong
if the engine reused less, or at least a block more than was held or pending.
"""

import logging
from collections import deque
from math import gcd
from typing import NamedTuple

from adp_router.fleet.matching import Trust
from adp_router.fleet.ranks import Rank

_log = logging.getLogger(__name__)

_WINDOW = 32
_WRONG_TO_DRIFT = 16
_RIGHT_TO_HEAL = 16
_ODD_LENGTHS_TO_WARN = 4
_ODD_LENGTH_LASTS = 1024  # requests, among which the next turn of its conversation is likely to be

ADVICE = {
    "tokens": "the router's tokens are not the engine's; give the pool the engine's tokenizer and chat template",
    "pin": "the engine ignores the rank pin; upgrade it, or give each rank its own URL",
    "no_events": "no KV events arrive; check the engine's event settings, and the cache's address and bind",
    "block_size": "the engine reuses larger blocks than its events or probe say; check the block size of both",
    "salt": "the engine reuses blocks across salts; do not rely on cache_salt to keep tenants apart there",
    "too_low": "the engine holds more than is reported; check the tokenizer, and the cache's address for each rank",
    "too_high": "the engine reuses less than is reported; check prefix caching, the rank pin and the cache's size",
}


class Miss(NamedTuple):
    rank: Rank
    reported_tokens: int
    cached_tokens: int
    length_differs: bool
    salted: bool


class Drift:
    def __init__(self, pool: str, route: str) -> None:
        self.cause: str | None = None
        """A key of `ADVICE`, while the reports are not trusted."""
        self._place = f"pool {pool} on {route}"
        self._verdicts: deque[Miss | None] = deque(maxlen=_WINDOW)
        self._odd_lengths = 0
        self._since_odd_length = _ODD_LENGTH_LASTS

    @property
    def trust(self) -> Trust:
        if self.cause is not None:
            return Trust.LEARNED
        return Trust.BOTH if self._since_odd_length < _ODD_LENGTH_LASTS else Trust.REPORTS

    @property
    def warning(self) -> str | None:
        if self.cause is not None:
            advice = ADVICE[self.cause]
            return f"The predictions of {self._place} drift, so it routes by what it has learned. Most likely {advice}."
        if self._odd_lengths >= _ODD_LENGTHS_TO_WARN:
            effect = "so those prompts match only what this router sent"
            return f"The engines of {self._place} count other prompt lengths, {effect}: {ADVICE['tokens']}."
        return None

    def note_length(self, *, differs: bool) -> None:
        self._since_odd_length = 0 if differs else self._since_odd_length + 1
        if self._since_odd_length == _ODD_LENGTH_LASTS:
            self._odd_lengths = 0
        self._odd_lengths += differs
        if differs and self._odd_lengths == _ODD_LENGTHS_TO_WARN and self.cause is None:
            _log.warning("%s", self.warning)

    def note_right(self) -> None:
        self._verdicts.append(None)
        if self.cause is not None and list(self._verdicts)[-_RIGHT_TO_HEAL:].count(None) >= _RIGHT_TO_HEAL - 1:
            self.cause = None
            self._verdicts.clear()
            _log.info("The predictions of %s hold again, and are used again.", self._place)

    def note_miss(self, miss: Miss, *, pin_is_ignored: bool) -> None:
        self._verdicts.extend([miss] * (1 + miss.length_differs))  # a second sign, so it counts twice
        if self.cause is None and len(misses := list(filter(None, self._verdicts))) >= _WRONG_TO_DRIFT:
            self.cause = self._likely_cause(misses, pin_is_ignored=pin_is_ignored)
            self._verdicts.clear()
            _log.warning("%s", self.warning)

    def _likely_cause(self, misses: list[Miss], *, pin_is_ignored: bool) -> str:
        def mostly(signs: list[bool]) -> bool:
            return 2 * sum(signs) > len(signs)

        if mostly([miss.length_differs for miss in misses]):
            return "tokens"
        if pin_is_ignored:
            return "pin"
        if mostly([miss.rank.mirror is not None and miss.rank.mirror.block_size is None for miss in misses]):
            return "no_events"
        errors = [miss.reported_tokens - miss.cached_tokens for miss in misses]
        real_block_size = gcd(*(miss.cached_tokens for miss in misses))
        if mostly([0 < error < real_block_size for error in errors]):
            return "block_size"
        if mostly([error > 0 for error in errors]):
            return "too_high"
        has_had_hits = None in self._verdicts
        return "salt" if has_had_hits and all(miss.salted for miss in misses) else "too_low"
