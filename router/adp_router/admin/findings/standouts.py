"""The ranks that are much slower or busier than their peers: those of the same pool, role and arm."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median
from typing import NamedTuple

from adp_router.admin.findings.words import ShownRank, age, duration

_SLOWNESS = 1.5
_TIMES_THE_PEERS = 2
_LEAST_STREAMS = 5
_LEAST_GAP_S = 0.1
_LEAST_GAP_REQUESTS = 8
_IDLE_S = 60.0  # slowness is learned and forgotten only through requests


class Standout(NamedTuple):
    excess: float
    """How many times its worst figure is that of its peers."""
    rank: str
    sentence: str


class _Excess(NamedTuple):
    factor: float
    kind: str
    fact: str


def standouts(ranks: list[ShownRank]) -> Iterator[Standout]:
    groups: dict[tuple[str, str | None], list[ShownRank]] = defaultdict(list)
    for rank in ranks:
        if rank["healthy"]:
            groups[rank["role"], rank["arm"]].append(rank)
    for peers in groups.values():
        loads = _beyond_peers(peers, _requests, _LEAST_GAP_REQUESTS)
        times = _beyond_peers([rank for rank in peers if rank["ttft_streams"]], _ttft_s, _LEAST_GAP_S)
        for rank in peers:
            if found := list(_excesses(rank, loads.get(rank["id"]), times.get(rank["id"]))):
                kinds = " and ".join(dict.fromkeys(one.kind for one in found))
                yield Standout(max(found).factor, rank["id"], f"is {kinds}: {'; '.join(one.fact for one in found)}.")


def _excesses(rank: ShownRank, usual_requests: float | None, usual_s: float | None) -> Iterator[_Excess]:
    if usual_requests is not None:
        fact = f"it has {_requests(rank):,} requests, against {usual_requests:,.0f} on its peers"
        yield _Excess(_requests(rank) / max(usual_requests, 1), "overloaded", fact)
    if usual_s is not None and rank["ttft_streams"] >= _LEAST_STREAMS:
        fact = f"its first tokens take {duration(_ttft_s(rank))}, against {duration(usual_s)} on its peers"
        yield _Excess(_ttft_s(rank) / max(usual_s, _LEAST_GAP_S), "slow", fact)
    when = f", as of {age(rank['idle_s'])} ago" if (rank["idle_s"] or 0) > _IDLE_S else ""
    for phase, doing in (("prefill", "prefill"), ("decode", "decoding")):
        if (factor := rank[f"{phase}_slowness"]) >= _SLOWNESS:
            yield _Excess(factor, "slow", f"its {doing} takes {factor:.1f} times as long as on the fastest ranks{when}")


def _beyond_peers(ranks: list[ShownRank], figure: Callable[[ShownRank], float], least_gap: float) -> dict[str, float]:
    """For each rank whose figure is far above the median of the others: that median."""
    figures = [figure(rank) for rank in ranks]
    if len(figures) < 2:
        return {}
    usual = median(sorted(figures)[:-1])  # the same whichever of those above it is left out
    limit = max(_TIMES_THE_PEERS * usual, usual + least_gap)
    return {rank["id"]: usual for rank, own in zip(ranks, figures, strict=True) if own >= limit}


def _requests(rank: ShownRank) -> int:
    requests: int = rank["active_requests"] + (rank["other_requests"] or 0)
    return requests


def _ttft_s(rank: ShownRank) -> float:
    seconds: float = rank["ttft_median_s"]
    return seconds
