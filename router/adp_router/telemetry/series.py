"""Counters and histograms as plain numbers. Only the event loop touches them, so they need none of the usual locks."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, Generic, TypeVar

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString


class Counter:
    """Code that runs for every request adds to `value` itself, and saves the call."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = 0

    def inc(self, amount: int = 1) -> None:
        self.value += amount


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


_Series = TypeVar("_Series", Counter, Histogram)


class Family(Generic[_Series]):
    """The series of one metric. `series(*values)` gives the one with those label values."""

    def __init__(self, name: str, about: str, labels: Sequence[str], new: Callable[[], _Series]) -> None:
        self.name = name
        self.about = about
        self.labels = labels
        self._new: Callable[[], _Series] = new
        self._known: dict[tuple[str, ...], Any] = {}
        self.series: Callable[..., _Series]
        self.series = cached = cache(self._find)  # a hit runs no Python code
        self._forget = cached.cache_clear

    def keep_only(self, kept: Mapping[str, Collection[str]]) -> None:
        def is_kept(values: tuple[str, ...]) -> bool:
            named = zip(self.labels, values, strict=True)
            return all(not value or label not in kept or value in kept[label] for label, value in named)

        self._known = {values: series for values, series in self._known.items() if is_kept(values)}
        self._forget()

    def collect(self) -> Metric:
        blank: Any = self._new()
        if isinstance(blank, Counter):
            counters = CounterMetricFamily(self.name, self.about, labels=self.labels)
            for values, counter in self._known.items():
                counters.add_metric(values, counter.value)
            return counters
        histograms = HistogramMetricFamily(self.name, self.about, labels=self.labels)
        bounds = [*map(floatToGoString, blank.bounds), "+Inf"]
        for values, histogram in self._known.items():
            histograms.add_metric(values, list(zip(bounds, accumulate(histogram.counts), strict=True)), histogram.total)
        return histograms

    def _find(self, *values: object) -> _Series:
        if len(values) != len(self.labels):
            raise ValueError(f"{self.name} has the labels {', '.join(self.labels)}")
        series: _Series = self._known.setdefault(tuple(map(str, values)), self._new())
        return series
