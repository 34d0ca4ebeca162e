import json
import random

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lendstream.history import ordering, spool
from lendstream.history.parquet import scan_events
from lendstream.history.reader import History
from lendstream.history.slices import count_rows, slices
from lendstream.history.writer import write_history
from tests.support.histories import DAY_MS, START_MS, event


@pytest.mark.parametrize("shuffled", [False, True])
def test_slices_are_in_order_and_keep_their_promise(tmp_path, monkeypatch, shuffled):
    monkeypatch.setattr(ordering, "RUN_ROWS", 1)
    monkeypatch.setattr(ordering, "_READ_ROWS", 40)
    rng = random.Random(0)
    days = [rng.randrange(200) for _ in range(1000)]
    actions = [event(day, action="a") for day in (days if shuffled else sorted(days))]
    applications = [event(day, application_id="p") for day in days[:50]]
    write_history(tmp_path, {"activity": pl.DataFrame(actions), "applications": pl.DataFrame(applications)})
    history = History.open(tmp_path)
    seen, since_ms = {"activity": [], "applications": []}, history.start_ms
    for piece in slices(history, rows=64):
        assert sum(map(len, piece.messages.values())) < 90
        for topic, events in seen.items():
            assert piece.messages[topic]["time"].is_between(since_ms, piece.until_ms, closed="left").all()
            events += map(json.loads, piece.messages[topic]["message"])
        since_ms = piece.until_ms
    for topic, events in {"activity": actions, "applications": applications}.items():
        assert seen[topic] == sorted(events, key=lambda event: (event["time"], event["event_id"]))
    assert count_rows(history) == 1050


def test_invalid_rows_come_first_and_do_not_move_time(history_of):
    valid = event(1, action="a")
    history = history_of(activity=[valid, event(50_000, action="a"), "junk", valid])
    first, second = slices(history)
    assert (first.until_ms, first.messages["activity"]["row"].to_list()) == (history.start_ms, [2, 3])
    assert (second.until_ms, second.messages["activity"]["row"].to_list()) == (valid["time"] + 1, [1, 4])


@pytest.mark.parametrize("section_rows", [1, 3, 4, 100])
def test_rows_keep_their_numbers_and_verdicts_across_sections_and_files(tmp_path, monkeypatch, section_rows):
    monkeypatch.setattr(spool, "SECTION_ROWS", section_rows)
    events = [event(day, action="a") for day in range(7)]
    events[4] |= {"applicant_id": " NULL"}
    (tmp_path / "activity").mkdir()
    pl.DataFrame(events[:2]).write_parquet(tmp_path / "activity" / "1.parquet")
    pl.DataFrame([*events[2:], events[6]]).write_parquet(tmp_path / "activity" / "2.parquet", row_group_size=2)
    history = History.open(tmp_path)
    assert history.scan("activity").collect()["time"].to_list() == [events[at]["time"] for at in (0, 1, 2, 3, 5, 6)]
    assert [piece.messages["activity"]["row"].to_list() for piece in slices(history)] == [[5], [1, 2, 3, 4, 6, 7, 8]]


def test_a_view_of_the_past_has_no_later_rows(history_of):
    history = history_of(activity=[event(day, action="a") for day in range(3)]).before(START_MS + DAY_MS)
    assert [len(piece.messages["activity"]) for piece in slices(history)] == [count_rows(history)] == [1]


@settings(max_examples=60)
@given(st.lists(st.lists(st.integers(0, 9), max_size=12), max_size=4), st.integers(1, 4))
def test_a_merge_never_parts_equal_times(runs, size):
    tables = [pl.DataFrame({"time": sorted(run)}, schema={"time": pl.Int64}) for run in runs]
    batches = [batch["time"].to_list() for batch in ordering.merge_by_time(table.iter_slices(size) for table in tables)]
    assert [time for batch in batches for time in batch] == sorted(time for run in runs for time in run)
    assert sum(len(set(batch)) for batch in batches) == len({time for run in runs for time in run})


def test_applications_of_one_time_keep_the_order_of_their_rows(history_of):
    history = history_of(
        applications=[event(0, event_id=name, application_id="a", attributes={"x": name}) for name in "cab"],
        activity=[event(0, event_id=name, action="a") for name in "cab"],
    )
    (piece,) = slices(history)
    assert piece.messages["applications"]["row"].to_list() == [1, 2, 3]
    assert piece.messages["activity"]["row"].to_list() == [2, 3, 1]


def test_a_section_of_a_file_does_not_read_the_rows_before_it(tmp_path):
    path = tmp_path / "activity.parquet"
    pl.DataFrame([event(day, action="a") | {"row": "theirs"} for day in range(4)]).write_parquet(path, row_group_size=2)
    section = scan_events("activity", [path], first_row=10).slice(2, 2)
    assert section.collect()["row"].to_list() == [12, 13]
    before_scan, scan = section.explain().split("Parquet SCAN")
    assert ("SLICE" in before_scan, "SLICE" in scan) == (False, True)
