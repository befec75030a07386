"""Counters and histograms that only the event loop changes. prometheus_client's own lock and
check their labels at each call, which was two thirds of telemetry's cost per token."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, product
from typing import Generic, TypeVar

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

Series = TypeVar("Series")


class Count:
    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = 0.0

    def inc(self, amount: float = 1) -> None:
        self.value += amount


class Buckets:
    __slots__ = ("_bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self._bounds, value)] += 1
        self.sum += value


class _Family(Collector, Generic[Series]):
    def __init__(
        self, name: str, text: str, labels: Sequence[str], new: Callable[[], Series]
    ) -> None:
        self._name = name
        self._text = text
        self._labels = labels
        self._series: defaultdict[tuple[str, ...], Series] = defaultdict(new)

    def labels(self, *values: str) -> Series:
        return self._series[values]

    def declare(self, *label_values: Sequence[str]) -> None:
        """Starts series at zero. One that first appears at 50 has, to `rate`, counted nothing."""
        for values in product(*label_values):
            self.labels(*values)


class Counter(_Family[Count]):
    def __init__(self, name: str, text: str, labels: Sequence[str]) -> None:
        super().__init__(name, text, labels, Count)
        self.list_zeros: Callable[[], Iterable[tuple[str, ...]]] = list  # as if declared

    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily(self._name, self._text, labels=self._labels)
        counted = self._series.copy()  # a scrape runs on another thread
        for values, count in (dict.fromkeys(self.list_zeros(), Count()) | counted).items():
            family.add_metric(values, count.value)
        yield family


class Readout(Collector):
    """A gauge whose series are whichever a function gives at the scrape."""

    def __init__(self, name: str, text: str, labels: Sequence[str]) -> None:
        self.read: Callable[[], Iterable[tuple[tuple[str, ...], float]]] = list
        self._new_family = partial(GaugeMetricFamily, name, text, labels=labels)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        family = self._new_family()
        for values, reading in self.read():
            family.add_metric(values, reading)
        yield family


class Histogram(_Family[Buckets]):
    def __init__(
        self, name: str, text: str, labels: Sequence[str], bounds: Sequence[float]
    ) -> None:
        super().__init__(name, text, labels, lambda: Buckets(bounds))
        self._bounds = [*(str(float(bound)) for bound in bounds), "+Inf"]

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._text, labels=self._labels)
        for values, buckets in self._series.copy().items():
            totals = list(zip(self._bounds, accumulate(buckets.counts), strict=True))
            family.add_metric(values, totals, buckets.sum)
        yield family
