import urllib.error
import urllib.request

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Histogram

from lendstream.simulator.broker import free_port
from lendstream.streams.worker import metrics as metrics_module
from lendstream.streams.worker.cluster import Interrupted
from lendstream.streams.worker.endpoints import serving
from lendstream.streams.worker.histogram import BatchHistogram
from lendstream.streams.worker.metrics import Metrics


@given(st.lists(st.lists(st.integers(0, 12).map(lambda quarters: quarters / 4), min_size=1), min_size=1))
def test_the_batch_histogram_equals_prometheus_clients(batches):
    ours = BatchHistogram("h", "", "kind", (0.5, 1, 2), CollectorRegistry())
    theirs = Histogram("h", "", ["kind"], buckets=(0.5, 1, 2), registry=None)
    for batch in batches:
        ours.observe("a", batch)
        for value in batch:
            theirs.labels("a").observe(value)
    (found,), (expected,) = ours.collect(), theirs.collect()
    assert found.samples == [sample for sample in expected.samples if not sample.name.endswith("_created")]


def test_health_means_progress_and_readiness_means_recovered(monkeypatch):
    metrics, port = Metrics("policy"), free_port()

    def get(path):
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}")

    with serving(metrics, "127.0.0.1", port):
        with pytest.raises(urllib.error.HTTPError, match="503"):
            get("/readyz")
        metrics.show_assignment({0}, set())
        assert get("/readyz").status == get("/healthz").status == 200

        later = metrics_module.time.time() + metrics_module.STALLED_AFTER_S
        monkeypatch.setattr(metrics_module.time, "time", lambda: later)
        metrics.note_fetch(Interrupted("no broker"))
        with pytest.raises(urllib.error.HTTPError, match="503"):
            get("/healthz")
        metrics.note_fetch(None)
        assert get("/healthz").status == 200
