import pytest

from lendstream.config.kafka import KafkaSettings
from lendstream.simulator.broker import LocalBroker, free_port, new_cluster_id
from lendstream.streams.topics import ensure_topics
from tests.support.kafka import start_or_skip

pytestmark = pytest.mark.kafka


@pytest.fixture
def brokers(tmp_path):
    """The first is also the controller."""
    ports, controller = (free_port(), free_port()), f"127.0.0.1:{free_port()}"
    shared = {
        "controller.quorum.voters": f"1@{controller}",
        "offsets.topic.replication.factor": 2,
        "transaction.state.log.replication.factor": 2,
    }
    own = (
        {"listeners": f"PLAINTEXT://127.0.0.1:{ports[0]},CONTROLLER://{controller}"},
        {"listeners": f"PLAINTEXT://127.0.0.1:{ports[1]}", "node.id": 2, "process.roles": "broker"},
    )
    cluster_id = new_cluster_id()
    brokers = [
        LocalBroker(tmp_path / str(port), port, shared | more, cluster_id=cluster_id)
        for port, more in zip(ports, own, strict=True)
    ]
    for broker in brokers:
        start_or_skip(broker)
    yield brokers
    for broker in brokers:
        broker.kill()


@pytest.fixture
def kafka_settings(brokers):
    settings = KafkaSettings(broker=brokers[0].address)
    ensure_topics(settings, partitions=2, replicas=2)
    return settings


def test_a_worker_follows_leaders_and_stops_cleanly_with_no_broker_left(brokers, lender, start):
    applicants = [f"u{number}" for number in range(10)]
    worker = start().wait_until_ready()
    lender.log_in(*applicants)
    lender.apply(*applicants)
    assert lender.logins(worker) == [(applicant, 1) for applicant in applicants]

    brokers[1].stop()
    lender.log_in(*applicants)
    lender.apply(*applicants)
    assert lender.logins(worker) == [(applicant, logins) for applicant in applicants for logins in (1, 2)]

    brokers[0].kill()
    assert worker.stop() == 0
    assert "Traceback" not in worker.log
