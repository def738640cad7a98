"""The ranks that are not in full service: which, why, and for how long."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from adp_router.admin.findings.words import ShownRank, age, listed
from adp_router.health.outliers import SILENT

PLANNED = ("drained", "paused", "starting")
"""These keep a rank from taking requests, and are no failure."""
_FAULTS = ("down", "ejected", "avoided")
_FOR_REQUESTS = ("ejected", "avoided", "trial")

_OF_REASON = {"drained": "drained", "paused": "paused", "starting": "starting", "added": "starting"}
_REASONS = {
    "starting": "not checked yet",
    "added": "added, and not checked yet",
    "unreachable": "no connection",
    "unhealthy": "its health check gets an error",
    "frozen": "frozen: its health check gets no answer",
    "asleep": "the engine is asleep",
    "sibling_down": "another endpoint of its replica is down",
    "sibling_frozen": "another endpoint of its replica is frozen",
    "absent": "its sidecar has no such rank",
    "reported_down": "its sidecar or probe says so",
    "drained": "it gets no new requests",
    "paused": "requests wait until the pool is resumed",
    "slow_start": "its share of requests is still rising",
    SILENT: "it has stopped answering requests",
}


def condition_of(rank: ShownRank) -> dict[str, object]:
    """A rank that its sidecar has drained is down by its state, and drained for the reader.

    A state or a reason that has no words here is shown by its name, and is a fault if the rank takes no requests.
    """
    reason = rank["reason"]
    condition = _OF_REASON.get(reason, rank["substate"])
    cause = reason and reason.replace("_", " ")
    if condition in _FOR_REQUESTS and reason != SILENT:
        cause = f"its requests failed: {cause}"
    else:
        cause = _REASONS.get(reason, cause)
    is_at_fault = condition in _FAULTS or not (rank["healthy"] or condition in PLANNED)
    return {"condition": condition, "cause": cause, "is_at_fault": is_at_fault}


def sentences(pool: str, ranks: list[ShownRank], chosen: list[ShownRank]) -> Iterator[str]:
    """One for each condition and cause among the `chosen` of a pool's ranks."""
    alike: dict[tuple[str, str | None], list[ShownRank]] = defaultdict(list)
    for rank in chosen:
        alike[rank["condition"], rank["cause"]].append(rank)
    for (condition, cause), some in alike.items():
        youngest, oldest = (age(pick(rank["condition_age_s"] for rank in some)) for pick in (min, max))
        span = oldest if youngest == oldest else f"{youngest} to {oldest}"
        because = f" ({cause})" if cause else ""
        yield f"{condition.capitalize()} in pool {pool}: {named(ranks, some)}{because}, for {span}."


def named(ranks: list[ShownRank], chosen: list[ShownRank]) -> str:
    """An endpoint stands for its ranks where all of them are chosen."""
    others = Counter(rank["endpoint"] for rank in ranks) - Counter(rank["endpoint"] for rank in chosen)
    names = (rank["id"] if rank["endpoint"] in others else f"endpoint {rank['endpoint']}" for rank in chosen)
    return listed(list(dict.fromkeys(names)))
