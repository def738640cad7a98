"""The router's present state, as `/v1/ranks`, the gauges and the page tell it."""

import time
from math import inf
from typing import Any, NamedTuple

from adp_policies.loads import LOAD_NAMES
from adp_router.dispatch.speeds import slowness_of
from adp_router.fleet.ranks import Rank
from adp_router.observe.first_tokens import FirstTokens
from adp_router.scheduler.pool import Pool
from adp_router.scheduler.scheduler import Scheduler


def describe_ranks(scheduler: Scheduler) -> list[dict[str, Any]]:
    first_tokens = scheduler.telemetry.history.first_tokens
    return [describe_rank(pool, rank, first_tokens) for pool in scheduler.pools for rank in pool.fleet.ranks]


def describe_rank(pool: Pool, rank: Rank, first_tokens: FirstTokens) -> dict[str, Any]:
    fleet, mirror, feed = pool.fleet, rank.mirror, pool.feeds.of_rank.get(rank)
    target = next((target for target in pool.prober.targets if rank.endpoint in target.endpoints), None)
    lockstep = fleet.lockstep[rank.endpoint.replica]
    times = first_tokens.recent(rank, fleet.clock())
    slowness = slowness_of(pool.dispatcher.latency.table, rank.index)
    return {
        "id": rank.id,
        "pool": fleet.name,
        "replica": rank.endpoint.replica,
        "role": rank.role,
        "lockstep": lockstep.holds,
        "lockstep_source": lockstep.basis,
        "healthy": bool(fleet.available[rank.index]),
        "state": "up" if fleet.available[rank.index] else rank.health.state,
        "substate": rank.health.state,
        "reason": rank.health.reason,
        "since": round(pool.unix_offset_s + rank.health.since_s, 3),
        **dict(zip(LOAD_NAMES, fleet.own[rank.index].tolist(), strict=True)),
        "other_requests": int(fleet.foreign[rank.index, 0]),
        "learned_limit": int(limit) if (limit := pool.dispatcher.learned_limit(rank, fleet.clock())) < inf else None,
        "kv_usage": float(fleet.kv_usage[rank.index]),
        "load_age_s": _load_age_s(pool, rank),
        "ttft_streams": times.streams,
        "ttft_median_s": times.median_s,
        "ttft_p95_s": times.p95_s,
        "prefill_slowness": slowness["prefill"],
        "decode_slowness": slowness["decode"],
        "source": rank.source,
        "connected": feed.is_connected if feed else None if target is None else target.hello is not None,
        "block_size": rank.block_size,
        "known_blocks": fleet.table.size(rank.learned_lane) + (fleet.table.size(mirror.lane) if mirror else 0),
        "partial": mirror is not None and mirror.partial,
    }


def _load_age_s(pool: Pool, rank: Rank) -> float | None:
    """Of what the rank has reported, by a probe or a scrape. None if it has reported nothing."""
    probed_s, scraped_s = pool.prober.load_read_s.item(rank.index), rank.endpoint.load_read_s
    age_s = min(pool.fleet.clock() - probed_s, inf if scraped_s is None else time.monotonic() - scraped_s)
    return round(age_s, 3) if age_s < inf else None


class MemoryPart(NamedTuple):
    holds: str
    used_bytes: int
    max_bytes: int


def memory_parts(scheduler: Scheduler) -> dict[str, MemoryPart]:
    limits, workers = scheduler.config.limits, scheduler.telemetry.workers.values()
    cached, buffered = sum(one.token_cache_bytes for one in workers), sum(one.buffered_bytes for one in workers)
    return {
        "mirror": MemoryPart("blocks", scheduler.table.used_bytes, limits.mirror_memory),
        "token_cache": MemoryPart("cached tokens", cached, limits.token_cache),
        "buffered_bodies": MemoryPart("request bodies", buffered, limits.buffered_bodies),
    }
