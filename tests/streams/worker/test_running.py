import signal
from functools import partial

import psutil
import pytest

from tests.faults.launcher import obey_orders, order_file
from tests.faults.sabotage import lose_commit_answer
from tests.support.workers import wait_until

pytestmark = pytest.mark.kafka


def test_a_worker_scores_stops_cleanly_and_goes_on_from_its_own_state(lender, start, start_worker, counting_bundle):
    worker = start_worker(lender.settings, counting_bundle).wait_until_ready()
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


def test_a_restart_after_a_kill_does_not_wait_for_the_old_session(lender, start):
    patient = "--session-timeout", 600
    start(*patient).wait_until_ready().kill()
    lender.apply("ann")
    assert lender.logins(start(*patient)) == [("ann", 0)]


@pytest.mark.parametrize("committed", [True, False])
def test_a_commit_of_unknown_outcome_is_settled_without_a_rebalance(lender, start, committed):
    lender.log_in("ann")
    lender.apply("ann")
    worker = start(prepare=lose_commit_answer(committed))
    assert lender.logins(worker) == [("ann", 1)]
    lender.apply("ann")
    assert lender.logins(worker) == [("ann", 1), ("ann", 1)]
    assert "the answer was lost" in worker.log
    assert worker.metric("lendstream_rebalances_total") == 1


def test_a_standby_takes_over_without_restoring_again(lender, start):
    workers = first, second = start("--session-timeout", 2), start("--session-timeout", 2, name="b")
    for worker in workers:
        worker.wait_for(lambda w=worker: w.metric("lendstream_partitions", role="standby") == 1, "a standby")
    applicants = [f"u{number}" for number in range(400)]
    lender.log_in(*applicants)
    assert lender.logins(*workers) == []
    second.wait_for(lambda: second.metric("lendstream_restored_records_total") > 150, "the standby's copy")
    restored = second.metric("lendstream_restored_records_total")

    first.kill()
    lender.apply(*applicants)
    assert lender.logins(second) == sorted((applicant, 1) for applicant in applicants)
    assert second.metric("lendstream_restored_records_total") - restored < 100


def test_a_frozen_worker_is_fenced_and_rejoins(lender, start, tmp_path):
    options = {"prepare": partial(obey_orders, tmp_path)}
    frozen = start("--session-timeout", 2, **options).wait_until_ready()
    order_file(tmp_path, "before_begin", signal.SIGSTOP).touch()
    lender.apply("ann")
    wait_until(lambda: psutil.Process(frozen.process.pid).status() == "stopped", "the freeze")
    successor = start("--session-timeout", 2, name="b")
    assert lender.logins(successor) == [("ann", 0)]

    frozen.process.send_signal(signal.SIGCONT)
    frozen.wait_for(lambda: frozen.metric("lendstream_partitions", role="active") == 1, "a partition")
    assert frozen.metric("lendstream_interruptions_total", cause="fenced") >= 1
    assert frozen.metric("lendstream_outputs_total", topic="credit-scores") == 0
    assert lender.logins(frozen, successor) == [("ann", 0)]
