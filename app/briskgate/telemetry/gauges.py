"""The gauges that read one object, and show only while it is in service."""

from collections.abc import Callable

from prometheus_client import Gauge


class Gauges:
    """During a reload a model has two backends, whose series have the same labels."""

    def __init__(self) -> None:
        self._readings: dict[tuple[Gauge, tuple[str, ...]], Callable[[], float]] = {}

    def add(self, gauge: Gauge, read: Callable[[], float], *labels: str) -> None:
        self._readings[gauge, labels] = read

    def show(self) -> None:
        for (gauge, labels), read in self._readings.items():
            gauge.labels(*labels).set_function(read)

    def hide(self) -> None:
        for gauge, labels in self._readings:
            gauge.remove(*labels)
