import pytest

from lendstream.config.kafka import KafkaSettings
from lendstream.streams.topics import check_topics, ensure_topics
from tests.faults.live.brokers import Brokers
from tests.faults.live.live_trial import run_live_trial
from tests.faults.sabotage import overlook_hidden_events_and_refusals
from tests.support.kafka import start_or_skip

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


def test_commands_work_in_the_seconds_before_kafka_notices_that_a_broker_is_dead(brokers):
    """It leaves the broker dead, so it comes last."""
    settings = KafkaSettings(broker=brokers.address)
    layout = ensure_topics(settings)
    brokers.nodes[1].kill()
    for _ in range(10):
        assert check_topics(settings).topic_ids == layout.topic_ids
