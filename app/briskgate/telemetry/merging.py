"""Shows the series of a server's processes as those of one."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client import Metric
from prometheus_client.registry import Collector

Labels = tuple[tuple[str, str], ...]
Readings = dict[str, dict[tuple[str, Labels], float]]  # by family, and then by sample
# For any other gauge the parent's value stands.
GAUGES: dict[str, Callable[[float, float], float]] = {
    "briskgate_num_requests_running": operator.add,
    "briskgate_process_resident_memory_bytes": operator.add,
    "briskgate_process_virtual_memory_bytes": operator.add,
    "briskgate_process_open_fds": max,
    "briskgate_budget_used_ratio": max,
    "briskgate_upstream_up": min,
    "briskgate_redis_up": min,
}


def read(families: Iterable[Metric]) -> Readings:
    """Less the counters that are at zero, of which there may be one for every tenant."""
    return {
        family.name: {
            (sample.name, tuple(sample.labels.items())): sample.value
            for sample in family.samples
            if sample.value or family.type != "counter"
        }
        for family in families
        if family.type != "gauge" or family.name in GAUGES
    }


def add_counts(total: Readings, last: Readings) -> Readings:
    """With those of a process that has ended. If a total fell, `rate` would see a restart."""
    added = dict(total)
    for name in last.keys() - GAUGES.keys():
        before = total.get(name, {})
        added[name] = before | {key: before.get(key, 0) + each for key, each in last[name].items()}
    return added


class Merged(Collector):
    def __init__(self, own: Iterable[Metric], others: Sequence[Readings]) -> None:
        self._own = own
        self._others = others

    def collect(self) -> Iterator[Metric]:
        for family in self._own:
            if theirs := [each[family.name] for each in self._others if each.get(family.name)]:
                join = GAUGES.get(family.name, operator.add)
                values = {(s.name, tuple(s.labels.items())): s.value for s in family.samples}
                for samples in theirs:
                    values |= {
                        k: join(values[k], v) if k in values else v for k, v in samples.items()
                    }
                family.samples = []
                for (name, labels), value in values.items():
                    family.add_sample(name, dict(labels), value)
            yield family
