"""A Prometheus histogram that takes whole batches, where prometheus_client's costs microseconds per value."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from math import inf

from prometheus_client import CollectorRegistry
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class BatchHistogram(Collector):
    def __init__(self, name: str, help: str, label: str, edges: Sequence[float], registry: CollectorRegistry) -> None:
        self._name, self._help, self._label = name, help, label
        self._edges = [*edges, inf]
        # Cumulative counts and the sum, replaced whole because another thread reads them.
        self._series: dict[str, tuple[list[int], float]] = {}
        registry.register(self)

    def observe(self, label_value: str, values: Sequence[float]) -> None:
        ordered = sorted(values)
        counts, total = self._series.get(label_value) or ([0] * len(self._edges), 0.0)
        counts = [count + bisect_right(ordered, edge) for count, edge in zip(counts, self._edges, strict=True)]
        self._series[label_value] = counts, total + sum(ordered)

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._help, labels=[self._label])
        for label_value, (counts, total) in self._series.copy().items():
            family.add_metric([label_value], list(zip(map(floatToGoString, self._edges), counts, strict=True)), total)
        yield family
