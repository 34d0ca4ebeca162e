"""The hand-written reads, against librdkafka's."""

import random

import confluent_kafka
import pytest
from kafka.admin import ConfigResource, ConfigResourceType

from lendstream.engine.ports import TopicPartition
from lendstream.streams.connecting import open_admin
from lendstream.streams.wire.batches import as_dead_letter
from lendstream.streams.wire.cluster import LOG_END, run_on_cluster
from lendstream.streams.wire.fetch import Fetcher
from tests.support.kafka import fresh_prefix
from tests.support.workers import wait_until

pytestmark = [pytest.mark.kafka, pytest.mark.xdist_group("eager broker")]

LOG = TopicPartition("log", 0)
CODECS = ("none", "gzip", "snappy", "lz4", "zstd")


@pytest.fixture
def settings(eager_broker):
    with fresh_prefix(eager_broker) as settings:
        with open_admin(settings) as admin:
            admin.create_topics({settings.topic("log"): {"num_partitions": 1, "replication_factor": 1}})
            admin.wait_for_topics([settings.topic("log")])
        yield settings


def write_interleaved(settings, seed):
    """One producer for each codec, all but the first with transactions that overlap, of which some abort."""
    rng, topic, producers, is_open = random.Random(seed), settings.topic("log"), {}, set()
    for codec in CODECS:
        options = {} if codec == "none" else {"transactional.id": codec}
        producers[codec] = confluent_kafka.Producer(
            {"bootstrap.servers": settings.broker, "compression.type": codec, **options}
        )
        if options:
            producers[codec].init_transactions()
    for turn in range(40):
        # Each producer's first turn is committed.
        is_first = turn < len(CODECS)
        codec = CODECS[turn] if is_first else rng.choice(CODECS)
        if codec != "none" and codec not in is_open:
            producers[codec].begin_transaction()
            is_open.add(codec)
        for number in range(rng.randint(1, 20)):
            value = None if rng.random() < 0.1 else f"{codec} {turn} {number} ".encode() * 20
            producers[codec].produce(topic, value, f"key {rng.randrange(100)}", headers={"turn": str(turn)})
        assert producers[codec].flush(30) == 0
        if codec in is_open and (is_first or rng.random() < 0.6):
            is_open.remove(codec)
            commits = is_first or rng.random() < 0.5
            producers[codec].commit_transaction() if commits else producers[codec].abort_transaction()
    for codec in is_open:
        producers[codec].abort_transaction()
    return producers["none"]


def read_with_librdkafka(settings, start):
    options = {"group.id": "unused", "enable.auto.commit": False, "enable.partition.eof": True, "fetch.wait.max.ms": 10}
    consumer = confluent_kafka.Consumer({"bootstrap.servers": settings.broker, **options})
    consumer.assign([confluent_kafka.TopicPartition(settings.topic("log"), 0, start)])
    found = []
    while not (message := consumer.poll(60)).error():
        _, timestamp = message.timestamp()
        found.append((message.offset(), timestamp, message.key(), message.value(), message.headers() or []))
    consumer.close()
    assert message.error().code() == confluent_kafka.KafkaError._PARTITION_EOF
    return found


def read_by_hand(settings, start, max_bytes):
    async def read(cluster):
        end = (await cluster.log_offsets([LOG], LOG_END))[LOG]
        fetcher, found = Fetcher(cluster, "test", {LOG: start}, max_bytes, as_dead_letter), []
        while fetcher.offsets[LOG] < end:
            for batch in (await fetcher.fetch(wait=True)).values():
                found += [(r.offset, r.timestamp, r.key, r.value, list(r.headers)) for r in batch.records]
        return found

    return run_on_cluster(settings, ["log"], read)


def assert_both_read_the_same(settings):
    for start, max_bytes in [(0, 1 << 20), (0, 4), (137, 8000)]:
        ours = read_by_hand(settings, start, max_bytes)
        assert ours == read_with_librdkafka(settings, start)
        assert len(ours) > 20


def test_committed_aborted_compressed_and_compacted_records_are_read_as_librdkafka_reads_them(settings):
    plain_producer = write_interleaved(settings, seed=1)
    assert_both_read_the_same(settings)
    before = read_by_hand(settings, 0, 1 << 20)
    assert {value.split()[0].decode() for *_, value, _ in before if value} == set(CODECS)
    assert len(before) < 0.8 * max(offset for offset, *_ in before)

    compacting = {"cleanup.policy": "compact", "segment.ms": "1", "min.cleanable.dirty.ratio": "0"}
    with open_admin(settings) as admin:
        admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, settings.topic("log"), compacting)])

    def is_compacted():
        # Only a write closes the last segment.
        plain_producer.produce(settings.topic("log"), b"tick", b"tick")
        plain_producer.flush(30)
        keys = [key for _, _, key, *_ in read_by_hand(settings, 0, 1 << 20) if key != b"tick"]
        return len(keys) == len(set(keys))

    wait_until(is_compacted, "compaction")
    # The cleaner must not change the log between the two reads.
    with open_admin(settings) as admin:
        admin.alter_configs(
            [ConfigResource(ConfigResourceType.TOPIC, settings.topic("log"), {"cleanup.policy": "delete"})]
        )
    wait_until(lambda: read_by_hand(settings, 0, 1 << 20) == read_with_librdkafka(settings, 0), "the cleaner's end")
    assert_both_read_the_same(settings)
