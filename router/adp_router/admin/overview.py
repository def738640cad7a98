"""All that the status page shows. Its form is private to the page, and changes with it."""

from collections.abc import Iterator
from typing import Any

from adp_router.admin.experiments import describe_experiments
from adp_router.admin.status import describe_rank, memory_parts
from adp_router.fleet.ranks import Rank
from adp_router.observe.decisions import MAX_DECISIONS, Decision
from adp_router.observe.drift import ADVICE
from adp_router.scheduler.pool import Pool
from adp_router.scheduler.scheduler import Scheduler

_DECISIONS, _RUNNING_DECISIONS = 12, 3
_NAMED_RANKS = 4
_NEARLY_FULL = 0.98


def overview(scheduler: Scheduler) -> dict[str, Any]:
    pools = [_describe_pool(pool) for pool in scheduler.pools]
    warnings = [
        text for pool, shown in zip(scheduler.pools, pools, strict=True) for text in _warnings(pool, shown["ranks"])
    ]
    warnings += scheduler.telemetry.fallbacks.warnings()
    if (
        scheduler.table.evicted_blocks
        and scheduler.table.used_bytes > _NEARLY_FULL * scheduler.config.limits.mirror_memory
    ):
        warnings.append("The router's memory for blocks is full, so it forgets some; raise limits.mirror_memory.")
    if scheduler.telemetry.last_reload_was_refused:
        warnings.append("The changed configuration was refused, so the router runs on the old one. Its log says why.")
    return {
        "pools": pools,
        "warnings": warnings,
        **describe_experiments(scheduler),
        "history": list(scheduler.telemetry.history.steps),
        "decisions": [decision.summary() for decision in _shown(scheduler.telemetry.decisions.recent(MAX_DECISIONS))],
        "memory": [part._asdict() for part in memory_parts(scheduler).values()],
    }


def _shown(recent: list[Decision]) -> list[Decision]:
    """Under traffic the newest all still run, and so say nothing yet of how they turned out."""
    ended = [at for at, decision in enumerate(recent) if decision.record is not None]
    places = dict.fromkeys([*range(_RUNNING_DECISIONS), *ended[:_DECISIONS], *range(_DECISIONS)])
    return [recent[at] for at in sorted(list(places)[:_DECISIONS]) if at < len(recent)]


def _describe_pool(pool: Pool) -> dict[str, Any]:
    fleet = pool.fleet
    ranks = [describe_rank(pool, rank) | {"cache_fill": _cache_fill(pool, rank)} for rank in fleet.ranks]
    return {
        "name": fleet.name,
        "preset": fleet.config.policy.preset,
        "is_split": fleet.split is not None,
        "ranks": ranks,
    }


def _cache_fill(pool: Pool, rank: Rank) -> float | None:
    """None where the rank is probed, or the size of its cache is not known."""
    fleet, endpoint, mirror = pool.fleet, rank.endpoint, rank.mirror
    capacity = endpoint.config.cache.capacity_tokens or endpoint.capacity_tokens or rank.learned_capacity_tokens
    if rank.source == "probe" or not capacity:
        return None
    mirrored = 0 if mirror is None else fleet.table.size(mirror.lane) * (mirror.block_size or 0)
    return min(max(mirrored, fleet.table.size(rank.learned_lane) * fleet.match_block_size) / capacity, 1.0)


def _warnings(pool: Pool, ranks: list[dict[str, Any]]) -> Iterator[str]:
    name, audit = pool.fleet.name, pool.audit
    if not ranks:
        yield f"Pool {name} has no ranks: discovery finds nothing that is ready, or fails. The router's log says which."
    yield from filter(None, (drift.warning for drift in audit.of_route.values()))
    if audit.pin_is_ignored:
        yield f"In pool {name}, blocks turn up on other ranks than chosen: {ADVICE['pin']}."
    unheard = [rank for rank in ranks if rank["healthy"] and rank["source"] == "events" and not rank["connected"]]
    for problem, troubled in (
        ("Down", [rank for rank in ranks if rank["state"] == "down"]),
        ("Set aside for failing requests", [rank for rank in ranks if rank["substate"] in ("ejected", "avoided")]),
        ("No connection to the KV events", unheard),
    ):
        if troubled:
            more = f" and {len(troubled) - _NAMED_RANKS} more" if len(troubled) > _NAMED_RANKS else ""
            yield f"{problem} in pool {name}: {', '.join(rank['id'] for rank in troubled[:_NAMED_RANKS])}{more}."
