"""How the ranks of a split pool read in the explanation of one leg."""

from typing import Any

from adp_policies import BoolArray
from adp_policies.costs import Seconds
from adp_policies.legs import Leg
from adp_policies.verdicts import Verdict
from adp_router.dispatch.jobs import Job
from adp_router.fleet.fleet import Fleet

_DECODE_PARTS = {"prefill": "transfer", "stall": "longer_steps"}


def side_of(fleet: Fleet, job: Job, verdict: Verdict) -> BoolArray | None:
    """The ranks whose role suits the job. None where roles had no say, as when a rank of another role stood in."""
    split = fleet.split
    if split is None or verdict.ranks.ids is not fleet.ids:
        return None
    if job.leg is Leg.PREFILL:
        side = split.prefills
    elif job.leg is Leg.DECODE or job.follows_prefill:
        side = split.decodes
    elif job.generates:
        side = split.wholes
    else:
        side = split.both | (split.decodes if job.is_forwarded else split.prefills)
    return side if verdict.rank is None or side[verdict.rank] else None


def reword(ranks: list[dict[str, Any]], verdict: Verdict, side: BoolArray | None) -> None:
    """A policy knows no roles, and has one set of names for the parts of every leg's cost."""
    if side is not None:
        for rank, suits in zip(ranks, side, strict=True):
            if rank["excluded"] == "not_allowed" and not suits:
                rank["excluded"] = "role"
    if verdict.request.leg is Leg.DECODE and any(names == Seconds.parts for names, _ in verdict.costs):
        for rank in ranks:
            rank["costs"] = {_DECODE_PARTS.get(name, name): cost for name, cost in rank["costs"].items()}
