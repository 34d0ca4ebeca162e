"""Small histories, written out event by event."""

import itertools
import json

import pytest

START_MS = 1_600_000_000_000
DAY_MS = 86_400_000
_ids = itertools.count()


def event(day, applicant="u", **fields):
    return {
        "event_id": f"e{next(_ids):06}",
        "applicant_id": applicant,
        "time": START_MS + round(day * DAY_MS),
        **fields,
    }


def write_lines(folder, **topics):
    folder.mkdir(parents=True, exist_ok=True)
    for topic, events in topics.items():
        (folder / f"{topic}.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    return folder


def whole_since_yesterday(folder, **topics):
    """A history from the lender's first day until now, after which no window is incomplete."""
    from lendstream.history.reader import History
    from lendstream.history.writer import write_manifest
    from lendstream.times import now_ms

    write_lines(folder, **{"activity": [event(0, "first", action="login", time=now_ms() - DAY_MS)]} | topics)
    write_manifest(folder, now_ms(), whole_from_start=True)
    return History.open(folder)


@pytest.fixture
def history_of(tmp_path):
    """Opens a history of these events, complete until the given day."""
    from lendstream.history.reader import History
    from lendstream.history.writer import write_manifest

    def make(until_day=None, **topics):
        folder = write_lines(tmp_path / f"history{next(_ids)}", **topics)
        write_manifest(folder, None if until_day is None else START_MS + round(until_day * DAY_MS))
        return History.open(folder)

    return make
