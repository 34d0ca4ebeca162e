"""Random events and feature sets on a coarse grid of times, so that ties and window edges are common."""

import json
from typing import get_args

from hypothesis import strategies as st

from lendstream.config import Config
from lendstream.config.features import FIELDLESS_AGGREGATES, Aggregate
from lendstream.events.decoding import event_decoder
from lendstream.events.values import lookup
from lendstream.features.derived import Application, DerivedFeatures
from lendstream.features.fields import entity_key
from lendstream.features.offline.feature_table import feature_table
from lendstream.features.online.window_store import Appended, OwnEvents, Sizes, WindowState, WindowStore
from lendstream.history.reader import History
from lendstream.store import MemoryStore
from tests.support.oracle import FORMULAS

START_MS = 1_700_000_000_000
TOPICS = ("activity", "applications", "outcomes")
AGGREGATES = get_args(Aggregate)
TINY = Sizes(head_bytes=60, block_bytes=200, block_entries=3, fan_out=2, most_distinct=3)
NUMBERS = [0, -0.0, 1, 1.0, -3, 200, -200, 70_000, -70_000, 2**40, -(2**53), 0.1, 0.2, -2.5, 1e9 + 0.1, 1e9 + 0.2]
NUMBERS += ["200", " 0.1 ", "-0", "N/A"]
MIXED = [1, 1.0, 0, True, False, "1", "", " ", "true", "TRUE ", "Y", "007", "é", "É", "x" * 40, "action", "null", None]
DEVICES = ["d1", "d1", "d1", " D1", "d2", 7, 7.0, "7", True, "unknown", "0", None]


@st.composite
def _attributes(draw):
    values = {"amount": NUMBERS, "^.*$": MIXED, "device": DEVICES, "action": ["hidden on activity"]}
    sent = draw(
        st.none() | st.fixed_dictionaries({}, optional={name: st.sampled_from(values[name]) for name in values})
    )
    respell = draw(st.sampled_from([str, str, str.upper, " {} ".format]))
    return sent and {respell(name): value for name, value in sent.items()}


_event = st.tuples(
    st.sampled_from(["activity", "activity", *TOPICS]),
    st.sampled_from(["u1", "u1", "u2"]),
    st.builds(lambda second, off: START_MS + 1000 * second + off, st.integers(0, 8), st.sampled_from([0, 0, 0, 1, -1])),
    st.sampled_from(["", "1", "9", "é", "Z", "\U0001f600", "\uffff"]),
    _attributes(),
    st.booleans(),
    st.sampled_from([None, "a", "A"]),
)


@st.composite
def event_lists(draw, revisions=True):
    """(topic, event) pairs in a random order of arrival. Outcomes may precede their own applications."""
    pairs = []
    for number, (topic, person, time_ms, prefix, attributes, other, reused) in enumerate(
        draw(st.lists(_event, min_size=8, max_size=40))
    ):
        event = {"event_id": f"{prefix}-{number}", "applicant_id": person, "time": time_ms, "attributes": attributes}
        if topic == "activity":
            event["action"] = "login" if other else "Purchase" if reused == "A" else "purchase"
        else:
            event["application_id"] = reused or f"a{number}"
        if topic == "applications" and reused:
            event["attributes"] = (attributes or {}) | {"changed": number}
            if not revisions:
                event["application_id"] = f"a{number}"
        if topic == "outcomes":
            event |= {"outcome": "overdue", "period": number + 1} if other else {"outcome": "approved"}
        pairs.append((topic, event))
    return pairs


_FILTERS = [
    {},
    {},
    {"action": "purchase"},
    {"action": ["login", "purchase", "login"], "device": ["d1", 7]},
    {"outcome": "overdue"},
    {"^.*$": True},
    {"^.*$": [1, "", "x" * 40]},
    {"amount": 0},
    {"Amount": "200"},
    {"^.*$": "null"},
    {"^.*$": ["y", "É"]},
    {"application_id": "a"},
    {"amount": {"above": 0}},
    {"amount": {"at_least": -3, "below": 200}, "action": "purchase"},
    {"Amount": {"at_most": 0.1}, "amount": [0, 1]},
    {"^.*$": {"above": 0, "at_most": 7}},
    {"period": {"at_least": 9}},
]


def slots_of(aggregate, field):
    """The keys that this aggregate needs, beside its window."""
    slots = {"aggregate": aggregate} | ({} if aggregate in FIELDLESS_AGGREGATES else {"field": field})
    return slots | ({"half_life": "3s"} if aggregate == "decayed_sum" else {})


@st.composite
def feature_sets(draw):
    """Every aggregate, each with random slots, and ratios and expressions of them."""
    features = {}
    fields = ["amount", "amount", "^.*$", "^.*$", "action", "applicant_id", "outcome", "period", "absent"]
    for aggregate in AGGREGATES:
        features[aggregate] = {
            **slots_of(aggregate, draw(st.sampled_from([*fields, "AMOUNT", "application_id"]))),
            "window": draw(st.sampled_from(["1d", "1s", "2s", "5s"])),
            "on": draw(st.sampled_from(["activity", "activity", *TOPICS])),
            "by": draw(st.sampled_from(["applicant_id", "applicant_id", "device"])),
            "where": draw(st.sampled_from(_FILTERS)),
        }
    features["nested"] = {"ratio": ["plain", "count"]}
    features["plain"] = {"ratio": [draw(st.sampled_from(AGGREGATES)) for _ in range(2)]}
    for name, (sql, kinds) in FORMULAS.items():
        features[name] = {"expression": sql, "kinds": kinds}
    features["of_formula"] = {"ratio": ["gap", "hour"]}
    return parse(features)


def parse(features):
    return Config.model_validate({"features": features}).features


def by_topic(pairs):
    return {topic: [event for on, event in pairs if on == topic] for topic in TOPICS}


def applications_of(pairs):
    return sorted(by_topic(pairs)["applications"], key=lambda event: (event["time"], event["event_id"]))


def as_history(folder, pairs):
    folder.mkdir(exist_ok=True)
    for topic, events in by_topic(pairs).items():
        (folder / f"{topic}.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    return History.open(folder)


class Recorder:
    """Keeps the windows of applicants and devices, as the engine does."""

    def __init__(self, features, sizes=TINY):
        self.features, self.store, self.states = features, MemoryStore(), {}
        self.windows = {by: WindowStore(features, by, sizes) for by in ("applicant_id", "device")}
        self.earliest_ms, self.derived = {}, DerivedFeatures(features)

    def places(self, event):
        """(window store, state, key) for each entity of the event."""
        for by, windows in self.windows.items():
            if key := _key(event, by):
                yield windows, self.states.setdefault((by, key), WindowState()), key

    def append(self, topic, event, earlier_versions=()):
        decoded = event_decoder(topic)(json.dumps(event).encode())
        if topic != "activity":
            known_ms = self.earliest_ms.get(application_key(event), event["time"])
            self.earliest_ms[application_key(event)] = min(known_ms, event["time"])
        counted = {_key(version, by) for version in earlier_versions for by in self.windows}
        for windows, state, key in self.places(event):
            if windows.wants(topic):
                write = windows.revision_writer if key in counted else windows.writers[topic]
                assert windows.append(state, key, self.store, decoded.event_id, write(decoded)) is Appended.NEW

    def read(self, application):
        values, own = {}, None
        if (since_ms := self.earliest_ms.get(application_key(application))) is not None:
            own = OwnEvents(*application_key(application), since_ms)
        for windows, state, key in self.places(application):
            values |= windows.read([windows.view(state, key, self.store, application["time"], own)])[0]
        return self.derived.on_rows([Application(application.get("attributes") or {}, application["time"], values)])[0]


def _key(event, by):
    value = event[by].encode() if by == "applicant_id" else entity_key(lookup(event.get("attributes") or {}, by))
    return value and by.encode() + value


def application_key(event):
    return event["applicant_id"], event.get("application_id")


def table_rows(folder, pairs, features):
    """The features of each of `applications_of(pairs)`, as plain values."""
    history = as_history(folder, pairs)
    table = feature_table(history, features, check=False)
    scanned = history.scan("applications").collect()
    assert table["application_id", "applicant_id"].equals(scanned["application_id", "applicant_id"])
    rows = dict(zip(scanned["event_id"], table.select(list(features)).to_dicts(), strict=True))
    return [
        {
            name: next(part for part in value.values() if part is not None) if isinstance(value, dict) else value
            for name, value in rows[application["event_id"]].items()
        }
        for application in applications_of(pairs)
    ]


def recorded(features, pairs, sizes=TINY):
    recorder, versions = (
        Recorder(features, sizes),
        sorted(by_topic(pairs)["applications"], key=lambda each: each["time"]),
    )
    for topic, event in pairs:
        earlier = versions[: versions.index(event)] if topic == "applications" else []
        recorder.append(topic, event, [each for each in earlier if application_key(each) == application_key(event)])
    return recorder
