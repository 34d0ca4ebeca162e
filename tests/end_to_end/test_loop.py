"""A lender's whole loop, on real Kafka."""

import json

import polars as pl
import pytest

from lendstream.history.reader import History
from lendstream.history.slices import slices
from lendstream.history.writer import write_history
from lendstream.models.manifest import verify
from lendstream.streams.publishing import open_publisher
from lendstream.streams.topics import ensure_ingest_topics
from lendstream.times import DAY_MS, now_ms
from tests.support.kafka import kafka_arguments
from tests.support.services import running
from tests.support.workers import committed, wait_until_processed

pytestmark = pytest.mark.kafka
CUTOFFS = "[policy.cutoffs]\napprove_below = 0.1\ndecline_from = 0.2\n"


@pytest.fixture
def periods(tmp_path):
    """Ten months to learn from, six to stream, and three short ones around the changes of model."""
    from lendstream.simulator.lender import simulate

    end_ms = now_ms() - 30 * DAY_MS
    simulate(900, 3, tmp_path / "whole", days=540, end_ms=end_ms)
    edges = [0, *(end_ms - days * DAY_MS for days in (240, 60, 30, 15, 0))]
    for index in range(5):
        within = pl.col("time").dt.epoch("ms").is_between(edges[index], edges[index + 1], closed="left")
        tables = {path.stem: pl.scan_parquet(path).filter(within) for path in (tmp_path / "whole").glob("*.parquet")}
        write_history(tmp_path / f"period{index}", tables, edges[index + 1] - 1)
    return [tmp_path / f"period{index}" for index in range(5)]


def test_warm_stream_record_retrain_shadow_promote_roll_back_explain_erase(
    periods, lendstream, kafka_settings, start_worker, tmp_path
):
    kafka, recorded, config = kafka_arguments(kafka_settings), tmp_path / "recorded", tmp_path / "policy.toml"
    first, second, monitor_dir = tmp_path / "first", tmp_path / "second", tmp_path / "monitor"
    config.write_text(CUTOFFS)
    lendstream("train", periods[0], "--out", first)
    worker = start_worker(kafka_settings, first, "--config", config)

    def stream(period, *options):
        """The bundles that scored the period."""
        before = {record.value for record in committed(kafka_settings, "credit-scores")}
        lendstream("replay", period, *kafka, *options)
        wait_until_processed(kafka_settings, worker)
        after = {record.value for record in committed(kafka_settings, "credit-scores")}
        return {json.loads(score)["bundle"] for score in after - before}

    assert stream(periods[0], "--warm") == set()
    assert stream(periods[1]) == {verify(first)}
    lendstream("record", "--out", recorded, "--no-follow", *kafka)
    lendstream("train", periods[0], recorded, "--out", second, "--seed", 1)

    lendstream("shadow", second, *kafka)
    assert stream(periods[2]) == {verify(first)}
    lendstream("promote", second, *kafka)
    assert stream(periods[3]) == {verify(second)}
    assert worker.stop() == 0
    worker = start_worker(kafka_settings, first, "--config", config, name="empty-disk")
    worker.wait_for(lambda: worker.metric("lendstream_bundle_info", bundle=verify(second)), "the promoted bundle")
    lendstream("rollback", *kafka)
    assert stream(periods[4]) == {verify(first)}
    lendstream("record", "--out", recorded, "--no-follow", *kafka)

    (comparison,) = map(json.loads, lendstream("compare", "--history", recorded, "--json").splitlines())
    assert (comparison["serving"], comparison["challenger"]) == (verify(first), verify(second))
    assert comparison["applications"] == len(History.open(periods[2]).scan("applications").collect())
    lift = json.loads(lendstream("lift", recorded, "--include-replayed", "--json"))
    assert lift["goals"]["completion"]["assigned"]["contact_people"] > 0
    backtest = json.loads(lendstream("backtest", recorded, "--bundle", first, "--config", config, "--json"))
    assert backtest["decisions"]["auc"].keys() == {"baseline", "candidate"} and backtest["decisions"]["swaps"]
    audit = "--history", recorded, "--bundle", first
    assert lendstream("verify", *audit) == ""
    decisions = list(map(json.loads, lendstream("verify", *audit, "--decisions-of", second).splitlines()))
    assert len(decisions) == len(History.open(periods[3]).scan("applications").collect())
    application_id, person = decisions[-1]["application_id"], decisions[-1]["applicant_id"]
    assert "Reproduced from these inputs" in lendstream("explain", application_id, *audit, "--config", config)

    places = "--history", recorded, "--monitor-dir", monitor_dir, *kafka
    with (
        running("record", kafka_settings, "--out", recorded, "--every", "0.2"),
        running("monitor", kafka_settings, "--bundle", first, "--data-dir", monitor_dir) as monitor,
    ):
        assert monitor.url
        worker.wait_for(lambda: json.loads(lendstream("export", person, *places))["places"]["monitor"], "the monitor")
        state = json.loads(lendstream("export", person, *places))["places"]["workers' state"]
        assert {"events", "journeys", "contact", "shared tapes"} <= state.keys()
        ensure_ingest_topics(kafka_settings)
        receipt = json.loads(lendstream("erase", person, *places))
        assert all(receipt["erased"].values()) and len(receipt["erased"]) == 3
        assert {"applications", "credit-scores"} <= {held["topic"] for held in receipt["kept_by_retention_hold"]}
        for topic in ("activity", "ingest-inbox", "ingest-changelog"):
            assert receipt["kafka_copies_expire"][kafka_settings.topic(topic)]
        # The request is live traffic, which bars `replay`, so the history comes again as a careless producer sends it.
        with open_publisher(kafka_settings) as publisher:
            for piece in slices(History.open(periods[3])):
                for topic, rows in piece.messages.items():
                    publisher.send(topic, rows.filter(applicant_id=person).select("applicant_id", "message").rows())
        wait_until_processed(kafka_settings, worker)
        assert worker.metric("lendstream_irregular_events_total", kind="erased") > 0
    lendstream("record", "--out", recorded, "--no-follow", *kafka)

    left = json.loads(lendstream("export", person, *places))["places"]
    assert (list(left["workers' state"]), left["monitor"]) == (["erasure marker"], {})
    assert set(left[f"history {recorded}"]) <= {"applicants", "applications", "outcomes", "credit-scores"}
    changelog = {record.key: record.value for record in committed(kafka_settings, "changelog")}
    quoted = bytes([0xA0 + len(person)]) + person.encode()
    assert not [key for key, value in changelog.items() if value and (key.endswith(person.encode()) or quoted in value)]
    assert "Reproduced" in lendstream("explain", application_id, *audit)
