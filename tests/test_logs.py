import json
import os
import re
import subprocess
import sys

import pytest

PERSON = "jana@example.com"
SCRIPT = """
import asyncio, logging, sys
from lendstream.logs import set_up_logging

set_up_logging("debug", sys.argv[1])
person, ours, library = sys.argv[2], logging.getLogger("lendstream.test"), logging.getLogger("aiokafka")
ours.debug("detail")
library.debug("Sending %s", person)
for attempt in range(50):
    library.warning("Broker is away, attempt %d", attempt)
library.error("Crashed reason=%r", KeyError(person))

async def look_up():
    return {}[person]

async def forget_a_task():
    asyncio.create_task(look_up())
    await asyncio.sleep(0)

asyncio.run(forget_a_task())
try:
    int(person)
except ValueError as error:
    error.add_note("while processing activity:0:7")
    raise ExceptionGroup("tasks", [error])
"""


def log_of(form):
    return subprocess.run([sys.executable, "-c", SCRIPT, form, PERSON], capture_output=True, text=True).stderr


def test_text_has_times_levels_and_tracebacks_but_no_personal_data():
    log = log_of("text")
    assert re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z DEBUG lendstream.test: detail\n", log)
    assert log.count("WARNING aiokafka: Broker is away") == 1
    assert "in <module>\nValueError: (text left out" in log
    assert "while processing activity:0:7" in log
    assert PERSON not in log


def test_every_line_of_the_json_form_is_an_object():
    log = log_of("json")
    entries = [json.loads(line) for line in log.splitlines()]
    assert [entry["level"] for entry in entries] == ["DEBUG", "WARNING", "ERROR", "ERROR", "CRITICAL"]
    assert entries[2]["message"] == "Crashed reason=KeyError"
    assert "in look_up" in entries[3]["traceback"]
    assert PERSON not in log


@pytest.mark.parametrize("command", ["broker", "dispatch", "gateway", "monitor", "record", "worker"])
def test_every_long_running_command_has_the_options(command, lendstream):
    assert {"--log-level", "--log-format"} <= set(lendstream(command, "--help").split())


def test_the_environment_chooses_the_form_even_of_the_last_error():
    command = [sys.executable, "-m", "lendstream", "dispatch", "--url", "nowhere"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"LENDSTREAM_LOG_FORMAT": "json"})
    assert done.returncode == 1
    assert "not a web address" in json.loads(done.stderr)["message"]
