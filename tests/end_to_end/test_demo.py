import os
import re
import signal
import subprocess
import sys
import urllib.request

import psutil
import pytest

from tests.support.workers import wait_until


def test_the_demo_shows_scores_reasons_and_interventions(lendstream, tmp_path):
    shown = lendstream("demo", "--applicants", 500, "--out", tmp_path)
    for pattern in r"decline\. Approval \d", r"    1\. \w+", r"The riskiest journey", r"stalled +send +silent for 30m":
        assert re.search(pattern, shown), shown
    with pytest.raises(SystemExit, match="is not empty"):
        lendstream("demo", "--out", tmp_path)


@pytest.mark.kafka
def test_the_kafka_demo_streams_and_stops_everything_on_ctrl_c(tmp_path):
    command = [sys.executable, "-m", "lendstream", "demo", "--kafka", "--applicants", "300", "--seconds", "100"]
    with (log := tmp_path / "log").open("wb") as file:
        demo = subprocess.Popen(
            [*command, "--out", tmp_path / "demo"], stdout=file, stderr=file, start_new_session=True
        )
    try:
        wait_until(lambda: "Approval" in log.read_text() or demo.poll() is not None, log.read_text, 240)
        with urllib.request.urlopen(re.search(r"The page is at (\S+)\.", log.read_text())[1]) as page:
            assert b"Lendstream" in page.read()
        children = psutil.Process(demo.pid).children(recursive=True)
        assert "java" in [child.name() for child in children]
        os.killpg(demo.pid, signal.SIGINT)
        assert demo.wait(90) == 0
    finally:
        demo.kill()
    assert "Traceback" not in log.read_text() and "have stopped" in log.read_text(), log.read_text()
    wait_until(lambda: all(not child.is_running() or child.status() == "zombie" for child in children), "the children")
