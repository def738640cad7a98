"""All that the status page shows. Its form is private to the page, and changes with it."""

import time
from math import inf
from typing import Any

from adp_router.admin.experiments import describe_experiments
from adp_router.admin.findings import conditions, problems, rise
from adp_router.admin.findings.standouts import standouts
from adp_router.admin.findings.words import ShownRank
from adp_router.admin.status import describe_rank, memory_parts
from adp_router.fleet.arms import owner_of
from adp_router.fleet.ranks import Rank
from adp_router.observe.decisions import MAX_DECISIONS, Decision
from adp_router.observe.first_tokens import FirstTokens
from adp_router.scheduler.pool import Pool
from adp_router.scheduler.scheduler import Scheduler

_DECISIONS, _RUNNING_DECISIONS = 12, 3
_UNKNOWN_LOAD = dict.fromkeys(("other_requests", "kv_usage", "load_age_s"))


def overview(scheduler: Scheduler) -> dict[str, Any]:
    telemetry = scheduler.telemetry
    pools = []
    warnings: list[str] = []
    notes: list[str] = []
    for pool in scheduler.pools:
        pool.prober.watch()
        pools.append(shown := _describe_pool(pool, telemetry.history.first_tokens))
        warnings += problems.warnings_of_pool(pool, shown["ranks"])
        notes += problems.notes_of_pool(pool, shown["ranks"])
    return {
        "time": round(time.time(), 3),
        "pools": pools,
        "warnings": [*warnings, *problems.warnings_of_router(scheduler), *rise.sentences(telemetry.history)],
        "notes": notes,
        "logged": [one._asdict() for one in telemetry.logged.newest_first()],
        **describe_experiments(scheduler),
        "history": list(telemetry.history.steps),
        "decisions": [decision.summary() for decision in _shown(telemetry.decisions.recent(MAX_DECISIONS))],
        "memory": [part._asdict() for part in memory_parts(scheduler).values()],
    }


def _shown(recent: list[Decision]) -> list[Decision]:
    """Under traffic the newest all still run, and so say nothing yet of how they turned out."""
    ended = [at for at, decision in enumerate(recent) if decision.record is not None]
    places = dict.fromkeys([*range(_RUNNING_DECISIONS), *ended[:_DECISIONS], *range(_DECISIONS)])
    return [recent[at] for at in sorted(list(places)[:_DECISIONS]) if at < len(recent)]


def _describe_pool(pool: Pool, first_tokens: FirstTokens) -> dict[str, Any]:
    fleet = pool.fleet
    ranks = [_show_rank(pool, rank, first_tokens) for rank in fleet.ranks]
    return {
        "name": fleet.name,
        "preset": fleet.config.policy.preset,
        "is_split": fleet.split is not None,
        "is_ready": fleet.is_ready,
        "is_paused": fleet.is_resting,
        "waiting": pool.dispatcher.waiting_requests,
        "standouts": [one._asdict() for one in sorted(standouts(ranks), reverse=True)],
        "ranks": ranks,
    }


def _show_rank(pool: Pool, rank: Rank, first_tokens: FirstTokens) -> ShownRank:
    """What nothing reports is null, as is what a rank reported before it went down."""
    shown = describe_rank(pool, rank, first_tokens)
    shown |= conditions.condition_of(shown)
    is_lost = not rank.endpoint.healthy or shown["condition"] == "down"
    if is_lost or shown["load_age_s"] is None:
        shown |= _UNKNOWN_LOAD
    elif not shown["kv_usage"] and (shown["active_requests"] or shown["other_requests"]):
        shown["kv_usage"] = None  # a report of load need not have it, and running requests always hold some
    return shown | {
        "endpoint": rank.endpoint.name,
        "number": rank.number,
        "arm": owner_of(pool.fleet.arms, rank),
        "condition_age_s": round(pool.fleet.clock() - rank.health.since_s, 1),
        "idle_s": round(pool.fleet.clock() - rank.placed_s, 1) if rank.placed_s > -inf else None,
        "cache_fill": None if is_lost else _cache_fill(pool, rank),
    }


def _cache_fill(pool: Pool, rank: Rank) -> float | None:
    """None where the rank is probed, or the size of its cache is not known."""
    fleet, mirror, capacity = pool.fleet, rank.mirror, rank.capacity_tokens
    if rank.source == "probe" or not capacity:
        return None
    mirrored = 0 if mirror is None else fleet.table.size(mirror.lane) * (mirror.block_size or 0)
    return min(max(mirrored, fleet.table.size(rank.learned_lane) * fleet.match_block_size) / capacity, 1.0)
