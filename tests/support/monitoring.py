"""Messages and monitors for the monitor's tests, and the outside programs that they and deploy/'s tests need."""

import json
import os
import shutil
from contextlib import ExitStack
from itertools import groupby

import pytest

from lendstream.events.control import REPLAYED_HEADER
from lendstream.times import DAY_MS, format_time, now_ms
from tests.support import messages
from tests.support.kafka import produce

# Far enough back for a loan to have matured.
START_MS = 1_700_000_000_000
ALL_MATURE_MS = START_MS + 400 * DAY_MS


def program(name):
    """Its path. Without it the test is skipped, or fails in CI."""
    if path := shutil.which(name):
        return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on PATH")


def plain_bundle(version="b", **reference):
    """No models. Each keyword is a part of the reference, as {name: the values in training}."""
    import polars as pl
    from pydantic import TypeAdapter

    from lendstream.config.features import FeatureSet
    from lendstream.models.bundle import Bundle
    from lendstream.models.reference import Distribution, Reference

    parts = {
        part: {name: Distribution.of(pl.Series(values)) for name, values in columns.items()}
        for part, columns in reference.items()
    }
    counts = {name: {"aggregate": "count", "window": "1d"} for name in reference.get("features", ())}
    return Bundle(version, TypeAdapter(FeatureSet).validate_python(counts), reference=Reference(**parts))


class Loan:
    """Makes the (topic, message) pairs of one application. `days` counts from when it was submitted."""

    def __init__(self, number, time_ms=None, applicant_id=None):
        self.ids = {"applicant_id": applicant_id or f"person-{number}", "application_id": f"loan-{number}"}
        self.time_ms = START_MS + number * 1000 if time_ms is None else time_ms

    def _input(self, name, days, **fields):
        event_id = f"{self.ids['application_id']}-{name}"
        return {"event_id": event_id, "time": self.time_ms + days * DAY_MS, **self.ids, **fields}

    def _output(self, make, name, time_ms, fields):
        return make(f"{self.ids['application_id']}-{name}", time=format_time(time_ms), **self.ids) | fields

    def application(self, **attributes):
        return "applications", self._input("application", 0, attributes=attributes)

    def outcome(self, outcome, days=0, **fields):
        return "outcomes", self._input(outcome, days, outcome=outcome, **fields)

    def erasure(self, days):
        return "applicants", self._input("erasure", days, erase=True)

    def score(self, **fields):
        return "credit-scores", self._output(messages.credit_score, "score", self.time_ms, fields)

    def revised(self, revision, minutes, attributes=None, **fields):
        """A later version of the application, and its score."""
        time_ms, name = self.time_ms + minutes * 60_000, f"revision-{revision}"
        version = self._input(name, 0, attributes=attributes or {}) | {"time": time_ms}
        score = self._output(messages.credit_score, name, time_ms, fields | {"revision": revision})
        return [("applications", version), ("credit-scores", score)]

    def steps(self, count=30, **fields):
        return [
            (
                "dropoff-scores",
                self._output(messages.dropoff_score, step, self.time_ms - 100 + step, fields) | {"step": step},
            )
            for step in range(1, count + 1)
        ]

    def actions(self, names):
        """A journey's activity, and the scores of its first 30 actions."""
        pairs = [
            ("activity", self._input(f"step-{step:03}", 0, action=name) | {"time": self.time_ms - 100 + step})
            for step, name in enumerate(names, 1)
        ]
        scored = zip(self.steps(), names, strict=False)
        return pairs + [(topic, score | {"action": name}) for (topic, score), name in scored]

    def intervention(self, **fields):
        return "interventions", self._output(messages.intervention, "nudge", self.time_ms - 50, fields)

    def story(self):
        """A row in every table."""
        return [
            *self.actions(["login"] * 3),
            self.intervention(),
            self.application(),
            self.score(),
            self.outcome("approved"),
        ]


def arrivals(pairs, headers=(REPLAYED_HEADER,)):
    from lendstream.services.monitor.row_batch import Arrival

    return [Arrival(topic, json.dumps(message).encode(), now_ms(), headers) for topic, message in pairs]


def publish(settings, pairs, **options):
    for topic, group in groupby(sorted(pairs, key=lambda pair: pair[0]), key=lambda pair: pair[0]):
        produce(settings, topic, *(message for _, message in group), **options)


def feed(monitor, pairs, watched_until_ms=None):
    """Returns the assessment that follows."""
    monitor.add(arrivals(pairs))
    monitor.note_watched(watched_until_ms or monitor.store.facts.clock_ms)
    return monitor.assess()


@pytest.fixture
def new_monitor(tmp_path_factory):
    """`new_monitor(bundle, *others, **options)`, each in a fresh folder. It can fetch the `others` by version."""
    from lendstream.models.registry import BundleRegistry
    from lendstream.services.monitor.figures import Monitor

    def start(given=None, *others, **options):
        given = given or plain_bundle()
        registry = BundleRegistry([given, *others])
        return stack.enter_context(Monitor(given, tmp_path_factory.mktemp("monitor"), registry=registry, **options))

    with ExitStack() as stack:
        yield start


@pytest.fixture(scope="session")
def newcomers(tmp_path_factory, bundle):
    """A history of other people than the shared bundle was trained on, and its replay's output folder."""
    from lendstream.config import Config
    from lendstream.history.reader import History
    from lendstream.models.bundle import Bundle
    from lendstream.simulator.lender import simulate
    from lendstream.simulator.local_replay import replay_in_process

    folder = tmp_path_factory.mktemp("newcomers")
    simulate(800, 8, folder / "history", steady=True)
    history = History.open(folder / "history")
    replay_in_process(history, Bundle.load(bundle), Config(), folder / "outputs")
    return history, folder / "outputs"
