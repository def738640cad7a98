"""The counters and histograms. Label values come from the configuration or a fixed list, or have a bound."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from adp_router.telemetry.series import Counter, Family, Histogram

_REQUEST_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_TOKEN_BUCKETS_S = (0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)
_ROUTER_BUCKETS_S = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60)
_OF_ARM = ("pool", "arm")


class Metrics(Collector):
    """Each attribute takes label values and gives the series."""

    def __init__(self) -> None:
        self.families: list[Family[Any]] = []
        counter, histogram = self._counter, self._histogram
        self.requests = counter("requests", "Finished requests.", "pool", "rank", "status", "ended_by")
        self.placements = counter("placements", "Attempts, by why they went to their rank.", "pool", "why")
        self.fallbacks = counter("fallbacks", "Requests placed by load for want of cache knowledge.", "pool", "reason")
        self.retries = counter("retries", "Requests sent again.", "pool", "reason")
        self.retries_denied = counter("retries_denied", "Retries that the budget did not allow.", "pool")
        self.ejections = counter("ejections", "Ejections of some of its ranks.", "pool", "endpoint")
        self.reloads = counter("reloads", "Readings of a changed configuration.", "outcome")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens placed.", "pool", "rank")
        self.matched_tokens = counter("matched_tokens", "Prompt tokens predicted to be cached.", "pool", "rank")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that the engine found cached.", "pool", "rank")
        self.reported_tokens = counter(
            "reported_tokens", "Prompt tokens of the replies that said how many were cached.", "pool", "rank"
        )
        self.tenant_tokens = counter("tenant_tokens", "Billed tokens.", "pool", "tenant", "kind", "basis")
        self.predictions = counter("predictions", "Predictions set against the engine.", "pool", "rank", "outcome")
        self.prediction_error = counter(
            "prediction_error_tokens", "Tokens by which predictions missed.", "pool", "rank"
        )
        self.probe_failures = counter("probe_failures", "Probes with no usable answer.", "pool", "endpoint", "reason")
        self.kv_events = counter("kv_events", "KV events by outcome.", "pool", "rank", "outcome")
        self.ttft = histogram("ttft", "From arrival to the first event of a stream.", _REQUEST_BUCKETS_S)
        self.duration = histogram("request_duration", "From arrival to the end of the reply.", _REQUEST_BUCKETS_S)
        self.placement = histogram("placement", "From a whole body to a chosen rank.", _ROUTER_BUCKETS_S)
        self.time_between_tokens = histogram("time_between_tokens", "The mean of each stream.", _TOKEN_BUCKETS_S)
        self.hold = histogram("hold", "How long attempts waited in the router for a rank.", _ROUTER_BUCKETS_S)
        self.probe = histogram("probe", "From sending a request's probes to the last answer.", _ROUTER_BUCKETS_S)
        self.pairs = counter("pairs", "Requests of split pools: paired, or why they ran whole.", "pool", "outcome")
        self.prefill = histogram("prefill", "From sending a prefill leg to its reply.", _REQUEST_BUCKETS_S)
        self.handover = histogram("handover", "From that reply to sending the decode leg.", _ROUTER_BUCKETS_S)
        self.transfer = histogram("transfer", "From that reply to a stream's first token.", _REQUEST_BUCKETS_S)
        self.loop_lag = histogram("loop_lag", "How late an event loop ran a timer.", _ROUTER_BUCKETS_S, ("process",))
        self.arm_requests = counter("arm_requests", "Finished requests of pools with arms.", *_OF_ARM, "outcome")
        self.arm_output_tokens = counter("arm_output_tokens", "Output tokens that an arm served.", *_OF_ARM)
        self.arm_reported_tokens = counter("arm_reported_tokens", "As adp_reported_tokens_total.", *_OF_ARM)
        self.arm_cached_tokens = counter("arm_cached_tokens", "As adp_cached_tokens_total.", *_OF_ARM)
        self.arm_ttft = histogram("arm_ttft", "As adp_ttft_seconds.", _REQUEST_BUCKETS_S, _OF_ARM)
        self.arm_time_between_tokens = histogram(
            "arm_time_between_tokens", "The mean of each stream.", _TOKEN_BUCKETS_S, _OF_ARM
        )
        self.shadow_placements = counter("shadow_placements", "Attempts, by the shadow's opinion.", "pool", "outcome")
        for outcome in ("applied", "refused"):
            self.reloads(outcome)  # Prometheus sees no increase in a series that starts at 1
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(namespace="adp", registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        return (family.collect() for family in self.families)

    def keep_only(self, **kept: Collection[str]) -> None:
        """Drop each series in which one of the named labels has another value than those given."""
        for family in self.families:
            family.keep_only(kept)

    def _counter(self, name: str, about: str, *labels: str) -> Callable[..., Counter]:
        self.families.append(family := Family(f"adp_{name}_total", about, labels, Counter))
        return family.series

    def _histogram(
        self, name: str, about: str, buckets: tuple[float, ...], labels: tuple[str, ...] = ("pool",)
    ) -> Callable[..., Histogram]:
        self.families.append(family := Family(f"adp_{name}_seconds", about, labels, partial(Histogram, buckets)))
        return family.series
