import signal

import psutil
import pytest

from tests.support.workers import wait_until

pytestmark = pytest.mark.kafka


def test_a_worker_scores_stops_cleanly_and_goes_on_from_its_own_state(lender, start):
    worker = start().wait_until_ready()
    lender.log_in("ann", "ann", "bob")
    lender.apply("ann")
    assert lender.logins(worker) == [("ann", 2)]
    assert worker.stop(signal.SIGINT) == 0
    assert "Traceback" not in worker.log

    lender.log_in("bob")
    lender.apply("bob")
    worker = start()
    assert lender.logins(worker) == [("ann", 2), ("bob", 2)]
    assert worker.metric("lendstream_restored_records_total") == 0
    assert worker.stop(signal.SIGTERM) == 0

    lender.apply("ann")
    worker = start(name="empty-disk")
    assert lender.logins(worker) == [("ann", 2), ("ann", 2), ("bob", 2)]
    assert worker.metric("lendstream_restored_records_total") > 0


def test_only_our_endpoints_listen_and_the_metrics_tell_what_was_committed(lender, start):
    worker = start().wait_until_ready()
    lender.log_in("ann", "ann", "bob")
    lender.apply("ann")
    lender.send_raw("activity", 0, b"not json")
    assert len(lender.outputs("dead-letters", worker)) == 1

    sockets = psutil.Process(worker.process.pid).net_connections("all")
    assert [tuple(s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN] == [("127.0.0.1", worker.port)]
    assert [worker.get(path)[0] for path in ("/healthz", "/readyz", "/table/state/")] == [200, 200, 404]
    assert worker.metric("lendstream_events_total", topic="activity") == 3
    assert worker.metric("lendstream_irregular_events_total", kind="dead") == 1
    assert worker.metric("lendstream_outputs_total", topic="credit-scores") == 1
    assert worker.metric("lendstream_score_latency_seconds_count", topic="credit-scores") == 1
    assert worker.metric("lendstream_partitions", role="active") == 2
    assert worker.metric("lendstream_bundle_info") == 1
    wait_until(lambda: worker.metric("lendstream_lag_messages") == 0, "no lag")
    text = worker.get("/metrics")[1]
    assert 'lendstream_lag_messages{partition="1",topic="activity"}' in text
    assert "ann" not in text.replace("cannot", "")
