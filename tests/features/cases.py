"""Random events and feature sets on a coarse grid of times, so that ties and window edges are common."""

import json
from typing import get_args

from hypothesis import strategies as st

from lendstream.config import Config
from lendstream.config.features import FIELDLESS_AGGREGATES, Aggregate
from lendstream.events.decoding import event_decoder
from lendstream.features.fields import entity_key
from lendstream.features.offline.feature_table import feature_table
from lendstream.features.online.window_store import Appended, Sizes, WindowState, WindowStore
from lendstream.features.ratios import with_ratios
from lendstream.history.reader import History
from lendstream.store import MemoryStore

START_MS = 1_700_000_000_000
TOPICS = ("activity", "applications", "outcomes")
AGGREGATES = get_args(Aggregate)
TINY = Sizes(head_bytes=60, block_bytes=200, block_entries=3, fan_out=2, most_distinct=3)
NUMBERS = [0, -0.0, 1, 1.0, -3, 200, -200, 70_000, -70_000, 2**40, -(2**53), 0.1, 0.2, -2.5, 1e9 + 0.1, 1e9 + 0.2]
MIXED = [1, 1.0, 0, True, False, "1", "", "true", "é", "x" * 40, "action", None]
DEVICES = ["d1", "d1", "d2", 7, 7.0, "7", True, None]

_attributes = st.none() | st.fixed_dictionaries(
    {},
    optional={
        "amount": st.sampled_from(NUMBERS),
        "^.*$": st.sampled_from(MIXED),
        "device": st.sampled_from(DEVICES),
        "action": st.just("hidden on activity"),
    },
)
_event = st.tuples(
    st.sampled_from(["activity", "activity", *TOPICS]),
    st.sampled_from(["u1", "u1", "u2"]),
    st.builds(lambda second, off: START_MS + 1000 * second + off, st.integers(0, 8), st.sampled_from([0, 0, 0, 1, -1])),
    st.sampled_from(["", "1", "9", "é", "Z", "\U0001f600", "\uffff"]),
    _attributes,
    st.booleans(),
)


@st.composite
def event_lists(draw):
    """(topic, event) pairs in a random order of arrival."""
    pairs = []
    for number, (topic, person, time_ms, prefix, attributes, other) in enumerate(
        draw(st.lists(_event, min_size=8, max_size=40))
    ):
        event = {"event_id": f"{prefix}-{number}", "applicant_id": person, "time": time_ms, "attributes": attributes}
        if topic == "activity":
            event["action"] = "login" if other else "purchase"
        else:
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
]


@st.composite
def feature_sets(draw):
    """Every aggregate, each with random slots, and ratios of them."""
    features = {}
    for aggregate in AGGREGATES:
        features[aggregate] = {
            "aggregate": aggregate,
            "window": draw(st.sampled_from(["1d", "1s", "2s", "5s"])),
            "on": draw(st.sampled_from(["activity", "activity", *TOPICS])),
            "by": draw(st.sampled_from(["applicant_id", "applicant_id", "device"])),
            "where": draw(st.sampled_from(_FILTERS)),
        }
        if aggregate not in FIELDLESS_AGGREGATES:
            fields = ["amount", "amount", "^.*$", "^.*$", "action", "applicant_id", "outcome", "period", "absent"]
            features[aggregate]["field"] = draw(st.sampled_from(fields))
    features["nested"] = {"ratio": ["plain", "count"]}
    features["plain"] = {"ratio": [draw(st.sampled_from(AGGREGATES)) for _ in range(2)]}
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
    """Keeps the tapes of applicants and devices, as the engine does."""

    def __init__(self, features, sizes=TINY):
        self.features, self.store, self.heads = features, MemoryStore(), {}
        self.tapes = {by: WindowStore(features, by, sizes) for by in ("applicant_id", "device")}

    def tapes_of(self, event):
        """(tapes, head, key) for each entity of the event."""
        for by, tapes in self.tapes.items():
            value = event[by] if by == "applicant_id" else (event.get("attributes") or {}).get(by)
            if entity_key(value) is not None:
                key = by.encode() + entity_key(value)
                yield tapes, self.heads.setdefault((by, key), WindowState()), key

    def append(self, topic, event):
        decoded = event_decoder(topic)(json.dumps(event).encode())
        return all(
            tapes.append(head, key, self.store, decoded.event_id, tapes.writers[topic](decoded)) is Appended.NEW
            for tapes, head, key in self.tapes_of(event)
            if tapes.wants(topic)
        )

    def read(self, application):
        values = {}
        for tapes, head, key in self.tapes_of(application):
            values |= tapes.read([tapes.view(head, key, self.store, application["time"])])[0]
        return with_ratios(self.features, values)


def table_rows(folder, pairs, features):
    table = feature_table(as_history(folder, pairs), features, check=False)
    assert table["application_id"].to_list() == [event["application_id"] for event in applications_of(pairs)]
    return [
        {
            name: next(part for part in value.values() if part is not None) if isinstance(value, dict) else value
            for name, value in row.items()
        }
        for row in table.drop("application_id").to_dicts()
    ]


def recorded(features, pairs, sizes=TINY):
    recorder = Recorder(features, sizes)
    assert all(recorder.append(topic, event) for topic, event in pairs)
    return recorder
