"""The ranks that a job may go to, and among them those that it should."""

from functools import lru_cache
from typing import overload

import numpy as np

from adp_policies import BoolArray
from adp_router.config.arms import CONTROL
from adp_router.dispatch.jobs import Job
from adp_router.fleet import preferences
from adp_router.fleet.arms import Arm
from adp_router.fleet.fleet import Fleet


def arm_name_of(fleet: Fleet, job: Job) -> str:
    return job.arm if job.arm in fleet.arms else CONTROL


def arm_of(fleet: Fleet, job: Job) -> Arm:
    return fleet.arms.get(job.arm) or fleet.arms[CONTROL]


def ranks_of(fleet: Fleet, arm: str) -> BoolArray:
    available, own = fleet.available, fleet.arms[arm].ranks
    return available if own is None or not (own & available).any() else own & available


def allowed(fleet: Fleet, job: Job) -> BoolArray | None:
    """None for all. A strict pin binds only the leg that its rank can take."""
    listed = None if job.ranks is None else np.array([rank in job.ranks for rank in fleet.ranks], np.bool_)
    if job.pin is None or not job.strict:
        return listed
    pinned = _only(job.pin.index, len(fleet.ranks))
    if fleet.split is None or not job.may_pair:
        return pinned
    other_side = fleet.split.decodes if (pinned & fleet.split.prefills).any() else fleet.split.prefills
    return pinned | (other_side if listed is None else other_side & listed)


@lru_cache(1024)
def _only(index: int, ranks: int) -> BoolArray:
    mask: BoolArray = np.equal(np.arange(ranks), index)
    mask.flags.writeable = False
    return mask


def usable(fleet: Fleet, job: Job) -> BoolArray:
    ranks = allowed(fleet, job)
    return fleet.available if ranks is None else ranks & fleet.available


@overload
def preferred(fleet: Fleet, job: Job, ranks: BoolArray) -> BoolArray: ...
@overload
def preferred(fleet: Fleet, job: Job, ranks: BoolArray | None) -> BoolArray | None: ...
def preferred(fleet: Fleet, job: Job, ranks: BoolArray | None) -> BoolArray | None:
    """Of `ranks`, those that are trusted, in its arm, probed and not in slow start, while one is left."""
    if job.shortlist is None and len(fleet.arms) == 1 and not fleet.restricted:
        return ranks
    was_probed = job.report is not None and job.report.layout == fleet.layout
    wishes = [job.shortlist] if job.shortlist is not None and was_probed else []
    if (of_arm := arm_of(fleet, job).ranks) is not None:
        wishes = [of_arm, *wishes]
    if fleet.restricted:
        wishes = [preferences.trusted(fleet), *wishes, preferences.eased_in(fleet)]
    for wish in wishes:
        narrowed = wish if ranks is None else wish & ranks
        ranks = narrowed if (narrowed & fleet.available).any() else ranks
    return ranks
