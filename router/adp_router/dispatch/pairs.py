"""In a split pool: whether a request runs as two legs or whole, and the room that its decode leg will need."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np

from adp_policies import BoolArray, Ranks, Request
from adp_policies.legs import Leg
from adp_router.dispatch.forecast import Forecast
from adp_router.dispatch.jobs import Job, Unpaired
from adp_router.fleet import preferences
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.ranks import REQUESTS
from adp_router.fleet.roles import Split


class Way(NamedTuple):
    leg: Leg
    ranks: BoolArray
    unpaired: Unpaired | None = None


class Pairs:
    def __init__(self, fleet: Fleet, forecast: Forecast) -> None:
        self._fleet = fleet
        self._forecast = forecast
        self._owed: set[Job] = set()
        """The prefill legs whose decode legs have no rank yet."""
        self._owed_tokens = 0

    def way(self, split: Split, job: Job, usable: BoolArray, of_arm: BoolArray | None) -> Way | None:
        """The first that is open, among ranks that are trusted if there is one."""
        fleet = self._fleet
        if of_arm is not None and job.may_pair and not (of_arm & ~split.both).any() and (of_arm & usable).any():
            return Way(Leg.WHOLE, of_arm & usable, "arm")
        for ranks in (usable & preferences.trusted(fleet), usable) if fleet.restricted else (usable,):
            for way in self._ways(split, job, ranks):
                if (way.ranks & ranks).any():
                    return way._replace(ranks=way.ranks & usable)
        return None

    def cheaper_alone(
        self, job: Job, request: Request, ranks: Ranks, prefills: BoolArray, wholes: BoolArray, now_s: float
    ) -> BoolArray | None:
        """Those of `wholes` that would serve the job for less than a pair would, if any."""
        paired_s, alone_s = ranks.latency.price_ways(request, ranks, prefills, wholes, now_s)
        job.prices = paired_s, float(alone_s.min())
        return alone_s < paired_s if job.prices[1] < paired_s else None

    def promise(self, job: Job) -> None:
        self._owed.add(job)
        self._owed_tokens += job.prompt.length

    def redeem(self, job: Job) -> None:
        if job in self._owed:
            self._owed.remove(job)
            self._owed_tokens -= job.prompt.length

    def room(self, ranks: BoolArray, max_active: int | None, now_s: float) -> float:
        """How many more requests these decode ranks can take, beyond those that are being prefilled for them."""
        fleet, room = self._fleet, inf
        if max_active is not None:
            active = (fleet.own[:, REQUESTS] + fleet.foreign[:, REQUESTS])[ranks]
            room = float(np.maximum(max_active - active, 0).sum())
        return max(room - len(self._owed), 0)

    def _ways(self, split: Split, job: Job, usable: BoolArray) -> Iterator[Way]:
        if (job.strict or job.front is not None) and not job.may_pair:  # chosen by a front, or by a stored response
            yield Way(job.leg, usable, job.unpaired)
        elif job.follows_prefill:
            yield Way(job.leg, split.decodes, job.unpaired)
        elif not job.generates:
            yield Way(Leg.WHOLE, split.both | (split.decodes if job.is_forwarded else split.prefills))
            yield Way(Leg.WHOLE, usable)
        else:
            unpaired = job.unpaired
            if job.may_pair:
                can_prefill, can_decode = (split.prefills & usable).any(), (split.decodes & usable).any()
                if can_prefill and can_decode:
                    yield Way(Leg.PREFILL, split.prefills)
                unpaired = "no_decode" if can_prefill else "no_prefill"
            pinned = job.pin is None or not job.strict or np.arange(len(usable)) == job.pin.index
            yield Way(Leg.WHOLE, split.wholes & pinned, unpaired)
            yield Way(Leg.WHOLE, split.stand_ins & pinned, unpaired)


def decode_leg(prefill: Job, *, streams: bool, transfers: bool = True) -> Job:
    """Without `transfers`, the prefill rank had nothing to hand over."""
    is_pinned = (
        prefill.pin is not None
        and prefill.pin.role != "prefill"
        and (prefill.lease is None or prefill.lease.rank is not prefill.pin)
    )
    return replace(
        prefill,
        leg=Leg.DECODE if transfers else Leg.WHOLE,
        unpaired=None if transfers else "no_transfer",
        streams=streams,
        pin=prefill.pin if is_pinned else None,
        strict=prefill.strict and is_pinned,
        follows_prefill=True,
        may_pair=False,
        is_pinned=True,
        max_hold_s=0.0,
        prices=None,
        retry=None,
        held_for=None,
        lease=None,
    )
