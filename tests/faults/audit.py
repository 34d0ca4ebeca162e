"""Compares what the workers left with the in-process replay, and each store with its changelog."""

import hashlib
import json
from collections import Counter, defaultdict
from contextlib import closing
from datetime import datetime

from lendstream.config import Config
from lendstream.config.kafka import CHANGELOG
from lendstream.events.topics import CREDIT_SCORES, DEAD_LETTERS, DROPOFF_SCORES, INTERVENTIONS
from lendstream.models.bundle import Bundle
from lendstream.simulator.local_replay import replay_outputs
from lendstream.streams.store import open_database
from lendstream.streams.worker.replicas import LOCAL_KEYS, OFFSET_KEY
from lendstream.times import to_ms
from tests.support.workers import each_committed

TOPICS = (CREDIT_SCORES, DROPOFF_SCORES, INTERVENTIONS, DEAD_LETTERS)


def expected_outputs(history, bundle_path):
    steps = replay_outputs(history, Bundle.load(bundle_path), Config())
    return Counter(
        _comparable(topic, value) for step in steps for (topic, _), pairs in step.outputs.items() for _, value in pairs
    )


def compare_outputs(settings, history, expected, spoiled):
    """How many outputs came, and those that are missing, repeated or not expected. Scores must match byte for byte."""
    expected = expected + Counter(
        {(DEAD_LETTERS, f"{topic} {hashlib.sha256(value).hexdigest()}"): n for (topic, value), n in spoiled.items()}
    )
    found = Counter(
        _comparable(topic, record.value)
        for topic in TOPICS
        for record in each_committed(settings, topic)
        if topic != INTERVENTIONS or not _is_after(history, record.value)
    )
    surplus = found - expected
    return found.total(), {
        "missing": list((expected - found).elements()),
        "repeated": [output for output in surplus.elements() if output in expected],
        "unexpected": [output for output in surplus.elements() if output not in expected],
    }


def compare_stores(settings, folder):
    """How many stores there are, and the keys where one differs from the changelog.

    A store may be behind, so the changelog after its checkpoint is laid over it, as a restore would do.
    """
    latest = defaultdict(dict)
    for record in each_committed(settings, CHANGELOG):
        latest[record.partition][record.key] = record.offset, record.value
    paths, differences = list(folder.glob("*/tables/state-*.db/CURRENT")), []
    for path in paths:
        with closing(open_database(path.parent)) as database:
            stored = dict(database.items())
        checkpoint = int(stored.get(OFFSET_KEY, -1))
        logged = latest[int(path.parent.stem.removeprefix("state-"))]
        for key in (stored.keys() | logged.keys()) - set(LOCAL_KEYS):
            offset, value = logged.get(key, (-1, None))
            if offset <= checkpoint and stored.get(key) != value:
                differences.append((path.parent, key))
    return len(paths), differences


def _comparable(topic, value):
    if topic != DEAD_LETTERS:
        return topic, bytes(value)
    # Its place differs between the hosts.
    letter = json.loads(value)
    return topic, f"{letter['topic']} {letter['sha256']}"


def _is_after(history, value):
    """Workers go on by the wall clock once the replay has closed."""
    return to_ms(datetime.fromisoformat(json.loads(value)["time"])) > history.complete_until_ms
