import json

import polars as pl
import pytest

from lendstream.config.labels import LabelSettings
from lendstream.history.labels import credit_labels
from lendstream.history.reader import History
from tests.released.stored import CONFIG_FILE, INPUTS, OUTPUTS, WINDOW_TOLERANCE, Snapshot, assert_as_released, expected
from tests.support.kafka import kafka_arguments, produce

BOTH_HISTORIES = pytest.mark.parametrize("name", ["imported", "recorded"])
# Their devices are a placeholder, or one id in two spellings, which only afcddbc took at face value.
UNCLEAN = ("nameless", "twin")


def count_rows(folder):
    history = History.open(folder)
    return {topic: len(history.scan(topic).collect()) for topic in INPUTS}


@BOTH_HISTORIES
def test_a_history_opens_whole(released, name):
    answers = expected(released, name)
    assert count_rows(released / name) == answers["rows"]
    assert History.open(released / name).complete_until_ms == answers["complete_until_ms"]


@BOTH_HISTORIES
def test_a_history_gives_the_same_features(released, lendstream, tmp_path, name):
    lendstream("features", released / name, "--config", CONFIG_FILE, "--out", tmp_path / "features.parquet")
    found = {row["application_id"]: row for row in pl.read_parquet(tmp_path / "features.parquet").to_dicts()}
    wanted = {row["application_id"]: row for row in expected(released, name)["features"]}
    assert found.keys() == wanted.keys()
    for application_id, row in wanted.items():
        if not application_id.startswith(UNCLEAN):
            assert_as_released(found[application_id], row, application_id, WINDOW_TOLERANCE)


@BOTH_HISTORIES
def test_a_history_gives_the_same_labels(released, name):
    labels = credit_labels(History.open(released / name), LabelSettings()).table
    assert_as_released(labels.sort("application_id").to_dicts(), expected(released, name)["labels"])


def test_a_recorded_score_is_explained(released, lendstream):
    scores = [score for score in expected(released, "recorded")["scores"] if score["applicant_id"] != "erased"]
    assert len(scores) == 6
    for score in scores:
        options = "--history", released / "recorded", "--config", CONFIG_FILE, "--json"
        explanation = json.loads(lendstream("explain", score["application_id"], *options))
        assert "p_default" in explanation["recomputed"]
        assert explanation["differences"] == {}
        fields = "id", "bundle", "policy", "p_default", "features", "reasons", "decision", "rule"
        assert_as_released(explanation["score"], {field: score[field] for field in fields})


def test_recorded_features_are_verified(released, lendstream):
    assert lendstream("verify", "--history", released / "recorded") == ""


def test_recorded_decisions_are_listed(released, lendstream):
    serving = released / "bundles" / "serving"
    lines = lendstream("verify", "--history", released / "recorded", "--decisions-of", serving).splitlines()
    wanted = expected(released, "recorded")["scores"]
    assert {row["application_id"]: row["decision"] for row in map(json.loads, lines)} == {
        score["application_id"]: score["decision"] for score in wanted
    }


@pytest.mark.kafka
def test_the_recorder_goes_on_from_its_journal(released, kafka_settings, lendstream):
    folder, snapshot = released / "recorded", Snapshot(released, "stopped")
    snapshot.publish(kafka_settings, (*INPUTS, *OUTPUTS, "bundles"))
    journal = folder / ".recorder" / "journal.json"
    stored = json.loads(journal.read_text())
    journal.write_text(json.dumps(stored | {"topic_ids": {}}))
    produce(
        kafka_settings, "activity", {"event_id": "new", "applicant_id": "u", "time": snapshot.now, "action": "login"}
    )

    lendstream("record", "--out", folder, "--no-follow", *kafka_arguments(kafka_settings))

    rows = expected(released, "recorded")["rows"]
    assert count_rows(folder) == rows | {"activity": rows["activity"] + 1}
    # A reader leaves out repeats, so only the new part shows that nothing was recorded twice.
    parts = set(folder.glob("*/*/*.parquet")) - set(folder.glob("*/*/0000000001.parquet"))
    assert [len(pl.read_parquet(part)) for part in parts] == [1]
    assert json.loads(journal.read_text())["hold_ms"] == stored["hold_ms"]
