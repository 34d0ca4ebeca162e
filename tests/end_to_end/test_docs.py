"""The manual's commands and examples are run."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest

from lendstream.config import Config
from lendstream.events.decoding import event_decoder
from lendstream.events.topics import INPUT_TOPICS
from lendstream.simulator.broker import free_port

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.kafka
@pytest.mark.timeout(420)
def test_the_tutorial(tmp_path):
    folder = shutil.copytree(ROOT / "examples/tutorial", tmp_path / "tutorial")
    script = (
        "".join(blocks("docs/tutorial.md", "sh")).replace("9092", str(free_port())).replace("8080", str(free_port()))
    )
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with (log := tmp_path / "log").open("wb") as file:
        shell = subprocess.Popen(
            ["bash", "-ec", script], cwd=folder, env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        assert shell.wait(400) == 0, log.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    assert re.search(r'"application_id": ?"a7".*"decision": ?"(approve|refer|decline)"', log.read_text())
    assert "Reproduced from these inputs" in log.read_text() and "Traceback" not in log.read_text()


def test_the_example_events_are_valid():
    lines = blocks("docs/events.md", "json")[0].splitlines()
    assert [event_decoder(topic)(line.encode()).event_id for topic, line in zip(INPUT_TOPICS, lines, strict=True)] == [
        "e1",
        "e2",
        "e3",
        "e4",
    ]


def test_the_settings_shown_as_defaults_are_the_defaults():
    rules, gate, decisions = (
        Config.model_validate(tomllib.loads(text)) for text in blocks("docs/interventions.md", "toml")
    )
    (engine,) = (Config.model_validate(tomllib.loads(text)) for text in blocks("docs/events.md", "toml"))
    assert rules == gate == engine == Config()
    assert decisions.policy.knockouts and decisions.policy.cutoffs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_exist(page):
    from lendstream.cli import build_app

    text = page.read_text()
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert set(re.findall(r"(?:^|`)lendstream ([a-z]+)", text, re.MULTILINE)) <= set(build_app())
