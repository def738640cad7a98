"""How fast each rank is, as metrics. A histogram for each rank would be 17 series, and these are 4."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from adp_router.dispatch.speeds import slowness_of
from adp_router.scheduler.scheduler import Scheduler


class RankSpeeds(Collector):
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def collect(self) -> Iterator[Metric]:
        first_tokens = self._scheduler.telemetry.history.first_tokens
        ttft = SummaryMetricFamily(
            "adp_rank_ttft_seconds", "From giving the rank a stream to its first token.", labels=["pool", "rank"]
        )
        slowness = GaugeMetricFamily(
            "adp_rank_slowness", "Its times over those of the pool's fastest ranks.", labels=["pool", "rank", "phase"]
        )
        for pool in self._scheduler.pools:
            for rank in pool.fleet.ranks:
                ttft.add_metric([pool.fleet.name, rank.id], *first_tokens.totals(rank))
                for phase, factor in slowness_of(pool.dispatcher.latency.table, rank.index).items():
                    slowness.add_metric([pool.fleet.name, rank.id, phase], factor)
        yield from (ttft, slowness)
