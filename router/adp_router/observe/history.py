"""The last minutes of the whole router in a few figures, so that the status page has a past when it is opened."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from random import randrange
from typing import Any

from adp_router.dispatch.dispatcher import Dispatcher

STEP_S = 1.0
_STEPS = 300
_MAX_TTFTS = 256
_STEPS_OF_TTFTS = 10


@dataclass(slots=True)
class Tally:
    """What has ended since the last step."""

    requests: int = 0
    failures: int = 0
    prompt_tokens: int = 0
    matched_tokens: int = 0
    reported_tokens: int = 0
    cached_tokens: int = 0
    streams: int = 0
    ttfts_s: list[float] = field(default_factory=list)
    """An even sample of those of the streams."""

    def add_ttft(self, ttft_s: float) -> None:
        self.streams += 1
        if self.streams <= _MAX_TTFTS:
            self.ttfts_s.append(ttft_s)
        elif (at := randrange(self.streams)) < _MAX_TTFTS:
            self.ttfts_s[at] = ttft_s


class History:
    def __init__(self) -> None:
        self.tally = Tally()
        self.steps: deque[dict[str, Any]] = deque(maxlen=_STEPS)
        self._ttfts_s: deque[list[float]] = deque(maxlen=_STEPS_OF_TTFTS)

    def step(self, pools: Sequence[Dispatcher]) -> None:
        tally, self.tally = self.tally, Tally()
        self._ttfts_s.append(tally.ttfts_s)
        ttfts_s = sorted(chain.from_iterable(self._ttfts_s))
        self.steps.append(
            {
                "time": round(time.time(), 3),
                "requests": tally.requests,
                "failures": tally.failures,
                "prompt_tokens": tally.prompt_tokens,
                "matched_tokens": tally.matched_tokens,
                "reported_tokens": tally.reported_tokens,
                "cached_tokens": tally.cached_tokens,
                "ttft_median_s": round(ttfts_s[len(ttfts_s) // 2], 4) if ttfts_s else None,
                "ttft_p95_s": round(ttfts_s[int(len(ttfts_s) * 0.95)], 4) if ttfts_s else None,
                "waiting": sum(len(pool.waiting) for pool in pools),
                "active": sum(map(_active_requests, pools)),
            }
        )


def _active_requests(pool: Dispatcher) -> int:
    """A pair holds two leases only while its decode leg awaits its prefill leg."""
    if pool.fleet.split is None:
        return len(pool.leased)
    return sum(job.lease is not None and not job.lease.awaits_prefill for job in pool.leased)
