import json

import pytest

from lendstream.models.manifest import verify
from lendstream.simulator.kafka_replay import publish_history
from lendstream.times import MINUTE_MS, now_ms
from tests.support import messages
from tests.support.histories import whole_since_yesterday
from tests.support.kafka import kafka_arguments, produce
from tests.support.workers import wait_until_processed, write_feature_bundle

LOGINS = {"logins": {"aggregate": "count", "window": "1h"}}


@pytest.fixture(scope="module")
def replayed(history, bundle, tmp_path_factory):
    from lendstream.config import Config
    from lendstream.history.reader import History
    from lendstream.models.bundle import Bundle
    from lendstream.simulator.local_replay import replay_in_process

    folder = tmp_path_factory.mktemp("replayed") / "outputs"
    replay_in_process(History.open(history), Bundle.load(bundle), Config(), folder)
    return [json.loads(line) for line in (folder / "credit-scores.jsonl").read_text().splitlines()]


@pytest.fixture
def audit(lendstream, history, bundle, tmp_path):
    def run(scores, *arguments, bundles=("--bundle", bundle)):
        for topic, lines in scores.items():
            (tmp_path / f"{topic}.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return lendstream(*arguments, "--history", history, "--history", tmp_path, *bundles)

    return run


def test_every_scored_feature_equals_its_offline_rebuild(audit, replayed):
    assert len(replayed) > 500
    assert audit({"credit-scores": replayed}, "verify") == ""


def test_a_changed_feature_is_found(audit, replayed):
    score = replayed[-1] | {"incomplete_features": []}
    with pytest.raises(SystemExit, match="differ for no known cause"):
        audit(
            {"credit-scores": [score | {"features": score["features"] | {next(iter(score["features"])): 12345}}]},
            "verify",
        )


def test_a_score_is_reproduced_and_a_changed_one_is_not(audit, replayed):
    score = max(replayed, key=lambda each: each["p_default"])
    text = audit({"credit-scores": [score]}, "explain", score["application_id"])
    assert all(part in text for part in (score["bundle"], score["reasons"][0]["text"], "bureau_score", "Reproduced"))
    with pytest.raises(SystemExit, match="not what its bundle gives"):
        audit(
            {"credit-scores": [score | {"p_default": score["p_default"] - 0.001}]}, "explain", score["application_id"]
        )
    with pytest.raises(SystemExit, match="Name it with --bundle"):
        audit({}, "explain", score["application_id"], bundles=())
    with pytest.raises(SystemExit, match="found no credit score"):
        audit({}, "explain", "' or 1=1")


def test_decisions_are_listed_by_bundle_and_time(audit, replayed, bundle):
    span = "--since", "2025-03-01", "--until", "2025-04-01"
    listed = audit({"credit-scores": replayed}, "verify", "--decisions-of", verify(bundle), *span).splitlines()
    in_march = [score["application_id"] for score in replayed if score["time"].startswith("2025-03")]
    assert in_march and [json.loads(line)["application_id"] for line in listed] == in_march


def test_a_revised_application_is_compared_and_listed_once(audit, replayed, bundle):
    both = [*replayed, *(score | {"id": f"{score['id']}-2", "revision": 2, "decision": "refer"} for score in replayed)]
    outputs = {"credit-scores": both, "shadow-scores": [score | {"bundle": "new"} for score in both]}
    assert json.loads(audit(outputs, "compare", "--json", bundles=()))["applications"] == len(replayed)
    listed = map(json.loads, audit(outputs, "verify", "--decisions-of", verify(bundle)).splitlines())
    assert [(row["revision"], row["decision"], row["standing"]) for row in listed] == [(2, "refer", True)] * len(
        replayed
    )


def test_a_bundle_is_compared_with_the_lenders_own_score(audit, replayed, tmp_path):
    (config := tmp_path / "benchmark.toml").write_text('[credit]\nbenchmark = "Bureau_Score"')
    found = json.loads(audit({"credit-scores": replayed}, "compare", "--json", "--config", config, bundles=()))
    assert (found["serving"], found["challenger"]) == ("Bureau_Score", replayed[0]["bundle"])
    assert [each["target"] for each in found["targets"]] == ["mob1", "mob3", "mob6"]
    assert found["targets"][0]["labelled"] > 0


def test_a_worse_challenger_is_called_worse(audit, replayed):
    reversed_scores = [
        score | {"bundle": "new", "targets": {"credit": 1 - score["targets"]["credit"]}} for score in replayed
    ]
    text = audit({"credit-scores": replayed, "shadow-scores": reversed_scores}, "compare", bundles=())
    lines = {line.split()[0]: line for line in text.splitlines()}
    assert lines["credit"].endswith("worse") and "not enough" in lines["mob6"]


@pytest.mark.kafka
def test_a_late_event_is_named_as_the_cause(lendstream, kafka_settings, start_worker, tmp_path):
    kafka, bundle = kafka_arguments(kafka_settings), write_feature_bundle(tmp_path / "bundle", LOGINS)
    worker = start_worker(kafka_settings, bundle).wait_until_ready()
    publish_history(whole_since_yesterday(tmp_path / "warm-up"), kafka_settings, warm=True)
    start_ms = now_ms()
    produce(kafka_settings, "applications", messages.event("e2", application_id="a1"), key=b"u1")
    wait_until_processed(kafka_settings, worker)
    produce(kafka_settings, "activity", messages.event("late", action="login", time=start_ms - MINUTE_MS))
    lendstream("record", "--out", tmp_path / "recorded", "--no-follow", *kafka)
    difference = json.loads(lendstream("verify", "--history", tmp_path / "recorded", "--bundle", bundle))
    assert (difference["scored"], difference["rebuilt"]) == (0, 1)
    assert "arrived after the application" in difference["cause"]
