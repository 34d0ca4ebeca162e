import json

import pytest

from lendstream.streams.connecting import open_admin
from lendstream.times import DAY_MS, now_ms
from tests.support.kafka import kafka_arguments, produce
from tests.support.messages import event
from tests.support.workers import wait_until_processed, write_feature_bundle

LOGINS = {"logins": {"aggregate": "count", "window": "1d"}}


@pytest.fixture
def check(lendstream, capsys, monkeypatch):
    """Returns each check's result and its words. The exit status must agree with them."""
    monkeypatch.delenv("LENDSTREAM_BROKER", raising=False)

    def run(*arguments):
        try:
            output, has_failed = lendstream("check", "--json", *arguments), False
        except SystemExit:
            output, has_failed = capsys.readouterr().out, True
        findings = list(map(json.loads, output.splitlines()))
        assert has_failed == any(finding["result"] == "failed" for finding in findings)
        return {finding["check"]: f"{finding['result']}: {finding['detail']}" for finding in findings}

    return run


def test_a_config_is_checked_against_a_bundle_with_no_kafka(check, lendstream, tmp_path):
    bundle, config = write_feature_bundle(tmp_path / "bundle", LOGINS), tmp_path / "policy.toml"
    config.write_text("[policy.knockouts.busy]\nwhen = 'logins > 3'")
    assert check("--bundle", bundle, "--config", config)["config"].startswith("ok")
    config.write_text("[policy.knockouts.busy]\nwhen = 'login > 3'")
    found = check("--bundle", bundle, "--config", config)["config"]
    assert found.startswith("failed")
    assert "'logins'" in found
    with pytest.raises(SystemExit, match="name something to check"):
        lendstream("check")


@pytest.mark.kafka
def test_missing_topics_fail_and_are_not_created(check, bare_settings):
    found = check(*kafka_arguments(bare_settings))
    assert found["version"].startswith("ok")
    assert "has no topic" in found["topics"]
    with open_admin(bare_settings) as admin:
        assert not [name for name in admin.list_topics() if name.startswith(bare_settings.prefix)]


@pytest.mark.kafka
def test_a_cluster_is_fit_once_it_is_warm(check, kafka_settings, start_worker, tmp_path):
    kafka, bundle = kafka_arguments(kafka_settings), write_feature_bundle(tmp_path / "bundle", LOGINS)
    assert check(*kafka)["warm-up"].startswith("warning")
    (worker := start_worker(kafka_settings, bundle)).wait_until_ready()
    assert check(*kafka)["warm-up"].startswith("failed: 1 of 1 windows are incomplete (logins)")
    long_ago = [event(f"e{number}", action="login", time=now_ms() - 2 * DAY_MS) for number in range(5)]
    produce(kafka_settings, "activity", *long_ago)
    wait_until_processed(kafka_settings, worker)
    assert {result.partition(":")[0] for result in check(*kafka).values()} == {"ok"}
    longer = write_feature_bundle(tmp_path / "longer", {"logins": {"aggregate": "count", "window": "90d"}})
    assert "does not hold" in check("--bundle", longer, *kafka)["deployment"]
