import json
from functools import partial

import pytest

from lendstream.streams.publishing import open_publisher
from lendstream.times import now_ms
from tests.faults.launcher import Forked
from tests.support.kafka import open_producer
from tests.support.workers import committed, wait_until_processed, write_feature_bundle

LOGINS = {"logins": {"aggregate": "count", "window": "7d"}}


@pytest.fixture(scope="session")
def counting_bundle(tmp_path_factory):
    """Its one feature, `logins`, counts an applicant's activity."""
    return write_feature_bundle(tmp_path_factory.mktemp("counting") / "bundle", LOGINS)


class Lender:
    """Sends live events, each a millisecond after the last, and reads the scores."""

    def __init__(self, settings):
        self.settings = settings
        self._time_ms = now_ms() - 60_000

    def event(self, applicant_id, **fields):
        self._time_ms += 1
        message = {"event_id": f"e{self._time_ms}", "applicant_id": applicant_id, "time": self._time_ms, **fields}
        return json.dumps(message).encode()

    def login(self, applicant_id):
        return self.event(applicant_id, action="login")

    def log_in(self, *applicant_ids):
        with open_publisher(self.settings) as publisher:
            publisher.send("activity", [(applicant, self.login(applicant)) for applicant in applicant_ids])

    def apply(self, *applicant_ids):
        with open_publisher(self.settings) as publisher:
            publisher.send(
                "applications", [(a, self.event(a, application_id=f"{a}-{self._time_ms}")) for a in applicant_ids]
            )

    def send_raw(self, topic, partition, *values):
        with open_producer(self.settings) as producer:
            for sent in [producer.send(self.settings.topic(topic), value, partition=partition) for value in values]:
                sent.get()

    def outputs(self, topic, *workers):
        wait_until_processed(self.settings, *workers)
        return self.committed(topic)

    def committed(self, topic):
        return [json.loads(record.value) for record in committed(self.settings, topic)]

    def logins(self, *workers):
        """(applicant, logins) of every score so far, sorted."""
        scores = self.outputs("credit-scores", *workers)
        return sorted((score["applicant_id"], score["features"]["logins"]) for score in scores)


@pytest.fixture
def lender(kafka_settings):
    return Lender(kafka_settings)


@pytest.fixture
def start(start_worker, kafka_settings, counting_bundle):
    """Forked, to spare each test the imports. `prepare` runs in the worker before its command."""

    def start(*arguments, settings=kafka_settings, bundle=counting_bundle, prepare=None, name="a"):
        return start_worker(settings, bundle, *arguments, name=name, launch=partial(Forked, prepare=prepare))

    return start
