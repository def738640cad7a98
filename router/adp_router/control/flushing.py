"""What the router forgets when an engine has emptied its cache."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from adp_router.cache.mirror import Mirror
from adp_router.engines.client import CallError, pinned_to
from adp_router.fleet.fleet import Fleet
from adp_router.fleet.ranks import Endpoint, Rank
from adp_router.health.monitor import Monitor
from adp_router.scheduler.pool import Pool

_EVENTS_WAIT_S = 0.25
_EVENTS_POLL_S = 0.01


def epochs_of(ranks: Iterable[Rank]) -> dict[Mirror, int]:
    return {rank.mirror: rank.mirror.epoch for rank in ranks if rank.mirror is not None}


def forget(pool: Pool, endpoints: set[Endpoint], epochs: dict[Mirror, int]) -> None:
    """What was learned and what lies in other tiers, as no event withdraws those, and the mirrors of `epochs`.

    A mirror that has been emptied since its epoch has heard of the flush, and holds only what came after it.
    """
    fleet = pool.fleet
    for rank in (rank for endpoint in endpoints for rank in endpoint.ranks):
        fleet.forget_learned(rank)
        if rank.mirror is not None and rank.mirror.epoch == epochs.get(rank.mirror):
            rank.mirror.forget(partial=False)
        if fleet.reuse is not None:
            fleet.reuse.flush(rank)
    for job in pool.dispatcher.leased:
        if job.lease is not None and job.lease.rank.endpoint in endpoints:
            job.lease.outlived_cache = True
    fleet.refresh()


async def make_publish(pool: Pool, monitor: Monitor) -> None:
    """vLLM tells of a flush only with a rank's next step, so each rank gets a request of one token.

    Until then the old blocks would still be predicted by other routers, and by this one after a restart.
    """
    fleet, endpoint = pool.fleet, monitor.endpoint
    ranks = [rank for rank in endpoint.ranks if _is_mirrored(rank) and _serves_whole(fleet, rank)]
    if endpoint.config.engine != "vllm" or not ranks:
        return
    epochs = epochs_of(ranks)
    await asyncio.gather(*(_step(monitor, rank) for rank in ranks))
    with suppress(TimeoutError):  # the events take another way than the replies, and there may be none
        async with asyncio.timeout(_EVENTS_WAIT_S):
            while not epochs or any(mirror.epoch == epoch for mirror, epoch in epochs.items()):  # noqa: ASYNC110
                await asyncio.sleep(_EVENTS_POLL_S)


def _is_mirrored(rank: Rank) -> bool:
    """Here, or by a sidecar that only answers probes."""
    config = rank.endpoint.config
    return rank.mirror is not None or (rank.endpoint.is_probed and config.probe_url != config.url)


def _serves_whole(fleet: Fleet, rank: Rank) -> bool:
    return fleet.split is None or bool(fleet.split.stand_ins[rank.index])


async def _step(monitor: Monitor, rank: Rank) -> None:
    pin = pinned_to(rank.engine_number, len(rank.endpoint.ranks))
    with suppress(CallError):
        await monitor.engine.client.post_json("/v1/completions", {"prompt": [1], "max_tokens": 1}, pin)
