"""Says when the p99 of the time to the first token has risen, and what has changed with it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from adp_router.admin.findings.words import duration
from adp_router.observe.history import WINDOW_STEPS, History, Stream

_Steps = Sequence[dict[str, Any]]

_LEAST_STREAMS = 10
_RISE = 2.0
_LEAST_RISE_S = 0.1
_SHARE_OF_WAITING = 1 / 3
_SHARE_ON_ONE = 2 / 3
_FALL_OF_HITS = 0.1
_GROWTH = 1.5


def sentences(history: History) -> Iterator[str]:
    """The last window is set against the usual one of the minutes before."""
    steps = list(history.steps)
    now = steps[-WINDOW_STEPS:]
    before = [step for step in steps[:-WINDOW_STEPS] if step["sampled_streams"] >= _LEAST_STREAMS]
    if len(before) < WINDOW_STEPS or len(history.streams) < _LEAST_STREAMS:
        return
    usual_s, p99_s = median(step["ttft_p99_s"] for step in before), now[-1]["ttft_p99_s"]
    late_s = max(_RISE * usual_s, usual_s + _LEAST_RISE_S)
    if p99_s < late_s:
        return
    calm = [step for step in before if step["ttft_p99_s"] < late_s]
    causes = [
        _waiting(calm, now, p99_s - usual_s),
        _one_place(history.streams, usual_s, late_s),
        _fewer_hits(calm, now),
        _growth(calm, now, "prompt_tokens", "prompts", "The mean prompt grew from {:,.0f} to {:,.0f} tokens."),
        _growth(calm, now, "prompts", "seconds", "Traffic grew from {:,.1f} to {:,.1f} requests a second."),
    ]
    found = " ".join(filter(None, causes)) or "No single rank, wait in the router or fall of the hit rate explains it."
    yield f"The p99 of the time to the first token rose from {duration(usual_s)} to {duration(p99_s)}. {found}"


def _waiting(before: _Steps, now: _Steps, rise_s: float) -> str | None:
    usual_s, wait_s = median(step["wait_p99_s"] for step in before), now[-1]["wait_p99_s"]
    if wait_s - usual_s < _SHARE_OF_WAITING * rise_s:
        return None
    return f"Requests wait in the router: the p99 of that rose from {duration(usual_s)} to {duration(wait_s)}."


def _one_place(streams: list[Stream], usual_s: float, late_s: float) -> str | None:
    """A rank or an endpoint that has most of the streams that were late after leaving the router, but not of all."""
    late = [(pool, rank) for ttft_s, wait_s, pool, rank in streams if ttft_s >= late_s and ttft_s - wait_s > usual_s]
    for kind, place_of in (("rank", str), ("endpoint", lambda rank: rank.rpartition("/")[0])):
        for (pool, place), count in Counter((pool, place_of(rank)) for pool, rank in late).most_common(1):
            share = sum(one == pool and place_of(rank) == place for _, _, one, rank in streams) / len(streams)
            if share < _SHARE_ON_ONE <= count / len(late):
                return f"Of {len(late):,} late streams, {count:,} ran on {kind} {place}, which had {share:.0%} of all."
    return None


def _fewer_hits(before: _Steps, now: _Steps) -> str | None:
    """The engines' own counts go first."""
    for kind, keys in (("", ("cached_tokens", "reported_tokens")), ("predicted ", ("matched_tokens", "prompt_tokens"))):
        usual, rate = _ratio(before, *keys), _ratio(now, *keys)
        if usual is not None and rate is not None and usual - rate >= _FALL_OF_HITS:
            return f"The {kind}hit rate fell from {usual:.0%} to {rate:.0%}."
    return None


def _growth(before: _Steps, now: _Steps, part: str, of: str, sentence: str) -> str | None:
    usual, present = _ratio(before, part, of), _ratio(now, part, of)
    return sentence.format(usual, present) if usual and present and present >= _GROWTH * usual else None


def _ratio(steps: _Steps, part: str, of: str) -> float | None:
    total = sum(step[of] for step in steps)
    return sum(step[part] for step in steps) / total if total else None
