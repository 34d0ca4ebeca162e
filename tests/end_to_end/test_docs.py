"""The manual's commands and examples are run."""

import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest

from lendstream.cli import TASKS
from lendstream.config import Config
from lendstream.events.decoding import event_decoder
from lendstream.events.topics import INPUT_TOPICS
from lendstream.history.mapping.schema import Mapping
from lendstream.simulator.broker import free_port

ROOT = Path(__file__).parents[2]
PAGES = [page for pattern in ("*.md", "[a-z]*/README.md", "docs/*.md") for page in sorted(ROOT.glob(pattern))]


def name_of(page):
    return str(page.relative_to(ROOT))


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
    output = log.read_text()
    assert "Traceback" not in output
    assert set(re.findall(r'^ *[0-9]+ "decision":"(\w+)"$', output, re.MULTILINE)) == {"approve", "refer", "decline"}
    scores = map(json.loads, re.findall(r'\{"id":.*"application_id":"a[789]".*', output))
    assert [score["decision"] for score in scores] == ["decline", "approve", "refer"]
    assert "Reproduced from these inputs" in output


def test_the_example_events_are_valid():
    lines = blocks("docs/events.md", "json")[0].splitlines()
    assert [event_decoder(topic)(line.encode()).event_id for topic, line in zip(INPUT_TOPICS, lines, strict=True)] == [
        "e1",
        "e2",
        "e3",
        "e4",
    ]


def test_the_settings_shown_as_defaults_are_the_defaults():
    shown = [Config.model_validate(tomllib.loads(text)) for text in blocks("docs/decisions.md", "toml")]
    rules = next(config for config in shown if "rules" in config.policy.model_fields_set)
    gate = next(config for config in shown if "quiet_hours" in config.policy.model_fields_set)
    assert rules == Config()
    assert gate == Config()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_toml_examples_are_valid(page):
    for settings in map(tomllib.loads, blocks(page, "toml")):
        if settings.keys() <= Config.model_fields.keys():
            Config.model_validate(settings)
        else:
            # A part of a mapping reads tables that another example declares.
            sections = [rows for value in settings.values() if isinstance(value, list) for rows in value]
            tables = {rows["table"]: {"file": "any.csv"} for rows in sections} | {"any": {"file": "any.csv"}}
            applications = [{"table": "any", "application_id": "id", "time": "time"}]
            Mapping.model_validate({"tables": tables, "applications": applications} | settings)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_json_examples_are_valid(page):
    for text in blocks(page, "json"):
        for document in re.split(r"\n(?=\{)", text):
            assert isinstance(json.loads(document), dict)


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    prose = re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.+)$", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.+?\]\(docs/(.+?)\)", (ROOT / "README.md").read_text(), re.MULTILINE))
    assert listed == {page.name for page in (ROOT / "docs").glob("*.md")}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_commands_named_exist(page):
    commands = {name for names in TASKS.values() for name in names}
    assert set(re.findall(r"(?:^|`)lendstream ([a-z]+)", page.read_text(), re.MULTILINE)) <= commands


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_source_files_named_exist(page):
    named = re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text())
    assert [path for path in named if not any((root / path).exists() for root in (ROOT, ROOT / "lendstream"))] == []


def test_the_metrics_named_are_in_the_list_of_metrics():
    listed = set(re.findall(r"^\| `(lendstream_\w+)`", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE))
    assert {name for page in PAGES for name in re.findall(r"`(lendstream_\w+)`", page.read_text())} <= listed


def test_the_pages_that_the_source_names_exist():
    sources = [
        file
        for folder in ("benchmarks", "deploy", "examples", "lendstream", "scripts")
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".js", ".html", ".toml", ".yml", ".yaml")
    ]
    named = {page for file in sources for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert {page for page in named if not (ROOT / page).exists()} == set()


def test_the_reference_is_current_and_describes_every_key():
    """The script refuses a key that has no description."""
    reference = runpy.run_path(str(ROOT / "scripts/write_reference.py"))["reference"]()
    assert (ROOT / "docs/reference.md").read_text() == reference, "Run: python scripts/write_reference.py"


@pytest.mark.parametrize("schema", [Config, Mapping])
def test_the_reference_has_every_key_of_the_schema(schema):
    described = schema.model_json_schema()
    keys = {key for model in (described, *described["$defs"].values()) for key in model.get("properties", ())}
    entries = re.findall(r"^(?:\||###) `(.+?)`", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    assert keys <= {word for entry in entries for word in re.findall(r"\w+", entry)}
