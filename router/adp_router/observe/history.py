"""The last minutes of the whole router in a few figures, so that the status page has a past when it is opened."""

import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter
from random import randrange
from typing import Any, Literal, NamedTuple

from adp_router.dispatch.dispatcher import Dispatcher
from adp_router.dispatch.jobs import Job
from adp_router.messages.record import RequestRecord, is_failure
from adp_router.messages.results import Usage
from adp_router.observe.first_tokens import FirstTokens, quantile

STEP_S = 1.0
WINDOW_STEPS = 10
"""Percentiles are over so many steps."""
_STEPS = 300
_STEPS_OF_ENDINGS = 60
_MAX_STREAMS = 256
_FATES = ("served", "refused", "failed", "rejected", "left")

Stream = tuple[float, float, str, str]
"""Its time to the first token, the part of that before it had a rank, its pool, and the rank that prefilled."""


class Ending(NamedTuple):
    """All values come from the configuration or from fixed lists, so there are few of these."""

    pool: str
    status: int
    ended_by: str
    error: str | None
    unpaired: str | None
    was_retried: bool

    @property
    def fate(self) -> Literal["served", "refused", "failed", "rejected", "left"]:
        if self.status == 429 or (self.status == 503 and self.ended_by == "router"):
            return "refused"
        if is_failure(self.status, self.ended_by):
            return "failed"
        if self.ended_by in ("client", "client_timeout"):
            return "left"
        return "rejected" if self.status >= 400 else "served"


@dataclass(slots=True)
class _Tally:
    """What has ended since the last step. A request is audited if its reply gave its cached tokens."""

    prompts: int = 0
    prompt_tokens: int = 0
    matched_tokens: int = 0
    audited: int = 0
    reported_tokens: int = 0
    audited_matched_tokens: float = 0
    cached_tokens: int = 0
    streams: int = 0
    sample: list[Stream] = field(default_factory=list)
    endings: dict[tuple[Any, ...], int] = field(default_factory=dict)
    """By the fields of `Ending`, as a plain tuple is much quicker to make."""


class History:
    def __init__(self) -> None:
        self.steps: deque[dict[str, Any]] = deque(maxlen=_STEPS)
        self.first_tokens = FirstTokens()
        self.streams: list[Stream] = []
        """An even sample of each of the last `WINDOW_STEPS`."""
        self._tally = _Tally()
        self._samples: deque[list[Stream]] = deque(maxlen=WINDOW_STEPS)
        self._endings: deque[dict[tuple[Any, ...], int]] = deque(maxlen=_STEPS_OF_ENDINGS)
        self._stepped_s = time.monotonic()

    def served(self, job: Job, usage: Usage) -> None:
        assert job.lease is not None
        tally, length, matched = self._tally, job.prompt.length, job.lease.matched_tokens
        tally.prompts += 1
        tally.prompt_tokens += length
        tally.matched_tokens += matched
        if usage.cached_tokens is not None:
            reported = usage.prompt_tokens or length
            tally.audited += 1
            tally.reported_tokens += reported
            tally.cached_tokens += usage.cached_tokens
            tally.audited_matched_tokens += matched and matched * reported / length  # ours may be counted in bytes

    def finished(self, record: RequestRecord) -> None:
        """An errand counts only if it fails: it may well ask several servers, and tells nothing of the model."""
        if record.is_errand and not is_failure(record.status, record.ended_by):
            return
        tally = self._tally
        ending = record.pool, record.status, record.ended_by, record.error, record.unpaired, record.attempts > 1
        tally.endings[ending] = tally.endings.get(ending, 0) + 1
        if record.ttft_s is not None:
            stream = record.ttft_s, record.placement_s or 0.0, record.pool, record.prefill_rank or record.rank
            tally.streams += 1
            if tally.streams <= _MAX_STREAMS:
                tally.sample.append(stream)
            elif (at := randrange(tally.streams)) < _MAX_STREAMS:
                tally.sample[at] = stream

    def recent_endings(self) -> Counter[Ending]:
        """Of the last minute."""
        counts: Counter[tuple[Any, ...]] = Counter()
        for endings in (*self._endings, self._tally.endings):
            counts.update(endings)
        return Counter({Ending(*ending): count for ending, count in counts.items()})

    def step(self, pools: Sequence[Dispatcher]) -> None:
        tally, self._tally = self._tally, _Tally()
        since_s, self._stepped_s = self._stepped_s, time.monotonic()
        self.first_tokens.forget_gone()
        self._endings.append(tally.endings)
        self._samples.append(tally.sample)
        self.streams = list(chain.from_iterable(self._samples))
        ttfts_s, waits_s = (sorted(map(itemgetter(at), self.streams)) for at in range(2))
        fates = dict.fromkeys(_FATES, 0)
        for ending, count in tally.endings.items():
            fates[Ending(*ending).fate] += count
        self.steps.append(
            {
                "time": round(time.time(), 3),
                "seconds": round(self._stepped_s - since_s, 3),
                **fates,
                "prompts": tally.prompts,
                "prompt_tokens": tally.prompt_tokens,
                "matched_tokens": tally.matched_tokens,
                "audited": tally.audited,
                "reported_tokens": tally.reported_tokens,
                "audited_matched_tokens": round(tally.audited_matched_tokens),
                "cached_tokens": tally.cached_tokens,
                "sampled_streams": len(ttfts_s),
                "ttft_median_s": quantile(ttfts_s, 0.5),
                "ttft_p99_s": quantile(ttfts_s, 0.99),
                "wait_p99_s": quantile(waits_s, 0.99),
                "waiting": sum(pool.waiting_requests for pool in pools),
                "active": sum(pool.active_requests for pool in pools),
            }
        )
