from contextlib import contextmanager

import httpx
import pytest
from kafka import TopicPartition

from lendstream.config import ServingConfig
from lendstream.engine.deployment import Deployment, encode_deployment
from lendstream.errors import UserError
from lendstream.events.control import MARK_HEADER, WARM_HEADER
from lendstream.http_server import Listener
from lendstream.models.bundle import Bundle
from lendstream.services.monitor.database import export_person
from lendstream.services.monitor.figures import Monitor
from lendstream.services.monitor.hosts import live_page
from lendstream.streams.connecting import open_admin
from lendstream.streams.topics import ensure_topics
from lendstream.times import DAY_MS, now_ms
from tests.support.kafka import eventually, produce, transactions
from tests.support.monitoring import ALL_MATURE_MS, Loan, plain_bundle, publish
from tests.support.services import running
from tests.support.workers import deploy, write_feature_bundle

pytestmark = pytest.mark.kafka

FEATURES = {"logins": {"aggregate": "count", "window": "1d"}}


def stories(numbers):
    return [pair for number in numbers for pair in Loan(number).story()]


def get(url, path):
    return httpx.get(url + path, trust_env=False, timeout=30)


def once(url, condition):
    """The first assessment that meets the condition."""
    return eventually(lambda: condition(found := get(url, "/api/overview").json()["assessment"]) and found)


def funnel(assessment):
    return assessment["funnels"][-1]["with_journey"]


@contextmanager
def following(settings, folder):
    with live_page(settings, plain_bundle(), folder, Listener(port=0)) as url:
        yield url


def test_a_killed_monitor_goes_on_where_it_was(kafka_settings, tmp_path):
    arguments = "--bundle", write_feature_bundle(tmp_path / "bundle", FEATURES), "--data-dir", tmp_path / "monitor"
    publish(kafka_settings, stories(range(20)))
    with running("monitor", kafka_settings, *arguments) as first:
        once(first.url, lambda found: found["store_rows"] == 8 * 20)
    publish(kafka_settings, [*stories(range(15, 30)), Loan(3).erasure(days=1)], partition=1)
    with running("monitor", kafka_settings, *arguments) as second:
        assert funnel(once(second.url, lambda found: found["store_rows"] == 8 * 29)) == [30, 30, 30, 0]
        metrics = get(second.url, "/metrics").text
        assert 'lendstream_monitor_messages_total{topic="applications"} 15.0' in metrics
        assert 'lendstream_monitor_worker_lag_messages{partition="0",topic="applications"} 20.0' in metrics
        assert "person-" not in metrics
        assert not any(export_person(tmp_path / "monitor", "person-3").values())
        second.process.terminate()
        assert second.process.wait(60) == 0


def test_aborted_scores_and_a_warm_up_are_left_out(kafka_settings, tmp_path):
    with transactions(kafka_settings) as write:
        write(*Loan(0).score(), end="abort")
        write(*Loan(1).score())
        write(*Loan(2).score())
    publish(kafka_settings, [Loan(3).application(), Loan(2).erasure(days=1)], headers=[WARM_HEADER])
    with following(kafka_settings, tmp_path) as url:
        eventually(lambda: 'messages_total{topic="credit-scores"} 2.0' in get(url, "/metrics").text)
        found = once(
            url, lambda found: found["clock_ms"] == Loan(2).time_ms + DAY_MS and found["applicants"] == ["person-1"]
        )
    assert found["store_rows"] == 1


def test_a_promoted_bundle_is_fetched_from_kafka(kafka_settings, tmp_path):
    promoted = write_feature_bundle(tmp_path / "promoted", FEATURES)
    deploy(kafka_settings, promoted)
    publish(kafka_settings, [Loan(0).score(bundle=(version := Bundle.load(promoted).version))])
    with following(kafka_settings, tmp_path / "monitor") as url:
        assert once(url, lambda found: found["bundle"] == version)["has_reference"]


def test_outcomes_lost_to_retention_void_the_cohorts_that_they_may_belong_to(kafka_settings, tmp_path):
    loans = [Loan(number) for number in range(40)]
    publish(
        kafka_settings, [pair for loan in loans for pair in (loan.application(), loan.score(targets={"mob6": 0.5}))]
    )
    publish(kafka_settings, [loan.outcome("drawn") for loan in loans])
    publish(kafka_settings, [loan.outcome("overdue", days=90) for loan in loans[:10]])
    produce(kafka_settings, "outcomes", {"mark": "done", "replay": 1, "until": ALL_MATURE_MS}, headers=[MARK_HEADER])
    with following(kafka_settings, tmp_path) as url:
        once(url, lambda found: [one["observed_rate"] for one in found["accuracy"]] == [0.25])
    *_, last = produce(kafka_settings, "outcomes", *(loan.outcome("overdue", days=90)[1] for loan in loans[10:20]))
    with open_admin(kafka_settings) as admin:
        admin.delete_records({TopicPartition(kafka_settings.topic("outcomes"), 0): last})
    with following(kafka_settings, tmp_path) as url:
        once(url, lambda found: not found["accuracy"])
        assert "lendstream_monitor_lost_messages_total 9.0" in get(url, "/metrics").text


@pytest.mark.parametrize("is_new", [False, True])
def test_nothing_is_kept_that_a_lost_request_may_have_erased(kafka_settings, tmp_path, is_new):
    publish(kafka_settings, Loan(0).story())
    if not is_new:
        with following(kafka_settings, tmp_path) as url:
            once(url, lambda found: found["store_rows"] == 8)
    (offset,) = produce(kafka_settings, *Loan(0).erasure(days=1))
    produce(kafka_settings, *Loan(9).erasure(days=1))
    with open_admin(kafka_settings) as admin:
        admin.delete_records({TopicPartition(kafka_settings.topic("applicants"), 0): offset + 1})
    publish(kafka_settings, [Loan(1, now_ms()).application()])
    with following(kafka_settings, tmp_path) as url:
        once(url, lambda found: found["store_rows"] == 1)
    assert not any(b"person-0" in path.read_bytes() for path in tmp_path.glob("monitor.sqlite*"))


def test_the_deployments_missing_codes_apply_to_drift(kafka_settings, tmp_path):
    config = ServingConfig.model_validate({"fields": {"income": {"missing": [-999]}}})
    bundle = plain_bundle(fields={"income": range(100)})
    produce(kafka_settings, "control", encode_deployment(Deployment.first(bundle, config)))
    publish(kafka_settings, [Loan(0).application(income=-999), Loan(1).application(income=50)])
    with live_page(kafka_settings, bundle, tmp_path, Listener(port=0)) as url:
        (income,) = once(url, lambda found: found["store_rows"] == 2)["drift"]
    assert dict(zip(income["bins"], income["live_shares"], strict=True))["missing"] == 0.5


def test_a_log_that_lost_its_end_is_read_again(kafka_settings, tmp_path):
    with Monitor(plain_bundle(), tmp_path) as monitor:
        monitor.add([], {("applications", 0): 1000})
    publish(kafka_settings, [Loan(0).application()])
    with following(kafka_settings, tmp_path) as url:
        assert once(url, lambda found: found["store_rows"])["store_rows"] == 1


def test_a_folder_filled_from_other_topics_is_refused(kafka_settings, tmp_path):
    with following(kafka_settings, tmp_path) as url:
        assert get(url, "/healthz").status_code == 200
    other = kafka_settings.model_copy(update={"prefix": f"{kafka_settings.prefix}-other"})
    ensure_topics(other, partitions=1)
    with pytest.raises(UserError, match="filled from other topics"), following(other, tmp_path):
        pass
