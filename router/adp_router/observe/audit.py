"""Sets predictions against what the engine reports, and falls back to `learned` while they are wrong."""

import logging
from collections import deque
from math import gcd
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from adp_router.cache.kernels import Keys
from adp_router.cache.table import NO_LANE
from adp_router.dispatch.jobs import Job, Lease
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.ranks import GONE, Endpoint, Rank
from adp_router.messages.results import Usage
from adp_router.telemetry.metrics import Metrics

_log = logging.getLogger(__name__)

_WINDOW = 32
_WRONG_TO_DRIFT = 16
_RIGHT_TO_HEAL = 16
_PIN_WINDOW = 16
_STRAYS_TO_WARN = 4
_EVENT_DELAY_S = 0.25

ADVICE = {
    "tokens": "the router's tokens are not the engine's; give the pool the engine's tokenizer and chat template",
    "pin": "the engine ignores the rank pin; upgrade it, or give each rank its own URL",
    "no_events": "no KV events arrive; check the engine's event settings, and the cache's address and bind",
    "block_size": "the engine reuses larger blocks than its events or probe say; check the block size of both",
    "salt": "the engine reuses blocks across salts; do not rely on cache_salt to keep tenants apart there",
    "too_low": "the engine holds more than is reported; check the tokenizer, and the cache's address for each rank",
    "too_high": "the engine reuses less than is reported; check prefix caching, the rank pin and the cache's size",
}


class _Miss(NamedTuple):
    rank: Rank
    reported_tokens: int
    cached_tokens: int
    length_differs: bool
    salted: bool


class Audit:
    def __init__(self, fleet: Fleet, metrics: Metrics) -> None:
        self.drift_cause: str | None = None
        """A key of `ADVICE`, while the fleet's reports are not trusted."""
        self._fleet = fleet
        self._metrics = metrics
        self._verdicts: deque[_Miss | None] = deque(maxlen=_WINDOW)
        self._odd_lengths_in_a_row = 0
        self._has_warned_of_lengths = False
        self._sightings_due: deque[tuple[float, Rank, Keys]] = deque(maxlen=4 * _PIN_WINDOW)
        self._strays: WeakKeyDictionary[Endpoint, deque[bool]] = WeakKeyDictionary()
        """For each endpoint, or the many that obey the pin would hide the one that does not."""
        self._ignoring_pin: WeakSet[Endpoint] = WeakSet()

    @property
    def pin_is_ignored(self) -> bool:
        return any(endpoint.ranks for endpoint in self._ignoring_pin)

    def record(self, job: Job, lease: Lease, usage: Usage, now_s: float) -> None:
        rank, cached = lease.rank, usage.cached_tokens
        if not job.is_pinned or job.prompt.has_stand_ins or rank.index == GONE:
            return
        # A partial mirror is sure to hear of a prompt only if the rank computed all of it.
        if rank.mirror is not None and len(rank.endpoint.ranks) > 1 and (cached == 0 or not rank.mirror.partial):
            self._expect_sighting(job, lease, now_s)
        if cached is None or lease.unanswered:
            return
        if lease.may_load:
            cached = min(cached, max(lease.matched_tokens, lease.reported_tokens))
        mirror = rank.mirror
        is_untouched = mirror is not None and mirror.block_size is None
        if mirror and is_untouched and not mirror.epoch and not mirror.partial and cached > lease.expected_tokens:
            mirror.partial = True  # it was cached before the router came, and a hit causes no event
            self._fleet.refresh()
        if not job.prompt.exact:
            return
        error = lease.matched_tokens - cached
        outcome = "exact" if not error else "over" if error > 0 else "under"
        self._metrics.predictions(self._fleet.name, rank.id, outcome).inc()
        self._metrics.prediction_error(self._fleet.name, rank.id).inc(abs(error))
        length_differs = usage.prompt_tokens not in (None, job.prompt.length)
        self._watch_lengths(length_differs)
        if (is_untouched or not rank.is_guessed) and (cached or lease.reported_tokens):
            miss = _Miss(rank, lease.reported_tokens, cached, length_differs, job.prompt.scope.salt is not None)
            self._judge(lease, miss)

    def tick(self, now_s: float) -> None:
        """See where the blocks of finished requests turned up."""
        while self._sightings_due and self._sightings_due[0][0] <= now_s:
            _, rank, key = self._sightings_due.popleft()
            if rank.index == GONE or rank.mirror is None:
                continue
            lanes = np.array([sibling.mirror.lane if sibling.mirror else NO_LANE for sibling in rank.endpoint.ranks])
            holds = np.zeros(len(lanes), np.int64)
            self._fleet.table.extend_matches(lanes, key, 1, holds)
            if holds.any():
                self._note_sighting(rank.endpoint, is_stray=not holds[rank.number])

    def _note_sighting(self, endpoint: Endpoint, *, is_stray: bool) -> None:
        strays = self._strays.setdefault(endpoint, deque(maxlen=_PIN_WINDOW))
        strays.append(is_stray)
        if not any(strays):
            self._ignoring_pin.discard(endpoint)
        elif sum(strays) >= _STRAYS_TO_WARN and endpoint not in self._ignoring_pin:
            self._ignoring_pin.add(endpoint)
            _log.warning("Blocks turn up on other ranks of %s than chosen: %s.", endpoint.name, ADVICE["pin"])

    def _expect_sighting(self, job: Job, lease: Lease, now_s: float) -> None:
        block_size = lease.rank.block_size or self._fleet.match_block_size
        assert lease.rank.mirror is not None
        keys = job.prompt.keys(block_size, self._fleet.key_model(job.prompt.scope), lease.rank.mirror.lookahead)
        if len(keys) * block_size > lease.reported_tokens and len(self._sightings_due) != self._sightings_due.maxlen:
            self._sightings_due.append((now_s + _EVENT_DELAY_S, lease.rank, keys[-1:].copy()))

    def _watch_lengths(self, differs: bool) -> None:
        self._odd_lengths_in_a_row = self._odd_lengths_in_a_row + 1 if differs else 0
        if self._odd_lengths_in_a_row == _WINDOW and not self._has_warned_of_lengths:
            self._has_warned_of_lengths = True
            if self.drift_cause != "tokens":
                _log.warning(
                    "The engines of pool %s count other prompt lengths: %s.", self._fleet.name, ADVICE["tokens"]
                )

    def _judge(self, lease: Lease, miss: _Miss) -> None:
        """A rank may also have come to hold what was pending, and may reuse part of one more block."""
        pending = lease.expected_tokens if lease.expected_tokens > lease.matched_tokens else 0
        branch = 0 if lease.resume is None else lease.resume.branch_tokens  # a state may have been saved unseen
        most = (
            max(lease.reported_tokens, pending, branch)
            + max(lease.rank.block_size or 0, self._fleet.match_block_size)
            - 1
        )
        if lease.reported_tokens <= miss.cached_tokens <= most:
            self._verdicts.append(None)
        else:
            self._verdicts.extend([miss] * (1 + miss.length_differs))  # a second sign, so it counts twice
        if self.drift_cause is None:
            if self._verdicts[-1] is not None and len(misses := list(filter(None, self._verdicts))) >= _WRONG_TO_DRIFT:
                self._distrust(self._likely_cause(misses))
        elif len(self._verdicts) >= _RIGHT_TO_HEAL and sum(map(bool, list(self._verdicts)[-_RIGHT_TO_HEAL:])) <= 1:
            self._distrust(None)

    def _distrust(self, cause: str | None) -> None:
        self.drift_cause = cause
        self._verdicts.clear()
        self._fleet.trusts_reports = cause is None
        self._fleet.refresh()
        if cause is None:
            _log.info("The predictions of pool %s hold again, and are used again.", self._fleet.name)
        else:
            message = "The predictions of pool %s drift, so it routes by what it has learned. Most likely %s."
            _log.warning(message, self._fleet.name, ADVICE[cause])

    def _likely_cause(self, misses: list[_Miss]) -> str:
        def mostly(signs: list[bool]) -> bool:
            return 2 * sum(signs) > len(signs)

        if mostly([miss.length_differs for miss in misses]):
            return "tokens"
        if self.pin_is_ignored:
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
