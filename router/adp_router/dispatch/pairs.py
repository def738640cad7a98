"""In a split pool: whether a request runs as two legs or whole, and on which side."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from adp_policies import BoolArray, Ranks, Request
from adp_policies.kernels import DUTY_AT
from adp_policies.legs import Leg
from adp_policies.splits import price_ways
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
    ranks, of_arm = usable(fleet, job), arm_of(fleet, job).ranks
    if of_arm is not None and job.may_pair and not (of_arm & ~split.both).any() and (of_arm & ranks).any():
        return Way(Leg.WHOLE, of_arm & ranks, "arm")
    for among in (ranks & preferences.trusted(fleet), ranks) if fleet.restricted else (ranks,):
        for way in _ways(split, job, among):
            if (way.ranks & among).any():
                return way._replace(ranks=way.ranks & ranks)
    return None


def choose_leg(
    fleet: Fleet, split: Split, job: Job, request: Request, ranks: Ranks, waiting_s: Collection[float], now_s: float
) -> None:
    """Sets the leg of both `job` and `request`, and the ranks that the policy may choose from."""
    way = open_way(fleet, split, job) or Way(job.leg, np.zeros_like(split.both), job.unpaired)
    policy = arm_of(fleet, job).policy
    cap = (policy.decode or policy).max_active
    is_open = True if cap is None else ranks.active_requests < cap
    if way.leg is Leg.PREFILL and job.may_pair and job.pin is None and split.config.conditional:
        sides = way.ranks, split.wholes & is_open & usable(fleet, job)
        prefills, wholes = (preferred(fleet, job, side) for side in sides)
        if (
            wholes.any()
            and (rank := cheaper_alone(job, request, ranks, prefills, wholes, waiting_s, now_s)) is not None
        ):
            way = Way(Leg.WHOLE, np.equal(np.arange(len(wholes)), rank), "cheaper")
    if way.leg is not Leg.PREFILL and (way.ranks & is_open).any():
        way = way._replace(ranks=way.ranks & is_open)
    job.leg, job.unpaired = way.leg, way.unpaired
    request.leg, request.allowed = way.leg, preferred(fleet, job, way.ranks)


def cheaper_alone(
    job: Job,
    request: Request,
    ranks: Ranks,
    prefills: BoolArray,
    wholes: BoolArray,
    waiting_s: Collection[float],
    now_s: float,
) -> int | None:
    """The one of `wholes` that would serve the job for least, if that is less than a pair would cost."""
    paired_s, alone_s = price_ways(request, ranks, prefills, wholes, waiting_s, now_s)
    rank = int(np.where(alone_s == alone_s.min(), ranks.latency.table[DUTY_AT], np.inf).argmin())  # ties take turns
    job.prices = paired_s, alone_s.item(rank)
    return rank if alone_s[rank] < paired_s else None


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
