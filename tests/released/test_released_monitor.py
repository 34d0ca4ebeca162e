import sqlite3
from contextlib import closing

import httpx
import pytest

from tests.released.stored import INPUTS, OUTPUTS, Snapshot, assert_as_released, expected
from tests.support.services import running


@pytest.mark.kafka
def test_the_monitor_shows_the_same_figures(released, kafka_settings):
    answers = expected(released, "monitor")
    del answers["assessment"]["store_bytes"]
    for accuracy in answers["assessment"]["accuracy"]:
        # These come from the same rows, but by other methods than in afcddbc.
        del accuracy["auc_margin"], accuracy["calibration"], accuracy["calibration_error"]
    Snapshot(released, "stopped").publish(kafka_settings, (*INPUTS, *OUTPUTS, "bundles"))
    with closing(sqlite3.connect(released / "monitor" / "monitor.sqlite")) as database, database:
        # The monitor refuses a store that names other topics than the test's.
        database.execute("UPDATE facts SET value = '' WHERE name = 'origin'")
    arguments = "--bundle", released / "bundles" / "serving", "--data-dir", released / "monitor"
    with (
        running("monitor", kafka_settings, *arguments) as monitor,
        httpx.Client(base_url=monitor.url, trust_env=False, timeout=60) as page,
    ):
        assessment = page.get("/api/overview").json()["assessment"]
        people = {who: page.get("/api/applicant", params={"id": who}).json() for who in answers["people"]}
    assert_as_released(assessment, answers["assessment"])
    assert_as_released(people, answers["people"])
