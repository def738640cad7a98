"""Measures how long one rank's prefill stalls a stream on another, and sets that against what the router concludes."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from typing import NamedTuple

from adp_router.doctor.findings import Finding, ok, skipped, warning
from adp_router.doctor.samples import INVALID
from adp_router.doctor.subject import Subject
from adp_router.engines.client import CallError
from adp_router.fleet.lockstep import Basis, Lockstep, conclude
from adp_router.health.lockstep import read_signs

_CHECK = "lockstep"
_TRIES = 3
_PREFILL_TOKENS = (4000, 2000, 1000, 500)  # the first that fits the model's context
_STREAM_TOKENS = 400
_WARM_UP_EVENTS = 4
_USUAL_EVENTS = 12
_MIN_STEPS = 4  # a prefill that takes the time of fewer steps shows nothing
_MIN_STEP_S = 0.001  # a quicker stream is paced by something else than a model
_STALLED_SHARE = 0.65
_FREE_SHARE = 0.35
_FROM = {
    Basis.CONFIGURATION: "by the configuration",
    Basis.ENGINE: "by the engine's own account",
    Basis.MODEL: "by the model's config.json",
    Basis.TOKENIZER: "by the config.json beside the tokenizer",
}


class _Stall(NamedTuple):
    share: float
    tokens: int
    prefill_s: float

    def __str__(self) -> str:
        prefill = f"a prefill of {self.tokens} tokens took {self.prefill_s:.2f} s"
        return f"{prefill}, and stalled a stream on another rank for {self.share * self.prefill_s:.2f} s"


async def check_lockstep(subject: Subject, clock: Callable[[], float] = time.monotonic) -> Finding:
    """For an engine with several ranks, which obeys the pin. Raises `CallError` if it stops answering."""
    signs = await read_signs(subject.engine, subject.pool)
    found = conclude([(subject.config.lockstep, signs)], subject.ranks)
    stalls = sorted(filter(None, [await _measure(subject, clock) for _ in range(0 if subject.detours else _TRIES)]))
    told = _told(found, subject)
    if len(stalls) < _TRIES - 1:
        return (skipped if found.basis is Basis.NONE else ok)(_CHECK, f"{told}; no stall could be timed")
    stall = stalls[len(stalls) // 2]
    verdict = f"{told}; {stall}"
    # Other traffic stalls the stream too, so it takes every try to contradict anything.
    is_stalled, is_free = stalls[0].share > _STALLED_SHARE, stalls[-1].share < _FREE_SHARE
    if (is_stalled and not found.holds) or (is_free and found.holds):
        return warning(_CHECK, verdict, f"give the endpoint lockstep: {str(is_stalled).lower()}")
    return ok(_CHECK, verdict)


def _told(found: Lockstep, subject: Subject) -> str:
    if found.basis is Basis.NONE:
        effect = "" if subject.is_split else ", so the router will learn it from traffic"
        return f"nothing tells whether the ranks step together{effect}"
    return f"the ranks {'step together' if found.holds else 'are independent'}, {_FROM[found.basis]}"


async def _measure(subject: Subject, clock: Callable[[], float]) -> _Stall | None:
    """None if the engine gives no stream that outlasts a prefill, or prefills too quickly."""
    body = {**subject.new_ids(), "max_tokens": _STREAM_TOKENS, "ignore_eos": True, "stream": True}
    times_s: list[float] = []
    prefill = None
    try:
        async with aclosing(subject.stream(body)) as pieces:
            async for piece in pieces:
                times_s += [clock()] * piece.count(b"data:")
                if prefill is None and len(times_s) > _WARM_UP_EVENTS + _USUAL_EVENTS:
                    step_s = (times_s[-1] - times_s[_WARM_UP_EVENTS]) / (len(times_s) - 1 - _WARM_UP_EVENTS)
                    prefill = asyncio.create_task(_prefill(subject, clock))
                elif prefill is not None and prefill.done():
                    break
            else:
                return None
        tokens, began_s, ended_s = prefill.result()
    except CallError as error:
        if error.status is None:
            raise
        return None
    finally:
        if prefill is not None:
            prefill.cancel()
            await asyncio.gather(prefill, return_exceptions=True)
    prefill_s = ended_s - began_s
    if step_s < _MIN_STEP_S or prefill_s < _MIN_STEPS * step_s:
        return None
    steps = sum(began_s < at_s <= ended_s for at_s in times_s)
    return _Stall(max(1 - steps * step_s / prefill_s, 0.0), tokens, prefill_s)


async def _prefill(subject: Subject, clock: Callable[[], float]) -> tuple[int, float, float]:
    """Its tokens, its start and its end."""
    for tokens in _PREFILL_TOKENS:
        began_s = clock()
        try:
            await subject.send(subject.new_ids(tokens), subject.ranks - 1)
            break
        except CallError as error:
            if error.status not in INVALID or tokens == _PREFILL_TOKENS[-1]:
                raise
    return tokens, began_s, clock()
