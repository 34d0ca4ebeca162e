"""A drafted mapping takes a column for a field only if its values bear that out."""

import re
import tomllib

import pytest

from lendstream.config.labels import LabelSettings
from lendstream.errors import UserError
from lendstream.history.labels import credit_labels
from lendstream.history.mapping.draft import draft_mapping
from lendstream.history.reader import History


def table(header, row, count=24):
    return header + "\n" * bool(header) + "".join(row(index) + "\n" for index in range(count))


@pytest.fixture
def draft(tmp_path):
    """The draft of one file, with the zone set and every offered column taken."""

    def draft(text, name="t.csv", format=None):
        (tmp_path / name).write_text(text)
        drafted = draft_mapping([tmp_path / name], tmp_path, "utf-8", format)
        return re.sub(r'^# (time_zone = .*|\S+ = "(number|text|flag)")$', r"\1", drafted, flags=re.MULTILINE)

    return draft


@pytest.fixture
def history_from(draft, imported):
    return lambda text: History.open(imported(draft(text), {"t.csv": text}).path)


def defaults(history):
    labels = credit_labels(history, LabelSettings()).table["mob6"]
    return labels.sum(), labels.count()


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("bad,loan", lambda i: f"{i % 4 == 0:d},{1000 + i // 2 * 100}"),
        ("bad,loan", lambda i: f"{i % 4 == 0:d},{1000 + i // 2}"),
        ("bad,loan,date", lambda i: f"{i % 4 == 0:d},{1000.25 + i},2024-01-{i + 1}"),
        ("bad,loan,date,customer", lambda i: f"{i % 4 == 0:d},{1001 + i // 2},2024-01-{i + 1},c{i}"),
    ],
)
def test_an_amount_is_not_taken_for_the_id(history_from, header, row):
    history = history_from(table(header, row))
    assert defaults(history) == (6, 24)
    assert history.attributes("applications") == {"loan": {"number"}}


def test_a_trackers_columns(draft):
    text = table(
        "app_id,date,collector_tstamp,event,event_id,user_id,has_quicktime",
        lambda i: f"website,2024-03-01,2024-03-01 10:{i:02}:00,view,e{i},u{i % 6},false",
    )
    (activity,) = tomllib.loads(draft(text))["activity"]
    assert (activity["time"], activity["applicant_id"]) == ("collector_tstamp", "user_id")
    assert "application_id" not in activity


def test_numbers_with_signs_stay_numbers(history_from):
    history = history_from(table("loan_id,used,income", lambda i: f'{i},{i}.5%,"$1,{i:03}.25"'))
    first = history.scan("applications").sort("time").select("number:used", "number:income").collect().row(0)
    assert first == (0.5, 1000.25)


def test_a_table_with_a_row_for_each_repayment_gives_each_loan_once(history_from):
    text = table(
        "customer_id,loan_id,start_time,repaid,is_default",
        lambda i: f"c{i // 3},l{i // 3},2024-01-{i // 3 + 10} 10:00,{i},{i < 6:d}",
    )
    history = history_from(text)
    assert defaults(history) == (2, 8)
    assert len(history.scan("applications").collect()) == 8


def test_an_undated_table_labels_its_closed_loans(history_from):
    assert defaults(history_from(table("status", lambda i: ["Defaulted", "Paid", "Current"][i % 3]))) == (8, 16)


def test_a_file_with_no_header_keeps_its_first_row(history_from):
    history = history_from(table("", lambda i: f"L{i},2024-01-{i + 1},500"))
    assert len(history.scan("applications").collect()) == 24


def test_a_date_that_needs_a_format_is_not_replaced_by_made_up_ones(history_from):
    with pytest.raises(UserError, match="give its spelling"):
        history_from(table("loan_id,date", lambda i: f"{i},9307{i + 1:02}"))


def test_a_stated_format_goes_into_the_draft(draft):
    assert tomllib.loads(draft("loan_id\n1\n", "t.dat", "csv"))["tables"]["t"]["format"] == "csv"
