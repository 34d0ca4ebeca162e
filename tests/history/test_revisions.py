import polars as pl
import pytest

from lendstream.config.labels import LabelSettings
from lendstream.history.labels import credit_labels, standing_applications
from lendstream.history.reader import History
from lendstream.history.slices import count_rows
from tests.support.histories import event, write_lines


def version(day, amount, applicant="u", **fields):
    return event(day, applicant, application_id="a", attributes={"amount": amount}, **fields)


def test_only_changed_fields_make_a_revision(history_of):
    history = history_of(applications=[version(3, 100), version(0, 100), version(1, " 100.0"), version(2, 200)])
    rows = history.scan("applications").sort("time").select("revision", "number:amount").collect().rows()
    assert rows == [(1, 100), (2, 200), (3, 100)]


def test_versions_at_one_time_are_in_row_order(history_of):
    history = history_of(applications=[version(0, 100, event_id="z"), version(0, 200, event_id="a")])
    assert standing_applications(history).collect()["number:amount"].to_list() == [200]


@pytest.mark.parametrize(
    ("outcomes", "amount"),
    [
        ([], 300),
        ([(2, "approved")], 200),
        ([(1, "rejected"), (4, "approved")], 300),
        ([(0, "rejected")], 100),
        ([(2.5, "drawn")], 200),
    ],
)
def test_a_revision_after_the_decision_does_not_stand(history_of, outcomes, amount):
    history = history_of(
        applications=[version(1, 100), version(2, 200), version(3, 300)],
        outcomes=[event(day, application_id="a", outcome=outcome) for day, outcome in outcomes],
    )
    assert standing_applications(history).collect()["number:amount"].to_list() == [amount]


def test_applicants_who_share_an_application_id_keep_their_own_labels(history_of):
    history = history_of(
        applications=[version(0, 100, "u"), version(1, 100, "v")],
        outcomes=[event(2, who, application_id="a", outcome=to) for who, to in [("u", "approved"), ("v", "rejected")]],
    )
    assert credit_labels(history, LabelSettings()).table.select("applicant_id", "credit").rows() == [("u", 1), ("v", 0)]


def test_a_recorded_version_that_the_workers_refused_takes_no_revision(tmp_path):
    arrivals = [version(2, 200, event_id="x"), version(1, 100), version(0, 50, event_id="x"), version(0, 70, "late")]
    places = [{"applicant_id": row["applicant_id"], "partition": 0, "offset": at} for at, row in enumerate(arrivals)]
    recorded = [row | place | {"arrived": 0} for row, place in zip(arrivals, places, strict=True)]
    pl.DataFrame(recorded).write_parquet(tmp_path / "applications.parquet")
    write_lines(tmp_path, **{"dead-letters": [place | {"topic": "applications"} for place in places[1:]]})
    history = History.open(tmp_path)
    rows = history.scan("applications").sort("time").select("revision", "number:amount").collect().rows()
    assert rows == [(1, 70), (1, 200)]
    assert count_rows(history) == 2
