"""What is wrong with a pool or with the router, though requests may still be answered."""

from collections import defaultdict
from collections.abc import Iterator

from adp_router.admin.findings import conditions, endings
from adp_router.admin.findings.words import ShownRank, listed
from adp_router.observe.drift import ADVICE
from adp_router.scheduler.pool import Pool
from adp_router.scheduler.scheduler import Scheduler

_NEARLY_FULL = 0.98
_OF_PROBES = {
    "unreachable": "cannot be reached; check cache.url",
    "refused": "is refused; set cache.token to a peer token",
    "bad_reply": "gives no usable answer; run adp-router doctor",
    "late": "often misses its deadline; look at its load, or raise probe_timeout",
}


def warnings_of_pool(pool: Pool, ranks: list[ShownRank]) -> Iterator[str]:
    name, audit = pool.fleet.name, pool.audit
    faulty = [rank for rank in ranks if rank["is_at_fault"]]
    if not ranks and _discovers(pool):
        yield f"Pool {name} has no ranks: discovery finds nothing that is ready, or fails. The router's log says which."
    if faulty and not (pool.fleet.is_ready or pool.fleet.is_resting):
        yield f"Pool {name} is down: none of its ranks takes requests."
    yield from filter(None, (drift.warning for drift in audit.of_route.values()))
    if audit.pin_is_ignored:
        yield f"In pool {name}, blocks turn up on other ranks than chosen: {ADVICE['pin']}."
    yield from conditions.sentences(name, ranks, faulty)
    if unheard := [rank for rank in ranks if rank["healthy"] and rank["source"] == "events" and not rank["connected"]]:
        yield f"No connection to the KV events in pool {name}: {conditions.named(ranks, unheard)}."
    yield from _failing_probes(pool)


def notes_of_pool(pool: Pool, ranks: list[ShownRank]) -> Iterator[str]:
    """What somebody has asked for, and is no failure."""
    if not ranks and not _discovers(pool):
        yield f"Pool {pool.fleet.name} has no endpoints yet. Add one through the admin API, or in the configuration."
    if pool.fleet.is_resting and not any(rank["condition"] == "paused" for rank in ranks):
        yield f"Pool {pool.fleet.name} is paused, or its engines are asleep. Its requests wait."
    planned = [rank for rank in ranks if rank["condition"] in conditions.PLANNED]
    yield from conditions.sentences(pool.fleet.name, ranks, planned)


def warnings_of_router(scheduler: Scheduler) -> Iterator[str]:
    telemetry, table = scheduler.telemetry, scheduler.table
    yield from endings.sentences(telemetry.history.recent_endings())
    yield from telemetry.fallbacks.warnings()
    if table.evicted_blocks and table.used_bytes > _NEARLY_FULL * scheduler.config.limits.mirror_memory:
        yield "The router's memory for blocks is full, so it forgets some; raise limits.mirror_memory."
    if telemetry.last_reload_was_refused:
        yield "The changed configuration was refused, so the router runs on the old one. Its log says why."
    if telemetry.request_log is not None and (dropped := telemetry.request_log.dropped):
        yield f"Since the router started, {dropped:,} lines of the request log were lost, as its reader fell behind."


def _discovers(pool: Pool) -> bool:
    return any(entry.discover is not None for entry in pool.fleet.config.endpoints)


def _failing_probes(pool: Pool) -> Iterator[str]:
    """An endpoint that is down has a warning of its own."""
    failing: dict[str, list[str]] = defaultdict(list)
    for target in pool.prober.targets:
        if problem := pool.prober.problem_of(target):
            failing[problem] += [endpoint.name for endpoint in target.endpoints if endpoint.healthy]
    for problem, names in failing.items():
        if names:
            effect = "Until then the router goes by what it has sent there"
            yield f"In pool {pool.fleet.name}, the probe of {listed(names)} {_OF_PROBES[problem]}. {effect}."
