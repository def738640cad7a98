"""The router's present state as metrics. They are read when asked for, so requests pay nothing."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from adp_router.admin.status import describe_ranks, memory_parts
from adp_router.prompts.apis import Api
from adp_router.reuse.stores import Stores
from adp_router.scheduler.scheduler import Scheduler

_RANK_GAUGES = {
    "healthy": "1 if the rank takes requests.",
    "suspended": "1 if it takes none on purpose, as it is drained or paused.",
    "active_requests": "Requests that this router has on the rank.",
    "active_tokens": "Their uncached prompt tokens.",
    "queued_prefill_tokens": "The uncached prompt tokens of those with no first token yet.",
    "other_requests": "Requests that the rank reports beyond this router's.",
    "kv_usage": "The share of the cache that running requests hold.",
    "known_blocks": "Blocks that the router has mirrored or learned.",
    "partial": "1 if the rank holds blocks that its mirror has missed.",
}
_ON_PURPOSE = frozenset({"drained", "paused"})


class Gauges(Collector):
    def __init__(self, scheduler: Scheduler, stores: Stores) -> None:
        self._scheduler = scheduler
        self._stores = stores

    def collect(self) -> Iterator[Metric]:
        ranks = describe_ranks(self._scheduler)
        for rank in ranks:  # one that is drained at its sidecar is down, with that as the reason
            rank["suspended"] = not _ON_PURPOSE.isdisjoint((rank["substate"], rank["reason"]))
        for name, about in _RANK_GAUGES.items():
            gauge = GaugeMetricFamily(f"adp_rank_{name}", about, labels=["pool", "rank"])
            for rank in ranks:
                gauge.add_metric([rank["pool"], rank["id"]], rank[name])
            yield gauge
        waiting = GaugeMetricFamily("adp_waiting_requests", "Requests that wait in the router.", labels=["pool"])
        drift = GaugeMetricFamily(
            "adp_audit_drift", "1 while wrong predictions for chat or completions are set aside.", labels=["pool"]
        )
        by_route = GaugeMetricFamily("adp_audit_route_drift", "The same for each API.", labels=["pool", "route"])
        pin = GaugeMetricFamily("adp_audit_pin_ignored", "1 while blocks turn up on other ranks.", labels=["pool"])
        for pool in self._scheduler.pools:
            waiting.add_metric([pool.fleet.name], pool.dispatcher.waiting_requests)
            drifts = {route: one.cause is not None for route, one in pool.audit.of_route.items()}
            drift.add_metric([pool.fleet.name], drifts[Api.CHAT.value] or drifts[Api.COMPLETIONS.value])
            for route, is_drifting in drifts.items():
                by_route.add_metric([pool.fleet.name, route], is_drifting)
            pin.add_metric([pool.fleet.name], pool.audit.pin_is_ignored)
        yield from (waiting, drift, by_route, pin)
        yield from self._demand()
        yield from self._working_sets()
        for name, part in memory_parts(self._scheduler).items():
            yield GaugeMetricFamily(f"adp_{name}_bytes", f"Memory that {part.holds} take.", part.used_bytes)
            yield GaugeMetricFamily(f"adp_{name}_budget_bytes", f"The most that {part.holds} may take.", part.max_bytes)
        refused = self._scheduler.telemetry.last_reload_was_refused
        yield GaugeMetricFamily("adp_reload_refused", "1 while the last changed configuration is refused.", refused)
        evicted = self._scheduler.table.evicted_blocks
        yield CounterMetricFamily("adp_mirror_evicted_blocks", "Blocks lost to the budget.", evicted)
        log = self._scheduler.telemetry.request_log
        dropped = 0 if log is None else log.dropped
        yield CounterMetricFamily("adp_log_dropped_lines", "Request lines that the log's reader missed.", dropped)
        yield from self._published()

    def _demand(self) -> Iterator[Metric]:
        active = GaugeMetricFamily("adp_active_requests", "Requests on ranks. A pair counts as one.", labels=["pool"])
        demand = GaugeMetricFamily("adp_demand_ranks", "Ranks that the traffic would fill.", labels=["pool", "role"])
        for pool in self._scheduler.pools:
            active.add_metric([pool.fleet.name], pool.dispatcher.active_requests)
            for role, ranks in pool.dispatcher.demanded_ranks(pool.fleet.clock()).items():
                demand.add_metric([pool.fleet.name, role], ranks)
        yield from (active, demand)

    def _published(self) -> Iterator[Metric]:
        layers, chunks = self._stores.layers, self._stores.chunks
        kept = GaugeMetricFamily("adp_published_entries", "Layer checkpoints and chunks kept.", labels=["kind"])
        lost = CounterMetricFamily("adp_published_evictions", "Those lost to the limits.", labels=["kind"])
        for kind, entries, evicted in (
            ("layers", 0, 0) if layers is None else ("layers", len(layers), layers.evicted),
            ("chunks", 0, 0) if chunks is None else ("chunks", len(chunks.directory), chunks.directory.evicted_chunks),
        ):
            kept.add_metric([kind], entries)
            lost.add_metric([kind], evicted)
        yield from (kept, lost)

    def _working_sets(self) -> Iterator[Metric]:
        labels = ["pool", "arm"]
        seated = GaugeMetricFamily("adp_working_set_tokens", "The prompts of the admitted sessions.", labels=labels)
        budget = GaugeMetricFamily("adp_working_set_budget_tokens", "Beyond this, new sessions wait.", labels=labels)
        for pool in self._scheduler.pools:
            for arm, working_set in pool.dispatcher.waiting.working_sets.items():
                seated.add_metric([pool.fleet.name, arm], working_set.seated_tokens)
                budget.add_metric([pool.fleet.name, arm], working_set.budget_tokens)
        yield from (seated, budget)
