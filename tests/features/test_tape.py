"""Repeats, and the bounds on what a tape reads and writes."""

import subprocess
import sys

import msgspec
import pytest

from lendstream.events.decoding import Event
from lendstream.features.tape import Sizes, Tape, Tapes
from lendstream.store import MemoryStore
from tests.features.cases import START_MS, TINY, parse

FEATURES = parse(
    {
        "count": {"aggregate": "count", "window": "1d"},
        "spend": {"aggregate": "sum", "field": "amount", "window": "1h"},
        "verbs": {"aggregate": "distinct", "field": "action", "window": "1d"},
        "note": {"aggregate": "last", "field": "note", "window": "1d"},
        "shared": {"aggregate": "count", "window": "1d", "by": "device"},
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


class OneTape:
    def __init__(self, sizes=Sizes(), by="applicant_id"):  # noqa: B008
        self.tapes, self.head, self.store = Tapes(FEATURES, by, sizes), Tape(), MeteredStore()
        self.place = (self.head, b"key", self.store)

    def append(self, number, second=None, person="u", **attributes):
        time_ms = START_MS + 1000 * (number if second is None else second)
        event = Event(time_ms, f"e{number}", person, {"amount": 2} | attributes, action=f"verb{number % 5}")
        return self.tapes.append(*self.place, event.event_id, self.tapes.writers["activity"](event))

    def view(self, second):
        return self.tapes.view(*self.place, START_MS + 1000 * second)


@pytest.mark.parametrize("sizes", [TINY, Sizes()])
def test_a_repeat_is_refused_in_every_tier_whatever_its_time(sizes):
    tape = OneTape(sizes)
    assert all(tape.append(number) for number in range(1000))
    before = dict(tape.store), msgspec.msgpack.encode(tape.head)
    assert not any(tape.append(number, second=5000 - number) for number in range(1000))
    assert (tape.store, msgspec.msgpack.encode(tape.head)) == before


@pytest.mark.parametrize("sizes", [TINY, Sizes()])
def test_expiry_forgets_the_ids_of_what_it_deletes_and_no_others(sizes):
    tape = OneTape(sizes)
    for number in range(100):
        tape.append(number)
    tape.tapes.expire(*tape.place, START_MS + 30_000)
    assert [tape.append(number) for number in range(100)] == [True] * 30 + [False] * 70


def test_an_id_that_only_appears_as_a_value_is_no_repeat():
    tape = OneTape()
    assert all(tape.append(number, note=f"e{number + 1}") for number in range(3000))


def test_two_applicants_may_use_one_id_on_a_shared_tape():
    tape = OneTape(by="device")
    assert tape.append(1, person="u1") and tape.append(1, person="u2")
    assert tape.tapes.read([tape.view(2)]) == [{"shared": 2}]


def test_an_ordinary_tape_has_a_small_head_and_appends_without_reading():
    tape = OneTape()
    for number in range(100):
        tape.append(number)
        assert len(msgspec.msgpack.encode(tape.head)) < 700
    assert tape.store.reads == 0


def test_a_hot_key_writes_and_reads_a_bounded_amount():
    tape, most_written = OneTape(), 0
    for number in range(60_000):
        before = tape.store.written_bytes
        tape.append(number)
        most_written = max(most_written, tape.store.written_bytes - before)
    assert most_written < 32_000
    before = tape.store.read_bytes
    assert tape.tapes.read([tape.view(60_000)]) == [{"count": 60_000, "spend": 7200, "verbs": 5, "note": None}]
    assert tape.store.read_bytes - before < 50_000 < sum(map(len, tape.store.values())) / 40


def test_huge_values_are_not_stored_whole():
    tape = OneTape()
    for number in range(200):
        tape.append(number, note=f"{number}" + "x" * 200_000)
    assert max(map(len, tape.store.values())) < 30_000


def test_a_view_outlives_appends_and_erasure():
    tape = OneTape(TINY)
    for number in range(50):
        tape.append(number)
    view = tape.view(100)
    tape.append(60)
    tape.tapes.erase(*tape.place)
    assert [values["count"] for values in tape.tapes.read([view, tape.view(100)])] == [50, 0]


def test_export_gives_the_kept_fields_only_and_in_order():
    tape = OneTape(TINY)
    for number in (2, 0, 1):
        tape.append(number, unused="secret")
    assert tape.tapes.export(*tape.place) == [
        {
            "topic": "activity",
            "event_id": f"e{n}",
            "time": START_MS + 1000 * n,
            "action": f"verb{n}",
            "fields": {"amount": 2},
        }
        for n in range(3)
    ]


def test_the_tape_loads_no_file_library():
    script = "import sys, lendstream.features.tape, lendstream.features.wording; sys.exit('polars' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
