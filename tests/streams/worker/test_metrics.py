from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Histogram

from lendstream.engine.ports import Tally
from lendstream.streams.wire.errors import Interrupted
from lendstream.streams.worker import metrics as metrics_module
from lendstream.streams.worker.metrics import HostMetrics
from lendstream.streams.worker.scoring_metrics import BatchHistogram, ScoringMetrics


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
    metrics = HostMetrics()
    assert not metrics.is_ready
    metrics.show_assignment({0}, set())
    assert metrics.is_ready
    assert metrics.is_progressing

    later = metrics_module.time.time() + metrics_module.STALLED_AFTER_S
    monkeypatch.setattr(metrics_module.time, "time", lambda: later)
    metrics.note_fetch(Interrupted("no broker"))
    assert not metrics.is_progressing
    metrics.note_fetch(None)
    assert metrics.is_progressing


def test_decisions_and_input_issues_are_counted():
    host, tally = HostMetrics(), Tally()
    tally.decisions.update(approve=2, refer=1)
    tally.input_issues.update(income=3)
    ScoringMetrics(host).count([tally, tally])
    value = host.registry.get_sample_value
    decisions = [value("lendstream_decisions_total", {"decision": name}) for name in ("approve", "refer", "decline")]
    assert decisions == [4, 2, 0]
    assert value("lendstream_input_issues_total", {"field": "income"}) == 6
