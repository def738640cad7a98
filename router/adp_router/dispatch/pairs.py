"""In a split pool: whether a request runs as two legs or whole, and on which side."""

from collections.abc import Collection, Iterator
from math import inf
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from adp_policies import BoolArray, FloatArray, Ranks, Request
from adp_policies.kernels import DUTY_AT
from adp_policies.legs import Leg
from adp_policies.loads import REQUESTS
from adp_policies.spec import PolicySpec
from adp_policies.splits import price_ways
from adp_policies.verdicts import Verdict
from adp_router.dispatch.eligibility import arm_of, preferred, usable
from adp_router.dispatch.jobs import Job, Unpaired
from adp_router.fleet import preferences
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.roles import Split


class Way(NamedTuple):
    leg: Leg
    ranks: BoolArray
    unpaired: Unpaired | None = None


def open_way(fleet: Fleet, split: Split, job: Job) -> Way | None:
    """The first that has a rank, and a trusted one if any has."""
    return _way_among(fleet, split, job, usable(fleet, job))


def _way_among(fleet: Fleet, split: Split, job: Job, ranks: BoolArray) -> Way | None:
    of_arm = arm_of(fleet, job).ranks
    if of_arm is not None and job.may_pair and not (of_arm & ~split.both).any() and (of_arm & ranks).any():
        return Way(Leg.WHOLE, of_arm & ranks, "arm")
    for among in (ranks & preferences.trusted(fleet), ranks) if fleet.restricted else (ranks,):
        for way in _ways(split, job, among):
            if (way.ranks & among).any():
                return way._replace(ranks=way.ranks & ranks)
    return None


def free_places(fleet: Fleet, split: Split, policy: PolicySpec) -> FloatArray:
    """On each rank, under the `max_active` of its role."""
    caps = np.where(split.prefills, policy.max_active or inf, policy.decode_max_active or inf)
    places: FloatArray = np.maximum(caps - fleet.own[:, REQUESTS] - fleet.foreign[:, REQUESTS], 0)
    return places


def choose_leg(fleet: Fleet, split: Split, job: Job, request: Request) -> BoolArray | None:
    """Sets the leg of `job` and `request`, and the ranks that the policy may choose from.

    Gives the ranks that could serve the job alone instead, if it may skip its prefill leg.
    """
    may_use = usable(fleet, job)
    way = _way_among(fleet, split, job, may_use) or Way(job.leg, np.zeros_like(split.both), job.unpaired)
    is_open, ranks = free_places(fleet, split, arm_of(fleet, job).policy) > 0, way.ranks
    never_waits = job.follows_prefill or way.leg is Leg.DECODE
    if way.leg is not Leg.PREFILL and ((ranks & is_open).any() or not never_waits):
        ranks = ranks & is_open
    job.leg, job.unpaired, job.prices = way.leg, way.unpaired, None
    request.leg, request.allowed = way.leg, preferred(fleet, job, ranks)
    request.side = split.prefills if (way.ranks & split.prefills).any() else ~split.prefills
    if way.leg is not Leg.PREFILL or not job.may_pair or job.pin is not None or not split.config.conditional:
        return None
    wholes = split.wholes & is_open & may_use
    return preferred(fleet, job, wholes) if wholes.any() else None


def skip_prefill(
    job: Job, request: Request, ranks: Ranks, wholes: BoolArray, waiting_s: Collection[float], now_s: float
) -> Verdict | None:
    """Sends the job to the one of `wholes` that would serve it for least, if that is less than a pair would cost."""
    assert request.allowed is not None
    paired_s, alone_s = price_ways(request, ranks, request.allowed, wholes, waiting_s, now_s)
    rank = int(np.where(alone_s == alone_s.min(), ranks.latency.table[DUTY_AT], np.inf).argmin())  # ties take turns
    job.prices = paired_s, alone_s.item(rank)
    if alone_s[rank] >= paired_s:
        return None
    job.leg, job.unpaired, request.leg, request.allowed = Leg.WHOLE, "cheaper", Leg.WHOLE, wholes
    costs = [("whole", np.where(wholes, alone_s, 0.0))]
    return Verdict(request, ranks, [], 0, rank, "cost", costs=costs, total=alone_s, cost_unit="seconds")


def decode_leg(prefill: Job, *, streams: bool, transfers: bool = True) -> Job:
    """Without `transfers`, the prefill rank had nothing to hand over."""
    pin, lease = prefill.pin, prefill.lease
    keeps_pin = pin is not None and pin.role != "prefill" and (lease is None or lease.rank is not pin)
    return replace(
        prefill,
        leg=Leg.DECODE if transfers else Leg.WHOLE,
        unpaired=None if transfers else "no_transfer",
        streams=streams,
        pin=pin if keeps_pin else None,
        strict=prefill.strict and keeps_pin,
        follows_prefill=True,
        may_pair=False,
        is_pinned=True,
        max_hold_s=0.0,
        prices=None,
        retry=None,
        held_for=None,
        lease=None,
    )


def _ways(split: Split, job: Job, among: BoolArray) -> Iterator[Way]:
    if job.follows_prefill:
        yield Way(job.leg, split.decodes, job.unpaired)
    elif (job.strict or job.front is not None) and not job.may_pair:  # chosen by a front, or by a stored response
        yield Way(job.leg, among, job.unpaired)
    elif not job.generates:
        yield Way(Leg.WHOLE, split.both | (split.decodes if job.is_forwarded else split.prefills))
        yield Way(Leg.WHOLE, among)
    else:
        unpaired = job.unpaired
        if job.may_pair:
            can_prefill, can_decode = (split.prefills & among).any(), (split.decodes & among).any()
            if can_prefill and can_decode:
                yield Way(Leg.PREFILL, split.prefills)
            unpaired = "no_decode" if can_prefill else "no_prefill"
        pinned = job.pin is None or not job.strict or np.arange(len(among)) == job.pin.index
        yield Way(Leg.WHOLE, split.wholes & pinned, unpaired)
        yield Way(Leg.WHOLE, split.stand_ins & pinned, unpaired)
