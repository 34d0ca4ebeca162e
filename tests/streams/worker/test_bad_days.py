"""A full disk, another producer's open transaction, and erased data on the disk."""

import os
from contextlib import suppress
from functools import partial

import pytest

from lendstream.events.partitioning import partition_of
from lendstream.streams.connecting import open_admin
from lendstream.streams.publishing import open_publisher
from tests.faults.launcher import Forked
from tests.faults.sabotage import hang_when_leaving, limit_file_size, refresh_metadata_often
from tests.support.kafka import fresh_prefix, transactions
from tests.support.workers import write_feature_bundle

pytestmark = pytest.mark.kafka


def test_a_worker_that_cannot_write_says_why_and_gives_up_its_partitions_at_once(lender, start):
    # Any wait for the group's session would outlast the test.
    patient = "--session-timeout", 600
    full = start(*patient, prepare=limit_file_size(150_000)).wait_until_ready()
    lender.log_in(*(os.urandom(16).hex() for _ in range(6000)), "ann")
    assert full.wait() == 1
    assert "File too large" in full.log.splitlines()[-1]
    assert "Traceback" not in full.log
    lender.apply("ann")
    assert lender.logins(start(*patient, name="b")) == [("ann", 1)]


def test_lag_counts_to_the_logs_end_behind_an_open_transaction(lender, start):
    worker = start().wait_until_ready()
    with transactions(lender.settings) as write:
        write("activity", b"open", end=None)
        lender.send_raw("activity", 0, b"one", b"two")
        worker.wait_for(lambda: worker.metric("lendstream_lag_messages", topic="activity") == 3, "the lag")
        worker.wait_for(lambda: worker.metric("lendstream_lag_seconds", partition="0") > 1, "the lag's age")
        assert worker.metric("lendstream_lag_seconds", partition="1") == 0


def test_an_erased_person_leaves_the_files_of_active_and_standby_copies(lender, start, tmp_path):
    by_device = {"aggregate": "last", "field": "note", "window": "7d", "by": "device_id"}
    bundle = write_feature_bundle(
        tmp_path / "devices", {"logins": {"aggregate": "count", "window": "7d"}, "note": by_device}
    )
    person, other = os.urandom(12).hex(), os.urandom(12).hex()

    def start_both():
        workers = [start(bundle=bundle, name=name) for name in "ab"]
        for worker in workers:
            worker.wait_for(lambda w=worker: w.metric("lendstream_partitions", role="standby") == 1, "a standby")
        return workers

    def folders_holding(text):
        found = set()
        for path in tmp_path.glob("workers/*/tables/*/*"):
            # RocksDB deletes files meanwhile.
            with suppress(FileNotFoundError):
                if text.encode() in path.read_bytes():
                    found.add(path.parent)
        return found

    workers = start_both()
    with open_publisher(lender.settings) as publisher:
        for who in person, other:
            event = lender.event(who, action="login", attributes={"device_id": "shared", "note": 1})
            publisher.send("activity", [(who, event)])
    assert lender.logins(*workers) == []
    workers[0].wait_for(lambda: len(folders_holding(person)) >= 2, "the person on both disks")

    lender.send_raw("applicants", partition_of(person.encode(), 2), lender.event(person, erase=True))
    workers[0].wait_for(lambda: not folders_holding(person), "the person to leave both disks")
    workers[0].wait_for(lambda: len(folders_holding(other)) >= 2, "the other person on both disks")
    for worker in workers:
        worker.wait_for(lambda w=worker: w.metric("lendstream_erasure_pending") == 0, "the compactions")
        assert worker.stop() == 0
    assert not folders_holding(person)


@pytest.mark.xdist_group("eager broker")
def test_a_worker_never_brings_a_deleted_topic_back(eager_broker, start):
    with fresh_prefix(eager_broker, partitions=1) as settings:
        worker = start(settings=settings, prepare=refresh_metadata_often).wait_until_ready()
        with open_admin(settings) as admin:
            admin.delete_topics([settings.topic("outcomes")])
            assert worker.wait() == 1
            assert "deleted" in worker.log.splitlines()[-1]
            assert settings.topic("outcomes") not in admin.list_topics()


@pytest.mark.parametrize("abort_fails", [True, False])
def test_a_worker_exits_on_sigterm_although_kafka_does_not_let_it_leave(
    kafka_settings, start_worker, tmp_path, abort_fails
):
    launch = partial(Forked, prepare=hang_when_leaving(abort_fails))
    worker = start_worker(kafka_settings, write_feature_bundle(tmp_path / "bundle", {}), launch=launch)
    assert worker.wait_until_ready().stop() == 0
