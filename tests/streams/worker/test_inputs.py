import random

import confluent_kafka
import pytest

from lendstream.events.partitioning import partition_of
from tests.faults.sabotage import damage_batches_holding, fail_on_action
from tests.support.workers import wait_until

pytestmark = pytest.mark.kafka


def producer_for(settings, **options):
    return confluent_kafka.Producer({"bootstrap.servers": settings.broker, "partitioner": "murmur2_random", **options})


def test_every_codec_is_read(lender, start):
    codecs = ["gzip", "lz4", "snappy", "zstd"]
    for codec in codecs:
        producer = producer_for(lender.settings, **{"compression.type": codec, "linger.ms": 1000})
        for _ in range(200):
            producer.produce(lender.settings.topic("activity"), lender.login(codec), codec)
        assert producer.flush(30) == 0
    lender.apply(*codecs)
    assert lender.logins(start()) == [(codec, 200) for codec in codecs]


def test_only_committed_input_counts(lender, start):
    worker = start().wait_until_ready()
    producer = producer_for(lender.settings, **{"transactional.id": lender.settings.prefix})
    producer.init_transactions()
    for logins, commits in [(1, True), (10, False), (100, True), (1000, False)]:
        producer.begin_transaction()
        for _ in range(logins):
            producer.produce(lender.settings.topic("activity"), lender.login("ann"), "ann")
        assert producer.flush(30) == 0
        producer.commit_transaction() if commits else producer.abort_transaction()
    assert lender.logins(worker) == []
    lender.apply("ann")
    assert lender.logins(worker) == [("ann", 101)]
    wait_until(lambda: worker.metric("lendstream_lag_messages") == 0, "no lag")


def test_oversized_and_garbled_messages_do_not_stall_it(lender, start):
    partition = partition_of(b"ann", 2)
    huge = random.Random(0).randbytes(6 << 20)
    lender.send_raw("activity", partition, lender.login("ann"), huge, b"\xff\xfe", b"", lender.login("ann"))
    producer = producer_for(lender.settings)
    for headers in [(b"\xff", b"not UTF-8")], []:
        producer.produce(lender.settings.topic("activity"), lender.login("ann"), "ann", headers=headers)
    producer.produce(lender.settings.topic("activity"), None, "ann")
    assert producer.flush(30) == 0
    lender.apply("ann")
    assert lender.logins(start()) == [("ann", 4)]
    assert [letter["length"] for letter in lender.outputs("dead-letters")] == [len(huge), 2, 0, 0]


def test_a_batch_that_fails_its_checksum_becomes_dead_letters(lender, start):
    partition = partition_of(b"ann", 2)
    lender.log_in("ann")
    producer = producer_for(lender.settings, **{"linger.ms": 1000})
    for _ in range(3):
        producer.produce(lender.settings.topic("activity"), lender.event("ann", action="rotten"), "ann")
    assert producer.flush(30) == 0
    lender.log_in("ann")
    lender.apply("ann")
    assert lender.logins(start(prepare=damage_batches_holding(b"rotten"))) == [("ann", 2)]
    places = [(letter["partition"], letter["offset"]) for letter in lender.outputs("dead-letters")]
    assert places == [(partition, 1), (partition, 2), (partition, 3)]


def test_an_unexpected_error_stops_the_worker_and_an_operator_sets_the_cause_aside(lender, start):
    partition = partition_of(b"ann", 2)
    lender.send_raw(
        "activity", partition, lender.login("ann"), lender.event("ann", action="poison"), lender.login("ann")
    )
    lender.apply("ann")
    crashed = start(prepare=fail_on_action("poison"))
    assert crashed.wait() == 1
    assert f"activity:{partition}:0-2" in crashed.log
    assert lender.committed("credit-scores") == []

    worker = start("--dead-letter", f"activity:{partition}:1", prepare=fail_on_action("poison"))
    assert lender.logins(worker) == [("ann", 2)]
    assert [letter["offset"] for letter in lender.outputs("dead-letters")] == [1]


def test_applications_wait_for_the_activity_before_them_in_a_backlog(lender, start):
    producer = producer_for(lender.settings)
    for application_id in "abcd":
        for _ in range(4000):
            producer.produce(lender.settings.topic("activity"), lender.event("ann", action="a" * 200), "ann")
        producer.produce(
            lender.settings.topic("applications"), lender.event("ann", application_id=application_id), "ann"
        )
    assert producer.flush(30) == 0
    assert lender.logins(start()) == [("ann", count) for count in (4000, 8000, 12_000, 16_000)]
