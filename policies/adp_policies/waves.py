"""When a prefill should start on ranks that step together.

A prefill stalls every decoding request of its group, and prefills that run side by side stall them only once. So a
request waits for cover: a prefill that is running anyway, or one whose own wait is over.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from adp_policies.arrays import BoolArray
from adp_policies.views import Ranks, Request

_COVERED_SHARE = 0.4
"""A request goes once this much of its prefill would run under cover."""
_LEAST_GAIN = 6.0
"""Seconds of others' stalls that a second of holding must be expected to save."""
_HOLD_A_STALL = 0.7
_SIMILAR_WORK = 1.25

Key = TypeVar("Key", bound=Hashable)


class Hold(NamedTuple):
    work_s: float
    until_s: float
    groups: tuple[int, ...]
    """Its own first, and then the others whose waves it could join as well."""


def plan_hold(request: Request, ranks: Ranks, rank: int, choices: BoolArray | None, now_s: float) -> Hold | None:
    """None if the request should go to `rank` now. `choices` are the ranks that it might go to later instead."""
    latency = ranks.latency
    group, work_s = latency.groups[rank], float(request.work_s[rank])
    cover_s, decoding, size = latency.survey(ranks, group, now_s)
    if cover_s >= _COVERED_SHARE * work_s or latency.pauses_waves:
        return None
    # What it would share with a usual prefill, in seconds of all the requests that it stalls.
    saving_s = decoding * work_s * latency.usual_work_s / (work_s + latency.usual_work_s)
    saving_s *= 1 - latency.serial_share
    partners_per_s = latency.arrivals_per_s * (size - 1) / len(ranks.ids)
    until_s = request.arrived_s + min(request.wave_limit_s, _HOLD_A_STALL * saving_s)
    if saving_s * partners_per_s < _LEAST_GAIN or until_s <= now_s:
        return None
    others: set[int] = set()
    if choices is not None and len(latency.timed_groups) > 1:
        as_good = np.flatnonzero(choices & (request.work_s <= _SIMILAR_WORK * work_s))
        others = {latency.groups[other] for other in as_good.tolist()}.intersection(latency.timed_groups) - {group}
    return Hold(work_s, until_s, (group, *sorted(others)))


def due_wave(holds: Mapping[Key, Hold], ranks: Ranks, now_s: float) -> list[Key]:
    """The held requests that should go now. A short one whose time is up does not take the long ones with it."""
    surveys = {group: ranks.latency.survey(ranks, group, now_s) for group in ranks.latency.timed_groups}
    cover_s = {group: survey.cover_s if survey.decoding else np.inf for group, survey in surveys.items()}
    for work_s, until_s, groups in holds.values():
        if until_s <= now_s:
            cover_s[groups[0]] = max(cover_s[groups[0]], work_s)
    wave = []
    for key, hold in sorted(holds.items(), key=lambda item: item[1].work_s):
        group = max(hold.groups, key=cover_s.__getitem__)
        if cover_s[group] >= _COVERED_SHARE * hold.work_s:
            cover_s[group] = max(cover_s[group], hold.work_s)
            wave.append(key)
    return wave
