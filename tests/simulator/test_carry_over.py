"""A new prefix, warmed from what the recorder kept of another."""

import json

import pytest

from lendstream.history.reader import History
from lendstream.services.recorder.recorder import Recorder
from lendstream.simulator.kafka_replay import publish_history
from lendstream.streams.deployments import latest_deployment, set_paused
from lendstream.times import DAY_MS, HOUR_MS, MINUTE_MS, format_time, now_ms
from tests.faults.launcher import Forked
from tests.support.kafka import eventually, fresh_prefix, produce, records_of
from tests.support.messages import event, intervention
from tests.support.workers import deploy, wait_until_processed, write_feature_bundle

pytestmark = pytest.mark.kafka

POLICY = """
[policy]
quiet_hours = ["00:00", "00:00"]
holdout = 0
max_per_week = 2
rules.stalled = { trigger = "stalled", silence = "1s" }
"""
# By person, how long ago each of their interventions was and its status, and then what becomes of their next one.
CASES = {
    "today": ([(HOUR_MS, "send")], "daily cap"),
    "held-out": ([(HOUR_MS, "holdout")], "daily cap"),
    "this-week": ([(2 * DAY_MS, "send")] * 2, "weekly cap"),
    "once": ([(2 * DAY_MS, "send"), (8 * DAY_MS, "send"), (HOUR_MS, "suppressed")], "send"),
    "refused": ([], "no consent"),
}


def test_refusals_the_pause_and_the_caps_are_kept(broker, start_worker, tmp_path):
    bundle, config, began_ms = write_feature_bundle(tmp_path / "bundle", {}), tmp_path / "policy.toml", now_ms()
    config.write_text(POLICY)
    with fresh_prefix(broker, partitions=1) as old:
        deploy(old, bundle)
        set_paused(old, True)
        consents = [event("yes", person, consent={"email": True}, time=began_ms - MINUTE_MS) for person in CASES]
        produce(old, "applicants", *consents, event("no", "refused", consent={"email": False}, time=began_ms - DAY_MS))
        past = [
            intervention(f"{person}-{number}", applicant_id=person, status=status, time=format_time(began_ms - age_ms))
            for person, (contacts, _) in CASES.items()
            for number, (age_ms, status) in enumerate(contacts)
        ]
        produce(old, "interventions", *past)
        with Recorder(old, tmp_path / "recorded") as recorder:
            recorder.record_round()
    history = History.open(tmp_path / "recorded")

    with fresh_prefix(broker, partitions=1) as new:
        publish_history(history, new, warm=True)
        worker = start_worker(new, bundle, "--config", config, launch=Forked).wait_until_ready()
        assert latest_deployment(new).paused
        set_paused(new, False)
        # Warming again neither pauses again nor counts a contact twice.
        publish_history(history, new, warm=True)
        assert not latest_deployment(new).paused
        wait_until_processed(new, worker)
        produce(new, "activity", *(event("click", person, action="login", application_id="a") for person in CASES))
        eventually(lambda: len(records_of(new, "interventions")) == len(CASES))
        nudges = [json.loads(record.value) for record in records_of(new, "interventions")]
        worker.kill()
    found = {each["applicant_id"]: "send" if each["status"] == "send" else each["reason"] for each in nudges}
    assert found == {person: expected for person, (_, expected) in CASES.items()}
