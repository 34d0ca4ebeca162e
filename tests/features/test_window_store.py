"""Repeats, and the bounds on what a window store reads and writes."""

import subprocess
import sys

import msgspec
import pytest

from lendstream.events.decoding import Event
from lendstream.features.online.rows import encode
from lendstream.features.online.window_store import Appended, OwnEvents, Sizes, WindowState, WindowStore
from lendstream.store import MemoryStore
from tests.features.cases import START_MS, TINY, parse

FEATURES = parse(
    {
        "count": {"aggregate": "count", "window": "1d"},
        "spend": {"aggregate": "sum", "field": "amount", "window": "1h"},
        "verbs": {"aggregate": "distinct", "field": "action", "window": "1d"},
        "note": {"aggregate": "last", "field": "note", "window": "1d"},
        "shared": {"aggregate": "count", "window": "1d", "by": "device"},
        "applied": {"aggregate": "count", "window": "1d", "on": "applications"},
    }
)


class MeteredStore(MemoryStore):
    reads = read_bytes = written_bytes = 0

    def get(self, key):
        value = super().get(key)
        self.reads += 1
        self.read_bytes += len(value or b"")
        return value

    def put(self, key, value):
        self.written_bytes += len(key) + len(value)
        super().put(key, value)


class OneEntity:
    def __init__(self, sizes=Sizes(), by="applicant_id"):  # noqa: B008
        self.windows, self.head, self.store = WindowStore(FEATURES, by, sizes), WindowState(), MeteredStore()
        self.place = (self.head, b"key", self.store)

    def append(self, number, second=None, person="u", **attributes):
        time_ms = START_MS + 1000 * (number if second is None else second)
        event = Event(time_ms, f"e{number}", person, {"amount": 2} | attributes, action=f"verb{number % 5}")
        return self.windows.append(*self.place, event.event_id, self.windows.writers["activity"](event)) is Appended.NEW

    def send(self, topic, event_id, second=0, attributes=None, *, revision=False, **fields):
        event = Event(START_MS + 1000 * second, event_id, "u", attributes, **fields)
        write = self.windows.revision_writer if revision else self.windows.writers[topic]
        return self.windows.append(*self.place, event_id, write(event))

    def fill(self):
        """Pushes what has been sent into the archive."""
        for number in range(1000, 1500):
            self.append(number)

    def view(self, second, without=None):
        return self.windows.view(*self.place, START_MS + 1000 * second, without)


@pytest.mark.parametrize("sizes", [TINY, Sizes()])
def test_a_repeat_is_refused_in_every_tier_whatever_its_time(sizes):
    entity = OneEntity(sizes)
    assert all(entity.append(number) for number in range(1000))
    before = dict(entity.store), msgspec.msgpack.encode(entity.head)
    assert not any(entity.append(number, second=5000 - number) for number in range(1000))
    assert (entity.store, msgspec.msgpack.encode(entity.head)) == before


@pytest.mark.parametrize("sizes", [TINY, Sizes()])
def test_expiry_forgets_the_ids_of_what_it_deletes_and_no_others(sizes):
    entity = OneEntity(sizes)
    for number in range(100):
        entity.append(number)
    entity.windows.expire(*entity.place, START_MS + 30_000)
    assert [entity.append(number) for number in range(100)] == [True] * 30 + [False] * 70


FIRST_SENT = {
    "activity": {"action": "buy", "attributes": {"amount": 5}},
    "applications": {"application_id": "a", "attributes": {"income": 900}},
    "outcomes": {"application_id": "a", "outcome": "overdue", "period": 2},
    "applicants": {"consent": {"sms": True}},
}


@pytest.mark.parametrize("archived", [False, True])
@pytest.mark.parametrize(
    ("topic", "change", "expected"),
    [
        *((topic, {}, Appended.REPEAT) for topic in FIRST_SENT),
        *((topic, {"second": 1}, Appended.CONFLICT) for topic in FIRST_SENT),
        ("activity", {"action": "BUY", "attributes": {"Amount": "5"}}, Appended.REPEAT),
        ("activity", {"action": "sell"}, Appended.CONFLICT),
        ("activity", {"attributes": {"amount": 6}}, Appended.CONFLICT),
        ("applications", {"attributes": {"INCOME": "900"}}, Appended.REPEAT),
        ("applications", {"revision": True}, Appended.REPEAT),
        ("applications", {"attributes": {"income": 901}, "revision": True}, Appended.CONFLICT),
        ("applications", {"application_id": "A"}, Appended.CONFLICT),
        ("outcomes", {"period": 3}, Appended.CONFLICT),
        ("outcomes", {"outcome": "repaid"}, Appended.CONFLICT),
        ("applicants", {"consent": {"sms": False}}, Appended.CONFLICT),
        ("applicants", {"erase": True}, Appended.CONFLICT),
    ],
)
def test_an_id_is_unique_within_its_topic(topic, change, expected, archived):
    entity = OneEntity()
    assert [entity.send(on, "7", **fields) for on, fields in FIRST_SENT.items()] == [Appended.NEW] * 4
    if archived:
        entity.fill()
    assert entity.send(topic, "7", **FIRST_SENT[topic] | change) is expected


@pytest.mark.parametrize("released", [False, True])
def test_an_archived_id_outlives_its_namesake_on_another_topic(released):
    entity = OneEntity(TINY)
    entity.send("activity", "7", second=50, action="buy")
    entity.fill()
    if released:
        entity.store[b"t\0\3keyi7"] = b"1"
    assert entity.send("applications", "7", application_id="a") is Appended.NEW
    for number in range(2000, 2010):
        entity.append(number)
    entity.windows.expire(*entity.place, START_MS + 1)
    assert entity.send("activity", "7", second=50, action="buy") is Appended.REPEAT
    assert entity.send("activity", "7", second=1200, action="buy") is Appended.CONFLICT
    entity.windows.erase(*entity.place)
    assert not entity.store


def test_a_revision_is_exported_but_not_counted():
    entity = OneEntity()
    entity.windows.keep_also([("applications", "device")])
    entity.send("applications", "1", application_id="a")
    entity.send("applications", "2", 1, {"Device": "d"}, application_id="a", revision=True)
    assert entity.windows.read([entity.view(5)])[0]["applied"] == 1
    assert entity.windows.export(*entity.place)[1]["fields"] == {"application_id": "a", "device": "d"}


@pytest.mark.parametrize("sizes", [TINY, Sizes()])
def test_a_view_leaves_out_one_application(sizes):
    entity = OneEntity(sizes)
    for second, application_id in enumerate("abc"):
        entity.send("applications", application_id, second, application_id=application_id)
    entity.fill()
    [values] = entity.windows.read([entity.view(2000, OwnEvents("u", "b", START_MS + 1000))])
    assert (values["applied"], values["count"]) == (2, 500)


def test_entries_can_be_moved_to_another_key():
    entity, moved = OneEntity(TINY), OneEntity(TINY)
    entity.fill()
    for entry in entity.windows.entries(*entity.place):
        moved.windows.append(*moved.place, entry.event_id, encode(entry))
    assert moved.windows.read([moved.view(2000)]) == entity.windows.read([entity.view(2000)])


def test_an_id_that_only_appears_as_a_value_is_no_repeat():
    entity = OneEntity()
    assert all(entity.append(number, note=f"e{number + 1}") for number in range(3000))


def test_two_applicants_may_use_one_id_on_a_shared_entity():
    entity = OneEntity(by="device")
    assert entity.append(1, person="u1")
    assert entity.append(1, person="u2")
    assert entity.windows.read([entity.view(2)]) == [{"shared": 2}]


def test_an_ordinary_entity_has_a_small_head_and_appends_without_reading():
    entity = OneEntity()
    for number in range(100):
        entity.append(number)
        assert len(msgspec.msgpack.encode(entity.head)) < 700
    assert entity.store.reads == 0


def test_a_hot_key_writes_and_reads_a_bounded_amount():
    entity, most_written = OneEntity(), 0
    for number in range(60_000):
        before = entity.store.written_bytes
        entity.append(number)
        most_written = max(most_written, entity.store.written_bytes - before)
    assert most_written < 32_000
    before = entity.store.read_bytes
    assert entity.windows.read([entity.view(60_000)]) == [
        {"count": 60_000, "spend": 7200, "verbs": 5, "note": None, "applied": 0}
    ]
    assert entity.store.read_bytes - before < 50_000 < sum(map(len, entity.store.values())) / 40


def test_huge_values_are_not_stored_whole():
    entity = OneEntity()
    for number in range(200):
        entity.append(number, note=f"{number}" + "x" * 200_000)
    assert max(map(len, entity.store.values())) < 30_000


def test_a_view_outlives_appends_and_erasure():
    entity = OneEntity(TINY)
    for number in range(50):
        entity.append(number)
    view = entity.view(100)
    entity.append(60)
    entity.windows.erase(*entity.place)
    assert [values["count"] for values in entity.windows.read([view, entity.view(100)])] == [50, 0]


def test_export_gives_the_kept_fields_only_and_in_order():
    entity = OneEntity(TINY)
    for number in (2, 0, 1):
        entity.append(number, unused="secret")
    assert entity.windows.export(*entity.place) == [
        {
            "topic": "activity",
            "event_id": f"e{n}",
            "time": START_MS + 1000 * n,
            "action": f"verb{n}",
            "fields": {"amount": 2},
        }
        for n in range(3)
    ]


def test_the_window_store_loads_no_file_library():
    modules = "lendstream.features.online.window_store, lendstream.features.naming"
    script = f"import sys, {modules}; sys.exit('polars' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
