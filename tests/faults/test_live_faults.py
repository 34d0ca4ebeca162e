import asyncio
import os
import signal
from contextlib import suppress

import kafka
import pytest
from confluent_kafka import KafkaException, Producer
from confluent_kafka.admin import AdminClient

from lendstream.config.kafka import KafkaSettings
from lendstream.engine.ports import TopicPartition
from lendstream.events.topics import ACTIVITY, APPLICATIONS
from lendstream.streams.topics import check_topics, ensure_topics
from lendstream.streams.wire.cluster import run_on_cluster
from lendstream.streams.worker.sources import SourceReader
from tests.faults.live.brokers import Brokers
from tests.faults.live.live_trial import run_live_trial
from tests.faults.sabotage import overlook_hidden_events_and_refusals
from tests.support.kafka import start_or_skip
from tests.support.workers import wait_until

pytestmark = [pytest.mark.kafka, pytest.mark.xdist_group("live faults")]


@pytest.fixture(scope="module")
def brokers(tmp_path_factory):
    brokers = Brokers(tmp_path_factory.mktemp("kafka"))
    start_or_skip(brokers)
    yield brokers
    brokers.kill()


def test_scores_and_contacts_are_right_while_brokers_workers_and_services_fail(brokers, tmp_path):
    rounds = [
        ("change_leaders", "freeze_worker", "kill_gateway", "open_transaction"),
        ("lose_leader", "kill_worker", "kill_dispatch", "kill_record", "limit_reads"),
    ]
    findings = run_live_trial(brokers, tmp_path, rounds, seed=1, durations_s=[5])
    assert not findings.wrong
    assert findings.counts["exact"] >= 10
    assert findings.counts["people contacted"] >= 3
    assert findings.counts["requests sent again"] >= 1


def test_the_oracle_fails_a_build_that_overlooks_hidden_events_and_refusals(brokers, tmp_path):
    rounds, sabotage = [("hide_activity",)], overlook_hidden_events_and_refusals
    findings = run_live_trial(brokers, tmp_path, rounds, seed=1, durations_s=[6], prepare=sabotage)
    assert findings.wrong["events missed"]
    assert findings.wrong["contacts after an opt-out"]


def test_a_broker_that_was_replaced_while_frozen_cannot_hide_activity(brokers):
    """For a moment after it thaws, it still takes itself for the leader, and answers that there is nothing new."""
    settings = KafkaSettings(broker=brokers.address, prefix="thaw")
    ensure_topics(settings, 1)
    sources = activity, _ = TopicPartition(ACTIVITY, 0), TopicPartition(APPLICATIONS, 0)
    in_kafka = [kafka.TopicPartition(settings.topic(each.topic), 0) for each in sources]
    brokers.assign(dict(zip(in_kafka, ([1, 2, 3], [2, 3, 1]), strict=True)))
    brokers.wait_until_in_sync()

    def has_dropped_the_first(node):
        with suppress(KafkaException):
            admin = AdminClient({"bootstrap.servers": brokers.nodes[node].address, "log_level": 0})
            return 1 not in admin.list_topics(timeout=1).brokers

    def send_while_frozen():
        os.kill(brokers.nodes[1].pid, signal.SIGSTOP)
        try:
            wait_until(lambda: all(has_dropped_the_first(node) for node in (2, 3)), "a new leader", every_s=0.3)
            # Not idempotent: a producer id comes from the controller, which may be the frozen node.
            producer = Producer({"bootstrap.servers": brokers.nodes[2].address, "log_level": 0})
            for each in in_kafka:
                producer.produce(each.topic, b"event")
                assert producer.flush(60) == 0
        finally:
            os.kill(brokers.nodes[1].pid, signal.SIGCONT)

    async def reads_activity_or_knows_it_cannot(cluster):
        reader, found = SourceReader(cluster, dict.fromkeys(sources, 0), APPLICATIONS), {}
        sending = asyncio.create_task(asyncio.to_thread(send_while_frozen))
        async with asyncio.timeout(120):
            while APPLICATIONS not in found:
                found |= {batch.topic: batch for batch in await reader.poll(set()) if batch.records}
        await sending
        return ACTIVITY in found or activity not in reader.fetcher.readable

    assert run_on_cluster(settings, [ACTIVITY, APPLICATIONS], reads_activity_or_knows_it_cannot)
    brokers.wait_until_in_sync()


def test_commands_work_in_the_seconds_before_kafka_notices_that_a_broker_is_dead(brokers):
    """It leaves the broker dead, so it comes last."""
    settings = KafkaSettings(broker=brokers.address)
    layout = ensure_topics(settings)
    brokers.nodes[1].kill()
    for _ in range(10):
        assert check_topics(settings).topic_ids == layout.topic_ids
